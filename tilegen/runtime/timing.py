"""Times work on a GPU with CUDA events."""

from __future__ import annotations

import contextlib
import statistics
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from tilegen.errors import ArgumentError, Error
from tilegen.runtime.backend import forced_backend, gpu_at
from tilegen.runtime.call.arrays import Array, Format, torch_stream
from tilegen.runtime.cuda import driver
from tilegen.runtime.cuda.bindings import call, temporary
from tilegen.runtime.runner import Runner

_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "mean": statistics.fmean,
    "median": statistics.median,
    "min": min,
    "max": max,
}
_ESTIMATE_RUNS = 5
#: What gives `do_bench` a function's milliseconds in place of a GPU, under `tilegen run`.
substitute: ContextVar[Callable[[Callable[[], object]], float] | None] = ContextVar(
    "substitute", default=None
)


def do_bench(
    fn: Callable[[], object],
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    backend: str = "event",
    return_mode: str = "mean",
    device: Any = None,
    cache_size: int = 256,
    early_stop_baseline: float | None = None,
) -> Any:
    """The milliseconds that `fn` keeps the current stream busy; a list for several `quantiles`.

    `warmup` and `rep` are budgets in milliseconds, which the two counts override. `cache_size` MiB
    are overwritten before each run, to flush L2. Every `backend` times with CUDA events. If a first
    estimate is above `early_stop_baseline`, it is the result.
    """
    if return_mode not in _SUMMARIES:
        raise ArgumentError(f"return_mode is {return_mode!r}\nUse {', '.join(_SUMMARIES)}.")
    if backend not in ("event", "cupti", "cudagraph"):
        raise ArgumentError(f"backend is {backend!r}\nUse event, cupti or cudagraph.")
    if clock := substitute.get():
        return _summary([clock(fn)], quantiles, return_mode)
    gpu = _timed_gpu(device)
    simulated = Runner.simulated_calls
    fn()
    if Runner.simulated_calls != simulated:
        raise cannot_time("the function ran a kernel in the simulator")
    flush = gpu.empty(Format("uint8", (cache_size << 20,), (1,), 1))
    times, total = _measure(fn, _ESTIMATE_RUNS, gpu, flush)
    if early_stop_baseline is None or min(times) <= early_stop_baseline:
        # The flush counts towards the budgets, or a short kernel would run for many times as long.
        each = max(total / _ESTIMATE_RUNS, 1e-3)
        for _ in range(_n_warmup or int(warmup / each)):
            fn()
        times, _ = _measure(fn, _n_repeat or max(1, int(rep / each)), gpu, flush)
    return _summary(times, quantiles, return_mode)


def _summary(times: list[float], quantiles: Sequence[float] | None, return_mode: str) -> Any:
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    found = np.quantile(times, quantiles).tolist()
    return found[0] if len(found) == 1 else found


def cannot_time(reason: str) -> Error:
    return Error(
        f"timing needs a GPU, but {reason}\n"
        "kernel.estimate() gives an estimate, and so does do_bench under `tilegen run SCRIPT.py`."
    )


def _timed_gpu(device: Any) -> driver.Gpu:
    if forced_backend() == "sim":
        raise cannot_time("TILEGEN_BACKEND is sim")
    if not (gpus := driver.gpus_by_preference()):
        raise cannot_time(driver.survey().reason)
    # An ordinal, "cuda:1" or a torch.device.
    ordinal = str(device).rpartition(":")[2]
    return gpu_at(int(ordinal)) if ordinal.isdecimal() else gpus[0]


def timed_stream(gpu: driver.Gpu) -> int:
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return 0
    return torch_stream(gpu.ordinal)()


def _measure(
    fn: Callable[[], object], runs: int, gpu: driver.Gpu, flush: Array
) -> tuple[list[float], float]:
    """The milliseconds of each run, and from the first run's start to the last one's end."""
    stream = timed_stream(gpu)
    with gpu.current(), contextlib.ExitStack() as stack:
        events = [stack.enter_context(temporary("Event")) for _ in range(2 * runs)]
        pairs = list(zip(events[::2], events[1::2], strict=True))
        for start, end in pairs:
            gpu.fill(flush, 0, stream)
            call("cuEventRecord", start, stream)
            fn()
            call("cuEventRecord", end, stream)
        gpu.synchronize(stream)
        times = [call("cuEventElapsedTime", *pair) for pair in pairs]
        return times, call("cuEventElapsedTime", events[0], events[-1])
