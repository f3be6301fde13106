"""What is known about a kernel's integers, on top of TVM's analyzer.

The analyzer only answers questions. Its rewrites assume unbounded integers and exact reals, so no
expression that it has simplified is emitted, and it never sees arithmetic that wraps or rounds.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from math import gcd

import numpy as np
import tvm_ffi
from tvm import ir, sym, tirx
from tvm.error import InternalError

from tilegen.ir.expr import Expr, Load, Var, as_expr, const, constant, dtype_of, variable
from tilegen.ir.nodes import For, Let, Parallel, Size, Stmt
from tilegen.ir.walk import walk

#: The types whose arithmetic the analyzer models. A program that overflows them has no meaning.
_MODELLED = ("int32", "int64", "bool")
#: The nodes through which a value of any other type can reach a modelled one.
_GATES = (Load, ir.Call, tirx.Cast, tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)
#: The analyzer raises on a division by zero, though that may be in a branch that never runs.
_UNLESS_UNDEFINED = suppress(InternalError)


class Facts:
    """Facts hold wherever their variable is in scope, so one table serves a whole kernel."""

    def __init__(self) -> None:
        self._analyzer = sym.Analyzer()
        self._known: set[Var] = set()
        self._unknowns: dict[int, tuple[Expr, Expr]] = {}

    def _is_news(self, var: Var) -> bool:
        if var in self._known or dtype_of(var) not in ("int32", "int64"):
            return False
        self._known.add(var)
        return True

    def count(self, var: Var, stop: Size, start: int = 0) -> None:
        """`start <= var < stop`."""
        if self._is_news(var):
            end = self._model(as_expr(stop, dtype_of(var)))
            if self.bounds(end)[1] > start:
                self._analyzer.bind(var, ir.Range(const(start, dtype_of(var)), end))

    def define(self, var: Var, value: Expr) -> None:
        if self._is_news(var):
            with _UNLESS_UNDEFINED:
                self._analyzer.bind(var, self._model(value))

    def multiple(self, var: Var, factor: int, *, size: bool) -> None:
        """`var` is a multiple of `factor`, and not negative if it is a size."""
        dtype = dtype_of(var)
        quotient = variable(var.name, dtype)
        if size and dtype.startswith("int"):
            self.count(quotient, (2 ** (min(int(dtype[3:]), 48) - 1) - 1) // factor + 1)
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
        if (dtype := dtype_of(value)) in _MODELLED:
            with _UNLESS_UNDEFINED:
                found = self._analyzer.const_int_bound(self._model(value))
                return found.min_value, found.max_value
        return _limits(dtype)

    def value(self, expr: Size) -> int | None:
        """The value of an integer or a condition, if it provably has only one."""
        if (known := constant(expr)) is None and dtype_of(expr) in _MODELLED:
            with _UNLESS_UNDEFINED:
                return constant(self._analyzer.simplify(self._model(expr)))
        return known

    def proves(self, condition: Expr) -> bool:
        return self.value(condition) == 1

    def divisor(self, value: Size) -> int:
        """A number that divides every value; 0 if the value is always 0."""
        if (known := constant(value)) is not None:
            return abs(known)
        if dtype_of(value) in _MODELLED:
            with _UNLESS_UNDEFINED:
                found = self._analyzer.modular_set(self._analyzer.simplify(self._model(value)))
                return gcd(found.coeff, found.base)
        return 1

    def divides(self, factor: int, value: Size) -> bool:
        return self.divisor(value) % factor == 0

    def within(self, index: Expr, size: Size) -> tuple[bool, bool]:
        """Whether `0 <= index` is certain, and whether `index < size` is."""
        low, high = self.bounds(index)
        if constant(size) is not None or dtype_of(index) not in _MODELLED:
            return low >= 0, high < self.bounds(size)[0]
        return low >= 0, self.proves(index < size)

    def _model(self, expr: Expr) -> Expr:
        """`expr` with an unknown for each part that the analyzer would get wrong."""
        return tvm_ffi.structural_map(expr, (_GATES, self._gate))

    def _gate(self, node: Expr) -> Expr:
        if not isinstance(node.ty, ir.PrimType):
            return node
        dtype = dtype_of(node)
        if isinstance(node, Load | ir.Call):  # It may give another value each time.
            return variable("unknown", dtype) if dtype else node
        source = dtype_of(node.value if isinstance(node, tirx.Cast) else node.a)
        if dtype not in _MODELLED or (source in _MODELLED and self._keeps_value(node)):
            return node
        key = tvm_ffi.structural_hash(node)
        if key not in self._unknowns or not tvm_ffi.structural_equal(self._unknowns[key][0], node):
            self._unknowns[key] = node, self._unknown(node, source, dtype)
        return self._unknowns[key][1]

    def _keeps_value(self, node: Expr) -> bool:
        if not isinstance(node, tirx.Cast) or dtype_of(node) == "int64":
            return True
        found, (low, high) = self._analyzer.const_int_bound(node.value), _limits(dtype_of(node))
        return bool(low <= found.min_value and found.max_value <= high)

    def _unknown(self, node: Expr, source: str, dtype: str) -> Expr:
        unknown = variable("unknown", dtype)
        if dtype == "bool" or "float" in source:
            return unknown
        if source == "int64":  # Cutting off high bits leaves the low ones.
            divisor = self.divisor(node.value) or 1
            return unknown * min(divisor & -divisor, 1024)
        low, high = _limits(source)
        if high < _limits(dtype)[1]:
            self.count(unknown, high + 1, low)
        return unknown


def _limits(dtype: str) -> tuple[int, int]:
    return (0, 1) if dtype == "bool" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
