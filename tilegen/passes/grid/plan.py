"""Decides how the tiles of the author's grid are dealt to blocks.

The launch becomes a row of workers, each a block or a cluster. A persistent worker loops over
tiles, so that one tile's loads run under the last one's epilogue.
"""

from __future__ import annotations

from dataclasses import replace
from math import log2, prod, sqrt

from tilegen.ir.evaluate import evaluate
from tilegen.ir.expr import Var, variable
from tilegen.ir.nodes import Block, For, Stmt, While
from tilegen.ir.walk import find, free_variables, walk
from tilegen.passes.analysis.statements import is_intrinsic, is_opaque, split_roles
from tilegen.passes.grid.clusters import PAIR, loads_in_loops, pair_up, sharing
from tilegen.passes.nodes import BulkCopy
from tilegen.passes.options import wanted
from tilegen.passes.plans import GridPlan
from tilegen.passes.program import SLOW, Draft, TileProgram

#: The share of L2 that the tiles in flight may fill. The rest is left to the stores.
_CACHE_SHARE = 0.64
WIDEST_PANEL = 256
#: Tiles are numbered in 32 bits, with room for a cluster's odd block out.
_MOST_TILES = 2**30
#: Stands in for sizes that are not known, where only a guess is needed.
TYPICAL_SIZE = 8192


def plan_grid(program: TileProgram) -> TileProgram:
    """Choose clusters, persistence and the order of tiles, and share the loads of a cluster.

    Needs `specialize_warps`, since the producer's loads show which blocks read the same data.
    Guarantees that `grid` has the plan, for `schedule_tiles` to carry out. A kernel that may wait
    for other blocks, or read the hardware's block indices, keeps the grid that the author wrote.

        tma A[by * 128 :+ 128, k] -> a    =>    tma A[by * 128 + rank * 64 :+ 64, k] -> half of a
                                                    multicast=3
    """
    draft, body, rank = Draft.of(program), program.body, variable("rank")
    kernel, options = program.kernel, program.options
    size, direction = kernel.panel or (0, "row")
    plan = GridPlan(kernel.cluster, rank, panel=size, along=int(direction != "row"))
    if prod(max(draft.facts.bounds(extent)[0], 1) for extent in kernel.grid) > _MOST_TILES:
        return draft.finish(body, grid=GridPlan(kernel.cluster, rank))
    panel = 0 if any(map(_may_read_the_launch, walk(body))) else options.panel
    plan = plan if panel is None else replace(plan, panel=panel)
    loads = loads_in_loops(body)
    waiting = next(filter(_may_wait_for_others, walk(body)), None)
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
    # Tiles of different lengths are better dealt out by the hardware, as blocks end.
    plan = replace(plan, persistent=wanted(options.persistent, axes.has_waves and not axes.uneven))
    if panel or (panel is None and not kernel.panel):
        plan = _in_order(draft, axes, plan, body, _bytes(loads))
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


def _in_clusters(draft: Draft, axes: _Axes, plan: GridPlan) -> tuple[GridPlan, Block]:
    """Pair blocks up along the axis that shares the most bytes."""
    asked, common = draft.options.cluster, axes.common_bytes
    pays = (
        axes.has_waves and not axes.uneven and (draft.block.warps >= 8 or draft.target.has_tcgen05)
    )
    if (asked or (PAIR if pays else 1)) != PAIR:
        return plan, draft.body
    draft.facts.count(plan.rank, PAIR)
    candidates = (axis for axis in common if axis not in axes.uneven and common[axis])
    obstacles = []
    for axis in sorted(candidates, key=lambda axis: -common[axis]):
        if axes.extents[axis] % PAIR and axes.extents[axis] < 8 and not asked:
            continue  # Too much of the grid would be the odd block's idle partner.
        paired = pair_up(draft, draft.body, axes.sharing[axis].common, plan.rank)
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


def _in_order(draft: Draft, axes: _Axes, plan: GridPlan, body: Block, trip_bytes: int) -> GridPlan:
    """Rasterise the tiles in panels whose data stays in L2, unless the author gave their width."""
    asked, common = draft.options.panel, axes.common_bytes
    if axes.uneven:
        axis = axes.uneven[0]
        first, last = _lengths(body, draft.kernel.blocks[axis], axes.extents[axis])
        if first < last:
            room = round(_CACHE_SHARE * draft.target.machine.l2_bytes)
            fitting = min(max(room // (last * trip_bytes), 1), WIDEST_PANEL)
            return replace(plan, panel=asked or fitting, along=axis, longest_first=True)
    if asked or not (axes.has_waves and common.get(0) and common.get(1)):
        return plan
    # A wave that is as many bytes across as along reads the least.
    across, along = (common[axis] * plan.cluster[1 - axis] for axis in (0, 1))
    best = sqrt(draft.target.multiprocessors / prod(plan.cluster) * along / across)
    return replace(plan, panel=2 ** max(round(log2(best)), 0))


def _bytes(loads: list[BulkCopy]) -> int:
    return sum(load.plan.size_bytes for load in loads)


def _may_read_the_launch(stmt: Stmt) -> bool:
    """Such code may see the hardware's block indices, which must then be the author's."""
    return is_opaque(stmt) or is_intrinsic(stmt, "clc_first_block")


def _may_wait_for_others(stmt: Stmt) -> bool:
    """Such a kernel may count on which blocks are resident, so it keeps the author's grid."""
    calls = is_intrinsic(stmt, "sync_grid", "atomic_load")
    return calls or is_opaque(stmt) or isinstance(stmt, While)


def _lengths(body: Block, index: Var, extent: int) -> list[int]:
    """A guess at the producer's trips for the first and for the last value of a block index."""
    roles, _ = split_roles(body)
    loops = find(roles, For)
    others = dict.fromkeys(free_variables(roles), TYPICAL_SIZE)
    return [
        sum(
            max(int(evaluate(loop.extent, others | {index: at}, TYPICAL_SIZE)), 1) for loop in loops
        )
        for at in (0, min(extent - 1, TYPICAL_SIZE // 128))
    ]
