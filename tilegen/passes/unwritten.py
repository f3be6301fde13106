"""Refuses a product that adds to a fragment which nothing can have written."""

from __future__ import annotations

from tilegen.errors import CompileError
from tilegen.ir.effects import own_accesses
from tilegen.ir.expr import constant
from tilegen.ir.nodes import Block, Buffer, For, Gemm, Stmt, While
from tilegen.ir.walk import blocks, walk


def check_accumulators(body: Block) -> None:
    _visit(body, set())


def _sets(stmt: Stmt) -> set[Buffer]:
    """What the statement itself writes, unless it only adds a product to it."""
    adds = isinstance(stmt, Gemm) and constant(stmt.clear) == 0
    return set() if adds else {access.buffer for access in own_accesses(stmt) if access.writes}


def _visit(block: Block, written: set[Buffer]) -> None:
    for stmt in block:
        written |= _sets(stmt)
        if isinstance(stmt, For | While):
            written.update(*map(_sets, walk(stmt.body)))
        if isinstance(stmt, Gemm):
            total = stmt.c.buffer.base or stmt.c.buffer
            if total.scope == "fragment" and total not in written:
                raise CompileError(
                    f"this gemm adds to {total.name}, which has no value yet\n"
                    f"Call T.clear({total.name}) first, or pass clear_accum=True.",
                    stmt.span,
                )
        for inner in blocks(stmt):
            _visit(inner, written)
