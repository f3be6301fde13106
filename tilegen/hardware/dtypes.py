"""The scalar types that tensors and tiles can hold, by their NumPy or ml_dtypes names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class DType:
    name: str
    bits: int
    kind: Literal["bool", "int", "uint", "float"]
    ptx: str

    @property
    def bytes(self) -> int:
        """The size of one element that is not packed with others."""
        return -(-self.bits // 8)

    @property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(getattr(ml_dtypes, self.name, self.name))


#: The integer types that fill whole registers.
WORD_INTEGERS = ("int32", "uint32", "int64", "uint64")
#: The integer types that lie two to a byte, low nibble first, each with its type of one byte.
NIBBLE_INTEGERS = {"int4": "int8", "uint4": "uint8"}
DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("bool", 8, "bool", "u8"),
        *(DType(f"int{bits}", bits, "int", f"s{bits}") for bits in (4, 8, 16, 32, 64)),
        *(DType(f"uint{bits}", bits, "uint", f"u{bits}") for bits in (4, 8, 16, 32, 64)),
        *(DType(f"float{bits}", bits, "float", f"f{bits}") for bits in (16, 32, 64)),
        DType("bfloat16", 16, "float", "bf16"),
        DType("float8_e4m3fn", 8, "float", "e4m3"),
        DType("float8_e5m2", 8, "float", "e5m2"),
        DType("float8_e8m0fnu", 8, "float", "ue8m0"),
        DType("float6_e2m3fn", 6, "float", "e2m3"),
        DType("float6_e3m2fn", 6, "float", "e3m2"),
        DType("float4_e2m1fn", 4, "float", "e2m1"),
    )
}


def packed_bits(dtype: str) -> int:
    """The room that an element takes in memory and in a fragment: 6-bit floats take a byte."""
    return 4 if DTYPES[dtype].bits == 4 else 8 * DTYPES[dtype].bytes
