"""Plain loops, as a TileLang author writes them: no barriers, no roles and no order of issue.

A kernel is two functions. One takes sizes, tiles, `stages` and `threads`, and gives a tile program
whose last parameters are its results. The other takes a random generator and the same sizes, and
gives a `Problem`.

The loops do not come from examples/, so that a change there cannot flatter the scheduler.
"""

from typing import NamedTuple

import numpy as np

import tilegen.language as T

DTYPE = "float16"
ROWS, COLUMNS = T.GemmWarpPolicy.FullRow, T.GemmWarpPolicy.FullCol
#: A running maximum starts finite, so that a masked row never gives inf - inf.
LOWEST = -1e30


class Problem(NamedTuple):
    inputs: list[np.ndarray]
    #: NumPy's results, in float64.
    expected: list[np.ndarray]


def normal(rng: np.random.Generator, *shape: int, scale: float = 1, dtype: str = DTYPE):
    return (rng.standard_normal(shape) * scale).astype(dtype)


def by_head(array: np.ndarray) -> np.ndarray:
    """[batch, position, head, dim] to [batch, head, position, dim] or back, in float64."""
    return array.astype(float).swapaxes(1, 2)
