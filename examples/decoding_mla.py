"""Multi-head latent attention for one new token per sequence.

All heads share one cache. A position's `latent` vector is both its key and its value, and a short
`rope` vector adds a positional term to the score:

    Out = softmax((Q @ Cache.T + Q_rope @ Cache_rope.T) * scale) @ Cache

The heads form the rows of each product, and one tile of the cache feeds two products. A 64 x 512
result is too much for one warpgroup's registers, so two of them split its columns, and exchange
the weights through shared memory.

Sequence b sees its first `lengths[b]` positions, and an empty one gives zeros. The rest of the
cache must be finite, since it is multiplied by a weight of zero.
"""

import math

import numpy as np

import tilegen
import tilegen.language as T

LOWEST = -1e30
COLUMNS = T.GemmWarpPolicy.FullCol


@tilegen.jit(out_idx=[-1], pass_configs={"tl.enable_fast_math": True})
def decode_mla(
    batch, heads, capacity, scale, latent=512, rope=64,
    block_H=64, block_N=32, stages=2, dtype="float16",
):  # fmt: skip
    factor = scale * math.log2(math.e)

    @T.prim_func
    def latent_attention(
        Q: T.Tensor((batch, heads, latent), dtype),
        Q_rope: T.Tensor((batch, heads, rope), dtype),
        Cache: T.Tensor((batch, capacity, latent), dtype),
        Cache_rope: T.Tensor((batch, capacity, rope), dtype),
        lengths: T.Tensor((batch,), "int32"),
        Out: T.Tensor((batch, heads, latent), dtype),
    ):
        with T.Kernel(T.ceildiv(heads, block_H), batch, threads=256) as (bx, b):
            q = T.alloc_shared((block_H, latent), dtype)
            q_rope = T.alloc_shared((block_H, rope), dtype)
            cache = T.alloc_shared((block_N, latent), dtype)
            cache_rope = T.alloc_shared((block_N, rope), dtype)
            weights = T.alloc_shared((block_H, block_N), dtype)
            scores = T.alloc_fragment((block_H, block_N), "float32")
            out = T.alloc_fragment((block_H, latent), "float32")
            peak = T.alloc_fragment((block_H,), "float32")
            before = T.alloc_fragment((block_H,), "float32")
            total = T.alloc_fragment((block_H,), "float32")

            length = lengths[b]
            T.copy(Q[b, bx * block_H, 0], q)
            T.copy(Q_rope[b, bx * block_H, 0], q_rope)
            T.clear(out)
            T.clear(total)
            T.fill(peak, LOWEST)
            for step in T.Pipelined(T.ceildiv(length, block_N), num_stages=stages):
                T.copy(Cache[b, step * block_N, 0], cache)
                T.copy(Cache_rope[b, step * block_N, 0], cache_rope)
                T.gemm(q, cache, scores, transpose_B=True, clear_accum=True, policy=COLUMNS)
                T.gemm(q_rope, cache_rope, scores, transpose_B=True, policy=COLUMNS)
                for h, j in T.Parallel(block_H, block_N):
                    seen = step * block_N + j < length
                    scores[h, j] = T.if_then_else(seen, scores[h, j] * factor, -math.inf)
                T.copy(peak, before)
                T.reduce_max(scores, peak, dim=1, clear=False)
                for h, j in T.Parallel(block_H, block_N):
                    scores[h, j] = T.exp2(scores[h, j] - peak[h])
                T.copy(scores, weights)
                for h in T.Parallel(block_H):
                    total[h] *= T.exp2(before[h] - peak[h])
                T.reduce_sum(scores, total, dim=1, clear=False)
                for h, j in T.Parallel(block_H, latent):
                    out[h, j] *= T.exp2(before[h] - peak[h])
                T.gemm(weights, cache, out, policy=COLUMNS)

            for h, j in T.Parallel(block_H, latent):
                out[h, j] *= T.if_then_else(total[h] == 0, 0.0, 1 / total[h])
            T.copy(out, Out[b, bx * block_H, 0])

    return latent_attention


def reference(q, q_rope, cache, cache_rope, lengths, scale):
    queries = np.concatenate([q, q_rope], axis=2).astype(float)
    keys = np.concatenate([cache, cache_rope], axis=2).astype(float)
    seen = np.arange(cache.shape[1]) < lengths[:, None, None]
    weights = seen * np.exp(queries @ keys.mT * scale)
    return weights / np.maximum(weights.sum(axis=2, keepdims=True), 1e-300) @ cache.astype(float)


def main():
    rng = np.random.default_rng(0)
    shapes = (1, 16, 512), (1, 16, 64), (1, 80, 512), (1, 80, 64)
    tensors = [rng.standard_normal(shape).astype(np.float16) for shape in shapes]
    lengths, scale = np.array([70], np.int32), 576**-0.5
    out = decode_mla(1, 16, 80, scale)(*tensors, lengths)
    np.testing.assert_allclose(out, reference(*tensors, lengths, scale), atol=2e-3)
    print("Latent attention agrees with NumPy.")


if __name__ == "__main__":
    main()
