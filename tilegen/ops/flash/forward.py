"""Attention's forward pass: flash attention, and split-KV for a few queries on a long cache."""

from __future__ import annotations

from typing import Any, no_type_check

import tilegen
import tilegen.language as T
from tilegen.hardware.dtypes import DTYPES
from tilegen.hardware.targets import Target
from tilegen.integers import cdiv, next_power_of_2
from tilegen.ops import choice
from tilegen.ops.flash import sequences, tile_lists
from tilegen.ops.flash.arguments import Call
from tilegen.ops.flash.loads import box, column, lse_place, query_place, widen_cache
from tilegen.ops.flash.problem import FAST_MATH, LOWEST, MOST_TOKENS, Problem, assume_aligned
from tilegen.ops.flash.sequences import PLANNING_THREADS, Part, Sequence, part_at, sequence_at
from tilegen.ops.flash.softmax import attend
from tilegen.ops.flash.tile_lists import LISTING_THREADS, Tile, Trips
from tilegen.runtime.backend import sm_count
from tilegen.tune.space import Space

#: Up to this many queries, a head alone cannot fill a tile.
_DECODING_QUERIES = 8
#: A split of fewer keys costs more to merge than it saves.
_SHORTEST_SPLIT = 256
_MOST_SPLITS = 64
#: What a merging block loads at a time: 16 bytes for each thread, of several splits.
_MERGED_ELEMENTS, _MERGED_SPLITS = 512, 8
#: So many heads of a packed batch run side by side, and their keys share L2.
_HEADS_TOGETHER = 8
#: A cache is widened first if so many queries share each key, and there is room for at most so
#: many keys for each of those.
_WIDENING_ROWS, _WIDEST = 512, 4


def _short(p: Problem) -> int:
    """The most queries with which a sequence of a packed batch is decoded."""
    return min((p.decoding_rows or 0) // p.group, _DECODING_QUERIES)


def _key_tiles(p: Problem, sequence: Sequence, first: Any, last: Any, block_N: int) -> Trips:
    """The tiles of keys that the queries from `first` to `last` reach."""
    start = p.reach(sequence.level + first, sequence.keys)[0] // block_N
    return Trips(start, T.ceildiv(p.reach(sequence.level + last, sequence.keys)[1], block_N))


@T.macro
@no_type_check
def _query_tile(p, t, x, b, block_M):
    """The sequence and the first query of a block, and whether it has any."""
    if p.packed:
        sequence, number, count = part_at(t.tiles, x)
    else:
        sequence, number, count = sequence_at(p, t, b), x, T.ceildiv(T.dynamic("queries"), block_M)
    # Under a causal mask the last queries have the most work, so they start first.
    # TMA stores only at rows that are plainly not negative.
    row = (T.max(count - 1 - number, 0) if p.causal or p.mask_mod else number) * block_M
    return sequence, row, count > 0 if p.packed else True


@T.macro
@no_type_check
def _list_key_tiles(p, t, tiles, block_M, block_N):
    batches, heads = tile_lists.sharing(p, p.like_lse()[0], p.heads, 1)
    most = T.ceildiv(sequences.capacity(p, t), block_N)
    lists = tile_lists.lists_for(batches, heads, tiles, most_tiles=most)
    with T.Kernel(tiles, heads, batches, threads=LISTING_THREADS) as (x, head, b):
        sequence, row, _ = _query_tile(p, t, x, b, block_M)
        start, stop = _key_tiles(p, sequence, row, row + block_M - 1, block_N)[:2]

        def tile_of(n):
            key = (start + n) * block_N
            return Tile(start + n, (head, head), (row, row + block_M - 1), (key, key + block_N - 1))

        where, shape = (b, head, x), (block_M, block_N)
        tile_lists.make_list(p, t, lists, where, sequence, stop - start, tile_of, shape)
    return lists


@T.macro
@no_type_check
def _prefill(p, t, block_M, block_N, stages, threads):
    tiles = t.tiles.shape[0] if p.packed else T.ceildiv(T.dynamic("queries"), block_M)
    lists = _list_key_tiles(p, t, tiles, block_M, block_N) if p.mask_mod else None
    together = max(n for n in [*range(1, _HEADS_TOGETHER + 1)] if p.heads % n == 0)
    grid = tiles, p.heads, T.dynamic("batch")
    sections, is_by_table = p.heads // together, p.packed or p.mask_mod is not None
    if is_by_table:
        grid = together, tiles, sections * p.like_lse()[0]
    with T.Kernel(*grid, threads=threads) as (bx, by, bz):
        assume_aligned(t.q, t.k, t.v)
        x, head, b = (
            (by, bz % sections * together + bx, bz // sections) if is_by_table else (bx, by, bz)
        )
        sequence, row, has_queries = _query_tile(p, t, x, b, block_M)
        if has_queries:
            if p.mask_mod:
                trips = tile_lists.listed(lists, block_N, *tile_lists.sharing(p, b, head, 0), x)
            else:
                trips = _key_tiles(p, sequence, row, row + block_M - 1, block_N)
            q = T.alloc_shared((block_M, p.widths[0]), p.dtype)
            T.copy(box(t.q, query_place(p, sequence, head, row), q), q)
            out, lse = attend(
                p, t, q, sequence, head // p.group, lambda i: (head, row + i), trips,
                block_N, stages, threads,
            )  # fmt: skip
            _store_rows(p, t, out, lse, sequence, head, row)


@T.macro
@no_type_check
def _store_rows(p, t, out, lse, sequence, head, row):
    rows = out.shape[0]
    if not p.packed:
        T.copy(out, t.out[sequence.index, head, row, 0])
        T.copy(lse, t.lse[sequence.index, head, row : row + rows, 0])
        return
    for i, j in T.Parallel(*out.shape):
        if row + i < sequence.queries:
            t.out[(*query_place(p, sequence, head, row + i), j)] = out[i, j]
    for i in T.Parallel(rows):
        if row + i < sequence.queries:
            t.lse[(*lse_place(p, sequence, head, row + i), 0)] = lse[i]


@T.macro
@no_type_check
def _deal_splits(p, t, block_N):
    """Cuts the keys of all sequences into about `t.splits` runs of about equal length."""

    def is_decoded(sequence):
        return (sequence.queries > 0) & (sequence.queries <= _short(p)) if p.packed else True

    def tiles_of(sequence):
        start, stop = _key_tiles(p, sequence, 0, sequence.queries - 1, block_N)[:2]
        return T.if_then_else(is_decoded(sequence), stop - start, 0)

    total = sequences.total_of(p, t, tiles_of)
    longest = T.max(T.ceildiv(total, T.max(t.splits, 1)), T.ceildiv(_SHORTEST_SPLIT, block_N))

    def count_splits(sequence):
        count = T.clamp(T.ceildiv(tiles_of(sequence), longest), 1, _MOST_SPLITS)
        return T.if_then_else(is_decoded(sequence), count, 0)

    sequences.deal(p, t, count_splits, t.runs, t.homes)


@T.macro
@no_type_check
def _split_of(p, t, x, row_tiles):
    """A decoding block's slot, its share of the keys, its head of k and its first row."""
    slot, kv_head, row = x // row_tiles // p.kv_heads, x // row_tiles % p.kv_heads, x % row_tiles
    if p.is_ragged:
        part = part_at(t.runs, slot)
    else:
        part = Part(sequence_at(p, t, slot // t.splits), slot % t.splits, t.splits)
    return slot, part, kv_head, row * p.decoding_rows


@T.macro
@no_type_check
def _list_split(p, t, blocks, row_tiles, block_N):
    """The splits take the tiles in turn, since a mask may leave only one stretch of them."""
    lists = tile_lists.lists_for(blocks, most_tiles=T.ceildiv(sequences.capacity(p, t), block_N))
    with T.Kernel(blocks, threads=LISTING_THREADS) as x:
        _, (sequence, number, count), kv_head, row = _split_of(p, t, x, row_tiles)
        start, stop = _key_tiles(p, sequence, 0, sequence.queries - 1, block_N)[:2]
        heads = kv_head * p.group, (kv_head + 1) * p.group - 1
        queries = row // p.group, (row + p.decoding_rows - 1) // p.group

        def tile_of(n):
            tile = start + number + n * count
            return Tile(tile, heads, queries, (tile * block_N, (tile + 1) * block_N - 1))

        tiles = T.ceildiv(stop - start - number, T.max(count, 1))
        tile_lists.make_list(p, t, lists, (x,), sequence, tiles, tile_of)
    return lists


@T.macro
@no_type_check
def _decode(p, t, block_N, stages):
    """Each block attends to its own run of the keys, and a second launch merges the runs."""
    # The queries of all the heads that share their keys are the rows of one product.
    rows = p.group * (_short(p) if p.packed else T.min(T.dynamic("queries"), _DECODING_QUERIES))
    row_tiles = T.max(T.ceildiv(rows, p.decoding_rows), 1) if p.decoding_rows == 64 else 1
    slots = t.runs.shape[0] if p.is_ragged else T.dynamic("batch") * t.splits
    slots = T.min(slots, MOST_TOKENS)  # TMA then needs no test of the sizes at launch.
    blocks = slots * p.kv_heads * row_tiles
    lists = _list_split(p, t, blocks, row_tiles, block_N) if p.mask_mod else None
    partial = T.alloc_global((slots, p.kv_heads, rows, p.v_dim), "float32")
    shares = T.alloc_global((slots, p.kv_heads, rows, 1), "float32")
    with T.Kernel(blocks) as x:
        assume_aligned(t.q, t.k, t.v)
        slot, (sequence, number, count), kv_head, row = _split_of(p, t, x, row_tiles)

        def row_of(i):
            return kv_head * p.group + (row + i) % p.group, (row + i) // p.group

        if count > 0:
            if p.mask_mod:
                trips = tile_lists.listed(lists, block_N, x)
            else:
                start, stop = _key_tiles(p, sequence, 0, sequence.queries - 1, block_N)[:2]
                tiles = stop - start
                first, end = (
                    T.clamp(start + tiles * n // count, 0, MOST_TOKENS // block_N)
                    for n in (number, number + 1)
                )
                trips = Trips(first, end)
            q = T.alloc_shared((p.decoding_rows, p.widths[0]), p.dtype)
            for i, j in T.Parallel(*q.shape):
                q[i, j] = t.q[(*query_place(p, sequence, *row_of(i)), column(p, "k", j))]
            out, lse = attend(p, t, q, sequence, kv_head, row_of, trips, block_N, stages, 128, True)
            T.copy(out, partial[slot, kv_head, row, 0])
            T.copy(lse, shares[slot, kv_head, row : row + p.decoding_rows, 0])
    _merge(p, t, partial, shares)


@T.macro
@no_type_check
def _merge(p, t, partial, shares):
    """Weighs the splits' results by their log-sum-exps. A block takes one query of a few heads."""
    width = next_power_of_2(p.widths[1])
    heads, queries = _MERGED_ELEMENTS // width, 1 if p.packed else T.dynamic("queries")
    with T.Kernel(sequences.entries(p), T.ceildiv(p.heads, heads), queries) as (entry, y, z):
        if p.is_ragged:
            sequence, first, count = part_at(t.homes, entry)
        else:
            sequence, first, count = sequence_at(p, t, entry), entry * t.splits, t.splits
        out = T.alloc_fragment((heads, width), "float32")
        lses = T.alloc_fragment((heads, _MOST_SPLITS), "float32")
        weights = T.alloc_shared((heads, _MOST_SPLITS), "float32")
        peak, total = T.alloc_fragment((heads,), "float32"), T.alloc_fragment((heads,), "float32")
        for query in T.serial(sequence.queries if count > 0 else 0) if p.packed else [z]:

            def place(split, i, query=query):
                slot, head = first + T.min(split, count - 1), y * heads + i
                return slot, head // p.group, query * p.group + head % p.group

            for i, n in T.Parallel(*lses.shape):
                lses[i, n] = shares[(*place(n, i), 0)] if n < count else -T.infinity("float32")
            T.fill(peak, LOWEST)
            T.reduce_max(lses, peak, dim=1, clear=False)
            for i, n in T.Parallel(*lses.shape):
                lses[i, n] = T.exp(lses[i, n] - peak[i])
            T.reduce_sum(lses, total, dim=1)
            for i, n in T.Parallel(*lses.shape):
                weights[i, n] = T.if_then_else(total[i] == 0, 0.0, lses[i, n] / total[i])
            T.clear(out)
            for base in T.serial(0, T.min(count, _MOST_SPLITS), _MERGED_SPLITS):
                for i, j in T.Parallel(heads, width):
                    for n in [base + n for n in [*range(_MERGED_SPLITS)]]:
                        out[i, j] += partial[(*place(n, i), j)] * weights[i, n]
            for i, j in T.Parallel(heads, width):
                row = query_place(p, sequence, y * heads + i, query)
                t.out[(*row, column(p, "v", j))] = out[i, j]
            for i in T.Parallel(heads):
                row = lse_place(p, sequence, y * heads + i, query)
                t.lse[(*row, 0)] = peak[i] + T.log(total[i])


@T.macro
@no_type_check
def _plan(p, t, block_M, block_N):
    """Deals out the tiles of a packed batch's queries, and the splits of uneven decoding."""
    entries = sequences.entries(p)
    if p.packed:
        queries, short = T.dynamic("queries"), _short(p)
        t.sequences = sequences.parts_table(entries)
        t.tiles = sequences.parts_table(queries // block_M + T.min(entries, queries // (short + 1)))
    if p.decoding_rows:
        t.homes = sequences.parts_table(entries)
        t.runs = sequences.parts_table(T.max(t.splits, 1) + entries)

    def count_tiles(sequence):
        return T.if_then_else(sequence.queries > short, T.ceildiv(sequence.queries, block_M), 0)

    with T.Kernel(1, threads=PLANNING_THREADS):
        if p.packed:
            sequences.unpack(p, t)
            sequences.deal(p, t, count_tiles, t.tiles)
        if p.decoding_rows:
            _deal_splits(p, t, block_N)


@tilegen.jit(pass_configs=FAST_MATH)
@no_type_check
def prefill(problem, block_M, block_N, stages, threads):
    """In a packed batch over a cache, the sequences with few queries are decoded besides."""
    p = problem

    @p.kernel(**{"splits": T.int32} if p.decoding_rows else {})
    @T.macro
    def prefill(t):
        t.out, t.lse = T.empty(p.like_q(p.v_dim), p.dtype), T.empty(p.like_lse(), "float32")
        if p.packed:
            _plan(p, t, block_M, _decoding_tile(p)["block_N"])
        if p.widened:
            widen_cache(p, t, block_N, _short(p) + 1)
        _prefill(p, t, block_M, block_N, stages, threads)
        if p.decoding_rows:
            _decode(p, t, **_decoding_tile(p))
        return t.out, t.lse

    return prefill


@tilegen.jit(pass_configs=FAST_MATH)
@no_type_check
def decode(problem, block_N, stages):
    """`splits` are those of each sequence, or if their lengths may differ, of all together."""
    p = problem

    @p.kernel(splits=T.int32)
    @T.macro
    def decode(t):
        t.out, t.lse = T.empty(p.like_q(p.v_dim), p.dtype), T.empty(p.like_lse(), "float32")
        if p.is_ragged:
            _plan(p, t, None, block_N)
        _decode(p, t, block_N, stages)
        return t.out, t.lse

    return decode


def run(call: Call, *, tune: bool) -> tuple[Any, Any]:
    """The result, and each query's log-sum-exp."""
    p, inputs = call.problem, list(call.inputs)
    is_mixed = p.packed and not p.packed_keys and p.group <= 64
    decodes = not p.packed and 0 < call.queries <= _DECODING_QUERIES
    if decodes or is_mixed:
        rows = p.group * (call.queries if decodes else 1)
        p = p._replace(decoding_rows=min(max(next_power_of_2(rows), 16), 64))
        inputs.append(_splits(call))
    if decodes:
        function, space = decode, _decode_space if tune else _untuned_decode_space
    else:
        p = p._replace(widened=_pays_to_widen(call))
        function, space = prefill, _space if tune else _untuned_space
    out, lse = choice.run(function, p, space, inputs, tune=tune, sizes=call.sizes(tune=tune))
    return out, call.as_lse(lse)


def _pays_to_widen(call: Call) -> bool:
    """The host knows only how many keys there is room for, and the workspace must hold them all."""
    p = call.problem
    rows = call.queries * p.group * (1 if p.packed else call.batch)
    is_long = rows >= _WIDENING_ROWS * call.batch and call.batch * call.keys <= _WIDEST * rows
    return is_long and bool(p.cache_dtype or "keys" in (p.k_scale, p.v_scale))


def _splits(call: Call) -> int:
    p, multiprocessors = call.problem, sm_count(call.q.array.device or 0)
    most = min(call.keys, p.window or call.keys) // _SHORTEST_SPLIT
    if p.is_ragged:
        # Enough blocks that those which finish early leave no multiprocessor idle for long.
        return max(1, min(cdiv(8 * multiprocessors, p.kv_heads), call.batch * most))
    # Enough blocks for two on each multiprocessor.
    wanted = cdiv(2 * multiprocessors, max(call.batch, 1) * p.kv_heads)
    return max(1, min(wanted, most, _MOST_SPLITS))


def _space(problem: Problem, target: Target) -> Any:
    if problem.dtype == "float32":
        return Space(block_M=[64, 32], block_N=[32, 16], stages=2, threads=128)
    # Widths that are no power of two make the most of the registers, where no mask prefers squares.
    odd = [80, 96] if problem.causal or problem.window else [80, 96, 112, 144, 176]
    space = Space(
        block_M=[*([256] if target.has_tcgen05 else []), 128, 64],
        block_N=[128, 64, 32, *(odd if target.has_wgmma and problem.is_plain else [])],
        stages=[2, 3],
        threads=[256, 128],
    )
    if target.has_wgmma or target.has_tcgen05:
        # With rows of its own, one warpgroup's softmax can run under the other's products. An MMA
        # takes 64 rows on Hopper, and up to 128 on Blackwell.
        return space.where(lambda block_M, threads: min(2 * block_M, 256) == threads)
    return space.where(lambda block_M, threads: 2 * block_M >= threads)


def _untuned_space(problem: Problem, target: Target) -> Any:
    """A third stage would take the room of the added roles, the next queries or the output."""
    configs, is_recent = _space(problem, target).expand(), target.has_wgmma or target.has_tcgen05
    if problem.is_plain or problem.dtype == "float32":
        return [config for config in configs if config["stages"] == 2 or not is_recent]
    # The tuner's bounds cannot rank tiles by trips that come from tables.
    is_wide = max(problem.widths) > 128
    if not is_recent:
        return Space(
            block_M=64 if is_wide else 128,
            block_N=32 if is_wide else 64,
            stages=2,
            threads=128 if is_wide else 256,
        )
    # A bias, or a cache that the loop converts, needs room in shared memory.
    has_bias = problem.score_mod and problem.score_mod.reads_by("query", "key")
    converts = problem.cache_dtype and not problem.widened
    is_short = is_wide or (target.has_tcgen05 and (has_bias or converts))
    # Those, and pages that TMA cannot load, are dear for each key, which a tall tile shares out.
    is_dear = has_bias or converts or (problem.page and problem.page % 16)
    block_M = 256 if target.has_tcgen05 and is_dear and not is_wide else 128
    return Space(block_M=block_M, block_N=64 if is_short else 128, stages=2, threads=256)


def _decode_space(problem: Problem, target: Target) -> Space:
    return Space(block_N=[64, 128, 32], stages=[2, 3, 4])


def _untuned_decode_space(problem: Problem, target: Target) -> Space:
    if problem.is_plain:
        return _decode_space(problem, target)
    return Space(**_decoding_tile(problem))


def _decoding_tile(p: Problem) -> dict[str, int]:
    """Keys and values take up to 32 KiB in each stage. Narrow ones gain nothing by more rows."""
    key_bytes = next_power_of_2(sum(p.widths)) * DTYPES[p.cache_dtype or p.dtype].bytes
    return {"block_N": min(max(2**15 // key_bytes, 16), 128 if p.dim > 64 else 64), "stages": 2}
