"""Two-wide conversion: however a format is spelled, its values are NumPy's bit for bit."""

import ml_dtypes
import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import blank, execute, sass
from tests.reference.scalars import numpy_dtype
from tilegen.layout.fragments import wgmma_a

ROWS, COLUMNS = 64, 16
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def field(data, bits, *, signed=False):
    """The codes of each row, the first in the lowest bits."""
    digits = np.unpackbits(data.view(np.uint8), axis=1, bitorder="little")
    codes = digits[:, : COLUMNS * bits].reshape(ROWS, COLUMNS, bits) @ (1 << np.arange(bits))
    return codes - (codes >> bits - 1 << bits) if signed else codes


def nibble(byte, j):
    return (byte.astype("int32") >> j % 2 * 4) & 15


def e2m1_by_hand(code):
    magnitude = (code & 7).astype("uint16")
    bits = T.if_then_else(magnitude < 2, magnitude * 0x3800, (magnitude << 9) + 0x3800)
    return T.reinterpret((bits | (code >> 3).astype("uint16") << 15).astype("uint16"), "float16")


def e2m1_by_arithmetic(code):
    exponent, half = code >> 1 & 3, (code & 1).astype("float32") / 2
    magnitude = T.if_then_else(exponent == 0, half, T.exp2(exponent - 1.0) * (1 + half))
    return magnitude * (1 - (code >> 3) * 2)


INTERLEAVED = np.arange(COLUMNS) // 8 * 8 + np.arange(COLUMNS) % 8 // 2 + np.arange(COLUMNS) % 2 * 4
#: The stored type; element j of a row, of which `at(n)` is word n; and NumPy's values.
SPELLINGS = [
    ("uint8", lambda at, j: nibble(at(j // 2), j) - 8, lambda d: field(d, 4) - 8),
    ("uint8", lambda at, j: 7 - nibble(at(j // 2), j), lambda d: 7 - field(d, 4)),
    (
        "uint8",
        lambda at, j: T.if_then_else(j % 2 == 0, at(j // 2) % 16, at(j // 2) // 16),
        lambda d: field(d, 4),
    ),
    ("int8", lambda at, j: (nibble(at(j // 2), j) ^ 8) - 8, lambda d: field(d, 4, signed=True)),
    (
        "int32",
        lambda at, j: (at(j // 8).astype("uint32") << 28 - j % 8 * 4).astype("int32") >> 28,
        lambda d: field(d, 4, signed=True),
    ),
    (
        "uint32",
        lambda at, j: at(j // 8) >> j % 8 // 2 * 4 + j % 2 * 16 & 15,
        lambda d: field(d, 4)[:, INTERLEAVED],
    ),
    ("uint16", lambda at, j: at(j // 8) >> j % 8 * 2 & 3, lambda d: field(d, 2)),
    ("int32", lambda at, j: at(j // 8) >> j % 8 * 3 & 7, lambda d: three_bits(d)),
    ("int8", lambda at, j: at(j), lambda d: field(d, 8, signed=True)),
    ("uint8", lambda at, j: at(j), lambda d: field(d, 8)),
    (
        "uint8",
        lambda at, j: nibble(at(j // 2), j) - nibble(at(15), 1),
        lambda d: field(d, 4) - (d[:, 15:] >> 4),
    ),
    (
        "uint8",
        lambda at, j: at(j).astype("int32") - at(0).astype("int32"),
        lambda d: field(d, 8) - d[:, :1],
    ),
    ("uint8", lambda at, j: e2m1_by_hand(nibble(at(j // 2), j)), lambda d: E2M1[field(d, 4)]),
    ("uint8", lambda at, j: e2m1_by_arithmetic(nibble(at(j // 2), j)), lambda d: E2M1[field(d, 4)]),
    ("float8_e4m3fn", lambda at, j: at(j), lambda d: d.view(ml_dtypes.float8_e4m3fn)),
    ("float8_e5m2", lambda at, j: at(j), lambda d: d.view(ml_dtypes.float8_e5m2)),
]


def three_bits(data):
    words = data.view(np.int32)[:, np.arange(COLUMNS) // 8]
    return words >> np.arange(COLUMNS) % 8 * 3 & 7


def expansions(spellings, dtype, layout):
    """`spelling * scale + shift` for each spelling, from a shared tile or else from the tensor."""

    @T.prim_func
    def expand(
        Data: T.Tensor((ROWS, COLUMNS), "uint8"),
        Scales: T.Tensor((ROWS, 2), dtype),
        Out: T.Tensor((len(spellings), ROWS, COLUMNS), dtype),
    ):
        with T.Kernel(1):
            data = T.alloc_shared((ROWS, COLUMNS), "uint8")
            T.copy(Data, data)
            for number, (stored, spelling, _) in enumerate(spellings):
                shape = ROWS, COLUMNS // numpy_dtype(stored).itemsize
                words = T.view(data if layout else Data, shape, stored)
                for i, j in T.Parallel(ROWS, COLUMNS, loop_layout=layout):
                    value = spelling(lambda n, words=words, i=i: words[i, n], j)
                    Out[number, i, j] = value.astype(dtype) * Scales[i, 0] + Scales[i, 1]

    return expand


@pytest.mark.parametrize(
    ("target", "dtype", "layout"),
    [
        ("sm_80", "float16", None),
        ("sm_80", "bfloat16", wgmma_a(COLUMNS, 16)),
        ("sm_100a", "float16", wgmma_a(COLUMNS, 16)),
    ],
    indirect=["target"],
)
def test_every_spelling_is_exact_and_needs_no_conversion_unit(target, dtype, layout):
    kernel = tilegen.compile(expansions(SPELLINGS, dtype, layout), target=target)
    kind = numpy_dtype(dtype)
    data = np.random.permutation(np.arange(ROWS * COLUMNS)).astype(np.uint8).reshape(ROWS, -1)
    scales = np.random.normal(size=(ROWS, 2)).astype(kind)
    scales[:4] = [[1, -0.0], [-1, -0.0], [ml_dtypes.finfo(kind).smallest_subnormal, 0], [6e4, 1]]
    out = blank((len(SPELLINGS), ROWS, COLUMNS), dtype)
    execute(kernel, data, scales, out)
    for number, (*_, values) in enumerate(SPELLINGS):
        with np.errstate(all="ignore"):
            expected = values(data).astype(np.float32).astype(kind) * scales[:, :1] + scales[:, 1:]
        agree = (out[number].view(np.uint16) == expected.view(np.uint16)) | (
            np.isnan(out[number]) & np.isnan(expected)
        )
        assert agree.all(), f"spelling {number}"
    assert not any(opcode in sass(kernel) for opcode in ("I2F", "FMUL"))


def test_arithmetic_that_wraps_or_rounds_is_not_taken_for_a_code():
    spellings = [
        ("uint8", lambda at, j: (at(j) & 15) - (at(0) & 15), lambda d: (d & 15) - (d[:, :1] & 15)),
        ("uint8", lambda at, j: at(j).astype("int32") + 100, lambda d: field(d, 8) + 100),
        ("uint8", lambda at, j: at(j) & 0x33, lambda d: d & 0x33),
        ("uint8", lambda at, j: at(j).astype("int32") + 8 >> 4, lambda d: field(d, 8) + 8 >> 4),
        ("int16", lambda at, j: at(j // 2) >> 6, lambda d: d.view(np.int16).repeat(2, 1) >> 6),
        ("uint8", lambda at, j: at(j) >> (at(1) & 7) & 1, lambda d: d >> (d[:, 1:2] & 7) & 1),
    ]
    kernel = tilegen.compile(expansions(spellings, "bfloat16", None), target="sm_90a")
    data = np.random.randint(0, 256, (ROWS, COLUMNS), np.uint8)
    scales = np.tile(np.array([1, 0], ml_dtypes.bfloat16), (ROWS, 1))
    out = blank((len(spellings), ROWS, COLUMNS), "bfloat16")
    execute(kernel, data, scales, out)
    for result, (*_, values) in zip(out, spellings, strict=True):
        np.testing.assert_array_equal(result, values(data).astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_codes_become_bytes_with_no_conversion_unit(dtype):
    @T.prim_func
    def expand(Data: T.Tensor((ROWS, 8), "uint8"), Out: T.Tensor((ROWS, COLUMNS), dtype)):
        with T.Kernel(1):
            for i, j in T.Parallel(ROWS, COLUMNS):
                Out[i, j] = nibble(Data[i, j // 2], j) - (Data[i, 0] & 63).astype("int32")

    kernel = tilegen.compile(expand, target="sm_90a")
    data, out = np.random.randint(0, 256, (ROWS, 8), np.uint8), blank((ROWS, COLUMNS), dtype)
    execute(kernel, data, out)
    np.testing.assert_array_equal(out, (field(data, 4) - (data[:, :1] & 63)).astype(out.dtype))
    assert "I2F" not in sass(kernel)
