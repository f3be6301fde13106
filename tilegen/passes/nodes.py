"""The statements that the passes add to tile IR. `printer` shows each of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeAlias, TypeVar

from tilegen.emitters.copy.protocol import BulkPlan
from tilegen.emitters.mma.protocol import MmaEmitter, MmaPlan
from tilegen.errors import Span
from tilegen.hardware.descriptors import SwizzleMode
from tilegen.hardware.targets import Threads
from tilegen.ir.effects import Access, operands, read, write
from tilegen.ir.expr import Expr, variable
from tilegen.ir.nodes import (
    Block,
    Buffer,
    Copy,
    For,
    Gemm,
    Intrinsic,
    Parallel,
    Reduce,
    ReduceKind,
    Region,
    Stmt,
    Store,
)
from tilegen.layout.core import Layout
from tilegen.schedule import COMPUTE, LOAD

S = TypeVar("S", bound=Stmt)
Step: TypeAlias = Literal["acquire", "commit", "wait", "release", "skip", "select", "age", "relay"]


@dataclass(frozen=True, eq=False)
class ThreadGroup(Stmt):
    """A range of the enclosing threads runs the body, and shares its tile operations."""

    threads: Threads
    body: Block


@dataclass(frozen=True, eq=False)
class Concurrent(ThreadGroup):
    """Groups that wait for each other, so that no barrier of them all may stand between two."""


@dataclass(frozen=True, eq=False)
class RoleBarrier(Intrinsic):
    """A `sync_threads` at which several thread groups meet, each from its own code."""


@dataclass(frozen=True, eq=False)
class Barrier(Stmt):
    """All the enclosing threads wait for each other: `bar.sync`, or `bar.warp.sync` in one warp."""

    #: First make this thread's writes visible to TMA and tensor cores.
    proxy_fence: bool = False
    #: First wait for this thread's bulk stores: until they have read their source, or are done.
    drain: Literal["read", "done"] | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Mma(Gemm):
    """A GEMM whose operands are where its plan wants them. `dims` are each (rows, columns)."""

    plan: MmaPlan
    by: MmaEmitter
    #: The swizzles in which the plan can read each operand, if it has descriptors for it.
    swizzles: tuple[tuple[SwizzleMode, ...], ...]
    #: C must keep its registers even when it is discarded. In the straight code around a rotated
    #: loop, ptxas would otherwise give each trip's scores their own, and spill.
    in_place: bool = False
    #: The tensor memory to which it copies its scales, if its plan wants them `InChunks`.
    scale_copies: tuple[Region, ...] = ()


@dataclass(frozen=True, eq=False)
class MmaWait(Stmt):
    """Waits for `retired`, leaving the `pending` newest wgmma groups in flight."""

    retired: tuple[Mma, ...]
    pending: int = 0
    #: The accumulators that are now free to use.
    settled: tuple[Buffer, ...] = ()
    #: Accumulators that were worked on meanwhile. That work is meant to end before this wait.
    overlapped: tuple[Buffer, ...] = ()


@dataclass(frozen=True, eq=False)
class Fold(Stmt):
    """The part of a reduction that stays within each warp."""

    src: Buffer
    dst: Buffer
    dim: int
    kind: ReduceKind
    absolute: bool = False
    propagate_nan: bool = False
    across_lanes: bool = True


@dataclass(frozen=True, eq=False)
class Rearrange(Stmt):
    """Copies a fragment to another layout by shuffles."""

    src: Buffer
    dst: Buffer


@dataclass(frozen=True, eq=False)
class Transfer(Stmt):
    """Moves a region of tensor memory to or from a whole fragment."""

    tile: Region
    fragment: Buffer
    load: bool


@dataclass(frozen=True, eq=False)
class Ring:
    """A circular buffer: `depth` versions of some tiles, which pass from a loader to its readers.

    The loader acquires a slot, fills it and commits it. The readers wait for it, use it and release
    it. Each of the four keeps its own place in the ring, and none is ever reset. A reader skips
    a slot that is meant for another.
    """

    tiles: tuple[Buffer, ...]
    depth: int
    #: Counts the bytes of each slot's TMA loads. If None, a slot is a cp.async group.
    full: Buffer | None = None
    #: Counts each slot's releases. If None, the readers load, and a barrier stands for a release.
    empty: Buffer | None = None
    #: Only tcgen05 reads the tiles, so the issuing thread alone waits, and its commit releases.
    released_by_commit: bool = False
    #: Ordinary loads or stores touch the tiles.
    generic: bool = True
    #: "multicast": both blocks of a cluster fill each slot, so each reader releases it in both.
    #: "pair": the first block's issuer serves both, and waits on its own barriers alone.
    scope: Literal["block", "multicast", "pair"] = "block"
    #: The roles at its two ends. Only the load role fills it from tensors, and a tile that the
    #: readers pass on, and do not give back, has a ring with no `empty`.
    filler: str = LOAD
    readers: tuple[str, ...] = (COMPUTE,)
    #: Each slice of the tiles' rows has barriers of its own.
    slices: int = 1
    #: For how many more rounds of its loop a slot is kept, by readers in later stages.
    lag: int = 0
    #: A role that has passed a slot on does not even read it until it comes back.
    is_exclusive: bool = True
    #: The load role's threads fill it, and not TMA alone. Each of their warps arrives at `full`.
    is_copied: bool = False
    #: With one slot: every other lap has its tile this many columns on, overlapping the last's.
    shift: int = 0

    @property
    def joins_roles(self) -> bool:
        return self.empty is not None or self.filler != LOAD


def mbarriers(tile: Buffer, name: str, depth: int, arrivals: int) -> Buffer:
    """One mbarrier for each slot of the ring that holds `tile`."""
    counts = (arrivals,) * depth
    return Buffer(f"{tile.name}_{name}", (depth,), "uint64", "barrier", arrivals=counts)


@dataclass(frozen=True, eq=False)
class RingStep(Stmt):
    """A role's statements use the slot that it last acquired, waited for or selected.

    A role that holds several slots keeps numbered notes of them. "acquire" and "wait" write the
    `note`, unless it is 0; "select" reads it; and "age" copies the note before it, once a round.

    cp.async can signal only its own block. So in the second block of a pair, the idle issuer
    runs "relay": it waits for a slot of a ring that `is_copied`, and then tells the first block.
    """

    step: Step
    ring: Ring
    #: Which slice, if the ring has several.
    part: Expr | None = None
    note: int = 0


@dataclass(frozen=True, eq=False)
class Turn(Stmt):
    """A warpgroup takes its turn at the tensor cores, or else passes it on to the next."""

    takes: bool
    #: Whether arithmetic follows that needs no MMA, and which ptxas would move into the turn.
    before_work: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class BulkCopy(Copy):
    """A copy by TMA. Unless it is the author's or fills a ring, it is a store."""

    plan: BulkPlan
    ring: Ring | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class AsyncLoop(Parallel):
    """A load that may use cp.async. The next commit and wait of a ring complete it."""

    ring: Ring | None = None


@dataclass(frozen=True, eq=False)
class Producer(Stmt):
    """A role that the compiler added, which runs beside the author's threads."""

    body: Block
    name: str = LOAD
    #: None for a single thread.
    threads: Threads | None = None


@dataclass(frozen=True, eq=False)
class TileLoop(For):
    """A persistent block's loop over the grid's tiles, whose global accesses are independent."""

    #: If given, the loop ends after the first trip that makes this true.
    until: Expr | None = None


def fields_of(stmt: Stmt) -> dict[str, Any]:
    """What it takes to make a statement like this one."""
    return {f.name: getattr(stmt, f.name) for f in fields(stmt) if f.name != "made_by"}


def recast(stmt: Stmt, kind: type[S], **more: Any) -> S:
    """The same statement as one of a subclass."""
    return kind(**fields_of(stmt) | more)


def fill(
    buffer: Buffer, element: Callable[..., Expr], span: Span | None, layout: Layout | None = None
) -> Parallel:
    """A parallel loop that sets each element of a tile to a function of its indices."""
    steps = tuple(variable("ijkl"[dim % 4]) for dim in range(len(buffer.shape)))
    store = Store(buffer, steps, element(*steps), span=span)
    return Parallel(steps, buffer.whole().extents, (store,), layout, span=span)


TILE_OPERATIONS = (Parallel, Copy, Gemm, Reduce, Fold, Rearrange, Transfer)


@operands.register
def _(stmt: Fold | Rearrange) -> Iterator[Access]:
    yield read(stmt.src.whole())
    yield write(stmt.dst.whole())


@operands.register
def _(stmt: Transfer) -> Iterator[Access]:
    tile, fragment = stmt.tile, stmt.fragment.whole()
    yield from (read(tile), write(fragment)) if stmt.load else (read(fragment), write(tile))


@operands.register
def _(stmt: Mma) -> Iterator[Access]:
    yield from operands.dispatch(Gemm)(stmt)
    yield from map(write, stmt.scale_copies)


@operands.register
def _(stmt: MmaWait) -> Iterator[Access]:
    """An MMA's accesses to memory last until it is waited for."""
    for mma in stmt.retired:
        yield from (access for access in operands(mma) if access.buffer.scope != "fragment")


@operands.register
def _(stmt: RingStep) -> Iterator[Access]:
    if stmt.step == "wait":
        yield from (write(tile.whole(), reads=True) for tile in stmt.ring.tiles)
