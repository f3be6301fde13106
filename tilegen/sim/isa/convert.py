"""cvt between every pair of integer and floating-point types (PTX ISA 9.7.9.21 and 9.7.9.22)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilegen.sim import numbers
from tilegen.sim.decode import INTEGERS, VIEWS, Decoder, Run, decodes
from tilegen.sim.isa.floating import limited
from tilegen.sim.lanes import Array, Registers, interleave, storage
from tilegen.sim.machine import Warp
from tilegen.sim.parser import TYPE_BITS

_SMALL_PAIRS = {f"{name}x2": 16 for name in ("e4m3", "e5m2", "e2m3", "e3m2", "ue8m0")}
_BITS = {**TYPE_BITS, **_SMALL_PAIRS, "e2m1x2": 8}
_TO_INTEGER = ("rni", "rzi", "rmi", "rpi")


def _dtype(kind: str) -> np.dtype[Any]:
    return VIEWS.get(kind, storage(_BITS[kind]))


@decodes("cvt")
def _convert(d: Decoder) -> Run:
    to, of = d.choose(_BITS), d.choose(_BITS)
    if to in INTEGERS and of in INTEGERS:
        function = _between_integers(_dtype(to), _dtype(of), d.take("sat"))
    elif to in INTEGERS:
        function = _to_integer(d, _dtype(to), of)
    else:
        function = _to_float(d, to, of)
    count = 2 if to.endswith("x2") and of == "f32" else 1
    if len(d.operands) != 1 + count:
        raise ValueError(f"it takes {1 + count} operands")
    kind = of if of in TYPE_BITS else f"b{_BITS[of]}"
    slots = [d.source(n, kind, wider=True) for n in range(count, 0, -1)]
    result = d.result(0, f"b{_BITS[to]}", wider=True)
    narrow, wide = storage(_BITS[of]), storage(d.bits(result))

    def convert(*inputs: Array) -> Array:
        raw = inputs[0] if count == 1 else interleave(inputs)
        return function(raw.astype(narrow, copy=False)).astype(wide, copy=False)

    def run(warp: Warp, r: Registers) -> None:
        r[result] = convert(*[r[slot] for slot in slots])

    d.widen(convert, slots)
    return run


def _between_integers(
    to: np.dtype[Any], of: np.dtype[Any], saturates: bool
) -> Callable[[Array], Array]:
    low, high = max(np.iinfo(to).min, np.iinfo(of).min), min(np.iinfo(to).max, np.iinfo(of).max)
    if saturates:
        return lambda raw: np.clip(raw.view(of), low, high).astype(to)
    return lambda raw: raw.view(of).astype(to)


def _to_integer(d: Decoder, to: np.dtype[Any], of: str) -> Callable[[Array], Array]:
    rounding, ftz = numbers.TO_INTEGER[d.choose(_TO_INTEGER)[:2]], d.take("ftz")
    d.take("sat")
    limits = np.iinfo(to)
    nan = np.array(1 << limits.bits - 1 if of == "f64" or limits.bits == 64 else 0).astype(to)

    def function(raw: Array) -> Array:
        values = numbers.decode(of, raw)
        whole = rounding(numbers.flush(values) if ftz else values).astype(np.float64)
        result: Array = np.maximum(whole, limits.min).astype(to)
        result[whole >= float(limits.max)] = limits.max
        result[whole != whole] = nan
        return result

    return function


def _integer_values(of: str, to: str, mode: str) -> Callable[[Array], Any]:
    """Integers as float64; those of over 53 bits keep what decides their rounding."""
    dtype = _dtype(of)

    def wide(raw: Array) -> Array:
        low = raw & 0xFFFFFFFF
        parts = (raw - low).view(dtype).astype(np.float64), low.astype(np.float64)
        if to != "f64":
            return numbers.sum_to_odd(*parts)
        total = parts[0] + parts[1]
        return total if mode == "rn" else numbers.exactly(lambda a, b: a + b, mode, total, *parts)

    return wide if dtype.itemsize == 8 else lambda raw: raw.view(dtype).astype(np.float64)


def _float_values(of: str) -> Callable[[Array], Any]:
    base = of.removesuffix("x2")
    if of == "e2m1x2":
        return lambda raw: numbers.decode(base, numbers.unpack_bits(raw, 4))
    codes = storage(_BITS[of] // (1 if base == of else 2))
    return lambda raw: numbers.decode(base, raw.view(codes))


def _to_float(d: Decoder, to: str, of: str) -> Callable[[Array], Array]:
    whole = numbers.TO_INTEGER.get(d.choose(_TO_INTEGER, "")[:2])
    mode, ftz, finite = d.choose(numbers.TO_INTEGER, "rn"), d.take("ftz"), d.take("satfinite")
    limit, base, unsigned = d.choose(("sat", "relu"), ""), to.removesuffix("x2"), storage(_BITS[to])
    read = _integer_values(of, to, mode) if of in INTEGERS else _float_values(of)
    flushes = ftz and "f32" in (to, of)

    def function(raw: Array) -> Array:
        values = numbers.flush(read(raw)) if flushes else read(raw)
        if whole:
            values = whole(values)
        codes = numbers.encode(base, limited(values, limit), mode, finite)
        return codes[::2] | codes[1::2] << 4 if base == "e2m1" else codes.view(unsigned)

    return function


@decodes("cvt.pack.sat")
def _pack(d: Decoder) -> Run:
    kind = d.choose([f"{sign}{bits}" for sign in "us" for bits in (2, 4, 8, 16)])
    d.take("s32")
    d.take("b32")
    bits = int(kind[1:])
    low = -(1 << bits - 1) if kind[0] == "s" else 0

    def function(a: Array, b: Array, c: Any = 0) -> Any:
        high, rest = (np.clip(x, low, low + (1 << bits) - 1) & (1 << bits) - 1 for x in (a, b))
        return c << 2 * bits | high << bits | rest

    return d.lanewise(function, "u32", *["s32"] * (2 if bits == 16 else 3))
