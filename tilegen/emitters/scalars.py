"""Rewrites scalar expressions into the subset that TVM prints as CUDA with the same meaning.

Narrow floats become their bits. Arithmetic that has no instruction for them is done in float32 and
rounded after each operation (which is exact rounding: float32 has more than twice their precision).
Narrow integers wrap after each operation, where C would promote. Division of integers rounds down.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from tvm import ir, tirx

from tilegen.emitters.asm import storage_dtype
from tilegen.hardware.atoms import BF16, E2M1, E2M3, E3M2, E4M3, E5M2, E8M0, F16, F32, F64
from tilegen.hardware.dtypes import DTYPES, NIBBLE_INTEGERS, packed_bits
from tilegen.hardware.targets import Target
from tilegen.ir.expr import (
    SIGNED,
    Expr,
    Load,
    Var,
    call,
    called,
    cast,
    const,
    constant,
    dtype_of,
    is_ceildiv,
    signed_terms,
)
from tilegen.ir.facts import Facts
from tilegen.ir.intrinsics import FLOAT_FUNCTIONS, FUNCTIONS, SHARED_EXP2

NARROW_FLOATS = frozenset(
    name for name in DTYPES if storage_dtype(name) != name and "float" in name
)
_NARROW_INTEGERS = frozenset({"int8", "uint8", "int16", "uint16", "bool", *NIBBLE_INTEGERS})
_PLAIN = frozenset({tirx.Add, tirx.Sub, tirx.Mul, tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor})
_COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.And, tirx.Or)
#: These have instructions for 16-bit floats, from a compute capability on.
_HALF_OPERATORS = {tirx.Add: "add", tirx.Sub: "sub", tirx.Mul: "mul"}
_HALF_FROM = {F16: 53, BF16: 90}
#: Bits of exponent and of mantissa, and the largest finite code.
_MINIFLOATS = {E4M3: (4, 3, 0x7E), E5M2: (5, 2, 0x7B)}
_MINIFLOATS |= {E2M3: (2, 3, 31), E3M2: (3, 2, 31), E2M1: (2, 1, 7)}
_LARGEST = {E4M3: 448, E5M2: 57344}
_BIT_CASTS = {
    (F32, 32): "__float_as_uint",
    (32, F32): "__uint_as_float",
    (F64, 64): "__double_as_longlong",
    (64, F64): "__longlong_as_double",
}


def reinterpret(value: Expr, dtype: str) -> Expr:
    return value if dtype_of(value) == dtype else call("reinterpret", dtype, value)


def _extern(name: str, dtype: str, *args: Expr) -> Expr:
    return tirx.call_pure_extern(storage_dtype(dtype), name, *args)


def _narrowed(lowered: Expr, dtype: str) -> Expr:
    """C's conversion, and its like for the 4-bit integers, which keep the low bits."""
    if dtype not in NIBBLE_INTEGERS:
        return cast(lowered, dtype)
    low = cast(lowered, "int32") & 15
    return cast((low ^ 8) - 8 if dtype == "int4" else low, storage_dtype(dtype))


def _unclamped(value: Expr, dtype: str) -> Expr:
    """`min(max(x, -448), 448)` on its way to FP8 needs only the `max`, which decides what becomes
    of a NaN. The conversion saturates by itself."""
    if dtype not in _LARGEST or not isinstance(value, tirx.Min | tirx.Max):
        return value
    inner, limit = value.a, _float_literal(value.b) * (1 if isinstance(value, tirx.Min) else -1)
    is_number = isinstance(inner, tirx.Min | tirx.Max) and not np.isnan(_float_literal(inner.b))
    return inner if is_number and limit >= _LARGEST[dtype] else value


def _float_literal(value: Expr) -> float:
    return value.value if isinstance(value, tirx.FloatImm) else np.nan


class Scope(Protocol):
    """What lowering needs from the `Builder`: its variables, its buffers and inline PTX."""

    target: Target
    facts: Facts

    def lookup(self, var: Var) -> Expr: ...
    def lower_load(self, load: Expr) -> Expr: ...
    def value(self, opcode: str, dtype: str, *operands: Any) -> Expr: ...


class Scalars:
    def __init__(self, out: Scope) -> None:
        self._out = out

    def lower(self, expr: Expr) -> Expr:
        kind = type(expr)  # isinstance is slow on TVM's classes, and every node passes here.
        if kind is tirx.Var:
            return self._out.lookup(expr)
        if kind in _PLAIN and dtype_of(expr) == "int32":
            return self._index(expr)
        if kind is tirx.IntImm and expr.value == -(2**31) and dtype_of(expr) == "int32":
            return tirx.Sub(const(1 - 2**31), const(1))  # In C, -2147483648 is a long.
        if kind is tirx.IntImm and dtype_of(expr) in NIBBLE_INTEGERS:
            return const(expr.value, storage_dtype(dtype_of(expr)))
        if kind in (tirx.IntImm, ir.StringImm):
            return expr
        if kind is Load:
            return self._out.lower_load(expr)
        if kind is ir.Call and expr.op.name == "tirx.address_of":
            return tirx.address_of(self.lower(expr.args[0]))
        dtype = dtype_of(expr)
        if kind is tirx.FloatImm:
            return self._literal(expr.value, dtype)
        if kind is tirx.Cast:
            return self._cast(expr.value, dtype)
        if kind is ir.Call:
            return self._call(expr, dtype)
        if kind is tirx.Select:
            parts = expr.condition, expr.true_value, expr.false_value
            return tirx.Select(*map(self.lower, parts))
        if kind is tirx.Not or (kind is tirx.BitwiseNot and dtype == "bool"):
            return tirx.Not(self.lower(expr.a))
        if kind is tirx.BitwiseNot:
            return self._wrap(tirx.BitwiseNot(self._promoted(expr.a)), dtype)
        return self._binary(expr, dtype)

    def _index(self, expr: Expr) -> Expr:
        """Most nodes are such parts of addresses, and their type need be asked only once."""
        if (kind := type(expr)) in _PLAIN:
            return kind(self._index(expr.a), self._index(expr.b))
        return expr if kind is tirx.IntImm and expr.value != -(2**31) else self.lower(expr)

    def _promoted(self, expr: Expr) -> Expr:
        dtype = dtype_of(expr)
        if dtype in NARROW_FLOATS:
            return self._cast(expr, F32)
        return cast(self.lower(expr), "int32") if dtype in _NARROW_INTEGERS else self.lower(expr)

    def _wrap(self, lowered: Expr, dtype: str) -> Expr:
        return self._round(lowered, dtype) if dtype in NARROW_FLOATS else _narrowed(lowered, dtype)

    def _binary(self, expr: Expr, dtype: str) -> Expr:
        kind = type(expr)
        if kind in (tirx.And, tirx.Or):
            return kind(self.lower(expr.a), self.lower(expr.b))
        if dtype in SIGNED and is_ceildiv(expr) and not self._out.facts.fits(expr.a, dtype):
            return self._ceiling(expr.a.a, expr.b)
        if kind in _HALF_OPERATORS and self._out.target.capability >= _HALF_FROM.get(dtype, np.inf):
            opcode = f"{_HALF_OPERATORS[kind]}.rn.{DTYPES[dtype].ptx}"
            return self._out.value(opcode, "uint16", self.lower(expr.a), self.lower(expr.b))
        a, b = self._promoted(expr.a), self._promoted(expr.b)
        if kind in _COMPARISONS:
            return kind(a, b)
        if "float" in dtype:
            name = {tirx.Min: "fmin", tirx.Max: "fmax", tirx.Mod: "fmod"}.get(kind)
            name = {tirx.FloorDiv: "tg_floordiv", tirx.FloorMod: "tg_floormod"}.get(kind, name)
            return self._wrap(self._float_function(name, a, b) if name else kind(a, b), dtype)
        if kind in (tirx.FloorDiv, tirx.FloorMod):
            return self._wrap(self._floor(expr, a, b), dtype)
        return self._wrap(kind(a, b), dtype)

    def _floor(self, expr: Expr, a: Expr, b: Expr) -> Expr:
        divides, dtype = isinstance(expr, tirx.FloorDiv), dtype_of(a)
        divisor = constant(expr.b)
        if divisor and divisor > 0 and divisor & (divisor - 1) == 0:
            if divides:
                return tirx.RShift(a, const(divisor.bit_length() - 1, dtype))
            return tirx.BitwiseAnd(a, const(divisor - 1, dtype))
        if unsigned := self._unsigned_type(expr.a, expr.b):
            return (tirx.Div if divides else tirx.Mod)(cast(a, unsigned), cast(b, unsigned))
        return _extern("tg_floordiv" if divides else "tg_floormod", dtype, a, b)

    def _unsigned_type(self, *operands: Expr) -> str | None:
        """The cheapest type for a division in which nothing is negative."""
        ranges = [self._out.facts.bounds(operand) for operand in operands]
        if any(low < 0 for low, _ in ranges):
            return None
        wide = dtype_of(operands[0]).endswith("64") and any(high >= 2**32 for _, high in ranges)
        return "uint64" if wide else "uint32"

    def _ceiling(self, dividend: Expr, divisor: Expr) -> Expr:
        """A division that rounds up, of a dividend that may be at the limit of its type."""
        dtype, a, b = dtype_of(dividend), self.lower(dividend), self.lower(divisor)
        if not self._unsigned_type(dividend, divisor):
            return _extern("tg_ceildiv", dtype, a, b)
        a, b = cast(a, f"u{dtype}"), cast(b, f"u{dtype}")
        return cast(tirx.Div(tirx.Add(a, tirx.Sub(b, const(1, f"u{dtype}"))), b), dtype)

    def _float_function(self, name: str, *args: Expr) -> Expr:
        dtype = dtype_of(args[0])
        return _extern(f"{name}f" if dtype == F32 else name, dtype, *args)

    def _literal(self, value: float, dtype: str) -> Expr:
        if dtype == F32:
            with np.errstate(over="ignore"):
                return tirx.FloatImm(F32, float(np.float32(value)))
        if dtype == F64:  # TVM prints only 15 digits of a double.
            bits = int(np.float64(value).view(np.int64))
            return _extern(_BIT_CASTS[64, F64], F64, const(bits, "int64"))
        if dtype in _MINIFLOATS and not (dtype == E5M2 and np.isinf(value)):
            return self._round(self._literal(value, F32), dtype)
        with np.errstate(over="ignore"):
            code = np.array(value).astype(DTYPES[dtype].numpy).view(storage_dtype(dtype))
        return const(int(code), storage_dtype(dtype))

    def _cast(self, value: Expr, dtype: str) -> Expr:
        source = dtype_of(value)
        if isinstance(value, tirx.FloatImm) and source in (F16, BF16) and dtype == F32:
            with np.errstate(over="ignore"):
                return self._literal(float(np.array(value.value, DTYPES[source].numpy)), F32)
        lowered = self.lower(value)
        if source == dtype:
            return lowered
        if source in NARROW_FLOATS:
            lowered = self._widen(lowered, source)
        if (source, dtype) == (F64, F16):
            return self._out.value("cvt.rn.f16.f64", "uint16", lowered)
        if dtype in NARROW_FLOATS:
            return self._round(cast(lowered, F32), dtype)
        if dtype == "bool":
            return tirx.NE(lowered, const(0, dtype_of(lowered)))
        if "float" in source and dtype in _NARROW_INTEGERS:
            lowered = cast(lowered, "int32")
        return _narrowed(lowered, dtype)

    def _widen(self, bits: Expr, dtype: str) -> Expr:
        value = self._out.value
        if dtype == E5M2:
            bits, dtype = cast(cast(bits, "uint32") << 8, "uint16"), F16
        elif dtype == E4M3 and self._out.target.capability >= 89:
            pair = value("cvt.rn.f16x2.e4m3x2", "uint32", cast(bits, "uint16"))
            bits, dtype = cast(pair, "uint16"), F16
        if dtype == F16:
            return value("cvt.f32.f16", F32, bits)
        if dtype == BF16:
            return _extern(_BIT_CASTS[32, F32], F32, cast(bits, "uint32") << 16)
        if dtype == E8M0:
            return _extern("tg_from_e8m0", F32, bits)
        return _extern("tg_from_minifloat", F32, bits, *map(const, _MINIFLOATS[dtype]))

    def _round(self, wide: Expr, dtype: str) -> Expr:
        """To nearest even. Types of 8 bits or fewer saturate, as the hardware's conversions do."""
        value = self._out.value
        if dtype == BF16:  # For one value alone, ptxas takes the slow pipe of the exponentials.
            return cast(value("cvt.rn.bf16x2.f32", "uint32", const(0, F32), wide), "uint16")
        if dtype == F16:
            return value("cvt.rn.f16.f32", "uint16", wide)
        if opcode := self._pair_opcode(dtype):
            return cast(value(opcode, "uint16", const(0, F32), wide), "uint8")
        if dtype == E8M0:
            return _extern("tg_to_e8m0", dtype, wide)
        return _extern("tg_to_minifloat", dtype, wide, *map(const, _MINIFLOATS[dtype]))

    def _pair_opcode(self, dtype: str) -> str | None:
        if dtype in (F16, BF16):
            return f"cvt.rn.{DTYPES[dtype].ptx}x2.f32"
        if dtype in (E4M3, E5M2) and self._out.target.capability >= 89:
            return f"cvt.rn.satfinite.{DTYPES[dtype].ptx}x2.f32"
        return None

    def pack(self, values: Sequence[Expr]) -> Expr:
        """One word of narrow values, the first in the low bits. Nothing is lowered yet."""
        dtype = dtype_of(values[0])
        bits = packed_bits(dtype)
        opcode = self._pair_opcode(dtype)
        rounded = all(isinstance(v, tirx.Cast) and dtype_of(v.value) == F32 for v in values)
        if opcode and rounded and len(values) % 2 == 0:
            bits *= 2
            pairs = zip(values[::2], values[1::2], strict=True)
            wide = ([_unclamped(each.value, dtype) for each in pair] for pair in pairs)
            parts = [self._out.value(opcode, f"uint{bits}", b, a) for a, b in wide]
        else:
            parts = [reinterpret(value, f"uint{max(bits, 8)}") for value in values]
        word = cast(parts[0], "uint32")
        for place, part in enumerate(parts[1:], 1):
            word |= cast(part, "uint32") << const(place * bits, "uint32")
        return word

    def _call(self, expr: Expr, dtype: str) -> Expr:
        name, args = called(expr)
        if name not in FUNCTIONS or expr.op.name != "tirx.call_pure_extern":
            lowered = map(self.lower, args)
            return tirx.call_extern(storage_dtype(dtype) if dtype else "void", name, *lowered)
        if name == "reinterpret":
            return self._reinterpret(args[0], dtype)
        if name in ("popcount", "clz"):
            bits = DTYPES[dtype_of(args[0])].bits
            word = cast(_narrowed(self.lower(args[0]), f"uint{bits}"), f"uint{max(bits, 32)}")
            function = {"popcount": "__popc", "clz": "__clz"}[name] + "ll" * (bits == 64)
            excess = max(32 - bits, 0) if name == "clz" else 0
            return _narrowed(_extern(function, "int32", word) - excess, dtype)
        if name == "dp4a":
            words = (cast(self.lower(arg), "int32") for arg in args)
            return cast(self._out.value("dp4a.s32.s32", "int32", *words), dtype)
        if name == "philox":
            return _extern("tg_philox", dtype, *map(self.lower, (*args[:2], self._split(args[2]))))
        wide = [self._promoted(arg) for arg in args]
        if name in ("isnan", "isinf"):
            return _extern(name, "bool", *wide)
        if name in FLOAT_FUNCTIONS or "float" in dtype:
            name = {"abs": "fabs", SHARED_EXP2: "exp2"}.get(name, name)
            return self._wrap(self._float_function(name, *wide), dtype)
        return self._wrap(_extern("tg_abs", dtype_of(wide[0]), *wide), dtype)

    def _split(self, position: Expr) -> Expr:
        """`base + 6` as `(base + 4) | 2`, so that NVRTC sees which words are of one block."""
        index = position.value if isinstance(position, tirx.Cast) else position
        if dtype_of(index) not in SIGNED:
            return position
        parts = signed_terms(index, 1)
        offset = sum(factor * (constant(term) or 0) for factor, term in parts)
        moving = [cast(term, "int64") * factor for factor, term in parts if constant(term) is None]
        if not all(self._out.facts.divides(4, term) for term in moving):
            return position
        first = cast(sum(moving, const(offset // 4 * 4, "int64")), "uint64")
        return tirx.BitwiseOr(first, const(offset % 4, "uint64"))

    def _reinterpret(self, value: Expr, dtype: str) -> Expr:
        lowered = self.lower(value)
        if dtype in NIBBLE_INTEGERS:
            return _narrowed(lowered, dtype)
        if dtype_of(value) == "int4":
            lowered = _narrowed(lowered, "uint4")
        dtype = storage_dtype(dtype)
        source, bits = dtype_of(lowered), DTYPES[dtype].bits
        if source != dtype and "float" in source:
            held = "uint32" if bits == 32 else "int64"
            return cast(_extern(_BIT_CASTS[source, bits], held, lowered), dtype)
        if source != dtype and "float" in dtype:
            return _extern(_BIT_CASTS[bits, dtype], dtype, lowered)
        return cast(lowered, dtype)
