"""C = A @ B.T for a 2:4 sparse A, which the tensor cores multiply at twice the dense rate.

`tilegen.sparse.compress` stores half of A, and 16 bits of metadata for each 16 elements. The kernel
is the plain tile GEMM with one more load. Here the metadata is transposed, so that a tile of it is
a few long rows.
"""

import numpy as np

import tilegen
import tilegen.language as T


@tilegen.jit(out_idx=[-1])
def matmul_sparse(M, N, K, block_M=128, block_N=128, block_K=64, stages=3, threads=128):
    @T.prim_func
    def gemm_sparse(
        A: T.Tensor((M, K // 2), "float16"),
        E: T.Tensor((K // 16, M), "int16"),
        B: T.Tensor((N, K), "float16"),
        C: T.Tensor((M, N), "float16"),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K // 2), "float16")
            e = T.alloc_shared((block_K // 16, block_M), "int16")
            b = T.alloc_shared((block_N, block_K), "float16")
            total = T.alloc_fragment((block_M, block_N), "float32")

            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * block_K // 2], a)
                T.copy(E[k * block_K // 16, by * block_M], e)
                T.copy(B[bx * block_N, k * block_K], b)
                T.gemm_sp(a, e, b, total, transpose_E=True, transpose_B=True)
            T.copy(total, C[by * block_M, bx * block_N])

    return gemm_sparse


def main():
    rng = np.random.default_rng(0)
    a = tilegen.sparse.prune(rng.standard_normal((200, 240)).astype(np.float16))
    b = rng.standard_normal((216, 240)).astype(np.float16)
    values, metadata = tilegen.sparse.compress(a)
    c = matmul_sparse(200, 216, 240)(values, metadata.T.copy(), b)
    np.testing.assert_allclose(c, a.astype(float) @ b.astype(float).T, rtol=1e-3, atol=1e-3)
    print("The sparse GEMM agrees with NumPy.")


if __name__ == "__main__":
    main()
