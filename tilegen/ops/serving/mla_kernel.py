"""The kernel of `mla_decode`. All heads share one cache, whose rows are both keys and values.

The lengths are known only on the device, so the work is shared out there, in three launches:

1. The sequences' tiles of keys are numbered end to end, and cut into one equal run for each worker.
2. Each worker attends to its run. It finishes the sequences that lie within it, and leaves a part
   for the one at each end that a neighbour shares (split-KV).
3. The parts are merged.
"""

# An eager kernel declares its tensors by annotating its parameters again.
# mypy: disable-error-code="no-redef, valid-type"

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple, no_type_check

import tilegen
import tilegen.language as T

#: The running maximum starts finite, so that a masked row never gives inf - inf.
_LOWEST = -1e30
#: What it costs to start and end a sequence, and to merge parts, in tiles of keys.
_OVERHEAD, _MERGING = 2, 4
#: A run of fewer keys costs more to merge than it saves.
_SHORTEST_RUN = 256
#: The sequences that the first launch numbers at once.
_SCAN = 256


class Problem(NamedTuple):
    """What is compiled in. The batch and the cache's sizes are read at each launch."""

    heads: int
    queries: int
    dim: int
    v_dim: int
    dtype: str
    scale: float
    causal: bool
    has_lengths: bool
    #: The tokens in a page, if the cache has pages.
    page: int | None
    token_stride: int
    multiprocessors: int

    @property
    def alignment(self) -> int:
        """What divides the stride of the pages or sequences, in elements: up to 16 bytes' worth."""
        return math.gcd(self.token_stride, 8)

    @property
    def rows(self) -> int:
        return self.heads * self.queries

    @property
    def widths(self) -> tuple[int, int]:
        """The columns of the tile that is both keys and values, and of the rest of the keys."""
        both = T.align_up(self.v_dim, 64)
        return both, T.align_up(max(self.dim - both, 0), 16)


class Sequences(NamedTuple):
    """The cache, as a kernel reads it."""

    problem: Problem
    cache: Any
    lengths: Any
    table: Any
    pitch: Any
    capacity: Any

    def length(self, b: Any) -> Any:
        if self.problem.has_lengths:
            return T.max(T.min(self.lengths[b], self.capacity), 0)
        return self.capacity

    def element(self, b: Any, key: Any, i: Any, column: Any, rows: int) -> Any:
        """Of row i, in the tile of `rows` tokens that starts at `key`."""
        if not (page := self.problem.page):
            return self.cache[b, key + i, column]
        # Spelt in runs that no page divides, so that the compiler sees the boxes.
        run = math.gcd(page, rows)
        start = key + i // run * run
        token = (start % page if run < page else 0) + i % run
        return self.cache[self.table[b * self.pitch + start // page], token, column]


@T.macro
@no_type_check
def _share_out(sequences, batch, workers, block_N):
    """`Starts` gets the number of each sequence's first tile.

    `Firsts` gets the sequence in which each worker's run starts, and lastly the runs' length.
    """
    Starts = T.alloc_global((batch + 1,), "int32")
    Firsts = T.alloc_global((workers + 1,), "int32")
    with T.Kernel(1, threads=_SCAN, name="mla_share_out"):
        sums = T.alloc_shared((_SCAN,), "int32")
        longest = T.alloc_fragment((1,), "int32")
        total = T.alloc_var("int32", init=0)
        T.clear(longest)
        for first in T.serial(0, batch + 1, _SCAN):
            for i in T.Parallel(_SCAN):
                b = first + i - 1
                cost = T.ceildiv(sequences.length(b), block_N) + _OVERHEAD
                sums[i] = cost if 0 <= b < batch else 0
            T.reduce_max(sums, longest, clear=False)
            T.cumsum(sums)
            for i in T.Parallel(_SCAN):
                Starts[first + i] = total + sums[i]
            total += sums[_SCAN - 1]
        even = T.max(T.ceildiv(total, workers), _SHORTEST_RUN // block_N)
        # Where it costs less than a merge, all count as the longest, and no sequence is cut.
        whole = T.ceildiv(batch, workers) * longest[0]
        run = whole if 0 < whole <= even + _MERGING else even
        if run == whole:
            for b in T.Parallel(batch + 1):
                Starts[b] = b * longest[0]
        for worker in T.Parallel(workers + 1):
            Firsts[worker] = batch if worker < workers else run
        for b in T.Parallel(batch):
            for worker in T.serial(T.ceildiv(Starts[b], run), T.ceildiv(Starts[b + 1], run)):
                Firsts[worker] = b
    return Starts, Firsts


@T.macro
@no_type_check
def _attend(p, Q, sequences, b, row, start, stop, block_M, block_N, stages, masks_loads):
    """Flash attention over a run of a sequence's tiles. Gives the rows, and their log-sum-exp."""
    (width, rest), length = p.widths, sequences.length(b)
    policy = T.GemmWarpPolicy.FullCol
    q = T.alloc_shared((block_M, width), p.dtype)
    cache = T.alloc_shared((block_N, width), p.dtype)
    if rest:
        q_rest = T.alloc_shared((block_M, rest), p.dtype)
        cache_rest = T.alloc_shared((block_N, rest), p.dtype)
    weights = T.alloc_shared((block_M, block_N), p.dtype)
    scores = T.alloc_fragment((block_M, block_N), "float32")
    out = T.alloc_fragment((block_M, width), "float32")
    peak, shrink, total = [T.alloc_fragment((block_M,), "float32") for _ in range(3)]
    # A positive scale keeps the order of the scores, so it can wait for the exponential's FMA.
    early, late = (None, p.scale) if p.scale > 0 else (p.scale, 1.0)
    exponent = late * math.log2(math.e)

    T.copy(Q[b, row, 0], q)
    if rest:
        T.copy(Q[b, row, width], q_rest)
    T.fill(peak, _LOWEST)
    T.clear(total)
    T.clear(out)
    for step in T.Pipelined(start, stop, num_stages=stages):
        key = step * block_N
        for i, j in T.Parallel(block_N, width):
            value = sequences.element(b, key, i, j, block_N)
            cache[i, j] = T.if_then_else(key + i < length, value, 0) if masks_loads else value
        if rest:
            for i, j in T.Parallel(block_N, rest):
                cache_rest[i, j] = sequences.element(b, key, i, width + j, block_N)
        T.gemm(q, cache, scores, transpose_B=True, clear_accum=True, policy=policy)
        if rest:
            T.gemm(q_rest, cache_rest, scores, transpose_B=True, policy=policy)
        for i, j in T.Parallel(block_M, block_N):
            hidden = p.queries - 1 - (row + i) % p.queries if p.causal else 0
            score = scores[i, j] if early is None else scores[i, j] * early
            scores[i, j] = T.if_then_else(key + j < length - hidden, score, -T.infinity("float32"))

        T.copy(peak, shrink)
        T.reduce_max(scores, peak, dim=1, clear=False)
        for i in T.Parallel(block_M):
            shrink[i] = T.exp2((shrink[i] - peak[i]) * exponent)
            total[i] *= shrink[i]
        for i, j in T.Parallel(block_M, block_N):
            scores[i, j] = T.exp2(scores[i, j] * exponent - peak[i] * exponent)
        T.reduce_sum(scores, total, dim=1, clear=False)
        T.copy(scores, weights)
        # A weight of zero would not cancel a NaN.
        if not masks_loads and key + block_N > length:
            for band in T.serial(T.max(length - key, 0) // 8, block_N // 8):
                for i, j in T.Parallel(8, width):
                    if key + 8 * band + i >= length:
                        cache[8 * band + i, j] = 0
        for i, j in T.Parallel(block_M, width):
            out[i, j] *= shrink[i]
        T.gemm(weights, cache, out, policy=policy)

    for i in T.Parallel(block_M):
        shrink[i] = T.if_then_else(total[i] == 0, 0.0, 1 / total[i])
        total[i] = peak[i] * late + T.log(total[i])
    for i, j in T.Parallel(block_M, width):
        out[i, j] *= shrink[i]
    return out, total


@T.macro
@no_type_check
def _add_parts(out, log_sum, Parts, LogSums, row, workers, last):
    """Merges those workers' parts into `out`. All their loads are in flight together."""
    # Outside a tensor, loads give zeros.
    places = [T.if_then_else(worker <= last, worker, Parts.shape[0]) for worker in workers]
    absent = [T.if_then_else(worker <= last, 0.0, -math.inf) for worker in workers]
    shares = [T.alloc_fragment(log_sum.shape, "float32") for _ in range(len(places) + 1)]
    for i in T.Parallel(*log_sum.shape):
        sums = [
            LogSums[at, 1, row + i] + penalty for at, penalty in zip(places, absent, strict=True)
        ]
        peak = functools.reduce(T.max, [log_sum[i], *sums], _LOWEST)
        weights = [T.exp(each - peak) for each in (log_sum[i], *sums)]
        total = sum(weights)
        inverse = T.if_then_else(total == 0, 0.0, 1 / total)
        for share, weight in zip(shares, weights, strict=True):
            share[i] = weight * inverse
        log_sum[i] = peak + T.log(total)
    for i, j in T.Parallel(*out.shape):
        parts = [out[i, j], *[Parts[at, row + i, j] for at in places]]
        out[i, j] = sum([share[i] * part for share, part in zip(shares, parts, strict=True)])


@T.macro
@no_type_check
def _merge(p, Starts, Firsts, Parts, LogSums, Out, batch, rows, at_once):
    """A block merges so many rows of one sequence, and reads `at_once` parts at a time."""
    with T.Kernel(
        batch, T.ceildiv(p.rows, rows), threads=min(64 * rows, 256), name="mla_merge"
    ) as (b, by):
        run = T.max(Firsts[Parts.shape[0]], 1)
        first, last = Starts[b] // run, (Starts[b + 1] - _OVERHEAD - 1) // run
        if first < last:
            out = T.alloc_fragment((rows, p.widths[0]), "float32")
            log_sum = T.alloc_fragment((rows,), "float32")
            T.copy(Out[b, by * rows, 0], out)
            T.copy(LogSums[first, 0, by * rows], log_sum)
            for start in T.serial(first + 1, last + 1, at_once):
                workers = [start + n for n in range(at_once)]
                _add_parts(out, log_sum, Parts, LogSums, by * rows, workers, last)
            T.copy(out, Out[b, by * rows, 0])


@tilegen.jit(pass_configs={"tl.enable_fast_math": True})
@no_type_check
def decode(
    Q, Cache, Lengths, Table, pages, pitch, problem, block_M, block_N, stages, threads, masks_loads
):
    """The block table is flat. Each sequence has `pages` entries, `pitch` after the last one's.

    With `masks_loads`, the load role clears the rows past a sequence's end. That costs it
    registers, but a tile that the compute role clears can have no issuer.
    """
    p, (batch, stride) = problem, T.dynamic("batch, stride")
    shape = (T.dynamic("all_pages"), p.page) if p.page else (batch, T.dynamic("tokens"))
    Q: T.Tensor((batch, p.rows, p.dim), p.dtype)
    Cache: T.StridedTensor((*shape, p.dim), (stride, p.token_stride, 1), p.dtype)
    if p.has_lengths:
        Lengths: T.Tensor((batch,), "int32")
    if p.page:
        Table: T.Tensor((T.dynamic("entries"),), "int32")
        pages: T.int32
        pitch: T.int32
    Out = T.empty((batch, p.rows, p.v_dim), p.dtype)

    capacity = pages * p.page if p.page else shape[1]
    sequences = Sequences(p, Cache, Lengths, Table, pitch, capacity)
    row_tiles = T.ceildiv(p.rows, block_M)
    workers = max(p.multiprocessors // row_tiles, 1)
    # A sequence's first part waits in Out. A worker's run starts with at most one later part, and
    # ends with at most one first part. It has a log-sum-exp for each.
    Parts = T.alloc_global((workers, p.rows, p.v_dim), p.dtype)
    LogSums = T.alloc_global((workers, 2, p.rows), "float32")
    Starts, Firsts = _share_out(sequences, batch, workers, block_N)

    with T.Kernel(row_tiles, workers, threads=threads, name="mla_decode") as (bx, worker):
        if p.alignment > 1:
            T.assume(stride % p.alignment == 0)
        if threads <= 128:
            # The block has its multiprocessor to itself, so the load role need not go short.
            T.disable_warp_group_reg_alloc()
        run, row = Firsts[workers], bx * block_M
        end = T.min(Firsts[worker + 1] + 1, batch) if worker + 1 < workers else batch
        for b in T.serial(T.max(Firsts[worker], 0), end):
            # The run, counted from this sequence's first tile.
            start, tiles = worker * run - Starts[b], Starts[b + 1] - Starts[b] - _OVERHEAD
            if -run < start < T.max(tiles, 1):
                span = T.max(start, 0), T.min(start + run, tiles)
                tiling = block_M, block_N, stages, masks_loads
                out, log_sum = _attend(p, Q, sequences, b, row, *span, *tiling)
                if start <= 0:
                    T.copy(out, Out[b, row, 0])
                else:
                    T.copy(out, Parts[worker, row, 0])
                if start > 0 or start + run < tiles:
                    T.copy(log_sum, LogSums[worker, T.cast(start > 0, "int32"), row])
    # A few sequences have many parts each, and many have few. A launch with no blocks is left out.
    few = T.if_then_else(batch * 6 < workers, batch, 0)
    _merge(p, Starts, Firsts, Parts, LogSums, Out, few, rows=1, at_once=16)
    _merge(p, Starts, Firsts, Parts, LogSums, Out, batch - few, rows=8, at_once=2)
    return Out
