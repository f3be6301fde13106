"""Judges each access to shared and global memory against those before it.

Two accesses race when one writes and neither happens before the other, whatever order they ran in.
Excused are two strong accesses, a thread's store of the value that is already there, and a read
beside a compare-and-swap.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tilegen.sim.check import clocks
from tilegen.sim.check.clocks import COLUMN_MASK, HAPPENED, STRONG, TIME_SHIFT, Clock, Ticket, join
from tilegen.sim.check.order import Order
from tilegen.sim.check.record import Record
from tilegen.sim.check.shadow import REPEATS, WRITES, GlobalShadow, Shadow
from tilegen.sim.check.tensor import TensorChecker
from tilegen.sim.decode import Instruction
from tilegen.sim.lanes import UNIT, Array, first_lane
from tilegen.sim.memory import FaultError, Place, Region
from tilegen.sim.tensor_map import Window

if TYPE_CHECKING:
    from tilegen.sim.isa.mbarrier import Mbarrier
    from tilegen.sim.machine import Block, Cluster, Warp

_CLUSTER = clocks.CLUSTER_MASK << clocks.CLUSTER_SHIFT
_RELEASING = ("release", "acq_rel", "sc")
_REMEDIES = {
    "cp.async.bulk": "Wait for that copy first, on its mbarrier or its bulk group",
    "cp.reduce": "Wait for that copy first, on its mbarrier or its bulk group",
    "cp.async": "Wait for that copy's group first",
    "wgmma": "Wait for that MMA's group first",
    "tcgen05.ld": "Finish that load with tcgen05.wait::ld first",
    "tcgen05.st": "Finish that store with tcgen05.wait::st first",
    "tcgen05": "Commit that operation to an mbarrier, and wait on it first",
}


def _swaps(site: Instruction) -> bool:
    """A compare-and-swap loop starts from a plain read, as CUDA's own headers do."""
    return ".cas." in site.text


class Checker(Order):
    """One cluster's. Instructions call it before they touch memory."""

    def __init__(self, record: Record, cluster: Cluster) -> None:
        super().__init__(record, cluster)
        self.shared = Shadow(len(cluster.shared.data), record.cell_bytes)
        self.tensor = TensorChecker(self)
        self.merged: set[int] = set()
        """Times at which several lanes stored one value to one place."""
        self.visits: list[dict[int, int]] = [{} for _ in range(cluster.grid.cluster_size)]
        """By rank and column: the last access that a block must know of before it exits."""
        self.departed: dict[int, Clock] = {}
        self.warn, self.dependent = record.warn, cluster.grid.launch.programmatic

    @cached_property
    def copied(self) -> Array:
        """What cp.async has been asked to put in each byte of shared memory."""
        return np.zeros_like(self.cluster.shared.data)

    def _shadow(self, region: Region, place: Place) -> tuple[Shadow | None, Place]:
        if region.space == "shared":
            return self.shared, place
        shadow, shift = self.record.shadows.get(region, (None, 0))
        return shadow, Place(place.offsets + shift, place.width, place.lanes) if shift else place

    def _unordered(self, region: Region, found: Array, known: Array, clock: Clock) -> Array:
        """Which of the stamps `found` are not known to have happened."""
        late: Array = found > known.take(found & COLUMN_MASK)
        if region.space == "global":
            foreign = (found & _CLUSTER != self.identity) & (found != 0)
            late |= foreign
            for identity in np.unique(found[foreign] & _CLUSTER).tolist() if clock.foreign else ():
                if identity in clock.foreign:
                    theirs = found & _CLUSTER == identity
                    late[theirs] = (
                        found[theirs] > clock.foreign[identity][found[theirs] & COLUMN_MASK]
                    )
        return late

    def _conflicts(
        self, warp: Warp, region: Region, place: Place, found: Array, strong: int
    ) -> Any:
        """Which earlier accesses race with a thread's; None if plainly none does."""
        if not np.count_nonzero(found):
            return None
        clock = self.view(warp)
        late = self._unordered(region, found, clock.rows[HAPPENED], clock)
        if not np.count_nonzero(late):
            return None
        assert place.lanes is not None
        first = self.identity + 32 * warp.number
        late &= found & (_CLUSTER | COLUMN_MASK) != (first + place.lanes)[:, None]
        if strong:
            late &= found & STRONG == 0
        if not np.count_nonzero(late):
            return None
        for mask, clock in self.knowledge[warp.number].private.items():
            outside = (mask >> place.lanes & 1 == 0)[:, None]
            late &= outside | self._unordered(region, found, clock.rows[HAPPENED], clock)
        for stamp in np.unique(found[late]).tolist() if self.merged else ():
            if (
                stamp >> TIME_SHIFT in self.merged
                and stamp & (_CLUSTER | COLUMN_MASK & ~31) == first
            ):
                late &= found != stamp
        return late if np.count_nonzero(late) else None

    def require_order(self, region: Region, place: Place, found: Array, late: Array | None) -> None:
        if late is None or not np.count_nonzero(late):
            return
        at = tuple(np.argwhere(late)[0])
        stamp, wrote = int(found[at]), found.ndim == 2 or at[0] <= REPEATS
        other = self.record.sites[stamp >> TIME_SHIFT]
        offset = int(place.offsets[at[-2]] + at[-1] * place.width // found.shape[-1])
        remedy = next((text for name, text in _REMEDIES.items() if name in other.text), None)
        raise FaultError(
            f"race on {region.describe(offset)}\nNothing orders this access after a "
            f"{'write' if wrote else 'read'} by {self._author(stamp)}. "
            + (f"{remedy}, then synchronise with the thread that waited." if remedy else "")
            + ("" if remedy else "Put a barrier between them, or use atomics."),
            None if place.lanes is None else int(place.lanes[at[-2]]),
            other=other,
        )

    def _author(self, stamp: int) -> str:
        grid, column = self.cluster.grid, stamp & COLUMN_MASK
        cluster = (stamp & _CLUSTER) >> clocks.CLUSTER_SHIFT
        if column >= self.threads:
            elsewhere = f" of block {grid.block_position(cluster, 0)}"
            return "an asynchronous operation" + elsewhere * (stamp & _CLUSTER != self.identity)
        rank, thread = divmod(column, 32 * grid.warps_per_block)
        return f"thread {thread} of block {grid.block_position(cluster, rank)}"

    def note_uninitialised(
        self, site: Instruction, region: Region, place: Place, last: Array
    ) -> None:
        if region.space != "global" and np.count_nonzero(last) < last.size:
            run, cell = np.argwhere(last == 0)[0]
            offset = int(place.offsets[run] + cell * place.width // last.shape[1])
            self.record.uninitialised.setdefault(site, region.describe(offset))

    def _count(self, warp: Warp, site: Instruction, region: Region, place: Place) -> None:
        self.record.count(site, region, place)
        if self.dependent and region.array is not None:
            self._check_dependence(site, self.view(warp))

    def _check_dependence(self, site: Instruction, clock: Clock) -> None:
        if not clock.rows[HAPPENED, self.column("earlier grids")]:
            message = "global memory is used before griddepcontrol.wait in a programmatic launch"
            self.warn("dependent launch", site, message)

    def _thread_stamps(self, warp: Warp, site: Instruction, place: Place, strong: int) -> Array:
        assert place.lanes is not None
        stamps: Array = place.lanes + (self.stamp(warp, site, 0) + strong)
        for rank in place.ranks:
            there = place.offsets // self.cluster.shared.pitch == rank
            for stamp in stamps[there].tolist():
                self._visit(rank, stamp)
        return stamps[:, None]

    def load(self, warp: Warp, site: Instruction, region: Region, place: Place, order: str) -> None:
        self._count(warp, site, region, place)
        shadow, cells = self._shadow(region, place)
        if shadow is None:
            return
        strong = STRONG * (order != "weak")
        stamps = self._thread_stamps(warp, site, place, strong)
        if isinstance(shadow, GlobalShadow) and not shadow.written:
            shadow.defer_read(lambda: cells, stamps)
            return
        table, index = shadow.runs(cells)
        last = table[WRITES].take(index, 0)
        self.note_uninitialised(site, region, place, last)
        if (late := self._conflicts(warp, region, place, last, strong)) is not None:
            repeats = table[REPEATS].take(index, 0)
            unseen = self._conflicts(warp, region, place, repeats, strong)
            late &= (repeats < last) | (False if unseen is None else unseen)
            for stamp in np.unique(last[late]).tolist():
                if _swaps(self.record.sites[stamp >> TIME_SHIFT]):
                    late &= last != stamp
            self.require_order(region, place, last, late)
        shadow.note_read(cells, warp.number, stamps)
        if strong:
            for location, lanes in self._locations(shadow, cells).items():
                self.observe(warp, location, lanes)

    def _locations(self, shadow: Shadow, cells: Place) -> dict[Hashable, int]:
        assert cells.lanes is not None
        locations: dict[Hashable, int] = {}
        for lane, offset in zip(cells.lanes.tolist(), cells.offsets.tolist(), strict=True):
            locations[shadow, offset] = locations.get((shadow, offset), 0) | 1 << lane
        return locations

    def _before_write(self, shadow: Shadow, cells: Place) -> tuple[Array, Array, Array]:
        if isinstance(shadow, GlobalShadow):
            shadow.catch_up()
            shadow.written = True
        table, index = shadow.runs(cells)
        return table, index, table[: shadow.used].take(index, 1)

    def _write(
        self,
        warp: Warp,
        region: Region,
        place: Place,
        stamps: Any,
        values: tuple[Array, Array] | None,
        strong: int,
    ) -> None:
        """A write by threads; `values` are the new ones and a view that holds the old."""
        shadow, cells = self._shadow(region, place)
        assert shadow is not None
        table, index, found = self._before_write(shadow, cells)
        late = self._conflicts(warp, region, place, found, strong)
        if late is not None and _swaps(self.record.sites[-1]):
            late[REPEATS + 1 :] = False
        if late is not None and values:
            new, old = values[0], values[1].take(place.index)
            changed = np.ascontiguousarray(new).view(np.uint8) != old.view(np.uint8)
            self.require_order(
                region, place, found, late & changed.reshape(len(new), -1).any(1)[:, None]
            )
            table[REPEATS][index] = np.where(late[WRITES], stamps, found[REPEATS])
            stamps = np.where(late[WRITES], found[WRITES], stamps)
        else:
            self.require_order(region, place, found, late)
        table[WRITES][index] = stamps

    def _check_lanes_agree(self, region: Region, place: Place, values: Array) -> None:
        index = place.index.tolist()
        if len(set(index)) == len(index):
            return
        assert place.lanes is not None
        self.merged.add(len(self.record.sites) - 1)
        first: dict[int, int] = {}
        for n, at in enumerate(index):
            if values[first.setdefault(at, n)] != values[n]:
                raise FaultError(
                    f"race on {region.describe(at * place.width)}\nLanes {place.lanes[first[at]]} "
                    f"and {place.lanes[n]} store different values there at once. Give each thread "
                    "its own element, or use an atomic or a reduction.",
                    int(place.lanes[n]),
                )

    def store(
        self, warp: Warp, site: Instruction, region: Region, place: Place, order: str, values: Array
    ) -> None:
        self._count(warp, site, region, place)
        if region.space == "shared" or region in self.record.shadows:
            strong = STRONG * (order != "weak")
            stamps = self._thread_stamps(warp, site, place, strong)
            self.knowledge[warp.number].last_store = self.now()
            if not strong:
                self._check_lanes_agree(region, place, values)
            self._write(warp, region, place, stamps, (values, region.units(place.width)), strong)
            if strong:
                self._release_through(warp, region, place, order)

    def _release_through(self, warp: Warp, region: Region, place: Place, order: str) -> None:
        clock = self.release(warp) if order in _RELEASING else self.knowledge[warp.number].fenced
        shadow, cells = self._shadow(region, place)
        if clock and shadow:
            for location in self._locations(shadow, cells):
                self.publish(location, clock)

    def atomic(
        self, warp: Warp, site: Instruction, region: Region, place: Place, order: str
    ) -> None:
        self._count(warp, site, region, place)
        shadow, cells = self._shadow(region, place)
        if shadow is None:
            return
        if shadow is self.shared:
            table, index = shadow.runs(cells)
            self.note_uninitialised(site, region, place, table[WRITES].take(index, 0))
        if self.record.flags and site.writes:
            for location, lanes in self._locations(shadow, cells).items():
                self.observe(warp, location, lanes)
        stamps = self._thread_stamps(warp, site, place, STRONG)
        self._write(warp, region, place, stamps, None, STRONG)
        self._release_through(warp, region, place, order)

    def copy_to_shared(self, warp: Warp, site: Instruction, place: Place, values: Array) -> int:
        """A cp.async; gives its stamp."""
        region, stamp = self.cluster.shared, self.tick(site) + self.threads + warp.number
        self._count(warp, site, region, place)
        self._check_lanes_agree(region, place, values)
        copied = self.copied.view(UNIT[place.width])
        self._write(warp, region, place, stamp, (values, copied), 0)
        copied[place.index] = values
        return stamp

    def _engine_access(self, ticket: Ticket, region: Region, place: Place | Window) -> None:
        counts = self.record.counts[ticket.site]
        size = place.view.size if isinstance(place, Window) else len(place.index) * place.width
        if region.space == "global":
            counts.global_bytes += size
            counts.global_sectors += -(-size // 32)
            if self.dependent:
                self._check_dependence(ticket.site, ticket.clock)
        elif isinstance(place, Place):
            counts.shared_bytes += size
            self._visit(place.offsets.item(0) // self.cluster.shared.pitch, ticket.stamp)

    def engine_read(self, ticket: Ticket, region: Region, where: Place | Window) -> None:
        """A read in the async proxy, which lasts until the ticket's stamp is known."""
        self._engine_access(ticket, region, where)
        shadow = (
            self.shared if region.space == "shared" else self.record.shadows.get(region, [None])[0]
        )
        if shadow is None:
            return

        def place() -> Place:
            return where.place() if isinstance(where, Window) else where

        if isinstance(shadow, GlobalShadow) and not shadow.written:
            shadow.defer_read(lambda: self._shadow(region, place())[1], ticket.stamp)
            return
        own = place()
        cells = self._shadow(region, own)[1]
        table, index = shadow.runs(cells)
        last = table[WRITES].take(index, 0)
        self.note_uninitialised(ticket.site, region, own, last)
        self._check_proxy(ticket, region, own, last)
        shadow.note_read(cells, ("engine", ticket.stamp & COLUMN_MASK), ticket.stamp)

    def _check_proxy(self, ticket: Ticket, region: Region, place: Place, last: Array) -> None:
        clock = ticket.clock

        def unfenced(row: int) -> Array:
            known = np.minimum(clock.rows[row], clock.rows[HAPPENED])
            known[self.generic :] = clock.rows[HAPPENED, self.generic :]
            return self._unordered(region, last, known, clock)

        shared = region.space == "shared"
        if not np.count_nonzero(
            unfenced(clocks.FENCED_BY_WRITER if shared else clocks.GLOBAL_FENCED)
        ):
            return
        self.require_order(region, place, last, unfenced(HAPPENED))
        late = unfenced(clocks.FENCED if shared else clocks.GLOBAL_FENCED)
        if np.count_nonzero(late):
            run, cell = np.argwhere(late)[0]
            stamp = int(last[run, cell])
            raise FaultError(
                f"missing proxy fence before reading {region.describe(int(place.offsets[run]))}\n"
                f"It was written by {self._author(stamp)}; TMA and the tensor cores may not see "
                "that. Run fence.proxy.async in the writers, before the barrier.",
                other=self.record.sites[stamp >> TIME_SHIFT],
            )
        message = "fence.proxy.async comes after the barrier, not in the writers before it"
        self.warn("proxy fence", ticket.site, message)

    def engine_write(
        self, ticket: Ticket, region: Region, where: Place | Window, atomic: bool = False
    ) -> None:
        self._engine_access(ticket, region, where)
        place = where.place() if isinstance(where, Window) else where
        shadow, cells = self._shadow(region, place)
        if shadow is None:
            return
        table, index, found = self._before_write(shadow, cells)
        late = self._unordered(region, found, ticket.clock.rows[HAPPENED], ticket.clock)
        self.require_order(region, place, found, late & (found & STRONG == 0) if atomic else late)
        fenced = ticket.clock.rows[clocks.FENCED]
        columns = found[WRITES] & COLUMN_MASK
        if (
            shadow is self.shared
            and ((columns < self.generic) & (found[WRITES] > fenced[columns])).any()
        ):
            message = "a copy overwrites what threads stored, with no fence.proxy.async between"
            self.warn("proxy fence", ticket.site, message)
        table[WRITES][index] = ticket.stamp | STRONG * atomic

    def count_flops(self, site: Instruction, flops: int) -> None:
        self.record.counts[site].tensor_flops += flops

    def fence(self, warp: Warp, kind: str) -> None:
        mine = self.knowledge[warp.number]
        if kind.startswith("tcgen05"):
            self.tensor.fence(warp, kind.endswith("before"))
        elif kind == "memory":
            mine.fenced = join(mine.fenced, self.release(warp))
        elif kind.endswith("proxy"):
            self.fence_proxy(warp, kind != "global proxy", kind != "shared proxy")
        if kind in ("mbarrier_init", "proxy", "shared proxy"):
            mine.barriers_fenced = self.now()

    def use_barrier(self, warp: Warp, site: Instruction, barrier: Mbarrier) -> None:
        stamp, lane = barrier.initialised, first_lane(warp.mask)
        column = stamp & COLUMN_MASK
        if column // 32 != warp.number and self.view(warp).rows.item(HAPPENED, column) < stamp:
            raise FaultError(
                f"race on {barrier}\nNothing orders this use after its initialisation by "
                f"{self._author(stamp)}. Put a block or cluster barrier after mbarrier.init.",
                other=self.record.sites[stamp >> TIME_SHIFT],
            )
        if barrier.rank != warp.block.rank:
            # An asynchronous signal is followed by its own stamp, not by this thread's.
            direct = "mbarrier." in site.text
            self._visit(barrier.rank, self.stamp(warp, site, lane) if direct else 0)

    def signal_barrier(self, warp: Warp, site: Instruction, barrier: Mbarrier) -> None:
        """A copy engine will signal this barrier."""
        initialiser = self.knowledge[(barrier.initialised & COLUMN_MASK) // 32]
        if initialiser.barriers_fenced < barrier.initialised:
            message = "a copy signals an mbarrier whose mbarrier.init has no fence after it"
            self.warn("mbarrier fence", site, message)

    def passed_block_barrier(
        self, warp: Warp, site: Instruction, arrivals: dict[Warp, int]
    ) -> None:
        if sum(lanes.bit_count() for lanes in arrivals.values()) == warp.grid.threads_per_block:
            return
        mine = self.knowledge[warp.number]
        if mine.last_store > mine.last_release:
            raise FaultError(
                "not all threads reach this barrier: some lanes of the warp went past it\n"
                "Move the barrier out of the condition."
            )
        self.warn("barrier", site, "some threads exit without reaching this barrier")

    def _visit(self, rank: int, stamp: int) -> None:
        if not self.cluster.blocks[rank].running:
            raise FaultError(
                f"block {self.cluster.blocks[rank].position} has exited, but its shared memory is "
                "still in use\nEnd the kernel with a cluster barrier."
            )
        if stamp:
            self.visits[rank][stamp & COLUMN_MASK] = stamp

    def exit_lanes(self, warp: Warp, lanes: int) -> None:
        mine, rank = self.knowledge[warp.number], warp.block.rank
        known = [clock for mask, clock in mine.private.items() if mask & lanes]
        for clock in known or [mine.clock]:
            self.departed[rank] = join(self.departed.get(rank), clock)

    def exit_block(self, block: Block) -> None:
        self.record.cell_bytes = self.shared.cell_bytes
        known = self.departed[block.rank].rows[HAPPENED]
        for column, stamp in self.visits[block.rank].items():
            if known[column] < stamp:
                raise FaultError(
                    f"block {block.position} may exit while this still uses its shared memory\n"
                    "Wait for the operation, or end the kernel with a cluster barrier if it comes "
                    "from another block.",
                    site=self.record.sites[stamp >> TIME_SHIFT],
                )
