"""Saved kernels."""

import dataclasses
import hashlib
import json
import pickle
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.runtime import programs
from tilegen import ArgumentError, Schedule
from tilegen.runtime import storage

#: y = x * sms + a, by way of a workspace, for sm_80 and sm_90a. Never regenerate it.
SAMPLE = Path(__file__).with_name("sample_v1.tgk")
#: `programs.tile`, with every field of a step. Never regenerate it.
SAMPLE_TMA = SAMPLE.with_name("sample_v1_tma.tgk")


@pytest.fixture
def saved(tmp_path):
    programs.tile().save(path := tmp_path / "tile.tgk")
    return path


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


SCHEDULE = Schedule(
    [("a", "load"), ("c", "mma", 1), ("größe", "compute")],
    [("compute", 8, 232)],
    {"a": 3},
    [("c", "größe")],
    slices=2,
    prefetch=True,
    lines=["k.py:3", "k.py:4", "k.py:5", "k.py:6"],
)


def scheduled(target, *schedules):
    return tilegen.Kernel(dataclasses.replace(programs.axpy(target).program, schedules=schedules))


def index_of(path):
    """The version, the index and the rest, by the format's description."""
    data = path.read_bytes()
    (version,), (size,) = struct.unpack_from("<I", data, 8), struct.unpack_from("<I", data, 52)
    return version, json.loads(data[56 : 56 + size]), data[56 + size :]


def test_each_target_keeps_its_schedules_and_reading_them_needs_no_compiler(tmp_path):
    other = SCHEDULE.moved("c", stage=0)
    scheduled("sm_90a", SCHEDULE, other).save(path := tmp_path / "k", [scheduled("sm_80", other)])
    assert tilegen.load(path, "sm_80").schedules == (other,)
    script = f"""
import sys, tilegen
schedules = tilegen.load({str(path)!r}, "sm_90a").schedules
print(ascii(schedules), type(schedules[0]) is tilegen.Schedule, "tvm" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == f"{(SCHEDULE, other)!a} True False\n", done.stderr


def test_schedules_leave_the_first_format_as_it_was(tmp_path):
    assert tilegen.load(SAMPLE).schedules == tilegen.load(SAMPLE_TMA).schedules == ()
    scheduled("sm_90a", SCHEDULE).save(path := tmp_path / "k")
    (version, new, _), (_, old, _) = index_of(path), index_of(SAMPLE_TMA)
    assert (version, new["programs"][0].keys()) == (1, old["programs"][0].keys())


@pytest.mark.parametrize(
    "schedules",
    [[], None, [[3]], [[{}]], [[{"operations": [["a", "boss"]]}]], [[{"operations": [], "x": 1}]]],
)
def test_a_whole_file_with_bad_schedules_is_refused(saved, schedules):
    _, index, rest = index_of(saved)
    text = json.dumps(index | {"schedules": schedules}).encode()
    body = struct.pack("<I", len(text)) + text + rest
    size, digest = struct.pack("<Q", len(body)), hashlib.sha256(body).digest()
    saved.write_bytes(saved.read_bytes()[:12] + size + digest + body)
    with pytest.raises(ArgumentError, match="malformed"):
        tilegen.load(saved)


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
        {"outputs": (-1,)},
        {"name": 3},
        {"steps": (programs.step("tile", grid=(1, 1)),)},
        {"steps": (programs.step("tile", cluster=(0, 1, 1)),)},
        {"steps": (programs.step("tile", shared_bytes="all"),)},
        {"workspaces": (programs.vector("w", alignment_bytes=0),)},
        {"workspaces": (programs.step("tile"),)},
        {"steps": (programs.step("tile", "nobody"),)},
    ],
)
def test_a_whole_file_with_unknown_contents_is_refused(saved, fields):
    storage.write(saved, [dataclasses.replace(programs.tile().program, **fields)], {})
    with pytest.raises(ArgumentError, match="malformed"):
        tilegen.load(saved)


def test_an_oversized_file_is_refused_unread(saved):
    with saved.open("r+b") as file:
        file.seek(12)
        file.write((1 << 30).to_bytes(8, "little"))
        file.truncate(52 + (1 << 30))
    with pytest.raises(ArgumentError, match="too large"):
        tilegen.load(saved)


def test_the_first_formats_tensor_maps_and_launch_options_still_run(monkeypatch):
    monkeypatch.setenv("TILEGEN_BACKEND", "sim")
    kernel, x = tilegen.load(SAMPLE_TMA), np.arange(64, dtype="f4").reshape(8, 8)
    np.testing.assert_array_equal(kernel(x), x[:4])
    (step,) = kernel.program.steps
    assert (step.programmatic, step.shared_buffers) == (True, (("spare", 0, 16),))


def test_one_file_holds_several_targets_with_dynamic_shapes(tmp_path, monkeypatch):
    n = T.dynamic("n")

    @T.prim_func
    def double(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, 32), threads=32) as block:
            for i in T.Parallel(32):
                y[32 * block + i] = 2 * x[32 * block + i]

    kernel, path = tilegen.compile(double, [1], "sm_90a"), tmp_path / "k"
    kernel.save(path, ["sm_80", "sm_90a", tilegen.compile(double, [1], "sm_100a")])
    tilegen.load(path, "sm_100a").save(path, ["sm_80"])
    monkeypatch.setenv("TILEGEN_BACKEND", "sim")
    for target, size in [("sm_80", 5), ("sm_100a", 70)]:
        loaded, x = tilegen.load(path, target), np.arange(size, dtype="f4")
        assert f".target {target}" in loaded.ptx
        np.testing.assert_array_equal(loaded(x), 2 * x)
    for source, other, message in [
        (kernel, programs.axpy("sm_80"), "takes other parameters"),
        (kernel, programs.sixfold(), "two kernels for sm_90a"),
        (programs.axpy(), "sm_80", "no longer has its function"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            source.save(path, [other])
    assert tilegen.load(path, "sm_80").target == "sm_80"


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
