"""Which block works on which tile of the grid, and in what order.

The author's grid is a set of tiles. The launch is a row of workers, each a block or a cluster, and
a persistent worker loops over tiles, so that one tile's loads run under the last one's epilogue.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from math import log2, prod, sqrt

from tvm import tirx

from tilegen.ir.evaluate import evaluate
from tilegen.ir.expr import (
    Expr,
    Var,
    cast,
    ceildiv,
    conjunction,
    const,
    constant,
    dtype_of,
    variable,
    widened,
)
from tilegen.ir.nodes import Block, For, If, Intrinsic, Let, Stmt, While
from tilegen.ir.walk import free_variables, walk
from tilegen.passes.clusters import (
    BLOCKS,
    first_with_effects,
    is_handshake,
    loads_in_loops,
    pair_up,
    sharing,
)
from tilegen.passes.nodes import BulkCopy, Producer, TileLoop, is_opaque, split_roles
from tilegen.passes.steady import wanted
from tilegen.passes.unit import SLOW, Unit

#: What the tiles that are in flight together should fit into: most of an H100's or B200's L2.
_CACHE_BYTES = 32 << 20
_WIDEST_PANEL = 256
#: Tiles are numbered in 32 bits, with room for a cluster's odd block out.
_MOST_TILES = 2**30
#: Stands in for sizes that are not known, where only a guess is needed.
_TYPICAL_SIZE = 8192


@dataclass(frozen=True)
class GridPlan:
    #: The blocks of a cluster along each axis, and the place of this one in it.
    cluster: tuple[int, int, int]
    rank: Var
    persistent: bool = False
    #: Panels are `panel` tiles across, and run along the axis `along`; 0 for the plain order.
    panel: int = 0
    along: int = 0
    #: Tiles get longer along `along`, so that all panels run from its far end.
    longest_first: bool = False


def plan_grid(unit: Unit, body: Block) -> tuple[GridPlan, Block]:
    """The plan, and the body with its loads shared as the plan says."""
    kernel, options, rank = unit.kernel, unit.options, variable("rank")
    size, direction = kernel.panel or (0, "row")
    plan = GridPlan(kernel.cluster, rank, panel=size, along=int(direction != "row"))
    if prod(max(unit.facts.bounds(extent)[0], 1) for extent in kernel.grid) > _MOST_TILES:
        return GridPlan(kernel.cluster, rank), body
    if any(map(_may_read_the_launch, walk(body))):
        options = replace(options, panel=0)
    loads = loads_in_loops(body)
    if not loads or kernel.cluster != (1, 1, 1) or any(map(_may_wait_for_others, walk(body))):
        if options.persistent or options.cluster == BLOCKS:
            why = "has no producer role, or blocks that work together already"
            unit.note(SLOW, f"the grid stays as written, since the kernel {why}", kernel.span)
        return plan if options.panel is None else replace(plan, panel=options.panel), body
    extents = [unit.facts.bounds(extent)[1] for extent in kernel.grid]
    axes = {axis: sharing(body, var) for axis, var in enumerate(kernel.blocks) if extents[axis] > 1}
    common = {axis: _bytes(found.common) for axis, found in axes.items()}
    uneven = [axis for axis, found in axes.items() if not found.in_step]
    waves, total = prod(extents) > unit.target.multiprocessors, _bytes(loads)

    pays = waves and not uneven and (unit.block.warps >= 8 or unit.target.has_tcgen05)
    if (options.cluster or (BLOCKS if pays else 1)) == BLOCKS:
        unit.facts.count(rank, BLOCKS)
        for axis in sorted(
            (a for a in axes if a not in uneven and common[a]), key=lambda a: -common[a]
        ):
            odd_and_short = extents[axis] % BLOCKS and extents[axis] < 8 and not options.cluster
            if not odd_and_short and (paired := pair_up(unit, body, axes[axis].common, rank)):
                x, y, z = (BLOCKS if a == axis else 1 for a in range(3))
                plan, body = replace(plan, cluster=(x, y, z)), paired
                break
    if options.cluster == BLOCKS and plan.cluster == kernel.cluster:
        unit.note(SLOW, "no cluster: no two blocks can share a load, step for step", kernel.span)
    # Tiles of different lengths are better dealt out by the hardware, as blocks end.
    plan = replace(plan, persistent=wanted(options.persistent, waves and not uneven))
    if options.panel == 0 or (kernel.panel and options.panel is None):
        return replace(plan, panel=0 if options.panel == 0 else plan.panel), body
    if (
        uneven
        and (trips := _lengths(body, kernel.blocks[uneven[0]], extents[uneven[0]]))[0] < trips[1]
    ):
        fitting = min(max(_CACHE_BYTES // (trips[1] * total), 1), _WIDEST_PANEL)
        return replace(
            plan, panel=options.panel or fitting, along=uneven[0], longest_first=True
        ), body
    if options.panel or (waves and common.get(0) and common.get(1)):
        # A wave that is as many bytes across as along reads the least.
        across, along = (max(common.get(axis, 0), 1) * plan.cluster[1 - axis] for axis in (0, 1))
        best = sqrt(unit.target.multiprocessors / prod(plan.cluster) * along / across)
        plan = replace(plan, panel=options.panel or 2 ** max(round(log2(best)), 0))
    return plan, body


def _bytes(loads: list[BulkCopy]) -> int:
    return sum(load.plan.size_bytes for load in loads)


def _may_read_the_launch(stmt: Stmt) -> bool:
    """Such code may see the hardware's block indices, which must then be the author's."""
    return is_opaque(stmt) or (isinstance(stmt, Intrinsic) and stmt.name == "clc_first_block")


def _may_wait_for_others(stmt: Stmt) -> bool:
    """Such a kernel may count on which blocks are resident, so it keeps the author's grid."""
    calls = isinstance(stmt, Intrinsic) and stmt.name in ("sync_grid", "atomic_load")
    return calls or is_opaque(stmt) or isinstance(stmt, While)


def _lengths(body: Block, index: Var, extent: int) -> list[int]:
    """A guess at the producer's trips for the first and for the last value of a block index."""
    roles, _ = split_roles(body)
    loops = [stmt for stmt in walk(roles) if isinstance(stmt, For)]
    others = dict.fromkeys(free_variables(roles), _TYPICAL_SIZE)
    return [
        sum(
            max(int(evaluate(loop.extent, others | {index: at}, _TYPICAL_SIZE)), 1)
            for loop in loops
        )
        for at in (0, min(extent - 1, _TYPICAL_SIZE // 128))
    ]


def _in_panels(number: Expr, along: Expr, across: Expr, size: int) -> tuple[Expr, Expr, Expr]:
    """The panel, and the places along and across, of a tile. The last panel may be narrower."""
    size = min(size, constant(across) or size, _WIDEST_PANEL)
    # No panel is wider than the grid, so that its area fits 32 bits if the grid's does.
    area = along * (size if constant(across) else tirx.Max(tirx.Min(across, const(size)), const(1)))
    panel, within = number // area, number % area
    even = (constant(across) or 1) % size == 0
    width = size if even else tirx.Min(across - panel * size, const(size))
    return panel, within // width, panel * size + within % width


def _coordinates(plan: GridPlan, number: Expr, extents: list[Expr]) -> list[Expr]:
    along, other = plan.along, 1 if plan.along == 0 else 0
    last = 3 - along - other
    place: dict[int, Expr] = {}
    if plan.longest_first:
        across = extents[other] * extents[last]
        _, step, rest = _in_panels(number, extents[along], across, plan.panel)
        place = {
            along: extents[along] - 1 - step,
            other: rest % extents[other],
            last: rest // extents[other],
        }
    elif plan.panel:
        area = extents[along] * extents[other]
        panel, step, rest = _in_panels(number % area, extents[along], extents[other], plan.panel)
        # Every other panel runs backwards, to begin with what the one before left in L2.
        step = tirx.Select(tirx.EQ(panel % 2, const(0)), step, extents[along] - 1 - step)
        place = {along: step, other: rest, last: number // area}
    else:
        place = {axis: number // prod(extents[:axis]) % extents[axis] for axis in range(3)}
    return [place[axis] for axis in range(3)]


def walk_grid(unit: Unit, body: Block, plan: GridPlan) -> Block:
    kernel, facts, span = unit.kernel, unit.facts, unit.kernel.span
    if not (plan.persistent or plan.panel or plan.cluster != kernel.cluster):
        return body
    sizes = [cast(extent, "int32") for extent in kernel.grid]
    extents = [tirx.max(ceildiv(size, n), 0) for size, n in zip(sizes, plan.cluster, strict=True)]
    tiles, blocks = prod(extents), prod(plan.cluster)
    if facts.bounds(tiles)[1] * blocks >= 2**31:
        why = f"{span} deals out its grid's tiles, of which there must be fewer than 2^31"
        unit.requirements.append((widened(tiles) * blocks < 2**31, why))
    launched, number = variable("block"), variable("tile")
    facts.count(number, 2**31 - 1)
    ranks = [plan.rank // prod(plan.cluster[:axis]) % plan.cluster[axis] for axis in range(3)]
    names, present = [], []
    for axis, place in enumerate(_coordinates(plan, number, extents)):
        var, index = kernel.blocks[axis], place * plan.cluster[axis] + ranks[axis]
        if not facts.divides(plan.cluster[axis], sizes[axis]) and plan.cluster != kernel.cluster:
            present.append(index < sizes[axis])
            index = tirx.Min(index, sizes[axis] - 1)
        names.append(Let(var, cast(index, dtype_of(var)), span=span))
    worker = launched // blocks
    unit.workers = variable("workers") if plan.persistent else None

    def over_tiles(block: Block) -> Block:
        if unit.workers is None:
            return (Let(number, worker, span=span), *names, *block)
        trip = variable("wave")
        head = Let(number, worker + trip * unit.workers, span=span), *names
        waves = ceildiv(tiles - worker, unit.workers)
        return (TileLoop(trip, waves, (*head, *block), span=span),)

    def guarded(block: Block) -> Iterator[Stmt]:
        """The odd block out loads and multiplies for its partner's sake, and stores nothing."""
        first = first_with_effects(unit, block) if present else len(block)
        yield from block[:first]
        for releases, group in groupby(block[first:], is_handshake):
            run = tuple(group)
            yield from run if releases else [If(conjunction(present), run, span=span)]

    if unit.workers is not None:
        facts.count(unit.workers, 2**16, 1)
    _describe(unit, plan)
    roles, consumer = split_roles(body)
    others = variable("y"), variable("z")
    grid = tiles * blocks, const(1), const(1)
    unit.kernel = replace(kernel, grid=grid, blocks=(launched, *others), cluster=(blocks, 1, 1))
    rank = Let(plan.rank, launched % blocks, span=span)
    roles = tuple(Producer((rank, *over_tiles(role.body))) for role in roles)
    return (*roles, rank, *over_tiles(tuple(guarded(consumer))))


def _describe(unit: Unit, plan: GridPlan) -> None:
    span, axis = unit.kernel.span, "xyz"[plan.along]
    if plan.persistent:
        unit.applied.add("persistent")
        unit.note("schedule", "persistent: each resident block loops over the grid's tiles", span)
    if plan.panel:
        order = "the longest first" if plan.longest_first else "back and forth"
        unit.note("schedule", f"tiles in panels of {plan.panel} along {axis}, {order}", span)
