"""The estimated time of every example, operator and benchmark kernel, beside an earlier run's.

Run it with `--save FILE` before a change to the compiler, and with `--compare FILE` after. A change
to the timing model moves the figures too, so the two runs must have the same model.
"""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import tilegen
from benchmarks import kernels
from benchmarks.cases import every_case
from benchmarks.schedules.request import Request, failure, summary
from benchmarks.timing import limits
from benchmarks.timing.harness import build, zeros_for
from examples.attention import attention
from examples.attention_backward import attention_backward
from tilegen import ops
from tilegen.hardware.targets import find_target
from tilegen.runtime.kernel import recorder

#: A smaller change is a tie.
SLACK = 0.01
N = 8192
#: What `limits` lacks of the examples' branches and default tiles.
_MORE_EXAMPLES = [
    limits.Case("attention, dim 64", attention, (2, 32, 8, N, N, 64)),
    limits.Case("attention, dim 256", attention, (2, 8, 8, N, N, 256, True)),
    limits.Case("attention_backward, causal", attention_backward, (2, 16, 4, N, N, 128, True)),
    limits.Case("attention_backward, dim 64", attention_backward, (2, 32, 32, N, N, 64)),
]
#: Of `make bench`'s cases, the names that end so. Each takes its first candidate.
_BENCHED = ("4096x4096x4096", "8192x8192x512", "128x7168x7168", "-4096", "-4096-causal")
#: And all of these families.
_FAMILIES = ("mla",)

_Row = tuple[str, Callable[[], Any]]


def _example(case: limits.Case, target: str) -> Any:
    with mock.patch.dict(os.environ, TILEGEN_TARGET=target):
        kernel = build(case.factory.func(*case.sizes), target, case.factory.pass_configs)
    return kernel.estimate(*zeros_for(kernel, case.given))


def _examples(target: str) -> Iterator[_Row]:
    for case in [*limits.CASES, *_MORE_EXAMPLES]:
        is_example = case.factory.__module__.startswith("examples.")
        if is_example and target in map(limits.TARGETS.get, case.cards):
            yield f"examples: {case.name}", partial(_example, case, target)


class _Launching(Exception):
    """Carries a kernel and its arguments out of an operator, which then runs nothing."""


def _operator(call: Callable[[], Any], target: str) -> Any:
    def intercept(kernel: tilegen.Kernel, arguments: tuple[Any, ...]) -> None:
        raise _Launching(kernel, arguments)

    token = recorder.set(intercept)
    try:
        with mock.patch.dict(os.environ, TILEGEN_TARGET=target):
            call()
    except _Launching as launching:
        kernel, arguments = launching.args
    finally:
        recorder.reset(token)
    return kernel.estimate(*arguments)


def _operators(target: str) -> Iterator[_Row]:
    def zeros(*shape: int, dtype: str = "bfloat16") -> np.ndarray:
        return np.zeros(shape, dtype)

    square, fp8, cache = zeros(N, N), zeros(N, N, dtype="float8_e4m3fn"), zeros(64, 8, N, 128)
    int8, fp4 = zeros(N, N, dtype="int8"), zeros(N, N // 2, dtype="uint8")
    mx, nv = zeros(N, N // 32, dtype="float8_e8m0fnu"), zeros(N, N // 16, dtype="float8_e4m3fn")
    calls = {
        "gemm": partial(ops.gemm, square, square),
        "gemm, 128 rows": partial(ops.gemm, zeros(128, N), square.T),
        "gemm, batched": partial(ops.gemm, zeros(64, 1024, 512), zeros(64, 512, 1024)),
        "gemm, bias and GELU": partial(ops.gemm, square, square, bias=zeros(N), activation="gelu"),
        "gemm, beta": partial(ops.gemm, square, square, square, beta=1),
        "gemm, FP8": partial(ops.gemm, fp8, fp8.T),
        "gemm, int8": partial(ops.gemm, int8, int8.T),
        "scaled_gemm, MXFP8": partial(ops.scaled_gemm, fp8, fp8, mx, mx),
        "scaled_gemm, NVFP4": partial(ops.scaled_gemm, fp4, fp4, nv, nv),
        "attention, decoding": partial(ops.attention, zeros(64, 32, 1, 128), cache, cache),
    }
    masks = {"": {}, ", causal": {"causal": True}, ", window": {"causal": True, "window": 2048}}
    for dim, mask in [(64, ""), *((128, mask) for mask in masks), (256, ", causal")]:
        x = zeros(2, 2048 // dim, N, dim)
        calls[f"attention, dim {dim}{mask}"] = partial(ops.attention, x, x, x, **masks[mask])
        if dim < 256 and "window" not in mask:
            saved = x, zeros(*x.shape[:3], dtype="float32")
            call = partial(ops.attention_backward, x, x, x, *saved, x, **masks[mask])
            calls[f"attention_backward, dim {dim}{mask}"] = call
    for name, call in calls.items():
        yield f"ops: {name}", partial(_operator, call, target)


def _benched(target: str) -> Iterator[_Row]:
    def estimate(case: Any) -> Any:
        kernel = kernels.build(case, case.candidates[0], target)
        return kernel.estimate(*zeros_for(kernel))

    for case in every_case(find_target(target)):
        if case.name.endswith(_BENCHED) or case.family in _FAMILIES:
            yield f"bench: {case.name}", partial(estimate, case)


def load(path: Path) -> dict[str, float | None]:
    """The seconds of each row of a saved run; None where the row failed."""
    rows = json.loads(path.read_text())
    if not isinstance(rows, dict) or not all(isinstance(row, dict) for row in rows.values()):
        raise ValueError(f"{path} has no table of rows")
    return {name: row.get("seconds") for name, row in rows.items()}


def _row(estimate: Callable[[], Any]) -> dict[str, Any]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", tilegen.PerformanceWarning)
            found = estimate()
    except Exception as error:
        return {"failure": failure(error)}
    return {"seconds": found.seconds, "tensor_use": found.tensor_use, "limit": found.limit}


def _report(label: str, row: dict[str, Any], before: float | None) -> bool:
    if "failure" in row:
        print(f"{label:54}{row['failure']}")
        return False
    change = row["seconds"] / before - 1 if before else 0
    beside = f"{before * 1e6:10.1f}{change:+8.1%}{'  SLOWER' * (change > SLACK)}" if before else ""
    print(f"{label:54}{row['seconds'] * 1e6:10.1f}{row['tensor_use']:7.1%}{beside}")
    return change <= SLACK


def run(request: Request) -> bool:
    earlier = request.earlier or {}
    print(f"{'Estimates':52}microseconds  share{'    before  change' * bool(earlier)}")
    found, rows = {}, []
    for target in request.targets():
        for name, estimate in [*_examples(target), *_operators(target), *_benched(target)]:
            if request.wants(name):
                found[label := f"{target} {name}"] = _row(estimate)
                rows.append(_report(label, found[label], earlier.get(label)))
    if request.save:
        request.save.write_text(json.dumps(found, indent=1) + "\n")
    if request.earlier is None:
        return summary(rows, "every kernel is estimated")
    if new := [label for label in found if not earlier.get(label)]:
        print(f"{len(new)} rows have no earlier estimate.")
    return summary(rows, f"every kernel is estimated, and none is over {SLACK:.0%} slower")
