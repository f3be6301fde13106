"""Refuses an index that is surely outside its tile."""

from __future__ import annotations

import numpy as np

from tilegen.errors import CompileError
from tilegen.ir.effects import Access, own_accesses
from tilegen.ir.expr import Var, constant, is_lazy, loads_in, same
from tilegen.ir.nodes import Block, For, Parallel, Region, Stmt
from tilegen.ir.printer import show
from tilegen.ir.walk import blocks, expressions
from tilegen.passes.analysis.boxes import indices_of
from tilegen.passes.analysis.statements import jumps_out
from tilegen.passes.nodes import ThreadGroup
from tilegen.passes.program import TileProgram

#: Index spaces beyond this many points are not enumerated.
_MOST_POINTS = 1 << 20


def check_bounds(program: TileProgram) -> TileProgram:
    """Refuse an access to a tile or a private array that some thread surely makes out of range.

    Needs `simplify`, which spells indices out in loop variables, and `form_thread_groups`.
    Guarantees nothing of an access under a condition, or one whose index comes from data.

        shared a: float32[64]
        parallel i < (64,)       =>    refused: index 64 is out of range for dimension 0 of a
          a[i + 1] = 0.0
    """
    _check_ranges(program, program.body, {program.kernel.thread: range(program.kernel.threads)})
    return program


def _check_ranges(program: TileProgram, block: Block, certain: dict[Var, range]) -> None:
    """`certain` has the variables that surely take every value of their range in this block."""
    for stmt in block:
        for access in own_accesses(stmt):
            if access.buffer.scope != "global":
                _check_access(program, stmt, access, certain)
        inner = dict(certain)
        if isinstance(stmt, Parallel):
            inner |= {var: range(n) for var, n in zip(stmt.vars, stmt.extents, strict=True)}
        elif isinstance(stmt, ThreadGroup):
            inner[program.kernel.thread] = range(stmt.threads.start, stmt.threads.stop)
        elif isinstance(stmt, For) and (trips := constant(stmt.extent)):
            inner[stmt.var] = range(trips)
        else:
            inner = {}
        for body in blocks(stmt):
            _check_ranges(program, body, {} if jumps_out(body) else inner)


def _check_access(
    program: TileProgram, stmt: Stmt, access: Access, certain: dict[Var, range]
) -> None:
    region = access.region
    buffer = region.buffer
    for dim, (start, extent) in enumerate(zip(region.starts, region.extents, strict=True)):
        low, high = program.facts.bounds(start)
        last = int(buffer.shape[dim]) - extent
        if low >= 0 and high <= last:
            continue
        if high >= 0 and low <= last:
            values = indices_of(Region(buffer, (start,), (extent,)), certain, _MOST_POINTS)
            if values is None or _is_masked(stmt, access):
                continue
            low, high = int(np.min(values)), int(np.max(values))
        if low < 0 or high > last:
            reached = low if low < 0 else high + extent - 1
            raise CompileError(
                f"index {reached} is out of range for dimension {dim} of {buffer.name}, "
                f"whose shape is {buffer.shape}\n"
                f"The index starts at {show(start)}. Only global tensors are guarded.\n"
                "Shorten the loop, or put the access under a condition.",
                stmt.span,
            )


def _is_masked(stmt: Stmt, access: Access) -> bool:
    place = access.region.buffer.load(access.region.starts)
    return not access.writes and any(
        is_lazy(expr, load)
        for expr in expressions(stmt)
        for load in loads_in(expr)
        if same(load, place)
    )
