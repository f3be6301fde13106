"""Software pipelining: a loop issues the loads of a later trip, as in a multistage GEMM."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tilegen.ir.effects import reads, touched, writes
from tilegen.ir.expr import Expr, Var, cast, const, dtype_of, variable
from tilegen.ir.nodes import Block, Break, Continue, For, If, Let, Parallel, Stmt
from tilegen.ir.walk import blocks, contains, map_blocks
from tilegen.passes.analysis.slicing import slice_for
from tilegen.passes.nodes import Barrier, Mma, Ring, RingStep, Step
from tilegen.passes.plans import PlannedLoad
from tilegen.passes.program import Draft, TileProgram
from tilegen.passes.schedule.rings import Rings, into_ring
from tilegen.schedule import COMPUTE


def pipeline_loads(program: TileProgram) -> TileProgram:
    """Run the consumers' own loads `depth - 1` trips early, with a prologue for the first trips.

    Needs `schedule_loops`, which leaves these loads in place.
    Guarantees that each planned load now goes through a ring, and so empties `loads`. The one
    barrier in each trip shows both that this trip's slot is full, and that the last one's is free.
    If the loop has a barrier anyway after it has read a slot of TMA's, that slot is refilled there.

                                    acquire ring(a)
                                    for first < 2 kind='unroll'
                                      async copy of A[first] to a; commit ring(a)
        for k < 8 stages=3          for k < 8
          copy A[k] -> a      =>      wait ring(a)
          mma c += a @ b              barrier
                                      async copy of A[k + 2] to a, if k + 2 < 8; commit ring(a)
                                      mma c += a @ b
    """
    if not program.loads:
        return program
    draft, maker, groups = Draft.of(program), Rings(program, program.loads), defaultdict(list)
    for load in program.loads:
        groups[load.loop, load.is_bulk].append(load)
    rings = {maker.for_loads(loads, (COMPUTE,), 0): loads for loads in groups.values()}
    moved = {load.stmt for loads in rings.values() for load in loads}
    #: The rings that each loop fills for itself, by the loop's counter.
    by_loop: dict[Var, dict[Ring, list[PlannedLoad]]] = defaultdict(dict)
    for ring, loads in rings.items():
        assert loads[0].loop
        by_loop[loads[0].loop.var][ring] = loads

    def visit(block: Block) -> Iterator[Stmt]:
        for stmt in (stmt for stmt in block if stmt not in moved):
            rest = map_blocks(stmt, visit)
            if isinstance(stmt, For) and stmt.var in by_loop and rest is not stmt:
                yield from _run_ahead(draft, stmt, blocks(rest)[0], by_loop[stmt.var])
            else:
                yield rest

    return draft.finish(visit(program.body), loads=())


def _run_ahead(
    draft: Draft, loop: For, rest: Block, rings: dict[Ring, list[PlannedLoad]]
) -> Iterator[Stmt]:
    """`rest` is the loop's body without the loads."""
    fetches = {load.stmt: into_ring(load, ring) for ring in rings for load in rings[ring]}
    loads = slice_for(loop.body, fetches, private_arrays=False)
    dtype, span, meeting = dtype_of(loop.var), loop.span, _meeting(rest, rings)
    lead = next(iter(rings)).depth - (meeting is None)
    trips, first = variable("trips", dtype), variable("first", dtype)

    def steps(step: Step, chosen: Iterable[Ring] = rings) -> Block:
        return tuple(RingStep(step, ring, span=span) for ring in chosen)

    def issue(trip: Expr) -> Block:
        """cp.async groups are counted, so the trips past the end commit empty ones."""
        signalled = steps("commit", [ring for ring in rings if ring.full])
        real = If(trip < trips, (Let(loop.var, trip), *loads, *signalled), span=span)
        return real, *steps("commit", [ring for ring in rings if not ring.full])

    draft.facts.define(trips, cast(loop.extent, dtype))
    yield Let(trips, cast(loop.extent, dtype), span=span)
    yield from steps("acquire")
    yield For(first, const(lead), issue(first), "unroll", span=span)
    before, after = rest[: meeting or 0], rest[meeting or 0 :]
    body = *steps("wait"), *before, Barrier(span=span), *issue(loop.var + lead), *after
    yield replace(loop, extent=trips, body=body)


def _meeting(body: Block, rings: Iterable[Ring]) -> int | None:
    """Where the threads exchange values anyway, once they are done with this trip's slots.

    Only TMA's slots can be refilled there, since cp.async needs a barrier to show them full.
    """
    if not all(ring.full for ring in rings) or contains(body, Mma, Break, Continue):
        return None
    tiles = {tile for ring in rings for tile in ring.tiles}
    for n, stmt in enumerate(body):
        shared = any(tile.scope == "shared" for tile in reads(stmt) & writes(*body[:n]))
        if shared and isinstance(stmt, Parallel) and tiles.isdisjoint(touched(*body[n:])):
            return n
    return None
