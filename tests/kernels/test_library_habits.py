"""What production libraries write because TileLang happens to take it."""

import contextlib
import runpy
import sys

import numpy as np
import pytest
from tvm import ir, tirx

import tilegen
import tilegen.language as T
from tests.kernels.harness import assert_equal, blank, integers, on, refused, run, sass
from tilegen.compat import statement_walks


def test_a_narrow_shift_keeps_its_bits_when_it_is_widened():
    @T.prim_func
    def kernel(X: T.Tensor((32,), "uint8"), Y: T.Tensor((5, 32), "uint32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                Y[0, i] = T.cast(X[i] << 4, "uint32")
                Y[1, i] = T.uint32(1) | (X[i] << 7 | X[31 - i])
                Y[2, i] = T.uint8(X[i] << 4)
                named = X[i] << 4
                Y[3, i] = named
                Y[4, i] = X[i] << 4 >> 4

    x, y = integers(32, "uint8", 0, 255), blank((5, 32), "uint32")
    run(kernel, x, y)
    wide = x.astype(np.uint32)
    assert_equal(y, [wide << 4, 1 | wide << 7 | wide[::-1], x << 4, x << 4, x & 15])


@pytest.mark.parametrize("is_laid_out", [False, True])
def test_each_thread_reads_what_its_own_cp_async_brought(is_laid_out):
    """With no barrier, it matters who copies what: by the given layout, or in turns."""
    layout = T.Fragment((2, 512), lambda i, j: (i * 32 + j // 4 % 32, j % 4 + j // 128 * 4))

    @T.prim_func
    def kernel(X: T.Tensor((2, 512), "float16"), Y: T.Tensor((2, 512), "float16")):
        with T.Kernel(1, threads=64):
            tx, tile = T.get_thread_binding(), T.alloc_shared((2, 512), "float16")
            T.async_copy(X, tile, loop_layout=layout if is_laid_out else None)
            T.ptx_wait_group(0)
            for n, v in T.grid(4, 4) if is_laid_out else T.grid(2, 8):
                i, j = (tx // 32, n * 128 + tx % 32 * 4 + v) if is_laid_out else (n, tx * 8 + v)
                Y[i, j] = tile[i, j]

    x, y = integers((2, 512)), blank((2, 512), "float16")
    code = sass(run(kernel, x, y, pass_configs={"tl.disable_thread_storage_sync": True}))
    assert_equal(y, x)
    assert "LDGSTS" in code and "BAR.SYNC" not in code


@on("sm_90a")
def test_a_numbered_barrier_of_the_whole_block_lets_tiles_share_memory():
    rows = 160  # Two tiles of 160 KiB.

    @T.prim_func
    def kernel(X: T.Tensor((rows, 256), "float32"), Y: T.Tensor((2, 256), "float32")):
        with T.Kernel(1, threads=256):
            for n in [0, 1]:
                tile = T.alloc_shared((rows, 256), "float32")
                T.copy(X, tile)
                T.sync_threads(3, 256)
                for j in T.Parallel(256):
                    Y[n, j] = tile[rows - 1 - n, 255 - j]

    x, y = integers((rows, 256), "float32"), blank((2, 256))
    run(kernel, x, y)
    assert_equal(y, x[:-3:-1, ::-1])


def test_sums_that_were_never_cleared_start_from_zero():
    @T.prim_func
    def kernel(X: T.Tensor((3, 16, 16), "float16"), Y: T.Tensor((2, 16, 16), "float32")):
        with T.Kernel(1, threads=32):
            tile, own = T.alloc_shared((16, 16), "float16"), T.alloc_local((2, 4), "float32")
            total = T.alloc_fragment((16, 16), "float32")
            tx = T.get_thread_binding()
            T.annotate_layout({own: T.Fragment(own.shape, forward_thread_fn=lambda i, j: i)})
            for k in T.serial(3):
                T.copy(X[k, :, :], tile)
                for i, j in T.Parallel(16, 16):
                    total[i, j] += tile[i, j]
                for a, b in T.grid(2, 4):
                    own[a, b] += tile[tx // 2, tx % 2 * 8 + a * 4 + b]
            T.copy(total, Y[0, :, :])
            for a, b in T.grid(2, 4):
                Y[1, tx // 2, tx % 2 * 8 + a * 4 + b] = own[a, b]

    x, y = integers((3, 16, 16)), blank((2, 16, 16))
    run(kernel, x, y)
    assert_equal(y, [x.sum(0), x.sum(0)])


def test_a_tile_of_one_element_pairs_with_a_run_time_slice():
    n = T.dynamic("n")

    @T.prim_func
    def kernel(X: T.Tensor((n,), "int32"), Y: T.Tensor((n,), "int32")):
        with T.Kernel(1, threads=32):
            one = T.alloc_fragment((1,), "int32")
            T.copy(X[1:], one)
            T.copy(one, Y[1:])

    for size in (1, 2):
        x, y = np.arange(5, 5 + size, dtype=np.int32), np.zeros(size, np.int32)
        run(kernel, x, y)
        assert_equal(y, [0, 6][:size])


def test_tilelang_s_headers_are_not_needed():
    @T.prim_func
    def kernel(Y: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=32, prelude="TL_DEVICE int seven() { return 7; }"):
            Y[0] = T.call_extern("int32", "seven")

    flags = {"tl.device_compile_flags": ["-include", "tl_templates/cuda/gemm.h"]}
    run(kernel, y := blank(1, "int32"), pass_configs=flags)
    assert_equal(y, [7])


def test_a_scalar_may_take_the_name_of_a_tensor_within_a_loop():
    @T.prim_func
    def kernel(scale: T.Tensor((2,), "float32"), Y: T.Tensor((2,), "float32")):
        with T.Kernel(1, threads=32):
            for k in T.serial(2):
                old = scale[k]
                for _ in T.Parallel(1):
                    scale = old * 2
                    Y[k] = scale

    run(kernel, np.float32([3, 4]), y := blank(2))
    assert_equal(y, [6, 8])


_SHADOWING = """
from {package} import language as T

@T.prim_func
def kernel(X: T.Tensor((3,), "int32"), Y: T.Tensor((3,), "int32")):
    with T.Kernel(1, threads=32):
        base = X[0]
        for k in T.serial(3):
            base = base + X[k]
            Y[k] = base
"""


_OVERLONG = """
from {package} import language as T

@T.prim_func
def kernel(X: T.Tensor((64, 8), "float32")):
    with T.Kernel(1, threads=128):
        tile = T.alloc_fragment((64, 8), "float32")
        T.copy(X, tile)
        for i, j in T.Parallel(64, 64):
            tile[i, j] *= i
        T.copy(tile, X)
"""


@pytest.fixture
def kernel_for(monkeypatch, tmp_path):
    def traced(package, source):
        (path := tmp_path / f"for_{package}.py").write_text(source.format(package=package))
        return runpy.run_path(str(path))["kernel"]

    monkeypatch.setitem(sys.modules, "tilelang", tilegen)
    return traced


def test_a_loop_shadows_a_name_only_in_a_file_for_tilelang(kernel_for, caplog):
    with pytest.raises(tilegen.CompileError, match="next trip"):
        kernel_for("tilegen", _SHADOWING)
    run(kernel_for("tilelang", _SHADOWING), np.int32([1, 10, 100]), y := blank(3, "int32"))
    assert_equal(y, [2, 11, 101])
    assert "new `base`" in caplog.text


def test_a_loop_ends_with_its_fragment_only_in_a_file_for_tilelang(kernel_for, caplog):
    with pytest.raises(tilegen.CompileError, match="out of range"):
        tilegen.compile(kernel_for("tilegen", _OVERLONG))
    x = integers((64, 8), "float32")
    run(kernel_for("tilelang", _OVERLONG), y := x.copy())
    assert_equal(y, x * np.arange(64)[:, None])
    assert "ends with its fragments" in caplog.text


_HIGH_BARRIERS = """
import {package}
import tilegen.language as T


@T.prim_func
def kernel(X: T.Tensor((128,), "int32")):
    with T.Kernel(1):
        tx, tile = T.get_thread_binding(), T.alloc_shared(128, "int32")
        tile[tx] = X[tx]
        if tx < 64:
            T.sync_threads(100, 64)
            X[tx] = tile[tx ^ 32]
        else:
            T.sync_threads(116, 64)
            X[tx] = -tile[tx ^ 32]
"""


def test_a_barrier_past_the_last_is_a_name_only_in_a_file_for_tilelang(kernel_for):
    with pytest.raises(tilegen.CompileError, match="no barrier 100"):
        kernel_for("tilegen", _HIGH_BARRIERS)
    x, options = np.arange(128, dtype="int32"), {"tl.disable_thread_storage_sync": True}
    run(kernel_for("tilelang", _HIGH_BARRIERS), y := x.copy(), pass_configs=options)
    assert_equal(y, (x ^ 32) * np.where(x < 64, 1, -1))


_GROUPS, _COUNTS = [0], [0]


@contextlib.contextmanager
def _group(number):
    _GROUPS.append(number)
    yield
    _GROUPS.pop()


def _current():
    return _GROUPS[-1]


def _count():
    _COUNTS[0] += 1
    return _COUNTS[0]


def test_what_a_with_block_undoes_is_no_change():
    def make(read):
        @T.prim_func
        def kernel(Y: T.Tensor((2,), "int32")):
            with T.Kernel(2, threads=32) as block:
                if block == 0:
                    with _group(5):
                        Y[0] = read()  # refused
                else:
                    with _group(7):
                        Y[1] = read()

        return kernel

    run(make(_current), y := blank(2, "int32"))
    assert_equal(y, [5, 7])
    with refused("Python object is changed"):
        make(_count)


def test_markers_are_stripped_and_no_other_rewrite_is_lost():
    @T.prim_func
    def kernel(Y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                T.call_extern("handle", "no_such_marker", i)
                if i < 40:
                    Y[i] = i * 3  # refused

    def without_markers(node):
        is_call = isinstance(node, tirx.Evaluate) and isinstance(node.value, ir.Call)
        return (
            tirx.Evaluate(0) if is_call and node.value.args[0].value == "no_such_marker" else node
        )

    body = statement_walks.ir_transform(kernel.body, None, without_markers)
    run(statement_walks.EitherFunction(kernel.params, body), y := blank(32, "int32"))
    assert_equal(y, np.arange(32) * 3)
    for kind in (tirx.BufferStore, tirx.Mul):
        with refused(kind.__name__):
            statement_walks.ir_transform(
                kernel.body, None, lambda n, kind=kind: tirx.Evaluate(0) if type(n) is kind else n
            )
