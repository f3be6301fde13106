"""Parallel loops hold any thread-level code, and are refused if their iterations interfere."""

import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import agrees, integers, on_both, refused

Square = T.Tensor((32, 32), "float32")
Row = T.Tensor((32,), "float32")


def test_an_iteration_that_continues_leaves_its_element_as_it_was():
    @T.prim_func
    def masked(A: Square, B: Square):
        with T.Kernel(1):
            tile = T.alloc_fragment((32, 32), "float32")
            T.copy(B, tile)
            for i, j in T.Parallel(32, 32):
                if A[i, j] > 0:
                    continue
                tile[i, j] = 7
            T.copy(tile, B)

    agrees(masked)


def test_inner_loops_with_private_variables_and_early_exits():
    @T.prim_func
    def searches(A: Square, First: Row, Halvings: Row):
        with T.Kernel(1):
            first, rest = T.alloc_fragment(32, "float32"), T.alloc_var("float32")
            T.fill(first, -1)
            for i in T.Parallel(32):
                for k in T.serial(i + 1):
                    if A[i, k] > 1:
                        first[i] = k
                        break
            T.copy(first, First)
            for i in T.Parallel(32):
                rest = A[i, 0] * 9
                while rest > 1:
                    rest /= 2
                    Halvings[i] += 1

    agrees(searches)


@on_both
def test_rows_of_a_tile_gathered_by_numbers_that_each_iteration_loads():
    Tile = T.Tensor((32, 32), "float16")

    @T.prim_func
    def gather(Rows: T.Tensor((32,), "int32"), A: Tile, C: Square):
        with T.Kernel(1):
            a, c = T.alloc_shared((32, 32), "float16"), T.alloc_fragment((32, 32), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            for i, j in T.Parallel(32, 32):
                c[i, j] += a[Rows[i], j] + a[Rows[0], j]
            T.copy(c, C)

    agrees(gather, integers(32, "int32", 0, 31))


def test_iterations_may_swap_their_own_elements_and_share_a_value():
    @T.prim_func
    def rotate(A: Square, Diagonal: Row, Pairs: Row):
        with T.Kernel(1):
            tile = T.alloc_fragment((32, 32), "float32")
            T.copy(A, tile)
            for i, j in T.Parallel(32, 16):
                left, right = tile[i, j], tile[i, j + 16]
                tile[i, j], tile[i, j + 16] = left - right, left + right
            for i, j in T.Parallel(32, 32):
                if i == j:
                    Diagonal[i] += tile[i, j]
            for i in T.Parallel(64):
                Pairs[i // 2] = tile[0, i // 2]

    agrees(rotate)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("shift", "that another writes"),
        ("transpose", "that another writes"),
        ("scatter", "write the same element"),
        ("masked sum", "write the same element"),
        ("carry", "carry a value"),
    ],
)
def test_iterations_that_interfere_are_refused(mistake, words):
    @T.prim_func
    def racy(A: Square, B: Square):
        with T.Kernel(1):
            last = T.alloc_var("float32")
            for i, j in T.Parallel(31, 31):
                if mistake == "shift":
                    B[i, j] = B[i, j + 1]  # refused
                elif mistake == "transpose":
                    B[i, j] = B[j, i]  # refused
                elif mistake == "scatter":
                    B[i, j // 2] = A[i, j]  # refused
                elif mistake == "masked sum":
                    if j < 20:
                        B[i, 0] += A[i, j]  # refused
                else:
                    if A[i, j] > 0:
                        last = A[i, j]  # refused
                    B[i, j] = last

    with refused(words):
        tilegen.compile(racy)


def test_a_copy_reads_all_of_an_overlapping_source_first():
    @T.prim_func
    def shift(A: Square, B: Square):
        with T.Kernel(1):
            tile = T.alloc_shared((32, 32), "float32")
            T.copy(A, tile)
            T.copy(tile[0:31, :], tile[1:32, :])
            T.copy(tile, B)
            T.copy(A[4:32, :], A[0:28, :])

    agrees(shift)


def test_a_vector_loop_whose_iterations_meet_runs_in_order():
    @T.prim_func
    def pairs(A: Square, B: Square):
        with T.Kernel(1, threads=32):
            row = T.get_thread_binding()
            for k in T.vectorized(8):
                B[row, k // 2] += A[row, k]

    agrees(pairs)
