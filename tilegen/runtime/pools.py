"""Stream-ordered memory pools, for programs that have no framework to allocate for them."""

from __future__ import annotations

import contextlib
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tilegen.errors import ArgumentError
from tilegen.hardware.dtypes import DTYPES
from tilegen.runtime import backend
from tilegen.runtime.call.arrays import (
    POISON,
    Array,
    Format,
    host_empty,
    numpy_dtype,
    row_major,
    stream_handle,
    view_of,
)
from tilegen.runtime.cuda.driver import Gpu, api, call, gpus_by_preference
from tilegen.runtime.cuda.finalizers import is_capturing

__all__ = ["DeviceArray", "Pool", "default_pool"]

#: Small enough not to starve a framework on the same GPU, and saves most calls a trip to the OS.
_DEFAULT_POOL_THRESHOLD_BYTES = 256 << 20


class _Attribute:
    """One `CUmemPool_attribute` of a pool."""

    def __init__(self, code: str, kind: type[int], writable: bool = False) -> None:
        self._code, self._kind, self._writable = code, kind, writable

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, pool: Pool | None, owner: type | None = None) -> Any:
        return self if pool is None else self._kind(pool._memory.get(self._code))

    def __set__(self, pool: Pool, value: int) -> None:
        if not self._writable:
            raise ArgumentError(f"{self._name} cannot be set\nUse trim() or reset_peaks().")
        most = 1 if self._kind is bool else 2**64 - 1
        pool._memory.set(self._code, _count(self._name, value, most))


class Pool:
    """Memory whose allocation and release are ordered on streams, so that neither waits.

    `device` is a GPU's ordinal, by default the current one. With no GPU, or when the simulator is
    forced, the pool gives NumPy arrays, counts them in the same way, and keeps nothing in reserve.
    """

    reuse_follow_event_dependencies = _Attribute("REUSE_FOLLOW_EVENT_DEPENDENCIES", bool, True)
    reuse_allow_opportunistic = _Attribute("REUSE_ALLOW_OPPORTUNISTIC", bool, True)
    reuse_allow_internal_dependencies = _Attribute("REUSE_ALLOW_INTERNAL_DEPENDENCIES", bool, True)
    #: The bytes to keep in reserve when a stream is waited for.
    release_threshold = _Attribute("RELEASE_THRESHOLD", int, True)
    reserved_bytes = _Attribute("RESERVED_MEM_CURRENT", int)
    peak_reserved_bytes = _Attribute("RESERVED_MEM_HIGH", int)
    used_bytes = _Attribute("USED_MEM_CURRENT", int)
    peak_used_bytes = _Attribute("USED_MEM_HIGH", int)

    def __init__(self, device: int | None = None, *, release_threshold: int = 0) -> None:
        gpu = _gpu(device)
        self.device = gpu.ordinal if gpu else None
        self._memory = _DeviceMemory(gpu) if gpu else _HostMemory()
        self.release_threshold = release_threshold

    def __repr__(self) -> str:
        place = "the host" if self.device is None else f"GPU {self.device}"
        return f"<Pool on {place}: {self.used_bytes} of {self.reserved_bytes} bytes used>"

    def empty(self, shape: int | Sequence[int], dtype: Any, stream: Any = None) -> Any:
        """An array with no values yet. Kernels that take it run on `stream`, and it is freed there.

        A stream is a handle, or a stream object of PyTorch, CuPy or cuda.core.
        """
        sizes = shape if isinstance(shape, Sequence) else [shape]
        sizes = tuple(_count("a size in shape", size, 2**63 - 1) for size in sizes)
        name = _dtype_name(dtype)
        array = self.allocate(Format(name, sizes, row_major(sizes), DTYPES[name].bytes), stream)
        return array.owner if array.device is None else array

    def array(self, values: Any, stream: Any = None) -> Any:
        """A contiguous copy of a host array. It waits for `stream`."""
        source = np.asarray(values, order="C")
        result = self.empty(source.shape, source.dtype, stream)
        if isinstance(result, DeviceArray):
            result.wait()
            result.owner.gpu.upload(view_of(source), result)
        else:
            result[...] = source
        return result

    def allocate(self, form: Format, stream: Any) -> Array:
        return self._memory.allocate(form, stream)

    def trim(self, keep_bytes: int = 0) -> None:
        """Give unused memory back to the system, until about `keep_bytes` stay reserved."""
        self._memory.trim(_count("keep_bytes", keep_bytes, 2**63 - 1))

    def reset_peaks(self) -> None:
        for code in ("RESERVED_MEM_HIGH", "USED_MEM_HIGH"):
            self._memory.set(code, 0)


_default_pools: dict[int | None, Pool] = {}
_default_lock = threading.Lock()


def default_pool(device: int | None = None) -> Pool:
    """The pool for a call's outputs and workspaces, unless PyTorch or CuPy allocates them."""
    gpu = _gpu(device)
    ordinal = gpu.ordinal if gpu else None
    with _default_lock:
        if ordinal not in _default_pools:
            pool = Pool(ordinal, release_threshold=_DEFAULT_POOL_THRESHOLD_BYTES)
            _default_pools[ordinal] = pool
        return _default_pools[ordinal]


@dataclass(slots=True, eq=False)
class DeviceArray(Array):
    """An array in a pool. It can be sliced, copied out by `np.asarray`, and shared by DLPack."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.format.dtype)

    def wait(self) -> None:
        """Wait for the work on this array's stream."""
        self.owner.gpu.synchronize(self.stream)

    def sibling(self, form: Format) -> DeviceArray:
        """A new array in the same pool and on the same stream."""
        lease: _Lease = self.owner.lease
        return lease.memory.allocate(form, lease.stream)

    def __getitem__(self, index: Any) -> DeviceArray:
        parts = index if isinstance(index, tuple) else (index,)
        if not all(part is None or part is ... or type(part) in (int, slice) for part in parts):
            raise ArgumentError(f"a device array cannot take the index {index!r}\nUse slices.")
        # With an ellipsis NumPy always makes a view, and so never reads the device's address.
        view = view_of(self.raw()[parts if ... in parts else (*parts, ...)])
        form = view.format._replace(dtype=self.format.dtype)
        return DeviceArray(self.owner, "dlpack", view.address, form, self.device, True, self.stream)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False or min(self.format.strides, default=0) < 0:
            raise ArgumentError("a device array reaches NumPy only as a copy, and not reversed")
        self.wait()
        return np.asarray(self.owner.gpu.download(self).numpy(), dtype)

    def __dlpack__(self, *, max_version: tuple[int, int] | None = None, **options: Any) -> object:
        self.wait()
        self.owner.lease.exported = True
        return Array.__dlpack__(self, max_version=max_version, **options)


class _Block:
    """One allocation, which its arrays and their views keep alive."""

    __slots__ = ("__weakref__", "gpu", "lease")

    def __init__(self, memory: _DeviceMemory, size: int, stream: Any) -> None:
        self.gpu, handle, size = memory.gpu, stream_handle(stream), max(size, 1)
        self.gpu.releases.catch_up(handle)
        with self.gpu.current():
            captured = handle > 0 and is_capturing(handle)
            address = int(call("cuMemAllocFromPoolAsync", size, memory.handle, handle))
        self.lease = _Lease(memory, address, size, stream, handle, captured)
        # Every output comes here, and weakref.finalize would add a fifth to its call's time.
        _leases[weakref.ref(self, _end_lease)] = self.lease


_leases: dict[weakref.ref[_Block], _Lease] = {}


def _end_lease(block: weakref.ref[_Block], exiting: Callable[[], bool] = sys.is_finalizing) -> None:
    # At exit this module's names may be gone, and the driver frees everything anyway.
    if not exiting():
        _leases.pop(block).end()


@dataclass(slots=True)
class _Lease:
    """What is needed to free a block once it has died. It keeps the stream's object alive."""

    memory: _DeviceMemory
    address: int
    size: int
    stream: Any
    handle: int
    #: Whether a capture made it an allocation of a graph's, which that graph must also free.
    captured: bool
    exported: bool = False

    def end(self) -> None:
        self.memory.unfreed[self.address] = self.size
        if self.exported:
            # DLPack does not say on which streams the other library still uses it.
            self.memory.gpu.releases.when_idle(self._free, self.size)
        else:
            self.memory.gpu.releases.attempt(self._free)

    def _free(self) -> bool:
        if not self.captured and is_capturing(self.handle):
            return False
        del self.memory.unfreed[self.address]
        call("cuMemFreeAsync", self.address, self.handle)
        return True


class _DeviceMemory:
    """A pool of the driver's."""

    def __init__(self, gpu: Gpu) -> None:
        cuda = api()
        properties = cuda.CUmemPoolProps()
        properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = gpu.ordinal
        self.gpu = gpu
        #: The sizes, by address, of blocks that are gone but could not be freed yet.
        self.unfreed: dict[int, int] = {}
        with gpu.current():
            self.handle = call("cuMemPoolCreate", properties)
        gpu.releases.after(self, partial(call, "cuMemPoolDestroy", self.handle))

    def allocate(self, form: Format, stream: Any) -> DeviceArray:
        block = _Block(self, form.span_bytes, stream)
        place = (self.gpu.ordinal, True, block.lease.handle)
        return DeviceArray(block, "dlpack", block.lease.address, form, *place)

    def _call(self, name: str, code: str, *value: object) -> Any:
        attribute = getattr(api().CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{code}")
        with self.gpu.current():
            return call(name, self.handle, attribute, *value)

    def get(self, code: str) -> int:
        value = int(self._call("cuMemPoolGetAttribute", code))
        return value - sum(self.unfreed.copy().values()) if code == "USED_MEM_CURRENT" else value

    def set(self, code: str, value: int) -> None:
        typed = value if code.startswith("REUSE") else api().cuuint64_t(value)
        self._call("cuMemPoolSetAttribute", code, typed)

    def trim(self, keep_bytes: int) -> None:
        self.gpu.releases.catch_up(everything=True)
        with self.gpu.current():
            call("cuMemPoolTrimTo", self.handle, keep_bytes)


class _HostMemory:
    """The simulator's pool. What is reserved is what is used."""

    def __init__(self) -> None:
        self._values = {"USED_MEM_CURRENT": 0, "USED_MEM_HIGH": 0}
        # Reentrant, because the garbage collector may free an array at any point.
        self._lock = threading.RLock()

    def allocate(self, form: Format, stream: Any) -> Array:
        stream_handle(stream)
        array = host_empty(form)
        array.span().fill(POISON)
        self._count(form.span_bytes)
        # NumPy's views refer to the storage, and not to the array that they were cut from.
        weakref.finalize(array.owner.base, self._count, -form.span_bytes)
        return array

    def _count(self, size: int) -> None:
        with self._lock:
            self._values["USED_MEM_CURRENT"] += size
            self.set("USED_MEM_HIGH", self._values["USED_MEM_HIGH"])

    def get(self, code: str) -> int:
        # The driver's reuse flags start as 1.
        return self._values.get(code.replace("RESERVED", "USED"), 1)

    def set(self, code: str, value: int) -> None:
        least = self._values["USED_MEM_CURRENT"] if code.endswith("HIGH") else 0
        self._values[code] = max(value, least)

    def trim(self, keep_bytes: int) -> None:
        """Nothing is held in reserve."""


def _gpu(device: int | None) -> Gpu | None:
    if device is not None:
        return backend.gpu_at(_count("device", device, 2**31 - 1))
    forced = backend.forced_backend()
    gpus = [] if forced == "sim" else gpus_by_preference()
    if not gpus and forced == "cuda":
        raise ArgumentError("TILEGEN_BACKEND is cuda, but there is no GPU\nUnset it.")
    return gpus[0] if gpus else None


def _count(name: str, value: Any, most: int) -> int:
    with contextlib.suppress(TypeError):
        if 0 <= (number := operator.index(value)) <= most:
            return number
    raise ArgumentError(f"{name} is {value!r}\nGive an integer from 0 to {most}.")


def _dtype_name(dtype: Any) -> str:
    name = str(np.dtype(dtype) if isinstance(dtype, type) else dtype).removeprefix("torch.")
    if name not in DTYPES or DTYPES[name].bits == 4:
        raise ArgumentError(
            f"dtype is {dtype!r}\nGive one of tilegen's, such as float16; for 4 bits, pack two "
            "elements into each uint8."
        )
    return name
