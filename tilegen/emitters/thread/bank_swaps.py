"""Removes bank conflicts by letting half the lanes move their vectors in another order.

Four lanes hold 32 bytes of a row of an MMA's float32 results. In TMA's swizzle, two neighbouring
rows keep those bytes in the same banks. If the odd rows start with the columns 64 bytes further on,
no two lanes meet. That costs one select for each element.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tilegen.hardware.machine import BANK_BYTES, LINE_BYTES
from tilegen.hardware.targets import WARP_THREADS

#: The farthest apart that two registers may be, since both must be at hand at once.
_DISTANCES = 2, 4, 8, 16


class Swap(NamedTuple):
    """Lanes that have `lane_bit` move register `r ^ distance` where the others move `r`."""

    lane_bit: int
    distance: int
    #: What that XORs into the offset, and the elements of one access.
    flip: int
    width: int


def find_swap(offsets: np.ndarray[Any, Any], bits: int) -> Swap | None:
    """A swap that leaves no conflict, if there are any. `offsets` end with lane and register."""
    count = offsets.shape[-1]
    if bits < 32 or count % 2:
        return None
    width = min(128 // bits, count & -count)
    steps = np.arange(count)
    while (offsets != offsets[..., steps // width * width] // width * width + steps % width).any():
        width //= 2
    first = offsets.reshape(-1, WARP_THREADS, count)[0]
    if _is_conflict_free(first, width, bits):
        return None
    lanes = np.arange(WARP_THREADS)[:, None]
    for distance in (d for d in _DISTANCES if d >= width and count % (2 * d) == 0):
        flips = np.unique(offsets ^ offsets[..., steps ^ distance])
        if len(flips) > 1 or not 128 <= (flip := int(flips[0])) * bits < 8 * LINE_BYTES:
            continue
        for lane_bit in (1, 2, 4, 8, 16):
            if _is_conflict_free(first ^ flip * (lanes & lane_bit > 0), width, bits):
                return Swap(lane_bit, distance, flip, width)
    return None


def _is_conflict_free(offsets: np.ndarray[Any, Any], width: int, bits: int) -> bool:
    """The lanes whose vectors fill a line are served together. Equal addresses share a pass."""
    together = LINE_BYTES // max(width * bits // 8, BANK_BYTES)
    vectors = offsets[:, ::width].T.reshape(-1, together, 1) // width
    apart = vectors - vectors.swapaxes(1, 2)
    return not ((apart != 0) & (apart % together == 0)).any()
