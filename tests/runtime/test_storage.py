"""Saved kernels, and the cache that is made of them."""

import dataclasses
import errno
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tilegen
from tests.runtime import programs
from tilegen import ArgumentError, PerformanceWarning
from tilegen.compiler import cache
from tilegen.runtime import storage

#: y = x * sms + a, by way of a workspace, for sm_80 and sm_90a. Never regenerate it.
SAMPLE = Path(__file__).with_name("sample_v1.tgk")


@pytest.fixture
def saved(tmp_path):
    programs.tile().save(path := tmp_path / "tile.tgk")
    return path


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEGEN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TILEGEN_DISABLE_CACHE", raising=False)
    return tmp_path / "cache"


def test_everything_survives_saving(tmp_path):
    requirements = (((">", "n", 0), "n must be positive"),)
    for kernel in (programs.tile(), programs.sixfold(), programs.axpy()):
        fields = {"requirements": requirements, "warnings": ("slow",), "explanation": "größe"}
        program = dataclasses.replace(kernel.program, **fields)
        tilegen.Kernel(program, {"a.py": "/b/a.py"}).save(tmp_path / "k")
        loaded = pickle.loads(pickle.dumps(tilegen.load(tmp_path / "k")))
        assert (loaded.program, loaded.sources) == (program, {"a.py": "/b/a.py"})
    assert [path.name for path in tmp_path.iterdir()] == ["k"]


def test_the_first_format_still_runs_and_needs_no_compiler():
    script = f"""
import os, sys, numpy, tilegen
os.environ.update(TILEGEN_BACKEND="sim", TILEGEN_SIM_SMS="3", TILEGEN_TARGET="sm_90a")
kernel = tilegen.load({str(SAMPLE)!r})
print(kernel.target, kernel(numpy.arange(3, dtype="f4"), 0.5))
print([name for name in sys.modules if name.startswith(("tvm", "torch")) or "nvrtc" in name])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "sm_90a [0.5 3.5 6.5]\n[]\n", done.stderr


def test_a_target_can_be_chosen_from_a_file():
    assert tilegen.load(SAMPLE, "sm_80").target == "sm_80"
    with pytest.raises(ArgumentError, match="holds sm_80, sm_90a, not sm_89"):
        tilegen.load(SAMPLE, "sm_89")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:30], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"x", "damaged"),
        (lambda data: data[:-1] + b"x", "checksum"),
        (lambda data: data.replace(b"float32", b"float16", 1), "checksum"),
        (lambda data: data[:8] + b"\2" + data[9:], "format version 2, newer"),
        (lambda data: data[:12] + b"\xff" * 8 + data[20:], "truncated"),
        (lambda data: pickle.dumps(data), "not a saved kernel"),
    ],
)
def test_a_bad_file_is_refused(saved, damage, message):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(ArgumentError, match=message):
        tilegen.load(saved)


@pytest.mark.parametrize(
    "fields",
    [
        {"target": "sm_200a"},
        {"requirements": ((("**", 2, 2), ""),)},
        {"outputs": (7,)},
        {"steps": (programs.step("tile", "nobody"),)},
    ],
)
def test_a_whole_file_with_unknown_contents_is_refused(saved, fields):
    storage.write(saved, [dataclasses.replace(programs.tile().program, **fields)], {})
    with pytest.raises(ArgumentError, match="malformed"):
        tilegen.load(saved)


def test_a_missing_file_or_folder_is_named(tmp_path):
    with pytest.raises(ArgumentError, match=r"cannot read .*nothing"):
        tilegen.load(tmp_path / "nothing")
    with pytest.raises(ArgumentError, match=r"cannot write .*nowhere"):
        programs.tile().save(tmp_path / "nowhere" / "k")


def test_exports_show_the_kernel(tmp_path):
    kernel = programs.tile()
    kernel.export_ptx(tmp_path / "out" / "k.ptx")
    kernel.export_sass(tmp_path / "k.sass")
    assert (tmp_path / "out" / "k.ptx").read_text() == kernel.ptx
    assert "UTMALDG" in (tmp_path / "k.sass").read_text()


def test_the_host_source_is_python_that_makes_the_same_launches():
    launches = []
    names = dict.fromkeys(["Tensor", "zeros"], lambda *args: None)
    names |= {"float32": np.float32, "int32": np.int32, "axpy": "axpy", "n": 70}
    names["launch"] = lambda entry, *args, grid, **rest: launches.append((entry, grid, args[2:]))
    kernel = programs.sixfold()
    exec(f"{kernel.get_host_source()}\nsixfold(None)", names)
    assert launches == [("axpy", (3, 1, 1), (2, 70)), ("axpy", (3, 1, 1), (3, 70))]


def test_the_cache_keeps_keys_apart(folder):
    first, second = programs.tile().program, programs.axpy().program
    assert cache.fetch("a") is None
    cache.store("a", first)
    cache.store("../a", second)
    assert (cache.fetch("a"), cache.fetch("../a")) == (first, second)
    assert len(list(folder.iterdir())) == 2


def test_a_damaged_entry_is_a_miss_and_is_replaced(folder):
    cache.store("a", program := programs.tile().program)
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert cache.fetch("a") is None
    cache.store("a", program)
    assert cache.fetch("a") == program


def test_the_cache_can_be_turned_off(folder, monkeypatch):
    cache.store("a", programs.tile().program)
    monkeypatch.setenv("TILEGEN_DISABLE_CACHE", "1")
    cache.store("b", programs.tile().program)
    assert cache.fetch("a") is None
    assert len(list(folder.iterdir())) == 1


def test_a_cache_that_cannot_be_made_only_warns(folder):
    folder.write_text("a file is in the way")
    with pytest.warns(PerformanceWarning, match="TILEGEN_CACHE_DIR"):
        cache.store("a", programs.tile().program)
    assert cache.fetch("a") is None


def test_a_full_disk_only_warns_and_keeps_the_old_entry(folder, monkeypatch):
    def fill_up(path, data, write=Path.write_bytes):
        write(path, data[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    cache.store("a", old := programs.tile().program)
    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.warns(PerformanceWarning, match="No space left"):
        cache.store("a", programs.axpy().program)
    assert cache.fetch("a") == old
    assert len(list(folder.iterdir())) == 1


def test_readers_never_see_half_an_entry(folder):
    both = [programs.tile().program, programs.axpy("sm_80").program]

    def write_then_read(turn):
        cache.store("a", both[turn % 2])
        return cache.fetch("a")

    with ThreadPoolExecutor(8) as pool:
        assert all(found in both for found in pool.map(write_then_read, range(200)))
