"""The stand-in's memory pools. Freed memory is spoiled only when its stream gets there."""

import ctypes
import struct

from tests.runtime.standin import captures, driver
from tests.runtime.standin.driver import INVALID_VALUE, need

THRESHOLD, RESERVED, RESERVED_HIGH, USED, USED_HIGH = range(4, 9)


def _kind(attribute):
    need(1 <= attribute <= 8, INVALID_VALUE, "no such attribute")
    return ctypes.c_int if attribute < THRESHOLD else ctypes.c_uint64


def _count(pool, attribute, size):
    pool.values[attribute] += size
    pool.values[attribute + 1] = max(pool.values[attribute], pool.values[attribute + 1])


def release(pool, keep):
    while pool.spare and pool.values[RESERVED] > keep:
        _count(pool, RESERVED, -pool.spare.pop()[0])


def cuMemPoolCreate(result, properties):
    kind, handles, place, device, rest = struct.unpack("<4i72s", ctypes.string_at(properties, 88))
    need((kind, handles, place) == (1, 0, 1), INVALID_VALUE, "only pinned device memory")
    need(device == driver._context().device and not any(rest), INVALID_VALUE, "device, reserved")
    values = dict.fromkeys(range(1, THRESHOLD), 1) | dict.fromkeys(range(THRESHOLD, 9), 0)
    driver._put(result, driver._new("pool", context=driver._context(), values=values, spare=[]))


def cuMemPoolDestroy(handle):
    driver._destroy(handle, "pool")


def cuMemPoolGetAttribute(handle, attribute, result):
    kind = _kind(attribute)
    driver._put(result, driver._get(handle, "pool").values[attribute], kind)


def cuMemPoolSetAttribute(handle, attribute, address):
    values, value = driver._get(handle, "pool").values, _kind(attribute).from_address(address).value
    need(attribute not in (RESERVED, USED), INVALID_VALUE, "this attribute is read-only")
    if attribute in (RESERVED_HIGH, USED_HIGH):
        need(value == 0, INVALID_VALUE, "a high-water mark can only be reset")
        value = values[attribute - 1]
    values[attribute] = value


def cuMemPoolTrimTo(handle, keep):
    release(driver._get(handle, "pool"), keep)


def cuMemAllocFromPoolAsync(result, size, handle, stream):
    if stream in captures.active:
        # The graph's own memory, which here lasts as long as the graph.
        graph = driver._get(captures.active[stream].graph, "graph")
        graph.owned.append(driver.allocate(size))
        driver._submit(stream, "alloc", lambda: None)
        return driver._put(result, graph.owned[-1])
    pool, queue = driver._get(handle, "pool"), driver._queue(stream)
    reused = next((spare for spare in pool.spare if spare[0] == size), None)
    address = driver.allocate(size, reused and reused[1])
    if reused:
        pool.spare.remove(reused)
    else:
        _count(pool, RESERVED, size)
    _count(pool, USED, size)
    block = driver.allocations[address]
    block.pool, block.ready = pool, False
    queue.append(lambda: setattr(block, "ready", True))
    driver._put(result, address)


def cuMemFreeAsync(address, stream):
    block = driver.allocations.get(address)
    if stream in captures.active:
        need(block and not block.pool, INVALID_VALUE, "a capture frees only a graph's allocations")
        return driver._submit(stream, "free", lambda: None)
    need(block and block.pool, INVALID_VALUE, "not an allocation from a pool")
    _count(block.pool, USED, -block.data.size)

    def free():
        block.data[: 1 << 20] = 0xA5
        del driver.allocations[address]
        block.pool.spare.append((block.data.size, address))

    driver._queue(stream).append(free)
