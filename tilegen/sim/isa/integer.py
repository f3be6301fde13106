"""Integer arithmetic, carry chains, comparison and selection (PTX ISA 9.7.1, 9.7.2, 9.7.6)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilegen.sim.decode import INTEGERS, VIEWS, Decoder, Run, UnsupportedError, decodes, dtype_of
from tilegen.sim.lanes import Array, Registers, storage
from tilegen.sim.machine import Warp
from tilegen.sim.parser import TYPE_BITS

_PACKED = frozenset({"u16x2", "s16x2"})
LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
COMPARISONS: dict[str, Callable[[Array, Array], Any]] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}


def _unsigned(kind: str) -> str:
    """Wrapping arithmetic is the same for both signs, and faster without views."""
    return "u" + kind[1:]


def _saturate(wide: Array) -> Any:
    return np.clip(wide, -(2**31), 2**31 - 1).astype(np.int32)


def _high(a: Array, b: Array) -> Any:
    """The upper half of a product."""
    if a.itemsize < 8:
        wide = a.astype(f"{a.dtype.kind}{2 * a.itemsize}") * b
        return (wide >> 8 * a.itemsize).astype(a.dtype)
    return np.array([x * y >> 64 for x, y in zip(a.tolist(), b.tolist(), strict=True)], a.dtype)


@decodes("add", "sub", types=INTEGERS | _PACKED)
def _add(d: Decoder) -> Run:
    kind, function = d.type(), np.add if d.name == "add" else np.subtract
    if kind == "s32" and d.take("sat"):
        return d.lanewise(lambda a, b: _saturate(function(a, b, dtype=np.int64)), *[kind] * 3)
    return d.lanewise(function, *[_unsigned(kind)] * 3)


@decodes("mul", "mad", types=INTEGERS)
def _multiply(d: Decoder) -> Run:
    part, kind = d.choose(("lo", "hi", "wide")), d.type()
    product: Callable[[Array, Array], Any]
    if part == "lo":
        kind = result = _unsigned(kind)
        product = np.multiply
    elif part == "hi":
        product, result = _high, kind
    else:
        result = f"{kind[0]}{2 * TYPE_BITS[kind]}"
        wide = dtype_of(result)
        product = lambda a, b: a.astype(wide) * b  # noqa: E731
    if d.name == "mul":
        return d.lanewise(product, result, kind, kind)
    if result == "s32" and d.take("sat"):
        return d.lanewise(
            lambda a, b, c: _saturate(product(a, b) + c.astype(np.int64)), *[kind] * 4
        )
    return d.lanewise(lambda a, b, c: product(a, b) + c, result, kind, kind, result)


@decodes("mul24", "mad24")
def _multiply24(d: Decoder) -> Run:
    shift, kind = 16 * (d.choose(("lo", "hi")) == "hi"), d.type()

    def function(a: Array, b: Array, c: Any = 0) -> Any:
        product = (a << 8 >> 8).astype(np.int64) * (b << 8 >> 8)
        return (product >> shift).astype(a.dtype) + c

    return d.lanewise(function, *[kind] * (3 if d.name == "mul24" else 4))


def _remainder(a: Array, b: Array) -> Any:
    return np.where(b == 0, ~np.zeros_like(a), np.fmod(a, b))


def _quotient(a: Array, b: Array) -> Any:
    """Rounds toward zero. The manual leaves division by zero open; it gives all ones here."""
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)


_SIMPLE: dict[str, tuple[Callable[..., Any], int]] = {
    "div": (_quotient, 2),
    "rem": (_remainder, 2),
    "min": (np.minimum, 2),
    "max": (np.maximum, 2),
    "abs": (np.abs, 1),
    "neg": (np.negative, 1),
    "sad": (lambda a, b, c: np.where(a < b, b - a, a - b) + c, 3),
}


@decodes(*_SIMPLE, types=INTEGERS | _PACKED)
def _simple(d: Decoder) -> Run:
    (function, inputs), kind = _SIMPLE[d.name], d.type()
    if d.name in ("min", "max") and d.take("relu"):
        return d.lanewise(lambda a, b: np.maximum(function(a, b), 0), kind, kind, kind)
    return d.lanewise(function, kind, *[kind] * inputs)


@decodes("dp4a", "dp2a")
def _dot(d: Decoder) -> Run:
    half = d.choose(("lo", "hi")) if d.name == "dp2a" else ""
    a_kind, b_kind = ("i" if d.type() == "s32" else "u" for _ in "ab")
    chosen = {"": slice(4), "lo": slice(2), "hi": slice(2, 4)}[half]

    def function(a: Array, b: Array, c: Array) -> Any:
        left = a.view(f"{a_kind}{2 if half else 1}").reshape(len(c), -1).astype(np.int64)
        right = b.view(f"{b_kind}1").reshape(-1, 4)[:, chosen]
        return (left * right).sum(1).astype(np.uint32) + c

    return d.lanewise(function, *["u32"] * 4)


@decodes("add.cc", "sub.cc", "mad.cc", "addc", "subc", "madc", types=INTEGERS)
def _carry(d: Decoder) -> Run:
    carries_in, subtracts, multiplies = d.name.endswith("c"), "sub" in d.name, "mad" in d.name
    carries_out = d.take("cc") or not carries_in
    product = _high if multiplies and d.choose(("lo", "hi")) == "hi" else np.multiply
    kind, flag = d.type(), d.names.program.carry
    unsigned = storage(TYPE_BITS[kind])
    view = dtype_of(kind)
    *first, last = (d.source(n, kind) for n in range(1, 3 + multiplies))
    result = d.result(0, kind)
    d.site.reads += [flag] * carries_in
    d.site.writes.append(flag)

    def run(warp: Warp, r: Registers) -> None:
        a, b = r[first[0]], r[last]
        if multiplies:
            a = product(a.view(view), r[first[1]].view(view)).view(unsigned)
        carry = r[flag] & carries_in
        r[result] = total = a - b - carry if subtracts else a + b + carry
        if carries_out:
            low, high = (a, b) if subtracts else (total, a)
            r[flag] = (low < high) | (carry & (low == high))

    return run


def compare(d: Decoder, kind: str, test: Callable[[Array, Array], Any], packed: bool) -> Run:
    """setp or set, with `test` on the raw registers. A packed test gives two results a lane."""
    combine = LOGIC.get(d.choose(LOGIC, ""))
    other = d.predicate(3) if combine else None
    a, b, d.site.pure = d.source(1, kind), d.source(2, kind), True

    def outcome(r: Registers, truth: Array) -> Any:
        return combine(truth, other(r)) if combine and other else truth.copy()

    if d.name == "set":
        return _set(d, packed, lambda r: test(r[a], r[b]), outcome)
    if not (combine or packed or "|" in d.scalar(0)):
        only = d.result(0, "pred")
        d.widen(test, (a, b))

        def single(warp: Warp, r: Registers) -> None:
            r[only] = test(r[a], r[b])

        return single
    p, q = d.result_pair(0, "pred")

    def run(warp: Warp, r: Registers) -> None:
        truth = test(r[a], r[b])
        first, second = (truth[::2], truth[1::2]) if packed else (truth, ~truth)
        r[p], r[q] = outcome(r, first), outcome(r, second)

    return run


def _set(
    d: Decoder,
    packed: bool,
    test: Callable[[Registers], Array],
    outcome: Callable[[Registers, Array], Array],
) -> Run:
    kind = d.type()
    bits = TYPE_BITS[kind] // (1 + packed)
    one = {"f32": 0x3F800000, "f16": 0x3C00, "bf16": 0x3F80}.get(kind.removesuffix("x2"))
    true, result = storage(bits).type(one or (1 << bits) - 1), d.result(0, kind)

    def run(warp: Warp, r: Registers) -> None:
        truths = [outcome(r, part) for part in test(r).reshape(-1, 1 + packed).T]
        r[result] = (np.stack(truths, 1).ravel() * true).view(storage(TYPE_BITS[kind]))

    return run


def compared_type(d: Decoder) -> str:
    """Takes the type of the inputs, which `set` names after the type of its result."""
    kinds = [modifier for modifier in d.modifiers if modifier in TYPE_BITS]
    if not kinds:
        raise UnsupportedError("its type is missing or unknown")
    return d.choose(kinds[-1:])


def integer_comparison(d: Decoder, kind: str) -> Run:
    name, view = d.choose(COMPARISONS), VIEWS.get(kind)
    function = COMPARISONS[name]
    if view is None or name in ("eq", "ne"):
        return compare(d, kind, function, False)
    return compare(d, kind, lambda a, b: function(a.view(view), b.view(view)), False)


@decodes("selp")
def _select(d: Decoder) -> Run:
    kind = d.type()
    a, b, p, result = d.source(1, kind), d.source(2, kind), d.source(3, "pred"), d.result(0, kind)
    d.widen(np.where, (p, a, b))

    def run(warp: Warp, r: Registers) -> None:
        r[result] = np.where(r[p], r[a], r[b])

    return run


@decodes("slct")
def _select_by_sign(d: Decoder) -> Run:
    kind, tested = d.type(), d.type()
    return d.lanewise(lambda a, b, c: np.where(c >= 0, a, b), kind, kind, kind, tested)
