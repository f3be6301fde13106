"""Refuses parallel loops whose iterations are not independent, wherever that can be shown."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from tvm import tirx

from tilegen.errors import CompileError
from tilegen.ir.effects import element, own_accesses, touched
from tilegen.ir.evaluate import NotStaticError, evaluate
from tilegen.ir.expr import Expr, Var, cast, is_lazy, loads_in, same, separate, variables_in
from tilegen.ir.facts import Facts
from tilegen.ir.nodes import Block, Buffer, If, Intrinsic, Let, Parallel, Stmt, Store, buffer_of
from tilegen.ir.walk import blocks, bound_by, expressions, find, walk
from tilegen.passes.analysis.boxes import are_apart, box_of
from tilegen.passes.analysis.statements import jumps_out
from tilegen.passes.program import TileProgram

#: Longer loops are not enumerated, and no loop for more points than these in all.
_MOST_ITERATIONS, _MOST_POINTS = 1 << 18, 1 << 21
#: In a long body, a store is traced through this many names, and compared with this many loads.
_MOST_NAMES, _MOST_LOADS = 32, 16
Table = np.ndarray[Any, Any]


def check_races(program: TileProgram) -> TileProgram:
    """Refuse a parallel loop in which one iteration writes what another writes or reads.

    Needs `simplify`, which spells indices out in loop variables.
    Guarantees nothing where an index comes from data; the simulator finds those races.

        parallel i, j < (64, 64)           =>    refused: several iterations write the same
          total[i] = total[i] + x[i, j]          element of total
    """
    for loop in find(program.body, Parallel):
        if prod(loop.extents) > 1:
            _Loop(loop, program.facts).check()
    _check_private(program.body, {})
    return program


def has_race(loop: Parallel, facts: Facts) -> bool:
    try:
        _Loop(loop, facts).check()
    except CompileError:
        return True
    return False


class _Step(NamedTuple):
    stmt: Stmt
    #: What decides whether it runs: conditions that all hold, and loop variables that play some
    #: other part.
    conditions: tuple[Expr, ...]
    others: set[Var]


class _Loop:
    def __init__(self, loop: Parallel, facts: Facts) -> None:
        self._loop, self._facts = loop, facts
        #: For each variable of the loop or its body, the loop variables that it depends on.
        self._sources = {var: {var} for var in loop.vars}
        self._steps: list[_Step] = []
        self._points = 0
        self._visit(loop.body, (), set())
        self._names = {s.var: s.value for s, _, _ in self._steps if isinstance(s, Let)}
        #: The loads of each buffer that surely run with their step, and that step's position.
        self._loads: dict[Buffer, list[tuple[int, Expr]]] = defaultdict(list)
        for position, step in enumerate(self._steps):
            for load in _certain_loads(expressions(step.stmt)):
                self._loads[buffer_of(load)].append((position, load))

    def _visit(self, block: Block, conditions: tuple[Expr, ...], others: set[Var]) -> None:
        for stmt in block:
            self._steps.append(_Step(stmt, conditions, others))
            moving = self._depends(*expressions(stmt))
            made = set(self._loop.vars) if isinstance(stmt, Intrinsic) else moving
            self._sources |= dict.fromkeys(bound_by(stmt), made)
            if isinstance(stmt, If):
                self._visit(stmt.then, (*conditions, stmt.condition), others)
                self._visit(stmt.otherwise, (*conditions, tirx.Not(stmt.condition)), others)
            else:
                for body in blocks(stmt):
                    self._visit(body, conditions, others | moving)
            if jumps_out((stmt,)):
                others = others.union(*(self._depends(*expressions(s)) for s in walk([stmt])))

    def _depends(self, *exprs: Expr) -> set[Var]:
        if any(buffer_of(load).scope == "local" for expr in exprs for load in loads_in(expr)):
            return set(self._loop.vars)
        return {s for expr in exprs for v in variables_in(expr) for s in self._sources.get(v, ())}

    def check(self) -> None:
        for position, step in enumerate(self._steps):
            if isinstance(store := step.stmt, Store) and store.buffer.scope != "local":
                self._check_writes(store, step)
                loads = self._loads[store.buffer]
                first = bisect_left(loads, position, key=itemgetter(0)) - _MOST_LOADS // 2
                first = max(min(first, len(loads) - _MOST_LOADS), 0)
                for reader, load in loads[first : first + _MOST_LOADS]:
                    self._check_read(store, step, load, self._steps[reader])

    def _inputs(self, store: Store) -> list[Expr]:
        """The loads that the stored value is surely made of."""
        values, seen = [store.value], set[Var]()
        for value in values:
            names = {var for var in variables_in(value) - seen if var in self._names}
            if len(seen) < _MOST_NAMES:
                values += [self._names[var] for var in names]
                seen |= names
        return _certain_loads(values)

    def _check_writes(self, store: Store, step: _Step) -> None:
        loop, inputs, place = self._loop, self._inputs(store), store.buffer.load(store.indices)
        moving = {var for var, extent in zip(loop.vars, loop.extents, strict=True) if extent > 1}
        if moving <= set(store.indices):
            return
        updates = any(same(load, place) for load in inputs)
        unseen = moving - self._depends(*store.indices, *step.conditions) - step.others
        clash = bool(unseen if updates else unseen & self._depends(store.value))
        runs, written = self._running(step), self._places(store.indices, store.indices)
        if runs is not None and written is not None and not clash:
            places = _distinct(written[:, runs])
            read = (self._places(load.indices, load.indices) for load in inputs)
            clash = (updates and places < runs.sum()) or any(
                _distinct(np.vstack([written, each])[:, runs]) > places
                for each in read
                if each is not None
            )
        if clash:
            raise CompileError(
                f"several iterations of a T.Parallel loop write the same element of "
                f"{store.buffer.name}\nThe iterations run at once, on different threads, so all "
                "but one write would be lost.\nUse T.reduce_sum or a reducer, T.atomic_add, or a "
                "T.serial loop inside the parallel one.",
                store.span,
            )

    def _check_read(self, store: Store, step: _Step, load: Expr, reader: _Step) -> None:
        if same(list(load.indices), list(store.indices)) or self._are_apart(store, load):
            return
        writes, reads = self._running(step), self._running(reader)
        written = self._places(store.indices, store.indices)
        read = self._places(load.indices, store.indices)
        if writes is None or reads is None or written is None or read is None:
            return
        foreign = read[:, reads & ~(writes & (read == written).all(axis=0))]
        own = written[:, writes]
        shared = _distinct(np.hstack([own, foreign])) < _distinct(own) + _distinct(foreign)
        if shared and not self._exclusive(step, reader):
            raise CompileError(
                f"an iteration of a T.Parallel loop reads an element of {store.buffer.name} "
                "that another writes\nThe iterations run at once, so it could find the old "
                "value or the new one.\nWrite to another tile, and copy that back afterwards.",
                reader.stmt.span,
            )

    def _are_apart(self, store: Store, load: Expr) -> bool:
        return are_apart(
            *(box_of(element(store.buffer, x.indices), self._facts) for x in (store, load))
        )

    def _exclusive(self, first: _Step, second: _Step) -> bool:
        """Whether the two are on opposite sides of a branch that all iterations take alike."""
        pairs = zip(first.conditions, second.conditions, strict=False)
        return any(not same(a, b) and not self._depends(a, b) for a, b in pairs)

    def _table(self, expr: Expr) -> Table | None:
        """The value in each iteration, if the loop's variables decide it."""
        loop = self._loop
        if prod(loop.extents) > _MOST_ITERATIONS or self._points > _MOST_POINTS:
            return None
        values = dict(zip(loop.vars, np.indices(loop.extents, sparse=True), strict=True))
        try:
            return np.broadcast_to(evaluate(expr, values), loop.extents).ravel()
        except NotStaticError:
            return None

    def _running(self, step: _Step) -> Table | None:
        """The iterations that run a statement if any does."""
        self._points += (count := prod(self._loop.extents))
        if count > _MOST_ITERATIONS or self._points > _MOST_POINTS:
            return None
        tables = [self._table(test) for test in step.conditions if self._depends(test)]
        known = [table for table in tables if table is not None]
        if len(known) < len(tables) or step.others:
            return None
        return np.asarray(np.all([np.ones(prod(self._loop.extents), bool), *known], axis=0))

    def _places(self, indices: Sequence[Expr], anchor: Sequence[Expr]) -> Table | None:
        """By dimension and iteration, the indices less the part of `anchor` that never moves."""
        rows = []
        for pair in zip(indices, anchor, strict=True):
            own, other = (separate(index, self._loop.vars) for index in pair)
            if not own or not other or self._depends(own[1]):
                return None
            gap = self._facts.value(cast(own[1], "int64") - cast(other[1], "int64"))
            if gap is None or abs(gap) >= 2**62 or (row := self._table(own[0])) is None:
                return None
            rows.append(row + gap)
        return np.array(rows)


def _certain_loads(exprs: Iterable[Expr]) -> list[Expr]:
    return [load for expr in exprs for load in loads_in(expr) if not is_lazy(expr, load)]


def _distinct(columns: Table) -> int:
    ordered = columns[:, np.lexsort(columns)]
    return int(np.diff(ordered).any(axis=0).sum()) + bool(columns.size)


def _check_private(block: Block, stale: dict[Buffer, Stmt]) -> None:
    """What an iteration leaves in a private variable means nothing once the iteration is over."""
    for stmt in block:
        own = [access for access in own_accesses(stmt) if access.buffer.scope == "local"]
        for buffer in (access.buffer for access in own if not access.writes):
            if buffer in stale:
                raise CompileError(
                    f"{buffer.name} would carry a value out of an iteration of a T.Parallel loop\n"
                    "Each thread has its own, and any thread may run any iteration. Set it anew in "
                    "each one.\nTo combine iterations, use T.reduce_sum, a reducer or an atomic.",
                    stale[buffer].span,
                )
        for buffer in (access.buffer for access in own if access.writes):
            stale.pop(buffer, None)
        stores = _private_stores(stmt) if isinstance(stmt, Parallel) else {}
        stale.update(stores)
        used = [b for b in touched(stmt) if b.scope == "local"] if blocks(stmt) else []
        ways = [{b: stale[b] for b in used if b in stale} for _ in blocks(stmt)]
        for inner, way in zip(blocks(stmt), ways, strict=True):
            _check_private(inner, way)
        # Which of an array's elements a branch sets is not followed, so any store renews it.
        for buffer in [b for b in used if b in stale and not all(b in way for way in ways)]:
            if buffer.size > 1 or not any(buffer in way for way in ways):
                del stale[buffer]
        stale.update(item for way in ways for item in way.items() if item[0].size == 1)
        stale.update(stores)


def _private_stores(loop: Parallel) -> dict[Buffer, Stmt]:
    stores = find(loop.body, Store)
    private = {s.buffer.root: s for s in stores if s.buffer.scope == "local"}
    return dict(private) if prod(loop.extents) > 1 else {}
