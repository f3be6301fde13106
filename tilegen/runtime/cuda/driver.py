"""The machine's GPUs: their contexts, modules and memory."""

from __future__ import annotations

import ctypes
import math
import re
import threading
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from tilegen.errors import KernelError
from tilegen.hardware.targets import find_target
from tilegen.launch import TensorMap
from tilegen.runtime.call.arrays import Array, Format, host_empty, view_of
from tilegen.runtime.call.descriptors import reach_bytes
from tilegen.runtime.cuda.bindings import api, call, failure
from tilegen.runtime.cuda.finalizers import Releases
from tilegen.runtime.program import Program, Step

__all__ = ["MAP_BYTES", "Gpu", "api", "call", "failure", "gpus_by_preference", "survey"]

_LIBRARY = "libcuda.so.1"
#: NVRTC 13's cubins need a driver of the same major version, which is 580 or later.
_OLDEST_DRIVER = 13000
#: CUDA 13.n reads PTX 9.n.
_CUDA_AHEAD_OF_PTX = 4
_PORTABLE_CLUSTER_BLOCKS = 8
#: Both the size of a CUtensorMap and its alignment.
MAP_BYTES = 128
#: Up to this driver, Blackwell maps over small tensors can fault unless bit 85 is cleared (known
#: issues of NVIDIA's release 595.71.05).
_BIT_85_LAST_DRIVER = 13030
_BIT_85_TENSOR_BYTES = 128 * 1024


class Survey(NamedTuple):
    gpus: tuple[Gpu, ...]
    #: Why there are none.
    reason: str = ""


_survey_lock = threading.Lock()


def survey() -> Survey:
    """The machine's GPUs. Looking at them creates no context."""
    with _survey_lock:
        return _survey()


@cache
def _survey() -> Survey:
    # Importing cuda.bindings takes 0.1 s, which a machine with no driver need not spend.
    try:
        ctypes.CDLL(_LIBRARY)
    except OSError:
        return Survey((), f"there is no NVIDIA driver ({_LIBRARY})")
    try:
        version = call("cuDriverGetVersion")
        if version < _OLDEST_DRIVER:
            found = f"{version // 1000}.{version % 1000 // 10}"
            return Survey((), f"the driver supports CUDA {found}, not 13 (release 580 or later)")
        call("cuInit", 0)
        gpus = tuple(Gpu(ordinal, version) for ordinal in range(call("cuDeviceGetCount")))
    except (ImportError, RuntimeError) as error:
        return Survey((), f"cuda.bindings cannot be used: {error}")
    except KernelError as error:
        return Survey((), error.message)
    return Survey(gpus, "" if gpus else "the driver reports no GPU")


def gpus_by_preference() -> list[Gpu]:
    """All GPUs, with that of this thread's current context first."""
    gpus = survey().gpus
    if len(gpus) < 2 or not int(call("cuCtxGetCurrent")):
        return list(gpus)
    current = int(call("cuCtxGetDevice"))
    return sorted(gpus, key=lambda gpu: int(gpu.handle) != current)


class _Scope:
    """Makes a context current, and restores the thread's own afterwards."""

    __slots__ = ("_context", "_pushed")

    def __init__(self, context: Any) -> None:
        self._context = context

    def __enter__(self) -> None:
        self._pushed = int(call("cuCtxGetCurrent")) != int(self._context)
        if self._pushed:
            call("cuCtxPushCurrent", self._context)

    def __exit__(self, *exception: object) -> None:
        if self._pushed:
            call("cuCtxPopCurrent")


class _Allocation:
    """Device memory that is freed with this object."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        with gpu.current():
            self.address = int(call("cuMemAlloc", max(size, 1)))
        gpu.releases.after(self, partial(call, "cuMemFree", self.address))


class Gpu:
    """One device and its primary context, which PyTorch, CuPy and JAX use too."""

    def __init__(self, ordinal: int, driver_version: int) -> None:
        self.ordinal = ordinal
        self.handle = call("cuDeviceGet", ordinal)
        major = self._attribute("COMPUTE_CAPABILITY_MAJOR")
        self.capability: int = 10 * major + self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.sms: int = self._attribute("MULTIPROCESSOR_COUNT")
        self._clears_bit_85 = 10 <= major <= 12 and driver_version <= _BIT_85_LAST_DRIVER
        self.releases = Releases(ordinal, self.current)
        self._driver_version = driver_version
        self._context: Any = None
        # Reentrant, because the garbage collector may release something at any point.
        self._lock = threading.RLock()
        # Modules are never unloaded: a captured graph may launch from one long after its Kernel.
        self._modules: dict[bytes, Any] = {}
        self._shared_limits: dict[int, int] = {}

    def __str__(self) -> str:
        name = call("cuDeviceGetName", 256, self.handle).partition(b"\0")[0].decode()
        return f"GPU {self.ordinal} ({name}, sm_{self.capability})"

    def _attribute(self, name: str) -> int:
        code = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", code, self.handle))

    @property
    def context(self) -> Any:
        if self._context is None:
            with self._lock:
                if self._context is None:
                    self._context = call("cuDevicePrimaryCtxRetain", self.handle)
        return self._context

    def current(self) -> _Scope:
        return _Scope(self.context)

    def function(self, program: Program, step: Step) -> Any:
        """The step's entry, allowed the shared memory and the cluster that it asks for."""
        codes, cubin = api().CUfunction_attribute, program.cubin
        with self.current(), self._lock:
            if cubin not in self._modules:
                self._modules[cubin] = call("cuModuleLoadData", self._image(program))
            function = call("cuModuleGetFunction", self._modules[cubin], step.entry.encode())
            # Static shared memory counts against the 48 KiB default, so small sizes opt in too.
            if step.shared_bytes > self._shared_limits.get(int(function), 0):
                code = codes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                call("cuFuncSetAttribute", function, code, step.shared_bytes)
                self._shared_limits[int(function)] = step.shared_bytes
            if math.prod(step.cluster) > _PORTABLE_CLUSTER_BLOCKS:
                code = codes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
                call("cuFuncSetAttribute", function, code, 1)
        return function

    def _image(self, program: Program) -> bytes:
        """The cubin, or for one of an older generation the PTX, which the driver assembles."""
        if find_target(program.target).runs_on(self.capability):
            return program.cubin
        # NVRTC stamps its own version, which an older driver of the same major version refuses
        # unread. An instruction that this driver does not know is still refused.
        major, minor = divmod(self._driver_version // 10, 100)
        known = major - _CUDA_AHEAD_OF_PTX, minor

        def lowered(found: re.Match[str]) -> str:
            return ".version {}.{}".format(*min(known, (int(found[1]), int(found[2]))))

        return re.sub(r"(?m)^\.version (\d+)\.(\d+)", lowered, program.ptx).encode() + b"\0"

    def encode(self, tensor_map: TensorMap) -> bytes:
        """The 128 bytes that a kernel takes as a `CUtensorMap` parameter."""
        memory = ctypes.create_string_buffer(2 * MAP_BYTES)
        offset = -ctypes.addressof(memory) % MAP_BYTES
        kind = "Im2col" if tensor_map.is_im2col else "Tiled"
        box: list[object] = [(ctypes.c_uint32 * 5)(*tensor_map.box_dim)]
        if tensor_map.is_im2col:
            corners = tensor_map.pixel_box_lower_corner, tensor_map.pixel_box_upper_corner
            box = [*((ctypes.c_int * 3)(*corner) for corner in corners), *tensor_map.box_dim]
        with self.current():
            # Five entries always, since the driver wants strides to point somewhere at rank 1.
            status = _encoder(kind)(
                ctypes.addressof(memory) + offset,
                tensor_map.data_type,
                tensor_map.rank,
                view_of(tensor_map.array).address,
                (ctypes.c_uint64 * 5)(*tensor_map.global_dim),
                (ctypes.c_uint64 * 5)(*tensor_map.global_strides),
                *box,
                (ctypes.c_uint32 * 5)(*tensor_map.element_strides),
                tensor_map.interleave,
                tensor_map.swizzle,
                tensor_map.l2_promotion,
                tensor_map.oob_fill,
            )
        if status:
            raise failure(f"cuTensorMapEncode{kind} of {tensor_map}", status)
        encoded = bytearray(memory.raw[offset : offset + MAP_BYTES])
        if self._clears_bit_85 and reach_bytes(tensor_map) < _BIT_85_TENSOR_BYTES:
            encoded[85 // 8] &= 0xFF ^ 1 << 85 % 8
        return bytes(encoded)

    def empty(self, form: Format) -> Array:
        memory = _Allocation(self, form.span_bytes)
        return Array(memory, "dlpack", memory.address, form, self.ordinal)

    def fill(self, array: Array, byte: int, stream: int) -> None:
        if size := array.format.span_bytes:
            with self.current():
                call("cuMemsetD8Async", array.address, byte, size, stream)

    def duplicate(self, source: Array, destination: Array, stream: int) -> None:
        """Copy an array's whole span within the device, in the stream's order."""
        addresses = destination.address, source.address
        with self.current():
            call("cuMemcpyDtoDAsync", *addresses, source.format.span_bytes, stream)

    def synchronize(self, stream: int) -> None:
        with self.current():
            call("cuStreamSynchronize", stream)
        self.releases.catch_up(stream)

    def upload(self, source: Array, destination: Array) -> None:
        """Copy an array's whole span, gaps included, and wait until any stream can read it."""
        if size := source.format.span_bytes:
            with self.current():
                call("cuMemcpyHtoD", destination.address, source.address, size)
                # From pageable memory the copy returns once it is staged, not once it has landed.
                call("cuStreamSynchronize", 0)

    def download(self, source: Array) -> Array:
        """A host copy of an array's whole span. Work on other streams must have been waited for."""
        copy = host_empty(source.format)
        if size := source.format.span_bytes:
            with self.current():
                call("cuMemcpyDtoH", copy.address, source.address, size)
        return copy

    def store(self, values: np.ndarray, destination: Array) -> None:
        """Write raw elements and leave the gaps between them, which may be another array's."""
        merged = self.download(destination)
        np.copyto(merged.raw(), values)
        self.upload(merged, destination)

    def copy_of(self, source: Array) -> Array:
        copy = self.empty(source.format)
        self.upload(source, copy)
        return copy


@cache
def _encoder(kind: str) -> Any:
    """The driver's own function: cuda.bindings gives it storage that is only 16-aligned."""
    function = getattr(ctypes.CDLL(_LIBRARY), f"cuTensorMapEncode{kind}")
    pointer, code, count = ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32
    box = [pointer] if kind == "Tiled" else [pointer, pointer, count, count]
    function.argtypes = [pointer, code, count, *[pointer] * 3, *box, pointer, *[code] * 4]
    function.restype = code
    return function
