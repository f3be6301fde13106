"""Attention's backward pass.

With P the weights, D = rowsum(dOut * Out), and S' the derivative of a score by its product,

    dV = P.T @ dOut    dS = S' * P * (dOut @ V.T - D)    dK = dS.T @ Q    dQ = dS @ K

A block owns a tile of keys and walks over the queries that see them. It works on P.T and dS.T, so
that both feed the next product from registers. Many blocks add to dQ, in float32 and in any order.
So they do to dK and dV of a paged cache, since sequences may share a page.
"""

from __future__ import annotations

import math
from typing import Any, no_type_check

import tilegen
import tilegen.language as T
from tilegen.hardware.targets import Target
from tilegen.ops import choice
from tilegen.ops.flash import sequences, tile_lists
from tilegen.ops.flash.arguments import Call
from tilegen.ops.flash.loads import box, key_place, load_keys, query_place
from tilegen.ops.flash.problem import FAST_MATH, MOST_TOKENS, ROWS, Problem, assume_aligned, strided
from tilegen.ops.flash.sequences import PLANNING_THREADS, Sequence, part_at, sequence_at
from tilegen.ops.flash.softmax import LOG2_E, scoring
from tilegen.ops.flash.tile_lists import LISTING_THREADS, Tile, Trips
from tilegen.tune.space import Space

_ROWS_PER_BLOCK = 32
#: The float32 values in 16 bytes.
_GRAIN = 4
_HEADS_ABREAST = 8
_SMALL_SHARED = 100 << 10


def _query_tiles(p: Problem, sequence: Sequence, key: Any, block_M: int, block_N: int) -> Trips:
    """The tiles of queries that reach the tile of keys at `key`."""
    level, behind = key - sequence.level, 1 if p.causal else p.window
    start = T.max(level - behind + 1, 0) // block_M if behind else 0
    end = T.min(level + block_N - 1 + p.window, sequence.queries) if p.window else sequence.queries
    end = T.if_then_else(key < sequence.keys, end, 0) if p.is_ragged else end
    return Trips(start, T.ceildiv(end, block_M))


def _place(p: Problem, sequence: Sequence, head: Any, query: Any) -> tuple[Any, ...]:
    """Of a query's D or LSE. TMA starts at multiples of 16 bytes, and a packed sequence anywhere.

    So there are four copies of a packed batch's, each a token further on than the last.
    """
    if not p.packed:
        return sequence.index, head, query
    return sequence.first_query % _GRAIN, head, sequence.first_query // _GRAIN * _GRAIN + query


@T.macro
@no_type_check
def _weigh(p, t, weights, narrow, sequence, head, row, key, is_masked):
    """Puts P in `narrow`, and P times S' in `weights`, but for the factor that it returns."""
    formula, factor = scoring(p)
    # A score_mod may give anything for a query past the end, and a packed one is another's.
    minds_the_end = p.packed or p.score_mod is not None
    for j, i in T.Parallel(*weights.shape):
        inputs = sequence.index, head, row + i, key + j
        score, slope = formula.value_and_slope(t, weights[j, i], *inputs)
        shift = t.shift[_place(p, sequence, head, row + i)]
        if p.score_mod:  # It may give -1e9, where one FMA would leave a huge rounding error.
            weight = T.exp2((score * factor - shift) * LOG2_E)
        else:
            weight = T.exp2(score * (factor * LOG2_E) - shift)
        is_linear = isinstance(slope, float)
        left = factor * slope if is_linear else factor
        if is_linear:
            weights[j, i] = weight
        else:
            narrow[j, i], weights[j, i] = weight, T.if_then_else(weight == 0, 0.0, weight * slope)
    tiles = [weights] if is_linear else [weights, narrow]
    if is_masked:
        for j, i in T.Parallel(*weights.shape):
            seen = p.sees(sequence.level + row + i, key + j, sequence.keys)
            if p.mask_mod:
                seen &= p.mask_mod.value(t, sequence.index, head, row + i, key + j)
            for tile in tiles:
                tile[j, i] = T.if_then_else(seen, tile[j, i], 0)
    if minds_the_end and row + weights.shape[1] > sequence.queries:
        for j, i in T.Parallel(*weights.shape):
            for tile in tiles:
                tile[j, i] = T.if_then_else(row + i < sequence.queries, tile[j, i], 0)
    if is_linear:
        T.copy(weights, narrow)
    return left


@T.macro
@no_type_check
def _key_tile(p, t, sequence, kv_head, number, trips_of, block_M, block_N, stages):
    """Adds one tile of keys' terms to dQ, and gives their own gradients."""
    key, (width, v_width) = number * block_N, p.widths
    k, v = T.alloc_shared((block_N, width), p.dtype), T.alloc_shared((block_N, v_width), p.dtype)
    q = T.alloc_shared((block_M, width), p.dtype)
    d_out = T.alloc_shared((block_M, v_width), p.dtype)
    weights = T.alloc_fragment((block_N, block_M), "float32")
    d_weights = T.alloc_fragment((block_N, block_M), "float32")
    narrow = T.alloc_fragment((block_N, block_M), p.dtype)
    ds = T.alloc_fragment((block_N, block_M), p.dtype)
    ds_shared = T.alloc_shared((block_N, block_M), p.dtype)
    dq = T.alloc_fragment((block_M, width), "float32")
    dk = T.alloc_fragment((block_N, width), "float32")
    dv = T.alloc_fragment((block_N, v_width), "float32")

    # Only a whole box can come while the block's last tile is still being stored.
    clears_later = p.is_ragged and not (p.page or p.window)
    load_keys(p, t, t.k, k, sequence, kv_head, number, cleared=not clears_later)
    load_keys(p, t, t.v, v, sequence, kv_head, number, cleared=not clears_later)
    if clears_later and key + block_N > sequence.keys:
        for tile in [k, v]:
            for i, j in T.Parallel(*tile.shape):
                if key + i >= sequence.keys:
                    tile[i, j] = 0
    T.clear(dk)
    T.clear(dv)
    for head in T.serial(kv_head * p.group, (kv_head + 1) * p.group):
        trips = trips_of(head)
        for step in T.Pipelined(trips.start, trips.stop, num_stages=stages):
            row = trips.tile(step) * block_M
            T.copy(box(t.q, query_place(p, sequence, head, row), q), q)
            T.copy(box(t.dout, query_place(p, sequence, head, row), d_out), d_out)

            T.gemm(k, q, weights, transpose_B=True, clear_accum=True, policy=ROWS)
            spans = (row, row + block_M - 1), (key, key + block_N - 1)
            is_inside = tile_lists.is_inside(p, sequence, *spans)
            is_masked = step >= trips.first_masked if p.mask_mod else not is_inside
            factor = _weigh(p, t, weights, narrow, sequence, head, row, key, is_masked)
            T.gemm(narrow, d_out, dv, policy=ROWS)

            T.gemm(v, d_out, d_weights, transpose_B=True, clear_accum=True, policy=ROWS)
            for j, i in T.Parallel(block_N, block_M):
                delta = t.delta[_place(p, sequence, head, row + i)]
                ds[j, i] = weights[j, i] * (d_weights[j, i] - delta) * factor
            T.gemm(ds, q, dk, policy=ROWS)

            T.copy(ds, ds_shared)
            T.gemm(ds_shared, k, dq, transpose_A=True, clear_accum=True)
            T.atomic_add(box(t.dq_sums, query_place(p, sequence, head, row), dq), dq)
    return dk, dv


@T.macro
@no_type_check
def _store_keys(p, t, tile, tensor, sequence, kv_head, number, by_boxes):
    """With `by_boxes`, a tile that lies within a packed sequence is one copy, which TMA can do."""
    rows, key = tile.shape[0], number * tile.shape[0]
    if not (p.page or p.packed_keys):
        T.copy(tile, tensor[sequence.index, kv_head, key, 0])
    elif by_boxes and key + rows <= sequence.room:
        T.copy(tile, box(tensor, key_place(p, t, sequence, kv_head, number, 0, rows), tile))
    else:
        for i, j in T.Parallel(*tile.shape):
            if key + i < (sequence.keys if p.page else sequence.room):
                place = *key_place(p, t, sequence, kv_head, number, i, rows), j
                if p.page:
                    T.atomic_add(tensor[place], tile[i, j])
                else:
                    tensor[place] = tile[i, j]


@T.macro
@no_type_check
def _prepare(p, t, block_N):
    """D and the LSE in forms that TMA can load, zeros to add dQ to, and a packed batch's tables."""
    rows, (batch, _, queries, _) = _ROWS_PER_BLOCK, p.like_lse()
    length = T.min(T.ceildiv(queries, _GRAIN), MOST_TOKENS // _GRAIN) * _GRAIN
    copies = _GRAIN if p.packed else 1
    blocks, shape = T.ceildiv(length + copies - 1, rows), (batch * copies, p.heads, length)
    t.delta, t.shift = T.alloc_global(shape, "float32"), T.alloc_global(shape, "float32")
    t.dq_sums = T.alloc_global(t.q.shape, "float32")
    if p.packed:
        t.sequences = sequences.parts_table(sequences.entries(p))
    if p.packed_keys:
        t.tiles = sequences.parts_table(T.dynamic("keys") // block_N + sequences.entries(p))
    with T.Kernel(blocks, p.heads, batch, threads=PLANNING_THREADS) as (x, head, b):
        assume_aligned(t.out, t.dout)
        if p.packed and x + head == 0:
            sequences.unpack(p, t)
            if p.packed_keys:
                sequences.deal(p, t, lambda sequence: T.ceildiv(sequence.room, block_N), t.tiles)
        row, everything = x * rows, Sequence(b, 0, queries, 0, 0, 0)
        terms = T.alloc_fragment((rows, p.widths[1]), "float32")
        sums = T.alloc_fragment((rows,), "float32")
        for i, j in T.Parallel(*terms.shape):
            place = *query_place(p, everything, head, row + i), j
            terms[i, j] = T.cast(t.out[place], "float32") * t.dout[place]
        T.reduce_sum(terms, sums, dim=1)
        for i in T.Parallel(rows):
            lse, infinity = t.lse[b, head, row + i, 0], T.infinity("float32")
            # A query whose scores are all -inf must not get -inf - -inf.
            shift = lse if p.score_mod else lse * LOG2_E
            for copy in [*range(copies)]:
                place = b + copy, head, row + i - copy
                t.delta[place] = sums[i]
                t.shift[place] = T.if_then_else(lse == -infinity, infinity, shift)
        for i, j in T.Parallel(rows, p.dim):
            t.dq_sums[(*query_place(p, everything, head, row + i), j)] = 0


@T.macro
@no_type_check
def _fill(result, sums=None):
    """Converts the sums, or without them writes zeros."""
    dim, count = result.shape[-1], result.shape[0]
    for size in result.shape[1:-1]:
        count *= size
    target = T.reshape(result, (count, dim))
    source = None if sums is None else T.reshape(sums, (count, dim))
    with T.Kernel(T.ceildiv(count, _ROWS_PER_BLOCK)) as x:
        for i, j in T.Parallel(_ROWS_PER_BLOCK, dim):
            row = x * _ROWS_PER_BLOCK + i
            target[row, j] = 0 if source is None else source[row, j]


@T.macro
@no_type_check
def _keys_of(p, t, x, b):
    """A block's sequence, and its tile's number. One that is left over has no keys or room."""
    if p.packed_keys:
        sequence, number, _ = part_at(t.tiles, x)
        return sequence, number
    return sequence_at(p, t, b + p.packed), x


@T.macro
@no_type_check
def _list_query_tiles(p, t, tiles, batch, block_M, block_N):
    batches, heads = tile_lists.sharing(p, batch, p.heads, 1)
    most = T.ceildiv(T.dynamic("queries"), block_M)
    lists = tile_lists.lists_for(batches, heads, tiles, most_tiles=most)
    with T.Kernel(tiles, heads, batches, threads=LISTING_THREADS) as (x, head, b):
        sequence, number = _keys_of(p, t, x, b)
        key = number * block_N
        start, stop = _query_tiles(p, sequence, key, block_M, block_N)[:2]

        def tile_of(n):
            row = (start + n) * block_M
            return Tile(start + n, (head, head), (row, row + block_M - 1), (key, key + block_N - 1))

        where, shape = (b, head, x), (block_M, block_N)
        tile_lists.make_list(p, t, lists, where, sequence, stop - start, tile_of, shape)
    return lists


@T.macro
@no_type_check
def _walk_keys(p, t, dk, dv, block_M, block_N, stages, threads, by_boxes):
    tiles, batch = T.ceildiv(sequences.capacity(p, t), block_N), T.dynamic("batch")
    if p.packed_keys:
        tiles, batch = t.tiles.shape[0], 1
    lists = _list_query_tiles(p, t, tiles, batch, block_M, block_N) if p.mask_mod else None
    # The first keys are usually seen the most. Where only a table tells, a few heads go side by
    # side, so that no long tile starts near the end.
    abreast = math.gcd(p.kv_heads, _HEADS_ABREAST) if p.mask_mod or p.packed else 1
    with T.Kernel(tiles * abreast, p.kv_heads // abreast, batch, threads=threads) as (place, y, b):
        assume_aligned(t.q, t.k, t.v, t.dout)
        x, kv_head = place // abreast, y * abreast + place % abreast
        sequence, number = _keys_of(p, t, x, b)
        key = number * block_N

        def trips_of(head):
            if p.mask_mod:
                return tile_lists.listed(lists, block_M, *tile_lists.sharing(p, b, head, 0), x)
            return _query_tiles(p, sequence, key, block_M, block_N)

        dk_tile, dv_tile = _key_tile(
            p, t, sequence, kv_head, number, trips_of, block_M, block_N, stages
        )
        _store_keys(p, t, dk_tile, dk, sequence, kv_head, number, by_boxes)
        _store_keys(p, t, dv_tile, dv, sequence, kv_head, number, by_boxes)


@tilegen.jit(pass_configs=FAST_MATH)
@no_type_check
def gradients(problem, block_M, block_N, stages, threads, by_boxes=False):
    p = problem

    @p.kernel(
        out=strided("out", p.like_q(p.v_dim), p.dtype),
        lse=T.Tensor(p.like_lse(), "float32"),
        dout=strided("dout", p.like_q(p.v_dim), p.dtype),
    )
    @T.macro
    def gradients(t):
        dq, dk, dv = (T.empty(tensor.shape, p.dtype) for tensor in (t.q, t.k, t.v))
        _prepare(p, t, block_N)
        sums = [T.alloc_global(x.shape, "float32") for x in (dk, dv)] if p.page else []
        for each in sums:
            _fill(each)
        _walk_keys(p, t, *sums or (dk, dv), block_M, block_N, stages, threads, by_boxes)
        for result, each in zip((dq, dk, dv), (t.dq_sums, *sums), strict=False):
            _fill(result, each)
        return dq, dk, dv

    return gradients


def run(call: Call, out: Any, lse: Any, dout: Any, *, tune: bool) -> tuple[Any, Any, Any]:
    call, sizes = call.for_backward(out, lse, dout), call.sizes(tune=tune)
    space = _space if tune else _untuned_space
    dq, dk, dv = choice.run(gradients, call.problem, space, call.inputs, tune=tune, sizes=sizes)
    return dq, dk, dv


def _space(problem: Problem, target: Target) -> list[dict[str, int]]:
    if problem.dtype == "float32":
        return Space(block_M=16, block_N=[32, 16], stages=2, threads=[128, 256]).expand()
    space = Space(block_M=[64, 32, 16], block_N=[128, 64, 32], stages=2, threads=[256, 128])
    configs = space.where(lambda block_N, threads: block_N >= 64 or threads == 256).expand()
    return configs if (usual := _usual_tile(problem, target)) in configs else [usual, *configs]


def _untuned_space(problem: Problem, target: Target) -> list[dict[str, int]]:
    """The tuner's bounds cannot rank tiles by trips that come from tables, or by registers."""
    usual = _usual_tile(problem, target)
    is_known = usual["block_M"] == 128 or usual["stages"] == 3
    is_ranked = problem.dtype == "float32" or (problem.is_plain and not is_known)
    return _space(problem, target) if is_ranked else [usual]


def _usual_tile(problem: Problem, target: Target) -> dict[str, int]:
    is_recent, width = target.has_wgmma or target.has_tcgen05, max(problem.widths)
    if width > 128:
        block_M, block_N, stages = 32 if is_recent else 16, 32, 2
    elif target.has_tcgen05:
        block_M, block_N, stages = 128, 128, 2 if width <= 64 else 1
    elif is_recent or width <= 64:
        block_M, block_N, stages = 64, 128, 2
    else:
        block_M, block_N, stages = 32, 128, 3 if target.shared_bytes > _SMALL_SHARED else 2
    tile = {"block_M": block_M, "block_N": block_N, "stages": stages, "threads": 256}
    # On Blackwell, a second way out of tensor memory costs more than TMA saves.
    return tile | {"by_boxes": True} if problem.packed_keys and target.has_wgmma else tile
