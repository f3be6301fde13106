"""Strided accesses that fill vectors together, and accesses whose order differs between lanes."""

import re

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import agrees, assert_equal, blank, integers, sass

pytestmark = pytest.mark.numeric


def widths(kernel):
    """The widths of the accesses to global memory, in bits."""
    found = re.findall(r"\b(?:LDG|STG)\.E(?:\.[US]?(\d+))?", sass(kernel))
    return {int(bits or 32) for bits in found}


@pytest.mark.parametrize(("columns", "is_aligned"), [(512, True), (200, True), (203, False)])
def test_pairs_are_turned_in_place(columns, is_aligned):
    @T.prim_func
    def turn(X: T.Tensor((5, columns), "float16")):
        with T.Kernel(2, threads=64) as bx:
            for i, j in T.Parallel(4, T.ceildiv(columns, 2)):
                even, odd = X[bx * 4 + i, 2 * j], X[bx * 4 + i, j * 2 + 1]
                X[bx * 4 + i, 2 * j + 1] = even + odd
                X[bx * 4 + i, 2 * j] = even - odd

    x = integers((5, columns))
    wide = np.pad(x, ((0, 0), (0, columns % 2)))
    expected = np.stack([wide[:, ::2] - wide[:, 1::2], wide[:, ::2] + wide[:, 1::2]], -1)
    (kernel := tilegen.compile(turn))(x)
    assert_equal(x, expected.reshape(5, -1)[:, :columns])
    assert not is_aligned or min(widths(kernel)) >= 64


def test_every_fourth_element_of_a_constant_tensor_is_read_in_vectors():
    @T.prim_func
    def sample(X: T.Tensor((4096,), "int8"), Y: T.Tensor((1024,), "int8")):
        with T.Kernel(2, threads=32) as bx:
            for j in T.Parallel(512):
                Y[bx * 512 + j] = X[4 * (bx * 512 + j) + 3] - X[4 * (bx * 512 + j) - 14]

    assert widths(agrees(sample)) == {128}


def test_neighbours_keep_the_order_of_the_source():
    @T.prim_func
    def chain(X: T.Tensor((3, 512), "float32"), Y: T.Tensor((2, 512), "float32")):
        with T.Kernel(1, threads=64):
            for j in T.Parallel(256):
                X[0, 2 * j] = X[0, 2 * j + 1] + 1
                X[0, 2 * j + 1] = X[0, 2 * j] * 2
                Y[0, 2 * j] = X[1, 2 * j]
                X[1, 2 * j + 1] = Y[0, 2 * j]
                Y[0, 2 * j + 1] = X[1, 2 * j + 1]
                Y[1, 2 * j] = 1
                Y[1, 2 * j] = X[2, 2 * j]

    agrees(chain)


def test_an_element_that_another_block_writes_is_not_read():
    @T.prim_func
    def halves(X: T.Tensor((512,), "float32")):
        with T.Kernel(2, threads=64) as bx:
            for j in T.Parallel(256):
                if bx == 0:
                    X[2 * j] += 1
                else:
                    X[2 * j + 1] *= 2

    agrees(halves)


def test_a_float32_tile_meets_float16_vectors_with_no_bank_conflict():
    @T.prim_func
    def widen(A: T.Tensor((16, 256), "float16"), B: T.Tensor((16, 256), "float16")):
        with T.Kernel(1):
            tile = T.alloc_shared((16, 256), "float32")
            T.annotate_layout({tile: T.Layout((16, 256), lambda i, j: i * 256 + j)})
            for i, j in T.Parallel(16, 256):
                tile[i, j] = A[i, j]
            for i, j in T.Parallel(16, 256):
                B[i, j] = tile[15 - i, j]

    a, b = integers((16, 256), high=99), blank((16, 256), "float16")
    report = tilegen.sim.run(*tilegen.compile(widen).bind(a, b))
    assert_equal(b, a[::-1])
    assert report.total.shared_bytes > 0 and report.bank_conflicts == 0, report


def test_a_tile_that_does_not_fill_the_threads_still_comes_by_cp_async():
    @T.prim_func
    def reverse(A: T.Tensor((1280,), "float16"), B: T.Tensor((1280,), "float16")):
        with T.Kernel(1):
            tile = T.alloc_shared((1280,), "float16")
            T.copy(A, tile)
            for j in T.Parallel(1280):
                B[j] = tile[1279 - j]

    code = sass(agrees(reverse))
    assert "LDGSTS" in code and "LDG.E" not in code
