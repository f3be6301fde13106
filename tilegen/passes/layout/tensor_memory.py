"""Lays out tiles in tensor memory, and the registers that they are loaded into."""

from __future__ import annotations

from tilegen.emitters.copy.tmem import register_layout
from tilegen.errors import CompileError
from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.targets import Threads
from tilegen.ir.effects import accesses
from tilegen.ir.nodes import Buffer
from tilegen.layout.algebra import corner, side_by_side
from tilegen.layout.core import TMEM_COLUMN, TMEM_LANE, Layout
from tilegen.passes.nodes import Transfer
from tilegen.passes.program import Draft, TileProgram


def lay_out_tensor_memory(program: TileProgram) -> TileProgram:
    """Give a lane to each row of any tile in tensor memory that no MMA has laid out.

    Needs `choose_emitters`, which lays out the tiles that MMAs read or write.
    Guarantees that every tile in tensor memory, and every view of one, has a layout.

        tmem t: float32[128, 64]    =>    tmem t: float32[128, 64]  <128:1@tlane | 64:1@tcolumn>
    """
    draft = Draft.of(program)
    for access in accesses(*program.body):
        for tile in (access.region.buffer, access.buffer):
            if tile.scope == "tmem" and tile not in draft.layouts:
                draft.layouts[tile] = _lane_for_each_row(tile)
    return draft.finish(program.body)


def _lane_for_each_row(buffer: Buffer) -> Layout:
    *leading, rows, columns = map(int, buffer.shape)
    if rows % 32:
        raise CompileError(
            f"{buffer.name} has {rows} rows\nA tile in tensor memory has a multiple of 32.",
            buffer.span,
        )
    lanes = 128 if rows % 128 == 0 else 64 if rows % 64 == 0 else 32
    one = Layout([*([] for _ in leading), [(lanes, 1, TMEM_LANE)], [(columns, 1, TMEM_COLUMN)]])
    return side_by_side(one, [*leading, rows // lanes, 1], packed_bits(buffer.dtype))


def transfer_layout(program: TileProgram, stmt: Transfer, threads: Threads) -> Layout:
    """The fragment layout that a region of tensor memory dictates."""
    tile, buffer = stmt.tile, stmt.tile.buffer
    part = corner(program.layouts[buffer], tile.extents)
    aligned = all(
        program.facts.divides(span, start) or [d.axis for d in digits] == [TMEM_COLUMN]
        for span, start, digits in zip(
            part.padded_shape, tile.starts, program.layouts[buffer].dims, strict=True
        )
    )
    whole_words = tile.extents[-1] * packed_bits(buffer.dtype) % 32 == 0
    all_lanes = part.extent(TMEM_LANE) == program.layouts[buffer].extent(TMEM_LANE)
    if threads.warps % 4 or not (aligned and whole_words and all_lanes):
        raise CompileError(
            f"{threads} cannot move this part of {buffer.name} between tensor memory and "
            "registers\n"
            "Each warp reaches a quarter of the rows, so it takes a multiple of 128 threads,\n"
            "and a region of all the rows of one MMA by whole 32-bit columns.",
            stmt.span,
        )
    return register_layout(part, buffer.dtype, threads.warps)
