"""Gives a loop's bulk additions to a role of their own, so that the MMAs' warps only stage them."""

from __future__ import annotations

from itertools import pairwise

from tilegen.ir.effects import access_counts, replaces
from tilegen.ir.expr import TRUE, const
from tilegen.ir.nodes import Block, Buffer, For, Intrinsic, Parallel, Stmt
from tilegen.ir.walk import blocks, find, rewrite, swap_buffers, walk
from tilegen.passes.analysis.arithmetic import tensor_cycles
from tilegen.passes.analysis.occupancy import resident_blocks
from tilegen.passes.analysis.slicing import slice_for
from tilegen.passes.analysis.statements import is_innermost, is_wgmma, split_roles
from tilegen.passes.analysis.taint import hidden_from_producers
from tilegen.passes.nodes import BulkCopy, Mma, Producer, Ring, RingStep, Step, ThreadGroup
from tilegen.passes.program import Draft, TileProgram
from tilegen.passes.schedule.rings import Rings
from tilegen.schedule import COMPUTE, STORE

#: For each addition, the loop just before it that fills its tile.
_Fills = dict[BulkCopy, Parallel]


def add_store_role(program: TileProgram) -> TileProgram:
    """Let an idle warp beside the producer issue the TMA additions of a loop of wgmmas.

    Needs `choose_copies`.
    Guarantees the same additions, at the cost of no resident block. All those to one tensor go
    through one ring.

        for k < n                        producer store
          mma d = a @ b                    for k < n: wait ring(s); tma s -> D add; release ring(s)
          parallel: s[i, j] = d    =>    for k < n
          tma s -> D add                   mma d = a @ b
                                           acquire ring(s); parallel: s[i, j] = d; commit ring(s)
    """
    roles, consumer = split_roles(program.body)
    loops = (loop for loop in find(consumer, For) if any(map(is_wgmma, loop.body)))
    tensors = {copy.dst.buffer: None for copy in find(loops, BulkCopy) if copy.add}
    if not (tensors and _has_idle_warp(program, roles)):
        return program
    draft = Draft.of(program)
    own: dict[Stmt, Block] = {}
    sent: dict[Stmt, Block] = {}
    for tensor in tensors:
        fills = _fills_for(program, consumer, tensor)
        if fills and (ring := _ring_for(draft, consumer, fills)):
            _hand_over(draft, ring, fills, own, sent)
    if not sent:
        return program
    role = Producer(slice_for(consumer, sent, private_arrays=True), STORE)
    result = draft.finish((*roles, role, *rewrite(consumer, lambda s: own.get(s, (s,)))))
    return result if resident_blocks(result) >= resident_blocks(program) else program


def _has_idle_warp(program: TileProgram, roles: tuple[Producer, ...]) -> bool:
    """Also whether every block runs the whole of each of its tiles, with all its warps."""
    grid = program.grid
    assert grid
    is_even = all(map(program.facts.divides, grid.cluster, program.kernel.grid))
    is_plain = is_even and not grid.tile_ping_pong and not program.shared_sum
    is_alone = len(roles) == 1 and not roles[0].threads
    return is_plain and is_alone and not find(program.body, ThreadGroup)


def _fills_for(program: TileProgram, body: Block, tensor: Buffer) -> _Fills:
    """Nothing, unless another role can run all the tensor's additions, from tiles of one kind."""
    copies = [copy for copy in find(body, BulkCopy) if copy.dst.buffer is tensor]
    every = (body, *(block for stmt in walk(body) for block in blocks(stmt)))
    fills = {
        copy: fill
        for block in every
        for fill, copy in pairwise(block)
        if isinstance(copy, BulkCopy) and copy in copies and isinstance(fill, Parallel)
        if copy.src.is_whole and copy.src.buffer in replaces(fill)
    }
    tiles = [copy.src.buffer for copy in copies]
    hidden, uses = hidden_from_producers(program, body), access_counts(*program.body)
    is_hidden = any(c in hidden.controlled or any(map(hidden.of, c.dst.starts)) for c in copies)
    is_private = all(uses[tile.root] == 2 * tiles.count(tile) for tile in tiles)
    is_alike = len({(tile.shape, program.layouts[tile]) for tile in tiles}) == 1
    is_each_once = len(fills) == len(set(fills.values())) == len(copies)
    return fills if is_each_once and is_private and is_alike and not is_hidden else {}


def _ring_for(draft: Draft, body: Block, fills: _Fills) -> Ring | None:
    """With a slot for each of a trip's additions, if there was room for that many tiles.

    Else a warpgroup would wait within a trip for the others, which are meant to be out of step.
    """
    depth = 1
    for loop in filter(is_innermost, find(body, For)):
        copies = [copy for copy in find(loop.body, BulkCopy) if copy in fills]
        if len({copy.src.buffer for copy in copies}) < len(copies):
            return None
        if copies and not _is_back_in_time(draft, loop, copies):
            return None
        depth = max(depth, len(copies))
    first = next(iter(fills)).src.buffer
    return Rings(draft, []).between((first,), depth, COMPUTE, STORE, STORE)


def _is_back_in_time(program: TileProgram, loop: For, copies: list[BulkCopy]) -> bool:
    """Whether a trip's MMAs outlast the writing of a whole tile and then TMA's reading of it.

    Warps that send their own parts would overlap those two.
    """
    machine, size = program.target.machine, sum(copy.plan.size_bytes for copy in copies)
    away = size / machine.shared_bytes_per_cycle + size / machine.port_bytes
    away += machine.tma_latency + 2 * machine.mbarrier_latency
    return away <= sum(tensor_cycles(mma, machine) for mma in find(loop.body, Mma))


def _hand_over(
    draft: Draft, ring: Ring, fills: _Fills, own: dict[Stmt, Block], sent: dict[Stmt, Block]
) -> None:
    """Record what the compute role runs for each statement, and what the store role does."""

    def around(first: Step, last: Step, *work: Stmt) -> Block:
        span = work[0].span
        return RingStep(first, ring, span=span), *work, RingStep(last, ring, span=span)

    for copy, fill in fills.items():
        slot = {copy.src.buffer: ring.tiles[0]}
        read = Intrinsic("bulk_wait", (const(0), TRUE), span=copy.span)
        own[fill], own[copy] = around("acquire", "commit", swap_buffers(fill, slot)), ()
        sent[copy] = around("wait", "release", swap_buffers(copy, slot), read)
        draft.note("schedule", f"a store role adds to {copy.dst.buffer.name}", copy.span)
