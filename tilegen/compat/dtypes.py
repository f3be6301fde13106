"""TileLang's module of scalar types. Any other name is that of `tilegen.language`."""

from __future__ import annotations

import importlib
from typing import Any

from tilegen import language
from tilegen.hardware.dtypes import DTYPES


def __getattr__(name: str) -> Any:
    if name == "_TORCH_DTYPE_TO_STR":
        torch = importlib.import_module("torch")
        return {getattr(torch, each): each for each in DTYPES if hasattr(torch, each)}
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(language, name)
