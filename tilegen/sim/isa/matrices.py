"""ldmatrix, stmatrix and movmatrix (PTX ISA 9.7.14.5.15 to 17)."""

from __future__ import annotations

from functools import cache

import numpy as np

from tilegen.sim import memory, numbers
from tilegen.sim.decode import Decoder, Pointer, Run, decodes
from tilegen.sim.lanes import UNIT, Array, Registers
from tilegen.sim.machine import Warp
from tilegen.sim.memory import FaultError, Place, Region

PADDED_BITS = {"b6x16_p32": 6, "b4x16_p64": 4}


@cache
def _byte_order(shape: str, transposed: bool, registers: int) -> Array:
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
    return np.ravel(16 * row + column)


def _form(d: Decoder, shapes: tuple[str, ...]) -> tuple[int, Array]:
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
        region, place = _rows(warp, pointer, count)
        if warp.check:
            warp.check.load(warp, site, region, place, "weak")
            warp.converge()
        data = region.read(place).view(np.uint8)
        values = (numbers.unpad(data, bits) if bits else data).take(order).view(np.uint32)
        for n, slot in enumerate(results):
            r[slot] = values[32 * n : 32 * n + 32]

    return run


@decodes("stmatrix")
def _store_matrix(d: Decoder) -> Run:
    count, order = _form(d, ("m8n8", "m16n8"))
    pointer, sources, site = d.pointer(0, d.space()), d.sources(1, count), d.site
    inverse = np.argsort(order)

    def run(warp: Warp, r: Registers) -> None:
        region, place = _rows(warp, pointer, count)
        data = np.concatenate([r[slot] for slot in sources]).view(np.uint8)
        rows = data.take(inverse).view(UNIT[16])
        if warp.check:
            warp.check.store(warp, site, region, place, "weak", rows)
            warp.converge()
        region.write(place, rows)

    return run


@decodes("movmatrix.m8n8.trans.b16")
def _move_matrix(d: Decoder) -> Run:
    d.aligned()
    order = _byte_order("m8n8", True, 1)
    return d.lanewise(lambda a: a.view(np.uint8).take(order).view(np.uint32), "b32", "b32")
