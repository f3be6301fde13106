"""None for a tensor, one array as input and output, tables of addresses, and CUDA's intrinsics."""

import ml_dtypes
import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import assert_equal, integers, on, sass
from tilegen.toolkit import nvrtc


def test_none_stands_for_a_tensor_that_is_never_touched():
    n, other = T.dynamic("n, other")

    @T.prim_func
    def kernel(
        Unused: T.Tensor((other, 3), "int8"), X: T.Tensor(n, "int32"), Y: T.Tensor(n, "int32")
    ):
        with T.Kernel(1):
            for i in T.Parallel(n):
                Y[i] = X[i] + 1

    compiled, x = tilegen.compile(kernel, -1), integers(5, "int32")
    assert_equal(compiled(None, x), x + 1)
    with pytest.raises(tilegen.ArgumentError, match="argument X: it is None"):
        compiled(None, None)

    @T.prim_func
    def measuring(Unused: T.Tensor(other, "int8"), Y: T.Tensor(1, "int32")):
        with T.Kernel(1):
            Y[0] = other

    assert tilegen.compile(measuring, -1)(np.zeros(7, np.int8)) == 7
    with pytest.raises(tilegen.ArgumentError, match="no argument gives a value to other"):
        tilegen.compile(measuring, -1)(None)


@on("sm_80", "sm_90a")
@pytest.mark.numeric
def test_a_call_in_place_reads_the_input_as_it_was():
    @T.prim_func
    def square(A: T.Tensor((128, 128), "float16"), C: T.Tensor((128, 128), "float16")):
        with T.Kernel(2, 2) as (bx, by):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[by * 64, k * 64], a)
                T.copy(A[k * 64, bx * 64], b)
                T.gemm(a, b, c)
            T.copy(c, C[by * 64, bx * 64])

    a = integers((128, 128))
    expected = a.astype(np.float32) @ a
    tilegen.compile(square)(a, a)
    assert_equal(a, expected)


def test_in_place_is_refused_where_a_read_may_follow_the_write():
    vector = T.Tensor((64,), "int32")

    @T.prim_func
    def kernel(Same: vector, Earlier: vector, Fixed: vector, Later: vector, Y: vector, Z: vector):
        with T.Kernel(1, threads=32):
            tile = T.alloc_fragment(16, "int32")
            for k in range(4):
                T.copy(Same[16 * k], tile)
                for i in T.Parallel(16):
                    Y[16 * k + i] = tile[i] + Earlier[16 * k - 16 + i] + Fixed[i]
            T.copy(Later, Z)

    compiled, (y, z, zeros) = tilegen.compile(kernel), np.zeros((3, 64), np.int32)
    compiled(y + 1, zeros, zeros, zeros, y, z)
    compiled(y, zeros + 2, zeros, z, y, z)
    assert_equal(y, [1] * 16 + [3] * 48)
    for position, name in enumerate(["Earlier", "Fixed", "Later"], 1):
        inputs = [y if n == position else zeros for n in range(4)]
        with pytest.raises(tilegen.ArgumentError, match=f"may read {name} after"):
            compiled(*inputs, y, z)


@T.prim_func
def scatter(Table: T.Tensor((2, 3), T.ptr), n: T.int32):
    with T.Kernel(3, threads=32) as bx:
        X, Y = (T.make_tensor(Table[side, bx], (n,), "float32") for side in range(2))
        for i in T.Parallel(n):
            Y[i] = 2 * X[i]


@pytest.mark.parametrize("starts", [(0, 0), (1, 0), (0, 3)])
def test_tensors_from_a_table_move_in_vectors_if_they_are_aligned(starts, monkeypatch):
    @T.prim_func
    def double(Table: T.Tensor((2,), T.ptr)):
        with T.Kernel(1, threads=32):
            X, Y = (T.make_tensor(Table[side], (256,), "float16") for side in range(2))
            for i in T.Parallel(256):
                Y[i] = 2 * X[i]

    monkeypatch.setenv("TILEGEN_BACKEND", "sim")
    whole = np.arange(1024, dtype="float16").reshape(2, 512)
    x, y = (row[start : start + 256] for row, start in zip(whole, starts, strict=True))
    (kernel := tilegen.compile(double))(np.array([x.ctypes.data, y.ctypes.data]))
    assert_equal(y, 2 * x)
    assert "STG.E.128" in sass(kernel)


@pytest.mark.parametrize("library", ["numpy", pytest.param("torch", marks=pytest.mark.torch)])
def test_the_simulator_follows_a_table_of_addresses(library):
    make = pytest.importorskip(library)
    held = {"x": tuple(make.full((40,), 1.0 + n, dtype=make.float32) for n in range(3))}
    whole = make.zeros((3, 40), dtype=make.float32)

    def address(array):
        return array.data_ptr() if library == "torch" else array.ctypes.data

    table = np.array([list(map(address, held["x"])), list(map(address, whole))])
    kernel = tilegen.compile(scatter)
    kernel.check(table, 40)
    assert not whole.any()
    kernel(table, 40)
    assert_equal(np.asarray(whole), np.repeat([[2], [4], [6]], 40, 1))
    with pytest.raises(tilegen.KernelError, match=r"stray access to .* the array at"):
        kernel.check(table, 41)
    with pytest.raises(tilegen.KernelError, match="race"):
        kernel.check(np.array([table[0], table[1, [0, 0, 1]]]), 40)
    with pytest.raises(tilegen.KernelError, match="in no array"):
        kernel.check(table + (1 << 44), 40)


OWN_CUDA = """#include <cuda_fp8.h>
__device__ float through_fp8(float x) { return float(__nv_fp8_e5m2(x)); }
__device__ half product(half a, nv_bfloat16 b) { return a * __float2half(__bfloat162float(b)); }
"""


@pytest.mark.parametrize("has_headers", [False, True])
def test_cudas_intrinsics_need_no_headers(has_headers, monkeypatch):
    monkeypatch.setenv("TILEGEN_DISABLE_CACHE", "1")
    if not has_headers:
        monkeypatch.setattr(nvrtc, "wheel_folders", lambda name: [])

    @T.prim_func
    def kernel(X: T.Tensor((64,), "float32"), Y: T.Tensor((8, 64), "float32")):
        with T.Kernel(1, threads=64, prelude=OWN_CUDA):
            tx = T.get_thread_binding()
            x, pair = X[tx], T.float16x2(X[tx], 3)
            Y[0, tx] = T.call_extern("float16", "__float2half_rz", x)
            Y[1, tx] = T.call_extern("bfloat16", "__float2bfloat16_rd", x)
            Y[2, tx] = T.call_extern("int32", "__half2int_ru", T.float16(x))
            Y[3, tx] = T.call_extern("float16x2", "__hfma2", pair, pair, pair)[0]
            Y[4, tx] = T.call_extern("float8_e4m3fn", "__nv_cvt_float_to_fp8", x, 1, 0)
            Y[5, tx] = T.call_extern("float32", "through_fp8", x)
            Y[6, tx] = T.call_extern("float16", "product", T.float16(x), T.bfloat16(2))
            Y[7, tx] = T.call_extern("bfloat16", "__hmax", T.bfloat16(x), T.bfloat16(0))

    x = (np.random.normal(size=64) * 2.0 ** np.random.randint(-12, 6, 64)).astype(np.float32)
    y, half = tilegen.compile(kernel, -1, "sm_80")(x), x.astype(np.float16)
    cut = (x.view(np.uint32) & 0xFFFF0000).view(np.float32)
    expected = [
        np.where(abs(half) > abs(x), np.nextafter(half, np.float16(0)), half),
        (cut.view(np.uint32) + np.uint32(0x10000) * (cut > x)).view(np.float32),
        np.ceil(half),
        (half.astype(np.float64) ** 2 + half).astype(np.float16),
        x.astype(ml_dtypes.float8_e4m3fn),
        x.astype(ml_dtypes.float8_e5m2),
        half * 2,
        np.maximum(x.astype(ml_dtypes.bfloat16), 0),
    ]
    assert_equal(y, [row.astype(np.float32) for row in expected])
