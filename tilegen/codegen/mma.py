"""The fences, commits and waits around an emitter's instructions."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext

from tvm import tirx

from tilegen.emitters.barriers import cluster_rank, commit_mmas, end_basic_block
from tilegen.emitters.builder import Builder
from tilegen.emitters.copy.tmem import TensorTile
from tilegen.emitters.mma.macros import emit_warp_mma, plan_again
from tilegen.emitters.mma.operands import (
    ChunkOperand,
    Operands,
    RegisterOperand,
    SharedOperand,
    TensorOperand,
)
from tilegen.emitters.mma.protocol import WGMMA_GROUPS, InChunks, InRegisters, InShared, Placement
from tilegen.emitters.mma.registry import blaming, emitters
from tilegen.emitters.storage import Fragment, SharedTile, address_of
from tilegen.errors import CompileError
from tilegen.ir.expr import Expr, cast, const, constant, dtype_of
from tilegen.ir.macros import WarpMma
from tilegen.ir.nodes import Block, Buffer, Region
from tilegen.passes.mma.matrices import Operand, mma_operands, placements_of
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

    def _chunks(self, scales: Operand, copy: Region) -> ChunkOperand:
        out = self._out
        source, tile = out.storage[scales.region.buffer], out.storage[copy.buffer]
        return ChunkOperand(copy, (0, 1), tile, source, out)

    def _operands(self, mma: Mma) -> Operands:
        pairs = list(zip(mma_operands(mma), placements_of(mma.plan), strict=True))
        a, b, c = (self._operand(*pair) for pair in pairs[:3])
        k_start = mma.scales.k_start if mma.scales else None
        # Scales that the author moved to tensor memory are words, already in the hardware's order.
        further = [
            self._chunks(operand, mma.scale_copies[side])
            if isinstance(place, InChunks)
            else self._operand(operand, place, raw=k_start is not None)
            for side, (operand, place) in enumerate(pairs[3:])
        ]
        scale_a, scale_b = further if mma.scales else (None, None)
        extras = {extra.name: each for extra, each in zip(mma.extras, further, strict=False)}
        first = 0 if k_start is None else cast(k_start, "int32")
        clear = self._out.let(mma.clear, "clear")
        if mma.in_place and constant(clear) == 1:
            clear = tirx.EQ(const(0), const(0))  # To an emitter this is a run-time value.
        signs = mma.negate_a, mma.negate_b
        return Operands(a, b, c, clear, *signs, scale_a, scale_b, first, extras)

    def _words(self, *buffers: Buffer) -> list[Expr]:
        fragments = [self._out.storage[buffer] for buffer in buffers]
        return [word for f in fragments if isinstance(f, Fragment) for word in f.words()]

    def issue(self, mma: Mma) -> None:
        out, plan, operands = self._out, mma.plan, self._operands(mma)
        clear = operands.clear
        if not plan.clears and constant(clear) != 0:
            for word in self._words(mma.c.buffer):
                out.assign(word, tirx.Select(clear, const(0, dtype_of(word)), word))
        with blaming(mma.by, "emit", mma.span):
            if plan.completion == "none":
                mma.by.emit(plan, operands, out)
            elif plan.completion == "group":
                groups = plan.groups or WGMMA_GROUPS
                kept = mma.factors if constant(clear) == 1 else (*mma.factors, mma.c)
                self.pin(*(region.buffer for region in kept))
                if groups.fence:
                    out.ptx(groups.fence)
                mma.by.emit(plan, operands, out)
                out.ptx(groups.commit)
            else:
                # The even block of a pair issues for both. Only that one has an issuer role.
                by_hand = mma.pair and mma.asynchronous
                leads = out.when(cluster_rank(out) % 2 < 1) if by_hand else nullcontext()
                with leads, out.elected():
                    mma.by.emit(plan, operands, out)
                    if mma.barrier:
                        commit_mmas(out, address_of(out, mma.barrier), both_blocks=mma.pair)

    def issue_in_warp(self, stmt: WarpMma) -> None:
        if (emitter := emitters().get(stmt.emitter)) is None:
            raise CompileError(f"the emitter {stmt.emitter} is no longer registered", stmt.span)
        plan = plan_again(stmt, emitter, self._out.target)
        with blaming(emitter, "emit", stmt.span):
            emit_warp_mma(self._out, stmt, emitter, plan)

    def pin(self, *buffers: Buffer) -> None:
        if words := self._words(*buffers):
            self._out.pin(words)

    def wait(self, wait: MmaWait) -> None:
        out = self._out
        if wait.retired[0].plan.completion == "group":
            if wait.overlapped:
                # Without this, 50 of attention's 66 exponentials followed the wait.
                self.pin(*wait.overlapped)
                end_basic_block(out)
            for groups in dict.fromkeys(mma.plan.groups or WGMMA_GROUPS for mma in wait.retired):
                out.ptx(groups.wait, wait.pending)
            self.pin(*wait.settled)
            return
        # Only the issuing thread waits, so that none can fall two phases behind. The others learn
        # of it at the block barrier that precedes their use of the result.
        with out.elected():
            commit_mmas(out, self._done, both_blocks=False)
            out.wait_barrier(self._done, self._parity)
        out.assign(self._parity, self._parity ^ 1)
