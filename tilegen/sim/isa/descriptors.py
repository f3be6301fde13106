"""Reads matrices from shared memory through descriptors (PTX ISA 9.7.15.5.1 and 9.7.16.4.1)."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from tilegen.sim import numbers
from tilegen.sim.lanes import Array
from tilegen.sim.machine import Block
from tilegen.sim.memory import FaultError, Place, SharedRegion
from tilegen.sim.tensor_map import SWIZZLE_BYTES, swizzle

# From bits 61 to 63 of a descriptor to the tensor map's number for the same swizzle.
_SWIZZLES = {0: 0, 1: 4, 2: 3, 4: 2, 6: 1}
_ATOM_32B = 4


class SharedMatrix(NamedTuple):
    """The 16-byte chunks of an operand, in the order of its major dimension."""

    place: Place
    rows: int
    element_bytes: int
    mn_major: bool
    row_bytes: int

    def _rows(self, region: SharedRegion, convert: Callable[[Array], Array]) -> Array:
        data = convert(region.read(self.place).view(f"u{self.element_bytes}"))
        if not self.mn_major:
            return data.reshape(region.batch, self.rows, -1)
        depth = self.row_bytes // self.element_bytes
        return data.reshape(region.batch, depth, -1)[..., : self.rows].mT

    def read(self, region: SharedRegion) -> Array:
        """Its bytes in each cluster, with a row for each index of M or N."""
        return self._rows(region, np.asarray).copy().view(np.uint8)

    def values(self, region: SharedRegion, kind: str) -> Array:
        """The same as numbers, for elements of whole bytes."""
        return self._rows(region, partial(numbers.decode, kind))


@lru_cache(maxsize=1024)
def _addresses(descriptor: int, rows: int, row_bytes: int, size: int, mn_major: bool) -> Array:
    start, leading, stride = ((descriptor >> at & 0x3FFF) << 4 for at in (0, 16, 32))
    mode = _SWIZZLES.get(descriptor >> 61)
    if mode is None or (mode == _ATOM_32B) != (mn_major and size == 4):
        raise FaultError(
            f"the matrix descriptor {descriptor:#018x} has swizzle code {descriptor >> 61}\n"
            "The codes are 0, 2, 4 and 6, and 1 for MN-major 32-bit elements, which need it."
        )
    width = SWIZZLE_BYTES[mode]
    if not mn_major and width and row_bytes > max(width - start % width, 32):
        raise FaultError(
            f"the matrix descriptor {descriptor:#018x} reads past a row of its swizzle\n"
            f"The {row_bytes} bytes along K must lie in one row of {width}."
        )
    if not mn_major:
        x, byte = np.ogrid[:rows, 0:row_bytes:16]
        inner = x % 8 * width + byte if width else x % 8 * 16 + byte // 16 * leading
        offsets = inner + x // 8 * stride
    else:
        k, byte = np.ogrid[: row_bytes // size, 0 : rows * size : 16]
        group = 4 if mode == _ATOM_32B else 8
        if width:
            offsets = byte % width + byte // width * leading + k % group * width
            offsets = offsets + k // group * stride
        else:
            offsets = byte // 16 * stride + k % 8 * 16 + k // 8 * leading
    base = (descriptor >> 49 & 7) << 7  # The row at which the swizzle's pattern starts.
    return np.asarray(swizzle(np.ravel(start + offsets) - base, mode) + base)


class _Matrices(dict[object, SharedMatrix]):
    """A launch's cache for `shared_matrix`."""


def shared_matrix(
    block: Block,
    descriptor: int,
    rows: int,
    element_bytes: int = 1,
    mn_major: bool = False,
    row_bytes: int = 32,
) -> SharedMatrix:
    """The operand with `rows` indices of M or N that a descriptor names in one block."""
    cache, region, rank = block.cluster.grid.state(_Matrices), block.cluster.shared, block.rank
    key = rank, descriptor, rows, element_bytes, mn_major, row_bytes
    if key not in cache:
        addresses = _addresses(descriptor, rows, row_bytes, element_bytes, mn_major)
        low, high = int(addresses.min()), int(addresses.max())
        if low < region.start or high + 16 > region.end:
            raise FaultError(
                f"stray access: the matrix descriptor {descriptor:#018x} reaches shared addresses "
                f"{low} to {high + 16}\nThe block has {region.start} to {region.end}. "
                "Check its start, its strides and the instruction's shape."
            )
        place = Place(addresses + rank * region.pitch, 16)
        cache[key] = SharedMatrix(place, rows, element_bytes, mn_major, row_bytes)
    return cache[key]
