"""Finds the loops over a fragment that write rows of a tensor which an index or a guard picks.

Such a loop is staged like any other store. Each row's place is worked out once, into a shared
table, and a row that is not to be written gets a place beyond the tensor's end.

    parallel i, j < (128, 64)               parallel i < (128,)
      if i < count                            C_rows[i] = index[i] if i < count else M
        C[index[i], j] = c[i, j]     =>     parallel i, j < (128, 64)
                                              C_staged[i, j] = c[i, j]
                                            copy C_staged -> C[0 :+ 128, 0 :+ 64] rows=C_rows
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import prod

from tvm import tirx

from tilegen.hardware.targets import Threads
from tilegen.ir.effects import reads
from tilegen.ir.expr import (
    Expr,
    Var,
    as_expr,
    cast,
    conjunction,
    conjuncts,
    divisors_in,
    dtype_of,
    loads_in,
    same,
    separate,
    variables_in,
    widened,
)
from tilegen.ir.nodes import Block, Buffer, Copy, If, Let, Parallel, Region, Stmt, Store, buffer_of
from tilegen.layout.core import LANE, Layout
from tilegen.passes.analysis.coalescing import coalesced
from tilegen.passes.copies.boxes import Outlet, columns_of, write_of
from tilegen.passes.program import Draft


@dataclass(frozen=True)
class Scatter(Outlet):
    """Its box has the loop's columns of a tensor of two dimensions, and stands for any rows."""

    rows: Buffer
    #: The loop that fills `rows`.
    find_rows: Parallel

    def through(self, tile: Buffer, loop: Parallel, first: int) -> Block:
        names, _, last = _unwrapped(loop.body)
        write = write_of(last)
        assert write
        place = loop.vars[1 - self.dim], loop.vars[self.dim]
        store = Store(tile, place, write[1], span=last.span)
        box = columns_of(self.box, first, loop.extents[self.dim])
        copy = Copy(tile.whole(), box, add=self.adds, rows=self.rows.whole(), span=loop.span)
        return replace(loop, body=(*_needed(names, [store.value]), store)), copy


def scatter_of(loop: Parallel, draft: Draft, threads: Threads) -> Scatter | None:
    """None unless the loop only names values, tests its row, and makes one write to a tensor."""
    if len(loop.vars) != 2 or min(loop.extents) == 1 or not loop.body:
        return None
    names, tests, last = _unwrapped(loop.body)
    if isinstance(last, If) or not (write := write_of(last)) or not write[0].starts:
        return None
    tensor, (*outer, inner), adds = write[0].buffer, write[0].starts, not isinstance(last, Store)
    if tensor.scope != "global" or not outer or (len(outer) > 1 and tensor.strides):
        return None
    moving, start = separate(inner, loop.vars) or (inner, inner)
    dims = [d for d, var in enumerate(loop.vars) if same(moving, cast(var, dtype_of(moving)))]
    if not dims or loads_in(start) or variables_in(start) & {*loop.vars, *(n.var for n in names)}:
        return None
    (dim,), edge = dims, inner < as_expr(tensor.shape[-1])
    tests = [test for test in tests if not same(test, edge)]
    if loop.vars[dim] in _sources(names, [*outer, *tests]):
        return None
    assert loop.layout
    if adds and any(digit.axis == LANE for digit in loop.layout.dims[dim]):
        return None  # A warp's additions fill sectors as they are.
    everything = [*(name.value for name in names), *tests, *outer, write[1]]
    if not all(_is_harmless(draft, expr) for expr in everything):
        return None
    matrix, row = as_matrix(draft, tensor, outer, tests)
    height, span = loop.extents[1 - dim], loop.span
    rows = draft.keep(Buffer(f"{tensor.name}_rows", (height,), dtype_of(row), "shared", span))
    draft.layouts[rows] = Layout.dense((height,))
    body = (*_needed(names, [row]), Store(rows, (loop.vars[1 - dim],), row, span=span))
    fill = Parallel((loop.vars[1 - dim],), (height,), body, span=span)
    held = any(buffer.scope == "fragment" for buffer in reads(fill))
    layout = loop.layout.select([1 - dim]) if held else coalesced(fill, threads.warps, draft.facts)
    box = Region(matrix, (as_expr(0), start), (height, loop.extents[dim]))
    return Scatter(box, dim, adds, rows, replace(fill, layout=layout))


def _unwrapped(body: Block) -> tuple[list[Let], list[Expr], Stmt]:
    """The names and the conditions that lead to the innermost last statement; and that one."""
    *before, last = body
    names = [stmt for stmt in before if isinstance(stmt, Let)]
    if len(names) < len(before):
        return [], [], If(as_expr(True), body)
    if not isinstance(last, If) or last.otherwise or not last.then:
        return names, [], last
    more, tests, last_inside = _unwrapped(last.then)
    return [*names, *more], [*conjuncts(last.condition), *tests], last_inside


def _sources(names: list[Let], values: Iterable[Expr]) -> set[Var]:
    used = set().union(*map(variables_in, values))
    for name in reversed(names):
        used |= variables_in(name.value) if name.var in used else set()
    return used


def _needed(names: list[Let], values: Iterable[Expr]) -> list[Let]:
    used = _sources(names, values)
    return [name for name in names if name.var in used]


def _is_harmless(draft: Draft, expr: Expr) -> bool:
    """Whether it may be worked out where the author's conditions would skip it."""

    def exists(load: Expr) -> bool:
        buffer = buffer_of(load)
        if buffer.scope == "global":
            return buffer.root.address is None
        sides = zip(load.indices, buffer.shape, strict=True)
        return all(all(draft.facts.within(index, size)) for index, size in sides)

    positive = all(draft.facts.bounds(divisor)[0] > 0 for divisor in divisors_in(expr))
    return positive and all(map(exists, loads_in(expr)))


def as_matrix(
    draft: Draft, tensor: Buffer, indices: list[Expr], tests: list[Expr]
) -> tuple[Buffer, Expr]:
    """The tensor with its outer dimensions as one, and the row that is meant, or else its end."""
    sizes = [widened(as_expr(size)) for size in tensor.shape[:-1]]
    row, inside = as_expr(0, "int64"), list(tests)
    for index, size in zip(map(widened, indices), sizes, strict=True):
        row, inside = row * size + index, [*inside, index >= 0, index < size]
    count = prod(sizes)
    if len(sizes) > 1:
        tensor = draft.keep(replace(tensor, shape=(count, tensor.shape[-1]), base=tensor.root))
    dtype = "int32" if draft.facts.fits(count, "int32") else "int64"
    return tensor, cast(tirx.Select(conjunction(inside), row, count), dtype)
