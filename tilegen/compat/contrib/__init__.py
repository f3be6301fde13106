"""TileLang's home for questions about the toolchain."""

from tilegen._moved import tilelang_names
from tilegen.compat.contrib import nvcc

__all__ = ["nvcc"]


__getattr__ = tilelang_names("contrib", __name__)
