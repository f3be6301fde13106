"""Offsets pass 2**31 without wrapping. Untouched pages of `np.zeros` take no memory."""

import numpy as np
import pytest

import tilegen.language as T
from tests.kernels.harness import agrees, assert_equal, blank, exact, integers, on_both, run


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_the_far_rows_of_a_50000_square_tensor(dynamic):
    M, N = (T.dynamic("M"), T.dynamic("N")) if dynamic else (50000, 50000)

    @T.prim_func
    def increment(A: T.Tensor((M, N), "int8")):
        with T.Kernel(3) as bx:
            for i, j in T.Parallel(2, 256):
                A[bx * 24999 + i, 49800 + j] += 1

    a = np.zeros((50000, 50000), np.int8)
    rows = [0, 1, 24999, 25000, 49998, 49999]
    a[rows, 49700:] = before = integers((6, 300), "int8")
    run(increment, a)
    assert_equal(a[rows, 49700:], before + (np.arange(300) >= 100))


@on_both
def test_a_32_bit_row_number_times_a_long_row():
    @T.prim_func
    def far_rows(
        A: T.Tensor((20004, 131072), "int8"),
        Rows: T.Tensor((3,), "int32"),
        Tiles: T.Tensor((3, 8, 128), "int8"),
        Elements: T.Tensor((3, 128), "int8"),
    ):
        with T.Kernel(1):
            tile = T.alloc_shared((8, 128), "int8")
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[Rows[k], 130944], tile)
                T.copy(tile, Tiles[k, :, :])
                for j in T.Parallel(128):
                    Elements[k, j] = A[Rows[k], 131071 - j]

    a = np.zeros((20004, 131072), np.int8)
    a[:8, -128:], a[20000:, -128:] = integers((8, 128), "int8"), integers((4, 128), "int8")
    tiles, elements = blank((3, 8, 128), "int8"), blank((3, 128), "int8")
    # In 32 bits, row 32768 would wrap round to row 0 and pass a test of its offset.
    run(far_rows, a, np.int32([20000, 0, 32768]), tiles, elements)
    expected = np.array([np.pad(a[20000:, -128:], ((0, 4), (0, 0))), a[:8, -128:], tiles[2] * 0])
    assert_equal(tiles, expected)
    assert_equal(elements, expected[:, 0, ::-1])


def test_a_vector_longer_than_32_bits_can_count():
    n = T.dynamic("n", "int64")

    @T.prim_func
    def tail(A: T.Tensor((n,), "int8"), B: T.Tensor((128,), "int8")):
        with T.Kernel(1):
            for i in T.Parallel(128):
                B[i] = A[n - 100 + i]

    a, b = np.zeros(2**31 + 50, np.int8), blank(128, "int8")
    a[-100:] = integers(100, "int8", 1, 99)
    run(tail, a, b)
    assert_equal(b, np.pad(a[-100:], (0, 28)))


def test_simplification_never_overflows_where_the_source_does_not():
    @T.prim_func
    def extreme(
        S: T.Tensor((8,), "int32"), U: T.Tensor((8,), "uint32"), B: T.Tensor((7, 8), "int64")
    ):
        with T.Kernel(1):
            for i in T.Parallel(8):
                s, u = S[i], U[i]
                B[0, i] = s // 65536 // 65536
                B[1, i] = s // 3 < 1000000000
                B[2, i] = s // 4 * 2 + s % 4
                B[3, i] = u - 5 < 10
                B[4, i] = u * 4 // 4
                B[5, i] = u + 1 > u
                B[6, i] = T.cast(s, "int64") * 131072 // 3

    s = np.int32([0, -1, 7, 2**31 - 1, -(2**31), 2**30, -(2**30), 123456789])
    u, b = np.uint32([0, 4, 5, 14, 15, 2**30, 2**31, 2**32 - 1]), blank((7, 8), "int64")
    run(extreme, s, u, b)
    signed = [s // 65536 // 65536, s // 3 < 10**9, s // 4 * 2 + s % 4]
    unsigned = [u - 5 < 10, u * 4 // 4, u + 1 > u]
    assert_equal(b, exact([*signed, *unsigned, s.astype(np.int64) * 131072 // 3]))


def test_no_range_is_assumed_across_a_cast_that_wraps_or_rounds():
    @T.prim_func
    def casts(A: T.Tensor((100,), "int32"), B: T.Tensor((256, 5), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(256):
                wrapped = T.cast(i, "int8")
                if wrapped >= 0:
                    B[i, 0] = 9
                if T.cast(i - 1, "uint32") < 300:
                    B[i, 1] = 9
                if T.cast(i + 2**24, "float32") == T.cast(i + 2**24 + 1, "float32"):
                    B[i, 2] = 9
                B[i, 3] = T.cast(wrapped, "int32") // 3
                B[i, 4] = A[T.cast(wrapped, "int32") // 2]

    agrees(casts)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32", "uint64"])
def test_indices_of_any_integer_type_are_guarded(dtype):
    Rows = T.Tensor((64, 8), "float32")

    @T.prim_func
    def gather(X: T.Tensor((64,), dtype), A: T.Tensor((200, 8), "float32"), B: Rows):
        with T.Kernel(1):
            for i, j in T.Parallel(64, 8):
                B[i, j] = A[X[i] - 1, j] + A[X[i] * 50, j]

    agrees(gather)


def test_a_division_by_zero_that_never_runs():
    @T.prim_func
    def wrap(A: T.Tensor((8,), "int32"), B: T.Tensor((8,), "int32")):
        with T.Kernel(1):
            for i, j in T.Parallel(8, 1):
                B[i] = A[i % j] if A[i] > 100 else 1

    agrees(wrap)


def test_an_offset_keeps_its_width_under_a_name():
    Bytes = T.Tensor((64,), "int8")

    @T.prim_func
    def far(A: T.Tensor((2**31 + 256,), "int8"), Rows: T.Tensor((1,), "int32"), B: Bytes):
        with T.Kernel(1):
            product, shifted = Rows[0] * 131072, Rows[0] << 17
            for i in T.Parallel(64):
                B[i] = A[product + i] - A[shifted + 64 + i]

    a, b = np.zeros(2**31 + 256, np.int8), blank(64, "int8")
    a[2**31 :] = tail = integers(256, "int8", 1, 99)
    run(far, a, np.int32([16384]), b)
    assert_equal(b, tail[:64] - tail[64:128])
