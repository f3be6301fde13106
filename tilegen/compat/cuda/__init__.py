"""TileLang's home for what only CUDA has; see `tilegen.cuda.intrinsics`."""

from tilegen._moved import tilelang_names
from tilegen.compat.cuda import intrinsics, language

__all__ = ["intrinsics", "language"]


__getattr__ = tilelang_names("cuda", __name__)
