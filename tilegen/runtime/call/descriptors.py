"""Arguments that describe an array: the caller's tensor maps, textures and surfaces.

Each is split into its array, which a call treats like any other, and its settings, which are part
of the plan. The two are joined again over wherever the array is when the kernel runs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilegen.errors import ArgumentError
from tilegen.hardware.dtypes import DTYPES
from tilegen.launch import DataType, Interleave, Swizzle, TensorMap
from tilegen.runtime.call.arrays import Array, Format, row_major, view_of
from tilegen.runtime.call.textures import Surface, Texture
from tilegen.runtime.program import TensorParameter

_KINDS = {kind.__name__: kind for kind in (TensorMap, Texture, Surface)}
#: The least that any target allows a texture or a surface, by rank, outermost size first.
_LARGEST_IMAGE = {1: (32768,), 2: (65536, 131072), 3: (16384, 16384, 16384)}
_SWIZZLES = {0: Swizzle.NONE, 32: Swizzle.B32, 64: Swizzle.B64, 128: Swizzle.B128}

#: A descriptor's class and its fields apart from the array.
Settings = tuple[type, tuple[tuple[str, Any], ...]]


def split(parameter: TensorParameter, value: Any) -> tuple[Array, Settings]:
    """Check an argument against its parameter. An error's message speaks of it as "it"."""
    assert parameter.descriptor is not None
    kind, detail = parameter.descriptor
    if not isinstance(value, _KINDS[kind]):
        raise ArgumentError(f"it is a {type(value).__name__}\nPass a tilegen.{kind}.")
    array = view_of(value.array)
    if isinstance(value, TensorMap):
        _check_map(parameter, value, detail, array.format)
    else:
        _check_image(parameter, value, detail, array.format)
    return array, (type(value), tuple(item for item in vars(value).items() if item[0] != "array"))


def reach_bytes(tensor_map: TensorMap) -> int:
    """From the first element of the map's tensor to the end of its last."""
    row, *sizes = tensor_map.global_dim
    axes = zip(sizes, tensor_map.global_strides, strict=True)
    return row * tensor_map.data_type.bits // 8 + sum((size - 1) * stride for size, stride in axes)


def _check_map(parameter: TensorParameter, value: TensorMap, swizzle: int, form: Format) -> None:
    if value.is_im2col:
        raise ArgumentError("it is a map for im2col\nPass a tiled one, or a tensor for T.im2col.")
    steps = zip(value.box_dim, value.element_strides, strict=True)
    moved = tuple(-(-size // step) for size, step in steps)
    own = DataType.__members__.get(parameter.dtype.upper())
    floats = own == DataType.FLOAT32 and value.data_type.is_float
    found = {
        "box": (moved, parameter.shape[::-1]),
        "element width": (value.data_type.bits, DTYPES[parameter.dtype].bits),
        "data type": (value.data_type.name, (value.data_type if floats or not own else own).name),
        "swizzle": (value.swizzle.name, _SWIZZLES[swizzle].name),
        "interleave": (value.interleave.name, Interleave.NONE.name),
    }
    for name, (given, wanted) in found.items():
        if given != wanted:
            raise ArgumentError(
                f"its {name} is {given}, but the kernel takes {wanted}\n"
                "Make the map and its T.TensorMap agree. A map lists the innermost size first."
            )
    row_bytes = value.global_dim[0] * value.data_type.bits // 8
    if parameter.written and row_bytes % 16:
        raise ArgumentError(
            f"its rows have {row_bytes} bytes, and the kernel stores through it\n"
            "A TMA store is clipped in units of 16 bytes, and would write past each row's end.\n"
            "Make global_dim[0] a multiple of 16 bytes, or pass a tensor and use T.copy."
        )
    reach = reach_bytes(value)
    if reach > form.span_bytes or min(form.strides, default=0) < 0:
        raise ArgumentError(
            f"it reaches {reach} bytes, but its array spans {form.span_bytes}\n"
            "Check global_dim and global_strides."
        )


def _check_image(parameter: TensorParameter, value: Any, channels: int, form: Format) -> None:
    rank, last = len(parameter.shape), (channels,) * (channels > 1)
    sizes = form.shape[:rank]
    if (form.dtype, value.channels, len(sizes), form.shape[rank:]) != (
        (parameter.dtype, channels, rank, last)
    ):
        raise ArgumentError(
            f"it is {form.dtype}{list(form.shape)} with {value.channels} channels, but the kernel "
            f"takes {rank} dimensions and {channels} channels of {parameter.dtype}\n"
            "Several channels are one more dimension, the last."
        )
    fits = all(1 <= size <= most for size, most in zip(sizes, _LARGEST_IMAGE[rank], strict=True))
    steps = zip(form.shape, form.strides, row_major(form.shape), strict=True)
    if not fits or any(size > 1 and step != dense for size, step, dense in steps):
        raise ArgumentError(
            f"its shape is {form.shape} and its strides are {form.strides}\n"
            f"Pass a contiguous array with sizes from 1 to {_LARGEST_IMAGE[rank]}."
        )
    if getattr(value, "filter", "") == "linear" and DTYPES[form.dtype].kind != "float":
        raise ArgumentError(f'it interpolates {form.dtype}\nUse floats, or filter="point".')


@dataclass(frozen=True)
class Described:
    """A launch parameter that is the caller's tensor map, texture or surface, less its array."""

    tensor: int
    settings: Settings
    form: Format
    written: bool

    def _over(self, array: object) -> Any:
        kind, fields = self.settings
        return kind(array, **dict(fields))

    def value(self, arrays: Sequence[Any], floats: Sequence[np.generic]) -> object:
        return self._over(arrays[self.tensor])

    @property
    def is_image(self) -> bool:
        return self.settings[0] is not TensorMap

    def at(self, device: int, address: int) -> Any:
        """The descriptor over the array at a device address."""
        return self._over(Array(None, "dlpack", address, self.form, device))
