"""How long the simulator takes on the example GEMM, with and without its checks.

    python benchmarks/simulator.py [--targets sm_90a sm_80] [--rows 256 2560]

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

import numpy as np

import tilegen
from tilegen import sim

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
#: N and K. The work grows with the number of rows, M.
SIZE = 256


def peak_megabytes() -> float:
    """getrusage would count the parent's memory too."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM"))


def measure(path: str, rows: int, check: bool) -> list[float]:
    random = np.random.default_rng(0)
    a, b = (random.standard_normal((n, SIZE)).astype(np.float16) for n in (rows, SIZE))
    (launch,) = tilegen.load(path).bind(a, b)
    started = time.process_time()
    report = sim.run(launch, check)
    return [time.process_time() - started, peak_megabytes(), report.instructions]


def in_fresh_process(path: Path, rows: int, check: bool) -> list[float]:
    command = [sys.executable, __file__, "--measure", json.dumps([str(path), rows, check])]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "TILEGEN_BACKEND": "sim"}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    figures: list[float] = json.loads(output)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--targets", nargs="+", default=["sm_80", "sm_90a", "sm_100a"])
    parser.add_argument("--rows", nargs="+", type=int, default=[256, 2560])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(*json.loads(options.measure))))
        return
    print("| Target | M | Instructions | Unchecked | Checked | Ratio |")
    print("|---|---|---|---|---|---|")
    for target in options.targets:
        os.environ["TILEGEN_TARGET"] = target
        matmul = runpy.run_path(str(EXAMPLES / "gemm.py"))["matmul"]
        for rows in options.rows:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / "gemm.tgk"
                matmul(rows, SIZE, SIZE).save(path)
                plain, checked = (
                    min(in_fresh_process(path, rows, check) for _ in range(options.repeats))
                    for check in (False, True)
                )
            cells = " | ".join(f"{run[0]:.2f} s, {run[1]:.0f} MB" for run in (plain, checked))
            print(f"| {target} | {rows} | {plain[2]:,} | {cells} | {checked[0] / plain[0]:.1f} |")


if __name__ == "__main__":
    main()
