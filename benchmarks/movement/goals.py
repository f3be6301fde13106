"""A plain kernel with its sizes and tiles, and what can be asked of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tilegen
from benchmarks.schedules import cases
from benchmarks.schedules.cases import BLACKWELL, HOPPER


@dataclass(frozen=True)
class Goal:
    """Everything that is set must hold. No kernel may spill, or draw a C75xx note."""

    #: The time is at most `within` over this case's: one of ours, or of `benchmarks.schedules`.
    like: str | None = None
    within: float = 0.1
    #: Compare the times for each useful operation, since the other case has other sizes.
    per_flop: bool = False
    #: The least share of the tensor cores' peak for the operands' type, counting useful work only.
    peak: float | None = None
    #: The least share of DRAM's bandwidth: the useful bytes over the estimated time.
    dram: float | None = None
    #: The most SASS instructions of one warp in the loop of MMAs.
    instructions: int | None = None
    #: If set, those are counted for so many operations of a block, however the loop is unrolled.
    step_flops: int | None = None
    #: The loops that issue the MMAs hold no global load, cp.async or atomic.
    only_multiplies: bool = False
    #: The least share of the exponentials that run under an MMA.
    hidden: float | None = None
    #: No access to shared memory has a bank conflict. The part `check` judges this.
    conflict_free: bool = False


@dataclass(frozen=True)
class Case(cases.Case[Goal]):
    #: From the sizes, the bytes that must cross to DRAM. Left out, they are those of all tensors.
    count_bytes: Callable[..., float] | None = None

    def useful_bytes(self, kernel: tilegen.Kernel) -> float:
        if self.count_bytes:
            return self.count_bytes(**self.sizes)
        return sum(getattr(each, "nbytes", 0) for each in self.arguments(kernel))


def both(value: Any) -> dict[str, Any]:
    """The same tiles, or the same goal, for Hopper and Blackwell."""
    return {HOPPER: value, BLACKWELL: value}


def no_flops(**sizes: Any) -> float:
    return 0
