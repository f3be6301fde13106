"""Texture fetches, and surface loads and stores (PTX ISA 9.7.10 and 9.7.11)."""

from __future__ import annotations

import math
from itertools import product
from typing import Any

import numpy as np

from tilegen.sim import memory
from tilegen.sim.decode import Decoder, Run, decodes
from tilegen.sim.isa.load_store import packer, unpacker, vector_shape
from tilegen.sim.lanes import UNIT, Array, Registers, first_lane, lanes_of
from tilegen.sim.machine import Warp
from tilegen.sim.memory import FaultError, Place, Region
from tilegen.sim.parser import TYPE_BITS

_RANKS = {"1d": 1, "2d": 2, "3d": 3}
#: Interpolation weights have eight fractional bits (CUDA programming guide, "Linear Filtering").
_WEIGHT_STEPS = 256


def _operands(d: Decoder, position: int, rank: int, kind: str) -> tuple[int, list[int]]:
    d.alone()
    address = d.address(position)
    if len(address.coordinates) != (4 if rank == 3 else rank):
        raise ValueError("it takes 1, 2 or, for three dimensions, 4 coordinates")
    return d.source(address.base, "b64"), [d.source(c, kind) for c in address.coordinates[:rank]]


def _image(warp: Warp, handles: Array, rank: int, sampled: bool) -> tuple[Any, Region]:
    handle = int(handles[first_lane(warp.mask)])
    if (handles[lanes_of(warp.mask)] != handle).any():
        raise FaultError("the simulator needs all lanes to name one texture or surface")
    if handle not in warp.grid.images or hasattr(warp.grid.images[handle][0], "filter") != sampled:
        raise FaultError(f"{handle:#x} is no {'texture' if sampled else 'surface'} argument")
    image, region = warp.grid.images[handle]
    if image.array.ndim - (image.channels > 1) != rank:
        raise FaultError(f"{region.name} does not have {rank} dimensions")
    return image, region


def _inside(index: Array, size: int, boundary: str) -> tuple[Array, Array]:
    """The texel that stands for each index, and whether one does."""
    if boundary == "wrap":
        index = index % size
    elif boundary == "mirror":
        index = np.minimum(index % (2 * size), -(index + 1) % (2 * size))
    clamped = np.clip(index, 0, size - 1)
    return clamped, (clamped == index) | (boundary != "border")


def _taps(image: Any, x: Array, size: int) -> list[tuple[Array, Any]]:
    """Along one axis, the texels that a fetch blends, and their weights."""
    x = np.clip(np.nan_to_num(x.astype(np.float64)) * (size if image.normalized else 1), -2e9, 2e9)
    if image.filter == "point":
        pairs: list[tuple[Array, Any]] = [(np.floor(x), 1)]
    else:
        low = np.floor(x - 0.5)
        weight = np.rint((x - 0.5 - low) * _WEIGHT_STEPS) / _WEIGHT_STEPS
        pairs = [(low, 1 - weight), (low + 1, weight)]
    found = [(_inside(at.astype(np.int64), size, image.boundary), weight) for at, weight in pairs]
    return [(index, weight * exists) for (index, exists), weight in found]


@decodes("tex.v4")
def _fetch(d: Decoder) -> Run:
    rank, site = _RANKS[d.choose(_RANKS)], d.site
    kind, by = d.choose(("f32", "s32", "u32")), d.choose(("f32", "s32"))
    results, (handle, coordinates) = d.results(0, 4), _operands(d, 1, rank, by)
    wide = np.dtype({"f32": "f4", "s32": "i4", "u32": "u4"}[kind])

    def run(warp: Warp, r: Registers) -> None:
        image, region = _image(warp, r[handle], rank, True)
        array, lanes = image.array, lanes_of(warp.mask)
        if (array.dtype.kind == "f") != (kind == "f32"):
            raise FaultError(f"{region.name} holds {array.dtype}, which is not fetched as {kind}")
        points = [r[c][lanes].view("f4" if by == "f32" else "i4") for c in coordinates]
        axes = [_taps(image, x, size) for x, size in zip(points[::-1], array.shape, strict=False)]
        total = np.zeros((32, 4))
        for taps in product(*axes):
            offsets: Any = sum(
                at * step for (at, _), step in zip(taps, array.strides, strict=False)
            )
            place = Place(offsets + region.first_element, array.itemsize * image.channels, lanes)
            texels = memory.read(warp, site, region, place).view(array.dtype).astype(float)
            weight = np.asarray(math.prod(weight for _, weight in taps))[:, None]
            blended = weight * texels.reshape(len(lanes), -1)
            total[lanes, : image.channels] += np.where(weight == 0, 0, blended)
        for slot, values in zip(results, total.T.astype(wide, order="C"), strict=True):
            r[slot] = values.view(np.uint32)

    return run


def _texels(
    warp: Warp, handles: Array, points: list[Array], width: int, boundary: str
) -> tuple[Region, Place]:
    """The lanes that reach a texel, and where. The first coordinate counts bytes."""
    image, region = _image(warp, handles, len(points), False)
    array, lanes = image.array, lanes_of(warp.mask)
    x, *others = (point[lanes].view(np.int32).astype(np.int64) for point in points)
    if (x % width).any():
        raise FaultError(f"misaligned access to {region.name}\nx must be a multiple of {width}.")
    rank = len(points)
    row = array.shape[rank - 1] * image.channels * array.itemsize // width
    offsets, exists = region.first_element, np.ones(len(lanes), bool)
    sizes, steps = (*array.shape[: rank - 1], row), (*array.strides[: rank - 1], width)
    for index, size, step in zip([*others[::-1], x // width], sizes, steps, strict=True):
        at, inside = _inside(index, size, "clamp" if boundary == "clamp" else "border")
        offsets, exists = offsets + at * step, exists & inside
    if boundary == "trap" and not exists.all():
        raise FaultError(
            f"stray access to the surface {region.name}, which is {list(array.shape)}\n"
            "Check the coordinates, or clamp or drop such accesses.",
            int(lanes[~exists][0]),
        )
    return region, Place(np.asarray(offsets)[exists], width, lanes[exists])


@decodes("suld.b", "sust.b")
def _surface(d: Decoder) -> Run:
    rank, boundary = _RANKS[d.choose(_RANKS)], d.choose(("trap", "clamp", "zero"))
    (kind, count), loads, site = vector_shape(d), d.name == "suld", d.site
    handle, coordinates = _operands(d, int(loads), rank, "s32")
    width = TYPE_BITS[kind] // 8 * count
    move: Any = unpacker(d, kind, count) if loads else packer(d, 1, kind, count)

    def run(warp: Warp, r: Registers) -> None:
        region, place = _texels(warp, r[handle], [r[c] for c in coordinates], width, boundary)
        if loads:
            values = np.zeros(32, UNIT[width])
            if len(place.index):
                values[place.lanes] = memory.read(warp, site, region, place)
            move(r, values)
        elif len(place.index):
            warp.grid.progress += 1
            memory.write(warp, site, region, place, move(r)[place.lanes])

    return run
