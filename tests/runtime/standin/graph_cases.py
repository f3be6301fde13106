"""What graphs and pools ask of the driver."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.runtime import programs
from tests.runtime.standin import driver as standin
from tests.runtime.standin.fixtures import Foreign, handles, to_device, to_host
from tilegen import ArgumentError, KernelError
from tilegen.runtime import Pool, default_pool
from tilegen.runtime.backend import gpu_at
from tilegen.runtime.graph.api import Graph

X = np.arange(64, dtype=np.float32)


def test_a_replay_is_one_launch_on_the_current_stream_and_is_not_waited_for(torch, new_stream):
    graph = Graph()
    node = graph.call(programs.sixfold(), torch.Tensor(X), priority=-2)
    executable = graph.instantiate(upload=True, use_node_priority=True)
    assert standin.objects[executable.handle].flags == 2 | 8
    assert [launch.priority for launch in standin.launches] == [-2, -2]
    torch.stream = new_stream()
    standin.calls.clear()
    executable.launch()
    assert {name for name in standin.calls if "Ctx" not in name} == {
        "cuGraphLaunch",
        "cuEventRecord",
    }
    np.testing.assert_array_equal(to_host(node.result.array), 7)
    gpu_at(0).synchronize(torch.stream)
    np.testing.assert_array_equal(to_host(node.result.array), 6 * X)


def test_streams_of_every_library_are_taken(new_stream):
    graph, handle = Graph(), new_stream()
    graph.memset(Pool().empty(4, "int8"))
    executable = graph.instantiate()
    kinds = [{"cuda_stream": handle}, {"ptr": handle}, {"__cuda_stream__": lambda: (0, handle)}]
    for stream in [handle, *(SimpleNamespace(**kind) for kind in kinds)]:
        executable.launch(stream)
        assert standin.objects[executable.handle].stream == handle


def test_updates_go_in_place_and_old_arrays_last_until_their_launches_end():
    pool, graph = Pool(), Graph()
    y = pool.array(0 * X)
    node = graph.call(programs.axpy(), y[:0], y[:0], 1.0)
    executable = graph.instantiate()
    for x in [Pool().array(X * turn) for turn in (1, 2, 3)]:
        executable.update(node, x, y, 9.0)
        executable.update(node, x, y, 1.0)
        executable.launch(0)
    del x
    assert standin.calls["cuGraphInstantiateWithParams"] == standin.calls["cuGraphExecUpdate"] == 2
    assert (handles()["pool"], handles()["executable"]) == (4, 1)
    executable.synchronize()
    assert (handles()["pool"], handles()["event"]) == (2, 1)
    np.testing.assert_array_equal(y, 6 * X)


def test_a_graph_runs_on_the_gpu_of_its_arrays_and_on_only_one():
    graph = Graph()
    node = graph.call(programs.sixfold("sm_80"), Pool(1).array(X))
    graph.instantiate().launch()
    np.testing.assert_array_equal(node.result, 6 * X)
    mixed = Graph()
    mixed.call(programs.sixfold(), X, after=mixed.child(graph))
    with pytest.raises(ArgumentError, match="on GPU 1, but sixfold takes no device array"):
        mixed.instantiate()
    graph.memset(Pool(0).array(X))
    with pytest.raises(ArgumentError, match=r"arrays on GPUs \[0, 1\]"):
        graph.instantiate()


def test_the_simulator_runs_a_graph_of_device_arrays(monkeypatch, new_stream):
    x, result, graph = Pool().array(X, new_stream()), 0 * X, Graph()
    monkeypatch.setenv("TILEGEN_BACKEND", "sim")
    node = graph.call(programs.sixfold(), x, after=graph.memset(x[32:], 1))
    graph.memcpy(result, node.result, after=node)
    graph.instantiate().launch()
    np.testing.assert_array_equal(result, 6 * np.where(X < 32, X, 1))
    assert not standin.launches


@pytest.mark.parametrize(
    "name",
    [
        "cuGraphCreate",
        "cuStreamBeginCaptureToGraph",
        "cuLaunchKernelEx",
        "cuStreamGetCaptureInfo",
        "cuGraphInstantiateWithParams",
        "cuEventCreate",
        "cuGraphLaunch",
    ],
)
def test_a_failing_driver_call_leaks_nothing_and_the_next_try_works(name):
    graph, streams = Graph(), handles().get("stream")
    node = graph.call(programs.sixfold(), Pool().array(X))
    standin.failures[name] = standin.OUT_OF_MEMORY
    with pytest.raises(KernelError, match="CUDA_ERROR_OUT_OF_MEMORY"):
        graph.instantiate().launch()
    graph.instantiate().launch()
    np.testing.assert_array_equal(node.result, 6 * X)
    assert handles().get("stream") == streams


def test_outputs_and_workspaces_come_from_the_arguments_pool_on_their_stream(new_stream):
    pool, stream = Pool(release_threshold=1 << 20), new_stream()
    kernel, x = programs.sixfold(), pool.array(X, stream)
    standin.calls.clear()
    result = kernel(kernel(x))
    assert {launch.stream for launch in standin.launches} == {stream}
    assert not any(name.endswith(("Synchronize", "MemAlloc")) for name in standin.calls)
    np.testing.assert_array_equal(result, 36 * X)
    assert (pool.used_bytes, pool.reserved_bytes) == (2 * X.nbytes, 5 * X.nbytes)
    pool.trim()
    assert pool.reserved_bytes == 2 * X.nbytes


def test_other_libraries_get_the_default_pool():
    result = programs.sixfold()(Foreign(to_device(X)))
    assert default_pool(0).used_bytes == X.nbytes
    del result
    assert default_pool(0).used_bytes == 0
