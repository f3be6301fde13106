"""TileLang's home for questions about the toolchain."""

from tilegen.contrib import nvcc

__all__ = ["nvcc"]
