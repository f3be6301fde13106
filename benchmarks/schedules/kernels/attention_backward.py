"""Attention, backward, with five products in a trip. Tensors are [batch, position, head, dim].

A block owns a tile of keys and walks over the queries. `LogSum` is the forward pass's, in base 2,
and `Delta` is rowsum(dOut * Out). dQ is added to, so it must start as zeros.
"""

import math

import numpy as np

import tilegen.language as T
from benchmarks.schedules.kernels import DTYPE, ROWS, Problem, by_head, normal


def backward(batch, heads, tokens, dim, block_M, block_N, stages, threads, causal=False):
    """A trip takes `block_M` queries, and a block has `block_N` keys."""
    Heads = T.Tensor((batch, tokens, heads, dim), DTYPE)
    Sums = T.Tensor((batch, tokens, heads, dim), "float32")
    Rows = T.Tensor((batch, heads, tokens), "float32")
    scale = dim**-0.5
    exponent = scale * math.log2(math.e)

    @T.prim_func
    def attention_backward(
        Q: Heads, K: Heads, V: Heads, dOut: Heads, LogSum: Rows, Delta: Rows,
        dQ: Sums, dK: Heads, dV: Heads,
    ):  # fmt: skip
        with T.Kernel(T.ceildiv(tokens, block_N), heads, batch, threads=threads) as (bx, head, b):
            k = T.alloc_shared((block_N, dim), DTYPE)
            v = T.alloc_shared((block_N, dim), DTYPE)
            q = T.alloc_shared((block_M, dim), DTYPE)
            d_out = T.alloc_shared((block_M, dim), DTYPE)
            log_sum = T.alloc_shared((block_M,), "float32")
            delta = T.alloc_shared((block_M,), "float32")
            ds_shared = T.alloc_shared((block_N, block_M), DTYPE)
            p = T.alloc_fragment((block_N, block_M), "float32")
            dp = T.alloc_fragment((block_N, block_M), "float32")
            p_narrow = T.alloc_fragment((block_N, block_M), DTYPE)
            ds = T.alloc_fragment((block_N, block_M), DTYPE)
            dq = T.alloc_fragment((block_M, dim), "float32")
            dk = T.alloc_fragment((block_N, dim), "float32")
            dv = T.alloc_fragment((block_N, dim), "float32")

            key = bx * block_N
            start = key // block_M if causal else 0
            T.copy(K[b, key : key + block_N, head, :], k)
            T.copy(V[b, key : key + block_N, head, :], v)
            T.clear(dk)
            T.clear(dv)
            for step in T.Pipelined(start, T.ceildiv(tokens, block_M), num_stages=stages):
                row = step * block_M
                T.copy(Q[b, row : row + block_M, head, :], q)
                T.gemm(k, q, p, transpose_B=True, clear_accum=True, policy=ROWS)
                T.copy(LogSum[b, head, row : row + block_M], log_sum)
                # Rows past the end are zeros in every operand, so they need no mask.
                for j, i in T.Parallel(block_N, block_M):
                    p[j, i] = T.exp2(p[j, i] * exponent - log_sum[i])
                if causal:
                    for j, i in T.Parallel(block_N, block_M):
                        p[j, i] = T.if_then_else(key + j <= row + i, p[j, i], 0.0)
                T.copy(dOut[b, row : row + block_M, head, :], d_out)
                T.gemm(v, d_out, dp, transpose_B=True, clear_accum=True, policy=ROWS)
                T.copy(p, p_narrow)
                T.gemm(p_narrow, d_out, dv, policy=ROWS)

                T.copy(Delta[b, head, row : row + block_M], delta)
                for j, i in T.Parallel(block_N, block_M):
                    ds[j, i] = p[j, i] * (dp[j, i] - delta[i]) * scale
                T.gemm(ds, q, dk, policy=ROWS)

                T.copy(ds, ds_shared)
                T.gemm(ds_shared, k, dq, transpose_A=True, clear_accum=True)
                T.atomic_add(dQ[b, row : row + block_M, head, :], dq)
            T.copy(dk, dK[b, key : key + block_N, head, :])
            T.copy(dv, dV[b, key : key + block_N, head, :])

    return attention_backward


def problem(rng, batch, heads, tokens, dim, causal=False):
    inputs = normal(rng, 4, batch, tokens, heads, dim)
    q, k, v, d_out = map(by_head, inputs)
    p = np.exp(q @ k.mT * dim**-0.5) * (np.tri(tokens) if causal else 1)
    total = p.sum(3)
    p /= total[..., None]
    dp = d_out @ v.mT
    delta = (p * dp).sum(3)
    ds = p * (dp - delta[..., None]) * dim**-0.5
    saved = [x.astype(np.float32, order="C") for x in (np.log2(total), delta)]
    return Problem([*inputs, *saved], [by_head(x) for x in (ds @ k, ds.mT @ q, p.mT @ d_out)])


def flops(batch, heads, tokens, dim, causal=False):
    return 10 * batch * heads * tokens**2 * dim / (1 + causal)
