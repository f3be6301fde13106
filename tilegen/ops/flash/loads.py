"""Tiles of one sequence's tokens, out of dense, packed, paged and quantised tensors."""

from __future__ import annotations

import math
from typing import Any, no_type_check

import tilegen.language as T
from tilegen.ops.flash.problem import MOST_TOKENS, Problem, assume_aligned
from tilegen.ops.flash.sequences import Sequence, capacity, sequence_at


def query_place(p: Problem, sequence: Sequence, head: Any, query: Any) -> tuple[Any, ...]:
    """The indices of a row of q, or of a tensor like it."""
    return (sequence.first_query + query, head) if p.packed else (sequence.index, head, query)


def lse_place(p: Problem, sequence: Sequence, head: Any, query: Any) -> tuple[Any, ...]:
    return 0 if p.packed else sequence.index, head, sequence.first_query + query


def key_place(
    p: Problem, t: Any, sequence: Sequence, head: Any, number: Any, i: Any, rows: int
) -> tuple[Any, ...]:
    """The indices in k or v of row `i` of a tile, which is the `number`th of `rows` rows."""
    if p.packed_keys:
        return sequence.first_key + number * rows + i, head
    if not p.page:
        return sequence.index, head, number * rows + i
    # Spelt in runs that no page divides, so that the compiler sees the boxes.
    run = math.gcd(p.page, rows)
    runs, in_page = number * (rows // run) + i // run, p.page // run
    page = t.block_table[sequence.first_key + runs // in_page]
    return page, head, runs % in_page * run + i % run


def box(tensor: Any, corner: tuple[Any, ...], tile: Any) -> Any:
    """The slice of the tile's shape whose first row has the indices `corner`."""
    (rows, width), axis = tile.shape, 0 if len(corner) == 2 else 2
    place = list(corner)
    place[axis] = slice(corner[axis], corner[axis] + rows)
    return tensor[(*place, slice(0, width))]


@T.macro
@no_type_check
def load_keys(p, t, cache, tile, sequence, head, number, *, cleared):
    """With `cleared`, the rows that no query can see are zeros, since 0 times NaN is NaN."""
    rows, cleared = tile.shape[0], cleared and p.is_ragged
    if not (p.page or cleared):
        T.copy(box(cache, key_place(p, t, sequence, head, number, 0, rows), tile), tile)
        return
    # A server may reuse the pages that a window has left behind.
    key, first = number * rows, p.reach(sequence.level, sequence.keys)[0]
    for i, j in T.Parallel(*tile.shape):
        value = cache[(*key_place(p, t, sequence, head, number, i, rows), j)]
        is_used = key + i < sequence.keys
        if p.window:
            is_used &= key + i >= first
        tile[i, j] = T.if_then_else(is_used, value, 0) if cleared else value


def column(p: Problem, name: str, j: Any) -> Any:
    """The column of "k" or "v" that is column `j` of its tile when decoding.

    Any order does, if q or the result has it too. In this one, the bytes that a thread widens for
    `mma.sync` lie side by side.
    """
    dim = p.dim if name == "k" else p.v_dim
    if not p.cache_dtype or p.decoding_rows == 64 or dim not in (32, 64, 128, 256):
        return j
    if name == "k":
        return j % 8 // 2 * (dim // 4) + j // 8 * 2 + j % 2
    run = dim // 4
    return j // run * run + j % 8 * (run // 8) + j % run // 8


@T.macro
@no_type_check
def load_cache(p, t, name, tile, sequence, head, number, *, cleared, decodes):
    """A tile of `t.k` or `t.v` in the queries' dtype, with the scales that each key has."""
    cache, is_scaled = getattr(t, name), getattr(p, f"{name}_scale") == "keys"
    if p.widened and not decodes:
        T.copy(getattr(t, f"wide_{name}")[sequence.index, head, number * tile.shape[0], 0], tile)
        return
    if not (p.cache_dtype or is_scaled):
        load_keys(p, t, cache, tile, sequence, head, number, cleared=cleared)
        return
    stored = T.alloc_shared(tile.shape, cache.dtype)
    load_keys(p, t, cache, stored, sequence, head, number, cleared=cleared)
    if is_scaled:
        scales = T.alloc_shared((tile.shape[0], 1), "float32")
        load_keys(
            p, t, getattr(t, f"{name}_scale"), scales, sequence, head, number, cleared=cleared
        )
    for i, j in T.Parallel(*tile.shape):
        value = stored[i, column(p, name, j) if decodes else j]
        tile[i, j] = value * scales[i, 0] if is_scaled else value


@T.macro
@no_type_check
def widen_cache(p, t, block_N, fewest_queries):
    """A launch that fills `t.wide_k` and `t.wide_v` with the tiles that `load_cache` would make.

    Each is then converted once, and not for every tile of queries.
    """
    batch, plain = T.dynamic("batch"), p._replace(widened=False)
    tiles = T.ceildiv(T.min(capacity(p, t), MOST_TOKENS), block_N)
    t.wide_k, t.wide_v = (
        T.alloc_global((batch, p.kv_heads, tiles * block_N, width), p.dtype) for width in p.widths
    )
    with T.Kernel(tiles * batch, p.kv_heads, threads=256, name="widen") as (x, head):
        assume_aligned(t.k, t.v)
        b, number = divmod(x, T.max(tiles, 1))
        sequence, key = sequence_at(p, t, b + p.packed), number * block_N
        first = p.reach(sequence.level, sequence.keys)[0]
        if sequence.queries >= fewest_queries and first < key + block_N and key < sequence.keys:
            for name, wide in [("k", t.wide_k), ("v", t.wide_v)]:
                tile = T.alloc_fragment((block_N, wide.shape[-1]), p.dtype)
                load_cache(
                    plain, t, name, tile, sequence, head, number, cleared=True, decodes=False
                )
                T.copy(tile, wide[b, head, key, 0])


def head_scale(p: Problem, t: Any, name: str, sequence: Sequence, head: Any) -> Any:
    """The scale that all of one head's keys or values have in common, or None."""
    kind = getattr(p, f"{name}_scale")
    if kind in (None, "keys"):
        return None
    scale = getattr(t, f"{name}_scale")
    if kind == "number":
        return scale
    return scale[(sequence.index * p.kv_heads + head) % T.max(scale.shape[0], 1)]
