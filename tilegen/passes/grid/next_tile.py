"""Lets a persistent block's loader start on the next tile while this one is still worked on."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from tilegen.ir.nodes import For
from tilegen.ir.walk import find, rewrite
from tilegen.passes.analysis.occupancy import is_streamed, resident_blocks
from tilegen.passes.analysis.statements import rings_in, split_roles
from tilegen.passes.nodes import Ring, TileLoop, mbarriers
from tilegen.passes.program import Draft, TileProgram
from tilegen.passes.schedule.rings import swap_ring

_DEPTH = 2


def load_next_tile_ahead(program: TileProgram) -> TileProgram:
    """Give a second slot to what is loaded once for each tile, if shared memory is left over.

    With one slot the loader waits for the end of the tile, and so do all its later loads.

    Needs `schedule_tiles`, and every other shared tile that the kernel will have.
    Guarantees that this costs no resident block.

        ring(q) depth=1    =>    ring(q) depth=2
    """
    options = program.options
    if program.workers is None or not options.extra_tiles or options.most_stages == 1:
        return program
    if is_streamed(program):
        return program
    for ring in _once_for_each_tile(program):
        deeper = _deepened(program, ring)
        if resident_blocks(deeper) == resident_blocks(program) > 0:
            program = deeper
    return program


def _once_for_each_tile(program: TileProgram) -> list[Ring]:
    """The loader's rings of one slot that no loop fills, and whose tiles are theirs alone."""
    loader = split_roles(program.body)[0][0].body
    loops = (loop for loop in find(loader, For) if not isinstance(loop, TileLoop))
    in_loops = {ring for loop in loops for ring in rings_in(loop.body)}
    homes = Counter(tile for ring in rings_in(program.body) for tile in ring.tiles)
    homes.update([*program.aliases, *program.aliases.values()])
    return [
        ring
        for ring in rings_in(loader)
        if ring.depth == 1 and not ring.lag and ring not in in_loops
        if all(homes[tile] == 1 for tile in ring.tiles)
    ]


def _deepened(program: TileProgram, ring: Ring) -> TileProgram:
    assert ring.full and ring.empty
    draft, tile = Draft.of(program), ring.tiles[0]
    full = mbarriers(tile, "full", _DEPTH, ring.full.arrivals[0])
    empty = mbarriers(tile, "empty", _DEPTH, ring.empty.arrivals[0])
    swaps = {ring: replace(ring, depth=_DEPTH, full=full, empty=empty)}
    draft.note("schedule", f"{tile.name} has a second slot, for the next tile", tile.span)
    return draft.finish(rewrite(program.body, lambda stmt: [swap_ring(stmt, swaps)]))
