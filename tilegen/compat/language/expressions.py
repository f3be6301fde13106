"""TileLang's and TVM's spellings of types and of arithmetic."""

from __future__ import annotations

import importlib
import math
import operator
from collections.abc import Callable
from typing import Any

import tilegen.language as T
from tilegen.hardware.dtypes import DTYPES
from tilegen.language.constructs.buffers import Box, Buffer, as_box
from tilegen.language.fp8 import determine_fp8_type
from tilegen.language.threads.inline_ptx import instruction, one_of
from tilegen.language.tiles.copies import each_element
from tilegen.language.tracing.dtypes import is_float, split_lanes
from tilegen.language.tracing.tracer import refuse
from tilegen.language.tracing.values import DType, Value, convert, number, scalar, type_of
from tilegen.language.tracing.vectors import Vector, lanes_of, lanewise

# Types

#: Programs list these among others. A buffer or a value of them is refused.
_FOREIGN = ("float8_e3m4", "float8_e4m3b11fnuz", "float8_e4m3fnuz", "float8_e5m2fnuz")
float8_e3m4, float8_e4m3b11fnuz = (str.__new__(DType, name) for name in _FOREIGN[:2])
boolean, void = T.bool, "void"
get_tvm_dtype = type_annotation = DType


def vector(name: str) -> DType | None:
    """The type that `T.float32x4` or the like names."""
    element, lanes = split_lanes(name)
    if lanes == 1 or not isinstance(vars(T).get(str(element), globals().get(str(element))), DType):
        return None
    return str.__new__(DType, name) if element in _FOREIGN else DType(name)


def is_float4(value: object) -> bool:
    return DType(value).is_float4()


def is_float4_e2m1_unpacked(value: object) -> bool:
    return DType(value).is_float4_e2m1_unpacked()


is_float4_e2m1fn = is_float4


def determine_torch_fp8_type(fp8_format: str = "e4m3", device: object = None) -> Any:
    return getattr(importlib.import_module("torch"), determine_fp8_type(fp8_format))


# TVM's nodes


class _Constant(type):
    """`T.IntImm(dtype, value)` makes a constant, and `isinstance` tests for one."""

    kind: type

    def __call__(cls, dtype: object, value: Any, span: object = None) -> Any:
        return convert(value, dtype)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Value) and type(number(value)) is cls.kind


IntImm, FloatImm = (_Constant(f"{k.__name__.title()}Imm", (), {"kind": k}) for k in (int, float))
StringImm = str
Add, Sub, Mul = add2, sub2, mul2 = operator.add, operator.sub, operator.mul
EQ, NE, LT, LE, GT, GE = (getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge"))
FloorDiv, FloorMod, Mod = T.floordiv, T.floormod, T.truncmod
fabs = abs2 = T.abs
max2, min2, fma2 = T.max, T.min, T.fma
ramp, broadcast = T.Ramp, T.Broadcast


@lanewise
def Div(a: Any, b: Any) -> Any:
    return a / b if any(is_float(type_of(scalar(x))) for x in (a, b)) else T.truncdiv(a, b)


def BufferLoad(buffer: Any, indices: Any) -> Any:
    return buffer[tuple(indices)]


def likely(value: Any) -> Any:
    return value


tvm_thread_invariant = meta_var = bind = likely


def linear_index(*args: Any) -> Any:
    """The row-major position, from the indices followed by the extents of all but the first."""
    position, *indices = args[: (len(args) + 1) // 2]
    for index, extent in zip(indices, args[len(indices) + 1 :], strict=True):
        position = position * extent + index
    return position


def call_intrin(dtype: object, func_name: Any, *args: Any, **_: Any) -> Any:
    """The function of `T` that has the operator's name."""
    name = str(getattr(func_name, "name", func_name)).rpartition(".")[2]
    if not callable(function := getattr(T, name, None)):
        refuse(f"there is no intrinsic {func_name!r}", "Use T.ptx, or T.call_extern.")
    result = function(*args)
    is_typed = isinstance(result, Value | Vector) and dtype not in ("handle", "void", "")
    return T.cast(result, dtype) if is_typed else result


def _over_elements(combine: Callable[[Any, Any], Any], first: bool) -> Callable[[Any], Value]:
    def function(buffer: Buffer | Box) -> Value:
        """Each thread reads every element."""
        box, result = as_box(buffer, "the argument"), T.alloc_local(1, "bool")
        result[0] = first
        with each_element("a test of a tile", box.sizes, as_box(result, "")) as offsets:
            result[0] = combine(result[0], box.buffer.load(box.indices(offsets)))
        return result.load([0])

    return function


any_of, all_of = _over_elements(T.Or, False), _over_elements(T.And, True)


# Vectors


def extract_lane(vector: Any, lane: Any, span: object = None) -> Any:
    return T.Shuffle([vector], [lane])


def _half(which: int) -> Callable[[object, Any], Any]:
    def function(dtype: object, vec: Any) -> Any:
        count = len(lanes := lanes_of(vec)) // 2
        return T.Shuffle(lanes, range(which * count, (which + 1) * count))

    return function


vectorlow, vectorhigh = _half(0), _half(1)


def vectorcombine(dtype: object, vec1: Any, vec2: Any) -> Vector:
    return Vector([*lanes_of(vec1), *lanes_of(vec2)])


# CUDA's arithmetic

_ROUNDINGS = {"rn": "rn", "rz": "rz", "ru": "rp", "rd": "rm"}


@lanewise
def _rounded(what: str, opcode: str, mode: str, *operands: Any) -> Any:
    """One correctly rounded instruction, which is never fused with another."""
    rounding = _ROUNDINGS[one_of(mode, _ROUNDINGS, f"the rounding of {what}")]
    typed = [each for each in map(scalar, operands) if isinstance(each, Value)]
    dtype = typed[0].type if typed and is_float(typed[0].type) else "float32"
    wide = dtype if DTYPES[dtype].bits >= 32 else "float32"
    if wide != dtype and mode != "rn":
        refuse(f"{what} of {dtype} rounds only to nearest", "Compute in float32.")
    code = f"{opcode}.{rounding}.{DTYPES[wide].ptx} " + ", ".join(
        f"${n}" for n in range(len(operands) + 1)
    )
    values = [convert(convert(each, dtype), wide) for each in operands]
    return convert(instruction(what, code, *values, returns=[wide])[0], dtype)


def _binary(opcode: str) -> Callable[..., Any]:
    def function(x: Any, y: Any, rounding_mode: str = "rn") -> Any:
        return _rounded(f"a rounded {opcode}", opcode, rounding_mode, x, y)

    return function


ieee_add, ieee_sub, ieee_mul, ieee_fdiv = map(_binary, ("add", "sub", "mul", "div"))
fmul = ieee_mul


def ieee_fmaf(x: Any, y: Any, z: Any, rounding_mode: str = "rn") -> Any:
    return _rounded("T.ieee_fmaf", "fma", rounding_mode, x, y, z)


def ieee_frcp(x: Any, rounding_mode: str = "rn") -> Any:
    return _rounded("T.ieee_frcp", "rcp", rounding_mode, x)


def ieee_fsqrt(x: Any, rounding_mode: str = "rn") -> Any:
    return _rounded("T.ieee_fsqrt", "sqrt", rounding_mode, x)


@lanewise
def ieee_frsqrt(x: Any) -> Any:
    return convert(1 / T.sqrt(convert(x, "float64")), type_of(scalar(x)))


def _fast(formula: Callable[[Value], Any], exact: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @lanewise
    def function(x: Any) -> Any:
        """By the special-function unit's approximations; a float64 gets the exact function."""
        dtype = type_of(scalar(x))
        if dtype == "float64":
            return exact(x)
        return convert(formula(convert(x, "float32")), dtype if is_float(dtype) else "float32")

    return function


def _unit(name: str, x: Value) -> Value:
    code = f"{name}.approx.ftz.f32 $0, $1" if name == "rcp" else f"{name}.approx.f32 $0, $1"
    return instruction(f"a fast {name}", code, x, returns=["float32"])[0]


fast_rcp = _fast(lambda x: _unit("rcp", x), lambda x: 1 / x)


@lanewise
def clamp_symmetric(x: Any, limit: Any) -> Any:
    """`x` within `limit` of zero; NaN stays."""
    limit = convert(limit, type_of(scalar(x)))
    clamped = T.copysign(T.min(abs(x), abs(limit)), x) * T.copysign(limit.dtype(1), limit)
    return T.if_then_else(T.isnan(x) | T.isnan(limit), x + limit, clamped)


def ldexp(x1: Any, x2: Any) -> Any:
    return _by_cuda("ldexp", x1, convert(x2, "int32"))


def nextafter(x1: Any, x2: Any) -> Any:
    one_of(type_of(scalar(x1)), ("float32", "float64"), "the type of T.nextafter")
    return _by_cuda("nextafter", x1, convert(x2, type_of(scalar(x1))))


def _by_cuda(name: str, x: Any, other: Value) -> Any:
    dtype = type_of(scalar(x))
    wide = "float64" if dtype == "float64" else "float32"
    result = T.call_extern(wide, name + "f" * (wide == "float32"), convert(x, wide), other)
    return convert(result, dtype if is_float(dtype) else wide)


def _first_set(value: Any) -> Any:
    """The position of the lowest set bit, counting from 1; 0 if there is none."""
    bits = max(DTYPES[type_of(scalar(value))].bits, 32)
    word = convert(value, f"uint{bits}")
    return bits - T.clz(word & (0 - word))


def _nth_set(mask: Any, base: Any, offset: Any) -> Any:
    operands = convert(mask, "uint32"), convert(base, "uint32"), convert(offset, "int32")
    return instruction("T.__fns", "fns.b32 $0, $1, $2, $3", *operands, returns=["uint32"])[0]


def _load(load_or_buf: Any, index: Any = None) -> Any:
    """A tensor that the kernel never writes is always read through the read-only cache."""
    return load_or_buf if index is None else load_or_buf[index]


#: `import *` would leave these out.
DOUBLE_UNDERSCORED = {
    "__exp": _fast(lambda x: _unit("ex2", x * math.log2(math.e)), T.exp),
    "__exp10": _fast(lambda x: _unit("ex2", x * math.log2(10)), T.exp10),
    "__log": _fast(lambda x: _unit("lg2", x) * math.log(2), T.log),
    "__log2": _fast(lambda x: _unit("lg2", x), T.log2),
    "__log10": _fast(lambda x: _unit("lg2", x) * math.log10(2), T.log10),
    "__sin": _fast(lambda x: _unit("sin", x), T.sin),
    "__cos": _fast(lambda x: _unit("cos", x), T.cos),
    "__tan": _fast(lambda x: _unit("sin", x) * _unit("rcp", _unit("cos", x)), T.tan),
    "__ffs": _first_set,
    "__fns": _nth_set,
    "__ldg": _load,
}
