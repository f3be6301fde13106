"""Sets of lanes as 32-bit masks, and the array types that registers hold.

A register is a contiguous array of unsigned integers or booleans: 32 lanes for each cluster of the
batch that runs in lockstep, one cluster after another. It is replaced and never changed, so a move
only copies a reference. A mask holds for every cluster of the batch.
"""

from __future__ import annotations

from collections.abc import Sequence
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


class DivergenceError(Exception):
    """The clusters of a batch disagree on something that steers execution, such as a branch.

    `keys` has a row for each cluster, and those with equal rows may be tried together again.
    Without keys, each must run alone.
    """

    def __init__(self, keys: Array | None = None) -> None:
        self.keys = keys
        self.pc = -1
        """The instruction at which they part."""


def common(values: Array, batch: int) -> Array:
    """The first cluster's part of `values`. Raises DivergenceError unless all have the same."""
    if batch == 1:
        return values
    data = values.tobytes()
    if data != data[: len(data) // batch] * batch:
        raise DivergenceError(values.reshape(batch, -1))
    return values[: len(values) // batch]


def select(values: Array, lanes: Array) -> Array:
    """The elements of some lanes, in each cluster."""
    return values if len(lanes) == 32 else values.reshape(-1, 32).take(lanes, 1).ravel()


def interleave(registers: Sequence[Array]) -> Array:
    """Each lane's elements of several registers side by side, in the first one's dtype."""
    rows = np.empty((len(registers[0]), len(registers)), registers[0].dtype)
    for n, register in enumerate(registers):
        rows[:, n] = register
    return rows.ravel()


def by_warp(registers: Sequence[Array] | Array) -> Array:
    """One row for each warp: its 32 lanes of the first register, then of the next, and so on."""
    stacked = np.array(registers).reshape(len(registers), -1, 32)
    return stacked.swapaxes(0, 1).reshape(-1, 32 * len(registers))


def by_register(rows: Array) -> Array:
    """The reverse of `by_warp`: one row for each register."""
    return rows.reshape(len(rows), -1, 32).swapaxes(0, 1).reshape(-1, 32 * len(rows))


def storage(bits: int) -> np.dtype[Any]:
    """The dtype of a register of this width."""
    return np.dtype(bool) if bits == 1 else UNIT[bits // 8]


@lru_cache(maxsize=4096)
def _pack(flags: bytes) -> int:
    return int.from_bytes(np.packbits(np.frombuffer(flags, bool), bitorder="little"), "little")


def mask_of(flags: Array) -> int:
    return _pack(flags.tobytes())


@lru_cache(maxsize=4096)
def flags_of(mask: int, batch: int = 1) -> Array:
    return np.tile(np.asarray((mask >> LANE) & 1, bool), batch)


@lru_cache(maxsize=4096)
def lanes_of(mask: int) -> Array:
    return np.flatnonzero(flags_of(mask))


def first_lane(mask: int) -> int:
    return (mask & -mask).bit_length() - 1


def split(values: Array, mask: int) -> list[tuple[int, int]]:
    """Each distinct value among one warp's lanes of `mask`, with the lanes that hold it."""
    if not mask & (mask - 1):
        return [(values.item(mask.bit_length() - 1), mask)]
    distinct = set((values if mask == FULL else values[lanes_of(mask)]).tolist())
    if len(distinct) == 1:
        return [(distinct.pop(), mask)]
    return [(value, mask & mask_of(values == value)) for value in sorted(distinct)]
