"""Runs many clusters as one, since a NumPy call costs far more than a warp's 32 lanes.

The blocks of a tile kernel mostly take the same branches and use the same shared addresses. They
differ in their data and in where it comes from. A batch of such clusters needs one scheduler, one
set of barriers and one check of shared memory, with registers that are as many times as long.

A batch is a guess. Where its clusters part ways, its writes are undone, and those that agreed are
tried again together. After a fault or a wait for another cluster, the rest run one at a time, so
every fault is reported by a cluster that ran alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from tilegen.errors import KernelError
from tilegen.sim.check.checker import BacklogError
from tilegen.sim.grid import Grid
from tilegen.sim.lanes import Array, DivergenceError
from tilegen.sim.machine import Cluster
from tilegen.sim.memory import undo

_MOST_WARPS = 4096
_BATCH_BYTES = 256 << 20  # If every warp wrote every register; few do.
_TENSOR_MEMORY_BYTES = 256 << 10
_BREAK_EVEN = 32  # Clusters whose data cost about as much as steering their batch.
_WASTED_SHARE = 0.25  # Of the launch's work, after which guessing stops.


def _largest_batch(grid: Grid) -> int:
    program, options = grid.program, grid.options
    if not (options.lockstep and program.lockstep) or grid.launch.cooperative:
        return 1
    if options.completion == "shuffled":  # Each cluster is to meet another schedule.
        return 1
    warps = grid.warps_per_block * grid.cluster_size
    block_bytes = grid.shared_end + program.tensor_memory * _TENSOR_MEMORY_BYTES
    warp_bytes = 4 * sum(program.bits) + 32 * program.local_bytes
    fit = _BATCH_BYTES // (grid.cluster_size * block_bytes + warps * warp_bytes)
    return 1 << max(min(fit, _MOST_WARPS // warps), 1).bit_length() - 1


def _labels(keys: Array) -> Array:
    """A small number for each row, equal where the rows are."""
    return np.unique(keys.reshape(len(keys), -1), axis=0, return_inverse=True)[1].ravel()


class Lockstep:
    """Deals a grid's clusters into batches. `run` runs one, and tells whether it finished."""

    def __init__(self, grid: Grid, run: Callable[[Cluster], bool]) -> None:
        self.grid, self.run, self.size = grid, run, _largest_batch(grid)
        self.wasted = self.longest = 0.0
        """Instructions that were undone, and the most that one cluster is known to run."""

    def leftovers(self) -> Iterator[int]:
        """Runs the grid's clusters in batches, and yields those that must run alone."""
        while members := list(islice(self.grid.unstarted, self.size)):
            todo = [(np.array(members), -1)]
            while todo:
                group, parted_at = todo.pop()
                if self.size == 1 or len(group) == 1:
                    yield from group.tolist()
                elif len(group) > self.size:
                    todo += [(group[self.size :], parted_at), (group[: self.size], parted_at)]
                else:
                    todo += reversed(self._attempt(group, parted_at))

    def _attempt(self, members: Array, parted_at: int) -> list[tuple[Array, int]]:
        """Runs a batch, or gives the groups to try instead, each with the pc that parted it."""
        grid, record = self.grid, self.grid.record
        written, restore = len(grid.journal), record.checkpoint() if record else None
        undoable, grid.batched = grid.undoable, True
        grid.keep_journal(True)
        batch, groups = grid.start(members), [(members, parted_at)]
        warps, steps = batch.warps.copy(), grid.steps
        try:
            if self.run(batch):
                groups = []
            else:
                self.size = 1
        except DivergenceError as divergence:
            groups = [(part, divergence.pc) for part in self._part(members, divergence, parted_at)]
        except BacklogError:
            self.size = max(len(members) // 4, 1)
        except KernelError:
            # An endless loop is every cluster's, and takes too long to find twice.
            endless = any(warp.steps > grid.options.step_limit for warp in warps)
            if endless or (record and record.doubtful):
                raise
            self.size = 1
        spent = sum(warp.steps for warp in warps) if groups else (grid.steps - steps) / len(members)
        self.longest = max(self.longest, spent)
        if groups:
            undo(grid.journal, written)
            if restore:
                restore()
            batch.dissolve()
            grid.steps = steps
            self.wasted += spent * (1 + len(members) / _BREAK_EVEN)
            if self.wasted > _WASTED_SHARE * self.longest * max(grid.cluster_count, 16):
                self.size = 1
        if not undoable:
            grid.journal.clear()
            grid.keep_journal(False)
        return groups

    def _part(self, members: Array, divergence: DivergenceError, before: int) -> list[Array]:
        """Splits a batch that has diverged into the groups that are likely to stay together."""
        labels = np.arange(len(members)) if divergence.keys is None else _labels(divergence.keys)
        if divergence.pc == before:
            # A loop is shedding clusters trip by trip. Part them by the axes that set its length.
            axes = np.array(self.grid.block_position(members, 0)).T
            for axis in range(3):
                rest = axes * (np.arange(3) != axis)
                if _labels(np.column_stack([rest, labels])).max() == _labels(rest).max():
                    axes = rest
            if 2 * _labels(axes).max() < len(members):
                labels = _labels(axes)
        return [members[labels == label] for label in dict.fromkeys(labels.tolist())]
