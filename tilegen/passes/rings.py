"""Applies a schedule: every load that runs ahead passes its tile through a ring.

A producer's loads move to a slice of the kernel that an added thread runs. A consumer's loads move
to a slice of their loop's body that runs `depth - 1` trips early.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tilegen.ir.effects import own_accesses
from tilegen.ir.expr import Expr, cast, const, dtype_of, variable
from tilegen.ir.nodes import Block, Buffer, Copy, For, If, Let, Parallel, Stmt
from tilegen.ir.walk import contains, map_blocks, rewrite, swap_buffers, walk
from tilegen.passes.copies import copy_loop
from tilegen.passes.nodes import (
    AsyncLoop,
    Barrier,
    BulkCopy,
    Mma,
    Producer,
    Ring,
    RingStep,
    Step,
    Team,
    barriers,
    recast,
    split_roles,
)
from tilegen.passes.schedule import Load
from tilegen.passes.slicing import slice_for
from tilegen.passes.unit import Unit


def apply_schedule(unit: Unit, body: Block, loads: list[Load]) -> Block:
    return _shared(unit, _Rings(unit, body, loads).run(body))


class _Rings:
    def __init__(self, unit: Unit, body: Block, loads: list[Load]) -> None:
        self._unit = unit
        self._moved = {load.stmt for load in loads}
        #: How each tile's users complete; "none" for ordinary loads and stores.
        self._users: dict[Buffer, set[str]] = defaultdict(set)
        for stmt in (stmt for stmt in walk(body) if stmt not in self._moved):
            for access in own_accesses(stmt):
                self._users[access.buffer].add(
                    stmt.plan.completion if isinstance(stmt, Mma) else "none"
                )
        # Loads that are waited for together, and released together, share their barriers.
        groups: dict[object, list[Load]] = defaultdict(list)
        for load in loads:
            by_trip = load.loop, bool(load.tma)
            groups[by_trip if load.role == "consumer" else (load.first_use, load.last_use)].append(
                load
            )
        self._loads = {self._ring(group): group for group in groups.values()}
        #: The rings that each loop fills for itself.
        self._own: dict[Stmt | None, list[Ring]] = defaultdict(list)
        for ring in (ring for ring in self._loads if not ring.empty):
            self._own[self._loads[ring][0].loop].append(ring)
        self._before: dict[Stmt, list[Stmt]] = defaultdict(list)
        self._after: dict[Stmt, list[Stmt]] = defaultdict(list)

    def _ring(self, loads: list[Load]) -> Ring:
        first, tiles = loads[0], tuple(load.tile for load in loads)
        users = set().union(*(self._users[tile] for tile in tiles))
        produced = first.role == "producer"
        by_commit = produced and users == {"barrier"}
        releases = 1 if by_commit else first.team.warps
        full = barriers(tiles[0], "full", first.depth, 1) if first.tma else None
        empty = barriers(tiles[0], "empty", first.depth, releases) if produced else None
        return Ring(tiles, first.depth, full, empty, by_commit, generic="none" in users)

    def _fetch(self, load: Load, ring: Ring) -> Stmt:
        if load.tma:
            return recast(load.stmt, BulkCopy, plan=load.tma, ring=ring)
        stmt = load.stmt
        loop = copy_loop(self._unit, stmt, load.team) if isinstance(stmt, Copy) else stmt
        return recast(loop, AsyncLoop, ring=ring)

    def run(self, body: Block) -> Block:
        produced: dict[Stmt, Block] = {}
        for ring, loads in self._loads.items():
            if ring.empty:
                produced |= {load.stmt: (self._fetch(load, ring),) for load in loads}
                first, last = loads[0].stmt, loads[-1].stmt
                produced[first] = RingStep("acquire", ring, span=first.span), *produced[first]
                produced[last] += (RingStep("commit", ring, span=last.span),)
                first, last = loads[0].first_use, loads[0].last_use
                self._before[first].append(RingStep("wait", ring, span=first.span))
                self._after[last].append(RingStep("release", ring, span=last.span))
        roles = [Producer(slice_for(body, produced, private_arrays=True))] if produced else []
        return (*roles, *self._block(body))

    def _block(self, block: Block) -> Iterator[Stmt]:
        for stmt in block:
            yield from self._before[stmt]
            if stmt not in self._moved:
                new = stmt if isinstance(stmt, Parallel) else map_blocks(stmt, self._block)
                rings = self._own.get(stmt)
                if rings and isinstance(stmt, For) and isinstance(new, For):
                    yield from self._run_ahead(stmt, new, rings)
                else:
                    yield new
            yield from self._after[stmt]

    def _run_ahead(self, loop: For, rest: For, rings: list[Ring]) -> Iterator[Stmt]:
        """The barrier after each wait shows that one slot is full, and that the last is free."""
        fetches = {load.stmt: (self._fetch(load, r),) for r in rings for load in self._loads[r]}
        loads = slice_for(loop.body, fetches, private_arrays=False)
        dtype, lead, span = dtype_of(loop.var), rings[0].depth - 1, loop.span
        trips, first = variable("trips", dtype), variable("first", dtype)

        def steps(step: Step, chosen: list[Ring] = rings) -> Block:
            return tuple(RingStep(step, ring, span=span) for ring in chosen)

        def issue(trip: Expr) -> Block:
            """Groups are counted, so the trips past the end commit empty ones."""
            signalled = steps("commit", [ring for ring in rings if ring.full])
            real = If(trip < trips, (Let(loop.var, trip), *loads, *signalled), span=span)
            return real, *steps("commit", [ring for ring in rings if not ring.full])

        self._unit.facts.define(trips, cast(loop.extent, dtype))
        yield Let(trips, cast(loop.extent, dtype), span=span)
        yield from steps("acquire")
        yield For(first, const(lead), issue(first), "unroll", span=span)
        head = *steps("wait"), Barrier(span=span), *issue(loop.var + lead)
        yield replace(rest, extent=trips, body=(*head, *rest.body))


def _shared(unit: Unit, body: Block) -> Block:
    """Loops that load the same tiles one after another go through one ring.

    A producer may run ahead into the next loop, so rings of their own could not share memory. A
    ring of tcgen05 operands is left alone, since its loop may move to an issuer.
    """
    _, consumer = split_roles(body)
    loops = [stmt for stmt in walk(consumer) if isinstance(stmt, For)]
    kinds: dict[object, tuple[Ring, set[Stmt]]] = {}
    rings: dict[Ring, Ring] = {}
    for loop in loops:
        for ring in (s.ring for s in loop.body if isinstance(s, RingStep) and s.step == "wait"):
            if not ring.empty or ring.depth < 2 or ring.released_by_commit:
                continue
            tiles = tuple((unit.origin(tile), unit.layouts[tile]) for tile in ring.tiles)
            kind = tiles, ring.empty.arrivals, ring.generic
            first, inside = kinds.setdefault(kind, (ring, set()))
            if loop not in inside:
                inside.update(walk([loop]))
                rings[ring] = first
    rings = {old: new for old, new in rings.items() if old is not new}
    same = {a: b for old, new in rings.items() for a, b in zip(old.tiles, new.tiles, strict=True)}

    def change(stmt: Stmt) -> list[Stmt]:
        if isinstance(stmt, RingStep | BulkCopy) and stmt.ring in rings:
            stmt = replace(stmt, ring=rings[stmt.ring])
        return [swap_buffers(stmt, same, deep=False)]

    return rewrite(body, change) if rings and not contains(consumer, Team) else body
