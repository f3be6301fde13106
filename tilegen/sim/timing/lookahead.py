"""Lets the tracer skip the trips of a loop that repeat, and finds the trace that it would have.

A *window* is the few trips after which a loop's events come round again. The guess is that each
register then has grown by a fixed stride. So the registers get one more axis, with an entry for
this window and for each of many later ones, and all are computed as the tracer runs this one. That
checks the guess. A cluster repeats the window for as long as its branches, guards and events'
operands are the same as now, and each window ends with the registers that the next began with.
"""

from __future__ import annotations

from collections import deque
from itertools import pairwise
from typing import Any

import numpy as np

from tilegen.sim.lanes import Array
from tilegen.sim.timing.flow import Block
from tilegen.sim.timing.trace import Repeat, Trace
from tilegen.sim.timing.values import Values, pack, squeeze

#: A loop is watched for so many trips at least, and a window has so many at most.
_WATCHED_TRIPS, _LONGEST_WINDOW = 8, 32
#: How many windows are tried at first, and the most elements that a register may then have.
_FIRST_COUNT, _MOST_ELEMENTS = 32, 1 << 18


class Loop:
    """What is known of one loop, from all the times that it has been entered."""

    def __init__(self, head: Block, live: set[int], written: set[int]) -> None:
        self.head, self.written, self.carried = head, written, written & live
        #: The trips of a window, or 0 if that is unknown, and what each register grows by in one.
        self.trips = 0
        self.strides: Values = {}
        self.count = _FIRST_COUNT
        #: The trips to watch for a window, which double when none is found, and those left to go.
        self._patience = self._pause = _WATCHED_TRIPS
        #: At the start of the latest trips: the trace's length, and the carried registers.
        self._history: deque[tuple[int, Values]] = deque(maxlen=2 * _LONGEST_WINDOW + 1)

    def enter(self) -> None:
        """A first trip often differs from the others, as where it clears an accumulator."""
        self.pause(1 if self.trips else self._patience)

    def pause(self, trips: int) -> None:
        self._pause = trips
        self._history.clear()

    def give_up(self) -> None:
        self.trips, self._patience = 0, 2 * self._patience
        self.pause(self._patience)

    def has_skipped(self, most: int, count: int) -> None:
        """Some cluster has taken a window `most` times, of `count` that were tried."""
        self._patience, self.count = _WATCHED_TRIPS, max(self.count, most + most // 4)
        self.pause(0 if most == count else 2 * self.trips)

    def look_ahead(self, trace: Trace, mask: Array, values: Values) -> Window | None:
        """Called at the start of a trip. It opens a window there if that may pay."""
        if self._history and trace.repeats and trace.repeats[-1].start >= self._history[-1][0]:
            self.give_up()  # A loop inside it is skipped already.
        self._history.append((len(trace.order), {slot: values[slot] for slot in self.carried}))
        self._pause -= 1
        if self._pause >= 0:
            return None
        widest = max([len(trace.clusters), *(values[slot].size for slot in self.written)])
        count = min(self.count, _MOST_ELEMENTS // widest)
        if count < 2 or not (self.trips or self._find_window(trace)):
            self.give_up()
            return None
        return Window(self, count, trace, mask, values)

    def _find_window(self, trace: Trace) -> bool:
        starts, registers = zip(*self._history, strict=True)
        patterns = [
            [
                (step.block, *(id(value) for *_, operands in step.events for value in operands))
                for step in map(trace.steps.__getitem__, trace.order[start:stop])
            ]
            for start, stop in pairwise(starts)
        ]
        for trips in range(1, len(patterns) // 2 + 1):
            latest = patterns[-max(2 * trips, _WATCHED_TRIPS - 1) :]
            if latest[trips:] == latest[:-trips]:
                strides = _strides(*registers[-2 * trips - 1 :: trips])
                if strides is not None:
                    self.trips, self.strides = trips, strides
                    return True
        return False


def _strides(first: Values, second: Values, third: Values) -> Values | None:
    """Those that are not zero, if every register has grown as much the second time as the first."""
    strides = {}
    for slot, value in third.items():
        if (value != second[slot]).any():
            if value.dtype.kind != "u":
                return None
            strides[slot] = squeeze(value - second[slot])
            if (second[slot] - first[slot] != strides[slot]).any():
                return None
    return strides


class Window:
    """The present window of a loop and the next ones, `count` in all."""

    def __init__(self, loop: Loop, count: int, trace: Trace, mask: Array, values: Values) -> None:
        self.loop, self.count, self._mask = loop, count, mask
        self._start, self._trips_left = len(trace.order), loop.trips
        #: For each window and cluster, whether it is known to differ from the present one.
        self._differs = np.zeros((count, len(trace.clusters)), bool)
        self._guessed = {slot: values[slot] for slot in loop.carried}
        ahead = np.arange(count + 1).reshape(-1, 1, 1, 1)
        for slot, stride in loop.strides.items():
            grown = values[slot] + ahead.astype(stride.dtype) * stride
            values[slot], self._guessed[slot] = grown[:-1], grown[1:]

    def ends_now(self) -> bool:
        """Called at the end of each trip."""
        self._trips_left -= 1
        return not self._trips_left

    def present(self, value: Array, mask: Array) -> Array:
        """A value in the present window. Those in which it differs for the mask are no repeats."""
        if value.ndim == 3:
            return value
        self._differs |= _any_lane(value != value[0], mask)
        return np.array(value[0])

    def leave(self, values: Values) -> None:
        """Takes the later windows out of some lanes' registers."""
        for slot in self.loop.written:
            if values[slot].ndim == 4:
                values[slot] = np.array(values[slot][0])

    def call_off(self, values: Values) -> None:
        """Some lanes go on in the present alone, so no later window can be vouched for."""
        self._differs[1:] = True
        self.leave(values)

    def close(self, trace: Trace, mask: Array, values: Values) -> int:
        """Moves each cluster to the end of its last repeat. Returns the most steps skipped."""
        ends = np.zeros_like(self._differs) | (mask != self._mask).any(1)
        for slot, guessed in self._guessed.items():
            if values[slot] is not guessed:
                ends |= _any_lane(values[slot] != guessed, mask)
        ends[:-1] |= self._differs[1:]
        ends[-1] = True
        is_here = np.broadcast_to(mask.any(1), ends.shape[1])
        more = ends.argmax(0) * is_here
        most = int(more.max())
        last = squeeze(np.where(is_here, more, most)).reshape(1, -1, 1, 1)
        for slot in self.loop.carried:
            if (value := values[slot]).ndim == 4:
                values[slot] = squeeze(np.take_along_axis(value, last % len(value), 0)[0])
        self.leave(values)
        if most:
            trace.repeats.append(Repeat(self._start, len(trace.order), more + 1))
            self.loop.has_skipped(most + 1, self.count)
        else:
            self.loop.give_up()
        return most * (len(trace.order) - self._start)


def _any_lane(flags: Array, mask: Array) -> Any:
    """For each window and cluster, whether some lane of a mask has its flag set."""
    if not flags.any():
        return False
    if flags.shape[-2] == 1:
        mask = np.bitwise_or.reduce(mask, 1, keepdims=True)
    return (pack(flags) & mask).any(-1)
