"""Tiles share memory exactly when their lifetimes allow, and keep their alignment."""

import numpy as np
import pytest

import tilegen.language as T
from tests.kernels.harness import (
    EVERY_SCHEDULE,
    agrees,
    assert_equal,
    blank,
    exact,
    integers,
    on_both,
    run,
)

pytestmark = pytest.mark.usefixtures("target")

Tiles = T.Tensor((4, 64, 64), "float16")


def test_the_output_tile_overlays_the_operands():
    @T.prim_func
    def staged(A: T.Tensor((128, 256), "float16"), C: T.Tensor((128, 128), "float16")):
        with T.Kernel(1, threads=256):
            a = T.alloc_shared((128, 64), "float16")
            out = T.alloc_shared((128, 128), "float16")
            c = T.alloc_fragment((128, 128), "float32")
            T.clear(c)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[0, k * 64], a)
                T.gemm(a, a, c, transpose_B=True)
            T.copy(c, out)
            T.copy(out, C)

    a, c = integers((128, 256), low=-2, high=2), blank((128, 128), "float16")
    kernel = run(staged, a, c, schedules=EVERY_SCHEDULE)
    assert_equal(c, exact(a) @ exact(a).T)
    assert kernel.resources.shared_bytes < 36 * 1024  # Either takes 32 KB.


def test_tiles_that_only_fit_one_after_another():
    @T.prim_func
    def in_turn(A: T.Tensor((3, 2, 64), "float32")):
        with T.Kernel(1):
            for n in [0, 1, 2]:
                big = T.alloc_shared((384, 64), "float32")
                T.copy(A[n, :, :], big[382:384, :])
                for i, j in T.Parallel(2, 64):
                    A[n, i, j] = big[383 - i, 63 - j]

    a = integers((3, 2, 64), "float32", 0, 999)
    expected = a[:, ::-1, ::-1].copy()
    run(in_turn, a, schedules=EVERY_SCHEDULE)
    assert_equal(a, expected)


def test_a_tile_that_is_live_around_the_back_edge_is_not_overlaid():
    @T.prim_func
    def carried(A: Tiles, B: Tiles):
        with T.Kernel(1):
            previous = T.alloc_shared((64, 64), "float16")
            for k in T.serial(4):
                if k > 0:
                    for i, j in T.Parallel(64, 64):
                        B[k, i, j] = previous[j, i]
                T.copy(A[k, :, :], previous)
                scratch = T.alloc_shared((64, 64), "float16")
                T.copy(A[3 - k, :, :], scratch)
                for i, j in T.Parallel(64, 64):
                    B[0, i, j] += scratch[j, i]

    a, b = integers((4, 64, 64), high=99), np.zeros((4, 64, 64), np.float16)
    run(carried, a, b, schedules=EVERY_SCHEDULE)
    assert_equal(b, [a.sum(axis=0).T, *a[:3].swapaxes(1, 2)])


def test_the_target_of_a_copy_in_flight_is_not_overlaid():
    @T.prim_func
    def staging_between_loads(A: Tiles, B: Tiles):
        with T.Kernel(1):
            for n in T.serial(2):
                a = T.alloc_shared((64, 64), "float16")
                c = T.alloc_fragment((64, 64), "float32")
                for k in T.Pipelined(2 * n, 2 * n + 2, num_stages=3):
                    T.copy(A[k, :, :], a)
                    T.gemm(a, a, c, clear_accum=True)
                    out = T.alloc_shared((64, 64), "float16")
                    T.copy(c, out)
                    T.copy(out, B[k, :, :])

    a, b = integers((4, 64, 64)), blank((4, 64, 64), "float16")
    run(staging_between_loads, a, b, schedules=EVERY_SCHEDULE)
    assert_equal(b, exact(a) @ exact(a))


def test_six_bytes_before_a_swizzled_tile():
    @T.prim_func
    def crowded(A: Tiles, C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            three = T.alloc_shared((3,), "float16")
            a = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(4, num_stages=3):
                T.copy(A[k, 0, 0:3], three)
                T.copy(A[k, :, :], a)
                T.gemm(a, a, c)
                for i, j in T.Parallel(64, 64):
                    c[i, j] += three[j % 3]
            T.copy(c, C)

    a, c = integers((4, 64, 64)), blank((64, 64))
    run(crowded, a, c, schedules=EVERY_SCHEDULE)
    assert_equal(c, (exact(a) @ exact(a) + a[:, :1, np.arange(64) % 3]).sum(axis=0))


def test_views_of_a_tile_see_its_bits():
    @T.prim_func
    def viewed(A: Tiles, Flat: T.Tensor((16, 256), "float16"), Words: T.Tensor((64, 32), "int32")):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float16")
            T.copy(A[1, :, :], tile)
            T.copy(T.reshape(tile, (16, 256)), Flat)
            T.copy(T.view(tile, (64, 32), "int32"), Words)

    a = integers((4, 64, 64), high=999)
    flat, words = blank((16, 256), "float16"), blank((64, 32), "int32")
    run(viewed, a, flat, words)
    assert_equal(flat, a[1].reshape(16, 256))
    assert_equal(words, a[1].view(np.int32))


@on_both
def test_a_tile_is_filled_through_a_view_and_multiplied():
    @T.prim_func
    def product(A: T.Tensor((4096,), "float16"), C: T.Tensor((4096,), "float32")):
        with T.Kernel(1):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, T.reshape(a, (4096,)))
            T.gemm(a, a, c, clear_accum=True)
            T.copy(T.reshape(c, (4096,)), C)

    agrees(product)
