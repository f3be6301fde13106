"""Counts the syncs that come before each statement of a role, to see how two roles' accesses fall.

If two roles met at every sync, an access in an earlier phase would come before one in a later.
`role_barriers` uses that to decide whether they must meet, and whether they safely can.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import permutations, product
from typing import NamedTuple

import numpy as np

from tilegen.ir.effects import own_accesses
from tilegen.ir.evaluate import NotStaticError, evaluate
from tilegen.ir.expr import Expr, Var, constant, substitute, variable, variables_in
from tilegen.ir.nodes import Block, Buffer, For, Intrinsic, Parallel, Region, Stmt, While
from tilegen.ir.printer import show
from tilegen.ir.walk import blocks, expressions, find, walk
from tilegen.passes.analysis.boxes import Box, are_apart, box_of, indices_of
from tilegen.passes.analysis.statements import (
    is_intrinsic,
    is_opaque,
    jumps_out,
    mbarriers_named_by,
    signals,
)
from tilegen.passes.nodes import ThreadGroup
from tilegen.passes.program import Draft

#: The fewest and the most syncs.
Count = tuple[float, float]
#: More accesses to one buffer than this are not told apart.
_MOST_USES = 64
_MOST_POINTS = 1 << 14


class Phases:
    """A statement's phase is the number of syncs that its threads have passed."""

    def __init__(self, role: ThreadGroup, is_sync: Callable[[Stmt], bool]) -> None:
        self.role, self._is_sync, self._of = role, is_sync, cache(self._count)
        self.total = self._sum(role.body)

    def _sum(self, block: Block) -> Count:
        counts = [self._of(stmt) for stmt in block]
        return sum(low for low, _ in counts), sum(high for _, high in counts)

    def _count(self, stmt: Stmt) -> Count:
        counts = [self._sum(block) for block in blocks(stmt)] or [(int(self._is_sync(stmt)),) * 2]
        low, high = min(low for low, _ in counts), max(high for _, high in counts)
        if high and isinstance(stmt, For | While):
            fewest, most = _trips(stmt)
            return low * fewest, high * most
        return (0 if isinstance(stmt, ThreadGroup) else low), high

    def each(self, *, first_trips: bool = False) -> Iterator[tuple[Stmt, Count]]:
        """Every statement with its phases; or with those that it has if each loop runs once."""
        stack: list[tuple[Block, Count]] = [(self.role.body, (0, 0))]
        while stack:
            block, (low, high) = stack.pop()
            for stmt in block:
                yield stmt, (low, high)
                fewest, most = (self._written(stmt),) * 2 if first_trips else self._of(stmt)
                repeats = isinstance(stmt, For | While) and not first_trips
                for inner in blocks(stmt):
                    last_trip = self._sum(inner)[1] if math.isfinite(most) else 0
                    stack.append((inner, (low, high + most - last_trip if repeats else high)))
                low, high = low + fewest, high + most

    def _written(self, stmt: Stmt) -> int:
        inner = (self._written(s) for block in blocks(stmt) for s in block if self._of(s)[1])
        return self._is_sync(stmt) + sum(inner)

    def per_trip(self, stmt: Stmt) -> int:
        """The syncs that are written in the innermost loop round a statement."""
        loops = [s for s in walk([self.role]) if isinstance(s, For) and stmt in walk(s.body)]
        return self._written(loops[-1])

    def outline(self, block: Block | None = None) -> list[object]:
        """The syncs with the control flow round them. Roles with equal outlines are in step."""
        return [
            (type(stmt), [*map(show, expressions(stmt))], [*map(self.outline, blocks(stmt))])
            for stmt in (self.role.body if block is None else block)
            if self._of(stmt)[1]
        ]


def _trips(loop: For | While) -> Count:
    trips = constant(loop.extent) if isinstance(loop, For) else None
    if trips is None:
        return 0, math.inf
    return (0 if jumps_out(loop.body) else trips), trips


class Use(NamedTuple):
    box: Box
    writes: bool
    phases: Count
    #: It surely reaches every element of the box, and first does so in the least of its phases.
    certain: bool


Uses = dict[Buffer, set[Use]]


def _unconditional(block: Block) -> Iterator[Stmt]:
    for stmt in block:
        yield stmt
        if isinstance(stmt, For | Parallel) and not jumps_out(stmt.body):
            yield from _unconditional(stmt.body)


def _footprint(region: Region, ranges: dict[Var, range]) -> tuple[Box, bool] | None:
    """The box round the elements that these variables reach, and whether they fill it."""
    if (starts := indices_of(region, ranges, _MOST_POINTS)) is None:
        return None
    sides = zip(starts, region.extents, strict=True)
    box = tuple((int(start.min()), int(start.max()) + extent - 1) for start, extent in sides)
    corners = np.unique(np.reshape(starts, (len(starts), -1)), axis=1).shape[1]
    return box, corners * math.prod(region.extents) == math.prod(b - a + 1 for a, b in box)


def uses(draft: Draft, phases: Phases) -> Uses:
    """What a role does to the memory that roles share."""
    threads, own = phases.role.threads, variable("thread")
    draft.facts.count(own, threads.stop, threads.start)
    ranges = {draft.kernel.thread: range(threads.start, threads.stop)}
    for loop in find([phases.role], Parallel):
        ranges |= dict(zip(loop.vars, map(range, loop.extents), strict=True))

    def bounded(region: Region) -> tuple[Box, bool]:
        starts = (substitute(start, {draft.kernel.thread: own}) for start in region.starts)
        return box_of(replace(region, starts=tuple(starts)), draft.facts), False

    sure, written = set(_unconditional(phases.role.body)), dict(phases.each(first_trips=True))
    found: Uses = defaultdict(set)
    for stmt, when in phases.each():
        for access in own_accesses(stmt):
            if access.buffer.scope not in ("shared", "global", "tmem"):
                continue
            region, use = access.region, Use((), access.writes, when, False)
            if not region.buffer.is_reshaped and not is_opaque(stmt):
                box, filled = _footprint(region, ranges) or bounded(region)
                certain = stmt in sure and not access.atomic and written[stmt][0] == when[0]
                use = Use(box, access.writes, when, filled and certain)
            found[access.buffer].add(use)
    return found


def clashes(first: Uses, second: Uses) -> Iterator[tuple[Use, Use]]:
    """The accesses of two roles that may be to one element, and of which one writes."""
    for buffer in first.keys() & second.keys():
        for a, b in product(_few(first[buffer]), _few(second[buffer])):
            if (a.writes or b.writes) and not are_apart(a.box, b.box):
                yield a, b


def _few(every: set[Use]) -> Collection[Use]:
    if len(every) <= _MOST_USES:
        return every
    phases = min(use.phases[0] for use in every), max(use.phases[1] for use in every)
    return {Use((), use.writes, phases, False) for use in every}


def _waits(stmt: Stmt) -> bool:
    """Whether the statement may last until another role does something."""
    if isinstance(stmt, While):
        return any(getattr(inner, "name", "").startswith("atomic") for inner in walk([stmt]))
    waiting = is_intrinsic(stmt, "mbarrier_wait", "sync_threads")
    return signals(stmt) and (waiting or is_opaque(stmt))


def _sends(stmt: Stmt) -> bool:
    if isinstance(stmt, Intrinsic) and stmt.name.startswith("atomic"):
        return stmt.name != "atomic_load"
    return signals(stmt) and not is_intrinsic(stmt, "mbarrier_wait")


def _channel(stmt: Stmt) -> object:
    """The mbarriers or the named barrier that a signal goes through, if that is known."""
    if is_intrinsic(stmt, "sync_threads", "named_arrive"):
        return constant(stmt.args[0])
    return next(iter(mbarriers_named_by(stmt)), None)


def _a_lap_behind(role: ThreadGroup) -> set[Stmt]:
    """A ring's waits for a free slot: they pass on the first trip, and then need earlier ones."""
    every = list(walk([role]))
    first_trip = {s.var: 0 for s in every if isinstance(s, For)}
    waits = [s for s in every if is_intrinsic(s, "mbarrier_wait")]
    counts, found = Counter(map(_channel, waits)), set[Stmt]()
    for wait in waits:
        parity: Expr = wait.args[1]
        alternates = counts[_channel(wait)] == 1 and variables_in(parity) & first_trip.keys()
        with suppress(NotStaticError):
            found.update([wait] if alternates and evaluate(parity, first_trip) % 2 else [])
    return found


def may_deadlock(roles: list[Phases], *, others_signal: bool) -> bool:
    """Whether, were they to meet, one might wait before a sync for what another sends after it."""
    in_step = all(role.outline() == roles[0].outline() for role in roles)
    waits: list[dict[object, float]] = [{} for _ in roles]
    sends: list[dict[object, float]] = [{} for _ in roles]
    for role, earliest, latest in zip(roles, waits, sends, strict=True):
        behind = _a_lap_behind(role.role) if in_step else set()
        for stmt, (low, high) in role.each(first_trips=in_step):
            if _waits(stmt):
                low += role.per_trip(stmt) if stmt in behind else 0
                channel = None if others_signal else _channel(stmt)  # They may pass it on.
                earliest[channel] = min(low, earliest.get(channel, low))
            if _sends(stmt):
                latest[_channel(stmt)] = max(high, latest.get(_channel(stmt), high))
    return any(
        early < late and (None in (one, other) or one == other)
        for a, b in permutations(range(len(roles)), 2)
        for (one, early), (other, late) in product(waits[a].items(), sends[b].items())
    )
