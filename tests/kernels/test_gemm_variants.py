"""Every dtype, operand place, slice and warp policy does the whole product."""

import numpy as np
import pytest

import tilegen.language as T
from tests.kernels.harness import (
    assert_equal,
    assert_rounded,
    blank,
    exact,
    integers,
    normal,
    on,
    on_both,
    run,
    sass,
    slow_paths,
    summation_slack,
)
from tests.kernels.products import Product

TF32 = {"tilegen.enable_tf32": True}
BYTES = {"shape": (72, 40, 144), "tile": (64, 32, 64)}


def uses_tensor_cores(kernel):
    return "mma.sync" in kernel.ptx or "wgmma.mma_async" in kernel.ptx


@on_both
@pytest.mark.parametrize(
    "product",
    [
        Product(accumulator="float16"),
        Product(**BYTES, dtype="int8", accumulator="int32", transposes="nt"),
        Product(**BYTES, dtype="uint8", b_dtype="int8", accumulator="int32", transposes="nt"),
        Product((40, 40, 40), (32, 32, 16), dtype="float64", accumulator="float64"),
    ],
    ids=["f16 sums", "s8", "u8 by s8", "f64"],
)
def test_tensor_core_dtypes(product):
    assert uses_tensor_cores(product.check())


@on("sm_89", "sm_90a")
@pytest.mark.parametrize(
    ("a", "b", "registers"), [("e4m3fn", "e4m3fn", ""), ("e5m2", "e4m3fn", "a")]
)
def test_fp8(a, b, registers):
    dtypes = {"dtype": f"float8_{a}", "b_dtype": f"float8_{b}"}
    assert uses_tensor_cores(
        Product(**BYTES, **dtypes, transposes="nt", registers=registers).check()
    )


@on("sm_80")
def test_fp8_where_no_tensor_core_takes_it():
    kernel = Product((32, 32, 64), (32, 32, 32), dtype="float8_e4m3fn", transposes="nt").check()
    assert slow_paths(kernel)


@on_both
@pytest.mark.parametrize("transposes", ["nn", "tt"])
def test_bytes_that_are_not_contiguous_along_k(transposes):
    product = Product((80, 48, 144), (64, 32, 64), 2, 128, "int8", None, "int32", transposes)
    assert uses_tensor_cores(product.check())


@on_both
def test_int8_uses_its_whole_range():
    a, b = integers((72, 144), "int8", -128, 127), integers((144, 40), "int8", -128, 127)
    _, c = Product(**BYTES, dtype="int8", accumulator="int32", transposes="nt").multiply(a, b)
    assert_equal(c, exact(a) @ exact(b))


@on_both
def test_float32_is_exact_by_default():
    # Each result is one 13-bit integer times an 11-bit one: float32 holds it, and tf32 cannot.
    a = integers((128, 128), "float32", 4097, 8191)
    b = np.random.permutation(np.diag(integers(128, "float32", 1025, 2047)))
    kernel, c = Product((128, 128, 128), (64, 64, 16), dtype="float32").multiply(a, b)
    assert_equal(c, exact(a) @ exact(b))
    assert not uses_tensor_cores(kernel) and "FMA" in slow_paths(kernel)


@on_both
@pytest.mark.parametrize("transposes", ["nt", "tn"])
def test_tf32_when_the_author_opts_in(transposes):
    a, b = normal((72, 104), "float32"), normal((104, 88), "float32")
    kernel, c = Product(dtype="float32", transposes=transposes).multiply(a, b, pass_configs=TF32)
    assert "TF32" in sass(kernel)
    # Each operand keeps ten fraction bits, and may be truncated.
    slack = 2 * 2.0**-10 * (np.abs(exact(a)) @ np.abs(exact(b))) + summation_slack(a, b)
    assert_rounded(c, exact(a) @ exact(b), slack)


@on_both
def test_a_dtype_that_no_tensor_core_takes_runs_by_fma():
    product = Product(
        (20, 30, 20), (16, 24, 8), dtype="int32", accumulator="int32", transposes="tt"
    )
    assert "FMA" in slow_paths(product.check())


@on_both
@pytest.mark.parametrize(
    ("registers", "transposes"), [("a", "nn"), ("a", "tt"), ("b", "nt"), ("b", "tn"), ("ab", "nn")]
)
def test_operands_in_registers(target, registers, transposes):
    kernel = Product(registers=registers, transposes=transposes, policy="FullRow").check()
    assert uses_tensor_cores(kernel)
    if (target, registers, transposes) == ("sm_90a", "a", "nn"):
        assert "wgmma" in kernel.ptx


@on_both
@pytest.mark.parametrize("policy", ["Square", "FullRow", "FullCol"])
def test_two_warpgroups_under_every_policy(policy):
    assert uses_tensor_cores(Product((128, 64, 64), (128, 64, 32), 2, 256, policy=policy).check())


@on_both
@pytest.mark.parametrize(
    ("tile", "threads"),
    [((32, 40, 32), 256), ((16, 8, 16), 128), ((48, 24, 16), 96), ((192, 16, 16), 384)],
    ids=str,
)
def test_every_output_has_an_owner_however_the_warps_divide(tile, threads):
    Product((tile[0], tile[1], 3 * tile[2]), tile, threads=threads).check()


@on_both
@pytest.mark.parametrize("tile", [(8, 32, 32), (64, 32, 24), (5, 7, 3)], ids=str)
def test_tiles_that_no_instruction_divides_are_padded_or_run_by_fma(tile):
    kernel = Product((tile[0], tile[1], 3 * tile[2]), tile).check()
    assert slow_paths(kernel) or uses_tensor_cores(kernel)


@on_both
@pytest.mark.parametrize("registers", [False, True], ids=["shared", "registers"])
def test_sliced_operands(registers):
    alloc = T.alloc_fragment if registers else T.alloc_shared

    @T.prim_func
    def sliced(
        A: T.Tensor((128, 64), "float16"),
        B: T.Tensor((2, 64, 128), "float16"),
        C: T.Tensor((64, 64), "float32"),
    ):
        with T.Kernel(1):
            a = alloc((128, 64), "float16")
            b = T.alloc_shared((2, 64, 128), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a[64:128, 16:48], b[1, 32:64, 64:128], c, clear_accum=True)
            for k in T.serial(2):
                T.gemm(a[0:64, k * 32 : k * 32 + 32], b[k, 0:32, 32:96], c)
            T.copy(c, C)

    a, b, c = integers((128, 64)), integers((2, 64, 128)), blank((64, 64))
    run(sliced, a, b, c)
    a, b = exact(a), exact(b)
    looped = a[:64] @ np.concatenate(b[:, :32, 32:96])
    assert_equal(c, a[64:, 16:48] @ b[1, 32:, 64:] + looped)


@on_both
def test_slices_off_the_instruction_grid_and_a_sliced_accumulator():
    @T.prim_func
    def sliced(A: T.Tensor((72, 48), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            a = T.alloc_shared((72, 48), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.fill(c, 7)
            T.gemm(a[3:67, 5:37], a[1:33, 8:40], c[:, 32:64], transpose_B=True)
            T.copy(c, C)

    a, c = integers((72, 48)), blank((64, 64))
    run(sliced, a, c)
    assert_equal(c[:, :32], 7)
    assert_equal(c[:, 32:], 7 + exact(a[3:67, 5:37]) @ exact(a[1:33, 8:40]).T)


@on_both
@pytest.mark.parametrize("restart", [0, 2])
def test_clearing_on_entry_at_run_time(restart):
    @T.prim_func
    def restarting(
        A: T.Tensor((64, 128), "float16"), C: T.Tensor((64, 64), "float32"), at: T.int32
    ):
        with T.Kernel(1):
            a = T.alloc_shared((64, 32), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(C, c)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.gemm(a, a, c, transpose_B=True, clear_accum=k == at)
            T.copy(c, C)

    a, c = integers((64, 128)), blank((64, 64))
    run(restarting, a, c, restart)
    kept = exact(a[:, 32 * restart :])
    assert_equal(c, kept @ kept.T)
