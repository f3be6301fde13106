"""The passes in order, from one traced launch to its scheduled form."""

from __future__ import annotations

from tilegen.ir.effects import touched, writes
from tilegen.ir.limits import check_kernel
from tilegen.ir.nodes import Block
from tilegen.passes.accumulation import split_sum
from tilegen.passes.allocate import Arena, OutOfSharedMemory, allocate
from tilegen.passes.banks import lay_out_shared
from tilegen.passes.block_order import plan_grid, walk_grid
from tilegen.passes.choose import choose_emitters
from tilegen.passes.clears import fold_clears
from tilegen.passes.convert import insert_conversions
from tilegen.passes.copies import lower_copies
from tilegen.passes.divergence import separate_threads
from tilegen.passes.epilogue import stage_stores
from tilegen.passes.expand import expand, place_reinterpreted_fragments
from tilegen.passes.explicit_waits import complete_waits, expose_reads
from tilegen.passes.fences import place_tensor_fences
from tilegen.passes.forms import assign_forms
from tilegen.passes.infer import infer_layouts
from tilegen.passes.issuer import add_issuer
from tilegen.passes.merge_waits import merge_waits
from tilegen.passes.nodes import split_roles
from tilegen.passes.prefetch import prefetch_operands
from tilegen.passes.register_budgets import check_budgets
from tilegen.passes.rings import apply_schedule
from tilegen.passes.roles import plan_roles, shared_share
from tilegen.passes.schedule import schedule_loads
from tilegen.passes.simplify import simplify
from tilegen.passes.softmax import defer_row_sums, fuse_exponents
from tilegen.passes.steady import reshape_loops, wanted
from tilegen.passes.synchronize import synchronize
from tilegen.passes.teams import form_teams
from tilegen.passes.turns import take_turns
from tilegen.passes.twins import TWINS, can_twin, make_twins
from tilegen.passes.unit import Unit
from tilegen.passes.unwritten import check_accumulators
from tilegen.passes.values import split_values
from tilegen.passes.verify import verify
from tilegen.passes.waits import place_waits


def lower(unit: Unit) -> tuple[Block, Arena]:
    body = merge_waits(unit, _schedule(unit, _lay_out(unit, _prepare(unit))))
    body = expose_reads(unit, body)
    arena = allocate(unit, body)
    check_accumulators(unit.kernel.body)
    body = take_turns(unit, synchronize(unit, body, arena))
    body = check_budgets(unit, complete_waits(unit, body))
    return place_tensor_fences(unit, body, arena), arena


def _prepare(unit: Unit) -> Block:
    kernel = unit.kernel
    unit.layouts.update(kernel.layouts)
    unit.written = {buffer for buffer in writes(*kernel.body) if buffer.scope == "global"}
    unit.facts.count(kernel.thread, unit.block.count)
    for var, extent in zip(kernel.blocks, kernel.grid, strict=True):
        unit.facts.count(var, extent)
    body = form_teams(unit, simplify(unit, kernel.body))
    check_kernel(kernel, body)
    verify(unit, body)
    body = place_reinterpreted_fragments(unit, separate_threads(unit, body))
    body = split_sum(unit, body)
    return fuse_exponents(body) if unit.options.fast_math else body


def _lay_out(unit: Unit, body: Block) -> Block:
    body = split_values(unit, expand(unit, choose_emitters(unit, body)))
    body, homes = infer_layouts(unit, body)
    body, forms = assign_forms(unit, body, homes)
    body = insert_conversions(unit, body, forms)
    lay_out_shared(unit, body)
    return tuple(defer_row_sums(unit, body)) if unit.options.fast_math else body


def _schedule(unit: Unit, body: Block) -> Block:
    body = apply_schedule(unit, body, schedule_loads(unit, body))
    body = fold_clears(unit, tuple(reshape_loops(unit, body)))
    body = add_issuer(unit, tuple(prefetch_operands(unit, body)))
    grid, body = plan_grid(unit, body)
    try:
        arena = allocate(unit, body)
    except OutOfSharedMemory as error:
        roles = () if split_roles(body)[0] else ("warp_roles",)
        error.untouched = ("staged_stores", "ping_pong", "persistent", *roles)
        raise
    blocks = plan_roles(unit, body).resident_blocks(unit, arena)
    twins = grid.persistent and wanted(unit.options.ping_pong, blocks == 1) and can_twin(unit, body)
    if unit.options.staged_stores is not False:
        # Staging must not cost a resident block. After a block's only tile, its rings are free.
        _, consumer = split_roles(body)
        reusable = sum(arena.sizes[tile] for tile in touched(*consumer) if tile.scope == "shared")
        spare = shared_share(unit, 1 if twins else blocks) - arena.shared_bytes
        room = spare // TWINS if twins else spare if grid.persistent else max(spare, reusable)
        body = stage_stores(unit, body, room)
    body = place_waits(unit, walk_grid(unit, lower_copies(unit, body), grid))
    return make_twins(unit, body) if twins else body
