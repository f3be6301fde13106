"""The stand-in's graphs. A launch runs the last ready node first, to expose a missing edge."""

import ctypes
import struct
from types import SimpleNamespace

import numpy as np

from tests.runtime.standin import driver
from tests.runtime.standin.driver import INVALID_VALUE, NOT_SUPPORTED, need

UPDATE_FAILURE = 910
AUTO_FREE, UPLOAD, DEVICE_LAUNCH = 1, 2, 4
HOST, DEVICE = 1, 2


def _after(graph, address, count):
    handles = (ctypes.c_uint64 * count).from_address(address)[:] if count else []
    need(len(set(handles)) == count, INVALID_VALUE, "dependencies may not have duplicates")
    need(all(handle in graph.nodes for handle in handles), INVALID_VALUE, "another graph's node")
    return handles


def add(graph, after, kind, run, fixed=None):
    """`fixed` is what an update may not change."""
    handle = next(driver._handles)
    graph.nodes[handle] = SimpleNamespace(kind=kind, after=after, run=run, fixed=fixed)
    return handle


def _add(result, handle, address, count, *node):
    graph = driver._get(handle, "graph")
    driver._put(result, add(graph, _after(graph, address, count), *node))


def _run(nodes):
    done = []
    while len(done) < len(nodes):
        ready = [h for h, node in nodes.items() if h not in done and set(node.after) <= set(done)]
        done.append(ready[-1])
        nodes[ready[-1]].run()


def _outline(nodes):
    order = list(nodes)
    return [(n.kind, [order.index(h) for h in n.after], n.fixed) for n in nodes.values()]


def _kinds(outline):
    for kind, _, fixed in outline:
        # No host memory is pinned here, and the device cannot launch a copy of any other,
        # nor one of a CUDA array.
        pageable = kind == "memcpy" and (fixed is None or HOST in fixed)
        yield from _kinds(fixed) if kind == "child" else ["pageable" if pageable else kind]


def cuGraphCreate(result, flags):
    need(flags == 0, INVALID_VALUE, "flags must be 0")
    driver._put(result, driver._new("graph", context=driver._context(), nodes={}, owned=[]))


def cuGraphDestroy(handle):
    for address in driver._get(handle, "graph").owned:
        del driver.allocations[address]
    driver._destroy(handle, "graph")


def cuGraphAddEmptyNode(*place):
    _add(*place, "empty", lambda: None)


def cuGraphAddChildGraphNode(*args):
    clone = dict(driver._get(args[4], "graph").nodes)
    _add(*args[:4], "child", lambda: _run(clone), _outline(clone))


def cuGraphAddHostNode(*args):
    function, data = struct.unpack("<QQ", ctypes.string_at(args[4], 16))
    need(function, INVALID_VALUE, "the function is NULL")

    def run():
        driver._thread.in_host_function = True
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(data)
        driver._thread.in_host_function = False

    _add(*args[:4], "host", run)


def _rows(kind, address, shape, strides):
    """A view of pitched memory, made only when the node runs so that freed memory is noticed."""
    size = 1 + sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True))
    if kind == HOST:
        need(driver.base(address) not in driver.allocations, INVALID_VALUE, "not host memory")
        data = np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)
    else:
        data = driver.memory(address, size)
    return np.lib.stride_tricks.as_strided(data, shape, strides)


def cuGraphAddMemcpyNode(*args):
    need(driver.objects.get(args[5]) is driver._context(), INVALID_VALUE, "the wrong context")
    *sides, width, height, depth = struct.unpack("<22Q3Q", ctypes.string_at(args[4], 200))
    need(width and height and depth, INVALID_VALUE, "an empty copy")
    places = []
    for *origin, kind, host, device, array, reserved, pitch, rows in (sides[:11], sides[11:]):
        need(not any([*origin, array, reserved]), INVALID_VALUE, "offsets are not modelled")
        need(kind in (HOST, DEVICE), INVALID_VALUE, "the memory type")
        linear = (height, depth, pitch, rows) == (1, 1, 0, 0)
        need(linear or (width <= pitch < 2**31 and rows >= height), INVALID_VALUE, "pitch, height")
        address = host if kind == HOST else device
        places.append((kind, address, (depth, height, width), (rows * pitch, pitch, 1)))
        _rows(*places[-1])
    source, destination = places

    def copy():
        _rows(*destination)[...] = _rows(*source)

    _add(*args[:4], "memcpy", copy, (source[0], destination[0]))


def cuGraphAddMemsetNode(*args):
    need(driver.objects.get(args[5]) is driver._context(), INVALID_VALUE, "the wrong context")
    to, pitch, value, size, width, height = struct.unpack("<2Q2I2Q", ctypes.string_at(args[4], 40))
    need(size in (1, 2, 4) and to % size == 0, INVALID_VALUE, "the element size")
    need(width and height and (height == 1 or pitch >= width * size), INVALID_VALUE, "the extent")
    place = (DEVICE, to, (height, width, size), (pitch, size, 1))
    _rows(*place)

    def fill():
        _rows(*place)[...] = list(value.to_bytes(4, "little")[:size])

    _add(*args[:4], "memset", fill, place[2:] if height > 1 else None)


def cuGraphInstantiateWithParams(result, handle, parameters):
    nodes = dict(driver._get(handle, "graph").nodes)
    flags, stream = struct.unpack("<QQ", ctypes.string_at(parameters, 16))
    need(flags < 16, INVALID_VALUE, "unknown flags")
    if flags & UPLOAD:
        driver._queue(stream)
    if flags & DEVICE_LAUNCH:
        need(not flags & AUTO_FREE, INVALID_VALUE, "device launch excludes freeing on launch")
        kinds = set(_kinds(_outline(nodes)))
        need(kinds and kinds <= {"kernel", "memcpy", "memset"}, NOT_SUPPORTED, "device launch")
    fields = {"nodes": nodes, "flags": flags, "last": None}
    driver._put(result, driver._new("executable", context=driver._context(), **fields))


def cuGraphExecUpdate(handle, graph, result):
    executable, nodes = driver._get(handle, "executable"), dict(driver._get(graph, "graph").nodes)
    same = _outline(nodes) == _outline(executable.nodes)
    driver._put(result, not same, ctypes.c_int)
    need(same, UPDATE_FAILURE, "the topology or a fixed parameter has changed")
    executable.nodes = nodes


def cuGraphUpload(handle, stream):
    driver._get(handle, "executable")
    driver._queue(stream)


def cuGraphLaunch(handle, stream):
    executable, queue = driver._get(handle, "executable"), driver._queue(stream)
    nodes, previous = executable.nodes, executable.last

    def run():
        if previous:
            driver._drain(*previous)
        _run(nodes)

    queue.append(run)
    executable.last, executable.stream = (queue, run), stream


def cuGraphExecDestroy(handle):
    driver._destroy(handle, "executable")
