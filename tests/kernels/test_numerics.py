"""Special values, conversions and scalar functions."""

import math

import ml_dtypes
import numpy as np
import pytest

import tilegen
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
)
from tests.reference.scalars import numpy_dtype
from tilegen import mx


def mapped(functions, source, dtype):
    """One row for each function, applied to every element of `source` and stored as `dtype`."""
    count = len(source)

    @T.prim_func
    def elementwise(
        A: T.Tensor((count,), source.dtype.name), B: T.Tensor((len(functions), count), dtype)
    ):
        with T.Kernel(1, threads=32):
            for row, function in enumerate(functions):
                for i in T.Parallel(count):
                    B[row, i] = function(A[i])

    result = blank((len(functions), count), dtype)
    run(elementwise, source, result)
    return result


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("bfloat16", -math.inf), ("float16", 65504), ("int8", -3), ("uint64", 2**64 - 3)],
)
def test_fills_are_exact(dtype, value):
    @T.prim_func
    def filled(B: T.Tensor((3, 16, 64), dtype)):
        with T.Kernel(1):
            for place, alloc in enumerate([T.alloc_shared, T.alloc_fragment]):
                tile = alloc((16, 64), dtype)
                T.fill(tile, value)
                T.copy(tile, B[place, :, :])
            T.fill(B[2, :, :], value)

    b = blank((3, 16, 64), dtype)
    run(filled, b)
    assert_equal(b, np.array(value, numpy_dtype(dtype)))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_nan_and_infinity_survive_arithmetic_and_casts(dtype):
    a = np.array([np.nan, np.inf, -np.inf, -2] * 8, numpy_dtype(dtype))
    functions = [
        lambda x: x,
        lambda x: x * 0,
        lambda x: x - x,
        lambda x: T.max(x, 1),
        lambda x: T.min(1, x),
        lambda x: x != x,
        lambda x: T.if_then_else(x < 0, -T.infinity(dtype), x),
    ]
    x = exact(a)
    with np.errstate(invalid="ignore"):
        masked = np.where(x < 0, -np.inf, x)
        expected = [x, x * 0, x - x, np.fmax(x, 1), np.fmin(x, 1), x != x, masked]
    assert_equal(mapped(functions, a, "float16" if dtype == "float32" else "float32"), expected)


@on_both
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrowing_rounds_to_nearest_even(dtype):
    # Multiples of 2**-11 and 2**-4 near 1 hold ties for each of these types.
    ties = 1 + np.concatenate([np.arange(96) * 2.0**-11, np.arange(16) * 2.0**-4])
    a = np.concatenate([ties, normal(72, "float32", 20), normal(71, "float32", 1e-3), [np.nan]])
    a = a.astype(np.float32)
    narrowed = mapped([lambda x: x], a, dtype)[0]
    assert_equal(narrowed, a.astype(numpy_dtype(dtype)))


def test_fp8_saturates():
    narrowed = mapped([lambda x: x], np.float32([1e9, -500, 448, 460]), "float8_e4m3fn")
    assert_equal(narrowed[0], [448, -448, 448, 448])


def test_integers_narrow_by_wrapping_and_floats_by_truncating():
    a = integers(512, "int32", -1000, 1000)
    functions = [lambda x: x, lambda x: T.cast(x, "float32") / 8, lambda x: T.cast(x, "uint8") >> 1]
    expected = [a.astype(np.int8), np.trunc(a / 8), a.astype(np.uint8) >> 1]
    assert_equal(mapped(functions, a, "int8"), expected)


def test_narrow_integers_wrap_after_every_operation():
    a = integers(256, "int8", -128, 127)
    functions = [lambda x: (x + x) // 2, lambda x: x * x > 0, lambda x: (x << 3) >> 3]
    assert_equal(mapped(functions, a, "int32"), [(a + a) // 2, a * a > 0, (a << 3) >> 3])


def test_reinterpreting_keeps_the_bits():
    a = normal(64, "float32")
    bits = mapped([lambda x: T.reinterpret(x, "int32")], a, "int32")
    assert_equal(bits[0], a.view(np.int32))


FUNCTIONS = {
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "log2": np.log2,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: x**-0.5,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "floor": np.floor,
}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_scalar_functions(dtype):
    a = np.linspace(0.1, 9, 32).astype(numpy_dtype(dtype))
    names = [name for name in FUNCTIONS if name != "sigmoid" or dtype == "float32"]
    results = mapped([getattr(T, name) for name in names], a, dtype)
    expected = np.array([FUNCTIONS[name](exact(a)) for name in names])
    # CUDA documents at most 2 ulp for each float32 function here; sigmoid adds two operations.
    assert_rounded(results, expected, 3 * 2.0**-23 * np.abs(expected))


SMALL_FLOATS = ["float8_e4m3fn", "float8_e5m2", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"]


@on("sm_80")
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize("dtype", [*SMALL_FLOATS, "float8_e8m0fnu"])
def test_small_floats_convert_as_ml_dtypes_does_at_every_code_and_boundary(dtype):
    kind = numpy_dtype(dtype)
    info = ml_dtypes.finfo(kind)
    codes = np.resize(np.arange(2**info.bits, dtype=np.uint8), 256).view(kind)
    values = np.sort(exact(codes)[np.isfinite(exact(codes))])
    edges = np.concatenate([values, (values[1:] + values[:-1]) / 2]).astype(np.float32)
    beyond = [1e-40, 3e38, np.inf] if dtype in SMALL_FLOATS else []
    near = [np.nextafter(edges, np.float32(side)) for side in (-np.inf, np.inf)]
    wide = np.resize(np.float32([*beyond, *np.negative(beyond), *edges, *near[0], *near[1]]), 2048)

    @T.prim_func
    def convert(
        Codes: T.Tensor((256,), dtype),
        Wide: T.Tensor((2048,), "float32"),
        Widened: T.Tensor((256,), "float32"),
        Narrowed: T.Tensor((2048,), dtype),
    ):
        with T.Kernel(1):
            T.copy(Codes, Widened)
            T.copy(Wide, Narrowed)

    pack = mx.pack_fp4 if info.bits == 4 else np.asarray
    widened, narrowed = blank(256), pack(np.ones(2048, kind))
    run(convert, pack(codes), wide, widened, narrowed)
    assert_equal(widened, codes)
    expected = pack(np.clip(wide, -float(info.max), float(info.max)).astype(kind))
    assert_equal(narrowed.view(np.uint8), expected.view(np.uint8))


@pytest.mark.parametrize("dtype", ["bool", "float6_e2m3fn", "float4_e2m1fn"])
def test_tiles_of_the_narrowest_types_are_transposed_and_partly_filled(dtype):
    @T.prim_func
    def shuffle(A: T.Tensor((18, 34), dtype), B: T.Tensor((34, 18), dtype)):
        with T.Kernel(1):
            tile, held = T.alloc_shared((18, 34), dtype), T.alloc_fragment((18, 34), dtype)
            T.copy(A, tile)
            T.copy(tile, held)
            T.fill(held[3:9, 1:8], 1)
            for i, j in T.Parallel(34, 18):
                B[i, j] = held[j, i]

    pack = mx.pack_fp4 if "float4" in dtype else np.asarray
    a = integers((18, 34), dtype)
    b = pack(integers((34, 18), dtype))
    # Storing a nibble reads the word around it, which the simulator may note as uninitialised.
    tilegen.compile(shuffle)(pack(a), b)
    a[3:9, 1:8] = 1
    assert_equal(b, pack(a.T))


@on_both
def test_fast_math_keeps_a_row_that_a_huge_finite_mask_hides_whole():
    @T.prim_func
    def weights(A: T.Tensor((64, 64), "float16"), W: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            a, scores = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            peak = T.alloc_fragment((64,), "float32")
            T.copy(A, a)
            T.gemm(a, a, scores, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                scores[i, j] = T.if_then_else(j < i, scores[i, j], -1e30)
            T.reduce_max(scores, peak, dim=1)
            for i, j in T.Parallel(64, 64):
                W[i, j] = T.exp((scores[i, j] - peak[i]) * 0.3)

    a, w = np.zeros((64, 64), np.float16), blank((64, 64), "float32")
    run(weights, a, w, pass_configs={"tl.enable_fast_math": True})
    assert_equal(w, np.tri(64, k=-1) + (np.arange(64) == 0)[:, None])
