"""mma.sync in all its forms, and the fragments that wgmma shares (PTX ISA 9.7.14)."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from tilegen.sim import numbers
from tilegen.sim.decode import Decoder, Run, UnsupportedError, Wide, decodes
from tilegen.sim.isa import sparse
from tilegen.sim.isa.fp8_accumulation import FP8, short_sum
from tilegen.sim.lanes import Array, Registers, by_register, by_warp, storage
from tilegen.sim.machine import Warp
from tilegen.sim.memory import FaultError

ELEMENT_BITS = {
    "f64": 64,
    "tf32": 32,
    "f16": 16,
    "bf16": 16,
    "s8": 8,
    "u8": 8,
    "e4m3": 8,
    "e5m2": 8,
    "e3m2": 8,
    "e2m3": 8,
    "e2m1": 8,
    "s4": 4,
    "u4": 4,
}
"""Unless a kind packs them, 4- and 6-bit floats take a byte each."""
ACCUMULATOR_BITS = {"f16": 16, "f32": 32, "s32": 32, "f64": 64}
_SHAPES = {
    64: ((8, 4), (16, 4), (16, 8), (16, 16)),
    32: ((16, 4), (16, 8)),
    16: ((16, 8), (16, 16)),
    8: ((8, 16), (16, 16), (16, 32)),
    4: ((8, 32), (16, 32), (16, 64)),
}
"""M and K, by the width of an element."""
_KINDS = ("kind::f8f6f4", "kind::mxf8f6f4", "kind::mxf4", "kind::mxf4nvf4")
_SPARSE = {"sp": sparse.DISTINCT_CODES, "sp::ordered_metadata": sparse.ORDERED_CODES}


def shape_of(d: Decoder) -> tuple[int, int, int]:
    name = d.choose([m for m in d.modifiers if re.fullmatch(r"m\d{1,3}n\d{1,3}k\d{1,3}", m)])
    m, n, k = map(int, re.findall(r"\d+", name))
    return m, n, k


@cache
def operand_order(rows: int, k: int, bits: int) -> Array:
    """For each element of A, or of B transposed, its place among the registers' elements."""
    per_register = max(32 // bits, 1)
    row, column = np.indices((rows, k))
    register = row // 8 + rows // 8 * (column // (4 * per_register))
    lane = 4 * (row % 8) + column // per_register % 4
    return np.asarray((32 * register + lane) * per_register + column % per_register)


@cache
def accumulator_order(rows: int, n: int, per_register: int) -> tuple[Array, Array]:
    """For each element of C, its place among the registers' elements; and the reverse."""
    row, column = np.indices((rows, n))
    element = column % 2 + 2 * (row // 8) + rows // 4 * (column // 8)
    lane = 4 * (row % 8) + column // 2 % 4
    order = (32 * (element // per_register) + lane) * per_register + element % per_register
    return order, np.argsort(order.ravel())


def element_values(kind: str, data: Array, packed: bool = False) -> Array:
    """The values in some contiguous registers. An e2m1 alone in a byte is in bits 2 to 5."""
    codes = data.view(storage(max(ELEMENT_BITS[kind], 8)))
    if packed or ELEMENT_BITS[kind] == 4:
        codes = numbers.unpack_bits(codes, 4)
    elif kind == "e2m1":
        codes = codes >> 2
    return numbers.decode(kind, codes)


def accumulator_values(kind: str, data: Array) -> Array:
    if kind == "s32":
        return data.view(np.int32)
    return numbers.decode(kind, data.view(storage(ACCUMULATOR_BITS[kind])))


def accumulator_codes(kind: str, values: Array) -> Array:
    if kind == "s32":
        return values.astype(np.uint32)
    return numbers.encode(kind, values) if kind == "f16" else values.view(f"u{values.itemsize}")


def accumulate(kind: str, product: Array, old: Array | None, saturates: bool) -> Array:
    """`product + old` as an accumulator holds it; `product` is used up.

    Sums of 8-bit integer products are exact in float32 up to K = 256.
    """
    total = product.astype(np.int64) if kind == "s32" else product
    if old is not None:
        total += old
    if kind == "s32":
        return np.clip(total, -(2**31), 2**31 - 1) if saturates else total.astype(np.int32)
    return total.astype(np.float16).astype(np.float32) if kind == "f16" else total


def _scales(d: Decoder, kind: str, k: int) -> Callable[[Warp], list[Array]]:
    """Reads the scale of each element of A and of B (PTX ISA 9.7.14.3)."""
    default = {"kind::mxf8f6f4": "scale_vec::1X", "kind::mxf4": "scale_vec::2X"}.get(kind)
    count = int(d.choose([f"scale_vec::{n}X" for n in (1, 2, 4)], default)[-2])
    name = d.choose(("ue8m0", "ue4m3"))
    if (count == 1) != (k == 32) or (name == "ue4m3" and count != 4):
        raise ValueError(f"{kind} does not take {count} scales of type {name}")
    operands = [
        (d.source(n), *(d.source(name, "b16", True) for name in d.vector(n + 1, 2))) for n in (4, 6)
    ]
    rows = np.arange(16)
    lanes = 4 * (rows % 8) + rows // 8, 4 * rows[:8]

    def read(warp: Warp) -> list[Array]:
        scales = []
        for (data, byte_id, thread_id), first, step in zip(operands, lanes, (2, 1), strict=True):
            byte, thread = warp.value(byte_id, 0), warp.value(thread_id, 0)
            if byte % count or byte > 3 or step * thread > 3:
                raise FaultError(f"{{{byte}, {thread}}} selects no scales when a row has {count}")
            codes = warp.registers[data].view(np.uint8).reshape(-1, 32, 4)
            codes = codes[:, first + step * thread, byte : byte + count]
            scales.append(numbers.decode(name, codes).astype(np.float64).repeat(k // count, 2))
        return scales

    return read


@decodes("mma")
def _mma(d: Decoder) -> Run:
    codes = _SPARSE.get(d.choose(_SPARSE, ""))
    if "b1" in d.modifiers or (codes and "block_scale" in d.modifiers):
        raise UnsupportedError("it has no 1-bit mma, and no sparse one with block scales")
    d.aligned()
    (m, n, k), kind, saturates = shape_of(d), d.choose(_KINDS, ""), d.take("satfinite")
    d_type, a_type, b_type = (d.choose(t) for t in (ACCUMULATOR_BITS, ELEMENT_BITS, ELEMENT_BITS))
    c_type, packed = d.choose(ACCUMULATOR_BITS), kind.startswith("kind::mxf4")
    bits = 4 if packed else ELEMENT_BITS[a_type]
    stored = k // 2 if codes else k
    has_shape = n == 8 and (m, stored) in _SHAPES[bits] and (k == 64 or not packed)
    if not (d.take("row") and d.take("col") and has_shape) or (codes and (m == 8 or bits == 64)):
        raise UnsupportedError(f"it has no such shape or layout for {a_type}")
    if ELEMENT_BITS[a_type] != ELEMENT_BITS[b_type] or (bits == 64) != (d_type == "f64"):
        raise ValueError("its types do not go together")
    d.take("rn")
    word = max(bits, 32)
    sizes = (1, m * stored), (2, n * k)
    a, b = (d.sources(i, size * bits // word // 32, f"b{word}") for i, size in sizes)
    c_packing, d_packing = (1 + (t == "f16") for t in (c_type, d_type))
    c = d.sources(3, m // 4 // c_packing, "f64" if bits == 64 else "f32")
    results, site = d.results(0, m // 4 // d_packing, f"b{word}"), d.site
    a_order, b_order = operand_order(m, stored, bits), operand_order(n, k, bits).T.copy()
    c_order, d_order = accumulator_order(m, n, c_packing)[0], accumulator_order(m, n, d_packing)[1]
    scales = _scales(d, kind, k) if d.take("block_scale") else None

    # Ada's FP8 tensor cores take half of K at a time. Later ones run this form at full precision.
    short = a_type in FP8 and "sm_89" in d.names.program.module.target
    metadata, selector = ([d.source(4)], d.literal(5)) if codes else ([], 0)
    if codes and selector not in sparse.selectors(k, bits):
        raise ValueError(f"this shape has no sparsity selector {selector}")
    operands = [*a, *b, *metadata, *c]

    def multiply(*registers: Array, factors: Sequence[Array] = ()) -> Any:
        parts = registers[: len(a)], registers[len(a) : len(a) + len(b)], registers[-len(c) :]
        left = element_values(a_type, by_warp(parts[0]), packed).take(a_order, 1)
        right = element_values(b_type, by_warp(parts[1]), packed).take(b_order, 1)
        old = accumulator_values(c_type, by_warp(parts[2])).take(c_order, 1)

        def summed(left: Array, right: Array) -> Array:
            if factors:
                product = (left * factors[0]) @ (right * factors[1].mT)
                return accumulate(d_type, product.astype(np.float32), old, saturates)
            if not short:
                return accumulate(d_type, left @ right, old, saturates)
            total, step = old, 16 * k // stored
            for half in (slice(first, first + step) for first in range(0, k, step)):
                total = short_sum(left[..., half], right[:, half], total, a_type, b_type, d_type)
            return total

        if codes:
            words = by_warp([registers[-len(c) - 1]])
            chosen = sparse.codes_in_registers(words, k, bits, selector)
            total = sparse.multiply(left, chosen, right, codes, summed)
        else:
            total = summed(left, right)
        bits_of_total = accumulator_codes(d_type, total).reshape(-1, m * n)
        return by_register(bits_of_total.take(d_order, 1).view(storage(word)))

    def note(warp: Warp) -> None:
        warp.require_all_lanes(orders=False)
        if warp.check:
            warp.check.count_flops(site, 2 * m * n * k)

    def run(warp: Warp, r: Registers) -> None:
        note(warp)
        values = multiply(*[r[slot] for slot in operands], factors=scales(warp) if scales else ())
        for slot, row in zip(results, values, strict=True):
            r[slot] = row

    if not scales:
        site.pure, site.wide = True, Wide(f"{d.opcode} {selector}", multiply, operands, note)
    return run
