"""The plain GEMM: right on every target and at any size, and on each target's fast path."""

import re

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import (
    EVERY_SCHEDULE,
    assert_equal,
    assert_rounded,
    exact,
    integers,
    normal,
    on,
    on_both,
    sass,
    slow_paths,
    summation_slack,
)
from tests.kernels.products import Product
from tilegen import demo
from tilegen.hardware.targets import TARGETS


@on_both
@pytest.mark.parametrize("shape", [(256, 256, 256), (200, 216, 232), (128, 128, 64)], ids=str)
def test_the_same_source_is_right_on_both_generations(target, shape):
    M, N, K = shape
    a, b = normal((M, K)), normal((K, N))
    kernel = demo.matmul(M, N, K)
    assert f".target {target}" in kernel.ptx
    assert_rounded(kernel(a, b), exact(a) @ exact(b), summation_slack(a, b))


@on(*TARGETS)
def test_every_target(target):
    kernel = Product(stages=3).check(schedules=EVERY_SCHEDULE)
    assert f".target {target}" in kernel.ptx


@on_both
@pytest.mark.parametrize(
    ("dtype", "transposes"),
    [
        ("float16", "nt"),
        ("float16", "tn"),
        ("float16", "tt"),
        ("bfloat16", "nn"),
        ("bfloat16", "tt"),
    ],
)
def test_transposes_stay_on_the_fast_path(target, dtype, transposes):
    kernel = Product(dtype=dtype, transposes=transposes).check()
    assert not slow_paths(kernel)
    assert ("wgmma" if target == "sm_90a" else "mma.sync") in kernel.ptx


@on_both
@pytest.mark.parametrize(
    ("tile", "transposes"),
    [
        ((64, 16, 16), "nn"),  # Rows of 32 bytes.
        ((64, 32, 64), "nt"),  # 128 bytes.
        ((64, 32, 32), "tn"),  # 128 and 64 bytes, neither along K.
        ((128, 64, 128), "tt"),  # Two 128-byte swizzle atoms side by side.
        ((64, 96, 48), "nn"),  # 96 and 192 bytes.
        ((64, 8, 80), "nn"),  # 160 and 16 bytes.
    ],
    ids=str,
)
def test_every_swizzle_width(tile, transposes):
    Product((72, tile[1] + 8, 2 * tile[2] + 8), tile, transposes=transposes).check()


@on_both
@pytest.mark.parametrize("shape", [(1, 1, 1), (65, 63, 33), (3, 130, 7)], ids=str)
def test_any_size(shape):
    Product(shape).check()


@on_both
@pytest.mark.parametrize(("stages", "threads"), [(0, 128), (1, 256), (5, 256)])
def test_stages_and_threads_do_not_change_the_answer(stages, threads):
    Product((136, 64, 200), (128, 64, 32), stages, threads).check(schedules=EVERY_SCHEDULE)


@on("sm_90a")
def test_rows_that_tma_cannot_address_fall_back_and_say_so():
    kernel = Product((64, 64, 100)).check(schedules=EVERY_SCHEDULE)
    assert "TMA" in slow_paths(kernel)
    assert "wgmma" in kernel.ptx


@on("sm_90a")
def test_warp_roles_can_be_switched_off():
    configs = {"tl.disable_warp_specialized": True}
    assert Product().check(pass_configs=configs, schedules=EVERY_SCHEDULE).resources.threads == 128


@on("sm_90a")
def test_tma_can_be_switched_off():
    kernel = Product().check(pass_configs={"tl.disable_tma_lower": True}, schedules=EVERY_SCHEDULE)
    assert "cp.async.bulk" not in kernel.ptx


@on_both
def test_the_eager_style_with_an_epilogue():
    @tilegen.jit
    def linear_relu(X, W, tile=64):
        M, N, K = T.const("M, N, K")
        X: T.Tensor((M, K), T.float16)
        W: T.Tensor((K, N), T.float16)
        Y = T.empty((M, N), T.float16)
        with T.Kernel(T.ceildiv(M, tile), T.ceildiv(N, tile)) as (row, column):
            x = T.alloc_shared((tile, 32), T.float16)
            w = T.alloc_shared((32, tile), T.float16)
            y = T.alloc_fragment((tile, tile), T.float32)
            T.clear(y)
            for k in T.Pipelined(T.ceildiv(K, 32), num_stages=3):
                T.copy(X[row * tile, k * 32], x)
                T.copy(W[k * 32, column * tile], w)
                T.gemm(x, w, y)
            for i, j in T.Parallel(tile, tile):
                y[i, j] = T.max(y[i, j], 0)
            T.copy(y, Y[row * tile, column * tile])
        return Y

    x, w = integers((70, 136)), integers((136, 72))
    assert_equal(linear_relu(x, w), np.maximum(exact(x) @ exact(w), 0))


@on("sm_90a")
def test_a_large_gemm_is_tma_and_wgmma_with_warp_roles():
    kernel = demo.matmul(4096, 4096, 4096)
    code = sass(kernel)
    for instruction in ("UTMALDG", "HGMMA.64x128x16.F32", "SYNCS"):
        assert instruction in code
    assert "HMMA" not in code and "LDGSTS" not in code
    assert re.search(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x1", code), "no wgmma group stays in flight"
    assert kernel.resources.spill_bytes == 0 and kernel.resources.threads > 128
    assert kernel.resources.shared_bytes >= 3 * 2 * 128 * 64 * 2
    assert "wgmma" in kernel.explain() and "TMA" in kernel.explain()
    assert not slow_paths(kernel)


@on("sm_90a")
def test_two_consumer_warpgroups_take_the_producers_registers():
    code = sass(demo.matmul(4096, 4096, 4096, block_N=256, stages=4, threads=256))
    assert "USETMAXREG" in code and "HGMMA" in code


@on("sm_80")
def test_a_large_gemm_is_cp_async_ldmatrix_and_mma_sync():
    kernel = demo.matmul(4096, 4096, 4096)
    code = sass(kernel)
    for instruction in ("LDGSTS.E.BYPASS", "LDSM.16.M88.4", "LDSM.16.MT88.4", "HMMA.16816.F32"):
        assert instruction in code
    assert re.search(r"DEPBAR\.LE SB0, 0x[1-9]", code), "no copy stays in flight"
    assert kernel.resources.spill_bytes == 0 and kernel.resources.threads == 128
    assert "mma.sync" in kernel.explain() and "cp.async" in kernel.explain()
    assert not slow_paths(kernel)


@on("sm_80")
def test_spills_are_reported_to_the_author():
    function = Product((256, 256, 128), (256, 256, 16)).function()
    with pytest.warns(tilegen.PerformanceWarning, match="spill"):
        kernel = tilegen.compile(function)
    assert f"spills {kernel.resources.spill_bytes} bytes" in slow_paths(kernel)
    assert kernel.resources.spill_bytes > 0


@on_both
def test_the_demo_shows_its_work_and_checks_itself(target, capsys):
    assert demo.main(target) == 0
    shown = capsys.readouterr().out
    assert "T.gemm(" in shown and "registers" in shown and "agrees with NumPy" in shown
    assert ("wgmma" if target == "sm_90a" else "mma.sync") in shown


@on("sm_100a")
def test_a_long_step_of_k_clears_its_sum_only_once():
    Product((64, 72, 700), (64, 64, 384), transposes="nt").check()
    Product((64, 64, 384), (64, 64, 384), transposes="tn").check()
