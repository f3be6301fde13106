"""Floating-point arithmetic and comparison in every precision (PTX ISA 9.7.3 to 9.7.7).

Approximate instructions give the correctly rounded value, which is within their stated error.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from tilegen.sim import numbers
from tilegen.sim.decode import INTEGERS, Decoder, Run, decodes
from tilegen.sim.isa.integer import COMPARISONS, compare, compared_type, integer_comparison
from tilegen.sim.lanes import Array, storage
from tilegen.sim.parser import TYPE_BITS

FLOATS = frozenset({"f16", "f16x2", "bf16", "bf16x2", "f32", "f32x2", "f64"})
_ROUNDINGS = ("rn", "rz", "rm", "rp")
_SMALLEST = {"f16": 2.0**-14, "bf16": 2.0**-126, "f32": 2.0**-126, "f64": 2.0**-1022}


def _exact_root(x: Fraction) -> Fraction:
    """Close enough to the square root to round as it does, and equal to it if it is rational."""
    scaled, scale = x.numerator * x.denominator << 400, x.denominator << 200
    root = math.isqrt(scaled)
    return Fraction(2 * root + (root * root != scaled), 2 * scale)


def _approximate_quotient(a: Array, b: Array) -> Any:
    """div.approx multiplies by a reciprocal, which is zero for divisors above 2^126."""
    return np.where(np.abs(b) > 2.0**126, a * np.copysign(0, b).astype(a.dtype), a / b)


# The function in float64, its number of inputs, and its form on fractions if it can be directed.
_ARITHMETIC: dict[str, tuple[Callable[..., Any], int, Callable[..., Fraction] | None]] = {
    "add": (np.add, 2, operator.add),
    "sub": (np.subtract, 2, operator.sub),
    "mul": (np.multiply, 2, operator.mul),
    "div": (np.divide, 2, operator.truediv),
    "fma": (numbers.fma32, 3, None),
    "mad": (numbers.fma32, 3, None),
    "rcp": (np.reciprocal, 1, lambda x: 1 / x),
    "sqrt": (np.sqrt, 1, _exact_root),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 1, None),
    "sin": (np.sin, 1, None),
    "cos": (np.cos, 1, None),
    "lg2": (np.log2, 1, None),
    "ex2": (np.exp2, 1, None),
    "tanh": (np.tanh, 1, None),
}
_EXACT_IN_FLOAT32 = ("add", "sub", "mul", "div", "fma", "mad", "rcp", "sqrt")


def _sticky(name: str, mode: str) -> Callable[..., Any]:
    """The operation in float64, rounded to odd so that rounding to a narrower type is right."""
    match name:
        case "add":
            return lambda a, b: numbers.sum_to_odd(a, b, mode)
        case "sub":
            return lambda a, b: numbers.sum_to_odd(a, -b, mode)
        case "fma" | "mad":
            return lambda a, b, c: numbers.sum_to_odd(a * b, c, mode)
    return _ARITHMETIC[name][0]


def _double(name: str, mode: str) -> Callable[..., Any]:
    function, inputs, exact = _ARITHMETIC[name]
    if inputs == 3:
        return lambda a, b, c: numbers.fma64(a, b, c, mode)
    if mode == "rn" or exact is None:
        return function
    guess = _sticky(name, mode)
    return lambda *x: numbers.exactly(exact, mode, guess(*x), *x)


def limited(values: Array, limit: str) -> Any:
    """Applies the modifier `.sat`, which also turns NaN into +0, or `.relu`, or neither."""
    if limit == "sat":
        return np.where(values > 0, np.minimum(values, 1), 0).astype(values.dtype)
    return np.where(values <= 0, 0, values) if limit else values


def reader(kind: str, ftz: bool) -> Callable[[Array], Any]:
    """From a register to its values; a packed type gives two for each lane."""
    base = kind.removesuffix("x2")
    codes, smallest = storage(TYPE_BITS[base]), _SMALLEST[base]
    if ftz:
        return lambda raw: numbers.flush(numbers.decode(base, raw.view(codes)), smallest)
    return lambda raw: numbers.decode(base, raw.view(codes))


def _flushing(function: Callable[..., Any], smallest: float) -> Callable[..., Any]:
    def flushed(*inputs: Array) -> Any:
        return numbers.flush(function(*numbers.flush(np.array(inputs), smallest)), smallest)

    return flushed


@decodes(*_ARITHMETIC, types=FLOATS)
def _arithmetic(d: Decoder) -> Run:
    function, inputs, _ = _ARITHMETIC[d.name]
    mode, accuracy = d.choose(_ROUNDINGS, "rn"), d.choose(("approx", "full"), "")
    kind, ftz, limit = d.choose(FLOATS), d.take("ftz"), d.choose(("sat", "relu"), "")
    base = kind.removesuffix("x2")
    narrow = d.choose(("f16", "bf16"), kind) if kind == "f32" else kind  # Mixed precision.
    kinds = [narrow] * (inputs - 1) + [kind]
    if base == "f64":
        function = _double(d.name, mode)
    elif d.name == "div" and accuracy == "approx":
        function = _approximate_quotient
    elif (base, narrow, mode, limit) != ("f32", kind, "rn", "") or d.name not in _EXACT_IN_FLOAT32:
        return _through_float64(d, _sticky(d.name, mode), kinds, mode, ftz, limit)
    return d.lanewise(_flushing(function, _SMALLEST[base]) if ftz else function, kind, *kinds)


def _through_float64(
    d: Decoder, function: Callable[..., Any], kinds: list[str], mode: str, ftz: bool, limit: str
) -> Run:
    kind, readers = kinds[-1], [reader(kind, ftz) for kind in kinds]
    base, unsigned = kind.removesuffix("x2"), storage(TYPE_BITS[kind])

    def compute(*raw: Array) -> Array:
        value = function(*[f(x).astype(np.float64) for f, x in zip(readers, raw, strict=True)])
        value = limited(value, limit)
        if ftz:
            value = numbers.flush(value, _SMALLEST[base])
        return numbers.encode(base, value, mode).view(unsigned)

    return d.lanewise(compute, kind, *kinds)


def extremum(a: Array, b: Array, largest: bool, keeps_nan: bool = False) -> Array:
    """min or max, in which -0 is below +0."""
    functions = (np.minimum, np.maximum) if keeps_nan else (np.fmin, np.fmax)
    codes = storage(8 * a.itemsize)
    tie = (np.bitwise_and if largest else np.bitwise_or)(a.view(codes), b.view(codes))
    return np.where(a == b, tie.view(a.dtype), functions[largest](a, b))


@decodes("min", "max", types=FLOATS)
def _min_max(d: Decoder) -> Run:
    kind, keeps_nan, largest = d.choose(FLOATS), d.take("NaN"), d.name == "max"
    read, base = reader(kind, d.take("ftz")), kind.removesuffix("x2")
    signs_differ, magnitudes = d.take("xorsign"), d.take("abs")
    unsigned, inputs = storage(TYPE_BITS[kind]), 3 if len(d.operands) == 4 else 2

    def compute(*raw: Array) -> Array:
        values = [read(x) for x in raw]
        result, *others = map(np.abs, values) if magnitudes else values
        for other in others:
            result = extremum(result, other, largest, keeps_nan)
        if signs_differ:
            result = np.where(np.signbit(values[0]) ^ np.signbit(values[1]), -result, result)
        return (numbers.encode(base, result) if "16" in base else result).view(unsigned)

    def ordinary(a: Array, b: Array) -> Array:
        """Where every result is a normal number, nothing but the comparison matters."""
        result: Array = (np.fmax if largest else np.fmin)(a, b)
        return result if np.abs(result).min() >= _SMALLEST[base] else compute(a, b)

    plain = kind == "f32" and inputs == 2 and not (keeps_nan or magnitudes or signs_differ)
    return d.lanewise(ordinary if plain else compute, kind, *[kind] * inputs)


@decodes("abs", "neg", "copysign", types=FLOATS)
def _sign(d: Decoder) -> Run:
    kind = d.choose(FLOATS)
    base, unsigned = kind.removesuffix("x2"), storage(TYPE_BITS[kind])
    sign = unsigned.type(0x80008000 if kind != base else 1 << TYPE_BITS[kind] - 1)
    if d.name == "copysign":
        return d.lanewise(
            lambda a, b: a.view(unsigned) & sign | b.view(unsigned) & ~sign, *[kind] * 3
        )
    change, operand = (np.bitwise_xor, sign) if d.name == "neg" else (np.bitwise_and, ~sign)
    if not d.take("ftz"):
        return d.lanewise(lambda a: change(a.view(unsigned), operand), kind, kind)
    read = reader(kind, True)
    return d.lanewise(
        lambda a: change(numbers.encode(base, read(a)).view(unsigned), operand), kind, kind
    )


@decodes("testp")
def _classify(d: Decoder) -> Run:
    kind = d.choose(FLOATS)
    tests: dict[str, Callable[[Array], Any]] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "notanumber": np.isnan,
        "number": lambda x: x == x,
        "normal": lambda x: np.isfinite(x) & ((np.abs(x) >= _SMALLEST[kind]) | (x == 0)),
        "subnormal": lambda x: (np.abs(x) < _SMALLEST[kind]) & (x != 0),
    }
    return d.lanewise(tests[d.choose(tests)], "pred", kind)


_TESTS: dict[str, Callable[[Array, Array], Any]] = {
    **{name: COMPARISONS[name] for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


@decodes("setp", "set")
def _comparison(d: Decoder) -> Run:
    kind = compared_type(d)
    if kind in INTEGERS:
        return integer_comparison(d, kind)
    test, read = _TESTS[d.choose(_TESTS)], reader(kind, d.take("ftz"))
    return compare(d, kind, lambda a, b: test(read(a), read(b)), kind.endswith("x2"))
