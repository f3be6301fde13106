"""Stands in for `torch.compile` where there is no card, in the one way that changes results.

On a card it fuses `a * b + c`, which then rounds once. References that are compared bit for bit are
compiled for that very reason.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_MULTIPLY, _ADD = ("mul", "__mul__", "__rmul__"), ("add", "__add__", "__radd__")


def _wide(value: Any) -> Any:
    return value.double() if isinstance(value, torch.Tensor) else value


class _Fusing(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        #: By its address: each float32 product, its version, and its exact value.
        self._products: dict[int, tuple[Any, int, Any]] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        if name not in _MULTIPLY + _ADD or kwargs or getattr(result, "dtype", 0) != torch.float32:
            return result
        if name in _MULTIPLY:
            self._products[id(result)] = result, result._version, _wide(args[0]) * _wide(args[1])
            return result
        for term, other in (args, args[::-1]):
            product, version, exact = self._products.get(id(term), (None, 0, None))
            if product is term and term._version == version:
                return (exact + _wide(other)).float()
        return result


def compile(model: Callable[..., Any] | None = None, **options: Any) -> Any:
    if model is None:
        return compile

    @functools.wraps(model, updated=())
    def fused(*arguments: Any, **keywords: Any) -> Any:
        with _Fusing():
            return model(*arguments, **keywords)

    return model if isinstance(model, torch.nn.Module | type) else fused
