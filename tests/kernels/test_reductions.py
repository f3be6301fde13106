"""Every element counts once, however many threads hold a copy of it."""

import re

import numpy as np
import pytest

import tilegen.language as T
from tests.kernels.harness import (
    agrees,
    assert_equal,
    blank,
    exact,
    integers,
    on_both,
    right_or_refused,
    run,
    sass,
)

REDUCTIONS = {
    "sum": np.sum,
    "max": np.max,
    "min": np.min,
    "absmax": lambda x, axis: np.abs(x).max(axis),
}


def reducing(kind, shape, dim, dtype="float32", threads=128, shared=False, **options):
    reduced = shape[:dim] + shape[dim + 1 :]
    alloc = T.alloc_shared if shared else T.alloc_fragment

    @T.prim_func
    def reduction(A: T.Tensor(shape, dtype), B: T.Tensor(reduced, dtype)):
        with T.Kernel(1, threads=threads):
            source, result = alloc(shape, dtype), alloc(reduced, dtype)
            T.copy(A, source)
            T.copy(B, result)
            getattr(T, f"reduce_{kind}")(source, result, dim=dim, **options)
            T.copy(result, B)

    return reduction


@pytest.mark.parametrize(
    ("kind", "shape", "dim", "dtype", "threads", "shared"),
    [
        ("sum", (4, 96), 1, "float32", 128, False),
        ("sum", (5, 33), 1, "float32", 128, False),
        ("sum", (5, 33), 0, "int32", 96, False),
        ("sum", (3, 20, 7), 1, "float16", 64, False),
        ("sum", (2, 2048), 1, "float64", 1024, False),
        ("sum", (33, 40), 1, "float32", 128, True),
        ("max", (64, 64), 0, "bfloat16", 256, False),
        ("max", (7, 50), 1, "int8", 32, False),
        ("min", (16, 24), 0, "float32", 128, True),
        ("absmax", (9, 130), 1, "float16", 128, False),
    ],
    ids=str,
)
def test_any_axis_shape_and_dtype(kind, shape, dim, dtype, threads, shared):
    # Maxima of negative numbers and minima of positive ones expose a padding of zeros.
    low, high = {"max": (-99, -1), "min": (1, 99)}.get(kind, (-60, 50))
    a = integers(shape, dtype, low, high)
    expected = REDUCTIONS[kind](exact(a), dim)
    b = blank(expected.shape, dtype)
    run(reducing(kind, shape, dim, dtype, threads, shared), a, b)
    assert_equal(b, expected)


@pytest.mark.parametrize("kind", ["sum", "max"])
def test_the_old_value_takes_part_once(kind):
    a, b = integers((4, 256), "float32", -99, 50), np.float32([1000, -1000, 7, 60])
    expected = REDUCTIONS[kind](np.column_stack([a, b]), 1)
    run(reducing(kind, a.shape, 1, clear=False), a, b)
    assert_equal(b, expected)


@pytest.mark.parametrize("propagate", [False, True])
def test_nan_through_a_maximum(propagate):
    a, b = integers((4, 160), "float32", -99, 99), blank(4)
    a[0, 0] = a[1, 159] = a[2, 77] = np.nan
    run(reducing("max", a.shape, 1, nan_propagate=propagate), a, b)
    assert_equal(b, a.max(axis=1) if propagate else np.nanmax(a, axis=1))


def test_64_bit_sums_cross_a_warp_whole():
    a, b = integers((2, 256), "int64", -(2**54), 2**54), blank(2, "int64")
    run(reducing("sum", a.shape, 1, "int64"), a, b)
    assert_equal(b, a.sum(axis=1))


def test_a_replicated_sum_is_added_to_global_memory_once():
    Sums = T.Tensor((16,), "float32")

    @T.prim_func
    def added(A: T.Tensor((16, 256), "float32"), Atomic: Sums, Whole: Sums, Plain: Sums):
        with T.Kernel(1):
            a, sums = T.alloc_fragment((16, 256), "float32"), T.alloc_fragment((16,), "float32")
            T.copy(A, a)
            T.reduce_sum(a, sums, dim=1)
            for i in T.Parallel(16):
                T.atomic_add(Atomic[i], sums[i])
            T.atomic_add(Whole, sums)
            for i in T.Parallel(16):
                Plain[i] += sums[i]

    a, outputs = integers((16, 256), "float32", 0, 9), np.ones((3, 16), np.float32)
    run(added, a, *outputs)
    assert_equal(outputs, [1 + a.sum(axis=1)] * 3)


def test_every_copy_of_a_fragment_sees_the_old_value_of_one_atomic():
    @T.prim_func
    def tickets(Counters: T.Tensor((4,), "int32"), B: T.Tensor((4, 256), "int32")):
        with T.Kernel(1):
            first = T.alloc_fragment((4,), "int32")
            for i in T.Parallel(4):
                first[i] = T.atomic_add(Counters[i], 256, return_prev=True)
            for i, j in T.Parallel(4, 256):
                B[i, j] = first[i] + j

    counters, b = np.int32([0, 1000, 2000, 3000]), blank((4, 256), "int32")
    run(tickets, counters, b)
    assert_equal(counters, [256, 1256, 2256, 3256])
    assert_equal(b, counters[:, None] - 256 + np.arange(256))


def test_a_store_that_all_threads_agree_on_happens_once():
    @T.prim_func
    def counted(Counts: T.Tensor((2,), "int32")):
        with T.Kernel(2, threads=256) as bx:
            for _ in T.serial(3):
                Counts[bx] += 1

    counts = np.int32([10, 20])
    run(counted, counts)
    assert_equal(counts, [13, 23])


@pytest.mark.parametrize("place", ["fragment", "shared", "global"])
def test_parallel_iterations_that_update_one_element_sum_or_are_refused(place):
    a, b = integers(256, "float32", 1, 9), np.zeros(1, np.float32)
    with right_or_refused():

        @T.prim_func
        def racing(A: T.Tensor((256,), "float32"), B: T.Tensor((1,), "float32")):
            with T.Kernel(1):
                total = B if place == "global" else getattr(T, f"alloc_{place}")((1,), "float32")
                T.clear(total)
                for i in T.Parallel(256):  # refused
                    total[0] += A[i]  # refused
                if place != "global":
                    T.copy(total, B)

        run(racing, a, b)
        assert_equal(b, a.sum())


def test_parallel_iterations_that_update_one_variable_sum_or_are_refused():
    a, b = integers(256, "float32", 1, 9), blank(1)
    with right_or_refused():

        @T.prim_func
        def racing(A: T.Tensor((256,), "float32"), B: T.Tensor((1,), "float32")):
            with T.Kernel(1):
                total = T.alloc_var("float32", init=0)
                for i in T.Parallel(256):  # refused
                    total += A[i]  # refused
                B[0] = total  # refused

        run(racing, a, b)
        assert_equal(b, a.sum())


def test_a_vector_loop_that_updates_one_variable_sums():
    @T.prim_func
    def own_sums(A: T.Tensor((128, 8), "float32"), B: T.Tensor((128,), "float32")):
        with T.Kernel(1):
            total, tx = T.alloc_var("float32", init=0), T.get_thread_binding()
            for j in T.vectorized(8):
                total += A[tx, j]
            B[tx] = total

    a, b = integers((128, 8), "float32", 1, 99), blank(128)
    run(own_sums, a, b)
    assert_equal(b, a.sum(axis=1))


def test_a_reducer_gathers_partial_sums():
    @T.prim_func
    def gemv(A: T.Tensor((8, 192), "float32"), B: T.Tensor((8,), "float32")):
        with T.Kernel(1):
            sums = T.alloc_reducer((8,), "float32", op="sum", replication="all")
            T.clear(sums)
            for k in T.serial(2):
                for i, j in T.Parallel(8, 96):
                    sums[i] += A[i, k * 96 + j] * j
            T.finalize_reducer(sums)
            T.copy(sums, B)

    a, b = integers((8, 192), "float32"), blank(8)
    run(gemv, a, b)
    assert_equal(b, a @ (np.arange(192) % 96))


@on_both
def test_a_serial_loop_walks_an_accumulator():
    @T.prim_func
    def trace(A: T.Tensor((64, 64), "float16"), B: T.Tensor((64,), "float32")):
        with T.Kernel(1):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            running = T.alloc_var("float32", init=0)
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            for i in T.serial(64):
                running += c[i, 63 - i]
                B[i] = running

    a, b = integers((64, 64)), blank(64)
    run(trace, a, b)
    assert_equal(b, np.fliplr(exact(a) @ exact(a)).diagonal().cumsum())


@on_both
def test_both_axes_of_an_accumulator():
    Vector = T.Tensor((128,), "float32")

    @T.prim_func
    def margins(A: T.Tensor((128, 32), "float16"), Rows: Vector, Columns: Vector):
        with T.Kernel(1, threads=256):
            a, c = T.alloc_shared((128, 32), "float16"), T.alloc_fragment((128, 128), "float32")
            rows, columns = T.alloc_fragment((128,), "float32"), T.alloc_fragment((128,), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, transpose_B=True, clear_accum=True)
            T.reduce_sum(c, rows, dim=1)
            T.reduce_min(c, columns, dim=0)
            T.copy(rows, Rows)
            T.copy(columns, Columns)

    a, rows, columns = integers((128, 32)), blank(128), blank(128)
    run(margins, a, rows, columns)
    assert_equal(rows, (exact(a) @ exact(a).T).sum(axis=1))
    assert_equal(columns, (exact(a) @ exact(a).T).min(axis=0))


@pytest.mark.parametrize(("dim", "reverse"), [(1, False), (0, True)])
def test_running_sums(dim, reverse):
    @T.prim_func
    def scan(A: T.Tensor((12, 70), "float32")):
        with T.Kernel(1):
            tile = T.alloc_fragment((12, 70), "float32")
            T.copy(A, tile)
            T.cumsum(tile, dim=dim, reverse=reverse)
            T.copy(tile, A)

    a, way = integers((12, 70), "float32"), -1 if reverse else 1
    expected = a[::way, ::way].cumsum(axis=dim)[::way, ::way]
    run(scan, a)
    assert_equal(a, expected)


@on_both
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int64"])
def test_blocks_add_tiles_atomically(dtype):
    @T.prim_func
    def summed(A: T.Tensor((3, 16, 40), dtype), B: T.Tensor((13, 40), dtype)):
        with T.Kernel(3) as bx:
            tile = T.alloc_shared((16, 40), dtype)
            T.copy(A[bx, :, :], tile)
            T.atomic_add(B[0, 0], tile)

    a, b = integers((3, 16, 40), dtype), integers((13, 40), dtype)
    expected = exact(b) + exact(a).sum(axis=0)[:13]
    run(summed, a, b)
    assert_equal(b, expected)


@on_both
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_atomic_additions_of_a_tile_are_vectors_up_to_a_ragged_edge(dtype, target):
    @T.prim_func
    def add(A: T.Tensor((32, 32), dtype), B: T.StridedTensor((30, 27), (32, 1), dtype)):
        with T.Kernel(2):
            tile = T.alloc_fragment((32, 32), dtype)
            T.copy(A, tile)
            T.atomic_add(B[0, 0], tile)

    a, b = integers((2, 32, 32), dtype)
    expected = exact(b)
    expected[:30, :27] += 2 * exact(a[:30, :27])
    code = sass(run(add, a, b[:30, :27]))
    assert_equal(b, expected)
    if target == "sm_90a" or dtype == "float16":
        assert re.search(r"(RED|ATOM)G?\.E\.ADD\.B?F(32x4|16x[28])", code), code


def test_the_maxima_of_many_columns_cross_warps_in_one_exchange():
    @T.prim_func
    def maxima(A: T.Tensor((64, 64), "float16"), B: T.Tensor((64,), "float16")):
        with T.Kernel(1):
            tile, most = T.alloc_fragment((64, 64), "float16"), T.alloc_fragment(64, "float16")
            T.copy(A, tile)
            T.reduce_max(tile, most, dim=0)
            T.copy(most, B)

    assert sass(agrees(maxima)).count("BAR.SYNC") == 1


def test_an_integer_maximum_over_rows_that_the_threads_do_not_divide():
    @T.prim_func
    def maxima(A: T.Tensor((16, 48), "int32"), B: T.Tensor((16,), "int32")):
        with T.Kernel(1):
            tile, most = T.alloc_fragment((16, 64), "int32"), T.alloc_fragment(16, "int32")
            T.copy(A[0, 0], tile)
            T.reduce_max(tile[:, 0:47], most, dim=1)
            for i in T.Parallel(16):
                B[i] = T.max(most[i], T.min_value("int32"))

    agrees(maxima)


@pytest.mark.parametrize("swapped", [False, True])
def test_serial_loops_down_a_few_rows_keep_fragments_and_reducers_in_registers(swapped):
    @T.prim_func
    def gram(
        X: T.Tensor((3, 512), "float32"),
        Mixed: T.Tensor((512,), "float32"),
        Gram: T.Tensor((3, 3), "float32"),
    ):
        with T.Kernel(1):
            x, mixed = T.alloc_fragment((3, 256), "float32"), T.alloc_fragment(256, "float32")
            sums = T.alloc_reducer((3, 3), "float32")
            T.clear(sums)
            for k in T.serial(2):
                T.copy(X[0, k * 256], x)
                T.clear(mixed)
                for a in T.serial(3):
                    for b in T.serial(3):
                        for j in T.Parallel(256):
                            sums[(b, a) if swapped else (a, b)] += x[a, j] * x[b, j] * (a + 1)
                            mixed[j] += x[a, j] * b
                T.copy(mixed, Mixed[k * 256])
            T.finalize_reducer(sums)
            T.copy(sums, Gram)

    x = integers((3, 512), "float32")
    kernel = run(gram, x, mixed := blank(512), sums := blank((3, 3)))
    expected = x @ x.T * np.arange(1, 4)[:, None]
    assert_equal(sums, expected.T if swapped else expected)
    assert_equal(mixed, 3 * x.sum(0))
    assert "ATOMS" not in sass(kernel) and kernel.resources.shared_bytes < 1024
