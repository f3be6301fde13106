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
from tilegen.hardware.targets import Target
from tilegen.ir.expr import Expr, as_expr, cast, const, constant
from tilegen.layout.algebra import side_by_side

__all__ = [
    "Address",
    "Builder",
    "Declined",
    "Expr",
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
    "Target",
    "TensorOperand",
    "WarpGrid",
    "as_expr",
    "cast",
    "const",
    "constant",
    "emitters",
    "register",
    "round_up",
    "side_by_side",
    "unregister",
]
