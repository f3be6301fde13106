"""`T.ptx_mma` and `T.ptx_ldmatrix`, on fragments dealt by the formulas of PTX ISA 9.7.14.5."""

import re

import numpy as np
import pytest

import tilegen.language as T
from tests.kernels.harness import assert_equal, blank, exact, integers, on, refused, run
from tilegen.layout import make_full_bank_swizzled_layout

pytestmark = pytest.mark.numeric


def dealt(matrix, run_length):
    """Each lane's elements. Four lanes share a row, and rows 8 apart alternate."""
    rows, columns = matrix.shape
    parts = matrix.reshape(rows // 8, 8, columns // (4 * run_length), 4, run_length)
    return parts.transpose(1, 3, 2, 0, 4).reshape(32, -1).copy()


def multiply(shape, name, sum_name, a, b, c, saturate=False):
    """Every operand starts at another index of its array."""

    @T.prim_func
    def kernel(
        A: T.Tensor(a.shape, a.dtype), B: T.Tensor(b.shape, b.dtype), C: T.Tensor(c.shape, c.dtype)
    ):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            x, y, z = (T.alloc_local((3, each.shape[1]), each.dtype) for each in (A, B, C))
            T.copy(A[lane, :], x[1, :])
            T.copy(B[lane, :], y[0, :])
            T.copy(C[lane, :], z[2, :])
            operands = x.data, a.shape[1], y.data, 0, z.data, 2 * c.shape[1]
            T.ptx_mma(C.dtype, shape, "row", "col", name, name, sum_name, *operands, saturate)
            T.copy(z[2, :], C[lane, :])

    run(kernel, a, b, c)
    return c


@on("sm_90a")
@pytest.mark.parametrize(
    ("shape", "name", "dtype", "sum_dtype", "carrier"),
    [
        ("m16n8k8", "bf16", "bfloat16", "float32", None),
        ("m16n8k16", "fp16", "float16", "float16", "uint32"),
        ("m16n8k4", "tf32", "float32", "float32", None),
        ("m16n8k32", "e4m3", "float8_e4m3fn", "float32", None),
        ("m8n8k4", "fp64", "float64", "float64", None),
    ],
)
def test_shapes_and_types(shape, name, dtype, sum_dtype, carrier):
    m, n, k = map(int, re.findall(r"\d+", shape))
    a, b, c = integers((m, k), dtype), integers((n, k), dtype), integers((m, n), sum_dtype)
    x, y = (dealt(z, max(4 // z.itemsize, 1)).view(carrier or z.dtype) for z in (a, b))
    found = multiply(shape, name, sum_dtype, x, y, dealt(c, 2))
    assert_equal(found, dealt(exact(a) @ exact(b).T + c, 2))


@on("sm_80")
def test_nibbles_in_bytes_with_a_sum_that_saturates():
    a, b = integers((8, 32), "int8", -8, 7), integers((8, 32), "int8", -8, 7)
    x, y = (dealt(z[:, ::2] & 15 | z[:, 1::2] << 4, 4) for z in (a, b))
    most = 2**31 - 1
    found = multiply("m8n8k32", "int4", "int32", x, y, np.full((32, 2), most, np.int32), True)
    assert_equal(found, dealt(np.minimum(exact(a) @ exact(b).T + most, most), 2))


@on("sm_80")
def test_ldmatrix_transposes_a_swizzled_tile():
    @T.prim_func
    def kernel(A: T.Tensor((16, 64), "bfloat16"), B: T.Tensor((32, 4), "bfloat16")):
        with T.Kernel(1, threads=32):
            lane, tile = T.get_thread_binding(), T.alloc_shared((16, 64), "bfloat16")
            held = T.alloc_local((2, 4), "bfloat16")
            T.annotate_layout({tile: make_full_bank_swizzled_layout(tile)})
            T.copy(A, tile)
            T.ptx_ldmatrix(True, 2, T.access_ptr(tile[lane % 16, 24]), T.access_ptr(held[1, 0]))
            T.copy(held[1, :], B[lane, :])

    run(kernel, a := integers((16, 64), "bfloat16", -99, 99), b := blank((32, 4), "bfloat16"))
    assert_equal(b, dealt(a[:, 24:32].T, 2))


def mma(x, c, shape="m16n8k16", layout="col", types=("fp16", "fp16", "fp32"), at=0, clamp=False):
    T.ptx_mma("float32", shape, "row", layout, *types, x, 0, x, at, c, 0, clamp)  # refused


FP8 = {"types": ("e5m2", "e5m2", "fp32")}
# fmt: off
MISTAKES = {
    "m16n8k8, m16n8k16": lambda x, c, s: mma(x, c, "m16n8k32"),
    '"row", "col"': lambda x, c, s: mma(x, c, layout="row"),
    "cannot be 'half'": lambda x, c, s: mma(x, c, types=("half", "half", "fp32")),
    "Accumulate in float32": lambda x, c, s: mma(x, c, types=("bf16", "bf16", "fp16")),
    "holds bfloat16": lambda x, c, s: mma(x, c, types=("bf16", "bf16", "fp32")),
    "4 elements from 6 on": lambda x, c, s: mma(x, c, at=6),
    "cannot saturate": lambda x, c, s: mma(x, c, clamp=True),
    "T.alloc_local": lambda x, c, s: mma(s, c),
    "needs sm_89": lambda x, c, s: mma(T.alloc_local(8, "float8_e5m2"), c, **FP8),
    "cannot be 3": lambda x, c, s: T.ptx_ldmatrix(False, 3, s, x),  # refused
    "holds float16": lambda x, c, s: T.ptx_ldmatrix(False, 4, s, c),  # refused
    "8 elements from 2 on": lambda x, c, s: T.ptx_ldmatrix(False, 4, s, x[2]),  # refused
    "must be in shared memory": lambda x, c, s: T.ptx_ldmatrix(False, 4, x, x),  # refused
}
# fmt: on


@on("sm_80")
@pytest.mark.parametrize("words", MISTAKES)
def test_mistakes_are_refused_at_their_line(words):
    with refused(words):

        @T.prim_func
        def kernel(C: T.Tensor((4,), "float32")):
            with T.Kernel(1, threads=32):
                x, c = T.alloc_local(8, "float16"), T.alloc_local(4, "float32")
                MISTAKES[words](x, c, T.alloc_shared((16, 16), "float16"))
                T.copy(c, C)

        run(kernel, blank((4,)))
