"""The decisions that one pass makes and later ones read. A `TileProgram` carries them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tilegen.emitters.copy.tma import TmaPlan
from tilegen.hardware.targets import Threads
from tilegen.ir.expr import Var
from tilegen.ir.nodes import Buffer, For, Scope, Stmt
from tilegen.layout.core import Layout


class Home(NamedTuple):
    """The layout in which a fragment is kept, and the threads whose registers hold it."""

    layout: Layout
    threads: Threads


class Placed(NamedTuple):
    """One place in which a fragment's value can be: some threads' registers, or a tile."""

    fragment: Buffer
    scope: Scope
    layout: Layout | None = None
    threads: Threads | None = None


@dataclass(frozen=True, eq=False)
class PlannedLoad:
    """A statement that fills `tile` up to `depth` versions ahead."""

    stmt: Stmt
    tile: Buffer
    #: "producer": a thread that the compiler adds. "consumer": the tile's own readers.
    role: Literal["producer", "consumer"]
    depth: int
    #: None for cp.async.
    tma: TmaPlan | None
    #: The first and the last statement of the same block that use the tile.
    first_use: Stmt
    last_use: Stmt
    #: The pipelined loop whose trips a consumer's load runs ahead of.
    loop: For | None
    threads: Threads

    def __str__(self) -> str:
        return (
            f"{self.tile.name}: {self.role} role, {self.depth} stages, {self.tma or 'by cp.async'}"
        )


@dataclass(frozen=True)
class GridPlan:
    """How the tiles of the author's grid are dealt to the blocks that are launched."""

    #: The blocks of a cluster along each axis, and the place of this one in it.
    cluster: tuple[int, int, int]
    rank: Var
    persistent: bool = False
    #: Panels are `panel` tiles across, and run along the axis `along`; 0 for the plain order.
    panel: int = 0
    along: int = 0
    #: Tiles get longer along `along`, so that all panels run from its far end.
    longest_first: bool = False
    #: Two warpgroups take a persistent block's tiles in turns.
    tile_ping_pong: bool = False
    #: The shared memory that a tile's epilogue can take without costing a resident block.
    spare_bytes: int = 0


@dataclass(frozen=True)
class Arena:
    """Where each tile and mbarrier lies in shared or tensor memory."""

    #: Where each buffer starts: in bytes of shared memory, or in columns of tensor memory.
    starts: Mapping[Buffer, int]
    #: The size of one version, and of them all.
    strides: Mapping[Buffer, int]
    sizes: Mapping[Buffer, int]
    shared_bytes: int = 0
    tmem_columns: int = 0
    #: Bytes that the kernel's own plumbing uses: the address of tensor memory, and one barrier.
    scratch: int = 0
    #: If not 0, tiles share memory across a barrier that must follow this many statements.
    handover: int = 0

    def overlap(self, a: Buffer, b: Buffer) -> bool:
        if a.scope != b.scope or a not in self.starts:
            return a is b
        return all(self.starts[x] < self.starts[y] + self.sizes[y] for x, y in ((a, b), (b, a)))
