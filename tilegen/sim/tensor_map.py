"""Which bytes of global and shared memory a box of a tensor map covers (PTX ISA 5.5)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilegen.sim.lanes import UNIT, Array
from tilegen.sim.memory import FaultError, Place, Region

if TYPE_CHECKING:
    from tilegen.launch import TensorMap

# By CUtensorMapDataType. Types 13 to 15 are packed, and 14 and 15 are padded in shared memory.
_TYPES = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16", "f32", "f32", "f32")
_BITS = (8, 16, 32, 32, 64, 64, 16, 32, 64, 16, 32, 32, 32, 4, 4, 6)
_FIRST_PADDED = 14
SWIZZLE_BYTES = (0, 32, 64, 128, 128, 128, 128)
"""By CUtensorMapSwizzle."""


def swizzle(addresses: Array, mode: int) -> Any:
    """Applies a CUtensorMapSwizzle to whole shared addresses (PTX ISA 5.5.7)."""
    row = addresses >> 7
    if mode <= 3:
        return addresses ^ (row & (1 << mode) - 1) << 4
    if mode == 6:
        return addresses ^ (row & 1) << 6
    return addresses ^ (row & 3) << 5 ^ ((row & 1) << 3 if mode == 5 else 0)


class Window(NamedTuple):
    """The part of a box that lies inside the tensor."""

    view: Array
    """Its bytes in global memory, outermost dimension first, the last axis being one element."""
    part: tuple[slice, ...]
    """Where they belong in the box."""
    offset: int

    def place(self) -> Place:
        view = self.view
        if view.strides[-2] == view.shape[-1]:
            shape, strides = (*view.shape[:-2], view.shape[-2] * view.shape[-1]), view.strides[:-2]
        else:
            shape, strides = view.shape, view.strides[:-1]
        width = math.gcd(16, shape[-1], self.offset, *strides)
        offsets = np.arange(self.offset, self.offset + shape[-1], width)
        for extent, stride in zip(shape[-2::-1], strides[::-1], strict=True):
            offsets = np.add.outer(np.arange(extent) * stride, offsets)
        return Place(offsets.ravel(), width)


class TiledTensor:
    """A tensor map over its array. Packed types are counted here in bytes, not in values."""

    def __init__(self, tensor_map: TensorMap, region: Region) -> None:
        self.region = region
        code = int(tensor_map.data_type)
        self.bits, self.padded = _BITS[code], code >= _FIRST_PADDED
        self.type = _TYPES[code] if code < len(_TYPES) else f"b{self.bits}"
        self.element_bytes = max(self.bits // 8, 1)
        self.swizzle, self.interleaved = int(tensor_map.swizzle), bool(tensor_map.interleave)
        self.rank = len(tensor_map.global_dim)
        self.extents = [self._units(tensor_map.global_dim[0]), *tensor_map.global_dim[1:]]
        self.strides = [self.element_bytes, *tensor_map.global_strides]
        self.steps = list(tensor_map.element_strides)
        if not self.interleaved:
            self.steps[0] = 1
        box = [self._units(tensor_map.box_dim[0]), *tensor_map.box_dim[1:]]
        self.counts = [-(-extent // step) for extent, step in zip(box, self.steps, strict=True)]
        self.shape = (*self.counts[::-1], self.element_bytes)
        self.box_bytes = math.prod(self.shape)
        self.fill = np.zeros(self.element_bytes, np.uint8)
        if tensor_map.oob_fill:
            self.fill[:] = [*[0xFF] * (self.element_bytes - 1), 0x7F]
        self._lay_out_box()

    def _units(self, values: int) -> int:
        return values * self.bits // 8 if self.bits < 8 else values

    def _lay_out_box(self) -> None:
        row_bytes = self.counts[0] * self.element_bytes
        rows = self.box_bytes // row_bytes
        if self.padded:
            row_bytes = row_bytes * 8 // self.bits
        pitch = max(row_bytes, SWIZZLE_BYTES[self.swizzle])
        self.width = math.gcd(row_bytes, 8 if self.swizzle == 5 else 16)
        chunks = np.add.outer(np.arange(rows) * pitch, np.arange(0, row_bytes, self.width))
        self._chunks, self.shared_bytes = chunks.ravel(), rows * pitch
        self._places: dict[int, Place] = {}

    def shared_place(self, offset: int) -> Place:
        """Where the box lies when it starts at `offset` of the cluster's shared memory."""
        if offset not in self._places:
            self._places[offset] = Place(swizzle(self._chunks + offset, self.swizzle), self.width)
        return self._places[offset]

    def window(self, coordinates: Sequence[int], storing: bool) -> Window | None:
        """None if the whole box is out of bounds."""
        multiple = 128 if self.padded else 128 // self.bits
        if coordinates[0] % multiple and not self.interleaved:
            raise FaultError(
                f"the box starts at element {coordinates[0]} of its innermost dimension\n"
                f"It must start at a multiple of {'128 values' if self.padded else '16 bytes'}."
            )
        if storing and min(coordinates) < 0:
            raise FaultError(f"a tensor store may not start below zero, as at {list(coordinates)}")
        starts = [self._units(coordinates[0]), *coordinates[1:]]
        offset = last = self.region.first_element
        part, strides = [], []
        for start, extent, count, step, stride in zip(
            starts, self.extents, self.counts, self.steps, self.strides, strict=True
        ):
            low, high = max(-(start // step), 0), min(-((start - extent) // step), count)
            if low >= high:
                return None
            offset += (start + low * step) * stride
            last += (start + (high - 1) * step) * stride
            part.append(slice(low, high))
            strides.append(step * stride)
        self.region.require(offset, last + self.element_bytes)
        shape = (*(s.stop - s.start for s in part[::-1]), self.element_bytes)
        view = as_strided(self.region.data[offset:], shape, (*strides[::-1], 1))
        return Window(view, tuple(part[::-1]), offset)

    def gather(self, window: Window | None) -> Array:
        """The box's chunks, in the order of `shared_place`."""
        if window and window.view.shape == self.shape:
            box = window.view.copy()
        else:
            box = np.tile(self.fill, self.box_bytes // self.element_bytes).reshape(self.shape)
            if window:
                box[window.part] = window.view
        if self.padded:
            runs = box.reshape(-1, 2 * self.bits)
            box = np.pad(runs, ((0, 0), (0, 16 - 2 * self.bits)), constant_values=0xFF)
        return box.reshape(-1).view(UNIT[self.width])

    def inside(self, chunks: Array, window: Window) -> Array:
        """The bytes of a box read from shared memory that belong in `window`."""
        data = chunks.view(np.uint8)
        if self.padded:  # A store takes each value from a byte of its own (PTX ISA 5.5.1.1).
            bits = np.unpackbits(data[:, None], -1, bitorder="little")[:, : self.bits]
            data = np.packbits(bits.ravel(), bitorder="little")
        return data.reshape(self.shape)[window.part]
