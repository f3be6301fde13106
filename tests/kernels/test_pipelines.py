"""A pipelined loop means exactly what the serial loop means, whatever its body holds."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import (
    EVERY_SCHEDULE,
    agrees,
    assert_equal,
    blank,
    exact,
    execute,
    integers,
    on_both,
    run,
    slow_paths,
)

pytestmark = pytest.mark.usefixtures("target")

STEPS = 10
Tiles = T.Tensor((STEPS, 64, 32), "float16")
Table = T.Tensor((STEPS,), "int32")
Result = T.Tensor((64, 64), "float32")


def tile():
    return T.alloc_shared((64, 32), "float16")


@T.macro
def zeros():
    c = T.alloc_fragment((64, 64), "float32")
    T.clear(c)
    return c


@pytest.fixture
def data():
    return integers((STEPS, 64, 32)), integers((STEPS, 64, 32)), blank((64, 64))


def products(a, b, steps):
    return sum((exact(a[k]) @ exact(b[k]).T for k in steps), np.zeros((64, 64)))


def summing(stages, bounds=None):
    """Sums the products from `start` to `stop`, or within `bounds` if they are given."""

    @T.prim_func
    def summed(A: Tiles, B: Tiles, C: Result, start: T.int32, stop: T.int32):
        with T.Kernel(1):
            a, b, c = tile(), tile(), zeros()
            for k in T.Pipelined(*(bounds or (start, stop)), num_stages=stages):
                T.copy(A[k, :, :], a)
                T.copy(B[k, :, :], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C)

    return summed


@pytest.mark.parametrize(("stages", "bounds"), [(3, (0, 0)), (3, (0, 1)), (3, (0, 2)), (2, (3, 9))])
def test_fixed_bounds(data, stages, bounds):
    a, b, c = data
    run(summing(stages, bounds), a, b, c, 0, 0, schedules=EVERY_SCHEDULE)
    assert_equal(c, products(a, b, range(*bounds)))


def test_bounds_known_only_at_run_time(data):
    a, b, c = data
    kernel = tilegen.compile(summing(3))
    assert "cp.async" in kernel.ptx and not slow_paths(kernel)
    for bounds in [(0, 0), (5, 2), (0, 1), (0, 2), (0, 3), (3, 9), (1, 10)]:
        execute(kernel, a, b, c, *bounds, schedules=EVERY_SCHEDULE)
        assert_equal(c, products(a, b, range(*bounds)), f"for steps {bounds}")


def test_one_operand_arrives_by_an_element_loop(data):
    @T.prim_func
    def mixed(A: Tiles, B: Tiles, C: Result):
        with T.Kernel(1):
            a, b, c = tile(), tile(), zeros()
            for k in T.Pipelined(8, num_stages=3):
                T.copy(A[k, :, :], a)
                for i, j in T.Parallel(64, 32):
                    b[i, j] = B[k, i, j] * 2
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C)

    a, b, c = data
    run(mixed, a, b, c, schedules=EVERY_SCHEDULE)
    assert_equal(c, 2 * products(a, b, range(8)))


def test_an_address_comes_through_two_look_ups(data):
    @T.prim_func
    def paged(A: Tiles, B: Tiles, C: Result, Slots: Table, Pages: Table):
        with T.Kernel(1):
            a, b, c = tile(), tile(), zeros()
            for k in T.Pipelined(7, num_stages=3):
                slot = Slots[k]
                page = Pages[slot]
                T.copy(A[page, :, :], a)
                T.copy(B[page, :, :], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C)

    a, b, c = data
    slots, pages = (np.random.permutation(STEPS).astype(np.int32) for _ in range(2))
    kernel = run(paged, a, b, c, slots, pages, schedules=EVERY_SCHEDULE)
    assert_equal(c, products(a, b, pages[slots[:7]]))
    assert not slow_paths(kernel)


def test_rows_are_gathered_one_by_one(data):
    @T.prim_func
    def gathered(A: Tiles, B: Tiles, C: Result, Rows: T.Tensor((STEPS, 64), "int32")):
        with T.Kernel(1):
            a, b, c = tile(), tile(), zeros()
            rows = T.alloc_shared((64,), "int32")
            for k in T.Pipelined(5, num_stages=2):
                T.copy(Rows[k, :], rows)
                for i, j in T.Parallel(64, 32):
                    a[i, j] = A[k, rows[i], j]
                T.copy(B[k, :, :], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C)

    a, b, c = data
    rows = integers((STEPS, 64), "int32", -5, 70)
    run(gathered, a, b, c, rows, schedules=EVERY_SCHEDULE)
    picked = np.take_along_axis(a, rows[..., None] % 64, 1) * (rows == rows % 64)[..., None]
    assert_equal(c, products(picked, b, range(5)))


def test_two_loops_of_different_depths_share_tiles(data):
    @T.prim_func
    def two_loops(A: Tiles, B: Tiles, C: Result):
        with T.Kernel(1):
            a, b, c = tile(), tile(), zeros()
            for start, stop, stages in [(0, 3, 2), (3, 10, 4)]:
                for k in T.Pipelined(start, stop, num_stages=stages):
                    T.copy(A[k, :, :], a)
                    T.copy(B[k, :, :], b)
                    T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C)

    a, b, c = data
    run(two_loops, a, b, c, schedules=EVERY_SCHEDULE)
    assert_equal(c, products(a, b, range(10)))


def test_a_loop_is_entered_again_with_other_trip_counts(data):
    @T.prim_func
    def again(A: Tiles, B: Tiles, C: T.Tensor((5, 64, 64), "float32"), Trips: Table):
        with T.Kernel(1):
            a, b = tile(), tile()
            for visit in T.serial(5):
                c = zeros()
                for k in T.Pipelined(Trips[visit], num_stages=3):
                    T.copy(A[visit + k, :, :], a)
                    T.copy(B[visit + k, :, :], b)
                    T.gemm(a, b, c, transpose_B=True)
                T.copy(c, C[visit, :, :])

    a, b, _ = data
    trips, c = np.resize(np.int32([4, 0, 1, 5, 2]), STEPS), blank((5, 64, 64))
    run(again, a, b, c, trips, schedules=EVERY_SCHEDULE)
    assert_equal(c, [products(a, b, range(n, n + trips[n])) for n in range(5)])


def test_some_trips_are_skipped(data):
    @T.prim_func
    def sparse(A: Tiles, B: Tiles, C: Result, Wanted: Table):
        with T.Kernel(1):
            a, b, c = tile(), tile(), zeros()
            for k in T.Pipelined(STEPS, num_stages=3):
                if Wanted[k] != 0:
                    T.copy(A[k, :, :], a)
                    T.copy(B[k, :, :], b)
                    T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C)

    a, b, c = data
    wanted = np.int32([0, 1, 1, 0, 0, 0, 0, 1, 0, 1])
    run(sparse, a, b, c, wanted, schedules=EVERY_SCHEDULE)
    assert_equal(c, products(a, b, np.flatnonzero(wanted)))


def test_a_tile_that_is_not_reloaded_keeps_its_value(data):
    @T.prim_func
    def sticky(A: Tiles, B: Tiles, C: Result):
        with T.Kernel(1):
            a, b, c = tile(), tile(), zeros()
            for k in T.Pipelined(8, num_stages=2):
                if k % 3 == 0:
                    T.copy(A[k, :, :], a)
                T.copy(B[k, :, :], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C)

    a, b, c = data
    run(sticky, a, b, c, schedules=EVERY_SCHEDULE)
    assert_equal(c, products(a[np.arange(8) // 3 * 3], b, range(8)))


def test_a_tile_is_read_before_its_copy_and_after_the_loop(data):
    @T.prim_func
    def lagging(A: Tiles, B: Tiles, C: Result):
        with T.Kernel(1):
            a, b, c = tile(), tile(), zeros()
            T.copy(A[0, :, :], a)
            for k in T.Pipelined(5, num_stages=3):
                T.copy(B[k, :, :], b)
                T.gemm(a, b, c, transpose_B=True)
                T.copy(A[k + 1, :, :], a)
            T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C)

    a, b, c = data
    run(lagging, a, b, c, schedules=EVERY_SCHEDULE)
    assert_equal(c, products(a, b, range(5)) + exact(a[5]) @ exact(b[4]).T)


def test_a_tile_has_two_readers_and_another_is_changed_in_place(data):
    @T.prim_func
    def busy(A: Tiles, B: Tiles, C: Result):
        with T.Kernel(1):
            a, b, c = tile(), tile(), zeros()
            for k in T.Pipelined(6, num_stages=2):
                T.copy(A[k, :, :], a)
                T.copy(B[k, :, :], b)
                for i, j in T.Parallel(64, 32):
                    b[i, j] += 1
                T.gemm(a, b, c, transpose_B=True)
                for i, j in T.Parallel(64, 64):
                    c[i, j] += a[j, i // 2]
            T.copy(c, C)

    a, b, c = data
    run(busy, a, b, c, schedules=EVERY_SCHEDULE)
    assert_equal(c, products(a, b + 1, range(6)) + exact(a[:6]).sum(axis=0).T.repeat(2, axis=0))


def test_a_trip_loads_what_the_previous_one_stored(data):
    @T.prim_func
    def recurrence(A: Tiles):
        with T.Kernel(1):
            a = tile()
            for k in T.Pipelined(STEPS - 1, num_stages=3):
                T.copy(A[k, :, :], a)
                for i, j in T.Parallel(64, 32):
                    A[k + 1, i, j] = a[63 - i, j] + 1

    a = data[0]
    expected = [a[0, :: (-1) ** k] + k for k in range(STEPS)]
    run(recurrence, a, schedules=EVERY_SCHEDULE)
    assert_equal(a, expected)


def test_an_address_is_carried_in_a_variable_and_the_loop_ends_early(data):
    @T.prim_func
    def linked_list(A: Tiles, B: Tiles, C: Result, Next: Table):
        with T.Kernel(1):
            a, b, c = tile(), tile(), zeros()
            at = T.alloc_var("int32", init=0)
            for _ in T.Pipelined(STEPS, num_stages=3):
                T.copy(A[at, :, :], a)
                T.copy(B[at, :, :], b)
                T.gemm(a, b, c, transpose_B=True)
                at = Next[at]
                if at < 0:
                    break
            T.copy(c, C)

    a, b, c = data
    run(linked_list, a, b, c, np.int32([4, 0, 7, 0, 2, 0, 0, -1, 0, 0]), schedules=EVERY_SCHEDULE)
    assert_equal(c, products(a, b, [0, 4, 2, 7]))


def test_a_loop_under_a_run_time_condition_stays_pipelined(target, data):
    @T.prim_func
    def optional(A: Tiles, B: Tiles, C: T.Tensor((2, 64, 64), "float32")):
        with T.Kernel(2) as bx:
            a, b, c = tile(), tile(), zeros()
            if bx == 1:
                for k in T.Pipelined(5, num_stages=2):
                    T.copy(A[k, :, :], a)
                    T.copy(B[k, :, :], b)
                    T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C[bx, :, :])

    a, b, _ = data
    c = blank((2, 64, 64))
    kernel = run(optional, a, b, c, schedules=EVERY_SCHEDULE)
    assert_equal(c, [products(a, b, []), products(a, b, range(5))])
    assert ("cp.async.bulk.tensor" if target == "sm_90a" else "cp.async") in kernel.ptx
    assert not slow_paths(kernel)


def test_the_authors_own_order_and_stages(data):
    @T.prim_func
    def by_hand(A: Tiles, B: Tiles, C: Result):
        with T.Kernel(1):
            a, b, c = tile(), tile(), zeros()
            for k in T.Pipelined(7, order=[1, 2, 0], stage=[0, 1, 2]):
                T.copy(A[k, :, :], a)
                T.copy(B[k, :, :], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C)

    a, b, c = data
    run(by_hand, a, b, c, schedules=EVERY_SCHEDULE)
    assert_equal(c, products(a, b, range(7)))


@on_both
def test_a_pipelined_tile_is_read_through_a_view_and_stored_in_bulk():
    @T.prim_func
    def relay(
        A: T.Tensor((64, 16), "float16"),
        B: T.Tensor((4, 256), "float32"),
        C: T.Tensor((64, 16), "float16"),
    ):
        with T.Kernel(1):
            tile = T.alloc_shared((16, 16), "float16")
            for k in T.Pipelined(4, num_stages=3):
                T.copy(A[k * 16, 0], tile)
                T.copy(T.reshape(tile, (256,)), B[k, :])
                T.copy(tile, C[k * 16, 0])

    agrees(relay)
