"""One view of the arrays of NumPy, PyTorch and any library with DLPack."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np

from tilegen import dlpack
from tilegen.errors import ArgumentError
from tilegen.hardware.dtypes import DTYPES

#: A parameter counts 4-bit elements singly, and its argument holds two of them in each byte.
FLOAT4, PACKED_FLOAT4 = "float4_e2m1fn", "float4_e2m1fn_x2"
#: What cuMemAlloc gives, and so what host allocations get too.
ALLOCATION_ALIGNMENT_BYTES = 256
#: NaN in every float type that has one.
POISON = 0xFF
NO_MEMORY = (
    "it has no memory of its own, like a tensor that PyTorch is tracing\n"
    "Pass a plain tensor, or make the kernel an operator with tilegen.torch.custom_op."
)


class Format(NamedTuple):
    """How an array lies in memory. Strides count stored elements, of `itemsize` bytes each."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @property
    def span_bytes(self) -> int:
        """From the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        axes = zip(self.shape, self.strides, strict=True)
        return self.itemsize * (1 + sum((size - 1) * stride for size, stride in axes))


#: The format of None, which may stand for a tensor that the kernel never touches.
ABSENT = Format("uint8", (0,), (-1,), 1)


@dataclass(slots=True, eq=False)
class Array:
    """An array's memory, kept alive by `owner`. Other libraries take it with `from_dlpack`."""

    owner: Any = field(repr=False)
    library: Literal["numpy", "torch", "dlpack"] = field(repr=False)
    address: int
    format: Format
    #: The GPU's ordinal, or None for host memory.
    device: int | None = None
    writable: bool = True
    #: The stream that its work is ordered on, if it has one of its own.
    stream: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.format.shape

    def data_ptr(self) -> int:
        return self.address

    def raw(self) -> np.ndarray:
        """The elements as unsigned integers. For a device array, only the addresses are of use."""
        _, shape, strides, itemsize = self.format
        if 0 in shape:
            return np.empty(shape, f"u{itemsize}")
        return self._overlay(shape, tuple(stride * itemsize for stride in strides), itemsize)

    def span(self) -> np.ndarray:
        """Every byte of a host array from the first element to the last, with the gaps."""
        size = self.format.span_bytes
        return self._overlay((size,), (1,), 1) if size else np.empty(0, np.uint8)

    def numpy(self) -> np.ndarray:
        """A host array as NumPy sees it, with no copy."""
        assert self.device is None
        if self.library == "numpy":
            return np.asarray(self.owner)
        return self.raw().view(numpy_dtype(self.format.dtype))

    def _overlay(self, shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> np.ndarray:
        data = (self.address, not self.writable)
        interface = {"data": data, "shape": shape, "strides": strides, "typestr": f"<u{size}"}
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self))

    def __dlpack_device__(self) -> tuple[int, int]:
        return (dlpack.CPU, 0) if self.device is None else (dlpack.CUDA, self.device)

    def __dlpack__(self, *, max_version: tuple[int, int] | None = None, **options: Any) -> object:
        if options.get("copy") or options.get("dl_device") not in (None, self.__dlpack_device__()):
            raise BufferError("this array can only be exported where it is, without a copy")
        raw = self.raw()
        capsule = raw.__dlpack__(max_version=max_version) if max_version else raw.__dlpack__()
        return dlpack.relabel(capsule, self.format.dtype, self.device)


def view_of(value: Any) -> Array:
    """Borrow an argument's memory. An error calls the argument "it"; the caller adds its name."""
    if isinstance(value, np.ndarray):
        return _numpy_view(value)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return _torch_view(value, torch)
    if isinstance(value, Array):
        return value
    if not hasattr(value, "__dlpack__"):
        raise ArgumentError(
            f"it is {'None' if value is None else 'a ' + type(value).__name__}, not an array\n"
            "Pass a NumPy array, a PyTorch tensor, or any array with DLPack."
        )
    device = dlpack.device_of(value)
    found = dlpack.describe(value, None if device is None else _cupy_stream(value) or 0)
    strides = row_major(found.shape) if found.strides is None else found.strides
    form = Format(found.dtype, found.shape, strides, numpy_dtype(found.dtype).itemsize)
    return Array((value, found.capsule), "dlpack", found.address, form, device, found.writable)


def _numpy_view(value: np.ndarray) -> Array:
    itemsize = value.itemsize or 1
    axes = zip(value.shape, value.strides, strict=True)
    if value.size and any(size > 1 and stride % itemsize for size, stride in axes):
        raise ArgumentError(
            f"its strides of {value.strides} bytes are not whole {itemsize}-byte elements\n"
            "Pass a contiguous copy."
        )
    strides = tuple(stride // itemsize for stride in value.strides)
    form = Format(_name_of(value.dtype), value.shape, strides, itemsize)
    return Array(value, "numpy", value.ctypes.data, form, None, value.flags.writeable)


def _torch_view(value: Any, torch: Any) -> Array:
    if value.layout is not torch.strided or value.is_nested or value.is_neg():
        raise ArgumentError("it is sparse, nested or lazily negated\nPass a plain dense tensor.")
    if value.is_cuda:
        device = value.get_device()
    elif value.is_cpu:
        device = None
    else:
        raise ArgumentError(f"it is on device {value.device}\nMove it to the CPU or CUDA.")
    form = Format(_name_of(value.dtype), tuple(value.shape), value.stride(), value.element_size())
    try:
        return Array(value, "torch", value.data_ptr(), form, device)
    except RuntimeError as error:
        raise ArgumentError(NO_MEMORY) from error


@cache
def _name_of(dtype: object) -> str:
    # `str`, not `.name`, so that a foreign byte order gives a name that matches nothing.
    return str(dtype).removeprefix("torch.")


def numpy_dtype(name: str) -> np.dtype[Any]:
    return DTYPES["uint8" if name == PACKED_FLOAT4 else name].numpy


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def current_streams(arrays: Sequence[Array], device: int) -> set[int | None]:
    """The streams that the arrays' libraries are working on, with None for any that do not say."""
    streams: set[int | None] = set()
    for array in arrays:
        if array.library == "torch":
            streams.add(torch_stream(device)())
        elif array.stream is not None:
            streams.add(array.stream)
        else:
            streams.add(_cupy_stream(_source_of(array)))
    return streams


def torch_stream(device: int) -> Callable[[], int]:
    """A function that gives the handle of PyTorch's current stream on a GPU."""
    torch = sys.modules["torch"]
    # The public way builds a Stream object each time. PyTorch's own compiled code uses this one.
    if raw := getattr(torch._C, "_cuda_getCurrentRawStream", None):
        return partial(raw, device)
    return lambda: int(torch.cuda.current_stream(device).cuda_stream)


def stream_handle(stream: Any) -> int:
    """The driver's handle for None, a handle, or a stream of PyTorch, CuPy or cuda.core."""
    if stream is None or type(stream) is int:
        handle = stream or 0
    elif hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    elif type(stream).__name__ == "CUstream":
        handle = int(stream)
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", -1))
    if handle < 0:
        raise ArgumentError(
            f"stream is {stream!r}\nPass a handle, or a stream of PyTorch, CuPy or cuda.core."
        )
    return operator.index(handle)


def _cupy_stream(value: Any) -> int | None:
    if _package_of(value) != "cupy":
        return None
    with value.device:
        return int(sys.modules["cupy"].cuda.get_current_stream().ptr)


def _source_of(array: Array | None) -> Any:
    """The foreign array that this one was borrowed from through DLPack, if it was."""
    return array.owner[0] if array and isinstance(array.owner, tuple) else None


def _package_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def host_empty(form: Format, zeroed: bool = False) -> Array:
    """A NumPy array of that format, aligned as device memory is. Unused zeros take no memory."""
    storage = (np.zeros if zeroed else np.empty)(
        form.span_bytes + ALLOCATION_ALIGNMENT_BYTES, np.uint8
    )
    offset = -storage.ctypes.data % ALLOCATION_ALIGNMENT_BYTES
    strides = [stride * form.itemsize for stride in form.strides]
    value = np.ndarray(form.shape, numpy_dtype(form.dtype), storage.data, offset, strides)
    return Array(value, "numpy", storage.ctypes.data + offset, form)


def host_copy(array: Array) -> Array:
    """A copy of a host array, with the same strides."""
    copy = host_empty(array.format)
    np.copyto(copy.span(), array.span())
    return copy


def torch_dtype(name: str) -> Any:
    """PyTorch's type of that name; bytes for the narrow floats that it lacks."""
    torch = sys.modules["torch"]
    return getattr(torch, name, torch.uint8)


def torch_empty(form: Format, device: int | None) -> Array:
    torch = sys.modules["torch"]
    place = "cpu" if device is None else torch.device("cuda", device)
    value = torch.empty_strided(
        form.shape, form.strides, dtype=torch_dtype(form.dtype), device=place
    )
    return Array(value, "torch", value.data_ptr(), form, device)


def torch_allocator(form: Format) -> Callable[[Any], Any]:
    """A function that makes a tensor of that format on the device of another."""
    empty, dtype = sys.modules["torch"].empty_strided, torch_dtype(form.dtype)
    shape, strides = form.shape, form.strides
    return lambda like: empty(shape, strides, dtype=dtype, device=like.device)


def default_like() -> Array | None:
    """For a call with no tensors. Programs that import TileLang expect PyTorch's, on the GPU."""
    torch = sys.modules.get("torch")
    if torch is None or sys.modules.get("tilelang") is not sys.modules["tilegen"]:
        return None
    return view_of(torch.empty(1, device="cuda" if torch.cuda.is_available() else "cpu"))


def framework_empty(form: Format, like: Array) -> Array | None:
    """An array from the allocator of the library that `like` is of, if that is one we know."""
    if like.library == "torch":
        return torch_empty(form, like.device)
    if _package_of(source := _source_of(like)) != "cupy":
        return None
    with source.device:
        memory = sys.modules["cupy"].cuda.alloc(max(form.span_bytes, 1))
    return Array(memory, "dlpack", memory.ptr, form, like.device, stream=_cupy_stream(source))


def hand_over(array: Array, like: Array | None) -> Any:
    """Converts an array that we allocated to the library of the caller's argument `like`."""
    if (source := _source_of(like)) is not None:
        if hasattr(source, "__array_namespace__"):
            library = source.__array_namespace__()
        else:
            library = sys.modules.get(_package_of(source))
        if hasattr(library, "from_dlpack"):
            return library.from_dlpack(array)
    return array if array.library == "dlpack" else array.owner
