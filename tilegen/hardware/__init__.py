"""Facts about the hardware: targets and their limits, data types, instructions and descriptors."""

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

__all__ = [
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
