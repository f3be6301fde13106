"""Decides who loads each shared tile, and how far ahead. The result is data; `rings` applies it.

A load can run ahead when it replaces a whole tile that is used only by the statements after it in
its block, and when its operands can be computed early. That is a property of one load, so it holds
under conditions, in nested loops, and whatever else the loop does.
"""

from __future__ import annotations

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Literal

from tilegen.emitters.copy.tma import TmaPlan, plan_tma
from tilegen.hardware.targets import Threads
from tilegen.ir.effects import accesses, reads, replaces, touched, writes
from tilegen.ir.expr import constant
from tilegen.ir.nodes import Block, Buffer, Copy, For, Intrinsic, Parallel, Region, Stmt, While
from tilegen.ir.walk import blocks, contains, walk
from tilegen.layout.core import Layout
from tilegen.passes.lifetimes import end_of_signals
from tilegen.passes.nodes import Team, is_opaque, jumps_out, orders_memory, signals
from tilegen.passes.roles import may_add_role
from tilegen.passes.taint import Taint, has_own_result
from tilegen.passes.unit import SLOW, Unit


@dataclass(frozen=True, eq=False)
class Load:
    """One entry of the schedule: a statement that fills `tile` up to `depth` versions ahead."""

    stmt: Stmt
    tile: Buffer
    #: "producer": a thread that the compiler adds. "consumer": the tile's own readers.
    role: Literal["producer", "consumer"]
    depth: int
    #: None for cp.async.
    tma: TmaPlan | None
    #: The first and the last statement of the same block that use the tile.
    first_use: Stmt
    last_use: Stmt
    #: The pipelined loop whose trips a consumer's load runs ahead of.
    loop: For | None
    team: Threads

    def __str__(self) -> str:
        return (
            f"{self.tile.name}: {self.role} role, {self.depth} stages, {self.tma or 'by cp.async'}"
        )


class _Block:
    """A block, indexed so that each of many loads in it finds what follows it at once."""

    def __init__(self, statements: Block) -> None:
        self.statements = statements

    @cached_property
    def users(self) -> dict[Buffer, list[int]]:
        found = defaultdict(list)
        for position, stmt in enumerate(self.statements):
            for buffer in touched(stmt):
                found[buffer].append(position)
        return found

    @cached_property
    def jumps(self) -> list[int]:
        return [position for position, stmt in enumerate(self.statements) if jumps_out((stmt,))]

    @cached_property
    def end_of_signals(self) -> int:
        return end_of_signals(self.statements)


@dataclass(frozen=True)
class _Place:
    block: _Block
    position: int
    team: Threads
    #: The innermost pipelined loop around it, and whether any other loop lies between.
    loop: For | None
    nested: bool


def schedule_loads(unit: Unit, body: Block) -> list[Load]:
    scheduler = _Scheduler(unit, body)
    places = list(_places(body, unit.block, None, nested=False))
    loads = [scheduler.schedule(place, roles=scheduler.may_add_role) for place in places]
    if not any(load and load.role == "producer" and load.loop for load in loads):
        loads = [scheduler.schedule(place, roles=False) for place in places]
    for loop in (stmt for stmt in walk(body) if isinstance(stmt, For) and stmt.order):
        unit.note("schedule", "`stage` sets the depth, and the compiler the order", loop.span)
    for place, load in zip(places, loads, strict=True):
        stmt = place.block.statements[place.position]
        if load:
            unit.note("schedule", str(load), stmt.span)
            unit.conditions += [load.tma.condition] if load.tma else []
        for reason in scheduler.reasons[stmt]:
            unit.note(SLOW, reason, stmt.span)
    return [load for load in loads if load]


def is_load(stmt: Stmt) -> bool:
    if isinstance(stmt, Copy):
        return stmt.dst.buffer.scope == "shared" and not stmt.asynchronous and not stmt.add
    if not isinstance(stmt, Parallel) or contains(stmt.body, Intrinsic):
        return False
    scopes = [buffer.scope for buffer in writes(stmt)]
    return scopes == ["shared"] and any(buffer.scope == "global" for buffer in reads(stmt))


def _places(block: Block, team: Threads, loop: For | None, *, nested: bool) -> Iterator[_Place]:
    indexed = _Block(block)
    for position, stmt in enumerate(block):
        if is_load(stmt):
            yield _Place(indexed, position, team, loop, nested)
        elif isinstance(stmt, For) and stages_of(stmt):
            yield from _places(stmt.body, team, stmt, nested=False)
        elif not isinstance(stmt, Parallel):
            inner = stmt.threads if isinstance(stmt, Team) else team
            deeper = nested or isinstance(stmt, For | While | Team)
            for body in blocks(stmt):
                yield from _places(body, inner, loop, nested=deeper)


def stages_of(loop: For) -> int:
    return max(loop.stage) + 1 if loop.stage else loop.stages


def tma_plan(unit: Unit, tensor: Region, tile: Region) -> TmaPlan | str:
    """The plan for a copy, if this variant of the kernel may rely on its condition."""
    layout = unit.layouts.get(tile.buffer) or Layout.dense(tile.buffer.whole().extents)
    plan = plan_tma(tensor, tile, layout, unit.facts)
    if isinstance(plan, TmaPlan) and constant(plan.condition) != 1 and not unit.speculative:
        return f"{tensor.buffer.name} may have a size past 2^31"
    return plan


def _is_consumers_own(stmt: Stmt) -> bool:
    return has_own_result(stmt) or (isinstance(stmt, Team | Parallel) and not is_load(stmt))


def hidden_from_producers(unit: Unit, body: Block) -> Taint:
    """An added role sees sizes, block numbers and tensors that never change, and nothing else."""
    tiles = {buffer for buffer in touched(*body) if buffer.scope not in ("global", "local")}
    return Taint(body, [unit.kernel.thread], tiles | unit.written, _is_consumers_own)


def _about(loop: For) -> tuple[bool, bool, set[Buffer], Taint]:
    """Whether a loop can end early, whether it waits for others, and what it changes."""
    waits = any(signals(s) or orders_memory(s) or is_opaque(s) for s in walk(loop.body))
    written = writes(loop)
    return jumps_out(loop.body), waits, written, Taint(loop.body, [], written, _is_consumers_own)


class _Scheduler:
    def __init__(self, unit: Unit, body: Block) -> None:
        self._unit = unit
        self._uses = Counter(access.buffer for access in accesses(*body))
        self.reasons: dict[Stmt, list[str]] = {}
        self._about = cache(_about)
        self._use_tma = unit.target.has_tma and unit.options.tma
        self.may_add_role = may_add_role(unit, body)
        self._hidden = hidden_from_producers(unit, body) if self.may_add_role else None

    def schedule(self, place: _Place, *, roles: bool) -> Load | None:
        stmt, loop = place.block.statements[place.position], place.loop
        (tile,) = writes(stmt)
        reasons = self.reasons[stmt] = []
        depth = stages_of(loop) if loop else 1
        depth = min(depth, self._unit.options.most_stages or depth)
        if not (obstacle := self._why_not_versioned(place, tile)):
            users = [place.block.statements[n] for n in place.block.users[tile][1:]]
            tma = self._tma(stmt, reasons if loop else [])
            load = Load(stmt, tile, "producer", depth, tma, users[0], users[-1], loop, place.team)
            if roles and tma and self._hidden and not self._hidden.reaches(stmt):
                return load
            if loop and depth > 1 and not (obstacle := self._why_not_early(stmt, loop, place)):
                if roles and tma:
                    reasons.append(
                        f"{tile.name} has no producer role: the block computes its address"
                    )
                return replace(load, role="consumer")
        if depth > 1:
            reasons.append(f"the load of {tile.name} is not pipelined: {obstacle}")
        return None

    def _why_not_versioned(self, place: _Place, tile: Buffer) -> str:
        block, position = place.block, place.position
        if tile not in replaces(block.statements[position]):
            return "it fills only a part of the tile"
        users = block.users[tile]
        if (
            users[0] != position
            or len(users) == 1
            or sum(a.buffer is tile for n in users for a in accesses(block.statements[n]))
            != self._uses[tile]
        ):
            return "the tile is used outside the block that loads it, or on a later trip"
        jumps = bisect(block.jumps, position) < bisect(block.jumps, users[-1])
        if jumps or block.end_of_signals > position + 1:
            return "a break, a continue or a hand-written signal comes after it"
        return ""

    def _why_not_early(self, stmt: Stmt, loop: For, place: _Place) -> str:
        """Why the tile's own readers cannot issue the load some trips ahead."""
        jumps, waits, written, changing = self._about(loop)
        if place.nested or jumps:
            return "it is inside another loop or thread range, or the loop can end early"
        if reads(stmt) & written or any(map(changing.reaches, walk([stmt]))):
            return "what it reads depends on what the loop computes"
        if waits and reads(stmt) & self._unit.written:
            return "the loop may wait for others to write what it reads"
        return ""

    def _tma(self, stmt: Stmt, reasons: list[str]) -> TmaPlan | None:
        if not self._use_tma or not isinstance(stmt, Copy) or not stmt.allow_tma:
            return None
        plan = tma_plan(self._unit, stmt.src, stmt.dst)
        if not self._unit.written.isdisjoint(reads(stmt)):
            plan = f"the kernel also writes {stmt.src.buffer.name}"
        if isinstance(plan, str):
            reasons.append(f"no TMA for {stmt.dst.buffer.name}: {plan}")
            return None
        return plan
