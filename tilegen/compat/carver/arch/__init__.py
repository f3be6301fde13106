"""Facts about the GPU."""

from tilegen.compat.carver.arch import driver

__all__ = ["driver"]
