"""A tile language and compiler for NVIDIA tensor cores.

Names load on first use, so that simulating PTX or running a saved kernel never imports TVM.
"""

from __future__ import annotations

import importlib
import sys
from typing import Any

from tilegen._moved import MovedModules, TileLangModules, tilelang_names

__version__ = "0.1.0"

# First, or Python would find `tilegen.carver.arch` in the aliased folder and load it a second time.
sys.meta_path.insert(0, MovedModules())
sys.meta_path.append(TileLangModules())
_tilelang_name = tilelang_names("")

_HOMES = {
    "ArgumentError": "errors",
    "CompileError": "errors",
    "Error": "errors",
    "KernelError": "errors",
    "PerformanceWarning": "errors",
    "Launch": "launch",
    "TensorMap": "launch",
    "Schedule": "schedule",
    "Texture": "runtime.call.textures",
    "Surface": "runtime.call.textures",
    "Kernel": "runtime",
    "load": "runtime",
    "compile": "compiler.api",
    "jit": "compiler.jit",
    "autotune": "tune.api",
    "Graph": "runtime.graph.api",
    "Pool": "runtime.pools",
    "PassConfigKey": "compiler.configs",
    "TensorSupplyType": "runtime.profiler",
    "JITKernel": "runtime",
    "DataType": "language",
    "disable_cache": "settings",
    "enable_cache": "settings",
    "set_log_level": "settings",
    "cdiv": "integers",
    "next_power_of_2": "integers",
}
_SUBMODULES = (
    "emitters",
    "hardware",
    "language",
    "layout",
    "math",
    "mx",
    "ops",
    "profiler",
    "sim",
    "sparse",
    "testing",
    "tune",
)
#: TileLang's names for things of ours.
_ALIASES = {"JITKernel": "Kernel", "DataType": "dtype"}
#: Modules that `import *` leaves out: those for programs written for TileLang, and PyTorch's.
_ON_REQUEST = (
    "autotuner",
    "carver",
    "compat",
    "contrib",
    "cuda",
    "intrinsics",
    "torch",
    "transform",
    "tvm",
    "utils",
)

__all__ = [*_HOMES, *_SUBMODULES]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES + _ON_REQUEST:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        return _tilelang_name(name)
    home = importlib.import_module(f"{__name__}.{_HOMES[name]}")
    value = globals()[name] = getattr(home, _ALIASES.get(name, name))
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
