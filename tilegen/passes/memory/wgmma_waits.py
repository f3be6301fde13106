"""Makes the waits that an author wrote for explicit wgmmas sufficient.

Until a wait covers it, a wgmma reads its shared tiles, and owns its accumulator and its fragment
of A (PTX ISA 9.7.15.7.3).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tilegen.hardware.targets import WARPGROUP_THREADS, Threads
from tilegen.ir.effects import own_accesses
from tilegen.ir.expr import constant
from tilegen.ir.facts import Facts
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
from tilegen.passes.analysis.occupancy import is_warpgroups, warpgroups
from tilegen.passes.analysis.sites import rewrite_sites, sites
from tilegen.passes.analysis.statements import is_intrinsic, is_wgmma, jumps_out, signals
from tilegen.passes.nodes import TILE_OPERATIONS, Mma, MmaWait, ThreadGroup
from tilegen.passes.program import SLOW, Draft, TileProgram
from tilegen.passes.schedule.mma_waits import touches_registers

#: For each MMA that a warpgroup may have in flight, the fewest groups that it has committed since.
Flights = dict[tuple[Mma, Threads], int]


def expose_wgmma_reads(program: TileProgram) -> TileProgram:
    """Let an author's wait count as the last read of the tiles that ordinary statements refill.

    Needs `choose_emitters`, and must come before `allocate`, for which it lengthens lifetimes.
    Guarantees that `insert_barriers` sees those reads. Each warp waits only for its own part of a
    wgmma, so a barrier must stand before the refill.

        mma c += a @ b asynchronous=True          mma c += a @ b asynchronous=True
        wgmma_wait(0)                       =>    mma_wait c      (which reads a)
        parallel i, j: a[i, j] = ...              parallel i, j: a[i, j] = ...
    """
    body = program.body
    """Let an author's wait count as the last read of the tiles that ordinary statements refill.

    Each warp waits only for its own part of a wgmma, so a barrier must stand before the refill.
    """
    every = list(sites(body, program.block))
    explicit = ((s, threads) for s, threads, _ in every if is_wgmma(s) and s.asynchronous)
    issued = {
        (s.a.buffer, s.b.buffer, s.c.buffer, show((s.a, s.b)), t): (s, t) for s, t in explicit
    }
    plain = (site for site in (every if issued else ()) if not signals(site.stmt))
    written = {(a.buffer, threads) for s, threads, _ in plain for a in own_accesses(s) if a.writes}

    def refilled(mma: Mma, threads: Threads) -> list[Region]:
        tiles = {tile for tile, by in written if by.meets(threads) and tile.scope == "shared"}
        return [x for x in (mma.a, mma.b) if x.buffer.root in tiles]

    readers = [
        (replace(m, a=x[0], b=x[-1]), t) for m, t in issued.values() if (x := refilled(m, t))
    ]

    def visit(stmt: Stmt, threads: Threads) -> list[Stmt] | None:
        pending = _left_pending(stmt) if isinstance(stmt, Intrinsic) else None
        if pending is None or not (own := tuple(m for m, t in readers if t.meets(threads))):
            return None
        sums = dict.fromkeys(m.c.buffer for m, t in issued.values() if t.meets(threads))
        return [MmaWait(own, pending, tuple(sums), span=stmt.span)]

    return program.with_body(rewrite_sites(body, program.block, visit)) if readers else program


def complete_wgmma_waits(program: TileProgram) -> TileProgram:
    """Add the weakest wait that will do, where a path reaches a wgmma's registers without one.

    Needs `expose_wgmma_reads`, and the waits of `place_mma_waits`, which count too.
    Guarantees that nothing touches the registers of a wgmma in flight, even across trips.

        mma c += a @ b asynchronous=True          mma c += a @ b asynchronous=True
        parallel i, j: C[i, j] = c[i, j]    =>    mma_wait c
                                                  parallel i, j: C[i, j] = c[i, j]
    """
    body = program.body
    if not any(is_wgmma(stmt) and stmt.asynchronous for stmt in walk(body)):
        return program
    draft, scan = Draft.of(program), _Scan(program.facts)
    while scan.changed:
        scan.changed = False
        scan.waits.clear()
        scan.block(body, draft.block, {})

    def insert(block: Block) -> Iterator[Stmt]:
        for stmt in block:
            for wait in scan.waits.get(stmt, ()):
                draft.note(SLOW, "a wait is added for a wgmma that still owns registers", stmt.span)
                yield wait
            yield stmt if isinstance(stmt, Parallel) else map_blocks(stmt, insert)

    return draft.finish(insert(body))


def _left_pending(stmt: Stmt) -> int | None:
    """How many groups may still be in flight, if the statement is a wait for them."""
    if isinstance(stmt, MmaWait) and is_wgmma(stmt.retired[0]):
        return stmt.pending
    if is_intrinsic(stmt, "wgmma_wait"):
        return constant(stmt.args[0])
    return None


def _merged(*states: Flights) -> Flights:
    keys = dict.fromkeys(key for state in states for key in state)
    return {key: min(state[key] for state in states if key in state) for key in keys}


def _after_wait(flights: Flights, threads: Threads, pending: int) -> Flights:
    return {k: age for k, age in flights.items() if age < pending or not threads.covers(k[1])}


class _Scan:
    """One walk follows each path once. It is repeated until no back edge brings anything new."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self.changed = True
        self.waits: dict[Stmt, list[Stmt]] = defaultdict(list)
        self._back_edges: dict[Stmt, Flights] = defaultdict(dict)
        #: For each loop that we are in, the states at its `break`s and its `continue`s.
        self._jumps: list[dict[type, list[Flights]]] = []

    def block(self, block: Block, threads: Threads, flights: Flights) -> Flights:
        for stmt in block:
            opened = self._is_opened(stmt)
            flights = self._settle(stmt, threads, flights, deep=not opened)
            if isinstance(stmt, Break | Continue):
                self._jumps[-1][type(stmt)].append(flights)
                return {}
            if (pending := _left_pending(stmt)) is not None:
                flights = _after_wait(flights, threads, pending)
            elif is_wgmma(stmt):
                flights = {k: age + threads.covers(k[1]) for k, age in flights.items()}
                flights |= {(stmt, group): 0 for group in warpgroups(threads) if stmt.asynchronous}
            elif opened:
                flights = self._inside(stmt, threads, flights)
        return flights

    def _is_opened(self, stmt: Stmt) -> bool:
        """Whether whole warpgroups run its blocks together, so that a wait can stand in them."""
        if isinstance(stmt, Parallel) or not blocks(stmt):
            return False
        inside = list(walk([stmt]))
        if any(is_wgmma(s) or _left_pending(s) is not None for s in inside):
            return True
        if isinstance(stmt, ThreadGroup):
            return is_warpgroups(stmt.threads)
        return jumps_out((stmt,)) or any(isinstance(s, TILE_OPERATIONS) for s in inside)

    def _inside(self, stmt: Stmt, threads: Threads, flights: Flights) -> Flights:
        if isinstance(stmt, ThreadGroup):
            return self.block(stmt.body, stmt.threads, flights)
        if isinstance(stmt, If):
            return _merged(*(self.block(body, threads, flights) for body in blocks(stmt)))
        assert isinstance(stmt, For | While)
        low, high = self._facts.bounds(stmt.extent) if isinstance(stmt, For) else (0, 2)
        self._jumps.append(defaultdict(list))
        end = self.block(stmt.body, threads, _merged(flights, self._back_edges[stmt]))
        jumps = self._jumps.pop()
        end = _merged(end, *jumps[Continue])
        if high > 1 and (back := _merged(self._back_edges[stmt], end)) != self._back_edges[stmt]:
            self._back_edges[stmt], self.changed = back, True
        return _merged(end, *jumps[Break], flights if low < 1 else {})

    def _settle(self, stmt: Stmt, threads: Threads, flights: Flights, *, deep: bool) -> Flights:
        """Wait before `stmt` for the MMAs whose registers it touches."""
        owners = {
            key: age
            for key, age in flights.items()
            if threads.covers(key[1]) and touches_registers(key[0], stmt, deep=deep)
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
        self.waits[stmt].append(wait if waiting == threads else ThreadGroup(waiting, (wait,)))
        return left
