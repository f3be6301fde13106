"""Shadow memory: for each cell, the stamp of its last write and of the reads since."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tilegen.sim.check.clocks import CLUSTER_MASK, CLUSTER_SHIFT, COLUMN_MASK
from tilegen.sim.lanes import Array
from tilegen.sim.memory import Place

WRITES, REPEATS = 0, 1
"""Rows: the last write, and the last unordered write of the value that was already there."""
_PAGE_BITS = 12
_DEFERRED_READS, _BATCH_RUNS = 20_000, 50_000
_READER = CLUSTER_MASK << CLUSTER_SHIFT | COLUMN_MASK & ~31


class Shadow:
    """Each reader (a warp or an engine) has a row. Cells shrink to the narrowest access seen."""

    def __init__(self, size: int, cell_bytes: int, rows: int = 8) -> None:
        self.cell_bytes, self.used = cell_bytes, 2
        self.stamps = np.zeros((rows, size // cell_bytes), np.int64)
        self.readers: dict[Hashable, int] = {}

    def runs(self, place: Place) -> tuple[Array, Array]:
        """The stamps as [row, run of `place.width` bytes, cell], and the runs of `place`."""
        return self._by_width(place.width), place.index

    def _by_width(self, width: int) -> Array:
        if width < self.cell_bytes:
            old, factor = self.stamps, self.cell_bytes // width
            self.stamps = np.zeros((len(old), old.shape[1] * factor), np.int64)
            self.stamps[: self.used] = old[: self.used].repeat(factor, 1)
            self.cell_bytes = width
        return self.stamps.reshape(len(self.stamps), -1, width // self.cell_bytes)

    def note_read(self, place: Place, reader: Hashable, stamps: Any) -> None:
        row = self.readers.get(reader)
        if row is None:
            row = self.readers[reader] = self.used
            if row == len(self.stamps):
                old, self.stamps = self.stamps, np.zeros((2 * row, self.stamps.shape[1]), np.int64)
                self.stamps[:row] = old
            self.used += 1
        self._by_width(place.width)[row][place.index] = stamps


class GlobalShadow(Shadow):
    """For arrays of any size: pages appear as they are touched, and two readers are kept.

    Reads of an array that nothing has written cannot race yet, so they wait in a list.
    """

    def __init__(self, size: int) -> None:
        super().__init__(1 << _PAGE_BITS, 16, 4)
        self.used, self.pages, self.written = 4, 1, False
        self.table = np.zeros((size >> _PAGE_BITS) + 1, np.int64)
        self.deferred: list[tuple[Callable[[], Place], Any]] = []

    def runs(self, place: Place) -> tuple[Array, Array]:
        numbers = place.offsets >> _PAGE_BITS
        starts = self.table.take(numbers)
        if np.count_nonzero(starts) < len(starts):
            self._add_pages(np.unique(numbers[starts == 0]))
            starts = self.table.take(numbers)
        offsets = starts | place.offsets & (1 << _PAGE_BITS) - 1
        return self._by_width(place.width), offsets >> place.width.bit_length() - 1

    def _add_pages(self, numbers: Array) -> None:
        self.table[numbers] = np.arange(self.pages, self.pages + len(numbers)) << _PAGE_BITS
        self.pages += len(numbers)
        old, cells = self.stamps, (self.pages << _PAGE_BITS) // self.cell_bytes
        if cells > old.shape[1]:
            self.stamps = np.zeros((len(old), 2 * cells), np.int64)
            for row, before in zip(self.stamps, old, strict=True):
                if before.any():  # An unused row then takes no memory.
                    row[: len(before)] = before

    def note_read(self, place: Place, reader: Hashable, stamps: Any) -> None:
        """Keeps the latest read, and the latest by another warp."""
        table, index = self.runs(place)
        latest = table[2].take(index, 0)
        if np.count_nonzero(latest):
            other = (latest ^ stamps) & _READER != 0
            table[3][index] = np.where(other, latest, table[3].take(index, 0))
        table[2][index] = stamps

    def defer_read(self, place: Callable[[], Place], stamps: Any) -> None:
        self.deferred.append((place, stamps))
        if len(self.deferred) > _DEFERRED_READS:
            self.catch_up()

    def catch_up(self) -> None:
        """Notes the deferred reads, many at a time."""
        batch: list[tuple[Place, Any]] = []
        size = 0
        for find, stamps in self.deferred:
            place = find()
            if batch and (place.width != batch[0][0].width or size > _BATCH_RUNS):
                self._note_reads(batch)
                batch, size = [], 0
            batch.append((place, stamps))
            size += len(place.index)
        if batch:
            self._note_reads(batch)
        self.deferred.clear()

    def _note_reads(self, reads: list[tuple[Place, Any]]) -> None:
        """As `note_read` on each in turn: where an index repeats, NumPy keeps the last value."""
        offsets = np.concatenate([place.offsets for place, _ in reads])
        stamps = np.concatenate(
            [np.full((len(p.index), 1), s) if isinstance(s, int) else s for p, s in reads]
        )
        place = Place(offsets, reads[0][0].width)
        self.note_read(place, None, stamps)
        table, index = self.runs(place)
        other = (table[2].take(index, 0)[:, 0] ^ stamps[:, 0]) & _READER != 0
        table[3][index[other]] = stamps[other]
