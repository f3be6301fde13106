"""Reads and writes DLPack capsules, for the dtypes and devices that NumPy's own support lacks."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

from tilegen.errors import ArgumentError

CPU, CUDA = 1, 2
_PINNED, _MANAGED = 3, 13
_READ_ONLY, _IS_COPY, _SUBBYTE_PADDED = 1, 2, 4

#: DLDataType's (code, bits, lanes), from dlpack.h 1.1.
_TYPES = {
    "bool": (6, 8, 1),
    **{f"int{bits}": (0, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits, 1) for bits in (16, 32, 64)},
    "bfloat16": (4, 16, 1),
    "float8_e4m3fn": (10, 8, 1),
    "float8_e5m2": (12, 8, 1),
    "float8_e8m0fnu": (14, 8, 1),
    "float6_e2m3fn": (15, 6, 1),
    "float6_e3m2fn": (16, 6, 1),
    "float4_e2m1fn_x2": (17, 4, 2),
}
_NAMES = {codes: name for name, codes in _TYPES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Private prototypes, because those of `ctypes.pythonapi` are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Description(NamedTuple):
    """An array's memory, which stays valid for as long as `capsule` lives."""

    capsule: object
    address: int
    dtype: str
    shape: tuple[int, ...]
    #: In elements; None for row-major.
    strides: tuple[int, ...] | None
    writable: bool

    @property
    def itemsize(self) -> int:
        _, bits, lanes = _TYPES[self.dtype]
        return -(-bits * lanes // 8)


def device_of(array: Any) -> int | None:
    """The array's GPU, or None for host memory."""
    kind, ordinal = array.__dlpack_device__()
    if kind not in (CPU, _PINNED, CUDA, _MANAGED):
        raise ArgumentError(f"it is on DLPack device type {int(kind)}\nMove it to the CPU or CUDA.")
    return int(ordinal) if kind in (CUDA, _MANAGED) else None


def describe(array: Any, stream: int | None) -> Description:
    """Borrow `array`, whose library first orders its pending work before `stream`."""
    # DLPack calls the default stream 1, as the driver's CU_STREAM_LEGACY does.
    options = {} if stream is None else {"stream": stream or 1}
    try:
        try:
            capsule = array.__dlpack__(max_version=(1, 1), **options)
        except TypeError:
            capsule = array.__dlpack__(**options)
    except (BufferError, RuntimeError, TypeError) as error:
        raise ArgumentError(f"its library will not export it through DLPack\n{error}") from error
    tensor, flags = _open(capsule)
    codes = (tensor.code, tensor.bits, tensor.lanes)
    if codes not in _NAMES or (tensor.bits == 6 and not flags & _SUBBYTE_PADDED):
        raise ArgumentError(f"its DLPack (code, bits, lanes) of {codes} is no dtype of tilegen's")
    return Description(
        capsule,
        (tensor.data or 0) + tensor.byte_offset,
        _NAMES[codes],
        tuple(tensor.shape[: tensor.ndim]),
        tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None,
        writable=not flags & (_READ_ONLY | _IS_COPY),
    )


def relabel(capsule: object, dtype: str, device: int | None) -> object:
    """Give a capsule that NumPy made its true dtype and device. NumPy goes on managing its life."""
    tensor, _ = _open(capsule)
    # Without a flag that older consumers lack, DLPack would take 6-bit elements for packed.
    tensor.code, tensor.bits, tensor.lanes = _TYPES["uint8" if "float6" in dtype else dtype]
    tensor.device_type, tensor.device_id = (CPU, 0) if device is None else (CUDA, device)
    return capsule


def _open(capsule: object) -> tuple[_Tensor, int]:
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return _Tensor.from_address(address), 0
    if name == b"dltensor_versioned" and (managed := _Versioned.from_address(address)).major == 1:
        return managed.tensor, managed.flags
    raise ArgumentError("its DLPack capsule is used up, or of a version after 1")
