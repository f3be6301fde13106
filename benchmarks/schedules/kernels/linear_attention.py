"""Causal linear attention in chunks, which carries a dim x dim state through four products.

    state = decay[t] * state + outer(K[t], V[t])        Out[t] = Q[t] @ state

If `gated`, `Gates` has the sums of log(decay) from the start of each chunk; otherwise nothing
decays. A block has `block_N` columns of one head's values.
Tensors are [batch, position, head, dim].
"""

import numpy as np

import tilegen.language as T
from benchmarks.schedules.kernels import DTYPE, Problem, normal


def chunked(batch, heads, tokens, dim, chunk, block_N, stages, threads, gated=False):
    Heads = T.Tensor((batch, tokens, heads, dim), DTYPE)

    @T.prim_func
    def linear_attention(
        Q: Heads,
        K: Heads,
        V: Heads,
        Gates: T.Tensor((batch, heads, tokens), "float32"),
        Out: Heads,
        State: T.Tensor((batch, heads, dim, dim), "float32"),
    ):
        with T.Kernel(T.ceildiv(dim, block_N), heads, batch, threads=threads) as (bx, head, b):
            q = T.alloc_shared((chunk, dim), DTYPE)
            k = T.alloc_shared((chunk, dim), DTYPE)
            v = T.alloc_shared((chunk, block_N), DTYPE)
            weights = T.alloc_shared((chunk, chunk), DTYPE)
            state_narrow = T.alloc_shared((dim, block_N), DTYPE)
            scores = T.alloc_fragment((chunk, chunk), "float32")
            out = T.alloc_fragment((chunk, block_N), "float32")
            state = T.alloc_fragment((dim, block_N), "float32")
            if gated:
                gates = T.alloc_shared((chunk,), "float32")
                v_decayed = T.alloc_shared((chunk, block_N), DTYPE)

            column = bx * block_N
            T.clear(state)
            for step in T.Pipelined(T.ceildiv(tokens, chunk), num_stages=stages):
                row = step * chunk
                T.copy(Q[b, row : row + chunk, head, :], q)
                T.copy(K[b, row : row + chunk, head, :], k)
                T.copy(V[b, row : row + chunk, head, column : column + block_N], v)
                if gated:
                    T.copy(Gates[b, head, row : row + chunk], gates)

                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(chunk, chunk):
                    weight = scores[i, j] * T.exp(gates[i] - gates[j]) if gated else scores[i, j]
                    weights[i, j] = T.if_then_else(j <= i, weight, 0.0)

                T.copy(state, state_narrow)
                T.gemm(q, state_narrow, out, clear_accum=True)
                if gated:
                    for i, j in T.Parallel(chunk, block_N):
                        out[i, j] *= T.exp(gates[i])
                T.gemm(weights, v, out)
                T.copy(out, Out[b, row : row + chunk, head, column : column + block_N])

                if gated:
                    last = Gates[b, head, T.min(row + chunk, tokens) - 1]
                    for i, j in T.Parallel(chunk, block_N):
                        v_decayed[i, j] = v[i, j] * T.exp(last - gates[i])
                    for i, j in T.Parallel(dim, block_N):
                        state[i, j] *= T.exp(last)
                T.gemm(k, v_decayed if gated else v, state, transpose_A=True)
            T.copy(state, State[b, head, :, column : column + block_N])

    return linear_attention


def problem(rng, batch, heads, tokens, dim, chunk, gated=False):
    q, k, v = normal(rng, 3, batch, tokens, heads, dim, scale=dim**-0.25)
    log_decay = -rng.uniform(0, 0.03 * gated, (batch, heads, tokens))
    chunks = np.split(log_decay, range(chunk, tokens, chunk), axis=2)
    gates = np.concatenate([each.cumsum(2) for each in chunks], axis=2).astype(np.float32)
    state, out = np.zeros((batch, heads, dim, dim)), np.zeros(q.shape)
    for t in range(tokens):
        state *= np.exp(log_decay[:, :, t, None, None])
        state += k[:, t, :, :, None].astype(float) * v[:, t, :, None, :]
        out[:, t] = (q[:, t, :, None, :] @ state)[:, :, 0]
    return Problem([q, k, v, gates], [out, state])


def flops(batch, heads, tokens, dim, chunk, gated=False):
    """Of the products within a chunk, only the causal half counts."""
    return batch * heads * tokens * dim * (4 * dim + 2 * chunk)
