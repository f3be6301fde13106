"""The host's time for a `jit` function to find a kernel that it has, without running it.

    python -m benchmarks.jit

Each figure is this thread's CPU time in the best of many short batches.
"""

import math
import time
from dataclasses import dataclass

import numpy as np

import tilegen
import tilegen.language as T
from examples.gemm import matmul

GAIN = 2.0


@dataclass
class Config:
    block: int
    offset: float


@T.macro
def activation(x):
    return T.max(x, 0) * math.sqrt(GAIN) * float(np.log2(4.0))


@tilegen.jit
def scale(A, factor: T.float32, block=256, config=None):
    n = T.const("n")
    A: T.Tensor((n,), T.float32)
    block, offset = (config.block, config.offset) if config else (block, 0.0)
    with T.Kernel(T.ceildiv(n, block)) as bx:
        for i in T.Parallel(block):
            A[bx * block + i] = activation(A[bx * block + i]) * factor + offset


def microseconds(function, batch):
    function()
    best = math.inf
    for _ in range(20):
        started = time.thread_time()
        for _ in range(batch):
            function()
        best = min(best, time.thread_time() - started)
    return best / batch * 1e6


def main():
    a, config = np.ones(1000, np.float32), Config(256, 1.0)
    tuned = tilegen.autotune(scale, configs=[{"block": 128}], budget=0)
    clocked = tilegen.jit(lambda: time.time() and matmul.func(128, 128, 128), out_idx=-1)
    cases = {
        "a factory": (lambda: matmul(128, 128, 128), 100),
        "an eager kernel with a macro": (lambda: scale.compile(a, 2.0), 100),
        "  and a dataclass": (lambda: scale.compile(a, 2.0, config=config), 100),
        "  tuned": (lambda: tuned.compile(a, 2.0), 100),
        "a factory that must be traced again": (clocked, 3),
    }
    for name, (function, batch) in cases.items():
        print(f"{name:40}{microseconds(function, batch):8.0f} us")


if __name__ == "__main__":
    main()
