"""Prepares thread-level code for barriers, which no divergent branch may hold."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tvm import tirx

from tilegen.ir.effects import Access, own_accesses
from tilegen.ir.expr import (
    TRUE,
    Expr,
    Var,
    conjunction,
    conjuncts,
    const,
    constant,
    dtype_of,
    loads_in,
    same,
    variable,
    variables_in,
)
from tilegen.ir.nodes import Block, Buffer, For, If, Intrinsic, Let, Parallel, Stmt, Store
from tilegen.ir.walk import bound_by, map_blocks, walk
from tilegen.passes.analysis.statements import has_signals, is_intrinsic, jumps_out
from tilegen.passes.analysis.taint import barriers_after_return, divergence, diverges
from tilegen.passes.nodes import Barrier, ThreadGroup
from tilegen.passes.program import Draft, TileProgram

#: The threads that fill up the last warp take part in these.
_BY_WHOLE_WARPS = (
    "shuffle",
    "sync_warp",
    "sync_threads",
    "named_arrive",
    "sync_grid",
    "sync_cluster",
)


def predicate_divergent_code(program: TileProgram) -> TileProgram:
    """Flatten each divergent branch in which threads exchange data into predicated statements.

    Needs `join_role_barriers`.
    Guarantees that a barrier can stand between any two statements that exchange data, except in a
    loop whose trips differ between threads. A plain `sync_threads` becomes a `Barrier`, and a store
    that is the same in all threads becomes a parallel loop of one iteration.

        if tx < n                       let taken = tx < n
          s[tx] = X[tx]           =>    if taken
          Out[tx] = s[n - 1 - tx]         s[tx] = X[tx]
                                        if taken
                                          Out[tx] = s[n - 1 - tx]
    """
    draft, body = Draft.of(program), _read_first(program.body)
    return draft.finish(_Predicator(draft, body).block(body))


def _elsewhere(a: Access, b: Access) -> bool:
    """Whether two accesses to one buffer may be at different places in one thread."""
    one, other = a.region, b.region
    return one.buffer is not other.buffer or not same(list(one.starts), list(other.starts))


def _read_first(block: Block) -> Block:
    """Makes room for a barrier in `tile[x] = tile[y]`, where y may be another thread's x."""
    result: list[Stmt] = []
    for stmt in block:
        if isinstance(stmt, Store) and stmt.buffer.scope != "local":
            *loads, store = own_accesses(stmt)
            if any(load.buffer is store.buffer and _elsewhere(load, store) for load in loads):
                value = variable(stmt.buffer.name, stmt.buffer.dtype)
                result += [Let(value, stmt.value, span=stmt.span), replace(stmt, value=value)]
                continue
        result.append(stmt if isinstance(stmt, Parallel) else map_blocks(stmt, _read_first))
    return tuple(result)


def _exchanges(stmt: Stmt) -> bool:
    """Whether one statement inside writes what another may touch in a different thread."""
    samples: dict[Buffer, list[tuple[Stmt, Access]]] = defaultdict(list)
    for s, a in ((inner, access) for inner in walk([stmt]) for access in own_accesses(inner)):
        if a.buffer.scope not in ("shared", "fragment", "global"):
            continue
        if any(s is not t and _conflict(a, b) for t, b in samples[a.buffer]):
            return True
        # A few of each kind stand for all: two for any one statement, and two for any one place.
        alike = [(t is s, not _elsewhere(a, b)) for t, b in samples[a.buffer] if a[1:] == b[1:]]
        shared = max(sum(column) for column in zip((0, 0), *alike, strict=True))
        if len(alike) < 5 and shared < 2 and (True, True) not in alike:
            samples[a.buffer].append((s, a))
    return False


def _conflict(a: Access, b: Access) -> bool:
    if not (a.writes or b.writes) or (a.atomic and b.atomic):
        return False
    return a.buffer.scope != "global" or (a.writes != b.writes and _elsewhere(a, b))


class _Predicator:
    def __init__(self, draft: Draft, body: Block) -> None:
        self._draft, self._taint = draft, divergence(draft, body)

    def block(self, block: Block) -> Block:
        return tuple(new for stmt in block for new in self._statement(stmt))

    def _statement(self, stmt: Stmt) -> Iterator[Stmt]:
        kernel = self._draft.kernel
        if isinstance(stmt, Parallel) or (
            isinstance(stmt, ThreadGroup) and stmt.threads.count == 1
        ):
            yield stmt
        elif is_intrinsic(stmt, "sync_threads") and not stmt.args:
            yield Barrier(span=stmt.span)
        elif isinstance(stmt, If) and diverges(stmt, self._taint) and self._can_flatten(stmt):
            inner = {var for each in walk([stmt]) for var in bound_by(each)}
            yield from self._predicated((stmt,), kernel.thread < kernel.threads, inner)
        elif isinstance(stmt, Store | Intrinsic) or diverges(stmt, self._taint):
            visible = any(a.writes and a.buffer.scope != "local" for a in own_accesses(stmt))
            if isinstance(stmt, Store) and visible and not self._taint.reaches(stmt):
                yield Parallel((), (), (stmt,), span=stmt.span)
            elif kernel.threads < self._draft.block.count:
                # The last warp is filled up with threads that only help with tile operations.
                yield from self._only_if(stmt, kernel.thread < kernel.threads)
            else:
                yield stmt
        else:
            yield map_blocks(stmt, self.block)

    def _can_flatten(self, stmt: If) -> bool:
        if stmt.after_return and any(barriers_after_return(stmt, self._taint)):
            return True
        return not jumps_out((stmt,)) and not has_signals(stmt) and _exchanges(stmt)

    def _predicated(
        self, block: Block, active: Expr, inner: set[Var], reached: Expr = TRUE
    ) -> Iterator[Stmt]:
        """The `inner` variables mean nothing in threads that are not active.

        No thread is active unless `reached` holds, which is the same in all. It keeps a loop from
        running idle for a number of trips that the author's condition was there to rule out.
        """
        for stmt in block:
            if isinstance(stmt, If):
                taken, parts = variable("taken", "bool"), conjuncts(stmt.condition)
                yield Let(taken, tirx.And(active, stmt.condition), span=stmt.span)
                common = [part for part in parts if self._is_uniform(part, inner)]
                yield from self._predicated(
                    stmt.then, taken, inner, conjunction([reached, *common])
                )
                others = [tirx.Not(stmt.condition)] if len(common) == len(parts) else []
                yield from self._predicated(
                    stmt.otherwise,
                    tirx.And(active, tirx.Not(taken)),
                    inner,
                    conjunction([reached, *others]),
                )
            elif (
                isinstance(stmt, For)
                and self._is_uniform(stmt.extent, inner)
                and not jumps_out(stmt.body)
            ):
                body = tuple(self._predicated(stmt.body, active, inner - {stmt.var}))
                trips = stmt.extent
                if reached is not TRUE and constant(trips) is None:
                    trips = tirx.Select(reached, trips, const(0, dtype_of(trips)))
                yield replace(stmt, extent=trips, body=body)
            else:
                yield from self._only_if(stmt, active)

    def _is_uniform(self, expr: Expr, inner: set[Var]) -> bool:
        return not (loads_in(expr) or variables_in(expr) & inner or self._taint.of(expr))

    def _only_if(self, stmt: Stmt, active: Expr) -> Iterator[Stmt]:
        """Whatever the statement binds stays in scope, as 0 where it did not run."""
        if isinstance(stmt, Let):
            yield replace(stmt, value=tirx.Select(active, stmt.value, const(0, dtype_of(stmt.var))))
        elif is_intrinsic(stmt, "sync_threads") and not stmt.args:
            yield Barrier(span=stmt.span)
        elif is_intrinsic(stmt, *_BY_WHOLE_WARPS):
            yield stmt
        elif isinstance(stmt, Intrinsic) and stmt.result is not None:
            dtype, first = dtype_of(stmt.result), (const(0),)
            held, result = (
                self._draft.keep(Buffer("held", (1,), dtype, "local")),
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
        return isinstance(active, tirx.LT) and active.a.same_as(self._draft.kernel.thread)
