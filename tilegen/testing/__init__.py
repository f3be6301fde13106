"""Helpers for tests: pytest `marks`, a check of `emitters`, and a kernel's `layouts`."""

from __future__ import annotations

import importlib
from typing import Any

from tilegen._moved import tilelang_names
from tilegen.testing.closeness import torch_assert_close
from tilegen.testing.marks import (
    main,
    requires_cuda,
    requires_cuda_compute_version,
    requires_cuda_compute_version_eq,
    requires_cuda_compute_version_ge,
    requires_cuda_compute_version_gt,
    requires_cuda_compute_version_le,
    requires_cuda_compute_version_lt,
    requires_package,
    set_random_seed,
)

__all__ = [
    "check_emitter",
    "inferred_layouts",
    "main",
    "requires_cuda",
    "requires_cuda_compute_version",
    "requires_cuda_compute_version_eq",
    "requires_cuda_compute_version_ge",
    "requires_cuda_compute_version_gt",
    "requires_cuda_compute_version_le",
    "requires_cuda_compute_version_lt",
    "requires_package",
    "set_random_seed",
    "torch_assert_close",
]

#: These need the whole compiler, which the decorators do not.
_HOMES = {"check_emitter": "emitters", "inferred_layouts": "layouts"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return tilelang_names("testing")(name)
