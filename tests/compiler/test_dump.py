"""`TILEGEN_DUMP_IR`, and the architecture page's excerpts from it."""

import re
from pathlib import Path

import pytest

import tilegen
import tilegen.language as T
from examples.gemm import matmul
from tilegen.cli import main
from tilegen.passes.pipeline import PASSES

ROOT = Path(__file__).parents[2]


@pytest.fixture
def dump(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEGEN_DUMP_IR", str(tmp_path / "new folder"))
    return tmp_path / "new folder"


def files_in(dump):
    (folder,) = dump.iterdir()
    return sorted(folder.iterdir())


def test_a_cached_kernel_is_dumped_too_with_a_file_for_each_pass(tmp_path, monkeypatch):
    cached = matmul(128, 128, 192)
    monkeypatch.setenv("TILEGEN_DUMP_IR", str(tmp_path))
    assert matmul(128, 128, 192).ptx == cached.ptx
    files = files_in(tmp_path)
    assert [int(file.name[:2]) for file in files] == list(range(len(PASSES) + 4))
    assert [file.stem.partition(".")[2] for file in files[1:-3]] == [p.__name__ for p in PASSES]
    tir, cuda, ptx = files[-3:]
    assert tir.suffix == ".tir" and "threadIdx.x" in tir.read_text()
    assert (cuda.read_text(), ptx.read_text()) == (cached.get_kernel_source(), cached.ptx)


def test_each_kernel_has_its_own_folder_whatever_its_name(dump):
    for size in (32, 64):

        @T.prim_func
        def größe(X: T.Tensor((size,), "float32")):
            with T.Kernel(1):
                T.fill(X, 1)

        tilegen.compile(größe)
    assert len([folder for folder in dump.iterdir() if folder.name.startswith("größe")]) == 2


def test_a_file_holds_every_launch_and_both_variants(dump):
    n = T.dynamic("n")

    @T.prim_func
    def twice(X: T.Tensor((8, n), "float32"), Y: T.Tensor((8, 64), "float32")):
        with T.Kernel(1):
            T.copy(X[0:8, 0:64], Y)
        with T.Kernel(1):
            T.fill(Y, 0)

    tilegen.compile(twice)
    text = files_in(dump)[-4].read_text()
    assert len(re.findall("^kernel ", text, re.M)) == 3 and text.count("general variant") == 1


def test_a_refused_kernel_is_dumped_as_far_as_it_got(dump):
    @T.prim_func
    def racy(X: T.Tensor((64,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(64):
                X[0] += X[i]

    with pytest.raises(tilegen.CompileError, match="same element"):
        tilegen.compile(racy)
    assert PASSES[len(files_in(dump)) - 1].__name__ == "check_races"


def test_the_dump_shows_the_attempt_that_fitted(dump):
    kernel = matmul(4096, 4096, 512, block_N=256, block_K=128, stages=2, threads=256)
    size = f"shared_bytes={kernel.resources.shared_bytes},"
    assert size in files_in(dump)[-4].read_text()


def test_a_dump_replaces_its_own_files_and_no_others(dump):
    function = matmul.get_tir(128, 128, 64)
    tilegen.compile(function)
    folder = files_in(dump)[0].parent
    stale, notes = folder / "07-check.removed_pass.ir", folder / "07-my notes.txt"
    stale.touch(), notes.touch()
    tilegen.compile(function)
    assert notes.exists() and not stale.exists()


def test_a_folder_that_cannot_be_made_is_a_clear_error(dump):
    dump.touch()
    with pytest.raises(tilegen.ArgumentError, match="TILEGEN_DUMP_IR"):
        matmul(128, 128, 64)


@pytest.mark.parametrize("command", [["explain"], ["check"], ["compile", "--to", "ir"]])
def test_the_command_line_dumps_and_times(command, tmp_path, capsys):
    kernel = f"{ROOT / 'examples/gemm.py'}:matmul M=128 N=128 K=64".rsplit(" ", 3)
    assert main([*command, *kernel, "--dump-ir", str(tmp_path), "--time-passes"]) == 0
    assert files_in(tmp_path)[-1].suffix == ".ptx"
    rows = dict(re.findall(r"^(\S.*?)  +(\d+\.\d)  +\d+%$", capsys.readouterr().err, re.M))
    total = float(rows.pop("total"))
    assert {step.__name__ for step in PASSES} <= {name.partition(".")[2] for name in rows}
    assert sum(map(float, rows.values())) == pytest.approx(total, abs=0.05 * len(rows))


def test_the_architecture_pages_excerpts_are_in_the_dump(tmp_path, monkeypatch):
    """An excerpt opens with its file's name. `...` stands for what it leaves out."""
    page = (ROOT / "docs/architecture.md").read_text()
    command = re.search(r"^tilegen (compile .*) --dump-ir dump", page, re.M)[1].split()
    monkeypatch.chdir(ROOT)
    assert main([*command, "--dump-ir", str(tmp_path), "-o", str(tmp_path / "out.cu")]) == 0
    excerpts = re.findall(r"^```text\n# \*-(\S+)\n(.*?)^```", page, re.M | re.S)
    assert len(excerpts) >= 6
    for name, excerpt in excerpts:
        (file,) = tmp_path.glob(f"*/*-{name}")
        rest = iter(file.read_text().splitlines())
        for line in filter(str.strip, excerpt.splitlines()):
            pattern = ".*".join(map(re.escape, re.sub(r" +#", "  #", line).split("...")))
            found = line.strip() == "..." or any(re.match(f"{pattern}($|  #|,)", x) for x in rest)
            assert found, f"{name} has no {line!r} there"
