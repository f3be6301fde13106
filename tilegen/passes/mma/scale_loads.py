"""Brings block scales from a tensor by TMA, whatever their order there.

Scales that are in the tensor cores' chunks already land where `tcgen05.cp` reads them. Any others
land as the box that holds them, for threads to reorder. One trip's share of a row is only 4 to 16
bytes, so such a box has the scales of several trips, and is loaded in the first of them.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from tilegen.emitters.copy.protocol import Completion
from tilegen.emitters.storage import VECTOR_BITS, global_run
from tilegen.errors import Span
from tilegen.hardware.descriptors import SwizzleMode
from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.machine import SECTOR_BYTES
from tilegen.ir.effects import element
from tilegen.ir.evaluate import evaluate
from tilegen.ir.expr import (
    Expr,
    Load,
    Var,
    const,
    constant,
    dtype_of,
    loads_in,
    map_loads,
    same,
    substitute,
    terms,
)
from tilegen.ir.nodes import Buffer, Copy, For, Let, Parallel, Region, buffer_of
from tilegen.layout.core import OFFSET, Layout
from tilegen.layout.shared import CHUNK_ROWS, CHUNK_SCALES, scale_chunks, swizzled_tile
from tilegen.passes.analysis.occupancy import may_add_role
from tilegen.passes.analysis.periods import period_of
from tilegen.passes.analysis.tma import copy_plan
from tilegen.passes.analysis.windows import Window, window_of
from tilegen.passes.program import SLOW, Draft

#: The longest side of a TMA box.
_ROW_BYTES = 256


class Fill(NamedTuple):
    """The scales of one operand, as a function of their row and column."""

    name: str
    steps: tuple[Var, Var]
    shape: tuple[int, int]
    #: In whole chunks.
    padded_shape: tuple[int, int]
    value: Expr
    span: Span | None
    #: The names that the value uses for what it reads from tables.
    lets: tuple[Let, ...] = ()


class ScaleLoads:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._has_producer = draft, may_add_role(draft, draft.body)

    def in_chunks(self, fill: Fill) -> tuple[Copy, Region] | None:
        """If a box of a tensor is these scales in chunks: its load, and the tile as scales."""
        is_plain = isinstance(fill.value, Load) and fill.shape == fill.padded_shape
        if not is_plain or not (window := self._window(fill, self._by_chunks(fill))):
            return None
        place = dict(zip(fill.steps, np.indices(fill.shape), strict=True))
        indices = [evaluate(offset, place) for offset in window.offsets]
        offsets = Layout.dense(window.box.extents).locate(*indices)[OFFSET]
        orders = (o for o in _chunk_orders(*fill.shape) if (o.table()[OFFSET] == offsets).all())
        if not (order := next(orders, None)):
            return None
        box = self._with_long_rows(window.box)
        if not (copy := self._copy(box, Layout.dense(box.shape), fill, "bulk")):
            return None
        tile = copy.dst.buffer
        scales = self._draft.keep(Buffer(fill.name, fill.shape, tile.dtype, "shared", base=tile))
        self._draft.layouts[scales] = order
        return copy, scales.whole()

    def through_boxes(self, fill: Fill, loop: For) -> tuple[list[Copy], Expr]:
        """The loads of the boxes that the scales are made from, and their value out of those."""
        copies: list[Copy] = []
        swaps: list[tuple[Expr, Expr]] = []
        for load in loads_in(fill.value) if self._draft.options.extra_tiles else ():
            if any(same(load, old) for old, _ in swaps) or not (window := self._window(fill, load)):
                continue
            window, lasts = self._widened(window, loop)
            # cp.async is worth a tile only if that saves it from wasting sectors.
            ways: list[Completion] = ["bulk", "group"] if lasts else ["bulk"]
            if copy := self._copy(window.box, _box_layout(window.box), fill, *ways):
                copies.append(copy)
                swaps.append((load, copy.dst.buffer.load(window.place)))
            elif lasts:
                why = "its rows are not known to be multiples of 4 bytes apart"
                text = f"{window.box.buffer.name} is read a few bytes at a time, since {why}"
                self._draft.note(SLOW, text, fill.span)
        return copies, map_loads(
            fill.value, lambda load: next((new for old, new in swaps if same(old, load)), load)
        )

    def _by_chunks(self, fill: Fill) -> Expr:
        """The same load. If its last index runs over many chunks, a view gives those their own."""
        load, facts = fill.value, self._draft.facts
        tensor, (*outer, rest) = buffer_of(load), load.indices
        size, (row, _) = constant(tensor.shape[-1]), fill.steps
        if not size or tensor.scope != "global" or tensor.strides is not None:
            return load
        down = facts.value(substitute(rest, {row: row + CHUNK_ROWS}) - rest) or 0
        shape, zero = list(tensor.shape[:-1]), const(0, dtype_of(rest))
        for step in (down, CHUNK_ROWS * CHUNK_SCALES):
            if not 0 < step < size or size % step:
                continue
            low = sum((term * factor for factor, term in terms(rest) if factor % step), zero)
            high = sum((term * (n // step) for n, term in terms(rest) if not n % step), zero)
            if all(facts.within(low, step)):
                outer, shape, rest, size = [*outer, high], [*shape, size // step], low, step
        if size == constant(tensor.shape[-1]):
            return load
        view = replace(tensor, shape=(*shape, size), base=tensor.root)
        return self._draft.keep(view).load([*outer, rest])

    def _window(self, fill: Fill, load: Expr) -> Window | None:
        tensor, draft = buffer_of(load), self._draft
        # An address that the kernel computes may be null where the author would not read it.
        is_plain = tensor.scope == "global" and tensor.root.address is None
        if not (self._has_producer and is_plain) or tensor.root in draft.written:
            return None
        loop = Parallel(fill.steps, fill.shape, fill.lets)
        window = window_of(element(tensor, load.indices), loop, draft.facts)
        return window if window and window.box.shape else None

    def _widened(self, window: Window, loop: For) -> tuple[Window, bool]:
        """With rows of whole sectors, if it then lasts for several trips; else as TMA needs."""
        tensor, facts = window.box.buffer, self._draft.facts
        dim, bits = global_run(tensor, facts)[0], packed_bits(tensor.dtype)
        wide = window.aligned(dim, 8 * SECTOR_BYTES // bits, facts)
        if window.box.extents[dim] * bits < 8 * SECTOR_BYTES and period_of(wide.box, loop, facts):
            return wide, True
        return window.aligned(dim, VECTOR_BITS // bits, facts), False

    def _with_long_rows(self, box: Region) -> Region:
        """The same bytes. The last dimensions of a chunk are too short for TMA, so they merge."""
        tensor, kept = box.buffer, len(box.extents)
        while kept and self._spans(box, kept - 1):
            kept -= 1
        rows, odd = divmod(prod(box.extents[kept:]), _ROW_BYTES)
        if odd or tensor.strides is not None:
            return box
        view = replace(tensor, shape=(*tensor.shape[:kept], rows, _ROW_BYTES), base=tensor.root)
        starts = *box.starts[:kept], const(0), const(0)
        return Region(self._draft.keep(view), starts, (*box.extents[:kept], rows, _ROW_BYTES))

    def _spans(self, box: Region, dim: int) -> bool:
        whole = constant(box.buffer.shape[dim]) == box.extents[dim]
        return whole and self._draft.facts.value(box.starts[dim]) == 0

    def _copy(self, box: Region, layout: Layout, fill: Fill, *ways: Completion) -> Copy | None:
        draft, tensor = self._draft, box.buffer
        tile = Buffer(f"{tensor.name}_box", box.shape, tensor.dtype, "shared", fill.span)
        draft.layouts[tile] = layout
        if not copy_plan(draft, box, tile.whole(), *ways)[0]:
            del draft.layouts[tile]
            return None
        return Copy(box, draft.keep(tile).whole(), span=fill.span)


def _chunk_orders(rows: int, count: int) -> list[Layout]:
    """Chunks that follow one another along the scales, and those that do along the rows."""
    one = scale_chunks(CHUNK_ROWS, CHUNK_SCALES)
    down = one.tile(OFFSET, (rows // CHUNK_ROWS, 1))
    return [scale_chunks(rows, count), down.tile(OFFSET, (1, count // CHUNK_SCALES))]


def _box_layout(box: Region) -> Layout:
    """Threads read a few bytes of each of many rows, which a swizzle spreads over the banks."""
    shape, bits = box.shape, packed_bits(box.buffer.dtype)
    mode = SwizzleMode.widest(shape[-1] * bits // 8)
    is_tall = len(shape) > 1 and shape[-2] % 32 == 0
    return swizzled_tile(shape, bits, mode) if is_tall else Layout.dense(shape)
