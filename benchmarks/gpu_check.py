"""Runs the numeric tests on a real GPU, then times a GEMM beside cuBLAS, within five minutes.

    python -m benchmarks.gpu_check [--seconds N] [--no-timing] [pytest arguments]

Where TVM is not installed, it is unpacked from packed/ (see gpu_pack.py). The exit status is 0 if
everything ran and was right, 1 if not, and 2 if nothing could be run.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_pack import ARCHIVE, ROOT
from tilegen.runtime.backend import target_of
from tilegen.runtime.driver import survey

TESTS = ["tests/runtime", "tests/kernels"]
#: The part of the time limit that is kept for timing.
TIMING_SHARE = 0.25
#: Each worker holds a CUDA context and a copy of TVM.
MOST_WORKERS = 12
#: How long an interrupted pytest gets to print its summary.
GRACE_SECONDS = 8


def unpack_tvm(archive: Path, folder: Path) -> None:
    with tarfile.open(archive, "r|xz") as tar:
        tar.extractall(folder, filter="data")


def run(arguments: list[str], environment: dict[str, str], seconds: float) -> str:
    """Run Python with a deadline, since a kernel that hangs cannot be interrupted from within."""
    process = subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, env=environment, start_new_session=True
    )
    try:
        status = process.wait(max(seconds, 0))
    except subprocess.TimeoutExpired:
        return f"NOT FINISHED in {seconds:.0f} s"
    finally:
        for stop in (signal.SIGINT, signal.SIGKILL):
            try:
                os.killpg(process.pid, stop)
                process.wait(GRACE_SECONDS)
            except (ProcessLookupError, subprocess.TimeoutExpired):
                continue
    return f"FAILED with status {status}" if status else "passed"


def pytest_arguments(extra: list[str]) -> list[str]:
    arguments = ["-m", "pytest", "-q", "-m", "numeric", "-rfE", "--tb=short"]
    arguments += ["-p", "benchmarks.gpu_guard", "-p", "no:cacheprovider"]
    if importlib.util.find_spec("xdist"):
        workers = min(len(os.sched_getaffinity(0)), MOST_WORKERS)
        arguments += ["-p", "xdist.plugin", "-n", str(workers)]
    chosen = any((ROOT / argument.partition("::")[0]).exists() for argument in extra)
    return [*arguments, *extra, *([] if chosen else TESTS)]


def environment_for(site: str) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [str(ROOT), site, os.environ.get("PYTHONPATH")]))
    return {
        **{name: value for name, value in os.environ.items() if name != "TILEGEN_TARGET"},
        "PYTHONPATH": path,
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "TILEGEN_BACKEND": "cuda",
        # Beside PyTorch, TVM's FFI would otherwise build a C++ extension when first imported.
        "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--seconds", type=float, default=280, help="the time limit for it all")
    parser.add_argument("--no-timing", action="store_true", help="only run the tests")
    options, extra = parser.parse_known_args()
    end = time.monotonic() + options.seconds

    gpus, reason = survey()
    if not any(map(target_of, gpus)):
        reason = reason or f"tilegen has no target for {' or '.join(map(str, gpus))}"
        print(f"gpu-check needs a GPU, but {reason}.\nNothing was checked; `make test` needs none.")
        return 2
    print("Checking on", ", ".join(map(str, gpus)), flush=True)

    with tempfile.TemporaryDirectory() as site:
        if importlib.util.find_spec("tvm") is None:
            if not ARCHIVE.exists():
                print(f"TVM is not installed, and there is no {ARCHIVE}.")
                print("Run `make gpu-pack` on a machine with a network, and bring that file along.")
                return 2
            unpack_tvm(ARCHIVE, Path(site))
        environment = environment_for(site)
        kept = 0 if options.no_timing else TIMING_SHARE * options.seconds
        results = {
            "tests": run(pytest_arguments(extra), environment, end - kept - time.monotonic())
        }
        if not options.no_timing:
            timing = ["-m", "benchmarks.gpu_gemm"]
            # The reference products are large, and nothing else runs beside them.
            del environment["OPENBLAS_NUM_THREADS"]
            results["timing"] = run(timing, environment, end - time.monotonic())
    print("gpu-check:", "; ".join(f"{part} {result}" for part, result in results.items()))
    return int(set(results.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
