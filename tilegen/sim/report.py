"""What a simulated launch tells its caller."""

from __future__ import annotations

import operator
from dataclasses import astuple, dataclass, field

from tilegen.errors import Span


@dataclass(frozen=True)
class Finding:
    """Something that the PTX manual does not promise to work, though the results were sound."""

    kind: str
    message: str
    span: Span | None

    def __str__(self) -> str:
        return f"{self.span}: {self.message}" if self.span else self.message


@dataclass
class Counts:
    """The memory traffic and tensor-core work of some instructions."""

    bank_conflicts: int = 0
    """Passes through shared memory beyond the fewest that the accesses' sizes need."""
    shared_bytes: int = 0
    global_sectors: int = 0
    """32-byte sectors, counted once for each instruction that touches them."""
    global_bytes: int = 0
    tensor_flops: int = 0

    def __add__(self, other: Counts) -> Counts:
        return Counts(*map(operator.add, vars(self).values(), vars(other).values()))


@dataclass
class Report:
    """The outcome of `run`. An unchecked run fills in only `instructions` and `seconds`."""

    instructions: int = 0
    """Instructions executed, counted once for each warp."""
    seconds: float = 0.0
    warnings: list[Finding] = field(default_factory=list)
    lines: dict[Span | None, Counts] = field(default_factory=dict)
    """Counts by source line; None stands for instructions without one."""

    @property
    def total(self) -> Counts:
        return sum(self.lines.values(), Counts())

    @property
    def bank_conflicts(self) -> int:
        return self.total.bank_conflicts

    def __str__(self) -> str:
        titles = ("bank conflicts", "shared bytes", "global sectors", "global bytes", "tensor FLOP")
        rows = [f"{self.instructions:,} warp instructions in {self.seconds:.2f} s"]
        if self.lines:
            rows.append(f"{'line':24}" + "".join(f"{title:>16}" for title in titles))
        for span in sorted(self.lines, key=lambda s: (s.file, s.line) if s else ("", 0)):
            cells = "".join(f"{n:16,}" for n in astuple(self.lines[span]))
            rows.append(f"{span or '(none)'!s:24}{cells}")
        return "\n".join([*rows, *(f"warning: {finding}" for finding in self.warnings)])
