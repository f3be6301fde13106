"""Places the tcgen05 fences, where tensor memory changes hands (PTX ISA 9.7.16.6)."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.targets import WARP_THREADS, Threads
from tilegen.ir.effects import touched
from tilegen.ir.expr import constant
from tilegen.ir.inline import InlinePtx
from tilegen.ir.nodes import Block, For, If, Stmt, While
from tilegen.ir.walk import rewrite, walk
from tilegen.layout.core import LANE, WARP
from tilegen.passes.analysis.statements import jumps_out, signals
from tilegen.passes.nodes import Barrier, Mma, MmaWait, Producer, ThreadGroup, Transfer
from tilegen.passes.plans import Arena
from tilegen.passes.program import TileProgram

State = frozenset[Any]
#: Each event is compared with every other, so a kernel with more has fences round them all.
_MOST_EVENTS = 128


def transfer_owner(program: TileProgram, transfer: Transfer, threads: Threads) -> str:
    """Equal for transfers of one address in which each element has one thread, the same in both."""
    tile, layout = transfer.tile.buffer, program.layouts[transfer.fragment]
    starts = list(map(constant, transfer.tile.starts))
    whole = tile.base is None and None not in starts
    if whole and layout.dims[0] == ((threads.warps, 1, WARP), (WARP_THREADS, 1, LANE)):
        # A thread has a whole lane, in its warpgroup's slice of the columns.
        top = program.layouts[tile].dims[0][0]
        return f"lanes {threads} {top.stride * packed_bits(tile.dtype) * (threads.warps > 4)}"
    if tile in program.aliases:
        return ""
    return f"{starts} {layout} {threads}" if whole and not layout.replicas else ""


def _is_event(stmt: Stmt) -> bool:
    first = stmt.retired[0] if isinstance(stmt, MmaWait) else stmt
    return isinstance(stmt, Transfer) or (isinstance(first, Mma) and first.c.buffer.scope == "tmem")


def _flow(block: Block, step: Callable[[Stmt, State], State]) -> None:
    """Follows every path, with `step` for each statement. A group's body holds no event."""
    heads: dict[Stmt, State] = {}

    def follow(block: Block, state: State) -> State:
        for stmt in block:
            if isinstance(stmt, For | While):
                # An inner loop is gone through again only if something new reaches it.
                state |= heads.get(stmt, state)
                while state != heads.get(stmt):
                    heads[stmt] = state
                    state |= follow(stmt.body, state)
            elif isinstance(stmt, If):
                state = follow(stmt.then, state) | follow(stmt.otherwise, state)
            elif isinstance(stmt, Producer):
                follow(stmt.body, frozenset())
            else:
                state = step(stmt, state)
        return state

    follow(block, frozenset())


class _Takers:
    """Finds the transfers and MMAs that first need what a barrier has passed on.

    The state holds each earlier event that no fence has taken, and whether it has been passed on.
    """

    def __init__(self, program: TileProgram, body: Block, arena: Arena) -> None:
        self._program, self._arena = program, arena
        self.every: set[Stmt] = set()
        self.from_transfers: set[Stmt] = set()
        _flow(body, self._step)

    def _needs(self, stmt: Stmt, event: Stmt) -> bool:
        """MMAs run in order, and so do one thread's transfers."""
        if isinstance(stmt, Transfer) and isinstance(event, Transfer):
            one, other = (
                transfer_owner(self._program, s, self._program.block) for s in (stmt, event)
            )
            tiles = {self._program.aliases.get(s.tile.buffer, s.tile.buffer) for s in (stmt, event)}
            mine = len(tiles) == 1 and one and one == other
            if mine or (stmt.load and event.load):
                return False
        elif not isinstance(stmt, Transfer) and not isinstance(event, Transfer):
            return False
        used = (tile for tile in touched(event) if tile.scope == "tmem")
        return any(self._arena.overlap(*pair) for pair in product(used, touched(stmt)))

    def _step(self, stmt: Stmt, state: State) -> State:
        if isinstance(stmt, Barrier):
            return frozenset((event, True) for event, _ in state)
        if not _is_event(stmt):
            return state
        passed = [event for event, known in state if known and isinstance(stmt, Transfer | Mma)]
        if needed := [event for event in passed if self._needs(stmt, event)]:
            self.every.add(stmt)
            # A transfer is taken only if its threads have fenced it too.
            if moved := any(isinstance(event, Transfer) for event in needed):
                self.from_transfers.add(stmt)
            state -= {(event, True) for event in passed if moved or not isinstance(event, Transfer)}
        return state if isinstance(stmt, Mma) else state | {(stmt, False)}


def _last_before(body: Block, kind: type[Stmt], goals: set[Stmt]) -> set[Stmt]:
    found: set[Stmt] = set()

    def step(stmt: Stmt, state: State) -> State:
        found.update(state if stmt in goals else ())
        return frozenset([stmt]) if isinstance(stmt, kind) else state

    _flow(body, step)
    return found


def _is_irregular(stmt: Stmt) -> bool:
    """Whether threads may pass different events, or hand them over in ways of the author's."""
    jumps = isinstance(stmt, For | While) and jumps_out(stmt.body)
    uneven = jumps or isinstance(stmt, ThreadGroup)
    return signals(stmt) or (uneven and any(map(_is_event, walk([stmt]))))


def place_tmem_fences(program: TileProgram) -> TileProgram:
    """Fence tensor memory on both sides of each barrier that passes it to another thread.

    Needs every barrier to be in place.
    Guarantees that the thread which gives fences after its access, and the one which takes fences
    before its own. A commit is its own first fence, and a ring's steps have their own.

        store registers -> p          store registers -> p
        barrier                 =>    tcgen05.fence::before_thread_sync
        mma o += p @ v                barrier
                                      tcgen05.fence::after_thread_sync
                                      mma o += p @ v
    """
    body, arena = program.body, program.arena
    if not arena or not arena.tmem_columns:
        return program
    if sum(map(_is_event, walk(body))) <= _MOST_EVENTS and not any(map(_is_irregular, walk(body))):
        takers = _Takers(program, body, arena)
        takes, handovers = takers.every, _last_before(body, Barrier, takers.from_transfers)
        gives = _last_before(body, Transfer, handovers)
    else:
        gives = {stmt for stmt in walk(body) if isinstance(stmt, Transfer)}
        takes = gives | {stmt for stmt in walk(body) if isinstance(stmt, Mma) and _is_event(stmt)}

    def fenced(stmt: Stmt) -> Iterator[Stmt]:
        def fence(side: str) -> Stmt:
            code, targets = f"tcgen05.fence::{side}_thread_sync", (program.target.name,)
            return InlinePtx(
                "instruction", code=code, roles="", what=code, targets=targets, span=stmt.span
            )

        yield from [fence("after")] * (stmt in takes)
        yield stmt
        yield from [fence("before")] * (stmt in gives)

    return program.with_body(rewrite(body, fenced))
