"""Descriptors on the CUDA back end. It runs in a process whose libcuda is the stand-in."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels import test_convolution
from tests.kernels.harness import assert_equal, blank, integers
from tests.kernels.primitives import test_copies, test_images
from tests.runtime.standin import driver as standin
from tests.runtime.standin.fixtures import Foreign, capture, handles, replay, to_device
from tilegen.runtime.cuda import textures


@pytest.fixture(autouse=True)
def on_the_gpu(monkeypatch):
    monkeypatch.setenv("TILEGEN_BACKEND", "cuda")


def test_textures():
    test_images.check_textures(test_images.sampler())
    # Eight ways to sample the line, and one each for the plane and the volume.
    assert (standin.calls["cuTexObjectCreate"], len(standin.launches)) == (10, 8)


def test_surfaces():
    test_images.check_surfaces(test_images.painter())
    assert standin.calls["cuMemcpy3DAsync"] == 3 + 2


@tilegen.jit(out_idx=-1)
def first_texels():
    @T.prim_func
    def fetch(line: T.Texture(1), Out: T.Tensor((4,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                Out[i] = T.tex(line, i + 0.5)

    return fetch


def line_of(value, size=4, stream=None):
    return tilegen.Texture(tilegen.runtime.default_pool().array(np.full(size, value, "f4"), stream))


def test_a_loop_over_new_tensors_makes_one_cuda_array():
    lines = [line_of(n) for n in range(40)]
    assert_equal(np.array(list(map(first_texels(), lines)))[:, 3], np.arange(40))
    assert standin.calls["cuArray3DCreate"] == 1


@pytest.mark.parametrize(("most_bytes", "most_arrays"), [(1 << 28, 16), (1000, 2)])
def test_a_loop_over_new_sizes_holds_bounded_memory(monkeypatch, most_bytes, most_arrays):
    monkeypatch.setattr(textures, "_MOST_SPARE_BYTES", most_bytes)
    results = []
    for line in [line_of(n, 100 + n) for n in range(24)]:
        results.append(first_texels()(line))
        assert handles()["array"] <= most_arrays
    assert_equal(np.array(results)[:, 3], np.arange(24))
    assert not standin.calls["cuCtxSynchronize"]


def test_threads_on_one_stream_or_two_never_read_each_others_texels(new_stream):
    kernel, streams = first_texels(), [None, new_stream()]
    lines = [line_of(n, 4, streams[n % 2]) for n in range(24)]
    with ThreadPoolExecutor(4) as threads:
        assert_equal(np.array(list(threads.map(kernel, lines)))[:, 3], np.arange(24))


def test_graphs_keep_their_cuda_arrays_through_any_later_calls(new_stream, monkeypatch):
    monkeypatch.setattr(textures, "_captured", [])
    kernel, stream, ours = first_texels(), new_stream(), tilegen.Graph()
    line = line_of(5, 4, stream)
    node = ours.call(kernel, line)
    executable = ours.instantiate()
    with capture(stream) as theirs:
        result = kernel(line)
    for size in range(4, 24):
        kernel(line_of(0, size, stream))
    executable.launch()
    assert_equal(np.asarray(node.result), 5)
    with replay(theirs, stream):
        assert_equal(np.asarray(result), 5)


@pytest.mark.parametrize("kind", ["pool", "bound", "dlpack", "interface"])
def test_a_map_takes_its_layout_from_any_device_array(kind):
    a, pool = integers((16, 24), "float32"), tilegen.Pool()
    view, b = pool.array(a)[:, 4:20], pool.array(np.zeros((16, 16), "f4"))
    if kind == "bound":
        view = to_device(a[:, 4:20])
    elif kind != "pool":
        own, view = view, Foreign(view)
    if kind == "interface":
        layout = {"shape": (16, 16), "strides": (96, 4), "typestr": "<f4"}
        view.__cuda_array_interface__ = {"data": (own.address, False), **layout}
    maps = [tilegen.TensorMap(array, box_dim=(8, 8)) for array in (view, b)]
    assert (maps[0].data_type.name, maps[0].global_strides) == ("FLOAT32", (96,))
    test_copies.through_shared((8, 8), (8, 0))(*maps, pool.array(blank((8, 8))))
    assert_equal(np.asarray(b), np.pad(a[8:, 4:12] + 1, [(8, 0), (0, 8)]))


def test_a_map_over_a_host_array_follows_it_to_the_gpu():
    a, b = integers((16, 16), "float32"), np.zeros((16, 16), np.float32)
    maps = [tilegen.TensorMap(array, box_dim=(8, 8)) for array in (a, b)]
    test_copies.through_shared((8, 8), (8, 0))(*maps, blank((8, 8)))
    assert_equal(b, np.pad(a[8:, :8] + 1, [(8, 0), (0, 8)]))
    assert standin.calls["cuTensorMapEncodeTiled"] == 2


def test_a_dependent_kernel_has_the_launch_attribute():
    tilegen.compile(test_copies.dependent_gemm(True))(integers((64, 128)), blank((64, 64)))
    assert standin.launches[-1].programmatic


def test_a_convolution_has_its_map_encoded_for_im2col():
    shape, window = (2, 9, 12, 32), (3, 2, 2, 1)
    kernel = tilegen.compile(test_convolution.convolution(shape, window, tile=(64, 128, 32)))
    test_convolution.check(kernel, shape, window)
    assert standin.calls["cuTensorMapEncodeIm2col"] == 1
