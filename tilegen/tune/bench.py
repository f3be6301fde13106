"""In a worker: runs a candidate on copies of the arguments, checks its results and times it."""

from __future__ import annotations

import contextlib
import os
import re
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tilegen.errors import ArgumentError, Error
from tilegen.runtime import Kernel
from tilegen.runtime.backend import gpu_at
from tilegen.runtime.call.arrays import POISON, Array, Format, host_empty, view_of
from tilegen.runtime.cuda.driver import Gpu
from tilegen.runtime.profiler import as_list
from tilegen.tune.trials import WRONG
from tilegen.tune.workers import Failure

_SKETCH_SIZE = 16


class Tensor(NamedTuple):
    """A copy of an array that keeps its strides, and can be pickled."""

    format: Format
    span: np.ndarray

    def restore(self) -> Array:
        array = host_empty(self.format)
        array.span()[:] = self.span
        return array


class Job(NamedTuple):
    kernel: Kernel
    check: bool
    #: Milliseconds of warming up and of timing; None to skip the timing.
    budgets: tuple[float, float] | None


class Outcome(NamedTuple):
    ms: float | None
    holes: int = 0
    sketches: tuple[tuple[float, ...], ...] = ()
    #: The results themselves, where the author's own function judges them.
    results: tuple[Tensor, ...] = ()


@dataclass(frozen=True)
class Bench:
    """The `Duty` of a worker that checks and times kernels. Its jobs are `Job`s."""

    arguments: tuple[Any, ...]
    #: The reference's results, with None for any that it leaves open.
    expected: tuple[Tensor | None, ...] | None
    #: "sketch" the results for a vote, "compare" them with `expected`, "return" them, or "skip".
    checking: str
    rtol: float
    atol: float
    max_mismatched_ratio: float
    #: The name of the model of GPU; None for the simulator.
    gpu: str | None
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def begin(self, device: int | None) -> Callable[[Job], Outcome | Failure]:
        os.environ["TILEGEN_BACKEND"] = "sim" if self.gpu is None else "cuda"
        gpu = None if self.gpu is None else gpu_at(device or 0)
        if gpu and name_of(gpu) != self.gpu:
            raise Error(f"it was given a {name_of(gpu)}, and the search is on a {self.gpu}")
        # Host arrays run on the GPU whose context is current.
        scope = gpu.current() if gpu else contextlib.nullcontext()

        def run(job: Job) -> Outcome | Failure:
            with scope:
                try:
                    return self._run(job)
                except ArgumentError as error:
                    return Failure(WRONG, f"it does not take the arguments: {error}")

        return run

    def _fresh(self) -> list[Any]:
        return [a.restore().numpy() if isinstance(a, Tensor) else a for a in self.arguments]

    def _run(self, job: Job) -> Outcome | Failure:
        outcome = self._check(job.kernel) if job.check else Outcome(None)
        if isinstance(outcome, Failure) or job.budgets is None:
            return outcome
        warmup, rep = job.budgets
        ms = job.kernel.get_profiler().do_bench(
            warmup=warmup, rep=rep, input_tensors=self._fresh(), return_mode="median"
        )
        return outcome._replace(ms=ms)

    def _check(self, kernel: Kernel) -> Outcome | Failure:
        arguments, program = self._fresh(), kernel.program
        # The runtime poisons the outputs that it allocates for host arrays.
        returned = as_list(kernel(*arguments))
        names = [parameter.name for parameter in program.output_parameters]
        results = dict(zip(names, returned, strict=True))
        for index in written_arguments(kernel):
            results[program.passed_parameters[index].name] = arguments[index]
        if self.checking == "compare":
            assert self.expected is not None
            for (name, actual), expected in zip(results.items(), self.expected, strict=True):
                if expected and (fault := self._differs(name, actual, expected.restore().numpy())):
                    return Failure(WRONG, fault)
        elif self.checking == "return":
            views = map(view_of, returned or results.values())
            return Outcome(None, results=tuple(Tensor(v.format, v.span().copy()) for v in views))
        elif self.checking == "sketch":
            summaries = list(map(_sketch, results.values()))
            return Outcome(None, sum(s[0] for s in summaries), tuple(s[1] for s in summaries))
        return Outcome(None)

    def _differs(self, name: str, actual: np.ndarray, expected: np.ndarray) -> str:
        if actual.shape != expected.shape:
            return f"{name} has shape {actual.shape}, and the reference's has {expected.shape}"
        wide = np.float32 if actual.dtype.kind not in "iu" and actual.itemsize < 8 else np.float64
        with np.errstate(all="ignore"):
            ours, theirs = actual.astype(wide), expected.astype(wide)
            wrong = ~np.isclose(ours, theirs, self.rtol, self.atol, equal_nan=True)
        # The share that may differ is for rounding, and excuses no element that was never written.
        holes = wrong & (np.isnan(ours) | _is_poison(actual))
        if not holes.any() and wrong.sum() <= self.max_mismatched_ratio * wrong.size:
            return ""
        first = tuple(np.argwhere(holes if holes.any() else wrong)[0].tolist())
        return (
            f"{wrong.sum()} of the {wrong.size} elements of {name} differ from the reference, "
            f"{holes.sum()} of them unwritten or NaN; {name}{list(first)} is {ours[first]}, not "
            f"{theirs[first]}"
        )


def _is_poison(array: np.ndarray) -> np.ndarray:
    poison = int.from_bytes(bytes([POISON]) * array.itemsize)
    return np.asarray(view_of(array).raw() == poison)


def _sketch(result: np.ndarray) -> tuple[int, tuple[float, ...]]:
    """Summarise a result: how many elements are holes (unwritten or not finite), and a sketch.

    The sketch is 16 sums with random signs. The distance between two sketches estimates the root
    mean square difference of the results, so candidates can be compared without keeping those.
    """
    with np.errstate(all="ignore"):
        values = result.astype(np.float64).reshape(-1)
    holes = ~np.isfinite(values) | (np.abs(values) > 1e150)
    values[holes] = 0
    rows = np.pad(values, (0, -values.size % _SKETCH_SIZE)).reshape(-1, _SKETCH_SIZE)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], len(rows))
    sums = signs @ rows / np.sqrt(max(values.size, 1))
    # An integer with every bit set may be a true -1, so only the vote on values judges those.
    return int(holes.sum()), tuple(float(f"{value:.6g}") for value in sums)


def written_arguments(kernel: Kernel) -> Sequence[int]:
    passed = enumerate(kernel.program.passed_parameters)
    return [index for index, parameter in passed if getattr(parameter, "written", False)]


def name_of(gpu: Gpu) -> str:
    """The model, with its size, since a slice of a card has the whole card's name."""
    return f"{re.sub(r'^GPU [0-9]+ ', '', str(gpu)).strip('()')}, {gpu.sms} SMs"
