"""Where a role's statements stand among its syncs, and what follows from that for two roles."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from itertools import permutations, product
from typing import NamedTuple

from tilegen.ir.effects import own_accesses
from tilegen.ir.expr import constant, substitute, variable
from tilegen.ir.nodes import Block, Buffer, For, Intrinsic, Region, Stmt, While
from tilegen.ir.printer import show
from tilegen.ir.walk import blocks, expressions, walk
from tilegen.passes.nodes import Team, is_opaque, jumps_out, signals
from tilegen.passes.unit import Unit

#: The fewest and the most syncs.
Count = tuple[float, float]
#: More pairs of accesses to one buffer than this are taken to overlap.
_MOST_PAIRS = 4096


class Phases:
    """A statement's phase is the number of syncs that its threads have passed."""

    def __init__(self, role: Team, is_sync: Callable[[Stmt], bool]) -> None:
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
        return (0 if isinstance(stmt, Team) else low), high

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


class _Use(NamedTuple):
    box: tuple[tuple[int, int], ...]
    writes: bool
    phases: Count


def _uses(unit: Unit, phases: Phases) -> dict[Buffer, set[_Use]]:
    threads, own = phases.role.threads, variable("thread")
    unit.facts.count(own, threads.stop, threads.start)
    found: dict[Buffer, set[_Use]] = defaultdict(set)
    for stmt, when in phases.each():
        for access in own_accesses(stmt):
            region = access.region
            starts = [substitute(start, {unit.kernel.thread: own}) for start in region.starts]
            sides = zip(map(unit.facts.bounds, starts), region.extents, strict=True)
            box = tuple((low, high + extent - 1) for (low, high), extent in sides)
            if access.buffer.scope in ("shared", "global", "tmem"):
                known = not region.buffer.base and not is_opaque(stmt)
                found[access.buffer].add(_Use(box if known else (), access.writes, when))
    return found


def exchange(unit: Unit, first: Phases, second: Phases, *, backward: bool = False) -> bool:
    """Whether one role may write what the other touches.

    With `backward`, only if the second role does its part before a sync that precedes the first's.
    """

    def clash(a: _Use, b: _Use) -> bool:
        apart = any(x[1] < y[0] or y[1] < x[0] for x, y in zip(a.box, b.box, strict=False))
        return (a.writes or b.writes) and not apart and (not backward or b.phases[0] < a.phases[1])

    earlier, later = _uses(unit, first), _uses(unit, second)
    hidden = all(any(is_opaque(stmt) for stmt, _ in role.each()) for role in (first, second))
    return (hidden and not backward) or any(
        len(uses) * len(later[buffer]) > _MOST_PAIRS
        or any(clash(a, b) for a, b in product(uses, later[buffer]))
        for buffer, uses in earlier.items()
    )


def _waits(stmt: Stmt) -> bool:
    """Whether the statement may last until another role does something."""
    if isinstance(stmt, While):
        return any(getattr(inner, "name", "").startswith("atomic") for inner in walk([stmt]))
    waiting = isinstance(stmt, Intrinsic) and stmt.name in ("mbarrier_wait", "sync_threads")
    return signals(stmt) and (waiting or is_opaque(stmt))


def _sends(stmt: Stmt) -> bool:
    if isinstance(stmt, Intrinsic) and stmt.name.startswith("atomic"):
        return stmt.name != "atomic_load"
    return signals(stmt) and getattr(stmt, "name", "") != "mbarrier_wait"


def _channel(stmt: Stmt) -> object:
    """The mbarriers or the named barrier that a signal goes through, if that is known."""
    args = (*getattr(stmt, "args", ()), getattr(stmt, "barrier", None))
    if isinstance(stmt, Intrinsic) and stmt.name in ("sync_threads", "named_arrive"):
        return constant(args[0])
    buffers = (arg.buffer for arg in args if isinstance(arg, Region))
    return next((buffer for buffer in buffers if buffer.scope == "barrier"), None)


def may_deadlock(roles: list[Phases], *, others_signal: bool) -> bool:
    """Whether, were they to meet, one might wait before a sync for what another sends after it."""
    in_step = all(role.outline() == roles[0].outline() for role in roles)
    waits: list[dict[object, float]] = [{} for _ in roles]
    sends: list[dict[object, float]] = [{} for _ in roles]
    for role, earliest, latest in zip(roles, waits, sends, strict=True):
        for stmt, (low, high) in role.each(first_trips=in_step):
            if _waits(stmt):
                channel = None if others_signal else _channel(stmt)  # They may pass it on.
                earliest[channel] = min(low, earliest.get(channel, low))
            if _sends(stmt):
                latest[_channel(stmt)] = max(high, latest.get(_channel(stmt), high))
    return any(
        early < late and (None in (one, other) or one == other)
        for a, b in permutations(range(len(roles)), 2)
        for (one, early), (other, late) in product(waits[a].items(), sends[b].items())
    )
