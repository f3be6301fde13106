"""Emitters turn one tile operation into thread-level TIR. These names are the plug-in interface.

`mma/` emits matrix products, `thread/` loops and scalar statements, and `copy/` asynchronous
copies; each may import the ones after it. All three write through the modules beside them:
`builder` collects statements, `scalars` lowers expressions, `asm` wraps PTX instructions,
`storage` addresses registers and memory, and `barriers` has mbarriers and fences.
"""

from tilegen.emitters.asm import Address, InOut, Out
from tilegen.emitters.builder import Builder
from tilegen.emitters.mma.operands import Operands, RegisterOperand, SharedOperand, TensorOperand
from tilegen.emitters.mma.protocol import (
    Declined,
    GemmRequest,
    InRegisters,
    InShared,
    InTensorMemory,
    Matrix,
    MmaEmitter,
    MmaPlan,
)
from tilegen.emitters.mma.registry import emitters, register, unregister
from tilegen.emitters.mma.warp_grid import WarpGrid, round_up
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
