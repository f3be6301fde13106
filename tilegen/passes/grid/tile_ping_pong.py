"""CUTLASS's ping-pong GEMM: two copies of a one-warpgroup kernel share a block and its rings.

They take a persistent block's tiles alternately. Only one at a time reads the rings, so one's
epilogue runs under the other's MMAs, and neither can get a lap ahead of the barriers' phases.
"""

from __future__ import annotations

from dataclasses import replace

from tvm import tirx

from tilegen.hardware.targets import WARPGROUP_THREADS, Threads
from tilegen.ir.effects import accesses, touched
from tilegen.ir.expr import Expr, const, variable
from tilegen.ir.nodes import Block, If, Intrinsic, Let, Stmt
from tilegen.ir.walk import contains, find, swap_buffers, walk
from tilegen.passes.analysis.slicing import slice_for
from tilegen.passes.analysis.statements import is_load, is_step, rings_in, split_roles
from tilegen.passes.grid.join import epilogue_of
from tilegen.passes.nodes import Mma, ThreadGroup, TileLoop
from tilegen.passes.program import Draft, TileProgram

PING_PONG_GROUPS = 2
_FIRST_BARRIER = 1


def wait_turn(group: Expr) -> Stmt:
    return Intrinsic("sync_threads", (group + _FIRST_BARRIER, const(2 * WARPGROUP_THREADS)))


def pass_turn(group: Expr) -> Stmt:
    return Intrinsic("named_arrive", (group + _FIRST_BARRIER, const(2 * WARPGROUP_THREADS)))


def can_ping_pong(program: TileProgram, body: Block) -> bool:
    """Whether all that is shared is in the producer's rings, or can be had twice."""
    roles, consumer = split_roles(body)
    mmas = find(consumer, Mma)
    loaded = touched(*roles)
    return (
        len(roles) == 1
        and program.kernel.threads == WARPGROUP_THREADS
        and program.kernel.rebalance_registers
        and not contains(consumer, ThreadGroup)
        and all(ring.empty for ring in rings_in(consumer))
        and not rings_in(epilogue_of(consumer))
        and bool(mmas)
        and all(mma.plan.completion == "group" for mma in mmas)
        and all(a.buffer in loaded for a in accesses(*mmas) if a.buffer.scope == "shared")
        and not any(access.region.buffer.is_reshaped for access in accesses(*consumer))
        and not any(is_load(stmt) for stmt in walk(consumer))
    )


def ping_pong_tiles(program: TileProgram) -> TileProgram:
    """Double the consumers, and give each warpgroup every other tile.

    Needs the choice of `plan_residency`, the loop of `schedule_tiles`, and `place_mma_waits`.
    Guarantees that each group skips the ring slots of the other's tiles, and has its own copy of
    any other shared tile.

        tile_loop wave < n          threads 0-127
          main loop           =>      tile_loop wave < n
          epilogue                      if wave % 2 == 0: wait turn; main loop; pass turn; epilogue
                                        else: skip ring(a)
                                    threads 128-255: the same for odd waves
    """
    if not program.grid or not program.grid.tile_ping_pong:
        return program
    draft, body = Draft.of(program), program.body
    roles, (*names, loop) = split_roles(body)
    assert isinstance(loop, TileLoop)
    waits = [stmt for stmt in walk(loop.body) if is_step(stmt, "wait")]
    skips: dict[Stmt, Block] = {
        wait: (replace(wait, step="skip"),) for wait in waits if wait.ring.empty
    }
    skipping = slice_for(loop.body, skips, private_arrays=True)
    reading = [n for n, stmt in enumerate(loop.body) if not skips.keys().isdisjoint(walk([stmt]))]
    first, last = reading[0], reading[-1] + 1
    own, thread = draft.kernel.thread, variable("thread")
    draft.facts.count(thread, PING_PONG_GROUPS * WARPGROUP_THREADS)
    in_rings = touched(*roles)

    def warpgroup(number: int) -> Stmt:
        work: Block = (
            *loop.body[:first],
            If(loop.var > 0, (wait_turn(const(number)),)),
            *loop.body[first:last],
            If(loop.var + 1 < loop.extent, (pass_turn(const(1 - number)),)),
            *loop.body[last:],
        )
        tiles = [b for b in touched(*work) if number and b.scope == "shared" and b not in in_rings]
        copies = {tile: draft.like(tile) for tile in tiles}
        draft.layouts.update((copies[tile], draft.layouts[tile]) for tile in tiles)
        work = tuple(swap_buffers(stmt, copies) for stmt in work)
        choice = If(tirx.EQ(loop.var % PING_PONG_GROUPS, const(number)), work, skipping)
        threads = Threads(number * WARPGROUP_THREADS, WARPGROUP_THREADS)
        return ThreadGroup(
            threads, (Let(own, thread - threads.start), *names, replace(loop, body=(choice,)))
        )

    groups = tuple(map(warpgroup, range(PING_PONG_GROUPS)))
    kernel = replace(draft.kernel, threads=PING_PONG_GROUPS * WARPGROUP_THREADS, thread=thread)
    draft.note("schedule", "two warpgroups ping-pong, each on tiles of its own", draft.kernel.span)
    roles = tuple(
        replace(role, threads=role.threads and Threads(kernel.threads, role.threads.count))
        for role in roles
    )
    return draft.finish((*roles, *groups), kernel=kernel)
