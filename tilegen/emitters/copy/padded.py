"""TMA loads that pad each 16 elements of 4 or 6 bits to 16 bytes (PTX ISA 5.5.1.1)."""

from __future__ import annotations

from dataclasses import replace

from tilegen.emitters import (
    CopyRequest,
    Declined,
    Target,
)
from tilegen.emitters import tensor_maps as tma
from tilegen.emitters.copy.tma import TiledTma

#: What the padded types ask of a box's rows (PTX ISA 9.7.9.25.5.1).
_ROW = 128


class PaddedTma(TiledTma):
    """Its boxes are those of a tensor of bytes."""

    name = "padded"

    def plan(self, copy: CopyRequest, target: Target) -> tma.TmaPlan | Declined:
        buffer, bits = copy.tensor.buffer, copy.value_bits
        if not (copy.is_load and copy.tile.buffer.packed and (buffer.packed or bits == 4)):
            return Declined("it is no load of packed elements into a padded tile", absent=True)
        plan = super().plan(copy.as_bytes(), target)
        if isinstance(plan, Declined):
            return plan
        inner, *outer = plan.recipe.dims
        strides = tma.strides_of(buffer)
        runs = buffer.shape[inner], copy.tensor.starts[inner], *(strides[dim] for dim in outer)
        if plan.recipe.box[0] != _ROW or not all(copy.facts.divides(_ROW, run) for run in runs):
            return Declined(f"TMA pads {buffer.name} only if its rows are runs of {_ROW} elements")
        recipe = replace(plan.recipe, tensor=buffer, padded=True)
        size_bytes = plan.size_bytes * bits // 8
        return replace(plan, instruction="padded TMA", recipe=recipe, size_bytes=size_bytes)
