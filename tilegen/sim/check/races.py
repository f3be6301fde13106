"""Judges each access to memory against those before it.

Two accesses race when one writes and neither happens before the other, whatever order they ran in.
Excused are two strong accesses whose scopes take in both threads, a thread's store of the value
that is already there, and a read beside a compare-and-swap.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilegen.sim.check import clocks
from tilegen.sim.check.clocks import (
    CLUSTER_FIELD,
    COLUMN_MASK,
    HAPPENED,
    STRONG,
    TIME_SHIFT,
    VISIBLE,
    Clock,
    Foreign,
    Ticket,
)
from tilegen.sim.check.shadow import REPEATS, WRITES, GlobalShadow, Shadow
from tilegen.sim.decode import BLOCK, CLUSTER, GRID, Instruction
from tilegen.sim.lanes import Array
from tilegen.sim.memory import FaultError, Place, Region

if TYPE_CHECKING:
    from tilegen.sim.check.happens_before import Order

_THREAD = CLUSTER_FIELD | COLUMN_MASK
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


class Access(NamedTuple):
    """One instruction's access by threads, with what they knew then."""

    site: Instruction
    region: Region
    place: Place
    first: int
    """The column of the warp's lane 0."""
    stamps: Array | int
    """For each lane, in a column, or one for all."""
    clock: Clock
    private: Mapping[int, Clock]
    """What only some of the lanes knew, by mask."""


class Races:
    """Finds the races of one batch, by comparing the stamps in shadow memory with a clock.

    An array of stamps is indexed [run, cell], or [row of the shadow, run, cell]. A run is one
    offset of a `Place`, and a cell is the part of it that the shadow tracks as a unit.
    """

    def __init__(self, order: Order) -> None:
        self.order, self.record, self.grid = order, order.record, order.cluster.grid
        self.identities = order.identities
        self.shared = Shadow(order.cluster.shared.size, self.record.cell_bytes)
        self.merged: set[int] = set()
        """Times at which several lanes stored one value to one place."""

    def _shadow(self, region: Region, place: Place) -> tuple[Shadow, Place]:
        if region.space == "shared":
            return self.shared, place
        shadow, shift = self.record.shadows[region]
        return shadow, Place(place.offsets + shift, place.width, place.lanes) if shift else place

    def _signed(self, region: Region, place: Place, stamps: Array | int) -> Any:
        """Stamps as the shadow stores them: in global memory, each also names its cluster."""
        if region.space != "global":
            return stamps
        identities = self.identities
        if len(identities) == 1:
            return stamps + identities.item()
        if isinstance(stamps, int):
            return (identities + stamps).repeat(len(place.offsets) // len(identities))[:, None]
        return np.add.outer(identities, stamps).reshape(-1, 1)

    def _unordered(
        self, region: Region, place: Place, found: Array, known: Array, foreign: Foreign
    ) -> Array:
        """Which of the stamps `found` are not among those known."""
        columns = found & COLUMN_MASK
        if region.space != "global":
            return np.greater(found, known.take(columns))
        authors, observers = found & CLUSTER_FIELD, self._signed(region, place, 0)
        latest = np.where(authors == observers, known.take(columns), 0)
        if foreign:
            latest = np.maximum(latest, foreign.latest(clocks.pair(observers, authors), columns))
        late: Array = found ^ authors > latest
        return late

    def _conflicts(self, access: Access, found: Array, row: int = HAPPENED) -> Any:
        """Which earlier accesses race with the threads'; None if none does."""
        if not np.count_nonzero(found):
            return None
        site, region, place, first, _, clock, private = access
        late = self._unordered(region, place, found, clock.rows[row], clock.foreign[row])
        if not np.count_nonzero(late):
            return None
        assert place.lanes is not None
        threads = self._signed(region, place, (first + place.lanes)[:, None])
        late &= found & _THREAD != threads
        if site.semantics.strong:
            late &= ~self._atomic_with(site, threads, found)
        if not np.count_nonzero(late):
            return None
        for mask, clock in private.items():
            unknown = self._unordered(region, place, found, clock.rows[row], clock.foreign[row])
            late &= unknown | (mask >> (threads & 31) & 1 == 0)
        if self.merged:
            merged = [t for t in np.unique(found[late] >> TIME_SHIFT).tolist() if t in self.merged]
            late &= ~np.isin(found >> TIME_SHIFT, merged) | ((found ^ threads) & _THREAD > 31)
        return late if np.count_nonzero(late) else None

    def _distance(self, threads: Any, found: Any) -> Any:
        """Between the authors of stamps. An engine counts as near."""
        block, columns = 32 * self.grid.warps_per_block, found & COLUMN_MASK
        apart = (columns // block != (threads & COLUMN_MASK) // block) & (
            columns < self.order.threads
        )
        return np.where((found ^ threads) & CLUSTER_FIELD, GRID, np.where(apart, CLUSTER, BLOCK))

    def _atomic_with(self, site: Instruction, threads: Array, found: Array) -> Array:
        """Which of `found` are morally strong beside a strong access (PTX ISA 8.7)."""
        strong: Array = found & STRONG != 0
        if self.record.narrow_scopes:
            times, where = np.unique(found >> TIME_SHIFT, return_inverse=True)
            scopes = np.array([self.record.sites[time].semantics.scope for time in times.tolist()])
            reach = np.minimum(scopes[where].reshape(found.shape), site.semantics.scope)
            strong &= reach >= self._distance(threads, found)
        return strong

    def _first_of(
        self, region: Region, place: Place, found: Array, late: Array
    ) -> tuple[int, str, int | None]:
        """The first late stamp, where it is, and the lane that met it."""
        at = tuple(np.argwhere(late)[0])
        offset = int(place.offsets[at[-2]] + at[-1] * place.width // found.shape[-1])
        lane = None if place.lanes is None else int(place.lanes[at[-2] % len(place.lanes)])
        return int(found[at]), region.describe(offset), lane

    def require_order(self, region: Region, place: Place, found: Array, late: Array | None) -> None:
        if late is None or not np.count_nonzero(late):
            return
        stamp, where, lane = self._first_of(region, place, found, late)
        wrote = found.ndim == 2 or np.count_nonzero(late[: REPEATS + 1])
        other = self.record.sites[stamp >> TIME_SHIFT]
        engine = next((text for name, text in _REMEDIES.items() if name in other.text), None)
        if engine:
            remedy = f"{engine}, then synchronise with the thread that waited."
        elif self._elsewhere(region, stamp):
            remedy = "Use atomics, or a release and an acquire, with a scope that takes in both."
        else:
            remedy = "Put a barrier between them, or use atomics."
        self.record.doubtful |= region.space == "global"
        raise FaultError(
            f"race on {where}\nNothing orders this access after a {'write' if wrote else 'read'} "
            f"by {self.author(region, stamp)}. {remedy}",
            lane,
            other=other,
        )

    def _elsewhere(self, region: Region, stamp: int) -> bool:
        return region.space == "global" and stamp & CLUSTER_FIELD != self.identities.item(0)

    def author(self, region: Region, stamp: int) -> str:
        column, cluster = stamp & COLUMN_MASK, self.order.cluster.index
        if elsewhere := self._elsewhere(region, stamp):
            cluster = (stamp & CLUSTER_FIELD) >> clocks.CLUSTER_SHIFT
        if column >= self.order.threads:
            block = f" of block {self.grid.block_position(cluster, 0)}"
            return "an asynchronous operation" + block * elsewhere
        rank, thread = divmod(column, 32 * self.grid.warps_per_block)
        return f"thread {thread} of block {self.grid.block_position(cluster, rank)}"

    def note_uninitialised(
        self, site: Instruction, region: Region, place: Place, last: Array
    ) -> None:
        if region.space != "global" and np.count_nonzero(last) < last.size:
            run, cell = np.argwhere(last == 0)[0]
            offset = int(place.offsets[run] + cell * place.width // last.shape[1])
            self.record.uninitialised.setdefault(site, region.describe(offset))

    def _deferred(self, region: Region, place: Callable[[], Place], stamps: Any, size: int) -> bool:
        """Reads of an array that nothing has written cannot race yet, so they can wait."""
        shadow = self.record.shadows[region][0] if region.space == "global" else None
        if shadow is None or shadow.written:
            return False

        def read() -> tuple[Place, Any]:
            own = place()
            return self._shadow(region, own)[1], self._signed(region, own, stamps)

        shadow.defer_read(read, size)
        return True

    def read(self, access: Access) -> None:
        site, region, place, first, stamps = access[:5]
        if self._deferred(region, lambda: place, stamps, len(place.offsets)):
            return
        shadow, cells = self._shadow(region, place)
        table, index = shadow.runs(cells)
        last = table[WRITES].take(index, 0)
        self.note_uninitialised(site, region, place, last)
        if ".nc." in site.text and np.count_nonzero(last):
            stamp, where, lane = self._first_of(region, place, last, last != 0)
            raise FaultError(
                f"stale read of {where}, which this launch has written\nld.global.nc may miss such "
                "a write. Pass other memory, or drop const and __restrict__ from the pointer.",
                lane,
                other=self.record.sites[stamp >> TIME_SHIFT],
            )
        # A strong read passes the caches, so for it whatever has happened is visible.
        row = HAPPENED if site.semantics.strong else VISIBLE
        if shadow.contended or self._conflicts(access, last, row) is not None:
            self._judge_read(access, last, table[REPEATS].take(index, 0), row)
        shadow.note_read(cells, first, self._signed(region, place, stamps))

    def _judge_read(self, access: Access, last: Array, repeats: Array, row: int) -> None:
        region, place = access.region, access.place
        rivals = np.where(last & repeats & STRONG, repeats, 0)
        for level in dict.fromkeys((HAPPENED, row)):
            late = self._conflicts(access, last, level)
            if late is not None:
                unseen = self._conflicts(access, repeats, level)
                late &= (repeats < last) | (rivals > 0) | (False if unseen is None else unseen)
            for found, racing in ((last, late), (rivals, self._conflicts(access, rivals, level))):
                if racing is None:
                    continue
                times = np.unique(found[racing] >> TIME_SHIFT).tolist()
                swaps = [time for time in times if _swaps(self.record.sites[time])]
                racing &= ~np.isin(found >> TIME_SHIFT, swaps)
                if level == HAPPENED:
                    self.require_order(region, place, found, racing)
                elif np.count_nonzero(racing):
                    self._report_invisible(access, found, racing)

    def _report_invisible(self, access: Access, found: Array, late: Array) -> None:
        """The write has run, but no release and acquire of a wide enough scope follow it."""
        site, region, place = access[:3]
        far = late & (self._distance(self._signed(region, place, access.first), found) > BLOCK)
        crosses = np.count_nonzero(far)
        stamp, where, lane = self._first_of(region, place, found, far if crosses else late)
        other, author = self.record.sites[stamp >> TIME_SHIFT], self.author(region, stamp)
        if crosses:
            self.record.doubtful = True
            raise FaultError(
                f"race on {where}\nIt was written earlier by {author}, but may be stale here. "
                "Order them by a release and an acquire, or by fences, whose scope takes in both.",
                lane,
                other=other,
            )
        self.record.warn(
            "memory order",
            site,
            f"{where} is read after {author} wrote it at PTX line {other.line}, with only a warp "
            "instruction or a relaxed operation between, which orders no memory",
        )

    def _before_write(self, shadow: Shadow, cells: Place) -> tuple[Array, Array, Array]:
        if isinstance(shadow, GlobalShadow):
            shadow.catch_up()
            shadow.written = True
        table, index = shadow.runs(cells)
        return table, index, table[: shadow.used].take(index, 1)

    def write(self, access: Access, changes: Callable[[], Array] | None = None) -> None:
        """`changes` tells which runs get a new value; an atomic has none."""
        site, region, place = access[:3]
        shadow, cells = self._shadow(region, place)
        table, index, found = self._before_write(shadow, cells)
        stamps = self._signed(region, place, access.stamps)
        if changes is None:
            self.note_uninitialised(site, region, place, found[WRITES])
        late = self._conflicts(access, found)
        if late is not None and _swaps(site):
            late[REPEATS + 1 :] = False
        if late is not None and changes:
            self.require_order(region, place, found, late & changes()[:, None])
            table[REPEATS][index] = np.where(late[WRITES], stamps, found[REPEATS])
            stamps = np.where(late[WRITES], found[WRITES], stamps)
        else:
            self.require_order(region, place, found, late)
        if region.space == "shared":
            self._check_warpgroups(access, found)
        table[WRITES][index] = stamps
        if site.semantics.strong:
            self._keep_rivals(shadow, table, index, found, stamps)

    def _keep_rivals(
        self, shadow: Shadow, table: Array, index: Array, found: Array, stamps: Any
    ) -> None:
        """Beside the last atomic on a cell, keeps another: one of another cluster if any is."""
        last = table[WRITES].take(index, 0)
        for other in (found[WRITES], np.broadcast_to(stamps, last.shape)):
            apart = (other ^ last) & _THREAD
            kept = table[REPEATS].take(index, 0)
            settled = (kept & STRONG != 0) & ((kept ^ last) & CLUSTER_FIELD != 0)
            better = (other & STRONG != 0) & (apart > np.where(settled, COLUMN_MASK, 31))
            runs, cells = better.nonzero()
            table[REPEATS][index[runs], cells] = other[runs, cells]
            shadow.contended |= bool(len(runs))

    def _check_warpgroups(self, access: Access, found: Array) -> None:
        """Each warp of a wgmma reads all of B, and waits only for its own share of the work."""
        for column, warps in self.order.warpgroups.items():
            known = access.clock.rows[HAPPENED, warps].min()
            if known < access.clock.rows.item(HAPPENED, column) and np.count_nonzero(
                (found & COLUMN_MASK == column) & (found > known)
            ):
                message = "B of a wgmma is overwritten after only some of its warps have waited"
                self.record.warn("wgmma wait", access.site, message)

    def engine_read(self, ticket: Ticket, region: Region, where: Callable[[], Place]) -> None:
        """A read in the async proxy, which lasts until the ticket's stamp is known."""
        if self._deferred(region, where, ticket.stamp, len(self.identities)):
            return
        place = where()
        shadow, cells = self._shadow(region, place)
        table, index = shadow.runs(cells)
        last = table[WRITES].take(index, 0)
        self.note_uninitialised(ticket.site, region, place, last)
        self._check_proxy(ticket, region, place, last)
        stamps = self._signed(region, place, ticket.stamp)
        shadow.note_read(cells, ("engine", ticket.stamp & COLUMN_MASK), stamps)

    def _check_proxy(self, ticket: Ticket, region: Region, place: Place, last: Array) -> None:
        (rows, foreign), generic = ticket.clock, self.order.generic

        def unfenced(row: int) -> Array:
            known = np.minimum(rows[row], rows[HAPPENED])
            known[generic:] = rows[HAPPENED, generic:]
            return self._unordered(region, place, last, known, foreign[HAPPENED])

        shared = region.space == "shared"
        if not np.count_nonzero(
            unfenced(clocks.FENCED_BY_WRITER if shared else clocks.GLOBAL_FENCED)
        ):
            return
        self.require_order(region, place, last, unfenced(HAPPENED))
        late = unfenced(clocks.FENCED if shared else clocks.GLOBAL_FENCED)
        if np.count_nonzero(late):
            stamp, where, _ = self._first_of(region, place, last, late)
            raise FaultError(
                f"missing proxy fence before reading {where}\n"
                f"It was written by {self.author(region, stamp)}; TMA and the tensor cores may not "
                "see that. Run fence.proxy.async in the writers, before the barrier.",
                other=self.record.sites[stamp >> TIME_SHIFT],
            )
        message = "fence.proxy.async comes after the barrier, not in the writers before it"
        self.record.warn("proxy fence", ticket.site, message)

    def engine_write(self, ticket: Ticket, region: Region, place: Place, atomic: bool) -> None:
        shadow, cells = self._shadow(region, place)
        table, index, found = self._before_write(shadow, cells)
        rows, foreign = ticket.clock
        if np.count_nonzero(found):
            late = self._unordered(region, place, found, rows[HAPPENED], foreign[HAPPENED])
            self.require_order(region, place, found, late & (found & STRONG * atomic == 0))
        if shadow is self.shared:
            columns = found[WRITES] & COLUMN_MASK
            if (
                (columns < self.order.generic) & (found[WRITES] > rows[clocks.FENCED, columns])
            ).any():
                message = "a copy overwrites what threads stored, with no fence.proxy.async between"
                self.record.warn("proxy fence", ticket.site, message)
        table[WRITES][index] = stamps = self._signed(region, place, ticket.stamp | STRONG * atomic)
        if atomic:
            self._keep_rivals(shadow, table, index, found, stamps)
        elif shadow is not self.shared and len(self.identities) > 1:
            last = table[WRITES].take(index, 0)
            self.require_order(region, place, last, last != stamps)
