"""Instruction selection for GEMMs: mma.sync, wgmma, tcgen05, a plug-in or plain FMA."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilegen.emitters.mma.protocol import (
    Declined,
    GemmRequest,
    InRegisters,
    InTensorMemory,
    MmaEmitter,
    MmaPlan,
    extras_of,
)
from tilegen.emitters.mma.registry import emitters, is_built_in, is_fma
from tilegen.errors import CompileError
from tilegen.hardware.atoms import K_BITS
from tilegen.hardware.dtypes import DTYPES
from tilegen.hardware.targets import TMEM_COLUMNS, WARP_THREADS, Threads
from tilegen.ir.nodes import Block, Gemm, Intrinsic, Reduce, Stmt
from tilegen.ir.walk import walk
from tilegen.layout.core import REG
from tilegen.layout.tmem import tmem_columns
from tilegen.passes.analysis.occupancy import expected_registers
from tilegen.passes.analysis.sites import rewrite_sites
from tilegen.passes.mma.matrices import axes_of, matrices_of, placements_of, request_of
from tilegen.passes.mma.plans import ask
from tilegen.passes.mma.promotion import long_sums, needs_promotion, promoted, slice_count
from tilegen.passes.mma.staging import Stager
from tilegen.passes.nodes import Barrier, Mma, ThreadGroup
from tilegen.passes.program import SLOW, Draft, TileProgram

_TMEM_LANES = 128


class NoEmitterError(CompileError):
    """Every emitter that was asked declined."""


def choose_emitters(program: TileProgram) -> TileProgram:
    """Give each GEMM to the emitter with the cheapest plan, and stage its operands for that plan.

    Needs `form_thread_groups`, since a plan is for a number of warps.
    Guarantees that every GEMM is an `Mma`, whose operands have the memory space and the dtype that
    its plan asks for. A long sum of FP8 products is cut into runs; see `promotion`.

        fragment b: float16[64, 64]          shared b_staged: float16[64, 64]
        gemm a=a, b=b, c=total         =>    b_staged[i, j] = b[i, j]
                                             mma total += a @ b_staged by wgmma
    """
    draft = Draft.of(program)
    return draft.finish(Chooser(draft, program.body).block(program.body, program.block))


class Chooser:
    def __init__(self, draft: Draft, body: Block) -> None:
        self._draft, self._stager = draft, Stager(draft)
        self._long_sums = long_sums(body) if draft.target.has_short_fp8_sums else set()
        self._launch_registers, self._working_registers = expected_registers(draft, body)
        sums = {s.c.buffer: matrices_of(s)[2] for s in walk(body) if isinstance(s, Gemm)}
        columns = sum(-(-c.rows // _TMEM_LANES) * c.columns for c in sums.values())
        self._is_crowded = columns > TMEM_COLUMNS
        # Where rows of a product are reduced or multiplied again, a warp should own whole rows.
        self._by_rows = any(
            isinstance(s, Reduce) or (isinstance(s, Gemm) and s.a.buffer.scope == "fragment")
            for s in walk(body)
        )

    def block(self, block: Block, threads: Threads) -> Block:
        return rewrite_sites(
            block,
            threads,
            lambda stmt, by: self._gemm(stmt, by) if isinstance(stmt, Gemm) else None,
        )

    def best_plan(self, gemm: Gemm, threads: Threads) -> MmaPlan | None:
        """The plan that a GEMM would get, for a pass that may still rewrite it."""
        request, target = self._request(gemm, threads), self._draft.target
        answers = (ask(each, request, target, gemm) for each in self._candidates(gemm))
        return min((x for x in answers if isinstance(x, MmaPlan)), key=self._cost, default=None)

    def _gemm(self, stmt: Gemm, threads: Threads) -> Iterator[Stmt]:
        request = self._request(stmt, threads)
        answers = [
            (each, ask(each, request, self._draft.target, stmt)) for each in self._candidates(stmt)
        ]
        plans = [(each, plan) for each, plan in answers if isinstance(plan, MmaPlan)]
        declines = {each.name: no for each, no in answers if isinstance(no, Declined)}
        if not plans and stmt.scales and not stmt.emitter:
            why = [f"{name}: {no.reason}" for name, no in declines.items() if not no.absent]
            text = f"the operands are dequantised to bfloat16 ({'; '.join(why)})"
            self._draft.note(SLOW, text, stmt.span)
            yield from self.block(self._stager.dequantized(stmt), threads)
            return
        if not plans:
            raise self._no_emitter(stmt, request, declines)
        emitter, plan = min(plans, key=lambda pair: (self._cost(pair[1]), self._room(pair[1])))
        for other, cheaper in (pair for pair in plans if pair[1].cost < plan.cost):
            reasons = filter(None, [cheaper.slow, "its accumulator would overflow the registers"])
            declines[other.name] = Declined(", and ".join(reasons))
        # Only tcgen05 can signal a barrier itself.
        gemm = stmt if plan.completion == "barrier" else replace(stmt, barrier=None)
        long = stmt in self._long_sums and not is_fma(emitter)
        if long and needs_promotion(self._draft, gemm, plan):
            yield from self._in_runs(gemm, emitter, plan, threads)
        else:
            self._explain(gemm, request, emitter, plan, declines)
            yield from self._stager.staged(gemm, emitter, plan, threads.warps)
        if stmt.barrier and not gemm.barrier:
            arrival = Intrinsic("mbarrier_arrive", (stmt.barrier,), span=stmt.span)
            yield from (Barrier(span=stmt.span), ThreadGroup(Threads(threads.start, 1), (arrival,)))

    def _cost(self, plan: MmaPlan) -> float:
        """Warpgroups that cannot share a tile evenly may each hold more of it than they can."""
        if not isinstance(plan.c, InRegisters):
            return plan.cost
        held = plan.c.layout.extent(REG) * DTYPES[plan.c.dtype].bits // 32
        if held <= self._working_registers:
            return plan.cost
        # Around each instruction's step of K, every word is loaded from local memory and stored.
        machine = self._draft.target.machine
        return plan.cost * (2 * 4 / machine.port_bytes) / (K_BITS / 16 / machine.tensor_fmas)

    def _room(self, plan: MmaPlan) -> int:
        """Where tensor memory is short, a tile of few rows should spread over all its lanes."""
        if not self._is_crowded or not isinstance(plan.c, InTensorMemory):
            return 0
        return tmem_columns(plan.c.layout, DTYPES[plan.c.dtype].bits)

    def _in_runs(self, gemm: Gemm, emitter: MmaEmitter, plan: MmaPlan, threads: Threads) -> Block:
        """A promoted GEMM. Each fragment lies in the registers as its pieces do, side by side."""
        slices = slice_count(plan, self._working_registers)
        gemm, axes = replace(gemm, emitter=emitter.name), axes_of(gemm, emitter)
        block = self.block(tuple(promoted(self._draft, gemm, axes, slices)), threads)
        first = next(stmt.plan for stmt in block if isinstance(stmt, Mma))
        for whole, place in zip(matrices_of(gemm), placements_of(first), strict=True):
            region, shape = whole.region, (whole.rows, whole.columns)
            held = region.buffer.scope == "fragment" and region.is_whole and not region.buffer.base
            if held and isinstance(place, InRegisters) and place.layout.shape != shape:
                counts = [size // n for size, n in zip(shape, place.layout.shape, strict=True)]
                if (layout := place.layout.tile(REG, counts)).shape == shape:
                    self._draft.layouts.setdefault(region.buffer, whole.in_buffer_order(layout))
        return block

    def _explain(
        self,
        gemm: Gemm,
        request: GemmRequest,
        emitter: MmaEmitter,
        plan: MmaPlan,
        declines: dict[str, Declined],
    ) -> None:
        note, names = self._draft.note, list(emitters())
        note("gemm", f"{_shape(request)} by {emitter.name}: {plan.instruction}", gemm.span)
        if plan.slow:
            note(SLOW, f"{emitter.name}: {plan.slow}", gemm.span)
        # The built-in emitters stand in order of speed.
        faster = names[: names.index(emitter.name)] if is_built_in(emitter) else []
        for name, declined in declines.items():
            if name in faster and not declined.absent and not emitter.name.startswith(name):
                note(SLOW, f"{name} declined: {declined.reason}", gemm.span)

    def _request(self, gemm: Gemm, threads: Threads) -> GemmRequest:
        return request_of(
            gemm,
            warps=threads.warps,
            first_warp=threads.start // WARP_THREADS,
            policy="full_row" if gemm.policy == "square" and self._by_rows else gemm.policy,
            # An explicit MMA names its instruction, which has no other way to multiply float32.
            tf32=self._draft.options.tf32 or gemm.asynchronous,
            registers=self._launch_registers,
        )

    def _candidates(self, gemm: Gemm) -> list[MmaEmitter]:
        def named(emitter: MmaEmitter, name: str) -> bool:
            return f"{emitter.name}.".startswith(f"{name}.")

        every = emitters().values()
        if gemm.emitter is None:
            off = self._draft.options.disabled_emitters
            return [emitter for emitter in every if not any(named(emitter, name) for name in off)]
        if found := [emitter for emitter in every if named(emitter, gemm.emitter)]:
            return found
        names = ", ".join(emitter.name for emitter in every)
        raise CompileError(f"there is no emitter {gemm.emitter!r}\nUse one of {names}.", gemm.span)

    def _no_emitter(
        self, gemm: Gemm, request: GemmRequest, declines: dict[str, Declined]
    ) -> CompileError:
        lines = []
        for name, emitter in emitters().items():
            if extras_of(emitter).keys() != request.extras.keys() and name != gemm.emitter:
                continue
            answer = declines.get(name) or ask(emitter, request, self._draft.target, gemm)
            unasked = "could run it" if gemm.emitter else "is disabled, and could run it"
            lines.append(f"{name:<11} {answer.reason if isinstance(answer, Declined) else unasked}")
        if not lines:
            lines = [
                f"None takes just the extras {', '.join(request.extras)}. Register one that does."
            ]
        who = f"the emitter {gemm.emitter} cannot" if gemm.emitter else "no emitter can"
        what = f"{_shape(request)} gemm of {request.a.dtype} on {self._draft.target}"
        return NoEmitterError("\n".join([f"{who} run this {what}", *lines]), gemm.span)


def _shape(request: GemmRequest) -> str:
    return f"{request.m} x {request.n} x {request.k}"
