"""Tensor memory: allocation, loads, stores, waits and fences (PTX ISA 9.7.16.1 to 9.7.16.8).

Loads and stores take effect at once; the checker holds them open until their wait.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from tilegen.sim import memory
from tilegen.sim.decode import Decoder, Instruction, Run, decodes
from tilegen.sim.isa.load_store import fence
from tilegen.sim.lanes import Array, Registers
from tilegen.sim.machine import Block, Operation, Wait, Warp
from tilegen.sim.memory import FaultError, Place, Region

LANES, COLUMNS = 128, 512
_BAND = 16  # Every access covers whole bands of lanes, so the checker follows bands.
_REGISTERS = {"32x32b": 1, "16x64b": 1, "16x128b": 2, "16x256b": 4, "16x32bx2": 1}
"""For each repetition of a shape."""
CTA_GROUPS = ("cta_group::1", "cta_group::2")


class TensorMemory(Region):
    """A block's tensor memory. For the checker, offset `band * 512 + column` is 16 lanes of it."""

    def __init__(self) -> None:
        cells = LANES // _BAND * COLUMNS
        super().__init__("tensor", "tensor memory", np.empty(cells, np.uint8), 0, cells)
        self.words = np.empty((0, LANES, COLUMNS), np.uint32)
        """For each cluster of the batch, from the first allocation on."""
        self.allocations: dict[int, tuple[int, Instruction, Warp]] = {}
        """By first column: the width and who asked."""
        self.allocated = 0
        """One bit for each column."""
        self.widest = COLUMNS
        self.permitted = True
        self.last: Operation | None = None
        """The latest MMA or copy; they run in order."""

    def describe(self, offset: int) -> str:
        band, column = divmod(offset, COLUMNS)
        return f"column {column}, lanes {_BAND * band} and up, of tensor memory"

    def require_columns(self, first: int, count: int) -> None:
        if first + count > COLUMNS or ((1 << count) - 1) << first & ~self.allocated:
            held = ", ".join(f"{c} to {c + a[0] - 1}" for c, a in self.allocations.items())
            raise FaultError(
                f"stray access to columns {first} to {first + count - 1} of tensor memory\n"
                f"The block has allocated {held or 'none'}. Add the address that alloc gave."
            )

    def free_start(self, width: int) -> int | None:
        """From the top down, so that a kernel which takes column 0 for granted fails."""
        starts = range(COLUMNS - width, -1, -width)
        return next((c for c in starts if not ((1 << width) - 1) << c & self.allocated), None)

    def require_freed(self) -> None:
        for width, site, warp in self.allocations.values():
            raise FaultError(
                f"the block exits with {width} columns of tensor memory not freed\n"
                "Free them with tcgen05.dealloc after their last use.",
                site=site,
                warp=warp,
            )


@lru_cache(maxsize=1024)
def footprint(bands: tuple[int, ...], first: int, count: int) -> Place:
    return Place(np.add.outer(np.multiply(bands, COLUMNS), range(first, first + count)).ravel(), 1)


def bands_of(lanes: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted({lane // _BAND for lane in lanes}))


ALL_BANDS = bands_of(range(LANES))


def blocks_of(warp: Warp, group: str) -> list[Block]:
    """The block, or both blocks of its pair."""
    if group == "cta_group::1":
        return [warp.block]
    if warp.grid.cluster_size % 2:
        raise FaultError(".cta_group::2 needs a cluster with an even number of blocks")
    pair = warp.cluster.blocks[warp.block.rank & ~1 :][:2]
    if not all(block.running for block in pair):
        raise FaultError("the other block of the pair has exited\nSynchronise both before leaving.")
    return pair


def _width(warp: Warp, slot: int) -> int:
    width = warp.uniform(slot, "the number of columns")
    if width not in (32, 64, 128, 256, 512):
        raise FaultError(f"tensor memory comes in 32, 64, 128, 256 or 512 columns, not {width}")
    return width


@decodes("tcgen05.alloc")
def _allocate(d: Decoder) -> Run:
    d.aligned()
    group, pointer, columns = d.choose(CTA_GROUPS), d.pointer(0, d.space()), d.source(1, d.type())
    site, d.site.plain, d.names.program.tensor_memory = d.site, False, True

    def run(warp: Warp, r: Registers) -> Wait:
        warp.require_all_lanes()
        blocks_of(warp, group)
        tensor, width = warp.block.state(TensorMemory), _width(warp, columns)
        if not tensor.permitted:
            raise FaultError("tensor memory is allocated after the permit was relinquished")
        if width > tensor.widest:
            raise FaultError(
                f"{width} columns of tensor memory are requested after {tensor.widest}\n"
                "A request may not be larger than an earlier one."
            )

        def grant() -> None:
            start = tensor.free_start(width)
            assert start is not None
            tensor.widest, tensor.allocations[start] = width, (width, site, warp)
            tensor.allocated |= ((1 << width) - 1) << start
            if not len(tensor.words):
                tensor.words = np.empty((warp.batch, LANES, COLUMNS), np.uint32)
            tensor.words[..., start : start + width] = warp.grid.poison * 0x01010101
            warp.block.on_exit.append(tensor.require_freed)
            memory.store(warp, site, pointer, warp.filled(start, np.uint32), 1)
            warp.converge(orders_memory=True)

        return Wait(
            lambda: tensor.free_start(width) is not None,
            lambda: f"{width} free columns of tensor memory",
            grant,
        )

    return run


@decodes("tcgen05.dealloc")
def _free(d: Decoder) -> Run:
    d.aligned()
    d.choose(CTA_GROUPS)
    address, columns, site = d.source(0, d.type()), d.source(1), d.site

    def run(warp: Warp, r: Registers) -> None:
        warp.require_all_lanes()
        tensor, width = warp.block.state(TensorMemory), _width(warp, columns)
        start = warp.uniform(address, "the address")
        if tensor.allocations.get(start, (0,))[0] != width:
            raise FaultError(f"{width} columns at {start:#x} are freed but were not allocated")
        if warp.check:
            warp.check.tensor.free(warp, site, tensor, footprint(ALL_BANDS, start, width))
        del tensor.allocations[start]
        tensor.allocated ^= ((1 << width) - 1) << start
        warp.grid.progress += 1

    return run


@decodes("tcgen05.relinquish_alloc_permit")
def _relinquish(d: Decoder) -> Run:
    d.aligned()
    d.choose(CTA_GROUPS)

    def run(warp: Warp, r: Registers) -> None:
        warp.require_all_lanes()
        warp.block.state(TensorMemory).permitted = False

    return run


class _Transfer:
    """Which words a tcgen05.ld or tcgen05.st moves (PTX ISA 9.7.16.2.3.1)."""

    def __init__(self, d: Decoder, stores: bool) -> None:
        d.aligned()
        d.type()
        shape, repeats = d.choose(_REGISTERS), int(d.choose([f"x{2**n}" for n in range(8)])[1:])
        self.count, self.site, self.stores = repeats * _REGISTERS[shape], d.site, stores
        if self.count > 128:
            raise ValueError("it moves more than 128 registers")
        self.halves = d.take("unpack::16b" if stores else "pack::16b")
        self.address = d.pointer(0 if stores else 1, "tensor")
        r, t = np.indices((self.count, 32))
        lane, column = {
            "32x32b": (t, r),
            "16x64b": (t // 4 + 8 * (t % 2), t // 2 % 2 + 2 * r),
            "16x128b": (t // 4 + 8 * (r % 2), t % 4 + 4 * (r // 2)),
            "16x256b": (t // 4 + 8 * (r // 2 % 2), r % 2 + 2 * (t % 4) + 8 * (r // 4)),
            "16x32bx2": (t % 16, r),
        }[shape]
        column = column * (1 + self.halves)
        if shape == "16x32bx2":
            column = column + t // 16 * d.literal(1 if stores else 2)
        self.lanes, self.columns = int(lane.max()) + 1, int(column.max()) + 1 + self.halves
        self.index = lane * COLUMNS + column
        cells = lane // _BAND * COLUMNS + column
        self.cells = np.unique([cells, cells + self.halves])

    def locate(self, warp: Warp) -> tuple[Array, Array]:
        """The block's words, and the index of each register's word among them."""
        warp.require_all_lanes()
        address = warp.uniform(self.address.slot, "the address") + self.address.offset
        (lane, column), own = divmod(address, 1 << 16), 32 * (warp.index % 4)
        if lane < 32 <= own:
            lane += own
            message = f"a warp names lanes of tensor memory from 0, though its own start at {own}"
            warp.warn("tensor lanes", self.site, message)
        if lane % self.lanes or not own <= lane < own + 32:
            raise FaultError(
                f"warp {warp.index} accesses {self.lanes} lanes of tensor memory from lane {lane}\n"
                f"It may access only lanes {own} to {own + 31}, from a multiple of {self.lanes}."
            )
        tensor = warp.block.state(TensorMemory)
        tensor.require_columns(column, self.columns)
        if warp.check:
            place = Place(self.cells + (lane // _BAND * COLUMNS + column), 1)
            warp.check.tensor.transfer(warp, self.site, tensor, place, self.stores)
        starts = np.arange(warp.batch)[:, None] * (LANES * COLUMNS) + (lane * COLUMNS + column)
        return tensor.words.reshape(-1), (self.index[:, None] + starts).reshape(self.count, -1)


@decodes("tcgen05.ld")
def _load(d: Decoder) -> Run:
    transfer = _Transfer(d, False)
    results = d.results(0, transfer.count)

    def run(warp: Warp, r: Registers) -> None:
        words, index = transfer.locate(warp)
        values = words.take(index)
        if transfer.halves:
            values = values & 0xFFFF | words.take(index + 1) << 16
        for slot, row in zip(results, values, strict=True):
            r[slot] = row

    return run


@decodes("tcgen05.st")
def _store(d: Decoder) -> Run:
    transfer = _Transfer(d, True)
    sources = d.sources(len(d.operands) - 1, transfer.count)

    def run(warp: Warp, r: Registers) -> None:
        words, index = transfer.locate(warp)
        values = np.array([r[slot] for slot in sources])
        if transfer.halves:
            words[index], words[index + 1] = values & 0xFFFF, values >> 16
        else:
            words[index] = values

    return run


@decodes("tcgen05.wait::ld", "tcgen05.wait::st")
def _wait(d: Decoder) -> Run:
    d.aligned()
    stores = "wait::st" in d.opcode

    def run(warp: Warp, r: Registers) -> None:
        warp.require_all_lanes()
        if warp.check:
            warp.check.tensor.wait(warp, stores)

    return run


@decodes("tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync")
def _fence(d: Decoder) -> Run:
    return fence(d.site, "tcgen05 before" if "before" in d.opcode else "tcgen05 after")
