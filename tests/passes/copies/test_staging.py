from dataclasses import replace

import numpy as np
import pytest

import tilegen.language as T
from tests.kernels.harness import EVERY_SCHEDULE, assert_equal, exact, integers, on, run, sass
from tests.passes.copies.programs import counted_adds, guarded_adds, rows_out, tile_add
from tests.passes.harness import around, input_of
from tilegen.ir.nodes import Copy
from tilegen.ir.walk import find
from tilegen.passes.copies.epilogue import stage_stores
from tilegen.passes.nodes import Transfer

FAST = {"tl.enable_fast_math": True}


@on("sm_90a", "sm_100a")
@pytest.mark.parametrize(
    ("send", "dtype", "rows", "factor"),
    [(tile_add, "float32", 300, 2), (guarded_adds, "float16", 201, 4)],
)
def test_additions_in_a_loop_go_by_tma(send, dtype, rows, factor):
    a, b = integers((300, 32)), integers((120, 32), low=-1, high=1)
    for trips in (3, 0):
        start = integers((300, 120), dtype)
        c, counts = start.copy(), np.int32([trips, rows])
        kernel = run(rows_out(send, dtype=dtype), a, b, counts, c, schedules=EVERY_SCHEDULE)
        wanted = np.arange(300)[:, None] < min(rows, 128 * trips)
        assert_equal(c, start + wanted * factor * (exact(a) @ exact(b).T))
    assert "UTMAREDG" in sass(kernel) and "REDG.E" not in sass(kernel)


@pytest.mark.parametrize(
    ("function", "target"),
    [
        (lambda: rows_out(tile_add), "sm_80"),
        (lambda: rows_out(tile_add, N=121), "sm_90a"),
        (lambda: rows_out(counted_adds), "sm_90a"),
        (lambda: rows_out(guarded_adds), "sm_90a"),
    ],
    ids=["no TMA", "odd rows", "a release", "denormals"],
)
def test_additions_stay_atomic_where_tma_would_not_do_the_same(function, target):
    _, after = around(stage_stores, function(), target)
    assert not any(copy.add for copy in find(after.body, Copy))


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_two_tiles_take_turns_where_room_is_short(target):
    program = input_of(stage_stores, rows_out(tile_add), target)
    after = stage_stores(replace(program, grid=replace(program.grid, spare_bytes=40000)))
    tiles = [copy.src.buffer for copy in find(after.body, Copy) if copy.add]
    assert [tile.shape for tile in tiles] == [(128, 32)] * 4
    assert tiles[:2] == tiles[2:] and tiles[0] is not tiles[1]


def accumulating(threads, N):
    """C += A @ B.T, with the accumulator starting as C."""

    @T.prim_func
    def function(
        A: T.Tensor((150, 64), "float16"),
        B: T.Tensor((N, 64), "float16"),
        C: T.Tensor((150, N), "float16"),
    ):
        with T.Kernel(T.ceildiv(N, 256), 2, threads=threads) as (bx, by):
            a, b = T.alloc_shared((128, 32), "float16"), T.alloc_shared((256, 32), "float16")
            total = T.alloc_fragment((128, 256), "float32")
            T.copy(C[by * 128, bx * 256], total)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[by * 128, k * 32], a)
                T.copy(B[bx * 256, k * 32], b)
                T.gemm(a, b, total, transpose_B=True)
            T.copy(total, C[by * 128, bx * 256])

    return function


@on("sm_100a")
@pytest.mark.parametrize(("threads", "N"), [(128, 264), (256, 264), (128, 259)])
def test_a_wide_tile_leaves_tensor_memory_in_slices_with_what_is_added_to_it(threads, N):
    function = accumulating(threads, N)
    _, after = around(stage_stores, function, "sm_100a", fast_math=True)
    assert len(find(after.body, Transfer)) >= 256 // threads
    a, b, c = integers((150, 64)), integers((N, 64)), integers((150, N))
    expected = c + exact(a) @ exact(b).T
    kernel = run(function, a, b, c, pass_configs=FAST)
    assert_equal(c, expected)
    assert "the load of C is staged" in kernel.explain()
