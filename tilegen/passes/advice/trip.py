"""Plays a steady trip of a loop of MMAs, to see what goes on while no MMA is in flight."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.machine import Machine
from tilegen.ir.effects import touched, writes
from tilegen.ir.expr import constant, same
from tilegen.ir.nodes import Buffer, Region, Stmt
from tilegen.passes.advice.profile import Loop, Profile, Work
from tilegen.passes.advice.requests import Request
from tilegen.passes.analysis.statements import is_intrinsic, is_step
from tilegen.passes.nodes import Barrier, Mma, MmaWait

#: Loads that take this share of a trip's MMA time to arrive are a tile.
_TILE_SHARE = 0.1


class _Pending(NamedTuple):
    """An MMA or a load that has been issued, and when it ends."""

    work: Work
    end: float


@dataclass
class Trip:
    """Cycles in one trip, by the statement that takes them while no MMA is in flight."""

    #: Element-wise work, reductions, stores, and moves to and from tensor memory.
    exposed: dict[Work, float] = field(default_factory=dict)
    #: Waits for tiles that the same trip loads.
    tile_loads: dict[Work, float] = field(default_factory=dict)
    #: Latencies: of full waits for MMAs, of block barriers, and of small global loads.
    latencies: dict[Work, float] = field(default_factory=dict)
    #: The work that does run under an MMA.
    hidden: dict[Work, float] = field(default_factory=dict)
    #: For each full wait, the MMA that it leaves the tensor cores after.
    drained: dict[Work, Mma] = field(default_factory=dict)

    @property
    def busy(self) -> float:
        return sum(self.exposed.values()) + sum(self.hidden.values())


def steady_trip(loop: Loop, profile: Profile) -> Trip:
    """The second of two trips, since the first leaves MMAs and loads in flight for it."""
    player = _Player(loop, profile)
    player.play()
    return player.play()


def busy_cycles(work: Work, profile: Profile) -> float:
    """How long one run keeps its warps at work, on the pipes or in issuing accesses."""
    machine = profile.machine
    if any(load.is_asynchronous for load in work.loads):
        return work.pipe_cycles
    issued = (
        r for r in work.requests if not r.is_bulk and (r.writes or r.buffer.scope == "shared")
    )
    return max(work.pipe_cycles, sum(request.cycles(machine) for request in issued))


def shared_cycles(work: Work, machine: Machine) -> float:
    """What one run takes of shared memory's port, by its threads, TMA or the tensor cores."""
    cycles = sum(r.cycles(machine) for r in work.requests if r.buffer.scope == "shared")
    size = sum(r.useful_bytes * r.count for r in work.requests if r.is_bulk)
    if isinstance(mma := work.stmt, Mma) and mma.plan.completion != "none":
        streamed = (operand for operand in (mma.a, mma.b) if operand.buffer.scope == "shared")
        size += sum(prod(each.extents) * packed_bits(each.buffer.dtype) / 8 for each in streamed)
    return cycles + size / machine.shared_bytes_per_cycle


def is_tile(loads: list[Request], times: float, loop: Loop, machine: Machine) -> bool:
    """Whether these loads, `times` in each trip, move a tile and not just scales or indices."""
    cycles = times * sum(load.useful_bytes * load.count for load in loads) / machine.port_bytes
    return cycles >= max(_TILE_SHARE * loop.tensor_cycles, machine.l1_latency)


def is_block_barrier(stmt: Stmt) -> bool:
    return isinstance(stmt, Barrier) or (is_intrinsic(stmt, "sync_threads") and not stmt.args)


class _Player:
    def __init__(self, loop: Loop, profile: Profile) -> None:
        self._loop, self._profile, self._machine = loop, profile, profile.machine
        self._now = self._tensor_end = 0.0
        self._mmas: list[_Pending] = []
        self._loads: list[_Pending] = []
        self._trip = Trip()
        #: What synchronous MMAs have computed, and all that has been made of it.
        self._results: set[Buffer] = set()
        self._is_synchronous = loop.completions == {"none"}

    def play(self) -> Trip:
        self._trip = Trip()
        for item in self._loop.trip:
            times = item.count / self._loop.count
            if isinstance(item, Loop):
                self._now = self._tensor_end = self._idle_from + times * item.tensor_cycles
                self._mmas.clear()
                self._results |= {b for b in writes(item.stmt) if b.scope == "fragment"}
            elif item.tensor_cycles:
                self._multiply(item, times)
            elif not self._wait(item, times):
                self._load(item, times)
                self._compute(item, times)
        return self._trip

    @property
    def _idle_from(self) -> float:
        return max(self._now, self._tensor_end)

    def _multiply(self, work: Work, times: float) -> None:
        assert isinstance(work.stmt, Mma)
        self._tensor_end = self._idle_from + times * work.tensor_cycles
        if work.stmt.plan.completion == "none":
            self._now = self._tensor_end
            self._results.add(work.stmt.c.buffer.root)
        else:
            self._mmas.append(_Pending(work, self._tensor_end))

    def _wait(self, work: Work, times: float) -> bool:
        """Play the statement if it is a wait, and say whether it was."""
        stmt = work.stmt
        if isinstance(stmt, MmaWait):
            self._retire(work, len(self._mmas) - stmt.pending, times)
        elif is_intrinsic(stmt, "wgmma_wait"):
            self._retire(work, len(self._mmas) - (constant(stmt.args[0]) or 0), times)
        elif is_intrinsic(stmt, "mbarrier_wait"):
            ended = [n for n, mma in enumerate(self._mmas, 1) if _signals(mma, stmt.args[0])]
            self._retire(work, max(ended, default=0), times)
            self._land([load for load in self._loads if _signals(load, stmt.args[0])], times)
        elif _waits_for_all_copies(stmt):
            self._land(self._loads, times)
        elif is_block_barrier(stmt):
            self._stall(self._trip.latencies, work, self._machine.barrier_latency * times)
        else:
            return False
        return True

    def _stall(self, record: dict[Work, float], work: Work, cycles: float) -> None:
        if (idle := self._now + cycles - self._idle_from) > 0:
            record[work] = record.get(work, 0) + idle
        self._now += cycles

    def _retire(self, wait: Work, count: int, times: float) -> None:
        if count <= 0:
            return
        last, self._mmas = self._mmas[count - 1], self._mmas[count:]
        self._now = max(self._now, last.end)
        if not self._mmas and isinstance(last.work.stmt, Mma):
            self._trip.drained[wait] = last.work.stmt
            self._stall(self._trip.latencies, wait, self._machine.async_mma_latency * times)

    def _land(self, loads: list[_Pending], times: float) -> None:
        """Loads that are waited for together share the blame."""
        if not loads:
            return
        landed = set(loads)
        self._loads = [load for load in self._loads if load not in landed]
        late = (max(load.end for load in loads) - self._now) * times
        if (idle := self._now + late - self._idle_from) > 0:
            self._trip.tile_loads.update((load.work, idle / len(loads)) for load in loads)
        self._now += max(late, 0)

    def _load(self, work: Work, times: float) -> None:
        machine, profile = self._machine, self._profile
        if waited := [load for load in work.loads if not load.is_asynchronous]:
            transfer = sum(load.cycles(machine) for load in waited)
            if is_tile(waited, times, self._loop, machine):
                latency = max(map(profile.latency, waited))
                cycles = latency * work.round_trips(self._loop) + transfer * times
                self._stall(self._trip.tile_loads, work, cycles)
            else:
                # L1 has the rest of a sector that an earlier trip has used a part of.
                misses = (profile.latency(r) * r.useful_bytes / r.moved_bytes for r in waited)
                cycles = max(machine.l1_latency, *misses) * work.round_trips(self._loop)
                self._stall(self._trip.latencies, work, cycles)
        ahead = [load for load in work.loads if load.is_asynchronous]
        if ahead and not getattr(work.stmt, "ring", None):
            start = self._now + max(map(profile.latency, ahead))
            start = max(start, self._loads[-1].end) if self._loads else start
            self._loads.append(_Pending(work, start + sum(r.cycles(machine) for r in ahead)))

    def _compute(self, work: Work, times: float) -> None:
        cycles = busy_cycles(work, self._profile) * times
        if self._is_synchronous:
            # No warp can work under its own mma.sync. Even the textbook loop leaves the work on
            # results, and the loads of operands from shared memory, for other warps to cover.
            cycles = work.pipe_cycles * times
            if not self._results.isdisjoint(touched(work.stmt)):
                self._results |= writes(work.stmt)
                self._now += cycles
                return
        if cycles:
            (self._trip.hidden if self._mmas else self._trip.exposed)[work] = cycles
        self._now += cycles


def _waits_for_all_copies(stmt: Stmt) -> bool:
    if is_step(stmt, "wait"):
        return not stmt.ring.full and stmt.ring.depth == 1
    return is_intrinsic(stmt, "cp_async_wait") and constant(stmt.args[0]) == 0


def _signals(pending: _Pending, barrier: object) -> bool:
    """Whether the author's MMA or copy signals this very mbarrier."""
    own = getattr(pending.work.stmt, "barrier", None)
    if not (own and isinstance(barrier, Region) and own.buffer is barrier.buffer):
        return False
    return same(list(own.starts), list(barrier.starts))
