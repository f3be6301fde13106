"""The language together with the macro classes, under TileLang's import path."""

from tilegen._moved import tilelang_names
from tilegen.compat.cuda.intrinsics import *  # noqa: F403
from tilegen.compat.cuda.intrinsics import tcgen05_macro_generator, wgmma_macro_generator
from tilegen.language import *  # noqa: F403

WGMMATensorCoreIntrinEmitter = wgmma_macro_generator.TensorCoreIntrinEmitter
TCGEN05TensorCoreIntrinEmitter = tcgen05_macro_generator.TensorCoreIntrinEmitter


__getattr__ = tilelang_names("cuda.language", __name__)
