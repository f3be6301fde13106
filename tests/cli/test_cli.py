"""The `tilegen` command."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilegen
from tilegen.cli import main

GEMM = [f"{Path(__file__).parents[2]}/examples/gemm.py:matmul", "M=128", "N=128", "K=128"]
KERNELS = """\
import tilegen.language as T

n = T.dynamic("n")


@T.prim_func
def scatter(To: T.Tensor((n,), "int32"), Out: T.Tensor((32,), "int32")):
    with T.Kernel(1, threads=32):
        tx = T.get_thread_binding()
        Out[To[tx]] = tx


def mismatched(k):
    @T.prim_func
    def product(A: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((k, 64), "float16")
            T.gemm(a, b, T.alloc_fragment((64, 64), "float32"))

    return product


def broken():
    return 1 / 0


@T.prim_func
def early(Out: T.Tensor((32,), "int32")):
    with T.Kernel(1, threads=32):
        T.clear(Out)
        T.pdl_sync()
"""


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(KERNELS)
    Path("unclosed.py").write_text("x = (1,\n")

    def run(*words, status=0):
        found, (out, err) = main(words), capsys.readouterr()
        assert found == status, out + err
        return err if status and err else out

    return run


def test_explain_follows_the_target(cli):
    assert "mma.sync" in cli("explain", *GEMM, "--target", "sm_80")
    assert "wgmma" in cli("explain", GEMM[0], "--target", "sm_90a", *GEMM[1:])


def test_compile_writes_every_stage(cli):
    signs = {"ir": "gemm.py:", "tir": "threadIdx.x", "cuda": "__global__", "sass": "HMMA"}
    for stage, sign in signs.items():
        assert sign in cli("compile", *GEMM, "--target", "sm_80", "--to", stage)
    for name in ("gemm.ptx", "gemm.tgk"):
        assert cli("compile", *GEMM, "--target", "sm_80", "-o", name) == ""
    saved, a = tilegen.load("gemm.tgk"), np.ones((128, 128), np.float16)
    assert saved.ptx.strip() == Path("gemm.ptx").read_text().strip()
    assert (saved(a, a) == 128).all()


def test_check_counts_work_by_line(cli):
    out = cli("check", *GEMM, "--target", "sm_80", "--strict")
    assert f"{2 * 128**3:,}" in out and "no faults; warnings: 0" in out


def test_check_finds_a_race_that_depends_on_the_input(cli):
    np.save("distinct.npy", np.arange(32, dtype=np.int32))
    assert "no faults" in cli(
        "check", "mine.py:scatter", "--size", "n=32", "--input=To=distinct.npy"
    )
    lines = cli("check", "mine.py:scatter", "--size", "n=32", status=1).splitlines()
    assert lines[0].startswith("mine.py:10: error: race on element")
    assert lines[1:3] == ["    Out[To[tx]] = tx", "    " + "^" * 16]


def test_warnings_fail_only_a_strict_check(cli):
    words = "check", "mine.py:early", "--target", "sm_90a"
    assert "warning: mine.py:30" in cli(*words)
    cli(*words, "--strict", status=1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("explain mine.py:mismatched k=16", "mine.py:18: error:"),
        ("explain mine.py:mismatched", "missing a required argument: 'k'"),
        ("explain mine.py:mismatched k", "Write NAME=VALUE"),
        ("explain mine.py:broken", "mine.py:24: error: ZeroDivisionError"),
        ("explain mine.py:n", "not a kernel function"),
        ("explain mine.py:early k=1", "takes no arguments"),
        ("explain mine.py:absent", "has no 'absent'"),
        ("explain absent.py:kernel", "cannot find"),
        ("explain unclosed.py:x", "unclosed.py:1: error: SyntaxError"),
        ("explain mine.py:early --target sm_75", "unknown target"),
        ("explain mine.py:early --target sm_80", "mine.py:31: error: T.pdl_sync needs sm_90a"),
        ("check mine.py:scatter", "--size NAME=VALUE"),
        ("check mine.py:scatter --size n=32 --input To=mine.py", "holds no array"),
        ("check mine.py:scatter --size n=32 --input From=a.npy", "no input From"),
        ("compile mine.py:scatter --to kernel", "-o FILE"),
        ("compile mine.py:scatter --to ir -o absent/a.ir", "No such file"),
    ],
)
def test_an_error_is_a_few_lines_without_frames(cli, words, message):
    err = cli(*words.split(), status=1)
    assert message in err and len(err.splitlines()) <= 8
    assert "Traceback" not in err and tilegen.__path__[0] not in err


def test_traceback_lets_the_error_through(cli):
    with pytest.raises(ZeroDivisionError):
        cli("--traceback", "explain", "mine.py:broken")


def test_doctor_tries_a_kernel_and_names_what_is_wrong(cli, monkeypatch):
    out = cli("doctor")
    assert f"numpy           {np.__version__}" in out and "is right" in out
    monkeypatch.setenv("TILEGEN_TARGET", "sm_1")
    assert "FAILED: TILEGEN_TARGET: unknown target" in cli("doctor", status=1)


def test_the_cache_and_the_tuner_are_reached(cli):
    assert "the cap is" in cli("cache")
    assert "no records" in cli("tune", "show", "--records", ".")


def test_help_does_not_load_the_compiler():
    script = "import sys, tilegen.cli; tilegen.cli._parser(); sys.exit('tvm' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
