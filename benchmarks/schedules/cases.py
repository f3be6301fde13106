"""The plain loops, each with its sizes, its tiles for each target, and the goal that it must meet.

case = CASES["attention-causal"]
kernel = case.compile("sm_90a", block_N=96, options={"tilegen.cluster": 1})
print(case.estimate(kernel))
case.check("sm_90a", block_N=96)
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import ml_dtypes
import numpy as np

import tilegen
from benchmarks.schedules.kernels import (
    Problem,
    attention,
    attention_backward,
    gemm,
    linear_attention,
    mla,
)
from benchmarks.timing.harness import build, zeros_for
from tilegen.ir.nodes import Function

AMPERE, HOPPER, BLACKWELL = TARGETS = "sm_80", "sm_90a", "sm_100a"
#: Of an element's size plus its row's root mean square. One rounding to float16 costs up to
#: 0.0005, and an operand that a kernel has rounded brings a few times that into a sum.
TOLERANCE = 0.004
_Goal = TypeVar("_Goal")


@dataclass(frozen=True)
class Goal:
    """No kernel may spill, or draw a C75xx note. Of the first five, any one that is set will do."""

    #: The least share of the tensor cores' time.
    share: float | None = None
    #: What limits the speed is a unit, and not a wait.
    unit: bool = False
    #: The time is within 15% of what DRAM or the tensor cores allow.
    bound: bool = False
    #: The share is within 5% of this other case's.
    like: str | None = None
    #: Two products that do not depend on each other are in flight together.
    overlap: bool = False

    #: Besides, the warps that issue the MMAs leave the results to others.
    issuer: bool = False
    #: Besides, two blocks share each MMA.
    pair: bool = False
    #: Besides, some product reads its first operand from tensor memory.
    tmem_operand: bool = False


@dataclass(frozen=True)
class Case(Generic[_Goal]):
    """Each method's `overrides` replace sizes or tiles, by their names."""

    name: str
    program: Callable[..., Function]
    problem: Callable[..., Problem]
    count_flops: Callable[..., float]
    sizes: Mapping[str, Any]
    #: The sizes that differ in a check: ragged, and with more trips than any ring has slots.
    small: Mapping[str, Any]
    #: By target.
    tiles: Mapping[str, Mapping[str, int]]
    goals: Mapping[str, _Goal]
    #: From the sizes, the arguments that are not zeros, such as lengths and index tables, by the
    #: names of their parameters; and the sizes that the kernel learns at run time.
    given: Callable[..., Mapping[str, Any]] | None = None
    #: `pass_configs`, besides fast math.
    options: Mapping[str, Any] | None = None

    def __str__(self) -> str:
        return self.name

    @property
    def flops(self) -> float:
        """The useful operations of the products, at the production sizes."""
        return self.count_flops(**self.sizes)

    def function(self, target: str, small: bool = False, **overrides: Any) -> Function:
        sizes = {**self.sizes, **(self.small if small else {})}
        return self.program(**{**sizes, **self.tiles[target], **overrides})

    def compile(
        self,
        target: str,
        small: bool = False,
        options: Mapping[str, Any] | None = None,
        **overrides: Any,
    ) -> tilegen.Kernel:
        """`options` are further `pass_configs`."""
        options = {**(self.options or {}), **(options or {})}
        return compile_fast(self.function(target, small, **overrides), target, options)

    def arguments(self, kernel: tilegen.Kernel, **sizes: Any) -> list[Any]:
        return zeros_for(kernel, self.given(**{**self.sizes, **sizes}) if self.given else None)

    def estimate(self, kernel: tilegen.Kernel, **card: Any) -> Any:
        return kernel.estimate(*self.arguments(kernel), **card)

    def check(
        self, target: str, options: Mapping[str, Any] | None = None, **overrides: Any
    ) -> float:
        """`verify` at the small sizes."""
        return self.verify(self.compile(target, True, options, **overrides), **overrides)

    def verify(
        self, kernel: tilegen.Kernel, completion: str | None = None, **overrides: Any
    ) -> float:
        """The worst error of `simulate`."""
        return self.simulate(kernel, completion, **overrides)[0]

    def simulate(
        self, kernel: tilegen.Kernel, completion: str | None = None, **overrides: Any
    ) -> tuple[float, list[Any]]:
        """Run a kernel of the small sizes in the checking simulator, and compare it with NumPy.

        A fault or a wrong element raises. The results are the worst error over its tolerance, and
        each launch's report.
        """
        sizes = {
            name: overrides.get(name, size) for name, size in {**self.sizes, **self.small}.items()
        }
        inputs, expected = self.problem(np.random.default_rng(0), **sizes)
        results = self.arguments(kernel, **sizes)[len(inputs) :]
        how = {"completion": completion} if completion else {}
        reports = [tilegen.sim.run(launch, **how) for launch in kernel.bind(*inputs, *results)]
        return max(map(_error, results, expected)), reports


def compile_fast(
    function: Function, target: str, options: Mapping[str, Any] | None = None
) -> tilegen.Kernel:
    return build(function, target, {"tl.enable_fast_math": True, **(options or {})})


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    # A row whose terms cancel, as the first query's gradient does, is judged by the other rows.
    typical = np.maximum(np.mean(expected**2, -1, keepdims=True), np.mean(expected**2)) ** 0.5
    allowed = TOLERANCE * (np.abs(expected) + typical)
    if "float8" in actual.dtype.name:  # Its one rounding costs more than all that.
        allowed += float(ml_dtypes.finfo(actual.dtype).eps) / 2 * np.abs(expected)
    errors = np.abs(actual.astype(float) - expected) / allowed
    if (wrong := ~(errors <= 1)).any():
        first = tuple(map(int, np.argwhere(wrong)[0]))
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} elements are wrong; "
            f"{first} is {actual[first]:.5g}, not {expected[first]:.5g}"
        )
    return float(errors.max())


def tiles_by_target(names: str, *rows: tuple[int, ...] | None) -> dict[str, dict[str, int]]:
    """A row for each of `TARGETS`: the named tile sizes, then stages and threads."""
    keys = [*names.split(), "stages", "threads"]
    by_target = zip(TARGETS, rows, strict=True)
    return {target: dict(zip(keys, row, strict=True)) for target, row in by_target if row}


def _both(goal: Goal, **on_blackwell: bool) -> dict[str, Goal]:
    return {HOPPER: goal, BLACKWELL: replace(goal, **on_blackwell)}


def _attention_cases() -> list[Case]:
    tiles = {
        64: [(128, 64, 2, 128), (128, 128, 3, 256), (128, 128, 3, 256)],
        128: [(128, 64, 2, 256), (128, 128, 2, 256), (128, 128, 2, 256)],
        256: [(64, 32, 2, 128), (128, 64, 2, 256), (128, 64, 2, 256)],
    }

    def case(name: str, goals: dict[str, Goal], dim: int = 128, **sizes: Any) -> Case:
        return Case(
            f"attention{name}",
            attention.forward,
            attention.problem,
            attention.flops,
            {"batch": 2, "heads": 2048 // dim, "tokens": 8192, "dim": dim, **sizes},
            {"batch": 1, "heads": 1, "tokens": 600}
            | ({"window": 200} if "window" in sizes else {}),
            tiles_by_target("block_M block_N", *tiles[dim]),
            goals,
        )

    shares = {HOPPER: Goal(0.75), BLACKWELL: Goal(0.6, issuer=True, tmem_operand=True)}
    unit = {HOPPER: Goal(unit=True), BLACKWELL: Goal(issuer=True, tmem_operand=True)}
    cases = [case("", shares), case("-causal", shares, causal=True)]
    cases += [
        replace(each, name=f"{each}-mask-first", program=attention.forward_mask_first)
        for each in cases
    ]
    cases += [
        case("-lazy", shares, variant="lazy"),
        case("-lazy-rows", shares, variant="lazy-rows"),
    ]
    # FlashAttention-4's tile, which is two slices of 128 queries.
    tall = tiles_by_target("block_M block_N", None, None, (256, 128, 2, 256))
    cases += [replace(each, name=f"{each}-tall", tiles=tall) for each in cases]
    return [
        *cases,
        case("-cap", unit, variant="cap", causal=True),
        case("-bias", unit, variant="bias"),
        case("-window", unit, variant="window", causal=True, window=2048),
        case("-sinks", unit, variant="sinks", causal=True),
        case("-documents", unit, variant="documents", causal=True),
        *(case(f"-{dim}", unit, dim) for dim in (64, 256)),
        *(case(f"-{dim}-causal", unit, dim, causal=True) for dim in (64, 256)),
    ]


def _backward_cases() -> list[Case]:
    tiles = {
        64: [(64, 128, 2, 256), (128, 128, 2, 256), (128, 128, 2, 256)],
        128: [(32, 128, 2, 256), (64, 128, 2, 256), (128, 128, 1, 256)],
    }
    return [
        Case(
            f"backward-{dim}" + "-causal" * causal,
            attention_backward.backward,
            attention_backward.problem,
            attention_backward.flops,
            {"batch": 2, "heads": 2048 // dim, "tokens": 8192, "dim": dim, "causal": causal},
            {"batch": 1, "heads": 1, "tokens": 424},
            tiles_by_target("block_M block_N", *tiles[dim]),
            {HOPPER: Goal(0.6), BLACKWELL: Goal(0.45, issuer=True)},
        )
        for dim in (128, 64)
        for causal in (False, True)
    ]


def _mla_cases() -> list[Case]:
    """With 128 heads the tensor cores are the bound, and with 16 it is DRAM."""
    return [
        Case(
            f"mla-{heads}",
            mla.decode,
            mla.problem,
            mla.flops,
            {"batch": 128, "heads": heads, "tokens": 8192},
            {"batch": 2, "heads": min(heads, 72), "tokens": 300},
            tiles_by_target("block_M block_N", (32, 32, 2, 128), (64, 64, 2, 256), blackwell),
            _both(Goal(bound=True)),
        )
        for heads, blackwell in ((128, (64, 32, 4, 256)), (16, (16, 64, 2, 128)))
    ]


def _gemm_cases() -> list[Case]:
    def tiles(ampere: tuple[int, ...], later: tuple[int, ...]) -> dict[str, dict[str, int]]:
        return tiles_by_target("block_M block_N block_K", ampere, later, later)

    plain = Case(
        "gemm",
        gemm.single,
        gemm.single_problem,
        gemm.flops,
        {"M": 8192, "N": 8192, "K": 4096},
        {"M": 300, "N": 328, "K": 424},
        tiles((128, 256, 32, 4, 256), (128, 256, 64, 4, 256)),
        {},
    )
    changed = replace(plain, goals=_both(Goal(like="gemm", unit=True), issuer=True, pair=True))
    double = replace(changed, count_flops=gemm.twice_the_flops)
    return [
        plain,
        *(
            replace(changed, name=f"gemm-{variant}", sizes={**plain.sizes, "variant": variant})
            for variant in ("bias", "residual", "gelu")
        ),
        replace(
            double,
            name="gemm-gated",
            program=gemm.gated,
            problem=gemm.gated_problem,
            tiles=tiles((128, 128, 32, 4, 256), (128, 128, 64, 4, 256)),
        ),
        replace(
            double,
            name="gemm-summed",
            program=gemm.summed,
            problem=gemm.summed_problem,
            tiles=tiles((128, 256, 32, 3, 256), (128, 256, 32, 4, 256)),
        ),
        replace(
            changed,
            name="gemm-scaled",
            program=gemm.scaled,
            problem=gemm.scaled_problem,
            small={**plain.small, "K": 912},
            tiles=tiles_by_target("block_M block_N", None, (128, 128, 5, 256), (128, 128, 5, 256)),
        ),
    ]


def _linear_attention_cases() -> list[Case]:
    return [
        Case(
            "linear" + "-gated" * gated,
            linear_attention.chunked,
            linear_attention.problem,
            linear_attention.flops,
            {"batch": 8, "heads": 32, "tokens": 4096, "dim": 128, "chunk": 64, "gated": gated},
            {"batch": 1, "heads": 2, "tokens": 300},
            tiles_by_target("block_N", (64, 2, 128), (128, 2, 256), (128, 2, 256)),
            _both(Goal(overlap=True)),
        )
        for gated in (False, True)
    ]


_FAMILIES = _attention_cases, _backward_cases, _mla_cases, _gemm_cases, _linear_attention_cases
CASES = {case.name: case for family in _FAMILIES for case in family()}
