"""Makes the rings through which tiles pass between roles or trips, and merges equal ones.

A ring is what CUTLASS calls a pipeline; `Ring` describes its four steps.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilegen.hardware.targets import WARP_THREADS, WARPGROUP_THREADS
from tilegen.ir.effects import access_counts, own_accesses
from tilegen.ir.nodes import Block, Buffer, For, Stmt
from tilegen.ir.walk import contains, find, rewrite, swap_buffers, walk
from tilegen.passes.analysis.statements import is_step, split_roles
from tilegen.passes.nodes import (
    AsyncLoop,
    BulkCopy,
    Mma,
    Ring,
    RingStep,
    ThreadGroup,
    mbarriers,
)
from tilegen.passes.plans import PlannedLoad
from tilegen.passes.program import TileProgram
from tilegen.schedule import ASSIST, LOAD, MMA, STORE

#: An issuer's commit is one arrival. Any other role has one for each of its warps.
_ARRIVALS = {MMA: 1, STORE: 1, ASSIST: WARPGROUP_THREADS // WARP_THREADS}


class Rings:
    """Makes the rings of one kernel."""

    def __init__(self, program: TileProgram, loads: Sequence[PlannedLoad]) -> None:
        self._warps, self.uses = program.block.warps, access_counts(*program.body)
        moved, self._loader = set(walk(load.stmt for load in loads)), program.loader
        #: How each tile's users complete; "none" for ordinary loads and stores.
        self._completions: dict[Buffer, set[str]] = defaultdict(set)
        for stmt in (stmt for stmt in walk(program.body) if stmt not in moved):
            completion = stmt.plan.completion if isinstance(stmt, Mma) else "none"
            for access in own_accesses(stmt):
                self._completions[access.buffer].add(completion)

    def for_loads(self, loads: Sequence[PlannedLoad], readers: tuple[str, ...], lag: int) -> Ring:
        first, tiles = loads[0], tuple(load.tile for load in loads)
        completions = set().union(*(self._completions[tile] for tile in tiles))
        produced = first.role == "producer"
        by_commit = produced and completions == {"barrier"}
        warps = 1 if by_commit else first.threads.warps
        releases = sum(_ARRIVALS.get(role, warps) for role in readers)
        is_copied = produced and not all(load.is_bulk for load in loads)
        fillers = self._loader.warps if self._loader and is_copied else 1
        is_signalled = produced or first.is_bulk
        full = mbarriers(tiles[0], "full", first.depth, fillers) if is_signalled else None
        empty = mbarriers(tiles[0], "empty", first.depth, releases) if produced else None
        generic = "none" in completions
        ring = Ring(tiles, first.depth, full, empty, by_commit, generic, readers=readers, lag=lag)
        return replace(ring, is_copied=is_copied)

    def between(
        self,
        tiles: tuple[Buffer, ...],
        depth: int,
        filler: str,
        reader: str,
        returned_by: str | None,
        slices: int = 1,
    ) -> Ring:
        """For tiles that one role's statements leave to another's."""

        def barriers(name: str, role: str) -> Buffer:
            arrivals = _ARRIVALS.get(role, self._warps // slices)
            return mbarriers(tiles[0], name, depth * slices, arrivals)

        full, empty = (
            barriers("full", filler),
            barriers("empty", returned_by) if returned_by else None,
        )
        generic = any(tile.scope == "shared" for tile in tiles)
        return Ring(tiles, depth, full, empty, False, generic, "block", filler, (reader,), slices)


def into_ring(load: PlannedLoad, ring: Ring) -> Block:
    """The load's steps, which now fill the ring's next slot."""
    kinds = BulkCopy, AsyncLoop
    return rewrite(load.steps, lambda s: [replace(s, ring=ring) if isinstance(s, kinds) else s])


def swap_ring(stmt: Stmt, rings: Mapping[Ring, Ring]) -> Stmt:
    if isinstance(stmt, RingStep | BulkCopy | AsyncLoop) and stmt.ring and stmt.ring in rings:
        return replace(stmt, ring=rings[stmt.ring])
    return stmt


def merge_rings(program: TileProgram) -> TileProgram:
    """Let loops that load the same tiles, one loop after another, go through one ring.

    A producer may run ahead into the next loop, so rings of their own could not share memory. A
    ring of tcgen05 operands is left alone, since its loop may move to an MMA warp.

    Needs `schedule_loops`.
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
            if not ring.empty or ring.filler != LOAD or ring.depth < 2 or ring.released_by_commit:
                continue
            tiles = tuple((program.origin(tile), program.layouts[tile]) for tile in ring.tiles)
            kind = tiles, ring.empty.arrivals, ring.generic, ring.readers, ring.lag, ring.is_copied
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
