"""Instructions on pairs of 16-bit floats, and the conversion of two codes to such a pair.

An integer that is written into the mantissa of 1024.0 makes the float16 1024 + n. So a `prmt`
brings two codes into the halves of a word, one `lop3` masks both and adds their exponents, and a
two-wide addition takes the 1024 off again. Every step is exact.
"""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import tvm_ffi
from tvm import tirx

from tilegen.emitters.builder import Builder
from tilegen.emitters.scalars import reinterpret
from tilegen.emitters.storage import from_bits
from tilegen.emitters.thread.codes import Code, Table
from tilegen.hardware.atoms import BF16, E2M1, E4M3, E5M2, F16, F32
from tilegen.hardware.dtypes import DTYPES
from tilegen.ir.expr import Expr, cast, const, same

HALVES = (F16, BF16)
#: The bits of the mantissa, and the magnitude up to which every integer is exact.
_MANTISSA = {F16: 10, BF16: 7}
EXACT_UP_TO = {half: 2 << bits for half, bits in _MANTISSA.items()}
#: The tables of `lop3` for `a & b ^ c` and for `a & b | c` (PTX ISA 9.7.8.6).
_AND_XOR, _AND_OR = 0x6A, 0xEA
_BOTH = 0x10001


class Bits(NamedTuple):
    """Where a thread holds a code: from bit `start` of `word` on. That is by warp and lane."""

    word: Expr
    start: Table


def _word(value: int) -> Expr:
    return const(value, "uint32")


def _only(table: Table) -> int | None:
    """The value that every thread has, if they all have the same."""
    return int(table.flat[0]) if (table == table.flat[0]).all() else None


def _pattern(value: float, half: str) -> int:
    return int(np.array(value, DTYPES[half].numpy).view(np.uint16))


class Pairs:
    """Writes each instruction once, however often it is asked for. Results are uint32 words."""

    def __init__(self, out: Builder) -> None:
        self._out = out
        self._names: dict[int, list[tuple[Expr, Expr]]] = defaultdict(list)
        self._own: dict[bytes, Expr] = {}

    def name(self, value: Expr) -> Expr:
        known = self._names[tvm_ffi.structural_hash(value)]
        if not (found := [name for old, name in known if same(old, value)]):
            known.append((value, self._out.let(value, "pair")))
        return found[0] if found else known[-1][1]

    def _run(self, opcode: str, *operands: Any) -> Expr:
        return self.name(self._out.value(opcode, "uint32", *operands))

    def literal(self, low: float, high: float, half: str) -> Expr:
        return _word(_pattern(low, half) | _pattern(high, half) << 16)

    def join(self, low: Expr, high: Expr) -> Expr:
        return self._run("mov.b32", [low, high])

    def split(self, pair: Expr, half: str) -> list[Expr]:
        return [reinterpret(cast(bits, "uint16"), half) for bits in (pair, pair >> _word(16))]

    def arithmetic(self, name: str, half: str, a: Expr, b: Expr) -> Expr:
        """`add`, `sub` or `mul`. With the rounding spelled out, ptxas fuses none with another."""
        if half == F16 or self._out.target.capability >= 90:
            return self._run(f"{name}.rn.{DTYPES[half].ptx}x2", a, b)
        number = {"add": 1.0, "sub": -1.0, "mul": -0.0}[name]
        third = self.literal(number, number, half)
        return self._run("fma.rn.bf16x2", *((a, b, third) if name == "mul" else (b, third, a)))

    # Moving bits

    def _by_thread(self, table: Table) -> Expr:
        """Each thread's own entry. Each bit of it is looked up in a mask of the warp's lanes."""
        if (known := _only(table)) is not None:
            return _word(known)
        if (key := table.tobytes()) not in self._own:
            out, weights = self._out, defaultdict[tuple[int, ...], int](int)
            for bit in range(int(table.max()).bit_length()):
                masks = (table >> bit & 1) @ (1 << np.arange(table.shape[1]))
                weights[tuple(masks.tolist())] += 1 << bit
            total = _word(0)
            for (first, *others), weight in weights.items():
                mask = _word(first)
                for warp, own in enumerate(others, 1):
                    if own != first:
                        mask = tirx.Select(tirx.EQ(out.warp, const(warp)), _word(own), mask)
                total += (mask >> cast(out.lane, "uint32") & _word(1)) * _word(weight)
            self._own[key] = self.name(out.invariant(total))
        return self._own[key]

    def _shifted(self, word: Expr, count: Table) -> Expr:
        return word if _only(count) == 0 else self.name(word >> self._by_thread(count))

    def element(self, place: Bits, dtype: str) -> Expr:
        return from_bits(self._shifted(place.word, place.start), dtype)

    def _halves(self, a: Bits, b: Bits, width: int, slack: int) -> tuple[Expr, list[int]]:
        """A word with one code in each half, and where each starts in its half: at most `slack`
        bits up, and alike in all threads. The other bits are anything."""

        def excess(start: Table, unit: int) -> Table:
            """The shift that a code needs, besides one by whole units."""
            rest = start % unit
            return rest if _only(rest) is None or rest.max() > slack else 0 * rest

        if same(a.word, b.word) and _only(b.start - a.start) == 16:
            count = excess(a.start, 16)
            count = count // 8 * 8 if _only(excess(a.start, 8)) == 0 else count
            return self._shifted(a.word, count), [int((a.start - count).flat[0])] * 2
        counts = [excess(each.start, 8) for each in (a, b)]
        places = [int((x.start - n).flat[0]) % 8 for x, n in zip((a, b), counts, strict=True)]
        # A shift that both need is made once, afterwards.
        is_common = (counts[0] == counts[1]).all() and counts[0].max() + width <= 16
        words = [
            x.word if is_common else self._shifted(x.word, n)
            for x, n in zip((a, b), counts, strict=True)
        ]
        low, high = a.start // 8, b.start // 8
        above = [np.minimum(byte + 1, 3) for byte in (low, high)]
        selector = low | above[0] << 4 | high + 4 << 8 | above[1] + 4 << 12
        word = self._run("prmt.b32", *words, self._by_thread(selector))
        return self._shifted(word, counts[0]) if is_common else word, places

    def _adjacent(self, a: Bits, b: Bits, width: int) -> Expr | None:
        """A word that starts with the two codes side by side, if one instruction gives that."""
        if same(a.word, b.word) and _only(b.start - a.start) == width:
            return self._shifted(a.word, a.start)
        if width == 8 and not (a.start % 8).any() and not (b.start % 8).any():
            selector = a.start // 8 | b.start // 8 + 4 << 4
            return self._run("prmt.b32", a.word, b.word, self._by_thread(selector))
        return None

    def _masked(self, word: Expr, mask: int, flip: int) -> Expr:
        return self._run("lop3.b32", word, _word(mask), _word(flip), _AND_XOR)

    # Conversions

    def biased(self, code: Code, a: Bits, b: Bits, half: str) -> tuple[Expr, list[int]]:
        """Two integer codes as a pair, and by how much each half of it is too large."""
        room, ones = _MANTISSA[half], (1 << code.width) - 1
        word, places = self._halves(a, b, code.width, max(room - code.width, 0))
        if code.width > room:
            # bfloat16 has no room for the eighth bit. In an exponent, it picks -128 or -256.
            low = self._masked(word, 0x7F * _BOTH, (0x4300 | code.flip & 0x7F) * _BOTH)
            high = self._masked(word, 0x80 * _BOTH, (0xC300 | ~code.flip & 0x80) * _BOTH)
            return self.arithmetic("add", half, low, high), [-128 - code.offset] * 2
        # Where a code stands higher in the mantissa, a smaller exponent gives it the same weight.
        magic = [1 << room - place for place in places]
        mask = flip = 0
        for side, place, number in zip((0, 16), places, magic, strict=True):
            mask |= ones << place + side
            flip |= (_pattern(number, half) | code.flip << place) << side
        return self._masked(word, mask, flip), [number - code.offset for number in magic]

    def convert(self, code: Code, a: Bits, b: Bits, half: str) -> Expr:
        """Two codes as a pair. `half` must hold all their values."""
        if not code.minifloat:
            pair, (low, high) = self.biased(code, a, b, half)
            bias = self.literal(low, high, half)
            return self.arithmetic("sub", half, pair, bias) if low or high else pair
        if half == BF16 and code.minifloat != E2M1:
            wide = [cast(x, F32) for x in self.split(self.convert(code, a, b, F16), F16)]
            return self._run("cvt.rn.bf16x2.f32", *reversed(wide))
        capability = self._out.target.capability
        is_native = capability >= {E4M3: 89, E5M2: 89, E2M1: 100}[code.minifloat] and half == F16
        if is_native and (word := self._adjacent(a, b, code.width)) is not None:
            opcode = f"cvt.rn.f16x2.{DTYPES[code.minifloat].ptx}x2"
            if code.width == 8:
                return self._run(opcode, cast(word, "uint16"))
            return self._run(f"{{{{ .reg .b8 c; cvt.u8.u32 c, {{1}}; {opcode} {{0}}, c; }}}}", word)
        return self._widened(self._halves(a, b, code.width, 0)[0], code.minifloat, half)

    def narrow(self, pairs: list[Expr], dtype: str) -> list[Expr]:
        """Pairs of float16 as elements of one byte. Integers must fit it as they are."""
        twos = list(zip(pairs[::2], [*pairs[1::2], pairs[-1]], strict=False))
        if "int" in dtype:
            # Between 1024 and 2048, the low byte of a float16 is that of its integer.
            add = partial(self.arithmetic, "add", F16, self.literal(1536, 1536, F16))
            words = [self._run("prmt.b32", add(a), add(b), _word(0x6420)) for a, b in twos]
        elif self._out.target.capability >= 89:
            opcode = f"cvt.rn.satfinite.{DTYPES[dtype].ptx}x2.f16x2"
            rounded = partial(self._out.value, opcode, "uint16")
            words = [self.join(rounded(a), rounded(b)) for a, b in twos]
        else:
            return [cast(x, dtype) for pair in pairs for x in self.split(pair, F16)]
        return [from_bits(words[n // 4] >> _word(n % 4 * 8), dtype) for n in range(2 * len(pairs))]

    def _widened(self, word: Expr, dtype: str, half: str) -> Expr:
        """Moves the fields of two small floats to where `half` has them, and mends the exponent's
        bias by a multiplication, which serves subnormal numbers too."""
        small, large = (ml_dtypes.finfo(DTYPES[each].numpy) for each in (dtype, half))
        width, step = DTYPES[dtype].bits, large.nmant - small.nmant
        if dtype == E5M2:
            return self.name(word << _word(step) & _word(0xFF00 * _BOTH))
        ones, factor = (1 << width - 1) - 1, 2.0 ** (small.minexp - large.minexp)
        if step + 2 * width <= 16:
            # One product makes two copies that do not overlap: for the sign, and for the rest.
            copies = (word & _word(((1 << width) - 1) * _BOTH)) * _word(1 << step | 1 << 16 - width)
            pair = self.name(copies & _word((0x8000 | ones << step) * _BOTH))
            return self.arithmetic("mul", half, pair, self.literal(factor, factor, half))
        pair = self.name(word << _word(step) & _word((ones << step) * _BOTH))
        if dtype == E4M3:
            # Its NaN is all ones, which alone carry into the exponent's highest bit.
            carried = pair + _word((1 << step) * _BOTH)
            pair = self._run("lop3.b32", carried, _word(0x4000 * _BOTH), pair, _AND_OR)
        pair = self._run(
            "lop3.b32", word << _word(16 - width), _word(0x8000 * _BOTH), pair, _AND_OR
        )
        return self.arithmetic("mul", half, pair, self.literal(factor, factor, half))
