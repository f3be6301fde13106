"""Decides how the tiles of the author's grid are dealt to blocks.

The launch becomes a row of workers, each a block or a cluster. A persistent worker loops over
tiles, so that one tile's loads run under the last one's epilogue.
"""

from __future__ import annotations

from dataclasses import replace
from math import log2, prod, sqrt

import numpy as np
from tvm import tirx

from tilegen.ir.effects import reads
from tilegen.ir.evaluate import evaluate
from tilegen.ir.expr import cast, const, constant, variable
from tilegen.ir.nodes import Block, Intrinsic, Stmt, While
from tilegen.ir.walk import contains, find, rewrite, substitute_in, walk
from tilegen.passes.analysis.arithmetic import tensor_cycles
from tilegen.passes.analysis.occupancy import multiplies_nothing, plan_roles
from tilegen.passes.analysis.packing import OutOfSharedMemory, pack_tiles
from tilegen.passes.analysis.sampling import TYPICAL_SIZE
from tilegen.passes.analysis.statements import (
    is_intrinsic,
    is_opaque,
    is_wgmma,
    loaded_bytes,
    only_multiplies,
)
from tilegen.passes.grid.clusters import PAIR, loads_in_loops, pair_up, sharing
from tilegen.passes.grid.lengths import are_lengths_known, is_dealt_well, lengths_at, trial_sizes
from tilegen.passes.grid.tile_order import WIDEST_PANEL
from tilegen.passes.nodes import AsyncLoop, BulkCopy, Mma
from tilegen.passes.options import wanted
from tilegen.passes.plans import GridPlan, Stream
from tilegen.passes.program import SLOW, Draft, TileProgram

#: The share of L2 that the tiles in flight may fill. The rest is left to the stores.
_CACHE_SHARE = 0.64
#: Tiles are numbered in 32 bits, with room for a cluster's odd block out.
_MOST_TILES = 2**30


def plan_grid(program: TileProgram) -> TileProgram:
    """Choose clusters, persistence and the order of tiles, and share the loads of a cluster.

    Needs `schedule_loops`, since the producer's loads show which blocks read the same data.
    Guarantees that `grid` has the plan, for `schedule_tiles` to carry out. A kernel that may wait
    for other blocks, or read the hardware's block indices, keeps the grid that the author wrote.

        tma A[by * 128 :+ 128, k] -> a    =>    tma A[by * 128 + rank * 64 :+ 64, k] -> half of a
                                                    multicast=3
    """
    planned, stream = _planned(program), _stream_of(program)
    assert planned.grid
    if not stream or (planned.grid.persistent and not _Axes(program).uneven):
        return planned
    return _planned(_with_whole_sums(program, stream))


def _with_whole_sums(program: TileProgram, stream: Stream) -> TileProgram:
    """Gives each block all of its tile's trips again."""
    draft, trips = Draft.of(program), tirx.Max(cast(stream.trips, "int32"), const(0))
    why = "it needs persistent blocks whose trips all load alike"
    draft.decline("stream-K", why, draft.kernel.span)
    if draft.options.stream_k:
        draft.note(SLOW, f"no stream-K: {why}", draft.kernel.span)
    body = substitute_in(program.body, {stream.first: const(0), stream.count: trips})
    body = rewrite(body, lambda stmt: [] if is_intrinsic(stmt, "end_of_sum") else [stmt])
    return draft.finish(body, shared_sum=None)


def _stream_of(program: TileProgram) -> Stream | None:
    return program.shared_sum and program.shared_sum.stream


def _planned(program: TileProgram) -> TileProgram:
    draft, body, rank = Draft.of(program), program.body, variable("rank")
    kernel, options = program.kernel, program.options
    size, direction = kernel.panel or (0, "row")
    plan = GridPlan(kernel.cluster, rank, panel=size, along=int(direction != "row"))
    if prod(max(draft.facts.bounds(extent)[0], 1) for extent in kernel.grid) > _MOST_TILES:
        return draft.finish(body, grid=GridPlan(kernel.cluster, rank))
    panel = 0 if any(map(_may_read_the_launch, walk(body))) else options.panel
    plan = plan if panel is None else replace(plan, panel=panel)
    loads = loads_in_loops(body)
    waiting = next((s for s in walk(body) if _may_wait_for_others(program, s)), None)
    if not loads or kernel.cluster != (1, 1, 1) or waiting:
        if loads and waiting:
            why = f"{waiting.span} may wait for other blocks, so the grid stays as written"
            draft.decline("persistence", why, kernel.span)
        if options.persistent or options.cluster == PAIR:
            why = "has no producer role, or blocks that work together already"
            draft.note(SLOW, f"the grid stays as written, since the kernel {why}", kernel.span)
        return draft.finish(body, grid=plan)
    axes = _Axes(draft)
    plan, body = _in_clusters(draft, axes, plan)
    pays = (axes.has_waves or bool(_stream_of(program))) and not axes.uneven
    if multiplies_nothing(program):
        # Many light blocks hide each other's beginnings. Of persistent ones, two would be launched.
        pays = False
        draft.applied.add("two_blocks")
    plan = replace(plan, persistent=wanted(options.persistent, pays))
    if panel or (panel is None and not kernel.panel):
        plan = _longest_first(draft, axes, plan) or _in_panels(draft, axes, plan)
    if plan.longest and not panel:
        plan = _in_pairs(draft, axes, plan)
    if axes.uneven and not plan.paired and plan.cluster == (1, 1, 1):
        queued = wanted(options.persistent, axes.has_waves and _gains_by_a_queue(draft))
        plan = replace(plan, persistent=queued, queued=queued)
    return draft.finish(body, grid=plan)


class _Axes:
    """What blocks that are neighbours along each axis of the grid have in common."""

    def __init__(self, program: TileProgram) -> None:
        self.extents = [program.facts.bounds(extent)[1] for extent in program.kernel.grid]
        self.has_waves = prod(self.extents) > program.target.multiprocessors
        indices = enumerate(program.kernel.blocks)
        self.sharing = {a: sharing(program.body, var) for a, var in indices if self.extents[a] > 1}
        self.common_bytes = {axis: _bytes(found.common) for axis, found in self.sharing.items()}
        #: The axes along which blocks take different numbers of steps.
        self.uneven = [axis for axis, found in self.sharing.items() if not found.in_step]


def _waits_for_l2(program: TileProgram, axes: _Axes) -> bool:
    """Whether a trip only multiplies, its loads take longer, and neighbours share much of them."""
    if not only_multiplies(program.body):
        return False
    machine, loaded = program.target.machine, _bytes(loads_in_loops(program.body))
    cycles = sum(tensor_cycles(mma, machine) for mma in walk(program.body) if is_wgmma(mma))
    rate = machine.l2_bytes_per_ns / machine.cycles(1) / machine.multiprocessors
    return 0 < cycles < loaded / rate and 3 * max(axes.common_bytes.values(), default=0) >= loaded


def _in_clusters(draft: Draft, axes: _Axes, plan: GridPlan) -> tuple[GridPlan, Block]:
    """Pair blocks up along the axis that shares the most bytes."""
    asked, common = draft.options.cluster, axes.common_bytes
    is_heavy = draft.block.warps >= 8 or draft.target.has_tcgen05 or _waits_for_l2(draft, axes)
    pays = axes.has_waves and not axes.uneven and is_heavy
    if (asked or (PAIR if pays else 1)) != PAIR:
        return plan, draft.body
    draft.facts.count(plan.rank, PAIR)
    candidates = (axis for axis in common if axis not in axes.uneven and common[axis])
    obstacles = []
    for axis in sorted(candidates, key=lambda axis: -common[axis]):
        if axes.extents[axis] % PAIR and axes.extents[axis] < 8 and not asked:
            continue  # Too much of the grid would be the odd block's idle partner.
        paired = pair_up(draft, draft.body, axes.sharing[axis].common, plan.rank, axis)
        if not isinstance(paired, str):
            x, y, z = (PAIR if a == axis else 1 for a in range(3))
            return replace(plan, cluster=(x, y, z)), paired
        obstacles.append(paired)
    why = obstacles[0] if obstacles else ""
    if asked:
        text = f"no cluster: {why or 'no two blocks can share a load, step for step'}"
        draft.note(SLOW, text, draft.kernel.span)
    else:
        draft.decline("cluster", why, draft.kernel.span)
    return plan, draft.body


def _longest_first(draft: Draft, axes: _Axes, plan: GridPlan) -> GridPlan | None:
    """If tiles get longer towards one end of an axis, start there, in panels that fit L2."""
    kernel, (*_, sizes) = draft.kernel, trial_sizes(draft)
    for axis in axes.uneven:
        extent = int(evaluate(kernel.grid[axis], sizes, TYPICAL_SIZE))
        corner = sizes | dict.fromkeys(kernel.blocks, np.int64(0))
        first, last = (
            float(lengths_at(draft, corner | {kernel.blocks[axis]: np.int64(at)}, TYPICAL_SIZE))
            for at in (0, max(extent - 1, 0))
        )
        # Along a run-time axis, a trip more or less is rounding, as where a sum is split in parts.
        rounding = _bytes(loads_in_loops(draft.body)) * (constant(kernel.grid[axis]) is None)
        if abs(first - last) > rounding:
            room = _CACHE_SHARE * draft.target.machine.l2_bytes
            panel = draft.options.panel or min(max(int(room / max(first, last)), 1), WIDEST_PANEL)
            return replace(
                plan, panel=panel, along=axis, longest="first" if first > last else "last"
            )
    return None


def _in_pairs(draft: Draft, axes: _Axes, plan: GridPlan) -> GridPlan:
    """Tiles of different lengths are persistent too, if a fixed deal balances them."""
    is_even = draft.facts.divides(2 * plan.cluster[plan.along], draft.kernel.grid[plan.along])
    paired = replace(plan, persistent=True, paired=True, panel=1 if is_even else 2)
    is_wanted = wanted(draft.options.persistent, axes.has_waves)
    is_forced = draft.options.persistent and plan.cluster != (1, 1, 1)
    return paired if is_forced or (is_wanted and is_dealt_well(draft, paired)) else plan


def _gains_by_a_queue(program: TileProgram) -> bool:
    """Blocks that share a multiprocessor hide each other's beginnings and ends already, unless they
    only multiply: one block's ring is then too shallow to feed the tensor cores alone.

    On Blackwell, known lengths that pairs cannot balance are estimated to gain nothing either.
    """
    try:
        arena = pack_tiles(program)
    except OutOfSharedMemory:
        return False
    is_alone = plan_roles(program, program.body).resident_blocks(program, arena) == 1
    is_asynchronous = any(mma.plan.completion != "none" for mma in find(program.body, Mma))
    pays = is_alone or (is_asynchronous and only_multiplies(program.body))
    return pays and not (program.target.has_tcgen05 and are_lengths_known(program))


def _in_panels(draft: Draft, axes: _Axes, plan: GridPlan) -> GridPlan:
    """Rasterise the tiles in panels whose data stays in L2, unless the author gave their width."""
    asked, common = draft.options.panel, axes.common_bytes
    if asked or not (axes.has_waves and common.get(0) and common.get(1)):
        return plan
    # A wave that is as many bytes across as along reads the least.
    across, along = (common[axis] * plan.cluster[1 - axis] for axis in (0, 1))
    best = sqrt(draft.target.multiprocessors / prod(plan.cluster) * along / across)
    return replace(plan, panel=2 ** max(round(log2(best)), 0))


def _bytes(loads: list[BulkCopy | AsyncLoop]) -> int:
    return sum(map(loaded_bytes, loads))


def _may_read_the_launch(stmt: Stmt) -> bool:
    """Such code may see the hardware's block indices, which must then be the author's."""
    return is_opaque(stmt) or is_intrinsic(stmt, "clc_first_block")


def _may_wait_for_others(program: TileProgram, stmt: Stmt) -> bool:
    """Such a kernel may count on which blocks are resident, so it keeps the author's grid."""
    calls = is_intrinsic(stmt, "sync_grid", "atomic_load")
    polls = isinstance(stmt, While) and (
        contains(stmt.body, Intrinsic) or not program.written.isdisjoint(reads(stmt))
    )
    return calls or is_opaque(stmt) or polls
