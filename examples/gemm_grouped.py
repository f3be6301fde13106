"""One launch that multiplies each run of A's rows by its own matrix, as a mixture of experts does.

Rows `starts[g]` to `starts[g + 1]` are multiplied by `B[g]`. Groups may be empty, and their sizes
are known only on the device, so one binary serves every routing and every number of rows.
"""

import numpy as np

import tilegen
import tilegen.language as T


@tilegen.jit(out_idx=[-1])
def matmul_grouped(groups, N, K, block_M=64, block_N=128, block_K=64, stages=3, dtype="float16"):
    M = T.dynamic("M")

    @T.prim_func
    def grouped(
        A: T.Tensor((M, K), dtype),
        B: T.Tensor((groups, K, N), dtype),
        starts: T.Tensor((groups + 1,), "int32"),
        C: T.Tensor((M, N), dtype),
    ):
        # Each group ends in at most one partly filled tile.
        with T.Kernel(T.ceildiv(N, block_N), M // block_M + groups) as (bx, by):
            a = T.alloc_shared((block_M, block_K), dtype)
            b = T.alloc_shared((block_K, block_N), dtype)
            total = T.alloc_fragment((block_M, block_N), "float32")
            group = T.alloc_var("int32", init=0)
            tile = T.alloc_var("int32", init=by)

            # Skip whole groups until `tile` counts within one.
            while group < groups:
                tiles = T.ceildiv(starts[group + 1] - starts[group], block_M)
                if tile < tiles:
                    break
                tile -= tiles
                group += 1

            if group < groups:
                first, end = starts[group] + tile * block_M, starts[group + 1]
                T.clear(total)
                for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                    T.copy(A[first, k * block_K], a)
                    T.copy(B[group, k * block_K, bx * block_N], b)
                    T.gemm(a, b, total)
                # A copy would stop only at the tensor's edge, and overwrite the next group's rows.
                for i, j in T.Parallel(block_M, block_N):
                    if first + i < end:
                        C[first + i, bx * block_N + j] = total[i, j]

    return grouped


def reference(a, b, starts):
    parts = np.split(a.astype(float), starts[1:-1])
    return np.concatenate([part @ each.astype(float) for part, each in zip(parts, b, strict=True)])


def main():
    rng = np.random.default_rng(0)
    starts = np.array([0, 70, 70, 75, 203], np.int32)
    a = rng.standard_normal((203, 136)).astype(np.float16)
    b = rng.standard_normal((4, 136, 120)).astype(np.float16)
    c = matmul_grouped(4, 120, 136)(a, b, starts)
    np.testing.assert_allclose(c, reference(a, b, starts), rtol=1e-3, atol=1e-3)
    print("The grouped GEMM agrees with NumPy.")


if __name__ == "__main__":
    main()
