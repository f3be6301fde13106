"""Flash attention on Blackwell, scheduled by hand after the FlashAttention-4 paper.

A tile's exponentials take as long as its two products, so a block owns two tiles of queries: while
a warpgroup does the softmax of one, the tensor cores work on the other. Scores and outputs live in
tensor memory, and the weights overwrite the scores that they come from.

    warps 0-3, 4-7   softmax of each tile; a thread owns a row, so nothing crosses lanes
    warps 8-11       rescale an output when a row's maximum has grown
    warp 12, 13      load by TMA; issue the MMAs

MMAs finish in order, so a tile's next scores also say that its last weights have been used.
Tensors are [batch, position, head, dim].
"""

import math

import numpy as np

import tilegen
import tilegen.language as T

#: Queries in a tile, and keys.
TILE = 128
#: A row keeps a stale maximum until its weights would pass 2 ** SLACK, so rescaling is rare.
SLACK = 8
LOWEST = -1e30
#: The mbarriers order everything, and a thread touches only its own row of tensor memory.
CONFIGS = {"tl.enable_fast_math": True, "tl.disable_thread_storage_sync": True}


class Block:
    """What a block's roles share. Lists and pairs of barriers have an entry for each query tile."""

    def __init__(self, dim, stages, dtype):
        self.stages = stages
        self.q = [T.alloc_shared((TILE, dim), dtype) for _ in "01"]
        self.k, self.v = (T.alloc_shared((stages, TILE, dim), dtype) for _ in "kv")
        self.factors = [T.alloc_shared((TILE,), "float32") for _ in "01"]
        #: The latest step in which some row took a new maximum. In step 0 they all do.
        self.last_growth = T.alloc_shared((2,), "int32")
        self.scores = [T.alloc_tmem((TILE, TILE), "float32") for _ in "01"]
        self.weights = [T.view(each, (TILE, 2 * TILE), dtype)[:, :TILE] for each in self.scores]
        self.out = [T.alloc_tmem((TILE, dim), "float32") for _ in "01"]
        self.k_full, self.v_full = (T.alloc_barrier([32] * stages) for _ in "kv")
        self.k_free, self.v_free = (T.alloc_barrier([1] * stages) for _ in "kv")
        #: The scores are there; the factors are; the weights are, and the output is rescaled.
        self.scored, self.measured, self.weighed = (
            T.alloc_barrier([count] * 2) for count in (1, TILE, 2 * TILE)
        )


@T.macro
def load(s, rows, ring, full, free, step):
    lap, slot = divmod(step, s.stages)
    T.mbarrier_wait_parity(free[slot], (lap + 1) % 2)
    T.tma_copy(rows, ring[slot, :, :], barrier=full[slot])
    T.mbarrier_arrive(full[slot])


@T.macro
def issue_qk(s, t, step):
    lap, slot = divmod(step, s.stages)
    if t == 0:
        T.mbarrier_wait_parity(s.k_full[slot], lap % 2)
    keys = s.k[slot, :, :]
    T.tcgen05_gemm(s.q[t], keys, s.scores[t], transpose_B=True, clear_accum=True, mbar=s.scored[t])
    if t == 1:
        T.tcgen05_mma_arrive(s.k_free[slot])


@T.macro
def issue(s, steps):
    for t in (0, 1):
        issue_qk(s, t, 0)
    for step in T.serial(steps):
        lap, slot = divmod(step, s.stages)
        T.mbarrier_wait_parity(s.v_full[slot], lap % 2)
        for t in (0, 1):
            T.mbarrier_wait_parity(s.weighed[t], step % 2)
            values, used = s.v[slot, :, :], s.v_free[slot] if t == 1 else None
            T.tcgen05_gemm(s.weights[t], values, s.out[t], clear_accum=step == 0, mbar=used)
            if step + 1 < steps:
                issue_qk(s, t, step + 1)
            else:
                T.tcgen05_mma_arrive(s.scored[t])


@T.macro
def scale_rows(source, factors, target):
    """target = source * factors[row], in strips that need few registers."""
    strip = T.alloc_fragment((TILE, 32), "float32")
    for column in T.serial(0, source.shape[1], 32):
        T.copy(source[:, column : column + 32], strip)
        for i, j in T.Parallel(TILE, 32):
            strip[i, j] *= factors[i]
        T.copy(strip, target[:, column : column + 32])


@T.macro
def softmax(s, t, steps, scale, last, causal, result):
    """The tile's first row sees the keys up to `last`; if `causal`, each later row one more."""
    T.set_max_nreg(200, True)
    scores = T.alloc_fragment((TILE, TILE), "float32")
    peak, grown, total = (T.alloc_fragment((TILE,), "float32") for _ in range(3))
    T.fill(peak, LOWEST)
    T.clear(total)
    for step in T.serial(steps):
        T.mbarrier_wait_parity(s.scored[t], step % 2)
        T.copy(s.scores[t], scores)
        if last < (step + 1) * TILE - 1:
            for i, j in T.Parallel(TILE, TILE):
                seen = j <= last - step * TILE + (i if causal else 0)
                scores[i, j] = T.if_then_else(seen, scores[i, j], -T.infinity("float32"))
        T.reduce_max(scores, grown, dim=1)
        for i in T.Parallel(TILE):
            new = T.if_then_else(grown[i] * scale > peak[i] + SLACK, grown[i] * scale, peak[i])
            factor = T.exp2(peak[i] - new)
            if factor < 1:
                s.last_growth[t] = step
            s.factors[t][i], total[i], peak[i] = factor, total[i] * factor, new
        T.mbarrier_arrive(s.measured[t])
        for i, j in T.Parallel(TILE, TILE):
            scores[i, j] = T.exp2(scores[i, j] * scale - peak[i])
        T.copy(scores, s.weights[t])
        T.mbarrier_arrive(s.weighed[t])
        T.reduce_sum(scores, total, dim=1, clear=False)

    for i in T.Parallel(TILE):
        total[i] = 1 / total[i]
    T.mbarrier_wait_parity(s.scored[t], steps % 2)
    scale_rows(s.out[t], total, s.q[t])  # The queries are no longer needed.
    T.fence_proxy_async()
    T.sync_threads()
    T.copy(s.q[t], result)


@T.macro
def rescale(s, steps):
    T.set_max_nreg(64, False)
    for step in T.serial(steps):
        for t in (0, 1):
            T.mbarrier_wait_parity(s.measured[t], step % 2)
            if step > 0 and s.last_growth[t] == step:
                scale_rows(s.out[t], s.factors[t], s.out[t])
            T.mbarrier_arrive(s.weighed[t])


@tilegen.jit(out_idx=[-1], target="sm_100a", pass_configs=CONFIGS)
def attention(batch, heads, tokens, dim, causal=False, stages=2, dtype="float16"):
    scale, blocks = math.log2(math.e) / math.sqrt(dim), T.ceildiv(tokens, 2 * TILE)
    Heads = T.Tensor((batch, tokens, heads, dim), dtype)

    @T.prim_func
    def forward(Q: Heads, K: Heads, V: Heads, Out: Heads):
        with T.Kernel(blocks, heads, batch, threads=512) as (bx, head, b):
            s, warp = Block(dim, stages, dtype), T.get_thread_binding() // 32
            first = (blocks - 1 - bx) * 2 * TILE  # Under a causal mask the longest go first.
            steps = T.ceildiv(T.min(first + 2 * TILE, tokens) if causal else tokens, TILE)
            starts = [first, first + TILE]
            lasts = starts if causal else [tokens - 1] * 2

            def rows(tensor, start):
                return tensor[b, start : start + TILE, head, :]

            if warp < 4:
                softmax(s, 0, steps, scale, lasts[0], causal, rows(Out, starts[0]))
            elif warp < 8:
                softmax(s, 1, steps, scale, lasts[1], causal, rows(Out, starts[1]))
            elif warp < 12:
                rescale(s, steps)
            else:
                T.set_max_nreg(48, False)
                if warp == 12:
                    for t in (0, 1):  # The queries arrive with the first keys.
                        T.tma_copy(rows(Q, starts[t]), s.q[t], barrier=s.k_full[0])
                    for step in T.serial(steps):
                        load(s, rows(K, step * TILE), s.k, s.k_full, s.k_free, step)
                        load(s, rows(V, step * TILE), s.v, s.v_full, s.v_free, step)
                elif warp == 13:
                    issue(s, steps)

    return forward


def reference(q, k, v, causal=False):
    scores = np.einsum("bihd,bjhd->bhij", q.astype(float), k.astype(float)) / math.sqrt(q.shape[3])
    scores = np.where(np.tri(q.shape[1]) if causal else True, scores, -np.inf)
    weights = np.exp(scores - scores.max(3, keepdims=True))
    return np.einsum("bhij,bjhd->bihd", weights / weights.sum(3, keepdims=True), v.astype(float))


def main():
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 300, 1, 64)).astype(np.float16)
    out = attention(1, 1, 300, 64, causal=True)(q, k, v)
    np.testing.assert_allclose(out, reference(q, k, v, causal=True), atol=2e-3)
    print("The hand-scheduled Blackwell attention agrees with NumPy.")


if __name__ == "__main__":
    main()
