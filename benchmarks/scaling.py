"""How the cost of compiling grows with a program's length, depth and extents. Needs no GPU.

    python -m benchmarks.scaling [FAMILY ...] [--profile | --refusals]

Each family is compiled to CUDA text at two sizes, one four times the other, so a ratio of 4 is
linear. NVRTC is left out. Times are CPU seconds, and memory is what Python and NumPy allocate.
"""

from __future__ import annotations

import argparse
import cProfile
import gc
import pstats
import runpy
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import tilegen
from benchmarks.families import EXCESSES, FAMILIES, Family
from tilegen.compiler.backend import compile_program
from tilegen.hardware.targets import TARGETS
from tilegen.ir.nodes import Function
from tilegen.passes.options import Options
from tilegen.toolkit import nvrtc


class _ReachedNvrtc(Exception):
    pass


def traced(family: Family, size: int) -> Function:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "family.py")).write_text(family.source(size))
        return runpy.run_path(str(path))["program"]


def to_cuda(function: Function, family: Family) -> None:
    with mock.patch.object(nvrtc, "assemble", side_effect=_ReachedNvrtc):
        try:
            compile_program(function, TARGETS[family.target], Options(), ())
        except _ReachedNvrtc:
            return


def seconds(action: Callable[[], object]) -> float:
    start = time.process_time()
    action()
    return time.process_time() - start


def measure(family: Family, size: int) -> tuple[float, float]:
    """The seconds to trace, and to go from there to CUDA."""
    made: list[Function] = []
    gc.collect()
    tracing = seconds(lambda: made.append(traced(family, size)))
    return tracing, seconds(lambda: to_cuda(made[0], family))


def peak_megabytes(family: Family, size: int) -> float:
    tracemalloc.start()
    try:
        to_cuda(traced(family, size), family)
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def report(name: str, family: Family) -> None:
    short, long = (measure(family, size) for size in (family.size // 4, family.size))
    cells = "".join(f"{b:9.2f} s{b / a:6.1f} x" for a, b in zip(short, long, strict=True))
    memory = f"{peak_megabytes(family, family.size):8.1f} MB" if "huge" in name else ""
    print(f"{name:34}{family.size:>17,}{cells}{memory}", flush=True)


def report_refusal(name: str, size: int) -> None:
    gc.collect()
    family, start = FAMILIES[name], time.process_time()
    outcome, tracing = "not refused", None
    try:
        function = traced(family, size)
        tracing = time.process_time() - start
        to_cuda(function, family)
    except tilegen.CompileError as error:
        outcome = error.message.splitlines()[0]
    total = time.process_time() - start
    print(f"{name:34}{size:>17,}{tracing or total:9.2f} s{total:17.2f} s   {outcome}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", metavar="FAMILY", default=list(FAMILIES))
    parser.add_argument("--profile", action="store_true", help="list the costliest functions")
    parser.add_argument("--refusals", action="store_true", help="time programs past the limits")
    options = parser.parse_args()
    measure(FAMILIES["masks"], 1)  # Loads what is imported on first use.
    if options.refusals:
        print(f"{'':34}{'size':>17}{'tracing':>11}{'until refused':>19}   (goal: 5 s)")
        for name, size in EXCESSES:
            report_refusal(name, size)
        return
    print(f"{'':34}{'size':>17}{'tracing':>11}{'ratio':>8}{'compiling':>11}{'ratio':>8}")
    for name in options.families:
        family = FAMILIES[name]
        try:
            if options.profile:
                function = traced(family, family.size)
                with cProfile.Profile(time.process_time) as profile:
                    to_cuda(function, family)
                pstats.Stats(profile).sort_stats("cumulative").print_stats(40)
            else:
                report(name, family)
        except tilegen.CompileError as error:
            print(f"{name:34}refused: {error.message.splitlines()[0]}", flush=True)


if __name__ == "__main__":
    main()
