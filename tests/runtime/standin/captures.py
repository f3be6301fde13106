"""The stand-in's stream captures, and the calls that break them.

cuda.h gives cudaMalloc as its one example of a "potentially unsafe" call. Here that is any call
that allocates, frees or waits and that a capture does not record.
"""

import ctypes
import threading

from tests.runtime.standin import driver
from tests.runtime.standin.driver import (
    CAPTURE_IMPLICIT,
    CAPTURE_INVALIDATED,
    CAPTURE_UNSUPPORTED,
    INVALID_VALUE,
    NOT_PERMITTED,
    need,
)
from tests.runtime.standin.graphs import _after, add

ILLEGAL_STATE = 401
GLOBAL, THREAD_LOCAL, RELAXED = range(3)
UNSAFE = ("cuMemAlloc", "cuMemFree", "cuMemPool", "cuMemcpyHtoD", "cuMemcpyDtoH", "cuModuleLoad")
UNSAFE += ("cuArray", "cuTexObject", "cuSurfObject", "cuGraphExecDestroy")
UNSAFE += ("cuStreamSynchronize", "cuEventSynchronize", "cuEventQuery")

#: The streams that are capturing, by handle.
active = {}


def _forbid(streams, status, rule):
    for stream in streams:
        stream.invalidated = True
    need(not streams, status, rule)


def _in_context():
    return [stream for stream in active.values() if stream.context is driver._context()]


def check_captures(name, args):
    called_back = getattr(driver._thread, "in_host_function", False)
    need(not called_back, NOT_PERMITTED, "a host function may make no CUDA call")
    if not active:
        return
    if name == "cuCtxSynchronize":
        _forbid(_in_context(), CAPTURE_UNSUPPORTED, "a stream of the context is capturing")
    mode = getattr(driver._thread, "mode", GLOBAL)
    recorded = name.endswith("Async") and args[-1] in active
    if name.startswith(UNSAFE) and not recorded and mode != RELAXED:
        broken = [
            stream
            for stream in active.values()
            if stream.mode == mode == GLOBAL
            or (stream.mode != RELAXED and stream.thread is threading.current_thread())
        ]
        _forbid(broken, CAPTURE_UNSUPPORTED, "unsafe during a capture")


def check_stream(stream):
    """For a call that a capture cannot record."""
    if stream in active:
        _forbid([active[stream]], CAPTURE_UNSUPPORTED, "the stream is capturing")
    if stream <= 1:
        blocking = [found for found in _in_context() if found.blocking]
        _forbid(blocking, CAPTURE_IMPLICIT, "a blocking stream is capturing")


def cuThreadExchangeStreamCaptureMode(address):
    mode = ctypes.c_int.from_address(address)
    need(0 <= mode.value <= RELAXED, INVALID_VALUE, "no such mode")
    mode.value, driver._thread.mode = getattr(driver._thread, "mode", GLOBAL), mode.value


def cuStreamIsCapturing(stream, result):
    if stream <= 1:
        blocked = any(found.blocking for found in _in_context())
        need(not blocked, CAPTURE_IMPLICIT, "a blocking stream is capturing, and goes on")
    found = stream > 1 and driver._get(stream, "stream")
    driver._put(result, 1 + found.invalidated if stream in active else 0, ctypes.c_int)


def cuStreamBeginCapture(stream, mode):
    graph = driver._new("graph", context=driver._context(), nodes={}, owned=[])
    cuStreamBeginCaptureToGraph(stream, graph, 0, 0, 0, mode)


def cuStreamBeginCaptureToGraph(stream, handle, address, edges, count, mode):
    need(stream > 1, CAPTURE_UNSUPPORTED, "the default stream cannot capture")
    found, graph = driver._get(stream, "stream"), driver._get(handle, "graph")
    need(not found.capture, ILLEGAL_STATE, "the stream is capturing already")
    need(not edges or not any(ctypes.string_at(edges, 8 * count)), INVALID_VALUE, "edge data")
    need(mode <= 2, INVALID_VALUE, "no such mode")
    ends = _after(graph, address, count)

    def capture(kind, run, fixed):
        ends[:] = [add(graph, list(ends), kind, run, fixed)]

    found.capture, found.graph, found.ends = capture, handle, ends
    found.mode, found.thread, found.invalidated = mode, threading.current_thread(), False
    active[stream] = found


def cuStreamGetCaptureInfo(stream, status, identity, graph, ends, edges, count):
    found = driver._get(stream, "stream")
    driver._put(status, bool(found.capture), ctypes.c_int)
    if found.capture:
        size = len(found.ends)
        found.shown = (ctypes.c_uint64 * size)(*found.ends), (ctypes.c_uint64 * size)()
        values = (1, found.graph, *map(ctypes.addressof, found.shown), size)
        for address, value in zip((identity, graph, ends, edges, count), values, strict=True):
            if address:
                driver._put(address, value)


def cuStreamEndCapture(stream, result):
    found = driver._get(stream, "stream")
    need(found.capture, ILLEGAL_STATE, "the stream is not capturing")
    found.capture = None
    del active[stream]
    for array in getattr(found, "shown", ()):
        ctypes.memset(array, 0xA5, ctypes.sizeof(array))
    need(not found.invalidated, CAPTURE_INVALIDATED, "a call has broken the capture")
    driver._put(result, found.graph)
