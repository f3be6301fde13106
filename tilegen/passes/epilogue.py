"""Stages a fragment's store to global memory through a shared tile.

An MMA leaves each thread a few bytes of each of many rows. Through shared memory they go out by
stmatrix and TMA, or in coalesced 16-byte pieces. A store that is too big for the memory that is
left goes in slices of columns, along with the element-wise work that leads up to it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from math import prod

from tvm import tirx

from tilegen.emitters.scalars import packed_bits
from tilegen.emitters.storage import VECTOR_BITS, global_run
from tilegen.hardware.descriptors import SwizzleMode
from tilegen.ir.effects import accesses, reads, touched, writes
from tilegen.ir.expr import (
    Expr,
    constant,
    dtype_of,
    loads_in,
    map_loads,
    same,
    separate,
    substitute,
    terms,
    variable,
    variables_in,
)
from tilegen.ir.nodes import Block, Buffer, Copy, Let, Parallel, Region, Stmt, Store, buffer_of
from tilegen.ir.walk import bound_by, map_blocks, map_operands, rewrite
from tilegen.layout.algebra import corner
from tilegen.layout.core import LANE, REG
from tilegen.layout.shared import swizzled_tile
from tilegen.passes.nodes import Producer, RingStep, Team, Transfer
from tilegen.passes.unit import Unit

#: Slices are whole rows of the widest swizzle.
_SLICE_BYTES = 128
#: Out of tensor memory, narrow slices keep the registers few and the stores flowing.
_MOST_TRANSFER_BYTES = 32 << 10


def stage_stores(unit: Unit, body: Block, room_bytes: int) -> Block:
    return _Stager(unit, body, room_bytes).block(body)


class _Stager:
    def __init__(self, unit: Unit, body: Block, room_bytes: int) -> None:
        self._unit, self._room = unit, room_bytes
        self._uses, self._read = Counter(a.buffer for a in accesses(*body)), reads(*body)

    def block(self, block: Block) -> Block:
        result: list[Stmt] = []
        for stmt in block:
            if isinstance(stmt, Parallel):
                self._stage(result, stmt)
            else:
                result.append(
                    stmt if isinstance(stmt, Team | Producer) else map_blocks(stmt, self.block)
                )
        return tuple(result)

    def _destination(self, loop: Parallel) -> tuple[Region, list[int]] | None:
        """The box that the loop fills, and the loop's dimensions in the box's order."""
        *names, store = loop.body or (None,)
        if not isinstance(store, Store) or store.buffer.scope != "global" or len(loop.vars) != 2:
            return None
        if not all(isinstance(name, Let) for name in names) or store.buffer in self._read:
            return None
        starts, extents, order = [], [], []
        for index in store.indices:
            moving, start = separate(index, loop.vars) or (index, index)
            steps = [
                (f, t.value if isinstance(t, tirx.Cast) else t)
                for f, t in terms(moving)
                if constant(t) != 0
            ]
            if (
                loads_in(index)
                or len(steps) > 1
                or (steps and (steps[0][0] != 1 or steps[0][1] not in set(loop.vars)))
            ):
                return None
            order += [[var.same_as(step) for var in loop.vars].index(True) for _, step in steps]
            starts.append(start)
            extents.append(loop.extents[order[-1]] if steps else 1)
        inner = {var for name in names for var in bound_by(name)} | set(loop.vars)
        if (
            sorted(order) != [0, 1]
            or extents[-1] == 1
            or any(variables_in(s) & inner for s in starts)
        ):
            return None
        return Region(store.buffer, tuple(starts), tuple(extents)), order

    def _is_scattered(self, loop: Parallel, region: Region, dim: int) -> bool:
        """Whether staging would turn narrow or strided stores into wide and coalesced ones."""
        assert loop.layout
        bits, digits = packed_bits(region.buffer.dtype), loop.layout.dims[dim]
        width = VECTOR_BITS // bits
        aligned = global_run(region.buffer, self._unit.facts) == (len(region.extents) - 1, width)
        aligned &= (
            self._unit.facts.divides(width, region.starts[-1]) and region.extents[-1] % width == 0
        )
        wide = digits[-1].axis == REG and digits[-1].extent >= width
        large = prod(loop.extents) >= 2 * width * self._unit.block.count and min(loop.extents) >= 8
        return aligned and large and not (wide and any(digit.axis == LANE for digit in digits))

    def _stage(self, result: list[Stmt], loop: Parallel) -> None:
        found = self._destination(loop)
        if not found or not self._is_scattered(loop, found[0], found[1][-1]):
            result.append(loop)
            return
        region, order = found
        leading = self._leading(result, loop) if order == [0, 1] else []
        room = min(self._room, _MOST_TRANSFER_BYTES) if leading else self._room
        width = self._slice_width(loop, region, order[-1], room) or self._slice_width(
            loop, region, order[-1], self._room
        )
        if not width:
            result.append(loop)
            return
        count, bits = region.extents[-1] // width, packed_bits(region.buffer.dtype)
        leading = leading if count > 1 else []
        del result[len(result) - len(leading) :]
        shape = region.shape[0], width
        tile = self._unit.keep(
            Buffer(f"{region.buffer.name}_staged", shape, region.buffer.dtype, "shared", loop.span)
        )
        self._unit.layouts[tile] = swizzled_tile(shape, bits, SwizzleMode.widest(width * bits // 8))
        slices = f", in {count} slices" if count > 1 else ""
        self._unit.note(
            "schedule", f"the store to {region.buffer.name} is staged{slices}", loop.span
        )
        for number in range(count):
            first = number * width
            parts = self._slices(leading, width)
            for stmt in leading:
                if not isinstance(stmt, RingStep):
                    result.append(self._sliced(stmt, 1, first, width, parts))
                elif number == count - 1:
                    result.append(stmt)
            part = self._sliced(loop, order[-1], first, width, parts)
            *names, store = part.body
            store = replace(store, buffer=tile, indices=tuple(part.vars[dim] for dim in order))
            result.append(replace(part, body=(*names, store)))
            starts = (*region.starts[:-1], region.starts[-1] + first)
            result.append(
                Copy(
                    tile.whole(),
                    Region(region.buffer, starts, (*region.extents[:-1], width)),
                    span=loop.span,
                )
            )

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
        """The statements from a load of tensor memory on, if only `loop` needs what they make."""
        for start in reversed(range(len(before))):
            stmt, run = before[start], before[start:]
            if isinstance(stmt, Transfer) and stmt.load and stmt.tile.extents == loop.extents:
                made = {b for b in writes(*run) if b.scope == "fragment"}
                inside = Counter(a.buffer for a in accesses(*run, loop))
                plain = all(
                    same(list(a.region.starts), list(s.vars))
                    and self._unit.layouts[a.buffer] == s.layout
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
            if not element_wise and not (isinstance(stmt, RingStep) and stmt.step == "release"):
                break
        return []

    def _slices(self, leading: list[Stmt], width: int) -> dict[Buffer, Buffer]:
        parts = {}
        for buffer in (
            b for b in touched(*leading) if b in writes(*leading) and b.scope == "fragment"
        ):
            shape = int(buffer.shape[0]), width
            parts[buffer] = self._unit.like(buffer, shape=shape)
            self._unit.layouts[parts[buffer]] = corner(self._unit.layouts[buffer], shape)
        return parts

    def _sliced(
        self, stmt: Stmt, dim: int, first: int, width: int, parts: dict[Buffer, Buffer]
    ) -> Stmt:
        """The statement for `width` columns from `first` on. `parts` hold only those columns."""
        if isinstance(stmt, Transfer):
            (row, column), rows = stmt.tile.starts, stmt.tile.extents[0]
            tile = Region(stmt.tile.buffer, (row, column + first), (rows, width))
            return replace(stmt, tile=tile, fragment=parts[stmt.fragment])
        assert isinstance(stmt, Parallel) and stmt.layout
        var, extents = (
            stmt.vars[dim],
            tuple(width if d == dim else n for d, n in enumerate(stmt.extents)),
        )
        column = variable(var.name, dtype_of(var))
        self._unit.facts.count(column, width)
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
