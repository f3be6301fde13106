"""Refuses a product that adds to a fragment which nothing can have written."""

from __future__ import annotations

from tilegen.errors import CompileError
from tilegen.ir.effects import own_accesses
from tilegen.ir.expr import constant
from tilegen.ir.nodes import Block, Buffer, For, Gemm, Stmt, While
from tilegen.ir.walk import blocks, walk
from tilegen.passes.program import TileProgram


def check_accumulators(program: TileProgram) -> TileProgram:
    """Refuse a GEMM that adds to a fragment which no path has given a value.

    Needs nothing, since it reads the kernel as it was traced.
    Guarantees that something writes each accumulator before its first product, or in its loop.

        fragment total: float32[64, 64]    =>    refused: this gemm adds to total, which has no
        gemm a=a, b=b, c=total                   value yet
    """
    _visit(program.source.body, set())
    return program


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
            total = stmt.c.buffer.root
            if total.scope == "fragment" and total not in written:
                raise CompileError(
                    f"this gemm adds to {total.name}, which has no value yet\n"
                    f"Call T.clear({total.name}) first, or pass clear_accum=True.",
                    stmt.span,
                )
        for inner in blocks(stmt):
            _visit(inner, written)
