"""The ordering of tcgen05 operations on tensor memory (PTX ISA 9.7.16.6)."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tilegen.sim.check.clocks import COLUMN_MASK, HAPPENED, TCGEN05_FENCED, Clock, Ticket
from tilegen.sim.check.shadow import WRITES, Shadow
from tilegen.sim.decode import Instruction
from tilegen.sim.lanes import Array
from tilegen.sim.memory import Place, Region

if TYPE_CHECKING:
    from tilegen.sim.check.checker import Checker
    from tilegen.sim.machine import Warp

_ALWAYS = np.iinfo(np.int64).max
_STREAMS = ("tcgen05.ld", "tcgen05.st", "tcgen05.mma")


class TensorChecker:
    """Checks that tcgen05 operations on the same columns of tensor memory are ordered and fenced.

    A warp's MMAs and copies have two columns in a clock: one for their issue, one for their
    completion. They run in order, so each needs to know only that an earlier one was issued.
    """

    def __init__(self, check: Checker) -> None:
        self.check = check
        self.shadows: dict[Region, Shadow] = {}
        self.pipes: dict[int, int] = {}
        """From a column of completions to its column of issues."""
        self.latest: dict[int, int] = {}
        self.received: dict[int, Array] = {}
        """By warp: what its last fence::after_thread_sync made safe."""

    def _own(self, warp: Warp) -> list[int]:
        return [self.check.column((stream, warp.number)) for stream in _STREAMS]

    def _with_issued(self, clock: Clock, *rows: int) -> Clock:
        known = clock.rows.copy()
        for done, issued in self.pipes.items():
            for row in rows:
                known[row, done] = max(known[row, done], known[HAPPENED, issued] | COLUMN_MASK)
        return Clock(known, clock.foreign)

    def issue(self, warp: Warp, site: Instruction) -> Ticket:
        check = self.check
        ticket = check.issue(warp, site, ("tcgen05.mma", warp.number))
        done = ticket.stamp & COLUMN_MASK
        self.pipes[done] = issued = check.column(("issued", warp.number))
        check.learn(warp, ticket.stamp - done + issued)
        return ticket._replace(clock=self._with_issued(ticket.clock, HAPPENED))

    def commit(self, warp: Warp) -> Clock:
        return self._with_issued(self.check.release(warp), HAPPENED, TCGEN05_FENCED)

    def transfer(
        self, warp: Warp, site: Instruction, region: Region, place: Place, stores: bool
    ) -> None:
        ticket = self.check.issue(warp, site, (_STREAMS[stores], warp.number))
        self.latest[ticket.stamp & COLUMN_MASK] = ticket.stamp
        self.access(ticket, region, place, not stores, stores)

    def wait(self, warp: Warp, stores: bool) -> None:
        if stamp := self.latest.get(self._own(warp)[stores]):
            self.check.learn(warp, stamp)

    def fence(self, warp: Warp, before: bool) -> None:
        clock = self.check.view(warp)
        if before:
            clock, own = self._with_issued(clock, TCGEN05_FENCED), self._own(warp)[:2]
            clock.rows[TCGEN05_FENCED, own] = clock.rows[HAPPENED, own]
            self.check.acquire(warp, clock)
        else:
            earlier = self.received.get(warp.number, 0)
            self.received[warp.number] = np.maximum(clock.rows[TCGEN05_FENCED], earlier)

    def _earlier(self, region: Region, place: Place, writes: bool) -> tuple[Shadow, Array]:
        if region not in self.shadows:
            self.shadows[region] = Shadow(region.end, 1)
        shadow = self.shadows[region]
        return shadow, shadow.runs(place)[0][: shadow.used if writes else 1].take(place.index, 1)

    def access(
        self, ticket: Ticket, region: Region, place: Place, reads: bool, writes: bool
    ) -> None:
        shadow, found = self._earlier(region, place, writes)
        if reads:
            self.check.races.note_uninitialised(ticket.site, region, place, found[WRITES])
        known, column = ticket.clock.rows[HAPPENED], ticket.stamp & COLUMN_MASK
        load, store, _ = self._own(ticket.warp)
        safe = np.minimum(known, self.received.get(ticket.warp.number, 0))
        own = [load, store, column]
        safe[own] = known[own]
        if np.count_nonzero(found > safe.take(found & COLUMN_MASK)):
            self._judge(ticket, region, place, found, [load, store] if column == store else [])
        if writes:
            shadow.stamps[WRITES][place.index] = ticket.stamp
        else:
            shadow.note_read(place, column, ticket.stamp)

    def _judge(
        self, ticket: Ticket, region: Region, place: Place, found: Array, excused: list[int]
    ) -> None:
        known = ticket.clock.rows[HAPPENED].copy()
        if np.count_nonzero(found > known.take(found & COLUMN_MASK)):
            known[excused] = _ALWAYS
            late = found > known.take(found & COLUMN_MASK)
            self.check.races.require_order(region, place, found, late)
            message = "tcgen05.st overwrites what this warp loaded or stored, with no tcgen05.wait"
            self.check.warn("tcgen05 wait", ticket.site, message)
        else:
            self.check.warn(
                "tcgen05 fence",
                ticket.site,
                "tensor memory changes hands without tcgen05.fence::before_thread_sync (or a "
                "commit) before the barrier and tcgen05.fence::after_thread_sync after it",
            )

    def free(self, warp: Warp, site: Instruction, region: Region, place: Place) -> None:
        shadow, found = self._earlier(region, place, True)
        known = self.check.view(warp).rows[HAPPENED]
        late = found > known.take(found & COLUMN_MASK)
        self.check.races.require_order(region, place, found, late)
        shadow.stamps[:, place.index] = 0
