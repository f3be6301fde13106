"""The layout type, the layouts that the hardware dictates, and their pictures.

`core` has `Layout`, which plays the part of CuTe's, and `algebra` the operations on it.
`fragments`, `shared` and `tmem` build the layouts of registers, shared memory and tensor memory
that instructions require. `automatic` has TileLang's `make_*_layout`, and `picture` draws any
layout.
"""

from tilegen._moved import tilelang_names
from tilegen.hardware.descriptors import SwizzleMode
from tilegen.layout.automatic import make_swizzled_layout, with_swizzle
from tilegen.layout.core import Digit, Layout, Swizzle
from tilegen.layout.picture import draw

Layout._repr_svg_ = draw

make_wgmma_swizzled_layout = make_tcgen05mma_swizzled_layout = make_swizzled_layout
make_linear_layout = make_swizzled_layout
make_full_bank_swizzled_layout = with_swizzle(SwizzleMode.B128)
make_half_bank_swizzled_layout = with_swizzle(SwizzleMode.B64)
make_quarter_bank_swizzled_layout = with_swizzle(SwizzleMode.B32)

__getattr__ = tilelang_names("layout")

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
