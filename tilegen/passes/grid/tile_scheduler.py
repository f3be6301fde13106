"""The tile scheduler: the code by which a launched block finds the tiles of the author's grid."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from math import prod

from tvm import tirx

from tilegen.ir.expr import (
    Expr,
    Var,
    cast,
    ceildiv,
    conjunction,
    const,
    dtype_of,
    variable,
    widened,
)
from tilegen.ir.nodes import Block, If, Let, Stmt
from tilegen.passes.analysis.occupancy import plan_roles
from tilegen.passes.analysis.packing import pack_tiles
from tilegen.passes.analysis.statements import split_roles
from tilegen.passes.analysis.waves import Streaming, streaming
from tilegen.passes.grid.clusters import first_with_effects, is_handshake
from tilegen.passes.grid.stream_k import StreamDeal
from tilegen.passes.grid.tile_order import Deal, deal, places_of
from tilegen.passes.grid.tile_queue import TileQueue
from tilegen.passes.nodes import Producer, TileLoop
from tilegen.passes.plans import MULTIPROCESSORS, GridPlan, SharedSum, Stream
from tilegen.passes.program import Draft, TileProgram


def schedule_tiles(program: TileProgram) -> TileProgram:
    """Launch a row of workers, and compute the author's block indices from each one's number.

    Needs `plan_grid`, and `choose_copies`, so that it can tell which statements store.
    Guarantees that each trip of each tile is taken once. In a persistent kernel every role has
    its own `TileLoop`, round rings that are never reset.

        kernel grid=(32, 32, 1)          kernel grid=(1024, 1, 1)
          body                     =>      tile_loop wave < this worker's tiles
                                             let tile = block + wave * workers
                                             let bx = ...; let by = ...
                                             body
    """
    plan = program.grid
    assert plan
    if not (plan.persistent or plan.panel or plan.cluster != program.kernel.cluster):
        return program
    return _Scheduler(Draft.of(program), plan).run()


class _Scheduler:
    def __init__(self, draft: Draft, plan: GridPlan) -> None:
        self._draft, self._plan, self._span = draft, plan, draft.kernel.span
        self._sizes = [cast(extent, "int32") for extent in draft.kernel.grid]
        pairs = zip(self._sizes, plan.cluster, strict=True)
        self._extents = [tirx.max(ceildiv(size, n), 0) for size, n in pairs]
        self._tiles, self._blocks = prod(self._extents), prod(plan.cluster)
        self._launched, self._wave = variable("block"), variable("wave")
        self._worker, self._workers = self._launched // self._blocks, variable("workers")
        draft.facts.count(self._workers, 2**31 if plan.queued else 2**16, 1)
        self._sum = draft.shared_sum
        self._queue: TileQueue | None = None
        self._host_values: dict[Var, Expr] = {}
        #: What each role works out once, before its tiles.
        self._constants = {plan.rank: self._launched % self._blocks}

    def run(self) -> TileProgram:
        draft, plan, blocks = self._draft, self._plan, self._blocks
        bits = 30 if plan.queued else 31
        if draft.facts.bounds(self._tiles)[1] * blocks >= 2**bits:
            why = f"{self._span} deals out its grid's tiles, which must be fewer than 2^{bits}"
            draft.requirements.append((widened(self._tiles) * blocks < 2**bits, why))
        share = self._deal()
        for var in share.names:
            draft.facts.count(var, 2**31 - 1)
        indices, present = _block_indices(draft, plan, share.places, self._sizes)
        names = *self._named(share.names), *indices
        _describe(draft, plan)
        roles, consumer = split_roles(draft.body)
        if self._sum and self._sum.piece:  # The join lets the odd block out skip the epilogue.
            piece = self._sum.piece._replace(is_present=conjunction(present))
            self._sum = self._sum._replace(piece=piece)
        else:
            consumer = _guarded(draft, consumer, present)

        def scheduled(role: Producer) -> Producer:
            body = _guarded(draft, role.body, present) if role.threads else role.body
            return replace(role, body=self._over_tiles((*names, *body), share, role is roles[0]))

        kernel = replace(
            draft.kernel,
            grid=(self._tiles * blocks, const(1), const(1)),
            blocks=(self._launched, variable("y"), variable("z")),
            cluster=(blocks, 1, 1),
        )
        return draft.finish(
            (*map(scheduled, roles), *self._over_tiles((*names, *consumer), share, False)),
            kernel=kernel,
            workers=self._workers if plan.persistent else None,
            host_values=self._host_values,
            shared_sum=self._sum,
        )

    def _named(self, values: Mapping[Var, Expr]) -> Block:
        return tuple(Let(var, value, span=self._span) for var, value in values.items())

    def _over_tiles(self, body: Block, share: Deal, loads: bool) -> Block:
        if self._queue:
            body = self._queue.loop(self._wave, self._launched, body, asks=loads)
        elif self._plan.persistent:
            body = (TileLoop(self._wave, share.waves, body, span=self._span),)
        return *self._named(self._constants), *body

    def _deal(self) -> Deal:
        if self._plan.queued:
            return self._from_queue()
        if self._sum and self._sum.stream:
            return self._by_trips(self._sum, self._sum.stream)
        turn = (self._workers, self._wave) if self._plan.persistent else (const(1), const(0))
        return deal(self._plan, self._extents, self._worker, *turn)

    def _residency(self) -> tuple[int, int]:
        """The blocks that a multiprocessor runs together, and those that could start there."""
        draft, arena = self._draft, pack_tiles(self._draft)
        roles = plan_roles(draft, draft.body)
        running = 1 if self._plan.tile_ping_pong else roles.resident_blocks(draft, arena)
        return running, roles.resident_blocks(draft, replace(arena, tmem_columns=0))

    def _from_queue(self) -> Deal:
        """A block that starts and finds no tensor memory would hold its tile back to the end."""
        draft, (running, starting) = self._draft, self._residency()
        cancels = draft.target.capability >= 100 and running == starting
        if cancels:
            self._host_values[self._workers] = self._tiles
        source = "cluster launch control" if cancels else "a counter"
        draft.note("schedule", f"each block takes its next tile from {source}", self._span)
        self._queue = TileQueue(draft, self._tiles, None if cancels else self._workers)
        tile = variable("tile")
        return Deal(
            self._tiles, {tile: self._queue.tile}, places_of(self._plan, tile, self._extents)
        )

    def _by_trips(self, shared: SharedSum, stream: Stream) -> Deal:
        draft, blocks, (running, _) = self._draft, self._blocks, self._residency()
        places, resident = (
            tirx.Max(MULTIPROCESSORS * count // blocks, const(1))
            for count in (min(stream.together, running), running)
        )
        trips = cast(stream.trips, "int32")
        chosen = streaming(self._tiles, trips, places, resident, stream.costs, draft.target)
        given, slots = Streaming(self._workers, variable("streamed")), variable("slots")
        for var in (given.tiles, slots):
            draft.facts.count(var, 2**17)
        self._host_values = dict(zip(given, chosen, strict=True))
        self._host_values[slots] = tirx.Select(given.tiles > 0, given.workers * blocks, const(0))
        share = StreamDeal(stream, self._tiles, given, self._worker, self._wave)
        self._constants |= share.constants
        self._sum = shared._replace(piece=share.piece(blocks, self._plan.rank, slots))
        draft.applied.add("stream_k")
        text = "stream-K: if the last wave is thin, blocks share its trips, and add up in order"
        draft.note("schedule", text, shared.span)
        return Deal(share.waves, share.names, places_of(self._plan, share.tile, self._extents))


def _block_indices(
    draft: Draft, plan: GridPlan, places: list[Expr], sizes: list[Expr]
) -> tuple[list[Stmt], list[Expr]]:
    """The author's block indices for a tile's places, and when that block exists."""
    kernel, names, present = draft.kernel, list[Stmt](), []
    for axis, place in enumerate(places):
        var, count = kernel.blocks[axis], plan.cluster[axis]
        index = place * count + plan.rank // prod(plan.cluster[:axis]) % count
        if not draft.facts.divides(count, sizes[axis]) and plan.cluster != kernel.cluster:
            present.append(index < sizes[axis])
            index = tirx.Min(index, sizes[axis] - 1)
        names.append(Let(var, cast(index, dtype_of(var)), span=kernel.span))
    return names, present


def _guarded(draft: Draft, block: Block, present: list[Expr]) -> Block:
    """The odd block out loads and multiplies for its partner's sake, and stores nothing."""
    first = first_with_effects(draft, block) if present else len(block)
    result = list(block[:first])
    for releases, group in groupby(block[first:], is_handshake):
        run = tuple(group)
        result += run if releases else [If(conjunction(present), run, span=draft.kernel.span)]
    return tuple(result)


def _describe(draft: Draft, plan: GridPlan) -> None:
    span, axis = draft.kernel.span, "xyz"[plan.along]
    if plan.persistent:
        draft.applied.add("persistent")
        draft.note("schedule", "persistent: each resident block loops over the grid's tiles", span)
    if plan.paired:
        draft.note("schedule", f"tiles in pairs along {axis}, the longest with the shortest", span)
    elif plan.panel:
        order = "the longest first" if plan.longest else "back and forth"
        draft.note("schedule", f"tiles in panels of {plan.panel} along {axis}, {order}", span)
