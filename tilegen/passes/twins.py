"""Ping-pong between tiles: two copies of a one-warpgroup kernel share a block and its rings.

They take a persistent block's tiles alternately. Only one at a time reads the rings, so one's
epilogue runs under the other's MMAs, and neither can get a lap ahead of the barriers' phases.
"""

from __future__ import annotations

from dataclasses import replace

from tvm import tirx

from tilegen.hardware.targets import WARPGROUP_THREADS, Threads
from tilegen.ir.effects import accesses, touched
from tilegen.ir.expr import const, variable
from tilegen.ir.nodes import Block, If, Let, Stmt
from tilegen.ir.walk import contains, swap_buffers, walk
from tilegen.passes.nodes import Mma, RingStep, Team, TileLoop, rings_in, split_roles
from tilegen.passes.schedule import is_load
from tilegen.passes.slicing import slice_for
from tilegen.passes.turns import pass_turn, wait_turn
from tilegen.passes.unit import Unit

TWINS = 2


def can_twin(unit: Unit, body: Block) -> bool:
    """Whether all that is shared is in the producer's rings, or can be had twice."""
    roles, consumer = split_roles(body)
    mmas = [stmt for stmt in walk(consumer) if isinstance(stmt, Mma)]
    loaded = touched(*roles)
    return (
        len(roles) == 1
        and unit.kernel.threads == WARPGROUP_THREADS
        and unit.kernel.rebalance_registers
        and not contains(consumer, Team)
        and all(ring.empty for ring in rings_in(consumer))
        and bool(mmas)
        and all(mma.plan.completion == "group" for mma in mmas)
        and all(a.buffer in loaded for a in accesses(*mmas) if a.buffer.scope == "shared")
        and not any(access.region.buffer.base for access in accesses(*consumer))
        and not any(is_load(stmt) for stmt in walk(consumer))
    )


def make_twins(unit: Unit, body: Block) -> Block:
    roles, (*names, loop) = split_roles(body)
    assert isinstance(loop, TileLoop)
    waits = [stmt for stmt in walk(loop.body) if isinstance(stmt, RingStep) and stmt.step == "wait"]
    skips: dict[Stmt, Block] = {
        wait: (replace(wait, step="skip"),) for wait in waits if wait.ring.empty
    }
    skipping = slice_for(loop.body, skips, private_arrays=True)
    reading = [n for n, stmt in enumerate(loop.body) if not skips.keys().isdisjoint(walk([stmt]))]
    first, last = reading[0], reading[-1] + 1
    own, thread = unit.kernel.thread, variable("thread")
    unit.facts.count(thread, TWINS * WARPGROUP_THREADS)
    in_rings = touched(*roles)

    def twin(number: int) -> Stmt:
        work: Block = (
            *loop.body[:first],
            If(loop.var > 0, (wait_turn(const(number)),)),
            *loop.body[first:last],
            If(loop.var + 1 < loop.extent, (pass_turn(const(1 - number)),)),
            *loop.body[last:],
        )
        tiles = [b for b in touched(*work) if number and b.scope == "shared" and b not in in_rings]
        copies = {tile: unit.like(tile) for tile in tiles}
        unit.layouts.update((copies[tile], unit.layouts[tile]) for tile in tiles)
        work = tuple(swap_buffers(stmt, copies) for stmt in work)
        choice = If(tirx.EQ(loop.var % TWINS, const(number)), work, skipping)
        team = Threads(number * WARPGROUP_THREADS, WARPGROUP_THREADS)
        return Team(team, (Let(own, thread - team.start), *names, replace(loop, body=(choice,))))

    twins = tuple(map(twin, range(TWINS)))
    unit.kernel = replace(unit.kernel, threads=TWINS * WARPGROUP_THREADS, thread=thread)
    unit.note("schedule", "two warpgroups ping-pong, each on tiles of its own", unit.kernel.span)
    return (*roles, *twins)
