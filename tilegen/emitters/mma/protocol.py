"""What an MMA emitter is asked, and what it answers.

An emitter sees every GEMM as C[m, n] += A[m, k] B[n, k], however the author stored the operands.
Its plan says where it wants each one. The compiler moves, transposes, converts and pads the
operands that are not there already, and tells the author.

An instruction may have further operands, such as metadata or zero points. These *extras* go by
name, and are placed like any other.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

from tilegen.emitters.builder import Builder
from tilegen.emitters.declined import Declined as Declined
from tilegen.emitters.mma.operands import Operands
from tilegen.hardware.atoms import E4M3, F32, Scaling
from tilegen.hardware.descriptors import SwizzleMode
from tilegen.hardware.dtypes import DTYPES, NIBBLE_INTEGERS
from tilegen.hardware.targets import MAX_THREAD_REGISTERS, Target
from tilegen.layout.core import Layout


@dataclass(frozen=True)
class Matrix:
    """An operand as the author holds it."""

    dtype: str
    space: Literal["shared", "registers", "tensor"]
    #: K is its last dimension.
    k_major: bool = True
    #: Its rows and columns. With extras, a compressed or packed A or B has fewer columns than K.
    shape: tuple[int, int] = field(default=(0, 0), compare=False)

    @property
    def bits(self) -> int:
        return DTYPES[self.dtype].bits

    @property
    def byte_dtype(self) -> str:
        """Its dtype, or for a narrower one, the type of one byte that holds all its values."""
        return NIBBLE_INTEGERS.get(self.dtype, E4M3 if self.bits < 8 else self.dtype)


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
    #: How the author would like C split among warps: by a rule, or into so many rows and columns.
    policy: Literal["square", "full_row", "full_col"] | tuple[int, int] = "square"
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
    extras: Mapping[str, Matrix] = field(default_factory=dict, hash=False)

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
    #: What one descriptor covers of each row along K.
    step_bytes: int = 32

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
class InPaddedShared(InShared):
    """Each 16 elements of 4 or 6 bits are packed together, and padded to 16 bytes."""


@dataclass(frozen=True)
class InRegisters:
    dtype: str
    layout: Layout


@dataclass(frozen=True)
class InTensorMemory:
    dtype: str
    layout: Layout


@dataclass(frozen=True)
class InChunks:
    """Scales in shared memory, in the chunks of 128 rows by 4 scales that `tcgen05.cp` copies."""

    dtype: str
    #: Of the tile in tensor memory that `emit` is given to copy them to.
    layout: Layout


Placement: TypeAlias = InShared | InRegisters | InTensorMemory | InChunks


@dataclass(frozen=True)
class Groups:
    """The opcodes with which asynchronous instructions end in counted groups."""

    #: After the instructions of one GEMM.
    commit: str
    #: Its operand is how many of the newest groups may still be running.
    wait: str
    #: Before the instructions, if anything must make registers ready for them.
    fence: str = ""


WGMMA_GROUPS = Groups(
    "wgmma.commit_group.sync.aligned", "wgmma.wait_group.sync.aligned", "wgmma.fence.sync.aligned"
)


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
    #: ends as `groups` says. "barrier": one thread issues, and a tcgen05 commit signals the end.
    completion: Literal["none", "group", "barrier"] = "none"
    #: Whether `emit` honours `Operands.clear`, and `negate_a` and `negate_b`. If not, the compiler
    #: has seen to them.
    clears: bool = False
    negates: bool = False
    scale_a: InRegisters | InTensorMemory | InChunks | None = None
    scale_b: InRegisters | InTensorMemory | InChunks | None = None
    #: Why this is slower than the instruction could be, if it is.
    slow: str = ""
    #: Whatever `emit` needs to know.
    detail: Any = None
    #: Where each of the request's extras must be. A layout may have more columns.
    extras: Mapping[str, InShared | InRegisters | InTensorMemory] = field(
        default_factory=dict, hash=False
    )
    #: None for wgmma's.
    groups: Groups | None = None
    #: How long the tensor cores are busy, for the scheduler. None for the card's dense peak.
    cycles: float | None = None
    #: A value of each extra with which zeros in A and B add nothing to C. It pads that extra, as 0
    #: does otherwise. Only with these can operands be loaded a step of K ahead.
    blanks: Mapping[str, float] = field(default_factory=dict, hash=False)


class MmaEmitter(Protocol):
    """One family of matrix instructions. Keeps no state between calls.

    One that takes extras has an attribute such as `extras = {"metadata": "mk"}`, and is asked only
    about GEMMs with just those. The letters are the axes that the operand's rows and columns
    follow: m, n, k, or _ for none.
    """

    name: str

    def plan(self, gemm: GemmRequest, target: Target) -> MmaPlan | Declined:
        """State the placements, completion and cost, or why this cannot run."""

    def emit(self, plan: MmaPlan, operands: Operands, out: Builder) -> None:
        """Issue the instructions. The compiler owns every barrier, fence, commit and wait."""


def extras_of(emitter: MmaEmitter) -> Mapping[str, str]:
    """The axes of each further operand that the emitter takes."""
    found = getattr(emitter, "extras", None)
    return found if isinstance(found, Mapping) else {}
