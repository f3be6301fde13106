"""Classes whose methods are the steps of a hand-written MMA loop. docs/macros.md describes them.

TileLang's packages `macro` and `layout` are both this one. The classes hold no fact about the
hardware: each asks an emitter of `T.gemm` for a plan, and takes its sizes and layouts from that.

| Module | Holds |
|---|---|
| `warp_macros` | The base class, whose macros each warp runs on its private arrays |
| `mma_macro_generator` | That class, and its subclasses for rearranged and packed operands |
| `mma_sp_macro_generator` | Its subclass for a sparse A |
| `wgmma_macro_generator`, `tcgen05_macro_generator` | The classes that multiply whole tiles |
| `tile_macros` | What those two share |
| `operands` | Checking arguments, and moving data to and from private arrays |
| `mma_layout` | Fragment layouts and swizzles as functions of indices |
| `sparse_layout` | The sizes of sparsity metadata |
"""

from tilegen._moved import tilelang_names
from tilegen.compat.cuda.intrinsics import (
    mma_layout,
    mma_macro_generator,
    mma_sp_macro_generator,
    tcgen05_macro_generator,
    wgmma_macro_generator,
)
from tilegen.compat.cuda.intrinsics.mma_layout import (
    get_ldmatrix_offset,
    get_mma_micro_size,
    get_swizzle_layout,
    make_mma_swizzle_layout,
    mma_store_index_map,
)
from tilegen.compat.cuda.intrinsics.mma_macro_generator import (
    TensorCoreIntrinEmitter,
    TensorCoreIntrinEmitterWithLadderTransform,
)
from tilegen.compat.cuda.intrinsics.mma_sp_macro_generator import SparseTensorCoreIntrinEmitter

utils = mma_layout

__all__ = [
    "SparseTensorCoreIntrinEmitter",
    "TensorCoreIntrinEmitter",
    "TensorCoreIntrinEmitterWithLadderTransform",
    "get_ldmatrix_offset",
    "get_mma_micro_size",
    "get_swizzle_layout",
    "make_mma_swizzle_layout",
    "mma_layout",
    "mma_macro_generator",
    "mma_sp_macro_generator",
    "mma_store_index_map",
    "tcgen05_macro_generator",
    "wgmma_macro_generator",
]


__getattr__ = tilelang_names("cuda.intrinsics", __name__)
