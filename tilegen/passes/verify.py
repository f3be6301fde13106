"""Refuses programs that could not keep their meaning. Needs teams to have been formed."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

import numpy as np

from tilegen.emitters.builder import Threads
from tilegen.errors import CompileError
from tilegen.hardware.targets import TARGETS
from tilegen.ir.effects import Access, own_accesses
from tilegen.ir.evaluate import NotStaticError, evaluate
from tilegen.ir.expr import Expr, Var, constant, is_lazy, loads_in, same, separate, variables_in
from tilegen.ir.intrinsics import INTRINSICS
from tilegen.ir.nodes import (
    Block,
    Buffer,
    Copy,
    For,
    Gemm,
    If,
    Intrinsic,
    Let,
    Parallel,
    Stmt,
    Store,
    While,
    buffer_of,
)
from tilegen.ir.printer import show
from tilegen.ir.walk import blocks, bound_by, expressions, walk
from tilegen.passes.nodes import TILE_OPERATIONS, Team, jumps_out
from tilegen.passes.taint import Taint, divergence
from tilegen.passes.unit import Unit, sites

#: Index spaces beyond this many points are not enumerated.
_MOST_POINTS = 1 << 20
_COLLECTIVES = ("sync_threads", "sync_grid", "sync_cluster", "wgmma_wait", "set_max_nreg")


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
        if isinstance(stmt, Parallel):
            _check_races(stmt, stmt.body, dict.fromkeys(stmt.vars, None), [])
    _check_private_arrays(body)
    _check_ranges(unit, body, {unit.kernel.thread: range(unit.kernel.threads)})


def _require(unit: Unit, capability: int, what: str, stmt: Stmt) -> None:
    target = unit.target
    if not (target.has_tcgen05 if capability == 100 else target.capability >= capability):
        least = next(name for name, t in TARGETS.items() if t.capability >= capability)
        raise CompileError(f"{what} needs {least}, not {target}\nCompile for {least}.", stmt.span)


def _check_collective(stmt: Stmt, team: Threads, taint: Taint) -> None:
    # A barrier with a count of its own says which threads meet.
    is_barrier = isinstance(stmt, Intrinsic) and stmt.name in _COLLECTIVES and len(stmt.args) < 2
    if not isinstance(stmt, TILE_OPERATIONS) and not is_barrier:
        return
    issued_by_one = isinstance(stmt, Copy | Gemm) and stmt.asynchronous
    issued_by_one &= not isinstance(stmt, Gemm) or stmt.c.buffer.scope == "tmem"
    what = "a barrier" if is_barrier else "a tile operation"
    if stmt in taint.controlled or (team.count == 1 and not issued_by_one):
        raise CompileError(
            f"{what} is under a condition that differs between threads\n"
            "All the threads that share it must reach it. A condition on the thread index must\n"
            "select consecutive whole warps; any other must be the same in every thread.\n"
            "Move it out of the branch or loop, or mask single elements inside T.Parallel.",
            stmt.span,
        )
    if not is_barrier and any(map(taint.of, expressions(stmt))) and team.count > 1:
        raise CompileError(
            "the corner or a flag of a tile operation differs between threads\n"
            "The threads share one operation on one region. To let each move its own elements,\n"
            "write a loop over them.",
            stmt.span,
        )


def _check_races(
    loop: Parallel, block: Block, sources: dict[Var, set[Var] | None], guards: list[Expr]
) -> None:
    """`sources` has, for each variable of the body, the loop variables that it depends on."""

    def depends(expr: Expr) -> set[Var]:
        if any(buffer_of(load).scope == "local" for load in loads_in(expr)):
            return set(loop.vars)
        return set().union(*(sources[v] or {v} for v in variables_in(expr) if v in sources))

    for stmt in block:
        moving = set().union(*map(depends, expressions(stmt)))
        if isinstance(stmt, Intrinsic):
            moving = set(loop.vars)
        sources.update((var, moving) for var in bound_by(stmt) if moving)
        if isinstance(stmt, Store) and stmt.buffer.scope != "local":
            told_apart = set().union(*map(depends, [*stmt.indices, *guards]))
            pairs = zip(loop.vars, loop.extents, strict=True)
            unseen = {var for var, extent in pairs if extent > 1} - told_apart
            updates = _updates_itself(stmt, loop)
            if (unseen and updates) or unseen & depends(stmt.value):
                raise _race(stmt)
            if updates and not any(map(depends, guards)) and _repeats_a_place(stmt, loop):
                raise _race(stmt)
        inner = [*guards, *expressions(stmt)] if isinstance(stmt, If | For | While) else guards
        for body in blocks(stmt):
            _check_races(loop, body, sources, inner)
            if jumps_out(body):
                guards = inner


def _updates_itself(store: Store, loop: Parallel) -> bool:
    values = [store.value]
    for stmt in reversed(list(walk(loop.body))):
        if isinstance(stmt, Let) and any(stmt.var in variables_in(value) for value in values):
            values.append(stmt.value)
    place = store.buffer.load(store.indices)
    return any(same(load, place) for value in values for load in loads_in(value))


def _repeats_a_place(store: Store, loop: Parallel) -> bool:
    parts = [separate(index, loop.vars) for index in store.indices]
    inner = {var for stmt in walk(loop.body) for var in bound_by(stmt)}
    plain = all(index in loop.vars or constant(index) is not None for index in store.indices)
    if plain or None in parts or prod(loop.extents) > _MOST_POINTS:
        return False
    if any(variables_in(index) & inner for index in store.indices):
        return False
    grid = np.indices(loop.extents).reshape(len(loop.extents), -1)
    try:
        values = dict(zip(loop.vars, grid, strict=True))
        places = [evaluate(part[0], values) + 0 * grid[0] for part in parts if part]
    except NotStaticError:
        return False
    return bool(np.unique(places, axis=1).shape[1] < grid.shape[1])


def _race(stmt: Stmt) -> CompileError:
    name = next(access.buffer.name for access in own_accesses(stmt) if access.writes)
    return CompileError(
        f"several iterations of a T.Parallel loop write the same element of {name}\n"
        "The iterations run at once, on different threads, so all but one write would be lost.\n"
        "Use T.reduce_sum or a reducer, T.atomic_add, or a T.serial loop inside the parallel one.",
        stmt.span,
    )


def _check_private_arrays(body: Block) -> None:
    """What an iteration leaves in a private variable means nothing once the iteration is over."""
    stale: dict[Buffer, Stmt] = {}

    def visit(block: Block) -> None:
        for stmt in block:
            own = [a for a in own_accesses(stmt) if a.buffer.scope == "local"]
            for access in own:
                if access.reads and not access.writes and access.buffer in stale:
                    raise _race(stale[access.buffer])
            for access in own:
                if access.writes:
                    stale.pop(access.buffer, None)
            stores = dict(_private_stores(stmt)) if isinstance(stmt, Parallel) else {}
            stale.update(stores)
            for inner in blocks(stmt):
                visit(inner)
            stale.update(stores)

    visit(body)


def _private_stores(loop: Parallel) -> Iterator[tuple[Buffer, Stmt]]:
    for stmt in walk(loop.body) if prod(loop.extents) > 1 else ():
        if isinstance(stmt, Store) and stmt.buffer.scope == "local":
            yield stmt.buffer.base or stmt.buffer, stmt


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
