"""Python's numbers as constants of a dtype."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from tilegen.hardware.dtypes import DTYPES
from tilegen.ir import expr as ex
from tilegen.ir.expr import Expr
from tilegen.language.tracing.dtypes import integer_range, is_float
from tilegen.language.tracing.tracer import refuse

Number = bool | int | float
_integer = lru_cache(maxsize=4096)(ex.const)


def literal(value: Number, dtype: str) -> Expr:
    """`value` converted as the device would: floats round to nearest, and integers wrap."""
    if is_float(dtype):
        with np.errstate(over="ignore"):
            return ex.const(float(DTYPES[dtype].numpy.type(float(value))), dtype)
    if dtype == "bool":
        return ex.TRUE if value else ex.FALSE
    if isinstance(value, float) and not np.isfinite(value):
        refuse(f"{value} has no {dtype} value", f"Use T.min_value or T.max_value of {dtype}.")
    held = integer_range(dtype)
    return _integer((int(value) - held.start) % (held.stop - held.start) + held.start, dtype)


def holds(dtype: str, value: Number) -> bool:
    if is_float(dtype):
        return bool(literal(value, dtype).value == value)
    return not isinstance(value, float) and int(value) in integer_range(dtype)
