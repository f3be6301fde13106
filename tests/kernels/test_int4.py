"""int4 and uint4: tensors and tiles that hold two elements in a byte, and their products."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import assert_equal, blank, call, exact, integers, on, refused, run, sass

RANGES = {"int4": (-8, 7), "uint4": (0, 15), "int8": (-128, 127)}


def whole_range(shape, dtype):
    return integers(shape, "int64", *RANGES[dtype])


def stored(values, dtype):
    if dtype == "int8":
        return values.astype(np.int8)
    return (values[..., 0::2] & 15 | (values[..., 1::2] & 15) << 4).astype(np.uint8)


def matmul(m, n, k, tile, a_type, b_type, transposed):
    rows, columns, depth = tile
    b_shape, b_tile = ((n, k), (columns, depth)) if transposed else ((k, n), (depth, columns))

    @T.prim_func
    def main(A: T.Tensor((m, k), a_type), B: T.Tensor(b_shape, b_type), C: T.Tensor((m, n), "int")):
        with T.Kernel(T.ceildiv(m, rows), T.ceildiv(n, columns)) as (bx, by):
            a, b = T.alloc_shared((rows, depth), a_type), T.alloc_shared(b_tile, b_type)
            total = T.alloc_fragment((rows, columns), "int32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, depth), num_stages=2):
                T.copy(A[bx * rows, step * depth], a)
                corner = by * columns, step * depth
                T.copy(B[corner if transposed else corner[::-1]], b)
                T.gemm(a, b, total, transpose_B=transposed)
            T.copy(total, C[bx * rows, by * columns])

    return main


@pytest.mark.parametrize(
    "target, tile, a_type, b_type, transposed, instruction",
    [
        ("sm_80", (64, 64, 128), "int4", "int4", True, "IMMA.16864.S4.S4"),
        ("sm_89", (32, 16, 32), "uint4", "int4", False, "IMMA.16832.U4.S4"),
        ("sm_80", (32, 32, 64), "int8", "uint4", True, "IMMA.16832.S8.U8"),
        ("sm_90a", (64, 64, 64), "int4", "uint4", True, "IGMMA"),
        ("sm_100a", (128, 64, 64), "int4", "int4", True, "UTCIMMA"),
    ],
    indirect=["target"],
)
def test_products(target, tile, a_type, b_type, transposed, instruction):
    m, n, k = 70, 72, 544
    a, b = whole_range((m, k), a_type), whole_range((k, n), b_type)
    arguments = stored(a, a_type), stored(b.T.copy() if transposed else b, b_type)
    kernel = run(
        matmul(m, n, k, tile, a_type, b_type, transposed), *arguments, c := blank((m, n), "int32")
    )
    assert_equal(c, a @ b)
    assert instruction in sass(kernel)


@on("sm_80")
@pytest.mark.parametrize("dtype", ["int4", "uint4"])
def test_elements_widen_to_compute_and_wrap_when_stored(dtype):
    Nibbles, Floats = T.Tensor((6, 20), dtype), T.Tensor((6, 20), "float16")

    @T.prim_func
    def main(X: Nibbles, Y: Nibbles, Z: Floats, Top: T.Tensor((6,), "int32"), s: T.int4):
        with T.Kernel(1):
            x, top = T.alloc_fragment((6, 20), dtype), T.alloc_fragment((6,), dtype)
            T.copy(X, x)
            T.reduce_max(x, top, dim=1)
            T.copy(top, Top)
            for i, j in T.Parallel(6, 20):
                Y[i, 19 - j] = x[i, j] * 3 - 9
                Z[i, j] = T.cast(X[i, j] + s, "float16") + T.cast(T.cast(j, dtype), "float16")

    x, low = whole_range((6, 20), dtype), RANGES[dtype][0]
    y, z, top = call(tilegen.compile(main, out_idx=[1, 2, 3]), stored(x, dtype), -7)
    assert_equal(y.view(np.uint8), stored((x * 3 - 9)[:, ::-1], dtype))
    assert_equal(z, x - 7 + (np.arange(20) - low) % 16 + low)
    assert_equal(top, x.max(1))


def mirror(rows, columns):
    Nibbles = T.Tensor((rows, columns), "int4")

    @T.prim_func
    def main(X: Nibbles, Y: Nibbles):
        with T.Kernel(rows) as row:
            for j in T.Parallel(16):
                Y[row, columns - 1 - j] = X[row, j]  # refused

    return main


@on("sm_80")
def test_single_stores_stay_inside_a_tensor_that_ends_within_a_word():
    fixed = tilegen.compile(mirror(3, 4), out_idx=1)
    free = tilegen.compile(mirror(T.dynamic("m"), T.dynamic("n")), out_idx=1)
    for kernel, shape in (fixed, (3, 4)), (free, (2, 14)), (free, (1, 4)), (free, (4, 6)):
        x = whole_range(shape, "int4")
        assert_equal(call(kernel, stored(x, "int4")).view(np.uint8), stored(x[:, ::-1], "int4"))
    with pytest.raises(tilegen.ArgumentError, match="Y has an odd number of bytes"):
        free(np.zeros((3, 3), np.uint8))
    with refused("Y has an odd number of bytes"):
        tilegen.compile(mirror(3, 6))


@on("sm_80", "sm_90a")
def test_weights_are_dequantised_on_their_way_to_a_product():
    Half, Weights = T.Tensor((64, 128), "float16"), T.Tensor((64, 128), "int4")

    @T.prim_func
    def main(A: Half, W: Weights, C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            a, codes = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "int4")
            w, total = T.alloc_fragment((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[0, k * 64], a)
                T.copy(W[0, k * 64], codes)
                T.copy(codes, w)
                T.gemm(w, a, total, transpose_B=True)
            T.copy(total, C)

    a, w = integers((64, 128)), whole_range((64, 128), "int4")
    run(main, a, stored(w, "int4"), c := blank((64, 64)))
    assert_equal(c, w @ exact(a).T)


@on("sm_80")
def test_an_argument_must_be_packed():
    kernel = tilegen.compile(matmul(16, 16, 32, (16, 16, 32), "int4", "int4", True), out_idx=-1)
    with pytest.raises(tilegen.ArgumentError, match="two to a byte"):
        kernel(*[integers((16, 32), "int4")] * 2)
    with pytest.raises(tilegen.ArgumentError, match="two elements in each byte"):
        kernel(*[integers((16, 32), "int8")] * 2)


def test_a_threads_array_is_not_packed():
    with refused("a byte for each 4-bit element"):

        @T.prim_func
        def main(X: T.Tensor((8,), "int32")):
            with T.Kernel(1):
                X[0] = T.view(T.alloc_local((1,), "int32"), (8,), "int4")[3]  # refused
