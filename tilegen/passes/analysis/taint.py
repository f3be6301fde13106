"""Which values and statements depend on some source, through data or through control."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from weakref import WeakKeyDictionary

from tilegen.hardware.targets import Threads
from tilegen.ir.effects import accesses, own_accesses, touched
from tilegen.ir.expr import Expr, Var, loads_in, variables_in
from tilegen.ir.nodes import (
    Block,
    Break,
    Buffer,
    Continue,
    For,
    If,
    Intrinsic,
    Parallel,
    Stmt,
    While,
    buffer_of,
)
from tilegen.ir.walk import blocks, bound_by, expressions, walk
from tilegen.passes.analysis.sites import sites
from tilegen.passes.analysis.statements import has_signals, is_intrinsic, is_load, jumps_out
from tilegen.passes.nodes import ThreadGroup
from tilegen.passes.program import TileProgram

#: Intrinsics whose result is the same in all of a block's threads.
_UNIFORM_RESULTS = ("cluster_rank", "clc_is_canceled", "clc_first_block", "receive_tile")


class Taint:
    """All that depends on the given variables and buffers, and on the statements that are sources.

    Private arrays carry a taint from the statements that write them; other buffers do not.
    """

    def __init__(
        self,
        block: Block,
        variables: Iterable[Var],
        buffers: Iterable[Buffer],
        is_source: Callable[[Stmt], bool],
    ) -> None:
        self._tainted: set[object] = set()
        edges = _edges(block)
        news: list[object] = [*variables, *buffers]
        news += [("operands", stmt) for stmt in walk(block) if is_source(stmt)]
        while news:
            if (node := news.pop()) not in self._tainted:
                self._tainted.add(node)
                news += edges.get(node, ())
        #: Statements that run, or repeat, only as a tainted value decides.
        self.controlled = {stmt for stmt in walk(block) if ("control", stmt) in self._tainted}

    def of(self, expr: Expr) -> bool:
        return not self._tainted.isdisjoint(_inputs(expr))

    def reaches(self, stmt: Stmt) -> bool:
        """Whether the statement's own operands, or its being run at all, are tainted."""
        return stmt in self.controlled or not self._tainted.isdisjoint(_operands(stmt))


def _inputs(expr: Expr) -> list[Var | Buffer]:
    return [*variables_in(expr), *(buffer_of(load).root for load in loads_in(expr))]


_OPERANDS: WeakKeyDictionary[Stmt, list[Var | Buffer]] = WeakKeyDictionary()


def _operands(stmt: Stmt) -> list[Var | Buffer]:
    if stmt not in _OPERANDS:
        _OPERANDS[stmt] = [each for expr in expressions(stmt) for each in _inputs(expr)]
    return _OPERANDS[stmt]


def _edges(block: Block) -> dict[object, list[object]]:
    """Where a taint goes on to from each variable, buffer and aspect of a statement.

    "operands": what it reads. "control": whether it runs. "trip": whether it runs in a given trip
    of the innermost loop. "exit": of a loop, whether a `break` or a `continue` is taken.
    """
    edges: dict[object, list[object]] = defaultdict(list)
    stack: list[tuple[Stmt, Stmt | None]] = [(stmt, None) for stmt in block]
    while stack:
        stmt, loop = stack.pop()
        operands, control = ("operands", stmt), ("control", stmt)
        for source in _operands(stmt):
            edges[source].append(operands)
        private = [a.buffer for a in own_accesses(stmt) if a.writes and a.buffer.scope == "local"]
        inside = [inner for body in blocks(stmt) for inner in body]
        controlled = [("control", inner) for inner in inside]
        edges[operands] += [*bound_by(stmt), *private, *controlled]
        edges[control] += [*private, *controlled]
        if isinstance(stmt, For | While | Parallel):
            edges["exit", (loop := stmt)] += [*bound_by(stmt), *controlled]
        elif isinstance(stmt, Break | Continue):
            edges["trip", stmt].append(("exit", loop))
        elif inside:
            for source in (operands, ("trip", stmt)):
                edges[source] += [("trip", inner) for inner in inside]
        stack += [(inner, loop) for inner in inside]
    return edges


def has_own_result(stmt: Stmt) -> bool:
    """Whether the statement gives each thread a result, or private data, of its own."""
    if isinstance(stmt, Intrinsic) and stmt.name not in _UNIFORM_RESULTS:
        return stmt.result is not None or any(a.writes for a in own_accesses(stmt))
    return False


def divergence(program: TileProgram, body: Block) -> Taint:
    """What may differ between the threads of the group that evaluates it."""
    users: dict[Buffer, dict[bool, set[Threads]]] = {}
    every = list(sites(body, program.block)) if any(map(_holds_private, body)) else []
    for stmt, threads, _ in every:
        for access in own_accesses(stmt):
            if access.buffer.scope == "local":
                by = users.setdefault(access.buffer, {True: set(), False: set()})
                by[access.writes].add(threads)
    partly_written = [
        buffer
        for buffer, by in users.items()
        if any(w.meets(r) and not w.covers(r) for w in by[True] for r in by[False])
    ]

    def is_source(stmt: Stmt) -> bool:
        return isinstance(stmt, Parallel) or has_own_result(stmt)

    return Taint(body, [program.kernel.thread], partly_written, is_source)


def _holds_private(stmt: Stmt) -> bool:
    return any(access.buffer.scope == "local" for access in accesses(stmt))


def diverges(stmt: Stmt, taint: Taint) -> bool:
    """Whether some threads of a group may run the statement's blocks while others do not."""
    inside = (inner for block in blocks(stmt) for inner in block)
    return not isinstance(stmt, ThreadGroup) and any(inner in taint.controlled for inner in inside)


def barriers_after_return(guard: If, taint: Taint) -> Iterator[Stmt]:
    """The block barriers under a guard of running threads that nothing else keeps a thread from."""
    inner = {var for stmt in walk([guard]) for var in bound_by(stmt)}

    def within(block: Block, inner: set[Var]) -> Iterator[Stmt]:
        for stmt in block:
            steering = [x for expr in expressions(stmt) for x in _inputs(expr)]
            is_uniform = not any(isinstance(x, Buffer) or x in inner for x in steering)
            is_uniform = is_uniform and not any(map(taint.of, expressions(stmt)))
            if is_intrinsic(stmt, "sync_threads") and not stmt.args:
                yield stmt
            elif isinstance(stmt, If) and (stmt.after_return or is_uniform):
                yield from within(stmt.then + stmt.otherwise, inner)
            elif isinstance(stmt, For) and is_uniform and not jumps_out(stmt.body):
                yield from within(stmt.body, inner - {stmt.var})

    if guard.after_return and not jumps_out((guard,)) and not has_signals(guard):
        yield from within(guard.then, inner)


def is_consumers_own(stmt: Stmt) -> bool:
    """Whether only the author's threads can have the statement's results."""
    return has_own_result(stmt) or (isinstance(stmt, ThreadGroup | Parallel) and not is_load(stmt))


def hidden_from_producers(program: TileProgram, body: Block) -> Taint:
    """An added role sees sizes, block numbers and tensors that never change, and nothing else."""
    tiles = {buffer for buffer in touched(*body) if buffer.scope not in ("global", "local")}
    return Taint(body, [program.kernel.thread], tiles | program.written, is_consumers_own)
