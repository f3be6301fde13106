"""The values of a dtype, by their codes. They are held as float64, which is exact for them all."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tilegen.hardware.dtypes import DTYPES

Array: TypeAlias = NDArray[Any]

#: A type with no more bits than this has few enough codes to try them all.
_FEW_BITS = 16


@dataclass(frozen=True)
class Values:
    """A dtype's values, or those of them that a narrower sum can hold."""

    dtype: str
    #: How many bits of a code, counted from the lowest, are left at zero.
    unused_bits: int = 0

    @property
    def bits(self) -> int:
        return DTYPES[self.dtype].bits

    @property
    def is_float(self) -> bool:
        return DTYPES[self.dtype].kind == "float"

    @property
    def info(self) -> Any:
        return (ml_dtypes.finfo if self.is_float else ml_dtypes.iinfo)(DTYPES[self.dtype].numpy)

    @property
    def digits(self) -> int:
        """The significant bits of a value's magnitude."""
        whole = self.info.nmant + 1 if self.is_float else self.bits - (self.info.min < 0)
        return int(whole - self.unused_bits)

    def with_digits(self, most: int) -> Values:
        """Floats lose their low bits. So do the integers that float64 would round."""
        return Values(self.dtype, self.unused_bits + max(self.digits - most, 0))

    def decode(self, codes: Array) -> Array:
        """Higher bits than the type has are ignored, so `~codes` has every bit the other way."""
        mask = np.uint64(2**self.bits - 2**self.unused_bits)
        held = DTYPES[self.dtype]
        return (codes & mask).astype(f"u{held.bytes}").view(held.numpy).astype(np.float64)

    def encode(self, value: float) -> int:
        held = DTYPES[self.dtype]
        return int(np.array(value).astype(held.numpy).view(f"u{held.bytes}")) % (1 << self.bits)

    def holds(self, values: Array) -> Array:
        """Which of these finite values the type has."""
        return np.asarray(np.isfinite(values) & (self.rounded(values) == values))

    def rounded(self, values: Array) -> Array:
        """As the type would store them: floats round, and integers wrap."""
        wide = values if self.is_float else values.astype(np.int64)
        return wide.astype(DTYPES[self.dtype].numpy).astype(np.float64)

    def every(self, random: np.random.Generator) -> Array:
        """The finite values: the extremes, and then all, or a sample, in a random order."""
        count = self.bits - self.unused_bits
        if count <= _FEW_BITS:
            codes = random.permutation(2**count).astype(np.uint64) << np.uint64(self.unused_bits)
        else:
            codes = random_codes(random, (2**12,))
        # One bit, all bits from one up or down, and all but one; each with either sign.
        single = np.uint64(1) << np.arange(self.bits, dtype=np.uint64)
        edges = np.concatenate([single, single - 1, ~(single - 1), ~single])
        values = self.decode(np.concatenate([edges, edges ^ single[-1], codes]))
        return values[np.isfinite(values)]

    def non_finite(self) -> Array:
        values = np.array([np.inf, -np.inf, np.nan] if self.is_float else [])
        stored = self.rounded(values)
        return np.asarray(values[(stored == values) | (np.isnan(stored) & np.isnan(values))])


def random_codes(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return random.integers(0, 2**64, shape, np.uint64)
