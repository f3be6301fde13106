"""The time and the memory that one estimate of a large kernel takes, in a fresh process.

The kernel is compiled beforehand, so it comes from the cache. The time is that of the call, on the
CPU and with NVIDIA's disassembler; the memory is the peak of the whole process, imports and all.
"""

from __future__ import annotations

import json
import os
import re
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tilegen
from benchmarks.gpu_pack import ROOT
from benchmarks.timing.harness import Selection, build, verdict, zeros_for
from examples.attention import attention
from examples.attention_varlen import attention_varlen
from examples.gemm import matmul

MOST_SECONDS, MOST_MEGABYTES = 5, 500
TOKENS = 16384
QUEUED = "the same, from a queue"


class Row(NamedTuple):
    kind: str
    target: str

    def __str__(self) -> str:
        return f"{self.kind} {self.target}"

    def kernel(self) -> tilegen.Kernel:
        ampere = self.target == "sm_80"
        if self.kind == "GEMM of 8192 cubed":
            tile = (128, 128, 64, 3, 128) if ampere else (128, 256, 64, 4, 256)
            return build(matmul.func(8192, 8192, 8192, *tile), self.target)
        causal, keys = "causal" in self.kind, 64 if ampere else 128
        function = attention.func(2, 16, 16, TOKENS, TOKENS, 128, causal, 128, keys)
        if self.kind == QUEUED:  # The lengths are in a tensor, so tiles cannot be dealt beforehand.
            function = attention_varlen.func(16, 16, 128, True, 128, keys, threads=256)
        return build(function, self.target, {"tl.enable_fast_math": True})


ROWS = [
    Row(kind, target)
    for kind in ("GEMM of 8192 cubed", "attention, 16k tokens", "causal attention, 16k tokens")
    for target in ("sm_80", "sm_90a", "sm_100a")
] + [Row(QUEUED, target) for target in ("sm_90a", "sm_100a")]


def _peak_megabytes() -> float:
    # getrusage would report the peak of the process that started this one, if that is higher.
    own = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return own * 1024 / 1e6


def _cpu_seconds() -> float:
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def _measure(row: Row) -> None:
    kernel = row.kernel()
    starts, rows = np.arange(3, dtype=np.int32) * TOKENS, 2 * TOKENS
    packed = {"q_starts": starts, "kv_starts": starts, "q_rows": rows, "kv_rows": rows}
    arguments = zeros_for(kernel, packed | {"most_queries": TOKENS})
    started, before = _cpu_seconds(), _peak_megabytes()
    kernel.estimate(*arguments)
    print(json.dumps([_cpu_seconds() - started, _peak_megabytes(), before]))


def run(selection: Selection) -> bool:
    print(f"{'':38}CPU seconds  peak MB  before the call")
    met = True
    for row in selection.of(ROWS):
        row.kernel()
        command = [sys.executable, "-m", __name__, *row]
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
        output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
        seconds, megabytes, before = json.loads(output)
        print(f"{row!s:38}{seconds:11.1f}{megabytes:9.0f}{before:17.0f}")
        met &= seconds < MOST_SECONDS and megabytes < MOST_MEGABYTES
    return verdict(met, f"under {MOST_SECONDS} s and {MOST_MEGABYTES} MB each")


if __name__ == "__main__":
    _measure(Row(*sys.argv[1:]))
