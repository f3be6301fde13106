"""Tiles that pass through a ring are the same tiles to whatever else touches them."""

import numpy as np

import tilegen.language as T
from tests.kernels.harness import EVERY_SCHEDULE, assert_equal, blank, integers, on, on_both, run


@on_both
def test_a_view_of_a_pipelined_tile_follows_its_versions():
    @T.prim_func
    def flatten(A: T.Tensor((80, 16), "float16"), B: T.Tensor((5, 256), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((16, 16), "float16")
            for k in T.Pipelined(5, num_stages=3):
                T.copy(A[k * 16, 0], tile)
                T.copy(T.reshape(tile, (256,)), B[k, :])

    a, b = integers((80, 16)), blank((5, 256), "float32")
    run(flatten, a, b)
    assert_equal(b, a.reshape(5, 256))


@on("sm_80", "sm_90a", "sm_100a")
def test_a_tall_tile_of_a_tensor_with_one_row_is_padded_with_zeros():
    @T.prim_func
    def rows(A: T.Tensor((1, 192), "float16"), B: T.Tensor((3, 8, 64), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((8, 64), "float16")
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[0, k * 64], tile)
                T.copy(tile, B[k, :, :])

    a, b = integers((1, 192)), blank((3, 8, 64), "float32")
    run(rows, a, b)
    assert_equal(b, np.pad(a.reshape(3, 1, 64), ((0, 0), (0, 7), (0, 0))))


@on("sm_90a", "sm_100a")
def test_a_ring_does_not_fill_the_memory_of_an_operand_that_is_still_being_read():
    @T.prim_func
    def two_products(A: T.Tensor((128, 65), "float16"), C: T.Tensor((2, 64, 64), "float32")):
        with T.Kernel(1):
            first, later = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            square, total = (T.alloc_fragment((64, 64), "float32") for _ in range(2))
            T.clear(total)
            T.copy(A[0, 0], first)
            T.gemm(first, first, square, clear_accum=True)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[k * 64, 1], later)
                T.gemm(later, later, total)
            T.copy(square, C[0, :, :])
            T.copy(total, C[1, :, :])

    a, c = integers((128, 65)), blank((2, 64, 64), "float32")
    run(two_products, a, c, schedules=EVERY_SCHEDULE)
    x, y, z = (tile.astype(float) for tile in (a[:64, :64], a[:64, 1:], a[64:, 1:]))
    assert_equal(c, [x @ x, y @ y + z @ z])


@on_both
def test_the_mask_of_a_load_that_runs_ahead_is_that_of_its_own_trip():
    @T.prim_func
    def clipped(A: T.Tensor((64, 256), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 32), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for k in T.Pipelined(8, num_stages=3):
                for i, j in T.Parallel(64, 32):
                    tile[i, j] = T.if_then_else(k * 32 + j < 200, A[i, k * 32 + j], 0)
                T.gemm(tile, tile, total, transpose_B=True)
            T.copy(total, C)

    a, c = integers((64, 256)), blank((64, 64), "float32")
    run(clipped, a, c)
    kept = a[:, :200].astype(float)
    assert_equal(c, kept @ kept.T)
