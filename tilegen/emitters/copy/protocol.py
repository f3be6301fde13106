"""What a copy emitter is asked, and what it answers.

Every request moves one dtype between a tensor and a shared tile. A plan's `completion` says how the
copy is waited for, and so who can issue it:

- "bulk": one thread issues it, through `BulkEmitter.emit`. A load counts its bytes on an mbarrier,
  and a store is in a bulk group.
- "group": the threads share a parallel loop, which ends with their cp.async group.
- "none": the threads share a parallel loop of ordinary loads and stores.

A plug-in is of the first kind. It is asked about plain copies of whole tiles, within one block.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, TypeAlias

from tilegen.emitters.builder import Builder, TensorMapRecipe
from tilegen.emitters.declined import Declined
from tilegen.emitters.storage import Registers, global_run, memory_of, power_dividing, strides_of
from tilegen.hardware.dtypes import DTYPES, packed_bits
from tilegen.hardware.targets import Target
from tilegen.ir.expr import TRUE, Expr, as_expr, cast, dtype_of
from tilegen.ir.facts import Facts
from tilegen.ir.nodes import Region, Size
from tilegen.layout.core import Layout
from tilegen.layout.shared import in_bytes

Completion: TypeAlias = Literal["bulk", "group", "none"]


@dataclass(frozen=True)
class CopyRequest:
    tensor: Region
    tile: Region
    #: The tile's.
    layout: Layout
    facts: Facts
    is_load: bool = True
    #: As in `Copy`: a shared tile that picks the tensor's rows.
    rows: Region | None = None

    @property
    def dtype(self) -> str:
        return self.tile.buffer.dtype

    @property
    def bits(self) -> int:
        return packed_bits(self.dtype)

    @property
    def value_bits(self) -> int:
        """Those that hold a value: 6 where `bits` gives a 6-bit float a byte."""
        return DTYPES[self.dtype].bits

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tile.extents

    @property
    def strides(self) -> tuple[int | None, ...]:
        """The tensor's step along each of the tile's dimensions, if it is known before the call."""
        steps, dims = strides_of(self.tensor.buffer), _dims_in(self.tensor, self.tile)
        return tuple(0 if dim is None else self.facts.value(steps[dim]) for dim in dims)

    @property
    def is_inside(self) -> bool:
        """Whether the box surely lies within the tensor."""
        box = self.tensor
        sides = zip(box.starts, box.extents, box.buffer.shape, strict=True)
        ends = ((start + step, size) for start, extent, size in sides for step in (0, extent - 1))
        return all(all(self.facts.within(*end)) for end in ends)

    @property
    def vector_bits(self) -> int:
        """The widest access, up to 128 bits, that the tensor's rows and the box's corner allow."""
        region, facts = self.tensor, self.facts
        tensor = region.buffer.patches[0] if region.buffer.patches else region.buffer
        dim, width = global_run(tensor, facts)
        dim += len(region.starts) - len(tensor.shape)
        if dim < 0:
            return packed_bits(tensor.dtype)
        width = power_dividing(width, region.extents[dim], facts.divisor(region.starts[dim]))
        return width * packed_bits(tensor.dtype)

    def as_bytes(self) -> CopyRequest:
        """A copy into a padded tile, as if each element had a byte on both sides."""
        tensor, tile = (
            replace(region, buffer=replace(region.buffer, dtype="uint8", packed=False))
            for region in (self.tensor, self.tile)
        )
        layout = in_bytes(self.layout, self.value_bits)
        return replace(self, tensor=tensor, tile=tile, layout=layout)


def _dims_in(tensor: Region, tile: Region) -> list[int | None]:
    """For each dimension of the tile, the tensor's that moves with it."""
    moving = (dim for dim, extent in enumerate(tensor.extents) if extent != 1)
    return [None if extent == 1 else next(moving) for extent in tile.extents]


@dataclass(frozen=True, kw_only=True)
class CopyPlan:
    #: For `explain()`.
    instruction: str
    completion: Completion
    #: Estimated cycles of the unit that issues it: TMA, or the threads' port to memory.
    cost: float
    #: What must hold of the run-time sizes.
    condition: Expr = TRUE

    def __str__(self) -> str:
        return f"by {self.instruction}"


@dataclass(frozen=True, kw_only=True)
class BulkPlan(CopyPlan):
    completion: Completion = "bulk"
    #: Whatever `emit` needs to know.
    detail: Any = None
    #: The compiler fills these two in for a plug-in.
    by: Any = None
    size_bytes: int = 0

    @property
    def instructions(self) -> int:
        """How many there are, as far as the compiler knows."""
        return 1


@dataclass(frozen=True, kw_only=True)
class TmaPlan(BulkPlan):
    recipe: TensorMapRecipe
    #: For each instruction, what it adds to the corner in the tensor and in the tile.
    boxes: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]

    @property
    def instructions(self) -> int:
        return len(self.boxes)

    def __str__(self) -> str:
        return f"by {self.instruction}, {len(self.boxes)} x {self.recipe.box}"


@dataclass(frozen=True)
class BulkOperands:
    tensor: Region
    tile: Region
    #: The address of the mbarrier that counts a load's bytes. None for a store.
    barrier: Expr | None = None
    #: The ranks that a load goes to, as a mask; and whether the barrier is that of a pair.
    multicast: Expr | None = None
    pair: bool = False
    #: A store adds to what is there.
    add: bool = False
    rows: Region | None = None

    def addresses(self, out: Builder, *indices: Size) -> tuple[Expr, Expr]:
        """Where an element of the tile is in shared memory, and in the tensor."""
        tile, tensor = list(self.tile.starts), list(self.tensor.starts)
        dims = _dims_in(self.tensor, self.tile)
        for own, (dim, index) in enumerate(zip(dims, indices, strict=True)):
            if dim is not None:
                tile[own] += cast(as_expr(index), dtype_of(tile[own]))
                tensor[dim] += cast(as_expr(index), dtype_of(tensor[dim]))
        return memory_of(out, self.tile).address(tile), memory_of(out, self.tensor).address(tensor)

    def picked_rows(self, out: Builder, first: Expr, count: int) -> list[Expr]:
        """Indices from `rows`, by one load: `count` is 1, 2 or 4, and divides `first`."""
        assert self.rows
        table, picked = memory_of(out, self.rows), Registers(out, "rows", "int32", count)
        table.load_vector(picked, table.address([self.rows.starts[0] + first]), TRUE)
        return picked.words()


class CopyEmitter(Protocol):
    """One way to move a tile. Keeps no state between calls."""

    name: str
    completion: Completion = "bulk"

    def plan(self, copy: CopyRequest, target: Target) -> CopyPlan | Declined:
        """State the instruction and its cost, or why this cannot run."""


class BulkEmitter(CopyEmitter, Protocol):
    def emit(self, plan: Any, operands: BulkOperands, out: Builder) -> None:
        """Issue the instructions. The compiler owns every barrier, fence, commit and wait."""
