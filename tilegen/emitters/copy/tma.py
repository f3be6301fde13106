"""Copies between a tensor and a shared tile by TMA in its tiled mode (PTX ISA 5.5.3)."""

from __future__ import annotations

from tilegen.emitters import (
    Builder,
    BulkOperands,
    CopyEmitter,
    CopyRequest,
    Declined,
    Target,
    constant,
)
from tilegen.emitters import tensor_maps as tma

#: The limit of cuTensorMapEncodeTiled.
_MOST_DIMS = 5


class TiledTma(CopyEmitter):
    name = "tma"

    def plan(self, copy: CopyRequest, target: Target) -> tma.TmaPlan | Declined:
        tensor, buffer = copy.tensor, copy.tensor.buffer
        if not target.has_tma or buffer.patches or copy.rows:
            return Declined("it is no box of a tensor on a target with TMA", absent=True)
        pairs = list(zip(tma.moving_dims(tensor), tma.moving_dims(copy.tile), strict=True))[::-1]
        dims = [
            d
            for d, size in enumerate(buffer.shape)
            if constant(size) != 1 or constant(tensor.starts[d]) != 0 or tensor.extents[d] != 1
        ][::-1]
        if not pairs or not dims or dims[0] != pairs[0][0] or len(dims) > _MOST_DIMS:
            return Declined(
                f"TMA takes up to {_MOST_DIMS} dimensions, and the tile must span the last"
            )
        condition = tma.addressable(buffer, dims, tensor.starts[dims[0]], copy.facts)
        if isinstance(condition, Declined):
            return condition
        if isinstance(cut := tma.cut_into_boxes(copy), Declined):
            return cut
        partner, ranks = dict(pairs), range(len(buffer.shape))
        extents = tuple(cut.box[partner[dim]] if dim in partner else 1 for dim in dims)
        boxes = tuple(
            (tuple(corner[partner[d]] if d in partner else 0 for d in ranks), corner)
            for corner in cut.corners
        )
        recipe = tma.TensorMapRecipe(buffer, tuple(dims), extents, cut.swizzle)
        return tma.planned(self, "TMA", recipe, boxes, condition, target)

    def emit(self, plan: tma.TmaPlan, operands: BulkOperands, out: Builder) -> None:
        sides = zip(operands.tensor.starts, operands.tensor.extents, strict=True)
        starts = [
            out.let(tma.coordinate(start, extent, out.facts), "at") for start, extent in sides
        ]
        for in_tensor, in_tile in plan.boxes:
            at = [starts[dim] + in_tensor[dim] for dim in plan.recipe.dims]
            tma.issue(out, plan, operands, at, in_tile)
