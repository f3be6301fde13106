"""Barriers and fences go wherever threads exchange data, and only where all of them arrive."""

import numpy as np

import tilegen.language as T
from tests.kernels.harness import (
    EVERY_SCHEDULE,
    assert_equal,
    blank,
    exact,
    integers,
    on_both,
    right_or_refused,
    run,
)

Half = T.Tensor((64, 64), "float16")
Single = T.Tensor((64, 64), "float32")


def test_one_warp_fills_a_table_that_all_read():
    @T.prim_func
    def table_look_up(A: T.Tensor((32,), "int32"), B: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=256):
            table = T.alloc_shared((32,), "int32")
            tx = T.get_thread_binding()
            if tx < 32:
                table[tx] = A[tx] * 2
            B[tx] = table[tx * 7 % 32]

    a, b = integers(32, "int32", 0, 999), blank(256, "int32")
    run(table_look_up, a, b, schedules=EVERY_SCHEDULE)
    assert_equal(b, 2 * a[np.arange(256) * 7 % 32])


@on_both
def test_a_loop_refills_a_tile_and_reads_it_transposed():
    @T.prim_func
    def transpose(A: T.Tensor((3, 64, 64), "float16"), B: T.Tensor((3, 64, 64), "float16")):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float16")
            for k in T.serial(3):
                T.copy(A[k, :, :], tile)
                for i, j in T.Parallel(64, 64):
                    B[k, i, j] = tile[j, i]

    a, b = integers((3, 64, 64), high=999), blank((3, 64, 64), "float16")
    run(transpose, a, b, schedules=EVERY_SCHEDULE)
    assert_equal(b, a.swapaxes(1, 2))


@on_both
def test_fills_copies_stores_and_atomics_all_count_as_writes():
    @T.prim_func
    def layers(A: Single, B: Single):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float32")
            T.clear(tile)
            T.copy(A[0:16, 0:32], tile[8:24, 32:64])
            for i, j in T.Parallel(20, 9):
                tile[j + 20, 63 - i] = 5
            for i, j in T.Parallel(64, 16):
                T.atomic_add(tile[22, 63 - j], A[i, j])
            T.copy(tile, B)

    a, b, expected = integers((64, 64), "float32"), blank((64, 64)), np.zeros((64, 64))
    run(layers, a, b, schedules=EVERY_SCHEDULE)
    expected[8:24, 32:] = a[:16, :32]
    expected[20:29, 44:] = 5
    expected[22, :47:-1] += a[:, :16].sum(axis=0)
    assert_equal(b, expected)


@on_both
def test_ordinary_stores_feed_a_tensor_core_and_a_bulk_store():
    @T.prim_func
    def stored_then_read(A: Half, B: Half, C: Single):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            for i, j in T.Parallel(64, 64):
                tile[i, j] = A[j, i] + 1
            T.gemm(tile, tile, c, clear_accum=True)
            T.copy(tile, B)
            T.copy(c, C)

    a, b, c = integers((64, 64)), blank((64, 64), "float16"), blank((64, 64))
    run(stored_then_read, a, b, c, schedules=EVERY_SCHEDULE)
    assert_equal(b, a.T + 1)
    assert_equal(c, exact(b) @ exact(b))


@on_both
def test_a_tile_is_rewritten_while_a_product_or_a_store_may_still_read_it():
    @T.prim_func
    def rewritten(A: Half, B: T.Tensor((3, 64, 64), "float16"), C: Single):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.serial(3):
                for i, j in T.Parallel(64, 64):
                    tile[i, j] = A[i, j] + k
                T.copy(tile, B[k, :, :])
                T.gemm(tile, tile, c)
            T.copy(c, C)

    a, b, c = integers((64, 64)), blank((3, 64, 64), "float16"), blank((64, 64))
    run(rewritten, a, b, c, schedules=EVERY_SCHEDULE)
    assert_equal(b, [a + k for k in range(3)])
    assert_equal(c, (exact(b) @ exact(b)).sum(axis=0))


@on_both
def test_a_block_reads_back_what_it_wrote_to_global_memory():
    @T.prim_func
    def round_trip(A: Half, Scratch: Half, B: Half):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float16")
            for i, j in T.Parallel(64, 64):
                Scratch[j, i] = A[i, j]
            T.copy(Scratch, tile)
            T.copy(tile, A)
            for i, j in T.Parallel(64, 64):
                B[i, j] = A[63 - i, j]

    a, b = integers((64, 64), high=999), blank((64, 64), "float16")
    expected = a.T[::-1].copy()
    run(round_trip, a, b.copy(), b, schedules=EVERY_SCHEDULE)
    assert_equal(b, expected)


def test_even_threads_exchange_values_inside_a_branch():
    a, b = integers(128, "int32", 0, 999), np.zeros(128, np.int32)
    with right_or_refused():

        @T.prim_func
        def exchange(A: T.Tensor((128,), "int32"), B: T.Tensor((128,), "int32")):
            with T.Kernel(1):
                slots = T.alloc_shared((128,), "int32")
                tx = T.get_thread_binding()
                if tx % 2 == 0:  # refused
                    slots[tx] = A[tx]  # refused
                    B[tx] = slots[126 - tx]  # refused

        run(exchange, a, b, schedules=EVERY_SCHEDULE)
        assert_equal(b[::2], a[126::-2])
        assert_equal(b[1::2], 0)


def test_half_of_the_threads_own_a_reduced_fragment():
    @T.prim_func
    def small_sum(A: T.Tensor((64,), "float32"), B: T.Tensor((64,), "float32")):
        with T.Kernel(1):
            values, total = T.alloc_fragment((64,), "float32"), T.alloc_fragment((1,), "float32")
            T.copy(A, values)
            T.reduce_sum(values, total, dim=0)
            for i in T.Parallel(64):
                B[i] = values[i] - total[0]

    a, b = integers(64, "float32", 0, 99), blank(64)
    run(small_sum, a, b, schedules=EVERY_SCHEDULE)
    assert_equal(b, a - a.sum())


@on_both
def test_tile_operations_under_ranges_of_whole_warps():
    @T.prim_func
    def halves(A: Half, B: Half):
        with T.Kernel(1, threads=256):
            upper, lower = T.alloc_shared((32, 64), "float16"), T.alloc_shared((32, 64), "float16")
            if T.get_thread_binding() < 128:
                T.copy(A[0, 0], upper)
                for i, j in T.Parallel(32, 64):
                    B[i, j] = upper[31 - i, 63 - j]
            else:
                T.copy(A[32, 0], lower)
            for i, j in T.Parallel(32, 64):
                B[32 + i, j] = upper[i, j] + lower[i, j]

    a, b = integers((64, 64), high=99), blank((64, 64), "float16")
    run(halves, a, b, schedules=EVERY_SCHEDULE)
    assert_equal(b, np.concatenate([a[31::-1, ::-1], a[:32] + a[32:]]))


@on_both
def test_nothing_leaks_between_two_pipelined_launches():
    @T.macro
    def square(Source, Result, width, stages):
        tile = T.alloc_shared((64, width), "float16")
        c = T.alloc_fragment((64, 64), "float32")
        T.clear(c)
        for k in T.Pipelined(64 // width, num_stages=stages):
            T.copy(Source[0, k * width], tile)
            T.gemm(tile, tile, c, transpose_B=True)
        T.copy(c, Result)

    @T.prim_func
    def twice(A: Half, B: Half, C: Single):
        with T.Kernel(1):
            square(A, B, 16, 3)
        with T.Kernel(1):
            square(B, C, 32, 2)

    a, b, c = integers((64, 64), low=-1, high=1), blank((64, 64), "float16"), blank((64, 64))
    run(twice, a, b, c, schedules=EVERY_SCHEDULE)
    assert_equal(c, np.linalg.matrix_power(exact(a) @ exact(a).T, 2))


@on_both
def test_a_producer_role_leaves_the_authors_thread_numbers_alone():
    @T.prim_func
    def numbered(A: Half, C: Single, Visits: T.Tensor((512,), "int32")):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 16), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            tx = T.get_thread_binding()
            T.atomic_add(Visits[tx], 100)
            T.clear(c)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[0, k * 16], tile)
                T.gemm(tile, tile, c, transpose_B=True)
                Visits[tx] += tx
            T.copy(c, C)

    a, c, visits = integers((64, 64)), blank((64, 64)), np.zeros(512, np.int32)
    run(numbered, a, c, visits, schedules=EVERY_SCHEDULE)
    assert_equal(visits, np.pad(100 + 4 * np.arange(128), (0, 384)))
    assert_equal(c, exact(a) @ exact(a).T)


def test_an_author_who_places_the_barriers_need_not_place_those_of_a_reduction():
    @T.prim_func
    def minima(A: T.Tensor((3, 128), "float32"), B: T.Tensor((3,), "float32")):
        with T.Kernel(1):
            row, least = T.alloc_fragment(128, "float32"), T.alloc_fragment(1, "float32")
            for k in T.serial(3):
                T.copy(A[k, :], row)
                T.reduce_min(row, least, dim=0)
                B[k] = least[0]

    a, b = integers((3, 128), "float32", -999, 999), blank(3)
    run(minima, a, b, pass_configs={"tl.disable_thread_storage_sync": True})
    assert_equal(b, a.min(axis=1))
