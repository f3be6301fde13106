"""Gives every shared tile, mbarrier and tensor-memory tile its address."""

from __future__ import annotations

from dataclasses import replace

from tilegen.passes.analysis.packing import pack_tiles
from tilegen.passes.program import TileProgram


def allocate(program: TileProgram) -> TileProgram:
    """Pack the tiles into shared and tensor memory; those that are never live together may overlap.

    Needs every tile, ring and wait that the kernel will have.
    Guarantees that `arena` has each address, within the target's limits. `insert_barriers` then
    orders the last use of one tile before the first use of the next in the same memory.

        shared a: float16[128, 64]    =>    shared a: float16[128, 64]  at byte 0, 3 x 16384
        shared b: float16[64, 128]          shared b: float16[64, 128]  at byte 49152, 3 x 16384
    """
    return replace(program, arena=pack_tiles(program))
