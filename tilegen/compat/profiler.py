"""Checking and timing kernels, under TileLang's import path."""

from tilegen._moved import tilelang_names
from tilegen.runtime.profiler import Profiler, TensorSupplyType
from tilegen.runtime.timing import do_bench

__all__ = ["Profiler", "TensorSupplyType", "do_bench"]


__getattr__ = tilelang_names("profiler", __name__)
