"""The CUDA back end against the stand-in, with an sm_90, an sm_80 and an sm_100 device.

test_cuda.py runs this file in a process that loads the stand-in.
"""

import dataclasses
import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import tilegen
from tests.runtime import programs
from tests.runtime.standin import driver as standin
from tests.runtime.standin.fixtures import Foreign, to_device, to_host
from tilegen import ArgumentError, KernelError
from tilegen.profiler import do_bench
from tilegen.runtime import default_target, encode_tensor_map
from tilegen.runtime.backend import gpu_at
from tilegen.runtime.call.arrays import Array
from tilegen.runtime.cuda import driver
from tilegen.runtime.program import TensorParameter

X = np.arange(70, dtype=np.float32)


def test_the_default_target_is_that_of_the_gpu_in_use():
    assert default_target().name == "sm_90a"
    assert not standin.calls["cuDevicePrimaryCtxRetain"]
    assert default_target(1.5, to_device(X, 1)).name == "sm_80"
    with gpu_at(2).current():
        assert default_target().name == "sm_100a"


@pytest.mark.parametrize(("target", "device"), [("sm_90a", 0), ("sm_80", 1), ("sm_100a", 2)])
def test_host_arrays_are_copied_to_a_gpu_that_fits(target, device):
    np.testing.assert_array_equal(programs.sixfold(target)(X), 6 * X)
    assert [launch.device for launch in standin.launches] == [device, device]
    assert programs.sm_count(target)() == [(114, 108, 148)[device]]


@pytest.mark.parametrize(("target", "device"), [("sm_80", 0), ("sm_80", 2), ("sm_89", 0)])
def test_a_newer_gpu_assembles_the_ptx_of_a_portable_target(target, device, caplog):
    kernel = programs.sixfold(target)
    for _ in range(2):
        np.testing.assert_array_equal(to_host(kernel(to_device(X, device))), 6 * X)
    assert caplog.text.count(f"assembles {target} kernels for GPU {device}") == 1
    assert standin.calls["cuModuleLoadData"] == 1


def test_binding_needs_no_gpu_that_fits(monkeypatch):
    monkeypatch.setenv("TILEGEN_BACKEND", "cuda")
    assert len(programs.sixfold("sm_120a").bind(X)) == 2


def test_host_arrays_fall_back_to_the_simulator_unless_forbidden(monkeypatch, caplog):
    kernel = programs.sixfold("sm_120a")
    np.testing.assert_array_equal(kernel(X), 6 * X)
    assert not standin.launches
    assert "sm_120a does not run on GPU 0 (Stand-in, sm_90)" in caplog.text
    monkeypatch.setenv("TILEGEN_BACKEND", "cuda")
    with pytest.raises(ArgumentError, match="TILEGEN_BACKEND is cuda, but sm_120a does not run"):
        kernel(X)


def test_copying_back_leaves_the_gaps_in_a_view_alone():
    whole = np.arange(48, dtype=np.float32).reshape(4, 12)
    expected = np.hstack([whole[:, :6], whole[:, :6]])
    programs.copy2d()(whole[:, :6], whole[:, 6:])
    np.testing.assert_array_equal(whole, expected)


def test_empty_arrays_launch_nothing():
    assert programs.sixfold()(X[:0]).shape == (0,)
    assert not standin.launches


def test_device_arrays_are_used_in_place_and_outputs_are_of_their_kind():
    x, y = Foreign(to_device(X)), Foreign(to_device(X))
    standin.calls.clear()
    programs.axpy()(x, y, 0.5)
    result = programs.sixfold()(y)
    assert x.streams == [1]
    assert not standin.calls["cuMemcpyHtoD"] + standin.calls["cuMemcpyDtoH"]
    assert isinstance(result, Foreign)
    np.testing.assert_array_equal(to_host(result.array), 9 * X)


def test_arrays_on_the_second_gpu_run_there_whichever_is_current():
    with gpu_at(0).current():
        before = int(driver.call("cuCtxGetCurrent"))
        result = programs.sixfold("sm_80")(to_device(X, 1))
        assert int(driver.call("cuCtxGetCurrent")) == before
    assert isinstance(result, Array)
    assert result.__dlpack_device__() == (2, 1)
    np.testing.assert_array_equal(to_host(result), 6 * X)


def test_the_wrong_gpu_and_mixed_devices_are_refused():
    kernel = programs.axpy()
    with pytest.raises(ArgumentError, match=r'(?s)for sm_90a, but .* GPU 1 .*target="sm_80"'):
        kernel(to_device(X, 1), to_device(X, 1), 1)
    with pytest.raises(ArgumentError, match="argument y: it is on GPU 1, but x is on GPU 0"):
        kernel(to_device(X), to_device(X, 1), 1)
    with pytest.raises(ArgumentError, match="argument y: it is on the host, but x is on GPU 0"):
        kernel(to_device(X), X.copy(), 1)
    with pytest.raises(ArgumentError, match="it overlaps x"):
        kernel(*[to_device(X)] * 2, 1)
    assert not standin.launches


def test_pytorch_work_goes_on_its_current_stream_and_is_not_waited_for(torch):
    result = programs.sixfold()(torch.Tensor(X))
    assert [launch.stream for launch in standin.launches] == [torch.stream] * 2
    np.testing.assert_array_equal(to_host(result.array), 7)
    gpu_at(0).synchronize(torch.stream)
    np.testing.assert_array_equal(to_host(result.array), 6 * X)


def test_libraries_on_different_streams_are_both_waited_for(torch):
    x, y = programs.sixfold()(torch.Tensor(X)), Foreign(to_device(X))
    programs.axpy()(x, y, 1)
    np.testing.assert_array_equal(to_host(y.array), 7 * X)


def test_cupy_work_goes_on_its_current_stream(torch, monkeypatch):
    def alloc(size):
        blocks.append(block := to_device(np.zeros(size, np.uint8)))
        return SimpleNamespace(ptr=block.address)

    blocks = []
    current = SimpleNamespace(get_current_stream=lambda: SimpleNamespace(ptr=torch.stream))
    current.alloc = alloc
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=current))
    ndarray = type("ndarray", (Foreign,), {"__module__": "cupy", "device": nullcontext()})
    x = ndarray(to_device(X))
    result = programs.sixfold()(x)
    assert x.streams == [standin.launches[0].stream] == [torch.stream]
    assert result.array.address == blocks[0].address
    gpu_at(0).synchronize(torch.stream)
    np.testing.assert_array_equal(to_host(result.array), 6 * X)


def test_the_simulator_can_be_forced_on_device_arrays(monkeypatch):
    monkeypatch.setenv("TILEGEN_BACKEND", "sim")
    x, y = to_device(X), to_device(X)
    programs.axpy()(x, y, 2)
    np.testing.assert_array_equal(to_host(programs.sixfold()(y)), 18 * X)
    assert not standin.launches


def test_a_repeated_call_only_launches_and_sees_new_scalars():
    kernel, x, y = programs.axpy(), to_device(X), to_device(0 * X)
    kernel(x, y, 1)
    standin.calls.clear()
    kernel(x, y, 2)
    kernel(x, y, 1)
    bookkeeping = {"cuCtxGetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent", "cuStreamSynchronize"}
    assert set(standin.calls) - bookkeeping == {"cuLaunchKernelEx"}
    np.testing.assert_array_equal(to_host(y), 4 * X)


def test_a_tensor_map_is_encoded_again_only_for_a_new_address_or_shape():
    kernel, values = programs.tile(), X[:64].reshape(8, 8)
    first, second = to_device(values), to_device(-values)
    shorter = dataclasses.replace(first, format=first.format._replace(shape=(2, 8)))
    results = [to_host(kernel(x)) for x in (first, first, second, shorter, first)]
    assert standin.calls["cuTensorMapEncodeTiled"] == 3
    top = values[:4]
    np.testing.assert_array_equal(results, [top, top, -top, top * [[1], [1], [0], [0]], top])


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (1, 5)])
def test_the_driver_accepts_the_maps_of_empty_and_one_row_tensors(shape):
    expected = np.zeros((4, 8))
    expected[: shape[0], : shape[1]] = 1
    np.testing.assert_array_equal(programs.tile()(np.ones(shape, np.float32)), expected)


@pytest.mark.parametrize(
    ("device", "elements", "cleared"), [(0, 64, False), (2, 64, True), (2, 1 << 15, False)]
)
def test_bit_85_is_cleared_only_in_small_blackwell_maps(device, elements, cleared):
    array = to_device(np.zeros(elements, np.float32), device)
    encoded = encode_tensor_map(tilegen.TensorMap(array, 7, (elements,), (), (8,)))
    assert int.from_bytes(encoded[8:16], "little") == 2**64 - 1 - (cleared << 21)


def test_large_shared_memory_is_opted_into_and_never_taken_back():
    large, small = programs.reverse(232448), programs.reverse(1024)
    for kernel in (small, large, programs.reverse(2048), large):
        np.testing.assert_array_equal(kernel(X[:32]), X[31::-1])
    with pytest.raises(KernelError, match="cuFuncSetAttribute failed with CUDA_ERROR_INVALID_VAL"):
        programs.reverse(232448, "sm_80")(X[:32])


@pytest.mark.parametrize("cluster", [1, 4, 16])
def test_clusters(cluster):
    np.testing.assert_array_equal(programs.ranks(16, cluster)(), np.arange(16) % cluster)


def test_programmatic_launches():
    kernel = programs.reverse(128, programmatic=True)
    np.testing.assert_array_equal(kernel(X[:32]), X[31::-1])
    assert standin.launches[0].programmatic and kernel.bind(X[:32])[0].programmatic


def test_cooperative_launches():
    np.testing.assert_array_equal(programs.reverse(128, cooperative=True)(X[:32]), X[31::-1])
    assert standin.launches[0].cooperative
    with pytest.raises(KernelError, match=r"(?s)TOO_LARGE.*smaller grid"):
        programs.reverse(128, cooperative=True, grid=(10**6, 1, 1))(X[:32])


@pytest.mark.parametrize(
    "name",
    [
        "cuCtxGetCurrent",
        "cuCtxPushCurrent",
        "cuMemAlloc",
        "cuMemcpyHtoD",
        "cuModuleGetFunction",
        "cuTensorMapEncodeTiled",
        "cuLaunchKernelEx",
        "cuStreamSynchronize",
        "cuMemcpyDtoH",
    ],
)
def test_a_failing_driver_call_is_reported_and_the_next_call_works(name):
    kernel, values = programs.tile(), X[:32].reshape(4, 8)
    standin.failures[name] = standin.OUT_OF_MEMORY
    with pytest.raises(KernelError, match="CUDA_ERROR_OUT_OF_MEMORY"):
        kernel(values)
    np.testing.assert_array_equal(kernel(values), values)


def test_threads_share_a_kernel():
    kernel = programs.sixfold()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda scale: kernel(scale * X), range(8)))
    np.testing.assert_array_equal(results, [6 * scale * X for scale in range(8)])


def test_timing_counts_the_launches_but_not_the_flush(torch):
    kernel, x = programs.sixfold(), torch.Tensor(X)
    per_call = 2 * standin.LAUNCH_MS + 2 * standin.MEMSET_MS
    assert do_bench(lambda: kernel(x), 0, 10, cache_size=1, quantiles=[0.1, 0.9]) == [per_call] * 2
    simulated = programs.sixfold("sm_120a")
    with pytest.raises(tilegen.Error, match="ran a kernel in the simulator"):
        do_bench(lambda: simulated(X))


def test_the_profiler_times_host_inputs_without_their_copies():
    profiler = programs.reverse(128).get_profiler()
    assert profiler.do_bench(warmup=0, n_repeat=2, input_tensors=[X[:32]]) == standin.LAUNCH_MS
    assert standin.calls["cuMemcpyHtoD"] == 2


def test_a_faulting_kernel_points_to_the_simulator():
    y = TensorParameter("y", "int64", (1,), written=True)
    stray = programs.kernel("stray", [y], [programs.step("put", "y", (9, "int32"), (0, "int64"))])
    with pytest.raises(KernelError, match=r"(?s)ILLEGAL_ADDRESS.*TILEGEN_BACKEND=sim"):
        stray(np.zeros(1, np.int64))
    # A real context would stay broken.
    gc.collect()
    standin.allocations.clear()
    standin.objects[int(gpu_at(0)._context)].fault = ""
