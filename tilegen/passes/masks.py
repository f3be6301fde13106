"""Finds the trips of a loop in which its masks hide nothing, and the body for those trips.

A mask is a comparison that is linear in the loop's counter and in the variables of a parallel
loop, and that chooses between a value and a constant which hides it, or guards a store of one.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import tvm_ffi
from tvm import tirx

from tilegen.ir.expr import (
    FALSE,
    TRUE,
    Expr,
    Var,
    cast,
    const,
    constant,
    dtype_of,
    loads_in,
    same,
    separate,
    substitute,
    terms,
    variables_in,
)
from tilegen.ir.nodes import Block, For, If, Let, Parallel, Stmt, Store
from tilegen.ir.walk import blocks, bound_by, map_operands, rewrite, walk
from tilegen.passes.nodes import AsyncLoop

#: A constant this large hides a score as well as infinity does.
_HUGE = 1e4
#: Spelling out more names than this could make an exponentially long condition.
_MOST_NAMES = 12


@dataclass(frozen=True)
class Unmasked:
    """`body` serves the trips from the greatest of `starts` to the least of `stops`."""

    body: Block
    starts: list[Expr]
    stops: list[Expr]


def unmasked(loop: For) -> Unmasked:
    finder = _Finder(loop)

    def change(stmt: Stmt) -> list[Stmt]:
        # In a load that runs ahead, the counter stands for a later trip.
        ahead = isinstance(stmt, AsyncLoop) and stmt.ring
        return [finder.parallel(stmt) if isinstance(stmt, Parallel) and not ahead else stmt]

    body = rewrite(loop.body, change)
    return Unmasked(body, finder.starts, finder.stops)


def _literal(expr: Expr) -> float | None:
    while isinstance(expr, tirx.Cast):
        expr = expr.value
    return float(expr.value) if isinstance(expr, tirx.FloatImm | tirx.IntImm) else None


def _hides(value: Expr, other: Expr) -> bool:
    known, kept = _literal(value), _literal(other)
    if known is None or "float" not in dtype_of(value):
        return False
    return kept is None or (abs(known) >= _HUGE > abs(kept))


def _stored_constant(block: Block) -> Expr | None:
    """The literal, if all that the block does is to store one."""
    store = block[0] if len(block) == 1 else None
    return store.value if isinstance(store, Store) and _literal(store.value) is not None else None


class _Finder:
    def __init__(self, loop: For) -> None:
        self._counter = loop.var
        self._changing = {var for stmt in walk(loop.body) for var in bound_by(stmt)}
        self.starts: list[Expr] = []
        self.stops: list[Expr] = []
        #: What the loop's names for arithmetic stand for.
        self._meanings: dict[Var, Expr] = {}
        for stmt in walk(loop.body):
            if (
                isinstance(stmt, Let)
                and not stmt.var.same_as(loop.var)
                and not loads_in(stmt.value)
                and len(self._meanings) < _MOST_NAMES
            ):
                self._meanings[stmt.var] = substitute(stmt.value, self._meanings)

    def parallel(self, loop: Parallel) -> Stmt:
        def select(node: Expr) -> Expr:
            sides = node.true_value, node.false_value
            if not (_hides(*sides) or _hides(*sides[::-1])):
                return node
            condition = self._settled(node.condition, not _hides(*sides), loop)
            known = constant(condition)
            return tirx.Select(condition, *sides) if known is None else sides[not known]

        def change(stmt: Stmt) -> Iterator[Stmt]:
            stmt = map_operands(stmt, lambda e: tvm_ffi.structural_map(e, (tirx.Select, select)))
            if isinstance(stmt, If) and any(_stored_constant(b) is not None for b in blocks(stmt)):
                sides = stmt.then, stmt.otherwise
                then, otherwise = map(_stored_constant, sides)
                wanted = then is None or (otherwise is not None and _hides(otherwise, then))
                stmt = replace(stmt, condition=self._settled(stmt.condition, wanted, loop))
                if (known := constant(stmt.condition)) is not None:
                    yield from sides[not known]
                    return
            if not _copies_itself(stmt):
                yield stmt

        return replace(loop, body=rewrite(loop.body, change))

    def _settled(self, condition: Expr, wanted: bool, loop: Parallel) -> Expr:
        """The condition without the comparisons that are `wanted` throughout the steady trips."""
        condition = substitute(condition, self._meanings)
        if isinstance(condition, tirx.Not):
            inner = self._settled(condition.a, not wanted, loop)
            return (
                tirx.Not(inner) if constant(inner) is None else FALSE if constant(inner) else TRUE
            )
        if isinstance(condition, tirx.And if wanted else tirx.Or):
            a, b = (self._settled(part, wanted, loop) for part in (condition.a, condition.b))
            return (
                b
                if constant(a) == wanted
                else a
                if constant(b) == wanted
                else type(condition)(a, b)
            )
        if not isinstance(condition, tirx.LT | tirx.LE | tirx.GT | tirx.GE):
            return condition
        if dtype_of(condition.a) not in ("int32", "int64") or loads_in(condition):
            return condition
        # The condition has the wanted value when `slack` is not negative.
        slack = condition.a - condition.b
        slack = -slack if isinstance(condition, tirx.LT | tirx.LE) else slack
        slack = slack - 1 if isinstance(condition, tirx.LT | tirx.GT) else slack
        if self._bound(slack if wanted else -slack - 1, loop):
            return TRUE if wanted else FALSE
        return condition

    def _bound(self, slack: Expr, loop: Parallel) -> bool:
        parts = separate(slack, [self._counter, *loop.vars])
        if parts is None or variables_in(parts[1]) & self._changing:
            return False
        factors = dict.fromkeys([self._counter, *loop.vars], 0)
        for factor, term in terms(parts[0]):
            term = term.value if isinstance(term, tirx.Cast) else term
            if term not in factors and constant(term) != 0:
                return False
            factors[term] = factors.get(term, 0) + factor
        reach = zip(loop.vars, loop.extents, strict=True)
        least = parts[1] + sum(min(factors[var], 0) * (extent - 1) for var, extent in reach)
        step, dtype = factors[self._counter], dtype_of(self._counter)
        if step < 0:
            self.stops.append(_narrowed(least // -step + 1, dtype))
        elif step > 0:
            self.starts.append(_narrowed((step - 1 - least) // step, dtype))
        return step != 0


def _narrowed(trip: Expr, dtype: str) -> Expr:
    """A trip's number in the counter's type. One out of its range is out of the loop's, too."""
    if dtype_of(trip) == "int64" and dtype == "int32":
        trip = tirx.Max(tirx.Min(trip, const(2**31 - 1, "int64")), const(0, "int64"))
    return cast(trip, dtype)


def _copies_itself(stmt: Stmt) -> bool:
    return isinstance(stmt, Store) and same(stmt.value, stmt.buffer.load(stmt.indices))
