"""Attention's backward pass.

With P the weights and D = rowsum(dOut * Out),

    dV = P.T @ dOut    dS = scale * P * (dOut @ V.T - D)    dK = dS.T @ Q    dQ = dS @ K

A block owns a tile of keys and walks over the queries that see them. It works on P.T and dS.T, so
that both feed the next product from registers. Many blocks add to dQ, in float32 and in any order.
"""

# An eager kernel declares its tensors by annotating its parameters again.
# mypy: disable-error-code="no-redef, valid-type"

from __future__ import annotations

import math
from typing import Any, no_type_check

import tilegen
import tilegen.language as T
from tilegen.errors import ArgumentError
from tilegen.hardware.targets import Target
from tilegen.ops import choice
from tilegen.ops.arrays import Tensor
from tilegen.ops.attention_common import FAST_MATH, ROWS, Problem, problem_of
from tilegen.ops.attention_fwd import sizes_for
from tilegen.tune.space import Space

_ROWS_PER_BLOCK = 32
_LOG2_E = math.log2(math.e)


def _place(b: Any, head: Any, query: Any) -> tuple[Any, ...]:
    return b, head, query // _ROWS_PER_BLOCK, query % _ROWS_PER_BLOCK


@T.macro
@no_type_check
def _key_tile(p, Q, K, V, Shift, dOut, D, dQ, b, kv, key, block_M, block_N, stages):
    """Adds one tile of keys' terms to dQ, and gives their own gradients."""
    queries, keys, (width, v_width) = Q.shape[2], K.shape[2], p.widths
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

    level, behind = key + queries - keys, 1 if p.causal else p.window
    start = T.max(level - behind + 1, 0) // block_M if behind else 0
    end = T.min(level + block_N - 1 + p.window, queries) if p.window else queries
    T.copy(K[b, kv, key, 0], k)
    T.copy(V[b, kv, key, 0], v)
    T.clear(dk)
    T.clear(dv)
    for head in T.serial(kv * p.group, (kv + 1) * p.group):
        for step in T.Pipelined(start, T.ceildiv(end, block_M), num_stages=stages):
            row = step * block_M
            T.copy(Q[b, head, row, 0], q)
            T.copy(dOut[b, head, row, 0], d_out)

            T.gemm(k, q, weights, transpose_B=True, clear_accum=True, policy=ROWS)
            for j, i in T.Parallel(block_N, block_M):
                seen = p.sees(row + i + keys - queries, key + j, keys)
                power = weights[j, i] * (p.scale * _LOG2_E) - Shift[_place(b, head, row + i)]
                weights[j, i] = T.if_then_else(seen, T.exp2(power), 0.0)
            T.copy(weights, narrow)
            T.gemm(narrow, d_out, dv, policy=ROWS)

            T.gemm(v, d_out, d_weights, transpose_B=True, clear_accum=True, policy=ROWS)
            for j, i in T.Parallel(block_N, block_M):
                ds[j, i] = weights[j, i] * (d_weights[j, i] - D[_place(b, head, row + i)]) * p.scale
            T.gemm(ds, q, dk, policy=ROWS)

            T.copy(ds, ds_shared)
            T.gemm(ds_shared, k, dq, transpose_A=True, clear_accum=True)
            T.atomic_add(dQ[b, head, row, 0], dq)
    return dk, dv


# With a second loop for the masked trips, ptxas serialises these products on sm_90a (C7511).
@tilegen.jit(pass_configs={**FAST_MATH, "tilegen.split_masks": False})
@no_type_check
def gradients(Q, K, V, Out, LogSum, dOut, problem, block_M, block_N, stages, threads):
    p, (batch, queries, keys) = problem, T.dynamic("batch, queries, keys")
    Q: p.tensor("q", batch, p.heads, queries, p.dim)
    K: p.tensor("k", batch, p.kv_heads, keys, p.dim)
    V: p.tensor("v", batch, p.kv_heads, keys, p.v_dim)
    Out: p.tensor("out", batch, p.heads, queries, p.v_dim)
    LogSum: T.Tensor(p.per_query(batch, queries), "float32")
    dOut: p.tensor("d_out", batch, p.heads, queries, p.v_dim)
    dQ, dK, dV = T.empty(Q.shape, p.dtype), T.empty(K.shape, p.dtype), T.empty(V.shape, p.dtype)
    rows, by_queries = _ROWS_PER_BLOCK, (T.ceildiv(queries, _ROWS_PER_BLOCK), p.heads, batch)
    # In whole blocks of rows, TMA can load these two whatever the number of queries.
    padded = batch, p.heads, by_queries[0], rows
    D, Shift = T.alloc_global(padded, "float32"), T.alloc_global(padded, "float32")
    Sums = T.alloc_global(Q.shape, "float32")

    with T.Kernel(*by_queries) as (bx, head, b):
        p.assume_aligned(Out, dOut)
        terms = T.alloc_fragment((rows, p.widths[1]), "float32")
        sums = T.alloc_fragment((rows,), "float32")
        for i, j in T.Parallel(*terms.shape):
            place = b, head, bx * rows + i, j
            terms[i, j] = T.cast(Out[place], "float32") * dOut[place]
        T.reduce_sum(terms, sums, dim=1)
        T.copy(sums, D[b, head, bx, 0])
        for i in T.Parallel(rows):
            Shift[b, head, bx, i] = LogSum[b, head, bx * rows + i, 0] * _LOG2_E
        for i, j in T.Parallel(rows, p.dim):
            Sums[b, head, bx * rows + i, j] = 0

    with T.Kernel(T.ceildiv(keys, block_N), p.kv_heads, batch, threads=threads) as (bx, kv, b):
        p.assume_aligned(Q, K, V, dOut)
        key = bx * block_N
        dk, dv = _key_tile(p, Q, K, V, Shift, dOut, D, Sums, b, kv, key, block_M, block_N, stages)
        T.copy(dk, dK[b, kv, key, 0])
        T.copy(dv, dV[b, kv, key, 0])

    with T.Kernel(*by_queries) as (bx, head, b):
        for i, j in T.Parallel(rows, p.dim):
            dQ[b, head, bx * rows + i, j] = Sums[b, head, bx * rows + i, j]
    return dQ, dK, dV


def attention_backward(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    dout: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    tune: bool = False,
) -> tuple[Any, Any, Any]:
    """The gradients of q, k and v, from `attention_forward`'s results and the gradient of `out`."""
    given = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "dout": dout}
    t = {name: Tensor.of(name, value) for name, value in given.items()}
    problem = problem_of(t["q"], t["k"], t["v"], causal, scale, window)
    batch, heads, queries, _ = t["q"].shape
    for name in ("out", "lse", "dout"):
        shape = (batch, heads, queries, *([] if name == "lse" else [problem.v_dim]))
        dtype = "float32" if name == "lse" else problem.dtype
        if (t[name].shape, t[name].dtype) != (shape, dtype):
            raise ArgumentError(
                f"{name} is {t[name].dtype}{list(t[name].shape)}\nPass {dtype}{list(shape)}."
            )
    column = t["lse"].dense().reshaped(problem.per_query(batch, queries), like=t["q"])
    inputs = [column if name == "lse" else problem.usable(x) for name, x in t.items()]
    sizes = sizes_for(batch, queries, t["k"].shape[2], tune=tune)
    dq, dk, dv = choice.run(gradients, problem, _space, inputs, tune=tune, sizes=sizes)
    return dq, dk, dv


def _space(problem: Problem, target: Target) -> Space:
    if problem.dtype == "float32":
        return Space(block_M=16, block_N=[32, 16], stages=2, threads=[128, 256])
    space = Space(block_M=[64, 32, 16], block_N=[128, 64, 32], stages=2, threads=[256, 128])
    return space.where(lambda block_N, threads: block_N >= 64 or threads == 256)
