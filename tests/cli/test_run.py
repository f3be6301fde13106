"""`tilegen run`, on scripts that were written for TileLang."""

import os
import re
import xml.etree.ElementTree as ElementTree

import pytest

from tests.runtime.cuda.test_cuda import python

KERNEL = """\
import sys
import tilelang
import tilelang.language as T
from tilelang.profiler import do_bench


@tilelang.jit(out_idx=-1)
def make(n):
    @T.prim_func
    def gather(X: T.Tensor((n, 64), "float32"), Y: T.Tensor((n,), "float32")):
        with T.Kernel(n // 128) as bx:
            for i in T.Parallel(128):
                Y[bx * 128 + i] = X[bx * 128 + i, 0] * 2

    return gather
"""
WITH_NUMPY = """
if __name__ == "__main__":
    import numpy as np

    kernel = make(int(sys.argv[2]))
    x = np.arange(int(sys.argv[2]) * 64, dtype=np.float32).reshape(-1, 64)
    assert (kernel(x) == x[:, 0] * 2).all()
    once, twice = do_bench(lambda: kernel(x)), do_bench(lambda: [kernel(x), kernel(x)])
    print("times", once, twice, kernel.get_profiler().do_bench(input_tensors=[x]), do_bench(list))
    raise ValueError("the script's own")
"""
WITH_TORCH = """
import torch

x = torch.randn(256, 64, device="cuda")
torch.testing.assert_close(make(256)(x), x[:, 0] * 2)
"""


def tilegen(*words):
    return python(os.environ, "-m", "tilegen", *map(str, words), TILEGEN_BACKEND="sim")


def test_a_script_runs_and_its_kernel_is_profiled_even_if_it_then_fails(tmp_path):
    (script := tmp_path / "theirs.py").write_text(KERNEL + WITH_NUMPY)
    done = tilegen("run", "--target", "sm_80", "-o", tmp_path / "out", script, "--rows", 512)
    assert done.returncode == 1 and "theirs.py:25: error: ValueError" in done.stderr
    once, twice, alone, other = re.search(r"times (.*)", done.stdout)[1].split()
    printed = float(re.search(r"on A100 .* an estimate of ([\d.]+) us", done.stdout)[1])
    assert float(once) * 1e3 == pytest.approx(printed, rel=0.01)
    assert (float(twice), alone, other) == (2 * float(once), once, "nan")
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["gather.svg"]
    assert ElementTree.parse(tmp_path / "out/gather.svg").getroot().tag.endswith("svg")
    assert "no faults" in tilegen("check", f"{script}:make", "n=256").stdout


@pytest.mark.torch
def test_a_script_for_a_gpu_runs_without_one(tmp_path):
    pytest.importorskip("torch")
    (script := tmp_path / "theirs.py").write_text(KERNEL + WITH_TORCH)
    done = tilegen("run", "-o", tmp_path, script)
    assert done.returncode == 0 and (tmp_path / "gather.svg").exists(), done.stderr
