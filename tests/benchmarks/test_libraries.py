"""`benchmarks.libraries`, on a library of our own that is written as if for a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.libraries.sample import cut_constants, shrunk

KERNELS = """
import tilelang
import tilelang.language as T


@tilelang.jit(pass_configs={"tl.disable_thread_storage_sync": True})
def doubling(n, fault=None):
    @T.prim_func
    def main(X: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, 64), threads=64) as b:
            t, tile = T.get_thread_binding(), T.alloc_shared((64,), "float32")
            tile[t] = X[b * 64 + t]
            if fault != "race":
                T.sync_threads()
            X[b * 64 + 63 - t] = tile[63 - t] * (n / T.int32(2) if fault == "refused" else 2)

    return main


@tilelang.jit
def seven():
    Y = T.empty((1,), "int32")
    with T.Kernel(1):
        Y[0] = 7
    return Y
"""
TESTS = """
import pytest
import torch
from doubler import doubling, seven


class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        assert x.is_cuda and x.device.type == "cuda"
        doubling(len(x))(y := x.clone())
        return y

    @staticmethod
    def backward(context, gradient):
        return Double.apply(torch.empty(len(gradient), device="cuda").copy_(gradient))


@pytest.mark.parametrize("n_total", [1 << 26])
def test_right(n_total, tmp_path):
    assert torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    host = torch.randn(n_total // 256)
    x = host.cuda().requires_grad_()
    Double.apply(x).backward(torch.ones_like(x))
    assert (x.grad == 2).all() and not host.is_cuda
    doubling(len(host))(moved := host.to("cuda:0"))
    torch.testing.assert_close(moved.cpu(), host * 2)
    assert seven().is_cuda and seven().item() == 7


@pytest.mark.parametrize("fault", ["wrong", "race", "refused"])
def test_faults(fault):
    doubling(64, fault)(x := torch.ones(64, device="cuda"))
    assert (x == 3).all()


def test_slow():
    while True:
        pass


def test_graph():
    getattr(torch.cuda, "CUDA" + "Graph")()


def test_nothing():
    assert torch.Generator("cuda").manual_seed(1)
"""


def test_sizes_shrink_in_order_and_stay_ragged():
    assert shrunk({"m": 100, "n": 300}) == {"m": 100, "n": 300}
    given = {"batch": 32, "params": {"num_tokens": 4001, "hidden": 256, "block": 1}, "seed": 9999}
    small = {"batch": 2, "params": {"num_tokens": 161, "hidden": 256, "block": 1}, "seed": 9999}
    assert shrunk(given) == small


def _tokens():
    return [4001, 8192]


def test_sizes_in_a_tests_code_and_its_helpers_are_cut():
    def case():
        return _tokens(), 8001, 128

    cut_constants(case)
    assert case() == ([33, 64], 1, 128)


@pytest.mark.torch
def test_each_outcome_is_told_apart(tmp_path):
    if pytest.importorskip("torch").cuda.is_available():
        pytest.skip("a card does not look for races")
    library = tmp_path / "tiny"
    (library / "tests").mkdir(parents=True)
    (library / "doubler.py").write_text(KERNELS)
    (library / "tests" / "test_doubler.py").write_text(TESTS)
    before = sorted(library.rglob("*"))
    command = [sys.executable, "-m", "benchmarks.libraries", library, "--least=9", "--seconds=3"]
    done = subprocess.run(
        [*command, "--journal", tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TILEGEN_TARGET": "sm_90a"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "| tiny | 1 | 1 | 1 | 1 | 0 | 1 | 1 | 1 |" in done.stdout, done
    entries = map(json.loads, (tmp_path / "tiny.jsonl").read_text().splitlines())
    assert {entry["case"].partition("::")[2]: entry["result"]["outcome"] for entry in entries} == {
        "test_right[67108864]": "right",
        "test_faults[wrong]": "wrong",
        "test_faults[race]": "finding",
        "test_faults[refused]": "refused",
        "test_slow": "too slow",
        "test_graph": "needs more",
        "test_nothing": "no kernel",
    }
    assert sorted(library.rglob("*")) == before
