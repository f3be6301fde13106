"""Checks of arguments and spaces of tiles, which the ops of this package share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilegen.errors import ArgumentError
from tilegen.ops.arrays import Tensor

_TILING = ("block_M", "block_N", "block_K", "stages", "threads")


def tiling(*sizes: int) -> dict[str, Any]:
    return dict(zip(_TILING, sizes, strict=True))


def refusal(name: str, tensor: Tensor, remedy: str) -> ArgumentError:
    return ArgumentError(f"{name} is {tensor.dtype}{list(tensor.shape)}\n{remedy}")


def exactly(name: str, value: Any, dtypes: str | Sequence[str], *shape: int | str) -> Tensor:
    """A string in `shape` names a size that may be anything."""
    tensor, dtypes = Tensor.of(name, value), [dtypes] if isinstance(dtypes, str) else dtypes
    sizes = zip(tensor.shape, shape, strict=False)
    fits = all(isinstance(wanted, str) or size == wanted for size, wanted in sizes)
    if tensor.dtype not in dtypes or len(tensor.shape) != len(shape) or not fits:
        wanted = ", ".join(map(str, shape))
        raise refusal(name, tensor, f"Pass {' or '.join(dtypes)} of the shape [{wanted}].")
    return tensor


def by_rows(tensor: Tensor) -> Tensor:
    """The tensor itself if its rows are contiguous and apart, and otherwise a copy."""
    *steps, last = tensor.strides
    fits = last == 1 and all(step >= tensor.shape[-1] for step in steps)
    return tensor if fits and tensor.is_addressable else tensor.dense()


def integers(name: str, value: Any, *shape: int | str) -> Tensor:
    """A table. Its entries are read one at a time, so it may start anywhere."""
    tensor = exactly(name, value, "int32", *shape)
    return tensor if tensor.strides[-1] == 1 and min(tensor.strides) >= 0 else tensor.dense()
