"""Attention, forward, in two spellings. Tensors are [batch, position, head, dim].

`forward` is spelt as examples/attention.py is, and has these variants:

| Variant | What changes | `Extra` |
|---|---|---|
| cap | A score x becomes CAP * tanh(x / CAP) | |
| bias | A bias is added to each score | [head, query, key] |
| window | A query sees only the last `window` keys | |
| sinks | A head has one more score, which has no value | [head] |
| documents | A query sees only the keys of its own document | ids, [batch, position] |
| lazy | The sums are rescaled only if some row's maximum has grown by much | |
| lazy-rows | Each row decides that for itself | |
"""

import math

import numpy as np

import tilegen.language as T
from benchmarks.schedules.kernels import DTYPE, LOWEST, ROWS, Problem, by_head, normal

LOG2_E = math.log2(math.e)
CAP = 30.0
#: As in FlashAttention-4, rows keep a stale maximum until a weight would pass 2 ** SLACK.
SLACK = 8


def _extra(variant, batch, heads, tokens):
    """The shape and dtype of the variant's own tensor."""
    return {
        "bias": ((heads, tokens, tokens), DTYPE),
        "sinks": ((heads,), "float32"),
        "documents": ((batch, tokens), "int32"),
    }.get(variant, ((1,), "float32"))


def forward(
    batch, heads, tokens, dim, block_M, block_N, stages, threads,
    causal=False, variant=None, window=None,
):  # fmt: skip
    Heads = T.Tensor((batch, tokens, heads, dim), DTYPE)
    Own = T.Tensor(*_extra(variant, batch, heads, tokens))
    # What is left to multiply a score by, for an exponential of base 2.
    scale = LOG2_E * {"cap": CAP, "bias": 1}.get(variant, dim**-0.5)

    @T.prim_func
    def attention(Q: Heads, K: Heads, V: Heads, Extra: Own, Out: Heads):
        with T.Kernel(T.ceildiv(tokens, block_M), heads, batch, threads=threads) as (bx, head, b):
            q = T.alloc_shared((block_M, dim), DTYPE)
            k = T.alloc_shared((block_N, dim), DTYPE)
            v = T.alloc_shared((block_N, dim), DTYPE)
            scores = T.alloc_fragment((block_M, block_N), "float32")
            weights = T.alloc_fragment((block_M, block_N), DTYPE)
            out = T.alloc_fragment((block_M, dim), "float32")
            peak = T.alloc_fragment((block_M,), "float32")
            shrink = T.alloc_fragment((block_M,), "float32")
            total = T.alloc_fragment((block_M,), "float32")

            first = bx * block_M
            start = T.max(0, first - window + 1) // block_N if variant == "window" else 0
            end = T.min(tokens, first + block_M) if causal else tokens
            T.copy(Q[b, first : first + block_M, head, :], q)
            if variant == "documents":
                query_ids = T.alloc_fragment((block_M,), "int32")
                key_ids = T.alloc_fragment((block_N,), "int32")
                T.copy(Extra[b, first : first + block_M], query_ids)
            T.fill(peak, LOWEST)
            T.clear(total)
            T.clear(out)
            for step in T.Pipelined(start, T.ceildiv(end, block_N), num_stages=stages):
                key = step * block_N
                T.copy(K[b, key : key + block_N, head, :], k)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True, policy=ROWS)
                if variant == "cap":
                    for i, j in T.Parallel(block_M, block_N):
                        scores[i, j] = T.tanh(scores[i, j] * (dim**-0.5 / CAP))
                elif variant == "bias":
                    for i, j in T.Parallel(block_M, block_N):
                        scores[i, j] = scores[i, j] * dim**-0.5 + Extra[head, first + i, key + j]
                elif variant == "documents":
                    T.copy(Extra[b, key : key + block_N], key_ids)
                for i, j in T.Parallel(block_M, block_N):
                    seen = key + j <= (first + i if causal else tokens - 1)
                    if variant == "window":
                        seen = seen and key + j > first + i - window
                    elif variant == "documents":
                        seen = seen and query_ids[i] == key_ids[j]
                    scores[i, j] = T.if_then_else(seen, scores[i, j], -T.infinity("float32"))

                if variant == "lazy":
                    _rescale_if_grown(scores, peak, shrink, total, out, scale)
                elif variant == "lazy-rows":
                    T.reduce_max(scores, shrink, dim=1)
                    for i in T.Parallel(block_M):
                        grown = shrink[i]
                        if (grown - peak[i]) * scale > SLACK:
                            shrink[i] = T.exp2((peak[i] - grown) * scale)
                            total[i] *= shrink[i]
                            peak[i] = grown
                        else:
                            shrink[i] = 1.0
                else:
                    T.copy(peak, shrink)
                    T.reduce_max(scores, peak, dim=1, clear=False)
                    for i in T.Parallel(block_M):
                        shrink[i] = T.exp2((shrink[i] - peak[i]) * scale)
                        total[i] *= shrink[i]
                for i, j in T.Parallel(block_M, block_N):
                    scores[i, j] = T.exp2(scores[i, j] * scale - peak[i] * scale)
                T.reduce_sum(scores, total, dim=1, clear=False)
                T.copy(scores, weights)

                if variant != "lazy":
                    for i, j in T.Parallel(block_M, dim):
                        out[i, j] *= shrink[i]
                T.copy(V[b, key : key + block_N, head, :], v)
                T.gemm(weights, v, out, policy=ROWS)

            if variant == "sinks":
                for i in T.Parallel(block_M):
                    total[i] += T.exp2(Extra[head] * LOG2_E - peak[i] * scale)
            for i, j in T.Parallel(block_M, dim):
                out[i, j] *= 1 / total[i]
            T.copy(out, Out[b, first : first + block_M, head, :])

    return attention


@T.macro
def _rescale_if_grown(scores, peak, shrink, total, out, scale):
    rows, dim = out.shape
    grown = T.alloc_fragment((rows,), "float32")
    growth = T.alloc_fragment((rows,), "float32")
    most = T.alloc_fragment((1,), "float32")
    T.reduce_max(scores, grown, dim=1)
    for i in T.Parallel(rows):
        growth[i] = (grown[i] - peak[i]) * scale
    T.reduce_max(growth, most, dim=0)
    if most[0] > SLACK:
        for i in T.Parallel(rows):
            shrink[i] = T.exp2(-T.max(growth[i], 0.0))
            total[i] *= shrink[i]
            peak[i] = T.max(peak[i], grown[i])
        for i, j in T.Parallel(rows, dim):
            out[i, j] *= shrink[i]


def forward_mask_first(batch, heads, tokens, dim, block_M, block_N, stages, threads, causal=False):
    """As TileLang's authors spell it: the product is added to the mask, each step of the softmax
    is a loop of its own, and the result leaves through a shared tile."""
    Heads = T.Tensor((batch, tokens, heads, dim), DTYPE)
    Unused = T.Tensor(*_extra(None, batch, heads, tokens))
    scale = LOG2_E * dim**-0.5

    @T.prim_func
    def attention(Q: Heads, K: Heads, V: Heads, Extra: Unused, Out: Heads):
        with T.Kernel(T.ceildiv(tokens, block_M), heads, batch, threads=threads) as (bx, head, b):
            q = T.alloc_shared((block_M, dim), DTYPE)
            k = T.alloc_shared((block_N, dim), DTYPE)
            v = T.alloc_shared((block_N, dim), DTYPE)
            staged = T.alloc_shared((block_M, dim), DTYPE)
            scores = T.alloc_fragment((block_M, block_N), "float32")
            weights = T.alloc_fragment((block_M, block_N), DTYPE)
            out = T.alloc_fragment((block_M, dim), "float32")
            scores_max, scores_max_prev, scores_scale, scores_sum, logsum = (
                T.alloc_fragment((block_M,), "float32") for _ in range(5)
            )

            first, hidden = bx * block_M, -T.infinity("float32")
            end = T.min(tokens, first + block_M) if causal else tokens
            T.copy(Q[b, first : first + block_M, head, :], q)
            T.fill(out, 0)
            T.fill(logsum, 0)
            T.fill(scores_max, hidden)
            for step in T.Pipelined(T.ceildiv(end, block_N), num_stages=stages):
                key = step * block_N
                T.copy(K[b, key : key + block_N, head, :], k)
                for i, j in T.Parallel(block_M, block_N):
                    seen = first + i >= key + j if causal else key + j < tokens
                    scores[i, j] = T.if_then_else(seen, 0, hidden)
                T.gemm(q, k, scores, transpose_B=True, policy=ROWS)

                T.copy(scores_max, scores_max_prev)
                T.fill(scores_max, hidden)
                T.reduce_max(scores, scores_max, dim=1, clear=False)
                for i in T.Parallel(block_M):
                    scores_max[i] = T.max(scores_max[i], scores_max_prev[i])
                for i in T.Parallel(block_M):
                    scores_scale[i] = T.exp2(scores_max_prev[i] * scale - scores_max[i] * scale)
                for i, j in T.Parallel(block_M, block_N):
                    scores[i, j] = T.exp2(scores[i, j] * scale - scores_max[i] * scale)
                T.reduce_sum(scores, scores_sum, dim=1)
                for i in T.Parallel(block_M):
                    logsum[i] = logsum[i] * scores_scale[i] + scores_sum[i]
                T.copy(scores, weights)

                for i, j in T.Parallel(block_M, dim):
                    out[i, j] *= scores_scale[i]
                T.copy(V[b, key : key + block_N, head, :], v)
                T.gemm(weights, v, out, policy=ROWS)

            for i, j in T.Parallel(block_M, dim):
                out[i, j] /= logsum[i]
            T.copy(out, staged)
            T.copy(staged, Out[b, first : first + block_M, head, :])

    return attention


def problem(rng, batch, heads, tokens, dim, causal=False, variant=None, window=None):
    q, k, v = normal(rng, 3, batch, tokens, heads, dim)
    shape, dtype = _extra(variant, batch, heads, tokens)
    extra = normal(rng, *shape, scale=2, dtype=dtype)
    if variant in ("lazy", "lazy-rows", "cap"):
        k[:, tokens // 2] *= 8  # One late trip must rescale, and some scores must meet the cap.
    scores = by_head(q) @ by_head(k).mT * dim**-0.5
    seen = np.tri(tokens, dtype=bool) | (not causal)
    if variant == "cap":
        scores = CAP * np.tanh(scores / CAP)
    elif variant == "bias":
        scores += extra
    elif variant == "window":
        seen &= ~np.tri(tokens, k=-window, dtype=bool)
    elif variant == "documents":
        extra = np.sort(rng.integers(3, size=shape, dtype=dtype))
        seen = seen & (extra[:, None, :, None] == extra[:, None, None, :])
    weights = seen * np.exp(scores)
    total = weights.sum(3, keepdims=True)
    if variant == "sinks":
        total += np.exp(extra)[:, None, None]
    return Problem([q, k, v, extra], [by_head(weights / total @ by_head(v))])


def flops(batch, heads, tokens, dim, causal=False, variant=None, window=None):
    """A causal mask counts half. Documents count as one, since the loop skips no tile for them."""
    pairs = tokens * window - window**2 / 2 if variant == "window" else tokens**2 / (1 + causal)
    return 4 * batch * heads * pairs * dim
