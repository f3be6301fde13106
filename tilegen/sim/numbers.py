"""Floating-point formats, and rounding to them in every direction (PTX ISA 5.2.3 and 6.5.2)."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tilegen.sim.lanes import Array


class Format(NamedTuple):
    exponent_bits: int
    mantissa_bits: int
    largest: float

    @property
    def least_exponent(self) -> int:
        return 2 - (1 << self.exponent_bits - 1)


FORMATS = {
    "f32": Format(8, 23, (2 - 2**-23) * 2.0**127),
    "tf32": Format(8, 10, (2 - 2**-10) * 2.0**127),
    "bf16": Format(8, 7, (2 - 2**-7) * 2.0**127),
    "f16": Format(5, 10, 65504.0),
    "e5m2": Format(5, 2, 57344.0),
    "e4m3": Format(4, 3, 448.0),
    "e3m2": Format(3, 2, 28.0),
    "e2m3": Format(2, 3, 7.5),
    "e2m1": Format(2, 1, 6.0),
}
TO_INTEGER: dict[str, Callable[[Array], Any]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}


@cache
def _table(name: str) -> Array:
    """The float32 value of every code of a format of at most 16 bits."""
    if name == "f16":
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    if name == "bf16":
        return (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    if name == "ue8m0":
        return np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)
    if name == "ue4m3":
        return np.abs(_table("e4m3"))
    if name in ("s8", "u8"):
        return np.arange(256).astype("i1" if name == "s8" else "u1").astype(np.float32)
    if name in ("s4", "u4"):
        sign = 8 * (name == "s4")
        return ((np.arange(16) ^ sign) - sign).astype(np.float32)
    form = FORMATS[name]
    codes = np.arange(1 << form.exponent_bits + form.mantissa_bits)
    exponent, mantissa = np.divmod(codes, 1 << form.mantissa_bits)
    significand = (exponent > 0) + mantissa / (1 << form.mantissa_bits)
    values = significand * 2.0 ** (np.maximum(exponent - 1, 0) + form.least_exponent)
    special = np.where(mantissa == 0, np.inf, np.nan)
    values = np.where(values > form.largest, special, values)
    return np.resize(np.concatenate([values, -values]), 256).astype(np.float32)


def decode(name: str, codes: Array) -> Array:
    """The values of unsigned codes, as float32, or as float64 for f64."""
    if name == "f64":
        return codes.view(np.float64)
    if name == "f32":
        return codes.view(np.float32)
    if name == "tf32":
        return (codes & np.uint32(0xFFFFE000)).view(np.float32)
    return _table(name).take(codes)


def _round(values: Array, form: Format, mode: str) -> Array:
    exponent = np.maximum(np.frexp(values)[1] - 1, form.least_exponent) - form.mantissa_bits
    rounded = np.ldexp(TO_INTEGER[mode](np.ldexp(values, -exponent)), exponent)
    inwards = {"rz": True, "rm": values > 0, "rp": values < 0}.get(mode, False)
    limit = np.where(inwards & np.isfinite(values), form.largest, np.inf)
    return np.where(np.abs(rounded) > form.largest, np.copysign(limit, values), rounded)


def encode(name: str, values: Array, mode: str = "rn", finite: bool = False) -> Array:
    """The codes of `values` after one rounding; `finite` clamps to the largest finite value."""
    if name == "f64":
        return values.astype(np.float64).view(np.uint64)
    if name == "ue8m0":
        return _encode_exponent(values, mode, finite)
    form = FORMATS[name]
    if finite:
        values = np.clip(values, -form.largest, form.largest)
    if mode != "rn" or name not in ("f32", "f16"):
        if name == "bf16" and mode == "rn" and values.dtype == np.float32:
            bits = values.view(np.uint32)
            halves = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
            return np.where(values != values, np.uint16(0x7FFF), halves)
        values = _round(values.astype(np.float64), form, mode)
    if name == "f32":
        return values.astype(np.float32).view(np.uint32)
    if name == "tf32":
        codes, nan = values.astype(np.float32).view(np.uint32), 0x7FFFE000
    elif name == "bf16":
        codes, nan = (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16), 0x7FFF
    elif name == "f16":
        codes, nan = values.astype(np.float16).view(np.uint16), 0x7FFF
    else:
        sign = 1 << form.exponent_bits + form.mantissa_bits
        magnitude = np.searchsorted(_table(name)[:sign], np.abs(values))
        codes, nan = (magnitude + sign * np.signbit(values)).astype(np.uint8), sign - 1
    codes[values != values] = nan
    return codes


def _encode_exponent(values: Array, mode: str, finite: bool) -> Array:
    size = np.abs(values.astype(np.float64))
    fraction, exponent = np.frexp(size)
    codes = np.where(size == 0, 0, exponent + 126 + ((fraction > 0.5) & (mode == "rp")))
    codes = np.clip(np.where(np.isinf(size), 255, codes), 0, 254 if finite else 255)
    return np.where(np.isnan(size), 255, codes).astype(np.uint8)


def flush(values: Array, smallest: float = 2.0**-126) -> Any:
    """Subnormal numbers become zeros of the same sign."""
    return values * (np.abs(values) >= smallest)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def sum_to_odd(a: Array, b: Array, mode: str = "rn") -> Array:
    """a + b in float64, with an odd last bit when inexact, so that rounding again is harmless."""
    total, error = _two_sum(a, b)
    if mode == "rm":  # Exact cancellation gives -0 when rounding down.
        total = np.where(total == 0, -(-a - b), total)
    inexact = (np.abs(error) > 0) & (total.view(np.uint64) & 1 == 0)
    return np.where(inexact, np.nextafter(total, np.copysign(np.inf, error)), total)


def fma32(a: Array, b: Array, c: Array) -> Array:
    product = a.astype(np.float64) * b
    total = product + c
    # Rounding twice can go wrong only from a value halfway between two float32 numbers.
    if np.count_nonzero(total.view(np.uint64) << 35 == 1 << 63):
        total = sum_to_odd(product, c.astype(np.float64))
    return np.asarray(total, np.float32)


def fma64(a: Array, b: Array, c: Array, mode: str) -> Array:
    """Boldo and Melquiond's emulation, and rational arithmetic where it does not hold."""
    product = a * b
    if mode != "rn":
        return _exact_fma(a, b, c, mode)
    a_high, b_high = (x * 134217729.0 - (x * 134217729.0 - x) for x in (a, b))
    a_low, b_low = a - a_high, b - b_high
    error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    high, low = _two_sum(c, product)
    result = np.where((error == 0) & (low == 0), high, high + sum_to_odd(low, error))
    tiny = (np.abs(product) < 1e-270) & (a != 0) & (b != 0)
    odd = np.flatnonzero(tiny | ~np.isfinite(result))
    if len(odd):
        result[odd] = _exact_fma(a[odd], b[odd], c[odd], mode)
    return result


def _exact_fma(a: Array, b: Array, c: Array, mode: str) -> Array:
    overflow_loses = np.isinf(c) & np.isfinite(a) & np.isfinite(b)
    guess = np.where(overflow_loses, c, sum_to_odd(a * b, c, mode))
    return exactly(lambda x, y, z: x * y + z, mode, guess, a, b, c)


def exactly(function: Callable[..., Fraction], mode: str, guess: Array, *inputs: Array) -> Array:
    """A float64 function in rational arithmetic. `guess` serves for zeros, infinities and NaN."""
    result = guess.copy()
    for lane, values in enumerate(zip(*(x.tolist() for x in inputs), strict=True)):
        if all(map(math.isfinite, values)):
            try:
                exact = function(*map(Fraction, values))
            except (ZeroDivisionError, ValueError):
                continue
            if exact:
                result[lane] = _round_fraction(exact, mode)
    return result


def _round_fraction(exact: Fraction, mode: str) -> float:
    try:
        nearest = float(exact)
    except OverflowError:
        nearest = math.inf if exact > 0 else -math.inf
    if mode == "rz":
        mode = "rm" if exact > 0 else "rp"
    if mode == "rm" and nearest > exact:
        return math.nextafter(nearest, -math.inf)
    if mode == "rp" and nearest < exact:
        return math.nextafter(nearest, math.inf)
    return nearest


def unpack_bits(data: Array, bits: int) -> Array:
    """The 4- or 6-bit codes packed along the last axis of some bytes, low bits first."""
    if bits == 4:
        return np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], -1)
    stream = np.unpackbits(data, -1, bitorder="little").reshape(*data.shape[:-1], -1, bits)
    return np.packbits(stream, -1, bitorder="little")[..., 0]


def unpad(data: Array, bits: int) -> Array:
    """One code in each byte, from runs of 16 packed codes that are each padded to 16 bytes."""
    return unpack_bits(data.reshape(-1, 16)[:, : 2 * bits], bits).reshape(data.shape)
