"""Functions of scalars. Those of integers give Python integers when their arguments are.

Most also take vectors, lane by lane.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import ml_dtypes
from tvm import tirx

from tilegen.hardware.dtypes import DTYPES
from tilegen.ir import expr as ex
from tilegen.language.tracing.bits import reinterpret as reinterpret
from tilegen.language.tracing.bits import round_stochastically
from tilegen.language.tracing.dtypes import integer_range, is_float, name_of, promote, widened
from tilegen.language.tracing.indices import integer
from tilegen.language.tracing.tracer import refuse
from tilegen.language.tracing.values import (
    DType,
    Value,
    apply,
    binary,
    common_type,
    convert,
    derived,
    expression,
    is_scalar,
    power,
    scalar,
    select,
    type_of,
)
from tilegen.language.tracing.vectors import Vector, lane_type, lanes_of, lanewise, spread


def _any_typed(*values: Any) -> bool:
    return any(isinstance(scalar(value), Value) for value in values)


@lanewise
def minimum(a: Any, b: Any, *more: Any) -> Any:
    """The smallest; NaN is skipped."""
    result = binary("min", a, b) if _any_typed(a, b) else min(a, b, key=lambda x: (x != x, x))
    return minimum(result, *more) if more else result


@lanewise
def maximum(a: Any, b: Any, *more: Any) -> Any:
    """The largest; NaN is skipped."""
    result = binary("max", a, b) if _any_typed(a, b) else max(a, b, key=lambda x: (x == x, x))
    return maximum(result, *more) if more else result


def clamp(dst: Any, min_val: Any, max_val: Any) -> Any:
    return minimum(maximum(dst, min_val), max_val)


def ceildiv(lhs: Any, rhs: Any) -> Any:
    """Division rounded up, for a positive divisor."""
    a, b = integer(lhs, "the dividend of T.ceildiv"), integer(rhs, "the divisor of T.ceildiv")
    if isinstance(b, int) and b == 0:
        refuse(f"{a} is divided by zero")
    if isinstance(a, int) and isinstance(b, int):
        return -(-a // b)
    if (dtype := common_type(a, b)).startswith("uint"):  # The sum below would wrap.
        return a // b + convert(a % b != 0, dtype)
    a, b = convert(a, dtype), convert(b, dtype)
    return derived(ex.ceildiv(a.use(), b.use()), a, b, b)


def align_up(value: Any, multiple: Any) -> Any:
    return ceildiv(value, multiple) * multiple


def _operator(name: str, python: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @lanewise
    def function(a: Any, b: Any) -> Any:
        return binary(name, a, b) if _any_typed(a, b) else python(a, b)

    return function


def _truncated(a: int, b: int) -> int:
    return -(-a // b) if (a < 0) != (b < 0) else a // b


floordiv = _operator("floordiv", lambda a, b: a // b)
floormod = _operator("mod", lambda a, b: a % b)
truncdiv = _operator("truncdiv", _truncated)
truncmod = _operator("truncmod", lambda a, b: a - _truncated(a, b) * b)
shift_left = _operator("lshift", lambda a, b: a << b)
shift_right = _operator("rshift", lambda a, b: a >> b)
bitwise_and = _operator("and_", lambda a, b: a & b)
bitwise_or = _operator("or_", lambda a, b: a | b)
bitwise_xor = _operator("xor", lambda a, b: a ^ b)


def bitwise_not(x: Any) -> Any:
    return ~x


@lanewise
def absolute(x: Any) -> Any:
    return abs(scalar(x))


def And(*conditions: Any) -> Any:
    return reduce(bitwise_and, [convert(condition, "bool") for condition in conditions])


def all_of(conditions: list[Any]) -> Value:
    """`And` of any number of conditions, without those that are known to hold."""
    values = [scalar(condition) for condition in conditions]
    return derived(ex.conjunction([expression(value, "bool") for value in values]), *values)


def Or(*conditions: Any) -> Any:
    return reduce(bitwise_or, [convert(condition, "bool") for condition in conditions])


def Not(condition: Any) -> Value:
    return ~convert(condition, "bool")


def index_to_coordinates(index: Any, shape: Sequence[Any]) -> list[Any]:
    """The indices of the element at a row-major position."""
    coordinates = []
    for size in shape[:0:-1]:
        coordinates.append(index % size)
        index = index // size
    return [index, *reversed(coordinates)]


@lanewise
def if_then_else(cond: Any, t: Any, f: Any) -> Any:
    """`t` if `cond` holds, else `f`. Only the chosen side is evaluated."""
    if isinstance(cond, Value) or (is_scalar(t) and is_scalar(f) and _any_typed(t, f)):
        return select(cond, t, f)
    return t if cond else f


def _float_type(*values: Any) -> str:
    operands = [scalar(value) for value in values]
    types = [widened(common_type(operands[0], other, adapt=True)) for other in operands]
    dtype = reduce(promote, types)
    return dtype if is_float(dtype) else "float32"


def _float_function(name: str, count: int = 1) -> Callable[..., Value]:
    @lanewise
    def function(*arguments: Any) -> Value:
        if len(arguments) != count:
            refuse(f"T.{name} takes {count} arguments, not {len(arguments)}")
        return apply(name, _float_type(*arguments), *arguments)

    function.__name__ = name
    return function


def _rounding(name: str) -> Callable[[Any], Any]:
    @lanewise
    def function(x: Any) -> Any:
        return apply(name, _float_type(x), x) if is_float(type_of(scalar(x))) else x

    return function


exp, exp2, exp10, log, log2, log10, log1p, sqrt, rsqrt, erf = map(
    _float_function,
    ("exp", "exp2", "exp10", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf"),
)
sin, cos, tan, asin, acos, atan, sinh, cosh, tanh = map(
    _float_function, ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh")
)
atan2, copysign, fmod = (_float_function(name, 2) for name in ("atan2", "copysign", "fmod"))
asinh, acosh, atanh, expm1 = map(_float_function, ("asinh", "acosh", "atanh", "expm1"))
hypot = _float_function("hypot", 2)
fma = _float_function("fma", 3)
floor, ceil, trunc, nearbyint = map(_rounding, ("floor", "ceil", "trunc", "nearbyint"))


@lanewise
def rounded(x: Any, rounding_mode: str = "ties-to-even") -> Any:
    if rounding_mode not in ("ties-to-even", "ties-away-from-zero"):
        refuse(
            f"unknown rounding mode {rounding_mode!r}", "Use ties-to-even or ties-away-from-zero."
        )
    return _rounding("nearbyint" if rounding_mode == "ties-to-even" else "round")(x)


@lanewise
def raised(x: Any, y: Any) -> Value:
    return power(convert(x, _float_type(x, y)), y)


@lanewise
def sigmoid(x: Any) -> Any:
    return 1 / (1 + exp(-scalar(x)))


@lanewise
def isnan(x: Any) -> Value:
    return apply("isnan", _float_type(x), x, result="bool")


@lanewise
def isinf(x: Any) -> Value:
    return apply("isinf", _float_type(x), x, result="bool")


def isfinite(x: Any) -> Any:
    return ~(isnan(x) | isinf(x))


@lanewise
def popcount(x: Any) -> Value:
    dtype = type_of(scalar(x))
    integer(x, "the argument of T.popcount")
    if DTYPES[dtype].bits < 32:
        x, dtype = convert(x, f"uint{DTYPES[dtype].bits}"), "uint32"
    return apply("popcount", dtype, x)


@lanewise
def clz(x: Any) -> Any:
    """The number of leading zero bits."""
    dtype = type_of(scalar(x))
    integer(x, "the argument of T.clz")
    if (bits := DTYPES[dtype].bits) < 32:
        return clz(convert(convert(x, f"uint{bits}"), "uint32")) - (32 - bits)
    return convert(apply("clz", dtype, x), "int32")


def cast(value: Any, dtype: object, round: str = "", sat: bool = True, rbits: Any = None) -> Any:
    """Floats round to nearest; or with `round="rs"`, stochastically by the random word `rbits`."""
    if round not in ("", "rn", "rs"):
        refuse(f"T.cast cannot round by {round!r}", 'Leave `round` out for nearest, or use "rs".')
    if (round == "rs") != (rbits is not None):
        refuse('T.cast takes round="rs" and `rbits` together', "Pass both, or neither.")
    if (lanes := DType(dtype).lanes) > 1:
        value = spread(lanes_of(value), lanes)
    name = lane_type(dtype, len(value) if isinstance(value, Vector) else 1)
    if not sat and is_float(name) and DTYPES[name].bits <= 8:
        refuse(f"T.cast to {name} always saturates", "Leave `sat` out, and test for overflow.")
    if round == "rs":
        return round_stochastically(value, name, rbits, sat)
    return value.astype(name) if isinstance(value, Vector) else convert(value, name)


def Cast(dtype: object, value: Any) -> Any:
    return cast(value, dtype)


def infinity(dtype: object) -> Value:
    name = name_of(dtype)
    if not is_float(name) or not math.isinf(float(DTYPES[name].numpy.type(math.inf))):
        refuse(f"{name} has no infinity", "Use T.max_value or T.min_value.")
    return Value(tirx.FloatImm(name, math.inf))


def max_value(dtype: object) -> Value:
    """The largest finite value."""
    name = name_of(dtype)
    if is_float(name):
        return convert(float(ml_dtypes.finfo(DTYPES[name].numpy).max), name)
    return convert(integer_range(name)[-1], name)


def min_value(dtype: object) -> Value:
    """The most negative finite value."""
    name = name_of(dtype)
    if is_float(name):
        return convert(float(ml_dtypes.finfo(DTYPES[name].numpy).min), name)
    return convert(integer_range(name)[0], name)
