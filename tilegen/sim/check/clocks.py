"""Vector clocks.

A stamp packs a time, a cluster, a flag and a column. A column is a thread, or a stream of
asynchronous operations that complete together or in order. A clock holds, for each column, the
latest stamp that is known to have happened before.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tilegen.sim.lanes import Array

if TYPE_CHECKING:
    from tilegen.sim.decode import Instruction
    from tilegen.sim.machine import Warp

COLUMN_MASK = (1 << 15) - 1
STRONG = 1 << 15
"""Marks an atomic, volatile, relaxed, acquire or release access."""
CLUSTER_SHIFT, CLUSTER_MASK = 16, (1 << 18) - 1
TIME_SHIFT = 34

# A clock's rows. Beyond HAPPENED, each knows only of what has also passed a kind of fence.
HAPPENED = 0
FENCED_BY_WRITER = 1  # fence.proxy.async in the thread that wrote
FENCED = 2  # fence.proxy.async anywhere on the way
TCGEN05_FENCED = 3  # tcgen05.fence::before_thread_sync, or a commit
GLOBAL_FENCED = 4  # fence.proxy.async for global memory, anywhere on the way
ROWS = 5


class Clock(NamedTuple):
    """Never changed once made. `foreign` has the HAPPENED rows of other clusters."""

    rows: Array
    foreign: dict[int, Array]

    def including(self, stamp: int, row: int = HAPPENED) -> Clock:
        rows, column = self.rows.copy(), stamp & COLUMN_MASK
        rows[row, column] = max(rows.item(row, column), stamp | STRONG)
        return Clock(rows, self.foreign)


def join(a: Clock | None, b: Clock) -> Clock:
    if a is None or a is b:
        return b
    return Clock(np.maximum(a.rows, b.rows), join_foreign(a.foreign, b.foreign))


def join_foreign(a: dict[int, Array], b: dict[int, Array]) -> dict[int, Array]:
    if not a or not b or a is b:
        return a or b
    both = a | b
    for cluster in a.keys() & b.keys():
        if a[cluster] is not b[cluster]:
            both[cluster] = np.maximum(a[cluster], b[cluster])
    return both


class Ticket(NamedTuple):
    """An asynchronous operation: its stamp, and what its issuer knew."""

    warp: Warp
    site: Instruction
    stamp: int
    clock: Clock

    def completion(self) -> Clock:
        """What becomes known to whoever sees the operation complete."""
        return self.clock.including(self.stamp)
