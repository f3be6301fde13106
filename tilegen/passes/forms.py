"""Points each statement at the form of each fragment that it can use.

A form is a buffer that can hold a fragment's value: registers in one layout, a shared tile, or
tensor memory. Shared memory serves whatever no register layout does. `convert` then keeps the
forms up to date.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from math import prod

from tilegen.emitters.mma.protocol import InRegisters, InShared
from tilegen.emitters.thread.shuffles import combine, working_dtype
from tilegen.hardware.targets import Threads
from tilegen.ir.effects import Access, accesses, own_accesses, reads, writes
from tilegen.ir.expr import cast, const, variable
from tilegen.ir.nodes import Block, Buffer, Intrinsic, Parallel, Reduce, Scope, Stmt, Store
from tilegen.ir.walk import map_blocks, swap_buffers, walk
from tilegen.layout.algebra import replica_count
from tilegen.layout.core import LANE, REG, WARP, Layout
from tilegen.passes.coalescing import spread
from tilegen.passes.fitting import is_local, push
from tilegen.passes.infer import Home, mma_operands, reduced, transfer_layout, unrolled_loops
from tilegen.passes.nodes import Fold, Mma, Team, Transfer, is_thread_level
from tilegen.passes.staging import placements_of
from tilegen.passes.unit import Unit

#: A loop that needs more of a fragment's elements than this in each thread reads shared memory.
_MOST_COPIED_REGISTERS = 128


class Forms:
    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._known: dict[tuple[Buffer, Scope, Layout | None, Threads | None], Buffer] = {}
        #: The fragment whose value a form holds, and the threads whose registers it is in.
        self.origin: dict[Buffer, Buffer] = {}
        self.team: dict[Buffer, Threads] = {}

    def get(
        self,
        buffer: Buffer,
        scope: Scope,
        layout: Layout | None = None,
        team: Threads | None = None,
    ) -> Buffer:
        key = buffer, scope, layout, team
        if key not in self._known:
            form = self._known[key] = self._unit.like(buffer, scope=scope)
            self.origin[form] = buffer
            if layout:
                self._unit.layouts[form] = layout
            if team:
                self.team[form] = team
        return self._known[key]

    def in_registers(self, buffer: Buffer, layout: Layout, team: Threads) -> Buffer:
        return self.get(buffer, "fragment", layout, team)


def assign_forms(unit: Unit, body: Block, homes: dict[Buffer, Home]) -> tuple[Block, Forms]:
    assigner = _Assigner(unit, body, homes)
    return assigner.block(body, unit.block), assigner.forms


def _runs_once(loop: Parallel) -> bool:
    """Whether replicas of an iteration would disagree, or disturb each other."""
    memory = {buffer for buffer in writes(loop) if buffer.scope in ("shared", "global")}
    calls = any(isinstance(s, Intrinsic) and s.name in ("extern", "ptx") for s in walk(loop.body))
    return calls or not memory.isdisjoint(reads(loop))


class _Assigner:
    def __init__(self, unit: Unit, body: Block, homes: dict[Buffer, Home]) -> None:
        self._unit, self._homes, self._unrolled = unit, homes, unrolled_loops(body)
        self.forms = Forms(unit)

    def block(self, block: Block, team: Threads) -> Block:
        return tuple(new for stmt in block for new in self._statement(stmt, team))

    def _statement(self, stmt: Stmt, team: Threads) -> Iterator[Stmt]:
        if isinstance(stmt, Parallel):
            yield self._loop(stmt, team)
        elif isinstance(stmt, Mma):
            yield self._mma(stmt, team)
        elif isinstance(stmt, Reduce):
            yield from self._reduce(stmt, team)
        elif isinstance(stmt, Transfer):
            layout = transfer_layout(self._unit, stmt, team)
            yield replace(stmt, fragment=self.forms.in_registers(stmt.fragment, layout, team))
        elif is_thread_level(stmt):
            yield swap_buffers(stmt, self._for_each_thread(stmt, accesses(stmt), team))
        else:
            inner = stmt.threads if isinstance(stmt, Team) else team
            stmt = swap_buffers(
                stmt, self._for_each_thread(stmt, own_accesses(stmt), team), deep=False
            )
            yield map_blocks(stmt, lambda block: self.block(block, inner))

    def _for_each_thread(
        self, stmt: Stmt, used: list[Access], team: Threads
    ) -> dict[Buffer, Buffer]:
        """Outside a parallel loop, every thread must hold an element for registers to serve."""
        everyone = Parallel((), (), (), spread((), team.warps, 0, 1, 32))
        forms = self._choose(everyone, used, team)
        for access in used:
            if access.buffer in forms and (access.writes or team.count == 1):
                forms[access.buffer] = self.forms.get(access.buffer, "shared")
        return forms

    def _loop(self, loop: Parallel, team: Threads) -> Stmt:
        assert loop.layout
        forms = self._choose(loop, accesses(loop), team)
        result = swap_buffers(loop, forms)
        if replica_count(loop.layout) > 1 and _runs_once(result):
            forms |= {b: self.forms.get(b, "shared") for b in forms if b in writes(loop)}
            result = swap_buffers(loop, forms)
        return result

    def _choose(self, loop: Parallel, used: list[Access], team: Threads) -> dict[Buffer, Buffer]:
        by_buffer: dict[Buffer, list[Access]] = defaultdict(list)
        for access in used:
            if access.buffer.scope == "fragment":
                by_buffer[access.buffer].append(access)
        return {buffer: self._form(loop, buffer, own, team) for buffer, own in by_buffer.items()}

    def _form(self, loop: Parallel, buffer: Buffer, used: list[Access], team: Threads) -> Buffer:
        threads = loop.layout
        assert threads

        def candidates() -> Iterator[Layout | None]:
            if (home := self._homes.get(buffer)) and home.team == team:
                yield home.layout
            guess = push(loop, threads, used[0].region.starts, buffer.whole().extents, gaps=True)
            most = max(_MOST_COPIED_REGISTERS, threads.extent(REG))
            yield guess if guess and guess.extent(REG) <= most else None

        addressed = any(a.atomic or (a.reads and a.writes) for a in used)
        for layout in () if addressed else filter(None, candidates()):
            if all(
                is_local(loop, threads, a.region.starts, layout, self._unrolled, writes=a.writes)
                for a in used
            ):
                return self.forms.in_registers(buffer, layout, team)
        return self.forms.get(buffer, "shared")

    def _mma(self, mma: Mma, team: Threads) -> Stmt:
        regions = []
        for operand, place in zip(mma_operands(mma), placements_of(mma.plan), strict=True):
            buffer = operand.region.buffer
            if buffer.scope == "fragment" and not isinstance(place, InShared):
                layout = operand.in_buffer_order(place.layout)
                if isinstance(place, InRegisters):
                    buffer = self.forms.in_registers(buffer, layout, team)
                else:
                    buffer = self.forms.get(buffer, "tmem", layout)
            regions.append(replace(operand.region, buffer=buffer))
        a, b, c, *rest = regions
        scales = mma.scales and replace(mma.scales, a=rest[0], b=rest[1])
        placed = replace(mma, a=a, b=b, c=c, scales=scales)
        loaded = [x for x in own_accesses(placed) if x.buffer not in self.forms.origin]
        return swap_buffers(placed, self._for_each_thread(placed, loaded, team))

    def _reduce(self, stmt: Reduce, team: Threads) -> Iterator[Stmt]:
        """Each warp folds its share; the shares meet in a loop that reads them all."""
        src, dst, home = stmt.src.buffer, stmt.dst.buffer, self._homes[stmt.src.buffer]
        extents = stmt.src.extents
        layout = (
            home.layout
            if home.team == team
            else spread(extents, team.warps, len(extents) - 1, 4, 32)
        )
        kept, digits = reduced(layout, stmt.dim), layout.dims[stmt.dim]
        across = [digit for digit in digits if digit.axis == WARP]
        warps = prod(digit.extent for digit in across)

        def fold(into: Buffer, where: Layout) -> Fold:
            source, result = (
                self.forms.in_registers(*x, team) for x in ((src, layout), (into, where))
            )
            return Fold(
                source,
                result,
                stmt.dim,
                stmt.kind,
                stmt.absolute,
                stmt.propagate_nan,
                span=stmt.span,
            )

        if warps == 1 and stmt.clear:
            yield fold(dst, kept)
            return
        shape, dtype = (*kept.shape, warps), working_dtype(dst.dtype)
        partial = self._unit.like(dst, name=f"{dst.name}_partial", shape=shape, dtype=dtype)
        lanes = [digit for digit in digits if digit.axis == LANE]
        where = Layout([*kept.dims, across], [*layout.replicas, *lanes], shape=shape)
        yield fold(partial, where)
        steps = tuple(variable("i") for _ in kept.shape)
        parts = [partial.load([*steps, const(warp)]) for warp in range(warps)]
        parts = parts if stmt.clear else [cast(dst.load(steps), dtype), *parts]
        total = reduce(
            lambda a, b: combine(stmt.kind, a, b, propagate_nan=stmt.propagate_nan), parts
        )
        store = Store(dst, steps, cast(total, dst.dtype), span=stmt.span)
        loop = Parallel(steps, kept.shape, (store,), kept, span=stmt.span)
        if warps > 1:
            loop = swap_buffers(loop, {partial: self.forms.get(partial, "shared")})
        yield self._loop(loop, team)
