"""Happens-before within one cluster: what each lane knows, and how synchronisation spreads it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from tilegen.sim.check import clocks
from tilegen.sim.check.clocks import HAPPENED, Clock, Ticket, join, join_foreign
from tilegen.sim.check.record import Flag, Record
from tilegen.sim.decode import Instruction
from tilegen.sim.lanes import FULL, lanes_of

if TYPE_CHECKING:
    from tilegen.sim.machine import Cluster, Warp

_SPARE_COLUMNS = 96  # For each block's mbarriers and engines; beyond that, columns are shared.


class Knowledge:
    """One warp's. A thread always knows its own past, though its clock may not say so."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        """What every lane knows."""
        self.private: dict[int, Clock] = {}
        """What some lanes know, by mask; each includes `clock`."""
        self.fenced: Clock | None = None
        """At the last memory fence: what a relaxed write releases."""
        self.barriers_fenced = 0
        self.last_store = self.last_release = 0


class Order:
    """Columns are the cluster's threads, then each warp's cp.async, then other engines."""

    def __init__(self, record: Record, cluster: Cluster) -> None:
        self.record, self.cluster, grid = record, cluster, cluster.grid
        warps = grid.warps_per_block * grid.cluster_size
        self.threads, self.generic = 32 * warps, 33 * warps
        self.width = self.generic + 6 * warps + _SPARE_COLUMNS * grid.cluster_size
        self.identity = (cluster.index & clocks.CLUSTER_MASK) << clocks.CLUSTER_SHIFT
        start = Clock(np.zeros((clocks.ROWS, self.width), np.int64), {})
        self.knowledge = [Knowledge(start) for _ in range(warps)]
        self.columns: dict[Hashable, int] = {}
        self._common: tuple[Sequence[Clock], Clock] = ([], start)

    def tick(self, site: Instruction) -> int:
        """A new stamp, in column 0."""
        self.record.sites.append(site)
        return len(self.record.sites) - 1 << clocks.TIME_SHIFT | self.identity

    def now(self) -> int:
        """At least every stamp so far, and below every later one."""
        return (len(self.record.sites) << clocks.TIME_SHIFT) - 1

    def stamp(self, warp: Warp, site: Instruction, lane: int) -> int:
        warp.unsynchronised = True
        return self.tick(site) + 32 * warp.number + lane

    def column(self, key: Hashable) -> int:
        spare = self.width - self.generic
        return self.columns.setdefault(key, self.generic + len(self.columns) % spare)

    def view(self, warp: Warp, mask: int | None = None) -> Clock:
        """What all the lanes of `mask` know."""
        mine, mask = self.knowledge[warp.number], mask or warp.mask
        known = [clock for lanes, clock in mine.private.items() if not mask & ~lanes]
        return reduce(join, known) if known else mine.clock

    def release(self, warp: Warp, mask: int | None = None) -> Clock:
        """What any lane of `mask` knows or has done."""
        mine, mask = self.knowledge[warp.number], mask or warp.mask
        if not warp.unsynchronised:
            return mine.clock
        known = [clock for lanes, clock in mine.private.items() if mask & lanes]
        clock = reduce(join, known) if known else mine.clock
        rows, first = clock.rows.copy(), 32 * warp.number
        mine.last_release = self.now()
        own = slice(first, first + 32) if mask == FULL else first + lanes_of(mask)
        rows[HAPPENED, own] = mine.last_release
        return Clock(rows, clock.foreign)

    def acquire(self, warp: Warp, clock: Clock | None, mask: int | None = None) -> None:
        mine, mask = self.knowledge[warp.number], mask or warp.mask
        if clock is None:
            return
        if warp.live & ~mask:
            mine.private[mask] = join(mine.private.get(mask, mine.clock), clock)
            warp.unsynchronised = True
        else:
            mine.clock = join(mine.clock, clock)
            mine.private = {lanes: join(known, clock) for lanes, known in mine.private.items()}

    def converge(self, warp: Warp) -> None:
        mine, clock = self.knowledge[warp.number], self.release(warp)
        if warp.mask == warp.live:
            mine.clock, mine.private, warp.unsynchronised = clock, {}, False
        else:
            mine.private[warp.mask] = clock

    def learn(self, warp: Warp, stamp: int, row: int = HAPPENED) -> None:
        """The active lanes have seen an operation complete, and those before it in its column."""
        self.acquire(warp, self.view(warp).including(stamp, row))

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
        rows[HAPPENED] = self.view(warp).rows[HAPPENED]
        self.acquire(warp, Clock(rows, self.view(warp).foreign))

    def publish(self, location: Hashable, clock: Clock) -> None:
        """A release through memory."""
        flag, index = self.record.flags.setdefault(location, Flag()), self.cluster.index
        flag.local[index] = clock = join(flag.local.get(index), clock)
        mine = clock.foreign | {self.identity: clock.rows[HAPPENED].copy()}
        flag.foreign = join_foreign(flag.foreign, mine)

    def observe(self, warp: Warp, location: Hashable, lanes: int) -> None:
        """An acquire through memory."""
        if flag := self.record.flags.get(location):
            local = flag.local.get(self.cluster.index) or self.knowledge[warp.number].clock
            self.acquire(warp, Clock(local.rows, flag.foreign), lanes)
