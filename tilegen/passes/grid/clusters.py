"""Pairs blocks up along one axis of the grid, so that a tile which both need is loaded once.

On Hopper each block loads half of such a tile and multicasts it. On Blackwell each keeps its half,
and the first block's issuer runs one MMA for both.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from tilegen.emitters.copy.tma import TmaPlan
from tilegen.emitters.mma.protocol import InShared, MmaPlan
from tilegen.hardware.dtypes import packed_bits
from tilegen.ir.effects import touched
from tilegen.ir.expr import Var, cast, const, dtype_of
from tilegen.ir.nodes import Block, Buffer, If, Region, Stmt
from tilegen.ir.walk import find, rewrite, walk
from tilegen.layout.shared import swizzled_tile
from tilegen.passes.analysis.statements import is_intrinsic, rings_in, split_roles
from tilegen.passes.analysis.taint import Taint
from tilegen.passes.analysis.tma import tma_plan
from tilegen.passes.mma.plans import replanned
from tilegen.passes.nodes import BulkCopy, Mma, Producer, Ring, RingStep, mbarriers
from tilegen.passes.program import Draft
from tilegen.passes.schedule.rings import swap_ring

#: The blocks in each cluster that the compiler makes.
PAIR = 2


@dataclass(frozen=True)
class Sharing:
    """What the producer loads, as it depends on one block index."""

    #: The loads that are the same for every value of the index.
    common: list[BulkCopy]
    #: Whether blocks that differ in it take the same steps.
    in_step: bool


def loads_in_loops(body: Block) -> list[BulkCopy]:
    roles, _ = split_roles(body)
    copies = find(roles, BulkCopy)
    return [copy for copy in copies if copy.ring and copy.ring.depth > 1] or copies


def sharing(body: Block, index: Var) -> Sharing:
    roles, _ = split_roles(body)
    taint = Taint(roles, [index], [], lambda stmt: False)
    steps = find(roles, RingStep)
    common = [copy for copy in loads_in_loops(body) if not taint.reaches(copy)]
    return Sharing(common, not any(step in taint.controlled for step in steps))


def first_with_effects(draft: Draft, block: Block) -> int:
    """The position of the first statement that prints or touches a tensor which is written."""

    def acts(stmt: Stmt) -> bool:
        reports = any(is_intrinsic(s, "print", "assert") for s in walk([stmt]))
        return reports or not draft.written.isdisjoint(touched(stmt))

    return next((position for position, stmt in enumerate(block) if acts(stmt)), len(block))


def is_handshake(stmt: Stmt) -> bool:
    """Whether another role waits for this statement."""
    return isinstance(stmt, RingStep) and stmt.ring.empty is not None


def pair_up(draft: Draft, body: Block, common: list[BulkCopy], rank: Var) -> Block | str:
    """The body for a cluster of two, or why the loads or the MMAs cannot be shared."""
    _, consumer = split_roles(body)
    skipped = consumer[first_with_effects(draft, consumer) :]
    if any(map(is_handshake, walk(skipped))):
        # The odd block out of an odd count skips those statements.
        return f"{skipped[0].span} touches an output or prints before the last tile is consumed"
    if draft.target.has_tcgen05:
        return _share_mmas(draft, body, common, rank)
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
            if isinstance(plan := tma_plan(draft, src, dst), TmaPlan):
                options.append(replace(copy, src=src, dst=dst, plan=plan, multicast=const(0b11)))
    return min(options, key=lambda half: len(half.plan.boxes), default=None)


def _share_mmas(draft: Draft, body: Block, common: list[BulkCopy], rank: Var) -> Block | str:
    roles, _ = split_roles(body)
    loads = {copy.dst.buffer: copy for copy in common}
    stmts: dict[Stmt, Stmt] = {}
    tiles: dict[Buffer, Buffer] = {}
    mmas = find(body, Mma)
    if len(mmas) > 1:
        return f"a pair shares one product, and {mmas[1].span} is a second"
    if len(roles) < 2 or not mmas or mmas[0] not in walk(roles):
        return "there is no issuer role"
    (mma,) = mmas
    copy, plan = loads.get(mma.b.buffer), replanned(draft, mma, pair=True)
    if not plan or not mma.b.is_whole or len(mma.b.extents) != 2:
        return f"no instruction for a pair takes the tiles of {mma.span}"
    if not copy or not (halved := _halve_b(draft, mma, copy, plan, rank)):
        return f"no two neighbouring blocks can each load half of one {mma.b.buffer.name}"
    stmts[copy], tiles[copy.dst.buffer] = halved, halved.dst.buffer
    stmts[mma] = replace(mma, b=halved.dst, plan=plan, pair=True)
    rings = {}
    for ring in rings_in(roles[1:]):
        assert ring.empty
        arrivals = 1 if ring.released_by_commit else PAIR * ring.empty.arrivals[0]
        empty = mbarriers(ring.tiles[0], "empty", ring.depth, arrivals)
        shrunk = tuple(tiles.get(tile, tile) for tile in ring.tiles)
        rings[ring] = replace(ring, tiles=shrunk, empty=empty, scope="pair")
    draft.note("schedule", f"a pair of blocks shares the MMA: {plan.instruction}", mma.span)
    producer, issuer, *rest = _swapped(body, stmts, rings)
    assert isinstance(issuer, Producer)
    return (producer, replace(issuer, body=(If(tirx.EQ(rank, const(0)), issuer.body),)), *rest)


def _halve_b(draft: Draft, mma: Mma, copy: BulkCopy, plan: MmaPlan, rank: Var) -> BulkCopy | None:
    old, place = copy.dst.buffer, plan.b
    if (
        not isinstance(place, InShared)
        or place.k_major != (mma.dims[1][1] > mma.dims[1][0])
        or plan.a != mma.plan.a
    ):
        return None
    src, bits = _half(copy.src, mma.dims[1][0], rank), packed_bits(old.dtype)
    modes = [m for m in place.swizzles if src.shape[-1] * bits % (8 * m.width_bytes) == 0]
    if not modes:
        return None
    tile = draft.like(old, shape=src.shape)
    draft.layouts[tile] = swizzled_tile(src.shape, bits, modes[0])
    tma = tma_plan(draft, src, tile.whole())
    return replace(copy, src=src, dst=tile.whole(), plan=tma) if isinstance(tma, TmaPlan) else None
