"""Makes one load of all the statements that fill a tile, however the author spelled them.

Authors copy a tile page by page, fill two in one loop, go through a tile of indices, or zero some
rows afterwards. Only a single statement that reads nothing but tensors can go through a ring.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import tvm_ffi
from tvm import tirx

from tilegen.ir.effects import own_accesses, replaces, touched, writes
from tilegen.ir.expr import (
    DIVISIONS,
    SIGNED,
    Expr,
    Load,
    Var,
    as_expr,
    cast,
    conjunction,
    conjuncts,
    const,
    constant,
    divisors_in,
    dtype_of,
    is_zero,
    loads_in,
    map_loads,
    nodes_in,
    same,
    substitute,
    variable,
    variables_in,
    widened,
)
from tilegen.ir.facts import Facts
from tilegen.ir.nodes import Block, Buffer, Copy, For, If, Let, Parallel, Stmt, Store, buffer_of
from tilegen.ir.walk import blocks, find, map_blocks, rewrite, walk
from tilegen.passes.analysis.contents import (
    Box,
    Contents,
    NoFormula,
    Piece,
    reads_only_constants,
    whole,
)
from tilegen.passes.analysis.statements import has_signals, jumps_out
from tilegen.passes.layout.patches import patches_in
from tilegen.passes.nodes import ThreadGroup
from tilegen.passes.program import Draft, TileProgram

_MOST_PIECES = 32
_OPPOSITES = {tirx.LT: tirx.GE, tirx.GE: tirx.LT, tirx.LE: tirx.GT, tirx.GT: tirx.LE}


def join_loads(program: TileProgram) -> TileProgram:
    """In a pipelined loop, fill each loaded tile by one loop over its elements.

    Needs `decompose_tile_operations`.
    Guarantees that such a loop branches only on its own counters, to tell the tile's boxes apart,
    and that in each box it names what it reads from tables, and then has one store.

        for p < 8
          let page = Table[k * 8 + p]                    parallel i, j < (128, 64)
          copy V[page] -> v[p * 16 :+ 16]          =>      let Table = Table[k * 8 + i // 16]
        parallel i, j < (128, 64)                          v[i, j] = select(k * 128 + i < n,
          if k * 128 + i >= n: v[i, j] = 0                                  V[Table, i % 16, j], 0)
    """
    looped = (s for loop in find(program.body, For) if loop.stages for s in walk(loop.body))
    fills = (s for s in looped if isinstance(s, Store | Copy) and not replaces(s))
    if has_signals(*program.body) or not any(b.scope == "shared" for b in writes(*fills)):
        return program
    joiner = _Joiner(draft := Draft.of(program))
    body = joiner.block(program.body, {}, is_pipelined=False)
    return draft.finish(_without_unread(body, joiner.seen_through))


@dataclass
class _Run:
    """Statements of one block that write a tile, with no other use of it between them."""

    pieces: list[Piece]
    positions: list[int] = field(default_factory=list)


class _Joiner:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._contents = draft, Contents()
        #: The tiles of indices whose formulas have been used in their place.
        self.seen_through: set[Buffer] = set()

    def block(self, block: Block, known: dict[Buffer, Expr], *, is_pipelined: bool) -> Block:
        """`known` has the formula of each tile of indices."""
        result, runs = list(block), dict[Buffer, _Run]()
        #: By a tile and the start of its run: the most statements that make a load, and that load.
        loads: dict[tuple[Buffer, int], tuple[list[int], Stmt]] = {}
        for position, stmt in enumerate(block):
            found, indices = [], set[Buffer]()
            with suppress(NoFormula):
                found = self._contents.writes_of(stmt, _Reader(self._contents, known, indices))
            known = {tile: value for tile, value in known.items() if tile not in writes(stmt)}
            for tile in touched(stmt).keys() - {write.tile for write in found}:
                runs.pop(tile, None)
            if not found:
                runs = {} if jumps_out((stmt,)) else runs
                result[position] = self._inside(stmt, known, is_pipelined)
            for write in found:
                run = runs.setdefault(write.tile, _Run([Piece(whole(write.tile), None)]))
                run.pieces = self._contents.after(run.pieces, write)
            for tile in dict.fromkeys(write.tile for write in found):
                (run := runs[tile]).positions.append(position)
                if len(run.pieces) > _MOST_PIECES:
                    del runs[tile]
                elif all(map(self._is_known, run.pieces)):
                    if "float" not in tile.dtype and len(run.pieces) == 1:
                        known[tile] = run.pieces[0].value
                    if is_pipelined and (load := self._load(tile, run, stmt, bool(indices))):
                        loads[tile, run.positions[0]] = list(run.positions), load
            self.seen_through |= indices
        added = defaultdict(list)
        for (tile, _), (positions, load) in loads.items():
            added[positions[-1]].append(load)
            for position in positions:
                result[position] = _without_stores(result[position], {tile})
        return tuple(s for n, old in enumerate(result) for s in (*added[n], old) if not _is_idle(s))

    def _inside(self, stmt: Stmt, known: dict[Buffer, Expr], is_pipelined: bool) -> Stmt:
        if isinstance(stmt, Parallel | ThreadGroup):
            return stmt
        is_pipelined |= isinstance(stmt, For) and stmt.stages > 0
        return map_blocks(stmt, lambda body: self.block(body, known, is_pipelined=is_pipelined))

    def _is_known(self, piece: Piece) -> bool:
        return piece.value is not None and reads_only_constants(self._draft, piece.value)

    def _load(self, tile: Buffer, run: _Run, last: Stmt, is_indirect: bool) -> Stmt | None:
        """Arithmetic that follows a load is left behind it, where it holds up no later load."""
        values = [value for _, value in run.pieces]
        if tile.scope != "shared" or not any(map(loads_in, values)):
            return None
        if len(run.positions) == 1 and isinstance(last, Copy):
            return None
        # A tile of integers may also hold codes, which are better converted after they arrive.
        is_indirect &= any(loads_in(i) for v in values for x in loads_in(v) for i in x.indices)
        if not all(map(_is_move, values)) and not (is_indirect and len(run.positions) == 1):
            return None
        steps = tuple(variable(var.name) for var in self._contents.variables(tile))
        fresh = dict(zip(self._contents.variables(tile), steps, strict=True))
        pieces = [Piece(box, substitute(value, fresh)) for box, value in run.pieces]
        span = next(s.span for s in walk([last]) if not blocks(s) and tile in writes(s))
        span = last.span if isinstance(last, Parallel) else span
        for step, extent in zip(steps, tile.whole().extents, strict=True):
            self._draft.facts.count(step, extent)
        value = _masked(pieces[0].value, self._draft.facts)
        if len(pieces) == 1 and (patches := patches_in(self._draft, value, steps, tile)):
            return Copy(patches, tile.whole(), span=span)
        with suppress(NoFormula):
            body = self._boxes(Store(tile, steps, values[0], span=span), pieces, whole(tile))
            load = Parallel(steps, tile.whole().extents, body, span=span)
            self._draft.facts.learn([load])
            return load
        return None

    def _boxes(self, store: Store, pieces: list[Piece], box: Box) -> Block:
        if len(pieces) == 1:
            return self._stored(store, pieces[0].value)
        cuts = (
            (dim, cut)
            for dim, side in enumerate(box)
            for cut in sorted({piece.box[dim].start for piece in pieces} - {side.start})
            if not any(cut in piece.box[dim][1:] for piece in pieces)
        )
        dim, cut = next(cuts, (0, 0))
        if not cut:
            raise NoFormula
        first, second = (
            self._boxes(
                store,
                [piece for piece in pieces if piece.box[dim].start in side],
                (*box[:dim], side, *box[dim + 1 :]),
            )
            for side in (range(box[dim].start, cut), range(cut, box[dim].stop))
        )
        return (If(store.indices[dim] < cut, first, second, span=store.span),)

    def _stored(self, store: Store, value: Expr) -> Block:
        """A table is read whatever the mask says, which is harmless if nothing divides by zero."""
        value = _masked(self._with_safe_divisors(value), self._draft.facts)
        is_unsafe = any(self._draft.facts.bounds(d)[0] <= 0 for d in divisors_in(value))
        if is_unsafe and nodes_in(value, tirx.Select):
            raise NoFormula
        names: list[Let] = []

        def name(load: Expr) -> Expr:
            if not (earlier := [let for let in names if same(let.value, load)]):
                text = buffer_of(load).name if isinstance(load, Load) else "index"
                var = variable(text, dtype_of(load))
                names.append(Let(var, load, span=store.span))
            return (earlier or names)[-1].var

        def with_names(load: Expr) -> Expr:
            indices = (map_loads(index, name) for index in load.indices)
            return buffer_of(load).load([name(at) if is_divided(at) else at for at in indices])

        def is_divided(index: Expr) -> bool:
            return bool(divisors_in(index)) and store.indices[-1] not in variables_in(index)

        def visit(node: Expr) -> Expr:
            if isinstance(node, tirx.Select):
                sides = map(visit, (node.true_value, node.false_value))
                return tirx.Select(map_loads(node.condition, name), *sides)
            if isinstance(node, tirx.Cast):
                return tirx.Cast(dtype_of(node), visit(node.value))
            return with_names(node) if isinstance(node, Load) else map_loads(node, with_names)

        value = visit(value)
        return *names, Store(store.buffer, store.indices, value, span=store.span)

    def _with_safe_divisors(self, value: Expr) -> Expr:
        def change(node: Expr) -> Expr:
            is_size = "float" not in dtype_of(node) and self._draft.facts.bounds(node.b)[0] == 0
            return (
                type(node)(node.a, tirx.Max(node.b, const(1, dtype_of(node)))) if is_size else node
            )

        return tvm_ffi.structural_map(value, (DIVISIONS, change)) if divisors_in(value) else value


@dataclass(frozen=True)
class _Reader:
    """Reads a tile of indices by its formula, and notes that in `used`."""

    contents: Contents
    known: dict[Buffer, Expr]
    used: set[Buffer]

    def __call__(self, load: Expr) -> Expr:
        if (tile := buffer_of(load)) not in self.known:
            return load
        self.used.add(tile)
        place: dict[Var, Expr] = dict(zip(self.contents.variables(tile), load.indices, strict=True))
        return substitute(self.known[tile], {v: cast(index, "int32") for v, index in place.items()})


def _is_move(value: Expr) -> bool:
    if isinstance(value, tirx.Select):
        return _is_move(value.true_value) and _is_move(value.false_value)
    if isinstance(value, tirx.Cast):
        return _is_move(value.value)
    return isinstance(value, Load | tirx.IntImm | tirx.FloatImm)


def _masked(value: Expr, facts: Facts) -> Expr:
    """With one select between the value and zero, and no test that a tensor's edge implies."""
    tests, zero = list[Expr](), None
    while isinstance(value, tirx.Select) and any(map(is_zero, _sides(value))):
        if is_zero(value.false_value):
            tests, (value, zero) = [*tests, *conjuncts(value.condition)], _sides(value)
        else:
            tests, (zero, value) = [*tests, *_denied(value.condition)], _sides(value)
    if isinstance(value, Load):
        sides = list(zip(value.indices, map(as_expr, buffer_of(value).shape), strict=True))
        tests = [test for test in tests if not any(_is_edge(test, *side, facts) for side in sides)]
    return tirx.Select(conjunction(tests), value, zero) if tests else value


def _sides(select: Expr) -> tuple[Expr, Expr]:
    return select.true_value, select.false_value


def _denied(test: Expr) -> Iterator[Expr]:
    if isinstance(test, tirx.Or):
        yield from (*_denied(test.a), *_denied(test.b))
    elif isinstance(test, tirx.Not):
        yield from conjuncts(test.a)
    elif type(test) in _OPPOSITES and "float" not in dtype_of(test.a):
        yield _OPPOSITES[type(test)](test.a, test.b)
    else:
        yield tirx.Not(test)


def _is_edge(test: Expr, index: Expr, size: Expr, facts: Facts) -> bool:
    """Whether it says that the index is not negative, or that it is below the size."""
    if type(test) not in _OPPOSITES:
        return False
    if isinstance(test, tirx.LT | tirx.GE) and same(test.a, index):
        return same(test.b, size) if isinstance(test, tirx.LT) else constant(test.b) == 0
    if dtype_of(test.a) not in SIGNED or dtype_of(index) not in SIGNED:
        return False
    low, high = (test.a, test.b) if isinstance(test, tirx.LT | tirx.LE) else (test.b, test.a)
    slack = widened(high) - widened(low) - int(isinstance(test, tirx.LT | tirx.GT))
    edges = widened(index), widened(size) - 1 - widened(index)
    return any(facts.value(slack - edge) == 0 for edge in edges)


def _without_stores(stmt: Stmt, tiles: set[Buffer]) -> Stmt:
    def change(each: Stmt) -> list[Stmt]:
        is_gone = isinstance(each, Store | Copy) and writes(each) <= tiles
        return [] if is_gone or (blocks(each) and _is_idle(each)) else [each]

    return next(iter(rewrite([stmt], change)), If(const(0, "bool"), ()))


def _is_idle(stmt: Stmt) -> bool:
    """Whether it is a loop or a branch that only names values."""
    is_plain = all(isinstance(each, Let | If | For | Parallel) for each in walk([stmt]))
    return bool(blocks(stmt)) and is_plain and not any(loop.stages for loop in find([stmt], For))


def _without_unread(body: Block, tiles: set[Buffer]) -> Block:
    """Drop what fills those of the tiles that nothing else needs any more."""
    while True:
        others = (s for s in walk(body) if not (isinstance(s, Store | Copy) and writes(s) <= tiles))
        if not (needed := tiles & {a.buffer for stmt in others for a in own_accesses(stmt)}):
            break
        tiles = tiles - needed
    new = (_without_stores(stmt, tiles) for stmt in body) if tiles else body
    return tuple(stmt for stmt in new if not _is_idle(stmt))
