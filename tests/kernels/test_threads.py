"""Code that each thread runs by itself: a statement ends in all threads before the next begins."""

import pytest

import tilegen.language as T
from tests.kernels.harness import agrees, on

Line = T.Tensor((128,), "float32")
Square = T.Tensor((32, 32), "float32")


def test_one_statement_reads_what_other_threads_are_about_to_overwrite():
    @T.prim_func
    def scan(A: Line):
        with T.Kernel(1):
            line, thread = T.alloc_shared(128, "float32"), T.get_thread_binding()
            line[thread] = A[thread]
            line[thread] = line[127 - thread]
            for step in T.serial(7):
                if thread >= 1 << step:
                    line[thread] += line[thread - (1 << step)]
            A[thread] = line[thread]

    agrees(scan)


def test_some_threads_exchange_in_a_loop_of_run_time_length_and_through_a_tensor():
    @T.prim_func
    def exchange(Trips: T.Tensor((1,), "int32"), A: Line, B: Line):
        with T.Kernel(1):
            line, thread = T.alloc_shared(128, "float32"), T.get_thread_binding()
            T.copy(A, line)
            trips = Trips[0] + 5
            if thread % 2 == 0:
                for _ in T.serial(trips):
                    line[thread] = line[(thread + 34) % 128] + 1
            if thread % 2 == 0:
                A[thread] = line[thread]
                B[thread] = A[126 - thread]

    agrees(exchange)


@pytest.mark.parametrize("threads", [1, 48, 100])
def test_a_block_that_ends_in_a_part_of_a_warp(threads):
    @T.prim_func
    def partial(A: Square, Each: Line, Count: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=threads):
            tile, sums = T.alloc_shared((32, 32), "float32"), T.alloc_fragment(32, "float32")
            thread = T.get_thread_binding()
            if thread < threads:
                T.copy(A, tile)
            T.reduce_sum(tile, sums, dim=1)
            Each[thread] = sums[thread % 32]
            T.atomic_add(Count[0], 1)

    agrees(partial)


def test_a_fragment_passes_between_ranges_of_threads():
    @T.prim_func
    def relay(A: Square, B: Square):
        with T.Kernel(1, threads=256):
            tile, sums = T.alloc_fragment((32, 32), "float32"), T.alloc_fragment(32, "float32")
            thread = T.get_thread_binding()
            if thread < 128:
                T.copy(A[0:16, :], tile[0:16, :])
            else:
                T.copy(A[16:32, :], tile[16:32, :])
            for k in T.serial(2):
                if thread < 64:
                    T.reduce_sum(tile, sums, dim=0)
                if 96 <= thread < 192:
                    for i, j in T.Parallel(32, 32):
                        tile[i, j] += sums[j]
                if thread == 5:
                    tile[k, k] = tile[31, 0]
            T.copy(tile, B)

    agrees(relay)


def test_a_private_array_viewed_as_words():
    @T.prim_func
    def words(A: T.Tensor((128, 4), "float16"), B: T.Tensor((128, 2), "int32")):
        with T.Kernel(1):
            halves, thread = T.alloc_local(4, "float16"), T.get_thread_binding()
            for k in T.vectorized(4):
                halves[k] = A[thread, k]
            for k in T.serial(2):
                B[thread, k] = T.view(halves, (2,), "int32")[k]

    agrees(words)


@on("sm_100a")
def test_threads_that_are_no_warpgroup_read_an_accumulator_in_tensor_memory():
    @T.prim_func
    def product(A: T.Tensor((64, 64), "float16"), C: T.Tensor((2, 64, 64), "float32")):
        with T.Kernel(1, threads=160):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            thread = T.get_thread_binding()
            T.copy(A, a)
            if thread < 128:
                T.gemm(a, a, c, clear_accum=True)
            if thread >= 128:
                T.copy(c, C[0, :, :])
            T.copy(c, C[1, :, :])

    assert "tcgen05.mma" in agrees(product).ptx
