"""Hazard analysis: what each statement does to memory that threads share, and what conflicts.

A `Touch` sums up one access. Two conflict if one writes, their memory overlaps, and nothing else
orders them: not one thread owning each element, an earlier barrier, or the author's own signals.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import reduce
from itertools import chain
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tilegen.hardware.targets import Threads
from tilegen.ir.effects import (
    Access,
    accesses,
    operands,
    own_accesses,
    read,
    touched,
    write,
    writes,
)
from tilegen.ir.evaluate import NotStaticError, evaluate
from tilegen.ir.expr import constant, loads_in, same, separate, variables_in
from tilegen.ir.nodes import Block, Buffer, If, Intrinsic, Parallel, Region, Stmt
from tilegen.ir.printer import show
from tilegen.ir.walk import blocks, contains, walk
from tilegen.passes.analysis.boxes import Box, are_apart, box_of
from tilegen.passes.analysis.sites import sites, threads_inside
from tilegen.passes.analysis.statements import (
    has_signals,
    is_intrinsic,
    is_warps_store,
    orders_memory,
    signals,
    tiles_of_warps,
)
from tilegen.passes.memory.tmem_fences import transfer_owner
from tilegen.passes.nodes import (
    AsyncLoop,
    BulkCopy,
    Mma,
    MmaWait,
    Producer,
    RingStep,
    RoleBarrier,
    ThreadGroup,
    Transfer,
)
from tilegen.passes.plans import Arena
from tilegen.passes.program import TileProgram

#: By threads, plainly or atomically; by wgmma or tcgen05; or by TMA, which may still be going on.
Kind = Literal["plain", "atomic", "tensor", "bulk"]


class Touch(NamedTuple):
    buffer: Buffer
    box: Box
    writes: bool
    kind: Kind
    threads: Threads
    #: Equal for accesses in which each element belongs to one thread, the same in both.
    owner: str = ""
    #: The threads that a barrier has since told of it.
    seen_by: Threads | None = None


#: By buffer. Only a few of each sort are told apart, so that long programs cost no more for each.
Touches: TypeAlias = dict[Buffer, tuple[Touch, ...]]
_MOST_ALIKE = 8
#: Tiles are looked up by the lines of memory, of this many bytes or columns, that they lie in.
_LINE = 1024


def merged(touches: Touches, more: Iterable[Touch]) -> Touches:
    """`touches` itself, if it already says all that `more` does."""
    result = touches
    for new in more:
        known = result.get(new.buffer, ())
        alike = [old for old in known if _sort(old) == _sort(new)]
        if any(_hull(old, new) == old for old in alike):
            continue
        if len(alike) >= _MOST_ALIKE:
            known, new = tuple(old for old in known if old not in alike), reduce(_hull, alike, new)
        result = dict(result) if result is touches else result
        result[new.buffer] = (*known, new)
    return result


def flattened(touches: Touches) -> Iterator[Touch]:
    return chain.from_iterable(touches.values())


def _sort(touch: Touch) -> tuple[object, ...]:
    return touch.writes, touch.kind, touch.threads, touch.seen_by


def _hull(a: Touch, b: Touch) -> Touch:
    """A touch that conflicts with whatever either does."""
    sides = zip(a.box, b.box, strict=False)
    box = tuple((min(x[0], y[0]), max(x[1], y[1])) for x, y in sides)
    return a._replace(box=box, owner=a.owner if a.owner == b.owner else "")


def is_asynchronous(stmt: Stmt) -> bool:
    """Whether the statement's operands are accessed through the asynchronous proxy."""
    if isinstance(stmt, Intrinsic):
        return stmt.name in ("tcgen05_copy_scales", "clc_try_cancel", "bulk")
    if isinstance(stmt, Mma):
        return stmt.plan.completion != "none"
    return isinstance(stmt, BulkCopy | MmaWait)


def _accesses(stmt: Stmt) -> list[Access]:
    """A ring orders its own slots, which leaves their first filling and cp.async's data."""
    if isinstance(stmt, RingStep):
        if stmt.step == "wait" and stmt.ring.released_by_commit:
            # One thread waits. If no MMA follows, the others never learn that the tiles are in.
            return [read(tile.whole()) for tile in stmt.ring.tiles]
        lands = stmt.step == "wait" and not stmt.ring.full
        counts = not stmt.ring.joins_roles and (stmt.step == "acquire" or lands)
        return [write(tile.whole()) for tile in stmt.ring.tiles] if counts else []
    used = accesses(stmt) if isinstance(stmt, Parallel) else own_accesses(stmt)
    if isinstance(stmt, AsyncLoop | BulkCopy) and stmt.ring:
        return [access for access in used if access.buffer not in stmt.ring.tiles]
    return used


class Hazards:
    def __init__(self, program: TileProgram, body: Block, arena: Arena) -> None:
        self._program, self._arena = program, arena
        by_hand = (s for s in sites(body, program.block) if signals(s.stmt))
        self._by_hand = {s.threads for s in by_hand if not isinstance(s.stmt, RoleBarrier)} - {
            program.block
        }
        # A statement may stand in several places.
        numbered = [(stmt, position) for position, stmt in enumerate(walk(body))]
        self._positions = dict(reversed(numbered))
        #: For each tile that the asynchronous proxy uses, the last position at which it still may.
        self._proxied: dict[Buffer, float] = {}
        for stmt, end in _last_chances(body, dict(numbered)):
            for tile in (a.buffer for a in operands(stmt) if a.buffer.scope == "shared"):
                self._proxied[tile] = max(self._proxied.get(tile, 0), end)
        self._position = 0
        self._of_warps = tiles_of_warps(body)
        copies = (s for s in walk(body) if is_intrinsic(s, "cp_async"))
        #: The tiles that the author's cp.async fills, unless the author also signals by hand.
        self._awaited = set() if has_signals(*body) else writes(*copies)
        named = (b for b in touched(*program.source.body) if b.scope != "fragment")
        #: Buffers whose accesses the author has undertaken to order; not the compiler's own tiles.
        self._authors = set() if program.options.barriers else {(b.name, b.span) for b in named}
        #: The tiles in each line of memory, by its scope and number.
        self._lines: dict[tuple[str, int], set[Buffer]] = defaultdict(set)
        for tile in arena.sizes:
            for line in self._lines_of(tile):
                self._lines[line].add(tile)
        self._cache: dict[tuple[Stmt, Threads], Touches] = {}

    def own(self, stmt: Stmt, threads: Threads) -> Iterator[Touch]:
        """Of the statement itself, a parallel loop counting as one statement."""
        is_loop, written = isinstance(stmt, Parallel), self._program.written
        if any(map(orders_memory, walk([stmt]) if is_loop else [stmt])):
            # One thread's acquire or release speaks for the whole block.
            yield from (Touch(tensor, (), True, "atomic", threads) for tensor in written)
        if is_intrinsic(stmt, "cp_async_wait"):  # Each thread's copies land only now.
            yield from (Touch(tile, (), True, "plain", threads) for tile in self._awaited)
        proxied = {access.buffer for access in operands(stmt)} if is_asynchronous(stmt) else set()
        for access in _accesses(stmt):
            kind: Kind = "atomic" if access.atomic else "plain"
            if access.buffer in proxied:
                kind = "bulk" if isinstance(stmt, BulkCopy) else "tensor"
            shared = access.buffer.scope in ("shared", "tmem") or access.buffer in written
            # A tensor that TMA adds to has no other kind of access, and warps' stores never meet.
            alone = access.atomic or (access.writes and is_warps_store(stmt))
            if shared and not (kind == "bulk" and alone):
                # Code that we do not see may walk on from the address that it is given.
                exact = not is_intrinsic(stmt, "extern")
                known = exact and not access.region.buffer.is_reshaped
                box = box_of(access.region, self._program.facts) if known else ()
                owner = self._owner(access.region) if exact and not is_loop else ""
                if type(stmt) is Parallel and access.buffer.scope == "global":
                    # Every replica of an iteration reads, but only one stores.
                    is_shared = access.reads and stmt.layout and stmt.layout.replicas
                    owner = "" if is_shared else self._storer(stmt, access.region, threads)
                if isinstance(stmt, Transfer):
                    owner = transfer_owner(self._program, stmt, threads)
                owner = "a warp" if access.buffer in self._of_warps else owner
                yield Touch(access.buffer, box, access.writes, kind, threads, owner)

    def within(self, stmt: Stmt, threads: Threads) -> Touches:
        """Of the statement and all that it holds."""
        if (stmt, threads) not in self._cache:
            inner = threads_inside(stmt, threads)
            bodies = [] if isinstance(stmt, Parallel | Producer) else blocks(stmt)
            nested = [flattened(self.within(child, inner)) for body in bodies for child in body]
            self._cache[stmt, threads] = merged({}, chain(self.own(stmt, threads), *nested))
        return self._cache[stmt, threads]

    def _lines_of(self, tile: Buffer) -> Iterator[tuple[str, int]]:
        start, size = self._arena.starts[tile], self._arena.sizes[tile]
        return ((tile.scope, n) for n in range(start // _LINE, (start + size - 1) // _LINE + 1))

    def near(self, buffer: Buffer, others: Collection[Buffer]) -> list[Buffer]:
        """Those of `others` that share memory with the buffer."""
        if buffer not in self._arena.sizes:
            return [buffer] if buffer in others else []
        lines = [self._lines[line] for line in self._lines_of(buffer)]
        if sum(map(len, lines)) < len(others):
            others = [tile for tile in set().union(*lines) if tile in others]
        return [other for other in others if self._arena.overlap(buffer, other)]

    def _owner(self, region: Region) -> str:
        """An index that differs in every thread and never changes, with its dimension."""
        kernel, threads = self._program.kernel, np.arange(self._program.block.count)
        for dim, index in enumerate(() if region.buffer.is_reshaped else region.starts):
            used = variables_in(index)
            if (
                kernel.thread not in used
                or used - {kernel.thread, *kernel.blocks}
                or loads_in(index)
            ):
                continue
            parts = separate(index, [kernel.thread])
            with suppress(NotStaticError):
                values = evaluate(parts[0], {kernel.thread: threads}) if parts else 0
                if len(np.unique(values)) == len(threads):
                    return f"{dim} {show(index)}"
        return ""

    def _storer(self, loop: Parallel, region: Region, threads: Threads) -> str:
        """Where a loop's boxes tile a tensor, each element is always stored by the same thread."""
        places = []
        for var, extent in zip(loop.vars, loop.extents, strict=True):
            parts = (separate(index, [var]) for index in region.starts)
            tiled = (
                dim
                for dim, part in enumerate(parts)
                if part and same(part[0], var) and self._program.facts.divides(extent, part[1])
            )
            places.append(next(tiled, None) if extent > 1 else -1)
        is_exact = loop.layout and None not in places and not region.buffer.is_reshaped
        is_exact = is_exact and all(constant(extent) == 1 for extent in region.extents)
        return f"{loop.layout} of {loop.extents} along {places} in {threads}" if is_exact else ""

    def conflict(self, old: Touch, new: Touch) -> bool:
        """Whether `new` needs a barrier after `old`."""
        if not (old.writes or new.writes) or not self._arena.overlap(old.buffer, new.buffer):
            return False
        if old.buffer is new.buffer and _commute(old, new):
            return False
        first, second = (self._program.aliases.get(touch.buffer) for touch in (old, new))
        if first and first is second and old.owner.startswith("lanes") and old.owner == new.owner:
            return False
        if old.kind != "bulk":
            if old.buffer is new.buffer and (old.buffer.name, old.buffer.span) in self._authors:
                return False
            in_order = old.threads == new.threads and (
                old.threads.count == 1 or old.kind == new.kind == "tensor"
            )
            if in_order or (old.seen_by and old.seen_by.covers(new.threads)):
                return False
        # Between roles that signal each other by hand, ordering is the author's business.
        return old.threads.meets(new.threads) or not all(
            any(role.covers(touch.threads) for role in self._by_hand) for touch in (old, new)
        )

    def reach(self, stmt: Stmt) -> None:
        """Note that the statements before this one are over, unless a loop repeats them."""
        self._position = self._positions.get(stmt, self._position)

    def needs_fence(self, touch: Touch) -> bool:
        """Whether it is an ordinary write, not yet fenced, that the other proxy may yet meet."""
        plain = touch.writes and touch.kind in ("plain", "atomic") and not touch.seen_by
        plain = plain and touch.buffer not in self._of_warps
        ends = (self._proxied[tile] for tile in self.near(touch.buffer, self._proxied))
        return plain and any(end >= self._position for end in ends)


def _last_chances(block: Block, positions: Mapping[Stmt, int]) -> Iterator[tuple[Stmt, float]]:
    """Each asynchronous statement, and the last position that can come before it in time."""
    for stmt in block:
        if isinstance(stmt, If):
            yield from _last_chances((*stmt.then, *stmt.otherwise), positions)
            continue
        inside = list(walk([stmt]))
        # Other threads go at their own pace.
        end = math.inf if contains([stmt], ThreadGroup, Producer) else positions[inside[-1]]
        yield from ((each, end) for each in inside if is_asynchronous(each))


def _commute(old: Touch, new: Touch) -> bool:
    """Of two accesses to one buffer."""
    if old.kind == new.kind == "atomic" or (old.owner and old.owner == new.owner):
        return True
    return are_apart(old.box, new.box)
