"""Every module of the first release still imports under its old path, with what it exported.

released_modules.txt lists them, each followed by its `__all__` and by the public classes that it
defined, since a pickle names those by their module. It leaves out the compiler's passes, which no
program can use.
"""

import importlib.util
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import tilegen
from tests.runtime import programs
from tilegen._moved import MOVED

LINES = Path(__file__).with_name("released_modules.txt").read_text().splitlines()
RELEASED = {module: names for module, *names in map(str.split, LINES)}
NEED_TORCH = {"tilegen.ops.pytorch", "tilegen.runtime.torch_guard", "tilegen.torch"}


def in_a_fresh_process(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("with_torch", [False, pytest.param(True, marks=pytest.mark.torch)])
def test_every_released_path_gives_the_one_copy_of_its_module(with_torch):
    if with_torch and not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    chosen = {path: names for path, names in RELEASED.items() if (path in NEED_TORCH) == with_torch}
    in_a_fresh_process(f"""
import importlib, importlib.util, sys, types
import tilegen.emitters, tilegen.language

for path, names in {chosen}.items():
    assert importlib.util.find_spec(path), path
    parent, _, child = path.rpartition(".")
    before = vars(importlib.import_module(parent)).get(child)
    module = importlib.import_module(path)
    # An old module must not take the place of a function of the same name.
    assert before is None or getattr(sys.modules[parent], child) is before, path
    assert sys.modules[module.__name__] is module, path
    assert set(names) <= set(getattr(module, "__all__", names)), path
    for name in names:
        getattr(module, name)

ours = {{module for name, module in sys.modules.items() if name.startswith("tilegen")}}
assert len({{module.__file__ for module in ours}}) == len(ours), "a file was loaded twice"
""")


def test_only_released_paths_are_kept():
    assert {f"tilegen.{old}" for old in MOVED} <= RELEASED.keys()
    assert importlib.util.find_spec("tilegen.carver.other") is None


@pytest.mark.parametrize(
    "statement",
    [
        "import tilegen.carver.arch.driver; found = tilegen.carver.arch.driver.get_num_sms",
        "import tilegen.carver.arch.driver as driver; found = driver.get_num_sms",
        "from tilegen.carver.arch import driver; found = driver.get_num_sms",
        "from tilegen.carver.arch.driver import get_num_sms as found",
        "from tilegen.contrib.nvcc import *; found = parse_compute_version",
        "import tilegen; found = tilegen.contrib.nvcc.parse_compute_version",
        "from tilegen import math; found = math.cdiv",
        "from tilegen.runtime import graphs; found = graphs.Graph",
    ],
)
def test_every_form_of_import_works_and_loads_no_tvm(statement):
    in_a_fresh_process(f"""
import sys
{statement}
assert getattr(sys.modules[found.__module__], found.__name__) is found
assert "tvm" not in sys.modules
""")


def test_pickles_that_name_old_paths_load():
    assert pickle.loads(b"ctilegen.profiler\nTensorSupplyType\n(I3\ntR.").name == "Normal"
    assert pickle.loads(b"ctilegen.runtime.images\nTexture\n.") is tilegen.Texture


def test_a_kernels_profiler_is_the_class_under_tilelangs_path():
    assert type(programs.axpy().get_profiler()) is tilegen.profiler.Profiler
