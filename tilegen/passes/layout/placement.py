"""Decides where each statement finds the fragments that it uses.

A *placement* is a buffer that can hold a fragment's value: some threads' registers in one layout,
a shared tile, or tensor memory. One fragment may have several. Shared memory serves whatever no
register layout does, so odd indexing and reductions across warps need nothing of their own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from math import prod

from tilegen.emitters.mma.protocol import InRegisters, InShared
from tilegen.emitters.thread.shuffles import combine, working_dtype
from tilegen.hardware.targets import Threads
from tilegen.ir.effects import Access, accesses, own_accesses, reads, writes
from tilegen.ir.expr import Expr, cast, const
from tilegen.ir.nodes import Buffer, Parallel, Reduce, Stmt
from tilegen.ir.walk import map_blocks, swap_buffers, walk
from tilegen.layout.algebra import replica_count, split
from tilegen.layout.core import LANE, REG, WARP, Layout
from tilegen.passes.analysis.coalescing import spread
from tilegen.passes.analysis.sites import rewrite_sites, threads_inside
from tilegen.passes.analysis.statements import is_intrinsic, is_thread_level
from tilegen.passes.layout.inference import reduced, unrolled_loops
from tilegen.passes.layout.propagation import is_local, push
from tilegen.passes.layout.tensor_memory import transfer_layout
from tilegen.passes.mma.matrices import mma_operands, placements_of
from tilegen.passes.nodes import Fold, Mma, Transfer, fill
from tilegen.passes.plans import Placed
from tilegen.passes.program import Draft, TileProgram

#: A loop that needs more of a fragment's elements than this in each thread reads shared memory.
_MOST_COPIED_REGISTERS = 128
#: The shares of so many warps are joined by shuffles.
_MANY_WARPS = 16


class Placements:
    """Finds the buffer for each placement of a fragment, and adds those that are new to a draft."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._buffers = {placed: buffer for buffer, placed in draft.placements.items()}

    def get(self, placed: Placed) -> Buffer:
        if placed not in self._buffers:
            buffer = self._buffers[placed] = self._draft.like(placed.fragment, scope=placed.scope)
            self._draft.placements[buffer] = placed
            if placed.layout:
                self._draft.layouts[buffer] = placed.layout
        return self._buffers[placed]

    def in_registers(self, fragment: Buffer, layout: Layout, threads: Threads) -> Buffer:
        return self.get(Placed(fragment, "fragment", layout, threads))

    def in_shared(self, fragment: Buffer) -> Buffer:
        return self.get(Placed(fragment, "shared"))


def place_fragments(program: TileProgram) -> TileProgram:
    """Point each statement at a placement of each fragment that it can use as it stands.

    Needs `infer_layouts`.
    Guarantees that every fragment has one layout, that each access to it is local, and that a
    `Reduce` has become a `Fold` in each warp. The placements of one fragment are separate buffers,
    so the program is not right again until `insert_conversions` has run.

        x[i, j] = A[i, j]    =>    x[i, j] = A[i, j]        (x is in registers)
        B[i, j] = x[j, i]          B[i, j] = x.2[j, i]      (x.2 is x in another layout)
    """
    draft = Draft.of(program)
    return draft.finish(rewrite_sites(program.body, program.block, _Placer(draft).statement))


def _runs_once(loop: Parallel) -> bool:
    """Whether replicas of an iteration would disagree, or disturb each other."""
    memory = {buffer for buffer in writes(loop) if buffer.scope in ("shared", "global")}
    calls = any(is_intrinsic(s, "extern", "ptx") for s in walk(loop.body))
    return calls or not memory.isdisjoint(reads(loop))


class _Placer:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._homes, self._unrolled = draft, draft.homes, unrolled_loops(draft.body)
        self._placements = Placements(draft)

    def statement(self, stmt: Stmt, threads: Threads) -> Iterator[Stmt]:
        if isinstance(stmt, Parallel):
            yield self._loop(stmt, threads)
        elif isinstance(stmt, Mma):
            yield self._mma(stmt, threads)
        elif isinstance(stmt, Reduce):
            yield from self._reduce(stmt, threads)
        elif isinstance(stmt, Transfer):
            layout = transfer_layout(self._draft, stmt, threads)
            fragment = self._placements.in_registers(stmt.fragment, layout, threads)
            yield replace(stmt, fragment=fragment)
        elif is_thread_level(stmt):
            yield swap_buffers(stmt, self._for_each_thread(accesses(stmt), threads))
        else:
            stmt = swap_buffers(
                stmt, self._for_each_thread(own_accesses(stmt), threads), deep=False
            )
            inner = threads_inside(stmt, threads)
            yield map_blocks(stmt, partial(rewrite_sites, threads=inner, change=self.statement))

    def _for_each_thread(self, used: list[Access], threads: Threads) -> dict[Buffer, Buffer]:
        """Outside a parallel loop, every thread must hold an element for registers to serve."""
        everyone = Parallel((), (), (), spread((), threads.warps, 0, 1, 32))
        placements = self._choose(everyone, used, threads)
        for access in used:
            if access.buffer in placements and (access.writes or threads.count == 1):
                placements[access.buffer] = self._placements.in_shared(access.buffer)
        return placements

    def _loop(self, loop: Parallel, threads: Threads) -> Stmt:
        assert loop.layout
        placements = self._choose(loop, accesses(loop), threads)
        result = swap_buffers(loop, placements)
        if replica_count(loop.layout) > 1 and _runs_once(result):
            placements |= {
                b: self._placements.in_shared(b) for b in placements if b in writes(loop)
            }
            result = swap_buffers(loop, placements)
        return result

    def _choose(self, loop: Parallel, used: list[Access], threads: Threads) -> dict[Buffer, Buffer]:
        by_buffer: dict[Buffer, list[Access]] = defaultdict(list)
        for access in used:
            if access.buffer.scope == "fragment":
                by_buffer[access.buffer].append(access)
        return {
            buffer: self._placement(loop, buffer, own, threads) for buffer, own in by_buffer.items()
        }

    def _placement(
        self, loop: Parallel, buffer: Buffer, used: list[Access], threads: Threads
    ) -> Buffer:
        iterations = loop.layout
        assert iterations

        def candidates() -> Iterator[Layout | None]:
            if (home := self._homes.get(buffer)) and home.threads == threads:
                yield home.layout
            guess = push(loop, iterations, used[0].region.starts, buffer.whole().extents, gaps=True)
            most = max(_MOST_COPIED_REGISTERS, iterations.extent(REG))
            yield guess if guess and guess.extent(REG) <= most else None

        addressed = any(a.atomic or (a.reads and a.writes) for a in used)
        for layout in () if addressed else filter(None, candidates()):
            if all(is_local(loop, iterations, a, layout, self._unrolled) for a in used):
                return self._placements.in_registers(buffer, layout, threads)
        return self._placements.in_shared(buffer)

    def _mma(self, mma: Mma, threads: Threads) -> Stmt:
        regions = []
        for operand, place in zip(mma_operands(mma), placements_of(mma.plan), strict=True):
            buffer = operand.region.buffer
            if buffer.scope == "fragment" and not isinstance(place, InShared):
                layout = operand.in_buffer_order(place.layout)
                if isinstance(place, InRegisters):
                    buffer = self._placements.in_registers(buffer, layout, threads)
                else:
                    buffer = self._placements.get(Placed(buffer, "tmem", layout))
            regions.append(replace(operand.region, buffer=buffer))
        a, b, c, *rest = regions
        scales = mma.scales and replace(mma.scales, a=rest[0], b=rest[1])
        extras = tuple(replace(x, region=new) for x, new in zip(mma.extras, rest, strict=False))
        placed = replace(mma, a=a, b=b, c=c, scales=scales, extras=extras)
        loaded = [x for x in own_accesses(placed) if x.buffer not in self._draft.placements]
        return swap_buffers(placed, self._for_each_thread(loaded, threads))

    def _reduce(self, stmt: Reduce, threads: Threads) -> Iterator[Stmt]:
        """Each warp folds its share; the shares meet in a loop that reads them all."""
        src, dst, home = stmt.src.buffer, stmt.dst.buffer, self._homes[stmt.src.buffer]
        extents = stmt.src.extents
        layout = (
            home.layout
            if home.threads == threads
            else spread(extents, threads.warps, len(extents) - 1, 4, 32)
        )
        kept, digits = reduced(layout, stmt.dim), layout.dims[stmt.dim]
        across = [digit for digit in digits if digit.axis == WARP]
        warps = prod(digit.extent for digit in across)

        def fold(into: Buffer, where: Layout) -> Fold:
            source = self._placements.in_registers(src, layout, threads)
            result = self._placements.in_registers(into, where, threads)
            flags = stmt.absolute, stmt.propagate_nan
            return Fold(source, result, stmt.dim, stmt.kind, *flags, span=stmt.span)

        if warps == 1 and stmt.clear:
            yield fold(dst, kept)
            return
        shape, dtype = (*kept.shape, warps), working_dtype(dst.dtype)
        shares = self._draft.like(dst, name=f"{dst.name}_partial", shape=shape, dtype=dtype)
        lanes = [digit for digit in digits if digit.axis == LANE]
        where = Layout([*kept.dims, across], [*layout.replicas, *lanes], shape=shape)
        yield fold(shares, where)
        # Each lane reads one warp's share, not all; or a vector of them, which saves two shuffles.
        own = 4 if stmt.kind == "sum" and kept.extent(REG) == 1 and warps % 4 == 0 else 1
        if stmt.clear and warps >= _MANY_WARPS and (halves := split(lanes, warps // own)):
            idle = [*layout.replicas, *halves[0], *across]
            by_lanes = Layout([*kept.dims, [*halves[1], (own, 1, REG)]], idle, shape=shape)
            source = self._placements.in_registers(shares, by_lanes, threads)
            result = self._placements.in_registers(dst, kept, threads)
            flags = False, stmt.propagate_nan
            yield Fold(source, result, len(kept.dims), stmt.kind, *flags, span=stmt.span)
            return

        def total(*place: Expr) -> Expr:
            parts = [shares.load([*place, const(warp)]) for warp in range(warps)]
            parts = parts if stmt.clear else [cast(dst.load(place), dtype), *parts]
            join = partial(combine, stmt.kind, propagate_nan=stmt.propagate_nan)
            return cast(reduce(join, parts), dst.dtype)

        loop = fill(dst, total, stmt.span, kept)
        if warps > 1:
            loop = swap_buffers(loop, {shares: self._placements.in_shared(shares)})
        yield self._loop(loop, threads)
