"""Checks the two shortcuts that keep long loops cheap where warps steer each other.

Floats that are stored in shared memory are taken to steer nothing, so those stores are *ignored*.
And a loop that tells other warps nothing *drops* its barriers (see `turns`). If a load that steers
depends on either, the launch is traced again with no shortcuts.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from tilegen.sim.decode import Instruction
from tilegen.sim.isa.load_store import vector_shape
from tilegen.sim.lanes import Array
from tilegen.sim.memory import RANK_SHIFT, WINDOW_BITS, WINDOWS
from tilegen.sim.parser import TYPE_BITS
from tilegen.sim.timing.spaces import Spaces, generic
from tilegen.sim.timing.values import Compute, Values, unpack

#: A warp that reads so often without waiting, while nobody tells it anything, may never stop.
_MOST_EARLY_READS = 16


class ShortcutError(Exception):
    """Warps steer each other by a store or a barrier that the tracer has left out."""


class Shortcuts:
    def __init__(self, spaces: Spaces) -> None:
        self.spaces = spaces
        #: The waits that some warp has gone past, because their barrier was dropped.
        self.passed: set[Instruction] = set()
        #: Each load's runs after such a wait, since a warp last told the others something.
        self.early_reads: Counter[Instruction] = Counter()
        #: The bytes of a block's shared memory that ignored stores write, and that are read after
        #: such a wait. It is harmless to read those too early if no known value is ever put there.
        self._ignored, self._unordered = np.zeros((2, max(spaces.pitch, 1)), bool)

    def _bytes(self, site: Instruction, operand: int) -> Callable[[Values, Array], Array]:
        """Finds those of a block's shared memory that an access touches, in any cluster."""
        d = self.spaces.flow.decoder(site)
        pointer, (kind, count) = d.pointer(operand, d.space()), vector_shape(d)
        within = np.arange(count * TYPE_BITS[kind] // 8)

        def find(values: Values, mask: Array) -> Any:
            address = generic(values, pointer)
            if len(address) == 1:
                mask = np.bitwise_or.reduce(mask, 0, keepdims=True)
            address, chosen = np.broadcast_arrays(address, unpack(mask))
            starts = np.unique(address[chosen & (address >> WINDOW_BITS == WINDOWS["shared"])])
            return np.add.outer(starts % (1 << RANK_SHIFT), within).ravel() % len(self._ignored)

        return find

    def ignore(self, store: Instruction) -> Compute:
        find = self._bytes(store, 0)
        return lambda values, mask: self._ignored.put(find(values, mask), True)

    def watch(self, load: Instruction, waits: set[Instruction]) -> Compute:
        """For a load that steers, and the waits that come last before it."""
        find = self._bytes(load, 1)

        def run(values: Values, mask: Array) -> None:
            is_unordered = not self.passed.isdisjoint(waits)
            if is_unordered or self._ignored.any():
                read = find(values, mask)
                self.early_reads[load] += is_unordered
                if self._ignored[read].any() or self.early_reads[load] > _MOST_EARLY_READS:
                    raise ShortcutError
                if is_unordered:
                    self._unordered[read] = True
                    self.check()

        return run

    def check(self) -> None:
        """Raises if a known value lies where a warp has read without waiting."""
        shared = self.spaces.own.get(WINDOWS["shared"])
        if shared and len(read := np.flatnonzero(self._unordered)):
            blocks = shared.data[: shared.end].reshape(-1, self.spaces.pitch)
            if blocks[:, read].any():
                raise ShortcutError
