"""Frees a lone accumulator early, so that the next tile's MMAs wait for none of its stores."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

from tvm import tirx

from tilegen.hardware.targets import TMEM_COLUMNS
from tilegen.ir.effects import touched
from tilegen.ir.expr import const, constant, dtype_of
from tilegen.ir.nodes import Block, For, If, Stmt
from tilegen.ir.walk import map_blocks, rewrite
from tilegen.layout.core import TMEM_COLUMN
from tilegen.passes.analysis.occupancy import SPARE_REGISTERS, fragment_registers, plan_roles
from tilegen.passes.analysis.statements import is_step, rings_in, split_roles
from tilegen.passes.nodes import Ring, RingStep, Transfer
from tilegen.passes.program import Draft, TileProgram
from tilegen.passes.schedule.graph import size_of
from tilegen.passes.schedule.rings import swap_ring
from tilegen.schedule import MMA

#: For addresses, and for the results of a slice on their way out.
_WORKING_REGISTERS = SPARE_REGISTERS + 40


def drain_accumulators(program: TileProgram) -> TileProgram:
    """Release an accumulator that has no second version as soon as the next tile can be given it.

    Where there is room, tiles take turns between two places that overlap by one slice. The first
    and the last slice are then read first, since one of them is in the way. Otherwise the last
    slices are read early, as many as the registers hold. The issuer waits for the accumulator only
    after its first operands, so that it has nothing left to do then but multiply.

    Needs `stage_stores`, which cuts the slices.
    Guarantees that only loads from tensor memory, and the steps of their ring, have moved.

        load total[0 :+ 128] -> x          load total[0 :+ 128] -> x
        store x                            load total[128 :+ 128] -> y
        load total[128 :+ 128] -> y   =>   release ring(total)
        release ring(total)                store x
        store y                            store y
    """
    draft = Draft.of(program)
    steps = (stmt for stmt in split_roles(program.body)[1] if isinstance(stmt, RingStep))
    for release in (step for step in steps if holds_up_next_tile(program, step)):
        draft = Draft.of(draft.finish(_acquired_late(draft, release.ring)))
        draft = Draft.of(draft.finish(_drained(draft, release)))
    return draft.finish(draft.body)


def holds_up_next_tile(program: TileProgram, stmt: Stmt) -> bool:
    """Whether it releases the only accumulator of a persistent kernel's issuer."""
    assert program.grid
    if not program.grid.persistent or program.options.overlap is False:
        return False
    return is_step(stmt, "release") and stmt.ring.filler == MMA and stmt.ring.depth == 1


def _acquired_late(draft: Draft, ring: Ring) -> Block:
    def visit(block: Block) -> Block:
        for position, (step, loop) in enumerate(pairwise(block)):
            if not (is_step(step, "acquire") and step.ring is ring and isinstance(loop, For)):
                continue
            at = next((n for n, s in enumerate(loop.body) if ring.tiles[0] in touched(s)), 0)
            if draft.facts.bounds(loop.extent)[0] > 0 and len(ring.tiles) == 1:
                once = If(tirx.EQ(loop.var, const(0, dtype_of(loop.var))), (step,), span=step.span)
                loop = replace(loop, body=(*loop.body[:at], once, *loop.body[at:]))
                return *block[:position], loop, *block[position + 2 :]
        return tuple(map_blocks(stmt, visit) for stmt in block)

    return visit(draft.body)


def _drained(draft: Draft, release: RingStep) -> Block:
    body, ring = draft.body, release.ring
    users = [s for s in split_roles(body)[1] if not touched(s).keys().isdisjoint(ring.tiles)]
    end, loads = body.index(release), list[Transfer]()
    for stmt in (stmt for stmt in reversed(users) if body.index(stmt) < end):
        if not (isinstance(stmt, Transfer) and stmt.load) or None in map(
            constant, stmt.tile.starts
        ):
            break
        loads.insert(0, stmt)
    ends = [*loads[:1], *loads[-1:]]
    # Only the wait stands before the loads.
    shift = _shift(draft, ring, ends) if len(users) == len(loads) + 1 > 3 else 0
    choices = [*[ends] * bool(shift), *(loads[n:] for n in range(len(loads) - 1))]
    if not (early := next((each for each in choices if _can_be_together(draft, each)), None)):
        return body
    first, name = body.index(early[0]), ring.tiles[0].name
    rest = (stmt for stmt in body[first:] if stmt not in (*early, release))
    body = *body[:first], *early, release, *rest
    draft.applied.add("overlap")
    if early is not ends:
        draft.note(
            "schedule", f"{name} is freed by reading {len(early)} slices at once", release.span
        )
        return body
    draft.note("schedule", f"{name} has two versions, which overlap by a slice", release.span)
    shifted = {ring: replace(ring, shift=shift)}
    return rewrite(body, lambda stmt: [swap_ring(stmt, shifted)])


def _shift(draft: Draft, ring: Ring, ends: list[Transfer]) -> int:
    """How many columns on a second version can start, so that only these slices overlap; or 0."""
    tile, *others = ring.tiles
    columns, (first, last) = size_of(draft, tile), (load.tile for load in ends)
    is_plain = draft.layouts[tile].dims[-1] == ((columns, 1, TMEM_COLUMN),)
    is_alone = sum(tile in each.tiles for each in rings_in(draft.body)) == 1
    if others or not (is_plain and is_alone and first.extents == last.extents):
        return 0
    shift = columns - first.extents[-1]
    if constant(first.starts[-1]) or constant(last.starts[-1]) != shift:
        return 0
    tiles = (buffer for buffer in touched(*draft.body) if buffer.scope == "tmem")
    depths = {t: r.depth for r in rings_in(draft.body) for t in r.tiles if r.depth > 1}
    taken = sum(-(-size_of(draft, each) // 4) * 4 * depths.get(each, 1) for each in tiles)
    taken += sum(each.shift for each in rings_in(draft.body))
    return shift if taken + shift <= TMEM_COLUMNS else 0


def _can_be_together(draft: Draft, loads: list[Transfer]) -> bool:
    """Whether the loads can all stand where the first does."""
    body, roles = draft.body, plan_roles(draft, draft.body)
    room = (roles.registers[1] if roles.registers else roles.entry_registers) - _WORKING_REGISTERS
    start = body.index(loads[0])
    is_new = all(load.fragment not in touched(*body[start : body.index(load)]) for load in loads)
    return is_new and fragment_registers(draft, *loads) <= room
