"""C = A @ W.T, where W is stored in four bits a weight.

A byte holds two neighbouring weights of a row, the first in its low half. The code `q` stands for
`(q - 8) * scale`, with one scale for every `group` weights along K.

The loop says only what each weight is. The compiler expands two with each instruction, and takes
them to the tensor cores with no stop in shared memory; see docs/data-movement.md.

`FullCol` gives each warp weights of its own to expand. For many rows use `block_M=128` and
`threads=256`, and for decoding `block_M=16`. On Hopper `block_K=128` is faster.
"""

import numpy as np

import tilegen
import tilegen.language as T


@tilegen.jit(out_idx=[-1])
def matmul_int4(
    M,
    N,
    K,
    group=128,
    block_M=64,
    block_N=128,
    block_K=64,
    stages=3,
    dtype="float16",
    threads=128,
):
    assert K % 2 == 0

    @T.prim_func
    def dequantise_and_multiply(
        A: T.Tensor((M, K), dtype),
        Codes: T.Tensor((N, K // 2), "uint8"),
        Scales: T.Tensor((N, T.ceildiv(K, group)), dtype),
        C: T.Tensor((M, N), dtype),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), dtype)
            codes = T.alloc_shared((block_N, block_K // 2), "uint8")
            weights = T.alloc_fragment((block_N, block_K), dtype)
            total = T.alloc_fragment((block_M, block_N), "float32")

            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(Codes[bx * block_N, k * (block_K // 2)], codes)
                for n, j in T.Parallel(block_N, block_K):
                    code = (T.cast(codes[n, j // 2], "int32") >> (j % 2 * 4)) & 15
                    scale = Scales[bx * block_N + n, (k * block_K + j) // group]
                    weights[n, j] = T.cast(code - 8, dtype) * scale
                T.gemm(a, weights, total, transpose_B=True, policy=T.GemmWarpPolicy.FullCol)
            T.copy(total, C[by * block_M, bx * block_N])

    return dequantise_and_multiply


def dequantise(codes, scales, group=128):
    values = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1).astype(int) - 8
    return values.astype(scales.dtype) * scales.repeat(group, axis=1)[:, : values.shape[1]]


def main():
    rng = np.random.default_rng(0)
    a = rng.standard_normal((20, 256)).astype(np.float16)
    codes = rng.integers(0, 256, (96, 128), np.uint8)
    scales = rng.uniform(0.05, 0.2, (96, 2)).astype(np.float16)
    c = matmul_int4(20, 96, 256, block_M=32)(a, codes, scales)
    expected = a.astype(float) @ dequantise(codes, scales).astype(float).T
    np.testing.assert_allclose(c, expected, rtol=1e-3, atol=1e-3)
    print("The int4 GEMM agrees with NumPy.")


if __name__ == "__main__":
    main()
