"""Layout inference: which thread runs each iteration, and holds each element of a fragment.

Annotations and MMA plans are the seeds, the most deeply nested first. Layouts then spread through
loops and reductions in both directions. Nothing can conflict here: a fragment that some statement
needs in another layout gets a second placement (`placement`), and is converted (`conversions`).
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from math import prod

from tilegen.emitters.copy.tmem import register_layout
from tilegen.emitters.mma.protocol import InRegisters, InShared
from tilegen.errors import CompileError
from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.targets import Threads
from tilegen.ir.effects import Access, accesses, touched
from tilegen.ir.expr import Var, constant, loads_in, variables_in
from tilegen.ir.nodes import Block, Buffer, For, Parallel, Reduce, Stmt
from tilegen.ir.walk import find, walk
from tilegen.layout.algebra import covers_threads
from tilegen.layout.core import LANE, REG, WARP, Layout
from tilegen.passes.analysis.coalescing import Link, coalesced, in_turns, spread
from tilegen.passes.analysis.sites import Site, rewrite_sites, sites
from tilegen.passes.layout.propagation import is_local, pull, push
from tilegen.passes.layout.tensor_memory import transfer_layout
from tilegen.passes.mma.matrices import mma_operands, placements_of
from tilegen.passes.nodes import Mma, ThreadGroup, Transfer
from tilegen.passes.plans import Home
from tilegen.passes.program import Draft, TileProgram

#: A thread holds at most this many rows of a fragment for a serial loop's sake.
_MOST_STEPS = 16


def infer_layouts(program: TileProgram) -> TileProgram:
    """Choose a layout for every parallel loop, and a home layout for the fragments.

    Needs `split_live_ranges` and `lay_out_tensor_memory`.
    Guarantees that every `Parallel` has a layout. `homes` has the fragments' layouts.

        mma s += q @ k by wgmma              mma s += q @ k by wgmma
        parallel i, j < (64, 64)       =>    parallel i, j < (64, 64) layout=<wgmma's, from s>
          s[i, j] = s[i, j] * c[i]             s[i, j] = s[i, j] * c[i]
    """
    draft = Draft.of(program)
    inference = _Inference(draft, program.body)
    inference.run()

    def apply(stmt: Stmt, threads: Threads) -> list[Stmt] | None:
        if (home := inference.decided.get(stmt)) is None:
            return None
        new = replace(stmt, layout=home.layout) if isinstance(stmt, Parallel) else stmt
        # Work on a fragment that only some warps hold is theirs alone.
        if home.threads != threads:
            new = ThreadGroup(home.threads, (new,), span=stmt.span)
        return [new]

    return draft.finish(rewrite_sites(program.body, program.block, apply), homes=inference.homes)


def unrolled_loops(body: Block) -> dict[Var, int]:
    """The trips of each loop whose counter is known when registers are named."""
    loops = (stmt for stmt in walk(body) if isinstance(stmt, For) and stmt.kind != "serial")
    return {loop.var: trips for loop in loops if (trips := constant(loop.extent))}


def _in_fragments(stmt: Stmt) -> list[Access]:
    return [access for access in accesses(stmt) if access.buffer.scope == "fragment"]


def _stepped_dims(access: Access, unrolled: Collection[Var]) -> set[int]:
    """The short dimensions that unrolled counters index, which only registers can serve."""
    sides = enumerate(zip(access.region.starts, access.region.buffer.whole().extents, strict=True))
    return {
        dim
        for dim, (index, size) in sides
        if 1 < size <= _MOST_STEPS and not loads_in(index)
        if all(var in unrolled for var in variables_in(index))
    }


def _whole_fragments(loop: Parallel) -> dict[Buffer, list[int]]:
    """Those with an element for each iteration, and the loop's dimension behind each index."""
    dims, found = {var: dim for dim, var in enumerate(loop.vars)}, {}
    for access in _in_fragments(loop):
        order = [dims.get(index, -1) for index in access.region.starts]
        if sorted(order) == list(dims.values()) and access.buffer.size == prod(loop.extents):
            found[access.buffer] = order
    return found


def reduced(layout: Layout, dim: int) -> Layout:
    """The layout of what is left when a dimension is reduced."""
    return layout.select([d for d in range(len(layout.dims)) if d != dim] or [None])


def _completed(layout: Layout, threads: Threads, owner: Buffer | Stmt) -> Layout:
    """An author's layout, repeated in the lanes and warps that it leaves out."""
    lanes, warps = layout.extent(LANE), layout.extent(WARP)
    extra = [(32 // lanes, lanes, LANE), (threads.warps // warps, warps, WARP)]
    result = Layout(layout.dims, [*layout.replicas, *extra], shape=layout.shape).compact()
    if not covers_threads(result, threads.warps):
        raise CompileError(
            f"the layout {layout} does not fit {threads}\n"
            "Number lanes and warps from 0 without gaps, in counts that divide the block's.",
            owner.span,
        )
    return result


class _Inference:
    def __init__(self, draft: Draft, body: Block) -> None:
        self._draft, self._unrolled = draft, unrolled_loops(body)
        self._sites = sorted(sites(body, draft.block), key=lambda site: -site.depth)
        self.homes: dict[Buffer, Home] = {}
        self.decided: dict[Stmt, Home] = {}
        self._users: dict[Buffer, list[int]] = defaultdict(list)
        self._queue: list[int] = []
        #: The dimensions of each fragment whose index is the same in a loop's every iteration.
        self._stepped: dict[Buffer, set[int]] = defaultdict(set)
        for loop in find(body, Parallel):
            for access in _in_fragments(loop):
                self._stepped[access.region.buffer] |= _stepped_dims(access, self._unrolled)
        for number, site in enumerate(self._sites):
            if isinstance(site.stmt, Parallel | Reduce):
                for buffer in touched(site.stmt):
                    self._users[buffer].append(number)

    def _settle(self, buffer: Buffer, home: Home, cause: str, stmt: Stmt | Buffer) -> None:
        if buffer not in self.homes:
            self.homes[buffer] = home
            self._draft.note("layout", f"{buffer.name} {home.layout}, {cause}", stmt.span)
            for number in self._users[buffer]:
                heapq.heappush(self._queue, number)

    def run(self) -> None:
        for site in self._sites:
            for buffer in (
                touched(site.stmt) if isinstance(site.stmt, Parallel | Reduce | Mma) else ()
            ):
                if buffer.scope == "fragment" and (given := self._draft.layouts.pop(buffer, None)):
                    home = Home(_completed(given, site.threads, buffer), site.threads)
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
        stmt, threads = site.stmt, site.threads
        if isinstance(stmt, Mma):
            for operand, place in zip(mma_operands(stmt), placements_of(stmt.plan), strict=True):
                buffer = operand.region.buffer
                if buffer.scope == "fragment" and not isinstance(place, InShared):
                    layout = operand.in_buffer_order(place.layout)
                    if not isinstance(place, InRegisters):
                        layout = register_layout(layout, buffer.dtype, threads.warps)
                    self._settle(buffer, Home(layout, threads), f"for {stmt.by.name}", stmt)
        elif isinstance(stmt, Transfer):
            home = Home(transfer_layout(self._draft, stmt, threads), threads)
            self._settle(stmt.fragment, home, "for tensor memory", stmt)
        elif isinstance(stmt, Parallel) and stmt.layout:
            self._decide(stmt, Home(_completed(stmt.layout, threads, stmt), threads), gaps=True)

    def _follow(self, site: Site) -> None:
        stmt = site.stmt
        if stmt in self.decided:
            return
        if isinstance(stmt, Reduce):
            home = self.homes.get(stmt.src.buffer)
            if home and site.threads.covers(home.threads):
                self._decide_reduction(stmt, home)
            return
        assert isinstance(stmt, Parallel)
        housed = [(a, self.homes[a.buffer]) for a in _in_fragments(stmt) if a.buffer in self.homes]
        guesses = dict.fromkeys(
            Home(layout, home.threads)
            for access, home in housed
            if site.threads.covers(home.threads)
            and (layout := pull(stmt, access.region.starts, home.layout))
        )

        def kept_in_place(guess: Home) -> int:
            """Elements that need no conversion, counting those written twice."""
            return sum(
                access.buffer.size * (1 + access.writes)
                for access, home in housed
                if home.threads == guess.threads
                and is_local(stmt, guess.layout, access, home.layout, self._unrolled)
            )

        scores = {guess: kept_in_place(guess) for guess in guesses}
        if any(scores.values()):
            self._decide(stmt, max(scores, key=scores.__getitem__), gaps=False)

    def _default(self, site: Site) -> None:
        stmt, threads = site.stmt, site.threads
        if isinstance(stmt, Reduce):
            src = stmt.src
            bits = packed_bits(src.buffer.dtype)
            home = Home(spread(src.extents, threads.warps, len(src.extents) - 1, 4, bits), threads)
            self._settle(src.buffer, home, "by default", stmt)
            self._decide_reduction(stmt, home)
        else:
            assert isinstance(stmt, Parallel)
            facts, by_hand = self._draft.facts, not self._draft.options.barriers
            layout = in_turns(stmt, threads.warps, facts) if by_hand else None
            linked = list(self._linked(stmt))
            layout = layout or self._with_steps_in_registers(stmt, linked, threads)
            layout = layout or coalesced(stmt, threads.warps, facts, linked)
            self._decide(stmt, Home(layout, threads), gaps=True)

    def _with_steps_in_registers(
        self, loop: Parallel, linked: list[Link], threads: Threads
    ) -> Layout | None:
        """If a serial loop walks down a fragment's few rows, each thread holds whole columns."""
        stepped = {
            dims[order[dim]]
            for each, dims in [(loop, range(len(loop.vars))), *linked]
            for buffer, order in _whole_fragments(each).items()
            for dim in self._stepped[buffer]
        }
        counts = [extent if dim in stepped else 1 for dim, extent in enumerate(loop.extents)]
        rest = tuple(extent // count for extent, count in zip(loop.extents, counts, strict=True))
        if not 1 < prod(counts) <= _MOST_STEPS or prod(rest) < threads.count:
            return None
        one_step = coalesced(replace(loop, extents=rest), threads.warps, self._draft.facts)
        return one_step.tile(REG, counts)

    def _linked(self, first: Parallel) -> Iterator[Link]:
        """The loops that fragments join to this one, element for element."""
        links: dict[Stmt, Link] = {first: (first, range(len(first.vars)))}
        pending, seen = list(links.values()), set[Buffer]()
        while pending and len(first.vars) > 1:
            loop, dims = pending.pop()
            for buffer, order in _whole_fragments(loop).items():
                users = (self._sites[n].stmt for n in self._users[buffer] if buffer not in seen)
                for other in [s for s in users if isinstance(s, Parallel) and s not in links]:
                    if own := _whole_fragments(other).get(buffer):
                        links[other] = other, [dims[order[own.index(d)]] for d in sorted(own)]
                        pending.append(links[other])
                        yield links[other]
                seen.add(buffer)

    def _decide_reduction(self, stmt: Reduce, home: Home) -> None:
        self.decided[stmt] = home
        result = Home(reduced(home.layout, stmt.dim), home.threads)
        self._settle(stmt.dst.buffer, result, f"from {stmt.src.buffer.name}", stmt)

    def _decide(self, loop: Parallel, home: Home, *, gaps: bool) -> None:
        self.decided[loop] = home
        for access in _in_fragments(loop):
            buffer, indices = access.buffer, access.region.starts
            if buffer in self.homes or access.atomic:
                continue
            has_gaps = gaps or bool(_stepped_dims(access, self._unrolled))
            layout = push(loop, home.layout, indices, buffer.whole().extents, gaps=has_gaps)
            if layout and is_local(loop, home.layout, access, layout, self._unrolled):
                self._settle(buffer, Home(layout, home.threads), "from this loop", loop)
