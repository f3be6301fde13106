"""What a search costs, and on a GPU how near it comes to the best of its whole space.

    python -m benchmarks.tuning [--tilelang-python PATH] [--count 32] [--workers N]

Ranking and compiling need no GPU. Compiling starts cold, with no cache, and counts the start of
tilegen's workers but neither side's first import. TileLang compiles the same source in threads,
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

import tilegen
from examples import gemm
from tilegen.hardware.targets import TARGETS
from tilegen.runtime import Kernel, default_target
from tilegen.runtime.backend import gpu_for, why_no_gpu
from tilegen.tune import Space, machines
from tilegen.tune.compiling import Compiler, compiler_digest
from tilegen.tune.problem import Candidate, Problem
from tilegen.tune.settings import Settings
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


def ranked(configs: list[dict[str, int]]) -> list[Candidate]:
    where = machines.local(TARGETS["sm_90a"], settings := Settings(budget=0), [])
    return Problem(gemm.matmul, SHAPE, configs, None, settings, where).rank()[0]


def ranking() -> None:
    configs = WIDE.expand()
    with timed(f"Ranking {len(configs)} configurations for sm_90a (goal: under 5 s)"):
        candidates = ranked(configs)
    print(f"  {len(candidates)} fit. The first five:")
    for candidate in candidates[:5]:
        print(f"  {candidate.estimate_ms:.4f} ms (an estimate)  {candidate.config}")


def compiling(count: int, workers: int, peer: str | None) -> None:
    configs = PLAIN.expand()[:: max(32 // count, 1)][:count]
    with timed(f"Compiling {len(configs)} in {workers} workers") as ours:  # noqa: SIM117
        with contextlib.closing(Pool([Process() for _ in range(workers)])) as pool:
            duty = Compiler(compiler_digest())
            jobs = [pool.submit(duty, c.build.pack(), 600) for c in ranked(configs)]
            results = [job.result() for job in jobs]
    assert sum(isinstance(result, Kernel) for result in results) == len(configs), results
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
    parser.add_argument("--tilelang-python", metavar="PATH", help="a Python that has TileLang")
    parser.add_argument("--count", type=int, default=32, help="configurations to compile")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    tilegen.disable_cache()
    ranking()
    compiling(options.count, options.workers, options.tilelang_python)
    searching()


if __name__ == "__main__":
    main()
