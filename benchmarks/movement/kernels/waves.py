"""Grids that share out badly: a thin last wave, too few tiles, and tiles of uneven length."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np

import tilegen.language as T
from benchmarks.movement.goals import Case, Goal, both
from benchmarks.schedules.cases import BLACKWELL, HOPPER
from benchmarks.schedules.kernels import DTYPE, LOWEST, ROWS, Problem, normal


def gemm(M, N, K, block_M, block_N, block_K, stages, threads, any_rows=False):
    rows = T.dynamic("M") if any_rows else M

    @T.prim_func
    def product(
        A: T.Tensor((rows, K), DTYPE), B: T.Tensor((K, N), DTYPE), C: T.Tensor((rows, N), DTYPE)
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(rows, block_M), threads=threads) as (x, y):
            a = T.alloc_shared((block_M, block_K), DTYPE)
            b = T.alloc_shared((block_K, block_N), DTYPE)
            total = T.alloc_fragment((block_M, block_N), "float32")
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[y * block_M, k * block_K], a)
                T.copy(B[k * block_K, x * block_N], b)
                T.gemm(a, b, total)
            T.copy(total, C[y * block_M, x * block_N])

    return product


def gemm_problem(rng, M, N, K, **_):
    a, b = normal(rng, M, K), normal(rng, K, N)
    return Problem([a, b], [a.astype(float) @ b.astype(float)])


def offsets(lengths):
    return np.cumsum([0, *lengths], dtype=np.int32)


def grouped(lengths, N, K, block_M, block_N, block_K, stages, threads):
    M, groups = T.dynamic("M"), len(lengths)

    @T.prim_func
    def experts(
        A: T.Tensor((M, K), DTYPE),
        B: T.Tensor((groups, K, N), DTYPE),
        Starts: T.Tensor((groups + 1,), "int32"),
        C: T.Tensor((M, N), DTYPE),
    ):
        with T.Kernel(T.ceildiv(N, block_N), M // block_M + groups, threads=threads) as (x, y):
            a = T.alloc_shared((block_M, block_K), DTYPE)
            b = T.alloc_shared((block_K, block_N), DTYPE)
            total = T.alloc_fragment((block_M, block_N), "float32")
            group, tile = T.alloc_var("int32", init=0), T.alloc_var("int32", init=y)
            while group < groups:
                tiles = T.ceildiv(Starts[group + 1] - Starts[group], block_M)
                if tile < tiles:
                    break
                tile -= tiles
                group += 1
            if group < groups:
                first, end = Starts[group] + tile * block_M, Starts[group + 1]
                T.clear(total)
                for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                    T.copy(A[first, k * block_K], a)
                    T.copy(B[group, k * block_K, x * block_N], b)
                    T.gemm(a, b, total)
                for i, j in T.Parallel(block_M, block_N):
                    if first + i < end:
                        C[first + i, x * block_N + j] = total[i, j]

    return experts


def grouped_problem(rng, lengths, N, K):
    a, b, starts = normal(rng, sum(lengths), K), normal(rng, len(lengths), K, N), offsets(lengths)
    parts = zip(np.split(a.astype(float), starts[1:-1]), b.astype(float), strict=True)
    return Problem([a, b, starts], [np.concatenate([rows @ matrix for rows, matrix in parts])])


def varlen(lengths, heads, dim, block_M, block_N, stages, threads):
    """Causal attention within each of several sequences that lie end to end."""
    tokens, scale = T.dynamic("tokens"), math.log2(math.e) / math.sqrt(dim)
    Rows = T.Tensor((tokens, heads, dim), DTYPE)

    @T.prim_func
    def attend(
        Q: Rows, K: Rows, V: Rows, Starts: T.Tensor((len(lengths) + 1,), "int32"), Out: Rows
    ):
        tiles = T.ceildiv(max(lengths), block_M)
        with T.Kernel(tiles, heads, len(lengths), threads=threads) as (x, head, s):
            q, k, v = (T.alloc_shared((n, dim), DTYPE) for n in (block_M, block_N, block_N))
            scores, out = (T.alloc_fragment((block_M, n), "float32") for n in (block_N, dim))
            weights = T.alloc_fragment((block_M, block_N), DTYPE)
            peak, shrink, total = (T.alloc_fragment((block_M,), "float32") for _ in range(3))
            start, row = Starts[s], x * block_M
            length = Starts[s + 1] - start
            if row < length:
                T.copy(Q[start + row : start + row + block_M, head, :], q)
                T.fill(peak, LOWEST)
                T.clear(total)
                T.clear(out)
                steps = T.ceildiv(T.min(length, row + block_M), block_N)
                for step in T.Pipelined(steps, num_stages=stages):
                    key = start + step * block_N
                    T.copy(K[key : key + block_N, head, :], k)
                    T.gemm(q, k, scores, transpose_B=True, clear_accum=True, policy=ROWS)
                    for i, j in T.Parallel(block_M, block_N):
                        seen = step * block_N + j <= row + i
                        scores[i, j] = T.if_then_else(seen, scores[i, j], -T.infinity("float32"))
                    T.copy(peak, shrink)
                    T.reduce_max(scores, peak, dim=1, clear=False)
                    for i in T.Parallel(block_M):
                        shrink[i] = T.exp2((shrink[i] - peak[i]) * scale)
                        total[i] *= shrink[i]
                    for i, j in T.Parallel(block_M, block_N):
                        scores[i, j] = T.exp2((scores[i, j] - peak[i]) * scale)
                    T.reduce_sum(scores, total, dim=1, clear=False)
                    T.copy(scores, weights)
                    for i, j in T.Parallel(block_M, dim):
                        out[i, j] *= shrink[i]
                    T.copy(V[key : key + block_N, head, :], v)
                    T.gemm(weights, v, out, policy=ROWS)
                for i, j in T.Parallel(block_M, dim):
                    if row + i < length:
                        Out[start + row + i, head, j] = out[i, j] / total[i]

    return attend


def varlen_problem(rng, lengths, heads, dim):
    (q, k, v), starts = normal(rng, 3, sum(lengths), heads, dim), offsets(lengths)
    seen = np.zeros((len(q), len(q)))
    for first, end in pairwise(starts):
        seen[first:end, first:end] = np.tri(end - first)
    weights = seen * np.exp(np.einsum("ihd,jhd->hij", q, k, dtype=float) / math.sqrt(dim))
    weights /= weights.sum(2, keepdims=True)
    return Problem([q, k, v, starts], [np.einsum("hij,jhd->ihd", weights, v.astype(float))])


_WIDE = {"block_M": 128, "block_N": 256, "block_K": 64, "stages": 4, "threads": 256}
_RAGGED = {"M": 520, "N": 264, "K": 328}


def _gemm(name, M, N, K, goals, tiles=_WIDE, **more):
    return Case(
        name,
        gemm,
        gemm_problem,
        lambda M, N, K: 2 * M * N * K,
        sizes={"M": M, "N": N, "K": K},
        small=_RAGGED,
        tiles=both(tiles),
        goals=goals,
        given=lambda M, **_: {"M": M},
        **more,
    )


def _waves(target, card, whole, more):
    """One wave of a card's tiles, and a tenth more, which may be 10% slower for each product."""
    like = {target: Goal(like=f"gemm-1-wave-{card}", per_flop=True)}
    thin = _gemm(f"gemm-1.1-waves-{card}", *more, 8192, like)
    any_rows = replace(thin, name=f"{thin.name}-any-rows", tiles=both(_WIDE | {"any_rows": True}))
    return (
        _gemm(f"gemm-1-wave-{card}", *whole, 8192, {}, options={"tilegen.cluster": 2}),
        thin,
        any_rows,
    )


_ROUTED = (1370, 212, 0, 2981, 640, 77, 1855, 1057, 3, 498, 2203, 905, 0, 1620, 2444, 519)
_SEQUENCES = (4096, 310, 1777, 0, 2900, 64, 850, 3333, 1200, 517, 2048, 129)

CASES = [
    *_waves(HOPPER, "h100", (12 * 128, 11 * 256), (12 * 128, 12 * 256)),
    *_waves(BLACKWELL, "b200", (74 * 128, 2 * 256), (18 * 128, 9 * 256)),
    _gemm("gemm-split-k", 512, 512, 8192, both(Goal()), options={"tilegen.split_k": 8}),
    Case(
        "gemm-grouped",
        grouped,
        grouped_problem,
        lambda lengths, N, K: 2 * sum(lengths) * N * K,
        sizes={"lengths": _ROUTED, "N": 4096, "K": 1024},
        small={"lengths": (140, 0, 5, 0), "N": 264, "K": 328},
        tiles=both(_WIDE),
        goals=both(Goal()),
        given=lambda lengths, **_: {"M": sum(lengths), "Starts": offsets(lengths)},
    ),
    Case(
        "attention-varlen",
        varlen,
        varlen_problem,
        lambda lengths, heads, dim: 2 * heads * dim * sum(n * (n + 1) for n in lengths),
        sizes={"lengths": _SEQUENCES, "heads": 16, "dim": 128},
        small={"lengths": (5, 0, 300), "heads": 2},
        tiles=both({"block_M": 128, "block_N": 128, "stages": 2, "threads": 256}),
        goals=both(Goal()),
        given=lambda lengths, **_: {"tokens": sum(lengths), "Starts": offsets(lengths)},
    ),
]
