"""The live range of each tile of shared or tensor memory, counted in statements of the program.

Two tiles whose ranges do not meet can have the same address.
"""

from __future__ import annotations

from typing import NamedTuple

from tilegen.ir.effects import accesses, own_accesses, replaces, touched
from tilegen.ir.nodes import Block, Buffer, For, Parallel, Stmt, While
from tilegen.ir.walk import blocks, walk
from tilegen.passes.analysis.statements import (
    end_of_signals,
    is_innermost,
    is_thread_level,
    split_roles,
    tiles_of_warps,
)
from tilegen.passes.nodes import AsyncLoop, BulkCopy, RingStep, TileLoop
from tilegen.schedule import LOAD, MMA


class Lifetime(NamedTuple):
    first: int
    last: int

    def including(self, first: int, last: int) -> Lifetime:
        return Lifetime(min(self.first, first), max(self.last, last))


def _tiles(*stmts: Stmt) -> list[Buffer]:
    return [buffer for buffer in touched(*stmts) if buffer.scope in ("shared", "tmem")]


def lifetimes(body: Block) -> dict[Buffer, Lifetime]:
    roles, consumer = split_roles(body)
    scan = _Scan()
    scan.block(consumer)
    lives, always = dict(scan.uses), Lifetime(0, scan.clock)
    for start, stop, loop in scan.loops:
        for tile in _tiles(loop):
            if tile not in scan.born_in or scan.uses[tile].first < start:
                lives[tile] = lives[tile].including(start, stop)
    # An added role runs ahead from the start, and a schedule of the author's may do anything.
    for tile in _tiles(*roles):
        lives[tile] = lives.get(tile, always).including(0, 0)
    # The author's threads hear of an issuer's last MMA, but not of all that the assist role does.
    outermost = (stop for start, stop, _ in scan.loops if start <= scan.last_step <= stop)
    issued = Lifetime(0, max(outermost, default=scan.last_step))
    for role in (role for role in roles if role.name != LOAD):
        for tile in _tiles(role):
            own = lives[tile] if tile in scan.uses else issued
            lives[tile] = own.including(*issued) if role.name == MMA else always
    return dict.fromkeys(lives, always) if end_of_signals(body) else lives


def around_handover(body: Block) -> dict[Buffer, Lifetime]:
    """Coarse lifetimes, given a block barrier at `end_of_signals`: before it, after it, or both."""
    end = end_of_signals(body)
    stores = (s for s in walk(body) if isinstance(s, BulkCopy) and s.dst.buffer.scope == "global")
    early, late = set(_tiles(*body[:end])), {*_tiles(*body[end:]), *_tiles(*stores)}
    return {tile: Lifetime(tile not in early, tile in late) for tile in _tiles(*body)}


class _Scan:
    def __init__(self) -> None:
        self.clock = 0
        self.uses: dict[Buffer, Lifetime] = {}
        #: Tiles that carry nothing round a loop, each with the block that first replaces it and
        #: holds all its uses.
        self.born_in: dict[Buffer, object] = {}
        self.loops: list[tuple[int, int, Stmt]] = []
        self._open: list[object] = []
        #: When the threads last wait for a role that is no loader.
        self.last_step = 0

    def block(self, block: Block) -> None:
        self._open.append(object())
        for stmt in block:
            start = self.clock = self.clock + 1
            whole = isinstance(stmt, Parallel) or is_thread_level(stmt)
            for access in accesses(stmt) if whole else own_accesses(stmt):
                if access.buffer.scope in ("shared", "tmem"):
                    self._use(access.buffer, stmt)
            if isinstance(stmt, RingStep) and stmt.ring.filler != LOAD:
                self.last_step = self.clock
            for inner in () if whole else blocks(stmt):
                self.block(inner)
            if isinstance(stmt, For | While):
                self.loops.append((start, self.clock, stmt))
                # TMA may still be reading such a tile well into the next trip.
                tiles = () if isinstance(stmt, TileLoop) else tiles_of_warps(stmt.body)
                for tile in tiles if tiles and is_innermost(stmt) else ():
                    self.uses[tile] = self.uses[tile].including(start, self.clock)
        self._open.pop()

    def _use(self, tile: Buffer, stmt: Stmt) -> None:
        one_slot = isinstance(stmt, AsyncLoop | BulkCopy) and stmt.ring is not None
        if tile not in self.uses and tile in replaces(stmt) and not one_slot:
            self.born_in[tile] = self._open[-1]
        elif self.born_in.get(tile) not in self._open:
            self.born_in.pop(tile, None)
        now = Lifetime(self.clock, self.clock)
        self.uses[tile] = self.uses.get(tile, now).including(*now)
