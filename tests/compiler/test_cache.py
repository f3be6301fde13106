"""The disk cache: its entries, its cap, its command, and processes that share it."""

import argparse
import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.runtime import programs
from tilegen import PerformanceWarning
from tilegen.compiler import cache, cache_command


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEGEN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TILEGEN_DISABLE_CACHE", raising=False)
    return tmp_path / "cache"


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


def test_a_read_only_cache_serves_what_it_has_and_warns_of_the_rest(folder, monkeypatch):
    def refuse(*args):
        # Permissions would not stop a test that runs as root.
        raise OSError(errno.EROFS, "Read-only file system")

    cache.store("a", program := programs.tile().program)
    monkeypatch.setattr(Path, "write_bytes", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    with pytest.warns(PerformanceWarning, match="Read-only"):
        cache.store("b", program)
    assert (cache.fetch("a"), cache.fetch("b")) == (program, None)


def test_the_cap_removes_the_least_recently_used_and_nobody_elses_files(folder, monkeypatch):
    program = programs.tile().program
    for key in "abc":
        cache.store(key, program)
    others = [
        folder / name for name in ("mine.tgk", f".{'0' * 16}.partial", f".{'1' * 16}.partial")
    ]
    for path in others:
        path.write_text("x")
    for age, path in enumerate([*map(cache._entry, "abc"), others[0], others[2]]):
        os.utime(path, (age, age))
    monkeypatch.setenv("TILEGEN_CACHE_MIB", str(3.5 * cache._entry("a").stat().st_size / 2**20))
    cache.fetch("a")
    cache.store("d", program)
    assert [key for key in "abcd" if cache.fetch(key)] == ["a", "c", "d"]
    assert [path.exists() for path in others] == [True, True, False]
    monkeypatch.setenv("TILEGEN_CACHE_MIB", "lots")
    with pytest.warns(UserWarning, match="TILEGEN_CACHE_MIB is 'lots'"):
        cache.store("b", program)
    assert all(map(cache.fetch, "abcd"))


def test_the_command_shows_lists_and_clears(folder, capsys):
    def command(*words):
        cache_command.add_arguments(parser := argparse.ArgumentParser())
        assert cache_command.run(parser.parse_args(words)) == 0
        return capsys.readouterr().out

    assert f"{folder} holds 0 kernels" in command()
    cache.store("a", programs.axpy("sm_80").program)
    cache.store("b", programs.tile().program)
    cache._entry("b").write_bytes(b"")
    (folder / "notes").write_text("mine")
    assert all(text in command("list") for text in ("sm_80    axpy", "cannot be read", "2 kernels"))
    assert "Removed 0 kernels" in command("trim")
    assert "Removed 2 kernels" in command("clear")
    assert [path.name for path in folder.iterdir()] == ["notes"]


RACE = """
import os, pathlib, signal
import numpy as np
import tilegen, tilegen.compiler.backend
import tilegen.language as T

@T.prim_func
def double(x: T.Tensor((32,), "float32"), y: T.Tensor((32,), "float32")):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(32):
            y[i] = 2 * x[i]

def die_halfway(path, data, write=pathlib.Path.write_bytes):
    write(path, data[: len(data) // 2])
    os.kill(os.getpid(), signal.SIGKILL)

def right():
    x = np.arange(32, dtype="f4")
    return (tilegen.compile(double, out_idx=[1])(x) == 2 * x).all()

# Forked, to share the imports. None stores until all eight have missed the cache and compiled.
import multiprocessing
from tilegen.compiler import cache
forking = multiprocessing.get_context("fork")
barrier, store = forking.Barrier(8), cache.store

def build(number):
    cache.store = lambda *args: (barrier.wait(300), store(*args))
    if number == 3:
        pathlib.Path.write_bytes = die_halfway
    os._exit(0 if right() else 1)

processes = [forking.Process(target=build, args=[number]) for number in range(8)]
for process in processes:
    process.start()
print([process.join() or process.exitcode for process in processes])
tilegen.compiler.backend.compile_program = None
print(right())
"""


def test_eight_processes_build_one_kernel_while_one_is_killed(folder, tmp_path):
    (script := tmp_path / "race.py").write_text(RACE)
    environment = {**os.environ, "TILEGEN_BACKEND": "sim"}
    done = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.stdout == f"{[0, 0, 0, -signal.SIGKILL.value, 0, 0, 0, 0]}\nTrue\n", done.stderr
    assert sorted(path.suffix for path in folder.iterdir()) == [".partial", ".tgk"]
