"""The tile scheduler: the code by which a launched block finds the tiles of the author's grid."""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby
from math import prod

from tvm import tirx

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
from tilegen.ir.nodes import Block, If, Let, Stmt
from tilegen.passes.analysis.statements import split_roles
from tilegen.passes.grid.clusters import first_with_effects, is_handshake
from tilegen.passes.grid.plan import WIDEST_PANEL
from tilegen.passes.nodes import TileLoop
from tilegen.passes.plans import GridPlan
from tilegen.passes.program import Draft, TileProgram


def schedule_tiles(program: TileProgram) -> TileProgram:
    """Launch a row of workers, and compute the author's block indices from each one's number.

    Needs `plan_grid`, and `choose_copies`, so that it can tell which statements store.
    Guarantees that each tile is worked on once. In a persistent kernel every role has its own
    `TileLoop`, round rings that are never reset.

        kernel grid=(32, 32, 1)          kernel grid=(1024, 1, 1)
          body                     =>      tile_loop wave < this worker's tiles
                                             let tile = block + wave * workers
                                             let bx = ...; let by = ...
                                             body
    """
    draft, body, plan = Draft.of(program), program.body, program.grid
    assert plan
    kernel, facts, span = draft.kernel, draft.facts, draft.kernel.span
    if not (plan.persistent or plan.panel or plan.cluster != kernel.cluster):
        return program
    sizes = [cast(extent, "int32") for extent in kernel.grid]
    extents = [tirx.max(ceildiv(size, n), 0) for size, n in zip(sizes, plan.cluster, strict=True)]
    tiles, blocks = prod(extents), prod(plan.cluster)
    if facts.bounds(tiles)[1] * blocks >= 2**31:
        why = f"{span} deals out its grid's tiles, of which there must be fewer than 2^31"
        draft.requirements.append((widened(tiles) * blocks < 2**31, why))
    launched, number = variable("block"), variable("tile")
    facts.count(number, 2**31 - 1)
    names, present = _block_indices(draft, plan, number, sizes, extents)
    worker = launched // blocks
    workers = variable("workers") if plan.persistent else None

    def over_tiles(block: Block) -> Block:
        if workers is None:
            return (Let(number, worker, span=span), *names, *block)
        trip = variable("wave")
        head = Let(number, worker + trip * workers, span=span), *names
        waves = ceildiv(tiles - worker, workers)
        return (TileLoop(trip, waves, (*head, *block), span=span),)

    if workers is not None:
        facts.count(workers, 2**16, 1)
    _describe(draft, plan)
    roles, consumer = split_roles(body)
    others = variable("y"), variable("z")
    grid = tiles * blocks, const(1), const(1)
    kernel = replace(kernel, grid=grid, blocks=(launched, *others), cluster=(blocks, 1, 1))
    rank = Let(plan.rank, launched % blocks, span=span)
    roles = tuple(replace(role, body=(rank, *over_tiles(role.body))) for role in roles)
    body = *roles, rank, *over_tiles(_guarded(draft, consumer, present))
    return draft.finish(body, kernel=kernel, workers=workers)


def _block_indices(
    draft: Draft, plan: GridPlan, number: Var, sizes: list[Expr], extents: list[Expr]
) -> tuple[list[Stmt], list[Expr]]:
    """The author's block indices for a tile's number, and when that block exists."""
    kernel, names, present = draft.kernel, list[Stmt](), []
    for axis, place in enumerate(_coordinates(plan, number, extents)):
        var, count = kernel.blocks[axis], plan.cluster[axis]
        index = place * count + plan.rank // prod(plan.cluster[:axis]) % count
        if not draft.facts.divides(count, sizes[axis]) and plan.cluster != kernel.cluster:
            present.append(index < sizes[axis])
            index = tirx.Min(index, sizes[axis] - 1)
        names.append(Let(var, cast(index, dtype_of(var)), span=kernel.span))
    return names, present


def _guarded(draft: Draft, block: Block, present: list[Expr]) -> Block:
    """The odd block out loads and multiplies for its partner's sake, and stores nothing."""
    first = first_with_effects(draft, block) if present else len(block)
    result = list(block[:first])
    for releases, group in groupby(block[first:], is_handshake):
        run = tuple(group)
        result += run if releases else [If(conjunction(present), run, span=draft.kernel.span)]
    return tuple(result)


def _in_panels(number: Expr, along: Expr, across: Expr, size: int) -> tuple[Expr, Expr, Expr]:
    """The panel, and the places along and across, of a tile. The last panel may be narrower."""
    size = min(size, constant(across) or size, WIDEST_PANEL)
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


def _describe(draft: Draft, plan: GridPlan) -> None:
    span, axis = draft.kernel.span, "xyz"[plan.along]
    if plan.persistent:
        draft.applied.add("persistent")
        draft.note("schedule", "persistent: each resident block loops over the grid's tiles", span)
    if plan.panel:
        order = "the longest first" if plan.longest_first else "back and forth"
        draft.note("schedule", f"tiles in panels of {plan.panel} along {axis}, {order}", span)
