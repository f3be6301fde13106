"""Waits for an author's wgmma before anything touches its registers.

Until a wait covers it, a wgmma owns its accumulator and its fragment of A (PTX ISA 9.7.15.7.3). The
author places the waits. Where some path reaches such a register without one, as over a loop's back
edge, this pass adds the weakest wait that will do.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TypeGuard

from tilegen.hardware.targets import WARPGROUP_THREADS, Threads
from tilegen.ir.effects import own_accesses
from tilegen.ir.expr import constant
from tilegen.ir.nodes import (
    Block,
    Break,
    Continue,
    For,
    If,
    Intrinsic,
    Parallel,
    Region,
    Stmt,
    While,
)
from tilegen.ir.printer import show
from tilegen.ir.walk import blocks, map_blocks, walk
from tilegen.passes.nodes import TILE_OPERATIONS, Mma, MmaWait, Team, jumps_out, signals
from tilegen.passes.roles import is_warpgroups, warpgroups
from tilegen.passes.unit import SLOW, Unit, sites
from tilegen.passes.waits import touches_registers

#: For each MMA that a warpgroup may have in flight, the fewest groups that it has committed since.
Flights = dict[tuple[Mma, Threads], int]


def expose_reads(unit: Unit, body: Block) -> Block:
    """Let an author's wait count as the last read of the tiles that ordinary statements refill.

    Each warp waits only for its own part of a wgmma, so a barrier must stand before the refill.
    """
    every = list(sites(body, unit.block))
    explicit = ((s, team) for s, team, _ in every if _commits(s) and s.asynchronous)
    issued = {
        (s.a.buffer, s.b.buffer, s.c.buffer, show((s.a, s.b)), t): (s, t) for s, t in explicit
    }
    plain = (site for site in (every if issued else ()) if not signals(site.stmt))
    written = {(a.buffer, team) for s, team, _ in plain for a in own_accesses(s) if a.writes}

    def refilled(mma: Mma, team: Threads) -> list[Region]:
        tiles = {tile for tile, by in written if by.meets(team) and tile.scope == "shared"}
        return [x for x in (mma.a, mma.b) if (x.buffer.base or x.buffer) in tiles]

    readers = [
        (replace(m, a=x[0], b=x[-1]), t) for m, t in issued.values() if (x := refilled(m, t))
    ]

    def visit(block: Block, team: Threads) -> Iterator[Stmt]:
        for stmt in block:
            pending = _left_pending(stmt) if isinstance(stmt, Intrinsic) else None
            if pending is not None and (own := tuple(m for m, t in readers if t.meets(team))):
                sums = dict.fromkeys(m.c.buffer for m, t in issued.values() if t.meets(team))
                yield MmaWait(own, pending, tuple(sums), span=stmt.span)
            else:
                inner = stmt.threads if isinstance(stmt, Team) else team
                yield map_blocks(stmt, partial(visit, team=inner))

    return tuple(visit(body, unit.block)) if readers else body


def complete_waits(unit: Unit, body: Block) -> Block:
    if not any(_commits(stmt) and stmt.asynchronous for stmt in walk(body)):
        return body
    scan = _Scan(unit)
    while scan.changed:
        scan.changed = False
        scan.waits.clear()
        scan.block(body, unit.block, {})

    def insert(block: Block) -> Iterator[Stmt]:
        for stmt in block:
            for wait in scan.waits.get(stmt, ()):
                unit.note(SLOW, "a wait is added for a wgmma that still owns registers", stmt.span)
                yield wait
            yield stmt if isinstance(stmt, Parallel) else map_blocks(stmt, insert)

    return tuple(insert(body)) if scan.waits else body


def _commits(stmt: Stmt) -> TypeGuard[Mma]:
    return isinstance(stmt, Mma) and stmt.plan.completion == "group"


def _left_pending(stmt: Stmt) -> int | None:
    """How many groups may still be in flight, if the statement is a wait for them."""
    if isinstance(stmt, MmaWait) and _commits(stmt.retired[0]):
        return stmt.pending
    if isinstance(stmt, Intrinsic) and stmt.name == "wgmma_wait":
        return constant(stmt.args[0])
    return None


def _merged(*states: Flights) -> Flights:
    keys = dict.fromkeys(key for state in states for key in state)
    return {key: min(state[key] for state in states if key in state) for key in keys}


def _after_wait(flights: Flights, team: Threads, pending: int) -> Flights:
    return {k: age for k, age in flights.items() if age < pending or not team.covers(k[1])}


class _Scan:
    """One walk follows each path once. It is repeated until no back edge brings anything new."""

    def __init__(self, unit: Unit) -> None:
        self._facts = unit.facts
        self.changed = True
        self.waits: dict[Stmt, list[Stmt]] = defaultdict(list)
        self._back_edges: dict[Stmt, Flights] = defaultdict(dict)
        #: For each loop that we are in, the states at its `break`s and its `continue`s.
        self._jumps: list[dict[type, list[Flights]]] = []

    def block(self, block: Block, team: Threads, flights: Flights) -> Flights:
        for stmt in block:
            opened = self._is_opened(stmt)
            flights = self._settle(stmt, team, flights, deep=not opened)
            if isinstance(stmt, Break | Continue):
                self._jumps[-1][type(stmt)].append(flights)
                return {}
            if (pending := _left_pending(stmt)) is not None:
                flights = _after_wait(flights, team, pending)
            elif _commits(stmt):
                flights = {k: age + team.covers(k[1]) for k, age in flights.items()}
                flights |= {(stmt, group): 0 for group in warpgroups(team) if stmt.asynchronous}
            elif opened:
                flights = self._inside(stmt, team, flights)
        return flights

    def _is_opened(self, stmt: Stmt) -> bool:
        """Whether whole warpgroups run its blocks together, so that a wait can stand in them."""
        if isinstance(stmt, Parallel) or not blocks(stmt):
            return False
        inside = list(walk([stmt]))
        if any(_commits(s) or _left_pending(s) is not None for s in inside):
            return True
        if isinstance(stmt, Team):
            return is_warpgroups(stmt.threads)
        return jumps_out((stmt,)) or any(isinstance(s, TILE_OPERATIONS) for s in inside)

    def _inside(self, stmt: Stmt, team: Threads, flights: Flights) -> Flights:
        if isinstance(stmt, Team):
            return self.block(stmt.body, stmt.threads, flights)
        if isinstance(stmt, If):
            return _merged(*(self.block(body, team, flights) for body in blocks(stmt)))
        assert isinstance(stmt, For | While)
        low, high = self._facts.bounds(stmt.extent) if isinstance(stmt, For) else (0, 2)
        self._jumps.append(defaultdict(list))
        end = self.block(stmt.body, team, _merged(flights, self._back_edges[stmt]))
        jumps = self._jumps.pop()
        end = _merged(end, *jumps[Continue])
        if high > 1 and (back := _merged(self._back_edges[stmt], end)) != self._back_edges[stmt]:
            self._back_edges[stmt], self.changed = back, True
        return _merged(end, *jumps[Break], flights if low < 1 else {})

    def _settle(self, stmt: Stmt, team: Threads, flights: Flights, *, deep: bool) -> Flights:
        """Wait before `stmt` for the MMAs whose registers it touches."""
        owners = {
            key: age
            for key, age in flights.items()
            if team.covers(key[1]) and touches_registers(key[0], stmt, deep=deep)
        }
        if not owners:
            return flights
        starts, pending = [group.start for _, group in owners], min(owners.values())
        waiting = Threads(min(starts), max(starts) - min(starts) + WARPGROUP_THREADS)
        left = _after_wait(flights, waiting, pending)
        retired = tuple(dict.fromkeys(key[0] for key in flights if key not in left))
        busy = {mma.c.buffer for mma, group in left if waiting.covers(group)}
        settled = tuple(dict.fromkeys(m.c.buffer for m in retired if m.c.buffer not in busy))
        wait = MmaWait(retired, pending, settled, span=stmt.span)
        self.waits[stmt].append(wait if waiting == team else Team(waiting, (wait,)))
        return left
