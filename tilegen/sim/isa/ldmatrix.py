"""ldmatrix, stmatrix and movmatrix (PTX ISA 9.7.14.5.15 to 17)."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from tilegen.sim import memory, numbers
from tilegen.sim.decode import Decoder, Pointer, Run, decodes
from tilegen.sim.lanes import UNIT, Array, Registers, by_register, by_warp
from tilegen.sim.machine import Warp
from tilegen.sim.memory import FaultError, Place, Region

PADDED_BITS = {"b6x16_p32": 6, "b4x16_p64": 4}


class _Permutation(NamedTuple):
    unit: int
    """The bytes that move together. Whole words never move."""
    sources: Array


def _permute(data: Array, order: _Permutation) -> Array:
    """Reorders each warp's share of `data`, and gives 32-bit words."""
    rows = data.view(UNIT[order.unit]).reshape(-1, len(order.sources))
    return (rows if order.unit == 4 else rows.take(order.sources, 1)).ravel().view(np.uint32)


@cache
def _byte_order(shape: str, transposed: bool, registers: int) -> _Permutation:
    """For each byte of each lane of each register, its place among the 16-byte rows."""
    register, group, quad, byte = np.indices((registers, 8, 4, 4))
    if shape == "m16n16":
        row, column = 16 * (register // 2) + 4 * quad + byte, group + 8 * (register % 2)
    elif shape == "m16n8":
        row, column = 8 * register + 2 * quad + byte % 2, group + 8 * (byte // 2)
    elif transposed:
        row, column = 8 * register + 2 * quad + byte // 2, 2 * group + byte % 2
    else:
        row, column = 8 * register + group, 4 * quad + byte
    unit = 1 if shape in ("m16n16", "m16n8") else 2 if transposed else 4
    return _Permutation(unit, np.ravel(16 * row + column)[::unit] // unit)


def _form(d: Decoder, shapes: tuple[str, ...]) -> tuple[int, _Permutation]:
    d.aligned()
    shape, count = d.choose(shapes), int(d.choose(("x1", "x2", "x4"))[1])
    transposed, registers = d.take("trans"), count * (2 if shape == "m16n16" else 1)
    d.choose(["b16"] if shape == "m8n8" else ["b8", "b8x16"])
    if registers > 4 or (shape != "m8n8" and transposed == (shape == "m8n16")):
        raise ValueError(f"the shape {shape} has no such form")
    return registers, _byte_order(shape, transposed, registers)


def _rows(warp: Warp, pointer: Pointer, registers: int) -> tuple[Region, Place]:
    warp.require_all_lanes()
    found = memory.locate(warp, pointer, 16, (1 << 8 * registers) - 1)
    if len(found) > 1 or found[0][0].space != "shared":
        raise FaultError("the rows of a matrix must be in shared memory")
    return found[0]


@decodes("ldmatrix")
def _load_matrix(d: Decoder) -> Run:
    count, order = _form(d, ("m8n8", "m16n16", "m8n16"))
    bits = PADDED_BITS.get(d.choose(PADDED_BITS, ""))
    pointer, results, site = d.pointer(1, d.space()), d.results(0, count), d.site

    def run(warp: Warp, r: Registers) -> None:
        data = memory.read(warp, site, *_rows(warp, pointer, count))
        warp.converge()
        if bits:
            data = numbers.unpad(data.view(np.uint8), bits)
        values = by_register(_permute(data, order).reshape(warp.batch, -1))
        for n, slot in enumerate(results):
            r[slot] = values[n]

    return run


@decodes("stmatrix")
def _store_matrix(d: Decoder) -> Run:
    count, order = _form(d, ("m8n8", "m16n8"))
    pointer, sources, site = d.pointer(0, d.space()), d.sources(1, count), d.site
    inverse = _Permutation(order.unit, np.argsort(order.sources))

    def run(warp: Warp, r: Registers) -> None:
        region, place = _rows(warp, pointer, count)
        rows = _permute(by_warp([r[slot] for slot in sources]), inverse).view(UNIT[16])
        memory.write(warp, site, region, place, rows)
        warp.converge()

    return run


@decodes("movmatrix.m8n8.trans.b16")
def _move_matrix(d: Decoder) -> Run:
    d.aligned()
    order = _byte_order("m8n8", True, 1)
    return d.lanewise(lambda a: _permute(a, order), "b32", "b32")
