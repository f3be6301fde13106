"""`T.gemm_scaled` in every format, on the instructions that scale and on those that do not."""

import re

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from benchmarks.movement.kernels.scaled import scaled_gemm, scaled_gemm_problem
from tests.kernels.blackwell.checks import assert_runs_on, numeric, quantized, stored
from tests.kernels.harness import (
    EVERY_SCHEDULE,
    assert_rounded,
    blank,
    on,
    refused,
    run,
    sass,
    slow_paths,
    summation_slack,
)
from tilegen import mx

pytestmark = numeric


def scaled_product(a, b, scale_a, tile, threads=128, stages=2, holder=T.alloc_shared):
    (M, K), (N, _), (m, n, k) = a.shape, b.shape, tile
    a_type, b_type, scale_type = a.dtype.name, b.dtype.name, scale_a.dtype.name
    block = K // scale_a.shape[1]

    @T.prim_func
    def main(
        A: T.Tensor((M, K), a_type),
        B: T.Tensor((N, K), b_type),
        SA: T.Tensor((M, K // block), scale_type),
        SB: T.Tensor((N, K // block), scale_type),
        C: T.Tensor((M, N), "float32"),
    ):
        with T.Kernel(T.ceildiv(M, m), T.ceildiv(N, n), threads=threads) as (bx, by):
            a, b = holder((m, k), a_type), T.alloc_shared((n, k), b_type)
            sa, sb = holder((m, k // block), scale_type), holder((n, k // block), scale_type)
            c = T.alloc_fragment((m, n), "float32")
            T.clear(c)
            for step in T.Pipelined(T.ceildiv(K, k), num_stages=stages):
                T.copy(A[bx * m, step * k], a)
                T.copy(B[by * n, step * k], b)
                T.copy(SA[bx * m, step * (k // block)], sa)
                T.copy(SB[by * n, step * (k // block)], sb)
                T.gemm_scaled(a, b, c, sa, sb, transpose_B=True)
            T.copy(c, C[bx * m, by * n])

    return main


def check(formats, tile, shape=(136, 40, 384), **options):
    (M, N, K), (first, _, second) = shape, formats.partition(" ")
    a, scale_a, a_values = quantized(M, K, first)
    b, scale_b, b_values = quantized(N, K, second or first)
    c = blank((M, N))
    function = scaled_product(a, b, scale_a, tile, **options)
    kernel = run(function, stored(a), stored(b), scale_a, scale_b, c)
    assert_rounded(c, a_values @ b_values.T, summation_slack(a_values, b_values.T))
    return kernel


FORMATS = ["mxfp8_e4m3 mxfp8_e5m2", "mxfp6_e2m3 mxfp6_e3m2", "mxfp4", "nvfp4"]


@on("sm_100a", "sm_120a")
@pytest.mark.parametrize("formats", [*FORMATS, "mxfp4 mxfp8_e4m3"])
def test_formats_on_scaling_instructions(formats, target):
    kernel = check(formats, (128, 32, 128))
    packed = formats in ("mxfp4", "nvfp4")
    name = "OMMA" if packed else "QMMA"
    assert_runs_on(kernel, f"UTC{name}" if target == "sm_100a" else rf"{name}\.SF")
    assert "dequantised" not in slow_paths(kernel)


@pytest.mark.parametrize(
    "target, formats",
    list(zip(["sm_90a", "sm_80", "sm_89", "sm_90a"], FORMATS, strict=True)),
    indirect=["target"],
)
def test_older_targets_dequantise_with_a_notice(target, formats):
    kernel = check(formats, (64, 32, 64), (72, 40, 160))
    assert "dequantised" in slow_paths(kernel)
    assert_runs_on(kernel, "HG?MMA")


@pytest.mark.parametrize(
    "target, formats, tile, options",
    [
        ("sm_103a", "nvfp4", (128, 256, 64), {"threads": 256}),
        ("sm_100a", "mxfp8_e4m3", (256, 144, 32), {"threads": 256}),
        ("sm_100a", "mxfp8_e4m3", (128, 16, 256), {"holder": T.alloc_fragment}),
        ("sm_100a", "mxfp4", (128, 16, 96), {"holder": T.alloc_fragment}),
        ("sm_120a", "mxfp4", (48, 24, 96), {"holder": T.alloc_fragment}),
        ("sm_120a", "mxfp8_e5m2", (32, 16, 32), {}),
    ],
    indirect=["target"],
)
def test_other_tiles(target, formats, tile, options):
    kernel = check(formats, tile, (tile[0], tile[1], 2 * tile[2]), **options)
    assert_runs_on(kernel, r".MMA\.SF" if target == "sm_120a" else "UTC.MMA")


@on("sm_100a", "sm_120a")
def test_fp4_that_is_not_contiguous_along_k_is_transposed():
    @T.prim_func
    def main(
        A: T.Tensor((64, 128), "float4_e2m1fn"),
        Scales: T.Tensor((128, 2), "float8_e8m0fnu"),
        C: T.Tensor((128, 32), "float32"),
    ):
        with T.Kernel(1):
            a, scales = (T.alloc_shared(X.shape, X.dtype) for X in (A, Scales))
            c = T.alloc_fragment(C.shape, "float32")
            T.copy(A, a)
            T.copy(Scales, scales)
            T.gemm_scaled(a, a[:, 32:64], c, scales, scales[32:64, :], True, clear_accum=True)
            T.copy(c, C)

    a, scales, values = quantized(128, 64, "mxfp4")
    kernel = run(main, stored(a.T.copy()), scales, c := blank((128, 32)))
    assert_rounded(c, values @ values[32:64].T, summation_slack(values, values[32:64].T))
    assert_runs_on(kernel, "(UTC)?OMMA")
    assert "must be transposed" in slow_paths(kernel)


@on("sm_100a")
@pytest.mark.parametrize(
    "formats, order, n, K",
    [
        ("nvfp4 nvfp4", "rows", 256, 768),
        ("mxfp8_e4m3 mxfp4", "chunks", 128, 384),
        ("mxfp4 mxfp4", "columns", 128, 320),
    ],
)
def test_a_pair_copies_scales_of_any_order_to_tensor_memory(formats, order, n, K, monkeypatch):
    monkeypatch.setenv("TILEGEN_SIM_SMS", "2")
    sizes = {"M": 144, "N": 2 * n + 16, "K": K, "formats": formats.split(), "order": order}
    function = scaled_gemm(**sizes, block_M=128, block_N=n, block_K=128, stages=2, threads=128)
    inputs, (expected,) = scaled_gemm_problem(np.random.default_rng(0), **sizes)
    c, options = (
        blank(expected.shape, "bfloat16"),
        {"tilegen.cluster": 2, "tilegen.persistent": True},
    )
    kernel = run(function, *inputs, c, schedules=EVERY_SCHEDULE, pass_configs=options)
    assert_rounded(c, expected, 1e-5 * np.abs(expected).max())
    assert_runs_on(kernel, r"UTC.MMA\.2CTA")
    assert "UTCCP" in sass(kernel) and not re.search(r"\b(STTM|LDG)", sass(kernel))


def test_transposed_scales_are_turned_in_words_with_no_bank_conflict():
    sizes = {"M": 128, "N": 256, "K": 768, "formats": ["nvfp4"] * 2, "order": "columns"}
    function = scaled_gemm(**sizes, block_M=128, block_N=256, block_K=256, stages=2, threads=128)
    inputs, (expected,) = scaled_gemm_problem(np.random.default_rng(0), **sizes)
    kernel, c = tilegen.compile(function, target="sm_100a"), blank(expected.shape, "bfloat16")
    report = tilegen.sim.run(*kernel.bind(*inputs, c))
    assert_rounded(c, expected, 1e-5 * np.abs(expected).max())
    assert report.bank_conflicts == 0 and "LDS.U8" not in sass(kernel)


def packed_product(K, writes=False):
    @T.prim_func
    def main(
        A: T.Tensor((128, K * 3 // 4), "uint8"),
        Scales: T.Tensor((128, K // 32), "float8_e8m0fnu"),
        C: T.Tensor((128, 128), "float32"),
    ):
        with T.Kernel(1, threads=256):
            elements = T.view(A, (128, K), "float6_e3m2fn")
            a, scales = (
                T.alloc_shared((128, 128), elements.dtype),
                T.alloc_shared((128, 4), Scales.dtype),
            )
            c = T.alloc_fragment(C.shape, "float32")
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, 128), num_stages=2):
                T.copy(elements[0, k * 128], a)
                T.copy(Scales[0, k * 4], scales)
                T.gemm_scaled(a, a, c, scales, scales, transpose_B=True)
            T.copy(c, C)
            if writes:
                elements[0, 0] = 1.0  # refused

    return main


@pytest.mark.parametrize(
    "target, K", [("sm_100a", 512), ("sm_100a", 160), ("sm_80", 160)], indirect=["target"]
)
def test_packed_fp6(target, K):
    a, scales, values = quantized(128, K, "mxfp6_e3m2")
    # NumPy aligns to 16 bytes, and padded TMA needs 32.
    room = np.zeros(96 * K + 32, np.uint8)
    packed = room[(16 - room.ctypes.data) % 32 :][: 96 * K].reshape(128, -1)
    packed[...] = mx.pack_fp6(a)
    kernel = run(packed_product(K), packed, scales, c := blank((128, 128)))
    assert_rounded(c, values @ values.T, summation_slack(values, values.T))
    assert bool(re.search(r"\bLDG", sass(kernel))) == (K % 128 != 0)


@on("sm_100a")
def test_packed_fp6_cannot_be_written():
    with refused("share bytes"):
        tilegen.compile(packed_product(128, writes=True))


@on("sm_100a")
def test_a_tile_too_short_for_scaling_says_what_would_do():
    kernel = check("mxfp8_e4m3", (64, 32, 64), (64, 32, 64))
    assert "dequantised" in slow_paths(kernel) and "Try M = 128" in slow_paths(kernel)


@on("sm_100a")
def test_a_scale_tile_of_the_wrong_shape():
    def main():
        with T.Kernel(1):
            a, c = T.alloc_shared((128, 128), "float8_e4m3fn"), T.alloc_tmem((128, 128), "float32")
            scales = T.alloc_shared((128, 8), "float8_e8m0fnu")
            T.gemm_scaled(a, a, c, scales, scales)  # refused

    with refused("[128, 8]", "[128, 4]"):
        tilegen.compile(T.prim_func(main))
