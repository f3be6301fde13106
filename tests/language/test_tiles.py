"""Tile operations, above all those that the front end spells out as loops."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilegen
import tilegen.language as T
from tests.language.tracing import ints, refused, run, table, trace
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


def test_run_time_extents_pad_the_source_and_spare_the_target():
    A, B = table(64) + 10, np.full((3, 64), -1, np.float32)

    @run(ints(37), A, B)
    def _(length, A, B):
        tile = T.alloc_shared(64, T.float32)
        T.copy(A[: length[0]], tile)
        T.copy(tile, B[0, :])
        T.copy(A, B[1, : length[0]])
        T.atomic_add(B[2, :], A[: length[0]])

    inside = np.arange(64) < 37
    assert_array_equal(B, [A * inside, np.where(inside, A, -1), A * inside - 1])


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


@pytest.mark.parametrize(("dim", "reverse"), [(0, False), (1, False), (-1, True)])
def test_cumsum(dim, reverse):
    A = table(5, 11)
    expected = np.flip(np.flip(A, dim).cumsum(dim), dim) if reverse else A.cumsum(dim)

    @run(A)
    def _(A):
        tile = T.alloc_shared(A.shape, A.dtype)
        T.copy(A, tile)
        T.cumsum(tile, dim=dim, reverse=reverse)
        T.copy(tile, A)

    assert_array_equal(A, expected)


def test_reducers():
    A, B = table(3, 8, 6), np.zeros((4, 8), np.float32)

    @run(A, B)
    def _(A, B):
        sums, odd = T.alloc_reducer(8, T.float32), T.alloc_reducer(8, T.float32)
        top = T.alloc_reducer(1, T.float32, op="max")
        T.fill(sums, 100)
        T.reducer_init(odd)
        T.reducer_init(top)
        for k in range(3):
            for i, j in T.Parallel(8, 6):
                sums[i] += A[k, i, j]
                T.reducer_update(odd[(i + j) % 8], A[k, i, j])
                top[0] = T.max(top[0], A[k, i, j] - 9)
            T.finalize_reducer(sums, B[3, :])
        T.finalize_reducer(sums, B[0, :])
        T.finalize_reducer(odd, B[1, :])
        T.finalize_reducer(top)
        B[2, :] = top[0]

    odd = np.bincount((np.add.outer(range(8), range(6)) % 8).ravel(), A.sum(0).ravel())
    sums = A.sum((0, 2)) + 100
    assert_array_equal(B, [sums, odd, [A.max() - 9] * 8, sums])


def test_reduction_across_one_thread_dimension():
    A, B = table(8, 4), np.zeros((8, 4), np.float32)

    @run(A, B, threads=(4, 8))
    def _(A, B):
        x, y = T.get_thread_binding(0), T.get_thread_binding(1)
        total = T.alloc_local(1, T.float32)
        with T.attr(T.comm_reducer(lambda a, b: a + b, [T.float32(0)]), "reduce_scope", None):
            T.evaluate(T.tvm_thread_allreduce(T.uint32(1), A[y, x], True, total[0], y))
        B[y, x] = total[0]

    assert_array_equal(B, np.broadcast_to(A.sum(0), B.shape))


def test_atomics():
    A, B, tickets = table(4, 8), np.zeros((3, 8), np.float32), np.zeros(33, np.int32)

    @run(A, B, tickets)
    def _(A, B, tickets):
        for k in range(4):
            T.atomic_add(B[0, 0], A[k, :])
            T.atomic_max(B[1, :], A[k, 0])
        for i, j in T.Parallel(4, 2):
            T.atomic_addx4(B[2, j * 4], A[i, j * 4])
        for i in T.Parallel(32):
            tickets[T.atomic_add(tickets[32], 1, return_prev=True)] = i

    assert_array_equal(B, [A.sum(0), A.max(0).clip(0), A.sum(0)])
    assert sorted(tickets) == list(range(33))


def test_im2col():
    image, patches = table(2, 5, 6, 3), np.ones((20, 32), np.float32)

    @run(image, patches)
    def _(image, patches):
        tile = T.alloc_shared((10, 16), T.float32)
        for row, column in T.grid(2, 2):
            T.im2col(image, tile, row, column, kernel=3, stride=2, dilation=1, pad=1)
            T.copy(tile, patches[row * 10, column * 16])

    padded = np.pad(image, ((0, 0), (1, 1), (1, 1), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2]
    expected = windows.transpose(0, 1, 2, 4, 5, 3).reshape(18, 27)
    assert_array_equal(patches, np.pad(expected, ((0, 2), (0, 5))))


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


@pytest.mark.parametrize("order", ["rowmajor", "blockscaled_chunk_kmajor"])
def test_packed_scales_of_a_block_scaled_gemm(order):
    A, C = table(128, 128, dtype=ml_dtypes.float4_e2m1fn), np.zeros((128, 128), np.float32)
    scales = (2.0 ** (table(128, 8) // 2)).astype(ml_dtypes.float8_e4m3fn)
    words = scales.view(np.uint32)
    if order != "rowmajor":
        words = words.reshape(4, 32, 2).transpose(2, 1, 0).reshape(128, 2).copy()

    @run(A, words, C, threads=128)
    def _(A, words, C):
        a, s = T.alloc_shared(A.shape, A.dtype), T.alloc_shared(words.shape, T.uint32)
        c = T.alloc_fragment(C.shape, T.float32)
        T.copy(A, a)
        T.copy(words, s)
        blocks = {"sf_a_granularity_k": 16, "sf_b_granularity_k": 16, "sf_layout": order}
        T.mma_gemm_blockscaled(a, a, c, s, s, False, True, clear_accum=True, k_start=0, **blocks)
        T.copy(c, C)

    scaled = A.astype(float) * scales.astype(float).repeat(16, axis=1)
    assert_array_equal(C, scaled @ scaled.T)


def tiles(*dtypes):
    return [T.alloc_shared((16, 32), dtype) for dtype in dtypes]


def accumulator(*shape, dtype="float32"):
    return T.alloc_fragment(shape, dtype)


def product(a, b, c, **options):
    T.gemm(*tiles(a, b), c, **options)  # here


def nested_copy(A):
    for _ in T.Parallel(4):
        T.copy(A, *tiles("float32"))  # here


MISTAKES = {
    "step 2": lambda A: A[::2, :],  # here
    "2 dimensions, but is given 3": lambda A: A[0, 0, 0],  # here
    "must be an integer": lambda A: A[0.5, 0],  # here
    "shapes differ": lambda A: T.copy(A[:8, :], *tiles("float32")),  # here
    "reaches outside": lambda A: T.copy(A, tiles("float32")[0][1, 0]),  # here
    "is a tile": lambda A: A * 2,  # here
    "not a data type": lambda A: T.alloc_shared(4, T.int4),  # here
    "compile time": lambda A: T.alloc_shared(T.get_thread_binding(), "int8"),  # here
    "K is 32 in A but 16 in B": lambda A: product("half", "half", accumulator(16, 32)),
    "16 x 16": lambda A: product("half", "half", accumulator(16, 8), transpose_B=True),
    "types differ": lambda A: product("half", "bfloat16", accumulator(16, 16), transpose_B=True),
    "accumulator int32": lambda A: product("int8", "uint8", accumulator(16, 16), transpose_B=True),
    "shared or fragment": lambda A: T.gemm(A, A, accumulator(16, 16), False, True),  # here
    "leaves [16]": lambda A: T.reduce_sum(accumulator(16, 32), accumulator(32)),  # here
    "no dimension 2": lambda A: T.reduce_max(accumulator(16, 32), accumulator(16), 2),  # here
    "must be equal": lambda A: T.reshape(A, (16, 31)),  # here
    "widths must agree": lambda A: T.reinterpret(A[0, 0], T.int16),  # here
    "global or shared": lambda A: T.atomic_add(accumulator(4)[0], 1),  # here
    "needs a barrier": lambda A: T.mbarrier_arrive(A[0, 0]),  # here
    "one barrier": lambda A: T.mbarrier_wait_parity(T.alloc_barrier([1, 1]), 0),  # here
    "needs a `barrier`": lambda A: T.tma_copy(A, *tiles("float32")),  # here
    "tensor memory": lambda A: T.alloc_tmem((128, 8), "float32")[0, 0] + 1,  # here
    "32 threads": lambda A: T.ws(1),  # here
    "one place": lambda A: T.annotate_layout({tiles("half")[0]: lambda i, j: i + j}),  # here
    "T.Parallel": T.macro(nested_copy),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_mistakes(words):
    def body(A):
        MISTAKES[words](A)

    with refused(words):
        trace(body, table(16, 32))


def test_a_reducer_that_is_never_finalised():
    def body(A):
        sums = T.alloc_reducer(4, T.float32)
        T.clear(sums)
        for i, j in T.Parallel(4, 4):
            sums[i] += A[i, j]  # here
        T.copy(sums, A[0, :])

    with refused("T.finalize_reducer"):
        trace(body, table(4, 4))


def test_scales_of_the_wrong_shape():
    def body():
        a, b, scales = tiles("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu")
        T.gemm_scaled(a, b, accumulator(16, 16), scales, scales, transpose_B=True)  # here

    with refused("float8_e8m0fnu[16, 1]"):
        trace(body)
