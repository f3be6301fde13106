"""Scalar types by name: their spellings, ranges and promotion, and constants of them."""

from __future__ import annotations

import importlib
import re
from functools import lru_cache
from typing import Any, Self, cast

import numpy as np
import tvm_ffi

from tilegen.hardware.dtypes import DTYPES, NIBBLE_INTEGERS
from tilegen.ir import expr as ex
from tilegen.ir.expr import Expr
from tilegen.language.tracing.tracer import refuse

Number = bool | int | float
_integer = lru_cache(maxsize=4096)(ex.const)
_ALIASES = {
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "short": "int16",
    "int": "int32",
    "uint": "uint32",
    "long": "int64",
    "tfloat32": "float32",
    "float8_e4m3": "float8_e4m3fn",
    "e4m3_float8": "float8_e4m3fn",
    "e5m2_float8": "float8_e5m2",
    "float4_e2m1_unpacked": "float4_e2m1fn",
    "float4_e2m1fn_x2": "float4_e2m1fn",
    "ptr": "int64",
    "handle": "int64",
    "boolean": "bool",
}
_VECTOR = re.compile(r"(\w*[^\W_])x(2|4|8|16|32|64)")


def split_lanes(value: object) -> tuple[object, int]:
    """The type of a vector type's lanes, and their number. A scalar type has one lane."""
    found = _VECTOR.fullmatch(value) if isinstance(value, str) else None
    return (found[1], int(found[2])) if found else (value, 1)


def name_of(value: object) -> str:
    """The IR's name for a type that is given by name, or as NumPy's, PyTorch's or Python's."""
    if isinstance(value, type):
        name = np.dtype(value).name if issubclass(value, np.generic) else value.__name__
    else:
        name = str(value).removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in DTYPES and split_lanes(name)[1] > 1:
        refuse(f"{name} is a vector type", f"Here, use its lanes' type, {split_lanes(name)[0]}.")
    if name not in DTYPES:
        refuse(f"{value!r} is not a data type of tilegen", f"Use one of {', '.join(DTYPES)}.")
    return name


class TypeName(str):
    """All of `T.dtype` but calling it, which makes a `Value` and so is in `values`."""

    __slots__ = ()

    #: The class for names such as "float32x4". `vectors` sets it.
    vector_class: type[TypeName]

    def __new__(cls, value: object) -> Self:
        element, lanes = split_lanes(value)
        if lanes > 1:
            return cast(Self, str.__new__(cls.vector_class, f"{name_of(element)}x{lanes}"))
        return super().__new__(cls, name_of(value))

    @property
    def lanes(self) -> int:
        return split_lanes(self)[1]

    @property
    def element(self) -> str:
        """The name of the type of each lane."""
        return str(split_lanes(self)[0])

    @property
    def bits(self) -> int:
        """Of one lane."""
        return DTYPES[self.element].bits

    @property
    def bytes(self) -> int:
        return -(-self.bits * self.lanes // 8)

    itemsize = bytes

    @property
    def type_code(self) -> int:
        """DLPack's."""
        return int(tvm_ffi.dtype(str(self)).type_code)

    def is_float4(self) -> bool:
        return self.element == "float4_e2m1fn"

    is_float4_e2m1fn = is_float4

    def is_float4_e2m1_unpacked(self) -> bool:
        """That name is an alias here."""
        return False

    def as_numpy(self) -> np.dtype[Any]:
        return DTYPES[self.element].numpy

    def as_torch(self) -> Any:
        name = "float4_e2m1fn_x2" if self.is_float4() else self.element
        return getattr(importlib.import_module("torch"), NIBBLE_INTEGERS.get(name, name))


def is_float(name: str) -> bool:
    return DTYPES[name].kind == "float"


def is_integer(name: str) -> bool:
    return DTYPES[name].kind in ("int", "uint")


def integer_range(name: str) -> range:
    if name == "bool":
        return range(2)
    bits = DTYPES[name].bits
    return range(1 << bits) if name[0] == "u" else range(-(1 << bits - 1), 1 << bits - 1)


def promote(a: str, b: str) -> str:
    """The type in which values of two types meet."""
    if a == b or "bool" in (a, b):
        return b if a == "bool" else a
    if is_float(a) != is_float(b):
        return widened(a if is_float(a) else b)
    if DTYPES[a].bits != DTYPES[b].bits:
        wider = a if DTYPES[a].bits > DTYPES[b].bits else b
        return widened(wider) if is_float(a) else wider
    return "float32" if is_float(a) else a if a[0] == "u" else b


def widened(name: str) -> str:
    """The type in which arithmetic on `name` is done. Bool and the narrowest only store."""
    if name == "bool" or name in NIBBLE_INTEGERS:
        return "int32"
    return "float32" if is_float(name) and DTYPES[name].bits < 16 else name


def literal(value: Number, dtype: str) -> Expr:
    """`value` converted as the device would: floats round to nearest, and integers wrap."""
    if is_float(dtype):
        with np.errstate(over="ignore"):
            return ex.const(float(DTYPES[dtype].numpy.type(float(value))), dtype)
    if dtype == "bool":
        return ex.TRUE if value else ex.FALSE
    if isinstance(value, float) and not np.isfinite(value):
        refuse(f"{value} has no {dtype} value", f"Use T.min_value or T.max_value of {dtype}.")
    held = integer_range(dtype)
    return _integer((int(value) - held.start) % (held.stop - held.start) + held.start, dtype)


def holds(dtype: str, value: Number) -> bool:
    if is_float(dtype):
        return bool(literal(value, dtype).value == value)
    return not isinstance(value, float) and int(value) in integer_range(dtype)
