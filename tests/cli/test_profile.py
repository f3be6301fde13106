"""`tilegen profile`."""

import json
import re
import runpy
import sys
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import numpy as np
import pytest

import tilegen
from tests.runtime.cuda.test_cuda import python
from tilegen.cli import main
from tilegen.cli.cards import machine_of
from tilegen.cli.profile import random_inputs

GEMM = f"{Path(__file__).parents[2]}/examples/gemm.py:matmul"
KERNELS = """\
import tilegen.language as T

n = T.dynamic("n")


@T.prim_func
def ragged(X: T.Tensor((n, 32), "float32"), Rows: T.Tensor((1,), "int32"), Y: T.Tensor((32,))):
    with T.Kernel(1, threads=32):
        tx = T.get_thread_binding()
        total = T.alloc_var("float32", 0)
        for row in T.serial(Rows[0]):
            total = T.exp(total * X[row, tx])
        Y[tx] = total
"""


@pytest.fixture
def profile(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("TILEGEN_BACKEND", "sim")
    Path("mine.py").write_text(KERNELS)

    def run(words, *more, status=0):
        found, (out, err) = main(["profile", *more, *words.split()]), capsys.readouterr()
        assert found == status, out + err
        return err if status else out

    return run


def microseconds(text):
    number, unit = re.search(r"an estimate of ([\d.,]+) (\w+)", text).groups()
    return float(number.replace(",", "")) * {"us": 1, "ms": 1e3}[unit]


def test_a_gemm_is_compiled_for_the_card_and_drawn(profile):
    files = "-o a.svg -o a.json --svg picture --trace events"
    out = profile(f"M=2048 N=2048 K=2048 --gpu a100 --clock-mhz 1000 {files}", GEMM)
    assert "on A100 at 1000 MHz: an estimate of" in out and "measured nothing" in out
    # An A100 has 108 multiprocessors, each of which does 2048 operations in a cycle.
    assert 1 <= microseconds(out) / (2 * 2048**3 / (108 * 2048) / 1000) < 3
    assert re.search(r"gemm\.py:\d+ +T\.gemm\(a, b, total\) +\d+% .*HMMA", out)
    assert max(map(len, out.splitlines())) <= 110 and "left as zeros" not in out
    assert "tensor cores" in "".join(ElementTree.parse("a.svg").getroot().itertext())
    assert any(e["ph"] == "X" for e in json.loads(Path("a.json").read_text())["traceEvents"])
    for first, second in (("a.svg", "picture"), ("a.json", "events")):
        assert Path(first).read_text() == Path(second).read_text()


def test_lengths_that_were_left_as_zeros_are_named(profile):
    idle = profile("mine.py:ragged --size n=2000")
    np.save("rows.npy", np.array([2000], np.int32))
    busy = profile("mine.py:ragged --size n=2000 --input Rows=rows.npy")
    assert "left as zeros: Rows." in idle and "left as zeros" not in busy
    assert microseconds(busy) > 3 * microseconds(idle)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "--size NAME=VALUE"),
        ("--size n=many", "Give a number"),
        ("--size n=-1", "cannot make up argument X"),
        (f"--size n={2**50}", "X is too large"),
        ("--size n=4 -o a.png", "End the name in .svg"),
        ("--size n=4 --gpu V100", "Use one of A100"),
        ("--size n=4 --gpu A100 --target sm_90a", "A100"),
        ("--size n=4 --clock-mhz nan", "Give a positive number"),
        ("--size n=4 --input Cols=a.npy", "no input Cols"),
    ],
)
def test_bad_input_gets_a_short_error(profile, words, message):
    err = profile(f"mine.py:ragged {words}", status=1)
    assert message in err and len(err.splitlines()) <= 3


@pytest.mark.parametrize(
    ("name", "capability", "card"),
    [("H200 NVL", 90, "H200"), ("H800", 90, "H100"), ("GB200", 100, "B200"), ("A1000", 86, "A40")],
)
def test_a_gpu_gets_its_own_cards_model(name, capability, card):
    fields = {"capability": capability, "sms": 77, "__str__": lambda _: f"GPU 0 (NVIDIA {name})"}
    machine = machine_of(type("Gpu", (), fields)())
    assert (machine.name, machine.multiprocessors) == (card, 77)


def test_on_a_gpu_the_measured_time_stands_beside_the_estimate(standin_environment, tmp_path):
    (tmp_path / "mine.py").write_text(KERNELS)
    script = f"""
import functools
from tests.runtime.standin import driver
from tilegen.cli import main
from tilegen.runtime import profiler
profiler.do_bench = functools.partial(profiler.do_bench, cache_size=1)
words = ["profile", "{tmp_path}/mine.py:ragged", "--size", "n=64"]
main(words)
print("flushes", driver.calls["cuMemsetD8Async"] > 5)
launches = len(driver.launches)
main([*words, "--gpu", "H100"])
print("more launches", len(driver.launches) - launches)
"""
    done = python(standin_environment, "-c", script, STANDIN_GPUS="80")
    here, flushes, elsewhere = " ".join(done.stdout.split()).partition("flushes True")
    assert flushes and "on A100 at" in here, done.stdout + done.stderr
    assert "measured 250 us on GPU 0 (Stand-in, sm_80)" in here
    error = float(re.search(r"an error of (\S+)%", here)[1])
    assert error == pytest.approx(100 * (microseconds(here) / 250 - 1), abs=0.1)
    assert "on H100 at" in elsewhere and "measured nothing, because sm_90a does not" in elsewhere
    assert elsewhere.endswith("more launches 0")


def test_a_measurement_takes_random_data_but_no_random_lengths(tmp_path):
    (tmp_path / "mine.py").write_text(KERNELS)
    kernel = tilegen.compile(runpy.run_path(str(tmp_path / "mine.py"))["ragged"])
    x, rows, _ = random_inputs(kernel, {"n": 64})
    assert 0.9 < x.std() < 1.1 and not rows.any()
