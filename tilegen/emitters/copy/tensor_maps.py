"""The steps that every mode of TMA shares, for built-in emitters and plug-ins alike.

A plan checks that a tensor map can serve the tensor, and cuts the tile into boxes. Then each box is
one `cp.async.bulk.tensor`.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from math import ceil, prod
from typing import NamedTuple

from tvm import ir, tirx

from tilegen.emitters.asm import Address
from tilegen.emitters.builder import Builder, TensorMapRecipe, c_name
from tilegen.emitters.copy.protocol import (
    BulkEmitter,
    BulkOperands,
    CopyRequest,
    TmaPlan,
)
from tilegen.emitters.declined import Declined
from tilegen.emitters.storage import SharedTile, exact, memory_of, strides_of
from tilegen.hardware.descriptors import SwizzleMode
from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.targets import LONGEST_BOX, Target
from tilegen.ir.expr import Expr, as_expr, cast, conjunction, constant, widened
from tilegen.ir.facts import Facts
from tilegen.ir.nodes import Buffer, Region, Size
from tilegen.launch import IM2COL_BITS
from tilegen.layout.core import Layout
from tilegen.layout.shared import swizzle_mode

__all__ = [
    "IM2COL_BITS",
    "SHARED_ALIGNMENT_BYTES",
    "TensorMapRecipe",
    "TmaPlan",
    "addressable",
    "coordinate",
    "cut_into_boxes",
    "exact",
    "issue",
    "moving_dims",
    "planned",
    "strides_of",
]

#: Rows and strides are multiples of this, by the rules of cuTensorMapEncodeTiled.
_GRAIN_BITS = 128
#: Where an unswizzled box may start in shared memory (PTX ISA 9.7.9.25.5.2).
SHARED_ALIGNMENT_BYTES = 128
#: Where a tensor of a padded type must start (PTX ISA 9.7.9.25.5.1).
_PADDED_ALIGNMENT_BYTES = 32
#: More instructions than this for one tile would be slower than cp.async.
_MOST_BOXES = 32


class Cut(NamedTuple):
    """A tile as equal boxes: their extents, the corner of each, and the swizzle of their rows."""

    box: list[int]
    corners: list[tuple[int, ...]]
    swizzle: SwizzleMode


def cut_into_boxes(copy: CopyRequest, run: int | None = None) -> Cut | Declined:
    """The fewest boxes that TMA can write in the tile's layout. A box's row divides `run`."""
    tile, layout, facts = copy.tile, copy.layout, copy.facts
    if tile.buffer.packed:
        return Declined(f"{tile.buffer.name} is padded", absent=not copy.rows)
    bits, dims = packed_bits(tile.buffer.dtype), moving_dims(tile)[::-1]
    mode = swizzle_mode(layout, bits)
    box = _largest_box(tile, layout, dims, run or tile.extents[dims[0]], facts)
    row_bits, name = box[dims[0]] * bits, tile.buffer.name
    if (
        mode is None
        or row_bits % _GRAIN_BITS
        or (layout.swizzle and row_bits != 8 * mode.width_bytes)
    ):
        return Declined(f"the rows of {name} are not whole pieces of 16 bytes or of its swizzle")
    corners = list(product(*(range(0, extent, box[d]) for d, extent in enumerate(tile.extents))))
    alignment = mode.alignment_bytes if layout.swizzle else SHARED_ALIGNMENT_BYTES
    plain = Layout(layout.dims)
    for steps in corners[:_MOST_BOXES]:
        at = [cast(start, "int32") + step for start, step in zip(tile.starts, steps, strict=True)]
        if not facts.divides(8 * alignment // bits, plain.locate(*at).get("offset", 0)):
            return Declined(f"its boxes in {name} do not start at multiples of {alignment} bytes")
    if len(corners) > _MOST_BOXES:
        return Declined(f"{name} would take {len(corners)} boxes")
    return Cut(box, corners, mode)


def planned(
    by: BulkEmitter,
    instruction: str,
    recipe: TensorMapRecipe,
    boxes: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...],
    condition: Expr,
    target: Target,
) -> TmaPlan:
    """The plan with its size and its cost, since TMA moves a row of a box in each cycle."""
    machine, rows = target.machine, prod(recipe.box[1:])
    row_bytes = recipe.box[0] * packed_bits(recipe.tensor.dtype) // 8
    cycles = max(rows * ceil(row_bytes / machine.tma_row_bytes), machine.tma_issue_cycles)
    return TmaPlan(
        instruction=instruction,
        cost=len(boxes) * cycles,
        condition=condition,
        by=by,
        recipe=recipe,
        boxes=boxes,
        size_bytes=len(boxes) * rows * row_bytes,
    )


def moving_dims(region: Region) -> list[int]:
    """The dimensions in which a region has more than one element."""
    return [dim for dim, extent in enumerate(region.extents) if extent != 1]


def addressable(buffer: Buffer, dims: Sequence[int], first: Expr, facts: Facts) -> Expr | Declined:
    """The run-time condition under which a tensor map can serve boxes from column `first`."""
    if buffer.root.address is not None:
        return Declined(f"the address of {buffer.name} is computed on the device")
    if buffer.packed:
        return Declined(f"TMA cannot give each element of {buffer.name} a byte")
    strides, bits = strides_of(buffer), packed_bits(buffer.dtype)
    grain = _GRAIN_BITS // bits
    if facts.value(strides[dims[0]]) != 1:
        return Declined(f"the last dimension of {buffer.name} is not contiguous")
    if not all(facts.divides(grain, strides[dim]) for dim in dims[1:]):
        return Declined(
            f"the rows of {buffer.name} are not known to be multiples of 16 bytes apart"
        )
    if not facts.divides(grain, first):
        return Declined(
            f"the tile is not known to start at a multiple of 16 bytes in a row of {buffer.name}"
        )
    sizes = {dim: cast(as_expr(buffer.shape[dim], "int64"), "int64") for dim in dims}
    tests = [sizes[d] < 2**31 for d in dims if facts.bounds(buffer.shape[d])[1] >= 2**31]
    if constant(condition := conjunction(tests)) == 0:
        return Declined(f"{buffer.name} has a size past 2^31")
    return condition


def _largest_box(
    tile: Region, layout: Layout, dims: Sequence[int], run: int, facts: Facts
) -> list[int]:
    """The largest box that is dense in shared memory, along `dims` from the innermost out."""
    box, size = [1] * len(tile.extents), 1
    per_byte = 8 // min(packed_bits(tile.buffer.dtype), 8)
    for place, dim in enumerate(dims):
        extent, stride, _ = layout.dims[dim][-1]
        if stride != size:
            break
        limit = min(extent, LONGEST_BOX * (1 if place else per_byte))
        whole = len(layout.dims[dim]) == 1
        box[dim] = max(
            n
            for n in range(1, limit + 1)
            if (tile.extents[dim] if place else run) % n == 0
            and (whole or (extent % n == 0 and facts.divides(n, tile.starts[dim])))
        )
        size *= box[dim]
    return box


def map_address(out: Builder, recipe: TensorMapRecipe) -> Expr:
    """The address of the kernel parameter that holds the map."""
    parameter = tirx.Var(c_name(f"{recipe.tensor.name}_map"), ir.PointerType(tirx.TensorMapType()))
    return tirx.address_of(out.tensor_maps.setdefault(recipe, parameter))


def issue(
    out: Builder,
    plan: TmaPlan,
    operands: BulkOperands,
    coordinates: Sequence[Expr],
    corner: Sequence[Size],
    mode: str = "",
    offsets: Sequence[Expr] = (),
) -> None:
    """One instruction, for the box at `corner` of the tile and at `coordinates` of the map."""
    tile, swizzled = operands.tile, out.storage[operands.tile.buffer]
    # TMA takes the address that the box would have with no swizzle.
    storage = SharedTile(out, tile.buffer, swizzled.base, Layout(swizzled.layout.dims))
    at = [cast(each, "int32") for each in coordinates]
    if storage.bits == 4 and not plan.recipe.padded:
        at[0] //= 2
    box = Address(map_address(out, plan.recipe), at)
    place = Address(storage.address([a + b for a, b in zip(tile.starts, corner, strict=True)]))
    tensor = memory_of(out, operands.tensor)
    if plan.recipe.padded:
        tensor.rely_on_alignment(_PADDED_ALIGNMENT_BYTES)
    hint, policy = tensor.hint
    shape = f"async.bulk.tensor.{len(plan.recipe.dims)}d"
    if operands.barrier is None:
        shape += ".global.shared::cta"
        opcode = f"cp.reduce.{shape}.add" if operands.add else f"cp.{shape}"
        out.ptx(f"{opcode}{mode}.bulk_group{hint}", box, place, *policy)
        return
    mask = [] if operands.multicast is None else [cast(operands.multicast, "uint16")]
    # On sm_120a the cluster form is a call, with which ptxas drops setmaxnreg.
    space = "cluster" if operands.pair or mask else "cta"
    opcode = (
        f"cp.{shape}.shared::{space}.global{mode}.mbarrier::complete_tx::bytes"
        f"{'.multicast::cluster' * bool(mask)}{'.cta_group::2' * operands.pair}{hint}"
    )
    taps = [list(offsets)] if offsets else []
    out.ptx(opcode, place, box, Address(operands.barrier), *taps, *mask, *policy)


def coordinate(start: Expr, extent: int, facts: Facts) -> Expr:
    """A 32-bit coordinate, clamped so that a start far outside cannot wrap into the tensor."""
    low, high = facts.bounds(start)
    if low >= -(2**31) and high + extent <= 2**31:
        return cast(start, "int32")
    start, limit = widened(start), as_expr(2**31 - 1, "int64")
    # What a box adds may still wrap, but only to far before the tensor.
    start = tirx.Min(start, limit) if high >= 2**31 else start
    return tirx.Max(start, -limit) if low < -(2**31) else start
