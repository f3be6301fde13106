"""Lets the first MMA on an accumulator discard it, instead of filling it with zeros."""

from __future__ import annotations

from dataclasses import replace

import tvm_ffi
from tvm import ir, tirx

from tilegen.emitters.thread.vectorize import is_zero
from tilegen.ir.effects import replaces, touched, writes
from tilegen.ir.expr import (
    SIGNED,
    TRUE,
    Expr,
    const,
    constant,
    divisors_in,
    dtype_of,
    loads_in,
    variables_in,
)
from tilegen.ir.nodes import Block, Buffer, For, If, Parallel, Stmt, Store
from tilegen.ir.walk import contains, map_blocks
from tilegen.passes.nodes import Mma, Transfer, jumps_out
from tilegen.passes.unit import Unit


def fold_clears(unit: Unit, block: Block) -> Block:
    return _folded(unit, block) if contains(block, Mma) else block


def _folded(unit: Unit, block: Block) -> Block:
    result: list[Stmt] = []
    dropped: set[Stmt] = set()
    #: For each form of an accumulator that nothing has used since its fill, the statements of that.
    fills: dict[Buffer, Block] = {}
    for stmt in block:
        stmt = map_blocks(stmt, lambda inner: _folded(unit, inner))
        if fills and jumps_out((stmt,)):
            fills.clear()
        used = dict.fromkeys(fills[buffer] for buffer in touched(stmt) if buffer in fills)
        for form in touched(*(each for clearing in used for each in clearing)):
            del fills[form]
        for clearing in used:
            forms = list(touched(*clearing))
            stored = isinstance(stmt, Transfer) and not stmt.load and stmt.tile.is_whole
            if stored and len(clearing) == 1 and writes(stmt).isdisjoint(forms):
                fills |= dict.fromkeys(touched(stmt), (*clearing, stmt))
            elif new := _discarding(unit, stmt, forms[-1], set(forms), clearing):
                text = f"the first MMA replaces the clear of {forms[-1].name}"
                unit.note("schedule", text, stmt.span)
                dropped.update(clearing)
                *before, stmt = new
                result += before
        result.append(stmt)
        if accumulator := zeroed_by(stmt):
            fills[accumulator] = (stmt,)
    return tuple(stmt for stmt in result if stmt not in dropped)


def zeroed_by(stmt: Stmt) -> Buffer | None:
    """The fragment that the statement does nothing but fill with zeros."""
    store = stmt.body[0] if isinstance(stmt, Parallel) and len(stmt.body) == 1 else None
    if not isinstance(store, Store) or store.buffer.scope != "fragment":
        return None
    return store.buffer if is_zero(store.value) and replaces(stmt) else None


def _accumulates(stmt: Stmt, accumulator: Buffer) -> bool:
    return (
        isinstance(stmt, Mma)
        and stmt.plan.clears
        and not stmt.asynchronous
        and stmt.c.buffer is accumulator
        and stmt.c.is_whole
        and constant(stmt.clear) == 0
    )


def _discarding(
    unit: Unit, stmt: Stmt, accumulator: Buffer, forms: set[Buffer], clearing: Block
) -> Block:
    if isinstance(stmt, Mma) and _accumulates(stmt, accumulator):
        return (replace(stmt, clear=TRUE),)
    if not isinstance(stmt, For) or jumps_out(stmt.body) or loads_in(stmt.extent):
        return ()
    first = next(inner for inner in stmt.body if not forms.isdisjoint(touched(inner)))
    if not isinstance(first, Mma) or not _accumulates(first, accumulator):
        return ()
    zero = const(0, dtype_of(stmt.var))
    discarding = replace(first, clear=tirx.EQ(stmt.var, zero))
    loop = replace(stmt, body=tuple(discarding if inner is first else inner for inner in stmt.body))
    if _runs(unit, stmt.extent):
        return (loop,)
    return If(stmt.extent <= 0, clearing, span=stmt.span), loop


def _runs(unit: Unit, trips: Expr) -> bool:
    """Whether there is at least one trip. A variant that is chosen at launch may assume so."""
    if unit.facts.bounds(trips)[0] > 0:
        return True
    if unit.speculative and unit.has_other_variant and _host_knows(unit, trips):
        unit.conditions.append(trips > 0)
        return True
    return False


def _host_knows(unit: Unit, expr: Expr) -> bool:
    """Whether the host, whose integers never wrap, finds the value that the device does."""
    nodes: list[Expr] = []
    tvm_ffi.structural_walk(expr, (ir.Expr, nodes.append))
    return (
        variables_in(expr) <= set(unit.symbols)
        and not any(isinstance(n, ir.Call | tirx.Div | tirx.Mod | tirx.BitwiseNot) for n in nodes)
        and all(dtype_of(node) in (*SIGNED, "bool") for node in nodes)
        and all(unit.facts.fits(n.value, dtype_of(n)) for n in nodes if _narrows(n))
        and not divisors_in(expr)
    )


def _narrows(node: Expr) -> bool:
    return isinstance(node, tirx.Cast) and dtype_of(node) != "int64"
