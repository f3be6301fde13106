"""Graphs, on whichever back end is here. test_cuda.py also runs these against the stand-in."""

import gc
import itertools

import numpy as np
import pytest

from tests.kernels.speed.programs import Gemm, build
from tests.runtime import programs
from tilegen import ArgumentError
from tilegen.hardware.targets import find_target
from tilegen.runtime import Pool
from tilegen.runtime.graph.api import Graph

pytestmark = pytest.mark.numeric

X = np.arange(64, dtype=np.float32)
FLAGS = ["auto_free_on_launch", "upload", "device_launch", "use_node_priority"]


@pytest.fixture
def pool():
    return Pool()


@pytest.fixture
def hopper(native):
    if not find_target(native).has_tma:
        pytest.skip("this GPU has neither TMA nor clusters")
    return native


def run(graph, **flags):
    executable = graph.instantiate(**flags)
    executable.launch()
    executable.synchronize()
    return executable


def test_every_kind_of_node_in_a_diamond(pool, native):
    x, y, staged, landed = pool.array(0 * X), pool.array(X), X.copy(), 0 * X
    inner, graph, seen = Graph(), Graph(), []
    inner.call(programs.axpy(native), x, y, 10.0, after=inner.memset(y, 2))
    start = graph.host(lambda: np.add(staged, 1, out=staged))
    upload = graph.memcpy(x, staged, after=start)
    left = graph.call(programs.sixfold(native), x, after=upload)
    right = graph.child(inner, after=[upload, upload])
    join = graph.empty(after=[left, right])
    total = graph.call(programs.axpy(native), left.result, y, 1, after=join)
    graph.host(lambda: seen.append(landed.copy()), after=graph.memcpy(landed, y, after=total))
    executable = graph.instantiate()
    assert not seen
    executable.launch(), executable.launch()
    executable.synchronize()
    np.testing.assert_array_equal(seen, [2 + 16 * (X + 1), 2 + 16 * (X + 2)])


@pytest.mark.parametrize("on_host", [False, True])
def test_captured_calls_run_only_at_a_launch_and_see_new_contents(pool, native, on_host):
    x, y = (X.copy(), 0 * X) if on_host else (pool.array(X), pool.array(0 * X))
    graph, sixfold, axpy = Graph(), programs.sixfold(native), programs.axpy(native)
    with graph.capture() as nodes:
        axpy(sixfold(sixfold(x)), y, 1.0)
    assert tuple(nodes) == graph.nodes and len(nodes) == 3
    np.testing.assert_array_equal(y, 0)
    executable = run(graph)
    axpy(y, x, 1.0)
    executable.launch()
    np.testing.assert_array_equal(y, 36 * X + 36 * 37 * X)


def test_updates_reach_later_launches_only(pool, native):
    x, other, y = pool.array(X), pool.array(X[:40] + 1), pool.array(0 * X)
    inner, graph, seen = Graph(), Graph(), []
    node = inner.call(programs.axpy(native), x, y, 1.0)
    note = graph.host(seen.append, "old", after=graph.child(inner))
    executable, untouched = graph.instantiate(), graph.instantiate()
    executable.launch()
    for args in [(other, y[:40], 100.0), (x[:0], y[:0], 5.0), (x, y, 2.0)]:
        executable.update(node, *args)
        executable.launch()
        executable.update(note, "new")
    untouched.launch()
    untouched.synchronize()
    np.testing.assert_array_equal(y, 4 * X + 100 * (X + 1) * (X < 40))
    assert seen == ["old", "old", "new", "new", "old"]


def test_an_update_encodes_tensor_maps_again_and_keeps_the_output(pool, hopper):
    matrix, graph = pool.array(X.reshape(8, 8)), Graph()
    node = graph.call(programs.tile(hopper), matrix[:4])
    executable = run(graph)
    np.testing.assert_array_equal(node.result, X[:32].reshape(4, 8))
    executable.update(node, matrix[5:])
    executable.launch()
    np.testing.assert_array_equal(node.result, np.append(X[40:], [0] * 8).reshape(4, 8))


def test_clusters(pool, hopper):
    y, graph = pool.empty(8, "int32"), Graph()
    graph.call(programs.ranks(8, 4, hopper, outputs=()), y)
    run(graph)
    np.testing.assert_array_equal(y, [0, 1, 2, 3] * 2)


def test_a_graph_keeps_its_buffers_alive_and_then_frees_them(pool, native):
    graph, result = Graph(), 0 * X
    node = graph.call(programs.sixfold(native), pool.array(X))
    graph.memcpy(result, node.result, after=node)
    executable = graph.instantiate()
    del graph, node
    gc.collect()
    assert pool.used_bytes >= X.nbytes
    pool.array(-X)
    executable.launch()
    del executable
    np.testing.assert_array_equal(result, 6 * X)
    gc.collect()
    assert pool.used_bytes == 0


@pytest.mark.parametrize("index", [np.s_[...], np.s_[1, 2, 3:5], np.s_[:, 1], np.s_[1:, 1:3, 2:7]])
def test_pitched_copies_leave_their_surroundings_alone(pool, index):
    values = np.arange(3 * 4 * 8, dtype=np.int16).reshape(3, 4, 8)
    first, second = pool.array(0 * values), pool.empty(values[index].shape, "int16")
    result, expected, graph = np.full_like(values, -1), np.full_like(values, -1), Graph()
    node = graph.memcpy(first[index], values[index])
    node = graph.memcpy(second, first[index], after=node)
    graph.memcpy(result[index], second, after=node)
    run(graph)
    expected[index] = values[index]
    np.testing.assert_array_equal(result, expected)
    np.testing.assert_array_equal(first, np.maximum(expected, 0))


@pytest.mark.parametrize(
    ("dtype", "value"), [("uint8", 200), ("float16", -1.5), ("float32", 0.1), ("int64", -1)]
)
def test_pitched_memsets_and_their_updates(pool, dtype, value):
    expected = np.ones((6, 10), dtype)
    array, on_host, graph = pool.array(expected), expected.copy(), Graph()
    node = graph.memset(array[1:4, 2:9], value)
    graph.memset(on_host[1:4, 2:9], value)
    graph.memset(array[:0], value)
    executable = run(graph)
    expected[1:4, 2:9] = value
    np.testing.assert_array_equal(on_host, expected)
    executable.update(node, array[4:, :1], 0)
    executable.launch()
    expected[4:, :1] = 0
    np.testing.assert_array_equal(array, expected)


def test_all_flags_alone_and_together(pool, native):
    x, y, graph = pool.array(X), pool.array(0 * X), Graph()
    graph.call(programs.axpy(native), x, y, 1.0, priority=-1, after=graph.empty())
    sets = [names for count in (1, 3) for names in itertools.combinations(FLAGS, count)]
    for names in sets:
        if {"auto_free_on_launch", "device_launch"} <= set(names):
            with pytest.raises(ArgumentError, match="cannot be combined"):
                run(graph, **dict.fromkeys(names, True))
        else:
            run(graph, **dict.fromkeys(names, True))
    np.testing.assert_array_equal(y, 6 * X)


def test_a_host_nodes_exception_reaches_the_caller(pool):
    graph = Graph()
    graph.host(divmod, 1, 0, after=graph.memset(pool.array(X)))
    with pytest.raises(ZeroDivisionError):
        run(graph)


def test_the_simulator_does_not_hide_a_missing_dependency(monkeypatch, native):
    monkeypatch.setenv("TILEGEN_BACKEND", "sim")
    x, graph = X.copy(), Graph()
    graph.memset(x, 1)
    node = graph.call(programs.sixfold(native), x)
    run(graph)
    np.testing.assert_array_equal(node.result, 6 * X)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda g, x: g.empty(after=Graph().empty()), "nodes of this graph"),
        (lambda g, x: g.call(print, x), "not a compiled kernel"),
        (lambda g, x: g.memcpy(x, X[:8]), r"float32\[64\], but the source is float32\[8\]"),
        (lambda g, x: g.memcpy(x[:8], x[4:12]), "overlaps the source"),
        (lambda g, x: g.memcpy(X.reshape(8, 8).copy(), X.reshape(8, 8).T[::-1]), "not a pitched"),
        (lambda g, x: g.memcpy(np.broadcast_to(X, 64), x), "read-only"),
        (lambda g, x: g.memset(np.ones((4, 4, 4))[:, :2, :2]), "at most 2 dimensions"),
        (lambda g, x: g.memset(np.ones(4), 1.0), "at most 4 bytes"),
        (lambda g, x: g.memset(np.ones(4, "u1"), 256), "256 is not a uint8"),
        (lambda g, x: g.memset(np.ones(4, "i4"), 0.5), "0.5 is not a int32"),
        (lambda g, x: g.memset([1, 2]), "the destination: it is a list"),
        (lambda g, x: (g.host(print), g.instantiate(device_launch=True)), "no host node"),
        (lambda g, x: g.instantiate().update(g.memset(x), x, 1), "node of this graph"),
    ],
)
def test_misuse_is_named(pool, misuse, message):
    with pytest.raises(ArgumentError, match=message):
        misuse(Graph(), pool.array(X))


def test_a_refused_update_changes_nothing(pool, native):
    x, graph = pool.array(X), Graph()
    node = graph.call(programs.sixfold(native), x)
    executable = graph.instantiate()
    with pytest.raises(ArgumentError, match=r"output y would change from shape \(64,\) to \(8,\)"):
        executable.update(node, x[:8])
    with pytest.raises(ArgumentError, match="its own output"):
        executable.update(node, node.result)
    executable.launch()
    np.testing.assert_array_equal(node.result, 6 * X)


def test_a_graph_clears_the_counts_of_a_shared_sum_at_each_launch():
    """The update to a single trip leaves nothing to share, and so no workspace."""
    gemm, pool, graph = Gemm((64, 64, 0), (64, 64, 32), dynamic="K"), Pool(), Graph()
    kernel = build(gemm.function(), "sm_90a", stream_k=True)
    calls = [gemm.arguments((64, 64, depth)) for depth in (96, 32, 64)]
    c = pool.array(calls[0][3])
    node = graph.call(kernel, *map(pool.array, calls[0][:3]), c)
    executable = graph.instantiate()
    for a, b, bias, _ in calls:
        for sign in (1, -1):
            executable.update(node, *map(pool.array, (sign * a, b, bias)), c)
            executable.launch()
            executable.synchronize()
            np.testing.assert_array_equal(c, sign * a.astype(float) @ b)
