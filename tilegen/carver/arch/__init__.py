"""Facts about the GPU."""

from tilegen.carver.arch import driver

__all__ = ["driver"]
