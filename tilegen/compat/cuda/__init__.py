"""TileLang's home for what only CUDA has; see `tilegen.cuda.intrinsics`."""

from tilegen.compat.cuda import intrinsics, language

__all__ = ["intrinsics", "language"]
