"""Lets a loop's first wait for cp.async also cover the loads that precede its ring's.

A tile that is loaded once then lands while the ring fills, with no group or barrier of its own.
"""

from __future__ import annotations

from tilegen.ir.effects import touched
from tilegen.ir.nodes import Block, For, Let, Stmt
from tilegen.ir.walk import walk
from tilegen.passes.nodes import Barrier, RingStep
from tilegen.passes.unit import Unit


def _is_group(stmt: Stmt, step: str) -> bool:
    return isinstance(stmt, RingStep) and stmt.step == step and not stmt.ring.full


def waits_first(stmt: Stmt) -> bool:
    """Whether it is a loop that starts with a cp.async ring's wait and its barrier."""
    body = stmt.body if isinstance(stmt, For) else ()
    head = [inner for inner in body if not isinstance(inner, Let) or touched(inner)][:2]
    return len(head) == 2 and _is_group(head[0], "wait") and isinstance(head[1], Barrier)


def _surely_runs(unit: Unit, stmt: Stmt) -> bool:
    return isinstance(stmt, For) and unit.facts.bounds(stmt.extent)[0] >= 1


def merge_waits(unit: Unit, body: Block) -> Block:
    """Runs before barriers are inserted."""
    loop = next((n for n, s in enumerate(body) if waits_first(s) and _surely_runs(unit, s)), 0)
    dropped: set[int] = set()
    for position, stmt in enumerate(body[:loop]):
        if position and _is_group(stmt, "wait") and _is_group(body[position - 1], "commit"):
            between = body[position + 1 : loop]
            untouched = touched(stmt).keys().isdisjoint(touched(*between))
            if untouched and any(_is_group(each, "commit") for each in walk(between)):
                dropped |= {position - 1, position}
    return tuple(stmt for position, stmt in enumerate(body) if position not in dropped)
