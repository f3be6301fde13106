"""Vector clocks, which say what is known to have happened before a point in a thread.

A clock has a *column* for each thread, and one for each stream of asynchronous operations that
complete together or in order. Every access gets a *stamp*: one integer that packs the time, the
cluster, whether the access is strong, and the column. The access happens before a thread's next
instruction if that thread's clock holds the stamp, or a later one, in the stamp's column.

One clock serves every cluster of a batch, so only the stamps in global memory name their cluster.
"""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilegen.sim.lanes import Array

if TYPE_CHECKING:
    from tilegen.sim.decode import Instruction
    from tilegen.sim.machine import Warp

COLUMN_MASK = (1 << 15) - 1
STRONG = 1 << 15
"""Marks an atomic, volatile, relaxed, acquire or release access."""
CLUSTER_SHIFT, CLUSTER_BITS = 16, 18
CLUSTER_FIELD = (1 << CLUSTER_BITS) - 1 << CLUSTER_SHIFT
TIME_SHIFT = CLUSTER_SHIFT + CLUSTER_BITS

# A clock's rows. Each of the first three knows at most what the one before it knows.
HAPPENED = 0  # It has run, so what it read may be overwritten.
RELEASED = 1  # What it wrote is one acquiring fence away.
VISIBLE = 2  # What it wrote may be read.
ORDERED = slice(HAPPENED, VISIBLE + 1)
# The others know only of what has also passed a kind of fence.
FENCED_BY_WRITER = 3  # fence.proxy.async in the thread that wrote
FENCED = 4  # fence.proxy.async anywhere on the way
TCGEN05_FENCED = 5  # tcgen05.fence::before_thread_sync, or a commit
GLOBAL_FENCED = 6  # fence.proxy.async for global memory, anywhere on the way
ROWS = 7


def pair(observer: Any, author: Any) -> Any:
    """One key for two clusters' fields, or for arrays of them."""
    return observer << CLUSTER_BITS | author


class Foreign(dict[int, Array]):
    """What is known of other clusters: one row of their clocks, by `pair`. Never changed."""

    @cached_property
    def _table(self) -> tuple[Array, Array]:
        keys = sorted(self)
        return np.array(keys), np.array([self[key] for key in keys])

    def latest(self, pairs: Array, columns: Array) -> Array:
        keys, rows = self._table
        at = np.minimum(keys.searchsorted(pairs), len(keys) - 1)
        return np.where(keys[at] == pairs, rows[at, columns], 0)

    def join(self, other: Foreign) -> Foreign:
        if not self or not other or self is other:
            return self or other
        both = Foreign(self | other)
        for key in self.keys() & other.keys():
            if self[key] is not other[key]:
                both[key] = np.maximum(self[key], other[key])
        return both


NOBODY = Foreign()


class Clock(NamedTuple):
    """An immutable vector clock: `rows` has a stamp for each of the levels above and each column.

    `foreign` has the `ORDERED` rows of other clusters.
    """

    rows: Array
    foreign: tuple[Foreign, ...] = (NOBODY,) * 3

    def including(self, stamp: int) -> Clock:
        rows, column = self.rows.copy(), stamp & COLUMN_MASK
        rows[ORDERED, column] = max(rows.item(HAPPENED, column), stamp | STRONG)
        return Clock(rows, self.foreign)

    def without(self, row: int, threads: int) -> Clock:
        """With nothing from `row` to VISIBLE of the first `threads` columns, or of clusters."""
        rows = self.rows.copy()
        rows[row : VISIBLE + 1, :threads] = 0
        return Clock(rows, self.foreign[:row] + (NOBODY,) * (3 - row))


def join(a: Clock | None, b: Clock) -> Clock:
    if a is None or a is b:
        return b
    foreign = (
        a.foreign if a.foreign is b.foreign else tuple(map(Foreign.join, a.foreign, b.foreign))
    )
    return Clock(np.maximum(a.rows, b.rows), foreign)


class Ticket(NamedTuple):
    """An asynchronous operation: its stamp, and what its issuer knew."""

    warp: Warp
    site: Instruction
    stamp: int
    clock: Clock

    def completion(self) -> Clock:
        """What becomes known to whoever sees the operation complete."""
        return self.clock.including(self.stamp)
