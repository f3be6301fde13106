"""Takes the shuffles of a running row sum, such as an online softmax's, out of its loop."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce

from tvm import tirx

from tilegen.hardware.targets import WARP_THREADS, Threads
from tilegen.ir.effects import access_counts, reads, touched, writes
from tilegen.ir.expr import Expr, Load, conjunction, const, constant, loads_in, map_loads, variable
from tilegen.ir.nodes import Buffer, For, Intrinsic, Parallel, Stmt, Store, buffer_of
from tilegen.ir.walk import contains, map_operands, rewrite
from tilegen.layout.core import LANE, REG, WARP, Digit, Layout
from tilegen.passes.analysis.sites import rewrite_sites
from tilegen.passes.analysis.statements import jumps_out
from tilegen.passes.layout.inference import reduced
from tilegen.passes.nodes import Fold, ThreadGroup, fill
from tilegen.passes.program import Draft, TileProgram

_FLOAT = "float32"


def defer_row_sums(program: TileProgram) -> TileProgram:
    """Keep each thread's share of a sum apart while a loop only scales and adds it.

    Needs fast math, since it reorders additions, and the layouts of `place_fragments`.
    Guarantees that the shuffles and barriers which join the shares run once, after the loop.

        for k < n                             keep total in the first of each row's lanes
          fold sum of p -> part         =>    for k < n
          total[i] = total[i] + part[i]         fold sum of p -> part across_lanes=False
                                                total[i] = total[i] + part[i]
                                              add up total across each row's lanes
    """
    if not program.options.fast_math:
        return program
    draft, everywhere = Draft.of(program), access_counts(*program.body)

    def visit(stmt: Stmt, threads: Threads) -> Iterable[Stmt] | None:
        if isinstance(stmt, Parallel | ThreadGroup) or not contains([stmt], Fold):
            return [stmt]
        if isinstance(stmt, For) and not jumps_out(stmt.body):
            return _deferred(draft, stmt, everywhere)
        return None

    return draft.finish(rewrite_sites(program.body, program.block, visit))


def _is_linear(expr: Expr, shares: set[Buffer]) -> bool:
    def plain(part: Expr) -> bool:
        return shares.isdisjoint(map(buffer_of, loads_in(part)))

    if isinstance(expr, tirx.Add | tirx.Sub):
        return _is_linear(expr.a, shares) and _is_linear(expr.b, shares)
    if isinstance(expr, tirx.Mul):
        return any(
            plain(a) and _is_linear(b, shares) for a, b in ((expr.a, expr.b), (expr.b, expr.a))
        )
    if isinstance(expr, tirx.FloatImm):
        return bool(expr.value == 0)
    return isinstance(expr, Load) and buffer_of(expr) in shares


def _shares(loop: For, fold: Fold) -> set[Buffer] | None:
    """The fragments that would hold lanes' shares, if the loop treats them all linearly."""
    shares, size = {fold.dst}, 0
    loops = [stmt for stmt in loop.body if isinstance(stmt, Parallel)]
    stores = [inner for stmt in loops for inner in stmt.body if isinstance(inner, Store)]
    while size != (size := len(shares)):
        shares.update(store.buffer for store in stores if reads(store) & shares)
    others = [s for s in loop.body if s is not fold and s not in loops]
    others += [inner for stmt in loops for inner in stmt.body if inner not in stores]
    if not shares.isdisjoint(touched(*others)) or fold.src in shares:
        return None
    linear = all(_is_linear(store.value, shares) for store in stores if store.buffer in shares)
    return (
        shares
        if linear and all(b.scope == "fragment" and b.dtype == _FLOAT for b in shares)
        else None
    )


def _deferred(draft: Draft, loop: For, everywhere: Counter[Buffer]) -> Iterator[Stmt]:
    before: list[Stmt] = []
    after: list[Stmt] = []
    for fold in [s for s in loop.body if isinstance(s, Fold) and s.kind == "sum"]:
        threads = [digit for digit in draft.layouts[fold.src].dims[fold.dim] if digit.axis != REG]
        local = replace(fold, across_lanes=False)
        new = replace(loop, body=tuple(local if stmt is fold else stmt for stmt in loop.body))
        if any(digit.axis == WARP for digit in threads):
            new, local = _without_exchange(draft, new, local, everywhere)
        shares = _shares(new, local)
        if not threads or not shares or not all(_repeats_over(draft, b, threads) for b in shares):
            continue
        inside = access_counts(loop)
        for buffer in (buffer for buffer in touched(loop) if buffer in shares):
            if everywhere[buffer] > inside[buffer]:
                before.append(_in_first_thread(draft, buffer, threads, fold))
                after += _summed(draft, buffer, threads, fold)
        loop = new
        draft.note("schedule", "the row sum crosses lanes once, after the loop", fold.span)
    yield from (*before, loop, *after)


def _without_exchange(
    draft: Draft, loop: For, fold: Fold, everywhere: Counter[Buffer]
) -> tuple[For, Fold]:
    """Warps that share a row meet in a shared tile. Here each takes its own part for the sum."""
    writer, *others = [s for s in loop.body if s is not fold and fold.dst in touched(s)] or [fold]
    tiles = [buffer for buffer in writes(writer) if buffer.scope == "shared"]
    readers = [s for s in loop.body if s is not writer and not touched(s).keys().isdisjoint(tiles)]
    counts = access_counts(fold, writer, *readers)
    is_private = all(everywhere[buffer] == counts[buffer] for buffer in (fold.dst, *tiles))
    if others or len(tiles) != 1 or len(readers) != 1 or not is_private:
        return loop, fold
    (reader,), layout = readers, reduced(draft.layouts[fold.src], fold.dim)
    if not isinstance(reader, Parallel) or reader.layout != layout:
        return loop, fold
    own = draft.like(fold.dst, shape=layout.shape)
    draft.layouts[own], local = layout, replace(fold, dst=own)

    def own_part(load: Expr) -> Expr:
        if buffer_of(load) is not tiles[0]:
            return load
        *place, warp = load.indices
        return own.load(place) if constant(warp) == 0 else const(-0.0, own.dtype)

    (adding,) = rewrite([reader], lambda s: [map_operands(s, lambda e: map_loads(e, own_part))])
    swaps: dict[Stmt, Stmt] = {fold: local, reader: adding}
    return replace(loop, body=tuple(swaps.get(s, s) for s in loop.body if s is not writer)), local


def _repeats_over(draft: Draft, buffer: Buffer, threads: list[Digit]) -> bool:
    """Whether exactly these threads hold copies of each element, none of which is padding."""
    layout = draft.layouts[buffer]
    masks = [
        [sum((d.extent - 1) * d.stride for d in digits if d.axis == axis) for axis in (LANE, WARP)]
        for digits in (layout.replicas, threads)
    ]
    # Warps that only repeat each other's work may go on doing so.
    is_alike = masks[0][0] == masks[1][0] and masks[1][1] in (0, masks[0][1])
    return is_alike and layout.padded_shape == layout.shape


def _in_first_thread(draft: Draft, buffer: Buffer, threads: list[Digit], fold: Fold) -> Stmt:
    thread, zero = draft.kernel.thread, const(-0.0, _FLOAT)
    steps = ((d.stride * (WARP_THREADS if d.axis == WARP else 1), d.extent) for d in threads)
    first = conjunction(tirx.EQ(thread // step % extent, const(0)) for step, extent in steps)
    layout = draft.layouts[buffer]
    return fill(buffer, lambda *at: tirx.Select(first, buffer.load(at), zero), fold.span, layout)


def _summed(draft: Draft, buffer: Buffer, threads: list[Digit], fold: Fold) -> Iterator[Stmt]:
    place, layout = tuple(variable("i") for _ in buffer.shape), draft.layouts[buffer]
    value, lanes = buffer.load(place), [digit for digit in threads if digit.axis == LANE]
    steps: list[Stmt] = []
    for extent, stride, _ in lanes:
        for bit in range(extent.bit_length() - 1):
            other = variable("other", _FLOAT)
            steps.append(
                Intrinsic("shuffle", ("bfly", value, const(stride << bit), const(32)), other)
            )
            steps.append(Store(buffer, place, tirx.Add(value, other)))
    if steps:
        yield Parallel(place, layout.shape, tuple(steps), layout, span=fold.span)
    if warps := [digit for digit in threads if digit.axis == WARP]:
        where = Layout([*layout.dims, warps], lanes)
        tile = draft.like(buffer, scope="shared", shape=where.shape)
        draft.layouts[tile] = Layout.dense(where.shape)

        def total(*at: Expr) -> Expr:
            return reduce(tirx.Add, (tile.load([*at, warp]) for warp in range(where.shape[-1])))

        yield fill(tile, lambda *at: buffer.load(at[:-1]), fold.span, where)
        yield fill(buffer, total, fold.span, layout)
