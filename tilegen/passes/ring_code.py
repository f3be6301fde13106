"""The instructions behind the four steps of a ring."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from tilegen.emitters.builder import FULL_WARP, Builder
from tilegen.emitters.inline import Address
from tilegen.emitters.intrinsics import commit_mmas, fence_proxy
from tilegen.emitters.storage import SharedTile
from tilegen.ir.expr import Expr, const
from tilegen.ir.nodes import Buffer
from tilegen.passes.allocate import Arena
from tilegen.passes.nodes import Ring


class _Cursor:
    """A place in a ring: a slot, and the parity of the number of laps."""

    def __init__(self, out: Builder, name: str, depth: int) -> None:
        self._out, self._depth = out, depth
        self._slot, self.parity = out.array(name, 2, "int32")
        self.slot = self._slot if depth > 1 else const(0)
        out.assign(self._slot, 0)
        out.assign(self.parity, 0)

    def advance(self) -> None:
        wraps = self._out.let(tirx.EQ(self.slot, const(self._depth - 1)), "wraps")
        self._out.assign(self.parity, tirx.Select(wraps, self.parity ^ 1, self.parity))
        self._out.assign(self._slot, tirx.Select(wraps, const(0), self.slot + 1))


class RingCode:
    def __init__(self, out: Builder, ring: Ring, arena: Arena, base: Expr) -> None:
        self._out, self._ring, self._arena, self._base = out, ring, arena, base
        self._filling, self._waiting, self._releasing = (
            _Cursor(out, name, ring.depth) for name in ("filling", "waiting", "releasing")
        )
        (self._reading,) = out.array("reading", 1, "int32")
        out.assign(self._reading, 0)
        if ring.depth > 1:
            self._point_tiles_at(self._reading)

    def _point_tiles_at(self, slot: Expr) -> None:
        for tile in self._ring.tiles:
            old = self._out.storage[tile]
            assert isinstance(old, SharedTile)
            old.base = self._base + self._arena.starts[tile] + slot * self._arena.strides[tile]

    def _barrier(self, barriers: Buffer | None, cursor: _Cursor) -> Expr:
        assert barriers
        return self._base + self._arena.starts[barriers] + cursor.slot * 8

    @contextmanager
    def filling(self) -> Iterator[None]:
        self._point_tiles_at(self._filling.slot)
        yield
        self._point_tiles_at(self._reading if self._ring.depth > 1 else const(0))

    @property
    def full(self) -> Expr:
        """The barrier that counts the bytes of the slot being filled."""
        return self._barrier(self._ring.full, self._filling)

    def acquire(self) -> None:
        """On the first lap this passes at once, since a new barrier's previous phase is over."""
        if self._ring.empty:
            cursor = self._filling
            self._out.wait_barrier(self._barrier(self._ring.empty, cursor), cursor.parity ^ 1)

    def commit(self) -> None:
        if self._ring.full:
            with self._out.elected():
                self._out.ptx("mbarrier.arrive.shared::cta.b64", "_", Address(self.full))
        else:
            self._out.ptx("cp.async.commit_group")
        self._filling.advance()

    def wait(self) -> None:
        out, ring, cursor = self._out, self._ring, self._waiting
        if not ring.full:
            out.ptx("cp.async.wait_group", max(ring.depth - 2, 0))
        elif ring.released_by_commit:
            with out.elected():
                out.wait_barrier(self._barrier(ring.full, cursor), cursor.parity)
        else:
            out.wait_barrier(self._barrier(ring.full, cursor), cursor.parity)
        out.assign(self._reading, cursor.slot)
        cursor.advance()

    def release(self) -> None:
        out, ring = self._out, self._ring
        empty = self._barrier(ring.empty, self._releasing)
        if ring.released_by_commit:
            with out.elected():
                commit_mmas(out, empty, both_blocks=False)
        else:
            if ring.generic:
                # One lane speaks for the warp, and TMA must not overtake the warp's accesses.
                fence_proxy(out)
                out.ptx("bar.warp.sync", FULL_WARP)
            first = tirx.EQ(out.lane, const(0))
            out.ptx("mbarrier.arrive.shared::cta.b64", "_", Address(empty), guard=first)
        self._releasing.advance()
