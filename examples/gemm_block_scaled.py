"""C = A @ B.T for MXFP8 and NVFP4 operands, whose elements share a scale in blocks along K.

`matmul` takes plain [rows, K / block] scales, and runs on any target. `matmul_by_hand` is for
Blackwell, and spells out what the compiler does there. Its scales come in the tensor cores' own
order, from `mx.chunk_scales`, so that no thread has to reorder them.
"""

import numpy as np

import tilegen
import tilegen.language as T
from tilegen import mx

#: The type of the elements and of the scales, the elements to a scale, and those in 128 bytes.
FORMATS = {
    "mxfp8_e4m3": ("float8_e4m3fn", "float8_e8m0fnu", 32, 128),
    "nvfp4": ("float4_e2m1fn", "float8_e4m3fn", 16, 256),
}


@tilegen.jit(out_idx=[-1])
def matmul(M, N, K, format, block_M=128, block_N=128, stages=2, threads=256):
    dtype, scale_dtype, block, block_K = FORMATS[format]
    count = block_K // block

    @T.prim_func
    def gemm(
        A: T.Tensor((M, K), dtype),
        B: T.Tensor((N, K), dtype),
        ScaleA: T.Tensor((M, K // block), scale_dtype),
        ScaleB: T.Tensor((N, K // block), scale_dtype),
        C: T.Tensor((M, N), "float32"),
    ):
        with T.Kernel(T.ceildiv(M, block_M), T.ceildiv(N, block_N), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), dtype)
            b = T.alloc_shared((block_N, block_K), dtype)
            scale_a = T.alloc_shared((block_M, count), scale_dtype)
            scale_b = T.alloc_shared((block_N, count), scale_dtype)
            total = T.alloc_fragment((block_M, block_N), "float32")

            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[bx * block_M, k * block_K], a)
                T.copy(B[by * block_N, k * block_K], b)
                T.copy(ScaleA[bx * block_M, k * count], scale_a)
                T.copy(ScaleB[by * block_N, k * count], scale_b)
                T.gemm_scaled(a, b, total, scale_a, scale_b, transpose_B=True)
            T.copy(total, C[bx * block_M, by * block_N])

    return gemm


@tilegen.jit(out_idx=[-1], target="sm_100a")
def matmul_by_hand(M, N, K, format, stages=4):
    dtype, _, block, block_K = FORMATS[format]
    # A chunk is 128 words: one for each row, with four of its scales.
    chunks, across, steps = block_K // (4 * block), T.ceildiv(K, 4 * block), T.ceildiv(K, block_K)

    @T.prim_func
    def gemm(
        A: T.Tensor((M, K), dtype),
        B: T.Tensor((N, K), dtype),
        ScaleA: T.Tensor((T.ceildiv(M, 128), across, 128), "uint32"),
        ScaleB: T.Tensor((T.ceildiv(N, 128), across, 128), "uint32"),
        C: T.Tensor((M, N), "float32"),
    ):
        with T.Kernel(T.ceildiv(M, 128), T.ceildiv(N, 128), threads=128) as (bx, by):
            a = T.alloc_shared((stages, 128, block_K), dtype)
            b = T.alloc_shared((stages, 128, block_K), dtype)
            words_a = T.alloc_shared((stages, chunks, 128), "uint32")
            words_b = T.alloc_shared((stages, chunks, 128), "uint32")
            scale_a = T.alloc_tmem((128, 4 * chunks), "uint32")
            scale_b = T.alloc_tmem((128, 4 * chunks), "uint32")
            total = T.alloc_tmem((128, 128), "float32")
            full, free = T.alloc_barrier([32] * stages), T.alloc_barrier([1] * stages)
            summed = T.alloc_barrier(1)

            warp = T.get_thread_binding() // 32
            if warp == 0:
                for k in T.serial(steps):
                    lap, slot = divmod(k, stages)
                    T.mbarrier_wait_parity(free[slot], (lap + 1) % 2)
                    T.tma_copy(A[bx * 128, k * block_K], a[slot, :, :], barrier=full[slot])
                    T.tma_copy(B[by * 128, k * block_K], b[slot, :, :], barrier=full[slot])
                    T.tma_copy(ScaleA[bx, k * chunks, 0], words_a[slot, :, :], barrier=full[slot])
                    T.tma_copy(ScaleB[by, k * chunks, 0], words_b[slot, :, :], barrier=full[slot])
                    T.mbarrier_arrive(full[slot])
            elif warp == 1:
                for k in T.serial(steps):
                    lap, slot = divmod(k, stages)
                    T.mbarrier_wait_parity(full[slot], lap % 2)
                    # One thread's copies and MMAs run in order, so one tile of scales will do.
                    T.tcgen05_cp_warpx4(words_a[slot, :, :], scale_a)
                    T.tcgen05_cp_warpx4(words_b[slot, :, :], scale_b)
                    T.tcgen05_gemm_blockscaled(
                        a[slot, :, :], b[slot, :, :], total, scale_a, scale_b,
                        transpose_B=True, clear_accum=k == 0, mbar=free[slot],
                        k_start=k * block_K, sf_a_granularity_k=block, sf_b_granularity_k=block,
                    )  # fmt: skip
                T.tcgen05_mma_arrive(summed)

            T.mbarrier_wait_parity(summed, 0)
            T.copy(total, C[bx * 128, by * 128])

    return gemm


def as_words(scales):
    """[rows, count] scales as [rows / 128, count / 4, 128] words."""
    return mx.chunk_scales(scales).view(np.uint32).reshape(tilegen.cdiv(len(scales), 128), -1, 128)


def main():
    rng = np.random.default_rng(0)
    M, N, K = 136, 72, 448
    for format in FORMATS:
        a, scale_a = mx.quantize(rng.standard_normal((M, K)), format)
        b, scale_b = mx.quantize(rng.standard_normal((N, K)), format)
        expected = mx.dequantize(a, scale_a).astype(float) @ mx.dequantize(b, scale_b).T
        if format == "nvfp4":
            a, b = mx.pack_fp4(a), mx.pack_fp4(b)
        portable = matmul(M, N, K, format)(a, b, scale_a, scale_b)
        by_hand = matmul_by_hand(M, N, K, format)(a, b, as_words(scale_a), as_words(scale_b))
        for c in (portable, by_hand):
            np.testing.assert_allclose(c, expected, atol=1e-3)
    print("The MXFP8 and NVFP4 GEMMs agree with NumPy.")


if __name__ == "__main__":
    main()
