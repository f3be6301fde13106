"""Attention for one new token per sequence, with the keys split among blocks (flash decoding).

A single query gives too few blocks to fill a GPU, so each of `splits` blocks attends to its own
run of the cache and a second launch merges their results. The query heads that share a key head
form the rows of one product, which is why Q is [batch, kv_heads, group, dim].

Sequence b sees its first `lengths[b]` keys, and an empty one gives zeros. The rest of the cache
must be finite, since it is multiplied by a weight of zero.
"""

import math

import numpy as np

import tilegen
import tilegen.language as T

LOWEST = -1e30


@tilegen.jit(out_idx=[-1], pass_configs={"tl.enable_fast_math": True})
def decode(batch, kv_heads, group, capacity, dim, splits, block_N=64, stages=2, dtype="float16"):
    rows = 16 * math.ceil(group / 16)  # The least that a tensor core takes.
    scale = math.log2(math.e) / math.sqrt(dim)

    @T.prim_func
    def split_and_merge(
        Q: T.Tensor((batch, kv_heads, group, dim), dtype),
        K: T.Tensor((batch, capacity, kv_heads, dim), dtype),
        V: T.Tensor((batch, capacity, kv_heads, dim), dtype),
        lengths: T.Tensor((batch,), "int32"),
        Out: T.Tensor((batch, kv_heads, group, dim), dtype),
    ):
        Partial = T.alloc_global((batch, kv_heads, splits, group, dim), "float32")
        Peak = T.alloc_global((batch, kv_heads, splits, group), "float32")
        Total = T.alloc_global((batch, kv_heads, splits, group), "float32")

        with T.Kernel(splits, kv_heads, batch) as (split, head, b):
            q = T.alloc_shared((rows, dim), dtype)
            k = T.alloc_shared((block_N, dim), dtype)
            v = T.alloc_shared((block_N, dim), dtype)
            weights = T.alloc_shared((rows, block_N), dtype)
            scores = T.alloc_fragment((rows, block_N), "float32")
            out = T.alloc_fragment((rows, dim), "float32")
            peak = T.alloc_fragment((rows,), "float32")
            shrink = T.alloc_fragment((rows,), "float32")
            total = T.alloc_fragment((rows,), "float32")

            length = lengths[b]
            steps = T.ceildiv(length, block_N)
            start, stop = steps * split // splits, steps * (split + 1) // splits
            T.copy(Q[b, head, 0, 0], q)
            T.fill(peak, LOWEST)
            T.clear(total)
            T.clear(out)
            for step in T.Pipelined(start, stop, num_stages=stages):
                T.copy(K[b, step * block_N : (step + 1) * block_N, head, :], k)
                T.copy(V[b, step * block_N : (step + 1) * block_N, head, :], v)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(rows, block_N):
                    seen = step * block_N + j < length
                    scores[i, j] = T.if_then_else(seen, scores[i, j] * scale, -math.inf)
                T.copy(peak, shrink)
                T.reduce_max(scores, peak, dim=1, clear=False)
                for i, j in T.Parallel(rows, block_N):
                    scores[i, j] = T.exp2(scores[i, j] - peak[i])
                for i in T.Parallel(rows):
                    shrink[i] = T.exp2(shrink[i] - peak[i])
                    total[i] *= shrink[i]
                T.reduce_sum(scores, total, dim=1, clear=False)
                for i, j in T.Parallel(rows, dim):
                    out[i, j] *= shrink[i]
                # Each warp holds some columns of the weights, and needs them all.
                T.copy(scores, weights)
                T.gemm(weights, v, out)
            T.copy(out, Partial[b, head, split, 0, 0])
            T.copy(peak, Peak[b, head, split, 0])
            T.copy(total, Total[b, head, split, 0])

        with T.Kernel(group, kv_heads, batch) as (row, head, b):
            for j in T.Parallel(dim):
                highest = T.alloc_var("float32", init=LOWEST)
                above = T.alloc_var("float32", init=0)
                below = T.alloc_var("float32", init=0)
                for split in T.serial(splits):
                    highest = T.max(highest, Peak[b, head, split, row])
                for split in T.serial(splits):
                    share = T.exp2(Peak[b, head, split, row] - highest)
                    above += share * Partial[b, head, split, row, j]
                    below += share * Total[b, head, split, row]
                Out[b, head, row, j] = T.if_then_else(below == 0, 0.0, above / below)

    return split_and_merge


def reference(q, k, v, lengths):
    out = np.zeros(q.shape)
    for b, length in enumerate(lengths):
        keys, values = (x[b, :length].astype(float).swapaxes(0, 1) for x in (k, v))
        weights = np.exp(q[b].astype(float) @ keys.mT / math.sqrt(q.shape[3]))
        out[b] = weights / weights.sum(axis=2, keepdims=True) @ values
    return out


def main():
    rng = np.random.default_rng(0)
    lengths = np.array([300, 17], np.int32)
    q = rng.standard_normal((2, 1, 8, 128)).astype(np.float16)
    k, v = rng.standard_normal((2, 2, 300, 1, 128)).astype(np.float16)
    out = decode(2, 1, 8, 300, 128, splits=2)(q, k, v, lengths)
    np.testing.assert_allclose(out, reference(q, k, v, lengths), atol=2e-3)
    print("Split decoding agrees with NumPy.")


if __name__ == "__main__":
    main()
