"""atom and red, and the reductions that bulk copies share with them (PTX ISA 9.7.13.5)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilegen.sim import memory, numbers
from tilegen.sim.decode import Decoder, Run, decodes, dtype_of
from tilegen.sim.isa.floating import FLOATS, extremum
from tilegen.sim.isa.integer import LOGIC
from tilegen.sim.isa.load_store import packer, poll, unpacker, vector_shape
from tilegen.sim.lanes import Array, Registers, select, storage
from tilegen.sim.machine import Wait, Warp
from tilegen.sim.memory import Place, Region
from tilegen.sim.parser import TYPE_BITS

REDUCTIONS: dict[str, Callable[[Array, Array], Any]] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    **LOGIC,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
}


def reduction(name: str, kind: str, flushes: bool = False) -> Callable[[Array, Array], Any]:
    """Combines two contiguous arrays of any one dtype as vectors of `kind`."""
    base = kind.removesuffix("x2")
    codes = storage(TYPE_BITS[base])
    view, function = dtype_of(base), REDUCTIONS[name]

    def floats(old: Array, new: Array) -> Any:
        a, b = (numbers.decode(base, x.view(codes)) for x in (old, new))
        if name != "add":
            return numbers.encode(base, extremum(a, b, name == "max")).view(old.dtype)
        if flushes:
            return numbers.flush(numbers.flush(a) + numbers.flush(b)).view(old.dtype)
        return numbers.encode(base, a + b).view(old.dtype)

    if kind in FLOATS:
        return floats
    return lambda old, new: function(old.view(view), new.view(view)).view(old.dtype)


def _compare_and_swap(old: Array, expected: Array, new: Array) -> Array:
    return np.where(old == expected, new, old)


def update(
    region: Region, place: Place, combine: Callable[..., Array], operands: list[Array]
) -> Array:
    """Applies each lane's operands in turn, and gives what each lane found."""
    units, index = region.units(place.width), region.flat(place)
    found = np.empty_like(operands[0])
    for now in _turns(index) if len(place.repeated()[0]) else [slice(None)]:
        found[now] = old = units.take(index[now])
        region.assign(units, index[now], combine(old, *(x[now] for x in operands)))
    return found


def _turns(index: Array) -> list[Array]:
    """The positions of each value's first occurrence, then of each one's second, and so on."""
    order = index.argsort(kind="stable")
    turns = np.arange(len(index)) - index[order].searchsorted(index[order])
    return np.split(order[turns.argsort(kind="stable")], np.bincount(turns).cumsum()[:-1])


@decodes("atom", "red")
def _atomic(d: Decoder) -> Run:
    d.semantics("relaxed")
    name, returns = d.choose([*REDUCTIONS, "cas"]), d.name == "atom"
    keeps_subnormals, pointer, site = d.take("noftz"), d.pointer(int(returns), d.space()), d.site
    kind, count = vector_shape(d)
    packs = [packer(d, n + returns, kind, count) for n in range(1, 2 + (name == "cas"))]
    unpack = unpacker(d, kind, count) if returns else None
    site.plain = not returns
    combine: dict[bool, Callable[..., Array]] = {
        # add.f32 flushes subnormal numbers in global memory only.
        in_global: _compare_and_swap
        if name == "cas"
        else reduction(name, kind, in_global and kind == "f32" and not keeps_subnormals)
        for in_global in (False, True)
    }

    def run(warp: Warp, r: Registers) -> Wait | None:
        operands = [pack(r) for pack in packs]
        found = np.zeros_like(operands[0])
        for region, place in memory.locate(warp, pointer, found.itemsize, warp.mask):
            if warp.check:
                warp.check.atomic(warp, site, region, place)
            assert place.lanes is not None
            mine = [select(x, place.lanes) for x in operands]
            old = update(region, place, combine[region.space == "global"], mine)
            found.reshape(-1, 32)[:, place.lanes] = old.reshape(warp.batch, -1)
            warp.grid.progress += old.tobytes() != region.read(place).tobytes()
        if unpack is None:
            return None
        wait = poll(warp, site, pointer, found)
        unpack(r, found)
        return wait

    return run
