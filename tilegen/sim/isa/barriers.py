"""Warp, block and cluster barriers, and setmaxnreg (PTX ISA 9.7.13.1 to 3, and 9.7.19.5).

Lanes may reach a barrier at different instructions, and threads that have exited count as there.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tilegen.sim.check.clocks import Clock, join
from tilegen.sim.decode import BLOCK, CLUSTER, Decoder, Instruction, Run, Semantics, decodes
from tilegen.sim.lanes import Array, Registers, lanes_of, select
from tilegen.sim.machine import Block, Wait, Warp
from tilegen.sim.memory import FaultError

_REGISTER_FILE = 65536
_RELEASE = Semantics("release")


@dataclass
class _Round:
    """One phase of a barrier. A warp counts, as 32 threads, once its live lanes have arrived."""

    site: Instruction
    expected: Callable[[], int]
    threads: int | None = None
    lanes: dict[Warp, int] = field(default_factory=dict)
    done: bool = False
    votes: Array | int = 0
    """For each cluster of the batch."""
    clock: Clock | None = None

    def arrive(self, warp: Warp, semantics: Semantics, distance: int) -> None:
        self.lanes[warp] = self.lanes.get(warp, 0) | warp.mask
        warp.grid.progress += 1
        if warp.check:
            self.clock = join(self.clock, warp.check.arrival(warp, semantics, distance))
        self.settle()

    def arrived(self) -> int:
        counted = (w.live or self.threads for w, mask in self.lanes.items() if not w.live & ~mask)
        return sum(map(bool, counted))

    def settle(self) -> None:
        self.done = self.done or self.arrived() >= self.expected()

    def wait(self, warp: Warp, name: str, then: Callable[[], None] | None = None) -> Wait:
        def wake() -> None:
            if warp.check:
                warp.check.acquire(warp, self.clock)
            if then:
                then()

        def describe() -> str:
            return f"{name}, which {32 * self.arrived()} of {32 * self.expected()} threads reached"

        return Wait(lambda: self.done, describe, wake, holds_warp=False)


class _Rounds(dict[int, _Round]):
    """The latest round of each barrier of a warp, a block or a cluster."""

    watched = False

    def current(self, key: int, blocks: list[Block], new: Callable[[], _Round]) -> _Round:
        if not self.watched:
            self.watched = True
            for block in blocks:
                block.on_lanes_exit.append(self._settle)
        if key not in self or self[key].done:
            self[key] = new()
        return self[key]

    def _settle(self) -> None:
        for latest in self.values():
            latest.settle()


class _Unfinished(dict[int, _Round]):
    """Warns of the arrivals that nobody has waited for when a block exits."""

    def watch(self, warp: Warp, number: int, latest: _Round) -> None:
        def report() -> None:
            for name, last in self.items():
                if not last.done:
                    message = f"the block exits with arrivals pending on barrier {name}"
                    warp.warn("barrier", last.site, message)

        if not self:
            warp.block.on_exit.append(report)
        self[number] = latest


def _join_block_barrier(warp: Warp, site: Instruction, number: int, threads: int | None) -> _Round:
    block = warp.block
    if number > 15 or (threads is not None and (threads % 32 or not threads)):
        raise FaultError(
            f"barrier {number} is used for {threads or 'all'} threads\n"
            "Barriers are numbered 0 to 15, and count a positive multiple of 32 threads."
        )

    def expected() -> int:
        return block.running if threads is None else threads // 32

    this = block.state(_Rounds).current(number, [block], lambda: _Round(site, expected, threads))
    if warp.check and not this.lanes:
        block.state(_Unfinished).watch(warp, number, this)
    if this.expected() != expected():
        raise FaultError(
            f"barrier {number} is used for {32 * expected()} threads here, and for "
            f"{32 * this.expected()} at the same time\nGive each group its own barrier number.",
            other=this.site,
        )
    if this.lanes.get(warp, 0) & warp.mask:
        raise FaultError(
            f"a thread arrives twice at barrier {number} before it has completed\n"
            "Wait for the other side before arriving again."
        )
    this.arrive(warp, _RELEASE, BLOCK)
    return this


@decodes("bar", "barrier")
def _block_barrier(d: Decoder) -> Run:
    d.take("cta")
    aligned = d.take("aligned") or d.name == "bar"
    action, site = d.choose(("sync", "arrive", "red")), d.site
    votes = action == "red"
    number = d.source(int(votes))
    count = d.source(1 + votes) if len(d.operands) == 2 + 2 * votes else None
    how = d.choose(("popc", "and", "or")) if votes else ""
    result = d.result(0, d.type()) if votes else 0
    read = d.predicate(len(d.operands) - 1) if votes else None
    site.plain = False

    def run(warp: Warp, r: Registers) -> Wait | None:
        name = warp.uniform(number, "the barrier's number")
        threads = None if count is None else warp.uniform(count, "the barrier's thread count")
        if action != "arrive" and warp.mask == warp.live:
            warp.converge(orders_memory=True)
        this = _join_block_barrier(warp, site, name, threads)
        if read:
            ayes = select(read(r) ^ (how == "and"), lanes_of(warp.mask))
            this.votes += ayes.reshape(warp.batch, -1).sum(1, np.uint32)

        def finish() -> None:
            if warp.check and aligned and threads is None:
                warp.check.passed_block_barrier(warp, site, this.lanes)
            if votes:
                total = np.repeat(this.votes, 32)
                warp.write(result, {"popc": total, "or": total > 0, "and": total == 0}[how])

        return None if action == "arrive" else this.wait(warp, f"barrier {name}", finish)

    return run


@dataclass
class _Meeting:
    lanes: int = 0
    clock: Clock | None = None


class _Meetings(dict[int, _Meeting]):
    """A warp's bar.warp.sync that are under way, by member mask."""


@decodes("bar.warp.sync")
def _warp_barrier(d: Decoder) -> Run:
    slot = d.source(0)
    d.site.plain = False

    def run(warp: Warp, r: Registers) -> Wait | None:
        groups, meetings = warp.groups(slot), warp.state(_Meetings)
        if warp.mask == warp.live:
            warp.converge(orders_memory=True)
            return None
        joined = []
        for members, lanes in groups:
            if members not in meetings or not members & warp.live & ~meetings[members].lanes:
                meetings[members] = _Meeting()
            meeting = meetings[members]
            meeting.lanes |= lanes
            if warp.check:
                meeting.clock = join(meeting.clock, warp.check.release(warp))
            joined.append((members, meeting))

        def wake() -> None:
            for _, meeting in joined:
                if warp.check:
                    warp.check.acquire(warp, meeting.clock)

        return Wait(
            lambda: not any(members & warp.live & ~m.lanes for members, m in joined),
            lambda: "the other lanes of the warp",
            wake,
            holds_warp=False,
        )

    return run


class _ClusterArrival:
    round: _Round | None = None


@decodes("barrier.cluster")
def _cluster_barrier(d: Decoder) -> Run:
    arrives, site = d.choose(("arrive", "wait")) == "arrive", d.site
    semantics = d.semantics("release", CLUSTER)
    d.take("aligned")
    site.plain = arrives

    def run(warp: Warp, r: Registers) -> Wait | None:
        cluster, mine = warp.cluster, warp.state(_ClusterArrival)
        if arrives:
            mine.round = cluster.state(_Rounds).current(
                0, cluster.blocks, lambda: _Round(site, lambda: len(cluster.warps))
            )
            mine.round.arrive(warp, semantics, CLUSTER)
            return None
        if mine.round is None:
            raise FaultError("a thread waits at the cluster barrier without having arrived")
        return mine.round.wait(warp, "the cluster barrier")

    return run


class _RegisterPool:
    """Registers for each thread that a block's warps have released, and that each now has."""

    def __init__(self) -> None:
        self.free = 0
        self.counts: dict[int, int] = {}
        self.requests: dict[int, list[int]] = {}


def _registers_at_entry(warp: Warp) -> int | None:
    """What ptxas gives a kernel that uses setmaxnreg; None where it drops the instruction."""
    program = warp.grid.program
    directives = program.entry.directives
    if directives.get("maxnreg"):
        return directives["maxnreg"][0]
    bound = directives.get("maxntid") or directives.get("reqntid")
    if not bound or not directives.get("minnctapersm"):
        return None
    threads = -(-math.prod(bound) // 128) * 128 * max(directives["minnctapersm"][0], 1)
    return min(_REGISTER_FILE // threads // 8 * 8, max(program.register_requests, default=256))


@decodes("setmaxnreg")
def _set_registers(d: Decoder) -> Run:
    grows, count, site = d.choose(("inc", "dec")) == "inc", d.literal(0), d.site
    d.aligned()
    d.type()
    if count % 8 or not 24 <= count <= 256:
        raise ValueError("the count must be a multiple of 8 from 24 to 256")
    if grows:
        d.names.program.register_requests.append(count)
    site.plain = False

    def run(warp: Warp, r: Registers) -> Wait | None:
        warp.require_all_lanes()
        entry, pool = _registers_at_entry(warp), warp.block.state(_RegisterPool)
        if entry is None:
            warp.warn("setmaxnreg", site, "ptxas ignores setmaxnreg: no launch bounds")
            return None
        if (needed := 32 * warp.grid.warps_per_block * entry) > _REGISTER_FILE:
            raise FaultError(
                f"the block starts with {entry} registers in each thread, {needed:,} in all\n"
                f"A multiprocessor has {_REGISTER_FILE:,}. Lower .maxnreg, or use fewer threads."
            )
        now = pool.counts.get(warp.index, entry)
        if count < now if grows else count > now:
            raise FaultError(
                f"setmaxnreg.{'inc' if grows else 'dec'} asks for {count} registers, but the warp "
                f"has {now}\n.inc may not lower the count, nor .dec raise it."
            )
        mine = pool.requests.setdefault(warp.index, [])
        mine.append(count)
        group = [pool.requests.setdefault(warp.index & ~3 | n, []) for n in range(4)]

        def together() -> bool:
            return all(other[: len(mine)] == mine for other in group)

        def take() -> None:
            pool.free -= count - now
            pool.counts[warp.index] = count

        def describe() -> str:
            if not together():
                return "the rest of its warpgroup to run the same setmaxnreg"
            return f"{count - now} more registers for each thread, while {pool.free} are free"

        return Wait(lambda: together() and pool.free >= count - now, describe, take)

    return run
