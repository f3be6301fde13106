"""Decides what to do with the shared memory that a block's rings leave over."""

from __future__ import annotations

from dataclasses import replace

from tilegen.emitters.mma.protocol import InRegisters
from tilegen.hardware.atoms import WGMMA_M
from tilegen.hardware.targets import WARPGROUP_THREADS
from tilegen.ir.effects import touched
from tilegen.ir.nodes import For
from tilegen.ir.walk import find, walk
from tilegen.passes.analysis.occupancy import plan_roles, shared_share
from tilegen.passes.analysis.packing import OutOfSharedMemory, pack_tiles
from tilegen.passes.analysis.statements import is_wgmma, split_roles, widens
from tilegen.passes.grid.join import JOIN_BYTES
from tilegen.passes.grid.tile_ping_pong import PING_PONG_GROUPS, can_ping_pong
from tilegen.passes.grid.tile_queue import QUEUE_BYTES
from tilegen.passes.nodes import Mma
from tilegen.passes.options import wanted
from tilegen.passes.program import TileProgram
from tilegen.schedule import LOAD


def plan_residency(program: TileProgram) -> TileProgram:
    """Pack the tiles on trial, to choose tile ping-pong and the room for staging stores.

    Needs `plan_grid`.
    Guarantees that the tiles so far fit shared memory, and that `grid.spare_bytes` more would cost
    no resident block. No statement changes.

        grid persistent=True    =>    grid persistent=True, tile_ping_pong=True, spare_bytes=67560
    """
    grid, body = program.grid, program.body
    assert grid
    roles, consumer = split_roles(body)
    try:
        arena = pack_tiles(program)
    except OutOfSharedMemory as error:
        error.untouched = (
            "staged_stores",
            "ping_pong",
            "persistent",
            *["warp_roles"] * (not roles),
        )
        raise
    blocks = plan_roles(program, body).resident_blocks(program, arena)
    ping_pong = grid.persistent and wanted(program.options.ping_pong, blocks == 1)
    ping_pong = ping_pong and not grid.queued and can_ping_pong(program, body)
    spare = shared_share(program, 1 if ping_pong else blocks) - arena.shared_bytes
    spare -= QUEUE_BYTES * grid.queued + JOIN_BYTES * bool(program.shared_sum)
    if ping_pong:
        spare //= PING_PONG_GROUPS
    elif not grid.persistent:
        # After a block's only tile, its rings are free, but for those that other roles read.
        busy = touched(*(role for role in roles if role.name != LOAD))
        tiles = (tile for tile in touched(*consumer) if tile.scope == "shared" and tile not in busy)
        spare = max(spare, sum(arena.sizes[tile] for tile in tiles))
    grid = replace(grid, tile_ping_pong=ping_pong, spare_bytes=spare)
    is_alone = blocks == 1 and program.options.ping_pong is None
    return replace(
        program, grid=replace(grid, wants_threads=is_alone and _expands_for_two(program))
    )


def _expands_for_two(program: TileProgram) -> bool:
    """Whether one warpgroup expands the weights of its own wgmmas, and has enough rows for two."""
    loops = (loop for loop in find(program.body, For) if any(map(widens, walk(loop.body))))
    places = (mma.plan.a for loop in loops for mma in find(loop.body, Mma) if is_wgmma(mma))
    rows = [place.layout.shape[0] for place in places if isinstance(place, InRegisters)]
    is_one = program.block.count == WARPGROUP_THREADS
    return is_one and bool(rows) and all(count % (2 * WGMMA_M) == 0 for count in rows)
