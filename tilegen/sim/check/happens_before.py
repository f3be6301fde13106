"""Happens-before within one cluster: what each lane knows, and how synchronisation spreads it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from tilegen.sim.check import clocks
from tilegen.sim.check.clocks import HAPPENED, ORDERED, RELEASED, VISIBLE, Clock, Ticket, join
from tilegen.sim.check.record import Record
from tilegen.sim.decode import BLOCK, GRID, Instruction, Semantics
from tilegen.sim.lanes import FULL, lanes_of

if TYPE_CHECKING:
    from tilegen.sim.machine import Cluster, Warp

_SPARE_COLUMNS = 96  # For each block's mbarriers and engines; beyond that, columns are shared.


class Knowledge:
    """The clocks of one warp's lanes. A thread knows its own past even if they do not say so."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        """What every lane knows."""
        self.private: dict[int, Clock] = {}
        """What some lanes know, by mask; each includes `clock`."""
        self.apart = False
        """Whether some lanes have done or seen what a barrier has yet to show the others."""
        self.fenced: list[Clock | None] = [None] * 3
        """At the last memory fence that reached each distance: what a relaxed write releases."""
        self.barriers_fenced = 0
        self.last_store = self.last_release = 0


class Order:
    """The clocks of a cluster's warps, and the operations by which synchronisation joins them.

    The columns are the cluster's threads, then each warp's cp.async, then the other engines.
    """

    def __init__(self, record: Record, cluster: Cluster) -> None:
        self.record, self.cluster, grid = record, cluster, cluster.grid
        warps = grid.warps_per_block * grid.cluster_size
        self.threads, self.generic = 32 * warps, 33 * warps
        self.width = self.generic + 8 * warps + _SPARE_COLUMNS * grid.cluster_size
        self.identities = cluster.members << clocks.CLUSTER_SHIFT & clocks.CLUSTER_FIELD
        start = Clock(np.zeros((clocks.ROWS, self.width), np.int64))
        self.knowledge = [Knowledge(start) for _ in range(warps)]
        self.columns: dict[Hashable, int] = {}
        self.warpgroups: dict[int, list[int]] = {}
        """From the column of a warpgroup's reads of B to those of its four warps' waits."""
        self._common: tuple[Sequence[Clock], Clock] = ([], start)

    def tick(self, site: Instruction) -> int:
        """A new stamp, in column 0."""
        self.record.sites.append(site)
        return len(self.record.sites) - 1 << clocks.TIME_SHIFT

    def now(self) -> int:
        """At least every stamp so far, and below every later one."""
        return (len(self.record.sites) << clocks.TIME_SHIFT) - 1

    def stamp(self, warp: Warp, site: Instruction, lane: int) -> int:
        warp.unsynchronised = self.knowledge[warp.number].apart = True
        return self.tick(site) + 32 * warp.number + lane

    def column(self, key: Hashable) -> int:
        spare = self.width - self.generic
        return self.columns.setdefault(key, self.generic + len(self.columns) % spare)

    def view(self, warp: Warp, mask: int | None = None) -> Clock:
        """What all the lanes of `mask` know."""
        mine, mask = self.knowledge[warp.number], mask or warp.mask
        known = [clock for lanes, clock in mine.private.items() if not mask & ~lanes]
        return reduce(join, known) if known else mine.clock

    def release(self, warp: Warp, mask: int | None = None, levels: int | slice = ORDERED) -> Clock:
        """The clock that the lanes of `mask` pass on, with their own accesses in rows `levels`."""
        mine, mask = self.knowledge[warp.number], mask or warp.mask
        if not mine.apart:
            return mine.clock
        known = [clock for lanes, clock in mine.private.items() if mask & lanes]
        clock = reduce(join, known) if known else mine.clock
        rows, first = clock.rows.copy(), 32 * warp.number
        mine.last_release = self.now()
        own = slice(first, first + 32) if mask == FULL else first + lanes_of(mask)
        rows[levels, own] = mine.last_release
        return Clock(rows, clock.foreign)

    def acquire(self, warp: Warp, clock: Clock | None, mask: int | None = None) -> None:
        mine, mask = self.knowledge[warp.number], mask or warp.mask
        if clock is None:
            return
        if warp.live & ~mask:
            mine.private[mask] = join(mine.private.get(mask, mine.clock), clock)
            warp.unsynchronised = mine.apart = True
        else:
            mine.clock = join(mine.clock, clock)
            mine.private = {lanes: join(known, clock) for lanes, known in mine.private.items()}

    def converge(self, warp: Warp, orders_memory: bool) -> None:
        mine, whole = self.knowledge[warp.number], warp.mask == warp.live
        if orders_memory and whole:
            mine.clock, mine.private, mine.apart = self.release(warp), {}, False
        elif orders_memory:
            mine.private[warp.mask] = self.release(warp)
        elif whole and not mine.private:
            mine.clock = self.release(warp, levels=HAPPENED)
        else:
            self.acquire(warp, self.release(warp).without(RELEASED, self.generic))
        warp.unsynchronised &= not whole

    def released(self, warp: Warp, semantics: Semantics, distance: int) -> Clock | None:
        """What a strong write passes to a thread so far away."""
        if semantics.scope < distance:
            return None
        return (
            self.release(warp)
            if semantics.releases
            else self.knowledge[warp.number].fenced[distance]
        )

    def arrival(
        self, warp: Warp, semantics: Semantics, distance: int, mask: int | None = None
    ) -> Clock:
        """What an arrival brings to a barrier. Whatever its scope, it tells what has happened."""
        clock = self.release(warp, mask)
        if semantics.releases and semantics.scope >= distance:
            return clock
        return join(
            self.knowledge[warp.number].fenced[distance], clock.without(RELEASED, self.generic)
        )

    def receive(
        self, warp: Warp, semantics: Semantics, distance: int, clock: Clock, mask: int
    ) -> None:
        """A strong read, or a wait, has met what was released from so far away."""
        acquires = semantics.acquires and semantics.scope >= distance
        self.acquire(warp, clock if acquires else clock.without(VISIBLE, self.generic), mask)

    def fence_memory(self, warp: Warp, semantics: Semantics) -> None:
        mine, threads = self.knowledge[warp.number], 32 * self.cluster.grid.warps_per_block
        if semantics.acquires:
            first = threads * warp.block.rank
            near = slice(first, first + threads) if semantics.scope == BLOCK else slice(None)

            def acquired(clock: Clock) -> Clock:
                rows, (happened, released, visible) = clock.rows.copy(), clock.foreign
                rows[VISIBLE, near] = rows[RELEASED, near]
                return Clock(
                    rows, (happened, released, released if semantics.scope == GRID else visible)
                )

            for mask, clock in [(warp.live, mine.clock), *mine.private.items()]:
                if mask & warp.mask:
                    self.acquire(warp, acquired(clock), mask & warp.mask)
        if semantics.releases:
            clock = self.release(warp)
            for distance in range(semantics.scope + 1):
                mine.fenced[distance] = join(mine.fenced[distance], clock)

    def learn(self, warp: Warp, *stamps: int) -> None:
        """The active lanes have seen some operations complete, with all before in each column."""
        self.acquire(warp, reduce(Clock.including, stamps, self.view(warp)))

    def issue(self, warp: Warp, site: Instruction, stream: Hashable) -> Ticket:
        return Ticket(warp, site, self.tick(site) + self.column(stream), self.release(warp))

    def common(self, views: Sequence[Clock]) -> Clock:
        """What several warps all know."""
        last, clock = self._common
        if len(last) != len(views) or any(a is not b for a, b in zip(last, views, strict=True)):
            clock = Clock(reduce(np.minimum, (view.rows for view in views)), views[0].foreign)
            self._common = views, clock
        return clock

    def fence_proxy(self, warp: Warp, shared: bool, in_global: bool) -> None:
        clock = self.release(warp)
        rows, own = clock.rows.copy(), 32 * warp.number + lanes_of(warp.mask)
        if shared:
            rows[clocks.FENCED] = rows[HAPPENED]
            rows[clocks.FENCED_BY_WRITER, own] = rows[HAPPENED, own]
            # A cp.async has no thread of its own, so whoever has seen it complete may fence it.
            rows[clocks.FENCED_BY_WRITER, self.threads :] = rows[HAPPENED, self.threads :]
        if in_global:
            rows[clocks.GLOBAL_FENCED] = rows[HAPPENED]
        # The fence passes on nothing that one lane knows to another.
        rows[ORDERED] = self.view(warp).rows[ORDERED]
        self.acquire(warp, Clock(rows, self.view(warp).foreign))
