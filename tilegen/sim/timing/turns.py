"""Barriers in the tracer, for warps that steer each other through shared memory or a vote.

Other kernels' warps are traced with no regard to each other. Copies and MMAs take no time here, so
only arrivals are counted, and the answers of cluster launch control.

Most barriers guard tiles of operands, which the tracer never reads. So a warp runs a loop that
passes no known value to other warps without waiting, and the barriers used there are *dropped*:
nobody waits at them again. If one of them turns out to matter, the launch is traced anew.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tilegen.sim.lanes import Array
from tilegen.sim.memory import RANK_SHIFT
from tilegen.sim.timing.spaces import Spaces
from tilegen.sim.timing.values import pack, squeeze, unpack

#: The events at which a warp may have to wait.
WAITS = ("wait", "sync", "cluster wait")
#: The events that count as no arrival here.
UNCOUNTED = ("load", "store", "send", "multiply")
#: A block has so many named barriers. The next number stands for its cluster's barrier.
_NAMED = 16
_NOT_ARRIVED = -1
_ANSWER_BYTES = 16


class Turns:
    def __init__(self, spaces: Spaces, cancels: bool) -> None:
        self.spaces, self.grid, self.cancels = spaces, spaces.grid, cancels
        blocks = spaces.shape[0] * self.grid.cluster_size
        #: Of the mbarriers, by their place in shared memory.
        self.counts, self.arrivals = np.zeros((2, blocks * spaces.pitch // 8), np.int32)
        #: Of the named barriers and the cluster's, and for each warp, the phase that it arrived in.
        self.phases, self.gathered = np.zeros((2, blocks * (_NAMED + 1)), np.int32)
        #: The threads that have voted no and yes at each, in its even phase and its odd one.
        self.votes = np.zeros((len(self.phases), 2, 2), np.uint32)
        self.tickets = {kind: np.full(spaces.shape[:2], _NOT_ARRIVED) for kind in WAITS[1:]}
        self._named: dict[object, tuple[Array, Array]] = {}
        #: The barriers of a block that have been dropped: its mbarriers, and then the others.
        self._dropped = np.zeros(spaces.pitch // 8 + _NAMED + 1, bool)
        self.has_dropped = False
        #: Grows with all that may end a wait.
        self.changes = 0

    def _in_block(self, kind: str, operands: list[Array]) -> Any:
        """The place of an event's barrier in `_dropped`."""
        mbarriers = self.spaces.pitch // 8
        if kind in ("sync", "signal"):
            return mbarriers + operands[0] % _NAMED
        if not operands:
            return np.full((1, 1, 1), mbarriers + _NAMED)
        return operands[0] % (1 << RANK_SHIFT) // 8 % mbarriers

    def drop(self, kind: str, operands: list[Array]) -> None:
        """Some lanes run an event that is not noted."""
        if kind not in UNCOUNTED:
            self._dropped[self._in_block(kind, operands)] = self.has_dropped = True
            self.changes += 1

    def dropped(self, kind: str, operands: list[Array]) -> Any:
        """The lanes whose barrier has been dropped."""
        return pack(self._dropped[self._in_block(kind, operands)])

    def _mbarrier(self, address: Array) -> Any:
        return self.spaces.shared_offsets(address) // 8 % len(self.counts)

    def _add(self, address: Array, amount: Array, mask: Array, target: Array) -> None:
        if target is self.arrivals and address.shape[2] == amount.shape[2] == 1:
            index, total = np.broadcast_arrays(
                self._mbarrier(address)[..., 0], amount[..., 0] * np.bitwise_count(mask)
            )
            np.add.at(target, index.ravel(), total.ravel().astype(np.int32))
            return
        index, amount, chosen = np.broadcast_arrays(self._mbarrier(address), amount, unpack(mask))
        if target is self.counts:
            self.counts[index[chosen]] = self.arrivals[index[chosen]] = 0
        np.add.at(target, index[chosen], amount[chosen])

    def _barrier(self, operands: list[Array]) -> tuple[Array, Array]:
        """For each warp: the index of its named barrier or its cluster's, and that one's warps."""
        key = tuple((operand.shape, operand.tobytes()) for operand in operands[:2])
        if key not in self._named:
            self._named[key] = self._find_barrier(operands)
        return self._named[key]

    def _find_barrier(self, operands: list[Array]) -> tuple[Array, Array]:
        grid, shape = self.grid, self.spaces.shape[:2]
        first = self.spaces.cluster[..., 0] * grid.cluster_size
        if operands:
            number, threads = (operand[..., 0] for operand in operands[:2])
            index = (first + self.spaces.rank[..., 0]) * (_NAMED + 1) + number % _NAMED
            warps = np.where(threads, threads // 32, grid.warps_per_block)
        else:
            index, warps = first * (_NAMED + 1) + _NAMED, np.array(shape[1])
        return np.broadcast_to(index, shape), np.broadcast_to(warps, shape)

    def _arrive(self, operands: list[Array], mask: Array, tickets: Array | None) -> None:
        mask = np.broadcast_to(mask, self.spaces.shape[:2])
        if not mask.any():
            return
        self.changes += 1
        index, warps = (part[mask != 0] for part in self._barrier(operands))
        if tickets is not None:
            tickets[mask != 0] = self.phases[index]
        for vote in operands[2:]:
            ayes, first = pack(vote != 0), index[self.gathered[index] == 0]
            self.votes[first, self.phases[first] & 1] = 0
            counts = np.bitwise_count(np.stack([mask & ~ayes, mask & ayes], 2))[mask != 0]
            np.add.at(self.votes, (index, self.phases[index] & 1), counts)
        np.add.at(self.gathered, index, 1)
        self.phases[index] += self.gathered[index] // np.maximum(warps, 1)
        self.gathered[index] %= np.maximum(warps, 1)

    def tally(self, opcode: str, operands: list[Array]) -> Array:
        """The result of a `bar.red` that has just been passed."""
        index = self._barrier(operands)[0]
        noes, ayes = np.split(self.votes[index, ~self.phases[index] & 1], 2, 2)
        return squeeze(noes == 0 if ".and" in opcode else ayes > 0 if ".or" in opcode else ayes)

    def note(self, kind: str, operands: list[Array], mask: Array) -> None:
        """Some lanes run an event."""
        if kind in UNCOUNTED or (
            self.has_dropped and self._dropped[self._in_block(kind, operands)].all()
        ):
            return
        self.changes += 1
        chosen = np.broadcast_to(mask != 0, self.spaces.shape[:2])
        if kind in ("init", "arrive", "arrive after copies"):
            self._add(
                operands[0], operands[1], mask, self.counts if kind == "init" else self.arrivals
            )
            if self.cancels and kind == "arrive":  # It counts once the answer has been sent.
                # Bytes that are expected with no arrival are a copy's, however few they are.
                asks = (operands[2] == _ANSWER_BYTES) & (operands[1] != 0)
                self._add(operands[0], -1 * asks, mask, self.arrivals)
        elif kind in ("commit", "cancel"):
            address, ranks = operands[:2]
            self._add(address, ranks == 0, mask, self.arrivals)
            for rank in range(self.grid.cluster_size):
                there = address % (1 << RANK_SHIFT) | rank << RANK_SHIFT
                self._add(there, ranks >> rank & 1, mask, self.arrivals)
        elif kind in ("signal", "cluster arrive"):
            self._arrive(operands, mask, None if operands else self.tickets["cluster wait"])
        elif kind in self.tickets:
            # A barrier that never filled, because some warps have ended, is over all the same.
            index, tickets = self._barrier(operands)[0], self.tickets[kind]
            unfilled = index[chosen & (tickets == self.phases[index])]
            self.phases[unfilled] += 1
            self.gathered[unfilled], tickets[chosen] = 0, _NOT_ARRIVED

    def passing(self, kind: str, operands: list[Array], mask: Array) -> Any:
        """Those lanes of a mask that need not wait at one of `WAITS`."""
        if kind == "wait":
            index = self._mbarrier(operands[0])
            return mask & pack(
                self.arrivals[index] // np.maximum(self.counts[index], 1) & 1 != operands[1]
            )
        tickets = self.tickets[kind]
        if kind == "sync":
            self._arrive(operands, mask * (tickets == _NOT_ARRIVED), tickets)
        return mask * (self.phases[self._barrier(operands)[0]] != tickets)
