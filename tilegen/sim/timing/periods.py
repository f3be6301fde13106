"""Recognises that the warps have settled into a steady loop, so that the rest need not be played.

Warps may skip ahead if each one's program repeats, and if what they skip together leaves every
barrier as it is: whole phases, and as many of them as each waiting warp would have seen.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tilegen.sim.lanes import Array
from tilegen.sim.timing.barriers import Cluster, Key, Warp, awaited
from tilegen.sim.timing.costs import Operation
from tilegen.sim.timing.programs import Program

#: A loop makes so many trips before its period is looked for, unless each is of many operations.
_LEAST_TRIPS, _LONG_TRIP = 6, 500
#: All warps have been in their loops for so many trips when the window that is measured starts.
_WARMING_TRIPS = 2
#: The longest period, in the runs of one operation.
_MOST_RUNS = 1024
#: How far the busiest warp's progress in a window may be from a whole number of its periods.
_MOST_DRIFT = 0.1


class Snapshot(NamedTuple):
    """Taken when a warp starts a trip. The time includes what has been skipped."""

    time: float
    positions: Mapping[Warp, int]
    logged: int


class Skip(NamedTuple):
    """Each warp may go ahead by `windows` times its stride. A window takes `cycles`."""

    strides: Mapping[Warp, int]
    windows: int
    cycles: float
    since: Snapshot


def _repeats(program: Program, at: int, length: int, stop: int | None = None) -> bool:
    """Whether the program from `at` up to `stop`, or for `length`, comes again `length` later."""
    data, stop = program.data, at + length if stop is None else stop
    return data.startswith(memoryview(data)[4 * at : 4 * stop], 4 * (at + length))


def is_due(history: list[Snapshot], leader: Warp) -> bool:
    """Whether to look for a period now. It forgets the trips of a loop that has been left."""
    trips = [b.positions[leader] - a.positions[leader] for a, b in pairwise(history[-3:])]
    if len(trips) == 2 and trips[1] > 2 * trips[0]:
        del history[:-1]
    count = len(history) - 1
    enough = count >= _LEAST_TRIPS or (count > _WARMING_TRIPS and trips[-1] > _LONG_TRIP)
    return enough and not count % (1 + count // 16)


def _stride(program: Program, at: int, moved: int) -> int:
    """The length nearest to `moved` with which the program repeats from here on, or 0."""
    ahead = program.array[at + 1 : at + 1 + moved + moved // 2 + 1]
    lengths = np.flatnonzero(ahead == program.numbers[at]) + 1
    nearest = lengths[np.argsort(np.abs(lengths - moved), kind="stable")[:_MOST_RUNS]].tolist()
    return next((length for length in nearest if _repeats(program, at, length)), 0)


def _windows(program: Program, at: int, stride: int) -> int:
    """How many strides it may skip and still be in the part that repeats."""
    rest = program.array[at:]
    differs = rest[stride:] != rest[:-stride]
    return (int(differs.argmax()) if differs.any() else len(differs) - 1) // stride


def find_skip(
    history: Sequence[Snapshot],
    leader: Warp,
    programs: Sequence[Program],
    operations: Sequence[Operation],
    demands: Array,
) -> Skip | None:
    """`history` ends with the present. The window is from its later half, after the warming up."""
    now, program = history[-1], programs[leader.index]
    at = now.positions[leader]
    for n in range(max(len(history) // 2, _WARMING_TRIPS), len(history) - 1):
        before = history[n].positions[leader]
        if _repeats(program, before, at - before) and _repeats(program, at, at - before):
            warming = history[n - (_WARMING_TRIPS if at - before < _LONG_TRIP else 1)]
            return _check(warming, history[n], now, programs, operations, demands)
    return None


def _check(
    warming: Snapshot,
    since: Snapshot,
    now: Snapshot,
    programs: Sequence[Program],
    operations: Sequence[Operation],
    demands: Array,
) -> Skip | None:
    if warming.positions.keys() != now.positions.keys():
        return None
    strides: dict[Warp, int] = {}
    by_cluster: dict[Cluster, list[Warp]] = defaultdict(list)
    for warp, at in now.positions.items():
        moved = at - since.positions[warp]
        strides[warp] = (
            moved and at < len(warp.numbers) and _stride(programs[warp.index], at, moved)
        )
        if not (strides[warp] or (warp.blocked and not moved)):
            return None
        if moved and not _repeats(programs[warp.index], warming.positions[warp], strides[warp], at):
            return None
        by_cluster[warp.cluster].append(warp)
    paces = []
    for warps in by_cluster.values():
        most = max(strides[warp] for warp in warps)
        busiest = [warp for warp in warps if strides[warp] >= most * (1 - _MOST_DRIFT)]
        moved = sum(now.positions[warp] - since.positions[warp] for warp in busiest)
        paces.append(sum(strides[warp] for warp in busiest) / max(moved, 1))
        if abs(paces[-1] - 1) > _MOST_DRIFT or not _conserves(warps, strides, operations):
            return None
    moving = [(warp, programs[warp.index], stride) for warp, stride in strides.items() if stride]
    windows = min(_windows(program, warp.position, stride) for warp, program, stride in moving)
    # A queue that is still filling lets the warps run faster than its unit can for long.
    busy: dict[int, Array] = defaultdict(lambda: np.zeros(demands.shape[1]))
    for warp, program, stride in moving:
        busy[warp.rank] += demands[program.array[warp.position : warp.position + stride]].sum(0)
    cycles = max(
        (now.time - since.time) * float(np.mean(paces)),
        *(float(units.max()) for units in busy.values()),
    )
    return Skip(strides, windows, cycles, since) if windows else None


def _conserves(
    warps: list[Warp], strides: Mapping[Warp, int], operations: Sequence[Operation]
) -> bool:
    cluster = warps[0].cluster
    arrivals: Counter[Key] = Counter()
    pending_bytes: Counter[Key] = Counter()
    seen: dict[Key, set[int]] = defaultdict(set)
    for warp in warps:
        window = [
            operations[n] for n in warp.numbers[warp.position : warp.position + strides[warp]]
        ]
        parities: dict[Key, list[int]] = defaultdict(list)
        for operation in window if strides[warp] or not warp.blocked else [warp.blocked[0]]:
            if operation.signal is None:
                continue
            for key, count, size in cluster.effects(operation, warp.rank) if strides[warp] else ():
                arrivals[key] += count
                pending_bytes[key] += size
            for key, parity in awaited(operation.signal, warp.rank):
                parities[key].append(parity)
        for key, waits in parities.items():
            changes = sum(
                a < 0 or a != b for a, b in zip(waits, [*waits[1:], waits[0]], strict=True)
            )
            if changes or not strides[warp]:
                seen[key].add(changes * bool(strides[warp]))
    for key in arrivals.keys() | seen.keys():
        phases, left = divmod(arrivals[key], max(cluster.count(key), 1))
        if left or pending_bytes[key] or seen[key] - {phases}:
            return False
    return True
