"""Rows of a product that go where an index says."""

import numpy as np
import pytest

import tilegen.language as T
from tests.kernels.harness import assert_equal, integers, on, run, sass

M, N, K = 150, 200, 64


def product(store, out, index, threads=128, held=None):
    """Calls `store` for each element of A @ B. The index may first be `held` in a tile."""

    @T.prim_func
    def main(
        A: T.Tensor((M, K), "float16"),
        B: T.Tensor((K, N), "float16"),
        Index: T.Tensor(index.shape, index.dtype.name),
        Out: T.Tensor(out.shape, out.dtype.name),
    ):
        with T.Kernel(2, 2, threads=threads) as (bx, by):
            a, b = T.alloc_shared((128, 32), "float16"), T.alloc_shared((32, 128), "float16")
            total = T.alloc_fragment((128, 128), "float32")
            places = (held or T.alloc_shared)((128,), index.dtype.name)
            if held:
                T.copy(Index[by * 128], places)
            T.clear(total)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[by * 128, k * 32], a)
                T.copy(B[k * 32, bx * 128], b)
                T.gemm(a, b, total)
            for i, j in T.Parallel(128, 128):
                place = places[i] if held else Index[by * 128 + i]
                store(Out, place, by * 128 + i, bx * 128 + j, total[i, j])

    a, b = integers((M, K)), integers((K, N))
    return sass(run(main, a, b, index, out)), a.astype("f4") @ b


def assert_wide(code, target):
    """Nothing leaves in pieces of under 16 bytes."""
    stores = {word for word in code.split() if word.startswith(("STG", "UTMASTG"))}
    assert stores == {"UTMASTG.2D.SCATTER4" if target == "sm_100a" else "STG.E.128"}


@on("sm_80", "sm_90a", "sm_100a")
def test_rows_outside_the_tensor_or_the_guard_are_dropped(target):
    @T.macro
    def store(Out, place, row, column, value):
        if row < M and column < N:
            Out[place, column] = value

    index, out = np.random.permutation(M + 10).astype("i4")[:M] - 5, np.full((M, N), 7, "f2")
    index[:2] = -(2**31), 2**31 - 1
    code, c = product(store, out, index, threads=256)
    expected, inside = np.full((M, N), 7), (index >= 0) & (index < M)
    expected[index[inside]] = c[inside]
    assert_equal(out, expected)
    assert_wide(code, target)


@on("sm_90a", "sm_100a")
def test_a_wide_index_in_a_fragment_may_pick_along_two_dimensions(target):
    @T.macro
    def store(Out, place, row, column, value):
        if place > 0:
            Out[place // 4, place % 4, column] = value + row

    index, out = np.random.permutation(M) + 1, np.full((60, 3, N), 7, "f4")
    index[0] += 2**40
    code, c = product(store, out, index, held=T.alloc_fragment)
    expected, inside = np.full((60, 3, N), 7), (index % 4 < 3) & (index < 240)
    expected[*np.divmod(index[inside], 4)] = (c + np.arange(M)[:, None])[inside]
    assert_equal(out, expected)
    assert_wide(code, target)


@on("sm_100a")
def test_a_test_of_the_column_still_holds():
    @T.macro
    def store(Out, place, row, column, value):
        if column <= row and row < M:
            Out[place, column] = value

    index, out = np.random.permutation(M).astype("i4"), np.zeros((M, N), "f2")
    _, c = product(store, out, index, held=T.alloc_shared)
    assert_equal(out[index], np.tril(c))


@on("sm_90a")
def test_whole_tiles_leave_by_tma_though_the_last_is_stored_row_by_row():
    @T.prim_func
    def main(A: T.Tensor((M, K), "float16"), Out: T.Tensor((M, 1, K), "float16"), end: T.int32):
        with T.Kernel(3) as x:
            a, total = T.alloc_shared((64, K), "float16"), T.alloc_fragment((64, K), "float32")
            T.copy(A[x * 64, 0], a)
            T.gemm(a, a, total, transpose_B=True, clear_accum=True)
            if x * 64 + 64 <= end:
                T.copy(total, Out[x * 64 : x * 64 + 64, 0, :])
            else:
                for i, j in T.Parallel(64, K):
                    if x * 64 + i < end:
                        Out[x * 64 + i, 0, j] = total[i, j]

    a, out = integers((M, K)), np.full((M, 1, K), 7, "float16")
    code = sass(run(main, a, out, 100))
    tiles = a[:128].astype("f4").reshape(2, 64, K)
    assert_equal(out[:100, 0], (tiles @ tiles.swapaxes(1, 2)).reshape(128, K)[:100])
    assert (out[100:] == 7).all() and "UTMASTG" in code


@on("sm_90a", "sm_100a")
@pytest.mark.parametrize("adds", [False, True])
def test_a_row_is_weighted_through_its_index_and_stored_or_added(adds):
    """As the experts of a mixture do. Rows that are added may meet."""

    @T.prim_func
    def main(
        A: T.Tensor((128, K), "float16"),
        B: T.Tensor((K, 128), "float16"),
        Index: T.Tensor((128,), "int32"),
        Weight: T.Tensor((M,), "float32"),
        Out: T.Tensor((M, 120), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((128, 32), "float16"), T.alloc_shared((32, 128), "float16")
            total = T.alloc_fragment((128, 128), "float32")
            T.clear(total)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.copy(B[k * 32, 0], b)
                T.gemm(a, b, total)
            for i, j in T.Parallel(128, 128):
                token = Index[i]
                if token % 7 != 0:
                    if adds:
                        T.atomic_add(Out[token // 2, j], total[i, j] * Weight[token])
                    else:
                        Out[token, j] = total[i, j] * Weight[token]

    a, b, weight = integers((128, K)), integers((K, 128)), integers(M, "float32")
    index, out = np.random.permutation(M + 10).astype("i4")[:128] - 5, np.ones((M, 120), "f4")
    code, expected = sass(run(main, a, b, index, weight, out)), np.ones((M, 120))
    for token, row in zip(index, (a.astype("f4") @ b)[:, :120], strict=True):
        if 0 <= token < M and token % 7:
            place = token // 2 if adds else token
            expected[place] = expected[place] * adds + row * weight[token]
    assert_equal(out, expected)
    assert code.count(" LDG.") <= 16
