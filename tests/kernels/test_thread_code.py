"""Kernels that are written thread by thread get the instructions that CUDA C would."""

import re

import ml_dtypes
import numpy as np
import pytest

import tilegen.language as T
from tests.kernels.harness import (
    EVERY_SCHEDULE,
    assert_equal,
    blank,
    integers,
    normal,
    on,
    run,
    sass,
)

pytestmark = pytest.mark.numeric
Tile = T.Tensor((32, 64), "float16")


@pytest.mark.parametrize(("step", "meet"), [(512, False), (256, True)])
def test_flat_indices_are_vectors_and_need_barriers_only_where_threads_meet(step, meet):
    @T.prim_func
    def main(X: Tile, Y: Tile):
        with T.Kernel(1, threads=64):
            tx, tile = T.get_thread_binding(), T.alloc_shared(X.shape, X.dtype)
            own = T.alloc_local(8, X.dtype)
            T.clear(tile)
            for i in T.serial(4):
                for v in T.vectorized(8):
                    own[v] = X[i * 8 + tx // 8, tx % 8 * 8 + v]
                for v in T.vectorized(8):
                    index = i * step + tx * 8 + v
                    tile[index // 64, index % 64] = own[v]
            T.copy(tile, Y)

    x, y, expected = integers((32, 64)), blank((32, 64), "float16"), np.zeros(2048)
    code = sass(run(main, x, y, schedules=EVERY_SCHEDULE))
    for i, part in enumerate(x.reshape(4, 512)):
        expected[i * step : i * step + 512] = part
    assert_equal(y.ravel(), expected)
    assert "STS.U16" not in code and (code.count("BAR.SYNC") > 2) == meet


@on("sm_80", "sm_90a")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_each_step_of_a_narrow_sum_is_rounded_and_several_loads_are_in_flight(dtype, target):
    @T.prim_func
    def main(X: T.Tensor((64, 32), dtype), Y: T.Tensor((32,), dtype)):
        with T.Kernel(1, threads=32):
            tx, total = T.get_thread_binding(), T.alloc_local(1, dtype)
            total[0] = 0
            for k in T.serial(64):
                total[0] = total[0] + X[k, tx] * X[k, tx] - X[k, tx]
            Y[tx] = total[0]

    x = normal((64, 32), "float32").astype(getattr(ml_dtypes, dtype, dtype))
    code = sass(run(main, x, y := blank(32, dtype)))
    expected = np.zeros(32, x.dtype)
    for row in x:
        expected = expected + row * row - row
    assert_equal(y, expected)
    assert code.count("LDG") >= 8
    assert ("FMUL" in code) == ((dtype, target) == ("bfloat16", "sm_80"))


@on("sm_90a")
def test_a_triangular_loop_is_unrolled_and_needs_no_fence_after_the_last_product():
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), Y: T.Tensor((4, 128), "float32")):
        with T.Kernel(1):
            a, total = T.alloc_shared(A.shape, A.dtype), T.alloc_fragment(A.shape, "float32")
            rows, sums = T.alloc_shared(A.shape, "float32"), T.alloc_fragment(128, "float32")
            T.copy(A, a)
            T.gemm(a, a, total, clear_accum=True)
            T.copy(total, rows)
            for k in T.unroll(4):
                T.clear(sums)
                for r in T.unroll(k + 1):
                    for j in T.Parallel(128):
                        sums[j] += rows[r, j % 64]
                T.copy(sums, Y[k, :])

    a = integers((64, 64))
    code = sass(run(main, a, y := blank((4, 128)), schedules=EVERY_SCHEDULE))
    assert_equal(y, np.tile((a.astype(float) @ a)[:4].cumsum(0), 2))
    after = code.rpartition("HGMMA")[2].partition("EXIT")[0]
    assert "FENCE.VIEW" not in after and "BRA" not in after


@pytest.mark.parametrize("transposes", [(False, False), (True, True)])
def test_a_float32_product_reads_its_operands_in_vectors(transposes):
    Square = T.Tensor((64, 64), "float32")

    @T.prim_func
    def main(A: Square, B: Square, C: Square):
        with T.Kernel(1):
            a, b = T.alloc_shared(A.shape, A.dtype), T.alloc_shared(B.shape, B.dtype)
            c = T.alloc_fragment(C.shape, C.dtype)
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, *transposes, clear_accum=True)
            T.copy(c, C)

    a, b = integers((2, 64, 64), "float32", -300, 300)
    code = sass(run(main, a, b, c := blank((64, 64))))
    assert_equal(c, a.T.astype(float) @ b.T if transposes[0] else a.astype(float) @ b)
    assert code.count("FFMA") >= 8 * code.count("LDS.128") > 0 and not re.search(r"LDS R\d", code)


@pytest.mark.parametrize("ends", [(32, 64), (5, 43), (0, 7)])
def test_a_slice_whose_ends_come_from_a_tensor_moves_in_vectors(ends):
    @T.prim_func
    def main(X: Tile, Ends: T.Tensor((2,), "int32"), Y: Tile):
        with T.Kernel(1):
            tile, rows, columns = T.alloc_shared(X.shape, X.dtype), Ends[0], Ends[1]
            T.fill(tile, 9)
            T.copy(X[:rows, :columns], tile[:rows, :columns])
            T.copy(tile, Y)

    x, expected, part = integers((32, 64)), np.full((32, 64), 9), np.s_[: ends[0], : ends[1]]
    code = sass(run(main, x, np.int32(ends), y := blank(x.shape, "float16")))
    expected[part] = x[part]
    assert_equal(y, expected)
    assert "LDG.E.128" in code
