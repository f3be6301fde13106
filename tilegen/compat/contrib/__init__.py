"""TileLang's home for questions about the toolchain."""

from tilegen.compat.contrib import nvcc

__all__ = ["nvcc"]
