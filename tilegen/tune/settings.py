"""The options of a search."""

from __future__ import annotations

import contextlib
import inspect
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any

from tilegen.compiler.reuse import code_digest
from tilegen.errors import ArgumentError
from tilegen.runtime.profiler import TensorSupplyType
from tilegen.tune.space import check_names
from tilegen.tune.trials import describe, digest

#: TileLang's options for things that this tuner always does, or never needs.
_IGNORED = (
    "cache_input_tensors",
    "early_stop",
    "early_stop_factor",
    "enable_grouped_compile",
    "group_compile_size",
    "use_pipeline",
)


@dataclass(frozen=True)
class Settings:
    #: Milliseconds of warming up and of timing, for a candidate in the last round.
    warmup: float = 25
    rep: float = 100
    #: Seconds for one candidate's run.
    timeout: float = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    ref_prog: Callable[..., Any] | None = None
    supply_prog: Callable[..., Any] | None = None
    rtol: float = 0.01
    atol: float = 0.01
    max_mismatched_ratio: float = 0.01
    skip_check: bool = False
    manual_check_prog: Callable[..., Any] | None = None
    #: Arguments whose values do not call for a search of their own.
    do_not_specialize: Sequence[str] | None = None
    benchmark_devices: Sequence[int] | None = None
    #: With False, and no `benchmark_devices`, only the GPU that would run the call is used.
    benchmark_multi_gpu: bool | None = None
    #: TileLang's ways to time a kernel. All are done with events here.
    backend: str = "event"

    #: Seconds after which nothing new is started. With 0, nothing is run.
    budget: float = 300
    #: How many candidates the first cut lets through, to be compiled.
    trials: int | None = None
    #: Whether to vary the schedule's options too.
    schedule: bool = True
    #: Values of dynamic sizes and scalars, for when there are no real arguments.
    sizes: Mapping[str, float] = field(default_factory=dict)
    #: Processes that compile; with 0, this one does.
    workers: int | None = None
    #: The address of a Ray cluster, and part of the name of the GPUs to use there. With no GPU
    #: at all, `gpu` may name the card to estimate for.
    ray: str | None = None
    gpu: str | None = None
    records: str | os.PathLike[str] | None = None
    progress: bool | None = None
    #: Whether the timing model ranks the compiled candidates. If not, their bounds do.
    estimate: bool = True

    def __post_init__(self) -> None:
        for name in ("warmup", "rep", "timeout", "budget", "rtol", "atol", "max_mismatched_ratio"):
            value, positive = getattr(self, name), name in ("rep", "timeout")
            number = float(value) if isinstance(value, Real) else -1
            if not 0 <= number < math.inf or (positive and not number):
                self._refuse(name, "a positive number" if positive else "a number, 0 or more")
        for name, least in (("trials", 1), ("workers", 0)):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < least):
                self._refuse(name, f"an integer of {least} or more, or None")
        for name in ("ref_prog", "supply_prog", "manual_check_prog"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                self._refuse(name, "a function, or None")
        if self.backend not in ("event", "cupti", "cudagraph"):
            self._refuse("backend", '"event", "cupti" or "cudagraph"')
        if isinstance(self.do_not_specialize, str):
            self._refuse("do_not_specialize", "a list of names")
        sizes = self.sizes.values() if isinstance(self.sizes, Mapping) else [None]
        if not all(isinstance(size, Real) for size in sizes):
            self._refuse("sizes", 'a dict such as {"n": 4096}')

    def _refuse(self, name: str, wanted: str) -> None:
        raise ArgumentError(f"the tuner's {name} is {getattr(self, name)!r}\nPass {wanted}.")

    def updated(self, options: Mapping[str, Any]) -> Settings:
        kept = {name: value for name, value in options.items() if name not in _IGNORED}
        check_names(kept, [option.name for option in fields(self)], "the call to the tuner")
        return replace(self, **kept)

    @property
    def cluster(self) -> str | None:
        return self.ray or os.environ.get("TILEGEN_RAY")

    def judging(self) -> str:
        """A digest of what decides one candidate's verdict, besides `rtol` and `atol`."""
        given = self.ref_prog, self.supply_prog, self.manual_check_prog
        functions = [f and [source_of(f), code_digest(f), _bound(f)] for f in given]
        checks = self.max_mismatched_ratio, self.skip_check, self.supply_type
        return digest(describe([*functions, *checks]))


def _bound(function: Any) -> Any:
    """The arguments of a `functools.partial`, but for arrays."""
    named = [*enumerate(getattr(function, "args", ())), *getattr(function, "keywords", {}).items()]
    return [pair for pair in named if not hasattr(pair[1], "shape")]


def source_of(function: Callable[..., Any] | None) -> Any:
    with contextlib.suppress(OSError, TypeError):
        return inspect.getsource(getattr(function, "func", function))  # type: ignore[arg-type]
    return describe(function)
