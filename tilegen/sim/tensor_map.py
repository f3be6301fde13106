"""Which bytes of global and shared memory a tensor copy covers, in each mode (PTX ISA 5.5)."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tilegen.launch import IM2COL_BITS, TensorMap
from tilegen.sim.lanes import UNIT, Array, common
from tilegen.sim.memory import FaultError, Place, Region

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
    part: tuple[slice | Array, ...]
    """Where they belong in the box, outermost dimension first."""
    present: Array | None = None
    """If the box is a list of rows: which of each cluster's rows lie inside the tensor.

    `starts` then has an offset for each row. An absent row repeats one that is present, so that
    the clusters of a batch need not agree on which those are.
    """

    def size_bytes(self) -> int:
        """Over the whole batch."""
        rows = len(self.starts) if self.present is None else int(self.present.sum())
        return rows * len(self.runs.offsets) * self.runs.width

    def place(self) -> Place:
        return Place(np.add.outer(self.starts, self.runs.offsets).ravel(), self.runs.width)


class TiledTensor:
    """A tensor map over its array. Packed types are counted here in bytes, not in values."""

    def __init__(self, tensor_map: TensorMap, region: Region, box: Sequence[int] = ()) -> None:
        self.region, self.map = region, tensor_map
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
        box = box or [-(-n // s) for n, s in zip(tensor_map.box_dim, self.steps, strict=True)]
        self.counts = [self._units(box[0]), *box[1:]]
        self.shape = (*self.counts[::-1], self.element_bytes)
        self.box_bytes = math.prod(self.shape)
        self.fill = np.zeros(self.element_bytes, np.uint8)
        if tensor_map.oob_fill:
            self.fill[:] = [*[0xFF] * (self.element_bytes - 1), 0x7F]
        self._lay_out_box()

    def in_mode(self, mode: str) -> TiledTensor:
        """The map as an instruction of this mode sees it. Faults if the two do not go together."""
        if (mode == "im2col") != self.map.is_im2col:
            kind = "im2col" if self.map.is_im2col else "tiled"
            raise FaultError(f"a copy in {mode} mode cannot use a tensor map of the {kind} kind")
        return self if mode in ("tile", "im2col") else self._four_rows

    @cached_property
    def _four_rows(self) -> TiledTensor:
        if self.rank != 2 or self.counts[1] != 1:
            raise FaultError(
                f"the tensor map's box is {self.map.box_dim}\n"
                "gather4 and scatter4 take a map of rank 2 whose box is one row."
            )
        return FourRows(self.map, self.region, (self.map.box_dim[0], 4))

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
        if window and window.present is not None:
            box.reshape(batch, *self.shape)[~window.present] = self.fill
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


class RowList(TiledTensor):
    """A box whose rows each have coordinates of their own."""

    def rows_at(self, coordinates: Array) -> Array:
        """The rows' coordinates in dimensions 1 and up: [clusters, rows, rank - 1]."""
        raise NotImplementedError

    def locate_rows(self, coordinates: Array) -> tuple[Array, Array]:
        """For each cluster and row: its offset from the first element, and whether it exists."""
        rows = self.rows_at(coordinates)
        present = ((rows >= 0) & (rows < self.extents[1:])).all(-1)
        return rows @ self.strides[1:], np.asarray(present)

    def window(self, coordinates: Array, storing: bool) -> Window | None:
        self._check_start(coordinates, storing)
        offsets, present = self.locate_rows(coordinates)
        batch, column, length = len(coordinates), self._units(coordinates[:, 0]), self.extents[0]
        length += -length % (16 // self.element_bytes) * storing
        ends = np.clip(np.stack([-column, length - column], 1), 0, self.counts[0])
        low, high = common((ends * present.any(1, keepdims=True)).ravel(), batch).tolist()
        if low >= high:
            return None
        offsets += ((column + low) * self.element_bytes + self.region.first_element)[:, None]
        rows: Any = slice(None)
        if storing:
            rows = common(present.ravel(), batch).nonzero()[0]
            offsets, present = offsets[:, rows], present[:, rows]
            if not np.diff(np.sort(offsets)).all():
                raise FaultError("race on a row that one scatter names twice\nName each row once.")
        else:
            offsets = np.where(present, offsets, offsets[np.arange(batch), present.argmax(1), None])
        size = (high - low) * self.element_bytes
        width = math.gcd(16, size, int(np.bitwise_or.reduce(offsets, None)))
        self.region.require(int(offsets.min()), int(offsets.max()) + size)
        runs = Place(np.arange(0, size, width), width)
        return Window(offsets, runs, (rows, slice(low, high)), present)


class FourRows(RowList):
    """gather4 and scatter4, whose coordinates are a column and four rows (PTX ISA 5.5.3.4)."""

    def rows_at(self, coordinates: Array) -> Array:
        return coordinates[:, 1:, None]


class Im2colTensor(RowList):
    """Its coordinates are (c, w, ..., n) and then the filter's offsets (PTX ISA 5.5.4)."""

    def rows_at(self, coordinates: Array) -> Array:
        """The filter's base steps along W within the pixel box, and carries like an odometer."""
        corners = self.map.pixel_box_lower_corner, self.map.pixel_box_upper_corner
        moves, places = np.arange(self.counts[1])[None], []
        for dim, (lower, upper) in enumerate(zip(*corners, strict=True), 1):
            start, offset = coordinates[:, dim, None], coordinates[:, self.rank + dim - 1, None]
            last, step = self.extents[dim] - 1 + upper, self.steps[dim]
            if start.min() < lower or start.max() > last:
                at = start.min() if start.min() < lower else start.max()
                raise FaultError(
                    f"the filter's base is at {at} along {'WHD'[dim - 1]}\n"
                    f"It must be within the map's pixel box, from {lower} to {last}."
                )
            if offset.max() >> (bits := IM2COL_BITS[self.rank]):
                raise FaultError(f"the im2col offset {offset.max()} does not fit {bits} bits")
            beyond = moves - ((last - start) // step + 1)
            laps, along = np.divmod(beyond, (last - lower) // step + 1)
            places.append(offset + np.where(beyond < 0, start + moves * step, lower + along * step))
            moves = np.where(beyond < 0, 0, laps + 1)
        return np.stack([*places, coordinates[:, self.rank - 1, None] + moves], -1)


def tensor_of(tensor_map: TensorMap, region: Region) -> TiledTensor:
    if tensor_map.is_im2col:
        return Im2colTensor(tensor_map, region, tensor_map.box_dim)
    return TiledTensor(tensor_map, region)


def mode_of(modifiers: Container[str]) -> str:
    """The mode of a tensor copy: "tile", "im2col", "gather4" or "scatter4"."""
    named = (mode for mode in ("im2col", "tile::gather4", "tile::scatter4") if mode in modifiers)
    return next(named, "tile").removeprefix("tile::")
