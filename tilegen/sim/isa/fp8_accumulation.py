"""How the FP8 tensor cores of Ada and Hopper add: with 14 significant bits, not float32's 24.

The products and the old sum are aligned to the largest exponent among them, and each loses its bits
below the thirteenth after the point. The rest is added exactly, and cut to 14 bits again. The PTX
manual says only that the sum is "higher than half precision but lower than single precision". The
rule is the one measured on real cards by Xie et al., "MMA-Sim" (arXiv:2511.10909).
"""

from __future__ import annotations

import numpy as np

from tilegen.sim.lanes import Array
from tilegen.sim.numbers import FORMATS

FP8 = ("e4m3", "e5m2")
_FRACTION_BITS = 13
_NO_EXPONENT = -64  # A zero's: twice it still fits a byte.
_LEAST_PRODUCT, _LEAST_SCALED = -28, -114  # Of two FP8 numbers; that float32 can scale up from.
_CACHED_PRODUCTS = 1 << 17  # So many fit a core's cache.


def _exponents(values: Array, kind: str) -> Array:
    """As they are stored: a subnormal number has its format's least."""
    stored = np.maximum(np.frexp(values)[1] - 1, FORMATS[kind].least_exponent)
    return np.where(values == 0, _NO_EXPONENT, stored).astype(np.int8)


def _aligned_sum(a: Array, b: Array, old: Array, kinds: tuple[str, str, str]) -> Array:
    """`a` is [matrix, k, row, 1] and `b` [matrix, k, 1, column]."""
    top = (_exponents(a, kinds[0]) + _exponents(b, kinds[1])).max(1)
    top = np.where(top < _LEAST_PRODUCT, _LEAST_SCALED, top)
    top = np.maximum(top, _exponents(old, kinds[2])).astype(np.int32)
    scale = np.ldexp(np.float32(1), _FRACTION_BITS - top)
    terms = a * b
    terms *= scale[:, None]
    # These are whole numbers below 2^16, so float32 adds them exactly.
    total: Array = (np.trunc(terms, out=terms).sum(1) + np.trunc(old * scale)) / scale
    return total


def short_sum(
    left: Array, right: Array, old: Array | None, a_type: str, b_type: str, d_type: str
) -> Array:
    """`left @ right + old` for stacks of float32 matrices, as an accumulator then holds it."""
    (count, rows, k), columns = left.shape, right.shape[2]
    total = np.zeros((count, rows, columns), np.float32) if old is None else old.copy()
    a, b = left.mT.copy()[..., None], np.ascontiguousarray(right)[:, :, None]
    step = max(_CACHED_PRODUCTS // (rows * k * columns), 1)
    for part in (slice(first, first + step) for first in range(0, count, step)):
        total[part] = _aligned_sum(a[part], b[part], total[part], (a_type, b_type, d_type))
    if d_type == "f16":
        return total.astype(np.float16).astype(np.float32)
    return (total.view(np.int32) & -1 << 23 - _FRACTION_BITS).view(np.float32)
