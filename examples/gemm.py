"""C = A @ B: the plain tile GEMM.

Each block owns one tile of C and walks along K. Nothing here names an instruction: the same source
becomes cp.async and mma.sync on Ampere, and TMA and wgmma on Hopper. Any M, N and K will do, since
a copy reads zeros outside a tensor and writes nothing there.
"""

import numpy as np

import tilegen
import tilegen.language as T


@tilegen.jit(out_idx=[-1])
def matmul(M, N, K, block_M=128, block_N=128, block_K=64, stages=3, threads=128, dtype="float16"):
    @T.prim_func
    def gemm(A: T.Tensor((M, K), dtype), B: T.Tensor((K, N), dtype), C: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), dtype)
            b = T.alloc_shared((block_K, block_N), dtype)
            total = T.alloc_fragment((block_M, block_N), "float32")

            T.clear(total)
            # The copies run up to `stages` trips ahead of the product that needs them.
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(B[k * block_K, bx * block_N], b)
                T.gemm(a, b, total)
            T.copy(total, C[by * block_M, bx * block_N])

    return gemm


def main():
    rng = np.random.default_rng(0)
    a = rng.standard_normal((200, 232)).astype(np.float16)
    b = rng.standard_normal((232, 216)).astype(np.float16)
    c = matmul(200, 216, 232)(a, b)
    np.testing.assert_allclose(c, a.astype(float) @ b.astype(float), rtol=1e-3, atol=1e-3)
    print("The GEMM agrees with NumPy.")


if __name__ == "__main__":
    main()
