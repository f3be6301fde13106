"""Every form of tcgen05.mma, from plain `T.gemm`s."""

import re
from dataclasses import replace

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from examples import attention, gemm
from tests.kernels.blackwell.checks import (
    assert_runs_on,
    numeric,
    on_blackwell,
    tensor_instructions,
)
from tests.kernels.harness import (
    EVERY_SCHEDULE,
    assert_equal,
    blank,
    call,
    exact,
    integers,
    on,
    refused,
    run,
    slow_paths,
    uniform,
    unit_roundoff,
)
from tests.kernels.products import Product

pytestmark = numeric
SMALL = Product(shape=(136, 48, 160), tile=(128, 32, 64), transposes="nt")
TF32 = {"tilegen.enable_tf32": True}
SS, TS = r"\S+ gdesc", r"\S+ tmem"


@on("sm_100a", "sm_103a")
def test_the_gemm_example_is_unchanged():
    a, b = integers((136, 200)), integers((200, 136))
    kernel = gemm.matmul(136, 136, 200)
    assert_equal(call(kernel, a, b), exact(a) @ exact(b))
    assert_runs_on(kernel, "UTCHMMA")
    assert not slow_paths(kernel)


@on("sm_100a", "sm_103a")
def test_attention_feeds_its_weights_from_tensor_memory(target):
    causal = target == "sm_100a"
    q, k, v = uniform((1, 136, 1, 64)), uniform((1, 150, 1, 64)), uniform((1, 150, 1, 64))
    kernel = attention.attention(1, 1, 1, 136, 150, 64, causal, block_N=64)
    expected = attention.reference(q, k, v, causal)
    for actual, wanted in zip(call(kernel, q, k, v), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=2 * unit_roundoff("float16"))
    assert_runs_on(kernel, "UTCHMMA")
    for form in (SS, TS):
        assert any(re.match(form, line) for line in tensor_instructions(kernel))
    assert not slow_paths(kernel)


@on_blackwell
@pytest.mark.parametrize(
    "a, b, c, registers, name",
    [
        ("bfloat16", None, "float32", "a", "UTCHMMA"),
        ("float16", None, "float16", "", "UTCHMMA"),
        ("float32", None, "float32", "", "UTCHMMA"),
        ("float32", None, "float32", "a", "UTCHMMA"),
        ("float8_e4m3fn", "float8_e5m2", "float32", "", "UTCQMMA"),
        ("float8_e5m2", None, "float16", "a", "UTCQMMA"),
        ("float6_e2m3fn", "float6_e3m2fn", "float32", "", "UTCQMMA"),
        ("int8", "uint8", "int32", "", "UTCIMMA"),
        ("uint8", "int8", "int32", "a", "UTCIMMA"),
    ],
)
def test_kinds(a, b, c, registers, name):
    product = replace(SMALL, dtype=a, b_dtype=b, accumulator=c, registers=registers)
    kernel = product.check(pass_configs=TF32)
    assert_runs_on(kernel, name)
    assert_runs_on(kernel, TS if registers else SS)


@on("sm_103a")
def test_integers_leave_tcgen05_where_it_lacks_them():
    kernel = replace(SMALL, dtype="int8", accumulator="int32").check()
    assert "sm_103a has no kind::i8" in slow_paths(kernel)


@on_blackwell
@pytest.mark.parametrize(
    "m, n, threads, registers",
    [(64, 24, 128, ""), (64, 32, 256, "a"), (256, 32, 256, ""), (256, 32, 128, "a"),
     (192, 16, 128, ""), (128, 272, 256, "b")],
)  # fmt: skip
def test_shapes(m, n, threads, registers):
    product = replace(SMALL, tile=(m, n, 32), threads=threads, registers=registers)
    assert_runs_on(product.check(), "UTCHMMA")


@on_blackwell
@pytest.mark.parametrize(
    "dtype, transposes, n, k",
    [
        ("float16", "nt", 16, 16),  # K-major rows of 32 bytes,
        ("float16", "nn", 32, 32),  # of 64 bytes in both majors,
        ("float16", "tn", 16, 64),  # and MN-major rows of 128 and 32.
        ("float8_e4m3fn", "tn", 64, 32),
        ("float32", "tn", 32, 16),
    ],
)
def test_majors_and_swizzles_need_no_copy(dtype, transposes, n, k):
    product = Product((144, 80, 96), (128, n, k), dtype=dtype, transposes=transposes)
    kernel = product.check(pass_configs=TF32)
    assert_runs_on(kernel, "UTC")
    assert not slow_paths(kernel)


@on_blackwell
def test_a_tile_that_would_overflow_by_wasting_lanes_goes_elsewhere():
    kernel = Product((192, 176, 16), (192, 176, 16), stages=0, threads=384).check()
    assert_runs_on(kernel, "HMMA")
    assert "Try M = 256" in slow_paths(kernel)


def one_tile(m, n, k, body, dtype="float16", a_in=T.alloc_shared):
    @T.prim_func
    def main(
        A: T.Tensor((m, k), dtype),
        B: T.Tensor((n, k), dtype),
        C: T.Tensor((m, n), "int32" if dtype == "int8" else "float32"),
        flag: T.int32,
    ):
        with T.Kernel(1):
            a, b = a_in((m, k), dtype), T.alloc_shared((n, k), dtype)
            c = T.alloc_fragment((m, n), C.dtype)
            T.copy(A, a)
            T.copy(B, b)
            T.copy(C, c)
            body(a, b, c, flag)
            T.copy(c, C)

    return main


@on_blackwell
@pytest.mark.parametrize(
    "m, n, a_in",
    [(32, 64, T.alloc_shared), (64, 128, T.alloc_shared), (128, 64, T.alloc_shared),
     (32, 128, T.alloc_fragment), (64, 64, T.alloc_fragment)],
)  # fmt: skip
def test_weight_stationary(m, n, a_in):
    def body(a, b, c, _):
        T.gemm(a, b, c, transpose_B=True, emitter="tcgen05.ws")

    a, b, c = integers((m, 32)), integers((n, 32)), integers((m, n), "float32")
    expected = c + exact(a) @ exact(b).T
    assert_runs_on(run(one_tile(m, n, 32, body, a_in=a_in), a, b, c, 0), r"UTCHMMA\.WS")
    assert_equal(c, expected)


@on_blackwell
@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_negation(dtype):
    def body(a, b, c, _):
        T.gemm(a, b, c, transpose_B=True, negate_A=True)
        T.gemm(a, b, c, transpose_B=True, negate_B=True)
        T.gemm(a, b, c, transpose_B=True, negate_A=True, negate_B=True)

    a, b = integers((128, 32), dtype, -128, 127), integers((16, 32), dtype)
    c = integers((128, 16), "int32" if dtype == "int8" else "float32")
    expected = c - exact(a) @ exact(b).T
    kernel = run(one_tile(128, 16, 32, body, dtype), a, b, c, 0, schedules=EVERY_SCHEDULE)
    assert_equal(c, expected)
    assert_runs_on(kernel, "UTC")
    assert ("cannot negate" in slow_paths(kernel)) == (dtype == "int8")


@on_blackwell
def test_clearing_by_a_device_predicate():
    def body(a, b, c, flag):
        T.gemm(a, b, c, transpose_B=True, clear_accum=flag > 0)

    kernel = tilegen.compile(one_tile(128, 16, 32, body))
    for flag in (0, 1):
        a, b, c = integers((128, 32)), integers((16, 32)), integers((128, 16), "float32")
        expected = c * (1 - flag) + exact(a) @ exact(b).T
        call(kernel, a, b, c, flag)
        assert_equal(c, expected)


def accumulators(count, together):
    @T.prim_func
    def main(A: T.Tensor((128, 16), "float16"), B: T.Tensor((256, 16), "float16"),
             C: T.Tensor((count, 128, 256), "float32")):  # fmt: skip
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((128, 16), "float16"), T.alloc_shared((256, 16), "float16")
            T.copy(A, a)
            T.copy(B, b)
            tiles = [T.alloc_tmem((128, 256), "float32") for _ in range(count)]  # refused
            for number, tile in enumerate(tiles):
                T.gemm(a, b, tile, transpose_B=True, clear_accum=True, negate_A=number % 2)
                if not together:
                    T.copy(tile, C[number, :, :])
            for number, tile in enumerate(tiles if together else []):
                T.copy(tile, C[number, :, :])

    return main


@on_blackwell
def test_accumulators_that_never_meet_share_columns():
    a, b, c = integers((128, 16)), integers((256, 16)), blank((3, 128, 256))
    kernel = run(accumulators(3, together=False), a, b, c)
    assert_equal(c, np.multiply.outer([1, -1, 1], exact(a) @ exact(b).T))
    assert kernel.resources.tmem_columns == 256


@on_blackwell
def test_more_than_512_columns_lists_the_buffers():
    with refused("768 columns", "512") as _:
        try:
            tilegen.compile(accumulators(3, together=True))
        except tilegen.CompileError as error:
            assert error.message.count("256 columns") == 3
            raise
