"""The part of a block that some of its statements need, so that others can run them ahead."""

from __future__ import annotations

from collections.abc import Mapping

from tilegen.ir.effects import own_accesses
from tilegen.ir.expr import variables_in
from tilegen.ir.nodes import (
    Block,
    Break,
    Buffer,
    Continue,
    For,
    Intrinsic,
    Let,
    Parallel,
    Stmt,
    Store,
    While,
)
from tilegen.ir.walk import blocks, bound_by, expressions, free_variables, map_blocks


def slice_for(block: Block, wanted: Mapping[Stmt, Block], *, private_arrays: bool) -> Block:
    """`wanted` statements, each replaced as it says, with their control flow and their scalars.

    With `private_arrays`, the slice also repeats the stores to those that it reads.
    """
    variables = free_variables(stmt for new in wanted.values() for stmt in new)
    arrays: set[Buffer] = set()

    def use(stmt: Stmt) -> None:
        variables.update(*map(variables_in, expressions(stmt)))
        if private_arrays:
            arrays.update(a.buffer for a in own_accesses(stmt) if a.buffer.scope == "local")

    def cut(block: Block, in_kept_loop: bool) -> Block:
        kept: list[Stmt] = []
        for stmt in reversed(block):
            if stmt in wanted:
                use(stmt)
                kept += reversed(wanted[stmt])
            elif new := needed(stmt, in_kept_loop):
                use(new)
                kept.append(new)
        return tuple(reversed(kept))

    def needed(stmt: Stmt, in_kept_loop: bool) -> Stmt | None:
        if isinstance(stmt, Let | Intrinsic):
            return stmt if variables.intersection(bound_by(stmt)) else None
        if isinstance(stmt, Store):
            return stmt if (stmt.buffer.base or stmt.buffer) in arrays else None
        if isinstance(stmt, Break | Continue):
            return stmt if in_kept_loop else None
        if isinstance(stmt, Parallel) or not blocks(stmt):
            return None
        if isinstance(stmt, For | While):
            in_kept_loop = bool(cut(stmt.body, False))
        new = map_blocks(stmt, lambda inner: cut(inner, in_kept_loop))
        return new if any(blocks(new)) else None

    # A private array that is needed late may be written early, or on an earlier trip.
    size = -1
    while size != (size := len(variables) + len(arrays)):
        result = cut(block, False)
    return result
