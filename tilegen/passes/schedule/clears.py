"""Lets the first MMA on an accumulator discard it, instead of filling it with zeros."""

from __future__ import annotations

from dataclasses import replace

from tvm import tirx

from tilegen.ir.effects import touched, writes
from tilegen.ir.expr import (
    TRUE,
    const,
    constant,
    dtype_of,
    loads_in,
)
from tilegen.ir.nodes import Block, Buffer, For, If, Stmt
from tilegen.ir.walk import contains, map_blocks
from tilegen.passes.analysis.host import surely_runs
from tilegen.passes.analysis.statements import jumps_out, zeroed_by
from tilegen.passes.nodes import Mma, Transfer
from tilegen.passes.program import Draft, TileProgram


def fold_clears(program: TileProgram) -> TileProgram:
    """Drop the zero fill of an accumulator whose first MMA can discard it (wgmma's `scale-d`).

    Needs `choose_emitters`, for the plans that can.
    Guarantees that a loop which may have no trips still leaves zeros.

        total[i, j] = 0.0               for k < 8
        for k < 8                 =>      mma total += a @ b clear=k == 0
          mma total += a @ b
    """
    if not contains(program.body, Mma):
        return program
    draft = Draft.of(program)
    return draft.finish(_folded(draft, program.body))


def _folded(draft: Draft, block: Block) -> Block:
    result: list[Stmt] = []
    dropped: set[Stmt] = set()
    #: For each form of an accumulator that nothing has used since its fill, the statements of that.
    fills: dict[Buffer, Block] = {}
    for stmt in block:
        stmt = map_blocks(stmt, lambda inner: _folded(draft, inner))
        if fills and jumps_out((stmt,)):
            fills.clear()
        used = dict.fromkeys(fills[buffer] for buffer in touched(stmt) if buffer in fills)
        for form in touched(*(each for clearing in used for each in clearing)):
            del fills[form]
        after: list[Stmt] = []
        for clearing in used:
            forms = list(touched(*clearing))
            stored = isinstance(stmt, Transfer) and not stmt.load and stmt.tile.is_whole
            if stored and len(clearing) == 1 and writes(stmt).isdisjoint(forms):
                fills |= dict.fromkeys(touched(stmt), (*clearing, stmt))
            elif new := _discarding(draft, stmt, forms[-1], set(forms), clearing):
                text = f"the first MMA replaces the clear of {forms[-1].name}"
                draft.note("schedule", text, stmt.span)
                dropped.update(clearing)
                *if_no_trips, stmt = new
                # An issuer can then have tensor memory from the start of the loop.
                (after if forms[-1].scope == "tmem" else result).extend(if_no_trips)
        result += stmt, *after
        if accumulator := zeroed_by(stmt):
            fills[accumulator] = (stmt,)
    return tuple(stmt for stmt in result if stmt not in dropped)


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
    draft: Draft, stmt: Stmt, accumulator: Buffer, forms: set[Buffer], clearing: Block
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
    if surely_runs(draft, stmt.extent):
        return (loop,)
    return If(stmt.extent <= 0, clearing, span=stmt.span), loop
