"""How long the simulator takes on the example GEMM, with and without its checks.

    python benchmarks/simulator.py [--targets sm_90a sm_80] [--sizes 256 1024]

Each figure comes from a fresh process that loads a saved kernel, so it includes parsing the PTX
and leaves out the compiler. Time is CPU time, the best of `--repeats`. Memory is the peak.
"""

from __future__ import annotations

import argparse
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GEMM = Path(__file__).resolve().parent.parent / "examples" / "gemm.py"


def peak_megabytes() -> float:
    """getrusage would count the parent's memory too."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM"))


def measure(path: str, size: int, check: bool) -> list[float]:
    import numpy as np

    import tilegen
    from tilegen import sim

    a, b = np.random.default_rng(0).standard_normal((2, size, size)).astype(np.float16)
    (launch,) = tilegen.load(path).bind(a, b)
    started = time.process_time()
    report = sim.run(launch, check)
    return [time.process_time() - started, peak_megabytes(), report.instructions]


def in_fresh_process(path: Path, size: int, check: bool) -> list[float]:
    command = [sys.executable, __file__, "--measure", json.dumps([str(path), size, check])]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "TILEGEN_BACKEND": "sim"}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    figures: list[float] = json.loads(output)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--targets", nargs="+", default=["sm_90a", "sm_80"])
    parser.add_argument("--sizes", nargs="+", type=int, default=[256, 1024])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(*json.loads(options.measure))))
        return
    print("| Target | M = N = K | Instructions | Unchecked | Checked | Ratio |")
    print("|---|---|---|---|---|---|")
    for target in options.targets:
        os.environ["TILEGEN_TARGET"] = target
        matmul = runpy.run_path(str(GEMM))["matmul"]
        for size in options.sizes:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / "gemm.tgk"
                matmul(size, size, size).save(path)
                plain, checked = (
                    min(in_fresh_process(path, size, check) for _ in range(options.repeats))
                    for check in (False, True)
                )
            cells = " | ".join(f"{run[0]:.2f} s, {run[1]:.0f} MB" for run in (plain, checked))
            print(f"| {target} | {size} | {plain[2]:,} | {cells} | {checked[0] / plain[0]:.1f} |")


if __name__ == "__main__":
    main()
