"""How long the simulator takes on a GEMM, an attention, and a language model's layer and token.

    python -m benchmarks.simulator [--targets sm_90a sm_80] [--cases gemm layer]

Each figure comes from a fresh process, and is the CPU time spent in `sim.run`, parsing included:
the best of `--repeats`. Memory is how far that raises the process's peak.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from tilegen import sim

RANDOM = np.random.default_rng(0)


def normal(*shape: int) -> Any:
    return RANDOM.standard_normal(shape, np.float32).astype(np.float16)


def gemm() -> Callable[[], Any]:
    """The example GEMM, 1024 cubed."""
    from examples.gemm import matmul

    a, b = normal(1024, 1024), normal(1024, 1024)
    return lambda: matmul(1024, 1024, 1024)(a, b)


def attention() -> Callable[[], Any]:
    """Causal attention on 8 heads of 1024 tokens, whose blocks differ in their trip counts."""
    from tilegen import ops

    q, k, v = (normal(1, 8, 1024, 64) for _ in "qkv")
    return lambda: ops.attention(q, k, v, causal=True)


def _smol_lm(layers: int) -> Any:
    """SmolLM2-135M's shapes, with random weights; and a sequence of six tokens."""
    from examples.llama.checkpoint import Config
    from examples.llama.model import Batch, Llama

    config = Config(49152, 576, 1536, layers, 9, 3, 64, 8192, 1e-5, np.ones(32), tied=True)
    model = Llama(config, lambda _, shape: RANDOM.standard_normal(shape, np.float32) / 25)
    return model, Batch(model, [[0] * 6], 26)


def layer() -> Callable[[], Any]:
    """One of that model's layers, for one token. An earlier layer has had the PTX parsed."""
    model, batch = _smol_lm(1)
    arguments = *model.embed(batch, batch.decoding), batch, batch.decoding
    model.layer(0, *arguments)
    return lambda: model.layer(0, *arguments)


def token() -> Callable[[], Any]:
    """All 30 layers, the logits and the choice."""
    model, batch = _smol_lm(30)
    return lambda: model.forward(batch, batch.decoding)


CASES = {case.__name__: case for case in (gemm, attention, layer, token)}


def megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) / 1024 for line in lines if line.startswith(field))


def measure(case: str, check: bool) -> list[float]:
    """Seconds, megabytes and warp instructions."""
    work, run, figures = CASES[case](), sim.run, [0.0, 0.0, 0]

    def timed(launch: Any, **options: Any) -> sim.Report:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before, started = megabytes("VmRSS"), time.process_time()
        report = run(launch, check, **options)
        figures[0] += time.process_time() - started
        figures[1] = max(figures[1], megabytes("VmHWM") - before)
        figures[2] += report.instructions
        return report

    with mock.patch.object(sim, "run", timed):
        work()
    return figures


def in_fresh_process(target: str, case: str, check: bool) -> list[float]:
    command = [sys.executable, "-m", "benchmarks.simulator", "--measure", json.dumps([case, check])]
    settings = {"OPENBLAS_NUM_THREADS": "1", "TILEGEN_BACKEND": "sim", "TILEGEN_TARGET": target}
    done = subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, check=True)
    figures: list[float] = json.loads(done.stdout)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--targets", nargs="+", default=["sm_80", "sm_90a", "sm_100a"])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(*json.loads(options.measure))))
        return
    print("| Case | Target | Warp instructions | Checked | Unchecked |")
    print("|---|---|---|---|---|")
    for case in options.cases:
        for target in options.targets:
            runs = [
                min(in_fresh_process(target, case, check) for _ in range(options.repeats))
                for check in (True, False)
            ]
            cells = " | ".join(f"{seconds:.2f} s, {memory:.0f} MB" for seconds, memory, _ in runs)
            print(f"| {case} | {target} | {runs[0][2]:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
