"""The tiles that a block's loop visits: a range, or under a `mask_mod` a list.

A launch before the main one makes each list. It leaves out the tiles that are wholly masked, and
puts those that are wholly visible first, so that only the last trips evaluate the mask.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, no_type_check

import tilegen.language as T
from tilegen.ops.flash import intervals
from tilegen.ops.flash.problem import MOST_TOKENS, Problem
from tilegen.ops.flash.sequences import Sequence

LISTING_THREADS = 256
#: A tile's kind. A sum of the first three counts the tiles of each kind.
_HIDDEN, _VISIBLE, _MASKED, _UNDECIDED = 0, 1, 1 << 16, -1
_BAND_ROWS = 16
#: A list begins with the number of its tiles, and the number of those that need no mask.
_HEADER = 2


#: The first and the last of something.
Span = tuple[Any, Any]


class Trips(NamedTuple):
    start: Any
    stop: Any
    #: From a trip, the number of its tile.
    tile: Callable[[Any], Any] = lambda step: step
    first_masked: Any = 0


class Tile(NamedTuple):
    """A tile of scores."""

    number: Any
    heads: Span
    queries: Span
    keys: Span


def lists_for(*shape: Any, most_tiles: Any) -> Any:
    """The last axis spares the compiler a second kernel, for lists of an odd length."""
    return T.alloc_global((*shape, _HEADER + most_tiles, 1), "int32")


def sharing(p: Problem, batch: Any, head: Any, otherwise: int) -> tuple[Any, Any]:
    """Sequences and heads that `mask_mod` cannot tell apart share their lists."""
    assert p.mask_mod
    by_batch = p.is_ragged or p.mask_mod.uses("batch")
    return batch if by_batch else otherwise, head if p.mask_mod.uses("head") else otherwise


@T.macro
@no_type_check
def listed(lists, size, *where):
    """The trips over a list of tiles of `size` tokens. Masked ones lie backwards from its end."""
    count, visible = lists[(*where, 0, 0)], lists[(*where, 1, 0)]

    def tile(step):
        place = T.if_then_else(step < visible, _HEADER + step, lists.shape[-2] - 1 - step + visible)
        return T.clamp(lists[(*where, place, 0)], 0, MOST_TOKENS // size)

    return Trips(0, count, tile, visible)


def is_inside(p: Problem, sequence: Sequence, queries: Span, keys: Span) -> Any:
    """Whether nothing but `mask_mod` can hide a part of a tile."""
    (first, last), (left, right), end = queries, keys, sequence.keys
    first, last = sequence.level + first, sequence.level + T.min(last, sequence.queries - 1)
    return (right < end) & p.sees(first, right, end) & p.sees(last, left, end)


def _kind(is_any_seen: Any, are_all_seen: Any, otherwise: Any) -> Any:
    return T.if_then_else(is_any_seen, T.if_then_else(are_all_seen, _VISIBLE, otherwise), _HIDDEN)


@T.macro
@no_type_check
def _kind_by_intervals(p, t, sequence, tile, undecided):
    queries = tile.queries[0], T.min(tile.queries[1], sequence.queries - 1)
    keys = tile.keys[0], T.min(tile.keys[1], sequence.keys - 1)
    always, ever = intervals.mask_bounds(p.mask_mod, t, sequence.index, tile.heads, queries, keys)
    otherwise = T.if_then_else(always, _MASKED, undecided)
    return _kind(ever, always & is_inside(p, sequence, tile.queries, tile.keys), otherwise)


@T.macro
@no_type_check
def _kind_by_elements(p, t, sequence, tile, shape):
    """The whole block evaluates the mask. Bit 0 says that something is seen, and bit 1 hidden."""
    flags = T.alloc_fragment((_BAND_ROWS, shape[1]), "int32")
    by_row, found = T.alloc_fragment((_BAND_ROWS,), "int32"), T.alloc_fragment((1,), "int32")
    T.clear(flags)
    for band in T.serial(0, shape[0], _BAND_ROWS):
        for i, j in T.Parallel(*flags.shape):
            query, key = T.min(tile.queries[0] + band + i, sequence.queries - 1), tile.keys[0] + j
            seen = p.mask_mod.value(t, sequence.index, tile.heads[0], query, key)
            seen &= p.sees(sequence.level + query, key, sequence.keys)
            flags[i, j] |= T.if_then_else(seen, 1, 2)
    T.reduce_bitor(flags, by_row, dim=1)
    T.reduce_bitor(by_row, found, dim=0)
    return _kind(found[0] != 2, found[0] == 1, _MASKED)


@T.macro
@no_type_check
def make_list(p, t, lists, where, sequence, count, tile_of, shape=None):
    """Fills the list at `where` with those that are needed of `tile_of(n)`, for n under `count`.

    With the `shape` of a tile of one head, elements settle what intervals leave open.
    """
    looks_closer = shape is not None and not intervals.are_tight(p.mask_mod)
    kinds = T.alloc_shared((LISTING_THREADS,), "int32")
    sums = T.alloc_shared((LISTING_THREADS,), "int32")
    visible, masked = T.alloc_var("int32", init=0), T.alloc_var("int32", init=0)
    for base in T.serial(0, count, LISTING_THREADS):
        for i in T.Parallel(LISTING_THREADS):
            kinds[i] = _HIDDEN
            if base + i < count:
                undecided = _UNDECIDED if looks_closer else _MASKED
                kinds[i] = _kind_by_intervals(p, t, sequence, tile_of(base + i), undecided)
        if looks_closer:
            for n in T.serial(T.min(count - base, LISTING_THREADS)):
                if kinds[n] == _UNDECIDED:
                    kind = _kind_by_elements(p, t, sequence, tile_of(base + n), shape)
                    for _ in T.Parallel(1):
                        kinds[n] = kind
        T.cumsum(kinds, sums)
        for i in T.Parallel(LISTING_THREADS):
            if kinds[i] != _HIDDEN:
                early = _HEADER - 1 + visible + sums[i] % _MASKED
                late = lists.shape[-2] - masked - sums[i] // _MASKED
                place = early if kinds[i] == _VISIBLE else late
                lists[(*where, place, 0)] = tile_of(base + i).number
        visible += sums[LISTING_THREADS - 1] % _MASKED
        masked += sums[LISTING_THREADS - 1] // _MASKED
    for field in T.Parallel(_HEADER):
        lists[(*where, field, 0)] = visible + masked if field == 0 else visible
