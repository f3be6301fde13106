"""The forward pass's main loop: two products and an online softmax for each tile of keys."""

from __future__ import annotations

import math
from typing import no_type_check

import tilegen.language as T
from tilegen.ops.flash.formula import Formula, Step
from tilegen.ops.flash.loads import head_scale, load_cache
from tilegen.ops.flash.problem import LOWEST, ROWS, Problem

LOG2_E = math.log2(math.e)
_UNCHANGED = Formula("score_mod", (Step("score", "float32"),), ())


def scoring(p: Problem) -> tuple[Formula, float]:
    """A score is the formula's value for a product of a query and a key, times the factor."""
    return (p.score_mod or _UNCHANGED).on_products(p.scale)


@T.macro
@no_type_check
def _score(p, t, scores, formula, k_scale, sequence, row_of, key, is_masked):
    """From products to scores. `is_masked` says whether `mask_mod` hides any of them."""
    hidden = -T.infinity("float32")
    for i, j in T.Parallel(*scores.shape):
        head, query = row_of(i)
        product = scores[i, j] if k_scale is None else scores[i, j] * k_scale
        seen = p.sees(sequence.level + query, key + j, sequence.keys)
        scores[i, j] = T.if_then_else(
            True if p.mask_mod else seen,
            formula.value(t, product, sequence.index, head, query, key + j),
            hidden,
        )
    if p.mask_mod and is_masked:
        for i, j in T.Parallel(*scores.shape):
            head, query = row_of(i)
            seen = p.sees(sequence.level + query, key + j, sequence.keys)
            seen &= p.mask_mod.value(t, sequence.index, head, query, key + j)
            scores[i, j] = T.if_then_else(seen, scores[i, j], hidden)


@T.macro
@no_type_check
def attend(p, t, q, sequence, kv_head, row_of, trips, block_N, stages, threads, decodes=False):
    """Flash attention of the query tile `q`, over the key tiles of `trips`.

    `row_of(i)` is row i's head and query. Returns the output tile and each row's log-sum-exp (LSE).
    """
    rows, (width, v_width) = q.shape[0], p.widths
    # Where each warp owns whole rows, the weights go from one product to the next in registers.
    by_rows = rows * 32 >= threads * 16
    policy = ROWS if by_rows else T.GemmWarpPolicy.Square
    k = T.alloc_shared((block_N, width), p.dtype)
    v = T.alloc_shared((block_N, v_width), p.dtype)
    scores = T.alloc_fragment((rows, block_N), "float32")
    weights = (T.alloc_fragment if by_rows else T.alloc_shared)((rows, block_N), p.dtype)
    out = T.alloc_fragment((rows, v_width), "float32")
    peak = T.alloc_fragment((rows,), "float32")
    shrink = T.alloc_fragment((rows,), "float32")
    total = T.alloc_fragment((rows,), "float32")
    formula, factor = scoring(p)
    exponent = factor * LOG2_E
    k_scale = head_scale(p, t, "k", sequence, kv_head)
    v_scale = head_scale(p, t, "v", sequence, kv_head)

    T.fill(peak, LOWEST)
    T.clear(total)
    T.clear(out)
    for step in T.Pipelined(trips.start, trips.stop, num_stages=stages):
        number = trips.tile(step)
        key = number * block_N
        load_cache(p, t, "k", k, sequence, kv_head, number, cleared=False, decodes=decodes)
        T.gemm(q, k, scores, transpose_B=True, clear_accum=True, policy=policy)
        _score(p, t, scores, formula, k_scale, sequence, row_of, key, step >= trips.first_masked)

        T.copy(peak, shrink)
        T.reduce_max(scores, peak, dim=1, clear=False)
        for i in T.Parallel(rows):
            shrink[i] = T.exp2((shrink[i] - peak[i]) * exponent)
            total[i] *= shrink[i]
        for i, j in T.Parallel(rows, block_N):
            if p.score_mod:  # It may give -1e9, where one FMA would leave a huge rounding error.
                scores[i, j] = T.exp2((scores[i, j] - peak[i]) * exponent)
            else:
                scores[i, j] = T.exp2(scores[i, j] * exponent - peak[i] * exponent)
        T.reduce_sum(scores, total, dim=1, clear=False)
        T.copy(scores, weights)

        for i, j in T.Parallel(rows, v_width):
            out[i, j] *= shrink[i]
        load_cache(p, t, "v", v, sequence, kv_head, number, cleared=True, decodes=decodes)
        T.gemm(weights, v, out, policy=policy)

    for i in T.Parallel(rows):
        shrink[i] = T.if_then_else(
            total[i] == 0, 0.0, (1 if v_scale is None else v_scale) / total[i]
        )
        total[i] = peak[i] * factor + T.log(total[i])
    for i, j in T.Parallel(rows, v_width):
        out[i, j] *= shrink[i]
    return out, total
