"""The passes, in the order in which they run. Each lives in the folder of its stage.

A comment marks the few that run outside their own stage, and says why.
"""

from __future__ import annotations

from tilegen.passes.advice.idle_card import report_idle_card
from tilegen.passes.advice.memory_traffic import (
    report_bank_conflicts,
    report_repeated_loads,
    report_wasted_sectors,
)
from tilegen.passes.advice.roles import report_lost_roles
from tilegen.passes.advice.stalls import report_stalls
from tilegen.passes.check.accumulators import check_accumulators
from tilegen.passes.check.bounds import check_bounds
from tilegen.passes.check.convergence import check_convergence
from tilegen.passes.check.limits import check_limits
from tilegen.passes.check.owned_updates import serialise_owned_updates
from tilegen.passes.check.races import check_races
from tilegen.passes.check.target import check_target
from tilegen.passes.copies.drains import drain_accumulators
from tilegen.passes.copies.epilogue import stage_stores
from tilegen.passes.copies.gathers import gather_by_tma
from tilegen.passes.copies.selection import choose_copies
from tilegen.passes.copies.store_role import add_store_role
from tilegen.passes.copies.warp_stores import store_by_warps
from tilegen.passes.grid.cache_hints import hint_streamed_loads
from tilegen.passes.grid.join import join_sums
from tilegen.passes.grid.next_tile import load_next_tile_ahead
from tilegen.passes.grid.plan import plan_grid
from tilegen.passes.grid.residency import plan_residency
from tilegen.passes.grid.streaming import stream_tiles
from tilegen.passes.grid.tile_ping_pong import ping_pong_tiles
from tilegen.passes.grid.tile_scheduler import schedule_tiles
from tilegen.passes.layout.conversions import insert_conversions
from tilegen.passes.layout.decomposition import decompose_tile_operations
from tilegen.passes.layout.expansions import halve_expansions
from tilegen.passes.layout.inference import infer_layouts
from tilegen.passes.layout.joined_loads import join_loads
from tilegen.passes.layout.late_widening import widen_after_extremes
from tilegen.passes.layout.live_ranges import split_live_ranges
from tilegen.passes.layout.placement import place_fragments
from tilegen.passes.layout.row_sums import defer_row_sums
from tilegen.passes.layout.row_tables import read_row_tables_once
from tilegen.passes.layout.side_loads import stage_side_loads
from tilegen.passes.layout.swizzles import lay_out_shared
from tilegen.passes.layout.tensor_memory import lay_out_tensor_memory
from tilegen.passes.memory.allocation import allocate
from tilegen.passes.memory.barriers import insert_barriers
from tilegen.passes.memory.cp_async_waits import merge_cp_async_waits
from tilegen.passes.memory.prefetch import prefetch_trips
from tilegen.passes.memory.register_budgets import check_register_budgets
from tilegen.passes.memory.role_registers import share_registers
from tilegen.passes.memory.tmem_fences import place_tmem_fences
from tilegen.passes.memory.wgmma_waits import complete_wgmma_waits, expose_wgmma_reads
from tilegen.passes.mma.explicit import check_cta_groups, fence_authors_copies
from tilegen.passes.mma.forwarding import forward_operands
from tilegen.passes.mma.gathered_codes import separate_gathered_codes
from tilegen.passes.mma.padding import pad_operands
from tilegen.passes.mma.quantised import feed_quantised_operands
from tilegen.passes.mma.scales import stage_scales
from tilegen.passes.mma.selection import choose_emitters
from tilegen.passes.normalize.exponents import fuse_exponents
from tilegen.passes.normalize.initial_values import defer_initial_values
from tilegen.passes.normalize.predication import predicate_divergent_code
from tilegen.passes.normalize.private_fragments import make_fragments_private
from tilegen.passes.normalize.reinterpretation import place_reinterpreted_fragments
from tilegen.passes.normalize.role_barriers import join_role_barriers
from tilegen.passes.normalize.scratch_views import separate_scratch_views
from tilegen.passes.normalize.simplify import simplify
from tilegen.passes.normalize.split_k import split_k
from tilegen.passes.normalize.streaming import (
    inline_single_trips,
    join_short_rows,
    keep_tiles_in_registers,
)
from tilegen.passes.normalize.thread_groups import form_thread_groups
from tilegen.passes.normalize.unset_tiles import clear_unset_tiles
from tilegen.passes.program import Pass
from tilegen.passes.schedule.clears import fold_clears
from tilegen.passes.schedule.k_steps import prefetch_operands
from tilegen.passes.schedule.loads import plan_loads
from tilegen.passes.schedule.masks import split_at_masks
from tilegen.passes.schedule.mma_waits import place_mma_waits
from tilegen.passes.schedule.polynomials import share_exponentials
from tilegen.passes.schedule.rings import merge_rings
from tilegen.passes.schedule.scheduling import schedule_loops
from tilegen.passes.schedule.software_pipelining import pipeline_loads
from tilegen.passes.schedule.tables import read_tables_ahead

STAGES: dict[str, tuple[Pass, ...]] = {
    "check": (
        # From normalize: the checks must know which code is dead, and which threads run the rest.
        simplify,
        form_thread_groups,
        make_fragments_private,
        check_limits,
        check_target,
        check_convergence,
        serialise_owned_updates,
        check_races,
        check_bounds,
    ),
    "normalize": (
        clear_unset_tiles,
        join_role_barriers,
        predicate_divergent_code,
        separate_scratch_views,
        place_reinterpreted_fragments,
        defer_initial_values,
        inline_single_trips,
        join_short_rows,
        keep_tiles_in_registers,
        split_k,
        fuse_exponents,
    ),
    "mma": (
        separate_gathered_codes,
        feed_quantised_operands,
        forward_operands,
        choose_emitters,
        check_cta_groups,
        fence_authors_copies,
    ),
    "layout": (
        decompose_tile_operations,
        join_loads,
        split_live_ranges,
        # From mma: they replace a tile's value, which its other values must not hinder.
        pad_operands,
        stage_scales,
        lay_out_tensor_memory,
        infer_layouts,
        place_fragments,
        insert_conversions,
        lay_out_shared,
        stage_side_loads,
        read_row_tables_once,
        halve_expansions,
        defer_row_sums,
        widen_after_extremes,
        # From grid: it needs the layouts, and the scheduler must see its loop.
        stream_tiles,
    ),
    "schedule": (
        share_exponentials,
        fold_clears,
        plan_loads,
        schedule_loops,
        pipeline_loads,
        merge_rings,
        split_at_masks,
        # Without its mask, a fill may have become a clear.
        fold_clears,
        prefetch_operands,
    ),
    "copies": (
        # From grid: clusters and persistence decide how much shared memory is left for staging.
        plan_grid,
        plan_residency,
        gather_by_tma,
        stage_stores,
        choose_copies,
        add_store_role,
        store_by_warps,
        drain_accumulators,
    ),
    "grid": (
        hint_streamed_loads,
        schedule_tiles,
        join_sums,
        # From schedule: they work with the loop over tiles in place.
        read_tables_ahead,
        place_mma_waits,
        ping_pong_tiles,
        load_next_tile_ahead,
    ),
    "memory": (
        merge_cp_async_waits,
        expose_wgmma_reads,
        allocate,
        # From check: an author whose tiles do not fit should hear of that first.
        check_accumulators,
        insert_barriers,
        prefetch_trips,
        complete_wgmma_waits,
        check_register_budgets,
        share_registers,
        place_tmem_fences,
    ),
    "advice": (
        report_stalls,
        report_lost_roles,
        report_idle_card,
        report_wasted_sectors,
        report_repeated_loads,
        report_bank_conflicts,
    ),
}


PASSES = [each for stage in STAGES.values() for each in stage]
