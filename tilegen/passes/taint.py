"""Which values and statements depend on some source, through data or through control."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tilegen.emitters.builder import Threads
from tilegen.ir.effects import accesses, own_accesses
from tilegen.ir.expr import Expr, Var, loads_in, variables_in
from tilegen.ir.nodes import (
    Block,
    Break,
    Buffer,
    Continue,
    For,
    Intrinsic,
    Parallel,
    Stmt,
    While,
    buffer_of,
)
from tilegen.ir.walk import blocks, bound_by, expressions
from tilegen.passes.nodes import Team
from tilegen.passes.unit import Unit, sites

#: Intrinsics whose result is the same in all of a block's threads.
_UNIFORM_RESULTS = ("cluster_rank", "clc_is_canceled", "clc_first_block")


class Taint:
    """Private arrays carry a taint from the statements that write them; other buffers do not."""

    def __init__(
        self,
        block: Block,
        variables: Iterable[Var],
        buffers: Iterable[Buffer],
        is_source: Callable[[Stmt], bool],
    ) -> None:
        self._variables, self._buffers = set(variables), set(buffers)
        self._is_source = is_source
        #: Statements that run, or repeat, only as a tainted value decides.
        self.controlled: set[Stmt] = set()
        self._left_early: set[Stmt] = set()
        size = -1
        while size != (size := len(self._variables) + len(self._buffers) + len(self._left_early)):
            self._spread(block, None, in_loop=False, anywhere=False)

    def of(self, expr: Expr) -> bool:
        return not self._variables.isdisjoint(variables_in(expr)) or any(
            ((buffer := buffer_of(load)).base or buffer) in self._buffers for load in loads_in(expr)
        )

    def reaches(self, stmt: Stmt) -> bool:
        """Whether the statement's own operands, or its being run at all, are tainted."""
        return stmt in self.controlled or any(map(self.of, expressions(stmt)))

    def _spread(self, block: Block, loop: Stmt | None, *, in_loop: bool, anywhere: bool) -> None:
        """`anywhere`: the block is under a taint. `in_loop`: one that began within `loop`."""
        for stmt in block:
            own = self._is_source(stmt) or any(map(self.of, expressions(stmt)))
            if anywhere:
                self.controlled.add(stmt)
            if own or stmt in self._left_early:
                self._variables.update(bound_by(stmt))
            if own or anywhere:
                written = (access.buffer for access in own_accesses(stmt) if access.writes)
                self._buffers.update(buffer for buffer in written if buffer.scope == "local")
            if isinstance(stmt, Break | Continue) and in_loop and loop:
                self._left_early.add(loop)
            repeats = isinstance(stmt, For | While | Parallel)
            for inner in blocks(stmt):
                self._spread(
                    inner,
                    stmt if repeats else loop,
                    in_loop=not repeats and (in_loop or own),
                    anywhere=anywhere or own or stmt in self._left_early,
                )


def has_own_result(stmt: Stmt) -> bool:
    """Whether the statement gives each thread a result, or private data, of its own."""
    if isinstance(stmt, Intrinsic) and stmt.name not in _UNIFORM_RESULTS:
        return stmt.result is not None or any(a.writes for a in own_accesses(stmt))
    return False


def divergence(unit: Unit, body: Block) -> Taint:
    """What may differ between the threads of the team that evaluates it."""
    teams: dict[Buffer, dict[bool, set[Threads]]] = {}
    every = list(sites(body, unit.block)) if any(map(_holds_private, body)) else []
    for stmt, team, _ in every:
        for access in own_accesses(stmt):
            if access.buffer.scope == "local":
                teams.setdefault(access.buffer, {True: set(), False: set()})[access.writes].add(
                    team
                )
    partly_written = [
        buffer
        for buffer, by in teams.items()
        if any(w.meets(r) and not w.covers(r) for w in by[True] for r in by[False])
    ]

    def is_source(stmt: Stmt) -> bool:
        return isinstance(stmt, Parallel) or has_own_result(stmt)

    return Taint(body, [unit.kernel.thread], partly_written, is_source)


def _holds_private(stmt: Stmt) -> bool:
    return any(access.buffer.scope == "local" for access in accesses(stmt))


def diverges(stmt: Stmt, taint: Taint) -> bool:
    """Whether some threads of a team may run the statement's blocks while others do not."""
    inside = (inner for block in blocks(stmt) for inner in block)
    return not isinstance(stmt, Team) and any(inner in taint.controlled for inner in inside)
