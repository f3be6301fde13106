"""What the command line asks of the parts, and how they report."""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from benchmarks.schedules.cases import CASES, TARGETS, Case
from benchmarks.timing.harness import verdict


@dataclass(frozen=True)
class Request:
    target: str | None = None
    #: A regular expression that a row's name must hold.
    only: str = ""
    orders: int = 3
    save: Path | None = None
    #: The estimated seconds of an earlier run, by row.
    earlier: Mapping[str, float | None] | None = None
    #: The cases that there are to choose from.
    among: Mapping[str, Case] = field(default_factory=lambda: CASES)

    def targets(self, usual: Sequence[str] = TARGETS) -> Sequence[str]:
        return [self.target] if self.target else usual

    def wants(self, name: str) -> bool:
        return re.search(self.only, name) is not None

    def cases(self, target: str) -> list[Case]:
        cases = self.among.values()
        return [case for case in cases if target in case.tiles and self.wants(case.name)]


def parser_for(package: ModuleType, parts: Mapping[str, ModuleType]) -> argparse.ArgumentParser:
    """A command line that chooses parts, a target and rows."""

    def part(name: str) -> str:
        if name not in parts:
            raise argparse.ArgumentTypeError(f"there is no part {name!r}; use {', '.join(parts)}")
        return name

    def pattern(text: str) -> str:
        try:
            return re.compile(text).pattern
        except re.error as error:
            raise argparse.ArgumentTypeError(f"this is no regular expression: {error}") from None

    parser = argparse.ArgumentParser(package.__name__, description=package.__doc__.splitlines()[0])
    add = parser.add_argument
    add("parts", nargs="*", type=part, metavar="PART", help=f"of {', '.join(parts)}")
    add("--target", choices=TARGETS, help="one target alone")
    add("--only", default="", type=pattern, metavar="PATTERN", help="rows whose names match")
    return parser


def run_parts(parts: Mapping[str, ModuleType], chosen: Sequence[str], request: Request) -> int:
    """Run those that are chosen, or else all. The exit status is 1 if one misses its target."""
    met = True
    for name in chosen or parts:
        print(f"\n== {name}: {parts[name].__doc__.splitlines()[0]}")
        met &= parts[name].run(request)
    return 0 if met else 1


def failure(error: Exception) -> str:
    """A row's fault is printed in its place, so that it does not cost the other rows."""
    return f"FAILED: {type(error).__name__}: {' '.join(str(error).splitlines()[:2])}"


def summary(rows: Sequence[bool], target: str) -> bool:
    if not rows:
        print("No row was chosen.")
        return False
    print(f"{sum(rows)} of {len(rows)} rows pass.")
    return verdict(all(rows), target)
