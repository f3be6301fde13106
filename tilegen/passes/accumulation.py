"""Split-K: shares a GEMM's long sum among blocks that would otherwise be idle."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import reduce
from math import prod

from tvm import tirx

from tilegen.hardware.atoms import F32
from tilegen.ir.effects import accesses, element, replaces, touched, writes
from tilegen.ir.expr import Expr, cast, ceildiv, const, constant, dtype_of, loads_in, variable
from tilegen.ir.nodes import (
    Block,
    Buffer,
    For,
    Gemm,
    If,
    Intrinsic,
    Let,
    Parallel,
    Stmt,
    Store,
)
from tilegen.ir.walk import contains, substitute_in, walk
from tilegen.passes.clears import zeroed_by
from tilegen.passes.nodes import Team, jumps_out, signals
from tilegen.passes.unit import SLOW, Unit

#: A part with fewer trips does not pay for writing and reading its partial sum.
_FEWEST_TRIPS = 8


def _summed_in(loop: Stmt, zeros: set[Buffer], left: Counter[Buffer]) -> Buffer | None:
    """The fragment, if all that the loop leaves behind is its GEMMs' sum in that fragment.

    `zeros` has the fragments that are still cleared, and `left` counts the accesses after it.
    """
    if not isinstance(loop, For) or not loop.stages or jumps_out(loop.body):
        return None
    gemms = [stmt for stmt in loop.body if isinstance(stmt, Gemm)]
    total = gemms[-1].c.buffer if gemms else None
    adding = [g for g in gemms if g.c.buffer is total and constant(g.clear) == 0]
    if total not in zeros or sum(access.buffer is total for access in accesses(loop)) != len(
        adding
    ):
        return None
    first = {buffer: stmt for stmt in reversed(loop.body) for buffer in touched(stmt)}
    for scratch in writes(loop) - {total}:
        if scratch.scope == "global" or scratch not in replaces(first[scratch]) or left[scratch]:
            return None
    return total


def _splittable(unit: Unit, body: Block) -> tuple[int, Buffer | None]:
    """The position of a loop whose trips several blocks could share, and its sum."""
    if unit.kernel.cluster != (1, 1, 1) or contains(body, Team) or any(map(signals, walk(body))):
        return 0, None
    left, zeros = Counter(access.buffer for access in accesses(*body)), set[Buffer]()
    for position, stmt in enumerate(body):
        # Every part repeats all that comes before the loop.
        if contains([stmt], Intrinsic) or not unit.written.isdisjoint(touched(stmt)):
            break
        left.subtract(access.buffer for access in accesses(stmt))
        total = _summed_in(stmt, zeros, left)
        if total and total.dtype in (F32, "int32", "float64"):
            return position, total
        zeros.difference_update(touched(stmt))
        zeros.update(filter(None, [zeroed_by(stmt)]))
    return 0, None


def split_sum(unit: Unit, body: Block) -> Block:
    """Split-K. The last block to finish adds the parts, always in order, and runs the epilogue."""
    kernel, facts = unit.kernel, unit.facts
    position, total = _splittable(unit, body) if unit.options.split_k != 1 else (0, None)
    if not total or not isinstance(loop := body[position], For):
        if (unit.options.split_k or 1) > 1:
            needs = "a pipelined loop that only adds products to a cleared fragment"
            unit.note(SLOW, f"the sum is taken by one block: split_k needs {needs}", kernel.span)
        return body
    most_tiles, fewest_trips = (
        prod(facts.bounds(n)[1] for n in kernel.grid),
        facts.bounds(loop.extent)[0],
    )
    idle = unit.target.multiprocessors // max(most_tiles, 1)
    parts = unit.options.split_k or min(idle, fewest_trips // _FEWEST_TRIPS, 8)
    if parts < 2:
        return body
    unit.note(
        "schedule", f"the sum is split among {parts} blocks, and added up in order", loop.span
    )

    x, y, z = (cast(extent, "int32") for extent in kernel.grid)
    launched = variable("block_z")
    facts.count(launched, z * parts)
    unit.kernel = replace(
        kernel, grid=(*kernel.grid[:2], z * parts), blocks=(*kernel.blocks[:2], launched)
    )
    part, depth = launched % parts, cast(launched // parts, dtype_of(kernel.blocks[2]))
    tile = (cast(depth, "int32") * y + cast(kernel.blocks[1], "int32")) * x + cast(
        kernel.blocks[0], "int32"
    )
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
    ending = _joined(unit, total, tile, part, x * y * z, parts, body[position + 1 :], loop)
    result = substitute_in((*body[:position], *names, mine, *ending), {kernel.blocks[2]: depth})
    facts.learn(result)
    return result


def _joined(
    unit: Unit,
    total: Buffer,
    tile: Expr,
    part: Expr,
    tiles: Expr,
    parts: int,
    epilogue: Block,
    loop: For,
) -> Block:
    span, shape, zero = loop.span, total.whole().extents, (const(0),)
    sums = Buffer(f"{total.name}_parts", (tiles, parts, *shape), total.dtype, "global")
    counts = Buffer(f"{total.name}_counts", (tiles,), "int32", "global")
    unit.workspaces += [(sums, False), (counts, True)]
    unit.written |= {sums, counts}
    earlier, before = (
        unit.keep(Buffer("earlier", (1,), "int32", "shared", span)),
        variable("before"),
    )
    count = Intrinsic(
        "atomic", ("add", "acq_rel", element(counts, [tile]), const(1)), before, span=span
    )
    out, back = (tuple(variable("i") for _ in shape) for _ in range(2))
    added = reduce(tirx.Add, [sums.load([tile, n, *back]) for n in range(parts)])
    gather = Parallel(back, shape, (Store(total, back, added, span=span),), span=span)
    return (
        Parallel(
            out, shape, (Store(sums, (tile, part, *out), total.load(out), span=span),), span=span
        ),
        Parallel((), (), (count, Store(earlier, zero, before, span=span)), span=span),
        If(tirx.EQ(earlier.load(zero), const(parts - 1)), (gather, *epilogue), span=span),
    )
