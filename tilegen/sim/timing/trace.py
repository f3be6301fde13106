"""What the tracer finds: the steps that some clusters take together, and each warp's part."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from tilegen.sim.decode import Instruction
from tilegen.sim.lanes import Array, lanes_of
from tilegen.sim.timing.events import Event, Signal
from tilegen.sim.timing.flow import Block


class Step(NamedTuple):
    """A basic block, the lanes that run it, and its events with their lanes and operands."""

    block: Block
    mask: Array
    events: list[tuple[Event, Array, list[Array]]]


class Visit(NamedTuple):
    """One warp's part in a step."""

    block: Block
    signals: tuple[Signal, ...]


class Mark(NamedTuple):
    """A cluster asks for more work, spins on a flag or sets one, at a place in the steps' order."""

    kind: Literal["draw", "poll", "signal"]
    position: int
    cluster: int
    #: Of the counter or the flag; 0 for cluster launch control.
    address: int


class Repeat(NamedTuple):
    """Each cluster takes a range of the steps' order so many `times` in a row."""

    start: int
    stop: int
    times: Array


@dataclass
class Trace:
    #: The clusters' numbers in the grid.
    clusters: Array
    #: The distinct steps, and the order in which they are taken.
    steps: list[Step] = field(default_factory=list)
    order: list[int] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    #: In order. None holds a mark, or another.
    repeats: list[Repeat] = field(default_factory=list)

    def runs(self, warps: int) -> dict[Block | Instruction, Array]:
        """For each cluster: the warps that run each block, and the lanes that run each event."""
        taken = np.bincount(self.order).tolist()
        for start, stop, times in self.repeats:
            for number in self.order[start:stop]:
                taken[number] += times - 1
        counted: dict[tuple[Block | Instruction, int], Any] = defaultdict(int)
        masks = {}
        for step, times in zip(self.steps, taken, strict=True):
            parts: list[Any] = [(step.block, step.mask), *((e.site, m) for e, m, _ in step.events)]
            for what, mask in parts:
                counted[what, id(mask)] += times
                masks[id(mask)] = mask

        @cache
        def size(key: int, in_warps: bool) -> Any:
            each = masks[key] != 0 if in_warps else np.bitwise_count(masks[key])
            return warps // each.shape[1] * each.sum(1, np.int64)

        totals: dict[Block | Instruction, Array] = defaultdict(
            lambda: np.zeros(len(self.clusters), np.int64)
        )
        for (what, key), times in counted.items():
            totals[what] += times * size(key, isinstance(what, Block))
        return dict(totals)

    def visits(self, cluster: int, warp: int) -> tuple[list[Visit], Array]:
        """One warp's distinct visits, and the order in which it makes them."""

        def mine(value: Array) -> Any:
            return value[cluster % len(value), warp % value.shape[1]]

        def signals(step: Step) -> Iterator[Signal]:
            for event, mask, operands in step.events:
                if lanes := int(mine(mask)):
                    columns = [mine(value).tolist() for value in operands]
                    if all(len(column) == 1 for column in columns):
                        found = {tuple(column[0] for column in columns): lanes.bit_count()}
                    else:
                        rows = lanes_of(lanes).tolist()
                        found = Counter(tuple(c[lane % len(c)] for c in columns) for lane in rows)
                    yield Signal(event, tuple(found.items()))

        known: dict[Visit, int] = {}
        numbers = [
            known.setdefault(Visit(step.block, tuple(signals(step))), len(known))
            if mine(step.mask)
            else -1
            for step in self.steps
        ]
        once, parts, done = np.take(numbers, self.order), [], 0
        for start, stop, times in self.repeats:
            parts += [once[done:start], np.tile(once[start:stop], times[cluster])]
            done = stop
        order = np.concatenate([*parts, once[done:]])
        return list(known), order[order >= 0]
