"""Rules of the PTX manual that ptxas does not enforce: the compiler obeys them, or refuses."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import (
    EVERY_SCHEDULE,
    assert_equal,
    blank,
    exact,
    execute,
    integers,
    on,
    refused,
    run,
    sass,
    slow_paths,
)

# The registers of a wgmma in flight


def with_held_operand(work):
    """`work` multiplies the two halves of A, held in registers, by B."""

    @T.prim_func
    def main(
        A: T.Tensor((64, 128), "float16"),
        B: T.Tensor((64, 64), "float16"),
        C: T.Tensor((64, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_fragment((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.copy(B, b)
            T.clear(total)
            work(A, a, b, total)
            T.copy(total, C)

    a, b, c = integers((64, 128)), integers((64, 64)), blank((64, 64))
    kernel = run(main, a, b, c, schedules=EVERY_SCHEDULE)
    assert_equal(c, (exact(a[:, :64]) + exact(a[:, 64:])) @ exact(b))
    return kernel


@T.macro
def reloaded_after_a_continue(A, a, b, total):
    for k in range(2):
        T.copy(A[0, k * 64], a)
        T.wgmma_gemm(a, b, total)
        if k == 0:
            continue
        T.wait_wgmma(0)


@T.macro
def left_in_flight_by_a_weak_wait(A, a, b, total):
    k = T.alloc_var("int32", 0)
    while k < 2:
        T.copy(A[0, k * 64], a)
        T.wgmma_gemm(a, b, total)
        T.wait_wgmma(1)
        k += 1


@T.macro
def accumulator_changed(A, a, b, total):
    for k in [0, 1]:
        T.copy(A[0, k * 64], a)
        T.wgmma_gemm(a, b, total)
        for i, j in T.Parallel(64, 64):
            total[i, j] += 1 - 2 * k


@on("sm_90a")
@pytest.mark.parametrize(
    "work",
    [reloaded_after_a_continue, left_in_flight_by_a_weak_wait, accumulator_changed],
    ids=["continue", "weak wait", "accumulator"],
)
def test_a_missing_wait_is_added(work):
    assert "wait is added" in slow_paths(with_held_operand(work))


@on("sm_90a")
def test_two_operands_in_turn_need_no_more_waits():
    @T.macro
    def work(A, a, b, total):
        other = T.alloc_fragment((64, 64), "float16")
        T.copy(A[0, 0], a)
        T.copy(A[0, 64], other)
        T.wgmma_gemm(a, b, total)
        T.wgmma_gemm(other, b, total)
        T.wait_wgmma(0)

    assert sass(with_held_operand(work)).count("WARPGROUP.DEPBAR") == 1


@on("sm_90a")
def test_an_operand_that_is_read_again_is_waited_for():
    @T.macro
    def work(A, a, b, total):
        for k in range(2):
            T.copy(A[0, k * 64], a)
            T.gemm(a, b, total)
            T.copy(a, A[0, k * 64])

    with_held_operand(work)


# TMA stores at the end of a row


def bulk_store(columns, stored=64):
    @T.prim_func
    def main(C: T.StridedTensor((8, columns), (72, 1), "float16")):
        with T.Kernel(1):
            tile = T.alloc_shared((8, stored), "float16")
            T.fill(tile, 1)
            T.tma_copy(tile, C[0, 0])  # refused
            T.tma_store_wait(0)

    return main


@on("sm_90a")
def test_an_explicit_store_over_a_ragged_end_is_refused():
    with refused("60 elements", "multiple of 8"):
        tilegen.compile(bulk_store(60))


@on("sm_90a")
def test_an_explicit_store_may_stop_short_of_a_ragged_end():
    run(bulk_store(60, 32), (whole := np.zeros((8, 72), np.float16))[:, :60])
    assert_equal(whole, np.tile(np.arange(72) < 32, (8, 1)))


@on("sm_90a")
def test_a_run_time_row_length_is_checked_at_each_call():
    kernel = tilegen.compile(bulk_store(T.dynamic("n")))
    for columns in (56, 67):
        execute(kernel, (whole := np.zeros((8, 72), np.float16))[:, :columns])
        assert_equal(whole, np.tile(np.arange(72) < min(columns, 64), (8, 1)))
    with pytest.raises(tilegen.ArgumentError, match="multiple of 8"):
        kernel(whole[:, :60])


@on("sm_90a")
@pytest.mark.parametrize("columns", [61, "n"])
@pytest.mark.parametrize("store", [T.copy, lambda tile, at: T.atomic_add(at, tile)])
def test_automatic_stores_leave_the_padding_alone(columns, store):
    size = T.dynamic(columns) if columns == "n" else columns

    @T.prim_func
    def main(C: T.StridedTensor((64, size), (72, 1), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float32")
            T.fill(tile, 1)
            store(tile, C[0, 0])

    run(main, (whole := np.zeros((64, 72), np.float32))[:, :61])
    assert_equal(whole, np.tile(np.arange(72) < 61, (64, 1)))


@on("sm_90a")
def test_an_authors_map_needs_whole_rows_to_be_stored_through():
    @T.prim_func
    def main(target: T.TensorMap((8, 32), "float32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((8, 32), "float32")
            T.fill(tile, 1)
            if T.get_thread_binding() == 0:
                T.tensor_store(target, (0, 0), tile)
                T.bulk_commit()
                T.tma_store_wait(0)

    kernel, whole = tilegen.compile(main), np.zeros((8, 32), np.float32)
    execute(kernel, tilegen.TensorMap(whole[:, :28], box_dim=(32, 8)))
    assert_equal(whole, np.tile(np.arange(32) < 28, (8, 1)))
    with pytest.raises(tilegen.ArgumentError, match="120 bytes"):
        kernel(tilegen.TensorMap(whole[:, :30], box_dim=(32, 8)))


# setmaxnreg


def budgets(*roles):
    """A warpgroup for each list of counts; negative ones are decreases."""

    @T.prim_func
    def main(C: T.Tensor((128 * len(roles),), "int32")):
        with T.Kernel(1, threads=128 * len(roles)):
            for group, counts in enumerate(roles):
                with T.ws(group):
                    for count in counts:
                        T.set_max_nreg(abs(count), count > 0)  # refused
            C[T.get_thread_binding()] = 1

    return main


@pytest.mark.parametrize(
    ("roles", "words"),
    [
        # 65,536 would hold these, but the block is launched with 3 x 128 x 168.
        (([232], [232], [-48]), ["65536", "64512", "232 + 232 + 48"]),
        (([176], [], []), ["176 + 168 + 168"]),
        (([-24], [120], [120], [120], [120]), ["96 in each"]),
        (([-200], [], []), ["200", "has 168"]),
        (([-40], [160], [200]), ["160", "has 168"]),
        (([-40, -48], [200], []), ["48", "has 40"]),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(roles, words):
    with refused(*words):
        tilegen.compile(budgets(*roles), target="sm_90a")


@on("sm_90a", "sm_100a")
@pytest.mark.parametrize(
    "roles", [([240], [240], [-24]), ([240, -96], [-96, 168], [-96])], ids=["at once", "in turn"]
)
def test_requests_that_can_be_met(roles):
    run(budgets(*roles), c := blank(384, "int32"), schedules=EVERY_SCHEDULE)
    assert_equal(c, np.ones(384))


def test_registers_that_come_too_late_or_only_sometimes():
    def late(behind_a_barrier):
        @T.prim_func
        def main(C: T.Tensor((384,), "int32")):
            with T.Kernel(2, threads=384) as block:
                with T.ws(0):
                    T.inc_max_nreg(232)  # refused
                if behind_a_barrier:
                    T.sync_threads()
                if behind_a_barrier or block == 0:
                    with T.ws(1):
                        T.dec_max_nreg(40)
                C[T.get_thread_binding()] = 1

        return main

    for behind_a_barrier in (True, False):
        with refused("wait for ever"):
            tilegen.compile(late(behind_a_barrier), target="sm_90a")


@on("sm_90a")
def test_warpgroups_that_are_no_range():
    def apart(count):
        @T.prim_func
        def main(C: T.Tensor((384,), "int32")):
            with T.Kernel(1, threads=384):
                with T.ws(0, 2):
                    T.inc_max_nreg(count)  # refused
                with T.ws(1):
                    T.dec_max_nreg(40)
                C[T.get_thread_binding()] = 1

        return main

    run(apart(232), c := blank(384, "int32"))
    assert_equal(c, np.ones(384))
    with refused("240 + 40 + 240"):
        tilegen.compile(apart(240))


@pytest.mark.parametrize("chosen", [lambda tx: tx < 64, lambda tx: tx % 2 == 0])
def test_part_of_a_warpgroup_has_no_budget_of_its_own(chosen):
    @T.prim_func
    def main(C: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=256):
            if chosen(T.get_thread_binding()):
                T.dec_max_nreg(24)  # refused

    with refused("whole warpgroups"):
        tilegen.compile(main, target="sm_90a")
