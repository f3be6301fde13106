"""What a search costs, how good its first cut is, and how long the first call of an op takes.

    python -m benchmarks.tuning [PART ...] [--tilelang-python PATH] [--count 32] [--workers N]

The parts are `bounds`, `search`, `cut`, `ops`, `compile` and `gpu`; only the last needs a GPU, and
`cut` takes several minutes. Everything starts cold, with an empty cache. `compile` counts the start
of tilegen's workers but neither side's first import. TileLang compiles the same source in threads,
as its own tuner does, and needs nvcc.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import resource
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np

import tilegen
from examples import attention, gemm
from tilegen import ops
from tilegen.hardware.targets import TARGETS
from tilegen.runtime import Kernel, default_target
from tilegen.runtime.backend import gpu_for, why_no_gpu
from tilegen.tune import Space, machines
from tilegen.tune.api import retargeted
from tilegen.tune.bounds import TIE
from tilegen.tune.compiling import Built, Compiler, compiler_digest
from tilegen.tune.problem import Candidate, Problem
from tilegen.tune.settings import Settings
from tilegen.tune.solving import SURVIVORS
from tilegen.tune.workers import Pool, Process

SHAPE = {"M": 4096, "N": 4096, "K": 4096, "dtype": "bfloat16"}
WIDE = Space(
    block_M=[32, 64, 128, 192, 256],
    block_N=[64, 96, 128, 192, 256],
    block_K=[16, 32, 64, 128],
    stages=range(2, 7),
    threads=[128, 256],
)
#: Both compilers take all 32.
PLAIN = Space(
    block_M=[128, 256], block_N=[64, 128], block_K=[32, 64], stages=[2, 3], threads=[128, 256]
)
SEARCHED = Space(
    block_M=[64, 128, 256],
    block_N=[64, 128, 256],
    block_K=[32, 64, 128],
    stages=[2, 3, 4],
    threads=[128, 256],
)
GEMM_TILES = Space(
    block_M=[64, 128], block_N=[64, 128, 256], block_K=[32, 64], stages=[2, 4], threads=[128, 256]
).where(lambda block_M, block_N, threads: 32 <= block_M * block_N // threads <= 128)
ATTENTION_TILES = Space(
    block_M=[64, 128], block_N=[32, 64, 128], stages=[1, 2], threads=[128, 256]
).where(lambda block_M, threads: 2 * block_M >= threads)
#: Small enough for the model to rank them whole.
EXHAUSTIVE = (
    ("sm_90a", gemm.matmul, (4096, 4096, 4096), GEMM_TILES),
    ("sm_90a", gemm.matmul, (1024, 1024, 1024), GEMM_TILES),
    ("sm_90a", gemm.matmul, (128, 8192, 8192), GEMM_TILES),
    ("sm_80", gemm.matmul, (4096, 4096, 4096), GEMM_TILES),
    ("sm_100a", gemm.matmul, (4096, 4096, 4096), GEMM_TILES),
    ("sm_90a", attention.attention, (4, 16, 16, 4096, 4096, 128, True), ATTENTION_TILES),
    ("sm_80", attention.attention, (4, 16, 16, 4096, 4096, 64, False), ATTENTION_TILES),
)
PEER = """
import json, resource, sys, time
from concurrent.futures import ThreadPoolExecutor
def clocks():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages), time.perf_counter()
configs, workers = json.loads(sys.argv[1]), int(sys.argv[2])
start, target = clocks(), {"kind": "cuda", "arch": "sm_90a"}
functions = [matmul.get_tir(**config) for config in configs]
with ThreadPoolExecutor(workers) as pool:
    list(pool.map(lambda function: tilelang.compile(function, [-1], target=target), functions))
print(json.dumps([after - before for before, after in zip(start, clocks())]))
"""


@contextlib.contextmanager
def timed(label: str) -> Iterator[list[float]]:
    def clocks() -> tuple[float, float]:
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(usage.ru_utime + usage.ru_stime for usage in usages), time.perf_counter()

    start, spent = clocks(), []
    yield spent
    spent += [after - before for before, after in zip(start, clocks(), strict=True)]
    print(f"{label}: {spent[0]:.2f} s of CPU, {spent[1]:.2f} s on the clock")


def ranked(configs, function=gemm.matmul, arguments=SHAPE, target="sm_90a") -> list[Candidate]:
    where = machines.local(TARGETS[target], settings := Settings(budget=0), [])
    return Problem(function, arguments, configs, None, settings, where).rank()[0]


def bounding() -> None:
    configs = WIDE.expand()
    with timed(f"Bounding {len(configs)} configurations for sm_90a (goal: under 5 s)"):
        candidates = ranked(configs)
    for candidate in candidates[:5]:
        print(
            f"  at least {candidate.bound.ms:.4f} ms ({candidate.bound.unit})  {candidate.config}"
        )


def default_search() -> None:
    function = retargeted(gemm.matmul, target="sm_90a")
    with timed(f"Choosing among {len(SEARCHED.expand())} for sm_90a, with nothing run"):
        kernel = tilegen.autotune(function, configs=SEARCHED, budget=0)(**SHAPE)
    print(kernel.tuning.table(SURVIVORS))


def first_cut() -> None:
    """Each space is estimated whole, to see what the cut, and the bounds alone, would lose."""
    kept = close = 0
    for target, function, args, space in EXHAUSTIVE:
        configs = space.expand()
        tuned = tilegen.autotune(
            retargeted(function, target=target), configs=configs, budget=0, trials=len(configs)
        )
        trials = [t for t in tuned(*args).tuning.trials if t.status == "compiled"]
        estimates = {repr(trial.config): trial.estimate_ms for trial in trials}
        arguments = dict(zip(function.signature.parameters, args, strict=False))
        order = [repr(c.config) for c in ranked(configs, function, arguments, target)]
        times = [estimates[config] for config in order if config in estimates]
        loss = min(times[:SURVIVORS]) / min(times)
        kept, close = kept + (loss == 1), close + (loss <= TIE)
        print(
            f"{function.func.__name__}{args} for {target}: the best estimate is number "
            f"{times.index(min(times)) + 1} of {len(times)}; the cut loses {loss - 1:.1%} and the "
            f"bounds alone {times[0] / min(times) - 1:.1%}; a bound is at most "
            f"{max(trial.bound_ms / trial.estimate_ms for trial in trials):.2f} of its estimate"
        )
    print(f"Of {len(EXHAUSTIVE)} cuts, {kept} keep the best, and {close} one that ties with it.")


class LaunchedError(Exception):
    """Ends a call when its kernel has been chosen and compiled."""


def first_calls() -> None:
    def product(m, n, k):
        return ops.gemm, np.zeros((m, k), np.float16), np.zeros((k, n), np.float16)

    def scaled(size):
        a = np.zeros((size, size), ml_dtypes.float8_e4m3fn)
        scales = np.zeros((size, size // 32), ml_dtypes.float8_e8m0fnu)
        return ops.scaled_gemm, a, a, scales, scales

    def attend(queries, keys, dim):
        q, k = (np.zeros((4, 16, tokens, dim), np.float16) for tokens in (queries, keys))
        return ops.attention, q, k, k

    calls = {f"gemm, {n} cubed": product(n, n, n) for n in (64, 512, 1024, 4096)}
    calls |= {"gemm, 16 x 4096 x 4096": product(16, 4096, 4096)}
    calls |= {f"scaled_gemm, {n} cubed": scaled(n) for n in (256, 4096)}
    calls |= {
        f"attention, {n} tokens, dim {d}": attend(n, n, d) for n, d in ((64, 64), (4096, 128))
    }
    calls |= {"attention, decoding": attend(1, 4096, 128)}
    for name, (function, *args) in calls.items():
        stop = mock.patch.object(Kernel, "__call__", side_effect=LaunchedError)
        label = f"The first call of {name} for {default_target()}, up to its launch"
        with timed(label), stop, contextlib.suppress(LaunchedError):
            function(*args)


def compiling(count: int, workers: int, peer: str | None) -> None:
    configs = PLAIN.expand()[:: max(32 // count, 1)][:count]
    with timed(f"Compiling {len(configs)} in {workers} workers") as ours:  # noqa: SIM117
        with contextlib.closing(Pool([Process() for _ in range(workers)])) as pool:
            duty = Compiler(compiler_digest())
            jobs = [pool.submit(duty, (c.build.pack(), None), 600) for c in ranked(configs)]
            results = [job.result() for job in jobs]
    assert sum(isinstance(result, Built) for result in results) == len(configs), results
    if peer is None:
        return
    source = Path(gemm.__file__).read_text().partition("\ndef main")[0]
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "peer.py")
        script.write_text(source.replace("tilegen", "tilelang") + PEER)
        command = [peer, script, json.dumps([SHAPE | config for config in configs]), str(workers)]
        environment = {**os.environ, "TILELANG_DISABLE_CACHE": "1"}
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    cpu, wall = json.loads(done.stdout.splitlines()[-1])
    print(f"  TileLang: {cpu:.2f} s of CPU, {wall:.2f} s on the clock")
    print(f"  ratios (goal: 0.33): {ours[0] / cpu:.2f} and {ours[1] / wall:.2f}")


def searching() -> None:
    if gpu_for(default_target()) is None:
        print(f"The search against the whole space is left out: {why_no_gpu(default_target())}.")
        return
    configs, results = SEARCHED.expand(), []
    for trials in (len(configs) // 5, len(configs)):
        with tempfile.TemporaryDirectory() as records, timed(f"Timing up to {trials}"):
            options = {"trials": trials, "schedule": False, "budget": 3600, "records": records}
            results.append(tilegen.autotune(gemm.matmul, configs=configs, **options)(**SHAPE))
    # The winners take turns, so that a card that is warming up slows them alike.
    times = [[kernel.get_profiler().do_bench() for kernel in results] for _ in range(5)]
    fifth, whole = map(min, zip(*times, strict=True))
    print(f"  a fifth: {fifth:.4f} ms, {results[0].config}")
    print(f"  all:     {whole:.4f} ms, {results[1].config}")
    print(f"  {100 * (fifth / whole - 1):+.1f}% (goal: within 2%) on {results[0].tuning.gpu}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default, all")
    parser.add_argument("--tilelang-python", metavar="PATH", help="a Python that has TileLang")
    parser.add_argument("--count", type=int, default=32, help="configurations to compile")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    parts = {"bounds": bounding, "search": default_search, "cut": first_cut, "ops": first_calls}
    parts["compile"] = lambda: compiling(options.count, options.workers, options.tilelang_python)
    parts["gpu"] = searching
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part {min(unknown)}; use {', '.join(parts)}")
    for part in options.parts or parts:
        with tempfile.TemporaryDirectory() as cache:
            os.environ.update(TILEGEN_CACHE_DIR=cache, TILEGEN_RECORDS=f"{cache}/records")
            parts[part]()


if __name__ == "__main__":
    main()
