"""Decides who loads each shared tile, and how many versions ahead.

A load can run ahead when it replaces a whole tile that is used only by the statements after it in
its block, and when its operands can be computed early. That is a property of one load, so it holds
under conditions, in nested loops, and whatever else the loop does.
"""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property

from tilegen.hardware.targets import Threads
from tilegen.ir.effects import access_counts, accesses, reads, replaces, touched, writes
from tilegen.ir.nodes import Block, Buffer, Copy, For, Parallel, Stmt, While
from tilegen.ir.walk import blocks, contains, find, walk
from tilegen.passes.analysis.occupancy import loader_for, may_add_role, why_no_role
from tilegen.passes.analysis.sites import threads_inside
from tilegen.passes.analysis.statements import (
    end_of_signals,
    is_load,
    is_opaque,
    jumps_out,
    orders_memory,
    signals,
)
from tilegen.passes.analysis.taint import Taint, hidden_from_producers, is_consumers_own
from tilegen.passes.nodes import BulkCopy, Mma, ThreadGroup
from tilegen.passes.plans import Loader, PlannedLoad
from tilegen.passes.program import SLOW, Draft, Technique, TileProgram
from tilegen.passes.schedule.fetches import Fetch, divides_much, needs_registers, plan_fetch

_HIDDEN = "the block computes its address or its values"


def plan_loads(program: TileProgram) -> TileProgram:
    """Give a role, a depth and an instruction to each load that can run ahead.

    Needs `lay_out_shared`, since TMA can only fill some layouts.
    Guarantees that `loads` lists them, for `schedule_loops` and `pipeline_loads` to move, and
    that a note says why any other load of a pipelined loop stays. No statement changes.

        for k < 8 stages=3        load a: producer role, 3 stages, by TMA       (sm_90a)
          copy A[...] -> a    =>  load a: producer role, 3 stages, by cp.async  (unaligned rows)
                                  load a: consumer role, 3 stages, by cp.async  (sm_80)
    """
    draft, body = Draft.of(program), program.body
    scheduler = _Scheduler(draft, body)
    places = list(_places(body, draft.block, None, nested=False))
    loads = [scheduler.schedule(place, roles=scheduler.may_add_role) for place in places]
    if not any(load and load.role == "producer" and load.loop for load in loads):
        loads = [scheduler.schedule(place, roles=False) for place in places]
    no_role = why_no_role(draft, body) if places else ""
    for place, load in zip(places, loads, strict=True):
        stmt = place.block.statements[place.position]
        if load:
            draft.note("schedule", str(load), stmt.span)
            draft.conditions.extend(copy.plan.condition for copy in find(load.steps, BulkCopy))
        for technique, reason in scheduler.reasons[stmt].items():
            draft.note(SLOW, reason, stmt.span)
            draft.decline(technique, reason, stmt.span)
        if not (load and load.role == "producer"):
            draft.decline("producer", no_role or "the load cannot run ahead", stmt.span)
    loader, planned = _with_loader(draft, [load for load in loads if load])
    return draft.finish(body, loads=planned, loader=loader)


def _with_loader(draft: Draft, loads: list[PlannedLoad]) -> tuple[Loader | None, list[PlannedLoad]]:
    """If the load role's threads copy, how many they are, and the loads laid out for them."""
    copied = [load for load in loads if load.role == "producer" and not load.is_bulk]
    if not copied:
        return None, loads
    is_busy = any(needs_registers(draft, x.steps) or divides_much(x.steps) for x in copied)
    loader = loader_for(draft, is_busy=is_busy)
    steps = {c: plan_fetch(draft, c.stmt, loader.warps, tma=True).steps for c in copied}
    return loader, [replace(load, steps=steps.get(load, load.steps)) for load in loads]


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
    threads: Threads
    #: The innermost pipelined loop around it, and whether any other loop lies between.
    loop: For | None
    nested: bool


def _places(block: Block, threads: Threads, loop: For | None, *, nested: bool) -> Iterator[_Place]:
    indexed = _Block(block)
    for position, stmt in enumerate(block):
        if is_load(stmt):
            yield _Place(indexed, position, threads, loop, nested)
        elif isinstance(stmt, For) and stmt.stages:
            yield from _places(stmt.body, threads, stmt, nested=False)
        elif not isinstance(stmt, Parallel):
            inner = threads_inside(stmt, threads)
            deeper = nested or isinstance(stmt, For | While | ThreadGroup)
            for body in blocks(stmt):
                yield from _places(body, inner, loop, nested=deeper)


def _about(loop: For) -> tuple[bool, bool, set[Buffer], Taint]:
    """Whether a loop can end early, whether it waits for others, and what it changes."""
    waits = any(signals(s) or orders_memory(s) or is_opaque(s) for s in walk(loop.body))
    written = writes(loop)
    return jumps_out(loop.body), waits, written, Taint(loop.body, [], written, is_consumers_own)


class _Scheduler:
    def __init__(self, draft: Draft, body: Block) -> None:
        self._draft = draft
        self._uses = access_counts(*body)
        self.reasons: dict[Stmt, dict[Technique, str]] = {}
        self._about = cache(_about)
        #: The loops for which the author has said which thread moves each element.
        self._laid_out = {loop.span for loop in find(draft.source.body, Parallel) if loop.layout}
        self._use_tma = draft.target.has_tma and draft.options.tma
        self.may_add_role = may_add_role(draft, body)
        self._hidden = hidden_from_producers(draft, body) if self.may_add_role else None

    def schedule(self, place: _Place, *, roles: bool) -> PlannedLoad | None:
        stmt, loop = place.block.statements[place.position], place.loop
        (tile,) = writes(stmt)
        reasons = self.reasons[stmt] = {}
        depth = loop.stages if loop else 1
        depth = min(depth, self._draft.options.most_stages or depth)
        if not (obstacle := self._why_not_versioned(place, tile)):
            users = [place.block.statements[n] for n in place.block.users[tile][1:]]
            fetch = self._fetch(stmt, place, reasons if loop else {})
            load = PlannedLoad(
                stmt, tile, "producer", depth, fetch.steps, users[0], users[-1], loop, place.threads
            )
            is_hidden = not self._hidden or any(map(self._hidden.reaches, walk([stmt])))
            suits = load.is_bulk or self._suits_a_loader(stmt, loop)
            if roles and suits and not is_hidden:
                return load
            if roles and suits and loop:
                reasons["producer"] = f"{tile.name} has no producer role: {_HIDDEN}"
            if loop and depth > 1 and not (obstacle := self._why_not_early(stmt, loop, place)):
                if not load.is_bulk and contains(load.steps, BulkCopy):
                    steps = plan_fetch(self._draft, stmt, place.threads.warps, tma=False).steps
                    load = replace(load, steps=steps)
                return replace(load, role="consumer")
        if depth > 1:
            reasons["pipelining"] = f"the load of {tile.name} is not pipelined: {obstacle}"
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
        if waits and reads(stmt) & self._draft.written:
            return "the loop may wait for others to write what it reads"
        return ""

    def _suits_a_loader(self, stmt: Stmt, loop: For | None) -> bool:
        """Warps that multiply leave copying to others, on the cards that are built for roles."""
        target, multiplies = self._draft.target, bool(loop and contains(loop.body, Mma))
        is_free = self._draft.written.isdisjoint(reads(stmt)) and stmt.span not in self._laid_out
        return is_free and multiplies and (target.has_wgmma or target.has_tcgen05)

    def _fetch(self, stmt: Stmt, place: _Place, reasons: dict[Technique, str]) -> Fetch:
        draft, (tile,) = self._draft, writes(stmt)
        written = sorted(tensor.name for tensor in draft.written & reads(stmt))
        may = isinstance(stmt, Copy) or bool(place.loop and stmt.span not in self._laid_out)
        tma = self._use_tma and may and not written
        fetch = plan_fetch(draft, stmt, place.threads.warps, tma=tma)
        why = f"the kernel also writes {written[0]}" if written else fetch.obstacle
        if why and self._use_tma and isinstance(stmt, Copy) and stmt.allow_tma:
            reasons["producer"] = f"no TMA for {tile.name}: {why}"
        elif why and self._use_tma and place.loop:
            draft.note("schedule", f"no TMA for {tile.name}: {why}", stmt.span)
        if written or stmt.span in self._laid_out:
            draft.decline("producer", why if written else "", stmt.span)
        return fetch
