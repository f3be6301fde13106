"""Multi-head latent attention for one new token of each sequence: keys of 576, values of 512.

The heads are the rows of each product, and one tile of the cache is both keys and values.
"""

import math

import numpy as np

import tilegen.language as T
from benchmarks.schedules.kernels import COLUMNS, DTYPE, LOWEST, Problem, normal

LATENT, ROPE = 512, 64
SCALE = (LATENT + ROPE) ** -0.5


def decode(batch, heads, tokens, block_M, block_N, stages, threads, dtype=DTYPE):
    scale = SCALE * math.log2(math.e)

    @T.prim_func
    def latent_attention(
        Q: T.Tensor((batch, heads, LATENT), dtype),
        Q_rope: T.Tensor((batch, heads, ROPE), dtype),
        Cache: T.Tensor((batch, tokens, LATENT), dtype),
        Cache_rope: T.Tensor((batch, tokens, ROPE), dtype),
        Out: T.Tensor((batch, heads, LATENT), dtype),
    ):
        with T.Kernel(T.ceildiv(heads, block_M), batch, threads=threads) as (bx, b):
            q = T.alloc_shared((block_M, LATENT), dtype)
            q_rope = T.alloc_shared((block_M, ROPE), dtype)
            cache = T.alloc_shared((block_N, LATENT), dtype)
            cache_rope = T.alloc_shared((block_N, ROPE), dtype)
            weights = T.alloc_shared((block_M, block_N), dtype)
            scores = T.alloc_fragment((block_M, block_N), "float32")
            out = T.alloc_fragment((block_M, LATENT), "float32")
            peak = T.alloc_fragment((block_M,), "float32")
            shrink = T.alloc_fragment((block_M,), "float32")
            total = T.alloc_fragment((block_M,), "float32")

            T.copy(Q[b, bx * block_M, 0], q)
            T.copy(Q_rope[b, bx * block_M, 0], q_rope)
            T.fill(peak, LOWEST)
            T.clear(total)
            T.clear(out)
            for step in T.Pipelined(T.ceildiv(tokens, block_N), num_stages=stages):
                T.copy(Cache[b, step * block_N, 0], cache)
                T.copy(Cache_rope[b, step * block_N, 0], cache_rope)
                T.gemm(q, cache, scores, transpose_B=True, clear_accum=True, policy=COLUMNS)
                T.gemm(q_rope, cache_rope, scores, transpose_B=True, policy=COLUMNS)
                for i, j in T.Parallel(block_M, block_N):
                    seen = step * block_N + j < tokens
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

                for i, j in T.Parallel(block_M, LATENT):
                    out[i, j] *= shrink[i]
                T.gemm(weights, cache, out, policy=COLUMNS)

            for i, j in T.Parallel(block_M, LATENT):
                out[i, j] *= 1 / total[i]
            T.copy(out, Out[b, bx * block_M, 0])

    return latent_attention


def problem(rng, batch, heads, tokens):
    inputs = [normal(rng, batch, rows, dim) for rows in (heads, tokens) for dim in (LATENT, ROPE)]
    q, q_rope, cache, cache_rope = (x.astype(float) for x in inputs)
    weights = np.exp((q @ cache.mT + q_rope @ cache_rope.mT) * SCALE)
    return Problem(inputs, [weights / weights.sum(2, keepdims=True) @ cache])


def flops(batch, heads, tokens):
    return 2 * batch * heads * tokens * (2 * LATENT + ROPE)
