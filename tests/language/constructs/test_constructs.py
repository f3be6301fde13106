"""Slices, views, layouts, loops and warp roles, run by the reference interpreter."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilegen
import tilegen.language as T
from tests.language.harness import ints, run, table, trace
from tests.reference.interpreter import interpret


def test_corners_slices_and_slices_of_slices():
    A, B = table(2, 6, 3, 4), np.zeros((3, 4, 4), np.float32)

    @run(A, B)
    def _(A, B):
        tile = T.alloc_shared((4, 4), T.float32)
        T.copy(A[1, 4:8, -1, :], tile)
        T.copy(tile, B[0, 0, 0])
        rows = A[0, 1:, 1]
        B[1] = rows[1:5]
        T.transpose(tile, B[2])
        B[2, :, -1] = rows[0, -1]

    padded = np.pad(A[1, 4:, -1], ((0, 2), (0, 0)))
    transposed = padded.T.copy()
    transposed[:, -1] = A[0, 1, 1, -1]
    assert_array_equal(B, [padded, A[0, 2:, 1], transposed])


def test_parallel_loops_nested_masked_and_continued():
    A, B = np.zeros((3, 100), np.int32), np.zeros((4, 5), np.int32)

    @run(ints(70), A, B)
    def _(length, A, B):
        for i, j in T.Parallel(2, length[0]):
            if j % 3 == 0:
                continue
            A[i, j] = i + j
        for j in T.Parallel(T.min(length[0], 50)):
            A[2, j] = 1
        for i in T.Parallel(4):
            start = i * 10
            for j in T.Parallel(5):
                B[i, j] = start + j

    j = np.arange(100)
    kept = (j < 70) & (j % 3 > 0)
    assert_array_equal(A, [j * kept, (j + 1) * kept, j < 50])
    assert_array_equal(B, np.arange(4)[:, None] * 10 + np.arange(5))


def test_views_and_dp4a():
    A, B = table(2, 8, dtype=np.int8), np.zeros((2, 4), np.int32)

    @run(A, B, threads=1)
    def _(A, B):
        T.copy(T.reshape(T.view(A, dtype=T.int32), (-1,)), B[0, :])
        T.dp4a(A[0, 4], A[1, 0], T.Tensor((8,), T.int32, B.data)[5])

    assert_array_equal(B, [A.view(np.int32).ravel(), [0, A[0, 4:].astype(int) @ A[1, :4], 0, 0]])


@pytest.mark.parametrize("rows", [8, T.dynamic("rows")])
def test_a_layout_on_a_global_tensor_moves_its_elements(rows):
    @T.prim_func
    def main(A: T.Tensor((rows, 6)), B: T.Tensor((rows, 6))):
        with T.Kernel(1):
            T.annotate_layout({B: T.Layout(B.shape, lambda i, j: [i // 4, j, i % 4])})
            tile = T.alloc_shared((8, 8), T.float32)
            T.copy(A[0, 0], tile)
            T.copy(tile, B[0, 0])
            T.atomic_add(B[0, 0], tile)

    A, B = table(8, 6), np.zeros((8, 6), np.float32)
    interpret(main, A, B)
    assert_array_equal(B.ravel(), 2 * A.reshape(2, 4, 6).transpose(0, 2, 1).ravel())


def test_layouts_of_tiles_are_fitted():
    def offset(i, j):
        return i * 64 + (j // 8 ^ i % 8) * 8 + j % 8

    def owner(i, j, copy):
        return copy * 32 + i % 8 * 4 + j // 2 % 4, [j // 8, i // 8, j % 2]

    def body():
        shared, fragment = T.alloc_shared((16, 64), T.half), T.alloc_fragment((16, 16), T.half)
        T.annotate_layout({shared: T.Layout((16, 64), offset)})
        T.annotate_layout({fragment: T.Fragment((16, 16), owner, replicate=2)})
        T.annotate_layout({shared: tilegen.layout.make_swizzled_layout(shared)})

    (_, shared), (_, fragment) = trace(body, threads=64)[0].kernels[0].layouts
    assert_array_equal(shared.table()["offset"], offset(*np.indices((16, 64))))
    i, j = np.indices((16, 16))
    assert_array_equal(fragment.table()["lane"], owner(i, j, 0)[0])
    assert_array_equal(fragment.table()["reg"], j // 8 * 4 + i // 8 * 2 + j % 2)
    assert fragment.replicas == ((2, 1, "warp"),)


def test_persistent_loops_visit_each_tile_once_in_panels():
    @T.prim_func
    def main(A: T.Tensor((2, 3, 5), T.int32)):
        with T.Kernel(4, threads=1) as worker:
            turn = T.alloc_var(T.int32, worker + 1)
            for i, j in T.Persistent([3, 5], 4, worker, group_size=2):
                A[0, i, j] += turn
                turn += 4
            tiles = T.PersistentTileScheduler(3, 5, swizzle_size=2)
            tiles.init(worker)
            while tiles.valid():
                A[1, tiles.m_idx, tiles.n_idx] += tiles.current_iter * 4 + worker + 1
                tiles.next_tile()

    A = np.zeros((2, 3, 5), np.int32)
    interpret(main, A)
    assert_array_equal(A, [[[1, 2, 7, 8, 13], [3, 4, 9, 10, 14], [5, 6, 11, 12, 15]]] * 2)


def test_warp_groups_and_private_arrays():
    A, B = table(384, 4), np.zeros((384, 4), np.float32)

    @run(A, B, threads=384)
    def _(A, B):
        own = T.alloc_local(4, T.float32)
        T.clear(own)
        with T.ws(0, 2):
            T.copy(A[T.get_thread_binding(), 0], own)
        T.copy(own, B[T.get_thread_binding(), :])

    assert_array_equal(B, A * (np.arange(384) // 128 != 1)[:, None])
