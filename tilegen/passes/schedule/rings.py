"""Makes the rings through which loads that run ahead pass their tiles, and merges equal ones.

A ring is what CUTLASS calls a pipeline; `Ring` describes its four steps.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from tilegen.ir.effects import own_accesses
from tilegen.ir.nodes import Buffer, Copy, For, Stmt
from tilegen.ir.walk import contains, find, rewrite, swap_buffers, walk
from tilegen.passes.analysis.statements import is_step, split_roles
from tilegen.passes.layout.decomposition import copy_loop
from tilegen.passes.nodes import (
    AsyncLoop,
    BulkCopy,
    Mma,
    Ring,
    RingStep,
    ThreadGroup,
    mbarriers,
    recast,
)
from tilegen.passes.plans import PlannedLoad
from tilegen.passes.program import TileProgram


def rings_for(program: TileProgram, role: str) -> dict[Ring, list[PlannedLoad]]:
    """The rings of one role's loads. Those that are waited for and released together share one."""
    groups: dict[object, list[PlannedLoad]] = defaultdict(list)
    for load in (load for load in program.loads if load.role == role):
        by_trip = load.loop, bool(load.tma)
        groups[by_trip if role == "consumer" else (load.first_use, load.last_use)].append(load)
    moved = {load.stmt for load in program.loads}
    #: How each tile's users complete; "none" for ordinary loads and stores.
    users: dict[Buffer, set[str]] = defaultdict(set)
    for stmt in (stmt for stmt in walk(program.body) if stmt not in moved):
        for access in own_accesses(stmt):
            users[access.buffer].add(stmt.plan.completion if isinstance(stmt, Mma) else "none")
    return {_ring(loads, users): loads for loads in groups.values()}


def _ring(loads: list[PlannedLoad], users: Mapping[Buffer, set[str]]) -> Ring:
    first, tiles = loads[0], tuple(load.tile for load in loads)
    completions = set().union(*(users[tile] for tile in tiles))
    produced = first.role == "producer"
    by_commit = produced and completions == {"barrier"}
    releases = 1 if by_commit else first.threads.warps
    full = mbarriers(tiles[0], "full", first.depth, 1) if first.tma else None
    empty = mbarriers(tiles[0], "empty", first.depth, releases) if produced else None
    return Ring(tiles, first.depth, full, empty, by_commit, generic="none" in completions)


def into_ring(program: TileProgram, load: PlannedLoad, ring: Ring) -> Stmt:
    """The load as an asynchronous one that fills the ring's next slot."""
    stmt = load.stmt
    if load.tma:
        return recast(stmt, BulkCopy, plan=load.tma, ring=ring)
    loop = copy_loop(program, stmt, load.threads) if isinstance(stmt, Copy) else stmt
    return recast(loop, AsyncLoop, ring=ring)


def swap_ring(stmt: Stmt, rings: Mapping[Ring, Ring]) -> Stmt:
    if isinstance(stmt, RingStep | BulkCopy) and stmt.ring and stmt.ring in rings:
        return replace(stmt, ring=rings[stmt.ring])
    return stmt


def merge_rings(program: TileProgram) -> TileProgram:
    """Let loops that load the same tiles, one loop after another, go through one ring.

    A producer may run ahead into the next loop, so rings of their own could not share memory. A
    ring of tcgen05 operands is left alone, since its loop may move to an MMA warp.

    Needs `specialize_warps`.
    Guarantees that such loops take the shared memory of one.

        for k < n                 for k < n
          wait ring(a)      =>      wait ring(a)
        for k < m                 for k < m
          wait ring(a.2)            wait ring(a)
    """
    _, consumer = split_roles(program.body)
    kinds: dict[object, tuple[Ring, set[Stmt]]] = {}
    rings: dict[Ring, Ring] = {}
    for loop in find(consumer, For):
        for ring in (s.ring for s in loop.body if is_step(s, "wait")):
            if not ring.empty or ring.depth < 2 or ring.released_by_commit:
                continue
            tiles = tuple((program.origin(tile), program.layouts[tile]) for tile in ring.tiles)
            kind = tiles, ring.empty.arrivals, ring.generic
            first, inside = kinds.setdefault(kind, (ring, set()))
            if loop not in inside:
                inside.update(walk([loop]))
                rings[ring] = first
    rings = {old: new for old, new in rings.items() if old is not new}
    if not rings or contains(consumer, ThreadGroup):
        return program
    tiles_of = {
        a: b for old, new in rings.items() for a, b in zip(old.tiles, new.tiles, strict=True)
    }
    return program.with_body(
        rewrite(program.body, lambda s: [swap_buffers(swap_ring(s, rings), tiles_of, deep=False)])
    )
