"""Pairs blocks up along one axis of the grid, so that a tile which both need is loaded once.

On Hopper each block loads half of such a tile and multicasts it. On Blackwell each keeps its half,
and the first block's issuer runs one MMA for both.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from tilegen.emitters.copy.protocol import TmaPlan
from tilegen.emitters.mma.protocol import InShared, MmaPlan
from tilegen.emitters.mma.registry import is_built_in
from tilegen.hardware.dtypes import packed_bits
from tilegen.ir.effects import accesses, own_accesses, touched, writes
from tilegen.ir.expr import Expr, Var, cast, const, dtype_of, same, variable
from tilegen.ir.nodes import (
    Block,
    Break,
    Buffer,
    Continue,
    For,
    If,
    Let,
    Region,
    Stmt,
    Store,
    While,
)
from tilegen.ir.walk import contains, find, rewrite, substitute_in, walk
from tilegen.layout.core import OFFSET
from tilegen.layout.shared import padded_tile, swizzle_mode, swizzled_tile
from tilegen.passes.analysis.coalescing import coalesced
from tilegen.passes.analysis.statements import is_intrinsic, ring_loads, rings_in, split_roles
from tilegen.passes.analysis.taint import Taint
from tilegen.passes.analysis.tma import plan_of_part
from tilegen.passes.mma.plans import replanned
from tilegen.passes.nodes import AsyncLoop, BulkCopy, Mma, Producer, Ring, RingStep, mbarriers
from tilegen.passes.program import Draft
from tilegen.passes.schedule.fetches import renamed
from tilegen.passes.schedule.rings import swap_ring
from tilegen.schedule import LOAD, MMA

#: The blocks in each cluster that the compiler makes.
PAIR = 2


@dataclass(frozen=True)
class Sharing:
    """What the producer loads, as it depends on one block index."""

    #: The loads that are the same for every value of the index.
    common: list[BulkCopy | AsyncLoop]
    #: Whether blocks that differ in it take the same steps.
    in_step: bool


def loads_in_loops(body: Block) -> list[BulkCopy | AsyncLoop]:
    roles, _ = split_roles(body)
    copies = ring_loads(roles[:1])
    return [copy for copy in copies if copy.ring and copy.ring.depth > 1] or copies


def sharing(body: Block, index: Var) -> Sharing:
    roles, _ = split_roles(body)
    taint = Taint(roles, [index], [], lambda stmt: False)
    steps = find(roles, RingStep)
    common = [load for load in loads_in_loops(body) if not any(map(taint.reaches, walk([load])))]
    return Sharing(common, not any(step in taint.controlled for step in steps))


def first_with_effects(draft: Draft, block: Block) -> int:
    """The position of the first statement that prints or touches a tensor which is written."""

    def acts(stmt: Stmt) -> bool:
        reports = any(is_intrinsic(s, "print", "assert") for s in walk([stmt]))
        return reports or not draft.written.isdisjoint(touched(stmt))

    return next((position for position, stmt in enumerate(block) if acts(stmt)), len(block))


def is_handshake(stmt: Stmt) -> bool:
    """Whether another role waits for this statement."""
    return isinstance(stmt, RingStep) and stmt.ring.joins_roles


def pair_up(draft: Draft, body: Block, loads: Sequence[Stmt], rank: Var, axis: int) -> Block | str:
    """The body for a cluster of two along an axis, or why the loads or MMAs cannot be shared."""
    is_even = draft.facts.divides(PAIR, draft.kernel.grid[axis])
    roles, consumer = split_roles(body)
    for block in (consumer, *(role.body for role in roles if role.threads)):
        skipped = block[first_with_effects(draft, block) :]
        if not is_even and any(map(is_handshake, walk(skipped))):
            # The odd block out of an odd count skips those statements.
            return f"{skipped[0].span} touches an output or prints before the last tile is consumed"
    if draft.target.has_tcgen05:
        return _share_mmas(draft, body, loads, rank)
    common = find(loads, BulkCopy)
    halves = {copy: half for copy in common if (half := _multicast(draft, copy, rank))}
    if not draft.target.has_wgmma:
        return ""  # Multicast is slow on these cards.
    if not halves:
        return "TMA cannot load half of a tile that they share"
    rings = {}
    for copy in halves:
        assert copy.ring and copy.ring.empty
        arrivals = PAIR * copy.ring.empty.arrivals[0]
        empty = mbarriers(copy.ring.tiles[0], "empty", copy.ring.depth, arrivals)
        rings[copy.ring] = replace(copy.ring, empty=empty, scope="multicast")
        draft.note("schedule", f"{copy.dst.buffer.name}: multicast to a cluster of 2", copy.span)
    return _swapped(body, halves, rings)


def _swapped(body: Block, stmts: Mapping[Any, Stmt], rings: dict[Ring, Ring]) -> Block:
    return rewrite(body, lambda stmt: [swap_ring(stmts.get(stmt, stmt), rings)])


def _half(region: Region, which: int, rank: Var) -> Region:
    """This block's half along the region's `which`th dimension of more than one element."""
    dim = [dim for dim, extent in enumerate(region.extents) if extent > 1][which]
    starts, extents = list(region.starts), list(region.extents)
    extents[dim] //= PAIR
    starts[dim] += cast(rank * extents[dim], dtype_of(starts[dim]))
    return Region(region.buffer, tuple(starts), tuple(extents))


def _multicast(draft: Draft, copy: BulkCopy, rank: Var) -> BulkCopy | None:
    options = []
    for which, extent in enumerate(copy.dst.shape):
        if extent % PAIR == 0 and extent > PAIR:
            src, dst = _half(copy.src, which, rank), _half(copy.dst, which, rank)
            if isinstance(plan := plan_of_part(draft, copy, src, dst), TmaPlan):
                options.append(replace(copy, src=src, dst=dst, plan=plan, multicast=const(0b11)))
    return min(options, key=lambda half: half.plan.instructions, default=None)


def _share_mmas(draft: Draft, body: Block, common: Sequence[Stmt], rank: Var) -> Block | str:
    """The first block's issuer multiplies for both. Each block holds half of every B."""
    issuer = next((role for role in split_roles(body)[0] if role.name == MMA), None)
    mmas = find(body, Mma)
    if not issuer or len(find(issuer.body, Mma)) != len(mmas):
        return "no issuer role runs all the MMAs"
    if why := _why_not_for_two(issuer):
        return why
    if own := next(
        (x for x in find(body, BulkCopy) if x.ring and not is_built_in(x.plan.by)), None
    ):
        return f"{own.plan.by.name} loads {own.dst.buffer.name}, and cannot signal another block"
    fed = (ring for ring in rings_in(issuer.body) if ring.filler != LOAD and MMA in ring.readers)
    fed = (ring for ring in fed if ring.is_exclusive and not _runs_ahead(ring, issuer))
    if draft.options.cluster is None and any(fed):
        return ""  # Each trip would wait for the slower block, and for news of it to cross.
    stmts: dict[Stmt, Stmt] = {}
    tiles: dict[Buffer, Buffer] = {}
    for mma in mmas:
        tile, plan = mma.b.buffer, replanned(draft, mma, pair=True)
        if not plan or not mma.b.is_whole or len(mma.b.extents) != 2:
            return f"no instruction for a pair takes the tiles of {mma.span}"
        fills = (s for s in walk(body) if isinstance(s, BulkCopy | AsyncLoop))
        copies = [each for each in fills if tile in writes(each)]
        alike = [
            m for m in mmas if (m.b.buffer, m.dims[1], m.plan.b) == (tile, mma.dims[1], mma.plan.b)
        ]
        uses = sum(access.buffer is tile for access in accesses(*mmas))
        halves = [
            _halve_b(draft, mma, copy, plan, rank, tiles) for copy in copies if copy in common
        ]
        if uses != len(alike) or not copies or len(list(filter(None, halves))) != len(copies):
            return f"no two neighbouring blocks can each load half of one {tile.name}"
        stmts |= {copy: half for copy, half in zip(copies, halves, strict=True) if half}
        stmts[mma] = replace(mma, b=tiles[tile].whole(), plan=plan, pair=True)
    for mma in (new for new in stmts.values() if isinstance(new, Mma)):
        draft.note("schedule", f"a pair of blocks shares the MMA: {mma.plan.instruction}", mma.span)
    rings = {ring: _for_pair(ring, tiles) for ring in rings_in(issuer.body)}
    rings |= {old: _relayed(draft, old, new) for old, new in rings.items() if old.is_copied}
    leads = tirx.EQ(rank, const(0))
    return tuple(
        replace(stmt, body=(If(leads, stmt.body, _relays(stmt.body)),))
        if isinstance(stmt, Producer) and stmt.name == MMA
        else stmt
        for stmt in _swapped(body, stmts, rings)
    )


def _runs_ahead(ring: Ring, issuer: Producer) -> bool:
    """Whether a ring's filler can work trips ahead, since it needs no result of the loop's MMAs."""
    loops = (loop for loop in find(issuer.body, For) if ring in rings_in(loop.body))
    results = (other for loop in loops for other in rings_in(loop.body) if other.filler == MMA)
    return ring.depth > 1 and not any(results)


def _why_not_for_two(issuer: Producer) -> str:
    """What the second block's threads cannot be told of.

    They may write shared tiles for the issuer, which only their own block's tensor cores read.
    """
    for ring in rings_in(issuer.body):
        name = ring.tiles[0].name
        if ring.filler == LOAD and ring.readers != (MMA,):
            return f"the block's threads read {name} too"
    relays = (stmt for stmt in walk(_relays(issuer.body)) if not isinstance(stmt, RingStep))
    if any(a.buffer.scope not in ("global", "local") for s in relays for a in own_accesses(s)):
        return "the issuer's way through its loops depends on its own block's memory"
    return ""


def _relays(issuer: Block) -> Block:
    """For the second block: the issuer's loops, with only a relay for each slot of cp.async."""

    def change(stmt: Stmt) -> list[Stmt]:
        if isinstance(stmt, RingStep):
            is_relayed = stmt.ring.is_copied and stmt.step == "wait"
            return [replace(stmt, step="relay")] if is_relayed else []
        steers = isinstance(stmt, Let | If | For | While | Break | Continue)
        return (
            [stmt] if steers or (isinstance(stmt, Store) and stmt.buffer.scope == "local") else []
        )

    body = rewrite(issuer, change)
    return body if contains(body, RingStep) else ()


def _for_pair(ring: Ring, tiles: Mapping[Buffer, Buffer]) -> Ring:
    """The barriers at which the issuer waits for threads count those of both blocks."""

    def doubled(barriers: Buffer | None, name: str) -> Buffer | None:
        return barriers and mbarriers(
            ring.tiles[0], name, barriers.size, PAIR * barriers.arrivals[0]
        )

    full = doubled(ring.full, "full") if ring.filler != LOAD and MMA in ring.readers else ring.full
    empty = doubled(ring.empty, "empty") if ring.filler == MMA else ring.empty
    shrunk = tuple(tiles.get(tile, tile) for tile in ring.tiles)
    return replace(ring, tiles=shrunk, full=full, empty=empty, scope="pair")


def _relayed(draft: Draft, alone: Ring, ring: Ring) -> Ring:
    """A relay is one more arrival. It delays each slot, so what half of B saves goes to more."""

    def bits(each: Ring) -> int:
        return sum(draft.layouts[t].extent(OFFSET) * packed_bits(t.dtype) for t in each.tiles)

    assert ring.full and ring.empty
    depth = ring.depth * bits(alone) // bits(ring) if ring.depth > 1 else 1
    tile = ring.tiles[0]
    draft.note("schedule", f"{tile.name}: relayed within the pair, in {depth} slots", tile.span)
    full = mbarriers(tile, "full", depth, ring.full.arrivals[0] + 1)
    empty = mbarriers(tile, "empty", depth, ring.empty.arrivals[0])
    return replace(ring, depth=depth, full=full, empty=empty)


def _halve_b(
    draft: Draft,
    mma: Mma,
    load: BulkCopy | AsyncLoop,
    plan: MmaPlan,
    rank: Var,
    halves: dict[Buffer, Buffer],
) -> Stmt | None:
    """`halves` keeps the tile that takes the place of each B."""
    old, place, dim = mma.b.buffer, plan.b, mma.dims[1][0]
    is_alike = isinstance(place, InShared) and place.k_major == (mma.dims[1][1] > dim)
    if not (isinstance(place, InShared) and is_alike and plan.a == mma.plan.a):
        return None
    shape, bits = _half(old.whole(), dim, rank).shape, packed_bits(old.dtype)
    row_bits = shape[-1] * (8 if old.packed else bits)
    modes = [mode for mode in place.swizzles if row_bits % (8 * mode.width_bytes) == 0]
    if not modes:
        return None
    if old not in halves:
        halves[old] = draft.like(old, shape=shape, packed=old.packed)
        before = swizzle_mode(draft.layouts[old], bits)
        mode = before if before in modes else modes[0]
        lay_out = padded_tile if old.packed else swizzled_tile
        draft.layouts[halves[old]] = lay_out(shape, bits, mode)
    tile = halves[old]
    if isinstance(load, AsyncLoop):
        return _half_of_a_loop(draft, load, tile, dim, rank)
    if not load.dst.is_whole:
        return None
    src = _half(load.src, dim, rank)
    tma = plan_of_part(draft, load, src, tile.whole())
    return replace(load, src=src, dst=tile.whole(), plan=tma) if isinstance(tma, TmaPlan) else None


def _half_of_a_loop(
    draft: Draft, loop: AsyncLoop, tile: Buffer, dim: int, rank: Var
) -> AsyncLoop | None:
    """One that gathers this block's half of B into `tile`, if it gathers B element by element."""
    *names, store = loop.body
    is_plain = isinstance(store, Store) and same(list(store.indices), list(loop.vars))
    if not (isinstance(store, Store) and is_plain and draft.loader) or tile.packed:
        return None
    if loop.extents != store.buffer.shape or not all(isinstance(name, Let) for name in names):
        return None
    steps = tuple(variable(var.name, dtype_of(var)) for var in loop.vars)
    moved: dict[Var, Expr] = dict(zip(loop.vars, steps, strict=True))
    moved[loop.vars[dim]] += cast(rank * tile.shape[dim], dtype_of(steps[dim]))
    *names, store = renamed(substitute_in(loop.body, moved))
    assert isinstance(store, Store)
    body = *names, replace(store, buffer=tile, indices=steps)
    half = replace(loop, vars=steps, extents=tile.whole().extents, body=body)
    draft.facts.learn([half])
    return replace(half, layout=coalesced(half, draft.loader.warps, draft.facts))
