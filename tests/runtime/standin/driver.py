"""The stand-in driver's behaviour, written from cuda.h and sharing no rule with tilegen.

Device addresses cannot be read from the host, and a stream's work waits until something that cuda.h
says must wait for it, so a missing copy or a missing synchronisation gives a wrong result.

STANDIN_GPUS lists the compute capabilities, and STANDIN_VERSION is the driver's CUDA version.
"""

import collections
import contextlib
import ctypes
import functools
import itertools
import math
import os
import re
import struct
import sys
import threading
from types import SimpleNamespace

import numpy as np

from tests.runtime.standin import tensor_maps

INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, NO_DEVICE, INVALID_DEVICE = 1, 2, 3, 100, 101
INVALID_IMAGE, INVALID_CONTEXT, NO_BINARY_FOR_GPU, INVALID_HANDLE = 200, 201, 209, 400
NOT_FOUND, NOT_READY, ILLEGAL_ADDRESS, COOPERATIVE_LAUNCH_TOO_LARGE = 500, 600, 700, 720
NOT_PERMITTED, NOT_SUPPORTED, CAPTURE_UNSUPPORTED, INVALID_CLUSTER_SIZE = 800, 801, 900, 912
UNSUPPORTED_PTX_VERSION, CAPTURE_INVALIDATED, CAPTURE_IMPLICIT = 222, 901, 906
#: Made-up times, so that a timer's arithmetic can be checked.
LAUNCH_MS, MEMSET_MS = 0.25, 1.0

CAPABILITIES = [int(text) for text in os.environ.get("STANDIN_GPUS", "90").split(",") if text]
#: Each allocation has this much of the address space to itself.
LARGEST = 1 << 36
STAGING_BYTES = 1 << 20
VERSION = int(os.environ.get("STANDIN_VERSION", "13000"))
SMS = {80: 108, 90: 114, 100: 148}
OPT_IN_BYTES = {80: 166912, 90: 232448, 100: 232448}

#: What the tests look at.
calls = collections.Counter()
launches = []
allocations = {}
objects = {}
#: The calls that were refused.
refusals = []
#: A status for the next call of each name to fail with.
failures = {}
#: With `run` false, launches are only counted, so that a test can make very many.
kernels = SimpleNamespace(run=True)

_lock = threading.RLock()
_thread = threading.local()
_handles = itertools.count(0x1000, 0x10)
_addresses = itertools.count(1 << 52, LARGEST)
_contexts = {}
_initialised = False
_simulate = None
_message = ctypes.create_string_buffer(b"refused by the stand-in")


class Refusal(Exception):
    pass


def need(holds, status, rule):
    if not holds:
        raise Refusal(status, rule)


@functools.cache
def _implementation(name):
    from tests.runtime.standin import captures, graphs, images, pools

    return (vars(captures) | vars(graphs) | vars(images) | vars(pools) | globals())[name]


def dispatch(name, address, count):
    args = (ctypes.c_uint64 * count).from_address(address)[:]
    with _lock:
        calls[name] += 1
        try:
            need(name not in failures, failures.pop(name, 0), "the test asked for it")
            early = name in ("cuInit", "cuDriverGetVersion", "cuGetErrorString")
            need(_initialised or early, NOT_INITIALIZED, "cuInit comes first")
            _implementation("check_captures")(name, args)
            _implementation(name)(*args)
        except Refusal as refusal:
            refusals.append(name)
            print(f"stand-in: {name}: {refusal.args[1]}", file=sys.stderr)
            return refusal.args[0]
    return 0


def _put(address, value, kind=ctypes.c_uint64):
    need(address, INVALID_VALUE, "a result needs somewhere to go")
    kind.from_address(address).value = value


def _new(kind, handle=None, **fields):
    objects[handle := handle or next(_handles)] = SimpleNamespace(kind=kind, **fields)
    return handle


def _get(handle, kind):
    found = objects.get(handle)
    need(found and found.kind == kind, INVALID_HANDLE, f"{handle:#x} is no {kind}")
    need(found.context is _context(), INVALID_HANDLE, f"the {kind} is another context's")
    return found


def _destroy(handle, kind):
    _get(handle, kind)
    del objects[handle]


def _stack():
    return _thread.__dict__.setdefault("stack", [])


def _context():
    need(_stack(), INVALID_CONTEXT, "no context is current")
    context = objects[_stack()[-1]]
    need(not context.fault, ILLEGAL_ADDRESS, context.fault)
    return context


def _queue(stream):
    _implementation("check_stream")(stream)
    return _context().queue if stream in (0, 1) else _get(stream, "stream").queue


def _submit(stream, kind, run, fixed=None):
    if stream > 1 and (capture := _get(stream, "stream").capture):
        capture(kind, run, fixed)
    else:
        _queue(stream).append(run)


def _drain(queue, until=None):
    while queue and (until is None or until in queue):
        queue.popleft()()
        _context()


def base(address):
    return address - address % LARGEST


def memory(address, size=0):
    """The bytes from a device address to the end of its allocation."""
    found = allocations.get(base(address))
    offset = address % LARGEST
    need(found and offset + size <= found.data.size, INVALID_VALUE, "outside every allocation")
    need(found.context is _context(), INVALID_VALUE, "the memory is another device's")
    return found.data[offset:]


def cuInit(flags):
    global _initialised, _simulate
    from tilegen import sim

    # Taken now, so that a test that patches the simulator sees no more of a launch than on a card.
    _simulate = sim.run
    need(flags == 0, INVALID_VALUE, "flags must be 0")
    need(CAPABILITIES, NO_DEVICE, "there is no device")
    _initialised = True


def cuDriverGetVersion(result):
    _put(result, VERSION, ctypes.c_int)


def cuGetErrorString(status, result):
    _put(result, ctypes.addressof(_message))


def cuDeviceGetCount(result):
    _put(result, len(CAPABILITIES), ctypes.c_int)


def cuDeviceGet(result, ordinal):
    need(ordinal < len(CAPABILITIES), INVALID_DEVICE, "no such device")
    _put(result, ordinal, ctypes.c_int)


def cuDeviceGetName(result, size, device):
    ctypes.memmove(result, b"Stand-in\0", min(size, 9))


def cuDeviceGetAttribute(result, attribute, device):
    capability = CAPABILITIES[device]
    values = {16: SMS.get(capability, 1), 75: capability // 10, 76: capability % 10}
    need(attribute in values, INVALID_VALUE, f"attribute {attribute} is not modelled")
    _put(result, values[attribute], ctypes.c_int)


def cuDevicePrimaryCtxRetain(result, device):
    if device not in _contexts:
        fields = {"capability": CAPABILITIES[device], "queue": collections.deque()}
        _contexts[device] = _new("context", device=device, fault="", clock=0.0, **fields)
    _put(result, _contexts[device])


def cuCtxGetCurrent(result):
    _put(result, _stack()[-1] if _stack() else 0)


def cuCtxGetDevice(result):
    _put(result, _context().device, ctypes.c_int)


def cuCtxPushCurrent(handle):
    need(handle in _contexts.values(), INVALID_CONTEXT, "not a context")
    _stack().append(handle)


def cuCtxPopCurrent(result):
    need(_stack(), INVALID_CONTEXT, "no context is current")
    _put(result, _stack().pop())


def cuCtxSynchronize(_=0):
    _drain(_context().queue)
    for found in list(objects.values()):
        if found.kind == "stream" and found.context is _context():
            _drain(found.queue)


def cuStreamCreate(result, flags):
    need(flags <= 1, INVALID_VALUE, "unknown flags")
    # A blocking stream and the default one wait for each other.
    queue = collections.deque() if flags else _context().queue
    _put(result, _new("stream", context=_context(), queue=queue, capture=None, blocking=not flags))


def cuStreamDestroy(stream):
    _drain(_queue(stream))
    _destroy(stream, "stream")


def cuStreamSynchronize(stream):
    from tests.runtime.standin import pools

    _drain(_queue(stream))
    for found in list(objects.values()):
        if found.kind == "pool":
            pools.release(found, found.values[pools.THRESHOLD])


def cuEventCreate(result, flags):
    _put(result, _new("event", context=_context(), time=None, mark=None))


def cuEventRecord(handle, stream):
    event = _get(handle, "event")
    event.mark = (_queue(stream), lambda: setattr(event, "time", event.context.clock))
    event.mark[0].append(event.mark[1])


def cuStreamWaitEvent(stream, handle, flags):
    need(flags == 0, INVALID_VALUE, "flags are not modelled")
    mark, queue = _get(handle, "event").mark, _queue(stream)
    if mark:
        queue.append(lambda: _drain(*mark))


def cuEventQuery(handle):
    mark = _get(handle, "event").mark
    need(not mark or mark[1] not in mark[0], NOT_READY, "the event has not completed")


def cuEventSynchronize(handle):
    if mark := _get(handle, "event").mark:
        _drain(*mark)


def cuEventElapsedTime(result, start, end):
    times = [_get(handle, "event").time for handle in (start, end)]
    need(None not in times, NOT_READY, "an event has not completed")
    _put(result, times[1] - times[0], ctypes.c_float)


def cuEventDestroy(handle):
    _destroy(handle, "event")


def allocate(size, address=None):
    need(size, INVALID_VALUE, "the size is 0")
    need(size < LARGEST, OUT_OF_MEMORY, "too large")
    data = np.empty(size + 256, np.uint8)
    data = data[-data.ctypes.data % 256 :][:size]
    data[: 1 << 20] = 0xA5
    address = address or next(_addresses)
    allocations[address] = SimpleNamespace(context=_context(), data=data, pool=None, ready=True)
    return address


def cuMemAlloc(result, size):
    _put(result, allocate(size))


def cuMemFree(address):
    need(address in allocations, INVALID_VALUE, "not an allocation")
    # cuda.h says only that this "may" synchronise, so work that is still queued finds it spoiled.
    memory(address)[: 1 << 20] = 0xA5
    del allocations[address]


def cuMemcpyHtoD(destination, source, size):
    target, direct = memory(destination, size), max(size - STAGING_BYTES, 0)
    _drain(_queue(0))
    need(allocations[base(destination)].ready, INVALID_VALUE, "not yet allocated")
    # The call returns once the last part has been staged, which lands only later.
    ctypes.memmove(target.ctypes.data, source, direct)
    staged = np.frombuffer(ctypes.string_at(source + direct, size - direct), np.uint8)
    _queue(0).append(lambda: np.copyto(target[direct:size], staged))


def cuMemcpyDtoH(destination, source, size):
    _drain(_queue(0))
    ctypes.memmove(destination, memory(source, size).ctypes.data, size)


def cuMemcpyDtoDAsync(destination, source, size, stream):
    target, origin = memory(destination, size), memory(source, size)
    _submit(stream, "memcpy", lambda: np.copyto(target[:size], origin[:size]))


def cuMemsetD8Async(destination, byte, size, stream):
    target, context = memory(destination, size), _context()

    def fill():
        target[:size] = byte
        context.clock += MEMSET_MS

    _submit(stream, "memset", fill)


def _sections(image):
    table, _, _, _, _, size, count, names = struct.unpack("<QI6H", ctypes.string_at(image + 40, 24))
    headers = [
        struct.unpack("<IIQQQQ", ctypes.string_at(image + table + size * index, 40))
        for index in range(count)
    ]
    strings = image + headers[names][4]
    return {ctypes.string_at(strings + h[0]).decode(): (image + h[4], h[5]) for h in headers}


def cuModuleLoadData(result, image):
    context, is_cubin = _context(), ctypes.string_at(image, 4) == b"\x7fELF"
    sections = _sections(image) if is_cubin else {}
    # With line information, a cubin carries its own PTX.
    text = ctypes.string_at(*sections[".nv_debug_ptx_txt"] if is_cubin else [image])
    ptx = text.decode().replace("\0", "\n")
    target = re.search(r"\.target sm_(\d+)(a?)", ptx)
    need(target, INVALID_IMAGE, "neither a cubin nor PTX")
    built, have = int(target[1]), context.capability
    fits = built == have if target[2] else built <= have
    need(
        fits and (not is_cubin or built // 10 == have // 10),
        NO_BINARY_FOR_GPU,
        f"{target[0]} on a {have}",
    )
    if not is_cubin:
        version = tuple(map(int, re.search(r"\.version (\d+)\.(\d+)", ptx).groups()))
        need(version <= (9, (VERSION - 13000) // 10), UNSUPPORTED_PTX_VERSION, f"PTX {version}")
    # From sm_90 on, these sections also count the 1 KiB that the driver reserves.
    static = {name: max(size - 1024 * (built >= 90), 0) for name, (_, size) in sections.items()}
    _put(result, _new("module", context=context, ptx=ptx, static=static, functions={}))


def cuModuleGetFunction(result, handle, name):
    module, name = _get(handle, "module"), ctypes.string_at(name).decode()
    entry = re.search(rf"\.entry {re.escape(name)}\s*\((.*?)\)", module.ptx, re.DOTALL)
    need(entry, NOT_FOUND, f"no entry {name}")
    if name not in module.functions:
        declared = re.findall(r"\.[busf](\d+)\b[^,\[]*(?:\[(\d+)\])?", entry[1])
        static = module.static.get(f".nv.shared.{name}", 0)
        module.functions[name] = _new(
            "function",
            context=module.context,
            ptx=module.ptx,
            name=name,
            sizes=[int(bits) // 8 * int(count or 1) for bits, count in declared],
            static=static,
            dynamic_limit=48 * 1024 - static,
            cluster_limit=8,
        )
    _put(result, module.functions[name])


def cuFuncSetAttribute(handle, attribute, value):
    function = _get(handle, "function")
    need(attribute in (8, 14), INVALID_VALUE, f"attribute {attribute} is not modelled")
    if attribute == 8:
        most = OPT_IN_BYTES[function.context.capability]
        need(value + function.static <= most, INVALID_VALUE, "beyond the opt-in limit")
        function.dynamic_limit = value
    else:
        function.cluster_limit = 16 if value else 8


def cuTensorMapEncodeTiled(result, *arguments):
    _encode(tensor_maps.read, result, arguments)


def cuTensorMapEncodeIm2col(result, *arguments):
    _encode(tensor_maps.read_im2col, result, arguments)


def _encode(read, result, arguments):
    need(_context().capability >= 90, NOT_SUPPORTED, "tensor maps need compute capability 9.0")
    need(result % 64 == 0, INVALID_VALUE, "the map must be aligned to 64 bytes")
    fields, broken = read(*arguments)
    need(not broken, INVALID_VALUE, broken)
    handle = _new("map", context=_context(), address=arguments[2], fields=fields)
    # The second word has every bit set, so that tests can see which ones are cleared.
    ctypes.memmove(result, struct.pack("<Qq112x", handle, -1), 128)


def _read_config(address):
    *sizes, shared, stream, attributes, count = struct.unpack(
        "<7I4xQQI", ctypes.string_at(address, 52)
    )
    config = SimpleNamespace(grid=tuple(sizes[:3]), block=tuple(sizes[3:]), stream=stream)
    config.shared_bytes, config.cluster, config.cooperative = shared, (1, 1, 1), False
    config.programmatic, config.priority = False, 0
    for index in range(count):
        code, *value = struct.unpack("<I4x3i", ctypes.string_at(attributes + 72 * index, 20))
        need(code in (2, 4, 6, 8), INVALID_VALUE, f"launch attribute {code} is not modelled")
        if code == 2:
            config.cooperative = bool(value[0])
        elif code == 6:
            config.programmatic = bool(value[0])
        elif code == 8:
            config.priority = value[0]
        else:
            need(_context().capability >= 90, INVALID_VALUE, "clusters need capability 9.0")
            config.cluster = tuple(value)
    return config


def _argument(raw):
    from tilegen import TensorMap

    if len(raw) == 128:
        found = _get(int.from_bytes(raw[:8], "little"), "map")
        make = TensorMap if "box_dim" in found.fields else TensorMap.im2col
        return make(memory(found.address), **found.fields, allow_overlap=True)
    value = np.frombuffer(raw, f"u{len(raw)}")[0]
    if (found := objects.get(int(value))) and found.kind == "image":
        return found.image
    return memory(int(value)) if base(int(value)) in allocations else value


def cuLaunchKernelEx(address, handle, parameters, extra):
    function = _get(handle, "function")
    if not kernels.run:
        return
    from tilegen import KernelError, Launch

    config = _read_config(address)
    grid, block, cluster, context = config.grid, config.block, config.cluster, function.context
    need(not extra and (parameters or not function.sizes), INVALID_VALUE, "pass kernelParams")
    need(min(grid) > 0 and grid[0] < 2**31 and max(grid[1:]) < 2**16, INVALID_VALUE, "grid size")
    need(0 < math.prod(block) <= 1024 and block[2] <= 64, INVALID_VALUE, "block size")
    need(config.shared_bytes <= function.dynamic_limit, INVALID_VALUE, "shared memory, no opt-in")
    whole = min(cluster) > 0 and not any(g % c for g, c in zip(grid, cluster, strict=True))
    need(whole and math.prod(cluster) <= function.cluster_limit, INVALID_CLUSTER_SIZE, "cluster")
    resident = not config.cooperative or math.prod(grid) <= 32 * SMS[context.capability]
    need(resident, COOPERATIVE_LAUNCH_TOO_LARGE, "the blocks cannot all be resident")
    pointers = (ctypes.c_uint64 * len(function.sizes)).from_address(parameters)
    config.raw = [ctypes.string_at(*pair) for pair in zip(pointers, function.sizes, strict=True)]
    args = tuple(map(_argument, config.raw))
    launch = Launch(
        function.ptx,
        function.name,
        grid,
        block,
        cluster,
        config.shared_bytes,
        args,
        config.cooperative,
    )

    def run():
        context.clock += LAUNCH_MS
        try:
            # A kernel prints to the process's descriptor, and not through Python's stream.
            with open(1, "w", closefd=False) as out, contextlib.redirect_stdout(out):
                _simulate(launch, check=False)
        except KernelError as error:
            context.fault = str(error)

    _submit(config.stream, "kernel", run, (config.cooperative, config.priority))
    config.device = context.device
    launches.append(config)
