"""Refuses programs that could not keep their meaning. Needs teams to have been formed."""

from __future__ import annotations

from math import prod

import numpy as np

from tilegen.errors import CompileError
from tilegen.hardware.targets import TARGETS, Threads
from tilegen.ir.effects import Access, own_accesses, reads, writes
from tilegen.ir.evaluate import NotStaticError, evaluate
from tilegen.ir.expr import Var, constant, is_lazy, loads_in, same, variables_in
from tilegen.ir.intrinsics import INTRINSICS
from tilegen.ir.nodes import (
    Block,
    Copy,
    For,
    Gemm,
    Intrinsic,
    Parallel,
    Stmt,
)
from tilegen.ir.printer import show
from tilegen.ir.walk import blocks, expressions, free_variables, walk
from tilegen.passes.nodes import TILE_OPERATIONS, Team, jumps_out, signals
from tilegen.passes.races import check_races
from tilegen.passes.taint import Taint, divergence
from tilegen.passes.unit import Unit, sites

#: Index spaces beyond this many points are not enumerated.
_MOST_POINTS = 1 << 20
_COLLECTIVES = ("sync_threads", "sync_grid", "sync_cluster", "wgmma_wait", "set_max_nreg")
#: What a warp does together, or has one elected lane issue.
_FOR_WARPS, _ELECTED = ("transpose_scales",), ("tcgen05_commit", "tcgen05_copy_scales")


def verify(unit: Unit, body: Block) -> None:
    taint = divergence(unit, body)
    if unit.kernel.cluster != (1, 1, 1):
        _require(unit, 90, "a cluster of blocks", Stmt(span=unit.kernel.span))
    for stmt, team, _ in sites(body, unit.block):
        if isinstance(stmt, Intrinsic):
            _require(unit, INTRINSICS[stmt.name].capability, "this operation", stmt)
        if isinstance(stmt, Copy) and stmt.asynchronous:
            _require(unit, 90, "a TMA copy", stmt)
        _check_collective(stmt, team, taint)
    _check_unfitted(unit, body)
    check_races(body, unit.facts)
    _check_ranges(unit, body, {unit.kernel.thread: range(unit.kernel.threads)})


def _require(unit: Unit, capability: int, what: str, stmt: Stmt) -> None:
    target = unit.target
    if not (target.has_tcgen05 if capability == 100 else target.capability >= capability):
        least = next(name for name, t in TARGETS.items() if t.capability >= capability)
        raise CompileError(f"{what} needs {least}, not {target}\nCompile for {least}.", stmt.span)


def _check_collective(stmt: Stmt, team: Threads, taint: Taint) -> None:
    # A barrier with a count of its own says which threads meet.
    is_barrier = isinstance(stmt, Intrinsic) and stmt.name in _COLLECTIVES and len(stmt.args) < 2
    name = stmt.name if isinstance(stmt, Intrinsic) else ""
    if not (isinstance(stmt, TILE_OPERATIONS) or is_barrier or name in (*_FOR_WARPS, *_ELECTED)):
        return
    issued_by_one = isinstance(stmt, Copy | Gemm) and stmt.asynchronous
    issued_by_one &= not isinstance(stmt, Gemm) or stmt.c.buffer.scope == "tmem"
    what = "a barrier" if is_barrier else "a tile operation"
    if stmt in taint.controlled or (team.count == 1 and not issued_by_one and name not in _ELECTED):
        raise CompileError(
            f"{what} is under a condition that differs between threads\n"
            "All the threads that share it must reach it. A condition on the thread index must\n"
            "select consecutive whole warps; any other must be the same in every thread.\n"
            "Move it out of the branch or loop, or mask single elements inside T.Parallel.",
            stmt.span,
        )
    own_corners = isinstance(stmt, Copy) and stmt.leaders
    if not name and not own_corners and any(map(taint.of, expressions(stmt))) and team.count > 1:
        raise CompileError(
            "the corner or a flag of a tile operation differs between threads\n"
            "The threads share one operation on one region. To let each move its own elements,\n"
            "write a loop over them.",
            stmt.span,
        )


def _check_unfitted(unit: Unit, body: Block) -> None:
    """A loop may be given another layout than the author's only if nothing could tell."""
    loops = [stmt for stmt in walk(body) if isinstance(stmt, Parallel) and stmt.unfitted]
    by_hand = loops and (not unit.options.barriers or any(map(signals, walk(body))))
    for loop in loops:
        private = any(buffer.scope == "local" for buffer in reads(loop) - writes(loop))
        if by_hand or private or unit.kernel.thread in free_variables([loop]):
            raise CompileError(
                "this loop's layout is not made of digits, and it matters here which thread runs "
                "which iteration\n"
                "Use sums of multiples of `i // a % b`, or index with T.get_thread_binding().",
                loop.span,
            )


def _check_ranges(unit: Unit, block: Block, certain: dict[Var, range]) -> None:
    """`certain` has the variables that surely take every value of their range in this block."""
    for stmt in block:
        for access in own_accesses(stmt):
            if access.buffer.scope != "global":
                _check_access(unit, stmt, access, certain)
        inner = dict(certain)
        if isinstance(stmt, Parallel):
            inner |= {var: range(n) for var, n in zip(stmt.vars, stmt.extents, strict=True)}
        elif isinstance(stmt, Team):
            inner[unit.kernel.thread] = range(stmt.threads.start, stmt.threads.stop)
        elif isinstance(stmt, For) and (trips := constant(stmt.extent)):
            inner[stmt.var] = range(trips)
        else:
            inner = {}
        for body in blocks(stmt):
            _check_ranges(unit, body, {} if jumps_out(body) else inner)


def _check_access(unit: Unit, stmt: Stmt, access: Access, certain: dict[Var, range]) -> None:
    region = access.region
    buffer = region.buffer
    for dim, (start, extent) in enumerate(zip(region.starts, region.extents, strict=True)):
        low, high = unit.facts.bounds(start)
        last = int(buffer.shape[dim]) - extent
        if low >= 0 and high <= last:
            continue
        if high >= 0 and low <= last:
            used = list(variables_in(start))
            if not all(var in certain for var in used) or _is_masked(stmt, access):
                continue
            if prod(len(certain[var]) for var in used) > _MOST_POINTS:
                continue
            try:
                grid = np.meshgrid(*(certain[var] for var in used), sparse=True)
                values = evaluate(start, dict(zip(used, grid, strict=True)))
            except NotStaticError:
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
