"""GEMMs whose rows are weighted, and go where an index says, as in a mixture of experts."""

from dataclasses import replace

import numpy as np

import tilegen.language as T
from benchmarks.movement.goals import Case, Goal, both
from benchmarks.schedules.kernels import DTYPE, Problem, gemm, normal


def scattered(M, N, K, block_M, block_N, block_K, stages, threads):
    @T.prim_func
    def scatter(
        A: T.Tensor((M, K), DTYPE),
        B: T.Tensor((K, N), DTYPE),
        Index: T.Tensor((M,), "int32"),
        Weight: T.Tensor((M,), "float32"),
        C: T.Tensor((M, N), DTYPE),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), DTYPE)
            b = T.alloc_shared((block_K, block_N), DTYPE)
            total = T.alloc_fragment((block_M, block_N), "float32")

            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(B[k * block_K, bx * block_N], b)
                T.gemm(a, b, total)
            for i, j in T.Parallel(block_M, block_N):
                row, column = by * block_M + i, bx * block_N + j
                if row < M:
                    C[Index[row], column] = total[i, j] * Weight[row]

    return scatter


def indices(M, **_):
    """A few lie outside the tensor, on both sides."""
    rng = np.random.default_rng(1)
    return {"Index": np.int32(rng.permutation(M + 8)[:M] - 2)}


def scattered_problem(rng, M, N, K):
    a, b, weight = normal(rng, M, K), normal(rng, K, N, scale=K**-0.5), normal(rng, M, dtype="f4")
    index, c = indices(M)["Index"], np.zeros((M, N))
    inside = (index >= 0) & (index < M)
    c[index[inside]] = (a.astype(float) @ b * weight[:, None])[inside]
    return Problem([a, b, index, weight], [c])


_SCATTER = Case(
    "scatter",
    scattered,
    scattered_problem,
    gemm.flops,
    sizes={"M": 16384, "N": 4096, "K": 1024},
    small={"M": 300, "N": 328, "K": 360},
    tiles=both({"block_M": 128, "block_N": 256, "block_K": 64, "stages": 4, "threads": 256}),
    goals=both(Goal(like="scatter-as-gemm", only_multiplies=True, conflict_free=True)),
    given=indices,
)
CASES = [
    _SCATTER,
    replace(
        _SCATTER,
        name="scatter-as-gemm",
        program=gemm.single,
        problem=gemm.single_problem,
        goals={},
        given=None,
    ),
]
