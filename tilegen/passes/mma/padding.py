"""Lays out 4- and 6-bit operands as the MMAs that mix types read them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from tilegen.emitters.mma.protocol import InPaddedShared
from tilegen.errors import CompileError
from tilegen.hardware.descriptors import SwizzleMode
from tilegen.hardware.dtypes import DTYPES
from tilegen.ir.effects import accesses, own_accesses
from tilegen.ir.nodes import Buffer, Copy, Intrinsic, Stmt
from tilegen.ir.walk import find, rewrite, swap_buffers, walk
from tilegen.layout.shared import PADDED_RUN, padded_tile
from tilegen.passes.mma.matrices import Operand, mma_operands, with_operands
from tilegen.passes.nodes import Mma, fill
from tilegen.passes.program import SLOW, Draft, TileProgram


def pad_operands(program: TileProgram) -> TileProgram:
    """Give each 16 elements of an operand `InPaddedShared` 16 bytes, as TMA can while it loads.

    6-bit floats that take a byte each must be packed first, which threads do in a copy.

    Needs `split_live_ranges`, so that a tile which is filled twice is two tiles.
    Guarantees that such an operand is in a tile that is `packed`.

        shared b: float4_e2m1fn[256, 128]    =>    shared b: float4_e2m1fn[256, 128] packed=True
    """
    operands = [each for mma in find(program.body, Mma) for each in _padded(mma).values()]
    if not operands:
        return program
    draft, counts = Draft.of(program), Counter(each.region.buffer for each in operands)
    tiles = {
        tile: _packed(draft, tile, tile.whole().extents)
        for tile, count in counts.items()
        if _can_be_packed(program, tile, count)
    }
    body = tuple(swap_buffers(stmt, tiles) for stmt in program.body)
    return draft.finish(rewrite(body, lambda s: _staged(draft, s) if type(s) is Mma else [s]))


def _padded(mma: Mma) -> dict[int, Operand]:
    """By their places among the operands."""
    sides = enumerate(zip(mma_operands(mma), (mma.plan.a, mma.plan.b), strict=False))
    return {side: x for side, (x, place) in sides if isinstance(place, InPaddedShared)}


def _packed(draft: Draft, like: Buffer, shape: tuple[int, ...], **changes: str) -> Buffer:
    tile = draft.like(like, shape=shape, packed=True, **changes)
    mode = SwizzleMode.widest(shape[-1])
    draft.layouts[tile] = padded_tile(shape, DTYPES[tile.dtype].bits, mode)
    return tile


def _can_be_packed(program: TileProgram, tile: Buffer, as_padded: int) -> bool:
    """Whether all the tile's other users can do with that. Threads reach nibbles in any layout."""
    is_viewed = any(a.buffer is tile.root and a.region.buffer.base for a in accesses(*program.body))
    if is_viewed or tile in program.layouts or int(tile.shape[-1]) % (2 * PADDED_RUN):
        return False
    users = [s for s in walk(program.body) for a in own_accesses(s) if a.buffer is tile]
    has_nibbles = DTYPES[tile.dtype].bits == 4

    def suits(stmt: Stmt) -> bool:
        if isinstance(stmt, Copy):
            is_packed = stmt.src.buffer.packed and stmt.dst.extents[-1] == tile.shape[-1]
            return stmt.dst.buffer is tile and (has_nibbles or is_packed)
        return has_nibbles and not isinstance(stmt, Intrinsic | Mma)

    return sum(not suits(stmt) for stmt in users) == as_padded


def _staged(draft: Draft, mma: Mma) -> Iterator[Stmt]:
    operands = mma_operands(mma)
    for side, operand in _padded(mma).items():
        if (old := operand.region.buffer).packed:
            continue
        text = f"{old.name} must have 16 elements at the start of each 16 bytes"
        if DTYPES[old.dtype].bits == 6:
            text += ", which TMA does only for a view of what mx.pack_fp6 packs"
        if mma.asynchronous:
            raise CompileError(
                f"{mma.by.name} cannot use this operand as it is: {text}\n"
                "Only load the tile and multiply it, or use T.gemm_scaled.",
                mma.span,
            )
        draft.note(SLOW, f"{text}, so it is copied for {mma.by.name}", mma.span)
        shape = operand.rows, operand.columns
        tile = _packed(draft, old, shape, name=f"{old.name}_staged")
        copy = fill(tile, operand.load, mma.span)
        draft.facts.learn_from(copy)
        yield copy
        operands[side] = Operand(tile.whole(), (0, 1))
    yield Mma(**with_operands(mma, operands))
