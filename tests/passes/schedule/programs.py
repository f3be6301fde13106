"""A plain attention loop that takes `T.Pipelined`'s arguments, and ways to read its schedule."""

import numpy as np

import tilegen.language as T
from tests.passes.harness import traced
from tilegen.passes.driver import Log, run_passes

HOPPER, BLACKWELL = TARGETS = "sm_90a", "sm_100a"
ROWS, F16, F32 = T.GemmWarpPolicy.FullRow, "float16", "float32"
#: FlashAttention-3's order as TileLang's authors write it. The groups are the load of K, the
#: scores, the softmax, the rescale, the load of V, and the second product.
FA3 = {
    "group": [[0], [1], [2, 3, 4, 5, 6, 7], [8], [9], [10]],
    "order": [-1, 0, 3, 1, -1, 2],
    "stage": [-1, 0, 0, 1, -1, 1],
}


def attention(queries=256, keys=1024, m=128, n=128, dim=128, **pipelined):
    """The weights are powers of 2, with no scale."""

    @T.prim_func
    def forward(
        Q: T.Tensor((queries, dim), F16),
        K: T.Tensor((keys, dim), F16),
        V: T.Tensor((keys, dim), F16),
        Out: T.Tensor((queries, dim), F16),
    ):
        with T.Kernel(T.ceildiv(queries, m), threads=256) as b:
            q = T.alloc_shared((m, dim), F16)
            k = T.alloc_shared((n, dim), F16)
            v = T.alloc_shared((n, dim), F16)
            s = T.alloc_fragment((m, n), F32)
            p = T.alloc_fragment((m, n), F16)
            out = T.alloc_fragment((m, dim), F32)
            peak = T.alloc_fragment((m,), F32)
            shrink = T.alloc_fragment((m,), F32)
            total = T.alloc_fragment((m,), F32)
            T.copy(Q[b * m, 0], q)
            T.fill(peak, -1e30)
            T.clear(total)
            T.clear(out)
            for step in T.Pipelined(keys // n, num_stages=2, **pipelined):  # refused
                T.copy(K[step * n, 0], k)
                T.gemm(q, k, s, transpose_B=True, clear_accum=True, policy=ROWS)
                T.copy(peak, shrink)
                T.reduce_max(s, peak, dim=1, clear=False)
                for i in T.Parallel(m):
                    shrink[i] = T.exp2(shrink[i] - peak[i])
                    total[i] *= shrink[i]
                for i, j in T.Parallel(m, n):
                    s[i, j] = T.exp2(s[i, j] - peak[i])
                T.reduce_sum(s, total, dim=1, clear=False)
                T.copy(s, p)
                for i, j in T.Parallel(m, dim):
                    out[i, j] *= shrink[i]
                T.copy(V[step * n, 0], v)
                T.gemm(p, v, out, policy=ROWS)
            for i, j in T.Parallel(m, dim):
                out[i, j] /= total[i]
            T.copy(out, Out[b * m, 0])

    return forward


def reference(q, k, v):
    scores = q.astype(float) @ k.astype(float).T
    weights = np.exp2(scores - scores.max(1, keepdims=True))
    return weights @ v.astype(float) / weights.sum(1, keepdims=True)


def rows_for(target):
    """Those of two slices."""
    return 256 if target == BLACKWELL else 128


def scheduled(function, target, **options):
    return run_passes(traced(function, target, fast_math=True, **options), Log())


def schedule_of(function, target, **options):
    (schedule,) = scheduled(function, target, **options).schedules
    return schedule


def stages(schedule):
    return {operation.name: operation.stage for operation in schedule.operations}


def roles(schedule):
    return {operation.name: operation.role for operation in schedule.operations}
