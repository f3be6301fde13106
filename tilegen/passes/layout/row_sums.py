"""Takes the shuffles of a running row sum, such as an online softmax's, out of its loop."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tvm import tirx

from tilegen.hardware.targets import Threads
from tilegen.ir.effects import access_counts, reads, touched
from tilegen.ir.expr import Expr, Load, conjunction, const, loads_in, variable
from tilegen.ir.nodes import Buffer, For, Intrinsic, Parallel, Stmt, Store, buffer_of
from tilegen.ir.walk import contains
from tilegen.layout.core import LANE, Digit
from tilegen.passes.analysis.sites import rewrite_sites
from tilegen.passes.analysis.statements import jumps_out
from tilegen.passes.nodes import Fold, ThreadGroup, fill
from tilegen.passes.program import Draft, TileProgram

_FLOAT = "float32"


def defer_row_sums(program: TileProgram) -> TileProgram:
    """Keep each lane's share of a sum apart while a loop only scales and adds it.

    Needs fast math, since it reorders additions, and the layouts of `place_fragments`.
    Guarantees that the shuffles which join the shares run once, after the loop.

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
        lanes = [digit for digit in draft.layouts[fold.src].dims[fold.dim] if digit.axis == LANE]
        shares = _shares(loop, fold)
        if not lanes or not shares or not all(_repeats_over(draft, b, lanes) for b in shares):
            continue
        inside = access_counts(loop)
        for buffer in (buffer for buffer in touched(loop) if buffer in shares):
            if everywhere[buffer] > inside[buffer]:
                before.append(_in_first_lane(draft, buffer, lanes, fold))
                after.append(_summed(draft, buffer, lanes, fold))
        local = replace(fold, across_lanes=False)
        loop = replace(loop, body=tuple(local if stmt is fold else stmt for stmt in loop.body))
        draft.note("schedule", "the row sum crosses lanes once, after the loop", fold.span)
    yield from (*before, loop, *after)


def _repeats_over(draft: Draft, buffer: Buffer, lanes: list[Digit]) -> bool:
    """Whether exactly these lanes hold copies of each element, none of which is padding."""
    layout = draft.layouts[buffer]
    masks = [
        sum((d.extent - 1) * d.stride for d in ds if d.axis == LANE)
        for ds in (layout.replicas, lanes)
    ]
    return masks[0] == masks[1] and layout.padded_shape == layout.shape


def _in_first_lane(draft: Draft, buffer: Buffer, lanes: list[Digit], fold: Fold) -> Stmt:
    thread, zero = draft.kernel.thread, const(-0.0, _FLOAT)
    first = conjunction(tirx.EQ(thread // d.stride % d.extent, const(0)) for d in lanes)
    layout = draft.layouts[buffer]
    return fill(buffer, lambda *at: tirx.Select(first, buffer.load(at), zero), fold.span, layout)


def _summed(draft: Draft, buffer: Buffer, lanes: list[Digit], fold: Fold) -> Stmt:
    place, layout = tuple(variable("i") for _ in buffer.shape), draft.layouts[buffer]
    value = buffer.load(place)
    steps: list[Stmt] = []
    for extent, stride, _ in lanes:
        for bit in range(extent.bit_length() - 1):
            other = variable("other", _FLOAT)
            steps.append(
                Intrinsic("shuffle", ("bfly", value, const(stride << bit), const(32)), other)
            )
            steps.append(Store(buffer, place, tirx.Add(value, other)))
    return Parallel(place, layout.shape, tuple(steps), layout, span=fold.span)
