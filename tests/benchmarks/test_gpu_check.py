"""The harness behind `make gpu-check`, with no GPU."""

import os
import re
import subprocess
import textwrap

import numpy as np
import pytest

from benchmarks import gpu_gemm, gpu_pack, host
from tests.runtime.cuda.test_cuda import python
from tests.runtime.standin import ROOT

CHECK = ["-m", "benchmarks.gpu_check", "--no-timing"]


def test_it_says_when_there_is_no_gpu(standin_environment):
    for module in ("benchmarks.gpu_check", "benchmarks.gpu_gemm"):
        done = python(standin_environment, "-m", module, STANDIN_GPUS="")
        assert done.returncode == 2
        assert "needs a GPU, but cuInit failed with CUDA_ERROR_NO_DEVICE" in done.stdout


@pytest.mark.usefixtures("standin_environment")
def test_the_numeric_tests_pass_through_the_driver():
    done = python(os.environ, *CHECK, "--rehearse", "-n", "0", "tests/runtime/call/test_calls.py")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("gpu-check: tests passed\n")
    assert "skipped" not in done.stdout


def test_a_faulting_kernel_fails_the_check_but_not_the_next_test(standin_environment, tmp_path):
    (file := tmp_path / "test_fault.py").write_text(
        textwrap.dedent("""
            import numpy, pytest
            from tests.runtime import programs as p

            @pytest.mark.numeric
            @pytest.mark.parametrize("index", [9, 0])
            def test_put(index):
                y = p.TensorParameter("y", "int64", (1,), written=True)
                put = p.step("put", "y", (index, "int32"), (0, "int64"))
                p.kernel("f", [y], [put])(numpy.zeros(1, "i8"))
        """)
    )
    done = python(standin_environment, *CHECK, "-n", "1", str(file))
    assert done.returncode == 1
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in done.stdout
    assert "1 passed" in done.stdout
    assert "gpu-check: tests FAILED" in done.stdout


def test_one_h100_runs_older_kernels_binds_any_and_skips_the_rest(standin_environment, tmp_path):
    (file := tmp_path / "test_targets.py").write_text(
        textwrap.dedent("""
            import numpy, pytest
            from tests.runtime import programs, standin

            @pytest.mark.numeric
            @pytest.mark.parametrize("target", ["sm_100a", "sm_80", "sm_90a"])
            def test_on(target):
                kernel, x = programs.sixfold(target), numpy.ones(4, "f4")
                assert kernel.bind(x)
                print("bound", target)
                assert (kernel(x) == 6).all() and standin.driver.launches
                print("ran", target)
        """)
    )
    done = python(standin_environment, *CHECK, "-n", "0", "-s", str(file))
    steps = re.findall(r"(?:bound|ran) sm_\w+", done.stdout)
    assert steps == ["bound sm_90a", "ran sm_90a", "bound sm_100a", "bound sm_80", "ran sm_80"]
    assert "2 passed, 1 skipped" in done.stdout


def test_a_part_that_hangs_is_stopped(standin_environment):
    hang = ["-c", "import time; time.sleep(600)"]
    assert host.run(hang, standin_environment, 0.2).startswith("NOT FINISHED")


def test_the_gemm_is_checked_and_then_timed(standin_environment):
    script = """
import sys
from benchmarks import gpu_gemm
gpu_gemm.TILES[:] = [(64, 64, 32, 2, 128)]
sys.exit(gpu_gemm.main(["--sizes", "64", "--rounds", "1", "--milliseconds", "1"]))
"""
    done = python(standin_environment, "-c", script)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "0.2500 ms" in done.stdout
    assert "cuBLAS is not timed" in done.stdout or "of cuBLAS" in done.stdout


def test_a_wrong_gemm_gets_no_time(capsys):
    def factory(*sizes):
        return lambda a, b: a[:, 1:] @ b[1:]

    timers = gpu_gemm.contenders(128, gpu_gemm.TILES[:1], factory, None)
    timers["cuBLAS"], timers["half as fast"] = lambda **_: 0.001, lambda **_: 0.002
    assert not gpu_gemm.report(1000, timers, 2, 1)
    wrong, _, slower = capsys.readouterr().out.splitlines()
    assert wrong.endswith("WRONG RESULT")
    assert "1000.0 TFLOP/s" in slower and slower.endswith("50% of cuBLAS")


def test_rounding_to_float16_is_not_a_wrong_gemm():
    a, b = np.random.default_rng(0).standard_normal((2, 16, 8192)).astype(np.float16)
    exact = a.astype(np.float64) @ b.T.astype(np.float64)
    assert gpu_gemm.is_right(exact.astype(np.float16), exact, 8192)


def test_packing_keeps_only_what_is_used(tmp_path):
    for name in ("tvm/__init__.py", "tvm/lib/libtvm_compiler.so", "tvm/3rdparty/a.h"):
        (file := tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(name)
    gpu_pack.pack(tmp_path / "site", archive := tmp_path / "packed" / "a.tar.xz", {"preset": 0})
    host.unpack_tvm(archive, tmp_path / "out")
    found = sorted(path.read_text() for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert found == ["tvm/__init__.py", "tvm/lib/libtvm_compiler.so"]


@pytest.mark.parametrize("packed", [False, True])
def test_make_installs_nothing_when_tvm_comes_packed(tmp_path, packed):
    for name in ["pyproject.toml", *["packed/tvm.tar.xz"] * packed]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    command = ["make", "--dry-run", "-f", ROOT / "Makefile", "gpu-check"]
    plan = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert ("pip install" not in plan) == packed
    assert "benchmarks.gpu_check" in plan
