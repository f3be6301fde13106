"""Runs the numeric tests on a real GPU, then times a GEMM beside cuBLAS, within five minutes.

    python -m benchmarks.gpu_check [--seconds N] [--no-timing] [pytest arguments]

Where TVM is not installed, it is unpacked from packed/ (see gpu_pack.py). The exit status is 0 if
everything ran and was right, 1 if not, and 2 if nothing could be run.
"""

import argparse
import importlib.util
import os
import sys
import time

from benchmarks.gpu_pack import ROOT
from benchmarks.host import Unfit, describe_gpus, run, workplace

TESTS = ["tests/runtime", "tests/kernels", "tests/speed"]
#: The part of the time limit that is kept for timing.
TIMING_SHARE = 0.25
#: Each worker holds a CUDA context and a copy of TVM.
MOST_WORKERS = 12


def pytest_arguments(extra: list[str]) -> list[str]:
    arguments = ["-m", "pytest", "-q", "-m", "numeric", "-rfE", "--tb=short"]
    arguments += ["-p", "benchmarks.gpu_guard", "-p", "no:cacheprovider"]
    if importlib.util.find_spec("xdist"):
        workers = min(len(os.sched_getaffinity(0)), MOST_WORKERS)
        arguments += ["-p", "xdist.plugin", "-n", str(workers)]
    chosen = any((ROOT / argument.partition("::")[0]).exists() for argument in extra)
    return [*arguments, *extra, *([] if chosen else TESTS)]


def check(seconds: float, timed: bool, extra: list[str]) -> dict[str, str]:
    end = time.monotonic() + seconds
    print("Checking on", describe_gpus("gpu-check"), flush=True)
    with workplace() as (_, environment):
        kept = TIMING_SHARE * seconds if timed else 0
        results = {
            "tests": run(pytest_arguments(extra), environment, end - kept - time.monotonic())
        }
        if timed:
            timing = ["-m", "benchmarks.gpu_gemm"]
            # The reference products are large, and nothing else runs beside them.
            del environment["OPENBLAS_NUM_THREADS"]
            results["timing"] = run(timing, environment, end - time.monotonic())
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--seconds", type=float, default=280, help="the time limit for it all")
    parser.add_argument("--no-timing", action="store_true", help="only run the tests")
    options, extra = parser.parse_known_args()
    try:
        results = check(options.seconds, not options.no_timing, extra)
    except Unfit as error:
        print(error)
        return 2
    print("gpu-check:", "; ".join(f"{part} {result}" for part, result in results.items()))
    return int(set(results.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
