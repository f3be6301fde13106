"""Finds the arrays that a kernel reaches through a table of addresses, and not as arguments.

Such a table holds addresses of this process, from `array.ctypes.data` or `tensor.data_ptr()`. They
are never followed on trust. An address counts only if it lies in a NumPy array or a PyTorch tensor
that is alive, and if the launch's 64-bit integers point into that array.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilegen.sim.lanes import Array

#: While a call is only checked: the arrays that were found, each with what it held.
_ORIGINALS: ContextVar[list[tuple[Array, Array]] | None] = ContextVar("originals", default=None)


@contextmanager
def left_unchanged() -> Iterator[None]:
    """Afterwards, the arrays that were found within the block hold what they did before."""
    originals: list[tuple[Array, Array]] = []
    token = _ORIGINALS.set(originals)
    try:
        yield
    finally:
        _ORIGINALS.reset(token)
        for array, contents in reversed(originals):
            array[...] = contents


def _live_objects() -> Iterator[Any]:
    """The collector lists neither arrays, nor the variables of running functions."""
    found = gc.get_objects()
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        found += frame.f_locals.values()
    yield from found
    while found:
        found = [item for item in gc.get_referents(*found) if not gc.is_tracked(item)]
        yield from found


def _allocation(item: Any) -> Array | None:
    """All of the memory that an array or a tensor is a view of."""
    if issubclass(type(item), np.ndarray):
        while isinstance(item.base, np.ndarray):
            item = item.base
        # The simulator's own overlays may outlive their memory.
        return None if isinstance(item.base, SimpleNamespace) else item
    try:
        storage = item.untyped_storage()
        if not item.is_cpu or type(item).__name__ == "FakeTensor":
            return None
        torch = sys.modules["torch"]
        kind = torch.int64 if item.dtype is torch.int64 else torch.uint8
        return np.asarray(torch.empty(0, dtype=kind, device="cpu").set_(storage))
    except (RuntimeError, TypeError):  # It is sparse, or has no memory.
        return None


def _addresses_in(array: Array) -> Array:
    is_table = array.dtype.kind in "iu" and array.dtype.itemsize == 8
    return array.ravel().astype(np.uint64) if is_table else np.empty(0, np.uint64)


def pointed_at(tables: Sequence[Array]) -> list[Array]:
    """The live arrays that entries of these tables point into, or entries of those arrays."""
    kinds = np.ndarray, getattr(sys.modules.get("torch"), "Tensor", np.ndarray)
    items = {id(item): item for item in _live_objects() if issubclass(type(item), kinds)}
    whole = (array for item in items.values() if (array := _allocation(item)) is not None)
    live = {byte_bounds(array): array for array in whole if array.size}
    found: list[Array] = []
    while tables:
        named = np.unique(np.concatenate(list(map(_addresses_in, tables))))
        spans = [span for span in live if np.ptp(named.searchsorted(np.array(span, np.uint64)))]
        tables = [live.pop(span) for span in spans]
        found += tables
    if (originals := _ORIGINALS.get()) is not None:
        originals += [(array, array.copy()) for array in found if array.flags.writeable]
    return found
