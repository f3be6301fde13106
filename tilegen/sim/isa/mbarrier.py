"""The mbarrier object and its instructions (PTX ISA 9.7.13.15)."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tilegen.sim import memory
from tilegen.sim.check.clocks import Clock, Ticket, join
from tilegen.sim.decode import BLOCK, CLUSTER, Decoder, Instruction, Pointer, Run, decodes
from tilegen.sim.lanes import Registers, first_lane, flags_of
from tilegen.sim.machine import Operation, Wait, Warp
from tilegen.sim.memory import FaultError, SharedRegion

_LIMIT = (1 << 20) - 1
_MARK = 0xFFFFFFFFFFFFFBA2  # Stands in a barrier's bytes, so that an overwrite shows.
_PHASE_SHIFT = 32  # An arrival's state holds the phase above the pending count.


class Mbarrier:
    def __init__(self, region: SharedRegion, offset: int, count: int) -> None:
        self.region, self.offset, self.rank = region, offset, offset // region.pitch
        self.expected = self.pending = count
        self.pending_bytes = self.phase = 0
        self.signals: list[Operation] = []
        """Asynchronous operations that will arrive here or deliver bytes."""
        self.copies: list[Operation] = []
        self.initialised = 0
        """The checker's stamp for mbarrier.init."""
        self.gathering: list[Clock | None] = [None, None]
        """What the arrivals bring: from this block, and from the rest of its cluster."""
        self.released = self.gathering.copy()

    def __str__(self) -> str:
        return f"the mbarrier at {self.region.describe(self.offset)}"

    def status(self) -> str:
        return (
            f"{self} (in phase {self.phase}, with {self.pending} of {self.expected} arrivals and "
            f"{self.pending_bytes} bytes pending)"
        )

    def update(
        self, arrivals: int, expected_bytes: int, clock: Clock | None = None, distance: int = BLOCK
    ) -> None:
        if arrivals > self.pending:
            raise FaultError(
                f"{arrivals} more arrive at {self.status()}\n"
                "Its count must equal the arrivals in a phase; a whole warp makes 32."
            )
        self.pending -= arrivals
        self.pending_bytes += expected_bytes
        if abs(self.pending_bytes) > _LIMIT:
            raise FaultError(f"too many bytes are expected by {self.status()}")
        if clock:
            self.gathering[distance] = join(self.gathering[distance], clock)
        if not self.pending and not self.pending_bytes:
            self.copies = [copy for copy in self.copies if not copy.done]
            if self.copies and clock:
                raise FaultError(
                    f"{self} completes a phase while a copy that signals it is still running\n"
                    "The expected bytes must cover every copy of the phase, whole boxes included.",
                    site=self.copies[0].site,
                    warp=self.copies[0].warp,
                )
            self.phase += 1
            self.pending, self.released = self.expected, self.gathering.copy()

    def unfinished(self) -> list[Operation]:
        self.signals = [operation for operation in self.signals if not operation.done]
        return self.signals

    def ticket(self, warp: Warp, site: Instruction) -> Ticket | None:
        """The checker's record of a copy whose completion is seen through this barrier."""
        if not warp.check:
            return None
        warp.check.signal_barrier(warp, site, self)
        return warp.check.issue(warp, site, ("mbarrier", self.offset))


class _Barriers(dict[int, Mbarrier]):
    """A cluster's barriers, by offset in its shared memory."""


def barrier_at(warp: Warp, site: Instruction, offset: int) -> Mbarrier:
    barrier, region = warp.cluster.state(_Barriers).get(offset), warp.cluster.shared
    if barrier is None:
        raise FaultError(
            f"there is no mbarrier at {region.describe(offset)}\n"
            "Initialise it, and synchronise the threads that use it after that."
        )
    if region.units(8).item(offset >> 3) != _MARK:
        raise FaultError(f"{barrier} has been overwritten\nKeep other data out of its 8 bytes.")
    if warp.check:
        warp.check.use_barrier(warp, site, barrier)
    return barrier


def offset_of(warp: Warp, pointer: Pointer, lane: int) -> int:
    return memory.shared_offset(warp, warp.address(pointer, lane), pointer.space, 8, 8)[1]


def barriers_of(warp: Warp, site: Instruction, pointer: Pointer) -> Iterator[tuple[Mbarrier, int]]:
    """Each barrier that the active lanes name, with those lanes."""
    for _, lanes in warp.groups(pointer.slot):
        yield barrier_at(warp, site, offset_of(warp, pointer, first_lane(lanes))), lanes


def multicast(warp: Warp, offset: int, ranks: int | None) -> list[int]:
    """The same shared offset in each block of a mask."""
    size, pitch = warp.grid.cluster_size, warp.cluster.shared.pitch
    if ranks is None:
        return [offset]
    if ranks >> size:
        raise FaultError(f"the multicast mask {ranks:#b} names blocks beyond the cluster's {size}")
    return [rank * pitch + offset % pitch for rank in range(size) if ranks >> rank & 1]


def _total(warp: Warp, slot: int, lanes: int) -> int:
    return sum(value * part.bit_count() for value, part in warp.groups(slot, lanes))


@decodes("mbarrier.init")
def _initialise(d: Decoder) -> Run:
    d.type()
    pointer, count, site = d.pointer(0, d.space()), d.source(1), d.site

    def run(warp: Warp, r: Registers) -> None:
        for value, lanes in warp.groups(count):
            if not 1 <= value <= _LIMIT:
                message = f"an mbarrier's count is 1 to {_LIMIT}, not {value}"
                raise FaultError(message, first_lane(lanes))
        memory.store(warp, site, pointer, warp.filled(_MARK, np.uint64), warp.mask)
        for lane in warp.each_lane():
            offset = offset_of(warp, pointer, lane)
            barrier = Mbarrier(warp.cluster.shared, offset, warp.value(count, lane))
            barrier.initialised = warp.check.stamp(warp, site, lane) if warp.check else 0
            warp.cluster.state(_Barriers)[offset] = barrier

    return run


@decodes("mbarrier.inval")
def _invalidate(d: Decoder) -> Run:
    d.type()
    pointer = d.pointer(0, d.space())

    def run(warp: Warp, r: Registers) -> None:
        for lane in warp.each_lane():
            warp.cluster.state(_Barriers).pop(offset_of(warp, pointer, lane), None)

    return run


@decodes(
    *(f"mbarrier.{name}{tx}" for name in ("arrive", "arrive_drop") for tx in ("", ".expect_tx"))
)
def _arrive(d: Decoder) -> Run:
    drops, expects = "arrive_drop" in d.opcode, "expect_tx" in d.opcode
    d.take("noComplete")
    semantics = d.semantics("release", BLOCK)
    pointer, state, site = d.pointer(1, d.space()), d.result(0, d.type()), d.site
    amount = d.source(2) if len(d.operands) > 2 else None
    if d.scalar(0) == "_":
        site.writes.clear()

    def run(warp: Warp, r: Registers) -> None:
        warp.grid.progress += 1
        for barrier, lanes in barriers_of(warp, site, pointer):
            distance = BLOCK if barrier.rank == warp.block.rank else CLUSTER
            clock = warp.check.arrival(warp, semantics, distance, lanes) if warp.check else None
            total = lanes.bit_count() if amount is None else _total(warp, amount, lanes)
            arrivals = lanes.bit_count() if expects else total
            if site.writes:
                token = np.uint64(barrier.phase << _PHASE_SHIFT | barrier.pending)
                r[state] = np.where(flags_of(lanes, warp.batch), token, r[state])
            barrier.expected -= arrivals * drops
            barrier.update(arrivals, total * expects, clock, distance)

    return run


@decodes("mbarrier.expect_tx", "mbarrier.complete_tx")
def _count_bytes(d: Decoder) -> Run:
    sign = 1 if "expect_tx" in d.opcode else -1
    d.semantics("relaxed", BLOCK)
    d.type()
    pointer, amount, site = d.pointer(0, d.space()), d.source(1), d.site

    def run(warp: Warp, r: Registers) -> None:
        warp.grid.progress += 1
        for barrier, lanes in barriers_of(warp, site, pointer):
            barrier.update(0, sign * _total(warp, amount, lanes))

    return run


@decodes("mbarrier.pending_count")
def _pending_count(d: Decoder) -> Run:
    return d.lanewise(lambda state: state.astype(np.uint32), "u32", d.type())


@decodes("mbarrier.try_wait", "mbarrier.test_wait")
def _wait(d: Decoder) -> Run:
    """Blocks, and answers false only when nothing else can move."""
    by_parity = d.take("parity")
    semantics = d.semantics("acquire", BLOCK)
    d.type()
    pointer, result, site = d.pointer(1, d.space()), d.result(0, "pred"), d.site
    operand, shift = d.source(2, "b32" if by_parity else "b64"), 0 if by_parity else _PHASE_SHIFT
    site.plain = False

    def run(warp: Warp, r: Registers) -> Wait | None:
        tests = [
            (barrier, value >> shift & 1, part)
            for barrier, lanes in barriers_of(warp, site, pointer)
            for value, part in warp.groups(operand, lanes)
        ]
        if any(barrier.rank != warp.block.rank for barrier, _, _ in tests):
            raise FaultError(
                "a thread waits on another block's mbarrier\nIt can only arrive there."
            )

        def open_tests() -> list[tuple[Mbarrier, int, int]]:
            return [test for test in tests if test[0].phase & 1 == test[1]]

        def answer() -> None:
            passed = 0
            for barrier, parity, lanes in tests:
                if barrier.phase & 1 != parity:
                    passed |= lanes
                    for distance, clock in enumerate(barrier.released):
                        if warp.check and clock:
                            warp.check.receive(warp, semantics, distance, clock, lanes)
            warp.write(result, flags_of(passed, warp.batch))

        def describe() -> str:
            barrier, parity, _ = (open_tests() or tests)[0]
            return f"parity {parity} of {barrier.status()}"

        if not open_tests():
            answer()
            return None
        return Wait(
            lambda: not open_tests(),
            describe,
            answer,
            lambda: [op for barrier, _, _ in open_tests() for op in barrier.unfinished()[:1]],
            polls="shared",
        )

    return run
