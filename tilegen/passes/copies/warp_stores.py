"""Lets each warp send its own part of a staged tile, so that no barrier of the block is needed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import prod
from operator import add
from typing import TypeGuard

from tilegen.emitters.copy.protocol import TmaPlan
from tilegen.hardware.targets import WARP_THREADS, Threads
from tilegen.ir.effects import access_counts, accesses, replaces, touched
from tilegen.ir.expr import TRUE, Expr, as_expr, cast, const, dtype_of, variable
from tilegen.ir.nodes import Block, Buffer, For, Intrinsic, Let, Parallel, Region, Stmt, While
from tilegen.ir.walk import find, map_blocks, walk
from tilegen.layout.core import WARP, Layout
from tilegen.passes.analysis.occupancy import resident_blocks
from tilegen.passes.analysis.sites import threads_inside
from tilegen.passes.analysis.statements import has_signals, is_innermost, jumps_out
from tilegen.passes.analysis.tma import plan_of_part
from tilegen.passes.copies.boxes import never_meet
from tilegen.passes.copies.drains import holds_up_next_tile
from tilegen.passes.nodes import Barrier, BulkCopy
from tilegen.passes.program import Draft, TileProgram

#: More instructions than this for one warp's part would cost more than the barriers.
_MOST_BOXES = 4
#: Each store to a tensor is compared with every other.
_MOST_STORES = 32


def store_by_warps(program: TileProgram) -> TileProgram:
    """Split a TMA store or addition into one for each warp, if each has written boxes of the tile.

    Needs `choose_copies`.
    Guarantees that each element of such a tile belongs to one warp, which orders its own accesses,
    and that no two of these stores write the same element of a tensor.

                                    bulk_wait; sync_warp
        parallel: s[i, j] = c       parallel: s[i, j] = c
        tma s -> C[0 :+ 128]   =>   fence_proxy_async; sync_warp
                                    tma s[warp * 16 :+ 16] -> C[warp * 16 :+ 16] leaders=32
    """
    is_off = program.options.staged_stores is False or has_signals(*program.body)
    if is_off or not any(map(_is_store, walk(program.body))):
        return program
    draft = Draft.of(program)
    splitter = _Splitter(draft)
    result = draft.finish(splitter.block(program.body, program.block, ()))
    is_better = splitter.parts and resident_blocks(result) >= resident_blocks(program)
    return result if is_better else program


def _is_store(stmt: Stmt) -> TypeGuard[BulkCopy]:
    return isinstance(stmt, BulkCopy) and stmt.dst.buffer.scope == "global"


class _Splitter:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._uses = draft, access_counts(*draft.body)
        self._stores = sum(map(_is_store, walk(draft.body)))
        #: For each store that is split, what takes its place; and the tile that each loop fills.
        self.parts: dict[Stmt, Block] = {}
        self._fills: dict[Stmt, Buffer] = {}

    def block(self, block: Block, threads: Threads, loops: Block) -> Iterator[Stmt]:
        """`loops` are those around the block."""
        stores: dict[Buffer, list[BulkCopy]] = defaultdict(list)
        # With tensor memory, an epilogue runs under the next tile's MMAs and has time to spare.
        is_urgent = any(holds_up_next_tile(self._draft, stmt) for stmt in block)
        pays = loops or is_urgent or not self._draft.target.has_tcgen05
        for store in filter(_is_store, block if pays and not jumps_out(block) else ()):
            stores[store.dst.buffer].append(store)
        for tensor, own in stores.items():
            alone = self._uses[tensor.root] == len(own) <= _MOST_STORES
            if own[0].add or (alone and never_meet([s.dst for s in own], loops, self._draft.facts)):
                self._split_all(block, own, threads)
        for position, stmt in enumerate(block):
            if stmt in self._fills:
                pending = const(self._groups_since(block, position))
                yield Intrinsic("bulk_wait", (pending, TRUE), span=stmt.span)
                yield from (Intrinsic("sync_warp", span=stmt.span), stmt)
            elif stmt in self.parts or isinstance(stmt, Parallel):
                yield from self.parts.get(stmt, (stmt,))
            else:
                yield from self._compound(stmt, threads, loops)

    def _compound(self, stmt: Stmt, threads: Threads, loops: Block) -> Iterator[Stmt]:
        is_loop, inner = isinstance(stmt, For | While), threads_inside(stmt, threads)
        around = (*loops, stmt) if is_loop else loops
        new = map_blocks(stmt, lambda body: self.block(body, inner, around))
        # Its tiles may share memory with others. Their stores would be waited for in every trip.
        is_split = is_loop and new is not stmt and is_innermost(stmt)
        if is_split and sum(map(_is_store, walk([stmt]))) < self._stores:
            yield Barrier(drain="read", span=stmt.span)
        yield new

    def _split_all(self, block: Block, stores: list[BulkCopy], threads: Threads) -> None:
        """Split all the stores to one tensor, or none."""
        parts: dict[Stmt, Block] = {}
        fills: dict[Stmt, Buffer] = {}
        for tile in dict.fromkeys(store.src.buffer for store in stores):
            users = [stmt for stmt in block if tile in touched(stmt)]
            sends = [store for store in stores if store.src.buffer is tile]
            if users[1::2] != sends or not self._uses[tile] == len(users) == 2 * len(sends):
                return
            owners = {_owners(loop, tile) for loop in users[::2]}
            if len(owners) > 1 or not (layout := owners.pop()):
                return
            parts |= {store: self._split(store, layout, threads) for store in sends}
            fills |= dict.fromkeys(users[::2], tile)
        if all(parts.values()):
            self.parts |= parts
            self._fills |= fills
            for store in stores:
                text = f"each warp sends its own part of {store.src.buffer.name}"
                self._draft.note("schedule", text, store.span)

    def _split(self, store: BulkCopy, layout: Layout, threads: Threads) -> Block:
        draft, span = self._draft, store.span
        boxes = _boxes_of_a_warp(layout)
        if (
            not boxes
            or store.rows
            or not store.src.is_whole
            or store.src.extents != store.dst.shape
        ):
            return ()
        # After a shuffle, ptxas knows that all the lanes have the same number.
        warp, number = variable("warp"), variable("number")
        draft.facts.count(warp, threads.warps)
        extents, corners = boxes
        copies = []
        for corner in corners:
            at = tuple(map(as_expr, map(add, layout.element(warp=warp), corner)))
            src, dst = Region(store.src.buffer, at, extents), _part(store.dst, at, extents)
            if not isinstance(plan := plan_of_part(draft, store, dst, src), TmaPlan):
                return ()
            copies.append(replace(store, src=src, dst=dst, plan=plan, leaders=WARP_THREADS))
        if sum(copy.plan.instructions for copy in copies) > _MOST_BOXES:
            return ()
        own = draft.kernel.thread // WARP_THREADS
        return (
            Intrinsic("shuffle", ("idx", own, const(0), const(WARP_THREADS)), number, span=span),
            Let(warp, number - threads.start // WARP_THREADS, span=span),
            Intrinsic("fence_proxy_async", span=span),
            Intrinsic("sync_warp", span=span),
            *copies,
        )

    def _groups_since(self, block: Block, position: int) -> int:
        """The bulk groups that a warp surely commits between a tile's last store and its refill."""
        tile, count = self._fills[block[position]], 0
        for stmt in reversed((*block[position:], *block[:position])):
            copies = find(self.parts.get(stmt, ()), BulkCopy)
            if copies and copies[0].src.buffer is tile:
                break
            count += len(copies)
        return count


def _owners(stmt: Stmt, tile: Buffer) -> Layout | None:
    """Which thread writes each element, if the statement writes each in one warp."""
    if not isinstance(stmt, Parallel) or tile not in replaces(stmt) or not stmt.layout:
        return None
    (place,) = (access.region for access in accesses(stmt) if access.buffer is tile)
    layout, dims = stmt.layout, {var: dim for dim, var in enumerate(stmt.vars)}
    if len(place.starts) != len(dims) or not all(index in dims for index in place.starts):
        return None
    if layout.padded_shape != layout.shape or any(d.axis == WARP for d in layout.replicas):
        return None
    return layout.select([dims[index] for index in place.starts])


def _boxes_of_a_warp(layout: Layout) -> tuple[tuple[int, ...], list[tuple[int, ...]]] | None:
    """The extents of the boxes that the first warp holds, and their corners."""
    extents, steps = [], []
    for digits in layout.dims:
        cut = max((n + 1 for n, digit in enumerate(digits) if digit.axis == WARP), default=0)
        moves = []
        for place, digit in enumerate(digits[:cut]):
            weight = prod(lower.extent for lower in digits[place + 1 :])
            moves += [range(0, digit.extent * weight, weight)] if digit.axis != WARP else []
        extents.append(prod(digit.extent for digit in digits[cut:]))
        if extents[-1] == 1 or prod(map(len, moves)) > _MOST_BOXES:
            return None
        steps.append([sum(each) for each in product(*moves)])
    return tuple(extents), list(product(*steps))


def _part(whole: Region, corner: tuple[Expr, ...], shape: tuple[int, ...]) -> Region:
    starts, extents = list(whole.starts), list(whole.extents)
    dims = (dim for dim, extent in enumerate(whole.extents) if extent != 1)
    for dim, first, extent in zip(dims, corner, shape, strict=True):
        starts[dim], extents[dim] = starts[dim] + cast(first, dtype_of(starts[dim])), extent
    return Region(whole.buffer, tuple(starts), tuple(extents))
