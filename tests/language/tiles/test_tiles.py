"""Tile operations, above all those that the front end spells out as loops."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilegen.language as T
from tests.language.harness import ints, refused, run, table, trace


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
    "not a data type": lambda A: T.alloc_shared(4, "int3"),  # here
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
