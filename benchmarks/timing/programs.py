"""Plain tile programs that stand for the measured kernels."""

import tilegen.language as T


def gemm(M, N, K, tile, stages, threads, dtype, b_k_major=True):
    """The example's GEMM, with B stored either way round. C has 16 bits."""
    block_M, block_N, block_K = tile
    result = "float16" if dtype == "float16" else "bfloat16"

    def of_b(n, k):
        return (n, k) if b_k_major else (k, n)

    @T.prim_func
    def gemm(
        A: T.Tensor((M, K), dtype), B: T.Tensor(of_b(N, K), dtype), C: T.Tensor((M, N), result)
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), dtype)
            b = T.alloc_shared(of_b(block_N, block_K), dtype)
            total = T.alloc_fragment((block_M, block_N), "float32")
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(B[of_b(bx * block_N, k * block_K)], b)
                T.gemm(a, b, total, transpose_B=b_k_major)
            T.copy(total, C[by * block_M, bx * block_N])

    return gemm
