"""What the checker keeps for a whole launch: time, global shadows, warnings and counts."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from copy import copy
from typing import TYPE_CHECKING

import numpy as np

from tilegen.errors import Span
from tilegen.sim.check.release_acquire import Flag
from tilegen.sim.check.shadow import GlobalShadow
from tilegen.sim.decode import GRID, Instruction
from tilegen.sim.memory import Place, Region
from tilegen.sim.report import Counts, Finding

if TYPE_CHECKING:
    from tilegen.sim.grid import Grid

_BANKS = 32
_ACCESS = re.compile(r"\b(ld|st|atom|red)\.")


class Record:
    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.sites: list[Instruction] = [grid.program.code[0]]
        """The instruction at each time."""
        self.counts: dict[Instruction, Counts] = defaultdict(Counts)
        self.warnings: dict[tuple[str, Span | int], Finding] = {}
        self.uninitialised: dict[Instruction, str] = {}
        self.flags: dict[Hashable, Flag] = {}
        self.cell_bytes = 16
        """The last cluster's cell size in shared memory, which the next will need too."""
        self.narrow_scopes = any(
            site.semantics.strong and site.semantics.scope < GRID and _ACCESS.search(site.text)
            for site in grid.program.code
        )
        """Whether any two strong accesses could fail to be atomic to each other."""
        self.doubtful = False
        """Whether a fault has been found that clusters run one at a time might not have."""
        self.shadows: dict[Region, tuple[GlobalShadow, int]] = {}
        """For each region that can change: its shadow, and where its byte 0 is in it."""
        for group in _overlapping(list(grid.regions.values())):
            self.watch(group)

    def watch(self, group: list[Region]) -> None:
        """Give one shadow to regions that overlap, which are in the order of their addresses."""
        base = group[0].data.ctypes.data
        if any(region.writable for region in group):
            shadow = GlobalShadow(max(r.data.ctypes.data + len(r.data) for r in group) - base)
            self.shadows.update((r, (shadow, r.data.ctypes.data - base)) for r in group)

    def checkpoint(self) -> Callable[[], None]:
        """Gives a function that undoes later counts and warnings. Shadows change at the end."""
        counts = defaultdict(Counts, {site: copy(n) for site, n in self.counts.items()})
        saved = counts, self.warnings.copy(), self.uninitialised.copy(), self.flags.copy()

        def restore() -> None:
            self.counts, self.warnings, self.uninitialised, self.flags = saved

        return restore

    def warn(self, kind: str, site: Instruction, message: str) -> None:
        span = self.grid.span(site)
        if (kind, span or site.line) not in self.warnings:
            text = f"{message} (PTX line {site.line}: {site})"
            self.warnings[kind, span or site.line] = Finding(kind, text, span)

    def count(self, site: Instruction, region: Region, place: Place, batch: int) -> None:
        counts, size = self.counts[site], len(place.index) * place.width
        if region.space == "global":
            counts.global_bytes += size
            counts.global_sectors += _sectors(place, batch)
        elif region.space == "shared":
            if place.conflicts is None:
                place.conflicts = _bank_conflicts(place)
            counts.shared_bytes += size * batch
            counts.bank_conflicts += place.conflicts * batch

    def lines(self) -> dict[Span | None, Counts]:
        totals: dict[Span | None, Counts] = defaultdict(Counts)
        for site, counts in self.counts.items():
            totals[self.grid.span(site)] += counts
        return dict(totals)


def _sectors(place: Place, batch: int) -> int:
    if batch == 1:
        return len(set((place.offsets >> 5).tolist()))
    sectors = (place.offsets >> 5).reshape(batch, -1)
    if np.count_nonzero(sectors[:, 1:] < sectors[:, :-1]):
        sectors.sort()
    return batch + int(np.count_nonzero(sectors[:, 1:] != sectors[:, :-1]))


def _overlapping(regions: list[Region]) -> list[list[Region]]:
    groups: list[list[Region]] = []
    end = 0
    for region in sorted(regions, key=lambda r: r.data.ctypes.data):
        base = region.data.ctypes.data
        if base < end and region.array is not None and groups[-1][0].array is not None:
            groups[-1].append(region)
        else:
            groups.append([region])
        end = max(end, base + region.end)
    return groups


def _bank_conflicts(place: Place) -> int:
    """A pass serves 128 bytes: 32 lanes of 4 bytes, 16 of 8, or 8 of 16. Equal words share."""
    if place.lanes is None:
        return 0
    size = max(place.width, 4)
    passes, banks = place.lanes * size // 128, _BANKS * 4 // size
    words = set(zip(passes.tolist(), (place.offsets // size).tolist(), strict=True))
    depths = Counter((turn, word % banks) for turn, word in words)
    deepest = {turn: depth for (turn, _), depth in reversed(depths.most_common())}
    return sum(deepest.values()) - len(deepest)
