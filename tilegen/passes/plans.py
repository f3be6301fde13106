"""The decisions that one pass makes and later ones read. A `TileProgram` carries them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tilegen.errors import Span
from tilegen.hardware.targets import Threads
from tilegen.ir.expr import TRUE, Expr, Var, variable
from tilegen.ir.nodes import Block, Buffer, For, Scope, Stmt
from tilegen.ir.walk import contains, find
from tilegen.layout.core import Layout
from tilegen.passes.nodes import AsyncLoop, BulkCopy

#: In what the host works out for a launch, the multiprocessors of the card that runs it.
MULTIPROCESSORS = variable("multiprocessors")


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


class Holdup(NamedTuple):
    """The scheduler's estimate of work that a loop's MMAs wait for in each trip, in cycles."""

    #: For which the tensor cores stand idle.
    idle: float
    #: The role that does the work, and all that this role does in a trip, over so many slices.
    role: str
    busy: float
    slices: int
    #: In sentences for the author: the dependence, and what else kept the work from overlapping.
    cause: str


@dataclass(frozen=True, eq=False)
class PlannedLoad:
    """A statement that fills `tile` up to `depth` versions ahead."""

    stmt: Stmt
    tile: Buffer
    #: "producer": the load role, which the compiler adds. "consumer": the tile's own readers.
    role: Literal["producer", "consumer"]
    depth: int
    #: What takes its place; see `Fetch`.
    steps: Block
    #: The first and the last statement of the same block that use the tile.
    first_use: Stmt
    last_use: Stmt
    #: The pipelined loop whose trips a consumer's load runs ahead of.
    loop: For | None
    threads: Threads

    @property
    def is_bulk(self) -> bool:
        """Whether TMA does all of it."""
        return not contains(self.steps, AsyncLoop)

    def __str__(self) -> str:
        copies = find(self.steps, BulkCopy)
        ways = [*(str(copy.plan) for copy in copies[:1]), *["by cp.async"] * (not self.is_bulk)]
        parts = f" in {len(copies)} parts," * (len(copies) > 1)
        return (
            f"{self.tile.name}: {self.role} role, {self.depth} stages,{parts} {', or '.join(ways)}"
        )


class Loader(NamedTuple):
    """A load role whose threads copy, and so are whole warps."""

    warps: int
    #: Of each thread.
    registers: int


class Piece(NamedTuple):
    """A block's piece of a tile's sum, and where it meets the other pieces."""

    #: How many pieces the sum has, and this one's place in the order in which they are added.
    count: Expr
    number: Expr
    #: Which of so many counters the pieces count themselves in at.
    counter: Expr
    counters: Expr
    #: In which of so many slots of a workspace the `nth` piece is left.
    nth: Var
    slot: Expr
    slots: Expr
    #: Whether the tile has several pieces; and whether it exists, as an odd block's does not.
    is_part: Expr = TRUE
    is_present: Expr = TRUE
    #: The first piece is usually the last to start, so it looks at the count before that.
    peeks: bool = False


class StreamCosts(NamedTuple):
    """What counts against stream-K. Nothing does if the author has asked for it."""

    #: What sharing a sum costs a block, in trips.
    joining: int = 0
    #: A trip's time when all the card's blocks draw on L2 and DRAM, against that of a block alone.
    crowded_percent: int = 100


class Stream(NamedTuple):
    """A loop of so many `trips`, of which stream-K gives a block `count` from `first` on."""

    trips: Expr
    first: Var
    count: Var
    costs: StreamCosts
    #: The blocks that it takes to fill a multiprocessor.
    together: int


class SharedSum(NamedTuple):
    """The fragments that one loop adds to, in several blocks for each tile."""

    totals: tuple[Buffer, ...]
    span: Span | None
    #: For stream-K, this is known only once the tiles have been dealt.
    piece: Piece | None = None
    stream: Stream | None = None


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
    #: If tiles differ in length, the end of `along` that has the longest. All panels start there.
    longest: Literal["first", "last"] | None = None
    #: Persistent blocks take a long tile and a short one in turn, so that they end together.
    paired: bool = False
    #: Persistent blocks take each tile from a queue, when they are ready for it.
    queued: bool = False
    #: Two warpgroups take a persistent block's tiles in turns.
    tile_ping_pong: bool = False
    #: The shared memory that a tile's epilogue can take without costing a resident block.
    spare_bytes: int = 0
    #: Whether a second warpgroup would pay, since the first has work between its MMAs.
    wants_threads: bool = False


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
