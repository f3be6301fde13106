"""Evaluating an integer expression for many values of its variables at once, with NumPy."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from tvm import tirx

from tilegen.ir.expr import Expr, Var, dtype_of


class NotStaticError(Exception):
    """The expression depends on something that is not known while compiling."""


BINARY: dict[type, Callable[[Any, Any], Any]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: np.floor_divide,
    tirx.FloorMod: np.mod,
    tirx.Div: lambda a, b: (a - np.fmod(a, b)) // b,
    tirx.Mod: np.fmod,
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
    tirx.BitwiseAnd: operator.and_,
    tirx.BitwiseOr: operator.or_,
    tirx.BitwiseXor: operator.xor,
    tirx.LShift: operator.lshift,
    tirx.RShift: operator.rshift,
    tirx.EQ: np.equal,
    tirx.NE: np.not_equal,
    tirx.LT: np.less,
    tirx.LE: np.less_equal,
    tirx.GT: np.greater,
    tirx.GE: np.greater_equal,
    tirx.And: np.logical_and,
    tirx.Or: np.logical_or,
}


def evaluate(expr: Expr, values: Mapping[Var, Any], default: int | None = None) -> Any:
    """Arrays broadcast. Loads and variables with no value give `default`, or else raise."""

    def visit(node: Expr) -> Any:
        if isinstance(node, tirx.IntImm) and node.value < 2**63:
            return np.int64(node.value)
        if isinstance(node, tirx.Var) and node in values:
            return values[node]
        if dtype_of(node) in ("int32", "int64", "bool"):
            if combine := BINARY.get(type(node)):
                return combine(visit(node.a), visit(node.b))
            if isinstance(node, tirx.Not):
                return np.logical_not(visit(node.a))
            if isinstance(node, tirx.Cast):
                inner = np.asarray(visit(node.value))
                if dtype_of(node) == "bool":
                    return inner != 0
                return inner.astype(dtype_of(node)).astype(np.int64)
            if isinstance(node, tirx.Select):
                return np.where(*map(visit, (node.condition, node.true_value, node.false_value)))
        if default is None:
            raise NotStaticError
        return np.int64(default)

    with np.errstate(all="ignore"):
        return visit(expr)
