"""Named barriers, flags and reductions that an author writes out by hand."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.blackwell.checks import numeric
from tests.kernels.harness import (
    EVERY_SCHEDULE,
    assert_equal,
    blank,
    exact,
    integers,
    on,
    on_gpu,
    run,
    sass,
)

pytestmark = numeric
NO_BARRIERS = {tilegen.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True}


def handing_over(wait):
    @T.prim_func
    def main(A: T.Tensor((128,), "int32"), B: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=256):
            tile, thread = T.alloc_shared(128, "int32"), T.get_thread_binding()
            with T.ws(1):
                tile[thread - 128] = T.shift_left(A[thread - 128], 1)
                if wait:
                    T.named_barrier_arrive(3, 256)
            with T.ws(0):
                if wait:
                    T.sync_threads(3, 256)
                B[thread] = tile[127 - thread]

    return main


@on("sm_90a")
def test_named_barriers_with_automatic_ones_off():
    a, b = integers(128, "int32", 0, 99), blank(128, "int32")
    run(handing_over(wait=True), a, b, pass_configs=NO_BARRIERS, schedules=EVERY_SCHEDULE)
    assert_equal(b, 2 * a[::-1])
    if not on_gpu():
        with pytest.raises(tilegen.KernelError, match="race"):
            run(handing_over(wait=False), a, b, pass_configs=NO_BARRIERS)


@on("sm_90a", "sm_100a")
def test_cp_async_groups_feed_an_asynchronous_product():
    @T.prim_func
    def main(A: T.Tensor((64, 16), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            a, c = T.alloc_shared((64, 16), "float16"), T.alloc_fragment((64, 64), "float32")
            row, half = divmod(T.get_thread_binding(), 2)
            T.ptx_cp_async(T.access_ptr(a[row, half * 8], "w"), T.access_ptr(A[row, half * 8]), 8)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.sync_threads()
            T.gemm(a, a, c, transpose_B=True, clear_accum=True)
            T.copy(c, C)

    a = integers((64, 16))
    run(main, a, c := blank((64, 64)), schedules=EVERY_SCHEDULE)
    assert_equal(c, exact(a) @ exact(a).T)


@on("sm_80", "sm_100a")
def test_the_whole_grid_meets_again_and_again():
    @T.prim_func
    def main(A: T.Tensor((4, 3, 64), "int32")):
        with T.Kernel(3, threads=64) as block:
            for step in T.serial(3):
                for i in T.Parallel(64):
                    A[step + 1, block, i] = A[step, (block + 1) % 3, 63 - i] + 1
                T.sync_grid()

    a = integers((4, 3, 64), "int32", 0, 99)
    expected = a[0, :, ::-1] + 3
    run(main, a, schedules=EVERY_SCHEDULE)
    assert_equal(a[3], expected)


@on("sm_90a")
def test_a_flag_hands_a_tile_to_another_block():
    @T.prim_func
    def main(Flag: T.Tensor((1,), "int32"), A: T.Tensor((2, 128), "int32")):
        with T.Kernel(2) as block:
            if block == 1:
                for i in T.Parallel(128):
                    A[1, i] = i * i
                if T.get_thread_binding() == 0:
                    T.atomic_store(Flag[0], 1, "release")
            else:
                if T.get_thread_binding() == 0:
                    while T.atomic_load(Flag[0], "acquire") == 0:
                        pass
                for i in T.Parallel(128):
                    A[0, i] = A[1, 127 - i]

    run(main, np.zeros(1, np.int32), a := blank((2, 128), "int32"), schedules=EVERY_SCHEDULE)
    assert_equal(a[0], np.arange(128)[::-1] ** 2)


@on("sm_80")
def test_a_raw_reduction_over_one_dimension_of_threads():
    @T.prim_func
    def main(A: T.Tensor((64, 3), "float32"), B: T.Tensor((64, 3), "float32")):
        with T.Kernel(1, threads=(3, 64)):
            column, row = T.get_thread_binding(0), T.get_thread_binding(1)
            total, add = T.alloc_local(1, "float32"), T.comm_reducer(lambda x, y: x + y, [0.0])
            with T.attr(add, "reduce_scope", 0):
                T.evaluate(T.tvm_thread_allreduce(1, A[row, column], True, total[0], row))
            B[row, column] = total[0]

    run(main, a := integers((64, 3), "float32"), b := blank((64, 3)))
    assert_equal(b, np.tile(a.sum(0), (64, 1)))


@on("sm_90a")
def test_register_budgets_and_expected_bytes_by_hand():
    @T.prim_func
    def main(A: T.Tensor((8, 32), "float32"), B: T.Tensor((8, 32), "float32")):
        with T.Kernel(1, threads=256):
            T.disable_warp_group_reg_alloc()
            tile, full = T.alloc_shared((8, 32), "float32"), T.alloc_barrier(1)
            with T.ws(1):
                T.set_max_nreg(24, False)
                if T.get_thread_binding() == 128:
                    T.tma_copy(A, tile, barrier=full)
                    T.mbarrier_arrive_expect_tx(full, 0)
            with T.ws(0):
                T.set_max_nreg(240, True)
                T.barrier_wait(full, 0)
                T.copy(tile, B)

    kernel = run(main, a := integers((8, 32), "float32"), b := blank((8, 32)))
    assert_equal(b, a)
    assert sass(kernel).count("USETMAXREG") == 2
