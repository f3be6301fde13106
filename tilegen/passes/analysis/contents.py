"""What a statement puts in tiles, as a formula for each element.

`for p < 4: copy X[Table[p], 0 :+ 16] -> tile[p * 16 :+ 16]` gives `tile[x] = X[Table[x // 16],
x % 16]`. Such formulas can be put together, whatever statements the author spelled them with.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import combinations
from typing import NamedTuple, TypeAlias

from tvm import tirx

from tilegen.ir.effects import writes
from tilegen.ir.expr import (
    Expr,
    Var,
    cast,
    const,
    constant,
    dtype_of,
    loads_in,
    map_loads,
    same,
    signed_terms,
    size_of,
    substitute,
    variable,
)
from tilegen.ir.nodes import Block, Buffer, Copy, For, If, Let, Parallel, Stmt, Store, buffer_of
from tilegen.passes.analysis.windows import indices_in
from tilegen.passes.program import TileProgram

Box: TypeAlias = tuple[range, ...]
#: Spelling out longer names could grow a chain of them exponentially.
_MOST_NODES = 400


class NoFormula(Exception):
    """The statement does more than write each element of some boxes once."""


class Piece(NamedTuple):
    """A box of a tile, and its elements in the tile's own variables; None if they are unknown."""

    box: Box
    value: Expr | None


class Write(NamedTuple):
    """`value` may read the element that it replaces."""

    tile: Buffer
    box: Box
    value: Expr
    #: The counters of the iteration that writes an element.
    writer: Mapping[Var, Expr]


def reads_only_constants(program: TileProgram, value: Expr) -> bool:
    """Whether it reads only tensors that never change, and whose addresses surely exist."""
    tensors = [buffer_of(load).root for load in loads_in(value)]
    is_plain = all(tensor.scope == "global" and tensor.address is None for tensor in tensors)
    return is_plain and program.written.isdisjoint(tensors)


def whole(tile: Buffer) -> Box:
    return tuple(map(range, tile.whole().extents))


def common(a: Box, b: Box) -> Box | None:
    box = tuple(
        range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True)
    )
    return box if all(box) else None


def outside(box: Box, hole: Box) -> Iterator[Box]:
    """What is left of a box without one that it contains."""
    for dim, (side, gap) in enumerate(zip(box, hole, strict=True)):
        for rest in filter(None, (range(side.start, gap.start), range(gap.stop, side.stop))):
            yield *hole[:dim], rest, *box[dim + 1 :]


class Contents:
    """Has the variables in which each tile's formulas are written."""

    def __init__(self) -> None:
        self._variables: dict[Buffer, tuple[Var, ...]] = {}

    def variables(self, tile: Buffer) -> tuple[Var, ...]:
        names = (variable("ijkl"[dim % 4]) for dim in range(len(tile.shape)))
        return self._variables.get(tile) or self._variables.setdefault(tile, tuple(names))

    def old(self, tile: Buffer) -> Expr:
        return tile.load(self.variables(tile))

    def after(self, pieces: list[Piece], write: Write) -> list[Piece]:
        old = self.old(write.tile)
        is_update = any(same(load, old) for load in loads_in(write.value))
        result = [] if is_update else [Piece(write.box, write.value)]
        for box, value in pieces:
            met = common(box, write.box)
            result += (Piece(rest, value) for rest in (outside(box, met) if met else [box]))
            if met and is_update:
                new = None if value is None else _swapped(write.value, old, value)
                result.append(Piece(met, new))
        return result

    def writes_of(self, stmt: Stmt, read: Callable[[Expr], Expr]) -> list[Write]:
        """`read` gives what stands for a load from a buffer that the statement does not write."""
        found = _Runner(self, writes(stmt), read).block((stmt,), {}, {})
        if any(a.tile is b.tile and common(a.box, b.box) for a, b in combinations(found, 2)):
            raise NoFormula
        return found


def _swapped(expr: Expr, old: Expr, new: Expr) -> Expr:
    return map_loads(expr, lambda load: new if same(load, old) else load)


class _Runner:
    """Runs all the iterations of a statement at once. `trips` has each counter's extent."""

    def __init__(self, contents: Contents, written: set[Buffer], read: Callable[[Expr], Expr]):
        self._contents, self._written, self._read = contents, written, read

    def block(self, block: Block, trips: dict[Var, int], names: dict[Var, Expr]) -> list[Write]:
        found: list[Write] = []
        names, stored = dict(names), list[tuple[Expr, Expr]]()

        def load(node: Expr) -> Expr:
            if buffer_of(node).root not in self._written:
                return self._read(node)
            return next((value for place, value in stored if same(place, node)), node)

        def spelled(expr: Expr) -> Expr:
            expr = substitute(expr, names)
            if size_of(expr := map_loads(expr, load)) > _MOST_NODES:
                raise NoFormula
            return expr

        for stmt in block:
            match stmt:
                case Let():
                    names[stmt.var] = spelled(stmt.value)
                case Store():
                    place, value = stmt.buffer.load([*map(spelled, stmt.indices)]), stmt.value
                    found.append(self._write(place, value := spelled(value), trips))
                    stored.append((place, value))
                case Copy() if not (stmt.add or stmt.asynchronous or stmt.src.buffer.patches):
                    steps = {variable("i"): extent for extent in stmt.src.shape}
                    src, dst = (r.buffer.load(indices_in(r, steps)) for r in (stmt.src, stmt.dst))
                    value = cast(spelled(src), stmt.dst.buffer.dtype)
                    place = stmt.dst.buffer.load([*map(spelled, dst.indices)])
                    found.append(self._write(place, value, trips | steps))
                case If():
                    sides = (self.block(side, trips, names) for side in (stmt.then, stmt.otherwise))
                    found += self._either(spelled(stmt.condition), *sides)
                case For() if not stmt.stages and (extent := constant(stmt.extent) or 0) > 0:
                    found += self.block(stmt.body, trips | {stmt.var: extent}, names)
                case Parallel() if not stmt.layout:
                    steps = dict(zip(stmt.vars, stmt.extents, strict=True))
                    found += self.block(stmt.body, trips | steps, names)
                case _:
                    raise NoFormula
        return found

    def _write(self, place: Expr, value: Expr, trips: dict[Var, int]) -> Write:
        tile, old = buffer_of(place), variable("old", dtype_of(value))
        if tile.scope not in ("shared", "fragment") or tile.base:
            raise NoFormula
        value = self._checked(_swapped(value, place, old))
        writer = {var: const(0, dtype_of(var)) for var, extent in trips.items() if extent == 1}
        indices = [substitute(index, writer) for index in place.indices]
        pairs = zip(indices, self._contents.variables(tile), strict=True)
        box = tuple(_solve(index, own, trips, writer) for index, own in pairs)
        if len(writer) < len(trips) or common(box, whole(tile)) != box:
            raise NoFormula
        return Write(tile, box, substitute(value, writer | {old: self._contents.old(tile)}), writer)

    def _checked(self, expr: Expr) -> Expr:
        if any(buffer_of(load).root in self._written for load in loads_in(expr)):
            raise NoFormula
        return expr

    def _either(self, test: Expr, then: list[Write], otherwise: list[Write]) -> Iterator[Write]:
        """The writes of a branch's two sides. An element that a side skips keeps its value."""
        sides = [{(each.tile, each.box): each for each in side} for side in (then, otherwise)]
        if sum(map(len, sides)) < len(then) + len(otherwise):
            raise NoFormula
        for key, write in (sides[0] | sides[1]).items():
            tests = [substitute(self._checked(test), s[key].writer) for s in sides if key in s]
            if not same(tests[0], tests[-1]):
                raise NoFormula
            values = (s[key].value if key in s else self._contents.old(write.tile) for s in sides)
            yield write._replace(value=tirx.Select(tests[0], *values))


def _solve(index: Expr, own: Var, trips: dict[Var, int], writer: dict[Var, Expr]) -> range:
    """The values of an index whose digits are counters. Each of those is added to `writer`."""
    parts = signed_terms(index, 1)
    start = sum(factor * (constant(term) or 0) for factor, term in parts)
    digits = sorted((part for part in parts if constant(part[1]) is None), key=lambda p: p[0])
    size = 1
    for position, (factor, var) in enumerate(digits, 1):
        if var not in trips or var in writer or factor != size:
            raise NoFormula
        digit = (own - start) // size
        writer[var] = cast(digit if position == len(digits) else digit % trips[var], dtype_of(var))
        size *= trips[var]
    return range(start, start + size)
