"""Sets of lanes as 32-bit masks, and the array types that registers hold.

A register is a contiguous array of 32 unsigned integers, or of 32 booleans. It is replaced and
never changed, so a move only copies a reference.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Registers: TypeAlias = list[Any]

FULL = 0xFFFFFFFF
LANE = np.arange(32)
UNIT: dict[int, np.dtype[Any]] = {
    size: np.dtype(f"u{size}" if size <= 8 else f"V{size}") for size in (1, 2, 4, 8, 16, 32)
}
"""The dtype that moves so many bytes at once."""


def storage(bits: int) -> np.dtype[Any]:
    """The dtype of a register of this width."""
    return np.dtype(bool) if bits == 1 else UNIT[bits // 8]


@lru_cache(maxsize=4096)
def _pack(flags: bytes) -> int:
    return int.from_bytes(np.packbits(np.frombuffer(flags, bool), bitorder="little"), "little")


def mask_of(flags: Array) -> int:
    return _pack(flags.tobytes())


@lru_cache(maxsize=4096)
def flags_of(mask: int) -> Array:
    return np.asarray((mask >> LANE) & 1, bool)


@lru_cache(maxsize=4096)
def lanes_of(mask: int) -> Array:
    return np.flatnonzero(flags_of(mask))


def first_lane(mask: int) -> int:
    return (mask & -mask).bit_length() - 1


def split(values: Array, mask: int) -> list[tuple[int, int]]:
    """Each distinct value among the lanes of `mask`, with the lanes that hold it."""
    if not mask & (mask - 1):
        return [(values.item(mask.bit_length() - 1), mask)]
    data = values.tobytes()
    if data == data[: len(data) >> 5] * 32:
        return [(values.item(0), mask)]
    distinct = set((values if mask == FULL else values[lanes_of(mask)]).tolist())
    if len(distinct) == 1:
        return [(distinct.pop(), mask)]
    return [(value, mask & mask_of(values == value)) for value in sorted(distinct)]
