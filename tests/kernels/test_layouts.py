"""Layout inference converts rather than fails, and converts only where it must."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import (
    assert_equal,
    blank,
    exact,
    integers,
    on_both,
    run,
    sass,
    slow_paths,
)


def chained(threads, policy):
    """relu(A @ A) @ A, with the first result kept in a fragment."""

    @T.prim_func
    def chain(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=threads):
            a = T.alloc_shared((64, 64), "float16")
            narrow = T.alloc_fragment((64, 64), "float16")
            first = T.alloc_fragment((64, 64), "float32")
            second = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, first, clear_accum=True, policy=policy)
            for i, j in T.Parallel(64, 64):
                narrow[i, j] = T.max(first[i, j], 0)
            T.gemm(narrow, a, second, clear_accum=True, policy=policy)
            T.copy(second, C)

    a, c = integers((64, 64)), blank((64, 64))
    kernel = run(chain, a, c)
    assert_equal(c, np.maximum(exact(a) @ exact(a), 0) @ exact(a))
    return kernel


@on_both
def test_an_accumulator_feeds_the_next_product_at_no_cost():
    kernel = chained(128, T.GemmWarpPolicy.FullRow)
    assert not slow_paths(kernel) and "shfl.sync.bfly" not in kernel.ptx


@on_both
@pytest.mark.parametrize("policy", ["Square", "FullCol"])
def test_an_accumulator_split_by_columns_is_converted_and_the_cost_reported(policy):
    assert slow_paths(chained(256, getattr(T.GemmWarpPolicy, policy)))


@on_both
def test_an_accumulator_meets_its_own_transpose():
    @T.prim_func
    def symmetric(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            both = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                both[i, j] = c[i, j] + 2 * c[j, i]
            T.gemm(a, a, both)
            T.copy(both, C)

    a, c = integers((64, 64)), blank((64, 64))
    run(symmetric, a, c)
    square = exact(a) @ exact(a)
    assert_equal(c, 2 * square + 2 * square.T)


def test_rows_3_to_10_of_a_fragment():
    @T.prim_func
    def band(A: T.Tensor((32, 64), "float32"), B: T.Tensor((8, 64), "float32")):
        with T.Kernel(1):
            whole = T.alloc_fragment((32, 64), "float32")
            T.copy(A, whole)
            T.copy(whole[3:11, :], B)
            T.fill(whole[20:23, 5:50], -1)
            for i, j in T.Parallel(8, 64):
                whole[i + 3, j] *= 2
            T.copy(whole, A)

    a, b = integers((32, 64), "float32", 1, 999), blank((8, 64))
    expected = a.copy()
    run(band, a, b)
    assert_equal(b, expected[3:11])
    expected[20:23, 5:50], expected[3:11] = -1, 2 * b
    assert_equal(a, expected)


def test_14_scales_spread_over_448_columns():
    @T.prim_func
    def scaled(A: T.Tensor((4, 448), "float32"), S: T.Tensor((4, 14), "float32")):
        with T.Kernel(1):
            a, scales = T.alloc_fragment((4, 448), "float32"), T.alloc_fragment((4, 14), "float32")
            T.copy(A, a)
            T.copy(S, scales)
            for i, j in T.Parallel(4, 448):
                a[i, j] *= scales[i, j // 32]
            T.copy(a, A)

    a, s = integers((4, 448), "float32", 1, 99), integers((4, 14), "float32", 1, 99)
    expected = a * s.repeat(32, axis=1)
    run(scaled, a, s)
    assert_equal(a, expected)


def test_the_maximum_of_each_group_through_a_reshaped_fragment():
    @T.prim_func
    def groups(A: T.Tensor((4, 448), "float32"), S: T.Tensor((4, 14), "float32")):
        with T.Kernel(1):
            a, peaks = T.alloc_fragment((4, 448), "float32"), T.alloc_fragment((4, 14), "float32")
            T.copy(A, a)
            T.reduce_absmax(T.reshape(a, (4, 14, 32)), peaks, dim=2)
            T.copy(peaks, S)

    a, s = integers((4, 448), "float32", -999, 999), blank((4, 14))
    run(groups, a, s)
    assert_equal(s, np.abs(a).reshape(4, 14, 32).max(axis=2))


@pytest.mark.parametrize(("length", "threads"), [(96, 32), (97, 64), (1, 256), (250, 100)])
def test_fragments_of_any_length_under_any_index(length, threads):
    @T.prim_func
    def shuffled(A: T.Tensor((length,), "int32"), B: T.Tensor((length,), "int32")):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_fragment((length,), "int32"), T.alloc_fragment((length,), "int32")
            T.copy(A, a)
            for i in T.Parallel(length):
                b[length - 1 - i] = a[(i + 5) % length] + 1000 * a[a[i]]
            T.copy(b, B)

    a, b = np.random.permutation(length).astype(np.int32), blank(length, "int32")
    run(shuffled, a, b)
    assert_equal(b[::-1], np.roll(a, -5) + 1000 * a[a])


def test_an_outer_product_broadcasts_one_fragment_both_ways():
    @T.prim_func
    def outer(A: T.Tensor((48,), "float32"), B: T.Tensor((48, 48), "float32")):
        with T.Kernel(1):
            a = T.alloc_fragment((48,), "float32")
            T.copy(A, a)
            for i, j in T.Parallel(48, 48):
                B[i, j] = a[i] * (a[j] + 1)

    a, b = integers(48, "float32", 1, 99), blank((48, 48))
    run(outer, a, b)
    assert_equal(b, np.outer(a, a + 1))


@on_both
def test_an_authors_layout_does_not_change_the_answer():
    @T.prim_func
    def pinned(A: T.Tensor((64, 32), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 32), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            by_columns = T.Layout((64, 32), lambda i, j: [j, i])
            T.annotate_layout({a: by_columns, b: tilegen.layout.make_swizzled_layout(b)})
            T.copy(A, a)
            T.copy(A, b)
            T.gemm(a, b, c, transpose_B=True, clear_accum=True)
            T.copy(c, C)

    a, c = integers((64, 32)), blank((64, 64))
    run(pinned, a, c)
    assert_equal(c, exact(a) @ exact(a).T)


@on_both
def test_elementwise_work_moves_16_bytes_at_a_time():
    Matrix = T.Tensor((32, 256), "float16")

    @T.prim_func
    def add(A: Matrix, B: Matrix, C: Matrix):
        with T.Kernel(2) as bx:
            for i, j in T.Parallel(16, 256):
                C[bx * 16 + i, j] = A[bx * 16 + i, j] + B[bx * 16 + i, j]

    a, b, c = integers((32, 256)), integers((32, 256)), blank((32, 256), "float16")
    accesses = [word for word in sass(run(add, a, b, c)).split() if word[:4] in ("LDG.", "STG.")]
    assert_equal(c, a + b)
    assert accesses and all(".128" in access for access in accesses)


def test_rows_within_a_warp_reduce_by_shuffles_alone():
    @T.prim_func
    def row_sums(A: T.Tensor((32, 64), "float32"), B: T.Tensor((32,), "float32")):
        with T.Kernel(1):
            a, sums = T.alloc_fragment((32, 64), "float32"), T.alloc_fragment((32,), "float32")
            T.copy(A, a)
            T.reduce_sum(a, sums, dim=1)
            T.copy(sums, B)

    a, b = integers((32, 64), "float32"), blank(32)
    kernel = run(row_sums, a, b)
    assert_equal(b, a.sum(axis=1))
    assert "SHFL" in sass(kernel) and kernel.resources.shared_bytes == 0
