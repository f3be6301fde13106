"""Emitters turn one tile operation into thread-level TIR. These names are the plug-in interface.

`mma/` emits matrix products, `thread/` loops and scalar statements, and `copy/` asynchronous
copies; each may import the ones after it. All three write through the modules beside them:
`builder` collects statements, `scalars` lowers expressions, `asm` wraps PTX instructions,
`storage` addresses registers and memory, and `barriers` has mbarriers and fences.

The modules `hardware`, `fragments` and `tensor_memory` have known instructions and their layouts,
and `tensor_maps` has the steps of TMA.
"""

from tilegen import hardware
from tilegen.emitters.asm import Address, InOut, Out
from tilegen.emitters.builder import Builder
from tilegen.emitters.copy import tensor_maps
from tilegen.emitters.copy.protocol import (
    BulkOperands,
    BulkPlan,
    CopyEmitter,
    CopyPlan,
    CopyRequest,
)
from tilegen.emitters.mma.operands import (
    ChunkOperand,
    Operands,
    RegisterOperand,
    SharedOperand,
    TensorOperand,
)
from tilegen.emitters.mma.protocol import (
    Declined,
    GemmRequest,
    Groups,
    InChunks,
    InPaddedShared,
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
from tilegen.ir.expr import Expr, as_expr, cast, conjunction, const, constant, equal, select
from tilegen.layout import Layout, fragments
from tilegen.layout import tmem as tensor_memory
from tilegen.layout.algebra import side_by_side

__all__ = [
    "Address",
    "Builder",
    "BulkOperands",
    "BulkPlan",
    "ChunkOperand",
    "CopyEmitter",
    "CopyPlan",
    "CopyRequest",
    "Declined",
    "Expr",
    "GemmRequest",
    "Groups",
    "InChunks",
    "InOut",
    "InPaddedShared",
    "InRegisters",
    "InShared",
    "InTensorMemory",
    "Layout",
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
    "conjunction",
    "const",
    "constant",
    "emitters",
    "equal",
    "fragments",
    "hardware",
    "register",
    "round_up",
    "select",
    "side_by_side",
    "tensor_maps",
    "tensor_memory",
    "unregister",
]
