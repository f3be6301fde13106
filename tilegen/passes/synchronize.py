"""Inserts a barrier wherever one statement needs the shared, tensor or global accesses of another.

It needs addresses, since tiles may share memory. A barrier also fences the asynchronous proxy, if
ordinary writes are pending to memory that TMA or a tensor core uses, and first waits for any TMA
store that is in the way.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilegen.emitters.builder import Threads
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
from tilegen.ir.walk import blocks, contains, walk
from tilegen.passes.allocate import Arena
from tilegen.passes.hazards import Hazards, Touch, is_asynchronous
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
Pending = frozenset[Touch]


def synchronize(unit: Unit, body: Block, arena: Arena) -> Block:
    if arena.handover:
        body = (
            *body[: arena.handover],
            Barrier(proxy_fence=unit.target.has_tma),
            *body[arena.handover :],
        )
    body, pending = _Synchronizer(unit, body, arena).block(body, unit.block, frozenset())
    # Tensor memory is freed last. A cluster meets before that anyway.
    in_use = any(touch.buffer.scope == "tmem" for touch in pending) or any(map(signals, walk(body)))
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
        self._escaping: list[set[Touch]] = []

    def block(self, block: Block, team: Threads, pending: Pending) -> tuple[Block, Pending]:
        result: list[Stmt] = []
        for stmt in block:
            if isinstance(stmt, Barrier):
                stmt, pending = self._meet(stmt, team, pending)
            elif isinstance(stmt, Break | Continue):
                self._escaping[-1].update(pending)
            elif not isinstance(stmt, Producer):
                stmt, pending = self._statement(stmt, team, pending, result)
            result.append(stmt)
        return tuple(result), pending

    def _needs_fence(self, team: Threads, pending: Pending) -> bool:
        return any(team.meets(touch.team) and self._hazards.needs_fence(touch) for touch in pending)

    def _meet(self, barrier: Barrier, team: Threads, pending: Pending) -> tuple[Barrier, Pending]:
        """The barrier with the fence that it needs, and what is still pending after it."""

        def after(touch: Touch) -> Iterator[Touch]:
            drained = barrier.drain == "done" or (barrier.drain and not touch.writes)
            if (touch.kind == "bulk" and not drained) or not team.covers(touch.team):
                yield touch
            elif team != self._unit.block:
                known = touch.seen_by and touch.seen_by.covers(team)
                yield touch if known else touch._replace(seen_by=team)

        fenced = replace(
            barrier, proxy_fence=barrier.proxy_fence or self._needs_fence(team, pending)
        )
        return fenced, frozenset(new for touch in pending for new in after(touch))

    def _in_the_way(
        self, stmt: Stmt, ahead: Pending, team: Threads, pending: Pending
    ) -> list[Touch]:
        """What a barrier of `team`, just before the statement, should settle."""

        def settled_inside(old: Touch) -> bool:
            if isinstance(stmt, Team):
                return stmt.threads.covers(old.team) and stmt.threads.count > 1
            # A loop that moves tensor memory has barriers anyway.
            moves = old.buffer.scope == "tmem" and contains([stmt], Transfer)
            return (old.kind == "bulk" or moves or waits_first(stmt)) and isinstance(
                stmt, For | While
            )

        if _only_completes(stmt) or team.count == 1:
            return []
        near = (old for old in pending if team.covers(old.team) and not settled_inside(old))
        return [old for old in near if any(self._hazards.conflict(old, new) for new in ahead)]

    def _statement(
        self, stmt: Stmt, team: Threads, pending: Pending, before: list[Stmt]
    ) -> tuple[Stmt, Pending]:
        whole = isinstance(stmt, Parallel) or not blocks(stmt) or diverges(stmt, self._taint)
        everything = self._hazards.within(stmt, team)
        own = everything if whole else frozenset(self._hazards.own(stmt, team))
        # A loop or a team is made ready once, before it starts; a branch only if it is taken.
        if found := self._in_the_way(
            stmt, own if isinstance(stmt, If) else everything, team, pending
        ):
            bulk = [touch.writes for touch in found if touch.kind == "bulk"]
            barrier = Barrier(
                drain="done" if any(bulk) else "read" if bulk else None, span=stmt.span
            )
            barrier, pending = self._meet(barrier, team, pending)
            before.append(barrier)
        by_some = whole or (isinstance(stmt, Team) and stmt.threads.count == 1)
        if by_some and _hands_over(stmt) and self._needs_fence(team, pending):
            before.append(Intrinsic("fence_proxy_async", span=stmt.span))
        if isinstance(stmt, Intrinsic) and stmt.name in ("sync_grid", "sync_cluster"):
            pending = self._meet(Barrier(), team, pending)[1]
        if whole:
            return stmt, pending if _is_waited_for(stmt) else pending | own
        return self._compound(stmt, team, pending | own)

    def _compound(self, stmt: Stmt, team: Threads, pending: Pending) -> tuple[Stmt, Pending]:
        if isinstance(stmt, Team):
            body, pending = self.block(stmt.body, stmt.threads, pending)
            return replace(stmt, body=body), pending
        if isinstance(stmt, If):
            then, first = self.block(stmt.then, team, pending)
            otherwise, second = self.block(stmt.otherwise, team, pending)
            return replace(stmt, then=then, otherwise=otherwise), first | second
        assert isinstance(stmt, For | While)
        body, size = stmt.body, -1
        while size != (size := len(pending)):
            self._escaping.append(set())
            body, after = self.block(body, team, pending)
            if isinstance(stmt, TileLoop):
                after = frozenset(touch for touch in after if touch.buffer.scope != "global")
            pending |= after | self._escaping.pop()
        return replace(stmt, body=body), pending
