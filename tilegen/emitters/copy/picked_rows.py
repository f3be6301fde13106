"""Moves rows that an index picks, four to an instruction, by TMA's gather4 and scatter4."""

from __future__ import annotations

from dataclasses import replace
from itertools import product

from tilegen.emitters import (
    Builder,
    BulkOperands,
    CopyEmitter,
    CopyRequest,
    Declined,
    Target,
    as_expr,
)
from tilegen.emitters import tensor_maps as tma

#: The rows of one instruction (PTX ISA 5.5.3.4).
ROWS = 4
#: The instructions whose indices a thread reads at once, so that it waits only for the first.
_BATCH = 4


class PickedRows(CopyEmitter):
    """One thread of every warp issues it, and the warps share out the rows.

    No index may be negative, since a scatter faults on that.
    """

    name = "picked rows"

    def plan(self, copy: CopyRequest, target: Target) -> tma.TmaPlan | Declined:
        tensor, rows = copy.tensor, copy.rows
        if not rows:
            return Declined("it is no copy through an index", absent=True)
        if not target.has_tcgen05:
            return Declined(f"TMA cannot pick rows by an index on {target}")
        if rows.buffer.dtype != "int32" or tensor.extents[0] % ROWS:
            return Declined(f"TMA takes indices of 32 bits, {ROWS} at a time")
        condition = tma.addressable(tensor.buffer, (1, 0), tensor.starts[1], copy.facts)
        if isinstance(condition, Declined):
            return condition
        if isinstance(cut := tma.cut_into_boxes(copy), Declined):
            return cut
        height, width = cut.box
        size_bytes = ROWS * width * copy.bits // 8
        if height % ROWS or size_bytes % tma.SHARED_ALIGNMENT_BYTES:
            return Declined(f"{ROWS} rows of {copy.tile.buffer.name} are no multiple of 128 bytes")
        columns = sorted({column for _, column in cut.corners})
        corners = list(product(range(0, tensor.extents[0], ROWS), columns))
        recipe = tma.TensorMapRecipe(tensor.buffer, (1, 0), (width, ROWS), cut.swizzle)
        plan = tma.planned(
            self,
            "TMA gather4" if copy.is_load else "TMA scatter4",
            recipe,
            tuple(zip(corners, corners, strict=True)),
            condition,
            target,
        )
        return replace(plan, recipe=replace(recipe, box=(width, 1)))

    def emit(self, plan: tma.TmaPlan, operands: BulkOperands, out: Builder) -> None:
        tensor, mode = operands.tensor, "scatter4" if operands.barrier is None else "gather4"
        groups, warps = tensor.extents[0] // ROWS, out.team.warps
        first = out.let(tma.coordinate(tensor.starts[1], tensor.extents[1], out.facts), "at")
        columns = [at for (row, at), _ in plan.boxes if row == 0]
        own = [out.let(start + out.warp, "group") for start in range(0, groups, warps)]
        for batch in (own[at : at + _BATCH] for at in range(0, len(own), _BATCH)):
            tables = [operands.picked_rows(out, group % groups * ROWS, ROWS) for group in batch]
            for group, picked in zip(batch, tables, strict=True):
                with out.when(group < groups if groups % warps else as_expr(True)):
                    for column in columns:
                        at, corner = [first + column, *picked], (group * ROWS, column)
                        tma.issue(out, plan, operands, at, corner, f".tile::{mode}")
