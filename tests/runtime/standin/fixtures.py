"""A pytest plug-in for the processes that load the stand-in."""

import contextlib
import gc
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tests.runtime.standin import driver as standin
from tilegen.runtime import pools
from tilegen.runtime.backend import gpu_at
from tilegen.runtime.call.arrays import view_of
from tilegen.runtime.cuda import driver, textures


def to_device(array, ordinal=0):
    return gpu_at(ordinal).copy_of(view_of(array))


def to_host(array):
    return gpu_at(array.device).download(array).numpy()


def handles():
    """How many of each kind of thing the driver holds, apart from what lasts for the process."""
    lasting = {int(pool._memory.handle) for pool in pools._default_pools.values()}
    kinds = [found.kind for handle, found in standin.objects.items() if handle not in lasting]
    return {kind: kinds.count(kind) for kind in set(kinds) - {"context", "map"}}


def settle():
    """Run all queued work, and with it the frees."""
    textures._spares.clear()
    gc.collect()
    for ordinal in list(standin._contexts):
        gpu_at(ordinal).releases.catch_up(everything=True)
        with gpu_at(ordinal).current():
            driver.call("cuCtxSynchronize")


@contextlib.contextmanager
def capture(stream, mode=0):
    """Captures as PyTorch does, and gives a list that will hold the graph. A broken one raises."""
    with gpu_at(0).current():
        driver.call("cuStreamBeginCapture", stream, driver.api().CUstreamCaptureMode(mode))
        try:
            yield (graphs := [])
        finally:
            graphs.append(driver.call("cuStreamEndCapture", stream))


@contextlib.contextmanager
def replay(graphs, stream):
    """Launches what `capture` gave, and destroys it afterwards."""
    (graph,), parameters = graphs, driver.api().CUDA_GRAPH_INSTANTIATE_PARAMS()
    with gpu_at(0).current():
        executable = driver.call("cuGraphInstantiateWithParams", graph, parameters)
        driver.call("cuGraphLaunch", executable, stream)
        driver.call("cuStreamSynchronize", stream)
        yield
        driver.call("cuGraphExecDestroy", executable)
        driver.call("cuGraphDestroy", graph)


def pytest_collection_finish():
    # Otherwise each collection would walk all of pytest and NumPy.
    gc.freeze()


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    standin.calls.clear()
    standin.launches.clear()
    standin.refusals.clear()
    yield
    settle()
    assert not standin.allocations
    # pytest still holds the test's own pool.
    assert handles().keys() <= {"module", "function", "stream", "pool"}
    assert handles().get("pool", 0) <= 1
    assert int(driver.call("cuCtxGetCurrent")) == 0


@pytest.fixture
def native():
    return "sm_90a"


@pytest.fixture
def new_stream():
    def create(blocking=False):
        with gpu_at(0).current():
            return int(driver.call("cuStreamCreate", not blocking))

    return create


class Foreign:
    """A device array of a library that we know only through DLPack."""

    def __init__(self, array):
        self.array, self.streams = array, []
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        return self.array.__dlpack__()

    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=lambda other: Foreign(view_of(Foreign(other))))


@pytest.fixture
def torch(monkeypatch, new_stream):
    """The little of PyTorch that the runtime touches, with its CUDA tensors on the stand-in."""
    # Like PyTorch's allocator, this one keeps freed memory.
    pool = []

    class Tensor:
        layout, dtype, device = "strided", "torch.float32", ("cuda", 0)
        is_cuda, is_nested = True, False

        def __init__(self, values):
            pool.append(array := to_device(values))
            self.array, self.shape, self.data_ptr = array, array.shape, lambda: array.address
            self.stride, self.element_size = lambda: array.format.strides, lambda: 4
            self.get_device, self.is_neg = lambda: 0, lambda: False

    module = SimpleNamespace(Tensor=Tensor, strided="strided", uint8="u1", float32="f4")
    module.stream, module.device = new_stream(), lambda kind, index: (kind, index)
    module.empty_strided = lambda shape, strides, dtype, device: Tensor(np.full(shape, 7, dtype))
    module._C = SimpleNamespace(_cuda_getCurrentRawStream=lambda device: module.stream)
    module.cuda = SimpleNamespace(is_initialized=lambda: True)
    monkeypatch.setitem(sys.modules, "torch", module)
    yield module
    pool.clear()
