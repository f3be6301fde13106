"""Inserts a barrier wherever one statement needs the shared, tensor or global accesses of another.

It needs addresses, since tiles may share memory. A barrier also fences the asynchronous proxy, if
ordinary writes are pending to memory that TMA or a tensor core uses, and first waits for any TMA
store that is in the way.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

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
from tilegen.passes.allocate import Arena
from tilegen.passes.hazards import Hazards, Touch, Touches, flattened, is_asynchronous, merged
from tilegen.passes.meetings import Concurrent, Meet
from tilegen.passes.merge_waits import waits_first
from tilegen.passes.nodes import (
    Barrier,
    MmaWait,
    Producer,
    RingStep,
    Team,
    TileLoop,
    Transfer,
    signals,
)
from tilegen.passes.taint import divergence, diverges
from tilegen.passes.unit import Unit

#: What has been touched that some thread may not know of yet.
Pending = Touches


def synchronize(unit: Unit, body: Block, arena: Arena) -> Block:
    if arena.handover:
        body = (
            *body[: arena.handover],
            Barrier(proxy_fence=unit.target.has_tma),
            *body[arena.handover :],
        )
    body, pending = _Synchronizer(unit, body, arena).block(body, unit.block, {})
    body = rewrite(body, lambda stmt: stmt.body if isinstance(stmt, Concurrent) else [stmt])
    # Tensor memory is freed last. A cluster meets before that anyway.
    in_use = any(buffer.scope == "tmem" for buffer in pending) or any(map(signals, walk(body)))
    meets = arena.tmem_columns and in_use and unit.kernel.cluster == (1, 1, 1)
    return (*body, Barrier()) if meets else body


def _only_completes(stmt: Stmt) -> bool:
    """Its accesses began earlier, where they were made safe to begin."""
    return isinstance(stmt, MmaWait) or (isinstance(stmt, RingStep) and stmt.step == "wait")


def _is_waited_for(stmt: Stmt) -> bool:
    """The author waits for explicit asynchronous operations, and a ring for its own loads."""
    if isinstance(stmt, Intrinsic):
        return is_asynchronous(stmt) or stmt.name == "cp_async"
    if isinstance(stmt, RingStep):
        return stmt.step == "acquire"
    return isinstance(stmt, Copy | Gemm) and stmt.asynchronous


def _hands_over(stmt: Stmt) -> bool:
    """Whether the statement tells other threads, by the author's own means, that data is ready."""
    inside = (s for s in walk([stmt]) if isinstance(s, Intrinsic) and s.name != "mbarrier_wait")
    return any(signals(s) or s.name == "sync_cluster" for s in inside)


class _Synchronizer:
    def __init__(self, unit: Unit, body: Block, arena: Arena) -> None:
        self._unit, self._hazards = unit, Hazards(unit, body, arena)
        self._taint = divergence(unit, body)
        #: For each loop that we are in, what is pending at its `break`s and `continue`s.
        self._escaping: list[Pending] = []
        #: For each loop that has its barriers, what may be pending at its head.
        self._settled: dict[Stmt, Pending] = {}

    def block(self, block: Block, team: Threads, pending: Pending) -> tuple[Block, Pending]:
        result: list[Stmt] = []
        for stmt in block:
            if isinstance(stmt, Barrier):
                stmt, pending = self._meet(stmt, team, pending)
            elif isinstance(stmt, Break | Continue):
                self._escaping[-1] = merged(self._escaping[-1], flattened(pending))
            elif not isinstance(stmt, Producer):
                pending = self._make_ready(stmt, team, pending, result)
                stmt, pending = self._statement(stmt, team, pending, result)
            result.append(stmt)
        return tuple(result), pending

    def _needs_fence(self, team: Threads, pending: Pending) -> bool:
        touches = flattened(pending)
        return any(team.meets(touch.team) and self._hazards.needs_fence(touch) for touch in touches)

    def _meet(self, barrier: Barrier, team: Threads, pending: Pending) -> tuple[Barrier, Pending]:
        """The barrier with the fence that it needs, and what is still pending after it."""

        def after(touch: Touch) -> Iterator[Touch]:
            drained = barrier.drain == "done" or (barrier.drain and not touch.writes)
            if (touch.kind == "bulk" and not drained) or not team.covers(touch.team):
                yield touch
            elif team != self._unit.block:
                known = touch.seen_by and touch.seen_by.covers(team)
                yield touch if known else touch._replace(seen_by=team)

        if not barrier.proxy_fence and self._needs_fence(team, pending):
            barrier = replace(barrier, proxy_fence=True)
        return barrier, merged({}, (new for touch in flattened(pending) for new in after(touch)))

    def _is_whole(self, stmt: Stmt) -> bool:
        """Whether no barrier can stand inside it."""
        return isinstance(stmt, Parallel) or not blocks(stmt) or diverges(stmt, self._taint)

    def _in_the_way(self, stmt: Stmt, team: Threads, pending: Pending) -> list[Touch]:
        """What a barrier of `team`, just before the statement, should settle."""

        def settled_inside(old: Touch) -> bool:
            if isinstance(stmt, Team):
                return stmt.threads.covers(old.team) and stmt.threads.count > 1
            if not isinstance(stmt, For | While):
                return False
            # A loop that moves tensor memory has barriers anyway.
            moves = old.buffer.scope == "tmem" and contains([stmt], Transfer)
            return old.kind == "bulk" or moves or waits_first(stmt)

        if isinstance(stmt, Concurrent):
            return [old for role in stmt.body for old in self._in_the_way(role, team, pending)]
        if _only_completes(stmt) or team.count == 1 or not pending:
            return []
        # A loop or a team is made ready once, before it starts; a branch only if it is taken.
        hazards = self._hazards
        if isinstance(stmt, If) and not self._is_whole(stmt):
            ahead = merged({}, hazards.own(stmt, team))
        else:
            ahead = hazards.within(stmt, team)
        return [
            old
            for buffer, touches in ahead.items()
            for other in hazards.near(buffer, pending)
            for old in pending[other]
            if team.covers(old.team) and any(hazards.conflict(old, new) for new in touches)
            if not settled_inside(old)
        ]

    def _make_ready(
        self, stmt: Stmt, team: Threads, pending: Pending, before: list[Stmt]
    ) -> Pending:
        if found := self._in_the_way(stmt, team, pending):
            bulk = [touch.writes for touch in found if touch.kind == "bulk"]
            barrier = Barrier(
                drain="done" if any(bulk) else "read" if bulk else None, span=stmt.span
            )
            barrier, pending = self._meet(barrier, team, pending)
            before.append(barrier)
        return pending

    def _statement(
        self, stmt: Stmt, team: Threads, pending: Pending, before: list[Stmt]
    ) -> tuple[Stmt, Pending]:
        whole = self._is_whole(stmt)
        by_some = whole or (isinstance(stmt, Team) and stmt.threads.count == 1)
        fenced = before and getattr(before[-1], "name", "") == "fence_proxy_async"
        if by_some and not fenced and _hands_over(stmt) and self._needs_fence(team, pending):
            before.append(Intrinsic("fence_proxy_async", span=stmt.span))
        if isinstance(stmt, Meet) or getattr(stmt, "name", "") in ("sync_grid", "sync_cluster"):
            pending = self._meet(Barrier(), team, pending)[1]
        if not whole:
            return self._compound(stmt, team, merged(pending, self._hazards.own(stmt, team)))
        own = () if _is_waited_for(stmt) else flattened(self._hazards.within(stmt, team))
        return stmt, merged(pending, own)

    def _compound(self, stmt: Stmt, team: Threads, pending: Pending) -> tuple[Stmt, Pending]:
        if isinstance(stmt, Concurrent):
            roles: list[Stmt] = []
            for role in stmt.body:
                role, pending = self._statement(role, team, pending, roles)
                roles.append(role)
            return map_blocks(stmt, lambda _: roles), pending
        if isinstance(stmt, Team):
            body, pending = self.block(stmt.body, stmt.threads, pending)
            return map_blocks(stmt, lambda _: body), pending
        if isinstance(stmt, If):
            then, first = self.block(stmt.then, team, pending)
            otherwise, second = self.block(stmt.otherwise, team, pending)
            if (then, otherwise) != (stmt.then, stmt.otherwise):
                stmt = replace(stmt, then=then, otherwise=otherwise)
            return stmt, merged(first, flattened(second))
        assert isinstance(stmt, For | While)
        return self._loop(stmt, team, pending)

    def _loop(self, loop: For | While, team: Threads, pending: Pending) -> tuple[Stmt, Pending]:
        """A loop in a loop is visited again and again, but gone through only if there is news."""
        known = self._settled.get(loop)
        head = pending if known is None else merged(known, flattened(pending))
        while head is not known:
            self._escaping.append({})
            body, after = self.block(loop.body, team, known := head)
            loop = loop if body == loop.body else replace(loop, body=body)
            if isinstance(loop, TileLoop):
                after = {buffer: own for buffer, own in after.items() if buffer.scope != "global"}
            head = merged(merged(head, flattened(after)), flattened(self._escaping.pop()))
        self._settled[loop] = head
        return loop, head
