"""The language together with the macro classes, under TileLang's import path."""

from tilegen.compat.cuda.intrinsics import *  # noqa: F403
from tilegen.compat.cuda.intrinsics import tcgen05_macro_generator, wgmma_macro_generator
from tilegen.language import *  # noqa: F403

WGMMATensorCoreIntrinEmitter = wgmma_macro_generator.TensorCoreIntrinEmitter
TCGEN05TensorCoreIntrinEmitter = tcgen05_macro_generator.TensorCoreIntrinEmitter
