"""How much shared memory will be left once the loads have their rings."""

from __future__ import annotations

from collections import Counter
from itertools import accumulate

from tilegen.emitters.mma.warp_grid import round_up
from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.machine import LINE_BYTES
from tilegen.hardware.targets import WARPGROUP_THREADS
from tilegen.ir.effects import writes
from tilegen.ir.nodes import Buffer, For
from tilegen.ir.walk import find, walk
from tilegen.layout.core import OFFSET, Layout
from tilegen.passes.analysis.lifetimes import lifetimes
from tilegen.passes.analysis.occupancy import shared_share
from tilegen.passes.analysis.statements import is_load
from tilegen.passes.program import TileProgram

#: A slot has two mbarriers.
_SLOT_BYTES = 16
#: For the rings and the scratch words that later passes add.
_MARGIN_BYTES = 256


def stages_of(program: TileProgram, loop: For) -> int:
    """How many versions of a loaded tile the loop keeps; 0 if it is not pipelined."""
    stages = max(loop.stage) + 1 if loop.stage else loop.stages
    return min(stages, program.options.most_stages or stages)


def ring_bytes(tile: Buffer, layout: Layout, depth: int) -> int:
    size = -(-layout.extent(OFFSET) * packed_bits(tile.dtype) // 8)
    return depth * (round_up(size, 8 * LINE_BYTES if layout.swizzle else LINE_BYTES) + _SLOT_BYTES)


def spare_shared_bytes(program: TileProgram) -> int:
    """What a kernel with a producer could add to its tiles, and keep its resident blocks."""
    body = program.body
    depths = {tile: 1 for stmt in walk(body) if is_load(stmt) for tile in writes(stmt)}
    for loop in find(body, For):
        for load in filter(is_load, walk(loop.body)) if stages_of(program, loop) else ():
            depths |= dict.fromkeys(writes(load), stages_of(program, loop))
    changes: Counter[int] = Counter()
    for tile, life in lifetimes(body).items():
        if tile.scope == "shared":
            size = ring_bytes(tile, program.layouts[tile], depths.get(tile, 1))
            # The producer runs ahead from the start.
            changes[0 if tile in depths else life.first] += size
            changes[life.last + 1] -= size
    used = max(accumulate(changes[time] for time in sorted(changes)), default=0)
    # Beside producers, the registers serve two warpgroups of the author's.
    counts = range(max(2 * WARPGROUP_THREADS // program.block.count, 1), 0, -1)
    blocks = next((n for n in counts if used - _MARGIN_BYTES <= shared_share(program, n)), 1)
    return shared_share(program, blocks) - used - _MARGIN_BYTES
