"""Data types as authors write them: strings that know their width and make typed values."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from tilegen.hardware.dtypes import DTYPES
from tilegen.language.tracing.tracer import refuse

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
}


class dtype(str):
    """A scalar type, made from its name or from NumPy's, PyTorch's or Python's type."""

    __slots__ = ()

    def __new__(cls, value: object) -> dtype:
        if isinstance(value, type):
            name = np.dtype(value).name if issubclass(value, np.generic) else value.__name__
        else:
            name = str(value).removeprefix("torch.")
        name = _ALIASES.get(name, name)
        if name not in DTYPES:
            refuse(f"{value!r} is not a data type of tilegen", f"Use one of {', '.join(DTYPES)}.")
        return super().__new__(cls, name)

    @property
    def bits(self) -> int:
        return DTYPES[self].bits

    @property
    def bytes(self) -> int:
        return DTYPES[self].bytes

    itemsize = bytes

    def as_numpy(self) -> np.dtype[Any]:
        return DTYPES[self].numpy

    def as_torch(self) -> Any:
        name = "float4_e2m1fn_x2" if self == "float4_e2m1fn" else str(self)
        return getattr(importlib.import_module("torch"), name)

    def __call__(self, value: Any) -> Any:
        # Values have a dtype and dtypes make values, so one of the two imports must wait.
        from tilegen.language.tracing.values import convert

        return convert(value, self)


def name_of(value: object) -> str:
    """The plain name that the IR uses."""
    return str(dtype(value))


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
    """The type in which arithmetic on `name` is done: narrow floats and bool only store."""
    if name == "bool":
        return "int32"
    return "float32" if is_float(name) and DTYPES[name].bits < 16 else name
