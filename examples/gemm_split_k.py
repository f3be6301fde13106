"""C = A @ B with K shared among several blocks, for shapes with too few tiles to fill a GPU.

One launch clears C. In the next, each block multiplies its own run of K and adds the result
atomically. C is float32, so the order of those additions changes only the last bits.

This is split-K by hand. The compiler splits the plain `gemm.py` by itself, in a fixed order.
"""

import numpy as np

import tilegen
import tilegen.language as T


@tilegen.jit(out_idx=[-1])
def matmul_split_k(M, N, K, splits, block_M=64, block_N=128, block_K=64, stages=3, dtype="float16"):
    rows, columns = T.ceildiv(M, block_M), T.ceildiv(N, block_N)
    steps = T.ceildiv(K, block_K * splits)

    @T.prim_func
    def split_k(
        A: T.Tensor((M, K), dtype), B: T.Tensor((K, N), dtype), C: T.Tensor((M, N), "float32")
    ):
        with T.Kernel(columns, rows) as (bx, by):
            for i, j in T.Parallel(block_M, block_N):
                C[by * block_M + i, bx * block_N + j] = 0

        with T.Kernel(columns, rows, splits) as (bx, by, split):
            a = T.alloc_shared((block_M, block_K), dtype)
            b = T.alloc_shared((block_K, block_N), dtype)
            partial = T.alloc_fragment((block_M, block_N), "float32")

            T.clear(partial)
            for k in T.Pipelined(split * steps, (split + 1) * steps, num_stages=stages):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(B[k * block_K, bx * block_N], b)
                T.gemm(a, b, partial)
            T.atomic_add(C[by * block_M, bx * block_N], partial)

    return split_k


def main():
    rng = np.random.default_rng(0)
    a = rng.standard_normal((40, 1000)).astype(np.float16)
    b = rng.standard_normal((1000, 120)).astype(np.float16)
    c = matmul_split_k(40, 120, 1000, splits=4)(a, b)
    np.testing.assert_allclose(c, a.astype(float) @ b.astype(float), atol=1e-3)
    print("The split-K GEMM agrees with NumPy.")


if __name__ == "__main__":
    main()
