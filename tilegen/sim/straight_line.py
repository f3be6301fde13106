"""Runs straight-line code in few NumPy calls, since a call costs far more than its 32 lanes.

Instructions that touch only registers may move as far as their registers allow. They are moved so
that independent ones of the same kind come together, and each such group runs as one wide array
operation. Everything else keeps its order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tilegen.sim.decode import Instruction, Run
from tilegen.sim.lanes import Registers
from tilegen.sim.memory import FaultError

if TYPE_CHECKING:
    from tilegen.sim.machine import Warp

_SMALLEST_GROUP = 3


class Straight(NamedTuple):
    """A run of instructions with no branch, guard or wait. `sites` has each step's, for faults."""

    length: int
    steps: list[Run]
    sites: list[Instruction]


def straighten(code: Sequence[Instruction], start: int) -> Straight:
    """Regroups the longest run from `start` that has no branch, guard or wait."""
    steps: list[tuple[Run, Instruction]] = []
    end = start
    while code[end].plain and code[end].guard is None:
        end += 1
    first = start
    for stop in [*(n for n in range(start, end) if code[n].fixed), end]:
        for group in _groups(code[first:stop]):
            if len(group) >= _SMALLEST_GROUP:
                steps.append((_together(group), group[0]))
            else:
                steps += [(site.run, site) for site in group]
        if stop < end:
            steps.append((code[stop].run, code[stop]))
        first = stop + 1
    return Straight(end - start, [run for run, _ in steps], [site for _, site in steps])


def _dependences(sites: Sequence[Instruction]) -> list[set[int]]:
    """For each instruction, the earlier ones that it must follow."""
    writer: dict[int, int] = {}
    readers: dict[int, list[int]] = defaultdict(list)
    last_effect, before = None, []
    for n, site in enumerate(sites):
        earlier = {writer[slot] for slot in (*site.reads, *site.writes) if slot in writer}
        for slot in site.writes:
            earlier.update(readers.pop(slot, ()))
            writer[slot] = n
        for slot in site.reads:
            readers[slot].append(n)
        if not site.pure:
            earlier.update(() if last_effect is None else [last_effect])
            last_effect = n
        before.append(earlier)
    return before


def _groups(sites: Sequence[Instruction]) -> Iterator[Sequence[Instruction]]:
    """Runs whatever cannot be grouped as early as possible, so that the groups grow."""
    if sum(site.wide is not None for site in sites) < _SMALLEST_GROUP:
        yield from ([site] for site in sites)
        return
    before = _dependences(sites)
    waiting, after = [len(earlier) for earlier in before], [list[int]() for _ in sites]
    for n, earlier in enumerate(before):
        for other in earlier:
            after[other].append(n)
    ready: dict[Hashable, list[int]] = defaultdict(list)
    freed = [n for n, count in enumerate(waiting) if not count]
    while freed or ready:
        for n in freed:
            wide = sites[n].wide
            ready[wide and wide.key].append(n)
        key = None if None in ready else min(ready, key=lambda k: min(ready[k]))
        group, freed = sorted(ready.pop(key)), []
        yield from ([[sites[n] for n in group]] if key else ([sites[n]] for n in group))
        for later in (later for n in group for later in after[n]):
            waiting[later] -= 1
            if not waiting[later]:
                freed.append(later)


def _one_by_one(group: Sequence[Instruction], warp: Warp) -> None:
    """For a group that reads registers in flight: a move may do so, and anything else faults."""
    for site in group:
        try:
            site.run(warp, warp.registers)
        except FaultError as fault:
            fault.site = site
            raise


def _together(group: Sequence[Instruction]) -> Run:
    wides = [site.wide for site in group if site.wide]
    function, notes = wides[0].function, [wide.note for wide in wides if wide.note]
    operands = [
        itemgetter(*column) for column in zip(*(wide.operands for wide in wides), strict=True)
    ]
    results = [slot for row in zip(*(site.writes for site in group), strict=True) for slot in row]

    def run(warp: Warp, r: Registers) -> None:
        try:
            values = function(*[np.concatenate(operand(r)) for operand in operands])
        except FaultError:
            _one_by_one(group, warp)
            return
        for note in notes:
            note(warp)
        for slot, row in zip(results, values.reshape(len(results), -1), strict=True):
            r[slot] = row

    return run
