"""What `compile` and `jit` hand to the compiler, and when they do so again."""

from types import SimpleNamespace

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.language.harness import refused, table
from tests.reference.interpreter import interpret
from tilegen.compiler import pipeline
from tilegen.passes.options import Options

OFFSET = {"value": 0}


@pytest.fixture
def builds(monkeypatch):
    """Replaces the compiler by the interpreter, and lists what it was asked for."""
    requests = []

    def build(function, target, options, outputs):
        requests.append(SimpleNamespace(target=target.name, options=options, outputs=outputs))
        return lambda *arguments: interpret(function, *arguments)

    monkeypatch.setattr(pipeline, "build", build)
    monkeypatch.setenv("TILEGEN_TARGET", "sm_80")
    return requests


def scaled(A, B, factor: T.float32, bias=None, power=1):
    columns, step = T.const("columns step")
    rows = T.dynamic("rows")
    A: T.StridedTensor((rows, columns), (step, 1), A.dtype)
    B: T.Tensor((rows, columns), T.float32)
    bias: T.Tensor((columns,), T.float32)
    with T.Kernel(rows) as row:
        for j in T.Parallel(columns):
            shift = OFFSET["value"] if bias is None else bias[j]
            B[row, j] = A[row, j] ** power * factor + shift


def factory(n, dtype="float32"):
    @T.prim_func
    def main(A: T.Tensor((n,), dtype), value: T.int32, B: T.Tensor((n,), dtype)):
        with T.Kernel(1):
            T.fill(B, value)

    return main


def test_an_eager_kernel_recompiles_only_for_what_it_depends_on(builds, monkeypatch):
    kernel = tilegen.jit(scaled)

    def compiles(A, factor=2, bias=None, power=1):
        before, B = len(builds), np.zeros(A.shape, np.float32)
        kernel(A, B, factor, bias, power=power)
        shift = OFFSET["value"] if bias is None else bias
        np.testing.assert_array_equal(B, A**power * factor + shift)
        return len(builds) > before

    assert compiles(table(3, 8))
    assert not compiles(table(5, 8), factor=3)
    assert compiles(table(3, 4))
    assert compiles(table(3, 8)[:, :4])
    assert compiles(table(3, 8, dtype=np.float16))
    assert compiles(table(3, 8), bias=table(8))
    assert compiles(table(3, 8), power=2)
    assert not compiles(table(3, 8))
    monkeypatch.setitem(OFFSET, "value", 5)
    assert compiles(table(3, 8))
    monkeypatch.setenv("TILEGEN_TARGET", "sm_90a")
    assert compiles(table(3, 8)) and builds[-1].target == "sm_90a"


def test_a_factory_is_kept_by_its_arguments(builds):
    make = tilegen.jit(out_idx=[-1, 0], target={"kind": "cuda", "arch": "sm_89"})(factory)
    assert make(4) is make(n=4, dtype=T.float32) is not make(5)
    assert [(build.target, build.outputs) for build in builds] == [("sm_89", (2, 0))] * 2


def test_outputs_come_in_the_order_of_the_return(builds):
    @tilegen.jit
    def pair(n):
        first, second = T.empty(n), T.empty(n, 2, dtype=T.int32)
        with T.Kernel(1):
            T.clear(first)
        return second, first

    assert [param.name for param in pair.get_tir(3).params] == ["second", "first"]
    tilegen.compile(pair.get_tir(3))
    assert builds[0].outputs == (0, 1)


def test_pass_configs(builds):
    keys = tilegen.PassConfigKey
    configs = {keys.TL_ENABLE_FAST_MATH: True, "tl.disable_tma_lower": True, keys.ENABLE_TF32: 1}
    configs |= {keys.TL_DISABLE_WGMMA: True, keys.DISABLED_EMITTERS: ["tcgen05"]}
    configs |= {keys.TL_DISABLE_WARP_SPECIALIZED: False, keys.TL_DISABLE_SHUFFLE_ELECT: True}
    configs |= {keys.PERSISTENT: False, "tilegen.panel": 0, keys.SPLIT_K: 4, keys.OVERLAP: None}
    tilegen.compile(factory(4), pass_configs=configs, compile_flags=["-O3 -DX=1"])
    assert builds[0].options == Options(
        fast_math=True,
        tf32=True,
        tma=False,
        persistent=False,
        panel=0,
        split_k=4,
        disabled_emitters=("tcgen05", "wgmma"),
        nvrtc_flags=("-DX=1",),
    )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: tilegen.compile(factory(4), out_idx=3), "has 3 parameters"),
        (lambda: tilegen.compile(factory(4), out_idx=1), "`value` is a scalar"),
        (lambda: tilegen.compile(factory(4), out_idx=[2, -1]), "twice"),
        (lambda: tilegen.compile(factory(4), pass_configs={"tl.fast_math": 1}), "enable_fast_math"),
        (lambda: tilegen.compile(factory(4), pass_configs={"tilegen.cluster": 3}), "1 or 2"),
        (lambda: tilegen.compile(factory(4), pass_configs={"tilegen.split_k": True}), "a count"),
        (lambda: tilegen.compile(factory), "@T.prim_func"),
        (lambda: tilegen.jit(factory)(), "missing"),
        (lambda: tilegen.jit(scaled)(table(3), table(3, 8), 1), r"`A` has shape \(3,\)"),
        (lambda: tilegen.jit(scaled).compile(table(3, 8), colums=8), "colums"),
        (lambda: tilegen.jit(scaled).compile(columns=8, step=8), "dtype of `A`"),
    ],
)
def test_bad_calls(call, words, builds):
    with pytest.raises(tilegen.Error, match=words):
        call()
    assert not builds


def test_a_size_that_no_tensor_gives():
    with refused("`n`"):

        @T.prim_func
        def main(A: T.Tensor((4,))):
            with T.Kernel(1):
                A[0] = T.dynamic("n")  # here


def test_launches_repeat_in_python_and_share_only_global_memory():
    @T.prim_func
    def main(A: T.Tensor((4,))):
        scratch = T.alloc_global((4,), T.float32)
        for step in range(2):
            with T.Kernel(4) as (i,):
                scratch[i] = A[3 - i] + step
            with T.Kernel(1):
                T.copy(scratch, A)

    A = table(4)
    expected = A + 1
    interpret(main, A)
    np.testing.assert_array_equal(A, expected)
    with refused("tile", "T.alloc_global"):

        @T.prim_func
        def leaking(A: T.Tensor((4,))):
            with T.Kernel(1):
                tile = T.alloc_shared(4, T.float32)
            with T.Kernel(1):
                T.copy(tile, A)  # here


def test_an_equal_schedule_is_neither_traced_nor_compiled_again(builds, monkeypatch):
    @tilegen.jit
    def fill(schedule):
        @T.prim_func
        def main(X: T.Tensor((4,), "float32")):
            with T.Kernel(1):
                for k in T.Pipelined(4, schedule=schedule.moved("X", stage=1)):
                    X[k] = 0

        return main

    def made(depth, lines=()):
        return tilegen.Schedule([("X", "compute")], depths={"a": depth}, lines=lines)

    first = fill(made(2))
    assert fill(made(2, ["a.py:1", "a.py:2"])) is first
    assert fill(made(3)) is not first
    monkeypatch.setattr(fill, "_trace", None)
    assert fill(made(2)) is first and len(builds) == 2
