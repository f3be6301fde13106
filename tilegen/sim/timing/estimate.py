"""`Estimate`: what the timing model found for a launch, or for a call of several."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tilegen.errors import ArgumentError, Span
from tilegen.sim.timing import table
from tilegen.sim.timing import timeline as drawing

#: What `Estimate.save` writes for each suffix.
_WRITERS = {".svg": drawing.svg, ".json": drawing.trace}


class Row(NamedTuple):
    """Where the warps of one role spend their time at one line of the source.

    Times are shares of the role's whole time, so a role's rows add up to 1.
    """

    #: Such as "warps 0-7 (multiply)" or "warp 8 (load)".
    role: str
    #: None if the PTX has no line information there.
    span: Span | None
    #: What runs: the line's main SASS opcodes, the most frequent first.
    opcodes: tuple[str, ...]
    #: Issuing instructions, with the fixed stalls between them.
    running: float
    #: By what is waited for, such as "the tensor cores", "a TMA load", "MUFU" or "a barrier".
    waiting: Mapping[str, float]


class Interval(NamedTuple):
    """A bar of the timeline, in cycles from the timeline's start."""

    #: A role's name, or a unit's, such as "tensor cores", "MUFU", "shared memory" or "TMA".
    lane: str
    start: float
    stop: float
    span: Span | None
    #: What a role waits for; empty if it runs, and in a unit's lane.
    waiting: str = ""


@dataclass(frozen=True)
class Estimate:
    """An estimate, not a measurement. Take two that are within 5% of each other as a tie."""

    seconds: float
    #: Of a multiprocessor's clock, for the same time.
    cycles: float
    #: The share of the whole card's tensor-core time that is used, from 0 to 1.
    tensor_use: float
    #: One sentence on what limits the speed.
    limit: str
    #: The kernel's entry, the card and its clock.
    name: str = ""
    gpu: str = ""
    clock_mhz: float = 0
    #: The share of each unit's peak that is used, over the whole card and the whole time. The keys
    #: are "tensor cores", "MUFU", "issue slots", "shared memory", "TMA", "L2" and "DRAM".
    usage: Mapping[str, float] = field(default_factory=dict, repr=False)
    #: The tensor cores' operations, padding included, and the bytes that cross to DRAM.
    flops: float = field(default=0, repr=False)
    dram_bytes: float = field(default=0, repr=False)
    #: The blocks of the launch, and how many of them fit one multiprocessor.
    blocks: int = field(default=0, repr=False)
    resident_blocks: int = field(default=0, repr=False)
    #: Role by role, each in the order of its code.
    rows: tuple[Row, ...] = field(default=(), repr=False)
    #: A few steady trips of the hottest loop, on one multiprocessor. Lanes appear in order.
    timeline: tuple[Interval, ...] = field(default=(), repr=False)
    #: If a call has several launches, each one's estimate. The figures above are then those of the
    #: whole call, and the rows and the timeline those of its longest launch.
    launches: tuple[Estimate, ...] = field(default=(), repr=False)
    #: The share of the multiprocessors that have a block, on average while the kernel runs.
    filled: float = field(default=0, repr=False)

    def __str__(self) -> str:
        return table.describe(self)

    def svg(self) -> str:
        """The timeline as an SVG picture, with a lane for each role and unit."""
        return drawing.svg(self)

    def _repr_svg_(self) -> str:
        return self.svg()

    def trace(self) -> str:
        """The timeline as JSON in Chrome's trace event format, which ui.perfetto.dev opens."""
        return drawing.trace(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture to a file whose name ends in .svg, or the trace to one in .json."""
        file = Path(path)
        write_timeline(self, file, timeline_suffix(file))


def write_timeline(estimate: Estimate, file: Path, suffix: str) -> None:
    """Write the format that `suffix` stands for, whatever the file's name is."""
    try:
        file.write_text(_WRITERS[suffix](estimate) + "\n", encoding="utf-8")
    except OSError as error:
        raise ArgumentError(f"cannot write {file}: {error.strerror}") from error


def timeline_suffix(file: Path) -> str:
    """Either ".svg" or ".json", as a file's name asks."""
    if (suffix := file.suffix.lower()) not in _WRITERS:
        raise ArgumentError(
            f"cannot tell what to write to {file}\n"
            "End the name in .svg for a picture, or in .json for a trace that Perfetto opens."
        )
    return suffix
