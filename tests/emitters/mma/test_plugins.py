"""Emitters as plug-ins: registering, choosing, caching, checking and blaming them."""

import ast
import importlib
import inspect
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import assert_equal, blank, exact, integers, refused, run
from tilegen import emitters
from tilegen.emitters import Declined, InRegisters, InShared
from tilegen.layout import Layout
from tilegen.testing import check_emitter

ROOT = Path(__file__).parents[3]
BUILT_IN = {name: emitters.emitters()[name] for name in ("tcgen05", "wgmma", "mma.sync", "fma")}
HALF = [("float16", "float16", "float32")]


class Cheap:
    """mma.sync under another name, which issues everything `repeats` times."""

    name = "cheap"

    def __init__(self, cost=0.0, repeats=1, change=None):
        self.cost, self.repeats, self.change = cost, repeats, change

    def plan(self, gemm, target):
        plan = BUILT_IN["mma.sync"].plan(gemm, target)
        if isinstance(plan, Declined):
            return plan
        return self.change(plan) if self.change else replace(plan, cost=self.cost)

    def emit(self, plan, operands, out):
        for _ in range(self.repeats):
            BUILT_IN["mma.sync"].emit(plan, operands, out)


@pytest.fixture(autouse=True)
def _no_plug_in_outlives_its_test(monkeypatch):
    monkeypatch.setenv("TILEGEN_TARGET", "sm_80")
    yield
    emitters.unregister("cheap")


def square(emitter=None):
    @T.prim_func
    def main(A: T.Tensor((32, 32), "float16"), C: T.Tensor((32, 32), "float32")):
        with T.Kernel(1):
            a, c = T.alloc_shared((32, 32), "float16"), T.alloc_fragment((32, 32), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True, emitter=emitter)  # refused
            T.copy(c, C)

    return main


def assert_multiplies(function, times, **options):
    a = integers((32, 32))
    kernel = run(function, a, c := blank((32, 32)), **options)
    assert_equal(c, times * exact(a) @ exact(a))
    return kernel


def test_the_cheapest_plan_wins_and_no_cached_kernel_outlives_a_change():
    assert "by mma.sync" in assert_multiplies(square(), 1).explain()

    @emitters.register
    class Twice(Cheap):
        def __init__(self):
            super().__init__(repeats=2)

    assert "by cheap" in assert_multiplies(square(), 2).explain()
    emitters.register(instance := Cheap(repeats=3))
    assert_multiplies(square(), 3)
    instance.repeats = 4
    assert_multiplies(square(), 4)
    assert_multiplies(square(), 1, pass_configs={"tilegen.disabled_emitters": ["cheap"]})


def test_a_jit_function_sees_a_new_plug_in():
    make = tilegen.jit(lambda: square())
    assert "by mma.sync" in make().explain()
    emitters.register(Cheap)
    assert "by cheap" in make().explain()


def test_editing_a_plug_in_changes_the_key(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for times in (2, 3):
        (tmp_path / "edited.py").write_text(
            "from tilegen.emitters import emitters\n"
            "class Edited:\n"
            "    name, inner = 'cheap', emitters()['mma.sync']\n"
            "    plan = inner.plan\n"
            "    def emit(self, *arguments):\n"
            f"        for _ in range({times}): self.inner.emit(*arguments)\n"
        )
        emitters.register(importlib.import_module("edited").Edited)
        assert_multiplies(square("cheap"), times)
        del sys.modules["edited"]


def test_a_dearer_plan_runs_only_when_forced():
    emitters.register(Cheap(cost=1e9, repeats=2))
    assert_multiplies(square(), 1)
    assert_multiplies(square("cheap"), 2)
    with refused("no emitter 'cheep'", "cheap"):
        tilegen.compile(square("cheep"))


ONE_WARP = Layout([[(32, 1, "lane")], [(32, 1, "reg")]])


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda plan: 1 / 0, ("failed in plan()", "ZeroDivisionError")),
        (lambda plan: replace(plan, cost=0, detail=None), ("failed in emit()", "TypeError")),
        (lambda plan: None, ("bad plan", "None is neither")),
        (lambda plan: replace(plan, k=16), ("bad plan", "k = 16")),
        (lambda plan: replace(plan, cost=float("nan")), ("bad plan", "cost = nan")),
        (lambda plan: replace(plan, completion="barrier"), ("bad plan", "InTensorMemory")),
        (lambda plan: replace(plan, a="shared"), ("bad plan", "not a placement")),
        (lambda plan: replace(plan, b=InShared("half", True)), ("bad plan", "'half'")),
        (lambda plan: replace(plan, c=InRegisters("float32", ONE_WARP)), ("bad plan", "4 warps")),
        (lambda plan: replace(plan, scale_a=plan.c), ("bad plan", "scales")),
    ],
)
def test_a_faulty_plug_in_is_named(change, words):
    emitters.register(Cheap(change=change))
    with refused("the emitter cheap", "Cheap", *words):
        tilegen.compile(square())


def test_a_plug_in_gives_its_reason_with_the_others():
    emitters.register(Cheap(change=lambda plan: Declined("not on a Tuesday")))
    with refused("cheap       not on a Tuesday", "mma.sync    could run it"):
        tilegen.compile(square("cheap"))


@pytest.mark.parametrize("bad, words", [(object, "not an MMA"), (BUILT_IN["fma"], "is taken")])
def test_what_cannot_be_registered(bad, words):
    with pytest.raises(tilegen.CompileError, match=words):
        emitters.register(bad)


@pytest.mark.parametrize(
    "name, target, shape, dtypes",
    [
        ("tcgen05", "sm_100a", (128, 32, 32), ("bfloat16", "bfloat16", "float32")),
        ("tcgen05.ws", "sm_103a", (32, 64, 32), ("float8_e4m3fn", "float8_e5m2", "float32")),
        ("wgmma", "sm_90a", (64, 24, 24), ("float32", "float32", "float32")),
        ("mma.sync", "sm_120a", (48, 24, 40), ("int8", "uint8", "int32")),
        ("fma", "sm_80", (20, 12, 6), ("float64", "float64", "float64")),
    ],
)
def test_the_built_in_emitters_pass_the_check(name, target, shape, dtypes):
    assert len(check_emitter(name, target, shapes=[shape], dtypes=[dtypes])) == 4


def test_the_check_fails_a_wrong_emitter_and_an_idle_one():
    with pytest.raises(AssertionError, match="Mismatched") as caught:
        check_emitter(Cheap(repeats=2), shapes=[(32, 32, 16)], dtypes=HALF)
    assert "cheap was checked with 32 x 32 x 16, float16" in caught.value.__notes__[0]
    with pytest.raises(AssertionError, match=r"(?s)declined every case.*needs sm_90a"):
        check_emitter("wgmma", shapes=[(64, 32, 16)], dtypes=HALF)
    assert "cheap" not in emitters.emitters()


@pytest.mark.parametrize("name", emitters.emitters())
def test_built_in_emitters_use_only_documented_public_names(name):
    """import-linter holds them to `tilegen.emitters`, whose modules have other names too."""
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    for node in ast.walk(
        ast.parse(inspect.getsource(inspect.getmodule(emitters.emitters()[name])))
    ):
        used = []
        if isinstance(node, ast.ImportFrom) and node.module == "tilegen.emitters":
            used = [(emitters, alias.name) for alias in node.names]
        elif isinstance(node, ast.Attribute):
            assert not is_anothers_secret(node)
            if (owner := ast.unparse(node.value)) in ("fragments", "hardware", "tensor_memory"):
                used = [(getattr(emitters, owner), node.attr)]
        for home, word in used:
            assert word in home.__all__
            assert re.search(rf"`[^`\n]*\b{word}\b", manual), word


def is_anothers_secret(node):
    return node.attr.startswith("_") and ast.unparse(node.value) != "self"


USE_THE_PACKAGE = """
import sys
import tilegen
from tests.emitters.mma.test_plugins import HALF, assert_multiplies, square
from tilegen.testing import check_emitter

assert "m8n8k4" in assert_multiplies(square("quad"), 1).ptx
assert "m8n8k4" not in assert_multiplies(square(), 1).ptx
print(len(check_emitter("quad", shapes=[(48, 24, 10)], dtypes=HALF)), sys.modules["quad_mma"])
"""


def python(*arguments, path):
    environment = os.environ | {"PYTHONPATH": str(path), "TILEGEN_TARGET": "sm_80"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)


def test_the_example_package_installs_and_computes(tmp_path):
    source, site = shutil.copytree(ROOT / "examples/plugin", tmp_path / "source"), tmp_path / "site"
    offline = "--no-deps", "--no-index", "--no-build-isolation"
    installed = python("-m", "pip", "install", *offline, "--target", site, source, path=site)
    assert installed.returncode == 0, installed.stderr
    used = python("-c", USE_THE_PACKAGE, path=site)
    assert used.stdout.startswith("4 ") and str(site) in used.stdout, used.stderr

    (site / "quad_mma.py").write_text("import no_such_module")
    broken = python("-c", "import tilegen.emitters as e; e.emitters()", path=site)
    assert "CompileError: the emitter plug-in quad (quad_mma:QuadMma) failed" in broken.stderr
