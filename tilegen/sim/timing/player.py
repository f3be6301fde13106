"""Plays the warps of the resident clusters against their multiprocessors, in order of time."""

from __future__ import annotations

import heapq
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from tilegen.hardware.machine import SCHEDULERS
from tilegen.sim.timing import periods
from tilegen.sim.timing.barriers import Cluster, Warp
from tilegen.sim.timing.costs import (
    MUFU,
    PIPE_SLACK,
    PORT,
    REGISTERS,
    TENSOR,
    UNIT_NAMES,
    Operation,
)
from tilegen.sim.timing.programs import Pricer, Program
from tilegen.sim.timing.units import Context, Done, Multiprocessor

#: After so many operations with no end in sight, the rest is taken to go at the same pace.
_MOST_OPERATIONS = 600_000
#: The same for tiles from a queue, where the rest is more of what has been played.
_MOST_DEALT_OPERATIONS = 80_000


class Entry(NamedTuple):
    """A watched warp ran an operation, or waited in it."""

    warp: int
    operation: Operation
    start: float
    stop: float
    waiting: str


@dataclass
class Play:
    #: When each cluster ended, the earliest first.
    ends: list[float] = field(default_factory=list)
    #: Times in these two leave out what was skipped. The uses are those of the first block's units.
    log: list[Entry] = field(default_factory=list)
    uses: list[tuple[int, float, float, Operation]] = field(default_factory=list)
    #: Ranges of the log that stand for more than themselves, each with its factor.
    repeats: list[tuple[int, int, float]] = field(default_factory=list)
    #: The skipped cycles through which a warp was blocked, by the warp and the operation's start.
    slept: dict[tuple[int, int], float] = field(default_factory=lambda: defaultdict(float))
    #: Whether some wait was never answered, and had to be ended.
    stuck: bool = False


class Player:
    """Plays `clusters` copies of one cluster, `resident` at a time. It logs the `watched` warps."""

    def __init__(
        self,
        pricer: Pricer,
        programs: list[Program],
        watched: set[int],
        clusters: int,
        resident: int,
    ) -> None:
        self.machine, self.operations, self.demands = (
            pricer.machine,
            pricer.operations,
            pricer.demands(),
        )
        self.programs, self.watched, self.unstarted = programs, watched, clusters
        self.warps_per_block = pricer.tracer.grid.warps_per_block
        self.multiprocessors = [
            Multiprocessor(self.machine) for _ in range(pricer.tracer.grid.cluster_size)
        ]
        self.play = Play()
        self.multiprocessors[0].uses = self.play.uses
        self.queue: list[tuple[float, int, Warp]] = []
        self.serial = count()
        self.live: dict[Warp, int] = {}
        """Each running warp, with its cluster's place on the multiprocessors."""
        self.skipped = 0.0
        self.history: dict[tuple[Warp, int], list[periods.Snapshot]] = defaultdict(list)
        self.actions = {
            operation.action: getattr(Multiprocessor, operation.action.replace(" ", "_"))
            for operation in self.operations
            if operation.action and (operation.signal is None or operation.action == "tcgen05")
        }
        for place in range(min(clusters, resident)):
            self._start(place, 0)

    def _start(self, place: int, now: float) -> None:
        self.unstarted -= 1
        cluster = Cluster(self.machine, self.multiprocessors, self._wake)
        for index, program in enumerate(self.programs):
            rank, own = divmod(index, self.warps_per_block)
            context = Context((place * self.warps_per_block + own) % SCHEDULERS)
            watched = place == 0 and index in self.watched
            warp = Warp(
                cluster, rank, self.multiprocessors[rank], context, program.numbers, index, watched
            )
            cluster.running[rank] += 1
            self.live[warp] = place
            heapq.heappush(self.queue, (now, next(self.serial), warp))

    def run(self, is_dealt: bool = False) -> Play:
        total = (self.unstarted + len(set(self.live.values()))) * sum(
            len(p.numbers) for p in self.programs
        )
        for _ in range(_MOST_DEALT_OPERATIONS if is_dealt else _MOST_OPERATIONS):
            if not self.queue and not self._unstick():
                return self.play
            now, _, warp = heapq.heappop(self.queue)
            if warp.position == len(warp.numbers):
                self._end(warp, now)
            else:
                self._step(warp, now)
        left = self.unstarted * sum(len(program.numbers) for program in self.programs)
        left += sum(len(warp.numbers) - warp.position for warp in self.live)
        end = (now + self.skipped) * total / (total - left)
        ends, more = self.play.ends, self.unstarted + len(set(self.live.values()))
        ends += [end] * more
        return self.play

    def _step(self, warp: Warp, now: float) -> None:
        operation = self.operations[warp.numbers[warp.position]]
        watched, context = warp.watched, warp.context
        if watched and operation.starts_loop:
            self._try_to_skip(warp, operation, now)
        warp.position += 1
        start, why = now, ""
        for board, offset in operation.waits:
            ready, unit = context.scoreboards[board]
            if ready - offset > start:
                start, why = ready - offset, unit
        if start > now + PIPE_SLACK:  # Other warps have the pipes first.
            warp.position -= 1
            self._go_on(warp, operation, now, (start, why))
            return
        end = alone = start + operation.cycles
        free, slowest = warp.multiprocessor.pipes[context.scheduler], 0
        for pipe, cycles in operation.pipes:
            if pipe == REGISTERS and warp.multiprocessor.queues[context.scheduler].ends[-1] > start:
                cycles /= 1 - self.machine.wgmma_register_share
            free[pipe] = done = (free[pipe] if free[pipe] > start else start) + cycles
            if done - PIPE_SLACK > end:
                end, slowest = done - PIPE_SLACK, pipe
            if pipe in (MUFU, TENSOR) and free is self.multiprocessors[0].pipes[0]:
                self.play.uses.append((pipe, done - cycles, done, operation))
        for board, offset, unit in operation.holds:
            context.scoreboards[board] = max(context.scoreboards[board], (end + offset, unit))
        if watched:
            parts = (now, start, why), (start, alone, ""), (alone, end, UNIT_NAMES[slowest])
            self.play.log += [
                Entry(warp.index, operation, *part) for part in parts if part[1] > part[0]
            ]
        if not operation.action:
            heapq.heappush(self.queue, (end, next(self.serial), warp))
        elif action := self.actions.get(operation.action):
            self._go_on(warp, operation, end, action(warp.multiprocessor, context, operation, end))
        else:
            self._go_on(warp, operation, end, warp.cluster.signal(warp, operation, end))

    def _go_on(self, warp: Warp, operation: Operation, now: float, until: Done | None) -> None:
        if until is None:
            warp.blocked = operation, now
            return
        if until[0] > now:
            if warp.watched:
                self.play.log.append(Entry(warp.index, operation, now, *until))
            now = until[0]
        warp.blocked = None
        heapq.heappush(self.queue, (now, next(self.serial), warp))

    def _wake(self, warp: Warp) -> None:
        if warp.blocked:
            self._go_on(warp, *warp.blocked, warp.cluster.wait(warp, *warp.blocked))

    def _unstick(self) -> bool:
        """Ends the oldest wait, if there are warps left and none can move."""
        blocked = [(warp.blocked[1], n, warp) for n, warp in enumerate(self.live) if warp.blocked]
        if not blocked:
            return False
        self.play.stuck, warp = True, min(blocked)[2]
        assert warp.blocked
        for barrier in warp.cluster.barriers.values():
            barrier.waiting = [other for other in barrier.waiting if other is not warp]
        self._go_on(warp, *warp.blocked, (0, ""))
        return True

    def _end(self, warp: Warp, now: float) -> None:
        place, cluster = self.live.pop(warp), warp.cluster
        cluster.end(warp, now)
        if any(cluster.running):
            return
        if self.unstarted:
            self._start(place, cluster.ended + self.machine.block_launch_cycles)
        elif not self.live:  # The launch is not over until its stores are.
            cluster.ended = max(cluster.ended, *(max(m.free[PORT:]) for m in self.multiprocessors))
        self.play.ends.append(cluster.ended + self.skipped)

    def _try_to_skip(self, leader: Warp, operation: Operation, now: float) -> None:
        history, log = self.history[leader, operation.start], self.play.log
        if history and history[-1].positions[leader] == leader.position:
            return
        history.append(
            periods.Snapshot(now + self.skipped, {w: w.position for w in self.live}, len(log))
        )
        if not periods.is_due(history, leader):
            return
        skip = periods.find_skip(history, leader, self.programs, self.operations, self.demands)
        if skip is None:
            return
        for warp, stride in skip.strides.items():
            warp.position += stride * skip.windows
            if warp.watched and warp.blocked and not stride:
                self.play.slept[warp.index, warp.blocked[0].start] += skip.cycles * skip.windows
        self.skipped += skip.cycles * skip.windows
        self.play.repeats.append((skip.since.logged, len(log), 1 + skip.windows))
        for key, snapshots in list(self.history.items()):
            if snapshots[-1].logged >= skip.since.logged:
                del self.history[key]
