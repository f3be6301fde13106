"""The fences, commits and waits around an emitter's instructions."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext

from tvm import tirx

from tilegen.emitters.barriers import cluster_rank, commit_mmas
from tilegen.emitters.builder import Builder
from tilegen.emitters.copy.tmem import TensorTile
from tilegen.emitters.mma.operands import Operands, RegisterOperand, SharedOperand, TensorOperand
from tilegen.emitters.mma.protocol import InRegisters, InShared, Placement
from tilegen.emitters.storage import Fragment, SharedTile, address_of
from tilegen.ir.expr import Expr, cast, const, constant, dtype_of
from tilegen.ir.nodes import Block, Buffer
from tilegen.passes.mma.matrices import Operand, mma_operands, placements_of
from tilegen.passes.mma.plans import blaming
from tilegen.passes.nodes import Mma, MmaWait


class MmaCode:
    def __init__(self, out: Builder, emit: Callable[[Block], None], done_barrier: Expr) -> None:
        self._out, self._emit, self._done = out, emit, done_barrier
        (self._parity,) = out.array("mma_parity", 1, "int32")
        out.assign(self._parity, 0)

    def _operand(self, operand: Operand, place: Placement, *, raw: bool = False) -> object:
        out, region = self._out, operand.region
        storage = out.storage[region.buffer]
        if isinstance(place, InRegisters):
            assert isinstance(storage, Fragment)
            return RegisterOperand(storage, place.layout)
        if isinstance(place, InShared):
            assert isinstance(storage, SharedTile)
            return SharedOperand(region, operand.dims, storage, out, self._emit)
        assert isinstance(storage, TensorTile)
        if not raw:
            return TensorOperand(region, operand.dims, storage)
        view = Buffer(region.buffer.name, place.layout.shape, place.dtype, "tmem")
        tile = TensorTile(storage.address(region.starts), place.dtype, place.layout)
        return TensorOperand(view.whole(), (0, 1), tile)

    def _operands(self, mma: Mma) -> Operands:
        pairs = list(zip(mma_operands(mma), placements_of(mma.plan), strict=True))
        a, b, c = (self._operand(*pair) for pair in pairs[:3])
        k_start = mma.scales.k_start if mma.scales else None
        # Scales that the author moved to tensor memory are words, already in the hardware's order.
        scales = [self._operand(*pair, raw=k_start is not None) for pair in pairs[3:]]
        scale_a, scale_b = scales or (None, None)
        first = 0 if k_start is None else cast(k_start, "int32")
        clear = self._out.let(mma.clear, "clear")
        if mma.in_place and constant(clear) == 1:
            clear = tirx.EQ(const(0), const(0))  # To an emitter this is a run-time value.
        return Operands(a, b, c, clear, mma.negate_a, mma.negate_b, scale_a, scale_b, first)

    def _words(self, *buffers: Buffer) -> list[Expr]:
        fragments = [self._out.storage[buffer] for buffer in buffers]
        return [word for f in fragments if isinstance(f, Fragment) for word in f.words()]

    def issue(self, mma: Mma) -> None:
        out, plan, operands = self._out, mma.plan, self._operands(mma)
        clear = operands.clear
        if not plan.clears and constant(clear) != 0:
            for word in self._words(mma.c.buffer):
                out.assign(word, tirx.Select(clear, const(0, dtype_of(word)), word))
        with blaming(mma.by, "emit", mma):
            if plan.completion == "none":
                mma.by.emit(plan, operands, out)
            elif plan.completion == "group":
                kept = [mma.a.buffer] if constant(clear) == 1 else [mma.a.buffer, mma.c.buffer]
                self.pin(*kept)
                out.ptx("wgmma.fence.sync.aligned")
                mma.by.emit(plan, operands, out)
                out.ptx("wgmma.commit_group.sync.aligned")
            else:
                # The even block of a pair issues for both.
                leads = out.when(cluster_rank(out) % 2 < 1) if mma.pair else nullcontext()
                with leads, out.elected():
                    mma.by.emit(plan, operands, out)
                    if mma.barrier:
                        commit_mmas(out, address_of(out, mma.barrier), both_blocks=mma.pair)

    def pin(self, *buffers: Buffer) -> None:
        if words := self._words(*buffers):
            self._out.pin(words)

    def _end_basic_block(self, finished: tuple[Buffer, ...]) -> None:
        """ptxas lifts a wait above the work that should hide it, but not across a branch.

        This one is never taken, since wgmma needs shared memory, but ptxas cannot know that. It
        costs 4 instructions; without it, 50 of attention's 66 exponentials followed the wait.
        """
        self.pin(*finished)
        never = tirx.EQ(self._out.value("mov.u32", "int32", "%%dynamic_smem_size"), const(0))
        self._out.ptx("{{ idle: @!{0} bra.uni on; nanosleep.u32 0; bra.uni idle; on: }}", never)

    def wait(self, wait: MmaWait) -> None:
        out = self._out
        if wait.retired[0].plan.completion == "group":
            if wait.overlapped:
                self._end_basic_block(wait.overlapped)
            out.ptx("wgmma.wait_group.sync.aligned", wait.pending)
            self.pin(*wait.settled)
            return
        # Only the issuing thread waits, so that none can fall two phases behind. The others learn
        # of it at the block barrier that precedes their use of the result.
        with out.elected():
            commit_mmas(out, self._done, both_blocks=False)
            out.wait_barrier(self._done, self._parity)
        out.assign(self._parity, self._parity ^ 1)
