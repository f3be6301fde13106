"""Split-K: shares a GEMM's long sum among blocks that would otherwise be idle."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import reduce
from math import ceil, prod

from tvm import tirx

from tilegen.hardware.atoms import F32
from tilegen.hardware.targets import Target
from tilegen.ir.effects import access_counts, element, replaces, touched, writes
from tilegen.ir.expr import Expr, cast, ceildiv, const, constant, dtype_of, loads_in, variable
from tilegen.ir.nodes import Block, Buffer, For, Gemm, If, Intrinsic, Let, Parallel, Stmt, Store
from tilegen.ir.walk import contains, substitute_in
from tilegen.passes.analysis.statements import has_signals, jumps_out, zeroed_by
from tilegen.passes.nodes import ThreadGroup, fill
from tilegen.passes.program import SLOW, Draft, TileProgram

#: The last block adds the parts by itself, in code that grows with their number.
_MOST_PARTS = 8
#: Of a usual tile, 128 x 128 x 64: the bytes that a trip loads, and those of its sum.
_TRIP_BYTES, _SUM_BYTES = 2 * 128 * 64 * 2, 128 * 128 * 4


def default_parts(tiles: int, trips: int, target: Target) -> int:
    """Among how many blocks each tile's sum is split, unless the author says; 1 for no split.

    There must be a multiprocessor for each part, and a part's loads must take as long as it takes
    to join two parts: to write a sum, count the block in, and read both sums.
    """
    machine = target.machine
    joining = 3 * (_SUM_BYTES / machine.port_bytes + machine.cycles(machine.l2_latency_ns))
    fewest_trips = ceil(joining / (_TRIP_BYTES / machine.port_bytes))
    idle = target.multiprocessors // max(tiles, 1)
    return max(min(idle, trips // fewest_trips, _MOST_PARTS), 1)


def split_k(program: TileProgram) -> TileProgram:
    """Share the trips of a long accumulating loop among several blocks, if the grid is small.

    Needs `simplify`, for the ranges of the grid and of the trips.
    Guarantees the same result in every run: each block writes its part to a workspace, and the
    last to finish adds the parts in order and runs the epilogue.

        for k < 64 stages=3          for k < 16 stages=3       (in each of 4 blocks)
          gemm c=total, ...            gemm c=total, ...
        copy total -> C        =>    total_parts[tile, part, i, j] = total[i, j]
                                     if this block is the last to count itself in
                                       total[i, j] = total_parts[tile, 0, i, j] + ...
                                       copy total -> C
    """
    draft, body, asked = Draft.of(program), program.body, program.options.split_k
    position, total = _splittable(program, body) if asked != 1 else (0, None)
    if not total or not isinstance(loop := body[position], For):
        if (asked or 1) > 1:
            needs = "a pipelined loop that only adds products to a cleared fragment"
            text = f"the sum is taken by one block: split_k needs {needs}"
            draft.note(SLOW, text, program.kernel.span)
        return draft.finish(body)
    most_tiles = prod(draft.facts.bounds(extent)[1] for extent in program.kernel.grid)
    parts = asked or default_parts(most_tiles, draft.facts.bounds(loop.extent)[0], program.target)
    if parts < 2:
        return program
    text = f"the sum is split among {parts} blocks, and added up in order"
    draft.note("schedule", text, loop.span)
    return _split(draft, position, loop, total, parts)


def _summed_in(loop: Stmt, zeros: set[Buffer], left: Counter[Buffer]) -> Buffer | None:
    """The fragment, if all that the loop leaves behind is its GEMMs' sum in that fragment.

    `zeros` has the fragments that are still cleared, and `left` counts the accesses after it.
    """
    if not isinstance(loop, For) or not loop.stages or jumps_out(loop.body):
        return None
    gemms = [stmt for stmt in loop.body if isinstance(stmt, Gemm)]
    total = gemms[-1].c.buffer if gemms else None
    adding = [g for g in gemms if g.c.buffer is total and constant(g.clear) == 0]
    if total is None or total not in zeros or access_counts(loop)[total] != len(adding):
        return None
    first = {buffer: stmt for stmt in reversed(loop.body) for buffer in touched(stmt)}
    for scratch in writes(loop) - {total}:
        if scratch.scope == "global" or scratch not in replaces(first[scratch]) or left[scratch]:
            return None
    return total


def _splittable(program: TileProgram, body: Block) -> tuple[int, Buffer | None]:
    """The position of a loop whose trips several blocks could share, and its sum."""
    if program.kernel.cluster != (1, 1, 1) or contains(body, ThreadGroup) or has_signals(*body):
        return 0, None
    left, zeros = access_counts(*body), set[Buffer]()
    for position, stmt in enumerate(body):
        # Every part repeats all that comes before the loop.
        if contains([stmt], Intrinsic) or not program.written.isdisjoint(touched(stmt)):
            break
        left.subtract(access_counts(stmt))
        total = _summed_in(stmt, zeros, left)
        if total and total.dtype in (F32, "int32", "float64"):
            return position, total
        zeros.difference_update(touched(stmt))
        zeros.update(filter(None, [zeroed_by(stmt)]))
    return 0, None


def _split(draft: Draft, position: int, loop: For, total: Buffer, parts: int) -> TileProgram:
    """The parts of a tile are neighbours along the grid's z."""
    kernel, facts, body = draft.kernel, draft.facts, draft.body
    x, y, z = (cast(extent, "int32") for extent in kernel.grid)
    launched = variable("block_z")
    facts.count(launched, z * parts)
    part, depth = launched % parts, cast(launched // parts, dtype_of(kernel.blocks[2]))
    column, row, layer = (cast(index, "int32") for index in (*kernel.blocks[:2], depth))
    tile = (layer * y + row) * x + column
    trips = variable("trips", dtype_of(loop.extent)) if loads_in(loop.extent) else loop.extent
    names = [] if trips is loop.extent else [Let(trips, loop.extent, span=loop.span)]
    share = ceildiv(trips, parts)
    first, trip = share * cast(part, dtype_of(share)), variable(loop.var.name, dtype_of(loop.var))
    mine = replace(
        loop,
        var=trip,
        extent=tirx.Min(share, trips - first),
        body=substitute_in(loop.body, {loop.var: trip + cast(first, dtype_of(trip))}),
    )
    ending = _joined(draft, total, tile, part, x * y * z, parts, body[position + 1 :], loop)
    result = substitute_in((*body[:position], *names, mine, *ending), {kernel.blocks[2]: depth})
    facts.learn(result)
    grid, indices = (*kernel.grid[:2], z * parts), (*kernel.blocks[:2], launched)
    return draft.finish(result, kernel=replace(kernel, grid=grid, blocks=indices))


def _joined(
    draft: Draft,
    total: Buffer,
    tile: Expr,
    part: Expr,
    tiles: Expr,
    parts: int,
    epilogue: Block,
    loop: For,
) -> Block:
    span, shape, zero = loop.span, total.whole().extents, (const(0),)
    sums = draft.workspace(f"{total.name}_parts", (tiles, parts, *shape), total.dtype, zeroed=False)
    counts = draft.workspace(f"{total.name}_counts", (tiles,), "int32", zeroed=True)
    earlier, before = (
        draft.keep(Buffer("earlier", (1,), "int32", "shared", span)),
        variable("before"),
    )
    count = Intrinsic(
        "atomic", ("add", "acq_rel", element(counts, [tile]), const(1)), before, span=span
    )
    out = tuple(variable("i") for _ in shape)

    def added(*place: Expr) -> Expr:
        return reduce(tirx.Add, [sums.load([tile, n, *place]) for n in range(parts)])

    gather = fill(total, added, span)
    return (
        Parallel(
            out, shape, (Store(sums, (tile, part, *out), total.load(out), span=span),), span=span
        ),
        Parallel((), (), (count, Store(earlier, zero, before, span=span)), span=span),
        If(tirx.EQ(earlier.load(zero), const(parts - 1)), (gather, *epilogue), span=span),
    )
