"""Blackwell's arithmetic on two float32 at once: `fma`, `mul`, `add` and `sub` of `.f32x2`.

One holds the pipe for as long as two ordinary ones would, but takes a single issue slot, and slots
are what a softmax or a streaming kernel runs out of. Each half is rounded as it would be alone.
"""

from __future__ import annotations

from collections.abc import Sequence

from tvm import ir, tirx

from tilegen.emitters.builder import Builder
from tilegen.emitters.scalars import reinterpret
from tilegen.hardware.atoms import F32
from tilegen.ir.expr import (
    Expr,
    call,
    called,
    cast,
    const,
    constant,
    divisors_in,
    dtype_of,
    loads_in,
    same,
)
from tilegen.ir.intrinsics import FUNCTIONS
from tilegen.ir.nodes import buffer_of

_NAMES = {tirx.Add: "add", tirx.Sub: "sub", tirx.Mul: "mul"}
_OTHER_OPERATORS = tirx.Div, tirx.Min, tirx.Max
Two = tuple[Expr, Expr]


def in_pairs(out: Builder, values: Sequence[Expr]) -> list[Expr]:
    """The same values, with the arithmetic of each two neighbours done together, here."""
    if out.pair_type is None or len(values) % 2:
        return list(values)
    twos = zip(values[::2], values[1::2], strict=True)
    return [value for two in twos for value in _halves(out, two)]


def _halves(out: Builder, two: Two) -> Two:
    low, high = two
    if type(low) is not type(high):
        return two
    if _is_arithmetic(two):
        return _split(_pair(out, two))
    kind = type(low)
    if kind is tirx.Cast:
        a, b = _halves(out, (low.value, high.value))
        return cast(a, dtype_of(low)), cast(b, dtype_of(high))
    if kind in _OTHER_OPERATORS or kind in _NAMES:
        (a, b), (c, d) = (_halves(out, each) for each in _operands(two))
        return kind(a, c), kind(b, d)
    if kind is tirx.Select and all(_needs_no_guard(out, each) for each in two):
        sides = (low.true_value, high.true_value), (low.false_value, high.false_value)
        (a, b), (c, d) = (_halves(out, side) for side in sides)
        return tirx.Select(low.condition, a, c), tirx.Select(high.condition, b, d)
    if kind is ir.Call and low.op.name == high.op.name == "tirx.call_pure_extern":
        (name, ours), (other, theirs) = called(low), called(high)
        if name == other and name in FUNCTIONS and ours:
            a, b = zip(*(_halves(out, x) for x in zip(ours, theirs, strict=True)), strict=True)
            return call(name, dtype_of(low), *a), call(name, dtype_of(high), *b)
    return two


def _needs_no_guard(out: Builder, value: Expr) -> bool:
    """Whether both sides of a choice can be worked out, whichever is chosen."""
    for load in loads_in(value):
        places = zip(load.indices, (buffer := buffer_of(load)).shape, strict=True)
        if buffer.scope != "local" or not all(all(out.facts.within(*each)) for each in places):
            return False
    return all(constant(divisor) for divisor in divisors_in(value))


def _operands(two: Two) -> tuple[Two, Two]:
    return (two[0].a, two[1].a), (two[0].b, two[1].b)


def _is_arithmetic(two: Two) -> bool:
    """What both halves have in common is worked out once, and is free to use for both."""
    low, high = two
    is_alike = type(low) is type(high) and type(low) in _NAMES and dtype_of(low) == F32
    return is_alike and not same(low, high)


def _pair(out: Builder, two: Two) -> Expr:
    """The two values in 64 bits. A product that is added to is fused, as NVRTC would fuse it."""
    if not _is_arithmetic(two):
        return _joined(out, _halves(out, two) if not same(*two) else two)
    name, (left, right) = _NAMES[type(two[0])], _operands(two)
    if name != "mul" and _is_product(left):
        factors = [_pair(out, each) for each in _operands(left)]
        return _run(out, "fma", *factors, _signed(out, right, name))
    if name != "mul" and _is_product(right):
        first, second = sorted(_operands(right), key=lambda each: not same(*each))
        return _run(out, "fma", _signed(out, first, name), _pair(out, second), _pair(out, left))
    return _run(out, name, _pair(out, left), _pair(out, right))


def _is_product(two: Two) -> bool:
    return type(two[0]) is tirx.Mul and _is_arithmetic(two)


def _signed(out: Builder, two: Two, name: str) -> Expr:
    """ptxas folds a negation into the instruction that uses it."""
    if name == "add":
        return _pair(out, two)
    low, high = (out.value("neg.f32", F32, half) for half in _halves(out, two))
    return _joined(out, (low, high))


def _run(out: Builder, name: str, *pairs: Expr) -> Expr:
    # With no rounding spelled out, ptxas may fuse a `mul` with an `add` of a later statement.
    opcode = f"{name}{'.rn' * (name == 'fma')}{out.pair_type}"
    return out.let(out.value(opcode, "uint64", *pairs), "pair")


def _joined(out: Builder, two: Two) -> Expr:
    return out.value("mov.b64", "uint64", list(two))


def _split(pair: Expr) -> Two:
    low, high = (cast(bits, "uint32") for bits in (pair, pair >> const(32, "uint64")))
    return reinterpret(low, F32), reinterpret(high, F32)
