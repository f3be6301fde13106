"""Flash attention, backward: the gradients of Q, K and V, from the results of `attention.py`.

With P the attention weights and D = rowsum(dOut * Out),

    dV = P.T @ dOut     dS = P * (dOut @ V.T - D) / sqrt(dim)     dK = dS.T @ Q     dQ = dS @ K

A block owns a tile of keys and walks over the queries of every head that shares them, rebuilding
P from the saved LogSum. It works on P.T and dS.T, so that both feed the next product straight from
registers. dQ gathers terms from many blocks: it is float32, and is added to atomically.

The causal diagonal ends at the bottom right, and a query that sees no key has no gradient.
"""

import math

import numpy as np

import tilegen
import tilegen.language as T
from tilegen.runtime import default_target

ROWS = T.GemmWarpPolicy.FullRow


@tilegen.jit(out_idx=[-3, -2, -1], pass_configs={"tl.enable_fast_math": True})
def attention_backward(
    batch, heads, kv_heads, queries, keys, dim, causal=False,
    block_M=None, block_N=128, stages=2, threads=256, dtype="float16",
):  # fmt: skip
    # wgmma and tcgen05 need 64 rows, and mma.sync needs registers for its operands.
    target = default_target()
    widest = 128 if target.has_wgmma or target.has_tcgen05 else 64
    block_M = block_M or (64 if dim <= widest else 32)
    q_shape, kv_shape = (batch, queries, heads, dim), (batch, keys, kv_heads, dim)
    group, scale = heads // kv_heads, dim**-0.5

    @T.prim_func
    def backward(
        Q: T.Tensor(q_shape, dtype),
        K: T.Tensor(kv_shape, dtype),
        V: T.Tensor(kv_shape, dtype),
        Out: T.Tensor(q_shape, dtype),
        LogSum: T.Tensor((batch, heads, queries), "float32"),
        dOut: T.Tensor(q_shape, dtype),
        dQ: T.Tensor(q_shape, "float32"),
        dK: T.Tensor(kv_shape, dtype),
        dV: T.Tensor(kv_shape, dtype),
    ):
        D = T.alloc_global((batch, heads, queries), "float32")

        with T.Kernel(T.ceildiv(queries, 32), heads, batch) as (bx, head, b):
            terms = T.alloc_fragment((32, dim), "float32")
            sums = T.alloc_fragment((32,), "float32")
            for i, j in T.Parallel(32, dim):
                row = bx * 32 + i
                terms[i, j] = T.cast(Out[b, row, head, j], "float32") * dOut[b, row, head, j]
                dQ[b, row, head, j] = 0
            T.reduce_sum(terms, sums, dim=1)
            T.copy(sums, D[b, head, bx * 32])

        with T.Kernel(T.ceildiv(keys, block_N), kv_heads, batch, threads=threads) as (bx, kv, b):
            k = T.alloc_shared((block_N, dim), dtype)
            v = T.alloc_shared((block_N, dim), dtype)
            q = T.alloc_shared((block_M, dim), dtype)
            d_out = T.alloc_shared((block_M, dim), dtype)
            ds_shared = T.alloc_shared((block_N, block_M), dtype)
            p = T.alloc_fragment((block_N, block_M), "float32")
            dp = T.alloc_fragment((block_N, block_M), "float32")
            p_narrow = T.alloc_fragment((block_N, block_M), dtype)
            ds = T.alloc_fragment((block_N, block_M), dtype)
            dq = T.alloc_fragment((block_M, dim), "float32")
            dk = T.alloc_fragment((block_N, dim), "float32")
            dv = T.alloc_fragment((block_N, dim), "float32")

            key = bx * block_N
            start = T.max(0, key + queries - keys) // block_M if causal else 0
            T.copy(K[b, key : key + block_N, kv, :], k)
            T.copy(V[b, key : key + block_N, kv, :], v)
            T.clear(dk)
            T.clear(dv)
            for head in T.serial(kv * group, (kv + 1) * group):
                for step in T.Pipelined(start, T.ceildiv(queries, block_M), num_stages=stages):
                    row = step * block_M
                    T.copy(Q[b, row : row + block_M, head, :], q)
                    T.copy(dOut[b, row : row + block_M, head, :], d_out)

                    T.gemm(k, q, p, transpose_B=True, clear_accum=True, policy=ROWS)
                    for j, i in T.Parallel(block_N, block_M):
                        seen = key + j <= (row + i + keys - queries if causal else keys - 1)
                        weight = T.exp(p[j, i] * scale - LogSum[b, head, row + i])
                        p[j, i] = T.if_then_else(seen, weight, 0.0)
                    T.copy(p, p_narrow)
                    T.gemm(p_narrow, d_out, dv, policy=ROWS)

                    T.gemm(v, d_out, dp, transpose_B=True, clear_accum=True, policy=ROWS)
                    for j, i in T.Parallel(block_N, block_M):
                        ds[j, i] = p[j, i] * (dp[j, i] - D[b, head, row + i]) * scale
                    T.gemm(ds, q, dk, policy=ROWS)

                    T.copy(ds, ds_shared)
                    T.gemm(ds_shared, k, dq, transpose_A=True, clear_accum=True)
                    T.atomic_add(dQ[b, row : row + block_M, head, :], dq)
            T.copy(dk, dK[b, key : key + block_N, kv, :])
            T.copy(dv, dV[b, key : key + block_N, kv, :])

    return backward


def reference(q, k, v, d_out, causal=False):
    """The forward pass's Out and LogSum, then dQ, dK and dV."""
    group, scale = q.shape[2] // k.shape[2], 1 / math.sqrt(q.shape[3])
    q, d_out = (x.astype(float).swapaxes(1, 2) for x in (q, d_out))
    k, v = (x.astype(float).swapaxes(1, 2).repeat(group, axis=1) for x in (k, v))
    p = np.exp(q @ k.mT * scale)
    if causal:
        p = np.tril(p, k.shape[2] - q.shape[2])
    total = p.sum(axis=3, keepdims=True)
    p /= np.maximum(total, 1e-300)
    dp = d_out @ v.mT
    ds = p * (dp - (p * dp).sum(axis=3, keepdims=True)) * scale
    dk, dv = (x.reshape(len(x), -1, group, *x.shape[2:]).sum(2) for x in (ds.mT @ q, p.mT @ d_out))
    out, dq, dk, dv = (x.swapaxes(1, 2) for x in (p @ v, ds @ k, dk, dv))
    with np.errstate(divide="ignore"):
        return out, np.log(total[..., 0]), dq, dk, dv


def main():
    q, k, v, d_out = np.random.default_rng(0).standard_normal((4, 1, 150, 1, 64)).astype(np.float16)
    out, log_sum, *expected = reference(q, k, v, d_out, causal=True)
    saved = out.astype(np.float16, order="C"), log_sum.astype(np.float32, order="C")
    gradients = attention_backward(1, 1, 1, 150, 150, 64, causal=True)(q, k, v, *saved, d_out)
    for gradient, exact in zip(gradients, expected, strict=True):
        np.testing.assert_allclose(gradient, exact, atol=4e-3)
    print("The gradients of attention agree with NumPy.")


if __name__ == "__main__":
    main()
