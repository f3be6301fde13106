"""Flash attention over sequences of different lengths, packed end to end with no padding.

Sequence s owns rows `q_starts[s]` to `q_starts[s + 1]` of Q, and likewise of K and V. The sizes
are dynamic, so one binary serves every batch. `attention.py` explains the algorithm; what is new
is that a tile which overhangs its sequence holds the next one's rows instead of zeros. Those must
be finite, since they are multiplied by a weight of zero.

The causal diagonal of each sequence ends at its bottom right, and a query that sees no key gives
zeros.
"""

import math

import numpy as np

import tilegen
import tilegen.language as T
from tilegen.runtime import default_target

LOWEST = -1e30
ROWS = T.GemmWarpPolicy.FullRow


@tilegen.jit(out_idx=[-1], pass_configs={"tl.enable_fast_math": True})
def attention_varlen(
    heads, kv_heads, dim, causal=False,
    block_M=None, block_N=None, stages=2, threads=None, dtype="float16",
):  # fmt: skip
    target = default_target()
    side = 128 if (target.has_wgmma or target.has_tcgen05) and dim <= 128 else 64
    block_M, block_N = block_M or side, block_N or side
    threads = threads or (256 if block_M >= 128 else 128)
    q_rows, kv_rows, edges = T.dynamic("q_rows"), T.dynamic("kv_rows"), T.dynamic("edges")
    scale = math.log2(math.e) / math.sqrt(dim)

    @T.prim_func
    def forward(
        Q: T.Tensor((q_rows, heads, dim), dtype),
        K: T.Tensor((kv_rows, kv_heads, dim), dtype),
        V: T.Tensor((kv_rows, kv_heads, dim), dtype),
        q_starts: T.Tensor((edges,), "int32"),
        kv_starts: T.Tensor((edges,), "int32"),
        most_queries: T.int32,
        Out: T.Tensor((q_rows, heads, dim), dtype),
    ):
        tiles = T.ceildiv(most_queries, block_M)
        with T.Kernel(tiles, heads, edges - 1, threads=threads) as (bx, head, s):
            q = T.alloc_shared((block_M, dim), dtype)
            k = T.alloc_shared((block_N, dim), dtype)
            v = T.alloc_shared((block_N, dim), dtype)
            scores = T.alloc_fragment((block_M, block_N), "float32")
            weights = T.alloc_fragment((block_M, block_N), dtype)
            out = T.alloc_fragment((block_M, dim), "float32")
            peak = T.alloc_fragment((block_M,), "float32")
            shrink = T.alloc_fragment((block_M,), "float32")
            total = T.alloc_fragment((block_M,), "float32")

            row, kv_head = q_starts[s] + bx * block_M, head // (heads // kv_heads)
            queries_left, keys = q_starts[s + 1] - row, kv_starts[s + 1] - kv_starts[s]
            end = T.min(keys, block_M + keys - queries_left) if causal else keys
            steps = T.if_then_else(queries_left > 0, T.ceildiv(end, block_N), 0)
            T.copy(Q[row : row + block_M, head, :], q)
            T.fill(peak, LOWEST)
            T.clear(total)
            T.clear(out)
            for step in T.Pipelined(steps, num_stages=stages):
                key = kv_starts[s] + step * block_N
                T.copy(K[key : key + block_N, kv_head, :], k)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True, policy=ROWS)
                for i, j in T.Parallel(block_M, block_N):
                    seen = step * block_N + j <= (i + keys - queries_left if causal else keys - 1)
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
                T.copy(V[key : key + block_N, kv_head, :], v)
                T.gemm(weights, v, out, policy=ROWS)

            for i, j in T.Parallel(block_M, dim):
                if i < queries_left:
                    Out[row + i, head, j] = T.if_then_else(total[i] == 0, 0.0, out[i, j] / total[i])

    return forward


def reference(q, k, v, q_starts, kv_starts, causal=False):
    k, v = (x.astype(float).repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    seen = np.zeros((len(q), len(k)), bool)
    for s in range(len(q_starts) - 1):
        own = seen[q_starts[s] : q_starts[s + 1], kv_starts[s] : kv_starts[s + 1]]
        own[...] = np.tri(*own.shape, own.shape[1] - own.shape[0]) if causal else True
    weights = seen * np.exp(np.einsum("ihd,jhd->hij", q.astype(float), k) / math.sqrt(q.shape[2]))
    weights /= np.maximum(weights.sum(axis=2, keepdims=True), 1e-300)
    return np.einsum("hij,jhd->ihd", weights, v)


def main():
    rng = np.random.default_rng(0)
    starts = np.array([0, 5, 5, 105], np.int32)
    q, k, v = rng.standard_normal((3, 105, 1, 64)).astype(np.float16)
    out = attention_varlen(1, 1, 64, causal=True)(q, k, v, starts, starts, 100)
    np.testing.assert_allclose(out, reference(q, k, v, starts, starts, causal=True), atol=4e-3)
    print("Variable-length attention agrees with NumPy.")


if __name__ == "__main__":
    main()
