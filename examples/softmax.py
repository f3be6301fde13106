"""Softmax over rows of any length.

The first pass keeps each row's largest value and its sum of exponentials, rescaling the sum
whenever the largest value grows. The second writes the result; a row that fits one chunk still has
its exponentials in registers then. Minus infinity masks an element, and a row that is wholly masked
gives zeros.
"""

import math

import numpy as np

import tilegen
import tilegen.language as T

#: The running maximum starts at the least finite float32, so that it never gives inf - inf.
LOWEST = float(np.finfo(np.float32).min)


@tilegen.jit(out_idx=[-1], pass_configs={"tl.enable_fast_math": True})
def softmax(M, N, block_M=None, block_N=None, dtype="float16"):
    block_N = block_N or (N if N <= 16384 else 4096)
    block_M = block_M or max(4096 // block_N, 1)
    chunks = math.ceil(N / block_N)

    @T.prim_func
    def softmax_rows(X: T.Tensor((M, N), dtype), Y: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(M, block_M)) as bx:
            x = T.alloc_fragment((block_M, block_N), "float32")
            peak = T.alloc_fragment((block_M,), "float32")
            old_peak = T.alloc_fragment((block_M,), "float32")
            total = T.alloc_fragment((block_M,), "float32")

            T.fill(peak, LOWEST)
            T.clear(total)
            for k in T.serial(chunks):
                T.copy(X[bx * block_M, k * block_N], x)
                # Past the edge a copy reads zeros, which would count as exp(0).
                for i, j in T.Parallel(block_M, block_N):
                    x[i, j] = T.if_then_else(k * block_N + j < N, x[i, j], -T.infinity("float32"))
                T.copy(peak, old_peak)
                T.reduce_max(x, peak, dim=1, clear=False)
                for i, j in T.Parallel(block_M, block_N):
                    x[i, j] = T.exp(x[i, j] - peak[i])
                for i in T.Parallel(block_M):
                    total[i] *= T.exp(old_peak[i] - peak[i])
                T.reduce_sum(x, total, dim=1, clear=False)

            for i in T.Parallel(block_M):
                total[i] = T.if_then_else(total[i] == 0, 0.0, 1 / total[i])
            for k in T.serial(chunks):
                if block_N < N:
                    T.copy(X[bx * block_M, k * block_N], x)
                    for i, j in T.Parallel(block_M, block_N):
                        x[i, j] = T.exp(x[i, j] - peak[i])
                for i, j in T.Parallel(block_M, block_N):
                    x[i, j] *= total[i]
                T.copy(x, Y[bx * block_M, k * block_N])

    return softmax_rows


def reference(x):
    x = x.astype(float)
    weights = np.exp(x - x.max(axis=1, keepdims=True, initial=LOWEST))
    return weights / np.maximum(weights.sum(axis=1, keepdims=True), 1)


def main():
    x = np.random.default_rng(0).normal(0, 3, (10, 1000)).astype(np.float16)
    x[3] = -np.inf
    np.testing.assert_allclose(softmax(10, 1000)(x), reference(x), rtol=1e-3, atol=1e-7)
    print("Softmax agrees with NumPy.")


if __name__ == "__main__":
    main()
