"""Each kernel's estimated time, and its shares of the peak and of DRAM, beside its goal.

Both shares count only useful work and useful bytes. `loop` is the SASS instructions in the loop
that issues the MMAs, and `registers` are those at entry.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, cached_property

from benchmarks import sass
from benchmarks.movement.goals import Case, Goal
from benchmarks.schedules import cases as schedule_cases
from benchmarks.schedules import signs
from benchmarks.schedules.cases import BLACKWELL, HOPPER
from benchmarks.schedules.request import Request, failure, summary
from tilegen.hardware.machine import find_machine
from tilegen.toolkit import nvrtc

#: Global loads, cp.async and atomics. LDGDEPBAR, which only commits, is not among them.
GLOBAL_ACCESS = r"(LDG|LDGSTS|LD|ATOMG|ATOM|REDG|RED)\b"
HEADING = f"{'microseconds':>12}{'peak':>7}{'DRAM':>7}{'loop':>6}{'registers':>11}{'spills':>8}"


class Result:
    """What the code and the estimate of a case show."""

    def __init__(self, case: Case, target: str) -> None:
        self.case, self.kernel = case, case.compile(target)
        self.estimate = case.estimate(self.kernel)

    @cached_property
    def code(self) -> sass.Function:
        return sass.read(nvrtc.disassemble(self.kernel.cubin))

    @property
    def loop(self) -> sass.Code | None:
        loops = self.code.loops_with(sass.MMA)
        return min(loops, key=lambda loop: len(loop) / loop.count(sass.MMA), default=None)

    @property
    def peak(self) -> float:
        found = self.estimate
        return found.tensor_use * self.case.flops / found.flops if found.flops else 0

    @property
    def dram(self) -> float:
        bandwidth = find_machine(self.estimate.gpu).dram_bytes_per_ns * 1e9
        return self.case.useful_bytes(self.kernel) / self.estimate.seconds / bandwidth

    def instructions(self, step_flops: int | None) -> float:
        """Of one warp, in a trip of the loop, or for so many operations of all that multiply."""
        loop = self.loop
        if loop is None:
            raise ValueError("the kernel has no loop of MMAs")
        if step_flops is None:
            return len(loop)
        warps = sum(map(_count_warps, signs.roles(self.estimate)))
        if not (flops := warps * sum(each.flops(0) for each in loop.instructions)):
            raise ValueError("the SASS does not show the shape of these MMAs")
        return len(loop) * step_flops / flops

    def cells(self) -> str:
        resources = self.kernel.resources
        return (
            f"{self.estimate.seconds * 1e6:12.1f}{self.peak:7.1%}{self.dram:7.1%}"
            f"{len(self.loop or ()) or '-':>6}{resources.registers:11}{resources.spill_bytes:8}"
        )


def _count_warps(role: str) -> int:
    """Those that multiply, from a role's name, such as "warps 0-3, 8 (multiply)"."""
    numbers, _, task = role.partition(" ")[2].partition(" (")
    runs = (run.split("-") for run in numbers.split(", "))
    return sum(int(run[-1]) - int(run[0]) + 1 for run in runs) if task == "multiply)" else 0


def conditions(
    goal: Goal, result: Result, result_of: Callable[[str], Result]
) -> Iterator[tuple[str, bool]]:
    """Everything that the goal asks, and whether it holds."""
    kernel, found = result.kernel, result.estimate
    yield "no spill or note", not (kernel.resources.spill_bytes or signs.ptxas_notes(kernel))
    if goal.like:
        other = result_of(goal.like)
        work = result.case.flops / other.case.flops if goal.per_flop else 1
        over = found.seconds / (other.estimate.seconds * work) - 1
        text = f"within {goal.within:.0%} of {other.case}{', for each flop' * goal.per_flop}"
        yield f"{text} ({over:+.1%})", over <= goal.within
    if goal.peak:
        yield f"{goal.peak:.0%} of the peak", result.peak >= goal.peak
    if goal.dram:
        yield f"{goal.dram:.0%} of DRAM's bandwidth", result.dram >= goal.dram
    if goal.instructions:
        count = result.instructions(goal.step_flops)
        yield f"at most {goal.instructions} instructions ({count:.0f})", count <= goal.instructions
    if goal.only_multiplies:
        loops = result.code.loops_with(sass.MMA)
        count = sum(loop.count(GLOBAL_ACCESS) for loop in loops)
        yield f"a loop of MMAs with no global access ({count})", bool(loops) and not count
    if goal.hidden:
        hidden = signs.exponentials_under_mma(found) or 0
        yield f"{goal.hidden:.0%} of MUFU's work under MMAs ({hidden:.0%})", hidden >= goal.hidden


def _rows(request: Request, target: str) -> Iterator[bool]:
    known = {**schedule_cases.CASES, **request.among}

    @cache
    def result_of(name: str) -> Result:
        if name not in known:
            raise ValueError(f"there is no case {name!r}")
        return Result(known[name], target)

    for case in request.cases(target):
        try:
            result = result_of(case.name)
            asked = dict(conditions(case.goals.get(target, Goal()), result, result_of))
        except Exception as error:
            print(f"{case.name:33}{failure(error)}")
            yield False
            continue
        answers = (f"{text}: {'yes' if holds else 'NO'}" for text, holds in asked.items())
        print(f"{case.name:33}{result.cells()}  {'met' if all(asked.values()) else 'MISSED'}")
        print(f"    {result.estimate.limit}\n    Roles: {', '.join(signs.roles(result.estimate))}.")
        print(f"    Goal: {'; '.join(answers)}.")
        yield all(asked.values())


def run(request: Request) -> bool:
    rows = []
    for target in request.targets([HOPPER, BLACKWELL]):
        print(f"\n{f'Estimates for {target}':33}{HEADING}")
        rows += _rows(request, target)
    return summary(rows, "every kernel meets its goal")
