"""The layout type, the layouts that the hardware dictates, and their pictures."""

from tilegen.hardware.descriptors import SwizzleMode
from tilegen.layout.automatic import make_swizzled_layout, with_swizzle
from tilegen.layout.core import Digit, Layout, Swizzle

make_wgmma_swizzled_layout = make_tcgen05mma_swizzled_layout = make_swizzled_layout
make_linear_layout = make_swizzled_layout
make_full_bank_swizzled_layout = with_swizzle(SwizzleMode.B128)
make_half_bank_swizzled_layout = with_swizzle(SwizzleMode.B64)
make_quarter_bank_swizzled_layout = with_swizzle(SwizzleMode.B32)

__all__ = [
    "Digit",
    "Layout",
    "Swizzle",
    "make_full_bank_swizzled_layout",
    "make_half_bank_swizzled_layout",
    "make_linear_layout",
    "make_quarter_bank_swizzled_layout",
    "make_swizzled_layout",
    "make_tcgen05mma_swizzled_layout",
    "make_wgmma_swizzled_layout",
]
