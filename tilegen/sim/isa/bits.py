"""Logic, shifts, bit fields and byte permutation (PTX ISA 9.7.1, 9.7.8 and 9.7.9.7)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilegen.sim.decode import INTEGERS, Decoder, Run, decodes, dtype_of
from tilegen.sim.isa.integer import LOGIC
from tilegen.sim.lanes import Array, Registers
from tilegen.sim.machine import Warp
from tilegen.sim.parser import TYPE_BITS

_BITS = INTEGERS | {"pred"}
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}
_NIBBLES = np.arange(0, 16, 4, dtype=np.uint32)
_REVERSED = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8)), bitorder="little")


@decodes(*LOGIC, types=_BITS)
def _logic(d: Decoder) -> Run:
    return d.lanewise(LOGIC[d.name], *[d.type()] * 3)


@decodes("not", "cnot", types=_BITS)
def _not(d: Decoder) -> Run:
    function = np.invert if d.name == "not" else lambda a: (a == 0).astype(a.dtype)
    return d.lanewise(function, *[d.type()] * 2)


@decodes("lop3", types=_BITS)
def _lop3(d: Decoder) -> Run:
    kind, table, combine = d.type(), d.literal(4), LOGIC.get(d.choose(("and", "or"), ""))
    inputs = [d.source(n) for n in (1, 2, 3)]
    other = d.predicate(5) if combine else None
    result, flag = d.result_pair(0, kind)
    terms = [(n >> 2 & 1, n >> 1 & 1, n & 1) for n in range(8) if table >> n & 1]

    def run(warp: Warp, r: Registers) -> None:
        a, b, c = ((~r[slot], r[slot]) for slot in inputs)
        total = warp.filled(0, np.uint32)
        for i, j, k in terms:
            total |= a[i] & b[j] & c[k]
        if combine and other:
            r[flag] = combine(total != 0, other(r))
        r[result] = total

    return run


@decodes("shl", "shr", types=_BITS)
def _shift(d: Decoder) -> Run:
    """NumPy, like PTX, shifts everything out when the amount is the width or more."""
    kind, function = d.type(), np.left_shift if d.name == "shl" else np.right_shift
    bits, dtype = TYPE_BITS[kind], dtype_of(kind)
    if dtype.kind == "u" and bits >= 32:
        return d.lanewise(function, kind, kind, "u32")
    return d.lanewise(
        lambda a, n: function(a, np.minimum(n, bits).astype(dtype)), kind, kind, "u32"
    )


def _limiter(d: Decoder) -> Callable[[Array], Any]:
    """Takes `.clamp` or `.wrap`, and gives what that does to a count of bits."""
    clamps = d.choose(("clamp", "wrap")) == "clamp"
    return lambda n: np.minimum(n, 32) if clamps else n & 31


@decodes("shf", types=_BITS)
def _funnel_shift(d: Decoder) -> Run:
    left, limit = d.choose(("l", "r")) == "l", _limiter(d)

    def function(low: Array, high: Array, amount: Array) -> Any:
        n = limit(amount)
        return high << n | low >> 32 - n if left else high << 32 - n | low >> n

    return d.lanewise(function, *[d.type()] * 4)


def _bit_length(a: Array) -> Any:
    return np.array([value.bit_length() for value in a.tolist()], np.uint32)


_COUNTS: dict[str, Callable[[Array], Any]] = {
    "popc": lambda a: np.bitwise_count(a).astype(np.uint32),
    "clz": lambda a: 8 * a.itemsize - _bit_length(a),
}


@decodes(*_COUNTS)
def _count(d: Decoder) -> Run:
    return d.lanewise(_COUNTS[d.name], "u32", d.type())


@decodes("brev", types=_BITS)
def _reverse(d: Decoder) -> Run:
    return d.lanewise(
        lambda a: _REVERSED[a.view(np.uint8)].view(a.dtype).byteswap(), *[d.type()] * 2
    )


@decodes("bfind", types=_BITS)
def _find(d: Decoder) -> Run:
    from_top = d.take("shiftamt")

    def function(a: Array) -> Any:
        length = _bit_length(np.where(a < 0, ~a, a))
        return np.where(from_top & (length > 0), 8 * a.itemsize - length, length - 1)

    return d.lanewise(function, "u32", d.type())


@decodes("fns")
def _find_nth(d: Decoder) -> Run:
    def nth(mask: int, base: int, offset: int) -> int:
        order = range(base, 32) if offset > 0 else range(min(base, 31), -1, -1)
        found = [n for n in (order if offset else [base]) if mask >> n & 1]
        return [*found[max(abs(offset) - 1, 0) :], 0xFFFFFFFF][0]

    def function(*inputs: Array) -> Array:
        return np.array(list(map(nth, *(x.tolist() for x in inputs))), np.uint32)

    return d.lanewise(function, d.type(), "b32", "b32", "s32")


def _ones(length: Array, dtype: np.dtype[Any]) -> Any:
    return (dtype.type(1) << length.astype(dtype)) - 1


@decodes("bfe", types=_BITS)
def _extract(d: Decoder) -> Run:
    def function(a: Array, start: Array, length: Array) -> Any:
        start, length = (start & 255).astype(a.dtype), (length & 255).astype(a.dtype)
        field, ones = a >> start, _ones(length, a.dtype)
        if a.dtype.kind == "u":
            return field & ones
        return np.where((length > 0) & (field >> length - 1 & 1 == 1), field | ~ones, field & ones)

    return d.lanewise(function, *[d.type()] * 2, "u32", "u32")


@decodes("bfi", types=_BITS)
def _insert(d: Decoder) -> Run:
    def function(field: Array, base: Array, start: Array, length: Array) -> Any:
        ones = _ones(length & 255, base.dtype) << (start & 255)
        return base & ~ones | field << (start & 255) & ones

    return d.lanewise(function, *[d.type()] * 3, "u32", "u32")


@decodes("szext")
def _extend(d: Decoder) -> Run:
    limit = _limiter(d)

    def function(a: Array, length: Array) -> Any:
        spare = (32 - limit(length)).astype(a.dtype)
        return a << spare >> spare

    return d.lanewise(function, *[d.type()] * 2, "u32")


@decodes("bmsk")
def _mask(d: Decoder) -> Run:
    limit = _limiter(d)
    return d.lanewise(lambda at, n: _ones(limit(n), n.dtype) << limit(at), *[d.type()] * 3)


@decodes("prmt")
def _permute(d: Decoder) -> Run:
    kind, mode = d.type(), _PERMUTATIONS.get(d.choose(_PERMUTATIONS, ""))
    known: dict[bytes, tuple[Array, Array | None]] = {}

    def function(a: Array, b: Array, selector: Array) -> Any:
        key = selector.tobytes()
        if key not in known:
            known.clear()
            nibbles = (np.take(mode, selector & 3) if mode else selector)[:, None] >> _NIBBLES
            index = 4 * np.arange(len(a))[:, None] + (nibbles & 3) + len(a) * (nibbles & 4)
            signs = (nibbles & 8 > 0).ravel()
            known[key] = index.ravel(), signs if signs.any() else None
        index, signs = known[key]
        data = np.concatenate((a, b)).view(np.uint8).take(index)
        return (data if signs is None else np.where(signs, (data >> 7) * 255, data)).view(np.uint32)

    return d.lanewise(function, kind, kind, kind, kind)
