"""The plain GEMM, and the small changes to it that a model needs."""

import math

import ml_dtypes  # noqa: F401 (it teaches NumPy the names of the FP8 types)
import numpy as np

import tilegen.language as T
from benchmarks.schedules.kernels import DTYPE, Problem, normal

FP8 = "float8_e4m3fn"
#: The elements along K that share a scale, and also the rows of B that do.
GROUP = 128


def _gelu(x, tanh):
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)))


def _extra_shape(variant, M, N):
    return (M, N) if variant == "residual" else (N,)


def single(M, N, K, block_M, block_N, block_K, stages, threads, variant=None):
    """A @ B. The sum starts from `Extra` for a "bias" or a "residual"; "gelu" ends with both a
    bias and GELU."""

    @T.prim_func
    def gemm(
        A: T.Tensor((M, K), DTYPE),
        B: T.Tensor((K, N), DTYPE),
        Extra: T.Tensor(_extra_shape(variant, M, N), DTYPE),
        C: T.Tensor((M, N), DTYPE),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), DTYPE)
            b = T.alloc_shared((block_K, block_N), DTYPE)
            total = T.alloc_fragment((block_M, block_N), "float32")

            if variant == "bias":
                for i, j in T.Parallel(block_M, block_N):
                    total[i, j] = Extra[bx * block_N + j]
            elif variant == "residual":
                T.copy(Extra[by * block_M, bx * block_N], total)
            else:
                T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(B[k * block_K, bx * block_N], b)
                T.gemm(a, b, total)
            if variant == "gelu":
                for i, j in T.Parallel(block_M, block_N):
                    total[i, j] = _gelu(total[i, j] + Extra[bx * block_N + j], T.tanh)
            T.copy(total, C[by * block_M, bx * block_N])

    return gemm


def single_problem(rng, M, N, K, variant=None):
    a, b = normal(rng, M, K), normal(rng, K, N, scale=K**-0.5)
    extra = normal(rng, *_extra_shape(variant, M, N))
    c = a.astype(float) @ b + (extra if variant else 0)
    return Problem([a, b, extra], [_gelu(c, np.tanh) if variant == "gelu" else c])


def gated(M, N, K, block_M, block_N, block_K, stages, threads):
    """silu(A @ Gate) * (A @ Up), the first half of a gated MLP."""
    Weights = T.Tensor((K, N), DTYPE)

    @T.prim_func
    def gated_gemm(
        A: T.Tensor((M, K), DTYPE), Gate: Weights, Up: Weights, C: T.Tensor((M, N), DTYPE)
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), DTYPE)
            b_gate = T.alloc_shared((block_K, block_N), DTYPE)
            b_up = T.alloc_shared((block_K, block_N), DTYPE)
            gate = T.alloc_fragment((block_M, block_N), "float32")
            up = T.alloc_fragment((block_M, block_N), "float32")

            T.clear(gate)
            T.clear(up)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(Gate[k * block_K, bx * block_N], b_gate)
                T.gemm(a, b_gate, gate)
                T.copy(Up[k * block_K, bx * block_N], b_up)
                T.gemm(a, b_up, up)
            for i, j in T.Parallel(block_M, block_N):
                up[i, j] *= gate[i, j] / (1 + T.exp(-gate[i, j]))
            T.copy(up, C[by * block_M, bx * block_N])

    return gated_gemm


def gated_problem(rng, M, N, K):
    a, weights = normal(rng, M, K), normal(rng, 2, K, N, scale=K**-0.5)
    gate, up = a.astype(float) @ weights
    return Problem([a, *weights], [gate / (1 + np.exp(-gate)) * up])


def summed(M, N, K, block_M, block_N, block_K, stages, threads):
    """A1 @ B1 + A2 @ B2, in one accumulator."""
    Left, Right = T.Tensor((M, K), DTYPE), T.Tensor((K, N), DTYPE)

    @T.prim_func
    def summed_gemm(A1: Left, A2: Left, B1: Right, B2: Right, C: T.Tensor((M, N), DTYPE)):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a1 = T.alloc_shared((block_M, block_K), DTYPE)
            a2 = T.alloc_shared((block_M, block_K), DTYPE)
            b1 = T.alloc_shared((block_K, block_N), DTYPE)
            b2 = T.alloc_shared((block_K, block_N), DTYPE)
            total = T.alloc_fragment((block_M, block_N), "float32")

            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A1[by * block_M, k * block_K], a1)
                T.copy(B1[k * block_K, bx * block_N], b1)
                T.gemm(a1, b1, total)
                T.copy(A2[by * block_M, k * block_K], a2)
                T.copy(B2[k * block_K, bx * block_N], b2)
                T.gemm(a2, b2, total)
            T.copy(total, C[by * block_M, bx * block_N])

    return summed_gemm


def summed_problem(rng, M, N, K):
    a, b = normal(rng, 2, M, K), normal(rng, 2, K, N, scale=K**-0.5)
    return Problem([*a, *b], [(a.astype(float) @ b).sum(0)])


def scaled(M, N, K, block_M, block_N, stages, threads):
    """A @ B.T in FP8 as DeepSeek has it: a scale for each 1 x 128 of A and 128 x 128 of B."""
    if GROUP % block_N:
        raise ValueError(f"block_N is {block_N}; it must divide {GROUP}, to have one scale of B")
    groups = T.ceildiv(K, GROUP)

    @T.prim_func
    def scaled_gemm(
        A: T.Tensor((M, K), FP8),
        B: T.Tensor((N, K), FP8),
        ScaleA: T.Tensor((M, groups), "float32"),
        ScaleB: T.Tensor((T.ceildiv(N, GROUP), groups), "float32"),
        C: T.Tensor((M, N), DTYPE),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, GROUP), FP8)
            b = T.alloc_shared((block_N, GROUP), FP8)
            scale = T.alloc_fragment((block_M,), "float32")
            part = T.alloc_fragment((block_M, block_N), "float32")
            total = T.alloc_fragment((block_M, block_N), "float32")

            T.clear(total)
            for k in T.Pipelined(groups, num_stages=stages):
                T.copy(A[by * block_M, k * GROUP], a)
                T.copy(B[bx * block_N, k * GROUP], b)
                for i in T.Parallel(block_M):
                    scale[i] = ScaleA[by * block_M + i, k] * ScaleB[bx * block_N // GROUP, k]
                T.gemm(a, b, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(block_M, block_N):
                    total[i, j] += part[i, j] * scale[i]
            T.copy(total, C[by * block_M, bx * block_N])

    return scaled_gemm


def scaled_problem(rng, M, N, K):
    a, b = normal(rng, M, K, dtype=FP8), normal(rng, N, K, dtype=FP8)
    scale_a, scale_b = (
        rng.uniform(0.5, 2, (rows, math.ceil(K / GROUP))).astype(np.float32)
        for rows in (M, math.ceil(N / GROUP))
    )
    left = a.astype(float) * scale_a.repeat(GROUP, 1)[:, :K]
    right = b.astype(float) * scale_b.repeat(GROUP, 0).repeat(GROUP, 1)[:N, :K]
    return Problem([a, b, scale_a, scale_b], [left @ right.T])


def flops(M, N, K, variant=None):
    return 2 * M * N * K


def twice_the_flops(M, N, K):
    return 2 * flops(M, N, K)
