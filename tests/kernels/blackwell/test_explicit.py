"""Explicit MMAs, tensor memory, barriers and clusters, alone and among automatic code."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.blackwell.checks import assert_runs_on, numeric, on_blackwell, quantized
from tests.kernels.harness import (
    EVERY_SCHEDULE,
    assert_equal,
    assert_rounded,
    blank,
    exact,
    integers,
    on,
    refused,
    run,
    sass,
    summation_slack,
)
from tilegen import mx

pytestmark = numeric


@on("sm_100a", "sm_103a")
@pytest.mark.parametrize("rows, a_in_tmem", [(64, False), (64, True), (128, True)])
def test_pairs(rows, a_in_tmem, target):
    transposed = target == "sm_103a"

    @T.prim_func
    def main(
        A: T.Tensor((2 * rows, 32), "bfloat16"),
        B: T.Tensor((2, 32, 32), "bfloat16"),
        C: T.Tensor((2 * rows, 64), "float32"),
    ):
        with T.ClusterKernel(2, cluster_dims=2) as rank:
            a = (T.alloc_tmem if a_in_tmem else T.alloc_shared)((rows, 32), "bfloat16")
            b, c = T.alloc_shared((32, 32), "bfloat16"), T.alloc_tmem((rows, 64), "float32")
            done = T.alloc_barrier(1)
            T.copy(A[rank * rows, 0], a)
            T.copy(B[rank, :, :], b)
            T.cluster_sync()
            # Both blocks come here, and the first issues.
            T.tcgen05_gemm(a, b, c, False, transposed, clear_accum=True, mbar=done, use_2cta=True)
            T.mbarrier_wait_parity(done, 0)
            T.copy(c, C[rank * rows, 0])

    a, b = integers((2 * rows, 32), "bfloat16"), integers((2, 32, 32), "bfloat16")
    kernel = run(main, a, b, c := blank((2 * rows, 64)))
    assert_equal(c, exact(a) @ np.hstack([half.T if transposed else half for half in exact(b)]))
    assert_runs_on(kernel, rf"UTCHMMA\.2CTA {'tmem' if a_in_tmem else 'gdesc'}")


@on_blackwell
@pytest.mark.parametrize("blocks, n", [(1, 256), (2, 128)])
def test_coarse_scales_that_a_warp_reorders(blocks, n):
    """A word holds a row's scales for four runs of 64 elements, and `k_start` picks the byte."""
    dtype, rows, pair = "float8_e4m3fn", 128, blocks == 2

    @T.prim_func
    def main(
        A: T.Tensor((blocks * rows, 256), dtype),
        B: T.Tensor((n, 256), dtype),
        Words: T.Tensor((blocks, 128 + n), "uint32"),
        C: T.Tensor((blocks * rows, n), "float32"),
    ):
        with T.Kernel(blocks, threads=256, cluster_dims=blocks) as rank:
            a, b = T.alloc_shared((rows, 256), dtype), T.alloc_shared((n // blocks, 256), dtype)
            words, c = T.alloc_shared(128 + n, "uint32"), T.alloc_tmem((rows, n), "float32")
            scale_a, scale_b = (T.alloc_tmem((128, size), "uint32") for size in (4, n // 32))
            done = T.alloc_barrier(1)
            T.copy(A[rank * rows, 0], a)
            T.copy(B[rank * (n // blocks), 0], b)
            T.copy(Words[rank, :], words)
            T.tcgen05_sf_warp_transpose(words)
            T.cluster_sync()
            if T.get_thread_binding() < 32 and rank == 0:
                T.tcgen05_cp_warpx4(words[:128], scale_a, use_2cta=pair)
                T.tcgen05_cp_warpx4(words[128:], scale_b, use_2cta=pair)
                for k in T.serial(0, 256, 128):
                    T.tcgen05_gemm_blockscaled(
                        a[:, k : k + 128], b[:, k : k + 128], c, scale_a, scale_b,
                        transpose_B=True, clear_accum=k == 0, k_start=k,
                        sf_a_granularity_k=64, sf_b_granularity_k=64, use_2cta=pair,
                    )  # fmt: skip
                T.tcgen05_mma_arrive(done, arrive_2cta=pair)
            T.mbarrier_wait_parity(done, 0)
            T.copy(c, C[rank * rows, 0])

    a, b = integers((blocks * rows, 256), dtype), integers((n, 256), dtype)
    of_a, of_b = np.random.randint(-2, 3, (blocks, 128, 4)), np.random.randint(-2, 3, (n, 4))
    words = np.stack([np.vstack([own, of_b]) + 127 for own in of_a]).astype(np.uint8)
    kernel = run(main, a, b, words.view(np.uint32)[..., 0], c := blank((blocks * rows, n)))
    left = exact(a) * np.exp2(of_a.reshape(-1, 4)).repeat(64, axis=1)
    assert_equal(c, left @ (exact(b) * np.exp2(of_b).repeat(64, axis=1)).T)
    assert_runs_on(kernel, r"UTCQMMA\.2CTA" if pair else "UTCQMMA")


@on("sm_120a")
def test_scales_packed_in_words_for_mma_sync():
    @T.prim_func
    def main(
        A: T.Tensor((32, 128), "float4_e2m1fn"),
        Words: T.Tensor((32, 2), "uint32"),
        C: T.Tensor((32, 32), "float32"),
    ):
        with T.Kernel(1):
            a, words = T.alloc_shared(A.shape, A.dtype), T.alloc_shared(Words.shape, "uint32")
            c = T.alloc_fragment(C.shape, "float32")
            T.copy(A, a)
            T.copy(Words, words)
            T.mma_gemm_blockscaled(
                a, a, c, words, words, transpose_B=True, clear_accum=True,
                k_start=0, sf_a_granularity_k=16, sf_b_granularity_k=16,
            )  # fmt: skip
            T.copy(c, C)

    a, scales, values = quantized(32, 128, "nvfp4")
    kernel = run(main, mx.pack_fp4(a), scales.view(np.uint32), c := blank((32, 32)))
    assert_rounded(c, values @ values.T, summation_slack(values, values.T))
    assert_runs_on(kernel, r"OMMA\.SF")


@on_blackwell
def test_a_packed_operand_may_reuse_its_accumulator_columns():
    @T.prim_func
    def main(A: T.Tensor((128, 32), "float16"), C: T.Tensor((128, 32), "float32")):
        with T.Kernel(1):
            a, held = T.alloc_shared((128, 32), "float16"), T.alloc_fragment((128, 32), "float16")
            first, second = (T.alloc_tmem((128, 32), "float32") for _ in range(2))
            packed = T.view(first, (128, 64), "float16")
            T.copy(A, a)
            T.gemm(a, a[:32, :], first, clear_accum=True)
            T.copy(first, held)
            T.copy(held, packed[:, 32:])
            T.fill(second, 1)
            T.gemm(packed[:, 32:], a[32:64, :], second)
            T.copy(second, C)

    a = integers((128, 32))
    kernel = run(main, a, c := blank((128, 32)), schedules=EVERY_SCHEDULE)
    assert_equal(c, exact(a) @ exact(a[:32]) @ exact(a[32:64]) + 1)
    assert kernel.resources.tmem_columns == 64


@pytest.mark.parametrize(
    "target, style",
    [("sm_100a", "explicit"), ("sm_100a", "signalling"), ("sm_90a", "explicit"),
     ("sm_90a", "signalling")],
    indirect=["target"],
)  # fmt: skip
def test_explicit_products_among_automatic_loads_and_products(target, style):
    blackwell = target == "sm_100a"

    @T.prim_func
    def main(
        A: T.Tensor((128, 160), "float16"),
        B: T.Tensor((160, 32), "float16"),
        C: T.Tensor((128, 32), "float32"),
    ):
        with T.Kernel(1):
            a, b = T.alloc_shared((128, 32), "float16"), T.alloc_shared((32, 32), "float16")
            first = (T.alloc_tmem if blackwell else T.alloc_fragment)((128, 32), "float32")
            held = T.alloc_fragment((128, 32), "float16")
            second, done = T.alloc_fragment((128, 32), "float32"), T.alloc_barrier(1)
            for k in T.Pipelined(5, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.copy(B[k * 32, 0], b)
                if style == "signalling":
                    T.gemm(a, b, first, clear_accum=k == 0, mbar=done)
                elif blackwell:
                    T.tcgen05_gemm(a, b, first, clear_accum=k == 0, mbar=done)
                else:
                    T.wgmma_gemm(a, b, first, clear_accum=k == 0)
                    T.wait_wgmma(0)
                if blackwell or style == "signalling":
                    T.mbarrier_wait_parity(done, k % 2)
            T.copy(first, held)
            T.copy(B[0, 0], b)
            T.gemm(held, b, second, clear_accum=True)
            T.copy(second, C)

    a, b = integers((128, 160)), integers((160, 32))
    kernel = run(main, a, b, c := blank((128, 32)), schedules=EVERY_SCHEDULE)
    assert_equal(c, exact(a) @ exact(b) @ exact(b[:32]))
    assert_runs_on(kernel, "UTCHMMA" if blackwell else "HGMMA")


@on("sm_90a")
def test_a_multicast_serves_its_mask_and_other_blocks_load_for_themselves():
    @T.prim_func
    def main(A: T.Tensor((4, 8, 32), "float32"), B: T.Tensor((4, 8, 32), "float32")):
        with T.ClusterKernel(4, cluster_dims=4, threads=32) as rank:
            tile, full = T.alloc_shared((8, 32), "float32"), T.alloc_barrier(32)
            T.tma_copy(A[rank, :, :], tile, barrier=full, cluster_mask=0b0110)
            T.mbarrier_arrive(full)
            T.mbarrier_wait_parity(full, 0)
            for i, j in T.Parallel(8, 32):
                tile[i, j] += 1
            T.tma_copy(tile, B[rank, :, :])
            T.tma_store_wait()

    a = integers((4, 8, 32), "float32")
    kernel = run(main, a, b := blank((4, 8, 32)), schedules=EVERY_SCHEDULE)
    assert_equal(b, a[[0, 1, 1, 3]] + 1)
    assert "MULTICAST" in sass(kernel)


@on("sm_80", "sm_90a")
def test_a_role_that_loads_by_cp_async():
    @T.prim_func
    def main(A: T.Tensor((64, 16), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=256):
            a, c = T.alloc_shared((64, 16), "float16"), T.alloc_fragment((64, 64), "float32")
            full = T.alloc_barrier(128)
            with T.ws(1):
                row, half = divmod(T.get_thread_binding() - 128, 2)
                source = T.access_ptr(A[row, half * 8], "r", 8)
                T.ptx_cp_async(T.access_ptr(a[row, half * 8], "w", 8), source, 8, row < 60)
                T.cp_async_barrier_noinc(full)
            with T.ws(0):
                T.mbarrier_wait_parity(full, 0)
                T.gemm(a, a, c, transpose_B=True, clear_accum=True)
                T.copy(c, C)

    a = integers((64, 16))
    run(main, a, c := blank((64, 64)), schedules=EVERY_SCHEDULE)
    a[60:] = 0
    assert_equal(c, exact(a) @ exact(a).T)


@on_blackwell
def test_clusters_take_over_those_that_have_not_started():
    @T.prim_func
    def main(Visits: T.Tensor((64,), "int32"), Worker: T.Tensor((64,), "int32")):
        with T.ClusterKernel(64, cluster_dims=2, threads=32) as block:
            answer, answered = T.alloc_shared(4, "uint32"), T.alloc_cluster_barrier(1)
            rank, tile = T.block_rank_in_cluster(), T.alloc_var("int32", block)
            for trip in T.serial(32):
                if T.get_thread_binding() == 0:
                    T.atomic_add(Visits[tile], 1)
                    Worker[tile] = block
                    T.mbarrier_arrive_expect_tx(answered, 16)
                T.cluster_sync()
                if T.get_thread_binding() == 0 and rank == 0:
                    T.clc_try_cancel_multicast(answer, answered)
                T.mbarrier_wait_parity(answered, trip % 2)
                if T.clc_is_canceled(answer) == 0:
                    break
                tile = T.clc_get_first_ctaid_x(answer) + rank

    visits, worker = np.zeros(64, np.int32), blank(64, "int32")
    run(main, visits, worker)
    assert_equal(visits, np.ones(64))
    assert_equal(worker % 2, np.arange(64) % 2)


def explicit(m=128, n=64, k=64, dtype="float16"):
    def main():
        with T.Kernel(1):
            a, b = T.alloc_shared((m, k), dtype), T.alloc_shared((k, n), dtype)
            c = T.alloc_tmem((m, n), "float32")
            T.tcgen05_gemm(a, b, c, mbar=None)  # refused

    return T.prim_func(main)


EMITTERS = ("tcgen05 ", "tcgen05.ws ", "wgmma ", "mma.sync ", "fma ")


@pytest.mark.parametrize(
    "target, choices, words",
    [
        ("sm_100a", {"n": 36}, (*EMITTERS, "N = 36 is not", "Try N = 32 or 40", "needs sm_90a")),
        ("sm_100a", {"m": 96, "n": 32}, (*EMITTERS, "Try M = 64 or 128")),
        ("sm_100a", {"k": 24}, ("padded to K = 32", "never copied")),
        ("sm_90a", {}, ("sm_100a",)),
    ],
)
def test_illegal_products_give_reasons_and_the_nearest_choice(target, choices, words):
    with refused(*words):
        tilegen.compile(explicit(**choices), target=target)


def test_forcing_tcgen05_elsewhere_names_those_that_could():
    def main():
        with T.Kernel(1):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.gemm(a, a, c, emitter="tcgen05")  # refused

    with refused(*EMITTERS, "needs sm_100a or sm_103a", "wgmma       could run it"):
        tilegen.compile(T.prim_func(main), target="sm_90a")


def test_one_kernel_cannot_have_both_kinds_of_mma():
    def main():
        with T.Kernel(2, cluster_dims=2):
            a, c = T.alloc_shared((128, 128), "float16"), T.alloc_tmem((128, 128), "float32")
            T.tcgen05_gemm(a, a[:, :64], c, mbar=None, use_2cta=True)
            T.tcgen05_gemm(a, a, c, mbar=None)  # refused

    with refused("one block", "pair"):
        tilegen.compile(T.prim_func(main), target="sm_100a")


def test_too_few_columns_for_scales():
    def main():
        with T.Kernel(1):
            a, b = (T.alloc_shared((rows, 128), "float8_e5m2") for rows in (128, 256))
            c, scales = T.alloc_tmem((128, 256), "float32"), T.alloc_tmem((128, 4), "uint32")
            T.tcgen05_gemm_blockscaled(  # refused
                a, b, c, scales, scales, transpose_B=True,
                k_start=0, sf_a_granularity_k=32, sf_b_granularity_k=32,
            )  # fmt: skip

    with refused("4 columns", "take 8"):
        tilegen.compile(T.prim_func(main), target="sm_100a")
