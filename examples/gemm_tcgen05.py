"""C = A @ B on Blackwell, scheduled by hand, for one block or for a pair.

Three roles meet at two rings. A warp loads by TMA into a ring of shared tiles. Another issues the
MMAs into one of two accumulators in tensor memory, while a warpgroup stores the other.

In a pair, each block loads its own rows of A and half of B, and the first block issues MMAs for
both. So whatever the issuer waits for is counted in the first block, and its commits go to both.
"""

import numpy as np

import tilegen
import tilegen.language as T

#: The columns of the accumulator that pass through registers at a time.
STRIP = 64


@tilegen.jit(out_idx=[-1], target="sm_100a")
def matmul(M, N, K, pair=False, blocks=148, block_N=256, block_K=64, stages=4, dtype="float16"):
    size, steps = 2 if pair else 1, T.ceildiv(K, block_K)
    tiles = T.ceildiv(M, 128), T.ceildiv(N, block_N)
    alloc_barrier = T.alloc_cluster_barrier if pair else T.alloc_barrier

    @T.prim_func
    def gemm(A: T.Tensor((M, K), dtype), B: T.Tensor((K, N), dtype), C: T.Tensor((M, N), dtype)):
        with T.Kernel(blocks, threads=192, cluster_dims=size) as block:
            a = T.alloc_shared((stages, 128, block_K), dtype)
            b = T.alloc_shared((stages, block_K, block_N // size), dtype)
            totals = T.alloc_tmem((2, 128, block_N), "float32")
            full, free = alloc_barrier([32 * size] * stages), T.alloc_barrier([1] * stages)
            summed, stored = T.alloc_barrier([1, 1]), alloc_barrier([128 * size] * 2)

            warp, rank = T.get_thread_binding() // 32, T.block_rank_in_cluster()
            tile = T.PersistentTileScheduler(*tiles, swizzle_size=8, cluster_size=size)
            tile.init(block // size)
            while tile.valid():
                row, column = (tile.m_idx * size + rank) * 128, tile.n_idx * block_N
                turn, side = divmod(tile.current_iter, 2)
                if warp == 4:
                    own = column + rank * (block_N // size)
                    for k in T.serial(steps):
                        lap, slot = divmod(tile.current_iter * steps + k, stages)
                        T.mbarrier_wait_parity(free[slot], (lap + 1) % 2)
                        T.tma_copy(A[row, k * block_K], a[slot, :, :], barrier=full[slot])
                        T.tma_copy(B[k * block_K, own], b[slot, :, :], barrier=full[slot])
                        T.mbarrier_arrive(full[slot], 0 if pair else None)
                elif warp == 5 and rank == 0:
                    T.mbarrier_wait_parity(stored[side], (turn + 1) % 2)
                    for k in T.serial(steps):
                        lap, slot = divmod(tile.current_iter * steps + k, stages)
                        T.mbarrier_wait_parity(full[slot], lap % 2)
                        T.tcgen05_gemm(
                            a[slot, :, :], b[slot, :, :], totals[side, :, :],
                            clear_accum=k == 0, mbar=free[slot], use_2cta=pair,
                        )  # fmt: skip
                    T.tcgen05_mma_arrive(summed[side], arrive_2cta=pair)
                elif warp < 4:
                    T.mbarrier_wait_parity(summed[side], turn % 2)
                    for j in T.serial(0, block_N, STRIP):
                        T.copy(totals[side, :, j : j + STRIP], C[row, column + j])
                    T.mbarrier_arrive(stored[side], 0 if pair else None)
                tile.next_tile()

    return gemm


def main():
    rng = np.random.default_rng(0)
    a = rng.standard_normal((264, 168)).astype(np.float16)
    b = rng.standard_normal((168, 200)).astype(np.float16)
    for pair in (False, True):
        c = matmul(264, 200, 168, pair, blocks=2)(a, b)
        np.testing.assert_allclose(c, a.astype(float) @ b.astype(float), rtol=1e-3, atol=1e-3)
    print("The hand-scheduled tcgen05 GEMMs agree with NumPy.")


if __name__ == "__main__":
    main()
