"""Shares a tile of gathered rows out between TMA's gather4 and cp.async.

cp.async takes turns with the MMAs at shared memory's port. gather4 does not, but TMA takes as long
over four rows as over a box of sixteen. So it gets only the rows that it has time for.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from tilegen.emitters.copy.picked_rows import ROWS
from tilegen.hardware.machine import LINE_BYTES
from tilegen.ir.effects import reads, writes
from tilegen.ir.expr import (
    Expr,
    Load,
    Var,
    as_expr,
    cast,
    conjuncts,
    const,
    dtype_of,
    loads_in,
    same,
    separate,
    variable,
    variables_in,
)
from tilegen.ir.nodes import Block, Buffer, For, Let, Parallel, Region, Stmt, Store, buffer_of
from tilegen.ir.walk import (
    bound_by,
    find,
    free_variables,
    map_blocks,
    substitute_in,
    walk,
)
from tilegen.layout.core import Layout
from tilegen.passes.analysis.arithmetic import tensor_cycles
from tilegen.passes.analysis.coalescing import spread
from tilegen.passes.analysis.statements import loaded_bytes, only_multiplies, ring_loads, rings_in
from tilegen.passes.analysis.tma import barred_from_tma, loading_cycles, tma_plan
from tilegen.passes.copies.scatter import as_matrix
from tilegen.passes.nodes import AsyncLoop, BulkCopy, Mma
from tilegen.passes.program import Draft, TileProgram
from tilegen.passes.schedule.fetches import plan_fetch, renamed, unmasked

#: The share of a trip for which TMA may be busy.
_BUSY = 0.9


def gather_by_tma(program: TileProgram) -> TileProgram:
    """Load all or half of a gathered tile's rows by gather4, if TMA then still keeps up.

    Needs `plan_residency`, since the rows' numbers take shared memory.
    Guarantees that a row which is masked or out of range is zeros, as before.

        async parallel i, j < (128, 64)          parallel i < (64,)
          a[i, j] = A[Rows[i], k + j]      =>      a_rows[i] = Rows[i]
                                                 tma A[0 :+ 64, k :+ 64] -> a[0 :+ 64] rows=a_rows
                                                 async parallel i, j < (64, 64)
                                                   a[i + 64, j] = A[Rows[i + 64], k + j]
    """
    grid, options = program.grid, program.options
    may = program.target.has_tcgen05 and options.extra_tiles and options.gather4 is not False
    if not (grid and program.loader and may):
        return program
    sharer = _Sharer(draft := Draft.of(program), program.loader.warps, grid.spare_bytes)
    body = tuple(sharer.block(program.body))
    return draft.finish(body, grid=replace(grid, spare_bytes=sharer.room))


def _is_copied(stmt: Stmt) -> bool:
    return isinstance(stmt, AsyncLoop) and stmt.ring is not None and stmt.ring.is_copied


def _idle_cycles(program: TileProgram, loop: For) -> float:
    """For how long TMA could do more in each trip of the load role's loop.

    The MMAs' time counts only if no threads work beside them, whose issue slots gather4 would take.
    """
    rings, loads = set(rings_in(loop.body)), ring_loads(loop.body)
    trip = loading_cycles(program, sum(map(loaded_bytes, loads)))
    if only_multiplies(program.body):
        for each in (x for x in find(program.body, For) if rings.intersection(rings_in(x.body))):
            mmas = (stmt for stmt in each.body if isinstance(stmt, Mma))
            trip = max(trip, sum(tensor_cycles(mma, program.target.machine) for mma in mmas))
    return _BUSY * trip - sum(load.plan.cost for load in find(loads, BulkCopy))


def _by_rows(draft: Draft, load: AsyncLoop) -> AsyncLoop:
    """With one variable for all its dimensions but the last, such as pages and their rows."""
    *outer, column = load.vars
    height, row, values = prod(load.extents[:-1]), variable("i"), dict[Var, Expr]()
    draft.facts.count(row, height)
    for dim, var in enumerate(outer):
        step = row // prod(load.extents[dim + 1 : -1])
        values[var] = cast(step % load.extents[dim] if dim else step, dtype_of(var))
    body, extents = renamed(substitute_in(load.body, values)), (height, load.extents[-1])
    return replace(load, vars=(row, column), extents=extents, body=body, layout=None)


@dataclass(frozen=True)
class _Gather:
    """A loop over a tile's rows and columns, which takes each row from one row of a tensor."""

    loop: AsyncLoop
    tile: Buffer
    #: The tensor as a matrix, the row of it that the loop's row takes, and the first column.
    matrix: Buffer
    row: Expr
    column: Expr

    @staticmethod
    def of(draft: Draft, load: Stmt) -> _Gather | None:
        if not (isinstance(load, AsyncLoop) and _is_copied(load)) or len(load.vars) < 2:
            return None
        loop = _by_rows(draft, load)
        (*names, store), j = loop.body, loop.vars[1]
        if not isinstance(store, Store) or not all(isinstance(name, Let) for name in names):
            return None
        value, wanted = unmasked(store.value)
        if store.buffer.shape != loop.extents or not isinstance(value, Load):
            return None
        pairs = zip(store.indices, loop.vars, strict=True)
        if any(draft.facts.value(at - cast(var, dtype_of(at))) != 0 for at, var in pairs):
            return None
        tensor, (*outer, inner) = buffer_of(value), value.indices
        is_matrix = len(outer) == 1 or (outer and not tensor.strides)
        is_barred = tensor.patches or tensor.root in barred_from_tma(draft)
        if tensor.scope != "global" or is_barred or not is_matrix:
            return None
        moving, column = separate(inner, [j]) or (inner, inner)
        is_common = _bound_in(loop).isdisjoint(variables_in(column)) and not loads_in(column)
        if not (is_common and same(moving, cast(j, dtype_of(moving)))):
            return None
        edge = inner < as_expr(tensor.shape[-1])
        tests = [test for test in conjuncts(wanted) if not same(test, edge)]
        if j in free_variables(names).union(*map(variables_in, (*outer, *tests))):
            return None
        return _Gather(loop, store.buffer, *as_matrix(draft, tensor, outer, tests), column)


class _Sharer:
    def __init__(self, draft: Draft, warps: int, room: int) -> None:
        self._draft, self._warps, self.room = draft, warps, room

    def block(self, block: Block) -> Iterator[Stmt]:
        for stmt in block:
            if isinstance(stmt, For) and any(map(_is_copied, stmt.body)):
                yield from self._loop(stmt)
            else:
                yield map_blocks(stmt, self.block)

    def _loop(self, loop: For) -> Block:
        """The loop, after the tables that no trip changes."""
        idle, before, body = _idle_cycles(self._draft, loop), list[Stmt](), list[Stmt]()
        changing = _bound_in(loop)
        for stmt in loop.body:
            gather = _Gather.of(self._draft, stmt)
            copy = gather and next((x for x in self._copies(gather) if x.plan.cost <= idle), None)
            if not (gather and copy):
                body.append(stmt)
                continue
            idle -= copy.plan.cost
            table = self._take(gather, copy)
            is_fixed = changing.isdisjoint(free_variables([table]))
            is_fixed = is_fixed and writes(loop).isdisjoint(reads(table))
            (before if is_fixed else body).append(table)
            body += copy, *self._from_row(gather.loop, copy.dst.extents[0])
        return *before, replace(loop, body=tuple(body))

    def _copies(self, gather: _Gather) -> Iterator[BulkCopy]:
        """Of all the rows, and of the first half. Every warp issues the same number."""
        loop, name = gather.loop, f"{gather.tile.name}_rows"
        height, width = loop.extents
        for count in (height // n for n in (1, 2) if height % (n * ROWS * self._warps) == 0):
            table = Buffer(name, (count,), dtype_of(gather.row), "shared", loop.span)
            src = Region(gather.matrix, (const(0), gather.column), (count, width))
            dst = Region(gather.tile, (const(0), const(0)), (count, width))
            plan = tma_plan(self._draft, src, dst, rows=(rows := table.whole()))
            if isinstance(plan, str) or _room_for(table) > self.room:
                continue
            # With shorter rows, the instructions cost their warps more than cp.async does.
            if plan.size_bytes >= plan.instructions * ROWS * LINE_BYTES:
                yield BulkCopy(src, dst, rows=rows, plan=plan, ring=loop.ring, span=loop.span)

    def _take(self, gather: _Gather, copy: BulkCopy) -> Parallel:
        """Record the choice of a copy. The result is the loop that fills its table."""
        assert copy.rows
        draft, step, i, extents = self._draft, variable("i"), gather.loop.vars[0], copy.rows.extents
        draft.layouts[table := draft.keep(copy.rows.buffer)] = Layout.dense(extents)
        self.room -= _room_for(table)
        draft.conditions.append(copy.plan.condition)
        draft.applied.add("gather4")
        draft.note("schedule", f"{gather.tile.name}: {extents[0]} rows {copy.plan}", copy.span)
        body = *gather.loop.body[:-1], Store(table, (i,), gather.row, span=copy.span)
        body, layout = (
            renamed(substitute_in(body, {i: step})),
            spread(extents, self._warps, 0, 1, 32),
        )
        draft.facts.learn([loop := Parallel((step,), extents, body, layout, span=copy.span)])
        return loop

    def _from_row(self, load: AsyncLoop, first: int) -> Iterator[Stmt]:
        """What loads the remaining rows by cp.async."""
        (i, j), (height, width), step = load.vars, load.extents, variable("i")
        if first < height:
            body = renamed(substitute_in(load.body, {i: step + first}))
            loop = Parallel((step, j), (height - first, width), body, span=load.span)
            self._draft.facts.learn([loop])
            steps = plan_fetch(self._draft, loop, self._warps, tma=False).steps
            yield from (replace(each, ring=load.ring) for each in find(steps, AsyncLoop))


def _bound_in(loop: Stmt) -> set[Var]:
    return {var for stmt in walk([loop]) for var in bound_by(stmt)}


def _room_for(table: Buffer) -> int:
    """With what its alignment may cost."""
    return table.size * 4 + 2 * LINE_BYTES
