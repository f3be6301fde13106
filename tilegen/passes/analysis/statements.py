"""Small questions about statements and blocks, which many passes ask."""

from __future__ import annotations

from math import prod
from typing import TypeGuard

from tilegen.emitters.thread.two_wide import BYTES, expands_codes, stores_in
from tilegen.hardware.dtypes import packed_bits
from tilegen.ir.effects import reads, replaces, writes
from tilegen.ir.expr import is_zero
from tilegen.ir.facts import Facts
from tilegen.ir.intrinsics import INTRINSICS
from tilegen.ir.nodes import (
    Block,
    Break,
    Buffer,
    Continue,
    Copy,
    For,
    Gemm,
    If,
    Intrinsic,
    Parallel,
    Region,
    Stmt,
    Store,
    While,
)
from tilegen.ir.walk import blocks, contains, find, walk
from tilegen.passes.nodes import (
    TILE_OPERATIONS,
    AsyncLoop,
    Barrier,
    BulkCopy,
    Mma,
    Producer,
    Ring,
    RingStep,
    ThreadGroup,
    Turn,
)

#: `bar.sync` numbers a block's barriers from 0 to 15.
NAMED_BARRIERS = 16
#: A shorter loop has no steady trips to speak of, and is left alone unless the author asks.
FEWEST_TRIPS = 4


def is_intrinsic(stmt: Stmt, *names: str) -> TypeGuard[Intrinsic]:
    return isinstance(stmt, Intrinsic) and stmt.name in names


def is_wgmma(stmt: Stmt) -> TypeGuard[Mma]:
    """Whether it is an MMA that completes in counted groups, as wgmma does."""
    return isinstance(stmt, Mma) and stmt.plan.completion == "group"


def is_step(stmt: Stmt, step: str) -> TypeGuard[RingStep]:
    return isinstance(stmt, RingStep) and stmt.step == step


def is_opaque(stmt: Stmt) -> bool:
    """Whether the statement may do more than the passes can see."""
    return isinstance(stmt, Intrinsic) and INTRINSICS[stmt.name].opaque


def orders_memory(stmt: Stmt) -> bool:
    """Whether the statement is an atomic that acquires or releases."""
    if not isinstance(stmt, Intrinsic) or not stmt.name.startswith("atomic"):
        return False
    return not any(isinstance(arg, str) and arg == "relaxed" for arg in stmt.args)


def is_thread_level(stmt: Stmt) -> bool:
    """Whether the statement holds nothing that threads do together."""
    return not any(
        isinstance(s, (*TILE_OPERATIONS, ThreadGroup, Barrier, RingStep, Turn))
        for s in walk([stmt])
    )


def signals(stmt: Stmt) -> bool:
    """Whether the statement itself is part of a schedule that the author wrote by hand.

    Such are mbarrier arrivals and waits, named barriers, and explicit asynchronous copies and MMAs.
    """
    if isinstance(stmt, Intrinsic):
        return INTRINSICS[stmt.name].signals or (stmt.name == "sync_threads" and bool(stmt.args))
    return isinstance(stmt, Copy | Gemm) and (stmt.asynchronous or stmt.barrier is not None)


def has_signals(*stmts: Stmt) -> bool:
    return any(map(signals, walk(stmts)))


def end_of_signals(body: Block) -> int:
    """How many of the block's statements it takes to finish the author's own schedule."""
    return max((n for n, stmt in enumerate(body, 1) if has_signals(stmt)), default=0)


def is_innermost(loop: Stmt) -> bool:
    """Whether no loop of tile operations is inside this one."""
    inner = (s for body in blocks(loop) for s in walk(body) if isinstance(s, For | While))
    return all(map(is_thread_level, inner))


def jumps_out(block: Block) -> bool:
    """Whether the block holds a `break` or `continue` of a loop around it."""
    return any(
        isinstance(stmt, Break | Continue)
        or (not isinstance(stmt, For | While | Parallel) and any(map(jumps_out, blocks(stmt))))
        for stmt in block
    )


def zeroed_by(stmt: Stmt) -> Buffer | None:
    """The fragment that the statement does nothing but fill with zeros."""
    store = stmt.body[0] if isinstance(stmt, Parallel) and len(stmt.body) == 1 else None
    if not isinstance(store, Store) or store.buffer.scope != "fragment":
        return None
    return store.buffer if is_zero(store.value) and replaces(stmt) else None


def is_load(stmt: Stmt) -> bool:
    """Whether the statement fills a shared tile from global memory, and does nothing else."""
    if isinstance(stmt, Copy):
        return stmt.dst.buffer.scope == "shared" and not stmt.asynchronous and not stmt.add
    if not isinstance(stmt, Parallel) or contains(stmt.body, Intrinsic):
        return False
    scopes = [buffer.scope for buffer in writes(stmt)]
    return scopes == ["shared"] and any(buffer.scope == "global" for buffer in reads(stmt))


def widens(stmt: Stmt) -> bool:
    """Whether it is a copy that converts bytes, or a loop that expands codes."""
    if isinstance(stmt, Copy):
        return stmt.src.buffer.dtype in BYTES and stmt.src.buffer.dtype != stmt.dst.buffer.dtype
    if not isinstance(stmt, Parallel):
        return False
    return any(expands_codes(store.value) for store in stores_in(stmt.body) or find([stmt], Store))


def ring_loads(block: Block) -> list[BulkCopy | AsyncLoop]:
    """What fills the slots of rings. A loop that only stands in for TMA at an edge is left out."""
    loads = [s for s in walk(block) if isinstance(s, BulkCopy | AsyncLoop) and s.ring]
    edges = (s.otherwise for s in find(block, If) if s.then and isinstance(s.then[0], BulkCopy))
    spare = {stmt for edge in edges for stmt in edge if isinstance(stmt, AsyncLoop)}
    return [load for load in loads if load not in spare]


def loaded_bytes(load: BulkCopy | AsyncLoop) -> int:
    if isinstance(load, BulkCopy):
        return load.plan.size_bytes
    (tile,) = writes(load)
    return prod(load.extents) * packed_bits(tile.dtype) // 8


def is_warps_store(stmt: Stmt) -> TypeGuard[BulkCopy]:
    """Whether each warp sends its own part of a tile, as `copies.store_by_warps` arranges."""
    return isinstance(stmt, BulkCopy) and bool(stmt.leaders) and not stmt.asynchronous


def tiles_of_warps(block: Block) -> set[Buffer]:
    """The tiles of such stores. Each element belongs to one warp, which orders its own accesses."""
    return {stmt.src.buffer for stmt in walk(block) if is_warps_store(stmt)}


def split_roles(body: Block) -> tuple[tuple[Producer, ...], Block]:
    """The roles that the compiler added, which stand first, and what the author's threads run."""
    added = tuple(stmt for stmt in body if isinstance(stmt, Producer))
    return added, body[len(added) :]


def only_multiplies(body: Block) -> bool:
    """Whether the author's threads have no element-wise work in any loop."""
    return not any(contains(loop.body, Parallel) for loop in find(split_roles(body)[1], For))


def rings_in(body: Block) -> list[Ring]:
    return list(dict.fromkeys(step.ring for step in find(body, RingStep)))


def mbarriers_named_by(stmt: Stmt) -> list[Buffer]:
    regions = (*getattr(stmt, "args", ()), getattr(stmt, "barrier", None))
    return [r.buffer for r in regions if isinstance(r, Region) and r.buffer.scope == "barrier"]


def mbarriers_in(body: Block) -> list[Buffer]:
    """Those of the rings, and then the author's."""
    found = [barrier for ring in rings_in(body) for barrier in (ring.full, ring.empty) if barrier]
    found += [barrier for stmt in walk(body) for barrier in mbarriers_named_by(stmt)]
    return list(dict.fromkeys(found))


def free_barrier_numbers(body: Block, facts: Facts) -> list[int]:
    """The named barriers that no statement can be using, in order."""
    free = list(range(NAMED_BARRIERS))
    for stmt in walk(body):
        if is_intrinsic(stmt, "sync_threads", "named_arrive") and stmt.args:
            low, high = facts.bounds(stmt.args[0])
            free = [number for number in free if not low <= number <= high]
    return free
