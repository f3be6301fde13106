"""Bad PTX and bad launches, plug-ins, progress, and what importing the simulator loads."""

import itertools
import random
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import tilegen
from tests.sim.harness import cuda, lanewise, module, ptx_of
from tilegen import ArgumentError, KernelError, Launch, sim
from tilegen.sim import scheduler


@pytest.mark.parametrize(
    ("ptx", "message"),
    [
        ("", "no .target"),
        ("__global__ void kernel() {}", "line 1: expected a directive"),
        (module("")[:-3], "no closing brace"),
        (module("mov.u32 %r1, 0;"), "line 6: .*%r1 is not a declared register"),
        (module(".reg .b64 a;\nadd.u32 a, a, a;"), "line 7: .*64 bits where 32"),
        (module(".reg .b32 a; add.u32 a, a;"), "takes 3 operands"),
        (module(f".reg .b32 a; ld.shared.b32 a, [a+{10**20}];"), "line 6: cannot read"),
        (module("bra nowhere;"), "nowhere is not a label"),
        (module("{" * 500 + "}" * 500), "nest over"),
        (module(".local .b8 big[99999999999];"), "bytes of local memory"),
        (module("").replace("kernel", "other"), "no kernel named 'kernel'"),
    ],
)
def test_malformed_ptx(ptx, message):
    with pytest.raises(ArgumentError, match=message):
        sim.run(Launch(ptx, "kernel"))


@pytest.mark.parametrize(
    "text",
    [
        "frobnicate.b32 a, a",
        "add.fast.u32 a, a, a",
        "mma.sp.sync a",
        "or.f32 a, a, a",
        "shr.f32 a, a, a",
    ],
)
def test_unknown_instructions_and_modifiers(text):
    with pytest.raises(KernelError, match=f"cannot run `{text}`"):
        sim.run(Launch(module(f".reg .b32 a; {text};"), "kernel"))


def test_damaged_ptx_never_escapes_as_another_exception():
    source = """__device__ int table[3] = {1, 2, 3};
    KERNEL(float* p) { __shared__ float s[32]; __shared__ u64 b;
      if (T == 0) init(&b, 32); s[T] = expf(p[T]); __syncthreads(); arrive(&b); wait(&b, 0);
      atomicAdd(p + 32 + table[T % 3], __shfl_xor_sync(~0, s[31 - T], 1)); }"""
    text = re.sub(r"//.*|\.loc.*|\.section(.|\n)*", "", ptx_of(source))
    tokens, chance = re.findall(r"[\w%$]+|\s+|.", text), random.Random(0)
    outcomes = set()
    for _ in range(300):
        damaged = tokens.copy()
        damaged[chance.randrange(len(tokens))] = chance.choice(["", chance.choice(tokens)])
        launch = Launch("".join(damaged), "kernel", block=(32, 1, 1), args=[np.zeros(64, "f4")])
        try:
            outcomes.add(type(sim.run(launch, step_limit=20_000)))
        except tilegen.Error as error:
            outcomes.add(type(error))
    assert outcomes == {sim.Report, ArgumentError, KernelError}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"args": []}, "takes 1 arguments, not 0"),
        ({"args": [3]}, "argument 0 is a int"),
        ({"args": [np.int32(3)]}, "has 4 bytes, but the parameter p has 8"),
        ({"block": (2048, 1, 1)}, "may have 1 to 1024"),
        ({"shared_bytes": 300_000}, "sm_100a has 232448"),
    ],
)
def test_bad_launches(options, message):
    with pytest.raises(ArgumentError, match=message):
        sim.run(Launch(module("", ".param .u64 p"), "kernel", **{"args": [None], **options}))


def test_an_empty_grid_does_nothing():
    assert sim.run(Launch(module("trap;"), "kernel", grid=(0, 1, 1))).instructions == 0


def test_errors_name_the_authors_file(tmp_path):
    author = tmp_path / "author.py"
    author.write_text("first\nC[i] = 1\n")
    ptx = ptx_of("KERNEL(int* p) {\n*p = 1; }")
    with pytest.raises(KernelError, match=r"author.py:2: stray(.|\n)*C\[i\] = 1"):
        sim.run(Launch(ptx, "kernel", args=[None], sources={"author.py": str(author)}))


def test_a_plug_in_adds_instructions():
    @sim.instruction("vabsdiff4.add")
    def sum_of_differences(warp):
        a, b = (warp.read(n, np.uint8).astype(int) for n in (1, 2))
        warp.write(0, (abs(a - b).sum(1) + warp.read(3)[:, 0]).astype(np.uint32))

    @sim.instruction("swap.global")
    def swap(warp):
        old = warp.load(1, np.uint16, 2)
        warp.store(1, warp.read(2)[: 32 if "b32" in warp.modifiers else 1])
        warp.write(0, old)

    a, b = np.random.default_rng(0).integers(0, 256, (2, 40, 4), "u1")
    total = lanewise(
        "vabsdiff4.u32.u32.u32.add d, a, b, 7", "u4", a.view("u4")[:, 0], b.view("u4")[:, 0]
    )
    np.testing.assert_array_equal(total, abs(a.astype(int) - b).sum(1) + 7)
    values = np.arange(40, dtype="u4")
    twice = "swap.global.b32 t, [at], a; swap.global.b32 d, [at], t"
    np.testing.assert_array_equal(lanewise(twice, "u4", values), values)
    with pytest.raises(KernelError, match=r"the plug-in .*swap raised"):
        lanewise("swap.global.b16 d, [at], a", "u4", values)


def test_a_long_run_shows_its_progress(monkeypatch, capsys):
    # Each look at the clock finds that as long again has passed.
    clock = SimpleNamespace(monotonic=(2.0**n for n in itertools.count(10)).__next__)
    monkeypatch.setattr(scheduler, "time", clock)
    cuda("KERNEL() {}", blocks=9000)
    assert re.search(r"of 9000 blocks .* s to go", capsys.readouterr().err)


def test_the_simulator_loads_no_compiler():
    code = "import sys, tilegen.sim; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    packages = {".".join(name.split(".")[:2]) for name in loaded.stdout.split()}
    assert {name for name in packages if name.startswith(("tilegen.", "tvm", "cuda"))} == {
        "tilegen._moved",
        "tilegen.dlpack",
        "tilegen.errors",
        "tilegen.launch",
        "tilegen.sim",
    }
