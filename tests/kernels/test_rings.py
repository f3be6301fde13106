"""Tiles that pass through a ring are the same tiles to whatever else touches them."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import (
    EVERY_SCHEDULE,
    agrees,
    assert_equal,
    blank,
    integers,
    on,
    on_both,
    run,
)


@on_both
def test_a_view_of_a_pipelined_tile_follows_its_versions():
    @T.prim_func
    def flatten(A: T.Tensor((80, 16), "float16"), B: T.Tensor((5, 256), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((16, 16), "float16")
            for k in T.Pipelined(5, num_stages=3):
                T.copy(A[k * 16, 0], tile)
                T.copy(T.reshape(tile, (256,)), B[k, :])

    a, b = integers((80, 16)), blank((5, 256), "float32")
    run(flatten, a, b)
    assert_equal(b, a.reshape(5, 256))


@on("sm_80", "sm_90a", "sm_100a")
def test_a_tall_tile_of_a_tensor_with_one_row_is_padded_with_zeros():
    @T.prim_func
    def rows(A: T.Tensor((1, 192), "float16"), B: T.Tensor((3, 8, 64), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((8, 64), "float16")
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[0, k * 64], tile)
                T.copy(tile, B[k, :, :])

    a, b = integers((1, 192)), blank((3, 8, 64), "float32")
    run(rows, a, b)
    assert_equal(b, np.pad(a.reshape(3, 1, 64), ((0, 0), (0, 7), (0, 0))))


@on("sm_90a", "sm_100a")
def test_a_ring_does_not_fill_the_memory_of_an_operand_that_is_still_being_read():
    @T.prim_func
    def two_products(A: T.Tensor((128, 65), "float16"), C: T.Tensor((2, 64, 64), "float32")):
        with T.Kernel(1):
            first, later = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            square, total = (T.alloc_fragment((64, 64), "float32") for _ in range(2))
            T.clear(total)
            T.copy(A[0, 0], first)
            T.gemm(first, first, square, clear_accum=True)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[k * 64, 1], later)
                T.gemm(later, later, total)
            T.copy(square, C[0, :, :])
            T.copy(total, C[1, :, :])

    a, c = integers((128, 65)), blank((2, 64, 64), "float32")
    run(two_products, a, c, schedules=EVERY_SCHEDULE)
    x, y, z = (tile.astype(float) for tile in (a[:64, :64], a[:64, 1:], a[64:, 1:]))
    assert_equal(c, [x @ x, y @ y + z @ z])


@on_both
def test_the_mask_of_a_load_that_runs_ahead_is_that_of_its_own_trip():
    @T.prim_func
    def clipped(A: T.Tensor((64, 256), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 32), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for k in T.Pipelined(8, num_stages=3):
                for i, j in T.Parallel(64, 32):
                    tile[i, j] = T.if_then_else(k * 32 + j < 200, A[i, k * 32 + j], 0)
                T.gemm(tile, tile, total, transpose_B=True)
            T.copy(total, C)

    a, c = integers((64, 256)), blank((64, 64), "float32")
    run(clipped, a, c)
    kept = a[:, :200].astype(float)
    assert_equal(c, kept @ kept.T)


@on("sm_100a")
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_tile_for_a_loop_of_no_trips_arrives_before_its_memory_is_reused(is_nested):
    @T.prim_func
    def alternate(
        A: T.Tensor((128, 32), "float16"),
        B: T.Tensor((96, 16), "float16"),
        C: T.Tensor((128, 16), "float32"),
        trips: T.int32,
    ):
        with T.Kernel(1):
            a, b = T.alloc_shared((128, 32), "float16"), T.alloc_shared((32, 16), "float16")
            c = T.alloc_fragment((128, 16), "float32")
            T.copy(A, a)
            T.fill(c, 1)
            for _ in T.serial(trips if is_nested else 1):
                for k in T.Pipelined(3 if is_nested else trips, num_stages=2):
                    T.copy(B[32 * k, 0], b)
                    for i, j in T.Parallel(128, 16):
                        c[i, j] *= -1
                    T.gemm(a, b, c)
            T.copy(c, C)

    for trips in (0, 2):
        kernel = agrees(alternate, integers((128, 32)), integers((96, 16)), blank((128, 16)), trips)
    assert any(operation.role == "mma" for operation in kernel.schedules[0].operations)


@on("sm_100a")
def test_a_tile_that_no_mma_reads_has_arrived_before_its_memory_is_used_again():
    def program(schedule=None):
        @T.prim_func
        def main(
            A: T.Tensor((64, 16), "float16"), trips: T.int32, C: T.Tensor((64, 16), "float32")
        ):
            with T.Kernel(1):
                a, b = T.alloc_shared((64, 16), "float16"), T.alloc_shared((16, 16), "float16")
                c = T.alloc_fragment((64, 16), "float32")
                T.fill(c, 1)
                T.copy(A, a)
                for k in T.Pipelined(trips, num_stages=2, schedule=schedule):
                    T.copy(A[k * 16, 0], b)
                    T.gemm(a, b, c, transpose_B=True)
                    for i, j in T.Parallel(64, 16):
                        c[i, j] = T.max(c[i, j], 0.0)
                T.copy(c, C)

        return main

    (own,) = tilegen.compile(program()).schedules
    operations = [op._replace(role="compute") if op.role != "load" else op for op in own.operations]
    c = blank((64, 16))
    run(program(tilegen.Schedule(operations)), integers((64, 16)), 0, c, schedules=EVERY_SCHEDULE)
    assert_equal(c, np.ones_like(c))


@on("sm_100a")
def test_a_tile_that_reaches_an_mma_through_two_roles_is_fenced_by_its_writers():
    operations = [("load a", "load", 0), ("compute made", "assist", 0), ("mma c", "mma", 0)]
    schedule = tilegen.Schedule(operations=operations, depths={"a": 2})

    @T.prim_func
    def relay(A: T.Tensor((128, 128), "float16"), C: T.Tensor((128, 16), "float32")):
        with T.Kernel(1):
            a, made = T.alloc_shared((128, 32), "float16"), T.alloc_shared((128, 32), "float16")
            b, c = T.alloc_shared((16, 32), "float16"), T.alloc_fragment((128, 16), "float32")
            T.fill(made, 1)
            T.copy(A[0, 0], b)
            T.clear(c)
            for k in T.Pipelined(4, num_stages=2, schedule=schedule):
                if k > 1:
                    T.copy(A[0, k * 32], a)
                    for i, j in T.Parallel(128, 32):
                        made[i, j] = -a[i, j]
                T.gemm(made, b, c, transpose_B=True)
            T.copy(c, C)

    a, c = integers((128, 128), "float16"), blank((128, 16))
    run(relay, a, c)
    x = a.astype(float)
    assert_equal(c, (2 - x[:, 64:96] - x[:, 96:]) @ x[:16, :32].T)


@on("sm_90a")
def test_a_loop_with_nothing_left_in_it_takes_its_own_schedule_back():
    def hollow(schedule=None):
        @T.prim_func
        def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32")):
            with T.Kernel(1):
                a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
                T.fill(c, 3)
                for _ in T.Pipelined(2, num_stages=2, schedule=schedule):
                    for _ in T.Pipelined(0, num_stages=1):
                        T.copy(A, a)
                        T.gemm(a, a, c)
                T.copy(c, C)

        return main

    c = blank((64, 64))
    run(hollow(tilegen.Schedule(operations=[])), integers((64, 64), "float16"), c)
    assert (c == 3).all()
