"""What the checker keeps for a whole launch: time, global shadows, warnings and counts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from tilegen.errors import Span
from tilegen.sim.check.clocks import Clock
from tilegen.sim.check.shadow import GlobalShadow
from tilegen.sim.decode import Instruction
from tilegen.sim.lanes import Array
from tilegen.sim.memory import Place, Region
from tilegen.sim.report import Counts, Finding

if TYPE_CHECKING:
    from tilegen.sim.grid import Grid

_BANKS = 32


@dataclass
class Flag:
    """What has been released through one location: by cluster, and as other clusters see it."""

    local: dict[int, Clock] = field(default_factory=dict)
    foreign: dict[int, Array] = field(default_factory=dict)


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
        self.journal: list[tuple[Array, Any, Array]] = []
        self.shadows: dict[Region, tuple[GlobalShadow, int]] = {}
        """For each region that can change: its shadow, and where its byte 0 is in it."""
        for group in _overlapping(list(grid.regions.values())):
            base = group[0].data.ctypes.data
            if any(region.writable for region in group):
                shadow = GlobalShadow(max(r.data.ctypes.data + len(r.data) for r in group) - base)
                self.shadows.update((r, (shadow, r.data.ctypes.data - base)) for r in group)
        keep_journal(grid, self.journal)

    def warn(self, kind: str, site: Instruction, message: str) -> None:
        span = self.grid.span(site)
        if (kind, span or site.line) not in self.warnings:
            text = f"{message} (PTX line {site.line}: {site})"
            self.warnings[kind, span or site.line] = Finding(kind, text, span)

    def count(self, site: Instruction, region: Region, place: Place) -> None:
        counts, size = self.counts[site], len(place.index) * place.width
        if region.space == "global":
            counts.global_bytes += size
            counts.global_sectors += len(set((place.offsets >> 5).tolist()))
        elif region.space == "shared":
            if place.conflicts is None:
                place.conflicts = _bank_conflicts(place)
            counts.shared_bytes += size
            counts.bank_conflicts += place.conflicts

    def lines(self) -> dict[Span | None, Counts]:
        totals: dict[Span | None, Counts] = defaultdict(Counts)
        for site, counts in self.counts.items():
            totals[self.grid.span(site)] += counts
        return dict(totals)


def keep_journal(grid: Grid, journal: list[tuple[Array, Any, Array]]) -> None:
    for region in grid.regions.values():
        if region.array is not None:
            region.journal = journal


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
    distinct = np.unique(place.offsets // size * 8 + passes)
    depth = np.bincount(distinct % 8 * _BANKS + distinct // 8 % banks, minlength=8 * _BANKS)
    return int(np.maximum(depth.reshape(8, _BANKS).max(1) - 1, 0).sum())
