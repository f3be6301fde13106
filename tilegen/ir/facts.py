"""What is known about a kernel's integers, on top of TVM's analyzer.

The analyzer only answers questions. Its rewrites assume unbounded integers, so no expression
that it has simplified is ever emitted.
"""

from __future__ import annotations

from collections.abc import Iterable
from math import gcd

from tvm import ir, sym, tirx

from tilegen.ir.expr import (
    Expr,
    Var,
    as_expr,
    const,
    constant,
    dtype_of,
    map_loads,
    variable,
    variables_in,
)
from tilegen.ir.nodes import For, Let, Parallel, Size, Stmt
from tilegen.ir.walk import walk


class Facts:
    """Facts hold wherever their variable is in scope, so one table serves a whole kernel."""

    def __init__(self) -> None:
        self._analyzer = sym.Analyzer()
        self._known: set[Var] = set()

    def _is_news(self, var: Var) -> bool:
        if var in self._known or not dtype_of(var).startswith("int"):
            return False
        self._known.add(var)
        return True

    def count(self, var: Var, stop: Size, start: int = 0) -> None:
        """`start <= var < stop`."""
        if self._is_news(var):
            end = _opaque(as_expr(stop, dtype_of(var)))
            if self.bounds(end)[1] > start:
                self._analyzer.bind(var, ir.Range(const(start, dtype_of(var)), end))

    def define(self, var: Var, value: Expr) -> None:
        if self._is_news(var):
            self._analyzer.bind(var, _opaque(value))

    def multiple(self, var: Var, factor: int, *, size: bool) -> None:
        """`var` is a multiple of `factor`, and not negative if it is a size."""
        dtype = dtype_of(var)
        quotient = variable(var.name, dtype)
        if size and dtype.startswith("int"):
            self.count(quotient, (2 ** (min(int(dtype[3:]), 48) - 1) - 1) // factor)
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
        """The least and the greatest value, inclusive."""
        if (known := constant(value)) is not None:
            return known, known
        found = self._analyzer.const_int_bound(value)
        return found.min_value, found.max_value

    def value(self, expr: Size) -> int | None:
        """The value of an integer or a condition, if it provably has only one."""
        if (known := constant(expr)) is not None:
            return known
        return constant(self._analyzer.simplify(expr)) if _is_signed(expr) else None

    def proves(self, condition: Expr) -> bool:
        return self.value(condition) == 1

    def divisor(self, value: Size) -> int:
        """A number that divides every value; 0 if the value is always 0."""
        if (known := constant(value)) is not None:
            return abs(known)
        found = self._analyzer.modular_set(value)
        return gcd(found.coeff, found.base)

    def divides(self, factor: int, value: Size) -> bool:
        return self.divisor(value) % factor == 0

    def within(self, index: Expr, size: Size) -> tuple[bool, bool]:
        """Whether `0 <= index` is certain, and whether `index < size` is."""
        low, high = self.bounds(index)
        if low < 0 and dtype_of(index).startswith("uint"):
            return False, False
        if constant(size) is not None:
            return low >= 0, high < self.bounds(size)[0]
        return low >= 0, self.proves(index < size)


def _opaque(expr: Expr) -> Expr:
    """A load may give another value later, so it stands for an unknown."""
    return map_loads(expr, lambda load: variable("loaded", dtype_of(load)))


def _is_signed(expr: Expr) -> bool:
    """Unsigned arithmetic wraps and floats round, neither of which the analyzer models."""
    if isinstance(expr, tirx.And | tirx.Or):
        return _is_signed(expr.a) and _is_signed(expr.b)
    return all(dtype_of(v) in ("int32", "int64", "bool") for v in variables_in(_opaque(expr)))
