"""Each loop's estimated time and share of the tensor cores, beside its goal.

`share` is the estimate's `tensor_use`, which counts padding and masked work; `TFLOP/s` counts only
useful work. `hidden` is the part of the exponentials that runs under an MMA. `registers` are those
at entry, and `compile` is the CPU seconds of one compilation with no cache.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import tilegen
from benchmarks.schedules import signs
from benchmarks.schedules.cases import BLACKWELL, CASES, HOPPER, Case, Goal, compile_fast
from benchmarks.schedules.request import Request, failure, summary
from benchmarks.timing import fa3
from benchmarks.timing.harness import AbsentError, estimate, zeros_for
from examples import attention_blackwell
from tilegen.hardware.machine import find_machine
from tilegen.ir.nodes import Function

OVER_BOUND, UNDER_PLAIN, OF_FA3 = 0.15, 0.05, 0.95
HEADING = (
    f"{'microseconds':>12}{'TFLOP/s':>9}{'share':>7}{'hidden':>8}{'registers':>11}{'spills':>8}"
    f"{'notes':>7}{'compile':>9}"
)


class Result(NamedTuple):
    function: Function
    kernel: tilegen.Kernel
    estimate: Any
    flops: float
    compile_seconds: float

    @property
    def is_clean(self) -> bool:
        return not (self.kernel.resources.spill_bytes or signs.ptxas_notes(self.kernel))

    def cells(self) -> str:
        found, resources = self.estimate, self.kernel.resources
        hidden = signs.exponentials_under_mma(found)
        return (
            f"{found.seconds * 1e6:12.1f}{self.flops / found.seconds / 1e12:9.0f}"
            f"{found.tensor_use:7.1%}{'-' if hidden is None else f'{hidden:.0%}':>8}"
            f"{resources.registers:11}{resources.spill_bytes:8}"
            f" {','.join(signs.ptxas_notes(self.kernel)) or '-':>6}{self.compile_seconds:9.1f}"
        )

    def bound_seconds(self) -> float:
        """The least time that the useful work, or one pass over the tensors, can take."""
        card = find_machine(self.estimate.gpu)
        moved = sum(each.nbytes for each in zeros_for(self.kernel))
        return max(self.flops / card.peak_flops, moved / (card.dram_bytes_per_ns * 1e9))


def measure(function: Function, target: str, flops: float, options: Any = None) -> Result:
    with mock.patch.dict(os.environ, TILEGEN_DISABLE_CACHE="1"):
        start = time.process_time()
        kernel = compile_fast(function, target, options)
        seconds = time.process_time() - start
    return Result(function, kernel, estimate(kernel), flops, seconds)


def _alternatives(goal: Goal, result: Result, target: str) -> Iterator[tuple[str, bool]]:
    found = result.estimate
    if goal.share:
        yield f"a share of {goal.share:.0%}", found.tensor_use >= goal.share
    if goal.like:
        plain = estimate(CASES[goal.like].compile(target)).tensor_use
        met = found.tensor_use >= (1 - UNDER_PLAIN) * plain
        yield f"within {UNDER_PLAIN:.0%} of {goal.like}'s {plain:.1%}", met
    if goal.unit:
        yield "limited by a unit", signs.is_limited_by_a_unit(found)
    if goal.bound:
        over = found.seconds / (bound := result.bound_seconds()) - 1
        text = f"within {OVER_BOUND:.0%} of the bound of {bound * 1e6:.1f} ({over:+.0%})"
        yield text, over <= OVER_BOUND
    if goal.overlap:
        yield "independent products overlap", signs.products_overlap(found, result.function)


def conditions(goal: Goal, result: Result, target: str) -> dict[str, bool]:
    """Everything that the goal asks, and whether it holds."""
    asked = {"no spill or note": result.is_clean}
    if either := dict(_alternatives(goal, result, target)):
        asked[", or ".join(either)] = any(either.values())
    if goal.issuer:
        asked["an issuer"] = signs.has_issuer(result.estimate)
    if goal.pair:
        asked["a block pair"] = signs.has_block_pair(result.kernel)
    if goal.tmem_operand:
        asked["an operand in tensor memory"] = signs.has_tmem_operand(result.kernel)
    return asked


def _print_row(name: str, result: Result, outcome: str) -> None:
    print(f"{name:33}{result.cells()}  {outcome}")
    print(f"    {result.estimate.limit}\n    Roles: {', '.join(signs.roles(result.estimate))}.")


def _case_row(case: Case, target: str) -> bool:
    try:
        result = measure(case.function(target), target, case.flops)
        asked = conditions(case.goals.get(target, Goal()), result, target)
    except Exception as error:
        print(f"{case.name:33}{failure(error)}")
        return False
    _print_row(case.name, result, "met" if all(asked.values()) else "MISSED")
    answers = (f"{text}: {'yes' if holds else 'NO'}" for text, holds in asked.items())
    print(f"    Goal: {'; '.join(answers)}.")
    return all(asked.values())


def _hand_scheduled_rows(request: Request) -> None:
    by_hand = attention_blackwell.attention
    for case in (CASES["attention"], CASES["attention-causal"]):
        if request.wants(name := f"{case}-by-hand"):
            function = by_hand.func(**case.sizes)
            result = measure(function, BLACKWELL, case.flops, by_hand.pass_configs)
            _print_row(name, result, "examples/attention_blackwell.py")


def _fa3_row(name: str, row: fa3.Row) -> bool:
    """The plain loop may take FA3's tile or its own, whichever is faster with no spill or note."""
    case, seconds = CASES["attention"], {}
    sizes = {key: getattr(row, key) for key in ("batch", "heads", "tokens", "causal")}
    try:
        for block_N in sorted({row.tile[1], case.tiles[HOPPER]["block_N"]}):
            kernel = case.compile(HOPPER, **sizes, block_N=block_N)
            if not (kernel.resources.spill_bytes or signs.ptxas_notes(kernel)):
                seconds[block_N] = estimate(kernel, "H100", fa3.CLOCK_MHZ).seconds
    except Exception as error:
        print(f"{name:33}{failure(error)}")
        return False
    if not seconds:
        print(f"{name:33}MISSED: each tile spills or draws a note")
        return False
    best = min(seconds, key=seconds.get)
    met = (speed := row.seconds / seconds[best]) >= OF_FA3
    print(
        f"{name:33}{seconds[best] * 1e6:12.1f}{row.seconds * 1e6:14.1f}{speed:7.2f}x{best:9}"
        f"  {'met' if met else 'MISSED'}"
    )
    return met


def _fa3_rows(request: Request) -> list[bool]:
    try:
        rows = [row for row in fa3.rows() if row.dim == CASES["attention"].sizes["dim"]]
    except AbsentError as reason:
        print(f"FlashAttention-3's times are skipped: {reason}.")
        return []
    named = {f"fa3-{r.batch}x{r.heads}x{r.tokens}" + "-causal" * r.causal: r for r in rows}
    if chosen := list(filter(request.wants, named)):
        title = f"H100 at {fa3.CLOCK_MHZ} MHz, microseconds"
        print(f"\n{title:33}{'estimated':>12}  FA3 measured   speed  block_N  Goal: {OF_FA3}x")
    return [_fa3_row(name, named[name]) for name in chosen]


def run(request: Request) -> bool:
    rows = []
    for target in request.targets([HOPPER, BLACKWELL]):
        print(f"\n{f'Estimates for {target}':33}{HEADING}")
        rows += [_case_row(case, target) for case in request.cases(target)]
        if target == HOPPER:
            rows += _fa3_rows(request)
        elif target == BLACKWELL:
            _hand_scheduled_rows(request)
    return summary(rows, "every loop meets its goal")
