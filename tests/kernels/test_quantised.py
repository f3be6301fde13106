"""Products with quantised weights, in spellings other than the example's, at ragged sizes."""

import ml_dtypes
import numpy as np
import pytest

import tilegen.language as T
from benchmarks import sass as reader
from benchmarks.movement.cases import CASES
from benchmarks.movement.kernels.quantised import packed
from tests.kernels.harness import (
    agrees,
    assert_equal,
    blank,
    exact,
    integers,
    on,
    run,
    sass,
    slow_paths,
)

N, K = 160, 640


def assert_fed_from_registers(kernel):
    """No loop of MMAs, or of expansions for them, touches global memory or stores to shared."""
    code = reader.read(sass(kernel))
    loops = code.loops_with(f"{reader.MMA}|STTM")
    assert loops and not code.count(r"I2FP?\.F16|I2F\.U?[SU]8")
    assert not any(loop.count(r"(LDG|LDGSTS|STS|STSM|I2FP?|HMMA)\b") for loop in loops)


@on("sm_90a", "sm_100a")
def test_two_stores_for_each_byte_with_a_bias_and_any_number_of_rows():
    M = T.dynamic("M")

    @T.prim_func
    def function(
        A: T.Tensor((M, K), "bfloat16"),
        Codes: T.Tensor((N, K // 2), "uint8"),
        Scales: T.Tensor((N, K // 32), "bfloat16"),
        Bias: T.Tensor((N,), "float32"),
        C: T.Tensor((M, N), "float32"),
    ):
        with T.Kernel(T.ceildiv(M, 64), T.ceildiv(N, 128), threads=256) as (by, bx):
            a, w = T.alloc_shared((64, 128), "bfloat16"), T.alloc_shared((128, 128), "bfloat16")
            codes, total = (
                T.alloc_shared((128, 64), "uint8"),
                T.alloc_fragment((64, 128), "float32"),
            )
            T.clear(total)
            for k in T.Pipelined(K // 128, num_stages=3):
                T.copy(A[by * 64, k * 128], a)
                T.copy(Codes[bx * 128, k * 64], codes)
                for n, j in T.Parallel(128, 64):
                    for half, code in enumerate([codes[n, j] % 16, codes[n, j] // 16]):
                        scale = Scales[bx * 128 + n, (k * 128 + 2 * j + half) // 32]
                        w[n, 2 * j + half] = code.astype("bfloat16") * scale - 3
                T.gemm(a, w, total, transpose_B=True)
            for m, n in T.Parallel(64, 128):
                C[by * 64 + m, bx * 128 + n] = total[m, n] + Bias[bx * 128 + n]

    a, codes = integers((70, K), "bfloat16"), integers((N, K), "int64", 0, 15)
    scales, bias, c = integers((N, K // 32), "bfloat16"), integers(N, "float32"), blank((70, N))
    kernel = run(function, a, packed(codes, 1, np.uint8), scales, bias, c)
    weights = codes * exact(scales).repeat(32, 1) - 3
    assert_equal(c, exact(a) @ weights.T + bias)
    assert_fed_from_registers(kernel)


@on("sm_80", "sm_90a", "sm_100a")
def test_a_loop_over_each_words_codes_along_n_in_awqs_order():
    @T.prim_func
    def function(
        A: T.Tensor((13, K), "float16"),
        Codes: T.Tensor((K, N // 8), "int32"),
        Zeros: T.Tensor((K // 64, N // 8), "int32"),
        Scales: T.Tensor((K // 64, N), "float16"),
        C: T.Tensor((13, N), "float16"),
    ):
        with T.Kernel(T.ceildiv(N, 128)) as bx:
            a, codes = T.alloc_shared((16, 64), "float16"), T.alloc_shared((64, 16), "int32")
            w, scaled = T.alloc_fragment((64, 128), "float16"), T.alloc_shared((64, 128), "float16")
            scales, total = T.alloc_fragment(128, "float16"), T.alloc_fragment((16, 128), "float32")
            T.clear(total)
            for k in T.Pipelined(K // 64, num_stages=3):
                T.copy(A[0, k * 64], a)
                T.copy(Codes[k * 64, bx * 16], codes)
                T.copy(Scales[k, bx * 128], scales)
                for i, j in T.Parallel(64, 16):
                    for v in range(8):
                        shift = v // 2 * 4 + v % 2 * 16
                        zero = Zeros[k, bx * 16 + j] >> shift & 15
                        w[i, j * 8 + v] = (codes[i, j] >> shift & 15) - zero
                for i, j in T.Parallel(64, 128):
                    w[i, j] *= scales[j]
                T.copy(w, scaled)
                T.gemm(a, scaled, total)
            T.copy(total, C[0, bx * 128])

    a, scales, c = integers((13, K)), integers((K // 64, N)), blank((13, N), "float16")
    codes, zeros = integers((K, N), "int64", 0, 15), integers((K // 64, N), "int64", 0, 15)
    order = np.arange(N).reshape(-1, 4, 2).swapaxes(1, 2).ravel()
    words = (packed(each[:, order], 1, np.int32) for each in (codes, zeros))
    kernel = run(function, a, *words, scales, c)
    weights = (codes - zeros.repeat(64, 0)) * exact(scales).repeat(64, 0)
    assert_equal(c, (exact(a) @ weights).astype(np.float16))
    if kernel.target != "sm_80":
        assert_fed_from_registers(kernel)


@on("sm_90a")
def test_a_product_whose_rows_are_reduced_is_not_transposed():
    @T.prim_func
    def function(
        Q: T.Tensor((64, 64), "float16"),
        Keys: T.Tensor((200, 64), "float8_e4m3fn"),
        Largest: T.Tensor((64,), "float32"),
    ):
        with T.Kernel(1):
            q, keys = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            scores, largest = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment(64, "float32")
            T.copy(Q, q)
            T.clear(largest)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(Keys[k * 64, 0], keys)
                T.gemm(q, keys, scores, transpose_B=True, clear_accum=True)
                T.reduce_max(scores, largest, dim=1, clear=False)
            T.copy(largest, Largest)

    q, keys, largest = integers((64, 64)), integers((200, 64)), blank(64)
    kernel = run(function, q, keys.astype(ml_dtypes.float8_e4m3fn), largest)
    assert_equal(largest, (exact(q) @ exact(keys).T).max(1).clip(0))
    assert "reduces beside the product" in slow_paths(kernel)


@on("sm_90a")
def test_whole_words_as_zero_points_are_right_and_said_to_be_slow():
    @T.prim_func
    def function(
        A: T.Tensor((16, 64), "float16"),
        Codes: T.Tensor((64, 64), "uint8"),
        Zeros: T.Tensor((64,), "int32"),
        C: T.Tensor((16, 64), "float32"),
    ):
        with T.Kernel(1):
            a, w = T.alloc_shared((16, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((16, 64), "float32")
            T.copy(A, a)
            for n, j in T.Parallel(64, 64):
                w[n, j] = Codes[n, j] - Zeros[n]
            T.gemm(a, w, total, transpose_B=True, clear_accum=True)
            T.copy(total, C)

    a, codes = integers((16, 64)), integers((64, 64), "uint8", 0, 255)
    zeros, c = integers(64, "int32", -5000, 5000), blank((16, 64))
    kernel = run(function, a, codes, zeros, c)
    assert_equal(c, exact(a) @ exact((codes - zeros[:, None]).astype(np.float16)).T)
    assert "one element at a time" in slow_paths(kernel)


def test_a_step_of_128_cubed_takes_at_most_300_instructions():
    kernel = CASES["gptq"].compile("sm_90a")
    assert_fed_from_registers(kernel)
    assert len(reader.read(sass(kernel)).main_loop()) <= 300
    assert not kernel.resources.spill_bytes


@on("sm_90a")
@pytest.mark.parametrize("by_rows", [False, True])
def test_an_index_may_pick_an_expert_or_each_row_of_codes(by_rows):
    @T.prim_func
    def main(
        Index: T.Tensor((64,), "int32"),
        A: T.Tensor((16, 384), "float16"),
        Codes: T.Tensor((3, 64, 48), "int32"),
        Scales: T.Tensor((3, 64, 6), "float16"),
        C: T.Tensor((16, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, w = T.alloc_shared((16, 128), "float16"), T.alloc_shared((64, 128), "float16")
            total = T.alloc_fragment((16, 64), "float32")
            T.clear(total)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[0, k * 128], a)
                for n, j in T.Parallel(64, 128):
                    expert = Index[n if by_rows else 5]
                    code = (Codes[expert, n, (k * 128 + j) // 8] >> (j % 8 * 4)) & 15
                    w[n, j] = T.float16(code - 8) * Scales[expert, n, (k * 128 + j) // 64]
                T.gemm(a, w, total, transpose_B=True)
            T.copy(total, C)

    index, codes = integers(64, "int32", -1, 3), integers((3, 64, 48), "int32", -(2**31), 2**31 - 1)
    index[5] = 2
    code = sass(agrees(main, index, integers((16, 384)), codes))
    assert "I2F.F16" not in code and "STS.128" not in code and "HGMMA.64x16x16" in code


@on("sm_100a")
def test_one_warpgroup_leaves_half_of_tensor_memory_to_a_second_block():
    case = CASES["int4-16-rows"]
    kernel = case.compile("sm_100a", small=True, block_K=128, threads=128)
    case.verify(kernel)
    assert kernel.resources.tmem_columns == 256
