"""Removes the waits for cp.async that a later one covers."""

from __future__ import annotations

from tilegen.ir.effects import touched
from tilegen.ir.nodes import For, Let, Stmt
from tilegen.ir.walk import walk
from tilegen.passes.analysis.statements import is_step
from tilegen.passes.nodes import Barrier
from tilegen.passes.program import TileProgram


def _is_group(stmt: Stmt, step: str) -> bool:
    return is_step(stmt, step) and not stmt.ring.full


def waits_first(stmt: Stmt) -> bool:
    """Whether it is a loop that starts with a cp.async ring's wait and its barrier."""
    body = stmt.body if isinstance(stmt, For) else ()
    head = [inner for inner in body if not isinstance(inner, Let) or touched(inner)][:2]
    return len(head) == 2 and _is_group(head[0], "wait") and isinstance(head[1], Barrier)


def _surely_runs(program: TileProgram, stmt: Stmt) -> bool:
    return isinstance(stmt, For) and program.facts.bounds(stmt.extent)[0] >= 1


def merge_cp_async_waits(program: TileProgram) -> TileProgram:
    """Let a loop's first wait also cover the loads that come before its ring's.

    Needs `choose_copies`, and must come before `insert_barriers`.
    Guarantees that a tile which is loaded once, such as attention's Q, lands while the ring fills,
    with no group or barrier of its own.

        async load of q                       async load of q
        commit ring(q); wait ring(q)    =>    prologue of ring(k)
        prologue of ring(k)                   for n < trips: wait ring(k); barrier; ...
        for n < trips: ...
    """
    body = program.body
    loop = next((n for n, s in enumerate(body) if waits_first(s) and _surely_runs(program, s)), 0)
    dropped: set[int] = set()
    for position, stmt in enumerate(body[:loop]):
        if position and _is_group(stmt, "wait") and _is_group(body[position - 1], "commit"):
            between = body[position + 1 : loop]
            untouched = touched(stmt).keys().isdisjoint(touched(*between))
            if untouched and any(_is_group(each, "commit") for each in walk(between)):
                dropped |= {position - 1, position}
    return program.with_body(stmt for position, stmt in enumerate(body) if position not in dropped)
