"""Prepares thread-level code for barriers, which no divergent branch may hold.

Afterwards a store that is the same in all threads is a tile operation of one iteration, and a
divergent branch in which threads exchange shared data is a run of predicated statements.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

from tvm import tirx

from tilegen.ir.effects import own_accesses
from tilegen.ir.expr import Expr, const, dtype_of, variable
from tilegen.ir.nodes import Block, Buffer, For, If, Intrinsic, Let, Parallel, Stmt, Store
from tilegen.ir.walk import map_blocks, walk
from tilegen.passes.nodes import Barrier, Team, jumps_out
from tilegen.passes.taint import divergence, diverges
from tilegen.passes.unit import Unit


def separate_threads(unit: Unit, body: Block) -> Block:
    return _Separator(unit, body).block(body)


def _exchanges(stmt: Stmt) -> bool:
    """Whether one statement inside writes a tile that another touches."""
    inside = [
        (inner, access)
        for inner in walk([stmt])
        for access in own_accesses(inner)
        if access.buffer.scope in ("shared", "fragment")
    ]
    return any(
        s is not t
        and a.buffer is b.buffer
        and (a.writes or b.writes)
        and not (a.atomic and b.atomic)
        for (s, a), (t, b) in combinations(inside, 2)
    )


class _Separator:
    def __init__(self, unit: Unit, body: Block) -> None:
        self._unit, self._taint = unit, divergence(unit, body)

    def block(self, block: Block) -> Block:
        return tuple(new for stmt in block for new in self._statement(stmt))

    def _statement(self, stmt: Stmt) -> Iterator[Stmt]:
        kernel = self._unit.kernel
        if isinstance(stmt, Parallel) or (isinstance(stmt, Team) and stmt.threads.count == 1):
            yield stmt
        elif isinstance(stmt, Intrinsic) and stmt.name == "sync_threads" and not stmt.args:
            yield Barrier(span=stmt.span)
        elif isinstance(stmt, If) and diverges(stmt, self._taint) and self._can_flatten(stmt):
            yield from self._predicated((stmt,), kernel.thread < kernel.threads)
        elif isinstance(stmt, Store | Intrinsic) or diverges(stmt, self._taint):
            visible = any(a.writes and a.buffer.scope != "local" for a in own_accesses(stmt))
            if isinstance(stmt, Store) and visible and not self._taint.reaches(stmt):
                yield Parallel((), (), (stmt,), span=stmt.span)
            elif kernel.threads < self._unit.block.count:
                # The last warp is filled up with threads that only help with tile operations.
                yield from self._only_if(stmt, kernel.thread < kernel.threads)
            else:
                yield stmt
        else:
            yield map_blocks(stmt, self.block)

    def _can_flatten(self, stmt: Stmt) -> bool:
        return not jumps_out((stmt,)) and _exchanges(stmt)

    def _predicated(self, block: Block, active: Expr) -> Iterator[Stmt]:
        for stmt in block:
            if isinstance(stmt, If):
                taken = variable("taken", "bool")
                yield Let(taken, tirx.And(active, stmt.condition), span=stmt.span)
                yield from self._predicated(stmt.then, taken)
                yield from self._predicated(stmt.otherwise, tirx.And(active, tirx.Not(taken)))
            elif isinstance(stmt, For) and self._is_uniform(stmt):
                yield replace(stmt, body=tuple(self._predicated(stmt.body, active)))
            else:
                yield from self._only_if(stmt, active)

    def _is_uniform(self, loop: For) -> bool:
        return isinstance(loop.extent, tirx.IntImm) and not jumps_out(loop.body)

    def _only_if(self, stmt: Stmt, active: Expr) -> Iterator[Stmt]:
        """Whatever the statement binds stays in scope, as 0 where it did not run."""
        if isinstance(stmt, Let):
            yield replace(stmt, value=tirx.Select(active, stmt.value, const(0, dtype_of(stmt.var))))
        elif isinstance(stmt, Intrinsic) and stmt.name in ("shuffle", "sync_warp"):
            yield stmt
        elif isinstance(stmt, Intrinsic) and stmt.result is not None:
            dtype, first = dtype_of(stmt.result), (const(0),)
            held, result = (
                self._unit.keep(Buffer("held", (1,), dtype, "local")),
                variable("r", dtype),
            )
            yield Store(held, first, const(0, dtype))
            yield If(active, (replace(stmt, result=result), Store(held, first, result)))
            yield Let(stmt.result, held.load(first))
        elif isinstance(stmt, Store) and stmt.buffer.scope == "local" and self._is_padding(active):
            yield stmt
        else:
            yield If(active, (stmt,), span=stmt.span)

    def _is_padding(self, active: Expr) -> bool:
        return isinstance(active, tirx.LT) and active.a.same_as(self._unit.kernel.thread)
