"""The instructions behind the steps of a ring."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import mul
from typing import NamedTuple

from tvm import tirx

from tilegen.emitters.asm import Address
from tilegen.emitters.barriers import (
    cluster_rank,
    commit_mmas,
    end_basic_block,
    expect_bytes,
    fence_proxy,
    in_block,
)
from tilegen.emitters.builder import FULL_WARP, Builder
from tilegen.emitters.copy.bulk import emit_load
from tilegen.emitters.mma.registry import blaming
from tilegen.ir.expr import Expr, const, constant
from tilegen.ir.nodes import Buffer, Size
from tilegen.passes.grid.clusters import PAIR
from tilegen.passes.nodes import BulkCopy, Ring, RingStep
from tilegen.passes.plans import Arena
from tilegen.schedule import ASSIST, COMPUTE, LOAD, MMA, STORE

_STORES = {"st.shared", "red.shared", "stmatrix.sync"}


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
        #: Which of the tiles' places in memory goes with the slot.
        self.version = self.parity if ring.shift else self.slot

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


class Slots:
    """Which version of some tiles a thread's statements use. All their rings share it."""

    def __init__(self, out: Builder, ring: Ring, arena: Arena) -> None:
        self._out, self._arena = out, arena
        views = (buffer for buffer in out.storage if buffer.root in ring.tiles)
        has_versions = ring.depth > 1 or ring.shift
        self._bases = {view: out.storage[view].base for view in views if has_versions}
        self._notes: dict[tuple[int, int | None], Expr] = {}
        (self.current,) = out.array("slot", 1, "int32")
        out.assign(self.current, 0)
        self.point_at(self.current)

    def point_at(self, slot: Expr) -> None:
        for tile, base in self._bases.items():
            self._out.storage[tile].base = base + slot * self._arena.strides[tile.root]

    def note(self, step: RingStep, back: int = 0) -> Expr:
        if (key := (step.note - back, _own_slice(step))) not in self._notes:
            (self._notes[key],) = self._out.array("held", 1, "int32")
        return self._notes[key]

    def take(self, step: RingStep, slot: Expr) -> None:
        for place in (self.current, *[self.note(step)] * bool(step.note)):
            self._out.assign(place, slot)


def _own_slice(step: RingStep) -> int | None:
    """A role that serves every slice keeps a place in the ring for each. Any other has one."""
    return 0 if step.part is None else constant(step.part) or 0


class _Place(NamedTuple):
    filling: _Cursor
    waiting: _Cursor
    releasing: _Cursor


class RingCode:
    def __init__(
        self, out: Builder, ring: Ring, arena: Arena, slots: Slots, every: Iterable[Ring]
    ) -> None:
        """`every` has all the kernel's rings, since a tile may pass through several."""
        self._out, self._ring, self._arena, self._slots = out, ring, arena, slots
        shared = {tile for tile in ring.tiles if tile.scope == "shared"}
        onward = (each for each in every if each is ring or shared.intersection(each.tiles))
        #: Whether TMA or an MMA may be the next to touch a slot.
        readers = {role for each in onward for role in each.readers}
        self._is_proxied = ring.filler in (LOAD, MMA) or bool(readers & {MMA, STORE})
        self._places = [
            _Place(*(_Cursor(out, name, ring) for name in _Place._fields))
            for _ in range(ring.slices)
        ]
        self._in_tensor_memory = any(tile.scope == "tmem" for tile in ring.tiles)
        #: Both blocks' TMA loads count on the first block's barrier. A relayed ring's stay at home.
        self._counts_both = ring.scope == "pair" and not ring.is_copied

    def _place(self, step: RingStep) -> _Place:
        return self._places[_own_slice(step) or 0]

    def _barrier(self, barriers: Buffer | None, cursor: _Cursor, part: Expr | None = None) -> Expr:
        assert barriers
        slot = cursor.slot if part is None else cursor.slot + part * self._ring.depth
        return self._out.shared + self._arena.starts[barriers] + slot * 8

    @contextmanager
    def filling(self) -> Iterator[None]:
        self._slots.point_at(self._places[0].filling.slot)
        yield
        self._slots.point_at(self._slots.current)

    @contextmanager
    def copying(self) -> Iterator[None]:
        """Around a loop that fills the slot. Its phase cannot end before the loop's cp.async."""
        out, ring, before = self._out, self._ring, self._out.counts.copy()
        with self.filling():
            yield
        if ring.is_copied:
            full = Address(self._barrier(ring.full, self._places[0].filling))
            out.ptx("cp.async.mbarrier.arrive.shared::cta.b64", full)
            if not _STORES.isdisjoint(out.counts - before):
                fence_proxy(out)

    def _owner(self) -> AbstractContextManager[None]:
        """In a pair, only the first block's barrier counts the loads."""
        first = tirx.EQ(cluster_rank(self._out), const(0)) if self._counts_both else None
        return nullcontext() if first is None else self._out.when(first)

    def load(self, copies: Sequence[BulkCopy]) -> None:
        out, paired = self._out, self._counts_both
        full = self._barrier(self._ring.full, self._places[0].filling)
        shares = (PAIR if paired or copy.multicast is not None else 1 for copy in copies)
        with self._owner():
            expect_bytes(out, full, sum(map(mul, shares, (c.plan.size_bytes for c in copies))))
        full = in_block(out, full, const(0)) if paired else full
        with self.filling():
            for copy in copies:
                out.storage[copy.src.buffer].rely_on_alignment(16)
                sides = copy.src, copy.dst
                with blaming(copy.plan.by, "emit", copy.span):
                    emit_load(out, copy.plan, *sides, full, multicast=copy.multicast, pair=paired)

    def gather(self, copy: BulkCopy) -> None:
        """One lane of each warp loads an equal share of the rows, before that warp arrives."""
        out, full = self._out, self._barrier(self._ring.full, self._places[0].filling)
        assert self._ring.is_copied
        out.storage[copy.src.buffer].rely_on_alignment(16)
        with out.when(out.one_lane()), self.filling():
            expect_bytes(out, full, copy.plan.size_bytes // out.team.warps)
            emit_load(out, copy.plan, copy.src, copy.dst, full, rows=copy.rows)

    def acquire(self, step: RingStep) -> None:
        """On the first lap this passes at once, since a new barrier's previous phase is over.

        It can be repeated, since only the commit moves on.
        """
        ring, (cursor, waiting, _) = self._ring, self._place(step)
        if ring.empty:
            # A warp that nobody waits for could fall two phases behind, and must not wait itself.
            empty = self._barrier(ring.empty, cursor, step.part)
            with (
                self._out.elected() if ring.filler == LOAD and not ring.is_copied else nullcontext()
            ):
                self._out.wait_barrier(empty, cursor.parity ^ 1)
            self._fence_tensor_memory("after")
        elif not ring.full:
            cursor.join(waiting)  # The loop's last run ended with empty groups.
        if ring.filler != LOAD:
            self._slots.take(step, cursor.version)

    def commit(self, step: RingStep) -> None:
        out, ring, cursor = self._out, self._ring, self._place(step).filling
        if not ring.full:
            out.ptx("cp.async.commit_group")
        elif ring.filler != LOAD:
            self._arrive(
                self._barrier(ring.full, cursor, step.part), for_issuer=MMA in ring.readers
            )
            if ring.filler == COMPUTE and ASSIST in ring.readers and ring.is_exclusive:
                end_basic_block(out)  # The other role is to work beside what follows.
        elif ring.is_copied:
            out.ptx("bar.warp.sync", FULL_WARP)
            full = Address(self._barrier(ring.full, cursor))
            arrivals: Size = 1
            if ring.scope == "pair":  # The second block makes up for the relay that it never gets.
                arrivals += tirx.Select(tirx.EQ(out.warp, const(0)), cluster_rank(out), const(0))
            out.ptx("mbarrier.arrive.shared::cta.b64", "_", full, guard=out.lane < arrivals)
        else:
            with out.elected(), self._owner():
                full = Address(self._barrier(ring.full, cursor))
                out.ptx("mbarrier.arrive.shared::cta.b64", "_", full)
        cursor.advance()

    def wait(self, step: RingStep) -> None:
        out, ring, cursor = self._out, self._ring, self._place(step).waiting
        if not ring.full:
            out.ptx("cp.async.wait_group", max(ring.depth - 2, 0))
        else:
            with out.elected() if ring.released_by_commit else nullcontext():
                out.wait_barrier(self._barrier(ring.full, cursor, step.part), cursor.parity)
                if ring.is_copied:
                    fence_proxy(out)  # Whoever issued a cp.async does not see it land.
            self._fence_tensor_memory("after")
        self._slots.take(step, cursor.version)
        cursor.advance()

    def relay(self, step: RingStep) -> None:
        """The fence in `wait` has shown the slot to this block's tensor cores, its only readers."""
        out = self._out
        full = out.let(self._barrier(self._ring.full, self._place(step).waiting), "full")
        self.wait(step)
        out.ptx("mbarrier.arrive.shared::cluster.b64", "_", Address(in_block(out, full, const(0))))

    def select(self, step: RingStep) -> None:
        self._out.assign(self._slots.current, self._slots.note(step))

    def age(self, step: RingStep) -> None:
        self._out.assign(self._slots.note(step), self._slots.note(step, back=1))

    def skip(self, step: RingStep) -> None:
        self._place(step).waiting.advance()
        self._place(step).releasing.advance()

    def release(self, step: RingStep) -> None:
        ring, cursor = self._ring, self._place(step).releasing
        with self._out.elected() if ring.released_by_commit else nullcontext():
            self._arrive(
                self._barrier(ring.empty, cursor, step.part), for_issuer=ring.filler == MMA
            )
        cursor.advance()

    def _fence_tensor_memory(self, side: str) -> None:
        if self._in_tensor_memory:
            self._out.ptx(f"tcgen05.fence::{side}_thread_sync")

    def _arrive(self, barrier: Expr, *, for_issuer: bool) -> None:
        """An issuer arrives when its MMAs are done. Any other role's warps each arrive now.

        Lane r tells block r. Cluster-wide ordering would cost a MEMBAR, and no data is sent.
        """
        out, ring = self._out, self._ring
        if out.team.count == 1 and STORE in ring.readers:
            out.ptx("mbarrier.arrive.shared::cta.b64", "_", Address(barrier))
            return
        if out.team.count == 1:
            commit_mmas(out, barrier, both_blocks=ring.scope == "pair")
            return
        self._fence_tensor_memory("before")
        if ring.generic:
            if self._is_proxied:
                fence_proxy(out)  # TMA and MMAs must not overtake ordinary accesses to the slot.
            out.ptx("bar.warp.sync", FULL_WARP)
        is_remote = ring.scope == "multicast" or (ring.scope == "pair" and for_issuer)
        blocks = PAIR if ring.scope == "multicast" else 1
        where = Address(in_block(out, barrier, out.lane % blocks) if is_remote else barrier)
        space = "cluster" if is_remote else "cta"
        out.ptx(f"mbarrier.arrive.shared::{space}.b64", "_", where, guard=out.lane < blocks)
