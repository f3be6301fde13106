"""pytest decorators. The simulator stands in for a GPU, so they ask about the default target."""

from __future__ import annotations

import importlib
import importlib.util
import operator
import random
import sys
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tilegen.errors import ArgumentError
from tilegen.runtime import default_target

_Test = TypeVar("_Test")
_MODES = ("ge", "gt", "eq", "le", "lt")


def _skip_unless(condition: bool, reason: str) -> Any:
    return importlib.import_module("pytest").mark.skipif(not condition, reason=reason)


def requires_cuda(test: _Test) -> _Test:
    """Never skips: without a GPU, kernels are simulated."""
    return test


def requires_cuda_compute_version(
    major_version: int, minor_version: int = 0, mode: str = "ge"
) -> Any:
    if mode not in _MODES:
        raise ArgumentError(f"unknown mode {mode!r}\nUse one of {', '.join(_MODES)}.")
    target = default_target()
    holds = getattr(operator, mode)(divmod(target.capability, 10), (major_version, minor_version))
    wanted = f"{mode} {major_version}.{minor_version}"
    return _skip_unless(holds, f"needs a compute capability {wanted}, but the target is {target}")


requires_cuda_compute_version_ge = partial(requires_cuda_compute_version, mode="ge")
requires_cuda_compute_version_gt = partial(requires_cuda_compute_version, mode="gt")
requires_cuda_compute_version_eq = partial(requires_cuda_compute_version, mode="eq")
requires_cuda_compute_version_le = partial(requires_cuda_compute_version, mode="le")
requires_cuda_compute_version_lt = partial(requires_cuda_compute_version, mode="lt")


def requires_package(*packages: str) -> Any:
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    return _skip_unless(not missing, f"needs {', '.join(missing)}")


def set_random_seed(seed: int = 42) -> None:
    """Seed Python, NumPy and, if it has been imported, PyTorch."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def main() -> None:
    """Run pytest on the calling file."""
    file = sys._getframe(1).f_code.co_filename
    sys.exit(importlib.import_module("pytest").main([file, *sys.argv[1:]]))
