"""The statements that the passes add to tile IR on its way to threads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeAlias, TypeVar

from tilegen.emitters.copy.tma import TmaPlan
from tilegen.emitters.mma.protocol import MmaEmitter, MmaPlan
from tilegen.hardware.descriptors import SwizzleMode
from tilegen.hardware.targets import Threads
from tilegen.ir.effects import Access, operands, read, write
from tilegen.ir.intrinsics import INTRINSICS
from tilegen.ir.nodes import (
    Block,
    Break,
    Buffer,
    Continue,
    Copy,
    For,
    Gemm,
    Intrinsic,
    Parallel,
    Reduce,
    ReduceKind,
    Region,
    Stmt,
    While,
)
from tilegen.ir.walk import blocks, walk

S = TypeVar("S", bound=Stmt)
Step: TypeAlias = Literal["acquire", "commit", "wait", "release", "skip"]


@dataclass(frozen=True, eq=False)
class Team(Stmt):
    """Some of the enclosing threads run the body, and share its tile operations."""

    threads: Threads
    body: Block


@dataclass(frozen=True, eq=False)
class Barrier(Stmt):
    """The enclosing threads meet."""

    #: First make this thread's writes visible to TMA and tensor cores.
    proxy_fence: bool = False
    #: First wait for this thread's bulk stores: until they have read their source, or are done.
    drain: Literal["read", "done"] | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Mma(Gemm):
    """A GEMM whose operands are where its plan wants them. `dims` are each (rows, columns)."""

    plan: MmaPlan
    by: MmaEmitter
    #: The swizzles in which the plan can read A and B, if it has descriptors for them.
    swizzles: tuple[tuple[SwizzleMode, ...], tuple[SwizzleMode, ...]]
    #: C must keep its registers even when it is discarded. In the straight code around a rotated
    #: loop, ptxas would otherwise give each trip's scores their own, and spill.
    in_place: bool = False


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
    """Versions of some tiles that pass from their loader to their readers.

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


def barriers(tile: Buffer, name: str, depth: int, arrivals: int) -> Buffer:
    counts = (arrivals,) * depth
    return Buffer(f"{tile.name}_{name}", (depth,), "uint64", "barrier", arrivals=counts)


@dataclass(frozen=True, eq=False)
class RingStep(Stmt):
    step: Step
    ring: Ring


@dataclass(frozen=True, eq=False, kw_only=True)
class BulkCopy(Copy):
    """A copy by TMA. Unless it is the author's or fills a ring, it is a store."""

    plan: TmaPlan
    ring: Ring | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class AsyncLoop(Parallel):
    """A load that may use cp.async. The next commit and wait of a ring complete it."""

    ring: Ring | None = None


@dataclass(frozen=True, eq=False)
class Producer(Stmt):
    """What a thread that the compiler added runs, beside all the author's threads."""

    body: Block


@dataclass(frozen=True, eq=False)
class TileLoop(For):
    """A persistent block's loop over the grid's tiles, whose global accesses are independent."""


def recast(stmt: Stmt, kind: type[S], **more: Any) -> S:
    """The same statement as one of a subclass."""
    return kind(**{field.name: getattr(stmt, field.name) for field in fields(stmt)} | more)


def split_roles(body: Block) -> tuple[tuple[Producer, ...], Block]:
    """The roles that the compiler added, which stand first, and what the author's threads run."""
    added = tuple(stmt for stmt in body if isinstance(stmt, Producer))
    return added, body[len(added) :]


def rings_in(body: Block) -> list[Ring]:
    return list(dict.fromkeys(stmt.ring for stmt in walk(body) if isinstance(stmt, RingStep)))


def is_opaque(stmt: Stmt) -> bool:
    """Whether the statement may do more than the passes can see."""
    return isinstance(stmt, Intrinsic) and INTRINSICS[stmt.name].opaque


def orders_memory(stmt: Stmt) -> bool:
    """Whether the statement is an atomic that acquires or releases."""
    if not isinstance(stmt, Intrinsic) or not stmt.name.startswith("atomic"):
        return False
    return not any(isinstance(arg, str) and arg == "relaxed" for arg in stmt.args)


TILE_OPERATIONS = (Parallel, Copy, Gemm, Reduce, Fold, Rearrange, Transfer)


def is_thread_level(stmt: Stmt) -> bool:
    """Whether the statement holds nothing that threads do together."""
    return not any(isinstance(s, (*TILE_OPERATIONS, Team, Barrier, RingStep)) for s in walk([stmt]))


def signals(stmt: Stmt) -> bool:
    """Whether the statement itself is part of a schedule that the author wrote by hand."""
    if isinstance(stmt, Intrinsic):
        return INTRINSICS[stmt.name].signals or (stmt.name == "sync_threads" and bool(stmt.args))
    return isinstance(stmt, Copy | Gemm) and (stmt.asynchronous or stmt.barrier is not None)


def jumps_out(block: Block) -> bool:
    """Whether the block holds a `break` or `continue` of a loop around it."""
    return any(
        isinstance(stmt, Break | Continue)
        or (not isinstance(stmt, For | While | Parallel) and any(map(jumps_out, blocks(stmt))))
        for stmt in block
    )


@operands.register
def _(stmt: Fold | Rearrange) -> Iterator[Access]:
    yield read(stmt.src.whole())
    yield write(stmt.dst.whole())


@operands.register
def _(stmt: Transfer) -> Iterator[Access]:
    tile, fragment = stmt.tile, stmt.fragment.whole()
    yield from (read(tile), write(fragment)) if stmt.load else (read(fragment), write(tile))


@operands.register
def _(stmt: MmaWait) -> Iterator[Access]:
    """An MMA's accesses to memory last until it is waited for."""
    for mma in stmt.retired:
        yield from (access for access in operands(mma) if access.buffer.scope != "fragment")


@operands.register
def _(stmt: RingStep) -> Iterator[Access]:
    if stmt.step == "wait":
        yield from (write(tile.whole(), reads=True) for tile in stmt.ring.tiles)
