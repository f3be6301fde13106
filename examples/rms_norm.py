"""RMS normalisation: y = x * weight / sqrt(mean(x ** 2) + epsilon), row by row.

A block keeps its rows in registers, so each element is read once. The number of rows is dynamic:
one binary serves every batch size.
"""

import numpy as np

import tilegen
import tilegen.language as T


@tilegen.jit(out_idx=[-1])
def rms_norm(N, epsilon=1e-6, block_M=1, threads=128, dtype="float16"):
    M = T.dynamic("M")

    @T.prim_func
    def normalise(
        X: T.Tensor((M, N), dtype), Weight: T.Tensor((N,), dtype), Y: T.Tensor((M, N), dtype)
    ):
        with T.Kernel(T.ceildiv(M, block_M), threads=threads) as bx:
            x = T.alloc_fragment((block_M, N), "float32")
            squares = T.alloc_fragment((block_M, N), "float32")
            total = T.alloc_fragment((block_M,), "float32")

            T.copy(X[bx * block_M, 0], x)
            for i, j in T.Parallel(block_M, N):
                squares[i, j] = x[i, j] * x[i, j]
            T.reduce_sum(squares, total, dim=1)
            for i, j in T.Parallel(block_M, N):
                x[i, j] *= T.rsqrt(total[i] / N + epsilon) * Weight[j]
            T.copy(x, Y[bx * block_M, 0])

    return normalise


def reference(x, weight, epsilon=1e-6):
    x = x.astype(float)
    return x * weight.astype(float) / np.sqrt((x * x).mean(axis=1, keepdims=True) + epsilon)


def main():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((7, 2048)).astype(np.float16)
    weight = rng.uniform(0.5, 2, 2048).astype(np.float16)
    y = rms_norm(2048)(x, weight)
    np.testing.assert_allclose(y, reference(x, weight), rtol=1e-3, atol=1e-7)
    print("RMS norm agrees with NumPy.")


if __name__ == "__main__":
    main()
