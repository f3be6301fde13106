"""The activation of a GEMM's epilogue, and the types of its result."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import tilegen.language as T
from tilegen.errors import ArgumentError
from tilegen.hardware.dtypes import DTYPES


def relu(x: Any) -> Any:
    # T.max would turn NaN into 0.
    return T.if_then_else(x < 0, 0, x)


def gelu(x: Any) -> Any:
    return 0.5 * x * (1 + T.erf(x * math.sqrt(0.5)))


_NAMED = {"relu": relu, "gelu": gelu}


@dataclass(frozen=True)
class Activation:
    """Equal for functions with the same code and values, such as a lambda made on every call."""

    function: Callable[[Any], Any] = field(compare=False)
    meaning: Hashable = field(repr=False)

    @classmethod
    def of(cls, given: object) -> Activation | None:
        if given is None:
            return None
        function = _NAMED.get(given) if isinstance(given, str) else given
        if not callable(function):
            raise ArgumentError(
                f'activation is {given!r}\nPass "relu", "gelu", or a function of one value that '
                "is written with tilegen.language."
            )
        return cls(function, given if isinstance(given, str) else _meaning(function, ()))


def _meaning(value: Any, path: tuple[object, ...]) -> Any:
    value = getattr(value, "__wrapped__", value) if callable(value) else value
    if isinstance(value, FunctionType) and value not in path:
        names = (name for name in value.__code__.co_names if name in value.__globals__)
        used = [*map(value.__globals__.get, names), value.__defaults__, value.__kwdefaults__]
        used += [cell.cell_contents for cell in value.__closure__ or ()]
        ours = value.__module__.startswith("tilegen.")
        return value if ours else (value.__code__, _meaning(used, (*path, value)))
    if isinstance(value, list | tuple):
        return tuple(_meaning(item, path) for item in value)
    if isinstance(value, dict):
        return _meaning(list(value.items()), path)
    state = value.tolist() if hasattr(value, "tolist") else getattr(value, "__dict__", value)
    opaque = hasattr(value, "__name__")
    return (value,) if opaque else (type(value), repr(state), getattr(value, "func", None))


def dtype_named(name: str, given: object) -> str:
    """Of a string, or a type of NumPy, PyTorch or tilegen.language."""
    spelling = str(getattr(given, "__name__", given)).removeprefix("torch.")
    if spelling not in DTYPES or DTYPES[spelling].bits < 8:
        raise ArgumentError(f'{name} is {given!r}\nPass a dtype such as "float32".')
    return spelling
