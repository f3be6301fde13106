"""cp.async, bulk and tensor copies, and asynchronous stores (PTX ISA 9.7.9.12 and 9.7.9.25).

A copy into shared memory poisons its destination when it is issued and fills it when it finishes.
A copy out of shared memory reads its source when it finishes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilegen.sim import memory
from tilegen.sim.check.clocks import Ticket
from tilegen.sim.decode import Decoder, Instruction, Pointer, Run, UnsupportedError, decodes
from tilegen.sim.isa import mbarrier
from tilegen.sim.isa.access import packer, vector_shape
from tilegen.sim.isa.atomics import REDUCTIONS, reduction
from tilegen.sim.lanes import UNIT, Array, Registers, mask_of, split
from tilegen.sim.machine import Groups, Operation, Wait, Warp, wait_for
from tilegen.sim.memory import FaultError, Place, Region
from tilegen.sim.tensor_map import SWIZZLE_BYTES, TiledTensor, Window

_POISON = {size: np.full(size, 0xFF, np.uint8).view(UNIT[size]) for size in UNIT}
_COMPLETE_TX = "mbarrier::complete_tx::bytes"
Combine = Callable[[Array, Array], Array]


class _Copies(Groups):
    """cp.async groups."""


class _BulkReads(Groups):
    """Bulk groups, as far as the reading of their sources."""


class _BulkWrites(Groups):
    """Bulk groups, to their end."""


def _read_partly(warp: Warp, site: Instruction, source: Pointer, width: int, sizes: Array) -> Array:
    """The first `sizes` bytes that each lane points at, and zeros after them."""
    data = np.zeros((32, width), np.uint8)
    for size, lanes in split(sizes, warp.mask):
        if size > width:
            raise FaultError(f"cp.async reads {size} bytes into {width}")
        if size == width:
            data |= memory.load(warp, site, source, width, lanes).view(np.uint8).reshape(32, width)
        elif size:
            for region, place in memory.locate(warp, source, width, lanes, size):
                offsets = np.add.outer(place.offsets, np.arange(size))
                data[place.lanes, :size] = region.data[offsets]
                if warp.check and place.lanes is not None:
                    part = Place(offsets.ravel(), 1, place.lanes.repeat(size))
                    warp.check.load(warp, site, region, part, "weak")
    return data.ravel().view(UNIT[width])


@decodes("cp.async")
def _copy(d: Decoder) -> Run:
    d.choose(("ca", "cg"))
    hinted = d.take("L2::cache_hint")
    d.ignore("L2::")
    target, source, width = d.pointer(0, d.space()), d.pointer(1, d.space()), d.literal(2)
    if width not in (4, 8, 16) or target.space != "shared":
        raise ValueError("it copies 4, 8 or 16 bytes to shared memory")
    limit, site = None, d.site
    if len(d.operands) - hinted > 3:
        found = d.names.find(d.scalar(3))
        limit = d.source(3, "pred" if isinstance(found, int) and d.bits(found) == 1 else "b32")

    def run(warp: Warp, r: Registers) -> None:
        sizes = None if limit is None else r[limit]
        if sizes is not None and sizes.dtype == bool:
            sizes = ~sizes * np.uint32(width)
        if sizes is None or not warp.mask & mask_of(sizes != width):
            data = memory.load(warp, site, source, width, warp.mask)
        else:
            data = _read_partly(warp, site, source, width, sizes)
        ((region, place),) = memory.locate(warp, target, width, warp.mask)
        if len(place.index) < 32:
            data = data[place.lanes]
        stamp = warp.check.copy_to_shared(warp, site, place, data) if warp.check else 0
        region.write(place, _POISON[width])
        operation = Operation(warp, site, lambda: region.write(place, data)).start()
        warp.state(_Copies).entries.append((warp.mask, operation, stamp))

    return run


@decodes("cp.async.commit_group")
def _commit(d: Decoder) -> Run:
    return lambda warp, r: warp.state(_Copies).commit(warp.mask)


@decodes("cp.async.bulk.commit_group")
def _commit_bulk(d: Decoder) -> Run:
    def run(warp: Warp, r: Registers) -> None:
        warp.state(_BulkReads).commit(warp.mask)
        warp.state(_BulkWrites).commit(warp.mask)

    return run


@decodes("cp.async.wait_group", "cp.async.wait_all", "cp.async.bulk.wait_group")
def _wait(d: Decoder) -> Run:
    keep = min(d.literal(0), 64) if d.operands else None
    kinds: list[type[Groups]] = [_Copies]
    if "bulk" in d.opcode:
        kinds = [_BulkReads] if d.take("read") else [_BulkReads, _BulkWrites]
    d.site.plain = False

    def run(warp: Warp, r: Registers) -> Wait | None:
        if keep is None:
            warp.state(_Copies).commit(warp.mask)
        retired = [warp.state(kind).retire(warp.mask, keep or 0) for kind in kinds]

        def then() -> None:
            for _, stamp in retired:
                if warp.check and stamp:
                    warp.check.learn(warp, stamp)

        return wait_for([operation for due, _ in retired for operation in due], then)

    return run


@decodes("cp.async.mbarrier.arrive")
def _arrive_after_copies(d: Decoder) -> Run:
    counted = d.take("noinc")
    d.type()
    pointer, site = d.pointer(0, d.space()), d.site

    def arrive(warp: Warp, barrier: mbarrier.Mbarrier, lanes: int) -> None:
        groups, clock = warp.state(_Copies), None
        earlier = [op for mask, op, _ in groups.entries if op and mask & lanes and not op.done]
        if warp.check:
            latest = max((stamp for mask, _, stamp in groups.entries if mask & lanes), default=0)
            clock = warp.check.release(warp).including(latest)
        groups.forget_finished()
        count = lanes.bit_count()
        barrier.pending += 0 if counted else count
        arrival = Operation(warp, site, lambda: barrier.update(count, 0, clock), earlier)
        barrier.signals.append(arrival.start())

    def run(warp: Warp, r: Registers) -> None:
        for barrier, lanes in mbarrier.barriers_of(warp, site, pointer):
            arrive(warp, barrier, lanes)

    return run


@dataclass
class Delivery:
    """The operands of a copy into shared memory that say who hears of it."""

    site: Instruction
    barrier: Pointer
    ranks: int | None
    paired: bool = False
    combine: Combine | None = None
    everyone: bool = False
    """Whether it goes to the whole cluster, with no mask."""

    def send(
        self,
        warp: Warp,
        lane: int,
        offset: int,
        place_at: Callable[[int], Place],
        data: Callable[[], Array],
        size: int,
    ) -> Ticket | None:
        """Starts the copy to `offset` in each target block."""
        pitch, ticket = warp.cluster.shared.pitch, None
        signal = mbarrier.offset_of(warp, self.barrier, lane)
        ranks = None if self.ranks is None else int(warp.registers[self.ranks][lane])
        if self.everyone:
            ranks = (1 << warp.grid.cluster_size) - 1
        for target in mbarrier.multicast(warp, offset, ranks):
            # A pair's copy signals the block of the target's pair that the barrier's address picks.
            rank = target // pitch & ~1 | signal // pitch & 1 if self.paired else target // pitch
            if ranks is None and rank != signal // pitch:
                raise FaultError("a copy's mbarrier is not in the block that receives the data")
            barrier = mbarrier.barrier_at(warp, self.site, rank * pitch + signal % pitch)
            ticket = self._start(warp, barrier, place_at(target), data, size)
        return ticket

    def _start(
        self,
        warp: Warp,
        barrier: mbarrier.Mbarrier,
        place: Place,
        data: Callable[[], Array],
        size: int,
    ) -> Ticket | None:
        region, combine = warp.cluster.shared, self.combine
        ticket = barrier.ticket(warp, self.site)
        if warp.check and ticket:
            warp.check.engine_write(ticket, region, place, atomic=combine is not None)
        if not combine:
            region.write(place, _POISON[place.width])

        def finish() -> None:
            region.write(place, combine(region.read(place), data()) if combine else data())
            barrier.update(0, -size, ticket and ticket.completion())

        operation = Operation(warp, self.site, finish)
        barrier.signals.append(operation)
        barrier.copies.append(operation.start())
        return ticket


def _send_out(
    warp: Warp,
    site: Instruction,
    lane: int,
    source: Place,
    write: Callable[[Array], None],
    target: Callable[[], tuple[Region, Place | Window] | None],
    atomic: bool,
) -> None:
    """Starts a copy from shared to global memory, in the lane's bulk group."""
    region, held, stamps = warp.cluster.shared, [], [0, 0]
    if check := warp.check:
        tickets = [check.issue(warp, site, (stage, warp.number)) for stage in ("read", "written")]
        check.engine_read(tickets[0], region, source)
        if found := target():
            check.engine_write(tickets[1], *found, atomic=atomic)
        stamps = [ticket.stamp for ticket in tickets]
    reading = Operation(warp, site, lambda: held.append(region.read(source))).start()
    writing = Operation(warp, site, lambda: write(held.pop()), [reading]).start()
    warp.state(_BulkReads).entries.append((1 << lane, reading, stamps[0]))
    warp.state(_BulkWrites).entries.append((1 << lane, writing, stamps[1]))


def _run_of(offset: int, size: int) -> Place:
    return Place(np.arange(offset, offset + size, 16), 16)


def _locate_run(warp: Warp, pointer: Pointer, lane: int, size: int) -> tuple[Region, int]:
    address = warp.address(pointer, lane)
    if size % 16 or address % 16:
        raise FaultError(
            f"misaligned bulk copy of {size} bytes, at {address % 16} beyond a multiple of 16\n"
            "Its size and both addresses must be multiples of 16 bytes.",
            lane,
        )
    if pointer.space != "global":
        return warp.cluster.shared, memory.shared_offset(warp, address, pointer.space, size, 16)[1]
    region, offset = memory.global_offset(warp, address, lane)
    region.require(offset, offset + size, lane)
    return region, offset


def _delivery(d: Decoder, operand: int, combine: Combine | None = None) -> Delivery:
    ranks = d.source(operand + 1, "b16", wider=True) if d.take("multicast::cluster") else None
    paired = d.choose(("cta_group::1", "cta_group::2"), "") == "cta_group::2"
    return Delivery(d.site, d.pointer(operand, "cluster"), ranks, paired, combine)


@decodes("cp.async.bulk", "cp.reduce.async.bulk")
def _bulk(d: Decoder) -> Run:
    target, source = d.pointer(0, d.space()), d.pointer(1, d.space())
    length, site, name = d.source(2), d.site, d.choose(REDUCTIONS, "")
    d.ignore("L2::", "noftz")
    combine = reduction(name, d.type()) if name else None
    by_barrier = d.choose((_COMPLETE_TX, "bulk_group")) == _COMPLETE_TX
    delivery = _delivery(d, 3, combine) if by_barrier else None

    def copy(warp: Warp, lane: int, size: int) -> None:
        (into, start), (origin, at) = (_locate_run(warp, p, lane, size) for p in (target, source))
        read, written = _run_of(at, size), _run_of(start, size)
        if delivery:
            ticket = delivery.send(
                warp, lane, start, lambda to: _run_of(to, size), lambda: origin.read(read), size
            )
            if warp.check and ticket:
                warp.check.engine_read(ticket, origin, read)
            return

        def write(data: Array) -> None:
            into.write(written, combine(into.read(written), data) if combine else data)

        _send_out(warp, site, lane, read, write, lambda: (into, written), bool(combine))

    def run(warp: Warp, r: Registers) -> None:
        for lane in warp.each_lane():
            if size := int(r[length][lane]):
                copy(warp, lane, size)

    return run


class _TensorOperands:
    """`[map, {coordinates}]` and the shared address of a tensor copy."""

    def __init__(self, d: Decoder) -> None:
        self.rank = int(d.choose(("1d", "2d", "3d", "4d", "5d"))[0])
        d.take("tile")
        d.take("L2::cache_hint")
        spaces = d.space(), d.space()
        self.storing = spaces[0] == "global"
        self.shared = d.pointer(int(self.storing), spaces[self.storing])
        self.map = d.pointer(1 - self.storing, "generic")
        names = d.vector(d.address(1 - self.storing).coordinates, self.rank)
        self.coordinates = [d.source(name) for name in names]

    def evaluate(self, warp: Warp, lane: int) -> tuple[TiledTensor, list[int], int]:
        address = warp.address(self.map, lane)
        if self.map.space == "param":
            address += memory.WINDOWS["param"] << memory.WINDOW_BITS
        region, at = memory.global_offset(warp, address, lane)
        tensor = warp.grid.tensors.get(region.data[max(at, 0) : at + 128].tobytes())
        if tensor is None or tensor.rank != self.rank:
            raise FaultError(f"{region.describe(at)} is not a tensor map of rank {self.rank}", lane)
        address, space = warp.address(self.shared, lane), self.shared.space
        _, offset = memory.shared_offset(warp, address, space, tensor.shared_bytes, 128)
        width = SWIZZLE_BYTES[tensor.swizzle]
        if width and (offset + tensor.shared_bytes) % width:
            raise FaultError(f"a swizzled box must end on a multiple of {width} bytes", lane)
        values = [warp.registers[slot].item(lane) for slot in self.coordinates]
        return tensor, [value - (value >> 31 << 32) for value in values], offset


@decodes("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def _tensor(d: Decoder) -> Run:
    if any(modifier.startswith(("im2col", "tile::")) for modifier in d.modifiers):
        raise UnsupportedError("it has only the tiled mode of tensor copies")
    operands, name, site = _TensorOperands(d), d.choose(REDUCTIONS, ""), d.site
    d.choose(["bulk_group" if operands.storing else _COMPLETE_TX])
    delivery = None if operands.storing else _delivery(d, 2)

    def load(warp: Warp, lane: int, delivery: Delivery) -> None:
        tensor, coordinates, offset = operands.evaluate(warp, lane)
        window = tensor.window(coordinates, False)
        ticket = delivery.send(
            warp, lane, offset, tensor.shared_place, lambda: tensor.gather(window), tensor.box_bytes
        )
        if warp.check and ticket and window:
            warp.check.engine_read(ticket, tensor.region, window)

    def store(warp: Warp, lane: int) -> None:
        tensor, coordinates, offset = operands.evaluate(warp, lane)
        window = tensor.window(coordinates, True)
        if (
            tensor.type[0] == "b"
            and tensor.bits < 8
            and (name or (tensor.padded and tensor.bits < 6))
        ):
            raise FaultError("this packed data type cannot be stored or reduced in this way", lane)

        def write(chunks: Array) -> None:
            if window:
                data = tensor.inside(chunks, window)
                if name:
                    data = reduction(name, tensor.type)(window.view.copy(), data.copy())
                tensor.region.assign(window.view, ..., data)

        def target() -> tuple[Region, Place | Window] | None:
            return (tensor.region, window) if window else None

        _send_out(warp, site, lane, tensor.shared_place(offset), write, target, bool(name))

    def run(warp: Warp, r: Registers) -> None:
        for lane in warp.each_lane():
            load(warp, lane, delivery) if delivery else store(warp, lane)

    return run


@decodes(f"st.async.{_COMPLETE_TX}", f"red.async.{_COMPLETE_TX}")
def _remote_store(d: Decoder) -> Run:
    d.order("")
    pointer, name = d.pointer(0, d.space()), d.choose(REDUCTIONS, "")
    kind, count = vector_shape(d)
    pack = packer(d, 1, kind, count)
    delivery = _delivery(d, 2, reduction(name, kind) if name else None)

    def send(warp: Warp, lane: int, value: Array) -> None:
        size, address = value.itemsize, warp.address(pointer, lane)
        _, offset = memory.shared_offset(warp, address, pointer.space, size, size)
        delivery.send(warp, lane, offset, lambda to: Place(np.array([to]), size), value.copy, size)

    def run(warp: Warp, r: Registers) -> None:
        values = pack(r)
        for lane in warp.each_lane():
            send(warp, lane, values[lane : lane + 1])

    return run
