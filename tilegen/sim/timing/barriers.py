"""The barriers of one cluster in the player, and what each kind of event does to them.

An arrival is counted when its cause is issued, and carries the time at which it will happen. So a
phase may be over in the count before it is in time, and a wait ends at the latest of those times.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from tilegen.hardware.machine import Machine
from tilegen.sim.memory import RANK_SHIFT
from tilegen.sim.timing.costs import PORT, Operation
from tilegen.sim.timing.events import Signal
from tilegen.sim.timing.units import NEVER_STARTED, Context, Done, Multiprocessor

#: ("mbarrier", rank, offset), ("named", rank, number) or ("cluster", 0, 0).
Key = tuple[str, int, int]
CLUSTER_BARRIER: Key = "cluster", 0, 0
_OTHER_WARPS = "other warps"


@dataclass(slots=True, eq=False)
class Warp:
    """A warp in the player."""

    cluster: Cluster
    rank: int
    multiprocessor: Multiprocessor
    context: Context
    numbers: Sequence[int]
    #: Its place among the cluster's warps, and whether the log follows it.
    index: int
    watched: bool
    position: int = 0
    #: While it is blocked: the operation, and since when.
    blocked: tuple[Operation, float] | None = None
    #: The phase in which it last arrived at each barrier.
    arrived: dict[Key, int] = field(default_factory=dict)


@dataclass(slots=True)
class Barrier:
    count: int = 0
    arrivals: int = 0
    pending_bytes: int = 0
    phase: int = 0
    #: The latest arrival of this phase, and of the one before.
    latest: Done = NEVER_STARTED
    ended: Done = NEVER_STARTED
    waiting: list[Warp] = field(default_factory=list)


def effects(signal: Signal, rank: int, ranks: int) -> Iterator[tuple[Key, int, int]]:
    """The barriers that a signal of a warp in that block adds arrivals and expected bytes to."""
    kind, paired = signal.event.kind, signal.event.paired
    if kind in ("sync", "signal"):
        yield ("named", rank, signal.values[0][0][0]), 1, 0
    elif kind == "cluster arrive":
        yield CLUSTER_BARRIER, 1, 0
    for values, lanes in signal.values:
        if kind in ("arrive", "arrive after copies"):
            yield mbarrier(values[0], rank, ranks), lanes * values[1], lanes * sum(values[2:])
        elif kind in ("load", "send", "cancel", "commit"):
            _, named, offset = mbarrier(values[0], rank, ranks)
            for target in [r for r in range(ranks) if values[1] >> r & 1] or [named]:
                if kind == "commit":
                    yield ("mbarrier", target, offset), lanes, 0
                else:
                    # A pair's copy signals the block of the target's pair that the address picks.
                    yield (
                        ("mbarrier", target & ~1 | named & 1 if paired else target, offset),
                        0,
                        -lanes * values[2],
                    )


def mbarrier(address: int, rank: int, ranks: int) -> Key:
    return "mbarrier", (address >> RANK_SHIFT & 255) % ranks, address & (1 << RANK_SHIFT) - 1


def awaited(signal: Signal, rank: int) -> list[tuple[Key, int]]:
    """The barriers that a signal waits on, each with a parity, or -1 for the warp's own arrival."""
    kind = signal.event.kind
    if kind == "wait":
        return [
            (
                ("mbarrier", rank, address & (1 << RANK_SHIFT) - 1),
                max(parity, -1) if parity < 0 else parity & 1,
            )
            for (address, parity), _ in signal.values
        ]
    if kind == "sync":
        return [(("named", rank, signal.values[0][0][0]), -1)]
    return [(CLUSTER_BARRIER, -1)] * (kind == "cluster wait")


class Cluster:
    """One resident cluster. `wake` is called with a blocked warp whose wait may be over."""

    def __init__(
        self, machine: Machine, multiprocessors: list[Multiprocessor], wake: Callable[[Warp], None]
    ) -> None:
        self.machine, self.multiprocessors, self.wake = machine, multiprocessors, wake
        self.barriers: dict[Key, Barrier] = {}
        self.warps: list[Warp] = []
        self.running = [0] * len(multiprocessors)
        #: The latest time at which one of its warps has ended.
        self.ended = 0.0
        self._whole_block: set[Key] = set()
        self._effects: dict[tuple[Operation, int], list[tuple[Key, int, int]]] = {}

    def count(self, key: Key) -> int:
        """The arrivals in a phase. Warps that have ended need not arrive at a block's barrier."""
        if key in self._whole_block:
            return self.running[key[1]]
        return sum(self.running) if key == CLUSTER_BARRIER else self.barrier(key).count

    def barrier(self, key: Key) -> Barrier:
        return self.barriers.get(key) or self.barriers.setdefault(key, Barrier())

    def effects(self, operation: Operation, rank: int) -> list[tuple[Key, int, int]]:
        if (operation, rank) not in self._effects:
            assert operation.signal
            self._effects[operation, rank] = list(
                effects(operation.signal, rank, len(self.running))
            )
        return self._effects[operation, rank]

    def _settle(self, key: Key, barrier: Barrier) -> None:
        count = self.count(key)
        if barrier.arrivals >= count and barrier.arrivals and not barrier.pending_bytes:
            barrier.arrivals, barrier.phase = barrier.arrivals - count, barrier.phase + 1
            barrier.ended, barrier.latest = barrier.latest, NEVER_STARTED
            waiting, barrier.waiting = barrier.waiting, []
            for warp in waiting:
                self.wake(warp)

    def end(self, warp: Warp, now: float) -> None:
        self.running[warp.rank] -= 1
        self.ended = max(self.ended, now)
        for key in (*self._whole_block, CLUSTER_BARRIER):
            self._settle(key, self.barrier(key))

    def signal(self, warp: Warp, operation: Operation, now: float) -> Done | None:
        """Runs an event, and gives the time at which its warp goes on. None if it is blocked."""
        signal, machine = operation.signal, self.machine
        assert signal
        done = self._when(warp, operation, signal, now)
        for key, arrivals, expected_bytes in self.effects(operation, warp.rank):
            barrier, remote = self.barrier(key), key[1] != warp.rank and not signal.event.paired
            warp.arrived[key] = barrier.phase
            barrier.arrivals += arrivals
            barrier.pending_bytes += expected_bytes
            arrives = done[0] + machine.cluster_latency * (remote and signal.event.kind != "load")
            if remote and signal.event.kind == "load":
                free = self.multiprocessors[key[1]].free
                free[PORT] = max(free[PORT], now) + operation.demand[PORT]
                arrives = max(arrives, free[PORT] + operation.latency)
            barrier.latest = max(barrier.latest, (arrives, done[1]))
            self._settle(key, barrier)
        if signal.event.kind in ("wait", "sync", "cluster wait"):
            return self.wait(warp, operation, now)
        return NEVER_STARTED

    def _when(self, warp: Warp, operation: Operation, signal: Signal, now: float) -> Done:
        """Does an event's own work, and gives the time of its arrivals."""
        kind, units = signal.event.kind, warp.multiprocessor
        if kind == "init":
            for (address, count), _ in signal.values:
                self.barriers[mbarrier(address, warp.rank, len(self.running))] = Barrier(count)
        elif kind in ("sync", "signal"):
            number, threads, *_ = signal.values[0][0]
            key = "named", warp.rank, number
            self.barrier(key).count = threads // 32
            (self._whole_block.discard if threads else self._whole_block.add)(key)
        elif kind == "load":
            return units.tma(operation, now) + operation.latency, "a TMA load"
        elif kind == "store":
            warp.context.stores = (
                units.tma(operation, now) + self.machine.tma_latency,
                "a TMA store",
            )
        elif kind == "commit":
            time, unit = units.products_done(units.queues[0])
            return max(now, time - self.machine.mbarrier_latency), unit
        elif kind == "cancel":
            return now + self.machine.cancel_latency, "cluster launch control"
        elif kind == "arrive after copies":
            return max((now, _OTHER_WARPS), warp.context.copies)
        return now, _OTHER_WARPS

    def wait(self, warp: Warp, operation: Operation, now: float) -> Done | None:
        signal, machine, ended = operation.signal, self.machine, NEVER_STARTED
        assert signal
        for key, parity in awaited(signal, warp.rank):
            barrier = self.barrier(key)
            if (
                barrier.phase == warp.arrived.get(key, 0)
                if parity < 0
                else barrier.phase & 1 == parity
            ):
                barrier.waiting.append(warp)
                return None
            ended = max(ended, barrier.ended)
        if signal.event.kind == "sync":
            return max(now, ended[0]) + machine.barrier_latency, "a barrier"
        if signal.event.kind == "cluster wait":
            return max(now, ended[0] + machine.cluster_latency), "a cluster barrier"
        # The test's answer comes by a scoreboard, so the instructions after it may issue meanwhile.
        tested = max(now, ended[0] + machine.mbarrier_latency - machine.mbarrier_test_latency)
        answer = (
            tested + machine.mbarrier_test_latency,
            ended[1] if tested > now else "an mbarrier's test",
        )
        warp.context.hold(operation, NEVER_STARTED, answer)
        return tested, ended[1]
