"""Past each stated limit the refusal is clear, and comes within a memory cap."""

import subprocess
import sys

import numpy as np
import pytest

import tilegen
import tilegen.language as T

SCRIPT = """\
import resource

resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
import tilegen
import tilegen.language as T


@T.macro
def descend(A, depth):
    if A[0] > depth:  # nesting
        descend(A, depth + 1)


def double(A, depth):
    if depth:
        double(A, depth - 1)
        double(A, depth - 1)
    else:
        A[0] += 1  # traced


def build(excess):
    @T.prim_func
    def kernel(A: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=128):
            if excess == "traced":
                double(A, 40)
            elif excess == "nesting":
                descend(A, 0)
            elif excess == "unrolled":
                for i in T.unroll(10**5):  # unrolled
                    for j in T.unroll(10**4):
                        A[T.get_thread_binding()] += i * j
            elif excess == "fragment":
                T.clear(T.alloc_fragment((2**16, 2**16), "float32"))  # fragment
            elif excess == "shared":
                T.clear(T.alloc_shared((2**16, 2**16), "float32"))  # shared
            elif excess == "local":
                T.alloc_local((2**30,), "float32")[0] = 1  # local

    return kernel


for excess in ("traced", "nesting", "unrolled", "fragment", "shared", "local"):
    try:
        tilegen.compile(build(excess))
    except tilegen.CompileError as error:
        print(excess, error.span.text.endswith(excess), error.message.splitlines()[0])
"""


def test_each_excess_is_refused_at_its_line_within_two_gigabytes(tmp_path):
    (script := tmp_path / "excess.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    limits = {"traced": 20000, "nesting": 160, "unrolled": 100000}
    limits |= {"fragment": 8192, "shared": 2**24, "local": 2**18}
    for line, (excess, limit) in zip(done.stdout.splitlines(), limits.items(), strict=True):
        assert line.startswith(f"{excess} True") and str(limit) in line


def test_too_much_cuda_or_ptx_is_refused():
    @T.prim_func
    def kernel(A: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=32):
            T.import_source("//" + "x" * 2**23)

    with pytest.raises(tilegen.CompileError, match="bytes of CUDA, and the limit is"):
        tilegen.compile(kernel)
    with pytest.raises(tilegen.ArgumentError, match="bytes, and the simulator's limit is"):
        tilegen.sim.run(tilegen.Launch(" " * (2**25 + 1), "kernel"))


@pytest.mark.parametrize("step", [0, 2])
def test_an_endless_loop_ends_in_the_simulator_with_its_line(step):
    @T.prim_func
    def kernel(A: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            while A[tx] != 1:  # endless
                A[tx] += step  # endless

    with pytest.raises(tilegen.KernelError, match=r"endless|deadlock") as caught:
        tilegen.compile(kernel).check(np.zeros(32, np.int32), step_limit=10_000)
    assert "# endless" in str(caught.value)
