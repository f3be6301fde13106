"""Facts about the GPU."""

from tilegen._moved import tilelang_names
from tilegen.compat.carver.arch import driver

__all__ = ["driver"]


__getattr__ = tilelang_names("carver.arch", __name__)
