"""A queue of tiles, for persistent blocks whose tiles' lengths are known only as they run.

A block starts with the tile of its own number. When the load role has issued a tile's loads, it
asks for another, and the answer reaches every role through a small ring.
"""

from __future__ import annotations

from tilegen.ir.effects import element
from tilegen.ir.expr import Expr, Var, const, variable
from tilegen.ir.nodes import Block, Buffer, Intrinsic, Region, Stmt, Store
from tilegen.layout.core import Layout
from tilegen.passes.analysis.statements import split_roles
from tilegen.passes.nodes import TileLoop, mbarriers
from tilegen.passes.program import Draft

#: An epilogue may be a tile behind the MMAs, and so two behind the loads.
_DEPTH = 2
#: An answer of cluster launch control has 16 bytes.
_WORDS = 4
#: The shared memory that the queue takes, with its barriers and their alignment.
QUEUE_BYTES = _DEPTH * (4 * _WORDS + 16) + 16


class TileQueue:
    """`workers` blocks take their tiles from a counter; or if None, by cluster launch control."""

    def __init__(self, draft: Draft, tiles: Expr, workers: Expr | None) -> None:
        self._tiles, self._workers, self._span = tiles, workers, draft.kernel.span
        self._next = draft.keep(Buffer("next_tile", (1,), "int32", "local"))
        self._slots = draft.keep(Buffer("tiles", (_DEPTH, _WORDS), "int32", "shared", self._span))
        draft.layouts[self._slots] = Layout.dense((_DEPTH, _WORDS))
        roles, _ = split_roles(draft.body)
        readers = draft.block.warps + sum(r.threads.warps if r.threads else 1 for r in roles)
        self._full = mbarriers(self._slots, "full", _DEPTH, 1)
        self._empty = mbarriers(self._slots, "empty", _DEPTH, readers)
        self._counter: tuple[Region, ...] = ()
        if workers is not None:
            counter = draft.workspace("tiles_taken", (1,), "int32", zeroed=True)
            self._counter = (element(counter, [const(0)]),)
        #: The number of the tile that a role is at.
        self.tile = self._next.load([0])

    def loop(self, wave: Var, first: Expr, body: Block, *, asks: bool) -> Block:
        """One role's loop over its block's tiles."""
        slot, span, answer = wave % _DEPTH, self._span, variable("answer")
        place = Region(self._slots, (slot, const(0)), (1, _WORDS))
        ring = place, element(self._full, [slot]), element(self._empty, [slot]), wave // _DEPTH % 2
        request = Intrinsic("request_tile", (*ring, *self._counter), span=span)
        receive = Intrinsic("receive_tile", (*ring, const(not self._counter)), answer, span=span)
        tile = answer if self._workers is None else answer + self._workers
        body = *body, *[request] * asks, receive, self._go_to(tile)
        is_over = self.tile >= self._tiles
        return self._go_to(first), TileLoop(wave, self._tiles, body, until=is_over, span=span)

    def _go_to(self, tile: Expr) -> Stmt:
        return Store(self._next, (const(0),), tile, span=self._span)
