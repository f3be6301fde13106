"""cp.async, bulk and tensor copies, and asynchronous stores (PTX ISA 9.7.9.12 and 9.7.9.25).

A copy into shared memory poisons its destination when it is issued and fills it when it finishes.
A copy out of shared memory reads its source when it finishes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from tilegen.sim import memory
from tilegen.sim.check.clocks import Ticket
from tilegen.sim.decode import Decoder, Instruction, Pointer, Run, UnsupportedError, decodes
from tilegen.sim.isa import mbarrier
from tilegen.sim.isa.atomics import REDUCTIONS, reduction, update
from tilegen.sim.isa.load_store import packer, vector_shape
from tilegen.sim.lanes import UNIT, Array, Registers, select, split
from tilegen.sim.machine import Groups, Operation, Wait, Warp, wait_for
from tilegen.sim.memory import FaultError, Place, Region
from tilegen.sim.tensor_map import SWIZZLE_BYTES, TiledTensor, Window, mode_of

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
    data = np.zeros((warp.batch, 32, width), np.uint8)
    for size, lanes in split(warp.control(sizes), warp.mask):
        if size > width:
            raise FaultError(f"cp.async reads {size} bytes into {width}")
        if size == width:
            data |= memory.load(warp, site, source, width, lanes).view(np.uint8).reshape(data.shape)
        elif size:
            for region, place in memory.locate(warp, source, width, lanes, size):
                assert place.lanes is not None
                offsets = np.add.outer(place.offsets, np.arange(size)).ravel()
                part = Place(offsets, 1, place.lanes.repeat(size))
                values = memory.read(warp, site, region, part)
                data[:, place.lanes, :size] = values.reshape(warp.batch, -1, size)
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
        if sizes is None or not warp.true_lanes(sizes != width):
            data = memory.load(warp, site, source, width, warp.mask)
        else:
            data = _read_partly(warp, site, source, width, sizes)
        ((region, place),) = memory.locate(warp, target, width, warp.mask)
        assert place.lanes is not None
        data = select(data, place.lanes)
        stamp = warp.check.copy_to_shared(warp, site, place, data) if warp.check else 0
        warp.cluster.shared.poison(place)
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
    """Sends a copy into shared memory: to which blocks, and which mbarrier counts its bytes."""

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
        ranks = None if self.ranks is None else warp.value(self.ranks, lane)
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

    def send_value(self, warp: Warp, lane: int, target: Pointer, value: Array) -> None:
        """Starts the copy of one value for each cluster of the batch to the lane's `target`."""
        size, address = value.itemsize, warp.address(target, lane)
        _, offset = memory.shared_offset(warp, address, target.space, size, size)
        self.send(warp, lane, offset, lambda to: Place(np.array([to]), size), value.copy, size)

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
            region.poison(place)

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
    target: tuple[Region, Place | Window] | None,
    atomic: bool,
) -> None:
    """Starts a copy from shared to global memory, in the lane's bulk group."""
    region, held, stamps = warp.cluster.shared, [], [0, 0]
    if check := warp.check:
        tickets = [check.issue(warp, site, (stage, warp.number)) for stage in ("read", "written")]
        check.engine_read(tickets[0], region, source)
        if target:
            check.engine_write(tickets[1], *target, atomic=atomic)
        stamps = [ticket.stamp for ticket in tickets]
    reading = Operation(warp, site, lambda: held.append(region.read(source))).start()
    writing = Operation(warp, site, lambda: write(held.pop()), [reading]).start()
    warp.state(_BulkReads).entries.append((1 << lane, reading, stamps[0]))
    warp.state(_BulkWrites).entries.append((1 << lane, writing, stamps[1]))


def _write_out(region: Region, place: Place, combine: Combine | None, data: Array) -> None:
    if combine:
        update(region, place, combine, [data])
    else:
        region.write(place, data)


def _run_of(start: Array | int, size: int) -> Place:
    return Place(np.add.outer(start, np.arange(0, size, 16)).ravel(), 16)


def _locate_run(warp: Warp, pointer: Pointer, lane: int, size: int) -> tuple[Region, Array]:
    """The region, and the start there: one in shared memory, else one for each cluster."""
    beyond = max((warp.registers[pointer.slot][lane::32] + pointer.offset % 16) % 16)
    if size % 16 or beyond:
        raise FaultError(
            f"misaligned bulk copy of {size} bytes, at {beyond} beyond a multiple of 16\n"
            "Its size and both addresses must be multiples of 16 bytes.",
            lane,
        )
    if pointer.space != "global":
        _, offset = memory.shared_offset(warp, warp.address(pointer, lane), pointer.space, size, 16)
        return warp.cluster.shared, np.array([offset])
    region, offsets = memory.global_offsets(warp, pointer, lane)
    region.require(int(offsets.min()), int(offsets.max()) + size, lane)
    return region, offsets


def _delivery(d: Decoder, operand: int, combine: Combine | None = None) -> Delivery:
    mask = operand + 1 + ("im2col" in d.opcode)
    ranks = d.source(mask, "b16", wider=True) if d.take("multicast::cluster") else None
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
            place_at, data = partial(_run_of, size=size), partial(origin.read, read)
            ticket = delivery.send(warp, lane, start.item(), place_at, data, size)
            if warp.check and ticket:
                warp.check.engine_read(ticket, origin, read)
            return
        write = partial(_write_out, into, written, combine)
        _send_out(warp, site, lane, read, write, (into, written), bool(combine))

    def run(warp: Warp, r: Registers) -> None:
        for lane in warp.each_lane():
            if size := warp.value(length, lane):
                copy(warp, lane, size)

    return run


def coordinates_of(d: Decoder, operand: int) -> list[int]:
    """The registers with a tensor copy's coordinates, and after them any im2col offsets."""
    slots = [d.source(name) for name in d.address(operand).coordinates]
    return slots + (d.sources(3, len(slots) - 2, "b16") if "im2col" in d.opcode else [])


def as_coordinate(values: Array) -> Array:
    """Coordinates are signed, and offsets, which have 16 bits, are not."""
    return (values.view(np.int32) if values.itemsize == 4 else values).astype(np.int64)


class _TensorOperands:
    """`[map, {coordinates}]` and the shared address of a tensor copy."""

    def __init__(self, d: Decoder) -> None:
        self.rank = int(d.choose(("1d", "2d", "3d", "4d", "5d"))[0])
        self.mode = mode_of(d.modifiers)
        d.ignore("tile", "im2col", "L2::cache_hint")
        spaces = d.space(), d.space()
        self.storing = spaces[0] == "global"
        self.shared = d.pointer(int(self.storing), spaces[self.storing])
        self.map = d.pointer(1 - self.storing, "generic")
        if self.mode not in ("tile", *(["scatter4"] if self.storing else ["gather4", "im2col"])):
            raise ValueError(f"it cannot copy that way in {self.mode} mode")
        count = 5 if self.mode.endswith("4") else self.rank
        d.vector(d.address(1 - self.storing).coordinates, count)
        self.coordinates = coordinates_of(d, 1 - self.storing)

    def evaluate(self, warp: Warp, lane: int) -> tuple[TiledTensor, Array, int]:
        address = warp.address(self.map, lane)
        if self.map.space == "param":
            address += memory.WINDOWS["param"] << memory.WINDOW_BITS
        region, at = memory.global_offset(warp, address, lane)
        tensor = warp.grid.tensors.get(region.data[max(at, 0) : at + 128].tobytes())
        if tensor is None or tensor.rank != self.rank:
            raise FaultError(f"{region.describe(at)} is not a tensor map of rank {self.rank}", lane)
        tensor = tensor.in_mode(self.mode)
        address, space = warp.address(self.shared, lane), self.shared.space
        _, offset = memory.shared_offset(warp, address, space, tensor.shared_bytes, 128)
        width = SWIZZLE_BYTES[tensor.swizzle]
        if width and (offset + tensor.shared_bytes) % width:
            raise FaultError(f"a swizzled box must end on a multiple of {width} bytes", lane)
        values = [as_coordinate(warp.registers[slot][lane::32]) for slot in self.coordinates]
        return tensor, np.array(values).T, offset


@decodes("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def _tensor(d: Decoder) -> Run:
    if any(modifier.startswith(("im2col_", "im2col::")) for modifier in d.modifiers):
        raise UnsupportedError("of the im2col modes, it has only the plain load")
    operands, name, site = _TensorOperands(d), d.choose(REDUCTIONS, ""), d.site
    d.choose(["bulk_group" if operands.storing else _COMPLETE_TX])
    delivery = None if operands.storing else _delivery(d, 2)

    def load(warp: Warp, lane: int, delivery: Delivery) -> None:
        tensor, coordinates, offset = operands.evaluate(warp, lane)
        window = tensor.window(coordinates, False)
        data = partial(tensor.gather, window, warp.batch)
        ticket = delivery.send(warp, lane, offset, tensor.shared_place, data, tensor.box_bytes)
        if warp.check and ticket and window:
            warp.check.engine_read(ticket, tensor.region, window)

    def store(warp: Warp, lane: int) -> None:
        tensor, coordinates, offset = operands.evaluate(warp, lane)
        window = tensor.window(coordinates, True)
        if tensor.bits < 8 and (name or (tensor.padded and tensor.bits < 6)):
            raise FaultError("this packed data type cannot be stored or reduced in this way", lane)
        reach = int(coordinates[:, 0].max()) * tensor.bits // 8 // tensor.element_bytes
        if window and tensor.overruns() and reach + tensor.counts[0] > tensor.extents[0]:
            message = "a tensor store is clipped in units of 16 bytes, so it writes past its rows"
            warp.warn("tensor store", site, message)
        combine = reduction(name, tensor.type) if name else None

        def write(chunks: Array) -> None:
            if window:
                _write_out(tensor.region, window.place(), combine, tensor.inside(chunks, window))

        target = (tensor.region, window) if window else None
        _send_out(warp, site, lane, tensor.shared_place(offset), write, target, bool(name))

    def run(warp: Warp, r: Registers) -> None:
        for lane in warp.each_lane():
            load(warp, lane, delivery) if delivery else store(warp, lane)

    return run


@decodes(f"st.async.{_COMPLETE_TX}", f"red.async.{_COMPLETE_TX}")
def _remote_store(d: Decoder) -> Run:
    d.semantics("weak")
    pointer, name = d.pointer(0, d.space()), d.choose(REDUCTIONS, "")
    kind, count = vector_shape(d)
    pack = packer(d, 1, kind, count)
    delivery = _delivery(d, 2, reduction(name, kind) if name else None)

    def run(warp: Warp, r: Registers) -> None:
        values = pack(r)
        for lane in warp.each_lane():
            delivery.send_value(warp, lane, pointer, values[lane::32])

    return run
