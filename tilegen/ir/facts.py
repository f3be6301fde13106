"""What is known about a kernel's integers, on top of TVM's analyzer.

The analyzer only answers questions, and never sees an expression as it was written. It treats
floats as reals and narrow integers as unbounded, folds constants with wrap-around, and expands
every name, so that `z = z + z // 2` doubles its work at each step. It is given a *model* instead:
the same arithmetic in 64 bits, with an unknown for each part that it would get wrong or that is too
large. An unknown keeps the range and the divisor of what it stands for.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from math import gcd
from typing import NamedTuple

import tvm_ffi
from tvm import ir, sym, tirx
from tvm.error import InternalError

from tilegen.ir.expr import (
    DIVISIONS,
    SIGNED,
    Expr,
    Load,
    Var,
    as_expr,
    constant,
    dtype_of,
    nodes_in,
    size_of,
    variable,
    widened,
)
from tilegen.ir.nodes import For, Let, Parallel, Size, Stmt
from tilegen.ir.walk import walk

_WIDE = "int64"
#: The most nodes in the model of a name, and in that of a question, with all names spelled out.
_MOST_NAMED_NODES, _MOST_NODES = 64, 384
#: No constant that the analyzer could make by folding others may exceed this.
_LARGEST_CONSTANT = 2**61
_LARGEST_DIVISOR = 2**20
#: The analyzer's infinity.
_UNBOUNDED = 2**63 - 1
_LIMITS = {"bool": (0, 1)}
_LIMITS |= {f"int{n}": (-(2 ** (n - 1)), 2 ** (n - 1) - 1) for n in (4, 8, 16, 32, 64)}
_LIMITS |= {f"uint{n}": (0, 2**n - 1) for n in (4, 8, 16, 32, 64)}

_SHIFTS = {tirx.LShift: tirx.Mul, tirx.RShift: tirx.FloorDiv}
_ON_BOOLEANS = (tirx.And, tirx.Or, tirx.Not, tirx.EQ, tirx.NE, tirx.Cast)
#: The low bits of their result depend only on those of their operands.
_RING = (tirx.Add, tirx.Sub, tirx.Mul)
_PURE = "tirx.call_pure_extern"

#: The analyzer raises on a division by zero, though that may be in a branch that never runs,
#: and on some quotients that it knows but that do not fit 32 bits.
_UNLESS_UNDEFINED = suppress(InternalError, ValueError)


class _Model(NamedTuple):
    expr: Expr
    nodes: int = 1
    #: Bounds on what its constants can multiply up to, above the fraction bar and below it.
    above: int = 1
    below: int = 1
    #: False if it holds a load or a call, which may give another value each time.
    stable: bool = True


def _literal(value: int) -> _Model:
    return _Model(tirx.IntImm(_WIDE, value), above=abs(value) or 1)


def _joined(kind: type, *parts: _Model) -> _Model:
    a, b = parts[-2:]
    if kind is tirx.Mul:
        above, below = a.above * b.above, a.below * b.below
    elif kind in DIVISIONS:
        above, below = a.above * b.below, a.below * b.above
    else:
        above, below = a.above + b.above, max(a.below, b.below)
    nodes, stable = 1 + sum(part.nodes for part in parts), all(part.stable for part in parts)
    return _Model(kind(*(part.expr for part in parts)), nodes, above, below, stable)


class Facts:
    """Facts hold wherever their variable is in scope, so one table serves a whole kernel."""

    def __init__(self) -> None:
        self._analyzer = sym.Analyzer()
        self._known: set[Var] = set()
        #: By the address of an expression, which the entry keeps alive.
        self._models: dict[int, tuple[Expr, _Model]] = {}
        #: By the structural hash of what they stand for, so that equal parts still cancel.
        self._unknowns: dict[tuple[str, int], tuple[Expr, _Model]] = {}
        self._momentary: dict[tuple[str, int], tuple[Expr, _Model]] = {}

    def __copy__(self) -> Facts:
        """A table that starts from what this one knows, and goes on by itself."""
        new = Facts.__new__(Facts)
        new._analyzer, new._known = self._analyzer.clone(), set(self._known)
        new._models, new._unknowns, new._momentary = dict(self._models), dict(self._unknowns), {}
        return new

    def _is_news(self, var: Var) -> bool:
        if var in self._known or dtype_of(var) not in SIGNED:
            return False
        self._known.add(var)
        return True

    def count(self, var: Var, stop: Size, start: int = 0, *, strictly: bool = False) -> None:
        """`start <= var < stop`.

        Only `strictly` lets that prove an index under a run-time size. A loop's counter is not
        so, since loads that run ahead of a loop with no trips rely on their guards.
        """
        if not self._is_news(var):
            return
        end, twin = self._named(self._ask(as_expr(stop))), self._model(var).expr
        end = end._replace(expr=self._simplified(end.expr)) if strictly else end
        high, most = self._range(end.expr)[1], _limits(dtype_of(var))[1]
        with _UNLESS_UNDEFINED:
            if high > start:
                self._analyzer.bind(twin, ir.Range(_literal(start).expr, end.expr), True)
            if high > most + 1:
                self._analyzer.update(twin, sym.ConstIntBound(start, most), True)

    def define(self, var: Var, value: Expr) -> None:
        if self._is_news(var):
            model, twin = self._named(self._ask(value)), self._model(var).expr
            with _UNLESS_UNDEFINED:
                self._analyzer.bind(twin, model.expr, True)
                self._models[var.__chandle__()] = var, model._replace(expr=twin, stable=True)

    def multiple(self, var: Var, factor: int, *, size: bool) -> None:
        """`var` is a multiple of `factor`, and not negative if it is a size."""
        dtype = dtype_of(var)
        if dtype in SIGNED:
            quotient, high = variable(var.name, dtype), _limits(dtype)[1]
            if size:
                self.count(quotient, min(high, 2**47 - 1) // factor + 1)
            self.define(var, quotient * factor)

    def learn(self, block: Iterable[Stmt]) -> None:
        self.learn_from(*walk(block))

    def learn_from(self, *stmts: Stmt) -> None:
        """Learn what these statements themselves bind."""
        for stmt in stmts:
            if isinstance(stmt, Let):
                self.define(stmt.var, stmt.value)
            elif isinstance(stmt, For):
                self.count(stmt.var, stmt.extent)
            elif isinstance(stmt, Parallel):
                for var, extent in zip(stmt.vars, stmt.extents, strict=True):
                    self.count(var, extent)

    def bounds(self, value: Size) -> tuple[int, int]:
        """The least and the greatest value, inclusive, were no signed step of it to overflow."""
        if (known := constant(value)) is not None:
            return known, known
        if (dtype := dtype_of(value)) == "bool" or dtype not in _LIMITS:
            return _limits(dtype)
        low, high = self._range(self._ask(value).expr)
        if dtype in SIGNED:
            return low - (low == -_UNBOUNDED), high
        least, most = _limits(dtype)
        return max(low, least), most if high == _UNBOUNDED else min(high, most)

    def fits(self, value: Size, dtype: str) -> bool:
        """Whether `dtype` surely holds the value. Nothing without a bound fits 64 bits."""
        return _holds(dtype, *self.bounds(value))

    def value(self, expr: Size) -> int | None:
        """The value of an integer or a condition, if it provably has only one."""
        if (known := constant(expr)) is None and dtype_of(expr) in _LIMITS:
            return constant(self._simplified(self._ask(expr).expr))
        return known

    def proves(self, condition: Expr) -> bool:
        return self.value(condition) == 1

    def divisor(self, value: Size) -> int:
        """A number that divides every value; 0 if the value is always 0."""
        if (known := constant(value)) is not None:
            return abs(known)
        if dtype_of(value) == "bool" or dtype_of(value) not in _LIMITS:
            return 1
        return self._divisor(self._simplified(self._ask(value).expr))

    def divides(self, factor: int, value: Size) -> bool:
        return self.divisor(value) % factor == 0

    def within(self, index: Expr, size: Size) -> tuple[bool, bool]:
        """Whether `0 <= index` is certain, and whether `index < size` is."""
        low, high = self.bounds(index)
        if constant(size) is not None or dtype_of(index) not in SIGNED:
            return low >= 0, high < self.bounds(size)[0]
        return low >= 0, self.proves(index < size)

    def _range(self, expr: Expr) -> tuple[int, int]:
        with _UNLESS_UNDEFINED:
            found = self._analyzer.const_int_bound(expr)
            return found.min_value, found.max_value
        return -_UNBOUNDED, _UNBOUNDED

    def _divisor(self, expr: Expr) -> int:
        with _UNLESS_UNDEFINED:
            found = self._analyzer.modular_set(expr)
            return gcd(found.coeff, found.base)
        return 1

    def _simplified(self, expr: Expr) -> Expr:
        with _UNLESS_UNDEFINED:
            simple = self._analyzer.simplify(expr)
            return widened(simple) if dtype_of(simple) == "int32" else simple
        return expr

    # Models

    def _ask(self, expr: Expr) -> _Model:
        """Within one question, equal loads give equal values."""
        self._momentary.clear()
        return self._model(expr)

    def _model(self, expr: Expr) -> _Model:
        if found := self._models.get(address := expr.__chandle__()):
            return found[1]
        model, dtype = self._congruent(expr), dtype_of(expr)
        if dtype not in (*SIGNED, "bool") and not isinstance(expr, ir.Var | Load):
            model = self._wrapped(model, dtype)
        if model.stable:
            self._models[address] = expr, model
        return model

    def _congruent(self, expr: Expr) -> _Model:
        """The value, or for a type that wraps, one that has the same low bits."""
        kind, dtype = type(expr), dtype_of(expr)
        if kind is tirx.IntImm:
            return _Model(expr) if dtype == "bool" else self._constant(expr)
        if isinstance(expr, ir.Var):
            found = self._models.get(expr.__chandle__())
            found = found or (expr, self._fresh(dtype, *_limits(dtype)))
            return self._models.setdefault(expr.__chandle__(), found)[1]
        if kind is tirx.Select:
            parts = expr.condition, expr.true_value, expr.false_value
            return self._operation(kind, *map(self._model, parts))
        if isinstance(expr, Load | ir.Call):
            return self._unknown(expr, dtype, *_limits(dtype))
        source = dtype_of(expr.value if kind is tirx.Cast else expr.a)
        if source not in _LIMITS or (source == "bool" and kind not in _ON_BOOLEANS):
            return self._unknown(expr, dtype, *_limits(dtype))
        if kind is tirx.Cast:
            return self._cast(self._model(expr.value), source, dtype)
        if kind is tirx.Not:
            inner = self._model(expr.a)
            return inner._replace(expr=tirx.Not(inner.expr), nodes=inner.nodes + 1)
        if kind is tirx.BitwiseNot:
            return self._operation(tirx.Sub, _literal(-1), self._model(expr.a))
        if kind in _SHIFTS and (bits := constant(expr.b)) is not None and 0 <= bits < 60:
            return self._operation(_SHIFTS[kind], self._model(expr.a), _literal(1 << bits))
        operand = self._congruent if kind in _RING and dtype not in SIGNED else self._model
        return self._operation(kind, operand(expr.a), operand(expr.b))

    def _constant(self, literal: Expr) -> _Model:
        if abs(literal.value) <= _LARGEST_CONSTANT:
            return _literal(literal.value)
        far = (_LARGEST_CONSTANT, _UNBOUNDED)
        return self._unknown(literal, _WIDE, *(far if literal.value > 0 else (-far[1], -far[0])))

    def _operation(self, kind: type, *parts: _Model) -> _Model:
        model = _joined(kind, *parts)
        if model.nodes > _MOST_NODES or model.above * model.below > _LARGEST_CONSTANT:
            model = _joined(kind, *map(self._summary, parts))
        # The analyzer would shift a constant out of its 64 bits.
        return self._summary(model) if kind in _SHIFTS else model

    def _cast(self, inner: _Model, source: str, dtype: str) -> _Model:
        if source == "bool":
            return inner._replace(expr=tirx.Cast(_WIDE, inner.expr), nodes=inner.nodes + 1)
        if dtype == "bool":
            return self._operation(tirx.NE, inner, _literal(0))
        (low, high), (least, most) = _limits(source), _limits(dtype)
        return inner if least <= low and high <= most else self._wrapped(inner, dtype)

    def _wrapped(self, model: _Model, dtype: str) -> _Model:
        if _holds(dtype, *self._range(model.expr)):
            return model
        simple = self._simplified(model.expr)
        if _holds(dtype, *self._range(simple)):
            return model._replace(expr=simple)
        divisor = self._divisor(simple) or 1  # Cutting off high bits leaves the low ones.
        divisor = min(divisor & -divisor, _limits(dtype)[1] + 1, 1024)
        unknown = self._unknown(model.expr, dtype, *_limits(dtype), divisor)
        return unknown._replace(stable=model.stable)

    def _named(self, model: _Model) -> _Model:
        """A model small enough to be spelled out wherever its name is used."""
        if model.nodes > _MOST_NAMED_NODES:
            simple = self._simplified(model.expr)
            model = model._replace(expr=simple, nodes=size_of(simple))
        return model if model.nodes <= _MOST_NAMED_NODES else self._summary(model)

    def _summary(self, model: _Model) -> _Model:
        expr, dtype = model.expr, dtype_of(model.expr)
        if isinstance(expr, tirx.IntImm) or model.nodes == model.above == model.below == 1:
            return model
        plain = dtype == "bool" or isinstance(expr, tirx.LShift)
        divisor = 1 if plain else self._divisor(expr) or 1
        divisor = divisor if divisor <= _LARGEST_DIVISOR else gcd(divisor, _LARGEST_DIVISOR)
        return self._unknown(expr, dtype, *self._range(expr), divisor)._replace(stable=model.stable)

    def _unknown(self, node: Expr, dtype: str, low: int, high: int, divisor: int = 1) -> _Model:
        """The same unknown for equal expressions, for as long as their value cannot change."""
        changing = nodes_in(node, (Load, ir.Call))
        if any(isinstance(part, ir.Call) and part.op.name != _PURE for part in changing):
            return self._fresh(dtype, low, high, divisor)._replace(stable=False)
        known = self._momentary if changing else self._unknowns
        key = dtype, tvm_ffi.structural_hash(node)
        if key not in known or not tvm_ffi.structural_equal(known[key][0], node):
            known[key] = node, self._fresh(dtype, low, high, divisor)._replace(stable=not changing)
        return known[key][1]

    def _fresh(self, dtype: str, low: int, high: int, divisor: int = 1) -> _Model:
        unknown = variable("unknown", "bool" if dtype == "bool" else _WIDE)
        if dtype != "bool":
            low, high = max(low, -_UNBOUNDED), min(high, _UNBOUNDED)
            self._analyzer.update(unknown, sym.ConstIntBound(low, high))
        if divisor > 1:
            self._analyzer.update(unknown, sym.ModularSet(divisor, 0))
        return _Model(unknown, above=divisor)


def _holds(dtype: str, low: int, high: int) -> bool:
    least, most = _limits(dtype)
    return max(least, 1 - _UNBOUNDED) <= low and high <= min(most, _UNBOUNDED - 1)


def _limits(dtype: str) -> tuple[int, int]:
    return _LIMITS.get(dtype, _LIMITS[_WIDE])
