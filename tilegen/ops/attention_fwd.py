"""Attention's forward pass: flash attention, and split-KV for a few queries on a long cache."""

# An eager kernel declares its tensors by annotating its parameters again.
# mypy: disable-error-code="no-redef, valid-type"

from __future__ import annotations

from typing import Any, no_type_check

import tilegen
import tilegen.language as T
from tilegen.hardware.targets import Target
from tilegen.integers import cdiv, next_power_of_2
from tilegen.ops import choice
from tilegen.ops.arrays import Tensor
from tilegen.ops.attention_common import FAST_MATH, LOWEST, Problem, attend, problem_of
from tilegen.runtime.backend import sm_count
from tilegen.tune.space import Space

#: Up to this many queries, a head alone cannot fill a tile.
_DECODING_QUERIES = 8
#: A split of fewer keys costs more to merge than it saves.
_SHORTEST_SPLIT = 256
_MOST_SPLITS = 64
#: Without tuning, tiles are chosen once for these sizes, so that growing ones never recompile.
_TYPICAL = {"batch": 4, "queries": 4096, "keys": 4096, "splits": 8}


@tilegen.jit(pass_configs=FAST_MATH)
@no_type_check
def prefill(Q, K, V, problem, block_M, block_N, stages, threads):
    p, (batch, queries, keys) = problem, T.dynamic("batch, queries, keys")
    Q: p.tensor("q", batch, p.heads, queries, p.dim)
    K: p.tensor("k", batch, p.kv_heads, keys, p.dim)
    V: p.tensor("v", batch, p.kv_heads, keys, p.v_dim)
    Out = T.empty((batch, p.heads, queries, p.v_dim), p.dtype)
    LogSum = T.empty(p.per_query(batch, queries), "float32")

    tiles = T.ceildiv(queries, block_M)
    with T.Kernel(tiles, p.heads, batch, threads=threads) as (bx, head, b):
        p.assume_aligned(Q, K, V)
        # Under a causal mask the last queries have the most work, so they start first.
        # TMA stores only at rows that are plainly not negative.
        row = (T.max(tiles - 1 - bx, 0) if p.causal else bx) * block_M
        level = row + keys - queries
        start = p.reach(level, keys)[0] // block_N
        stop = T.ceildiv(p.reach(level + block_M - 1, keys)[1], block_N)
        q = T.alloc_shared((block_M, p.widths[0]), p.dtype)
        T.copy(Q[b, head, row, 0], q)
        kv = head // p.group

        def position(i):
            return level + i

        out, log_sum = attend(p, q, K, V, b, kv, position, start, stop, block_N, stages, threads)
        T.copy(out, Out[b, head, row, 0])
        T.copy(log_sum, LogSum[b, head, row : row + block_M, 0])
    return Out, LogSum


@tilegen.jit(pass_configs=FAST_MATH)
@no_type_check
def decode(Q, K, V, splits, problem, block_N, stages):
    """Each block attends to its own run of the keys, and a second launch merges the runs."""
    p, (batch, keys) = problem, T.dynamic("batch, keys")
    Q: p.tensor("q", batch, p.heads, p.queries, p.dim)
    K: p.tensor("k", batch, p.kv_heads, keys, p.dim)
    V: p.tensor("v", batch, p.kv_heads, keys, p.v_dim)
    splits: T.int32
    Out = T.empty((batch, p.heads, p.queries, p.v_dim), p.dtype)
    LogSum = T.empty(p.per_query(batch, p.queries), "float32")

    # The queries of all the heads that share their keys are the rows of one product.
    rows = p.group * p.queries
    block_M = min(max(next_power_of_2(rows), 16), 64)
    Parts = T.alloc_global((batch, p.kv_heads, splits, rows, p.v_dim), "float32")
    Shares = T.alloc_global((batch, p.kv_heads, splits, rows), "float32")
    with T.Kernel(splits * T.ceildiv(rows, block_M), p.kv_heads, batch) as (bx, kv, b):
        p.assume_aligned(Q, K, V)
        split, row, level = bx % splits, bx // splits * block_M, keys - p.queries
        first = p.reach(level, keys)[0] // block_N
        steps = T.ceildiv(keys, block_N) - first
        start, stop = first + steps * split // splits, first + steps * (split + 1) // splits
        q = T.alloc_shared((block_M, p.widths[0]), p.dtype)
        for i, j in T.Parallel(*q.shape):
            q[i, j] = Q[b, kv * p.group + (row + i) // p.queries, (row + i) % p.queries, j]

        def position(i):
            return level + (row + i) % p.queries

        out, log_sum = attend(p, q, K, V, b, kv, position, start, stop, block_N, stages, 128)
        T.copy(out, Parts[b, kv, split, row, 0])
        T.copy(log_sum, Shares[b, kv, split, row])

    with T.Kernel(rows, p.kv_heads, batch) as (row, kv, b):
        head, query = kv * p.group + row // p.queries, row % p.queries
        for j in T.Parallel(p.v_dim):
            peak = T.alloc_var("float32", init=LOWEST)
            above, below = T.alloc_var("float32", init=0), T.alloc_var("float32", init=0)
            for split in T.serial(splits):
                peak = T.max(peak, Shares[b, kv, split, row])
            for split in T.serial(splits):
                share = T.exp(Shares[b, kv, split, row] - peak)
                above += share * Parts[b, kv, split, row, j]
                below += share
            Out[b, head, query, j] = T.if_then_else(below == 0, 0.0, above / below)
            if j == 0:
                LogSum[b, head, query, 0] = peak + T.log(below)
    return Out, LogSum


def attention_forward(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    tune: bool = False,
) -> tuple[Any, Any]:
    """`attention`, and each query's log-sum-exp of its scores, for `attention_backward`."""
    query, key, value = Tensor.of("q", q), Tensor.of("k", k), Tensor.of("v", v)
    problem = problem_of(query, key, value, causal, scale, window)
    inputs = [problem.usable(tensor) for tensor in (query, key, value)]
    batch, queries, keys = query.shape[0], query.shape[2], key.shape[2]
    sizes = sizes_for(batch, queries, keys, tune=tune)
    if 0 < queries <= _DECODING_QUERIES:
        # Enough blocks for two on each multiprocessor.
        wanted = cdiv(2 * sm_count(query.array.device or 0), max(batch, 1) * problem.kv_heads)
        seen = min(keys, problem.window or keys)
        inputs.append(max(1, min(wanted, seen // _SHORTEST_SPLIT, _MOST_SPLITS)))
        problem = problem._replace(queries=queries)
        out, log_sum = choice.run(decode, problem, _decode_space, inputs, tune=tune, sizes=sizes)
    else:
        space = _space if tune else _untuned_space
        out, log_sum = choice.run(prefill, problem, space, inputs, tune=tune, sizes=sizes)
    return out, Tensor.of("lse", log_sum).reshaped(query.shape[:3], like=query)


def sizes_for(batch: int, queries: int, keys: int, *, tune: bool) -> dict[str, int]:
    real = {"batch": batch, "queries": queries, "keys": keys}
    return (
        {name: next_power_of_2(max(size, 1)) for name, size in real.items()} if tune else _TYPICAL
    )


def _space(problem: Problem, target: Target) -> Any:
    if problem.dtype == "float32":
        return Space(block_M=[64, 32], block_N=[32, 16], stages=2, threads=128)
    # Widths that are no power of two make the most of the registers, where no mask prefers squares.
    odd = [80, 96] if problem.causal or problem.window else [80, 96, 112, 144, 176]
    space = Space(
        block_M=[*([256] if target.has_tcgen05 else []), 128, 64],
        block_N=[128, 64, 32, *(odd if target.has_wgmma else [])],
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
    return [config for config in configs if config["stages"] == 2 or not is_recent]


def _decode_space(problem: Problem, target: Target) -> Space:
    return Space(block_N=[64, 128, 32], stages=[2, 3, 4])
