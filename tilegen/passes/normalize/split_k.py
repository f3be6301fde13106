"""Split-K and stream-K: lets several blocks each take a run of the trips of a tile's long sum."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from math import prod

from tvm import tirx

from tilegen.hardware.atoms import F32
from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.targets import WARPGROUP_THREADS
from tilegen.ir.effects import access_counts, accesses, reads, replaces, touched, writes
from tilegen.ir.evaluate import evaluate
from tilegen.ir.expr import (
    Expr,
    cast,
    ceildiv,
    const,
    constant,
    dtype_of,
    loads_in,
    same,
    variable,
)
from tilegen.ir.nodes import Buffer, For, Gemm, Intrinsic, Let, Parallel, Stmt, Store
from tilegen.ir.walk import contains, find, substitute_in, walk
from tilegen.passes.analysis.host import host_knows, surely_runs
from tilegen.passes.analysis.occupancy import may_add_role
from tilegen.passes.analysis.statements import (
    has_signals,
    is_intrinsic,
    is_load,
    jumps_out,
    widens,
    zeroed_by,
)
from tilegen.passes.analysis.waves import default_parts, joining_trips, streaming
from tilegen.passes.nodes import ThreadGroup
from tilegen.passes.plans import Piece, SharedSum, Stream, StreamCosts
from tilegen.passes.program import SLOW, Draft, TileProgram

#: Stream-K numbers the trips of a few waves in 32 bits.
_LONGEST = 2**16


def split_k(program: TileProgram) -> TileProgram:
    """Cut a long accumulating loop down to one block's run of trips, if blocks would be idle.

    A small grid grows by a fixed number of parts for each tile (split-K). Any other that may end in
    a thin wave leaves the run open, for `schedule_tiles` to deal out (stream-K).

    Needs `simplify`, for the ranges of the grid and of the trips.
    Guarantees that `shared_sum` describes the loop, and that its end is marked for `join_sums`.

        for k < 64 stages=3          for k < count stages=3
          gemm c=total, A[k]           gemm c=total, A[k + first]
        copy total -> C        =>    end_of_sum()
                                     copy total -> C
    """
    draft, options = Draft.of(program), program.options
    is_off = options.split_k == 1 and not options.stream_k
    position, totals = (0, ()) if is_off else _splittable(program)
    if not totals or not isinstance(loop := program.body[position], For):
        if (options.split_k or 1) > 1 or options.stream_k:
            needs = "a pipelined loop that only adds products to cleared fragments"
            text = f"the sum is taken by one block: split_k and stream_k need {needs}"
            draft.note(SLOW, text, program.kernel.span)
        return draft.finish(program.body)
    most_tiles = prod(draft.facts.bounds(extent)[1] for extent in program.kernel.grid)
    fewest_trips, together = draft.facts.bounds(loop.extent)[0], _together(program, loop)
    usual = default_parts(most_tiles, fewest_trips, program.target, together)
    why = _why_no_stream(program, loop)
    if options.stream_k and (options.split_k or 1) == 1:
        if not why:
            return _streamed(draft, position, totals, StreamCosts())
        draft.note(SLOW, f"no stream-K: {why}", loop.span)
    if (parts := options.split_k or usual) > 1:
        return _split(draft, position, totals, parts)
    if options.stream_k is None and not options.split_k:
        if not why and _may_pay(program, loop, costs := _costs(program, loop, totals)):
            return _streamed(draft, position, totals, costs)
        why = why or "it is estimated to gain too little, or the loop's length is not fixed"
        draft.decline("stream-K", why, program.kernel.span)
    return draft.finish(program.body)


# Which loops are sums


def _additions(stmt: Stmt, total: Buffer) -> int:
    """How many of the statement's own accesses do nothing but add to the fragment."""
    if isinstance(stmt, Gemm):
        return int(stmt.c.buffer is total and constant(stmt.clear) == 0)
    if isinstance(stmt, Store) and stmt.buffer is total and isinstance(stmt.value, tirx.Add):
        return 2 * any(same(x, total.load(stmt.indices)) for x in (stmt.value.a, stmt.value.b))
    return 0


def _summed_in(loop: Stmt, zeros: set[Buffer], left: Counter[Buffer]) -> tuple[Buffer, ...]:
    """The fragments, if all that a loop of GEMMs leaves behind is what it has added to them.

    `zeros` has the fragments that are still cleared, and `left` counts the accesses after it.
    """
    if not isinstance(loop, For) or not loop.stages or jumps_out(loop.body):
        return ()
    if not any(isinstance(stmt, Gemm) for stmt in loop.body):
        return ()
    counts, written = access_counts(loop), writes(loop)
    totals = tuple(
        total
        for total in counts
        if total in zeros and total in written and total.dtype in (F32, "int32", "float64")
        if counts[total] == sum(_additions(stmt, total) for stmt in walk(loop.body))
    )
    first = {buffer: stmt for stmt in reversed(loop.body) for buffer in touched(stmt)}
    for scratch in written.difference(totals):
        if scratch.scope == "global" or scratch not in replaces(first[scratch]) or left[scratch]:
            return ()
    return tuple(total for total in totals if left[total])


def _splittable(program: TileProgram) -> tuple[int, tuple[Buffer, ...]]:
    """The position of a loop whose trips several blocks could share, and its sums."""
    body = program.body
    if program.kernel.cluster != (1, 1, 1) or contains(body, ThreadGroup) or has_signals(*body):
        return 0, ()
    left, zeros = access_counts(*body), set[Buffer]()
    for position, stmt in enumerate(body):
        # Every part repeats all that comes before the loop.
        acts = contains([stmt], Intrinsic) and not is_intrinsic(stmt, "assume")
        if acts or not program.written.isdisjoint(touched(stmt)):
            break
        left.subtract(access_counts(stmt))
        if totals := _summed_in(stmt, zeros, left):
            return position, totals
        zeros.difference_update(touched(stmt))
        zeros.update(filter(None, [zeroed_by(stmt)]))
    return 0, ()


# Whether it pays


def _bytes(*tiles: Buffer) -> int:
    return sum(tile.size * packed_bits(tile.dtype) // 8 for tile in tiles)


def _together(program: TileProgram, loop: For) -> int:
    """One warpgroup that works on its operands or results leaves gaps for a second block."""
    works = any(not is_load(stmt) or widens(stmt) for stmt in find(loop.body, Parallel))
    return 2 if works and program.kernel.threads <= WARPGROUP_THREADS else 1


def _costs(program: TileProgram, loop: For, totals: tuple[Buffer, ...]) -> StreamCosts:
    target, machine, multiplying = program.target, program.target.machine, 0.0
    for gemm in find(loop.body, Gemm):
        depth = gemm.a.extents[gemm.dims[0][not gemm.transpose_a]]
        fmas = prod(gemm.c.extents) * depth * packed_bits(gemm.a.buffer.dtype) / 16
        multiplying += fmas / machine.tensor_fmas
    loads = [_bytes(a.buffer) for a in accesses(*filter(is_load, loop.body)) if a.writes]
    alone = max(multiplying, sum(loads) / machine.port_bytes)
    pairs = program.kernel.threads > WARPGROUP_THREADS or not contains(loop.body, Parallel)
    if target.has_tcgen05:
        pairs = all(total.shape[0] >= WARPGROUP_THREADS for total in totals)
    from_l2 = sum(loads) - max(loads, default=0) / 2 * pairs
    # Each fixed tensor crosses from DRAM at least once, over all the trips of all the tiles.
    tensors = (b for b in reads(loop) if b.scope == "global" and None not in map(constant, b.shape))
    trips = prod(program.facts.bounds(n)[1] for n in (*program.kernel.grid, loop.extent))
    from_dram = min(_bytes(*tensors) / max(trips, 1), from_l2)
    crowded = max(from_l2 / machine.l2_bytes_per_ns, from_dram / machine.dram_bytes_per_ns)
    percent = round(100 * machine.cycles(crowded) * machine.multiprocessors / alone)
    return StreamCosts(joining_trips(_bytes(*totals), alone, target), max(percent, 100))


def _why_no_stream(program: TileProgram, loop: For) -> str:
    if not may_add_role(program, program.body) or program.options.persistent is False:
        return "it needs persistent blocks, and so a producer role"
    if not program.speculative:
        return "the variant for unaligned rows has no registers to spare"
    if not host_knows(program, loop.extent):
        return "the loop's length must be the same in every block, and follow from sizes"
    return ""


def _may_pay(program: TileProgram, loop: For, costs: StreamCosts) -> bool:
    """A loop of run-time length may be short, and then should carry no code for a join."""
    trips, extents = constant(loop.extent), list(map(constant, program.kernel.grid))
    if trips is None or trips > _LONGEST:
        return False
    if None in extents:
        return trips > 2 * costs.joining
    tiles, places = (
        variable("tiles"),
        const(program.target.multiprocessors * _together(program, loop)),
    )
    chosen = streaming(tiles, const(trips), places, places, costs, program.target)
    return bool(evaluate(chosen.tiles, {tiles: prod(extent or 0 for extent in extents)}))


# The rewrites


def _cut(draft: Draft, position: int, first: Expr, count: Expr, *names: Stmt) -> list[Stmt]:
    """The body with `count` trips of the loop, from `first` on."""
    body, loop = list(draft.body), draft.body[position]
    assert isinstance(loop, For)
    trip = variable(loop.var.name, dtype_of(loop.var))
    trips = substitute_in(loop.body, {loop.var: trip + cast(first, dtype_of(trip))})
    mine = replace(loop, var=trip, extent=cast(count, dtype_of(loop.extent)), body=trips)
    body[position : position + 1] = *names, mine, Intrinsic("end_of_sum", span=loop.span)
    return body


def _streamed(
    draft: Draft, position: int, totals: tuple[Buffer, ...], costs: StreamCosts
) -> TileProgram:
    loop, first, count = draft.body[position], variable("first_trip"), variable("trips")
    assert isinstance(loop, For)
    runs = surely_runs(draft, loop.extent)
    draft.facts.count(first, loop.extent if runs else tirx.Max(loop.extent, 1))
    draft.facts.count(count, tirx.Max(loop.extent, 1) + 1, int(runs))
    draft.facts.learn(body := _cut(draft, position, first, count))
    stream = Stream(loop.extent, first, count, costs, _together(draft, loop))
    return draft.finish(body, shared_sum=SharedSum(totals, loop.span, stream=stream))


def _split(draft: Draft, position: int, totals: tuple[Buffer, ...], parts: int) -> TileProgram:
    """The parts of a tile are neighbours along the grid's z."""
    kernel, facts, loop = draft.kernel, draft.facts, draft.body[position]
    assert isinstance(loop, For)
    draft.note(
        "schedule", f"the sum is split among {parts} blocks, and added up in order", loop.span
    )
    x, y, z = (cast(extent, "int32") for extent in kernel.grid)
    launched = variable("block_z")
    facts.count(launched, z * parts)
    part, depth = launched % parts, cast(launched // parts, dtype_of(kernel.blocks[2]))
    column, row, layer = (cast(index, "int32") for index in (*kernel.blocks[:2], depth))
    tile, tiles, nth = (layer * y + row) * x + column, x * y * z, variable("nth")
    trips = variable("trips", dtype_of(loop.extent)) if loads_in(loop.extent) else loop.extent
    names = [] if trips is loop.extent else [Let(trips, loop.extent, span=loop.span)]
    share = ceildiv(trips, parts)
    first = share * cast(part, dtype_of(share))
    body = _cut(draft, position, first, tirx.Min(share, trips - first), *names)
    facts.learn(result := substitute_in(tuple(body), {kernel.blocks[2]: depth}))
    piece = Piece(const(parts), part, tile, tiles, nth, tile * parts + nth, tiles * parts)
    grid, indices = (*kernel.grid[:2], z * parts), (*kernel.blocks[:2], launched)
    return draft.finish(
        result,
        kernel=replace(kernel, grid=grid, blocks=indices),
        shared_sum=SharedSum(totals, loop.span, piece),
    )
