"""Program slicing: the part of a block that some of its statements need, to run them elsewhere."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from tilegen.ir.effects import accesses, own_accesses
from tilegen.ir.expr import Var, variables_in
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
    around: dict[Stmt, list[Stmt]] = defaultdict(list)
    #: What makes each variable and each private array, and what leaves each loop.
    makers: dict[Var | Buffer | Stmt | None, list[Stmt]] = defaultdict(list)

    def index(block: Block, parent: Stmt | None, loop: Stmt | None) -> None:
        for stmt in block:
            around[stmt] += [parent] if parent else []
            if stmt in wanted or isinstance(stmt, Parallel):
                continue
            for var in bound_by(stmt) if isinstance(stmt, Let | Intrinsic) else ():
                makers[var].append(stmt)
            if isinstance(stmt, Store) and stmt.buffer.scope == "local" and private_arrays:
                makers[stmt.buffer.root].append(stmt)
            if isinstance(stmt, Break | Continue) and loop:
                makers[loop].append(stmt)
            for inner in blocks(stmt):
                index(inner, stmt, stmt if isinstance(stmt, For | While) else loop)

    index(block, None, None)
    kept: set[Stmt] = set()
    news = [stmt for stmt in wanted if stmt in around]
    variables = free_variables(stmt for new in wanted.values() for stmt in new)
    news += [stmt for var in variables for stmt in makers.pop(var, ())]
    while news:
        if (stmt := news.pop()) not in kept:
            kept.add(stmt)
            needs = [var for expr in expressions(stmt) for var in variables_in(expr)]
            used = accesses(stmt) if stmt in wanted else own_accesses(stmt)
            needs += [stmt, *(access.buffer for access in used)]
            news += [*around[stmt], *(maker for need in needs for maker in makers.pop(need, ()))]

    def cut(block: Block) -> Iterator[Stmt]:
        for stmt in (stmt for stmt in block if stmt in kept):
            yield from wanted[stmt] if stmt in wanted else [map_blocks(stmt, cut)]

    return tuple(cut(block))
