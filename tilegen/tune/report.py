"""What a search shows: a progress bar while it runs, and then a table and a plot."""

from __future__ import annotations

import html
import os
import shutil
import sys
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilegen._moved import tilelang_members
from tilegen.errors import ArgumentError, printable
from tilegen.runtime import Kernel
from tilegen.tune.trials import FAILURES, GOOD, TIMED, UNTRIED, Trial

_BAR_CHARACTERS = 20


@dataclass(frozen=True)
class Tuning:
    """The result of a search."""

    name: str
    kernel: Kernel = field(repr=False)
    #: The winner's keyword arguments, with the schedule's options in "pass_configs".
    config: dict[str, Any]
    #: The winner first.
    trials: Sequence[Trial] = field(repr=False)
    #: The model of GPU that the times are from; None if they are estimates.
    gpu: str | None
    ref_latency: float | None = None

    __getattr__ = tilelang_members("Tuning")

    @property
    def measured(self) -> bool:
        return self.gpu is not None

    @property
    def latency(self) -> float | None:
        """Milliseconds; the model's estimate unless `measured`."""
        return self.trials[0].ms or self.trials[0].estimate_ms

    @property
    def ranked(self) -> list[Trial]:
        """The candidates that were timed and are right, from the fastest down."""
        return [trial for trial in self.trials if trial.status == TIMED]

    def __str__(self) -> str:
        return self.table()

    def table(self, rows: int | None = 20) -> str:
        """The first `rows` candidates that work or were not tried, and the first that failed."""
        return table(self._title(), self.trials, rows)

    def plot(self, path: str | os.PathLike[str], rows: int = 30) -> None:
        """Write an SVG chart of the best candidates' times, beside the model's estimates."""
        if Path(path).suffix.lower() != ".svg":
            raise ArgumentError(f"cannot plot to {path}\nThe plot is SVG: end the name with .svg.")
        try:
            Path(path).write_text(_chart(self._title(), self.trials, rows), encoding="utf-8")
        except OSError as error:
            raise ArgumentError(f"cannot write {path}: {error.strerror}") from error

    def _title(self) -> str:
        basis = f"measured on {self.gpu}" if self.gpu else "an estimate; nothing was timed"
        return f"{self.name} for {self.kernel.target}: {basis}"


def table(title: str, trials: Sequence[Trial], rows: int | None) -> str:
    def number(ms: float | None) -> str:
        return "" if ms is None else f"{ms:.4g}"

    failed = [trial for trial in trials if trial.status in FAILURES]
    others = [trial for trial in trials if trial.status in (*GOOD, UNTRIED)]
    lines = [
        *map(printable, title.split("\n")),
        f"{'ms':>9} {'estimate':>9} {'bound':>9}  {'status':<16}  configuration",
    ]
    for trial in [*others[:rows], *failed[:rows]]:
        estimate = None if trial.estimate_ms == trial.bound_ms else trial.estimate_ms
        times = " ".join(f"{number(ms):>9}" for ms in (trial.ms, estimate, trial.bound_ms))
        lines.append(f"{times}  {trial.status:<16}  {trial.label}")
        lines += [" " * 33 + printable(line) for line in trial.reason.splitlines()[:1]]
    counts = Counter(trial.status for trial in trials)
    return "\n".join([*lines, "; ".join(f"{status}: {n}" for status, n in counts.items())])


def _chart(title: str, trials: Sequence[Trial], rows: int) -> str:
    timed = [trial for trial in trials if trial.status == TIMED]
    shown = (timed or [trial for trial in trials if trial.status in GOOD])[:rows]
    longest = max(max(trial.ms or 0, trial.estimate_ms or 0) for trial in shown) or 1
    left, span, step = 20 + 7.3 * max(len(trial.label) for trial in shown), 360, 20
    width, height = max(left + span + 110, 20 + 7.3 * len(title)), 64 + step * len(shown)
    legend = "bars: measured; marks: the model's estimates" if timed else "marks: estimates"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" '
        'font-family="monospace" font-size="12"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="20" font-weight="bold">{html.escape(printable(title))}</text>',
        f'<text x="10" y="38" fill="#555">{legend}</text>',
    ]
    for row, trial in enumerate(shown):
        y, ms, estimate = 52 + step * row, trial.ms or 0, trial.estimate_ms or 0
        parts += [
            f'<text x="10" y="{y + 11}">{html.escape(trial.label)}</text>',
            f'<rect x="{left:.1f}" y="{y}" width="{span * ms / longest:.1f}" height="14" '
            f'fill="{"#9ecae1" if row else "#3182bd"}"/>',
            f'<circle cx="{left + span * estimate / longest:.1f}" cy="{y + 7}" r="3"/>',
            f'<text x="{left + span + 12:.1f}" y="{y + 11}">{ms or estimate:.4g} ms</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


class Progress:
    """One line on standard error; by default only if that is a terminal or a notebook."""

    def __init__(self, name: str, wanted: bool | None) -> None:
        interactive = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
        self._shown = bool(interactive) if wanted is None else wanted
        self._name, self._started = name, time.monotonic()
        self._stage = self._summary = ""
        self._done = self._total = self._width = 0

    def begin(self, stage: str, total: int) -> None:
        if total:
            self._stage, self._done, self._total = stage, 0, total
            self._draw()

    def advance(self, trials: Iterable[Trial]) -> None:
        known = list(trials)
        best = min(known, key=lambda trial: trial.rank).ms
        failed = sum(trial.status in FAILURES for trial in known)
        self._summary = f", best {best:.4g} ms" if best else ""
        self._summary += f", {failed} failed" if failed else ""
        self._done += 1
        self._draw()

    def close(self) -> None:
        if self._width:
            print(file=sys.stderr)

    def _draw(self) -> None:
        if self._shown:
            bar = "#" * (_BAR_CHARACTERS * self._done // self._total)
            line = (
                f"{self._name}: {self._stage} [{bar:<{_BAR_CHARACTERS}}] {self._done}/{self._total}"
                f", {time.monotonic() - self._started:.0f} s{self._summary}"
            )[: shutil.get_terminal_size((120, 24)).columns - 1]
            print(f"\r{line:<{self._width}}", end="", file=sys.stderr, flush=True)
            self._width = len(line)
