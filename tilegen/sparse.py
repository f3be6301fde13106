"""Prunes matrices to 2:4 sparsity, and compresses them for `T.gemm_sp`.

Along the last axis, each group of four elements keeps two. They are stored side by side, and four
bits of *metadata* give their places: the first in the low two bits. float32 keeps one of each two,
as if it were two halves. This is TileLang's format.

>>> values, metadata = compress(np.array([[0, 5, 0, 7, 1, 2, 0, 0]], np.int8), "uint8")
>>> values.tolist(), bin(metadata[0, 0])
([[5, 7, 1, 2]], '0b1001101')
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilegen.errors import ArgumentError
from tilegen.hardware.atoms import BF16, F16, FP8, INT8
from tilegen.hardware.descriptors import require_choice
from tilegen.hardware.dtypes import DTYPES
from tilegen.runtime.call.arrays import view_of

__all__ = ["compress", "prune"]

_Array = NDArray[Any]
#: The elements in a group, for each type that can be sparse.
GROUP_SIZES = {"float32": 2, **dict.fromkeys((F16, BF16, *INT8, *FP8), 4)}
_METADATA = ("int8", "uint8", "int16", "uint16", "int32", "uint32")


def prune(matrix: Any) -> Any:
    """A copy in which the smaller half of each group is zero. Of equals, the first are kept."""
    groups = _groups(matrix)
    pruned, places = np.zeros_like(groups), _largest(groups)
    np.put_along_axis(pruned, places, np.take_along_axis(groups, places, -1), -1)
    return _like(matrix, _joined(pruned))


def compress(matrix: Any, metadata_dtype: Any = "int16", *, prune: bool = False) -> tuple[Any, Any]:
    """The stored half of a sparse [..., M, K], and its metadata.

    Both are NumPy arrays or PyTorch tensors, as `matrix` is. A group with too many elements that
    are not zero is an error, unless `prune` allows the smaller ones to be dropped.
    """
    name = np.dtype(metadata_dtype).name if isinstance(metadata_dtype, type) else metadata_dtype
    name = str(name).removeprefix("torch.")
    require_choice("metadata_dtype", name, _METADATA)
    groups, per_element = _groups(matrix), DTYPES[name].bits // 4
    count, size = groups.shape[-2:]
    if count % per_element:
        raise ArgumentError(
            f"rows of {count * size} elements do not fill whole {name}s of metadata\n"
            f"Pad the last axis to a multiple of {per_element * size}."
        )
    if not prune and (crowded := np.count_nonzero(groups != 0, -1) > size // 2).any():
        *row, group = map(int, np.argwhere(crowded)[0])
        raise ArgumentError(
            f"more than {size // 2} of the {size} elements from {[*row, group * size]} on are not "
            "zero\nPass prune=True to keep the largest."
        )
    places = _largest(groups).astype(np.uint8)
    halves: _Array = places if size == 4 else 2 * places + np.arange(2, dtype=np.uint8)
    codes = halves[..., 0] | halves[..., 1] << 2
    metadata = np.ascontiguousarray(codes[..., 0::2] | codes[..., 1::2] << 4).view(name)
    return _like(matrix, _joined(np.take_along_axis(groups, places, -1))), _like(matrix, metadata)


def _groups(matrix: Any) -> _Array:
    """The elements as [..., group, place], on the host."""
    try:
        array = view_of(matrix.detach().cpu() if _is_tensor(matrix) else matrix)
    except ArgumentError as error:
        raise ArgumentError(f"argument matrix: {error.message}") from None
    require_choice("the dtype of matrix", array.format.dtype, GROUP_SIZES)
    size, shape = GROUP_SIZES[array.format.dtype], array.shape
    if array.device is not None:
        raise ArgumentError("matrix is on a GPU\nPass a PyTorch tensor, or copy it to the host.")
    if not shape or shape[-1] % size:
        raise ArgumentError(
            f"matrix has the shape {shape}\nPad the last axis to a multiple of {size}."
        )
    return array.numpy().reshape(*shape[:-1], shape[-1] // size, size)


def _largest(groups: _Array) -> _Array:
    """The places of the larger half of each group, in order. A NaN is the largest of all."""
    sizes = np.nan_to_num(np.abs(groups.astype(np.float32)), nan=np.inf, posinf=np.inf)
    return np.sort(np.argsort(-sizes, -1, kind="stable")[..., : groups.shape[-1] // 2], -1)


def _joined(groups: _Array) -> _Array:
    return np.ascontiguousarray(groups).reshape(*groups.shape[:-2], np.prod(groups.shape[-2:]))


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _like(model: Any, array: _Array) -> Any:
    """The array in the library of `model`, and on its device."""
    if not _is_tensor(model):
        return array
    torch = sys.modules["torch"]
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name)).to(model.device)
