"""The simulator's counts: no bank conflicts, and no part of a global sector wasted."""

import pytest

import tilegen
import tilegen.language as T
from examples import attention, rms_norm
from tests.kernels.harness import assert_equal, blank, integers, on_both
from tests.kernels.products import Product


def traffic(kernel, *arguments):
    (launch,) = kernel.bind(*arguments)
    return tilegen.sim.run(launch)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("result", ["float16", "float32"])
@pytest.mark.parametrize(("depth", "transposes"), [(64, "nt"), (32, "tn"), (16, "nn")])
def test_a_gemm_has_no_bank_conflicts(depth, transposes, target, result):
    product = Product((64,) * 3, (64, 64, depth), accumulator=result, transposes=transposes)
    kernel = tilegen.compile(product.function(), target=target)
    report = traffic(kernel, integers((64, 64)), integers((64, 64)), blank((64, 64), result))
    assert report.total.shared_bytes > 0 and report.bank_conflicts == 0, report


@on_both
def test_attention_has_no_bank_conflicts():
    report = traffic(attention.attention(1, 1, 1, 128, 128, 64), *integers((3, 1, 128, 1, 64)))
    assert report.total.shared_bytes > 0 and report.bank_conflicts == 0, report


@on_both
@pytest.mark.parametrize(
    ("dtype", "rows", "columns"), [("int8", 128, 128), ("float16", 64, 64), ("float32", 32, 32)]
)
def test_a_transpose_through_shared_memory_is_coalesced_and_free_of_conflicts(dtype, rows, columns):
    @T.prim_func
    def transpose(A: T.Tensor((rows, columns), dtype), B: T.Tensor((columns, rows), dtype)):
        with T.Kernel(1):
            tile = T.alloc_shared((rows, columns), dtype)
            T.copy(A, tile)
            for i, j in T.Parallel(columns, rows):
                B[i, j] = tile[j, i]

    a, b = integers((rows, columns), dtype), blank((columns, rows), dtype)
    report = traffic(tilegen.compile(transpose), a, b)
    assert_equal(b, a.T)
    assert report.total.global_sectors == 2 * a.nbytes // 32, report
    assert report.bank_conflicts == 0, report


def test_a_norm_touches_each_sector_once():
    report = traffic(rms_norm.rms_norm(2048), integers((1, 2048)), integers(2048))
    assert report.total.global_sectors == 3 * 2048 * 2 // 32, report
