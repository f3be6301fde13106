"""Rewrites of how a GEMM's long sum is taken: shared among blocks, or promoted as it goes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from math import prod

from tvm import tirx

from tilegen.hardware.atoms import F32, FP8
from tilegen.hardware.targets import WARPGROUP_THREADS
from tilegen.ir.effects import accesses, element, reads, replaces, touched, writes
from tilegen.ir.expr import TRUE, Expr, cast, const, constant, dtype_of, variable
from tilegen.ir.nodes import (
    Block,
    Buffer,
    For,
    Gemm,
    If,
    Intrinsic,
    Parallel,
    Region,
    Stmt,
    Store,
)
from tilegen.ir.walk import contains, map_blocks, substitute_in, walk
from tilegen.passes.clears import zeroed_by
from tilegen.passes.nodes import Team, jumps_out, signals
from tilegen.passes.roles import consumer_registers
from tilegen.passes.steady import SPARE_REGISTERS, wanted
from tilegen.passes.unit import SLOW, Unit

#: A part with fewer trips does not pay for writing and reading its partial sum.
_FEWEST_TRIPS = 8
#: Hopper adds FP8 products with about 14 bits, so a longer run than this loses the small terms.
_PROMOTION_K = 128


def _summed_in(loop: Stmt, before: Block, after: Block) -> Buffer | None:
    """The fragment, if all that the loop leaves behind is its GEMMs' sum in that fragment."""
    if not isinstance(loop, For) or not loop.stages or jumps_out(loop.body):
        return None
    gemms = [stmt for stmt in loop.body if isinstance(stmt, Gemm)]
    total = gemms[-1].c.buffer if gemms else None
    adding = [g for g in gemms if g.c.buffer is total and constant(g.clear) == 0]
    if not total or sum(access.buffer is total for access in accesses(loop)) != len(adding):
        return None
    for scratch in writes(loop) - {total}:
        first = next(stmt for stmt in loop.body if scratch in touched(stmt))
        if (
            scratch.scope == "global"
            or scratch not in replaces(first)
            or scratch in touched(*after)
        ):
            return None
    setting = [stmt for stmt in before if total in touched(stmt)]
    repeatable = not any(b.scope == "global" for b in writes(*before)) and not contains(
        (*before, loop), Intrinsic
    )
    return total if repeatable and setting and zeroed_by(setting[-1]) is total else None


def _splittable(unit: Unit, body: Block) -> tuple[int, Buffer | None]:
    """The position of a loop whose trips several blocks could share, and its sum."""
    if (
        unit.kernel.cluster == (1, 1, 1)
        and not contains(body, Team)
        and not any(map(signals, walk(body)))
    ):
        for position, stmt in enumerate(body):
            total = _summed_in(stmt, body[:position], body[position + 1 :])
            exact = total and total.dtype in (F32, "int32", "float64")
            if exact and reads(*body[: position + 1]).isdisjoint(unit.written):
                return position, total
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
    share = (loop.extent + parts - 1) // parts
    first, trip = share * cast(part, dtype_of(share)), variable(loop.var.name, dtype_of(loop.var))
    mine = replace(
        loop,
        var=trip,
        extent=tirx.Min(share, loop.extent - first),
        body=substitute_in(loop.body, {loop.var: trip + cast(first, dtype_of(trip))}),
    )
    ending = _joined(unit, total, tile, part, x * y * z, parts, body[position + 1 :], loop)
    result = substitute_in((*body[:position], mine, *ending), {kernel.blocks[2]: depth})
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


def promote(unit: Unit, block: Block, *, in_loop: bool = False) -> Iterator[Stmt]:
    """On Hopper, add each short run of FP8 products to the float32 sum with ordinary adds."""
    for stmt in block:
        if isinstance(stmt, Gemm) and _is_promoted(unit, stmt, in_loop):
            yield from _promoted(unit, stmt)
        elif isinstance(stmt, Parallel | Team):
            yield stmt
        else:
            inside = in_loop or isinstance(stmt, For)
            yield map_blocks(stmt, partial(promote, unit, in_loop=inside))


def _depth(gemm: Gemm) -> tuple[int, int, int]:
    """The dimensions of A and of B that K runs along, and its length."""
    a, b = gemm.dims[0][not gemm.transpose_a], gemm.dims[1][gemm.transpose_b]
    return a, b, gemm.a.extents[a]


def _is_promoted(unit: Unit, gemm: Gemm, in_loop: bool) -> bool:
    if not unit.target.has_wgmma or gemm.a.buffer.dtype not in FP8 or gemm.c.buffer.dtype != F32:
        return False
    if (
        gemm.asynchronous
        or gemm.scales
        or unit.block.count % WARPGROUP_THREADS
        or not gemm.c.is_whole
    ):
        return False
    if _depth(gemm)[2] <= _PROMOTION_K and (constant(gemm.clear) == 1 or not in_loop):
        return False
    fits = 2 * prod(gemm.c.extents) // unit.block.count + SPARE_REGISTERS <= consumer_registers(
        unit
    )
    if not fits and unit.options.promote is None:
        unit.note(
            "schedule", "FP8 sums stay in the tensor core: two accumulators do not fit", gemm.span
        )
    return wanted(unit.options.promote, fits)


def _promoted(unit: Unit, gemm: Gemm) -> Iterator[Stmt]:
    total, (a, b, k) = gemm.c.buffer, _depth(gemm)
    run = unit.like(total, name=f"{total.name}_run", scope="fragment")
    unit.note("schedule", f"FP8 sums are promoted every {min(k, _PROMOTION_K)} of K", gemm.span)

    def cut(region: Region, dim: int, first: int) -> Region:
        starts, extents = list(region.starts), list(region.extents)
        starts[dim], extents[dim] = starts[dim] + first, min(k - first, _PROMOTION_K)
        return Region(region.buffer, tuple(starts), tuple(extents))

    for first in range(0, k, _PROMOTION_K):
        yield replace(
            gemm, a=cut(gemm.a, a, first), b=cut(gemm.b, b, first), c=run.whole(), clear=TRUE
        )
        steps = tuple(variable("i") for _ in total.shape)
        value = tirx.Add(total.load(steps), run.load(steps))
        if first == 0 and constant(gemm.clear) != 0:
            value = (
                run.load(steps)
                if constant(gemm.clear)
                else tirx.Select(gemm.clear, run.load(steps), value)
            )
        yield Parallel(
            steps, gemm.c.extents, (Store(total, steps, value, span=gemm.span),), span=gemm.span
        )
