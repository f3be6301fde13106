"""The instructions behind the four steps of a ring."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from tvm import tirx

from tilegen.emitters.asm import Address
from tilegen.emitters.barriers import cluster_rank, commit_mmas, expect_bytes, fence_proxy, in_block
from tilegen.emitters.builder import FULL_WARP, Builder
from tilegen.emitters.copy import tma
from tilegen.ir.expr import Expr, const
from tilegen.ir.nodes import Buffer
from tilegen.passes.grid.clusters import PAIR
from tilegen.passes.nodes import BulkCopy, Ring
from tilegen.passes.plans import Arena


class _Cursor:
    """A place in a ring: a slot, and the parity of the number of laps."""

    def __init__(self, out: Builder, name: str, ring: Ring) -> None:
        self._out, self._depth = out, (depth := ring.depth)
        self._laps = 2 if ring.full else 1
        (self._count, self._parity) = out.array(name, 2, "int32")
        out.assign(self._count, 0)
        out.assign(self._parity, 0)
        self._counts_laps = depth & (depth - 1) == 0
        self.slot = self._count % depth if self._counts_laps else self._count
        self.parity = self._count // depth % 2 if self._counts_laps else self._parity

    def join(self, other: _Cursor) -> None:
        self._out.assign(self._count, other._count)

    def advance(self) -> None:
        out = self._out
        if self._counts_laps:
            out.assign(self._count, (self._count + 1) % (self._laps * self._depth))
            return
        wraps = out.let(tirx.EQ(self._count, const(self._depth - 1)), "wraps")
        out.assign(self._parity, tirx.Select(wraps, self._parity ^ 1, self._parity))
        out.assign(self._count, tirx.Select(wraps, const(0), self._count + 1))


class RingCode:
    def __init__(self, out: Builder, ring: Ring, arena: Arena, shared: Expr) -> None:
        self._out, self._ring, self._arena, self._shared = out, ring, arena, shared
        self._filling, self._waiting, self._releasing = (
            _Cursor(out, name, ring) for name in ("filling", "waiting", "releasing")
        )
        views = (buffer for buffer in out.storage if buffer.root in ring.tiles)
        self._bases = {view: out.storage[view].base for view in views}
        self._in_tensor_memory = ring.tiles[0].scope == "tmem"
        #: The slot that this thread's statements use: an issuer's is the one that it fills.
        (self._current,) = out.array("slot", 1, "int32")
        out.assign(self._current, 0)
        self._point_tiles_at(self._current)

    def _point_tiles_at(self, slot: Expr) -> None:
        for tile, base in self._bases.items() if self._ring.depth > 1 else ():
            self._out.storage[tile].base = base + slot * self._arena.strides[tile.root]

    def _barrier(self, barriers: Buffer | None, cursor: _Cursor) -> Expr:
        assert barriers
        return self._shared + self._arena.starts[barriers] + cursor.slot * 8

    @contextmanager
    def filling(self) -> Iterator[None]:
        self._point_tiles_at(self._filling.slot)
        yield
        self._point_tiles_at(self._current)

    def _owner(self) -> AbstractContextManager[None]:
        """In a pair, only the first block's barrier counts the loads."""
        first = tirx.EQ(cluster_rank(self._out), const(0)) if self._ring.scope == "pair" else None
        return nullcontext() if first is None else self._out.when(first)

    def load(self, copy: BulkCopy) -> None:
        out, paired = self._out, self._ring.scope == "pair"
        full = self._barrier(self._ring.full, self._filling)
        shared = paired or copy.multicast is not None
        with self._owner():
            expect_bytes(out, full, copy.plan.size_bytes * (PAIR if shared else 1))
        full = in_block(out, full, const(0)) if paired else full
        with self.filling():
            tma.emit_load(
                out, copy.plan, copy.src, copy.dst, full, multicast=copy.multicast, pair=paired
            )

    def acquire(self) -> None:
        """On the first lap this passes at once, since a new barrier's previous phase is over."""
        out, cursor = self._out, self._filling
        if self._ring.empty:
            out.wait_barrier(self._barrier(self._ring.empty, cursor), cursor.parity ^ 1)
        elif not self._ring.full:
            cursor.join(self._waiting)  # The loop's last run ended with empty groups.
        if self._in_tensor_memory:
            out.assign(self._current, cursor.slot)

    def commit(self) -> None:
        out, ring = self._out, self._ring
        if not ring.full:
            out.ptx("cp.async.commit_group")
        elif self._in_tensor_memory:
            commit_mmas(
                out, self._barrier(ring.full, self._filling), both_blocks=ring.scope == "pair"
            )
        else:
            with out.elected(), self._owner():
                full = Address(self._barrier(ring.full, self._filling))
                out.ptx("mbarrier.arrive.shared::cta.b64", "_", full)
        self._filling.advance()

    def wait(self) -> None:
        out, ring, cursor = self._out, self._ring, self._waiting
        if not ring.full:
            out.ptx("cp.async.wait_group", max(ring.depth - 2, 0))
        else:
            with out.elected() if ring.released_by_commit else nullcontext():
                out.wait_barrier(self._barrier(ring.full, cursor), cursor.parity)
        out.assign(self._current, cursor.slot)
        cursor.advance()

    def skip(self) -> None:
        self._waiting.advance()
        self._releasing.advance()

    def release(self) -> None:
        out, ring = self._out, self._ring
        empty = self._barrier(ring.empty, self._releasing)
        if ring.released_by_commit:
            with out.elected():
                commit_mmas(out, empty, both_blocks=ring.scope == "pair")
        else:
            if ring.generic:
                fence_proxy(out)  # TMA must not overtake ordinary accesses to the slot.
                out.ptx("bar.warp.sync", FULL_WARP)
            self._arrive_for_warp(empty)
        self._releasing.advance()

    def _arrive_for_warp(self, empty: Expr) -> None:
        """Lane r tells block r. Cluster-wide ordering would cost a MEMBAR, and no data is sent."""
        out, scope = self._out, self._ring.scope
        blocks, space = (
            PAIR if scope == "multicast" else 1,
            "cta" if scope == "block" else "cluster",
        )
        where = empty if scope == "block" else in_block(out, empty, out.lane % blocks)
        out.ptx(
            f"mbarrier.arrive.shared::{space}.b64", "_", Address(where), guard=out.lane < blocks
        )
