"""The autotuner. Names load on first use, so that a timing worker never imports TVM.

| Step | Modules |
|---|---|
| The entry points and their options | `api`, `command`, `settings`, `space` |
| Trace each candidate | `problem`, `traces` |
| The first cut: count its work, and bound its time | `work`, `samples`, `bounds` |
| Choose the winner, by the timing model or on a GPU | `solving`, `search`, `ledger`, `trials` |
| Compile, estimate, check and time a candidate | `compiling`, `estimating`, `workload`, `bench` |
| Run that work in other processes | `workers`, `machines`, `ray_cluster` |
| Keep and show the results | `records`, `report` |
"""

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
