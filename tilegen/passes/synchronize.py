"""Inserts a barrier wherever one statement needs the shared, tensor or global accesses of another.

It needs addresses, since tiles may share memory. A barrier also fences the asynchronous proxy if
ordinary writes are pending to memory that TMA or a tensor core uses. Between roles that signal each
other by hand, ordering is the author's business.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from tilegen.emitters.builder import Threads
from tilegen.ir.effects import Access, accesses, operands, own_accesses, write
from tilegen.ir.evaluate import evaluate
from tilegen.ir.expr import loads_in, separate, variables_in
from tilegen.ir.nodes import (
    Block,
    Break,
    Buffer,
    Continue,
    For,
    If,
    Intrinsic,
    Parallel,
    Stmt,
    While,
)
from tilegen.ir.printer import show
from tilegen.ir.walk import blocks, walk
from tilegen.passes.allocate import Arena
from tilegen.passes.nodes import (
    Barrier,
    BulkCopy,
    Mma,
    MmaWait,
    Producer,
    RingStep,
    Team,
    TileLoop,
    is_thread_level,
    orders_memory,
    signals,
)
from tilegen.passes.taint import divergence, diverges
from tilegen.passes.unit import Unit, sites

#: "plain": by threads. "atomic". "tensor": by wgmma or tcgen05. "bulk": by TMA, perhaps still going.
Kind = Literal["plain", "atomic", "tensor", "bulk"]


class _Touch(NamedTuple):
    buffer: Buffer
    #: Bounds on the indices, if they are in the buffer's own terms.
    box: tuple[tuple[int, int], ...] | None
    writes: bool
    kind: Kind
    team: Threads
    #: Equal for accesses in which each element belongs to one thread, the same in both.
    owner: str = ""
    #: The threads that a barrier has since told of it.
    seen_by: Threads | None = None


Pending = frozenset[_Touch]


def synchronize(unit: Unit, body: Block, arena: Arena) -> Block:
    return _Synchronizer(unit, body, arena).block(body, unit.block, frozenset())[0]


def _is_asynchronous(stmt: Stmt) -> bool:
    if isinstance(stmt, Intrinsic):
        return stmt.name in ("tcgen05_copy_scales", "clc_try_cancel")
    return isinstance(stmt, BulkCopy | MmaWait) or (
        isinstance(stmt, Mma) and stmt.plan.completion != "none"
    )


class _Synchronizer:
    def __init__(self, unit: Unit, body: Block, arena: Arena) -> None:
        self._unit, self._arena = unit, arena
        every = list(sites(body, unit.block))
        self._by_hand = {site.team for site in every if signals(site.stmt)} - {unit.block}
        self._proxied = {
            access.buffer
            for stmt, _, _ in every
            if _is_asynchronous(stmt)
            for access in operands(stmt)
            if access.buffer.scope == "shared"
        }
        self._taint = divergence(unit, body)
        self._cache: dict[tuple[Stmt, Threads], Pending] = {}
        self._escaping: list[set[_Touch]] = []

    # What statements touch

    def _own(self, stmt: Stmt, team: Threads) -> Iterator[_Touch]:
        used = accesses(stmt) if isinstance(stmt, Parallel) else own_accesses(stmt)
        ring = getattr(stmt, "ring", None)
        if isinstance(stmt, RingStep):
            # A ring orders its own slots. What remains is their first filling, and cp.async's data.
            counts = not ring.empty and (
                stmt.step == "acquire" or (stmt.step == "wait" and not ring.full)
            )
            used = [write(tile.whole()) for tile in ring.tiles] if counts else []
        elif ring:
            used = [access for access in used if access.buffer not in ring.tiles]
        elif any(map(orders_memory, walk([stmt]) if isinstance(stmt, Parallel) else [stmt])):
            # One thread's acquire or release speaks for the whole block.
            yield from (_Touch(tensor, None, True, "atomic", team) for tensor in self._unit.written)
        direct = {a.region.buffer for a in operands(stmt)} if _is_asynchronous(stmt) else set()
        for access in used:
            scope = access.buffer.scope
            if scope in ("shared", "tmem") or access.buffer in self._unit.written:
                kind: Kind = "atomic" if access.atomic else "plain"
                if access.region.buffer in direct:
                    kind = "bulk" if isinstance(stmt, BulkCopy) else "tensor"
                if kind == "bulk" and access.atomic:
                    continue
                owner = "" if isinstance(stmt, Parallel) else self._owner(access)
                yield _Touch(access.buffer, self._box(access), access.writes, kind, team, owner)

    def _box(self, access: Access) -> tuple[tuple[int, int], ...] | None:
        region, bounds = access.region, self._unit.facts.bounds
        pairs = zip(map(bounds, region.starts), region.extents, strict=True)
        box = tuple((low, high + extent - 1) for (low, high), extent in pairs)
        return None if region.buffer.base else box

    def _owner(self, access: Access) -> str:
        kernel, threads = self._unit.kernel, np.arange(self._unit.block.count)
        for dim, index in enumerate(access.region.starts if not access.region.buffer.base else ()):
            used = variables_in(index)
            if (
                kernel.thread in used
                and used <= {kernel.thread, *kernel.blocks}
                and not loads_in(index)
            ):
                parts = separate(index, [kernel.thread])
                if parts and len(np.unique(evaluate(parts[0], {kernel.thread: threads}, 0))) == len(
                    threads
                ):
                    return f"{dim} {show(index)}"
        return ""

    def _all(self, stmt: Stmt, team: Threads) -> Pending:
        if (stmt, team) not in self._cache:
            inner = stmt.threads if isinstance(stmt, Team) else team
            nested = (
                []
                if isinstance(stmt, Parallel | Producer)
                else [s for b in blocks(stmt) for s in b]
            )
            self._cache[stmt, team] = frozenset(self._own(stmt, team)).union(
                *(self._all(child, inner) for child in nested)
            )
        return self._cache[stmt, team]

    # Hazards

    def _hazard(self, old: _Touch, new: _Touch) -> bool:
        if not (old.writes or new.writes) or not self._arena.overlap(old.buffer, new.buffer):
            return False
        if old.buffer is new.buffer:
            if old.kind == new.kind == "atomic" or (old.owner and old.owner == new.owner):
                return False
            ranges = zip(old.box, new.box, strict=True) if old.box and new.box else ()
            if any(a[1] < b[0] or b[1] < a[0] for a, b in ranges):
                return False
        if old.team == new.team and (old.team.count == 1 or old.kind == new.kind == "tensor"):
            return old.kind == "bulk"
        if old.kind != "bulk" and old.seen_by and old.seen_by.covers(new.team):
            return False
        return old.team.meets(new.team) or not (self._is_manual(old) and self._is_manual(new))

    def _is_manual(self, touch: _Touch) -> bool:
        return any(team.covers(touch.team) for team in self._by_hand)

    def _needs_fence(self, pending: Iterable[_Touch], team: Threads) -> bool:
        return any(
            touch.writes
            and touch.kind in ("plain", "atomic")
            and team.meets(touch.team)
            and not touch.seen_by
            and any(self._arena.overlap(touch.buffer, other) for other in self._proxied)
            for touch in pending
        )

    def _meet(self, barrier: Barrier, team: Threads, pending: Pending) -> tuple[Barrier, Pending]:
        """The barrier with the fence that it needs, and what is still pending after it."""
        fence = barrier.proxy_fence or self._needs_fence(pending, team)

        def after(touch: _Touch) -> Iterator[_Touch]:
            if (
                touch.kind == "bulk"
                and barrier.drain != "done"
                and (touch.writes or not barrier.drain)
            ):
                yield touch
            elif not team.covers(touch.team):
                yield touch
            elif team != self._unit.block:
                yield (
                    touch
                    if touch.seen_by and touch.seen_by.covers(team)
                    else touch._replace(seen_by=team)
                )

        return replace(barrier, proxy_fence=fence), frozenset(
            new for t in pending for new in after(t)
        )

    def _resolve(
        self, result: list[Stmt], stmt: Stmt, team: Threads, pending: Pending, hazards: list[_Touch]
    ) -> Pending:
        if not hazards or team.count == 1 or not self._unit.options.barriers:
            return pending
        bulk = [touch for touch in hazards if touch.kind == "bulk"]
        drain = "done" if any(touch.writes for touch in bulk) else "read" if bulk else None
        barrier, pending = self._meet(Barrier(drain=drain, span=stmt.span), team, pending)
        result.append(barrier)
        return pending

    # The walk

    def block(self, block: Block, team: Threads, pending: Pending) -> tuple[Block, Pending]:
        result: list[Stmt] = []
        for stmt in block:
            if isinstance(stmt, Barrier):
                stmt, pending = self._meet(stmt, team, pending)
            elif isinstance(stmt, Break | Continue):
                self._escaping[-1].update(pending)
            elif not isinstance(stmt, Producer):
                stmt, pending = self._statement(result, stmt, team, pending)
            result.append(stmt)
        return tuple(result), pending

    def _statement(
        self, result: list[Stmt], stmt: Stmt, team: Threads, pending: Pending
    ) -> tuple[Stmt, Pending]:
        whole = isinstance(stmt, Parallel) or not blocks(stmt) or diverges(stmt, self._taint)
        own = self._all(stmt, team) if whole else frozenset(self._own(stmt, team))
        # A loop or a team is made ready once, before it starts.
        ahead = own if whole or isinstance(stmt, If) else self._all(stmt, team)
        inside = stmt.threads if isinstance(stmt, Team) else None
        hazards = [
            old
            for old in (() if isinstance(stmt, MmaWait) or self._is_wait(stmt) else pending)
            if team.covers(old.team)
            and not (inside and inside.covers(old.team) and inside.count > 1)
            and not (old.kind == "bulk" and isinstance(stmt, For | While))
            and any(self._hazard(old, new) for new in ahead)
        ]
        pending = self._resolve(result, stmt, team, pending, hazards)
        if (whole or inside) and self._hands_over(stmt) and self._needs_fence(pending, team):
            result.append(Intrinsic("fence_proxy_async", span=stmt.span))
        if isinstance(stmt, Intrinsic) and stmt.name in ("sync_grid", "sync_cluster"):
            pending = self._meet(Barrier(), team, pending)[1]
        if whole:
            return stmt, pending | self._lasting(stmt, own)
        return self._compound(stmt, team, pending | own)

    def _is_wait(self, stmt: Stmt) -> bool:
        return isinstance(stmt, RingStep) and stmt.step == "wait"

    def _hands_over(self, stmt: Stmt) -> bool:
        if not self._unit.target.has_tma or not is_thread_level(stmt):
            return False
        arrivals = (
            s for s in walk([stmt]) if isinstance(s, Intrinsic) and s.name != "mbarrier_wait"
        )
        return any(signals(s) or s.name == "sync_cluster" for s in arrivals)

    def _lasting(self, stmt: Stmt, own: Pending) -> Pending:
        """The author waits for explicit asynchronous operations, and a ring for its own loads."""
        explicit = getattr(stmt, "asynchronous", False)
        explicit |= isinstance(stmt, Intrinsic) and (
            _is_asynchronous(stmt) or stmt.name == "cp_async"
        )
        if explicit or (isinstance(stmt, RingStep) and stmt.step == "acquire"):
            return frozenset()
        return own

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
