"""The epilogue's staging: a fragment goes to global memory through a shared tile.

An MMA leaves each thread a few bytes of each of many rows. Through shared memory they go out by
stmatrix and TMA, or in coalesced 16-byte pieces.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from tilegen.emitters.storage import VECTOR_BITS, global_run
from tilegen.hardware.descriptors import SwizzleMode
from tilegen.hardware.dtypes import packed_bits
from tilegen.ir.effects import access_counts, accesses, reads, touched, writes
from tilegen.ir.expr import (
    Expr,
    cast,
    constant,
    dtype_of,
    loads_in,
    map_loads,
    same,
    separate,
    substitute,
    variable,
    variables_in,
)
from tilegen.ir.nodes import Block, Buffer, Copy, Let, Parallel, Region, Stmt, Store, buffer_of
from tilegen.ir.walk import bound_by, map_blocks, map_operands, rewrite, walk
from tilegen.layout.algebra import corner
from tilegen.layout.core import LANE, REG
from tilegen.layout.shared import swizzled_tile
from tilegen.passes.analysis.statements import is_step
from tilegen.passes.nodes import Producer, ThreadGroup, Transfer
from tilegen.passes.program import Draft, TileProgram

#: Slices are whole rows of the widest swizzle.
_SLICE_BYTES = 128
#: Out of tensor memory, narrow slices keep the registers few and the stores flowing.
_MOST_TRANSFER_BYTES = 32 << 10


def stage_stores(program: TileProgram) -> TileProgram:
    """Stage each store that would be narrow or strided, in slices of columns if room is short.

    A slice takes along its load from tensor memory, and the element-wise work that leads up to it.

    Needs `plan_residency`, for the shared memory that is to spare.
    Guarantees that staging costs no resident block.

        parallel i, j < (128, 128)          parallel i, j < (128, 128)
          C[row + i, j] = c[i, j]     =>      C_staged[i, j] = c[i, j]
                                            copy C_staged -> C[row :+ 128, 0 :+ 128]
    """
    if program.options.staged_stores is False:
        return program
    assert program.grid
    draft = Draft.of(program)
    return draft.finish(_Stager(draft, program.body, program.grid.spare_bytes).block(program.body))


def _destination(loop: Parallel) -> tuple[Region, list[int]] | None:
    """The box of a tensor that a loop of one store fills, and its dimensions in the loop."""
    *names, store = loop.body or (None,)
    if not isinstance(store, Store) or store.buffer.scope != "global" or len(loop.vars) != 2:
        return None
    if not all(isinstance(name, Let) for name in names):
        return None
    inner = {var for stmt in walk([loop]) for var in bound_by(stmt)}
    starts, extents, order = [], [], []
    for index in store.indices:
        moving, start = separate(index, loop.vars) or (index, index)
        dims = [d for d, var in enumerate(loop.vars) if same(moving, cast(var, dtype_of(moving)))]
        if loads_in(start) or variables_in(start) & inner or not (dims or constant(moving) == 0):
            return None
        order += dims
        starts.append(start)
        extents.append(loop.extents[dims[0]] if dims else 1)
    fills_rows = sorted(order) == [0, 1] and extents[-1] > 1
    return (Region(store.buffer, tuple(starts), tuple(extents)), order) if fills_rows else None


class _Stager:
    def __init__(self, draft: Draft, body: Block, room_bytes: int) -> None:
        self._draft, self._room = draft, room_bytes
        self._uses, self._read = access_counts(*body), reads(*body)

    def block(self, block: Block) -> Block:
        result: list[Stmt] = []
        for stmt in block:
            if isinstance(stmt, Parallel):
                self._stage(result, stmt)
            else:
                result.append(
                    stmt
                    if isinstance(stmt, ThreadGroup | Producer)
                    else map_blocks(stmt, self.block)
                )
        return tuple(result)

    def _is_scattered(self, loop: Parallel, region: Region, dim: int) -> bool:
        """Whether staging would turn narrow or strided stores into wide and coalesced ones."""
        assert loop.layout
        bits, digits = packed_bits(region.buffer.dtype), loop.layout.dims[dim]
        width = VECTOR_BITS // bits
        aligned = global_run(region.buffer, self._draft.facts) == (len(region.extents) - 1, width)
        aligned &= (
            self._draft.facts.divides(width, region.starts[-1]) and region.extents[-1] % width == 0
        )
        wide = digits[-1].axis == REG and digits[-1].extent >= width
        large = prod(loop.extents) >= 2 * width * self._draft.block.count and min(loop.extents) >= 8
        return aligned and large and not (wide and any(digit.axis == LANE for digit in digits))

    def _stage(self, result: list[Stmt], loop: Parallel) -> None:
        """Append `loop` to `result`, from whose end it may take statements to slice."""
        region, order = _destination(loop) or (None, [])
        if (
            not region
            or region.buffer in self._read
            or not self._is_scattered(loop, region, order[-1])
        ):
            result.append(loop)
            return
        leading = self._leading(result, loop) if order == [0, 1] else []
        rooms = [min(self._room, _MOST_TRANSFER_BYTES)] * bool(leading) + [self._room]
        widths = (self._slice_width(loop, region, order[-1], room) for room in rooms)
        if not (width := next(filter(None, widths), 0)):
            result.append(loop)
            return
        leading = leading if width < region.extents[-1] else []
        result[len(result) - len(leading) :] = self._in_slices(leading, loop, region, order, width)

    def _in_slices(
        self, leading: list[Stmt], loop: Parallel, region: Region, order: list[int], width: int
    ) -> Iterator[Stmt]:
        draft, tensor, columns = self._draft, region.buffer, region.extents[-1]
        shape, bits = (region.shape[0], width), packed_bits(tensor.dtype)
        tile = draft.keep(Buffer(f"{tensor.name}_staged", shape, tensor.dtype, "shared", loop.span))
        mode = SwizzleMode.widest(width * bits // 8)
        # Four lanes write 32 bytes of a row of 4-byte values, which only 32-byte atoms spread over
        # all the banks. TMA stores keep the 16-byte atoms that Hopper can read.
        if mode is SwizzleMode.B128 and bits == 32 and order == [0, 1] and not draft.target.has_tma:
            mode = SwizzleMode.B128_ATOM32
        draft.layouts[tile] = swizzled_tile(shape, bits, mode)
        slices = f", in {columns // width} slices" if width < columns else ""
        draft.note("schedule", f"the store to {tensor.name} is staged{slices}", loop.span)
        for first in range(0, columns, width):
            parts = self._slices(leading, width)
            for stmt in leading:
                if isinstance(stmt, Transfer):
                    (row, column), rows = stmt.tile.starts, stmt.tile.extents[0]
                    source = Region(stmt.tile.buffer, (row, column + first), (rows, width))
                    yield replace(stmt, tile=source, fragment=parts[stmt.fragment])
                elif isinstance(stmt, Parallel):
                    yield self._sliced(stmt, 1, first, width, parts)
                elif first + width == columns:
                    yield stmt
            part = self._sliced(loop, order[-1], first, width, parts)
            *names, store = part.body
            assert isinstance(store, Store)
            place = tuple(part.vars[dim] for dim in order)
            yield replace(part, body=(*names, replace(store, buffer=tile, indices=place)))
            starts = *region.starts[:-1], region.starts[-1] + first
            box = Region(tensor, starts, (*region.extents[:-1], width))
            yield Copy(tile.whole(), box, span=loop.span)

    def _slice_width(self, loop: Parallel, region: Region, dim: int, room: int) -> int:
        """The most columns that fit, of which every thread holds as many as of any others."""
        assert loop.layout
        (rows, columns), bits = region.shape, packed_bits(region.buffer.dtype)
        top = loop.layout.dims[dim][0]
        plain = top.axis == REG and loop.layout.padded_shape[dim] == columns
        for count in range(1, top.extent + 1 if plain else 2):
            row_bytes = columns // count * bits // 8
            whole = count == 1 or (top.extent % count == 0 and row_bytes % _SLICE_BYTES == 0)
            if whole and -(-rows // 8) * 8 * row_bytes <= room:
                return columns // count
        return 0

    def _leading(self, before: list[Stmt], loop: Parallel) -> list[Stmt]:
        """A load of tensor memory and the statements after it, if only `loop` needs their work."""
        for start in reversed(range(len(before))):
            stmt, run = before[start], before[start:]
            if isinstance(stmt, Transfer) and stmt.load and stmt.tile.extents == loop.extents:
                made = {b for b in writes(*run) if b.scope == "fragment"}
                inside = access_counts(*run, loop)
                plain = all(
                    same(list(a.region.starts), list(s.vars))
                    and self._draft.layouts[a.buffer] == s.layout
                    for s in (*run, loop)
                    if isinstance(s, Parallel)
                    for a in accesses(s)
                    if a.buffer in made
                )
                return run if plain and all(inside[b] == self._uses[b] for b in made) else []
            element_wise = isinstance(stmt, Parallel) and stmt.layout == loop.layout
            element_wise = element_wise and all(
                b.scope == "fragment" and b.shape == loop.extents for b in writes(stmt)
            )
            if not element_wise and not (is_step(stmt, "release")):
                break
        return []

    def _slices(self, leading: list[Stmt], width: int) -> dict[Buffer, Buffer]:
        parts = {}
        for buffer in (
            b for b in touched(*leading) if b in writes(*leading) and b.scope == "fragment"
        ):
            shape = int(buffer.shape[0]), width
            parts[buffer] = self._draft.like(buffer, shape=shape)
            self._draft.layouts[parts[buffer]] = corner(self._draft.layouts[buffer], shape)
        return parts

    def _sliced(
        self, stmt: Parallel, dim: int, first: int, width: int, parts: dict[Buffer, Buffer]
    ) -> Parallel:
        """The loop over `width` columns from `first` on. `parts` hold only those columns."""
        assert stmt.layout
        var, extents = (
            stmt.vars[dim],
            tuple(width if d == dim else n for d, n in enumerate(stmt.extents)),
        )
        column = variable(var.name, dtype_of(var))
        self._draft.facts.count(column, width)
        steps = tuple(column if d == dim else v for d, v in enumerate(stmt.vars))

        def narrow(load: Expr) -> Expr:
            return parts[buffer_of(load)].load(steps) if buffer_of(load) in parts else load

        def change(inner: Stmt) -> list[Stmt]:
            inner = map_operands(
                inner, lambda e: substitute(map_loads(e, narrow), {var: column + first})
            )
            if isinstance(inner, Store) and inner.buffer in parts:
                inner = replace(inner, buffer=parts[inner.buffer], indices=steps)
            return [inner]

        body = rewrite(stmt.body, change)
        return replace(
            stmt, vars=steps, extents=extents, body=body, layout=corner(stmt.layout, extents)
        )
