"""What an MMA emitter is asked, and what it answers.

An emitter sees every GEMM as C[m, n] += A[m, k] B[n, k], however the author stored the operands.
Its plan says where it wants each one. The compiler moves, transposes, converts and pads the
operands that are not there already, and tells the author.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from tilegen.emitters.builder import Builder
from tilegen.emitters.mma.operands import Operands
from tilegen.hardware.atoms import E4M3, F32, Scaling
from tilegen.hardware.descriptors import SwizzleMode
from tilegen.hardware.dtypes import DTYPES
from tilegen.hardware.targets import MAX_THREAD_REGISTERS, Target
from tilegen.layout.core import Layout


@dataclass(frozen=True)
class Matrix:
    """An operand as the author holds it."""

    dtype: str
    space: Literal["shared", "registers", "tensor"]
    #: K is its last dimension.
    k_major: bool = True

    @property
    def bits(self) -> int:
        return DTYPES[self.dtype].bits

    @property
    def byte_dtype(self) -> str:
        """Its dtype, or e4m3 for a narrower float, all of whose values e4m3 holds."""
        return E4M3 if self.bits < 8 else self.dtype


@dataclass(frozen=True)
class GemmRequest:
    m: int
    n: int
    k: int
    a: Matrix
    b: Matrix
    c: Matrix
    #: The warps that run the operation, and the number of the first within its block.
    warps: int = 4
    first_warp: int = 0
    policy: Literal["square", "full_row", "full_col"] = "square"
    #: Whether float32 operands may lose their low 13 bits.
    tf32: bool = False
    #: With block scales: A's, B's, and how many elements along K share one in each.
    scale_a: Matrix | None = None
    scale_b: Matrix | None = None
    scale_blocks: tuple[int, int] = (0, 0)
    #: Two blocks share the MMA. Each has m rows of A and C, and n / 2 rows of B.
    pair: bool = False
    #: What a thread has at launch. One instruction's operands must fit, whatever setmaxnreg adds.
    registers: int = MAX_THREAD_REGISTERS

    @property
    def dtypes(self) -> tuple[str, str, str]:
        return self.a.dtype, self.b.dtype, self.c.dtype

    @property
    def scaling(self) -> Scaling | None:
        """The type and the block of A's scales. B's are alike, unless they are in tensor memory."""
        return Scaling(self.scale_a.dtype, self.scale_blocks[0]) if self.scale_a else None

    def refusal_of_tf32(self) -> Declined | None:
        """What an instruction that rounds float32 operands must answer, if it may not run this."""
        if self.tf32 or F32 not in (self.a.dtype, self.b.dtype):
            return None
        return Declined(
            'float32 would be rounded to tf32. To allow that, pass {"tilegen.enable_tf32": True} '
            "in pass_configs."
        )


@dataclass(frozen=True)
class InShared:
    """In shared memory. With no `swizzles`, any layout will do: the emitter calls `fetch`."""

    dtype: str
    k_major: bool
    #: The layouts that its descriptors can read, best first.
    swizzles: tuple[SwizzleMode, ...] = ()

    @classmethod
    def described(cls, dtype: str, k_major: bool, extent: int) -> InShared:
        """Read by descriptors, `extent` rows at a time. MN-major, those fill whole swizzle rows."""
        if dtype == F32 and not k_major:
            return cls(dtype, k_major, (SwizzleMode.B128_ATOM32,))
        modes = SwizzleMode.B128, SwizzleMode.B64, SwizzleMode.B32, SwizzleMode.NONE
        size_bytes = extent * DTYPES[dtype].bits // 8
        fitting = (mode for mode in modes if k_major or size_bytes % mode.width_bytes == 0)
        return cls(dtype, k_major, tuple(fitting))


@dataclass(frozen=True)
class InRegisters:
    dtype: str
    layout: Layout


@dataclass(frozen=True)
class InTensorMemory:
    dtype: str
    layout: Layout


Placement: TypeAlias = InShared | InRegisters | InTensorMemory


@dataclass(frozen=True)
class MmaPlan:
    #: For `explain()`.
    instruction: str
    a: Placement
    b: Placement
    c: InRegisters | InTensorMemory
    #: The request's K, or more: A and B are then padded with zeros.
    k: int
    #: Estimated cycles of one multiprocessor. The cheapest plan wins.
    cost: float
    #: "none": all threads issue, and it is done on return. "group": all threads issue, and it
    #: ends with a wgmma group. "barrier": one thread issues, and a tcgen05 commit signals the end.
    completion: Literal["none", "group", "barrier"] = "none"
    #: Whether `emit` honours `Operands.clear`, and `negate_a` and `negate_b`. If not, the compiler
    #: has seen to them.
    clears: bool = False
    negates: bool = False
    scale_a: InRegisters | InTensorMemory | None = None
    scale_b: InRegisters | InTensorMemory | None = None
    #: Why this is slower than the instruction could be, if it is.
    slow: str = ""
    #: Whatever `emit` needs to know.
    detail: Any = None


@dataclass(frozen=True)
class Declined:
    """Why an emitter cannot run a GEMM, with the nearest choice that it could."""

    reason: str
    #: The target lacks the instruction, so that no other choice of the author's would help.
    absent: bool = False


class MmaEmitter(Protocol):
    """One family of matrix instructions. Keeps no state between calls."""

    name: str

    def plan(self, gemm: GemmRequest, target: Target) -> MmaPlan | Declined:
        """State the placements, completion and cost, or why this cannot run."""

    def emit(self, plan: MmaPlan, operands: Operands, out: Builder) -> None:
        """Issue the instructions. The compiler owns every barrier, fence, commit and wait."""
