"""Macros from one tile operation to thread-level code. These names are the plug-in interface."""

from tilegen.emitters.builder import Builder
from tilegen.emitters.grid import WarpGrid, round_up
from tilegen.emitters.inline import Address, InOut, Out
from tilegen.emitters.operands import Operands, RegisterOperand, SharedOperand, TensorOperand
from tilegen.emitters.protocol import (
    Declined,
    GemmRequest,
    InRegisters,
    InShared,
    InTensorMemory,
    Matrix,
    MmaEmitter,
    MmaPlan,
)
from tilegen.emitters.registry import emitters, register, unregister

__all__ = [
    "Address",
    "Builder",
    "Declined",
    "GemmRequest",
    "InOut",
    "InRegisters",
    "InShared",
    "InTensorMemory",
    "Matrix",
    "MmaEmitter",
    "MmaPlan",
    "Operands",
    "Out",
    "RegisterOperand",
    "SharedOperand",
    "TensorOperand",
    "WarpGrid",
    "emitters",
    "register",
    "round_up",
    "unregister",
]
