"""The tiles of tensors that a loop over a fragment writes, adds to or reads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations

from tvm import tirx

from tilegen.ir.effects import element
from tilegen.ir.expr import (
    Expr,
    cast,
    const,
    constant,
    divisors_in,
    dtype_of,
    loads_in,
    same,
    separate,
    substitute,
    variables_in,
    widened,
)
from tilegen.ir.facts import Facts
from tilegen.ir.nodes import (
    Block,
    Buffer,
    Copy,
    For,
    If,
    Let,
    Parallel,
    Region,
    Stmt,
    Store,
    buffer_of,
)
from tilegen.ir.walk import bound_by, expressions, walk
from tilegen.passes.analysis.statements import is_intrinsic
from tilegen.passes.program import TileProgram


@dataclass(frozen=True)
class Outlet:
    """The box of a tensor that a loop fills or adds to, each iteration one element."""

    box: Region
    #: The loop's dimension that runs along the tensor's rows.
    dim: int
    adds: bool

    def __str__(self) -> str:
        return f"the {'addition' if self.adds else 'store'} to {self.box.buffer.name}"

    def through(self, tile: Buffer, loop: Parallel, first: int) -> Block:
        """The slice of the loop that starts at column `first`, by way of a shared tile."""
        *names, last = loop.body
        write = write_of(last)
        assert write
        place = loop.vars[1 - self.dim], loop.vars[self.dim]
        store = Store(tile, place, write[1], span=last.span)
        box = columns_of(self.box, first, loop.extents[self.dim])
        copy = Copy(tile.whole(), box, add=self.adds, span=loop.span)
        return replace(loop, body=(*names, store)), copy


def write_of(stmt: Stmt) -> tuple[Region, Expr] | None:
    """The place and the value of a store, or of an atomic addition that orders nothing."""
    if isinstance(stmt, Store):
        return element(stmt.buffer, stmt.indices), stmt.value
    if isinstance(stmt, If) and len(stmt.then) == 1 and not stmt.otherwise:
        if isinstance(stmt.then[0], Store) or not (inner := write_of(stmt.then[0])):
            return None
        place, value = inner
        skipped = const(-0.0, place.buffer.dtype)
        safe = not any(map(divisors_in, place.starts))
        return (place, tirx.Select(stmt.condition, value, skipped)) if safe else None
    if is_intrinsic(stmt, "atomic") and stmt.result is None:
        operation, order, target, added = stmt.args
        if (operation, order) == ("add", "relaxed") and isinstance(target, Region):
            return target, cast(added, target.buffer.dtype)
    return None


def outlet_of(loop: Parallel, program: TileProgram) -> Outlet | None:
    """None unless the loop only names values, and then makes one write to a tensor."""
    if not loop.body or not all(isinstance(name, Let) for name in loop.body[:-1]):
        return None
    last = loop.body[-1]
    if not (write := write_of(last)) or not (found := _box_of(write[0], loop)):
        return None
    # An atomic addition of float32 flushes a denormal, even if what it adds is zero.
    if isinstance(last, If) and write[0].buffer.dtype == "float32":
        return Outlet(*found, adds=True) if program.options.fast_math else None
    return Outlet(*found, adds=not isinstance(last, Store))


def tiles_read_by(block: Block) -> Iterator[tuple[Parallel, Expr, Region]]:
    """Each load with which a loop reads a box of its own shape, with the loop and the box."""
    for loop in (stmt for stmt in block if isinstance(stmt, Parallel)):
        for load in (x for s in walk(loop.body) for e in expressions(s) for x in loads_in(e)):
            found = _box_of(element(buffer_of(load), load.indices), loop)
            if found and found[1] == 1 and not any(map(divisors_in, load.indices)):
                yield loop, load, found[0]


def _box_of(place: Region, loop: Parallel) -> tuple[Region, int] | None:
    """The box that an access covers, and the loop's dimension that runs along its rows."""
    if place.buffer.scope != "global" or len(loop.vars) != 2 or min(loop.extents) == 1:
        return None
    inner = {var for stmt in walk([loop]) for var in bound_by(stmt)}
    starts, extents, order = [], [], []
    for index in place.starts:
        moving, start = separate(index, loop.vars) or (index, index)
        dims = [d for d, var in enumerate(loop.vars) if same(moving, cast(var, dtype_of(moving)))]
        if loads_in(start) or variables_in(start) & inner or not (dims or constant(moving) == 0):
            return None
        order += dims
        starts.append(start)
        extents.append(loop.extents[dims[0]] if dims else 1)
    fills_rows = sorted(order) == [0, 1] and extents[-1] > 1
    return (Region(place.buffer, tuple(starts), tuple(extents)), order[-1]) if fills_rows else None


def columns_of(box: Region, first: int, width: int) -> Region:
    starts = *box.starts[:-1], box.starts[-1] + first
    return Region(box.buffer, starts, (*box.extents[:-1], width))


def never_meet(boxes: list[Region], loops: Block, facts: Facts) -> bool:
    """Whether boxes of one tensor share no element, in whichever trips of the loops around them."""

    def gap(first: Expr, second: Expr) -> int | None:
        return facts.value(widened(second) - widened(first))

    origin, extents = boxes[0].starts, boxes[0].extents
    corners = [[n for n in map(gap, origin, box.starts) if n is not None] for box in boxes]
    if any(len(c) < len(origin) for c in corners) or any(b.extents != extents for b in boxes):
        return False
    for a, b in combinations(corners, 2):
        if all(abs(x - y) < extent for x, y, extent in zip(a, b, extents, strict=True)):
            return False
    if len(loops) != 1 or not isinstance(loop := loops[0], For):
        return not loops
    others = {var for stmt in walk(loop.body) for var in bound_by(stmt)}
    for start, extent, steps in zip(origin, extents, zip(*corners, strict=True), strict=True):
        stride = gap(start, substitute(start, {loop.var: loop.var + 1})) or 0
        reach = max(steps) - min(steps) + extent
        if others.isdisjoint(variables_in(start)) and abs(stride) >= reach:
            return True
    return False
