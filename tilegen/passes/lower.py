"""The passes in order, from one traced launch to its scheduled form."""

from __future__ import annotations

from tilegen.ir.effects import writes
from tilegen.ir.nodes import Block
from tilegen.passes.allocate import Arena, allocate
from tilegen.passes.banks import lay_out_shared
from tilegen.passes.block_order import order_blocks
from tilegen.passes.choose import choose_emitters
from tilegen.passes.convert import insert_conversions
from tilegen.passes.divergence import separate_threads
from tilegen.passes.expand import expand, place_reinterpreted_fragments
from tilegen.passes.forms import assign_forms
from tilegen.passes.infer import infer_layouts
from tilegen.passes.rings import apply_schedule
from tilegen.passes.schedule import schedule_loads
from tilegen.passes.simplify import simplify
from tilegen.passes.synchronize import synchronize
from tilegen.passes.teams import form_teams
from tilegen.passes.unit import Unit
from tilegen.passes.values import split_values
from tilegen.passes.verify import verify
from tilegen.passes.waits import place_waits


def lower(unit: Unit) -> tuple[Block, Arena]:
    kernel = unit.kernel
    unit.layouts.update(kernel.layouts)
    unit.written = {buffer for buffer in writes(*kernel.body) if buffer.scope == "global"}
    unit.facts.count(kernel.thread, unit.block.count)
    for var, extent in zip(kernel.blocks, kernel.grid, strict=True):
        unit.facts.count(var, extent)

    body = form_teams(unit, simplify(unit, kernel.body))
    verify(unit, body)
    body = place_reinterpreted_fragments(unit, separate_threads(unit, body))
    body = split_values(unit, expand(unit, choose_emitters(unit, body)))
    body, homes = infer_layouts(unit, body)
    body, forms = assign_forms(unit, body, homes)
    body = insert_conversions(unit, body, forms)
    lay_out_shared(unit, body)
    body = order_blocks(unit, body)
    body = place_waits(unit, apply_schedule(unit, body, schedule_loads(unit, body)))
    arena = allocate(unit, body)
    return synchronize(unit, body, arena), arena
