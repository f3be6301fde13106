"""Barrier insertion, by following the accesses that some thread may not yet know of.

A barrier also fences the asynchronous proxy, if ordinary writes are pending to memory that TMA or a
tensor core uses, and first waits for any TMA store that is in the way.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import takewhile
from typing import TypeGuard

from tilegen.hardware.targets import Threads
from tilegen.ir.nodes import (
    Block,
    Break,
    Continue,
    Copy,
    For,
    Gemm,
    If,
    Intrinsic,
    Parallel,
    Stmt,
    While,
)
from tilegen.ir.walk import blocks, contains, map_blocks, rewrite, walk
from tilegen.passes.analysis.statements import is_intrinsic, is_step, signals
from tilegen.passes.analysis.taint import divergence, diverges
from tilegen.passes.memory.cp_async_waits import waits_first
from tilegen.passes.memory.hazards import (
    Hazards,
    Touch,
    Touches,
    flattened,
    is_asynchronous,
    merged,
)
from tilegen.passes.memory.own_elements import needs_no_barrier
from tilegen.passes.nodes import (
    Barrier,
    Concurrent,
    MmaWait,
    Producer,
    RingStep,
    RoleBarrier,
    ThreadGroup,
    TileLoop,
    Transfer,
    Turn,
)
from tilegen.passes.plans import Arena
from tilegen.passes.program import TileProgram
from tilegen.schedule import LOAD

#: What has been touched that some thread may not know of yet.
Pending = Touches


def insert_barriers(program: TileProgram) -> TileProgram:
    """Put a barrier before each statement that needs other threads' earlier accesses to be over.

    Needs `allocate`, since tiles may share memory.
    Guarantees that the threads see shared, tensor and global memory as if each statement had ended
    before the next began, except where the author orders them by hand. No `Concurrent` remains.

        parallel i: s[i] = X[i]               parallel i: s[i] = X[i]
        parallel i: Y[i] = s[63 - i]    =>    barrier
                                              parallel i: Y[i] = s[63 - i]
    """
    body, arena = program.body, program.arena
    assert arena
    if arena.handover:
        handover = Barrier(proxy_fence=program.target.has_tma)
        body = *body[: arena.handover], handover, *body[arena.handover :]
    body, _ = _Synchronizer(program, body, arena).block(body, program.block, {})
    body = rewrite(body, lambda stmt: stmt.body if isinstance(stmt, Concurrent) else [stmt])
    # One warp frees tensor memory, when all are done with it. A cluster meets before that anyway.
    meets = arena.tmem_columns and program.kernel.cluster == (1, 1, 1)
    return program.with_body((*body, Barrier()) if meets else body)


def _only_completes(stmt: Stmt) -> bool:
    """Its accesses began earlier, where they were made safe to begin."""
    return isinstance(stmt, MmaWait) or is_step(stmt, "wait") or is_intrinsic(stmt, "cp_async_wait")


def _is_waited_for(stmt: Stmt) -> bool:
    """The author waits for explicit asynchronous operations, and a ring for its own loads."""
    if isinstance(stmt, Intrinsic):
        return is_asynchronous(stmt) or stmt.name == "cp_async"
    if isinstance(stmt, RingStep):
        return stmt.step == "acquire"
    return isinstance(stmt, Copy | Gemm) and stmt.asynchronous


def _passes_on(stmt: Stmt) -> TypeGuard[RingStep]:
    """Whether all the threads' warps arrive, to leave a slot to another role that is no loader."""
    gives = is_step(stmt, "commit") or is_step(stmt, "release")
    return (
        gives and isinstance(stmt, RingStep) and stmt.ring.filler != LOAD and stmt.ring.is_exclusive
    )


def _during_turn(block: Block, position: int) -> Iterator[Stmt]:
    """What a warpgroup may run while the others wait for their turns, and so reach no barrier."""
    turn = block[position]
    if isinstance(turn, Turn) and turn.takes:
        yield from walk(takewhile(lambda stmt: not isinstance(stmt, Turn), block[position + 1 :]))


def _hands_over(stmt: Stmt) -> bool:
    """Whether the statement tells other threads, by the author's own means, that data is ready."""
    inside = (s for s in walk([stmt]) if isinstance(s, Intrinsic) and s.name != "mbarrier_wait")
    return any(signals(s) or s.name == "sync_cluster" for s in inside)


class _Synchronizer:
    def __init__(self, program: TileProgram, body: Block, arena: Arena) -> None:
        self._program, self._hazards = program, Hazards(program, body, arena)
        self._taint = divergence(program, body)
        #: For each loop that we are in, what is pending at its `break`s and `continue`s.
        self._escaping: list[Pending] = []
        #: For each loop that has its barriers, what may be pending at its head.
        self._settled: dict[Stmt, Pending] = {}
        self._needs_no_barrier = cache(partial(needs_no_barrier, program=program))

    def block(self, block: Block, threads: Threads, pending: Pending) -> tuple[Block, Pending]:
        result: list[Stmt] = []
        for position, stmt in enumerate(block):
            self._hazards.reach(stmt)
            if isinstance(stmt, Barrier):
                stmt, pending = self._meet(stmt, threads, pending)
            elif isinstance(stmt, Turn):
                for inside in _during_turn(block, position):
                    pending = self._make_ready(inside, threads, pending, result)
            elif isinstance(stmt, Break | Continue):
                self._escaping[-1] = merged(self._escaping[-1], flattened(pending))
            elif isinstance(stmt, Producer) and stmt.threads:
                stmt = replace(stmt, body=self.block(stmt.body, stmt.threads, {})[0])
            elif not isinstance(stmt, Producer):
                pending = self._make_ready(stmt, threads, pending, result)
                stmt, pending = self._statement(stmt, threads, pending, result)
            result.append(stmt)
        return tuple(result), pending

    def _needs_fence(self, threads: Threads, pending: Pending) -> bool:
        touches = flattened(pending)
        return any(
            threads.meets(touch.threads) and self._hazards.needs_fence(touch) for touch in touches
        )

    def _meet(
        self, barrier: Barrier, threads: Threads, pending: Pending
    ) -> tuple[Barrier, Pending]:
        """The barrier with the fence that it needs, and what is still pending after it."""

        def after(touch: Touch) -> Iterator[Touch]:
            drained = barrier.drain == "done" or (barrier.drain and not touch.writes)
            if (touch.kind == "bulk" and not drained) or not threads.covers(touch.threads):
                yield touch
            elif threads != self._program.block:
                known = touch.seen_by and touch.seen_by.covers(threads)
                yield touch if known else touch._replace(seen_by=threads)

        if not barrier.proxy_fence and self._needs_fence(threads, pending):
            barrier = replace(barrier, proxy_fence=True)
        return barrier, merged({}, (new for touch in flattened(pending) for new in after(touch)))

    def _is_whole(self, stmt: Stmt) -> bool:
        """Whether no barrier can stand inside it, or none need."""
        if isinstance(stmt, Parallel) or not blocks(stmt) or diverges(stmt, self._taint):
            return True
        return isinstance(stmt, For) and self._needs_no_barrier(stmt)

    def _in_the_way(self, stmt: Stmt, threads: Threads, pending: Pending) -> list[Touch]:
        """What a barrier of `threads`, just before the statement, should settle."""

        def settled_inside(old: Touch) -> bool:
            if isinstance(stmt, ThreadGroup):
                return stmt.threads.covers(old.threads) and stmt.threads.count > 1
            if not isinstance(stmt, For | While):
                return False
            # A loop that moves tensor memory has barriers anyway.
            moves = old.buffer.scope == "tmem" and contains([stmt], Transfer)
            return old.kind == "bulk" or moves or waits_first(stmt)

        if isinstance(stmt, Concurrent):
            return [old for role in stmt.body for old in self._in_the_way(role, threads, pending)]
        if _only_completes(stmt) or threads.count == 1 or not pending:
            return []
        # A loop or a group is made ready once, before it starts; a branch only if it is taken.
        hazards = self._hazards
        if isinstance(stmt, If) and not self._is_whole(stmt):
            ahead = merged({}, hazards.own(stmt, threads))
        else:
            ahead = hazards.within(stmt, threads)
        return [
            old
            for buffer, touches in ahead.items()
            for other in hazards.near(buffer, pending)
            for old in pending[other]
            if threads.covers(old.threads) and any(hazards.conflict(old, new) for new in touches)
            if not settled_inside(old)
        ]

    def _make_ready(
        self, stmt: Stmt, threads: Threads, pending: Pending, before: list[Stmt]
    ) -> Pending:
        if found := self._in_the_way(stmt, threads, pending):
            bulk = [touch.writes for touch in found if touch.kind == "bulk"]
            barrier = Barrier(
                drain="done" if any(bulk) else "read" if bulk else None, span=stmt.span
            )
            barrier, pending = self._meet(barrier, threads, pending)
            before.append(barrier)
        return pending

    def _statement(
        self, stmt: Stmt, threads: Threads, pending: Pending, before: list[Stmt]
    ) -> tuple[Stmt, Pending]:
        whole = self._is_whole(stmt)
        by_some = whole or (isinstance(stmt, ThreadGroup) and stmt.threads.count == 1)
        fenced = before and is_intrinsic(before[-1], "fence_proxy_async")
        if by_some and not fenced and _hands_over(stmt) and self._needs_fence(threads, pending):
            before.append(Intrinsic("fence_proxy_async", span=stmt.span))
        if isinstance(stmt, RoleBarrier) or is_intrinsic(stmt, "sync_grid", "sync_cluster"):
            pending = self._meet(Barrier(), threads, pending)[1]
        if _passes_on(stmt):
            # The ring orders these before whatever the threads next do to the same slot.
            return stmt, {b: own for b, own in pending.items() if b not in stmt.ring.tiles}
        if not whole:
            return self._compound(stmt, threads, merged(pending, self._hazards.own(stmt, threads)))
        own = () if _is_waited_for(stmt) else flattened(self._hazards.within(stmt, threads))
        return stmt, merged(pending, own)

    def _compound(self, stmt: Stmt, threads: Threads, pending: Pending) -> tuple[Stmt, Pending]:
        if isinstance(stmt, Concurrent):
            roles: list[Stmt] = []
            for role in stmt.body:
                role, pending = self._statement(role, threads, pending, roles)
                roles.append(role)
            return map_blocks(stmt, lambda _: roles), pending
        if isinstance(stmt, ThreadGroup):
            body, pending = self.block(stmt.body, stmt.threads, pending)
            return map_blocks(stmt, lambda _: body), pending
        if isinstance(stmt, If):
            then, first = self.block(stmt.then, threads, pending)
            otherwise, second = self.block(stmt.otherwise, threads, pending)
            if (then, otherwise) != (stmt.then, stmt.otherwise):
                stmt = replace(stmt, then=then, otherwise=otherwise)
            return stmt, merged(first, flattened(second))
        assert isinstance(stmt, For | While)
        return self._loop(stmt, threads, pending)

    def _loop(self, loop: For | While, threads: Threads, pending: Pending) -> tuple[Stmt, Pending]:
        """A loop in a loop is visited again and again, but gone through only if there is news."""
        known = self._settled.get(loop)
        head = pending if known is None else merged(known, flattened(pending))
        while head is not known:
            self._escaping.append({})
            body, after = self.block(loop.body, threads, known := head)
            loop = loop if body == loop.body else replace(loop, body=body)
            if isinstance(loop, TileLoop):
                after = {buffer: own for buffer, own in after.items() if buffer.scope != "global"}
            head = merged(merged(head, flattened(after)), flattened(self._escaping.pop()))
        self._settled[loop] = head
        return loop, head
