"""C = A @ B.T in FP8, with a float32 scale for every 1 x 128 of A and every 128 x 128 of B.

Each trip multiplies 128 of K into a fresh accumulator, and adds that to the total with its scales.
This also keeps the sum exact to float32: Hopper's FP8 tensor cores accumulate in fewer bits.
"""

import ml_dtypes
import numpy as np

import tilegen
import tilegen.language as T

FP8 = "float8_e4m3fn"
#: The elements along K that share a scale, and also the rows of B that do.
GROUP = 128


@tilegen.jit(out_idx=[-1])
def matmul_fp8(M, N, K, block_M=128, block_N=128, stages=3, threads=256, dtype="bfloat16"):
    if GROUP % block_N:
        raise ValueError(f"block_N is {block_N}; it must divide {GROUP}, to have one scale of B")
    groups = T.ceildiv(K, GROUP)

    @T.prim_func
    def gemm_fp8(
        A: T.Tensor((M, K), FP8),
        B: T.Tensor((N, K), FP8),
        ScaleA: T.Tensor((M, groups), "float32"),
        ScaleB: T.Tensor((T.ceildiv(N, GROUP), groups), "float32"),
        C: T.Tensor((M, N), dtype),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, GROUP), FP8)
            b = T.alloc_shared((block_N, GROUP), FP8)
            scale = T.alloc_fragment((block_M,), "float32")
            part = T.alloc_fragment((block_M, block_N), "float32")
            total = T.alloc_fragment((block_M, block_N), "float32")

            T.clear(total)
            for k in T.Pipelined(groups, num_stages=stages):
                T.copy(A[by * block_M, k * GROUP], a)
                T.copy(B[bx * block_N, k * GROUP], b)
                for i in T.Parallel(block_M):
                    scale[i] = ScaleA[by * block_M + i, k] * ScaleB[bx * block_N // GROUP, k]
                T.gemm(a, b, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(block_M, block_N):
                    total[i, j] += part[i, j] * scale[i]
            T.copy(total, C[by * block_M, bx * block_N])

    return gemm_fp8


def spread(scales, rows, shape):
    """Each element's scale."""
    return scales.repeat(rows, axis=0).repeat(GROUP, axis=1)[: shape[0], : shape[1]]


def quantise(x, rows):
    """FP8 values, and a scale for each `rows` x 128 that brings its largest to FP8's largest."""
    peaks = np.maximum.reduceat(np.abs(x), range(0, x.shape[0], rows), axis=0)
    peaks = np.maximum.reduceat(peaks, range(0, x.shape[1], GROUP), axis=1)
    largest = float(ml_dtypes.finfo(FP8).max)
    scales = np.where(peaks > 0, peaks / largest, 1).astype(np.float32)
    return (x / spread(scales, rows, x.shape)).astype(FP8), scales


def reference(a, b, scale_a, scale_b):
    a = a.astype(float) * spread(scale_a, 1, a.shape)
    return a @ (b.astype(float) * spread(scale_b, GROUP, b.shape)).T


def main():
    rng = np.random.default_rng(0)
    a, scale_a = quantise(rng.standard_normal((150, 400)), 1)
    b, scale_b = quantise(rng.standard_normal((200, 400)), GROUP)
    c = matmul_fp8(150, 200, 400)(a, b, scale_a, scale_b).astype(float)
    np.testing.assert_allclose(c, reference(a, b, scale_a, scale_b), rtol=2**-8, atol=0.05)
    print("The FP8 GEMM agrees with NumPy.")


if __name__ == "__main__":
    main()
