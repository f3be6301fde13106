"""The activation of a GEMM's epilogue, and the types of its result."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, no_type_check

import tilegen.language as T
from tilegen.compiler.reuse import Key, Memo
from tilegen.errors import ArgumentError, CompileError
from tilegen.hardware.dtypes import DTYPES


def relu(x: Any) -> Any:
    # T.max would turn NaN into 0.
    return T.if_then_else(x < 0, 0, x)


def gelu(x: Any) -> Any:
    return 0.5 * x * (1 + T.erf(x * math.sqrt(0.5)))


_NAMED = {"relu": relu, "gelu": gelu}
_MEANINGS: Memo[Hashable] = Memo()


@dataclass(frozen=True)
class Activation:
    """Equal for functions that trace alike, such as a lambda made on every call."""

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
        if isinstance(given, str):
            return cls(function, given)
        key = Key()
        if (meaning := _MEANINGS.find(key, spelling := key.spell(function))) is None:
            watch = key.watch()
            _MEANINGS.keep(key, spelling, watch, meaning := _meaning(function))
        return cls(function, meaning)


def _meaning(function: Callable[[Any], Any]) -> Hashable:
    """What it traces to, in each type that an epilogue computes in."""
    return tuple(_traced(function, dtype) for dtype in ("float32", "float64", "int32"))


@no_type_check
def _traced(function: Callable[[Any], Any], dtype: str) -> str:
    try:

        @T.prim_func
        def probe(x: T.Tensor((1,), dtype), y: T.Tensor((1,), "float64")):  # type: ignore[valid-type]
            with T.Kernel(1):
                for i in T.Parallel(1):
                    y[i] = function(T.cast(x[i], dtype))

    except CompileError as error:
        # If the GEMM computes in this type, it will report it.
        return str(error)
    return str(probe)


def dtype_named(name: str, given: object, default: str | None = None) -> str:
    """The argument `name` as a dtype's name. It may be a string, or a type of NumPy or PyTorch."""
    given = default if given is None else given
    spelling = str(getattr(given, "__name__", given)).removeprefix("torch.")
    if spelling not in DTYPES or DTYPES[spelling].bits < 8:
        raise ArgumentError(f'{name} is {given!r}\nPass a dtype such as "float32".')
    return spelling
