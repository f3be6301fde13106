"""How long the simulator takes on the example GEMM, with and without its checks.

    python benchmarks/simulator.py [--targets sm_90a sm_80] [--sizes 256 1024]
    python benchmarks/simulator.py --mutants [--targets sm_90a sm_80]

Each figure comes from a fresh process that loads a saved kernel, so it includes parsing the PTX
and leaves out the compiler. Time is CPU time, the best of `--repeats`. Memory is the peak.

`--mutants` instead deletes each barrier, wait, arrival, commit and fence in turn from the PTX of
the example GEMM and attention, and lists the deletions that the checker does not report.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import re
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
SYNCHRONISATION = re.compile(
    r"(?:@!?%?\w+\s+)?(?<![.\w])(?P<opcode>"
    r"(?:bar|barrier|fence|mbarrier\.arrive|mbarrier\.try_wait"
    r"|(?:cp\.async|cp\.async\.bulk|wgmma|tcgen05)\.(?:wait|commit|fence))[.\w:]*)"
    r"\s*(?P<first>[%\w]*)[^;]*;"
)


def peak_megabytes() -> float:
    """getrusage would count the parent's memory too."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM"))


def measure(path: str, size: int, check: bool) -> list[float]:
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


def is_reported(launch: tilegen.Launch) -> bool:
    try:
        return bool(sim.run(launch).warnings)
    except tilegen.KernelError:
        return True


def show_mutants(target: str) -> None:
    os.environ.update(TILEGEN_TARGET=target, TILEGEN_BACKEND="sim")
    # Long enough for every ring to wrap around twice.
    cases = {
        ("gemm.py", "matmul"): ((128, 128, 768), [(128, 768), (768, 128)]),
        ("attention.py", "attention"): (
            (1, 1, 1, 128, 512, 64),
            [(1, 128, 1, 64), (1, 512, 1, 64), (1, 512, 1, 64)],
        ),
    }
    for (file, name), (sizes, shapes) in cases.items():
        inputs = [np.random.default_rng(0).standard_normal(s).astype(np.float16) for s in shapes]
        (launch,) = runpy.run_path(str(EXAMPLES / file))[name](*sizes).bind(*inputs)
        assert not is_reported(launch), f"{file} is reported before any mutation"
        ptx, survivors = launch.ptx, []
        matches = list(SYNCHRONISATION.finditer(ptx))
        for match in matches:
            passed = f"mov.pred {match['first']}, 1;" if "try_wait" in match["opcode"] else ""
            mutant = ptx[: match.start()] + passed + ptx[match.end() :]
            if not is_reported(dataclasses.replace(launch, ptx=mutant)):
                line = ptx.count("\n", 0, match.start()) + 1
                survivors.append(f"  PTX line {line}: {match['opcode']}")
        reported = len(matches) - len(survivors)
        print(f"{target} {file}: {reported} of {len(matches)} reported", *survivors, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--targets", nargs="+", default=["sm_90a", "sm_80"])
    parser.add_argument("--sizes", nargs="+", type=int, default=[256, 1024])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--mutants", action="store_true")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(*json.loads(options.measure))))
        return
    if options.mutants:
        for target in options.targets:
            show_mutants(target)
        return
    print("| Target | M = N = K | Instructions | Unchecked | Checked | Ratio |")
    print("|---|---|---|---|---|---|")
    for target in options.targets:
        os.environ["TILEGEN_TARGET"] = target
        matmul = runpy.run_path(str(EXAMPLES / "gemm.py"))["matmul"]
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
