"""Cuts the way from an accumulator to a tensor into slices of columns.

A slice needs less shared memory to be staged in. One that takes along its load from tensor memory
also needs fewer registers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from tilegen.emitters.copy.tmem import register_layout
from tilegen.hardware.targets import Threads
from tilegen.ir.effects import access_counts, accesses, own_accesses, replaces, touched, writes
from tilegen.ir.expr import Expr, dtype_of, map_loads, same, substitute, variable, variables_in
from tilegen.ir.nodes import Block, Buffer, Parallel, Region, Stmt, Store, buffer_of
from tilegen.ir.walk import blocks, map_operands, rewrite
from tilegen.layout.algebra import corner
from tilegen.layout.core import REG, TMEM_COLUMN, Layout
from tilegen.passes.analysis.statements import is_step
from tilegen.passes.layout.propagation import is_local
from tilegen.passes.nodes import RingStep, Transfer
from tilegen.passes.program import Draft


@dataclass(frozen=True)
class Chain:
    """A loop that writes a tensor, and the statements just before it that work for it alone."""

    draft: Draft
    threads: Threads
    #: Loads from tensor memory, element-wise loops and steps of rings; or nothing.
    leading: Block
    loop: Parallel
    #: The loop's dimension that runs along the tensor's rows.
    dim: int

    @property
    def columns(self) -> int:
        return self.loop.extents[self.dim]

    @property
    def _made(self) -> list[Buffer]:
        written = writes(*self.leading)
        return [b for b in touched(*self.leading) if b in written and b.scope == "fragment"]

    def widths(self, step: int) -> Iterator[int]:
        """All the columns, and then the multiples of `step` that slices may have, widest first."""
        yield self.columns
        for width in range((self.columns - 1) // step * step, 0, -step):
            if self.columns % width == 0 and self._layout(width):
                yield width

    def registers(self, width: int) -> int:
        """What a thread holds of one slice of a float32 tile."""
        assert self.loop.layout
        return self.loop.layout.extent(REG) * width // self.columns

    def _extents(self, width: int) -> tuple[int, ...]:
        return tuple(width if d == self.dim else n for d, n in enumerate(self.loop.extents))

    def _layout(self, width: int) -> Layout | None:
        """That of a slice, if every thread has as much to do in each."""
        whole = self.loop.layout
        assert whole
        if whole.padded_shape[self.dim] != self.columns:
            return None
        top = whole.dims[self.dim][0]
        if top.axis == REG and top.extent % (self.columns // width) == 0:
            return corner(whole, self._extents(width))
        return self._layout_from_tensor_memory(width)

    def _layout_from_tensor_memory(self, width: int) -> Layout | None:
        """Warpgroups that divide a tile's columns can divide those of each slice instead."""
        layouts, extents = self.draft.layouts, self._extents(width)
        tiles = [stmt.tile.buffer for stmt in self.leading if isinstance(stmt, Transfer)]
        if any([digit.axis for digit in layouts[t].dims[1]] != [TMEM_COLUMN] for t in tiles):
            return None
        warps = self.threads.warps
        found = {register_layout(corner(layouts[t], extents), t.dtype, warps) for t in tiles}
        if len(found) != 1 or (layout := found.pop()).replicas or layout.padded_shape != extents:
            return None
        for loop in (s for s in (*self.leading, self.loop) if isinstance(s, Parallel)):
            narrow = replace(loop, extents=extents)
            for access in accesses(loop):
                if access.buffer.scope == "fragment" and access.buffer not in self._made:
                    moves = any(loop.vars[1] in variables_in(i) for i in access.region.starts)
                    if moves or not is_local(narrow, layout, access, layouts[access.buffer], {}):
                        return None
        return layout

    def slices(self, width: int, *tiles: Buffer) -> Iterator[tuple[int, list[Stmt], Parallel]]:
        """For each slice its first column, its share of the leading statements, and its loop.

        `tiles` are read at the loops' own indices, and hold one slice at a time.
        """
        if width == self.columns:
            yield 0, list(self.leading), self.loop
            return
        layout = self._layout(width)
        assert layout
        for first in range(0, self.columns, width):
            parts = {whole: self.draft.like(whole, shape=layout.shape) for whole in self._made}
            self.draft.layouts.update(dict.fromkeys(parts.values(), layout))
            parts |= {tile: tile for tile in tiles}
            leading: list[Stmt] = []
            for stmt in self.leading:
                if isinstance(stmt, Transfer):
                    (row, column), tile = stmt.tile.starts, stmt.tile.buffer
                    source = Region(tile, (row, column + first), layout.shape)
                    leading.append(replace(stmt, tile=source, fragment=parts[stmt.fragment]))
                elif isinstance(stmt, Parallel):
                    leading.append(self._sliced(stmt, first, layout, parts))
                elif first == (0 if is_step(stmt, "wait") else self.columns - width):
                    leading.append(stmt)
            yield first, leading, self._sliced(self.loop, first, layout, parts)

    def _sliced(
        self, stmt: Parallel, first: int, layout: Layout, parts: dict[Buffer, Buffer]
    ) -> Parallel:
        """The loop over the columns from `first` on. `parts` hold only those columns."""
        var = stmt.vars[self.dim]
        column = variable(var.name, dtype_of(var))
        self.draft.facts.count(column, layout.shape[self.dim])
        steps = tuple(column if d == self.dim else v for d, v in enumerate(stmt.vars))
        values = {var: column + first}

        def narrow(load: Expr) -> Expr:
            return parts[buffer_of(load)].load(steps) if buffer_of(load) in parts else load

        def change(inner: Stmt) -> list[Stmt]:
            inner = map_operands(inner, lambda e: substitute(map_loads(e, narrow), values))
            if isinstance(inner, Store) and inner.buffer in parts:
                inner = replace(inner, buffer=parts[inner.buffer], indices=steps)
            return [inner]

        body = rewrite(stmt.body, change)
        return replace(stmt, vars=steps, extents=layout.shape, body=body, layout=layout)


def uses_of_values(body: Block, block: Block) -> Counter[Buffer]:
    """Counts the accesses in `body` that may see the values which buffers have in `block`.

    A buffer that every block overwrites before it uses it, as the pieces of a split loop do,
    carries nothing from one block to another.
    """
    carried, here = set(_carried(body)), access_counts(*block)
    return Counter({b: n if b in carried else here[b] for b, n in access_counts(*body).items()})


def _carried(block: Block) -> Iterator[Buffer]:
    fresh: set[Buffer] = set()
    for stmt in block:
        if isinstance(stmt, Parallel) or not blocks(stmt):
            fresh |= replaces(stmt)
            yield from touched(stmt).keys() - fresh
        else:
            yield from (access.buffer for access in own_accesses(stmt))
            yield from fresh.intersection(touched(stmt))
            for inner in blocks(stmt):
                yield from _carried(inner)


def leading_up_to(draft: Draft, before: list[Stmt], loop: Parallel, uses: Counter[Buffer]) -> Block:
    """The longest end of `before` that starts with a load from tensor memory, and whose work only
    `loop` needs, element for element. `uses` is from `uses_of_values`."""
    found: Block = ()
    for start in reversed(range(len(before))):
        stmt, run = before[start], tuple(before[start:])
        if isinstance(stmt, Transfer) and stmt.load and stmt.tile.extents == loop.extents:
            found = run if _is_private(draft, run, loop, uses) else found
        elif isinstance(stmt, Parallel):
            held = all(b.scope == "fragment" and b.shape == loop.extents for b in writes(stmt))
            if not held or stmt.layout != loop.layout:
                break
        elif not (is_step(stmt, "release") or is_step(stmt, "wait")):
            break
    return found


def _is_private(draft: Draft, run: Block, loop: Parallel, uses: Counter[Buffer]) -> bool:
    made, inside = {b for b in writes(*run) if b.scope == "fragment"}, access_counts(*run, loop)
    plain = all(
        same(list(access.region.starts), list(stmt.vars))
        for stmt in (*run, loop)
        if isinstance(stmt, Parallel)
        for access in accesses(stmt)
        if access.buffer in made
    )
    # Slicing moves a release after every wait, though the wait may depend on it.
    steps = [stmt.step for stmt in run if isinstance(stmt, RingStep)]
    in_order = ("release", "wait") not in pairwise(steps)
    alone = all(inside[b] == uses[b] and draft.layouts[b] == loop.layout for b in made)
    return plain and in_order and alone
