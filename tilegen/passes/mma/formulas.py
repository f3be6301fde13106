"""Each element of a tile as one expression, however many statements the author filled it with."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tilegen.emitters.storage import VECTOR_BITS
from tilegen.emitters.thread.two_wide import choice, expands_codes, is_look_up, stores_in
from tilegen.hardware.dtypes import packed_bits
from tilegen.ir.effects import accesses, reads, writes
from tilegen.ir.evaluate import evaluate
from tilegen.ir.expr import (
    Expr,
    Var,
    cast,
    conjunction,
    const,
    constant,
    dtype_of,
    loads_in,
    map_loads,
    size_of,
    substitute,
    terms,
    variable,
    variables_in,
    widened,
)
from tilegen.ir.facts import Facts
from tilegen.ir.nodes import Block, Buffer, Copy, For, Parallel, Stmt, Store, buffer_of
from tilegen.passes.analysis.windows import load_from

#: Putting one formula into another could grow it exponentially.
_MOST_NODES = 512
_MOST_COLUMN_BYTES = 2048


@dataclass(frozen=True, eq=False)
class Formula:
    """`tile[indices] = value`, which these statements have brought about."""

    indices: tuple[Var, ...]
    value: Expr
    stmts: Block

    def at(self, *indices: Expr) -> Expr:
        narrow = (cast(index, "int32") for index in indices)
        return substitute(self.value, dict(zip(self.indices, narrow, strict=True)))


def formulas_after(block: Block, facts: Facts) -> dict[Buffer, Formula]:
    """The tiles that the block leaves with a formula. Each is in terms of tensors, and of tiles
    that have none, as those are at the block's end."""
    known: dict[Buffer, Formula] = {}
    for stmt in block:
        written = writes(stmt)
        filled = {tile: _filled_by(stmt, tile, facts) for tile in written}
        new = {tile: _in_terms_of(found, known) for tile, found in filled.items() if found}
        known = {tile: formula for tile, formula in known.items() if tile not in written}
        known |= {tile: formula for tile, formula in new.items() if _is_wanted(tile, formula)}
        for tile, formula in list(known.items()):
            if any(buffer_of(load).root in written for load in loads_in(formula.value)):
                del known[tile]
    return known


def _is_wanted(tile: Buffer, formula: Formula) -> bool:
    """A tile that is gathered stays, and so does a shared one that is loaded, to have a ring.
    But a column of scales is better left to `stage_side_loads`, which widens it for TMA."""
    value, last = formula.value, formula.stmts[-1]
    gathers = (x for x in loads_in(value) if any(map(loads_in, x.indices)) and not is_look_up(x))
    if size_of(value) > _MOST_NODES or list(gathers):
        return False
    bits = packed_bits(tile.dtype)
    is_box = isinstance(last, Copy) and last.src.extents[-1] * bits % VECTOR_BITS == 0
    is_column = tile.size * bits <= 8 * _MOST_COLUMN_BYTES and not is_box
    return tile.scope == "fragment" or is_column or expands_codes(value)


def _in_terms_of(formula: Formula, known: dict[Buffer, Formula]) -> Formula:
    stmts: list[Stmt] = []

    def spell_out(load: Expr) -> Expr:
        if not (earlier := known.get(buffer_of(load))):
            return load
        stmts.extend(earlier.stmts)
        return earlier.at(*load.indices)

    value = map_loads(formula.value, spell_out)
    return Formula(formula.indices, value, tuple(dict.fromkeys([*stmts, *formula.stmts])))


def _filled_by(stmt: Stmt, tile: Buffer, facts: Facts) -> Formula | None:
    """None unless the statement sets every element of the tile, and does nothing but fill tiles."""
    if not isinstance(stmt, Copy | Parallel):
        return None
    for access in accesses(stmt):
        scopes = ("shared", "fragment", *["global"] * (not access.writes))
        if access.buffer.scope not in scopes or (access.writes and access.region.buffer.base):
            return None
    indices = tuple(variable("ijkl"[dim % 4]) for dim in range(len(tile.shape)))
    for index, size in zip(indices, tile.shape, strict=True):
        facts.count(index, size)
    if isinstance(stmt, Parallel):
        value = None if stmt.layout or stmt.unfitted else _stored(stmt, tile, indices, facts)
    elif stmt.dst.is_whole and not stmt.add:
        place = (index for index, size in zip(indices, tile.shape, strict=True) if size != 1)
        value = cast(load_from(stmt.src, place), tile.dtype)
    else:
        value = None
    return None if value is None else Formula(indices, value, (stmt,))


def _flattened(block: Block, extents: dict[Var, int]) -> Iterator[Stmt]:
    """The statements of loops with known extents, which are added to `extents`."""
    for stmt in block:
        if isinstance(stmt, For) and (trips := constant(stmt.extent) or 0) > 0:
            extents[stmt.var] = trips
            yield from _flattened(stmt.body, extents)
        else:
            yield stmt


def _stored(loop: Parallel, tile: Buffer, indices: tuple[Var, ...], facts: Facts) -> Expr | None:
    """What the loop stores at `indices`, if it stores each element with exactly one statement."""
    extents = dict(zip(loop.vars, loop.extents, strict=True))
    every = stores_in(tuple(_flattened(loop.body, extents))) or []
    stores = [store for store in every if store.buffer is tile]
    if not stores or (len(extents) > len(loop.vars) and writes(loop) & reads(loop)):
        return None
    cases = [case for store in stores if (case := _solved(store, indices, extents))]
    everywhere = dict(zip(indices, np.indices(tile.whole().extents), strict=True))
    counts = sum(evaluate(condition, everywhere).astype(int) for condition, _ in cases)
    if len(cases) < len(stores) or not np.all(counts == 1):
        return None
    *others, (_, value) = cases
    for condition, other in others:
        value = choice(condition, _with_loads_of(value, other, facts), value)
    return value


def _with_loads_of(model: Expr, value: Expr, facts: Facts) -> Expr:
    """Spell loads as `model` does where they read the same, as `2j // 32` and `(2j + 1) // 32`."""

    def is_equal(a: Expr, b: Expr) -> bool:
        gaps = (widened(i) - widened(j) for i, j in zip(a.indices, b.indices, strict=False))
        return buffer_of(a) is buffer_of(b) and all(facts.value(gap) == 0 for gap in gaps)

    return map_loads(value, lambda x: next((y for y in loads_in(model) if is_equal(x, y)), x))


def _solved(
    store: Store, indices: tuple[Var, ...], extents: dict[Var, int]
) -> tuple[Expr, Expr] | None:
    """Whether the store reaches the element at `indices`, and its value there.

    `w[2 * j + 1] = f(j)` gives `x // 2 * 2 + 1 == x` and `f(x // 2)`.
    """
    values = {var: const(0, dtype_of(var)) for var, extent in extents.items() if extent == 1}
    for index, place, size in zip(
        store.indices, indices, store.buffer.whole().extents, strict=True
    ):
        for factor, term in terms(substitute(index, values)):
            if constant(term) is not None:
                continue
            if term not in extents or term in values or factor <= 0:
                return None
            digit = place // factor
            is_highest = factor * extents[term] >= size
            values[term] = cast(digit if is_highest else digit % extents[term], dtype_of(term))
    if not variables_in(store.value).isdisjoint(extents.keys() - values.keys()):
        return None
    reached = (cast(substitute(index, values), "int32") for index in store.indices)
    condition = conjunction(map(tirx.EQ, reached, indices))
    return condition, substitute(store.value, values)
