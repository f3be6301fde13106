"""Kernels that only stream, with several tiles for each persistent block."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import (
    EVERY_SCHEDULE,
    assert_equal,
    blank,
    execute,
    integers,
    on,
    on_both,
    on_gpu,
    sass,
)

pytestmark = pytest.mark.numeric
M = T.dynamic("M")
PERSISTENT = {"tilegen.persistent": True}
REDUCTIONS = [(T.reduce_max, False), (T.reduce_min, False), (T.reduce_absmax, False)]
REDUCTIONS += [(T.reduce_max, True)]


@pytest.fixture(autouse=True)
def _one_multiprocessor(monkeypatch):
    monkeypatch.setenv("TILEGEN_SIM_SMS", "1")


def centred(columns, rows, threads, shared=False):
    """Each row less its largest value, and that value."""
    Rows = T.Tensor((M, columns), "float16")

    @T.prim_func
    def centre(X: Rows, Y: Rows, Peak: T.Tensor((M,), "float32")):
        with T.Kernel(T.ceildiv(M, rows), threads=threads) as bx:
            x = (T.alloc_shared if shared else T.alloc_fragment)((rows, columns), "float32")
            peak = T.alloc_fragment((rows,), "float32")
            T.copy(X[bx * rows, 0], x)
            T.reduce_max(x, peak)
            for i, j in T.Parallel(rows, columns):
                Y[bx * rows + i, j] = x[i, j] - peak[i]
            T.copy(peak, Peak[bx * rows])

    return centre


def check_centred(kernel, rows, columns, **how):
    x = integers((rows, columns), low=-500, high=-1) - np.arange(rows, dtype="float16")[:, None]
    y, peak = blank(x.shape, "float16"), blank(rows)
    execute(kernel, x, y, peak, **how)
    assert_equal(peak, x.max(1, initial=-np.inf))
    assert_equal(y, x - peak[:, None])
    return kernel.bind(x, y, peak)


@pytest.mark.parametrize(
    ("target", "columns", "rows", "load"),
    [
        ("sm_100a", 7168, 1, "UTMALDG"),
        ("sm_90a", 2560, 3, "UTMALDG"),
        ("sm_90a", 7000, 1, "UTMALDG"),
        ("sm_90a", 8 * 877, 1, "LDGSTS"),
        ("sm_80", 7168, 1, "LDGSTS"),
    ],
    indirect=["target"],
)
def test_a_wide_row_is_loaded_while_the_one_before_is_reduced(target, columns, rows, load):
    kernel = tilegen.compile(centred(columns, rows, 512))
    (launch,) = check_centred(kernel, 16 * rows + 1, columns, schedules=EVERY_SCHEDULE[::2])
    assert load in sass(kernel) and "LDG.E" not in sass(kernel) and not kernel.schedules
    assert launch.grid[0] < 17 or on_gpu()
    for few in (0, 1):
        check_centred(kernel, few, columns)


@on("sm_90a")
def test_a_persistent_block_finds_its_tile_in_a_grid_of_three_axes():
    @T.prim_func
    def add(X: T.Tensor((M, 5, 1536), "int32"), Y: T.Tensor((M, 5, 1536), "int32")):
        with T.Kernel(3, M, 5, threads=512) as (bx, by, bz):
            for j in T.Parallel(512):
                Y[by, bz, bx * 512 + j] += X[by, 4 - bz, bx * 512 + j] * (by + 1)

    x, y = integers((2, 2, 5, 1536), "int32", high=99)
    expected = y + x[:, ::-1] * np.array([1, 2])[:, None, None]
    execute(kernel := tilegen.compile(add, pass_configs=PERSISTENT), x, y)
    assert_equal(y, expected)
    assert "UTMALDG" in sass(kernel)


@on_both
@pytest.mark.parametrize("columns", [200, 1024])
def test_a_tile_that_is_only_used_element_for_element_takes_no_shared_memory(columns):
    once = {"tilegen.persistent": False}
    kernel = tilegen.compile(centred(columns, 8, 128, shared=True), pass_configs=once)
    check_centred(kernel, 19, columns)
    assert kernel.resources.shared_bytes < 1024 and not kernel.resources.spill_bytes


@on_both
@pytest.mark.parametrize("changes", [False, True])
def test_weights_that_all_tiles_share_are_loaded_once_unless_a_tile_changes_them(changes):
    Rows = T.Tensor((M, 1024), "float32")

    @T.prim_func
    def weigh(X: Rows, W: T.Tensor((1024,), "float32"), Y: Rows):
        with T.Kernel(M, threads=256) as row:
            w = T.alloc_shared((1024,), "float32")
            T.copy(W, w)
            if changes:
                for j in T.Parallel(1024):
                    w[j] += 1
            for j in T.Parallel(1024):
                Y[row, j] = X[row, j] * w[1023 - j]

    x, w, y = integers((35, 1024), "float32"), integers((1024,), "float32"), blank((35, 1024))
    execute(kernel := tilegen.compile(weigh, pass_configs=PERSISTENT), x, w, y)
    assert_equal(y, x * (w[::-1] + changes))
    assert (kernel.bind(x, w, y)[0].grid[0] == 35) == changes or on_gpu()


@on("sm_100a")
@pytest.mark.parametrize("propagates", [False, True])
def test_the_largest_of_a_whole_warp_treats_nan_as_asked(propagates):
    @T.prim_func
    def largest(X: T.Tensor((4, 200), "float32"), Y: T.Tensor((4,), "float32")):
        with T.Kernel(4, threads=32) as bx:
            x, peak = T.alloc_fragment((200,), "float32"), T.alloc_fragment((1,), "float32")
            T.copy(X[bx, :], x)
            T.reduce_absmax(x, peak, nan_propagate=propagates)
            T.copy(peak, Y[bx])

    x, y = integers((4, 200), "float32", -999, 99), blank(4)
    x[1, 7], x[2] = np.nan, np.nan
    execute(kernel := tilegen.compile(largest), x, y)
    assert_equal(y, (np.maximum if propagates else np.fmax).reduce(np.abs(x), 1))
    assert "REDUX" in sass(kernel)


@on("sm_90a")
@pytest.mark.parametrize("limit", [448, 400])
def test_a_clamp_before_fp8_keeps_its_meaning(limit):
    @T.prim_func
    def narrow(X: T.Tensor((256,), "float32"), Y: T.Tensor((256,), "float8_e4m3fn")):
        with T.Kernel(1, threads=32):
            for j in T.Parallel(256):
                Y[j] = T.clamp(X[j], -limit, limit)

    x, y = integers(256, "float32", -999, 999), blank(256, "float8_e4m3fn")
    x[:3] = np.nan, np.inf, -np.inf
    execute(tilegen.compile(narrow), x, y)
    assert_equal(y, np.fmin(np.fmax(x, -limit), limit).astype(y.dtype))


@on("sm_90a")
def test_a_loop_that_adds_a_shared_tile_is_a_bulk_reduction():
    @T.prim_func
    def add(X: T.Tensor((2, 32, 64), "float32"), Y: T.Tensor((40, 72), "float32")):
        with T.Kernel(2) as bx:
            tile = T.alloc_shared((32, 64), "float32")
            T.copy(X[bx, :, :], tile)
            for i, j in T.Parallel(32, 64):
                T.atomic_add(Y[bx * 16 + i, bx * 16 + j], tile[i, j])

    x, y = integers((2, 32, 64), "float32"), integers((40, 72), "float32")
    expected = y.copy()
    expected[:32, :64] += x[0]
    expected[16:, 16:] += x[1, :24, :56]
    execute(kernel := tilegen.compile(add), x, y)
    assert_equal(y, expected)
    assert "UTMAREDG" in sass(kernel)


@on("sm_90a")
def test_fragments_are_transposed_within_each_thread():
    @T.prim_func
    def transpose(X: T.Tensor((64, 128), "float16"), Y: T.Tensor((128, 64), "float16")):
        with T.Kernel(1):
            x, y = T.alloc_fragment((64, 128), "float16"), T.alloc_fragment((128, 64), "float16")
            T.copy(X, x)
            for j, i in T.Parallel(128, 64):
                y[j, i] = x[i, j]
            T.copy(y, Y)

    x, y = integers((64, 128), high=999), blank((128, 64), "float16")
    execute(kernel := tilegen.compile(transpose), x, y)
    assert_equal(y, x.T)
    assert kernel.resources.shared_bytes == 0 and sass(kernel).count("STG.E.128") == 8


@on("sm_80", "sm_100a")
@pytest.mark.parametrize(("rows", "threads"), [(1, 512), (2, 1024)])
def test_the_shares_of_many_warps_are_joined_by_shuffles(rows, threads):
    @T.prim_func
    def both(X: T.Tensor((rows, 4000), "float16"), Y: T.Tensor((2, rows), "float16")):
        with T.Kernel(1, threads=threads):
            x, y = T.alloc_fragment((rows, 4000), "float16"), T.alloc_fragment((rows,), "float16")
            T.copy(X, x)
            T.reduce_sum(x, y)
            T.copy(y, Y[0, :])
            T.reduce_min(x, y)
            T.copy(y, Y[1, :])

    x, y = integers((rows, 4000)), blank((2, rows), "float16")
    x[-1, 3999] = -77
    execute(kernel := tilegen.compile(both), x, y)
    assert_equal(y, [x.sum(1, float), x.min(1)])
    assert sass(kernel).count(" LDS") == 2


@on("sm_90a")
@pytest.mark.parametrize(("step", "barriers"), [(512, False), (256, True)])
def test_stores_of_successive_trips_meet_only_where_their_boxes_overlap(step, barriers):
    @T.prim_func
    def chunks(X: T.Tensor((M, 3072), "float32"), Y: T.Tensor((M, 3072), "float32")):
        with T.Kernel(M) as row:
            x = T.alloc_fragment((512,), "float32")
            for k in T.serial(6):
                T.copy(X[row, k * 512 : (k + 1) * 512], x)
                T.copy(x, Y[row, k * step : k * step + 512])

    kernel, x = tilegen.compile(chunks), integers((3, 3072), "float32")
    y, expected = np.zeros((2, *x.shape), np.float32)
    execute(kernel, x, y, schedules=EVERY_SCHEDULE)
    for k in range(6):
        expected[:, k * step : k * step + 512] = x[:, k * 512 : (k + 1) * 512]
    assert_equal(y, expected)
    assert ("BAR.SYNC" in sass(kernel)) == barriers


@on("sm_80", "sm_100a")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_extremes_of_16_bit_rows_are_taken_in_pairs(dtype):
    Rows = T.Tensor((3, 1000), dtype)

    @T.prim_func
    def extremes(X: Rows, Y: T.Tensor((3, 4, 1000), "float32")):
        with T.Kernel(1, threads=64):
            x, found = T.alloc_fragment((3, 1000), "float32"), T.alloc_fragment((3,), "float32")
            for n, (reduce, propagates) in enumerate(REDUCTIONS):
                T.copy(X, x)
                reduce(x, found, nan_propagate=propagates)
                for i, j in T.Parallel(3, 1000):
                    Y[i, n, j] = x[i, j] - found[i]

    x, y = integers((3, 1000), dtype, low=-90, high=-10), blank((3, 4, 1000))
    x[0, 999], x[1, 500], x[2, 1] = -5, np.nan, 200
    execute(kernel := tilegen.compile(extremes), x, y)
    x = x.astype(np.float32)
    found = np.nanmax(x, 1), np.nanmin(x, 1), np.nanmax(abs(x), 1), x.max(1)
    assert_equal(y, x[:, None] - np.stack(found, 1)[..., None])
    assert "HMNMX2" in sass(kernel)


def summed_squares(rows, columns):
    @T.prim_func
    def squares(X: T.Tensor((M, 5 * columns), "float16"), Y: T.Tensor((M,), "float32")):
        with T.Kernel(T.ceildiv(M, rows), threads=128) as bx:
            tile = T.alloc_shared((rows, columns), "float16")
            parts = T.alloc_fragment((rows, columns), "float32")
            total = T.alloc_fragment((rows,), "float32")
            T.clear(parts)
            for k in T.Pipelined(5, num_stages=3):
                T.copy(X[bx * rows, k * columns], tile)
                for i, j in T.Parallel(rows, columns):
                    parts[i, j] += tile[i, j] * tile[i, j]
            T.reduce_sum(parts, total)
            T.copy(total, Y[bx * rows])

    return squares


@on("sm_90a")
@pytest.mark.parametrize(("rows", "boxes"), [(1, 0), (8, 2)])
def test_a_pipelined_loop_with_no_product_leaves_room_for_many_blocks(rows, boxes):
    x, y = integers((19, 2560)), blank(19)
    execute(kernel := tilegen.compile(summed_squares(rows, 512)), x, y)
    assert_equal(y, (x.astype(float) ** 2).sum(1))
    assert kernel.resources.registers <= 64 and kernel.bind(x, y)[0].grid[0] == -(-19 // rows)
    assert sass(kernel).count("UTMALDG") in (boxes, 5 * boxes)


@on("sm_90a")
def test_rows_of_80_elements_are_transposed_in_vectors():
    @T.prim_func
    def transposed(X: T.Tensor((128, 80), "float16"), Y: T.Tensor((80, 128), "float32")):
        with T.Kernel(2) as bx:
            for i, j in T.Parallel(64, 80):
                Y[j, bx * 64 + i] = X[bx * 64 + i, j]

    execute(kernel := tilegen.compile(transposed), x := integers((128, 80)), y := blank((80, 128)))
    assert_equal(y, x.T)
    assert "LDG.E.64" in sass(kernel) and "STG.E.128" in sass(kernel)
