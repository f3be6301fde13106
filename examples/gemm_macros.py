"""C = A @ B.T by a hand-written mma.sync loop, in place of `T.gemm`.

Each warp loads a step of K into its own registers and multiplies it. A kernel can change those
registers on the way, as a dequantising one does. The loads from global memory are still pipelined,
and the swizzles and barriers are still the compiler's. See docs/macros.md.
"""

import numpy as np

import tilegen
import tilegen.language as T
from tilegen.cuda.intrinsics import TensorCoreIntrinEmitter


@tilegen.jit(out_idx=[-1])
def matmul_by_macros(M, N, K, warps=(2, 2), warp_tile=(64, 64), block_K=32, stages=3):
    block_M, block_N = warps[0] * warp_tile[0], warps[1] * warp_tile[1]
    mma = TensorCoreIntrinEmitter(
        "float16", "float16", "float32", False, True, *warps, *warp_tile, chunk=block_K
    )

    @T.prim_func
    def by_macros(
        A: T.Tensor((M, K), "float16"),
        B: T.Tensor((N, K), "float16"),
        C: T.Tensor((M, N), "float16"),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=mma.threads) as (
            bx,
            by,
        ):
            a = T.alloc_shared((block_M, block_K), "float16")
            b = T.alloc_shared((block_N, block_K), "float16")
            c = T.alloc_shared((block_M, block_N), "float16")
            a_step = T.alloc_local(mma.warp_rows * mma.local_size_a, "float16")
            b_step = T.alloc_local(mma.warp_cols * mma.local_size_b, "float16")
            total = T.alloc_local(mma.warp_rows * mma.warp_cols * mma.local_size_out, "float32")

            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(B[bx * block_N, k * block_K], b)
                for step in T.serial(block_K // mma.micro_size_k):
                    mma.ldmatrix_a(a_step, a, step)
                    mma.ldmatrix_b(b_step, b, step)
                    mma.mma(a_step, b_step, total)
            mma.stmatrix(total, c)
            T.copy(c, C[by * block_M, bx * block_N])

    return by_macros


def main():
    M, N, K = 200, 136, 104
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, (rows, K)).astype(np.float16) for rows in (M, N))
    np.testing.assert_array_equal(matmul_by_macros(M, N, K)(a, b), a @ b.T)
    print("The product agrees with NumPy.")


if __name__ == "__main__":
    main()
