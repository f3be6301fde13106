"""Whole kernels in both styles, traced and then run by the reference interpreter."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.reference.interpreter import interpret


def normal(*shape, dtype=np.float16, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


@tilegen.jit(out_idx=-1)
def lazy_gemm(M, N, K, block=32):
    @T.prim_func
    def gemm(A: T.Tensor((M, K), T.float16), B: T.Tensor[(K, N), T.half], C: T.Tensor((M, N))):
        with T.Kernel(T.ceildiv(N, block), T.ceildiv(M, block), threads=128) as (bx, by):
            a = T.alloc_shared((block, block), T.float16)
            b = T.alloc_shared((block, block), T.float16)
            c = T.alloc_fragment((block, block), T.float32)
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, block), num_stages=3):
                T.copy(A[by * block, k * block], a)
                T.copy(B[k * block, bx * block], b)
                T.gemm(a, b, c)
            for i, j in T.Parallel(block, block):
                c[i, j] = T.max(c[i, j], 0)
            T.copy(c, C[by * block, bx * block])

    return gemm


@tilegen.jit
def eager_gemm(A, B, block=32):
    M, N, K = T.const("M, N, K")
    A: T.Tensor((M, K), T.float16)
    B: T.Tensor((K, N), T.float16)
    C = T.empty((M, N), T.float32)
    with T.Kernel(T.ceildiv(N, block), T.ceildiv(M, block)) as (bx, by):
        a = T.alloc_shared((block, block), A.dtype)
        b = T.alloc_shared((block, block), B.dtype)
        c = T.alloc_fragment((block, block), T.float32)
        for k in T.Pipelined(T.ceildiv(K, block), num_stages=2):
            T.copy(A[by * block : (by + 1) * block, k * block : (k + 1) * block], a)
            T.copy(B[k * block, bx * block], b)
            T.gemm(a, b, c, clear_accum=k == 0)
        for i, j in T.Parallel(block, block):
            C[by * block + i, bx * block + j] = c[i, j] if c[i, j] > 0 else 0
    return C


@pytest.mark.parametrize(
    "trace",
    [
        lambda a, b: lazy_gemm.get_tir(50, 40, 70),
        lambda a, b: lazy_gemm.get_tir(T.dynamic("m"), 40, T.dynamic("k")),
        lambda a, b: eager_gemm.get_tir(a, b),
        lambda a, b: eager_gemm.get_tir(M=50, N=40, K=70, block=16),
    ],
    ids=["lazy", "dynamic", "eager", "eager by name"],
)
def test_ragged_gemm(trace):
    a, b, c = normal(50, 70), normal(70, 40), np.full((50, 40), np.nan, np.float32)
    interpret(trace(a, b), a, b, c)
    np.testing.assert_allclose(c, np.maximum(a.astype(float) @ b, 0), atol=1e-4)


def attention(heads, dim, block=16):
    shape = (T.dynamic("length"), heads, dim)

    @T.macro
    def softmax_step(scores, top, total, out):
        before, part = (T.alloc_fragment(block, T.float32) for _ in range(2))
        T.copy(top, before)
        T.reduce_max(scores, top, dim=1, clear=False)
        for i, j in T.Parallel(block, block):
            scores[i, j] = T.exp(scores[i, j] - top[i])
        T.reduce_sum(scores, part, dim=1)
        for i in T.Parallel(block):
            total[i] = total[i] * T.exp(before[i] - top[i]) + part[i]
        for i, j in T.Parallel(block, dim):
            out[i, j] *= T.exp(before[i] - top[i])

    @T.prim_func
    def main(QKV: T.Tensor((3, *shape), T.float16), Out: T.Tensor(shape, T.float32)):
        with T.Kernel(T.ceildiv(shape[0], block), heads) as (bx, h):
            q, k, v = [T.alloc_shared((block, dim), T.float16) for _ in range(3)]
            scores = T.alloc_fragment((block, block), T.float32)
            weights = T.alloc_fragment((block, block), T.float16)
            out = T.alloc_fragment((block, dim), T.float32)
            top, total = T.alloc_fragment(block, T.float32), T.alloc_fragment(block, T.float32)
            first = bx * block
            last = first + block
            T.copy(QKV[0, first:last, h, :], q)
            T.fill(top, -T.infinity(T.float32))
            T.clear(total)
            T.clear(out)
            for n in T.Pipelined(bx + 1, num_stages=2):
                T.copy(QKV[1, n * block : (n + 1) * block, h, :], k)
                T.copy(QKV[2, n * block : (n + 1) * block, h, :], v)
                for i, j in T.Parallel(block, block):
                    masked = first + i < n * block + j
                    scores[i, j] = T.if_then_else(masked, -T.infinity(scores.dtype), 0)
                T.gemm(q, k, scores, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
                softmax_step(scores, top, total, out)
                T.copy(scores, weights)
                T.gemm(weights, v, out)
            for i, j in T.Parallel(block, dim):
                out[i, j] /= total[i]
            T.copy(out, Out[first:last, h, :])

    return main


def test_causal_attention():
    qkv, out = normal(3, 40, 2, 8), np.zeros((40, 2, 8), np.float32)
    interpret(attention(2, 8), qkv, out)
    q, k, v = qkv.astype(float)
    weights = np.exp(np.einsum("ihd,jhd->hij", q, k)) * np.tri(40)
    weights /= weights.sum(-1, keepdims=True)
    np.testing.assert_allclose(out, np.einsum("hij,jhd->ihd", weights, v), atol=3e-3)
