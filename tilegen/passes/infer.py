"""Chooses a layout for every parallel loop, and a home layout for every fragment.

Annotations and MMA plans are the seeds, the most deeply nested first. Layouts then spread through
loops and reductions in both directions. Nothing can conflict here: a fragment that some statement
needs in another layout gets a second form (`forms`), and is converted (`convert`).
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

from tilegen.emitters.copy.tmem import register_layout
from tilegen.emitters.mma.protocol import InRegisters, InShared
from tilegen.errors import CompileError
from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.targets import Threads
from tilegen.ir.effects import Access, accesses, touched
from tilegen.ir.expr import Var, constant
from tilegen.ir.nodes import Block, Buffer, For, Parallel, Reduce, Stmt
from tilegen.ir.walk import map_blocks, walk
from tilegen.layout.algebra import corner, covers_threads, side_by_side
from tilegen.layout.core import LANE, TMEM_COLUMN, TMEM_LANE, WARP, Layout
from tilegen.passes.coalescing import coalesced, spread
from tilegen.passes.fitting import is_local, pull, push
from tilegen.passes.nodes import Mma, Team, Transfer
from tilegen.passes.staging import Operand, matrices_of, placements_of
from tilegen.passes.unit import Site, Unit, sites


class Home(NamedTuple):
    layout: Layout
    team: Threads


def infer_layouts(unit: Unit, body: Block) -> tuple[Block, dict[Buffer, Home]]:
    inference = _Inference(unit, body)
    inference.run()

    def apply(block: Block, team: Threads) -> Iterator[Stmt]:
        for stmt in block:
            home = inference.decided.get(stmt)
            if home is None:
                inner = stmt.threads if isinstance(stmt, Team) else team
                yield map_blocks(stmt, partial(apply, team=inner))
                continue
            new = replace(stmt, layout=home.layout) if isinstance(stmt, Parallel) else stmt
            # Work on a fragment that only some warps hold is theirs alone.
            yield new if home.team == team else Team(home.team, (new,), span=stmt.span)

    return tuple(apply(body, unit.block)), inference.homes


def unrolled_loops(body: Block) -> dict[Var, int]:
    loops = (stmt for stmt in walk(body) if isinstance(stmt, For) and stmt.kind != "serial")
    return {loop.var: trips for loop in loops if (trips := constant(loop.extent))}


def in_fragments(stmt: Stmt) -> list[Access]:
    return [access for access in accesses(stmt) if access.buffer.scope == "fragment"]


def mma_operands(mma: Mma) -> list[Operand]:
    """In the order of `placements_of`."""
    found = [Operand(*pair) for pair in zip((mma.a, mma.b, mma.c), mma.dims, strict=True)]
    return found + matrices_of(mma)[3:]


def reduced(layout: Layout, dim: int) -> Layout:
    return layout.select([d for d in range(len(layout.dims)) if d != dim] or [None])


def transfer_layout(unit: Unit, stmt: Transfer, team: Threads) -> Layout:
    """The fragment layout that a region of tensor memory dictates."""
    tile, buffer = stmt.tile, stmt.tile.buffer
    if buffer not in unit.layouts:
        unit.layouts[buffer] = default_tensor_layout(buffer)
    part = corner(unit.layouts[buffer], tile.extents)
    aligned = all(
        unit.facts.divides(span, start) or [d.axis for d in digits] == [TMEM_COLUMN]
        for span, start, digits in zip(
            part.padded_shape, tile.starts, unit.layouts[buffer].dims, strict=True
        )
    )
    whole_words = tile.extents[-1] * packed_bits(buffer.dtype) % 32 == 0
    all_lanes = part.extent(TMEM_LANE) == unit.layouts[buffer].extent(TMEM_LANE)
    if team.warps % 4 or not (aligned and whole_words and all_lanes):
        raise CompileError(
            f"{team} cannot move this part of {buffer.name} between tensor memory and registers\n"
            "Each warp reaches a quarter of the rows, so it takes a multiple of 128 threads,\n"
            "and a region of all the rows of one MMA by whole 32-bit columns.",
            stmt.span,
        )
    return register_layout(part, buffer.dtype, team.warps)


def default_tensor_layout(buffer: Buffer) -> Layout:
    """A lane for each row, for a tile that no MMA reads or writes."""
    *leading, rows, columns = map(int, buffer.shape)
    if rows % 32:
        raise CompileError(
            f"{buffer.name} has {rows} rows\nA tile in tensor memory has a multiple of 32.",
            buffer.span,
        )
    lanes = 128 if rows % 128 == 0 else 64 if rows % 64 == 0 else 32
    one = Layout([*([] for _ in leading), [(lanes, 1, TMEM_LANE)], [(columns, 1, TMEM_COLUMN)]])
    return side_by_side(one, [*leading, rows // lanes, 1], packed_bits(buffer.dtype))


def completed(layout: Layout, team: Threads, owner: Buffer | Stmt) -> Layout:
    """An author's layout, repeated in the lanes and warps that it leaves out."""
    lanes, warps = layout.extent(LANE), layout.extent(WARP)
    extra = [(32 // lanes, lanes, LANE), (team.warps // warps, warps, WARP)]
    result = Layout(layout.dims, [*layout.replicas, *extra], shape=layout.shape).compact()
    if not covers_threads(result, team.warps):
        raise CompileError(
            f"the layout {layout} does not fit {team}\n"
            "Number lanes and warps from 0 without gaps, in counts that divide the block's.",
            owner.span,
        )
    return result


class _Inference:
    def __init__(self, unit: Unit, body: Block) -> None:
        self._unit, self._unrolled = unit, unrolled_loops(body)
        self._sites = sorted(sites(body, unit.block), key=lambda site: -site.depth)
        self.homes: dict[Buffer, Home] = {}
        self.decided: dict[Stmt, Home] = {}
        self._users: dict[Buffer, list[int]] = defaultdict(list)
        self._queue: list[int] = []
        for number, site in enumerate(self._sites):
            if isinstance(site.stmt, Parallel | Reduce):
                for buffer in touched(site.stmt):
                    self._users[buffer].append(number)

    def _settle(self, buffer: Buffer, home: Home, cause: str, stmt: Stmt | Buffer) -> None:
        if buffer not in self.homes:
            self.homes[buffer] = home
            self._unit.note("layout", f"{buffer.name} {home.layout}, {cause}", stmt.span)
            for number in self._users[buffer]:
                heapq.heappush(self._queue, number)

    def run(self) -> None:
        for site in self._sites:
            for buffer in (
                touched(site.stmt) if isinstance(site.stmt, Parallel | Reduce | Mma) else ()
            ):
                if buffer.scope == "fragment" and (given := self._unit.layouts.pop(buffer, None)):
                    home = Home(completed(given, site.team, buffer), site.team)
                    self._settle(buffer, home, "as annotated", buffer)
        for site in self._sites:
            self._seed(site)

        def size(site: Site) -> int:
            stmt = site.stmt
            assert isinstance(stmt, Parallel | Reduce)
            return prod(stmt.extents if isinstance(stmt, Parallel) else stmt.src.extents)

        def priority(site: Site) -> tuple[int, bool]:
            return -size(site), not any(b.scope == "global" for b in touched(site.stmt))

        open_sites = [site for site in self._sites if isinstance(site.stmt, Parallel | Reduce)]
        for site in sorted(open_sites, key=priority):
            while self._queue:
                self._follow(self._sites[heapq.heappop(self._queue)])
            if site.stmt not in self.decided:
                self._default(site)

    def _seed(self, site: Site) -> None:
        stmt, team = site.stmt, site.team
        if isinstance(stmt, Mma):
            for operand, place in zip(mma_operands(stmt), placements_of(stmt.plan), strict=True):
                buffer = operand.region.buffer
                if buffer.scope == "fragment" and not isinstance(place, InShared):
                    layout = operand.in_buffer_order(place.layout)
                    if not isinstance(place, InRegisters):
                        layout = register_layout(layout, buffer.dtype, team.warps)
                    self._settle(buffer, Home(layout, team), f"for {stmt.by.name}", stmt)
        elif isinstance(stmt, Transfer):
            home = Home(transfer_layout(self._unit, stmt, team), team)
            self._settle(stmt.fragment, home, "for tensor memory", stmt)
        elif isinstance(stmt, Parallel) and stmt.layout:
            self._decide(stmt, Home(completed(stmt.layout, team, stmt), team), gaps=True)

    def _follow(self, site: Site) -> None:
        stmt = site.stmt
        if stmt in self.decided:
            return
        if isinstance(stmt, Reduce):
            home = self.homes.get(stmt.src.buffer)
            if home and site.team.covers(home.team):
                self._decide_reduction(stmt, home)
            return
        assert isinstance(stmt, Parallel)
        housed = [(a, self.homes[a.buffer]) for a in in_fragments(stmt) if a.buffer in self.homes]
        guesses = dict.fromkeys(
            Home(layout, home.team)
            for access, home in housed
            if site.team.covers(home.team)
            and (layout := pull(stmt, access.region.starts, home.layout))
        )

        def kept_in_place(guess: Home) -> int:
            """Elements that need no conversion, counting those written twice."""
            return sum(
                access.buffer.size * (1 + access.writes)
                for access, home in housed
                if home.team == guess.team
                and is_local(
                    stmt,
                    guess.layout,
                    access.region.starts,
                    home.layout,
                    self._unrolled,
                    writes=access.writes,
                )
            )

        scores = {guess: kept_in_place(guess) for guess in guesses}
        if any(scores.values()):
            self._decide(stmt, max(scores, key=scores.__getitem__), gaps=False)

    def _default(self, site: Site) -> None:
        stmt, team = site.stmt, site.team
        if isinstance(stmt, Reduce):
            src = stmt.src
            bits = packed_bits(src.buffer.dtype)
            home = Home(spread(src.extents, team.warps, len(src.extents) - 1, 4, bits), team)
            self._settle(src.buffer, home, "by default", stmt)
            self._decide_reduction(stmt, home)
        else:
            assert isinstance(stmt, Parallel)
            self._decide(stmt, Home(coalesced(stmt, team.warps, self._unit.facts), team), gaps=True)

    def _decide_reduction(self, stmt: Reduce, home: Home) -> None:
        self.decided[stmt] = home
        result = Home(reduced(home.layout, stmt.dim), home.team)
        self._settle(stmt.dst.buffer, result, f"from {stmt.src.buffer.name}", stmt)

    def _decide(self, loop: Parallel, home: Home, *, gaps: bool) -> None:
        self.decided[loop] = home
        for access in in_fragments(loop):
            buffer, indices = access.buffer, access.region.starts
            if buffer in self.homes or access.atomic:
                continue
            layout = push(loop, home.layout, indices, buffer.whole().extents, gaps=gaps)
            if layout and is_local(
                loop, home.layout, indices, layout, self._unrolled, writes=access.writes
            ):
                self._settle(buffer, Home(layout, home.team), "from this loop", loop)
