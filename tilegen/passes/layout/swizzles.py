"""Chooses the swizzle or the padding of each shared tile."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import gcd
from typing import Any

import numpy as np

from tilegen.emitters.copy.im2col import channel_run
from tilegen.emitters.mma.protocol import InShared
from tilegen.emitters.storage import VECTOR_BITS
from tilegen.hardware.descriptors import SwizzleMode
from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.machine import BANK_BYTES, LINE_BYTES
from tilegen.hardware.targets import LONGEST_BOX, WARP_THREADS
from tilegen.ir.effects import accesses, own_accesses, touched
from tilegen.ir.evaluate import evaluate
from tilegen.ir.macros import WarpCopy
from tilegen.ir.nodes import Buffer, Copy, For, Intrinsic, Parallel, Region
from tilegen.ir.walk import contains, find, walk
from tilegen.layout.core import OFFSET, REG, Layout, Swizzle
from tilegen.layout.shared import swizzled_tile
from tilegen.passes.mma.matrices import mma_operands, placements_of
from tilegen.passes.nodes import Mma
from tilegen.passes.program import Draft, TileProgram

_BANKS, _BANK_BITS = LINE_BYTES // BANK_BYTES, 8 * BANK_BYTES
#: The indices of one access by a warp, each as an array by lane and by the first few registers.
Pattern = list[np.ndarray[Any, Any]]


def lay_out_shared(program: TileProgram) -> TileProgram:
    """Lay out each shared tile as its MMAs need, or else with the fewest bank conflicts.

    Needs `insert_conversions`, so that every access to shared memory is there to be costed.
    Guarantees that every shared tile has a layout. One that needs TMA gets one that TMA can move.

        shared a: float16[128, 64]    =>    shared a: float16[128, 64]  <rows, 128-byte swizzle>
    """
    draft, body = Draft.of(program), program.body
    described: dict[Buffer, list[SwizzleMode]] = {}
    fetched, copied, dense, by_tma = set(), set(), set(), set()
    needs_tma = contains(body, Mma) or any(loop.stages for loop in find(body, For))
    patterns: dict[Buffer, list[Pattern]] = defaultdict(list)
    owner = {inner: s for s in walk(body) if isinstance(s, Parallel) for inner in walk(s.body)}
    for stmt in walk(body):
        if isinstance(stmt, Mma):
            regions, places = (x.region for x in mma_operands(stmt)), placements_of(stmt.plan)
            for region, modes, place in zip(regions, stmt.swizzles, places, strict=True):
                if modes:
                    earlier = described.get(region.buffer, modes)
                    described[region.buffer] = [mode for mode in earlier if mode in modes]
                elif isinstance(place, InShared):
                    fetched.add(region.buffer)
            continue
        for access in (a for a in own_accesses(stmt) if a.buffer.scope == "shared"):
            if access.region.buffer.base or _needs_plain_addresses(stmt, access.atomic):
                dense.add(access.buffer)
            elif isinstance(stmt, WarpCopy):
                fetched.add(access.buffer)
            elif isinstance(stmt, Copy | Intrinsic) and not access.atomic:
                copied.add(access.buffer)
                is_plain = isinstance(stmt, Copy) and not (stmt.asynchronous or stmt.add)
                by_tma.update([access.buffer] if needs_tma or not is_plain else [])
            else:
                patterns[access.buffer].append(_pattern(draft, access.region, owner.get(stmt)))
    dense.update(access.buffer for access in accesses(*body) if access.region.buffer.base)
    runs = _runs_of_patches(draft)
    for tile in touched(*body):
        if tile.scope != "shared" or tile in draft.layouts:
            continue
        shape, bits = tile.whole().extents, packed_bits(tile.dtype)
        if tile in described:
            fitting = (m for m in described[tile] if runs[tile] * bits % (8 * m.width_bytes) == 0)
            layout = swizzled_tile(shape, bits, next(fitting, described[tile][0]))
        elif tile in dense:
            layout = Layout.dense(shape)
        elif tile in fetched:
            layout = list(_boxed(shape, bits, runs[tile]))[-1]
        else:
            options = list(_in_columns(shape) if tile in by_tma else ())
            options += _boxed(shape, bits, runs[tile])
            options += () if tile in copied else _scrambled(shape, bits)
            options += _skewed(shape, bits) if tile not in by_tma else ()
            layout = _least_conflicts(options, patterns[tile], bits)
        draft.layouts[tile] = layout
        draft.note("layout", f"{tile.name} {layout}", tile.span)
    return draft.finish(body)


def _runs_of_patches(draft: Draft) -> dict[Buffer, int]:
    """The elements that a row of each tile's swizzle should divide, or 0.

    A box of im2col TMA ends with a tap's channels, and is as wide as its swizzle. TMA takes a cycle
    for each row of a box, so at under 32 bytes a row, cp.async and the usual swizzle are faster.
    """
    runs: dict[Buffer, int] = defaultdict(int)
    for copy in find(draft.body, Copy):
        if copy.src.buffer.patches and draft.target.has_tma and draft.options.tma:
            tile, run = copy.dst.buffer, channel_run(copy.src, draft.facts)
            if run * packed_bits(tile.dtype) % (8 * SwizzleMode.B32.width_bytes) == 0:
                runs[tile] = gcd(runs[tile], run)
    return runs


def boxed_layout(
    draft: Draft, tile: Buffer, uses: Sequence[tuple[Region, Parallel | None]], *, tma: bool = True
) -> Layout:
    """Of the layouts that TMA can fill, the one in which these accesses conflict the least.

    Without `tma`, one that only cp.async can fill will do, if it has fewer conflicts.
    """
    shape, bits = tile.whole().extents, packed_bits(tile.dtype)
    options = [*_boxed(shape, bits), *(() if tma else _skewed(shape, bits))]
    return _least_conflicts(options, [_pattern(draft, *use) for use in uses], bits)


def _needs_plain_addresses(stmt: object, atomic: bool) -> bool:
    """Code that we do not see walks on from an address."""
    return isinstance(stmt, Intrinsic) and not atomic and stmt.name not in ("cp_async", "warp_copy")


def _boxed(shape: tuple[int, ...], bits: int, run: int = 0) -> Iterator[Layout]:
    """What TMA and 16-byte copies can fill. Rows of an odd number of 16 bytes need no swizzle."""
    yield Layout.dense(shape)
    width = run or shape[-1]
    mode = SwizzleMode.widest(width * bits // 8) if width * bits % 8 == 0 else None
    if len(shape) > 1 and shape[-2] >= 8 and mode not in (None, SwizzleMode.NONE):
        yield swizzled_tile(shape, bits, mode)


def _in_columns(shape: tuple[int, ...]) -> Iterator[Layout]:
    """Rows that are too long for a TMA box would each take boxes of their own."""
    if len(shape) == 2 and shape[0] > 1 and shape[1] > LONGEST_BOX and shape[1] % LONGEST_BOX == 0:
        box, row, column = Layout.dense((shape[1] // LONGEST_BOX, shape[0], LONGEST_BOX)).dims
        yield Layout([row, box + column])


def _scrambled(shape: tuple[int, ...], bits: int) -> Iterator[Layout]:
    """XOR the row number into the pieces of a line of banks, or else pad the rows."""
    if len(shape) < 2:
        return
    line = (_BANKS * _BANK_BITS // bits).bit_length() - 1
    row = (shape[-1] & -shape[-1]).bit_length() - 1
    dense = Layout.dense(shape)
    for piece_bits in (128, 256, 64, 32, 512):
        if piece_bits < bits:
            continue
        base = (piece_bits // bits).bit_length() - 1
        if row > base and (count := min(line, row) - base):
            yield Layout(dense.dims, swizzle=Swizzle(count, base, max(row, line) - base))
        if shape[-1] * bits >= 4 * piece_bits:
            padded = Layout.dense((*shape[:-1], shape[-1] + piece_bits // bits))
            yield Layout([*padded.dims[:-1], dense.dims[-1]])


def _skewed(shape: tuple[int, ...], bits: int) -> Iterator[Layout]:
    """For lanes that are many rows apart, as in a transposition. cp.async can fill these."""
    row_bits = shape[-1] * bits
    if len(shape) > 1 and row_bits >= _BANKS * _BANK_BITS and row_bits.bit_count() == 1:
        base, dense = (VECTOR_BITS // bits).bit_length() - 1, Layout.dense(shape)
        for rows in range(1, min(shape[-2].bit_length() - 1, 5)):
            shift = shape[-1].bit_length() - 1 + rows - base
            yield Layout(dense.dims, swizzle=Swizzle(3, base, shift))


def _pattern(draft: Draft, region: Region, loop: Parallel | None) -> Pattern:
    lanes = np.arange(WARP_THREADS)[:, None]
    values = {draft.kernel.thread: lanes}
    registers = np.arange(min(loop.layout.extent(REG), 64) if loop and loop.layout else 1)
    if loop and loop.layout:
        values |= dict(zip(loop.vars, loop.layout.element(lane=lanes, reg=registers), strict=True))
    return [evaluate(index, values, 0) + 0 * (lanes + registers) for index in region.starts]


def _least_conflicts(options: list[Layout], patterns: list[Pattern], bits: int) -> Layout:
    return min(options, key=lambda layout: sum(_cycles(layout, p, bits) for p in patterns))


def _cycles(layout: Layout, pattern: Pattern, bits: int) -> float:
    """Passes through the banks for each element of a thread, with a little for each instruction."""
    offsets = layout.locate(*pattern).get(OFFSET, 0) + 0 * pattern[0]
    offsets = offsets[:, np.unique(offsets[0], return_index=True)[1]]
    width = min(VECTOR_BITS // bits, offsets.shape[1] & -offsets.shape[1])
    while (offsets[:, :width] != offsets[:, :1] // width * width + np.arange(width)).any():
        width //= 2
    # Accesses wider than a bank are served a half or a quarter of the warp at a time.
    words = max(width * bits // _BANK_BITS, 1)
    passes = 0
    for phase in (offsets[:, 0] * bits // _BANK_BITS).reshape(words, -1):
        passes += np.bincount(np.unique(phase[:, None] + np.arange(words)) % _BANKS).max()
    return float(passes + 0.25) / width
