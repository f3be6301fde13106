"""Outside a tensor, reads give zero and writes never happen, on every axis."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import (
    assert_equal,
    assert_rounded,
    blank,
    exact,
    integers,
    on_both,
    refused,
    right_or_refused,
    run,
)


@on_both
@pytest.mark.parametrize("pitch", [96, 91])
def test_a_ragged_gemm_inside_larger_arrays(pitch):
    @T.prim_func
    def inset(
        A: T.StridedTensor((100, 50), (pitch, 1), "float16"),
        B: T.StridedTensor((50, 72), (pitch, 1), "float16"),
        C: T.StridedTensor((100, 72), (pitch, 1), "float16"),
    ):
        with T.Kernel(2, 2) as (bx, by):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            out = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[by * 64, k * 32], a)
                T.copy(B[k * 32, bx * 64], b)
                T.gemm(a, b, c)
            T.copy(c, out)
            T.copy(out, C[by * 64, bx * 64])

    frames = [blank((144, pitch), "float16") for _ in range(3)]
    a, b, c = frames[0][8:108, :50], frames[1][8:58, :72], frames[2][8:108, :72]
    a[...], b[...] = integers(a.shape), integers(b.shape)
    run(inset, a, b, c)
    assert_equal(c, exact(a) @ exact(b))
    assert np.isnan(frames[2]).sum() == frames[2].size - c.size


@on_both
@pytest.mark.parametrize("alloc", [T.alloc_shared, T.alloc_fragment], ids=["shared", "fragment"])
def test_a_tail_in_a_middle_axis_does_not_spill_into_the_next_batch(alloc):
    Batches = T.Tensor((2, 70, 64), "float16")

    @T.prim_func
    def first_batch(A: Batches, B: Batches, Seen: T.Tensor((128, 64), "float16")):
        with T.Kernel(1):
            tile = alloc((64, 64), "float16")
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[0, k * 64, 0], tile)
                T.copy(tile, Seen[k * 64, 0])
                T.copy(tile, B[0, k * 64, 0])

    a = integers((2, 70, 64), low=1, high=99)
    b, seen = blank((2, 70, 64), "float16"), blank((128, 64), "float16")
    run(first_batch, a, b, seen)
    assert_equal(seen, np.pad(a[0], ((0, 58), (0, 0))))
    assert_equal(b, [a[0], np.full((70, 64), np.nan)])


@on_both
def test_a_window_at_any_corner_even_a_negative_or_odd_one():
    corners = np.int32([[-3, -5], [7, 1], [30, 33], [-16, 8], [100, 0], [0, -8]])

    @T.prim_func
    def windows(
        A: T.Tensor((40, 48), "float16"),
        Corners: T.Tensor((6, 2), "int32"),
        B: T.Tensor((6, 16, 32), "float16"),
    ):
        with T.Kernel(1):
            tile = T.alloc_shared((16, 32), "float16")
            for k in T.Pipelined(6, num_stages=2):
                T.copy(A[Corners[k, 0], Corners[k, 1]], tile)
                T.copy(tile, B[k, :, :])

    a, b = integers((40, 48), low=1, high=99), blank((6, 16, 32), "float16")
    run(windows, a, corners, b)
    padded = np.pad(a, 100)
    assert_equal(b, [padded[i : i + 16, j : j + 32] for i, j in corners + 100])


def test_gathers_scatters_and_atomics_with_wild_indices():
    Vector = T.Tensor((50,), "float32")

    @T.prim_func
    def wild(A: Vector, Index: T.Tensor((50,), "int32"), Got: Vector, Put: Vector, Sum: Vector):
        with T.Kernel(1):
            for i in T.Parallel(50):
                Got[i] = A[Index[i]]
                Put[Index[i]] = 1
                T.atomic_add(Sum[Index[i]], 1)

    a, index = integers(50, "float32", 1, 99), integers(50, "int32", -20, 70)
    index[:2] = 2**31 - 1, -(2**31)
    got, put, total = np.zeros((3, 64), np.float32)[:, :50]
    run(wild, a, index, got, put, total)
    inside = (index >= 0) & (index < 50)
    assert_equal(got, a[index % 50] * inside)
    assert_equal(total, np.bincount(index[inside], minlength=50))
    assert_equal(put, total > 0)


def test_a_variance_masks_its_padding():
    @T.prim_func
    def variance(A: T.Tensor((8, 100), "float32"), B: T.Tensor((8,), "float32")):
        with T.Kernel(1):
            x, sums = T.alloc_fragment((8, 128), "float32"), T.alloc_fragment((8,), "float32")
            T.copy(A[0, 0], x)
            T.reduce_sum(x, sums, dim=1)
            for i, j in T.Parallel(8, 128):
                deviation = x[i, j] - sums[i] / 100
                x[i, j] = T.if_then_else(j < 100, deviation * deviation / 100, 0.0)
            T.reduce_sum(x, sums, dim=1)
            T.copy(sums, B)

    a, b = integers((8, 100), "float32", 5, 15), blank(8)
    run(variance, a, b)
    expected = exact(a).var(axis=1)
    assert_rounded(b, expected, 100 * 2.0**-24 * expected)


def test_a_copy_of_run_time_length_moves_that_many_or_is_refused():
    a, b = integers(64, "float32", 1, 99), blank(64)
    with right_or_refused():

        @T.prim_func
        def prefix(A: T.Tensor((64,), "float32"), B: T.Tensor((64,), "float32"), n: T.int32):
            with T.Kernel(1):
                tile = T.alloc_shared((64,), "float32")
                T.clear(tile)
                T.copy(A[0:n], tile)  # refused
                T.copy(tile, B)

        run(prefix, a, b, 37)
        assert_equal(b, np.pad(a[:37], (0, 27)))


def test_a_source_of_another_shape_is_refused():
    with refused("16", "32"):

        @T.prim_func
        def reshaping(A: T.Tensor((16, 32), "float32")):
            with T.Kernel(1):
                tile = T.alloc_shared((32, 16), "float32")
                T.copy(A, tile)  # refused
                T.copy(tile, A[0, 0])

        tilegen.compile(reshaping)
