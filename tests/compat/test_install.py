"""`tilegen.compat.install()`, and TileLang's names."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilegen
import tilegen.language as T

LIBRARY = """
import numpy as np
import tilelang
import tilelang.language as T
import tilelang.testing
from tilelang import tvm as bundled
from tilelang.autotuner.tuner import AutoTuner
from tilelang.carver.template import MatmulTemplate
from tilelang.jit.kernel import JITKernel
from tilelang.layout import Layout
from tilelang.utils.target import determine_target
from tvm import DataType, tirx
from tvm.ir import PrimExpr


def high_nibble(byte: PrimExpr) -> tirx.PrimExpr:
    signed = tirx.reinterpret("int8", tirx.const(0xF0, "uint8") & byte)
    return tirx.Select(signed < 0, tirx.Min(signed, -32), signed) >> 4


@tilelang.jit(out_idx=-1, target=determine_target(return_object=True))
def make(n):
    @T.prim_func
    def unpack(A: T.Tensor((n,), "uint8"), B: T.Tensor((n,), "int8")):
        with T.Kernel(tilelang.cdiv(n, 256)):
            for i in T.Parallel(n):
                B[i] = high_nibble(A[i])

    return unpack


a, kernel = np.arange(256, dtype=np.uint8), make(256)
high = a.view(np.int8) >> 4
assert (kernel(a) == np.where(high < 0, np.minimum(high, -2), high)).all()
assert isinstance(kernel, JITKernel) and kernel.out_idx == [1] and make(256) is kernel
assert DataType(T.int8).bits == bundled.DataType("int8").bits == 8
assert Layout((4,), lambda i: 3 - i)(1) == [2]
assert str(tirx.Var("x", "int32") + 1) == "x + 1", "outside a kernel, TVM is itself"
"""


def test_a_library_runs_unchanged_though_tilelang_is_installed(tmp_path):
    (tmp_path / "library.py").write_text(LIBRARY)
    (tmp_path / "tilelang").mkdir()
    (tmp_path / "tilelang" / "__init__.py").write_text("")
    script = """
import sys, pytest, tilegen, tilegen.compat
import tilelang
with pytest.raises(tilegen.Error, match="TileLang is already imported, from .*__init__.py"):
    tilegen.compat.install()
del sys.modules["tilelang"]
tilegen.compat.install()
tilegen.compat.install()
import library
assert library.T is tilegen.language and library.tilelang is tilegen
with pytest.raises(ModuleNotFoundError):
    import tilelang.no_such_module
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_a_refused_name_is_an_error_only_when_it_is_used():
    from tilegen.carver.template import MatmulTemplate

    assert (MatmulTemplate | None) and not isinstance(1, MatmulTemplate)
    with pytest.raises(tilegen.CompileError, match=r"MatmulTemplate[\s\S]*tilegen.autotune"):
        MatmulTemplate(M=1)
    with pytest.raises(tilegen.CompileError, match=r"test_install.py[\s\S]*T.tma_copy"):
        T.create_tma_descriptor()
    assert not hasattr(T, "no_such_name") and not hasattr(tilegen, "no_such_name")


def test_no_name_of_tilelangs_is_missing():
    folder = os.environ.get("TILELANG_PACKAGE")
    if not folder:
        pytest.skip("set TILELANG_PACKAGE to the folder of TileLang's Python package")
    command = [sys.executable, "-m", "benchmarks.tilelang_names", folder]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.endswith(" 0 missing\n"), done.stdout + done.stderr


def test_tvms_statements_and_cudas_arithmetic():
    @T.prim_func
    def kernel(X: T.Tensor((32,), "float32"), Y: T.Tensor((9, 32), "float32")):
        T.annotate_pass_configs({"tl.disable_tma_lower": True})
        with T.Kernel(1, threads=32):
            tx, tile = T.get_thread_binding(), T.alloc_shared(32, "bool")
            x, trips = X[tx], T.alloc_var("int32")
            with T.If(x > 1):
                with T.Then():
                    Y[0, tx] = 1
                with T.Else():
                    Y[0, tx] = 2
            while True:
                trips += 1
                if trips > tx:
                    T.loop_break()
            tile[tx] = tx == 5
            Y[1, tx], Y[2, tx] = trips, T.syncthreads_count(x > 1)
            Y[3, tx], Y[4, tx] = T.ieee_fdiv(x, 3.0, "rd"), T.ieee_fdiv(x, 3.0, "ru")
            Y[5, tx], Y[6, tx] = T.__ffs(tx), T.__exp(x)
            Y[7, tx] = T.any_of(tile) + 2 * T.all_of(tile) + 4 * T.any_of(tile[6:9])
            Y[8, tx] = T.clamp_symmetric(x - 1, 0.5) + T.ldexp(x, 2) + T.hypot(3.0, 4.0)

    x = np.linspace(0.1, 2, 32, dtype=np.float32)
    y = tilegen.compile(kernel, -1)(x)
    assert (y[0] == np.where(x > 1, 1, 2)).all() and (y[1] == np.arange(1, 33)).all()
    assert (y[2] == (x > 1).sum()).all() and (y[7] == 1).all()
    third = x.astype(np.float64) / 3
    assert ((y[3] <= third) & (third <= y[4]) & (y[4] <= np.nextafter(y[3], np.inf))).all()
    assert y[5].tolist() == [(n & -n).bit_length() for n in range(32)]
    np.testing.assert_allclose(y[6], np.exp(x), rtol=1e-6)
    np.testing.assert_allclose(y[8], np.clip(x - 1, -0.5, 0.5) + 4 * x + 5, rtol=1e-6)


def test_a_function_may_choose_its_own_options():
    @T.prim_func
    def kernel(X: T.Tensor((32,), "float32")):
        T.annotate_pass_configs({tilegen.PassConfigKey.TL_ENABLE_FAST_MATH: True})
        with T.Kernel(1, threads=32):
            X[T.get_thread_binding()] /= X[0]

    assert "div.approx" in tilegen.compile(kernel.with_attr("note", 1)).ptx


def test_layouts_are_built_from_layouts():
    atom = T.make_gemm_fragment_8x8()
    wide = atom.repeat([2, 1], repeat_on_thread=True).repeat([1, 2]).replicate(2)
    assert wide.get_input_shape() == [16, 16] and wide.get_thread_size() == 128
    assert wide.place(9, 11, 1) == [64 + 32 + 4 + 1, 2 + 1]
    assert T.Layout((2, 4), lambda i, j: (j, i)).expand(3).get_output_shape() == [3, 4, 2]


def test_a_tile_is_copied_to_another_block():
    @T.prim_func
    def kernel(A: T.Tensor((4, 32), "float16"), B: T.Tensor((4, 16), "float16")):
        with T.Kernel(2, threads=64, cluster_dims=2) as bx:
            ours, theirs = (T.alloc_shared((4, 32), "float16") for _ in range(2))
            landed = T.alloc_cluster_barrier(1)
            if bx == 0:
                T.copy(A, ours)
                T.copy_cluster(ours[:, 16:], theirs[:, :16], dst_block=1, remote_barrier=landed)
            else:
                T.mbarrier_wait_parity(landed, 0)
                T.copy(theirs[:, :16], B)

    a = np.arange(128, dtype=np.float16).reshape(4, 32)
    assert (tilegen.compile(kernel, -1, "sm_90a")(a) == a[:, 16:]).all()
