"""The autotuner. Names load on first use, so that a timing worker never imports TVM."""

from __future__ import annotations

import importlib
from typing import Any

_HOMES = {
    "AutoTuner": "api",
    "autotune": "api",
    "get_autotune_inputs": "api",
    "set_autotune_inputs": "api",
    "Records": "records",
    "RecordWarning": "records",
    "Space": "space",
    "Trial": "trials",
    "Tuning": "report",
    "TuningError": "trials",
}

__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
