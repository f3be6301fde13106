"""Shadow memory: for each cell, the stamp of its last write and of the reads since."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tilegen.sim.check.clocks import CLUSTER_FIELD, COLUMN_MASK
from tilegen.sim.lanes import Array
from tilegen.sim.memory import Place

WRITES, REPEATS = 0, 1
"""Rows: the last write; and an unordered write of the same value, or a rival of the last atomic."""
_LATEST, _OTHER_WARP, _OTHER_CLUSTER = 2, 3, 4
_PAGE_BITS = 12
_DEFERRED_RUNS, _RUNS_AT_ONCE = 4_000_000, 50_000
_RUNS_A_READ = 100  # What the rest of a deferred read weighs.
_WARP = CLUSTER_FIELD | COLUMN_MASK & ~31


class Shadow:
    """A table of stamps, with a column for each cell: two rows of writes, and one for each reader.

    A reader is a warp or a copy engine. Cells shrink to the narrowest access seen so far.
    """

    def __init__(self, size: int, cell_bytes: int, rows: int = 8) -> None:
        self.cell_bytes, self.used = cell_bytes, 2
        self.stamps = np.zeros((rows, size // cell_bytes), np.int64)
        self.readers: dict[Hashable, int] = {}
        self.contended = False
        """Whether any atomic has a rival."""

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
    """For arrays of any size: pages appear as they are touched, and three readers are kept.

    Reads of an array that nothing has written cannot race yet, so they wait in a list.
    """

    def __init__(self, size: int) -> None:
        super().__init__(1 << _PAGE_BITS, 16, _OTHER_CLUSTER + 1)
        self.pages, self.written, self.backlog = 1, False, 0
        self.table = np.zeros((size >> _PAGE_BITS) + 1, np.int64)
        self.deferred: list[Callable[[], tuple[Place, Any]]] = []

    def runs(self, place: Place) -> tuple[Array, Array]:
        numbers = place.offsets >> _PAGE_BITS
        starts = self.table.take(numbers)
        if np.count_nonzero(starts) < len(starts):
            new = numbers[starts == 0]
            self._add_pages(np.unique(new[np.diff(new, prepend=-1) != 0]))
            starts = self.table.take(numbers)
        offsets = starts | place.offsets & (1 << _PAGE_BITS) - 1
        return self._by_width(place.width), offsets >> place.width.bit_length() - 1

    def _add_pages(self, numbers: Array) -> None:
        self.table[numbers] = np.arange(self.pages, self.pages + len(numbers)) << _PAGE_BITS
        self.pages += len(numbers)
        old, cells = self.stamps, (self.pages << _PAGE_BITS) // self.cell_bytes
        if cells > old.shape[1]:
            self.stamps = np.zeros((len(old), 2 * cells), np.int64)
            self.stamps[: self.used, : old.shape[1]] = old[: self.used]

    def note_read(self, place: Place, reader: Hashable, stamps: Any) -> None:
        """Keeps the latest read, and the latest by another warp and by another cluster.

        Where a run repeats, NumPy keeps the last stamp, and the others count as earlier.
        """
        table, index = self.runs(place)
        before = table[_LATEST].take(index, 0) if self.used > _LATEST else None
        table[_LATEST][index], self.used = stamps, max(self.used, _LATEST + 1)
        several = not isinstance(stamps, int) and (stamps.item(0) ^ stamps.item(-1)) & _WARP
        earlier = [before] if before is not None and np.count_nonzero(before) else []
        if not (earlier or several or reader is None):
            return
        latest = table[_LATEST].take(index, 0)
        for other in (*earlier, np.broadcast_to(stamps, latest.shape)):
            apart = np.where(other, (other ^ latest) & _WARP, 0)
            if np.count_nonzero(apart):
                runs, cells = apart.nonzero()
                rows = _OTHER_WARP + (apart[runs, cells] > COLUMN_MASK)
                table[rows, index[runs], cells], self.used = other[runs, cells], len(table)

    def defer_read(self, read: Callable[[], tuple[Place, Any]], runs: int) -> None:
        """`read` gives the place and the stamps, and holds on to so many runs."""
        self.deferred.append(read)
        self.backlog += runs + _RUNS_A_READ
        if self.backlog > _DEFERRED_RUNS:
            self.catch_up()

    def catch_up(self) -> None:
        """Notes the deferred reads, many at a time."""
        reads: list[tuple[Place, Any]] = []
        size = 0
        for place, stamps in (read() for read in self.deferred):
            if reads and (place.width != reads[0][0].width or size > _RUNS_AT_ONCE):
                self._note_reads(reads)
                reads, size = [], 0
            reads.append((place, stamps))
            size += len(place.index)
        if reads:
            self._note_reads(reads)
        self.deferred, self.backlog = [], 0

    def _note_reads(self, reads: list[tuple[Place, Any]]) -> None:
        offsets = np.concatenate([place.offsets for place, _ in reads])
        stamps = np.concatenate([np.broadcast_to(s, (len(p.index), 1)) for p, s in reads])
        self.note_read(Place(offsets, reads[0][0].width), None, stamps)
