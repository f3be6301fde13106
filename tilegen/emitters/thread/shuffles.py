"""Reducing and rearranging fragments within each warp, by shuffles."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from itertools import starmap
from typing import Any

import numpy as np
from ml_dtypes import iinfo
from tvm import tirx

from tilegen.emitters.builder import FULL_WARP, Builder
from tilegen.emitters.scalars import NARROW_FLOATS, reinterpret
from tilegen.emitters.storage import Fragment, from_bits
from tilegen.emitters.thread.float_pairs import in_pairs
from tilegen.hardware.atoms import BF16, F16, F32
from tilegen.hardware.dtypes import DTYPES
from tilegen.hardware.targets import WARP_THREADS
from tilegen.ir.expr import Expr, as_expr, call, cast, const, dtype_of
from tilegen.ir.nodes import Size
from tilegen.layout.core import LANE, REG, WARP, Digit, Layout

_OPERATORS = {
    "sum": tirx.Add,
    "max": tirx.Max,
    "min": tirx.Min,
    "and": tirx.BitwiseAnd,
    "or": tirx.BitwiseOr,
    "xor": tirx.BitwiseXor,
}
#: Beyond this many shuffles for one element, a trip through shared memory is cheaper.
_MOST_CANDIDATES = 4
#: An addition waits four cycles for the one before, so a thread with fewer rows cuts long ones up.
_CHAINS, _LONG_CHAIN = 4, 48


def working_dtype(dtype: str) -> str:
    """The type that holds the partial results of a reduction into `dtype`."""
    return "float32" if dtype in NARROW_FLOATS else dtype


def combine(kind: str, a: Expr, b: Expr, *, propagate_nan: bool = False) -> Expr:
    dtype = dtype_of(a)
    if dtype == "bool":
        return {"and": tirx.And, "min": tirx.And, "xor": tirx.NE}.get(kind, tirx.Or)(a, b)
    result = _OPERATORS[kind](a, b)
    if propagate_nan and "float" in dtype and kind in ("max", "min"):
        either = tirx.Or(call("isnan", "bool", a), call("isnan", "bool", b))
        return tirx.Select(either, const(np.nan, dtype), result)
    return result


def neutral(kind: str, dtype: str, *, propagate_nan: bool = False) -> Expr:
    """The identity of a reduction, such as 0 for a sum."""
    if "float" in dtype:
        edge = {"max": -np.inf, "min": np.inf}.get(kind, -0.0)
        return const(edge if propagate_nan or kind == "sum" else np.nan, dtype)
    low, high = (0, 1) if dtype == "bool" else (iinfo(dtype).min, iinfo(dtype).max)
    ones = -1 if low else high
    return const({"max": low, "min": high, "and": ones}.get(kind, 0), dtype)


def shuffle(out: Builder, mode: str, value: Expr, lane: Expr, width: Size = WARP_THREADS) -> Expr:
    """Another lane's `value`, of any type."""
    dtype, value = dtype_of(value), out.let(value)
    if DTYPES[dtype].bits == 32:
        return out.let(out.shuffle(mode, value, lane, width))
    unsigned = f"uint{8 * DTYPES[dtype].bytes}"
    bits = reinterpret(value, unsigned)
    moved = cast(out.let(out.shuffle(mode, cast(bits, "uint32"), lane, width)), unsigned)
    if unsigned == "uint64":
        half = const(32, unsigned)
        high = out.let(out.shuffle(mode, cast(bits >> half, "uint32"), lane, width))
        moved |= cast(high, unsigned) << half
    return out.let(reinterpret(moved, dtype))


def _has_neighbours(digits: Sequence[Digit]) -> bool:
    """Whether these digits tell each even register from the next."""
    return any((d.axis, d.stride, d.extent % 2) == (REG, 1, 0) for d in digits)


def compares_pairs(kind: str, dtype: str, layout: Layout, dim: int) -> bool:
    """Whether a reduction takes two elements with each instruction, as they are stored."""
    is_whole = _has_neighbours(layout.dims[dim][-1:]) and layout.shape[dim] % 2 == 0
    return kind in ("max", "min") and dtype in (F16, BF16) and is_whole


def _extreme_of_pairs(out: Builder, opcode: str, words: list[Expr]) -> Expr:
    """In a tree, since a chain would wait for each comparison."""
    if len(words) == 1:
        return words[0]
    halves = words[: len(words) // 2], words[len(words) // 2 :]
    a, b = (_extreme_of_pairs(out, opcode, half) for half in halves)
    return out.let(out.value(opcode, "uint32", a, b), "pair")


def fold(
    out: Builder,
    src: Fragment,
    dst: Fragment,
    dim: int,
    kind: str,
    *,
    absolute: bool,
    propagate_nan: bool,
    across_lanes: bool,
) -> None:
    """Reduce `dim` over each thread's registers, then perhaps over the lanes that share it.

    The registers of `dst` are those of `src` without that dimension's, in the same order.
    """
    layout, dtype = src.layout, working_dtype(dst.dtype)
    kept = layout.select([d for d in range(len(layout.dims)) if d != dim])
    own = as_expr(layout.element(lane=out.lane, warp=out.warp)[dim])
    threads = np.indices((out.team.warps, WARP_THREADS))
    starts = np.unique(layout.element(warp=threads[0], lane=threads[1])[dim])
    #: By the result's register, and by how many of those starts reach the element.
    terms: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for register in range(src.count):
        indices = layout.element(reg=register)
        reached = int((starts + indices.pop(dim) < layout.shape[dim]).sum())
        terms[kept.locate(*indices).get(REG, 0)][reached].append(register)
    is_packed = compares_pairs(kind, src.dtype, layout, dim) and dtype == F32

    def values_in(registers: list[int]) -> list[Expr]:
        if not is_packed:
            values = [cast(src.get(register), dtype) for register in registers]
            return [call("abs", dtype, value) for value in values] if absolute else values
        pair, words = f"{DTYPES[src.dtype].ptx}x2", [src.word(n) for n in registers[::2]]
        words = [out.value(f"abs.{pair}", "uint32", word) for word in words] if absolute else words
        word = _extreme_of_pairs(out, f"{kind}{'.NaN' * propagate_nan}.{pair}", words)
        return [cast(from_bits(word >> const(n, "uint32"), src.dtype), dtype) for n in (0, 16)]

    def add(a: Expr, b: Expr) -> Expr:
        return out.let(combine(kind, a, b, propagate_nan=propagate_nan), kind)

    def add_both(a: Sequence[Expr], b: Sequence[Expr]) -> Sequence[Expr]:
        return in_pairs(out, list(map(tirx.Add, a, b)))

    by_twos = _has_neighbours(layout.dims[dim]) and out.pair_type and (kind, dtype) == ("sum", F32)

    def part(reached: int, registers: list[int]) -> Expr:
        """Padding is masked once for all the elements that the same threads hold."""
        values = values_in(registers)
        chains = -(-_CHAINS // len(terms)) if len(values) >= _LONG_CHAIN else 1
        if by_twos and len(values) % 2 == 0:
            twos: list[Sequence[Expr]] = [values[n : n + 2] for n in range(0, len(values), 2)]
            chains = -(-chains // 2)
            sums = (reduce(add_both, twos[first::chains]) for first in range(chains))
            total = add(*reduce(add_both, sums))
        else:
            total = reduce(add, (reduce(add, values[first::chains]) for first in range(chains)))
        if reached == len(starts):
            return total
        nothing = neutral(kind, dtype, propagate_nan=propagate_nan)
        return tirx.Select(own < int(starts[reached]), total, nothing)

    totals = {r: out.let(reduce(add, starmap(part, by.items())), kind) for r, by in terms.items()}
    digits = [digit for digit in layout.dims[dim] if digit.axis == LANE and across_lanes]
    # Lanes that are replicas change no maximum.
    is_whole_warp = digits and all(digit.axis != LANE for *_, digit in kept.digits())
    # Five shuffles are one instruction: for integers from Ampere on, and for floats on Blackwell.
    has_redux = dtype in ("int32", "uint32") or (dtype == "float32" and out.target.has_tcgen05)
    if is_whole_warp and has_redux and kind in ("max", "min"):
        modifier = ".NaN" * (propagate_nan and dtype == "float32")
        opcode = f"redux.sync.{kind}{modifier}.{DTYPES[dtype].ptx}"
        for register, total in totals.items():
            totals[register] = out.let(out.value(opcode, dtype, total, FULL_WARP, pure=False), kind)
        digits = []
    for extent, stride, _ in digits:
        for bit in range(extent.bit_length() - 1):
            distance = const(stride << bit)
            others = {r: shuffle(out, "bfly", total, distance) for r, total in totals.items()}
            totals = {register: add(totals[register], others[register]) for register in totals}
    dst.set_words(0, [cast(totals[register], dst.dtype) for register in range(dst.count)])


def shuffle_sources(src: Layout, dst: Layout, warps: int) -> list[list[int]] | None:
    """For each register of `dst`, those of `src` that some lane needs for it.

    None if an element would have to leave its warp, or if shuffles would cost too much.
    """
    warp, lane, register = np.indices((warps, WARP_THREADS, dst.extent(REG)))
    wanted = [index + 0 * lane for index in dst.element(warp=warp, lane=lane, reg=register)]
    exists = np.all([index < size for index, size in zip(wanted, dst.shape, strict=True)], axis=0)
    found: dict[str, Any] = {REG: 0 * lane, LANE: 0 * lane} | src.locate(*wanted)
    held = src.element(**found | {WARP: warp})
    if not all((a == b)[exists].all() for a, b in zip(held, wanted, strict=True)):
        return None
    sources = [np.unique(found[REG][..., r][exists[..., r]]).tolist() for r in register[0, 0]]
    return sources if max(map(len, sources)) <= _MOST_CANDIDATES else None


def rearrange(out: Builder, src: Fragment, dst: Fragment) -> None:
    """Copy between two layouts for which `shuffle_sources` has an answer."""
    sources = shuffle_sources(src.layout, dst.layout, out.team.warps)
    assert sources is not None
    own = [out.let(index, "own") for index in dst.layout.element(lane=out.lane, warp=out.warp)]
    values = []
    for register, candidates in enumerate(sources):
        steps = dst.layout.element(reg=register)
        found = src.layout.locate(*(a + b for a, b in zip(own, steps, strict=True)))
        lane, wanted = out.let(found.get(LANE, 0), "from"), out.let(found.get(REG, 0), "register")
        value = src.get(0)
        for number, candidate in enumerate(candidates):
            moved = shuffle(out, "idx", src.get(candidate), lane)
            value = (
                tirx.Select(tirx.EQ(wanted, const(candidate)), moved, value) if number else moved
            )
        values.append(value)
    dst.set_words(0, values)
