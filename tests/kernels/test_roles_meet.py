"""Roles that each call `T.sync_threads()` meet there; a sync in one role covers only that role."""

import numpy as np
import pytest

import tilegen.language as T
from tests.kernels.harness import (
    EVERY_SCHEDULE,
    assert_equal,
    blank,
    exact,
    integers,
    on,
    on_both,
    refused,
    run,
)

BY_HAND = {"tl.disable_thread_storage_sync": True}
either_way = pytest.mark.parametrize("configs", [{}, BY_HAND], ids=["automatic", "by hand"])
Row, Rows = T.Tensor((128,), "int32"), T.Tensor((5, 128), "int32")


def result_of(program, configs, *scalars, shape=(128,)):
    x, y = integers(shape, "int32", 1, 99), blank(shape, "int32")
    run(program, x, y, *scalars, pass_configs=configs, schedules=EVERY_SCHEDULE)
    return x, y


@either_way
@pytest.mark.parametrize("number", [None, 3])
def test_the_first_role_reads_what_the_second_wrote(configs, number):
    @T.prim_func
    def backward(X: Row, Y: Row):
        with T.Kernel(1, threads=256):
            tx, box = T.get_thread_binding(), T.alloc_shared((128,), "int32")
            with T.ws(0):
                T.sync_threads(number)
                Y[tx] = box[127 - tx]
            offset = X[0]
            with T.ws(1):
                box[tx - 128] = X[tx - 128] + offset
                T.sync_threads(number)

    x, y = result_of(backward, configs)
    assert_equal(y, x[::-1] + x[0])


@either_way
@pytest.mark.parametrize("known", [True, False], ids=["literal trips", "run-time trips"])
def test_two_roles_hand_a_tile_back_and_forth_in_loops_of_their_own(configs, known):
    @T.prim_func
    def stream(X: Rows, Y: Rows, n: T.int32):
        with T.Kernel(1, threads=192):
            tx, box = T.get_thread_binding(), T.alloc_shared((128,), "int32")
            if tx < 64:
                for k in range(5 if known else n):
                    T.copy(X[k, :], box)
                    T.sync_threads()
                    T.sync_threads()
            else:
                for k in range(5 if known else n):
                    T.sync_threads()
                    Y[k, tx - 64] = box[191 - tx]
                    T.sync_threads()

    x, y = result_of(stream, configs, 5, shape=(5, 128))
    assert_equal(y, x[:, ::-1])


@either_way
def test_three_roles_in_a_loop_after_a_copy_by_the_whole_block(configs):
    @T.prim_func
    def relay(X: Rows, Y: Rows):
        with T.Kernel(1, threads=112):
            tx = T.get_thread_binding()
            source, first, second = (T.alloc_shared((128,), "int32") for _ in range(3))
            for k in range(5):
                T.copy(X[k, :], source)
                if configs:
                    T.sync_threads()
                if tx < 32:
                    T.sync_threads()
                    T.sync_threads()
                    T.copy(second, Y[k, :])
                elif tx < 64:
                    T.sync_threads()
                    for i in T.Parallel(128):
                        second[i] = first[127 - i] * 2
                    T.sync_threads()
                else:
                    for i in T.Parallel(128):
                        first[i] = source[i] + 1
                    T.sync_threads()
                    T.sync_threads()

    x, y = result_of(relay, configs, shape=(5, 128))
    assert_equal(y, (x[:, ::-1] + 1) * 2)


def test_a_role_that_has_finished_holds_nobody_up():
    @T.prim_func
    def uneven(X: Row, Y: Row, n: T.int32):
        with T.Kernel(1, threads=384):
            tx, box = T.get_thread_binding(), T.alloc_shared((128,), "int32")
            if n > 0:
                with T.ws(0):
                    for _ in range(n):
                        T.sync_threads()
                        value = box[127 - tx]
                        T.sync_threads()
                        box[tx] = value + 1
                    T.sync_threads()
                    Y[tx] = box[tx]
            with T.ws(2):
                box[tx - 256] = X[tx - 256]
                T.sync_threads()

    x, y = result_of(uneven, BY_HAND, 3)
    assert_equal(y, x[::-1] + 3)


@either_way
def test_a_role_written_in_several_pieces(configs):
    @T.prim_func
    def pieces(X: Row, Y: Row):
        with T.Kernel(1, threads=256):
            tx = T.get_thread_binding()
            there, back = T.alloc_shared((128,), "int32"), T.alloc_shared((128,), "int32")
            with T.ws(0):
                there[tx] = X[tx]
                T.sync_threads()
                T.sync_threads()
                Y[tx] = back[tx]
            with T.ws(1):
                T.sync_threads()
            with T.ws(1):
                back[tx - 128] = there[255 - tx]
                T.sync_threads()

    x, y = result_of(pieces, configs)
    assert_equal(y, x[::-1])


@on_both
@either_way
def test_a_product_of_tiles_that_the_other_role_fills(configs):
    @T.prim_func
    def product(A: T.Tensor((64, 128), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=256):
            a, c = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            with T.ws(0):
                T.clear(c)
                for _ in range(4):
                    T.sync_threads()
                    T.gemm(a, a, c, transpose_B=True)
                    T.sync_threads()
                T.copy(c, C)
            with T.ws(1):
                for k in T.Pipelined(4, num_stages=2):
                    T.copy(A[0, k * 32], a)
                    T.sync_threads()
                    T.sync_threads()

    a, c = integers((64, 128)), blank((64, 64))
    run(product, a, c, pass_configs=configs, schedules=EVERY_SCHEDULE)
    assert_equal(c, exact(a) @ exact(a).T)


@on("sm_90a", "sm_100a")
def test_syncs_leave_out_the_producer_that_the_compiler_adds():
    @T.prim_func
    def product(A: T.Tensor((128, 128), "float16"), C: T.Tensor((128, 128), "float32"), Y: Row):
        with T.Kernel(1, threads=256):
            a, c = T.alloc_shared((128, 32), "float16"), T.alloc_fragment((128, 128), "float32")
            tx, box = T.get_thread_binding(), T.alloc_shared((128,), "int32")
            T.clear(c)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.gemm(a, a, c, transpose_B=True)
                T.sync_threads()
            T.copy(c, C)
            if tx < 128:
                T.sync_threads()
                Y[tx] = box[tx]
            else:
                box[tx - 128] = tx
                T.sync_threads()

    a, c, y = integers((128, 128)), blank((128, 128)), blank(128, "int32")
    run(product, a, c, y)
    assert_equal(c, exact(a) @ exact(a).T)
    assert_equal(y, np.arange(128, 256))


def test_roles_that_take_turns_with_one_scratch_tile():
    @T.prim_func
    def reverse(X: T.Tensor((2, 128), "int32"), Y: T.Tensor((2, 128), "int32")):
        with T.Kernel(1, threads=256):
            tx, scratch = T.get_thread_binding(), T.alloc_shared((128,), "int32")
            for role in [0, 1]:
                with T.ws(role):
                    scratch[tx % 128] = X[role, tx % 128]
                    T.sync_threads()
                    Y[role, tx % 128] = scratch[127 - tx % 128]

    x, y = result_of(reverse, {}, shape=(2, 128))
    assert_equal(y, x[:, ::-1])


@either_way
def test_roles_that_fill_alternate_elements_and_sync_a_different_number_of_times(configs):
    @T.prim_func
    def interleave(X: Row, Y: Row):
        with T.Kernel(1, threads=128):
            tx, box = T.get_thread_binding(), T.alloc_shared((128,), "int32")
            if tx < 64:
                box[2 * tx] = X[tx]
                T.sync_threads()
                T.copy(box, Y)
                T.sync_threads()
            else:
                box[2 * tx - 127] = X[tx]
                T.sync_threads()

    x, y = result_of(interleave, configs)
    assert_equal(y, x.reshape(2, 64).T.ravel())


def test_syncs_that_serve_one_role_each_leave_the_roles_in_order():
    @T.prim_func
    def chained(X: Row, Y: Row):
        with T.Kernel(1, threads=256):
            tx = T.get_thread_binding()
            first, second = T.alloc_shared((128,), "int32"), T.alloc_shared((128,), "int32")
            with T.ws(0):
                first[tx] = X[tx]
                T.sync_threads()
                value = first[127 - tx]
                T.sync_threads()
                first[tx] = value + 1
            with T.ws(1):
                second[tx - 128] = first[tx - 128]
                T.sync_threads()
                Y[tx - 128] = second[255 - tx]

    x, y = result_of(chained, {})
    assert_equal(y, x + 1)


@either_way
@pytest.mark.parametrize("late", [False, True], ids=["before the signal", "after the signal"])
def test_roles_that_signal_each_other_do_not_deadlock_at_their_syncs(configs, late):
    @T.prim_func
    def ring(X: Rows, Y: Rows):
        with T.Kernel(1, threads=256):
            tx = T.get_thread_binding()
            box, bias = T.alloc_shared((128,), "int32"), T.alloc_shared((128,), "int32")
            full, empty = T.alloc_barrier(128), T.alloc_barrier(128)
            T.copy(X[0, :], bias)
            if configs:
                T.sync_threads()
            with T.ws(0):
                for k in range(5):
                    T.mbarrier_wait_parity(empty, (k + 1) % 2)
                    box[tx] = X[k, tx]
                    if not late:
                        T.sync_threads()
                    T.mbarrier_arrive(full)
                    if late:
                        T.sync_threads()
            with T.ws(1):
                for k in range(5):
                    T.mbarrier_wait_parity(full, k % 2)
                    Y[k, tx - 128] = box[255 - tx] + bias[255 - tx]
                    T.sync_threads()
                    T.mbarrier_arrive(empty)

    x, y = result_of(ring, configs, shape=(5, 128))
    assert_equal(y, (x + x[0])[:, ::-1])


@either_way
def test_roles_meet_inside_a_ring_of_their_own(configs):
    @T.prim_func
    def ring(X: Rows, Y: Rows):
        with T.Kernel(1, threads=256):
            tx = T.get_thread_binding()
            box, extra = T.alloc_shared((128,), "int32"), T.alloc_shared((128,), "int32")
            full, empty = T.alloc_barrier(128), T.alloc_barrier(128)
            if tx < 128:
                for k in range(5):
                    T.mbarrier_wait_parity(empty, (k % 2) ^ 1)
                    box[tx] = X[k, tx]
                    T.mbarrier_arrive(full)
                    extra[tx] = k * tx
                    T.sync_threads()
            else:
                for k in range(5):
                    T.mbarrier_wait_parity(full, k % 2)
                    value = box[tx - 128]
                    T.sync_threads()
                    Y[k, tx - 128] = value + extra[255 - tx]
                    T.mbarrier_arrive(empty)

    x, y = result_of(ring, configs, shape=(5, 128))
    assert_equal(y, x + np.outer(range(5), range(127, -1, -1)))


@on("sm_90a")
@pytest.mark.parametrize("barrier", [T.sync_grid, T.cluster_sync])
def test_a_wider_barrier_in_each_role_is_one_barrier(barrier):
    Pair = T.Tensor((2, 128), "int32")

    @T.prim_func
    def swap(X: Pair, Y: Pair, Between: Pair):
        with T.Kernel(2, threads=256, cluster_dims=1 + (barrier is T.cluster_sync)) as bx:
            tx = T.get_thread_binding()
            if tx < 128:
                barrier()
                Y[bx, tx] = Between[1 - bx, tx]
            else:
                Between[bx, tx - 128] = X[bx, tx - 128]
                barrier()

    x, y = result_of(swap, {}, blank((2, 128), "int32"), shape=(2, 128))
    assert_equal(y, x[::-1])


def test_syncs_that_cannot_meet_are_refused():
    @T.prim_func
    def apart(X: Row, Y: Row):
        with T.Kernel(1, threads=256):
            tx, box = T.get_thread_binding(), T.alloc_shared((128,), "int32")
            with T.ws(0):
                T.sync_threads()
                Y[tx] = box[tx]
            T.copy(Y, X)
            with T.ws(1):
                box[tx - 128] = tx
                T.sync_threads()  # refused

    with refused("cannot meet", "threads 128-255"):
        result_of(apart, BY_HAND)
