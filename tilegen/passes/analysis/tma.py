"""Whether TMA can do a copy in one variant of a kernel."""

from __future__ import annotations

from tilegen.emitters.copy.tma import TmaPlan, plan_tma
from tilegen.ir.expr import constant
from tilegen.ir.nodes import Region
from tilegen.layout.core import Layout
from tilegen.passes.program import TileProgram


def tma_plan(program: TileProgram, tensor: Region, tile: Region) -> TmaPlan | str:
    """The plan for a copy, if this variant may rely on its condition; or else why there is none."""
    layout = program.layouts.get(tile.buffer) or Layout.dense(tile.buffer.whole().extents)
    plan = plan_tma(tensor, tile, layout, program.facts)
    if isinstance(plan, TmaPlan) and constant(plan.condition) != 1 and not program.speculative:
        return f"{tensor.buffer.name} may have a size past 2^31"
    return plan
