"""Tiles that are no box of a tensor: pages of a cache, rows by an index, and unaligned rows."""

import math

import numpy as np

import tilegen.language as T
from benchmarks.movement.goals import Case, Goal, both
from benchmarks.schedules import cases
from benchmarks.schedules.cases import AMPERE, BLACKWELL, HOPPER
from benchmarks.schedules.kernels import DTYPE, LOWEST, ROWS, Problem, by_head, gemm, normal


@T.macro
def _by_pages(Cache, Table, tile, b, head, key, length):
    """A copy for each page. What follows the sequence's end may be anything, NaN too."""
    page, rows = Cache.shape[1], min(Cache.shape[1], tile.shape[0])
    for part in T.serial(tile.shape[0] // rows):
        at = key + part * rows
        source = Cache[Table[b, at // page], at % page : at % page + rows, head, :]
        T.copy(source, tile[part * rows : (part + 1) * rows, :])
    if length is not None:
        for i, j in T.Parallel(*tile.shape):
            if key + i >= length:
                tile[i, j] = 0


@T.macro
def _by_elements(Cache, Table, tile, b, head, key, length):
    page = Cache.shape[1]
    for i, j in T.Parallel(*tile.shape):
        value = Cache[Table[b, (key + i) // page], (key + i) % page, head, j]
        tile[i, j] = value if length is None else T.if_then_else(key + i < length, value, 0)


def paged_attention(
    batch, heads, tokens, dim, page, spelling, block_M, block_N, stages, threads, **decoding
):
    """Every query sees the first `Lengths[b]` keys, of which there are at most `tokens`.

    `decoding` may give a number of `queries`, and the type in which the cache is `stored`.
    """
    pages, scale = -(-tokens // page), math.log2(math.e) * dim**-0.5
    queries = decoding.get("queries", tokens)
    Heads = T.Tensor((batch, queries, heads, dim), DTYPE)
    Cache = T.Tensor((batch * pages, page, heads, dim), decoding.get("stored", DTYPE))
    load = {"pages": _by_pages, "elements": _by_elements}[spelling]

    @T.prim_func
    def attention(
        Q: Heads,
        K: Cache,
        V: Cache,
        Table: T.Tensor((batch, pages), "int32"),
        Lengths: T.Tensor((batch,), "int32"),
        Out: Heads,
    ):
        with T.Kernel(T.ceildiv(queries, block_M), heads, batch, threads=threads) as (bx, head, b):
            q = T.alloc_shared((block_M, dim), DTYPE)
            k = T.alloc_shared((block_N, dim), DTYPE)
            v = T.alloc_shared((block_N, dim), DTYPE)
            scores = T.alloc_fragment((block_M, block_N), "float32")
            weights = T.alloc_fragment((block_M, block_N), DTYPE)
            out = T.alloc_fragment((block_M, dim), "float32")
            peak = T.alloc_fragment((block_M,), "float32")
            shrink = T.alloc_fragment((block_M,), "float32")
            total = T.alloc_fragment((block_M,), "float32")

            first, length = bx * block_M, Lengths[b]
            T.copy(Q[b, first : first + block_M, head, :], q)
            T.fill(peak, LOWEST)
            T.clear(total)
            T.clear(out)
            for step in T.Pipelined(T.ceildiv(length, block_N), num_stages=stages):
                key = step * block_N
                load(K, Table, k, b, head, key, None)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True, policy=ROWS)
                for i, j in T.Parallel(block_M, block_N):
                    seen = key + j < length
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
                load(V, Table, v, b, head, key, length)
                T.gemm(weights, v, out, policy=ROWS)
            for i, j in T.Parallel(block_M, dim):
                out[i, j] *= T.if_then_else(total[i] == 0, 0.0, 1 / total[i])
            T.copy(out, Out[b, first : first + block_M, head, :])

    return attention


def _shuffled_pages(batch, tokens, page, **sizes):
    count = batch * -(-tokens // page)
    table = np.random.default_rng(0).permutation(count).reshape(batch, -1).astype(np.int32)
    return {"Table": table, "Lengths": np.full(batch, tokens, np.int32)}


def paged_problem(rng, batch, heads, tokens, dim, page, spelling, queries=None, stored=DTYPE):
    """The second sequence is empty. All that follows a sequence's end is NaN."""
    table = _shuffled_pages(batch, tokens, page)["Table"]
    lengths = np.array([tokens - 3, 0][:batch], np.int32)
    q = normal(rng, batch, queries or tokens, heads, dim)
    dense = normal(rng, 2, batch, table.shape[1] * page, heads, dim, dtype=stored)
    seen = np.arange(dense.shape[2]) < lengths[:, None]
    weights = seen[:, None, None] * np.exp(by_head(q) @ by_head(dense[0]).mT * dim**-0.5)
    out = by_head(weights / np.maximum(weights.sum(3, keepdims=True), 1e-30) @ by_head(dense[1]))
    dense[:, ~seen] = np.nan
    caches = np.empty((2, table.size, page, heads, dim), dense.dtype)
    caches[:, table.ravel()] = dense.reshape(caches.shape)
    return Problem([q, *caches, table, lengths], [out])


def _attention_flops(batch, heads, tokens, dim, queries=None, **others):
    return 4 * batch * heads * (queries or tokens) * tokens * dim


def gathered_gemm(M, N, K, spelling, block_M, block_N, block_K, stages, threads):
    """C = A[Rows] @ B.T. A row that A lacks gives zeros."""

    @T.prim_func
    def gathered(
        A: T.Tensor((M, K), DTYPE),
        B: T.Tensor((N, K), DTYPE),
        Rows: T.Tensor((M,), "int32"),
        C: T.Tensor((M, N), DTYPE),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), DTYPE)
            b = T.alloc_shared((block_N, block_K), DTYPE)
            total = T.alloc_fragment((block_M, block_N), "float32")
            if spelling == "tile":
                rows = T.alloc_shared((block_M,), "int32")
                T.copy(Rows[by * block_M], rows)
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                for i, j in T.Parallel(block_M, block_K):
                    row = rows[i] if spelling == "tile" else Rows[by * block_M + i]
                    a[i, j] = A[row, k * block_K + j]
                T.copy(B[bx * block_N, k * block_K], b)
                T.gemm(a, b, total, transpose_B=True)
            T.copy(total, C[by * block_M, bx * block_N])

    return gathered


def gathered_problem(rng, M, N, K, spelling):
    a, b = normal(rng, M, K), normal(rng, N, K)
    rows = rng.integers(-2, M + 2, M, dtype=np.int32)
    rows[:3] = -1, M, 2**31 - 1
    picked = np.where(((rows >= 0) & (rows < M))[:, None], a[rows % M], 0)
    return Problem([a, b, rows], [picked.astype(float) @ b.astype(float).T])


def _shuffled_rows(M, **sizes):
    return {"Rows": np.random.default_rng(0).permutation(M).astype(np.int32)}


def _paged(page: int, spelling: str, like: bool = True) -> Case:
    dense = cases.CASES["attention"]
    tiles = {**dense.tiles, BLACKWELL: cases.CASES["attention-tall"].tiles[BLACKWELL]}
    return Case(
        f"paged-{page}-by-{spelling}",
        paged_attention,
        paged_problem,
        _attention_flops,
        {**dense.sizes, "page": page, "spelling": spelling},
        {"batch": 2, "heads": 1, "tokens": 424},
        tiles,
        {
            HOPPER: Goal(like="attention" if like else None, only_multiplies=True, hidden=0.9),
            BLACKWELL: Goal(like="attention-tall" if like else None, only_multiplies=True),
        },
        given=_shuffled_pages,
    )


def _decoding(name: str, stored: str, page: int = 16) -> Case:
    """The 16 queries are the heads that share one head of the cache."""
    sizes = {"batch": 111, "heads": 8, "tokens": 4096, "dim": 128, "page": page, "queries": 16}
    goal = Goal(dram=0.85, only_multiplies=True)
    return Case(
        name,
        paged_attention,
        paged_problem,
        _attention_flops,
        {**sizes, "spelling": "elements", "stored": stored},
        {"batch": 2, "heads": 1, "tokens": 424},
        both({"block_M": 16, "block_N": 64, "stages": 2, "threads": 128}),
        {HOPPER: goal, BLACKWELL: goal if stored == DTYPE else Goal(only_multiplies=True)},
        given=_shuffled_pages,
    )


def _gemms() -> list[Case]:
    dense = cases.CASES["gemm"]
    gathered = [
        Case(
            f"gathered-gemm{name}",
            gathered_gemm,
            gathered_problem,
            lambda M, N, K, spelling: 2 * M * N * K,
            {**dense.sizes, "spelling": spelling},
            dense.small,
            dense.tiles,
            both(Goal(like="gemm", only_multiplies=True)),
            given=_shuffled_rows,
        )
        for name, spelling in [("", "tensor"), ("-by-tile", "tile")]
    ]
    unaligned = [
        Case(
            f"rows-of-{size}-bytes",
            gemm.single,
            gemm.single_problem,
            gemm.flops,
            {**dense.sizes, "K": 4096 - size // 2},
            {**dense.small, "K": 424 - size // 2},
            dense.tiles,
            {**both(Goal(only_multiplies=True)), AMPERE: Goal()},
        )
        for size in (8, 2)
    ]
    return [*gathered, *unaligned]


CASES = [
    *(_paged(page, spelling) for page in (16, 256) for spelling in ("pages", "elements")),
    _paged(4, "pages", like=False),
    _paged(1, "elements", like=False),
    _decoding("paged-decoding", DTYPE),
    _decoding("paged-decoding-by-1", DTYPE, page=1),
    _decoding("paged-decoding-fp8", "float8_e4m3fn"),
    *_gemms(),
]
