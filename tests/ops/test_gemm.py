"""ops.gemm and ops.scaled_gemm against NumPy."""

import math

import ml_dtypes
import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tilegen import mx, ops

pytestmark = pytest.mark.numeric


def integers(shape, dtype, seed=0):
    """Their products and sums are exact in every type, so any slip shows."""
    return (
        np.random.default_rng(seed).integers(-2, 3, shape).astype(getattr(ml_dtypes, dtype, dtype))
    )


def exact(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


class Foreign:
    """An array of a library that tilegen knows only through DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    ("target", "dtype", "result"),
    [
        ("sm_90a", "float16", "float16"),
        ("sm_100a", "bfloat16", "bfloat16"),
        ("sm_86", "float32", "float32"),
        ("sm_80", "float64", "float64"),
        ("sm_89", "float8_e4m3fn", "bfloat16"),
        ("sm_120a", "int8", "int32"),
    ],
    indirect=["target"],
)
def test_every_type_at_a_ragged_size(target, dtype, result):
    a, b = integers((70, 50), dtype), integers((50, 45), dtype, 1)
    out = ops.gemm(a, b)
    assert out.dtype.name == result
    np.testing.assert_array_equal(out.astype(float), exact(a, b))


def test_transposed_and_broadcast_batches_are_read_in_place(target):
    a = integers((2, 1, 64, 48), "float16")[..., :40].mT
    b = np.broadcast_to(integers((24, 64), "float16", 1).T, (3, 64, 24))
    np.testing.assert_array_equal(ops.gemm(a, b), exact(a, b))


def test_views_that_no_kernel_can_read_are_copied_and_any_library_will_do():
    a, b = integers((40, 128), "float16")[::-1, ::2], integers((64 * 24 + 1,), "float16", 1)
    b = b[1:].reshape(64, 24)
    np.testing.assert_array_equal(ops.gemm(a, b), exact(a, b))
    out = ops.gemm(Foreign(a.copy()), Foreign(b.T.copy().T))
    np.testing.assert_array_equal(np.from_dlpack(out), exact(a, b))


def test_the_whole_epilogue(target, builds):
    a, b = integers((40, 64), "float16"), integers((64, 24), "float16", 1)
    c, bias = integers((24, 40), "float32", 2).T, integers((24,), "float16", 3)
    before = c.copy()
    for alpha, beta in ((0.125, -0.5), (0.25, 2)):
        out = ops.gemm(
            a, b, c, alpha=alpha, beta=beta, bias=bias, activation="gelu", out_dtype="float32"
        )
        x = alpha * exact(a, b) + beta * c + bias
        expected = 0.5 * x * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))
        np.testing.assert_allclose(out, expected, atol=1e-5)
    np.testing.assert_array_equal(c, before)
    assert len(builds) == 1


def test_with_beta_zero_nans_in_c_do_not_spread_but_those_in_a_pass_relu():
    a, b = integers((16, 32), "float16"), integers((32, 16), "float16", 1)
    a[3, 5] = np.nan
    out = ops.gemm(a, b, np.full((16, 16), np.nan, np.float16), activation="relu")
    np.testing.assert_array_equal(out, np.maximum(exact(a, b), 0))


def test_an_authors_activation_follows_its_closure(builds):
    a, b = integers((16, 32), "float16"), integers((32, 16), "float16", 1)

    def clipped(limit):
        return ops.gemm(a, b, activation=lambda x: T.min(x, limit))

    for limit in (1.0, 3.0, 1.0):
        np.testing.assert_array_equal(clipped(limit), np.minimum(exact(a, b), limit))
    assert len(ops.choice._KERNELS) == 2


def test_integers_stay_exact_unless_a_factor_is_a_float():
    a = b = np.full((32, 32), 127, np.int8)
    bias = np.full(32, 2**30 + 1, np.int32)
    np.testing.assert_array_equal(ops.gemm(a, b, alpha=3, bias=bias), 3 * exact(a, b) + bias)
    out = ops.gemm(a, b, alpha=0.5)
    assert out.dtype == np.float32
    np.testing.assert_array_equal(out, exact(a, b) / 2)


def test_batches_that_share_b_fill_one_tile_and_a_growing_batch_stops_compiling(builds):
    b, bias = integers((32, 24), "float16", 1), integers((24,), "float16", 2)
    for batch in range(9, 17):
        a = integers((batch, 1, 32), "float16")
        np.testing.assert_array_equal(ops.gemm(a, b, bias=bias), exact(a, b) + bias)
    *_, general = builds.values()
    (launch,) = general.bind(a[:, 0], b, np.broadcast_to(bias, (16, 24)))
    assert len(builds) == 3 and np.prod(launch.grid) == 1


def test_empty_sizes():
    bias = np.arange(8, dtype=np.float16)
    out = ops.gemm(np.ones((4, 0), np.float16), np.ones((0, 8), np.float16), bias=bias)
    np.testing.assert_array_equal(out, np.tile(bias, (4, 1)))
    assert ops.gemm(np.ones((0, 16), np.float16), np.ones((16, 8), np.float16)).shape == (0, 8)


def test_tuning_gives_the_same_answer():
    a, b = integers((70, 64), "float16"), integers((64, 40), "float16", 1)
    np.testing.assert_array_equal(ops.gemm(a, b, tune=True), exact(a, b))


@pytest.mark.parametrize("target", ["sm_80"], indirect=True)
@pytest.mark.parametrize(("cores", "accum"), [(True, "float16"), (False, "float32")])
def test_the_factory_builds_what_its_kernels_name_states(target, cores, accum):
    tiles = {"block_M": 64, "block_N": 32, "block_K": 16, "warp_M": 32, "warp_N": 32, "stages": 2}
    kernel = ops.gemm_kernel(70, 40, 48, **tiles, accum_dtype=accum, tensor_cores=cores)
    a, b = integers((70, 48), "float16"), integers((48, 40), "float16", 1)
    np.testing.assert_array_equal(kernel(a, b), exact(a, b))
    (launch,) = kernel.bind(a, b)
    units = "tensor_cores" if cores else "fma"
    assert f"block64x32x16_warp32x32_stages2_accum_{accum}_{units}" in launch.entry
    assert (launch.grid, launch.block) == ((2, 2, 1), (64, 1, 1))
    assert (".f16.f16.f16.f16" in kernel.ptx) == ("mma.sync" in kernel.ptx) == cores


@pytest.mark.parametrize(
    ("target", "format"),
    [
        ("sm_100a", "mxfp8_e4m3"),
        ("sm_100a", "nvfp4"),
        ("sm_120a", "mxfp4"),
        ("sm_90a", "mxfp6_e2m3"),
    ],
    indirect=["target"],
)
def test_block_scaled_formats(target, format):
    random = np.random.default_rng(0)
    (a, scale_a), (b, scale_b) = (
        mx.quantize(random.standard_normal((rows, 320)) * random.uniform(1, 9, (rows, 1)), format)
        for rows in (70, 40)
    )
    out = ops.scaled_gemm(a, b, scale_a, scale_b, alpha=0.5, out_dtype=np.float32)
    a, b = (
        x.astype(float) * s.astype(float).repeat(320 // s.shape[1], 1)
        for x, s in ((a, scale_a), (b, scale_b))
    )
    np.testing.assert_allclose(out, 0.5 * a @ b.T, rtol=1e-4, atol=1e-2)


A = np.ones((8, 32), np.float16)
Q, SCALES = mx.quantize(A, "mxfp8_e4m3")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.gemm(A, A), r"\(8, 32\) and b has shape \(8, 32\)"),
        (lambda: ops.gemm(A[0], A.T), "cannot be multiplied"),
        (lambda: ops.gemm(A, A.T.astype("f")), "a is float16 and b is float32"),
        (lambda: ops.gemm(A, [[1]]), "argument b: it is a list"),
        (lambda: ops.gemm(A, A.T, beta=1), "there is no c"),
        (lambda: ops.gemm(A, A.T, alpha="2"), "alpha is '2'"),
        (lambda: ops.gemm(A, A.T, bias=A[0]), r"bias has shape \(32,\)"),
        (lambda: ops.gemm(A, A.T, activation="tanh"), "activation is 'tanh'"),
        (lambda: ops.gemm(A, A.T, out_dtype="half-ish"), "out_dtype is"),
        (lambda: ops.gemm_kernel(64, 64, 64, warp_M=48), "warp tiles of 48 x 64"),
        (lambda: ops.scaled_gemm(A, Q, SCALES, SCALES), r"a is float16\[8, 32\]"),
        (lambda: ops.scaled_gemm(Q, Q, SCALES, A), "the scales are"),
        (lambda: ops.scaled_gemm(Q, Q, SCALES, SCALES[:4]), "the scales have shapes"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(tilegen.ArgumentError, match=message):
        call()
