"""The MX helpers against a scalar, exact reading of the OCP specification."""

from bisect import bisect_left
from fractions import Fraction
from functools import cache

import ml_dtypes
import numpy as np
import pytest

from tests.hardware import cute
from tilegen import mx
from tilegen.errors import ArgumentError

#: Exponent bits, mantissa bits and the code of the largest finite value (section 5.3).
ENCODINGS = {
    "mxfp8_e4m3": (4, 3, 0x7E),
    "mxfp8_e5m2": (5, 2, 0x7B),
    "mxfp6_e2m3": (2, 3, 0x1F),
    "mxfp6_e3m2": (3, 2, 0x1F),
    "mxfp4": (2, 1, 0x7),
    "nvfp4": (2, 1, 0x7),
}
FP4, E8M0, TWO = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu, Fraction(2)


@cache
def magnitudes(format):
    """The value of each code from zero to the largest."""
    exponent_bits, mantissa_bits, largest = ENCODINGS[format]
    bias, one = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits
    fields = [divmod(code, one) for code in range(largest + 1)]
    return [Fraction(m + one * (e > 0), one) * TWO ** (max(e, 1) - bias) for e, m in fields]


def nearest_code(value, format):
    table = magnitudes(format)
    above = min(bisect_left(table, value), len(table) - 1)
    return min({max(above - 1, 0), above}, key=lambda code: (abs(table[code] - value), code % 2))


def floor_log2(value):
    guess = value.numerator.bit_length() - value.denominator.bit_length()
    return guess if TWO**guess <= value else guess - 1


def reference(block, format):
    """The scale's code, the elements' codes and the values that they stand for."""
    exact = [abs(Fraction(float(value))) for value in block]
    table, sign = magnitudes(format), 1 << sum(ENCODINGS[format][:2])
    if format == "nvfp4":
        scale_code = nearest_code(max(exact) / 6, "mxfp8_e4m3")
        scale = magnitudes("mxfp8_e4m3")[scale_code]
    else:
        scale_code = min(max(floor_log2(max(exact)) - floor_log2(table[-1]) + 127, 0), 254)
        scale = TWO ** (scale_code - 127)
    if not scale:
        return 0, [0] * len(block), [0.0] * len(block)
    codes = np.array([nearest_code(value / scale, format) for value in exact])
    values = np.copysign([float(table[code] * scale) for code in codes], block)
    return scale_code, (codes + sign * np.signbit(block)).tolist(), values


def hard_blocks(format):
    """Each value, tie and neighbour of a tie beside the largest value; then random magnitudes."""
    size = 16 if format == "nvfp4" else 32
    table = np.array(magnitudes(format), float)
    ties = (table[1:] + table[:-1]) / 2
    cases = np.concatenate([table, ties, -np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    rows = np.resize(cases, (len(cases) // (size - 1) + 1, size - 1))
    rows = np.hstack([rows, np.full((len(rows), 1), table[-1])])
    powers = np.array([-145, -130, -120, -12, -8, -6, -3, 0, 1, 5, 9, 14, 100, 125, 200])[:, None]
    random = np.random.default_rng(0).normal(size=(len(powers), size)) * 2.0**powers
    just_below_a_power = np.linspace(-1, np.nextafter(2, 0), size)
    return np.vstack([rows, random, just_below_a_power])


@pytest.mark.parametrize("format", ENCODINGS)
def test_codes_and_values_follow_the_specification(format):
    blocks = hard_blocks(format)
    elements, scales = mx.quantize(blocks.reshape(1, -1), format)
    scale_codes, codes, values = zip(*(reference(block, format) for block in blocks), strict=True)
    assert scales.view(np.uint8).tolist() == [list(scale_codes)]
    assert elements.view(np.uint8).reshape(blocks.shape).tolist() == list(codes)
    with np.errstate(over="ignore"):
        expected = np.array(values).astype(np.float32).reshape(1, -1)
    np.testing.assert_array_equal(mx.dequantize(elements, scales), expected, strict=True)


def test_a_block_worked_by_hand():
    # The largest value is 7 * 2**3, so the scale is 2**3 and 7 saturates to 6.
    elements, scales = mx.quantize(np.float32([56, -20, 28, 2, 6, -0.0]), "mxfp4")
    assert scales.view(np.uint8).tolist() == [130]
    assert mx.dequantize(elements, scales).tolist() == [48, -16, 32, 0, 8, 0]
    assert mx.pack_fp4(elements).tolist() == [0xC7, 0x06, 0x82]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ENCODINGS)
def test_zeros_nan_and_infinities_stay_in_their_blocks(format):
    size = 16 if format == "nvfp4" else 32
    values = np.full((5, size), 3.0, ml_dtypes.bfloat16)
    values[0], values[1, 2], values[2, 0], values[3, -1] = 0, np.nan, np.inf, -np.inf
    elements, scales = mx.quantize(values.ravel(), format)
    assert scales.view(np.uint8)[0] == 0
    expected = np.repeat([0, np.nan, np.nan, np.nan, 3], size)
    np.testing.assert_array_equal(mx.dequantize(elements, scales), expected)


@pytest.mark.parametrize("magnitude", [1e-20, 1.0, 1e20])
def test_a_tensor_scale_brings_any_magnitude_into_nvfp4s_range(magnitude):
    values = np.random.default_rng(1).normal(size=(8, 64)) * magnitude
    factor = mx.nvfp4_tensor_scale(values)
    assert factor == pytest.approx(np.abs(values).max() / 2688, rel=1e-6, abs=0)
    elements, scales = mx.quantize(values, "nvfp4", factor)
    error = np.abs(mx.dequantize(elements, scales, factor) - values).reshape(8, 4, 16)
    # Half of e2m1's widest gap is a sixth of its range, and the scale is off by at most 1/16.
    assert (error.max(-1) <= np.abs(values).reshape(8, 4, 16).max(-1) / 6 * 17 / 16).all()
    assert mx.nvfp4_tensor_scale([0, np.inf]) == 1


def test_fp4_packs_low_nibble_first():
    packed = np.arange(256, dtype=np.uint8).reshape(16, 16).T
    values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = np.concatenate([values, -values])
    elements = mx.unpack_fp4(packed)
    assert elements.dtype == FP4
    np.testing.assert_array_equal(elements[:, 0::2].astype(float), values[packed % 16])
    np.testing.assert_array_equal(elements[:, 1::2].astype(float), values[packed // 16])
    np.testing.assert_array_equal(mx.pack_fp4(elements), packed, strict=True)


def test_fp6_packs_as_one_little_endian_number():
    codes = np.random.default_rng(1).integers(0, 64, (3, 20), np.uint8)
    numbers = [sum(int(code) << 6 * n for n, code in enumerate(row)) for row in codes]
    packed = mx.pack_fp6(codes.view(ml_dtypes.float6_e3m2fn))
    assert [row.tobytes() for row in packed] == [n.to_bytes(15, "little") for n in numbers]


@pytest.mark.parametrize("rows, count, size", [(128, 4, 512), (256, 12, 3072), (130, 5, 2048)])
def test_scale_chunks_equal_cutlass(rows, count, size):
    codes = np.random.default_rng(2).integers(1, 255, (2, rows, count), np.uint8)
    expected = np.zeros((2, size), np.uint8)
    expected[:, cute.scale_offsets(rows, count)] = codes
    chunks = mx.chunk_scales(codes.view(E8M0))
    np.testing.assert_array_equal(chunks.view(np.uint8), expected)
    np.testing.assert_array_equal(mx.unchunk_scales(chunks, rows, count), codes.view(E8M0))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: mx.quantize(np.ones(32), "fp4"), "'mxfp4' or 'nvfp4'"),
        (lambda: mx.quantize(1.0, "mxfp4"), "1 or more axes"),
        (lambda: mx.quantize(np.ones(32, complex), "mxfp4"), "dtype of values"),
        (lambda: mx.quantize(np.ones(32), "nvfp4", 0), "tensor_scale is 0"),
        (lambda: mx.dequantize(np.ones(64, FP4), np.ones(4, E8M0)), r"the shape \(2,\)"),
        (lambda: mx.dequantize(np.ones(16, np.uint8), np.ones(1, E8M0)), "dtype of elements"),
        (lambda: mx.pack_fp4(np.ones(3, FP4)), "even length"),
        (lambda: mx.pack_fp4(np.ones(4)), "float4_e2m1fn"),
        (lambda: mx.pack_fp6(np.ones(6, ml_dtypes.float6_e2m3fn)), "multiple of 4"),
        (lambda: mx.chunk_scales(np.ones(4, E8M0)), "2 or more axes"),
        (lambda: mx.unchunk_scales(np.ones(512, E8M0), 256, 4), "take 1024"),
        (lambda: mx.unchunk_scales(np.ones(512, E8M0), 0, 4), "at least 1"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()
