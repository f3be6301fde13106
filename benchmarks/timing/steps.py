"""Whether the model orders published GEMMs as their measurements do, where those differ by 10%.

A ladder is the rows of one source with the same card, shape and types. `rebuild` gives a kernel for
each row that it can. Every two of those whose measured speeds differ by more than 10% are a step,
and the model must make the faster one faster; equal times count as wrong. Steps between neighbours
in speed are the hardest, so they are also counted by themselves. The cards' clocks are not known,
so only the ratios are compared. `--clock-mhz` shows how much the order and the speeds depend on it.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter, defaultdict
from typing import NamedTuple

from benchmarks.timing.harness import Selection, describe_errors, estimate, measured, verdict
from benchmarks.timing.rebuild import Recipe, UnreproducibleError, recipe

#: Repeats of one kernel differ by up to 8%.
LEAST_STEP = 1.1
TARGET = 0.9
TIE = 1.05
SAME = "it differs from a later row only in what no option of ours changes"


class Rung(NamedTuple):
    name: str
    tflops: float
    recipe: Recipe


class Ladder(NamedTuple):
    name: str
    rows: list[dict[str, str]]

    def __str__(self) -> str:
        return self.name

    def rungs(self) -> tuple[list[Rung], list[tuple[str, str]]]:
        """The rows that have a kernel of their own, slowest first; and the others, with reasons."""
        found: dict[Recipe, Rung] = {}
        left_out = []
        for row in self.rows:
            try:
                how = recipe(row)
            except UnreproducibleError as reason:
                left_out.append((_name(row), str(reason)))
                continue
            if how in found:
                left_out.append((found[how].name, SAME))
            found[how] = Rung(_name(row), float(row["tflops"]), how)
        return sorted(found.values(), key=lambda rung: rung.tflops), left_out


def _name(row: dict[str, str]) -> str:
    details = re.findall(r"(?<=; )\d warps|groups of \d+", row["techniques"])
    stages = row["stages"] and f"stages={row['stages']}"
    words = [row["kernel"].removeprefix("gemm "), row["tile"], stages, *details]
    return " ".join(filter(None, words))


def _is_step(speeds: list[float]) -> bool:
    return max(speeds, default=0) > LEAST_STEP * min(speeds, default=0)


def ladders() -> list[Ladder]:
    groups = defaultdict(list)
    for row in measured("ladders.csv"):
        groups[row["source"], row["gpu"].split()[0], row["dtype"], row["shape"]].append(row)
    return [
        Ladder(", ".join(key), rows)
        for key, rows in groups.items()
        if _is_step([float(row["tflops"]) for row in rows])
    ]


class Step(NamedTuple):
    measured: float
    estimated: float
    neighbours: bool

    @property
    def in_order(self) -> bool:
        return self.estimated > 1


def climb(rungs: list[Rung], clock_mhz: float | None) -> list[Step]:
    """Estimates each rung, and prints it and the steps that come out in the wrong order."""
    speeds = []
    for rung in rungs:
        found = estimate(rung.recipe.kernel(), rung.recipe.gpu, clock_mhz)
        speeds.append(2e-12 * math.prod(rung.recipe.gemm.shape) / found.seconds)
        print(f"  {rung.name:64}{rung.tflops:7.0f}{speeds[-1]:7.0f}  {found.limit}")
    errors = [rung.tflops / speed - 1 for rung, speed in zip(rungs, speeds, strict=True)]
    print(f"  The times: {describe_errors(errors)}")
    steps = []
    for (i, slow), (j, fast) in itertools.combinations(enumerate(rungs), 2):
        if _is_step([slow.tflops, fast.tflops]):
            steps.append(step := Step(fast.tflops / slow.tflops, speeds[j] / speeds[i], j == i + 1))
            if not step.in_order:
                print(
                    f"  WRONG ORDER: {fast.name} is {step.measured:.2f} times as fast as "
                    f"{slow.name}, and is estimated at {step.estimated:.2f}"
                )
    return steps


def run(selection: Selection) -> bool:
    print(f"{'TFLOPS':64}measured, estimated")
    steps, reasons = [], Counter()
    for ladder in selection.of(ladders()):
        print(ladder)
        rungs, left_out = ladder.rungs()
        for name, reason in left_out:
            print(f"  {name:64}not reproduced: {reason}")
            reasons[reason] += 1
        if _is_step([rung.tflops for rung in rungs]):
            steps += climb(rungs, selection.clock_mhz)
    for reason, count in reasons.most_common():
        print(f"{count} rows are not reproduced: {reason}.")
    if not steps:
        print("No step was reproduced.")
        return False
    kinds = {"steps": steps, "steps between neighbours": [s for s in steps if s.neighbours]}
    for kind, some in kinds.items():
        print(f"{sum(step.in_order for step in some)} of {len(some)} {kind} are in order.")
    clear = [step for step in steps if max(step.estimated, 1 / step.estimated) >= TIE]
    print(
        f"{len(steps) - len(clear)} are estimated within {TIE - 1:.0%} of a tie. "
        f"Of the other {len(clear)}, {sum(step.in_order for step in clear)} are in order."
    )
    print(f"The steps' sizes: {describe_errors([s.estimated / s.measured - 1 for s in steps])}")
    share = sum(step.in_order for step in steps) / len(steps)
    return verdict(share >= TARGET, "the same order in nine steps of ten")
