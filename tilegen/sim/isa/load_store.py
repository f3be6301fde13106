"""Loads, stores, address conversion and fences (PTX ISA 9.7.9 and 9.7.13.4)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilegen.sim import memory
from tilegen.sim.decode import VIEWS, Decoder, Instruction, Pointer, Run, decodes
from tilegen.sim.lanes import FULL, UNIT, Array, Registers, interleave, storage
from tilegen.sim.machine import Wait, Warp
from tilegen.sim.memory import RANK_SHIFT, WINDOW_BITS, WINDOWS
from tilegen.sim.parser import TYPE_BITS

_CACHE_OPERATORS = ("ca", "cg", "cs", "lu", "cv", "wb", "wt")
_VECTORS = {"": 1, "v2": 2, "v4": 4, "v8": 8}


class _Polls(dict[Instruction, bytes]):
    """What each of a warp's strong reads last saw, and where."""


def poll(warp: Warp, site: Instruction, pointer: Pointer, values: Array) -> Wait | None:
    """Makes a warp that reads the same thing twice give way until it changes."""
    mask, polls = warp.mask, warp.state(_Polls)
    seen = values.tobytes() + warp.registers[pointer.slot].tobytes() + mask.to_bytes(4)
    if polls.get(site) != seen:
        polls[site] = seen
        return None
    places = memory.locate(warp, pointer, values.itemsize, mask)

    def contents() -> list[bytes]:
        return [region.read(place).tobytes() for region, place in places]

    before, (region, place) = contents(), places[0]
    return Wait(
        lambda: contents() != before,
        lambda: f"a change of {region.describe(int(place.offsets[0]))}",
        polls=region.space,
        holds_warp=False,
    )


def vector_shape(d: Decoder) -> tuple[str, int]:
    """Takes cache hints, and gives the type and the number of elements."""
    d.ignore("L1::", "L2::")
    d.choose(_CACHE_OPERATORS, "")
    return d.type(), _VECTORS[d.choose(_VECTORS, "")]


def packer(d: Decoder, operand: int, kind: str, count: int) -> Callable[[Registers], Array]:
    """From a register or a vector to one element for each lane."""
    slots = [d.source(name, kind, wider=True) for name in d.vector(operand, count)]
    dtype, first = storage(TYPE_BITS[kind]), slots[0]
    unit = UNIT[count * dtype.itemsize]
    if count == 1:
        return lambda r: np.asarray(r[first]).astype(dtype, copy=False)
    return lambda r: interleave([r[s] for s in slots]).astype(dtype, copy=False).view(unit)


def unpacker(d: Decoder, kind: str, count: int) -> Callable[[Registers, Array], None]:
    """The reverse of `packer`, into operand 0; wider registers extend by the type's sign."""
    slots = [d.result(name, kind, wider=True) for name in d.vector(0, count)]
    dtype = storage(TYPE_BITS[kind])
    signed = VIEWS[kind] if kind[0] == "s" else dtype
    widths = [storage(d.bits(slot)) for slot in slots]

    def exact(r: Registers, data: Array) -> None:
        if count == 1:
            r[slots[0]] = data
            return
        columns = data.view(dtype).reshape(-1, count).T.copy()
        for n, slot in enumerate(slots):
            r[slot] = columns[n]

    def extending(r: Registers, data: Array) -> None:
        columns = data.view(signed).reshape(-1, count).T
        for slot, column, width in zip(slots, columns, widths, strict=True):
            r[slot] = column.astype(width)

    return exact if all(width == dtype for width in widths) else extending


@decodes("ld", "ldu")
def _load(d: Decoder) -> Run:
    d.take("nc")
    d.take("mmio")
    site, pointer = d.site, d.pointer(1, d.space())
    site.plain = not d.semantics("weak").strong
    kind, count = vector_shape(d)
    unpack, width = unpacker(d, kind, count), count * TYPE_BITS[kind] // 8

    def run(warp: Warp, r: Registers) -> Wait | None:
        data = memory.load(warp, site, pointer, width, warp.mask)
        wait = None if site.plain else poll(warp, site, pointer, data)
        unpack(r, data)
        return wait

    return run


@decodes("st")
def _store(d: Decoder) -> Run:
    d.take("mmio")
    d.semantics("weak")
    pointer, site = d.pointer(0, d.space()), d.site
    pack = packer(d, 1, *vector_shape(d))
    return lambda warp, r: memory.store(warp, site, pointer, pack(r), warp.mask)


@decodes("cvta")
def _convert_address(d: Decoder) -> Run:
    narrows, window, kind = d.take("to"), WINDOWS.get(d.space(), 0), d.type()
    change = storage(TYPE_BITS[kind]).type((window << WINDOW_BITS) % 2 ** TYPE_BITS[kind])
    return d.lanewise((lambda a: a - change) if narrows else (lambda a: a + change), kind, kind)


@decodes("isspacep")
def _is_space(d: Decoder) -> Run:
    space, address, result = d.space(), d.source(1, "b64"), d.result(0, "pred")

    def run(warp: Warp, r: Registers) -> None:
        window = r[address] >> WINDOW_BITS
        inside = window >= memory.FIRST_ARGUMENT if space == "global" else window == WINDOWS[space]
        if space == "shared":
            inside &= (r[address] & FULL) >> RANK_SHIFT == warp.block.rank
        r[result] = inside

    return run


@decodes("mapa")
def _map_address(d: Decoder) -> Run:
    d.space()
    kind = d.type()

    def function(address: Array, rank: Array) -> Any:
        return address ^ address & 0xFF << RANK_SHIFT | rank << RANK_SHIFT

    return d.lanewise(function, kind, kind, "u32")


@decodes("getctarank")
def _rank_of(d: Decoder) -> Run:
    d.space()
    return d.lanewise(lambda a: a.astype(np.uint32) >> RANK_SHIFT, "u32", d.type())


def fence(site: Instruction, kind: str) -> Run:
    """Memory is always coherent here, so only the checker needs to hear of a fence."""

    def run(warp: Warp, r: Registers) -> None:
        if warp.check:
            warp.check.fence(warp, site, kind)

    return run


@decodes("fence", "membar")
def _fence(d: Decoder) -> Run:
    kind = "memory"
    if d.take("proxy"):
        proxy = d.choose(("async", "alias", "tensormap::generic", "async::generic"))
        space = d.space()
        kind = "other"
        if proxy.startswith("async"):
            kind = {"generic": "proxy", "global": "global proxy"}.get(space, "shared proxy")
    elif d.take("mbarrier_init"):
        kind = "mbarrier_init"
    d.ignore("sync_restrict::")
    d.semantics("acq_rel")
    return fence(d.site, kind)
