"""Textures and surfaces."""

import subprocess
import sys

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import assert_equal, blank, call, integers, on, on_gpu, run
from tests.runtime import standin


def sampler():
    @T.prim_func
    def sample(
        line: T.Texture(1),
        plane: T.Texture(2, "float16", channels=2),
        volume: T.Texture(3, "int8", channels=4),
        At: T.Tensor((32,), "float32"),
        Out: T.Tensor((7, 32), "float32"),
    ):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                texels = [
                    T.tex(line, At[i]),
                    *T.tex(plane, i // 8 + 0.75, i % 8 + 1.0),
                    *T.tex(volume, i // 16, i // 4 % 4, i % 4),
                ]
                for row, texel in enumerate(texels):
                    Out[row, i] = texel

    return tilegen.compile(sample)


def check_textures(kernel):
    line, plane = integers(8, "float32", 1, 50), integers((5, 9, 2))
    volume, out = integers((2, 4, 4, 4), "int8", -128, 127), blank((7, 32))
    others = tilegen.Texture(plane, 2, filter="linear"), tilegen.Texture(volume, 4)
    x = np.arange(32, dtype=np.float32) * 0.75 - 7.25
    pads = {"clamp": "edge", "border": "constant", "wrap": "wrap", "mirror": "symmetric"}
    for boundary, pad in pads.items():
        padded, normalized = np.pad(line, 16, pad), boundary in ("wrap", "mirror")
        for filter_, expected in [
            ("point", padded[np.floor(x).astype(int) + 16]),
            ("linear", np.interp(x, np.arange(40) - 15.5, padded)),
        ]:
            texture = tilegen.Texture(line, 1, filter_, boundary, normalized)
            call(kernel, texture, *others, x / 8 if normalized else x, out)
            assert_equal(out[0], expected, f"{filter_} {boundary}")
    across = (plane[:, :-1].astype(float) + plane[:, 1:]) / 2
    assert_equal(out[1:3].T, (0.75 * across[:-1] + 0.25 * across[1:]).reshape(32, 2))
    assert_equal(out[3:].T, volume.reshape(32, 4))


@pytest.mark.numeric
@on("sm_80", "sm_100a")
def test_textures_filter_and_meet_their_edges_as_numpy_does():
    check_textures(sampler())


def painter(boundary="zero"):
    @T.prim_func
    def paint(
        line: T.Surface(1, "uint8"),
        plane: T.Surface(2, "float16", channels=4),
        volume: T.Surface(3),
        Out: T.Tensor((32,), "int32"),
    ):
        with T.Kernel(1, threads=32):
            i = T.get_thread_binding()
            Out[i] = T.surface_load(line, i - 4, "clamp") + T.surface_load(line, i, boundary) * 1000
            T.surface_store(plane, (i // 8, i % 8), T.surface_load(plane, (i // 8, i % 8))[::-1])
            T.surface_store(volume, (i // 16, i // 4 % 4, i % 4), i, "zero")

    return tilegen.compile(paint)


def surfaces():
    arrays = integers(24, "uint8", 1, 255), integers((4, 8, 4)), blank((2, 3, 4))
    return [tilegen.Surface(a, n) for a, n in zip(arrays, (1, 4, 1), strict=True)]


def check_surfaces(kernel):
    (line, plane, volume), out = surfaces(), blank(32, "int32")
    before, values = plane.array.copy(), line.array.astype(int)
    call(kernel, line, plane, volume, out)
    assert_equal(out, np.pad(values, 4, "edge") + 1000 * np.pad(values, (0, 8)))
    assert_equal(plane.array, before[..., ::-1])
    assert_equal(volume.array, np.arange(32).reshape(2, 4, 4)[:, :3])


@pytest.mark.numeric
@on("sm_80", "sm_100a")
def test_surfaces_load_and_store():
    check_surfaces(painter())


@pytest.mark.skipif(on_gpu(), reason="a trap would end the process's use of the GPU")
def test_a_stray_surface_access_and_a_race_name_their_line():
    with pytest.raises(tilegen.KernelError, match="stray access to the surface line") as caught:
        painter("trap")(*surfaces(), blank(32, "int32"))
    assert "T.surface_load(line, i, boundary)" in caught.value.span.text

    @T.prim_func
    def racy(line: T.Surface(1)):
        with T.Kernel(2, threads=32) as block:
            T.surface_store(line, T.get_thread_binding(), block)

    with pytest.raises(tilegen.KernelError, match="race on element 0 of line"):
        run(racy, tilegen.Surface(blank(32)))


def test_images_that_differ_from_their_parameters_are_refused():
    kernel, (line, plane, volume) = painter(), surfaces()
    frozen = blank((2, 3, 4))
    frozen.flags.writeable = False
    for bad, words in [
        (tilegen.Texture(volume.array), "Pass a tilegen.Surface"),
        (tilegen.Surface(blank((2, 3))), r"float32\[2, 3\] with 1 channels"),
        (tilegen.Surface(blank((2, 3, 8))[..., ::2]), "contiguous"),
        (tilegen.Surface(blank((2, 0, 8))), "sizes from 1"),
        (tilegen.Surface(frozen), "read-only"),
    ]:
        with pytest.raises(tilegen.ArgumentError, match=f"(?s)argument volume: .*{words}"):
            kernel(line, plane, bad, blank(32, "int32"))
    with pytest.raises(tilegen.ArgumentError, match="needs normalized"):
        tilegen.Texture(frozen, boundary="wrap")


def test_descriptors_reach_the_stand_in_driver(tmp_path):
    options = [
        "-q",
        "--noconftest",
        "-p",
        "no:cacheprovider",
        "-p",
        "tests.runtime.standin.fixtures",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, "tests/kernels/primitives/standin_cases.py"],
        env=standin.build(tmp_path) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        cwd=standin.ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
