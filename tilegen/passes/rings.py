"""Applies a schedule: every load that runs ahead passes its tile through a ring.

A producer's loads move to a slice of the kernel that an added thread runs. A consumer's loads move
to a slice of their loop's body that runs `depth - 1` trips early. The remaining copies become TMA
stores or loops.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import fields, replace

from tilegen.emitters.builder import Threads
from tilegen.emitters.scalars import packed_bits
from tilegen.errors import CompileError
from tilegen.ir.effects import accesses, independent, own_accesses, writes
from tilegen.ir.expr import cast, const, dtype_of, variable
from tilegen.ir.nodes import Block, Buffer, Copy, For, If, Intrinsic, Let, Parallel, Stmt
from tilegen.ir.walk import map_blocks, walk
from tilegen.passes.coalescing import coalesced
from tilegen.passes.expand import as_loop
from tilegen.passes.nodes import (
    AsyncLoop,
    Barrier,
    BulkCopy,
    Mma,
    Producer,
    Ring,
    RingStep,
    Team,
)
from tilegen.passes.schedule import Load, tma_plan
from tilegen.passes.slicing import slice_for
from tilegen.passes.unit import Unit

#: Types that a TMA reduction can add (PTX ISA 9.7.9.25.5.3).
_BULK_ADDS = ("float16", "bfloat16", "float32", "int32", "uint32", "uint64")


def apply_schedule(unit: Unit, body: Block, loads: list[Load]) -> Block:
    return _Rings(unit, body, loads).run(body)


def _fields(stmt: Stmt) -> dict[str, object]:
    return {field.name: getattr(stmt, field.name) for field in fields(stmt)}


def _orders_memory(stmt: Stmt) -> bool:
    if not isinstance(stmt, Intrinsic):
        return False
    if stmt.name == "atomic":
        return stmt.args[1] != "relaxed" or stmt.result is not None
    return stmt.name in ("atomic_store", "sync_grid", "sync_cluster", "extern")


class _Rings:
    def __init__(self, unit: Unit, body: Block, loads: list[Load]) -> None:
        self._unit = unit
        self._loads = {load.stmt: load for load in loads}
        self._global_uses = Counter(a.buffer for a in accesses(*body) if a.buffer.scope == "global")
        copies = [s for s in walk(body) if isinstance(s, Copy) and s.dst.buffer.scope == "global"]
        self._copied_to = Counter((copy.dst.buffer, copy.add) for copy in copies)
        self._signals_other_blocks = any(map(_orders_memory, walk(body)))
        self._async_readers: dict[Buffer, set[str]] = defaultdict(set)
        for stmt in (stmt for stmt in walk(body) if stmt not in self._loads):
            for access in own_accesses(stmt):
                how = stmt.plan.completion if isinstance(stmt, Mma) else "none"
                self._async_readers[access.buffer].add(how)
        # Loads that are waited for together, and released together, share their barriers.
        groups: dict[object, list[Load]] = defaultdict(list)
        for load in loads:
            ahead = load.role == "consumer"
            groups[
                (load.loop, bool(load.tma)) if ahead else (load.first_use, load.last_use)
            ].append(load)
        self._groups = {self._ring(group): group for group in groups.values()}
        self._before: dict[Stmt, list[Stmt]] = defaultdict(list)
        self._after: dict[Stmt, list[Stmt]] = defaultdict(list)

    def _ring(self, loads: list[Load]) -> Ring:
        first, tiles = loads[0], tuple(load.tile for load in loads)
        readers = set().union(*(self._async_readers[tile] for tile in tiles))
        own_fill = any(not isinstance(load.stmt, Copy) for load in loads)
        by_commit = first.role == "producer" and readers == {"barrier"}

        def barriers(name: str, arrivals: int) -> Buffer:
            counts = (arrivals,) * first.depth
            return Buffer(
                f"{tiles[0].name}_{name}", (first.depth,), "uint64", "barrier", arrivals=counts
            )

        full = barriers("full", 1) if first.tma else None
        empty = (
            barriers("empty", 1 if by_commit else first.team.warps)
            if first.role == "producer"
            else None
        )
        return Ring(tiles, first.depth, full, empty, by_commit, own_fill or "none" in readers)

    def _fetch(self, load: Load, ring: Ring) -> Stmt:
        if load.tma:
            return BulkCopy(**_fields(load.stmt), plan=load.tma, ring=ring)
        return AsyncLoop(**_fields(self._as_loop(load.stmt, load.team)), ring=ring)

    def _as_loop(self, stmt: Stmt, team: Threads) -> Parallel:
        if isinstance(stmt, Parallel):
            return stmt
        assert isinstance(stmt, Copy)
        loop = as_loop(stmt.src, stmt.dst, stmt.span, add=stmt.add)
        return replace(loop, layout=coalesced(loop, team.warps, self._unit.facts))

    def run(self, body: Block) -> Block:
        produced: dict[Stmt, Block] = {}
        for ring, loads in self._groups.items():
            if not ring.empty:
                continue
            produced |= {load.stmt: (self._fetch(load, ring),) for load in loads}
            first, last = loads[0], loads[-1]
            produced[first.stmt] = (
                RingStep("acquire", ring, span=first.stmt.span),
                *produced[first.stmt],
            )
            produced[last.stmt] += (RingStep("commit", ring, span=last.stmt.span),)
            self._before[first.first_use].append(RingStep("wait", ring, span=first.first_use.span))
            self._after[first.last_use].append(RingStep("release", ring, span=first.last_use.span))
        consumer = self._block(body, self._unit.block)
        if not produced:
            return consumer
        return (Producer(slice_for(body, produced, private_arrays=True)), *consumer)

    def _block(self, block: Block, team: Threads) -> Block:
        result: list[Stmt] = []
        copying: list[Stmt] = []
        for stmt in block:
            new = [*self._before[stmt], *self._statement(stmt, team), *self._after[stmt]]
            plain_load = len(new) == 1 and isinstance(new[0], AsyncLoop)
            # Loads in a row are all in flight together.
            if (
                new
                and copying
                and not (plain_load and all(independent(s, new[0]) for s in copying))
            ):
                result += _wait_for_copies(copying)
            copying += new if plain_load else []
            result += new
        return (*result, *_wait_for_copies(copying))

    def _statement(self, stmt: Stmt, team: Threads) -> Iterator[Stmt]:
        if stmt in self._loads:
            return
        if isinstance(stmt, Copy):
            yield from self._copy(stmt, team)
        elif isinstance(stmt, Parallel):
            yield stmt
        else:
            inner = stmt.threads if isinstance(stmt, Team) else team
            new = map_blocks(stmt, lambda block: self._block(block, inner))
            rings = [
                r for r, loads in self._groups.items() if loads[0].loop is stmt and not r.empty
            ]
            yield from (
                self._run_ahead(stmt, new, rings) if isinstance(stmt, For) and rings else [new]
            )

    def _run_ahead(self, loop: For, rest: For, rings: list[Ring]) -> Iterator[Stmt]:
        """The barrier after each wait shows both that the slot is full and that the last is free."""
        fetches = {load.stmt: (self._fetch(load, r),) for r in rings for load in self._groups[r]}
        loads = slice_for(loop.body, fetches, private_arrays=False)
        trips, lead, span = variable("trips", dtype_of(loop.var)), rings[0].depth - 1, loop.span

        def steps(step: str, chosen: list[Ring]) -> Block:
            return tuple(RingStep(step, ring, span=span) for ring in chosen)

        def issue(trip: object) -> Stmt:
            # Groups are counted, so the trips past the end commit empty ones.
            idle = tuple(Intrinsic("cp_async_commit", span=span) for r in rings if not r.full)
            return If(
                trip < trips,
                (Let(loop.var, trip), *loads, *steps("commit", rings)),
                idle,
                span=span,
            )

        first = variable("first", dtype_of(loop.var))
        yield Let(trips, cast(loop.extent, dtype_of(loop.var)), span=span)
        yield from steps("acquire", rings)
        yield For(first, const(lead), (issue(first),), "unroll", span=span)
        head = (*steps("wait", rings), Barrier(span=span), issue(loop.var + lead))
        yield replace(rest, extent=trips, body=(*head, *rest.body))

    def _copy(self, copy: Copy, team: Threads) -> Iterator[Stmt]:
        unit, loading = self._unit, copy.dst.buffer.scope == "shared"
        tensor, tile = (copy.src, copy.dst) if loading else (copy.dst, copy.src)
        if copy.asynchronous:
            plan = tma_plan(unit, tensor, tile)
            if isinstance(plan, str):
                raise CompileError(
                    f"TMA cannot do this copy: {plan}\nUse T.copy instead.", copy.span
                )
        elif loading or not (unit.target.has_tma and unit.options.tma and copy.allow_tma):
            plan = ""
        else:
            plan = self._unsafe_store(copy, team) or tma_plan(unit, tensor, tile)
        if not isinstance(plan, str):
            unit.conditions.append(plan.condition)
            unit.note(
                "schedule",
                f"{tile.buffer.name}: by TMA, {len(plan.boxes)} x {plan.recipe.box}",
                copy.span,
            )
            yield BulkCopy(**_fields(copy), plan=plan)
            return
        if plan:
            unit.note("schedule", f"{tile.buffer.name}: by plain stores, since {plan}", copy.span)
        loop = self._as_loop(copy, team)
        yield AsyncLoop(**_fields(loop)) if loading and not copy.add else loop

    def _unsafe_store(self, copy: Copy, team: Threads) -> str:
        """Why a store must not be left to finish in its own time, or nothing."""
        tensor, facts = copy.dst.buffer, self._unit.facts
        if team != self._unit.block:
            return "only some warps run it"
        if self._global_uses[tensor.base or tensor] != self._copied_to[tensor, copy.add]:
            return f"the kernel has other kinds of access to {tensor.name}"
        if any(facts.bounds(start)[0] < 0 for start in copy.dst.starts):
            return "it may start before the tensor does"
        if not facts.divides(128, tensor.shape[-1] * packed_bits(tensor.dtype)):
            return f"the rows of {tensor.name} do not end at a multiple of 16 bytes"
        if self._signals_other_blocks:
            return "other blocks may be told that it is done"
        return (
            f"TMA cannot add {tensor.dtype}" if copy.add and tensor.dtype not in _BULK_ADDS else ""
        )


def _wait_for_copies(copying: list[Stmt]) -> list[Stmt]:
    """Loads that are used at once pass through a ring of one slot."""
    if not copying:
        return []
    ring, span = (
        Ring(tuple(dict.fromkeys(t for s in copying for t in writes(s))), 1),
        copying[-1].span,
    )
    copying.clear()
    return [RingStep("commit", ring, span=span), RingStep("wait", ring, span=span)]
