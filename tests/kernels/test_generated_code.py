"""Whatever the author's names and index types, the generated CUDA compiles."""

import re

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from examples.attention import attention
from tests.kernels.harness import assert_equal, blank, integers, on_both, run
from tilegen.ir.walk import walk

Vector = T.Tensor((64,), "float16")


def test_names_that_mean_something_in_cuda():
    @T.prim_func
    def main(max: Vector, new: Vector, half: T.float16, threadIdx: T.int32, größe: T.int32):
        with T.Kernel(1) as blockIdx:
            int = T.alloc_shared((64,), "float16")
            __shared__ = T.alloc_fragment((64,), "float16")
            T.copy(max, int)
            for this in T.Parallel(64):
                行 = 63 - this + blockIdx
                asm = int[行] * half
                __shared__[this] = asm + threadIdx + größe
            T.copy(__shared__, new)

    a, b = integers(64), blank(64, "float16")
    run(main, a, b, 2.0, 10, 100)
    assert_equal(b, a[::-1] * 2 + 110)


@pytest.mark.parametrize("name", ["exp", "größe", "<lambda>"])
def test_any_function_name(name):
    def clear(A: Vector):
        with T.Kernel(1):
            T.clear(A)

    clear.__name__ = name
    a = blank(64, "float16")
    run(T.prim_func(clear), a)
    assert_equal(a, 0)


def test_two_buffers_of_one_name():
    @T.prim_func
    def twins(A: Vector, B: Vector):
        with T.Kernel(1):
            tile = T.alloc_shared((64,), "float16")
            T.copy(A, tile)
            first = tile
            tile = T.alloc_shared((64,), "float16")
            T.copy(B, tile)
            for i in T.Parallel(64):
                A[i] = first[63 - i] - tile[63 - i]

    a, b = integers(64), integers(64)
    expected = (a - b)[::-1]
    run(twins, a, b)
    assert_equal(a, expected)


@pytest.mark.parametrize("dtype", ["float16", "int8", "float8_e4m3fn"])
def test_a_select_in_a_loop_that_is_vectorised(dtype):
    Wide = T.Tensor((2048,), dtype)

    @T.prim_func
    def select(Mask: T.Tensor((2048,), "bool"), A: Wide, B: Wide):
        with T.Kernel(1):
            for i in T.Parallel(2048):
                B[i] = T.if_then_else(Mask[i] and i % 3 != 0, A[i], B[i])

    mask, a, b = integers(2048, "bool", 0, 1), integers(2048, dtype), integers(2048, dtype)
    expected = np.where(mask & (np.arange(2048) % 3 != 0), a, b)
    run(select, mask, a, b)
    assert_equal(b, expected)


@on_both
def test_copies_of_one_element_and_copies_that_narrow():
    @T.prim_func
    def small(A: T.Tensor((16, 64), "int32"), B: T.Tensor((17, 64), "int8")):
        with T.Kernel(1):
            one, tile = T.alloc_shared((1,), "int32"), T.alloc_shared((16, 64), "int8")
            T.copy(A, tile)
            T.copy(tile, B[0, 0])
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[k, 5], one)
                T.copy(one, B[16, k])
            T.copy(A[9, 9], B[16, 3])

    a, b = integers((16, 64), "int32", -999, 999), np.zeros((17, 64), np.int8)
    run(small, a, b)
    assert_equal(b, np.vstack([a, np.pad([*a[:3, 5], a[9, 9]], (0, 60))]).astype(np.int8))


@on_both
def test_indices_of_mixed_widths():
    @T.prim_func
    def mixed(
        A: T.Tensor((300, 64), "float16"),
        Wide: T.Tensor((2,), "int64"),
        Narrow: T.Tensor((2,), "uint8"),
        B: T.Tensor((2, 8, 64), "float16"),
        trips: T.int64,
    ):
        with T.Kernel(1):
            tile = T.alloc_shared((8, 64), "float16")
            for k in T.Pipelined(trips, num_stages=2):
                T.copy(A[Wide[k], 0], tile)
                for i, j in T.Parallel(8, 64):
                    B[k, i, j] = tile[(i + Wide[k]) % 8, j] + A[Narrow[k] + i, j]

    a, b = integers((300, 64), high=99), blank((2, 8, 64), "float16")
    run(mixed, a, np.int64([3, 290]), np.uint8([255, 0]), b, 2)
    assert_equal(b[0], np.roll(a[3:11], -3, axis=0) + a[255:263])
    assert_equal(b[1], np.roll(a[290:298], -2, axis=0) + a[:8])


def test_a_call_into_the_authors_own_cuda():
    prelude = "__device__ int triple(int x) { return 3 * x; }"

    @T.prim_func
    def external(A: T.Tensor((64,), "int32")):
        with T.Kernel(1, prelude=prelude):
            for i in T.Parallel(64):
                A[i] = T.call_extern("int32", "triple", A[i])

    a = integers(64, "int32", 0, 99)
    expected = 3 * a
    run(external, a)
    assert_equal(a, expected)


@on_both
def test_every_instruction_is_charged_to_a_line_of_the_kernel():
    function = attention.get_tir(1, 1, 1, 512, 512, 64, True)
    ptx, (kernel,) = tilegen.compile(function).ptx, function.kernels
    (file,) = re.findall(r'\.file\s+(\d+) "[^"]*attention\.py"', ptx)
    charged = {int(line) for line in re.findall(rf"(?:\.loc|inlined_at)\s+{file} (\d+)", ptx)}
    written = {stmt.span.line for stmt in (kernel, *walk(kernel.body)) if stmt.span}
    assert len(charged) > 10 and charged - {0} <= written
