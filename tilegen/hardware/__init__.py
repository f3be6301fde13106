"""Facts about the hardware, as data.

`targets` has the GPU generations and their limits, `dtypes` the scalar types, `atoms` the MMA
instructions, `descriptors` the bit fields that wgmma and tcgen05 read, and `machine` every rate and
latency.
"""

from tilegen.hardware.atoms import (
    MmaSyncAtom,
    NoAtom,
    Scaling,
    Tcgen05Atom,
    WgmmaAtom,
    select_mma_sync,
    select_tcgen05,
    select_wgmma,
)
from tilegen.hardware.descriptors import (
    BlockScaledDescriptor,
    InstructionDescriptor,
    SwizzleMode,
    Tcgen05Descriptor,
    WgmmaDescriptor,
    instruction_descriptor,
)
from tilegen.hardware.targets import CP_ASYNC_BITS, WARP_THREADS

__all__ = [
    "CP_ASYNC_BITS",
    "WARP_THREADS",
    "BlockScaledDescriptor",
    "InstructionDescriptor",
    "MmaSyncAtom",
    "NoAtom",
    "Scaling",
    "SwizzleMode",
    "Tcgen05Atom",
    "Tcgen05Descriptor",
    "WgmmaAtom",
    "WgmmaDescriptor",
    "instruction_descriptor",
    "select_mma_sync",
    "select_tcgen05",
    "select_wgmma",
]
