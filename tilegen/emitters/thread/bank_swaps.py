"""Removes bank conflicts by letting some lanes move their vectors in another order.

Four lanes hold 32 bytes of a row of an MMA's float32 results. In TMA's swizzle, two neighbouring
rows keep those bytes in the same banks. If the odd rows start with the columns 64 bytes further on,
no two lanes meet. That costs one select for each word. Two such exchanges part four lanes.
"""

from __future__ import annotations

from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np

from tilegen.hardware.machine import BANK_BYTES, LINE_BYTES
from tilegen.hardware.targets import WARP_THREADS

#: The farthest apart that two registers may be, since both must be at hand at once.
_DISTANCES = 2, 4, 8, 16
_LANE_BITS = 1, 2, 4, 8, 16
_MOST_EXCHANGES = 2


class Exchange(NamedTuple):
    """Lanes that have `lane_bit` move register `r ^ distance` where the others move `r`."""

    lane_bit: int
    distance: int
    #: What that XORs into the offset.
    flip: int


class Swap(NamedTuple):
    exchanges: tuple[Exchange, ...]
    #: The elements of one access.
    width: int

    @property
    def span(self) -> int:
        """How many neighbouring registers trade places among themselves."""
        return 2 * max(each.distance for each in self.exchanges)

    def flipped(self, offset: Any, lane: Any) -> Any:
        for each in self.exchanges:
            offset = offset ^ (lane // each.lane_bit % 2 * each.flip)
        return offset


def find_swap(offsets: np.ndarray[Any, Any], bits: int) -> Swap | None:
    """A swap that leaves no conflict, if there are any. `offsets` end with lane and register."""
    count = offsets.shape[-1]
    width, steps = min(128 // bits, count & -count), np.arange(count)
    while (offsets != offsets[..., steps // width * width] // width * width + steps % width).any():
        width //= 2
    first = offsets.reshape(-1, WARP_THREADS, count)[0]
    if width * bits < 8 * BANK_BYTES or _is_conflict_free(first, width, bits):
        return None
    moves = []
    for distance in (d for d in _DISTANCES if d >= width and count % (2 * d) == 0):
        flips = np.unique(offsets ^ offsets[..., steps ^ distance])
        if len(flips) == 1 and 128 <= int(flips[0]) * bits < 8 * LINE_BYTES:
            moves.append((distance, int(flips[0])))
    lanes = np.arange(WARP_THREADS)[:, None]
    for number in range(1, _MOST_EXCHANGES + 1):
        for chosen, by in product(combinations(moves, number), combinations(_LANE_BITS, number)):
            pairs = zip(by, chosen, strict=True)
            swap = Swap(tuple(Exchange(lane_bit, *move) for lane_bit, move in pairs), width)
            if _is_conflict_free(swap.flipped(first, lanes), width, bits):
                return swap
    return None


def _is_conflict_free(offsets: np.ndarray[Any, Any], width: int, bits: int) -> bool:
    """The lanes whose vectors fill a line are served together. Equal addresses share a pass."""
    together = LINE_BYTES // max(width * bits // 8, BANK_BYTES)
    vectors = offsets[:, ::width].T.reshape(-1, together, 1) // width
    apart = vectors - vectors.swapaxes(1, 2)
    return not ((apart != 0) & (apart % together == 0)).any()
