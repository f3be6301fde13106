"""Blackwell's arithmetic on two float32 at once: `fma`, `mul`, `add` and `sub` of `.f32x2`.

One holds the pipe for as long as two ordinary ones would, but takes a single issue slot, and slots
are what a softmax or a streaming kernel runs out of. Each half is rounded as it would be alone.
They also make a polynomial cheap enough to stand in for some of a loop's exponentials.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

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
from tilegen.ir.intrinsics import FUNCTIONS, SHARED_EXP2
from tilegen.ir.nodes import buffer_of

_NAMES = {tirx.Add: "add", tirx.Sub: "sub", tirx.Mul: "mul"}
_OTHER_OPERATORS = tirx.Div, tirx.Min, tirx.Max
Two = tuple[Expr, Expr]
#: Of this many shared exponentials, two go by a polynomial. That balances the pipes.
POLYNOMIAL_PERIOD = 8
#: What each of those two takes of the FMA pipe, and of the integer pipe.
POLYNOMIAL_STEPS = 9, 3
#: `2 ** x` for x from 0 to 1, highest power first. A minimax fit, within 2.4 ulp in float32.
_EXP2 = 0.0018671302, 0.00901703, 0.055799913, 0.24016444, 0.6931513, 1.0
#: Adding this leaves a number's whole part, as a biased exponent, in the low bits of the sum.
_TO_EXPONENT = 1.5 * 2**23 + 127


def in_pairs(out: Builder, values: Sequence[Expr]) -> list[Expr]:
    """The same values, with the arithmetic of each two neighbours done together, here."""
    if out.pair_type is None or len(values) % 2:
        return list(values)
    results: list[Expr] = []
    for two in zip(values[::2], values[1::2], strict=True):
        is_middle = len(results) % POLYNOMIAL_PERIOD == POLYNOMIAL_PERIOD // 2
        results += _Pairs(out, by_polynomial=is_middle).halves(two)
    return results


@dataclass(frozen=True)
class _Pairs:
    out: Builder
    by_polynomial: bool

    def halves(self, two: Two) -> Two:
        low, high = two = self._without_division(two)
        if type(low) is not type(high):
            return two
        if _is_arithmetic(two) or self._is_polynomial(two):
            return _split(self._pair(two))
        kind = type(low)
        if kind is tirx.Cast:
            a, b = self.halves((low.value, high.value))
            return cast(a, dtype_of(low)), cast(b, dtype_of(high))
        if kind in _OTHER_OPERATORS or kind in _NAMES:
            (a, b), (c, d) = map(self.halves, _operands(two))
            return kind(a, c), kind(b, d)
        if kind is tirx.Select and all(map(self._needs_no_guard, two)):
            sides = (low.true_value, high.true_value), (low.false_value, high.false_value)
            (a, b), (c, d) = map(self.halves, sides)
            return tirx.Select(low.condition, a, c), tirx.Select(high.condition, b, d)
        if kind is ir.Call and low.op.name == high.op.name == "tirx.call_pure_extern":
            (name, ours), (other, theirs) = called(low), called(high)
            if name == other and name in FUNCTIONS and ours:
                a, b = zip(*map(self.halves, zip(ours, theirs, strict=True)), strict=True)
                return call(name, dtype_of(low), *a), call(name, dtype_of(high), *b)
        return two

    def _without_division(self, two: Two) -> Two:
        """Fast math multiplies by a reciprocal. Spelled out, that product can be a pair."""
        low, high = two
        divide = type(low) is type(high) is tirx.Div and dtype_of(low) == F32
        if not (divide and ".ftz" in str(self.out.pair_type) and same(low.b, high.b)):
            return two
        inverse = self.out.value("rcp.approx.ftz.f32", F32, low.b)
        return tirx.Mul(low.a, inverse), tirx.Mul(high.a, inverse)

    def _is_polynomial(self, two: Two) -> bool:
        return self.by_polynomial and all(map(is_shared_exp2, two)) and not same(*two)

    def _needs_no_guard(self, value: Expr) -> bool:
        """Whether both sides of a choice can be worked out, whichever is chosen."""
        within = self.out.facts.within
        for load in loads_in(value):
            places = zip(load.indices, (buffer := buffer_of(load)).shape, strict=True)
            if buffer.scope != "local" or not all(all(within(*each)) for each in places):
                return False
        return all(constant(divisor) for divisor in divisors_in(value))

    def _pair(self, two: Two) -> Expr:
        """The two values in 64 bits. A product that is added to is fused, as NVRTC would."""
        if self._is_polynomial(two):
            return self._exp2((called(two[0])[1][0], called(two[1])[1][0]))
        if not _is_arithmetic(two):
            return self._joined(self.halves(two) if not same(*two) else two)
        name, (left, right) = _NAMES[type(two[0])], _operands(two)
        if name != "mul" and _is_product(left):
            factors = [self._pair(each) for each in _operands(left)]
            return self._run("fma.rn", *factors, self._signed(right, name))
        if name != "mul" and _is_product(right):
            first, second = sorted(_operands(right), key=lambda each: not same(*each))
            factors = [self._signed(first, name), self._pair(second)]
            return self._run("fma.rn", *factors, self._pair(left))
        # With no rounding spelled out, ptxas may fuse a `mul` with an `add` of a later statement.
        return self._run(name, self._pair(left), self._pair(right))

    def _exp2(self, two: Two) -> Expr:
        """`2 ** floor(x)`, built in an exponent's bits, times a polynomial in the rest of x.

        The limits have the exponents of zero and infinity, and a NaN passes through the rest.
        A constant factor of x joins the additions, which saves its own instruction.
        """
        value, offset, factor = self.out.value, self._both(_TO_EXPONENT), 1.0
        if _is_product(two) and same(two[0].b, two[1].b) and _is_moderate(two[0].b):
            two, factor = _operands(two)[0], two[0].b.value
        least, most = _float(-126.5 / factor), _float(128.5 / factor)
        low, high = (
            value("min.NaN.f32", F32, value("max.NaN.f32", F32, x, least), most)
            for x in self.halves(two)
        )
        product = self.out.let(self._joined((low, high)), "pair"), self._both(factor)
        rounded = self._run("fma.rm", *product, offset)
        rest = self._run("fma.rn", *product, self._run("sub.rn", offset, rounded))
        total = self._both(_EXP2[0])
        for coefficient in _EXP2[1:]:
            total = self._run("fma.rn", total, rest, self._both(coefficient))
        low, high = (value("shl.b32", F32, half, "23") for half in _split(rounded))
        return self._run("mul", total, self._joined((low, high)))

    def _signed(self, two: Two, name: str) -> Expr:
        """ptxas folds a negation into the instruction that uses it."""
        if name == "add":
            return self._pair(two)
        low, high = (self.out.value("neg.f32", F32, half) for half in self.halves(two))
        return self._joined((low, high))

    def _run(self, opcode: str, *pairs: Expr) -> Expr:
        out = self.out
        return out.let(out.value(f"{opcode}{out.pair_type}", "uint64", *pairs), "pair")

    def _joined(self, two: Two) -> Expr:
        return self.out.value("mov.b64", "uint64", list(two))

    def _both(self, number: float) -> Expr:
        return self._joined((_float(number), _float(number)))


def is_shared_exp2(value: Expr) -> bool:
    return type(value) is ir.Call and dtype_of(value) == F32 and called(value)[0] == SHARED_EXP2


def _is_moderate(factor: Expr) -> bool:
    return type(factor) is tirx.FloatImm and 2**-20 < factor.value < 2**20


def _float(number: float) -> Expr:
    return const(number, F32)


def _operands(two: Two) -> tuple[Two, Two]:
    return (two[0].a, two[1].a), (two[0].b, two[1].b)


def _is_arithmetic(two: Two) -> bool:
    """What both halves have in common is worked out once, and is free to use for both."""
    low, high = two
    is_alike = type(low) is type(high) and type(low) in _NAMES and dtype_of(low) == F32
    return is_alike and not same(low, high)


def _is_product(two: Two) -> bool:
    return type(two[0]) is tirx.Mul and _is_arithmetic(two)


def _split(pair: Expr) -> Two:
    low, high = (cast(bits, "uint32") for bits in (pair, pair >> const(32, "uint64")))
    return reinterpret(low, F32), reinterpret(high, F32)
