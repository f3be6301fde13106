"""Runs the numeric tests on a real GPU, then times a GEMM beside cuBLAS, within eight minutes.

    python -m benchmarks.gpu_check [--seconds N] [--no-timing] [--rehearse] [pytest arguments]

Where TVM is not installed, it is unpacked from packed/ (see gpu_pack.py). The exit status is 0 if
everything ran and was right, 1 if not, and 2 if nothing could be run.

`--rehearse` does it all with no GPU, on the tests' stand-in for a driver with one H100.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_pack import ROOT
from benchmarks.host import Unfit, describe_gpus, run, workplace

#: Every numeric test runs, in the order of gpu_guard.py.
TESTS = ["tests"]
#: The part of the time limit that is kept for timing.
TIMING_SHARE = 0.15
#: Each worker holds a CUDA context and a copy of TVM.
MOST_WORKERS = 16
#: The simulator behind the stand-in is far slower than a card.
REHEARSAL_SECONDS = 4 * 3600


def pytest_arguments(extra: list[str]) -> list[str]:
    arguments = ["-m", "pytest", "-q", "-m", "numeric", "-rfE", "--tb=short"]
    arguments += ["-p", "benchmarks.gpu_guard", "-p", "no:cacheprovider"]
    arguments += ["--continue-on-collection-errors"]
    if importlib.util.find_spec("xdist"):
        workers = min(len(os.sched_getaffinity(0)), MOST_WORKERS)
        # One test at a time, or each worker would start on its own stretch of the order.
        arguments += ["-p", "xdist.plugin", "-n", str(workers), "--maxschedchunk=1"]
        # By default, xdist gives up after four faults or hangs for each worker.
        arguments += ["--max-worker-restart=1000"]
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
            if "STANDIN_GPUS" in environment:
                print("The stand-in makes up the times below.", flush=True)
                timing += ["--sizes", "256", "--rounds", "1", "--milliseconds", "1"]
            # The reference products are large, and nothing else runs beside them.
            del environment["OPENBLAS_NUM_THREADS"]
            results["timing"] = run(timing, environment, end - time.monotonic())
    return results


def rehearse(arguments: list[str]) -> int:
    from tests.runtime import standin

    with tempfile.TemporaryDirectory() as folder:
        environment = standin.build(Path(folder)) | {"STANDIN_GPUS": "90"}
        command = [sys.executable, "-m", "benchmarks.gpu_check", f"--seconds={REHEARSAL_SECONDS}"]
        return subprocess.run([*command, *arguments], env=environment, cwd=ROOT).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--seconds", type=float, default=480, help="the time limit for it all")
    parser.add_argument("--no-timing", action="store_true", help="only run the tests")
    parser.add_argument("--rehearse", action="store_true", help="use a stand-in for an H100")
    options, extra = parser.parse_known_args()
    if options.rehearse:
        return rehearse([argument for argument in sys.argv[1:] if argument != "--rehearse"])
    try:
        results = check(options.seconds, not options.no_timing, extra)
    except Unfit as error:
        print(error)
        return 2
    print("gpu-check:", "; ".join(f"{part} {result}" for part, result in results.items()))
    return int(set(results.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
