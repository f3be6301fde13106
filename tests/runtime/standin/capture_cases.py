"""Whatever the garbage collector frees, and whenever, a graph capture goes on unharmed."""

import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from tests.runtime import programs
from tests.runtime.standin import driver as standin
from tests.runtime.standin.fixtures import Foreign, capture, handles, replay, to_device, to_host
from tilegen import Graph, KernelError
from tilegen.runtime import Pool
from tilegen.runtime.backend import gpu_at
from tilegen.runtime.call.arrays import view_of
from tilegen.runtime.cuda import driver

X = np.arange(64, dtype=np.float32)


def exported(pool, stream=None):
    return view_of(Foreign(pool.array(X, stream)))


def garbage(stream, target="sm_90a"):
    """One of each thing that has a finalizer, in a cycle, and more exports than are ever held."""
    pool, graph = Pool(), Graph()
    graph.call(programs.sixfold(target), pool.array(X))
    (executable := graph.instantiate()).launch()
    things = [to_device(X), Pool(), pool.array(X, stream), executable]
    things += [things, *(exported(pool) for _ in range(20))]
    return things


def on_another_thread(function):
    with ThreadPoolExecutor(1) as threads:
        return threads.submit(function).result()


@pytest.mark.parametrize("name", ["cuCtxSynchronize", "cuStreamSynchronize"])
def test_the_stand_in_lets_a_wait_on_any_thread_break_a_capture(new_stream, name):
    def wait():
        with gpu_at(0).current(), pytest.raises(KernelError, match="CAPTURE_UNSUPPORTED"):
            driver.call(name, *[0] * ("Stream" in name))

    with pytest.raises(KernelError, match="CAPTURE_INVALIDATED"), capture(stream := new_stream()):
        on_another_thread(wait)
    del standin.objects[standin.objects[stream].graph]


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("collect", [gc.collect, lambda: on_another_thread(gc.collect)])
def test_another_librarys_capture(new_stream, collect, blocking):
    kernel, stream, pool = programs.sixfold(), new_stream(blocking), Pool()
    x, things = pool.array(X, stream), garbage(stream)
    kernel(x)
    with capture(stream) as graph:
        del things
        collect()
        y = kernel(x)
    assert set(standin.refusals) <= {"cuStreamIsCapturing"}
    with replay(graph, stream):
        np.testing.assert_array_equal(y, 6 * X)
    # What was put off has been done by the program's next wait.
    x.wait()
    assert handles()["pool"] == 1


def test_a_graph_frees_the_workspace_that_it_allocates(new_stream):
    kernel, stream = programs.sixfold(), new_stream()
    kernel(x := Pool().array(X, stream))
    with capture(stream) as graph:
        kernel(x)
    kinds = [node.kind for node in standin.objects[int(graph[0])].nodes.values()]
    with replay(graph, stream):
        assert kinds.count("alloc") == kinds.count("free") == 2


def test_no_call_waits_for_the_gpu_while_pytorch_captures_on_another_thread(torch, new_stream):
    stream, pool = new_stream(), Pool()
    torch.cuda.graph = SimpleNamespace(default_capture_stream=SimpleNamespace(cuda_stream=stream))
    things = [exported(pool) for _ in range(20)]
    with capture(stream, mode=1) as graph:
        things.clear()
        on_another_thread(lambda: pool.array(X))
    with replay(graph, stream):
        assert not standin.refusals


def test_our_own_capture(monkeypatch):
    kernel, pool, graph = programs.sixfold(), Pool(), Graph()
    node, things = graph.call(kernel, pool.array(X)), [garbage(None)]
    launcher = type(kernel._runner.launcher(node.operation.invocation.plan, gpu_at(0)))

    def send(self, packets, send=launcher.send):
        things.clear()
        gc.collect()
        on_another_thread(lambda: pool.array(X))
        send(self, packets)

    monkeypatch.setattr(launcher, "send", send)
    graph.instantiate().launch()
    np.testing.assert_array_equal(node.result, 6 * X)
    assert not things and not standin.refusals


def test_a_host_node_that_frees_device_memory_calls_no_driver():
    things, graph = [to_device(X), Pool().array(X)], Graph()
    graph.host(things.clear, after=graph.memset(Pool().array(X)))
    (executable := graph.instantiate()).launch()
    executable.synchronize()
    assert not things and not standin.refusals


def test_an_exported_array_outlasts_its_use_on_a_stream_that_we_never_saw(new_stream):
    pool, y, stream = Pool(), to_device(0 * X), new_stream()
    kernel, x = programs.axpy(), exported(pool)
    invocation = kernel._runner.prepare([x, y, 1.0])
    kernel._runner.enqueue(invocation, gpu_at(0), invocation.arrays, stream)
    del x, invocation
    pool.array(-X)
    assert not standin.calls["cuCtxSynchronize"]
    pool.trim()
    np.testing.assert_array_equal(to_host(y), X)


def test_a_loop_that_exports_its_results_holds_bounded_memory():
    kernel, x = programs.sixfold(), Foreign(to_device(X))
    for _ in range(50):
        kernel(x)
        assert len(standin.allocations) <= 20
    assert 1 <= standin.calls["cuCtxSynchronize"] <= 4
