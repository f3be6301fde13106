"""What is true of all tile IR, whoever made it: scopes, ranks, types and nesting."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TypeAlias
from weakref import WeakKeyDictionary

from tilegen.ir.effects import own_accesses
from tilegen.ir.expr import Var, dtype_of, variables_in
from tilegen.ir.nodes import (
    Block,
    Break,
    Continue,
    Copy,
    For,
    Gemm,
    If,
    Kernel,
    Let,
    Parallel,
    Reduce,
    Stmt,
    Store,
    While,
)
from tilegen.ir.walk import blocks, bound_by, expressions

#: A statement, and what is wrong with it.
Fault: TypeAlias = tuple[Stmt, str]


def faults_in(kernel: Kernel, known: Iterable[Var]) -> Iterator[Fault]:
    """`known` has the variables that come from outside the launch."""
    bound = Counter([*known, *kernel.blocks, kernel.thread])
    return _in_block(kernel.body, bound, in_loop=False, in_parallel=False)


def _in_block(
    block: Block, bound: Counter[Var], *, in_loop: bool, in_parallel: bool
) -> Iterator[Fault]:
    """`bound` counts each variable's bindings that are in scope, since a `Let` may hide another."""
    named: list[Var] = []
    for stmt in block:
        used, faults = _by_itself(stmt)
        yield from ((stmt, fault) for fault in faults)
        yield from ((stmt, f"{var.name} is not in scope") for var in used if not bound[var])
        if isinstance(stmt, Break | Continue) and not in_loop:
            yield stmt, "it is in no loop"
        if in_parallel and isinstance(stmt, Parallel | Copy | Gemm | Reduce):
            yield stmt, "a tile operation is inside a parallel loop"
        bound.update(own := bound_by(stmt))
        if not (inner := blocks(stmt)):
            named += own
            continue
        loops = in_loop or isinstance(stmt, For | While | Parallel)
        parallel = in_parallel or isinstance(stmt, Parallel)
        for body in inner:
            yield from _in_block(body, bound, in_loop=loops, in_parallel=parallel)
        bound.subtract(own)
    bound.subtract(named)


_CHECKED: WeakKeyDictionary[Stmt, tuple[set[Var], list[str]]] = WeakKeyDictionary()


def _by_itself(stmt: Stmt) -> tuple[set[Var], list[str]]:
    """The statement's variables and its own faults. Most statements outlast many passes."""
    if stmt not in _CHECKED:
        _CHECKED[stmt] = set().union(*map(variables_in, expressions(stmt))), list(_mismatches(stmt))
    return _CHECKED[stmt]


def _mismatches(stmt: Stmt) -> Iterator[str]:
    for region in (access.region for access in own_accesses(stmt)):
        if not len(region.starts) == len(region.extents) == len(region.buffer.shape):
            yield f"{region.buffer.name} is given {len(region.starts)} indices"
    match stmt:
        case Let() if dtype_of(stmt.value) != dtype_of(stmt.var):
            yield f"a {dtype_of(stmt.value)} is bound to a {dtype_of(stmt.var)}"
        case Store() if dtype_of(stmt.value) != stmt.buffer.dtype:
            yield f"a {dtype_of(stmt.value)} is stored in {stmt.buffer.dtype}"
        case If() | While() if dtype_of(stmt.condition) != "bool":
            yield f"its condition is a {dtype_of(stmt.condition)}"
        case Copy() if stmt.src.shape != stmt.dst.shape:
            yield f"it copies the shape {stmt.src.shape} to {stmt.dst.shape}"
        case Parallel() if len(stmt.vars) != len(stmt.extents):
            yield f"it has {len(stmt.vars)} variables for {len(stmt.extents)} extents"
