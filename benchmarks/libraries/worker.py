"""Runs one case in a forked process, under a limit of CPU time, and judges it.

Call `warm_up` once, and then `run_case` for each case. A case is a function that asserts.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import pickle
import pkgutil
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import numpy as np
import pytest

import tilegen
import tilegen.compat
import tilegen.language as T
from benchmarks.libraries import outcomes
from benchmarks.libraries.outcomes import Result
from tilegen import sim
from tilegen.compiler import pipeline
from tilegen.runtime import Kernel, backend

Case = Callable[[], dict[str, Any] | None]
_MEMORY_BYTES = 10 << 30
#: How long a case may take to reach a new kernel, when it is run only for that.
_PATIENCE_SECONDS = 0.7
_LONGEST_DETAIL = 3000


class OutOfTime(BaseException):
    """No `except Exception` of a library may catch it."""


class NothingNew(BaseException):
    """The case's first kernel is one that other cases have reached."""


def forked(function: Callable[[], Any]) -> Any:
    """The function's result, from a process of its own. `ChildProcessError` if that dies."""
    sys.stdout.flush()
    with tempfile.TemporaryFile() as answer:
        if (child := os.fork()) == 0:
            _answer(function, answer)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status:
            raise ChildProcessError(f"the process ended with status {status}")
        answer.seek(0)
        return pickle.load(answer)


def _answer(function: Callable[[], Any], file: Any) -> NoReturn:
    status = 1
    try:
        pickle.dump(function(), file)
        file.flush()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


@functools.cache
def has_gpu() -> bool:
    """Asked in a child, since a process that has started the driver cannot usefully fork."""
    return bool(forked(lambda: backend.gpu_for(backend.default_target()) is not None))


def warm_up() -> None:
    """Put tilegen in TileLang's place, and pay once for what every case would import and build."""
    if not has_gpu():
        os.environ["TILEGEN_BACKEND"] = "sim"
        tilegen.compat.install(cuda_on_cpu=True)
        sys.modules["torch"].compile = importlib.import_module(f"{__package__}.fusion").compile
    tilegen.compat.install()
    for package in ("tilegen.compat", "tilegen.sim"):
        for module in pkgutil.walk_packages(
            importlib.import_module(package).__path__, package + "."
        ):
            importlib.import_module(module.name)
    for name in ("torch.testing._comparison", "torch._dynamo"):
        importlib.import_module(name)

    @T.prim_func
    def first(X: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                X[i] = os.getpid()  # Never in the cache, so that NVRTC is loaded.

    kernel = tilegen.compile(first, target="sm_80")
    if not has_gpu():
        kernel(np.zeros(32, np.float32))
    gc.freeze()


@contextlib.contextmanager
def _watched(result: Result, on_first: Callable[[str], None]) -> Iterator[None]:
    """Note in `result` each kernel that is compiled or called."""
    build, call = pipeline.build, Kernel.__call__

    def watched_build(function: Any, *arguments: Any, **keywords: Any) -> Kernel:
        start, place = time.process_time(), f"{function.span.file}:{function.span.line}"
        if not result.kernels:
            on_first(place)
        result.kernels.setdefault(place, 0)
        try:
            kernel = build(function, *arguments, **keywords)
        finally:
            result.compile_seconds += time.process_time() - start
        result.kernels[place] = max(kernel.resources.spill_bytes, result.kernels[place])
        return kernel

    def watched_call(kernel: Kernel, *arguments: Any) -> Any:
        start = time.process_time()
        result.calls += 1
        try:
            return call(kernel, *arguments)
        finally:
            result.run_seconds += time.process_time() - start

    pipeline.build, Kernel.__call__ = watched_build, watched_call
    try:
        yield
    finally:
        pipeline.build, Kernel.__call__ = build, call


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def judge(error: BaseException, calls: int) -> tuple[str, str]:
    """The outcome and the detail of a case that raised, after so many calls of kernels."""
    for cause in _causes(error):
        if isinstance(cause, OutOfTime):
            return outcomes.TOO_SLOW, ""
        if isinstance(cause, tilegen.KernelError):
            return outcomes.FINDING, str(cause)
        if isinstance(cause, tilegen.CompileError | tilegen.ArgumentError):
            return outcomes.REFUSED, str(cause)
    frames = traceback.extract_tb(error.__traceback__)
    is_ours = any(Path(frame.filename).is_relative_to(tilegen.__path__[0]) for frame in frames[-1:])
    is_missing = (
        isinstance(error, pytest.skip.Exception)
        or type(error).__name__ == "NeedsGpu"
        or (isinstance(error, ModuleNotFoundError) and not str(error.name).startswith("tile"))
        or (isinstance(error, NotImplementedError) and "not implemented for" in str(error))
    )
    detail = f"{type(error).__name__}: {str(error)[:1200]}\n"
    detail += "".join(traceback.format_list(frames[-5:]))
    if is_missing:
        return outcomes.NEEDS_MORE, detail
    is_mismatch = isinstance(error, AssertionError | pytest.fail.Exception) and not is_ours
    return outcomes.WRONG if is_mismatch and calls else outcomes.CRASHED, detail


def unchecked(case: Callable[[], Any]) -> Callable[[], Any]:
    """The case with the simulator's search for races off, to see what it computes all the same."""

    def run() -> Any:
        with mock.patch.object(sim, "run", functools.partial(sim.run, check=False)):
            return case()

    return run


def _out_of_time(*_: object) -> NoReturn:
    raise OutOfTime


def run_here(case: Case, seconds: float, known: Container[str] | None = None) -> Result:
    """Run a case in this process. What it returns becomes the result's notes.

    With `known`, it is dropped unless it soon compiles a kernel function that is not among those.
    """
    result, start = Result(outcomes.RIGHT), time.process_time()

    def on_first(place: str) -> None:
        if known is not None:
            if place in known:
                raise NothingNew
            signal.setitimer(signal.ITIMER_PROF, seconds, 1)

    signal.signal(signal.SIGPROF, _out_of_time)
    try:
        with _watched(result, on_first):
            signal.setitimer(signal.ITIMER_PROF, seconds if known is None else _PATIENCE_SECONDS, 1)
            try:
                result.notes = case() or {}
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
        if not result.calls:
            result.outcome = outcomes.NO_KERNEL
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        result.outcome, detail = judge(error, result.calls)
        result.detail = detail[:_LONGEST_DETAIL]
        if isinstance(error, tilegen.CompileError) and not result.kernels:
            # It was refused while it was traced, so that line stands for the kernel.
            result.kernels = {} if str(error.span) in (known or ()) else {str(error.span): 0}
    if known is not None and not result.kernels:
        result.outcome, result.detail = outcomes.REPEAT, ""
    result.seconds = time.process_time() - start
    return result


def run_case(case: Case, seconds: float, known: Container[str] | None = None) -> Result:
    """Run a case in a process and a folder of its own, with its output dropped."""

    def confined() -> dict[str, Any]:
        # The timer's handler must wait for native code to return; this limit need not.
        resource.setrlimit(resource.RLIMIT_CPU, (int(seconds) + 5, int(seconds) + 6))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if not has_gpu():
            resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
        os.chdir(folder)
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        return vars(run_here(case, seconds, known))

    with tempfile.TemporaryDirectory() as folder:
        try:
            return Result(**forked(confined))
        except ChildProcessError as error:
            if str(error).endswith(str(-signal.SIGXCPU)):
                return Result(outcomes.TOO_SLOW, seconds=seconds)
            return Result(outcomes.CRASHED, str(error))
