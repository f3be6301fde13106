"""The layout type, the layouts that the hardware dictates, and their pictures."""

from tilegen.layout.core import Digit, Layout, Swizzle

__all__ = ["Digit", "Layout", "Swizzle"]
