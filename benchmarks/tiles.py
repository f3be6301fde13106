"""Compiles the plain pipelined GEMM at random choices that fit the card, and checks its product.

    python -m benchmarks.tiles [--count 200] [--seed 0] [--targets sm_90a ...] [--until passes]

A choice fits if its stages fit shared memory and its accumulator fits the threads' registers. Most
are drawn near one of those limits. Any refusal, crash or wrong product is a failure; spills are
counted, since an accumulator may leave no room for anything else.
"""

from __future__ import annotations

import argparse
import os
import random
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

import tilegen
import tilegen.language as T
from tilegen.compiler.variants import LaunchCompiler
from tilegen.hardware.dtypes import DTYPES
from tilegen.hardware.targets import MAX_THREAD_REGISTERS, REGISTERS_PER_SM, TARGETS
from tilegen.ir.nodes import Function
from tilegen.passes.options import Options

SIDES = (8, 16, 24, 32, 48, 64, 72, 80, 96, 112, 144, 160, 176, 200, 208, 224, 240, 320, 384, 512)
USUAL_SIDES = (64, 128, 128, 192, 256, 256)
DEPTHS = (8, 16, 24, 32, 32, 48, 64, 64, 64, 96, 128, 128, 256)
THREADS = (32, 64, 96, 160, 192, 320, 640, 768, 896, 1024, *(128, 256, 384, 512) * 3)
TYPES = (
    *[("float16", "float32")] * 4,
    ("bfloat16", "float32"),
    ("float16", "float16"),
    ("float8_e4m3fn", "float32"),
    ("int8", "int32"),
    ("float32", "float32"),
    ("float64", "float64"),
)
STEPS = ("passes", "ptxas", "product")


class Choice(NamedTuple):
    target: str
    tile: tuple[int, int, int]
    threads: int
    stages: int
    dtype: str = "float16"
    accumulator: str = "float32"
    #: As in BLAS: "nt" transposes B but not A.
    transposes: str = "nt"
    #: One tile; a number of rows that is read at launch; or many waves, which are not run.
    grid: str = "one"
    tf32: bool = False

    def shares(self) -> tuple[float, float]:
        """How much of shared memory the stages take, and of the registers the accumulator."""
        m, n, k = self.tile
        staged = max(self.stages, 1) * (m + n) * k * DTYPES[self.dtype].bytes
        registers = min(REGISTERS_PER_SM, MAX_THREAD_REGISTERS * self.threads)
        held = m * n * DTYPES[self.accumulator].bytes / 4
        return staged / TARGETS[self.target].shared_bytes, held / registers

    def sizes(self) -> tuple[int, int, int]:
        m, n, k = self.tile
        if self.grid == "waves":
            return 32 * m, 32 * n, 32 * k
        return (m, n, k * (self.stages + 2)) if self.grid == "one" else (2 * m + 8, n, 4 * k)

    def function(self) -> Function:
        (m, n, k), (M, N, K) = self.tile, self.sizes()
        M = T.dynamic("M") if self.grid == "run-time" else M
        a_order, b_order = (-1 if letter == "t" else 1 for letter in self.transposes)

        @T.prim_func
        def gemm(
            A: T.Tensor((M, K)[::a_order], self.dtype),
            B: T.Tensor((K, N)[::b_order], self.dtype),
            C: T.Tensor((M, N), self.accumulator),
        ):
            with T.Kernel(T.ceildiv(N, n), T.ceildiv(M, m), threads=self.threads) as (bx, by):
                a = T.alloc_shared((m, k)[::a_order], self.dtype)
                b = T.alloc_shared((k, n)[::b_order], self.dtype)
                c = T.alloc_fragment((m, n), self.accumulator)
                T.clear(c)
                for step in T.Pipelined(K // k, num_stages=self.stages):
                    T.copy(A[(by * m, step * k)[::a_order]], a)
                    T.copy(B[(step * k, bx * n)[::b_order]], b)
                    T.gemm(a, b, c, a_order < 0, b_order < 0)
                T.copy(c, C[by * m, bx * n])

        return gemm


def choices(seed: int, targets: Sequence[str]) -> Iterator[Choice]:
    draw = random.Random(seed)
    while True:
        m, n = (draw.choice(draw.choice((SIDES, USUAL_SIDES))) for _ in "mn")
        choice = Choice(
            draw.choice(targets),
            (m, n, draw.choice(DEPTHS)),
            draw.choice(THREADS),
            draw.randrange(9),
            *draw.choice(TYPES),
            draw.choice(("nn", "nt", "nt", "tn", "tt")),
            draw.choice(("one", "one", "run-time", "waves")),
            tf32=draw.random() < 0.7,
        )
        if max(choice.shares()) <= 1 and draw.random() < 0.03 + max(choice.shares()) ** 4:
            yield choice


def check(choice: Choice, until: str = "product") -> int:
    """Raises if the choice fails. Returns the bytes that it spills."""
    function = choice.function()
    if until == "passes":
        options = Options(tf32=choice.tf32)
        compiler = LaunchCompiler(function, TARGETS[choice.target], options)
        compiler.compile(function.kernels[0])
        return 0
    with warnings.catch_warnings(action="ignore", category=tilegen.PerformanceWarning):
        kernel = tilegen.compile(function, -1, choice.target, {"tilegen.enable_tf32": choice.tf32})
    if until == "product" and choice.grid != "waves":
        (M, N, K), numbers = choice.sizes(), np.random.default_rng(0)
        a, b = (numbers.integers(-1, 2, shape).astype(float) for shape in ((M, K), (K, N)))
        stored = (x.T if t == "t" else x for x, t in zip((a, b), choice.transposes, strict=True))
        c = kernel(*(x.astype(choice.dtype, order="C") for x in stored))
        np.testing.assert_array_equal(c, a @ b)
    return kernel.resources.spill_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--targets", nargs="+", default=list(TARGETS), choices=list(TARGETS))
    parser.add_argument("--until", default=STEPS[-1], choices=STEPS)
    arguments = parser.parse_args()
    os.environ.setdefault("TILEGEN_DISABLE_CACHE", "1")
    outcomes: Counter[str] = Counter()
    drawn = choices(arguments.seed, arguments.targets)
    for _, choice in zip(range(arguments.count), drawn, strict=False):
        try:
            spilled = check(choice, arguments.until)
            outcome, detail = "spill" if spilled else "pass", f"{spilled} bytes"
        except Exception as error:
            outcome, detail = "fail", " ".join(f"{type(error).__name__}: {error}".split())[:300]
        outcomes[outcome] += 1
        if outcome != "pass":
            shares = "{:.0%} of shared memory, {:.0%} of registers".format(*choice.shares())
            print(f"{outcome} {tuple(choice)}, {shares}: {detail}", flush=True)
    print(f"{dict(outcomes)} in {time.process_time():.0f} CPU seconds")
    raise SystemExit(bool(outcomes["fail"]))


if __name__ == "__main__":
    main()
