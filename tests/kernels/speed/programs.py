"""Plain GEMM and attention programs, in the variants that a general rewrite must survive."""

import math
from dataclasses import dataclass

import numpy as np

import tilegen
import tilegen.language as T
from benchmarks.kernels import gelu
from examples.attention import LOWEST
from tests.kernels.harness import (
    EVERY_SCHEDULE,
    assert_equal,
    assert_rounded,
    blank,
    exact,
    execute,
    integers,
    normal,
    uniform,
    unit_roundoff,
)

#: The relative error of tanh.approx (PTX ISA, "Floating Point Instructions: tanh").
TANH_ERROR = 2.0**-11
#: Covers float32 sums, and approximate exponentials of arguments up to about 30.
FLOAT32_NOISE = 2.0**-17


def build(function, target=None, **schedule):
    configs = {f"tilegen.{field}": value for field, value in schedule.items()}
    return tilegen.compile(function, None, target, {"tl.enable_fast_math": True, **configs})


def applied(kernel, words):
    """Whether `explain()` lists a rung with these words."""
    lines = (line.strip() for line in kernel.explain().splitlines())
    return any(line.startswith("schedule:") and words in line for line in lines)


def assert_applied(kernel, *rungs):
    for words in rungs:
        assert applied(kernel, words), f"no rung with {words!r} in\n{kernel.explain()}"


@dataclass(frozen=True)
class Gemm:
    """By default 3 x 3 tiles and 4 trips, all ragged."""

    shape: tuple = (264, 136, 104)
    tile: tuple = (128, 64, 32)
    stages: int = 3
    threads: int = 128
    dtype: str = "float16"
    out_dtype: str = "float16"
    transpose_b: bool = False
    #: "bias", "gelu" (after the bias), or "residual", which adds C's old value.
    epilogue: str = ""
    #: Which of "M", "N" and "K" are read at launch.
    dynamic: str = ""
    #: What the accumulator starts from.
    start: int = 0

    def function(self):
        sizes = zip("MNK", self.shape, strict=True)
        M, N, K = (T.dynamic(name) if name in self.dynamic else size for name, size in sizes)
        (m, n, k), order = self.tile, -1 if self.transpose_b else 1

        @T.prim_func
        def gemm(
            A: T.Tensor((M, K), self.dtype),
            B: T.Tensor((K, N)[::order], self.dtype),
            Bias: T.Tensor((N,), "float32"),
            C: T.Tensor((M, N), self.out_dtype),
        ):
            with T.Kernel(T.ceildiv(N, n), T.ceildiv(M, m), threads=self.threads) as (bx, by):
                a = T.alloc_shared((m, k), self.dtype)
                b = T.alloc_shared((k, n)[::order], self.dtype)
                c = T.alloc_fragment((m, n), "float32")
                T.fill(c, self.start)
                for step in T.Pipelined(T.ceildiv(K, k), num_stages=self.stages):
                    T.copy(A[by * m, step * k], a)
                    T.copy(B[(step * k, bx * n)[::order]], b)
                    T.gemm(a, b, c, transpose_B=self.transpose_b)
                if self.epilogue == "residual":
                    for i, j in T.Parallel(m, n):
                        c[i, j] += C[by * m + i, bx * n + j]
                elif self.epilogue:
                    for i, j in T.Parallel(m, n):
                        value = c[i, j] + Bias[bx * n + j]
                        c[i, j] = gelu(value / 16) if self.epilogue == "gelu" else value
                T.copy(c, C[by * m, bx * n])

        return gemm

    def arguments(self, shape=None, draw=integers):
        M, N, K = shape or self.shape
        b = draw((N, K) if self.transpose_b else (K, N), self.dtype)
        c = (integers if self.epilogue == "residual" else blank)((M, N), self.out_dtype)
        return draw((M, K), self.dtype), b, integers(N, "float32"), c

    def check(self, kernel, shape=None, schedules=EVERY_SCHEDULE):
        a, b, bias, c = self.arguments(shape)
        expected = exact(a) @ exact(b.T if self.transpose_b else b) + self.start
        expected += {"": 0, "residual": exact(c)}.get(self.epilogue, bias)
        execute(kernel, a, b, bias, c, schedules=schedules)
        if self.epilogue == "gelu":
            x = expected / 16
            bend = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
            assert_rounded(c, x / 2 * (1 + bend), np.abs(x) * TANH_ERROR)
        else:
            assert_equal(c, expected.astype(c.dtype))

    def run(self, **schedule):
        self.check(kernel := build(self.function(), **schedule))
        return kernel


@dataclass(frozen=True)
class Attention:
    """Query i sees key j if j <= i + keys - queries, and if j is among the last `window` of those.

    By default there are 2 x 2 query tiles of 3 trips, ragged, and of which some need no mask.
    """

    queries: int = 136
    keys: int = 168
    heads: int = 2
    dim: int = 32
    tile: tuple = (128, 64)
    threads: int = 256
    causal: bool = True
    window: int = 0
    #: "before" starts the scores from the mask, and "after" selects among the products.
    mask: str = "after"
    dynamic: bool = False
    #: The threads store the queries themselves, so a barrier must stand before the first product.
    gathered: bool = False

    def function(self):
        (m, n), dim, heads = self.tile, self.dim, self.heads
        queries, keys = T.dynamic("queries, keys") if self.dynamic else (self.queries, self.keys)
        scale, rows = math.log2(math.e) / math.sqrt(dim), T.GemmWarpPolicy.FullRow
        Queries, Keys = (T.Tensor((heads, size, dim), "float16") for size in (queries, keys))

        @T.macro
        def hide(scores, first_query, first_key):
            for i, j in T.Parallel(m, n):
                last = first_query + i + keys - queries if self.causal else keys - 1
                key, score = first_key + j, scores[i, j] if self.mask == "after" else 0.0
                seen = key <= last and (key > last - self.window if self.window else True)
                scores[i, j] = T.if_then_else(seen, score, -T.infinity("float32"))

        @T.prim_func
        def attention(Q: Queries, K: Keys, V: Keys, Out: Queries):
            with T.Kernel(T.ceildiv(queries, m), heads, threads=self.threads) as (bx, head):
                q, k, v = (T.alloc_shared((size, dim), "float16") for size in (m, n, n))
                scores, out = (T.alloc_fragment((m, size), "float32") for size in (n, dim))
                weights = T.alloc_fragment((m, n), "float16")
                peak, old, part, total = (T.alloc_fragment((m,), "float32") for _ in range(4))
                diagonal = bx * m + keys - queries
                begin = T.max(diagonal - self.window + 1, 0) // n if self.window else 0
                end = T.min(keys, diagonal + m) if self.causal else keys
                if self.gathered:
                    for i, j in T.Parallel(m, dim):
                        q[i, j] = Q[head, T.min(bx * m + i, queries - 1), j]
                else:
                    T.copy(Q[head, bx * m, 0], q)
                T.fill(peak, LOWEST)
                T.clear(total)
                T.clear(out)
                for step in T.Pipelined(begin, T.ceildiv(end, n), num_stages=2):
                    T.copy(K[head, step * n, 0], k)
                    if self.mask == "before":
                        hide(scores, bx * m, step * n)
                    T.gemm(q, k, scores, False, True, rows, clear_accum=self.mask == "after")
                    if self.mask == "after":
                        hide(scores, bx * m, step * n)
                    T.copy(peak, old)
                    T.reduce_max(scores, peak, dim=1, clear=False)
                    for i in T.Parallel(m):
                        old[i] = T.exp2((old[i] - peak[i]) * scale)
                    for i, j in T.Parallel(m, n):
                        scores[i, j] = T.exp2((scores[i, j] - peak[i]) * scale)
                    T.reduce_sum(scores, part, dim=1)
                    for i in T.Parallel(m):
                        total[i] = total[i] * old[i] + part[i]
                    T.copy(scores, weights)
                    for i, j in T.Parallel(m, dim):
                        out[i, j] *= old[i]
                    T.copy(V[head, step * n, 0], v)
                    T.gemm(weights, v, out, policy=rows)
                for i, j in T.Parallel(m, dim):
                    out[i, j] = T.if_then_else(total[i] == 0, 0.0, out[i, j] / total[i])
                T.copy(out, Out[head, bx * m, 0])

        return attention

    def reference(self, q, k, v):
        queries, keys = q.shape[1], k.shape[1]
        behind = np.arange(queries)[:, None] + keys - queries - np.arange(keys)
        seen = (behind >= 0) & (behind < (self.window or keys)) if self.causal else True
        weights = np.exp(exact(q) @ exact(k).swapaxes(1, 2) / math.sqrt(self.dim)) * seen
        return weights @ exact(v) / np.maximum(weights.sum(2, keepdims=True), 1e-300)

    def check(self, kernel, lengths=None, schedules=EVERY_SCHEDULE):
        q_shape, k_shape = ((self.heads, n, self.dim) for n in lengths or (self.queries, self.keys))
        q, k, v, out = normal(q_shape), normal(k_shape), uniform(k_shape), blank(q_shape, "float16")
        execute(kernel, q, k, v, out, schedules=schedules)
        # The weights sum to 1 and are each rounded once, and no value is larger than 1.
        assert_rounded(out, self.reference(q, k, v), unit_roundoff("float16") + FLOAT32_NOISE)

    def run(self, **schedule):
        self.check(kernel := build(self.function(), **schedule))
        return kernel
