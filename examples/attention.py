"""Flash attention, forward: softmax(Q @ K.T / sqrt(dim)) @ V, without ever storing the scores.

A block owns a tile of queries and walks over the keys. For each query it keeps the largest score
so far, the sum of the weights and the weighted sum of values, and rescales both sums when the
largest score grows.

Tensors are [batch, position, head, dim]. With fewer `kv_heads` than `heads`, neighbouring query
heads share their keys and values (grouped-query attention).

The causal diagonal ends at the bottom right: query i sees key j if j <= i + keys - queries. A query
that sees no key gives zeros. The second result, each query's log of the sum of exp(score), is what
the backward pass needs.
"""

import math

import numpy as np

import tilegen
import tilegen.language as T
from tilegen.runtime import default_target

#: The running maximum starts finite, so that a masked row never gives inf - inf.
LOWEST = -1e30
ROWS = T.GemmWarpPolicy.FullRow


@tilegen.jit(out_idx=[-2, -1], pass_configs={"tl.enable_fast_math": True})
def attention(
    batch, heads, kv_heads, queries, keys, dim, causal=False,
    block_M=128, block_N=None, stages=2, threads=256, dtype="float16",
):  # fmt: skip
    target = default_target()
    widest = 128 if target.has_wgmma or target.has_tcgen05 else 64
    block_N = block_N or (widest if dim <= 128 else widest // 2)
    scale = math.log2(math.e) / math.sqrt(dim)  # The hardware's exponential has base 2.

    @T.prim_func
    def forward(
        Q: T.Tensor((batch, queries, heads, dim), dtype),
        K: T.Tensor((batch, keys, kv_heads, dim), dtype),
        V: T.Tensor((batch, keys, kv_heads, dim), dtype),
        Out: T.Tensor((batch, queries, heads, dim), dtype),
        LogSum: T.Tensor((batch, heads, queries), "float32"),
    ):
        with T.Kernel(T.ceildiv(queries, block_M), heads, batch, threads=threads) as (bx, head, b):
            q = T.alloc_shared((block_M, dim), dtype)
            k = T.alloc_shared((block_N, dim), dtype)
            v = T.alloc_shared((block_N, dim), dtype)
            scores = T.alloc_fragment((block_M, block_N), "float32")
            weights = T.alloc_fragment((block_M, block_N), dtype)
            out = T.alloc_fragment((block_M, dim), "float32")
            peak = T.alloc_fragment((block_M,), "float32")
            shrink = T.alloc_fragment((block_M,), "float32")
            total = T.alloc_fragment((block_M,), "float32")

            first, kv_head = bx * block_M, head // (heads // kv_heads)
            end = T.min(keys, first + block_M + keys - queries) if causal else keys
            T.copy(Q[b, first : first + block_M, head, :], q)
            T.fill(peak, LOWEST)
            T.clear(total)
            T.clear(out)
            for step in T.Pipelined(T.ceildiv(end, block_N), num_stages=stages):
                T.copy(K[b, step * block_N : (step + 1) * block_N, kv_head, :], k)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True, policy=ROWS)
                # Keys past the end read as zeros, and a score of zero still has weight.
                for i, j in T.Parallel(block_M, block_N):
                    last = first + i + keys - queries if causal else keys - 1
                    seen = step * block_N + j <= last
                    scores[i, j] = T.if_then_else(seen, scores[i, j], -T.infinity("float32"))

                T.copy(peak, shrink)
                T.reduce_max(scores, peak, dim=1, clear=False)
                for i in T.Parallel(block_M):
                    shrink[i] = T.exp2((shrink[i] - peak[i]) * scale)
                    total[i] *= shrink[i]
                for i, j in T.Parallel(block_M, block_N):
                    scores[i, j] = T.exp2(scores[i, j] * scale - peak[i] * scale)
                T.reduce_sum(scores, total, dim=1, clear=False)
                T.copy(scores, weights)

                for i, j in T.Parallel(block_M, dim):
                    out[i, j] *= shrink[i]
                T.copy(V[b, step * block_N : (step + 1) * block_N, kv_head, :], v)
                T.gemm(weights, v, out, policy=ROWS)

            for i in T.Parallel(block_M):
                shrink[i] = T.if_then_else(total[i] == 0, 0.0, 1 / total[i])
            for i, j in T.Parallel(block_M, dim):
                out[i, j] *= shrink[i]
            T.copy(out, Out[b, first : first + block_M, head, :])
            for i in T.Parallel(block_M):
                LogSum[b, head, first + i] = peak[i] * dim**-0.5 + T.log(total[i])

    return forward


def reference(q, k, v, causal=False):
    k, v = (x.astype(float).repeat(q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = np.einsum("bihd,bjhd->bhij", q.astype(float), k) / math.sqrt(q.shape[3])
    if causal:
        queries, keys = scores.shape[2:]
        scores = np.where(np.tri(queries, keys, keys - queries), scores, -np.inf)
    log_sum = np.logaddexp.reduce(scores, axis=3)
    weights = np.exp(scores - np.maximum(log_sum, LOWEST)[..., None])
    return np.einsum("bhij,bjhd->bihd", weights, v), log_sum


def main():
    rng = np.random.default_rng(0)
    q = rng.standard_normal((1, 150, 2, 64)).astype(np.float16)
    k, v = rng.standard_normal((2, 1, 200, 1, 64)).astype(np.float16)
    results = attention(1, 2, 1, 150, 200, 64, causal=True)(q, k, v)
    for result, expected in zip(results, reference(q, k, v, causal=True), strict=True):
        np.testing.assert_allclose(result, expected, atol=2e-3)
    print("Attention agrees with NumPy.")


if __name__ == "__main__":
    main()
