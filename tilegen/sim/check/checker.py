"""What instructions tell the checker: each access, fence, barrier and exit."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from tilegen.sim.check import release_acquire
from tilegen.sim.check.clocks import COLUMN_MASK, HAPPENED, STRONG, TIME_SHIFT, Clock, Ticket, join
from tilegen.sim.check.happens_before import Order
from tilegen.sim.check.races import Access, Races
from tilegen.sim.check.record import Record
from tilegen.sim.check.tmem import TensorChecker
from tilegen.sim.decode import Instruction
from tilegen.sim.lanes import Array, DivergenceError, first_lane
from tilegen.sim.memory import FaultError, Place, Region, SharedRegion
from tilegen.sim.tensor_map import Window

if TYPE_CHECKING:
    from tilegen.sim.isa.mbarrier import Mbarrier
    from tilegen.sim.machine import Block, Cluster, Warp

_BACKLOG_RUNS = 4_000_000
Judgement = Callable[[], None]


class BacklogError(Exception):
    """A batch has more accesses waiting to be judged than memory should hold."""


def _differ(a: Array, b: Array) -> Array:
    """For each element, whether its bytes differ."""
    word = f"u{min(a.itemsize, 8)}"
    unequal: Array = np.ascontiguousarray(a).view(word) != b.view(word)
    return unequal if a.itemsize <= 8 else np.asarray(unequal.reshape(len(a), -1).any(1))


class Checker(Order):
    """The checker of one batch of clusters. Instructions call it before they touch memory.

    A batch may yet be undone, so its accesses to global memory are judged once it has finished.
    """

    def __init__(self, record: Record, cluster: Cluster) -> None:
        super().__init__(record, cluster)
        self.races, self.tensor, self.batch = Races(self), TensorChecker(self), cluster.batch
        self.backlog: list[tuple[Warp, Instruction, Judgement]] = []
        self.backlog_runs = 0
        self.visits: list[dict[int, int]] = [{} for _ in range(cluster.grid.cluster_size)]
        """By rank and column: the last access that a block must know of before it exits."""
        self.departed: dict[int, Clock] = {}
        self.warn, self.dependent = record.warn, cluster.grid.launch.programmatic

    @cached_property
    def copied(self) -> SharedRegion:
        """What cp.async has been asked to put in each byte of shared memory."""
        return SharedRegion(
            self.batch, self.cluster.grid.cluster_size, self.cluster.shared.end, {}, 0
        )

    def dissolve(self) -> None:
        """Lets go of all but what the deferred reads need."""
        del self.races.order, self.races.shared
        vars(self).clear()

    def _watched(self, region: Region) -> bool:
        return region.space == "shared" or region in self.record.shadows

    def _judge(
        self, warp: Warp, site: Instruction, region: Region, runs: int, judgement: Judgement
    ) -> None:
        if self.batch == 1 or region.space != "global":
            judgement()
            return
        self.backlog.append((warp, site, judgement))
        self.backlog_runs += runs
        if self.backlog_runs > _BACKLOG_RUNS:
            raise BacklogError

    def settle(self) -> Iterator[tuple[Warp, Instruction, Judgement]]:
        """The judgements that were put off. A fault among them cannot be undone by itself."""
        if self.backlog:
            self.record.doubtful = True
            self.backlog.reverse()
            while self.backlog:
                yield self.backlog.pop()
            self.record.doubtful = False

    def _count(self, warp: Warp, site: Instruction, region: Region, place: Place) -> None:
        self.record.count(site, region, place, self.batch)
        if self.dependent and region.array is not None:
            self._check_dependence(site, self.view(warp))

    def _check_dependence(self, site: Instruction, clock: Clock) -> None:
        if not clock.rows[HAPPENED, self.column("earlier grids")]:
            message = "global memory is used before griddepcontrol.wait in a programmatic launch"
            self.warn("dependent launch", site, message)

    def _access(
        self, warp: Warp, site: Instruction, region: Region, place: Place, stamp: int = 0
    ) -> Access:
        """Describes an access for the race check. Without `stamp`, each lane gets a new one."""
        stamps: Array | int = stamp
        if not stamp:
            assert place.lanes is not None
            own = place.lanes + (self.stamp(warp, site, 0) + STRONG * site.semantics.strong)
            for rank in place.ranks:
                for visit in own[place.offsets // self.cluster.shared.pitch == rank].tolist():
                    self._visit(rank, visit)
            stamps = own[:, None]
        private = self.knowledge[warp.number].private.copy()
        return Access(site, region, place, 32 * warp.number, stamps, self.view(warp), private)

    def _locations(self, region: Region, place: Place) -> dict[tuple[Hashable, ...], int]:
        """The lanes that name each location, which may be another in each cluster."""
        assert place.lanes is not None
        if region.space == "shared":
            rows = [[(self.races.shared, offset)] * self.batch for offset in place.offsets.tolist()]
        else:
            shadow, shift = self.record.shadows[region]
            offsets = (place.offsets + shift).reshape(self.batch, -1).T.tolist()
            rows = [[(shadow, offset) for offset in row] for row in offsets]
        locations: dict[tuple[Hashable, ...], int] = {}
        for lane, key in zip(place.lanes.tolist(), map(tuple, rows), strict=True):
            locations[key] = locations.get(key, 0) | 1 << lane
        return locations

    def _observe(self, warp: Warp, site: Instruction, region: Region, place: Place) -> None:
        if site.semantics.strong and self.record.flags:
            for locations, lanes in self._locations(region, place).items():
                release_acquire.observe(self, warp, site.semantics, locations, lanes)

    def _publish(self, warp: Warp, site: Instruction, region: Region, place: Place) -> None:
        semantics = site.semantics
        if semantics.releases or (semantics.strong and self.knowledge[warp.number].fenced[0]):
            for locations in self._locations(region, place):
                release_acquire.publish(self, warp, semantics, locations)

    def load(self, warp: Warp, site: Instruction, region: Region, place: Place) -> None:
        self._count(warp, site, region, place)
        if self._watched(region):
            read = partial(self.races.read, self._access(warp, site, region, place))
            self._judge(warp, site, region, len(place.index), read)
            self._observe(warp, site, region, place)

    def _check_lanes_agree(self, region: Region, place: Place, values: Array) -> None:
        earlier, later = place.repeated()
        if not len(earlier):
            return
        assert place.lanes is not None
        if np.count_nonzero(earlier // len(place.lanes) != later // len(place.lanes)):
            raise DivergenceError  # Clusters that store to one place are judged in turn.
        self.races.merged.add(len(self.record.sites) - 1)
        rows = values.reshape(-1, len(place.index))
        clashes = _differ(rows.take(earlier, 1).ravel(), rows.take(later, 1).ravel()).nonzero()[0]
        if len(clashes):
            n = clashes[0] % len(earlier)
            first, second = (int(place.lanes[at[n] % len(place.lanes)]) for at in (earlier, later))
            raise FaultError(
                f"race on {region.describe(int(place.offsets[later[n]]))}\nLanes {first} "
                f"and {second} store different values there at once. Give each thread "
                "its own element, or use an atomic or a reduction.",
                second,
            )

    def _write(self, warp: Warp, access: Access, values: Array, before: Region) -> None:
        """A write of `values` over those that `before` has."""
        site, region, place = access[:3]
        if not site.semantics.strong:
            self._check_lanes_agree(region, place, values)
        # By the time that a batch's write is judged, the old values are gone.
        old = before.read(place) if self.batch > 1 and region.space == "global" else None

        def changes() -> Array:
            differ = _differ(values, before.read(place) if old is None else old)
            return np.asarray(differ.reshape(-1, len(place.index)).any(0))

        self._judge(
            warp, site, region, len(place.index), partial(self.races.write, access, changes)
        )

    def store(
        self, warp: Warp, site: Instruction, region: Region, place: Place, values: Array
    ) -> None:
        self._count(warp, site, region, place)
        if self._watched(region):
            access = self._access(warp, site, region, place)
            self.knowledge[warp.number].last_store = self.now()
            self._write(warp, access, values, region)
            self._publish(warp, site, region, place)

    def atomic(self, warp: Warp, site: Instruction, region: Region, place: Place) -> None:
        self._count(warp, site, region, place)
        if self._watched(region):
            if site.writes:
                self._observe(warp, site, region, place)
            write = partial(self.races.write, self._access(warp, site, region, place))
            self._judge(warp, site, region, len(place.index), write)
            self._publish(warp, site, region, place)

    def copy_to_shared(self, warp: Warp, site: Instruction, place: Place, values: Array) -> int:
        """Checks a cp.async's write, and gives the stamp that its wait will make known."""
        region, stamp = self.cluster.shared, self.tick(site) + self.threads + warp.number
        self._count(warp, site, region, place)
        self._write(warp, self._access(warp, site, region, place, stamp), values, self.copied)
        self.copied.write(place, values)
        return stamp

    def _engine_access(
        self, ticket: Ticket, region: Region, where: Place | Window
    ) -> Callable[[], Place]:
        """Counts the traffic, and gives the place on demand."""
        counts = self.record.counts[ticket.site]
        runs = where.runs if isinstance(where, Window) else where
        size = len(runs.index) * runs.width
        if region.space == "global":
            size = where.size_bytes() if isinstance(where, Window) else size
            counts.global_bytes += size
            counts.global_sectors += -(-size // (32 * self.batch)) * self.batch
            if self.dependent:
                self._check_dependence(ticket.site, ticket.clock)
        else:
            counts.shared_bytes += size * self.batch
            self._visit(runs.offsets.item(0) // self.cluster.shared.pitch, ticket.stamp)
        return where.place if isinstance(where, Window) else lambda: runs

    def engine_read(self, ticket: Ticket, region: Region, where: Place | Window) -> None:
        """A read in the async proxy, which lasts until the ticket's stamp is known."""
        place = self._engine_access(ticket, region, where)
        if self._watched(region):
            read = partial(self.races.engine_read, ticket, region, place)
            self._judge(ticket.warp, ticket.site, region, self.batch, read)

    def engine_write(
        self, ticket: Ticket, region: Region, where: Place | Window, atomic: bool = False
    ) -> None:
        place = self._engine_access(ticket, region, where)

        def write() -> None:
            self.races.engine_write(ticket, region, place(), atomic)

        if self._watched(region):
            self._judge(ticket.warp, ticket.site, region, self.batch, write)

    def count_flops(self, site: Instruction, flops: int) -> None:
        self.record.counts[site].tensor_flops += flops * self.batch

    def fence(self, warp: Warp, site: Instruction, kind: str) -> None:
        mine = self.knowledge[warp.number]
        if kind.startswith("tcgen05"):
            self.tensor.fence(warp, kind.endswith("before"))
        elif kind == "memory":
            self.fence_memory(warp, site.semantics)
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
                f"{self.races.author(barrier.region, stamp)}. Put a block or cluster barrier after "
                "mbarrier.init.",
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
        """Notes a use of the shared memory of block `rank`, which must not exit before `stamp`."""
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
        self.record.cell_bytes = self.races.shared.cell_bytes
        known = self.departed[block.rank].rows[HAPPENED]
        for column, stamp in self.visits[block.rank].items():
            if known[column] < stamp:
                raise FaultError(
                    f"block {block.position} may exit while this still uses its shared memory\n"
                    "Wait for the operation, or end the kernel with a cluster barrier if it comes "
                    "from another block.",
                    site=self.record.sites[stamp >> TIME_SHIFT],
                )
