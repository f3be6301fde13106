"""Where each sequence lies, and which block works on which part of it.

The host never sees a length. Where the blocks' work depends on the lengths, it sizes the grid for
the most parts that there can be, and a first launch of one block fills a table with the real ones.
"""

from __future__ import annotations

from typing import Any, NamedTuple, no_type_check

import tilegen.language as T
from tilegen.ops.flash.problem import MOST_TOKENS, Problem

#: The sequences that the first launch takes at a time, one for each thread.
PLANNING_THREADS = 128
_INT_MAX = 2**31 - 1


class Sequence(NamedTuple):
    """Every field is within the arrays, whatever the caller's lengths are."""

    #: Its place in the batch.
    index: Any
    #: Where it starts among packed tokens, or else 0.
    first_query: Any
    queries: Any
    #: Likewise; but in a paged cache, where its row of the block table starts.
    first_key: Any
    keys: Any
    #: The rows of k that are its own, whether they hold keys or not.
    room: Any

    @property
    def level(self) -> Any:
        """The position of its first query among the keys."""
        return self.keys - self.queries


class Part(NamedTuple):
    """A block's share of a sequence. A block that is left over has a `count` of 0."""

    sequence: Sequence
    number: Any
    count: Any


_FIELDS = len(Sequence._fields) + 2


def capacity(p: Problem, t: Any) -> Any:
    """The most keys that a sequence can have."""
    if p.page:
        return T.clamp(t.table_width, 0, MOST_TOKENS // p.page) * p.page
    return _bounded(T.dynamic("keys")) if p.is_ragged else T.dynamic("keys")


def _bounded(value: Any) -> Any:
    """Changes no value, but lets the compiler see that indices need neither a sign nor 64 bits."""
    return T.clamp(value, 0, MOST_TOKENS)


def _table_row(p: Problem, t: Any, b: Any) -> Any:
    return _bounded(b * t.table_stride) if p.page else 0


def entries(p: Problem) -> Any:
    """The tokens before and after those of a packed batch count as two more sequences.

    They see nothing, and so their results are zeros.
    """
    return T.dynamic("batch") + 2 * p.packed


def parts_table(rows: Any) -> Any:
    return T.alloc_global((rows, _FIELDS), "int32")


@T.macro
@no_type_check
def part_at(table, slot):
    index, first_query, queries, first_key, keys, room, number, count = (
        _bounded(table[slot, field]) for field in [*range(_FIELDS)]
    )
    return Part(Sequence(index, first_query, queries, first_key, keys, room), number, count)


def _record(table: Any, slot: Any, part: Part) -> None:
    for field, value in enumerate((*part.sequence, part.number, part.count)):
        table[slot, field] = value


@T.macro
@no_type_check
def sequence_at(p, t, entry):
    if p.packed:
        return part_at(t.sequences, entry).sequence
    room = capacity(p, t)
    keys = T.clamp(t.key_lengths[entry], 0, room) if p.has_lengths else room
    first_key = _table_row(p, t, entry)
    return Sequence(entry, 0, T.dynamic("queries"), first_key, keys, room)


@T.macro
@no_type_check
def _running_edges(starts, size, base, edges):
    """Edges `base` and on of 0, `*starts`, `size`, none less than the one before."""
    reached = edges[PLANNING_THREADS - 1] if base > 0 else 0
    for i in T.Parallel(PLANNING_THREADS):
        given = size if base + i > starts.shape[0] else starts[base + i - 1]
        edges[i] = T.clamp(given, reached, size)
    T.cummax(edges)


@T.macro
@no_type_check
def unpack(p, t):
    """Fills `t.sequences`, from the offsets of a packed batch."""
    batch, room = T.dynamic("batch"), capacity(p, t)
    query_edges = T.alloc_shared((PLANNING_THREADS,), "int32")
    key_edges = T.alloc_shared((PLANNING_THREADS,), "int32")
    for base in T.serial(0, entries(p), PLANNING_THREADS - 1):
        _running_edges(t.cu_seqlens_q, T.dynamic("queries"), base, query_edges)
        if p.has_key_starts:
            _running_edges(t.cu_seqlens_k, _INT_MAX if p.page else room, base, key_edges)
        for i in T.Parallel(PLANNING_THREADS - 1):
            b = base + i - 1
            is_real = (b >= 0) & (b < batch)
            span = T.min(key_edges[i + 1] - key_edges[i], room) if p.has_key_starts else room
            keys = T.clamp(t.key_lengths[b], 0, span) if p.has_lengths else span
            sequence = Sequence(
                T.max(b, 0),
                query_edges[i],
                query_edges[i + 1] - query_edges[i],
                key_edges[i] if p.packed_keys else _table_row(p, t, b if is_real else 0),
                keys if is_real else 0,
                span if is_real or p.packed_keys else 0,
            )
            _record(t.sequences, base + i, Part(sequence, 0, 0))


@T.macro
@no_type_check
def total_of(p, t, size_of):
    """The sum of `size_of(sequence)`, in every thread."""
    sizes = T.alloc_fragment((PLANNING_THREADS,), "int32")
    total = T.alloc_fragment((1,), "int32")
    T.clear(sizes)
    for base in T.serial(0, entries(p), PLANNING_THREADS):
        for i in T.Parallel(PLANNING_THREADS):
            if base + i < entries(p):
                sizes[i] += size_of(sequence_at(p, t, base + i))
    T.reduce_sum(sizes, total, dim=0)
    return total[0]


@T.macro
@no_type_check
def deal(p, t, count_parts, table, homes=None):
    """Gives each sequence `count_parts(sequence)` rows of `table`, one after another.

    `homes` gets a row for each sequence, whose `number` is the first of those.
    """
    counts = T.alloc_fragment((PLANNING_THREADS,), "int32")
    ends = T.alloc_shared((PLANNING_THREADS,), "int32")
    taken = T.alloc_var("int32", init=0)
    for base in T.serial(0, entries(p), PLANNING_THREADS):
        for i in T.Parallel(PLANNING_THREADS):
            counts[i] = 0
            if base + i < entries(p):
                counts[i] = count_parts(sequence_at(p, t, base + i))
        T.cumsum(counts, ends)
        for i in T.Parallel(PLANNING_THREADS):
            if base + i < entries(p):
                sequence, count = sequence_at(p, t, base + i), counts[i]
                first = taken + ends[i] - count
                if homes is not None:
                    _record(homes, base + i, Part(sequence, first, count))
                for number in T.serial(count):
                    _record(table, first + number, Part(sequence, number, count))
        taken += ends[PLANNING_THREADS - 1]
    for slot, field in T.Parallel(table.shape[0] - taken, _FIELDS):
        table[taken + slot, field] = 0
