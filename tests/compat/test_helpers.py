"""The host-side helpers that programs written for TileLang import."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tilegen import tvm
from tilegen.carver.arch import driver
from tilegen.compiler import cache
from tilegen.contrib import nvcc
from tilegen.language.fp8 import determine_fp8_type


def test_arithmetic():
    assert [tilegen.next_power_of_2(x) for x in (0, 1, 2, 3, 64, 65)] == [1, 1, 2, 4, 64, 128]
    assert [tilegen.cdiv(x, 4) for x in (0, 1, 4, 5)] == [0, 1, 1, 2]
    assert T.ceildiv(9, 4) == 3


def test_types():
    assert determine_fp8_type() == T.float8_e4m3fn == "float8_e4m3fn"
    assert tilegen.DataType(T.float4_e2m1fn).bits == 4
    assert T.dtype(T.bfloat16.as_numpy()) == "bfloat16"


def test_unpacking_written_with_tvms_names():
    tirx = tvm.tirx

    @T.prim_func
    def kernel(A: T.Tensor((256,), "uint8"), B: T.Tensor((256, 2), "int8")):
        with T.Kernel(1):
            for i, j in T.Parallel(256, 2):
                code = A[i] >> j.astype("uint8") * tirx.const(4, "uint8")
                high = (code & tirx.IntImm("uint8", 15)) << tirx.const(4, "uint8")
                B[i, j] = tirx.reinterpret("int8", high) >> tirx.const(4, "int8")

    a = np.arange(256, dtype=np.uint8)
    assert (
        tilegen.compile(kernel, -1)(a) == (np.c_[a % 16, a // 16].astype(int) + 8) % 16 - 8
    ).all()
    assert tirx.PrimExpr is T.PrimExpr and tvm.DataType("int8").bits == 8
    assert tvm.testing.requires_package("no_such_package").args[0]


def test_the_simulated_machine(monkeypatch):
    monkeypatch.setenv("TILEGEN_BACKEND", "sim")
    monkeypatch.setenv("TILEGEN_SIM_SMS", "6")
    monkeypatch.setenv("TILEGEN_TARGET", "sm_103a")
    assert driver.get_num_sms() == 6
    assert nvcc.parse_compute_version(nvcc.get_target_compute_version()) == (10, 3)
    skips = [tilegen.testing.requires_cuda_compute_version_ge(major).args[0] for major in (9, 12)]
    assert skips == [False, True]


def test_switches(monkeypatch):
    monkeypatch.setenv("TILEGEN_DISABLE_CACHE", "0")
    tilegen.disable_cache()
    assert cache.directory() is None
    tilegen.enable_cache()
    assert cache.directory() is not None
    with pytest.raises(tilegen.ArgumentError, match="loud"):
        tilegen.set_log_level("loud")
