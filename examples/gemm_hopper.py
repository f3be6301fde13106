"""C = A @ B on Hopper, scheduled by hand. `gemm.py` gets a schedule like this from the compiler.

One warp loads by TMA into a ring of shared tiles, and two warpgroups multiply by wgmma. Each slot
has two barriers: `full` ends a phase when its bytes have landed, and `free` when both warpgroups
have read it. A block is persistent, so the loader starts on the next tile during the epilogue.
"""

import numpy as np

import tilegen
import tilegen.language as T


@tilegen.jit(out_idx=[-1], target="sm_90a")
def matmul(M, N, K, blocks=132, block_M=128, block_N=256, block_K=64, stages=4, dtype="float16"):
    tiles, steps = (T.ceildiv(M, block_M), T.ceildiv(N, block_N)), T.ceildiv(K, block_K)

    @T.prim_func
    def gemm(A: T.Tensor((M, K), dtype), B: T.Tensor((K, N), dtype), C: T.Tensor((M, N), dtype)):
        with T.Kernel(blocks, threads=384) as block:
            a = T.alloc_shared((stages, block_M, block_K), dtype)
            b = T.alloc_shared((stages, block_K, block_N), dtype)
            total = T.alloc_fragment((block_M, block_N), "float32")
            full, free = T.alloc_barrier([32] * stages), T.alloc_barrier([256] * stages)

            with T.ws(2):
                T.dec_max_nreg(40)
                if T.get_thread_binding() < 288:
                    tile = T.PersistentTileScheduler(*tiles, swizzle_size=8)
                    tile.init(block)
                    while tile.valid():
                        row, column = tile.m_idx * block_M, tile.n_idx * block_N
                        for k in T.serial(steps):
                            lap, slot = divmod(tile.current_iter * steps + k, stages)
                            T.mbarrier_wait_parity(free[slot], (lap + 1) % 2)
                            T.tma_copy(A[row, k * block_K], a[slot, :, :], barrier=full[slot])
                            T.tma_copy(B[k * block_K, column], b[slot, :, :], barrier=full[slot])
                            T.mbarrier_arrive(full[slot])
                        tile.next_tile()

            with T.ws(0, 1):
                T.inc_max_nreg(232)
                tile = T.PersistentTileScheduler(*tiles, swizzle_size=8)
                tile.init(block)
                while tile.valid():
                    first = tile.current_iter * steps
                    T.clear(total)
                    for k in T.serial(steps):
                        lap, slot = divmod(first + k, stages)
                        T.mbarrier_wait_parity(full[slot], lap % 2)
                        T.wgmma_gemm(a[slot, :, :], b[slot, :, :], total)
                        # This product stays in flight, and the one before it gives up its slot.
                        T.wait_wgmma(1)
                        if k > 0:
                            T.mbarrier_arrive(free[(first + k - 1) % stages])
                    T.wait_wgmma(0)
                    T.mbarrier_arrive(free[(first + steps - 1) % stages])
                    T.copy(total, C[tile.m_idx * block_M, tile.n_idx * block_N])
                    tile.next_tile()

    return gemm


def main():
    rng = np.random.default_rng(0)
    a = rng.standard_normal((264, 168)).astype(np.float16)
    b = rng.standard_normal((168, 200)).astype(np.float16)
    c = matmul(264, 200, 168, blocks=2)(a, b)
    np.testing.assert_allclose(c, a.astype(float) @ b.astype(float), rtol=1e-3, atol=1e-3)
    print("The hand-scheduled Hopper GEMM agrees with NumPy.")


if __name__ == "__main__":
    main()
