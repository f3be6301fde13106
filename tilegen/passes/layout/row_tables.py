"""Reads a table once for each of a thread's rows, where a loop would read it for each element."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilegen.ir.effects import touched
from tilegen.ir.expr import (
    SIGNED,
    Expr,
    Var,
    cast,
    divisors_in,
    dtype_of,
    loads_in,
    map_loads,
    same,
    size_of,
    substitute,
    variables_in,
)
from tilegen.ir.nodes import Block, Buffer, If, Intrinsic, Let, Parallel, Stmt, buffer_of
from tilegen.ir.walk import blocks, bound_by, contains, map_blocks, map_operands, walk
from tilegen.layout.core import REG
from tilegen.passes.analysis.contents import reads_only_constants
from tilegen.passes.nodes import Transfer, fill
from tilegen.passes.program import Draft, TileProgram

#: A thread holds so many entries of a table at most, and uses each so many times at least.
_MOST_ENTRIES, _FEWEST_USES = 8, 16
#: Spelling names out could grow an expression exponentially.
_MOST_NODES = 128


def read_row_tables_once(program: TileProgram) -> TileProgram:
    """Read a row's index, and whatever that picks, into a fragment before the loop that uses it.

    Needs `stage_side_loads`, which has a better way for a pipelined loop.
    Guarantees that only tensors that never change are read, and with no new division by zero.

        parallel i, j                               parallel i: w[i] = Weight[Index[i]]
          c[i, j] *= Weight[Index[i]]       =>      parallel i, j: c[i, j] *= w[i]
    """
    draft = Draft.of(program)

    def visit(block: Block) -> list[Stmt]:
        result, start = list[Stmt](), 0
        for stmt in block:
            if not isinstance(stmt, Parallel):
                stmt = map_blocks(stmt, visit)
            elif len(stmt.vars) > 1 and any(b.scope == "fragment" for b in touched(stmt)):
                reads, stmt = _Loop(draft, stmt).split()
                result[start:start] = reads
            result.append(stmt)
            # An epilogue that starts in tensor memory stays in one piece, to be sliced.
            start = start if isinstance(stmt, Parallel | Transfer) else len(result)
        return result

    return draft.finish(visit(program.body))


class _Loop:
    def __init__(self, draft: Draft, loop: Parallel) -> None:
        self._draft, self._loop = draft, loop
        self._inner = {var for stmt in walk(loop.body) for var in bound_by(stmt)}
        #: Each entry with its names spelled out, what stands for it, and the loop that reads it.
        self._held: list[tuple[Expr, Expr, Parallel]] = []

    def split(self) -> tuple[list[Parallel], Parallel]:
        """The loops that read the tables, and what is left."""
        body = tuple(self._block(self._loop.body, {}))
        # Where an index only picks a store's row, `copies.scatter` reads it once.
        picks = any(loads_in(index) for entry, *_ in self._held for index in entry.indices)
        if not (self._held and (picks or contains(body, Intrinsic))):
            return [], self._loop
        return [read for *_, read in self._held], replace(self._loop, body=body)

    def _block(self, block: Block, names: dict[Var, Expr]) -> Iterator[Stmt]:
        names = dict(names)

        def entry(load: Expr) -> Expr:
            return self._entry(load, self._spelled(substitute(load, names)))

        for stmt in block:
            if (
                isinstance(stmt, Let)
                and size_of(value := substitute(stmt.value, names)) < _MOST_NODES
            ):
                names[stmt.var] = value
            if isinstance(stmt, If) or not blocks(stmt):
                stmt = map_operands(stmt, lambda expr: map_loads(expr, entry))
                stmt = map_blocks(stmt, lambda inner: self._block(inner, names))
            yield stmt

    def _spelled(self, load: Expr) -> Expr:
        """In terms of tensors, though its indices may have been replaced already."""
        return map_loads(load, lambda x: next((a for a, b, _ in self._held if same(b, x)), x))

    def _entry(self, load: Expr, spelled: Expr) -> Expr:
        loop, draft, used = self._loop, self._draft, variables_in(spelled)
        is_table = dtype_of(load) in SIGNED
        if not (is_table or any(map(loads_in, spelled.indices))) or used & self._inner:
            return load
        if not reads_only_constants(draft, spelled) or divisors_in(spelled):
            return load
        dims = [dim for dim, var in enumerate(loop.vars) if var in used]
        assert loop.layout
        if not dims or (layout := loop.layout.select(dims)).extent(REG) > _MOST_ENTRIES:
            return load
        if loop.layout.extent(REG) < _FEWEST_USES * layout.extent(REG):
            return load
        if known := [held for old, held, _ in self._held if same(old, spelled)]:
            return known[0]
        steps, name = [loop.vars[dim] for dim in dims], f"{buffer_of(load).name}_held"
        held = draft.keep(Buffer(name, layout.shape, dtype_of(load), "fragment", loop.span))
        draft.layouts[held] = layout

        def at(*place: Var) -> Expr:
            pairs = zip(steps, place, strict=True)
            return substitute(spelled, {step: cast(new, dtype_of(step)) for step, new in pairs})

        draft.facts.learn_from(read := fill(held, at, loop.span, layout))
        self._held.append((spelled, held.load(steps), read))
        return held.load(steps)
