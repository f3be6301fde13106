"""Which bytes of global and shared memory a box of a tensor map covers (PTX ISA 5.5)."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilegen.sim.lanes import UNIT, Array, common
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

    starts: Array
    """The offset of its first byte in global memory, for each cluster of a batch."""
    runs: Place
    """Its bytes from there on, in the box's order."""
    part: tuple[slice, ...]
    """Where they belong in the box, outermost dimension first."""

    def place(self) -> Place:
        return Place(np.add.outer(self.starts, self.runs.offsets).ravel(), self.runs.width)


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

    def _units(self, values: Any) -> Any:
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
        self._runs: dict[tuple[int, ...], Place] = {}

    def shared_place(self, offset: int) -> Place:
        """Where the box lies when it starts at `offset` of the cluster's shared memory."""
        if offset not in self._places:
            self._places[offset] = Place(swizzle(self._chunks + offset, self.swizzle), self.width)
        return self._places[offset]

    def overruns(self) -> bool:
        """Whether rows end inside one of the 16-byte units in which a store is clipped."""
        return not self.interleaved and self.extents[0] * self.element_bytes % 16 != 0

    def window(self, coordinates: Array, storing: bool) -> Window | None:
        """`coordinates` has a row for each cluster. None if the whole box is out of bounds."""
        self._check_start(coordinates, storing)
        starts, extents, steps = coordinates.copy(), np.array(self.extents), np.array(self.steps)
        starts[:, 0] = self._units(starts[:, 0])
        if storing and self.overruns():
            extents[0] += -extents[0] % (16 // self.element_bytes)
        low = np.maximum(-(starts // steps), 0)
        high = np.minimum(-((starts - extents) // steps), self.counts)
        inside = (low < high).all(1, keepdims=True)
        bounds = common((np.hstack([low, high]) * inside).ravel(), len(starts)).tolist()
        if not inside[0]:
            return None
        offsets = (starts + low * steps) @ self.strides + self.region.first_element
        part = [slice(a, b) for a, b in zip(bounds, bounds[self.rank :], strict=False)]
        alignment = math.gcd(16, *offsets.tolist())
        runs = self._runs_of(alignment, *(s.stop - s.start for s in part))
        end = int(offsets.max()) + runs.offsets.item(-1) + runs.width
        self.region.require(int(offsets.min()), end)
        return Window(offsets, runs, tuple(part[::-1]))

    def _check_start(self, coordinates: Array, storing: bool) -> None:
        multiple = 128 if self.padded else 128 // self.bits
        for start in coordinates.tolist():
            if start[0] % multiple and not self.interleaved:
                raise FaultError(
                    f"the box starts at element {start[0]} of its innermost dimension\nIt must "
                    f"start at a multiple of {'128 values' if self.padded else '16 bytes'}."
                )
            if storing and min(start) < 0:
                raise FaultError(f"a tensor store may not start below zero, as at {start}")

    def _runs_of(self, alignment: int, *counts: int) -> Place:
        """The widest runs that make up so many elements along each dimension."""
        if (alignment, *counts) not in self._runs:
            strides = [step * stride for step, stride in zip(self.steps, self.strides, strict=True)]
            outer, row_bytes = list(zip(counts, strides, strict=True)), self.element_bytes
            if strides[0] == row_bytes:
                row_bytes *= outer.pop(0)[0]
            width = math.gcd(alignment, row_bytes, *(stride for _, stride in outer))
            offsets = np.arange(0, row_bytes, width)
            for count, stride in outer:
                offsets = np.add.outer(np.arange(count) * stride, offsets)
            self._runs[alignment, *counts] = Place(offsets.ravel(), width)
        return self._runs[alignment, *counts]

    def gather(self, window: Window | None, batch: int) -> Array:
        """The box's chunks, in the order of `shared_place`."""
        box: Array = self.region.read(window.place()).view(np.uint8) if window else np.empty(0)
        if box.size < batch * self.box_bytes:
            inside, box = box, np.empty((batch, *self.shape), np.uint8)
            box.view(UNIT[self.element_bytes]).fill(self.fill.view(UNIT[self.element_bytes])[0])
            if window:
                part = box[:, *window.part]
                part[...] = inside.reshape(part.shape)
        if self.padded:
            runs = box.reshape(-1, 2 * self.bits)
            box = np.pad(runs, ((0, 0), (0, 16 - 2 * self.bits)), constant_values=0xFF)
        return box.reshape(-1).view(UNIT[self.width])

    def inside(self, chunks: Array, window: Window) -> Array:
        """The runs of a box read from shared memory that belong in `window`."""
        data = chunks.view(np.uint8)
        if self.padded:  # A store takes each value from a byte of its own (PTX ISA 5.5.1.1).
            bits = np.unpackbits(data[:, None], -1, bitorder="little")[:, : self.bits]
            data = np.packbits(bits.ravel(), bitorder="little")
        part: Array = data.reshape(-1, *self.shape)[:, *window.part]
        return part.ravel().view(UNIT[window.runs.width])
