"""Gives each GEMM to the emitter with the cheapest plan, and stages its operands for that plan."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tilegen.emitters.mma.protocol import (
    Declined,
    GemmRequest,
    InRegisters,
    InShared,
    InTensorMemory,
    MmaEmitter,
    MmaPlan,
)
from tilegen.emitters.mma.registry import emitters, is_built_in
from tilegen.errors import CompileError, Error
from tilegen.hardware.dtypes import DTYPES
from tilegen.hardware.targets import WARP_THREADS, Threads
from tilegen.ir.nodes import Block, Gemm, Intrinsic, Reduce, Stmt
from tilegen.ir.walk import map_blocks, walk
from tilegen.layout.algebra import covers_threads
from tilegen.layout.core import REG, TMEM_COLUMN, TMEM_LANE
from tilegen.passes.explicit import check_pairs, fence_authors_copies
from tilegen.passes.nodes import Barrier, Mma, Team
from tilegen.passes.promotion import long_sums, needs_promotion, promoted, slice_count
from tilegen.passes.roles import expected_registers
from tilegen.passes.staging import Stager, matrices_of, placements_of
from tilegen.passes.unit import SLOW, Unit

#: A round figure, for an accumulator that goes through local memory around each instruction.
_SPILL_SLOWDOWN = 16


class NoEmitterError(CompileError):
    """Every emitter that was asked declined."""


def choose_emitters(unit: Unit, body: Block) -> Block:
    chosen = _Chooser(unit, body).block(body, unit.block)
    check_pairs(chosen)
    return fence_authors_copies(chosen)


class _Chooser:
    def __init__(self, unit: Unit, body: Block) -> None:
        self._unit, self._stager = unit, Stager(unit)
        self._long_sums = long_sums(body) if unit.target.has_short_fp8_sums else set()
        self._launch_registers, self._working_registers = expected_registers(unit, body)
        # Where rows of a product are reduced or multiplied again, a warp should own whole rows.
        self._by_rows = any(
            isinstance(s, Reduce) or (isinstance(s, Gemm) and s.a.buffer.scope == "fragment")
            for s in walk(body)
        )

    def block(self, block: Block, team: Threads) -> Block:
        return tuple(new for stmt in block for new in self._statement(stmt, team))

    def _statement(self, stmt: Stmt, team: Threads) -> Iterator[Stmt]:
        if not isinstance(stmt, Gemm):
            inner = stmt.threads if isinstance(stmt, Team) else team
            yield map_blocks(stmt, lambda block: self.block(block, inner))
            return
        request = self._request(stmt, team)
        answers = [(each, self._ask(each, request, stmt)) for each in self._candidates(stmt)]
        plans = [(each, plan) for each, plan in answers if isinstance(plan, MmaPlan)]
        declines = {each.name: no for each, no in answers if isinstance(no, Declined)}
        if not plans and stmt.scales and not stmt.emitter:
            why = [f"{name}: {no.reason}" for name, no in declines.items() if not no.absent]
            text = f"the operands are dequantised to bfloat16 ({'; '.join(why)})"
            self._unit.note(SLOW, text, stmt.span)
            yield from self.block(self._stager.dequantized(stmt), team)
            return
        if not plans:
            raise self._no_emitter(stmt, request, declines)
        emitter, plan = min(plans, key=lambda pair: self._cost(pair[1]))
        for other, cheaper in (pair for pair in plans if pair[1].cost < plan.cost):
            reasons = filter(None, [cheaper.slow, "its accumulator would overflow the registers"])
            declines[other.name] = Declined(", and ".join(reasons))
        # Only tcgen05 can signal a barrier itself.
        gemm = stmt if plan.completion == "barrier" else replace(stmt, barrier=None)
        long = stmt in self._long_sums and emitter.name != "fma"
        if long and needs_promotion(self._unit, gemm, plan):
            yield from self._in_runs(replace(gemm, emitter=emitter.name), plan, team)
        else:
            self._explain(gemm, request, emitter, plan, declines)
            yield from self._stager.staged(gemm, emitter, plan, team.warps)
        if stmt.barrier and not gemm.barrier:
            arrival = Intrinsic("mbarrier_arrive", (stmt.barrier,), span=stmt.span)
            yield from (Barrier(span=stmt.span), Team(Threads(team.start, 1), (arrival,)))

    def _cost(self, plan: MmaPlan) -> float:
        """Warpgroups that cannot share a tile evenly may each hold more of it than they can."""
        if not isinstance(plan.c, InRegisters):
            return plan.cost
        held = plan.c.layout.extent(REG) * DTYPES[plan.c.dtype].bits // 32
        return plan.cost * (_SPILL_SLOWDOWN if held > self._working_registers else 1)

    def _in_runs(self, gemm: Gemm, plan: MmaPlan, team: Threads) -> Block:
        """A promoted GEMM. Each fragment lies in the registers as its pieces do, side by side."""
        slices = slice_count(plan, self._working_registers)
        block = self.block(tuple(promoted(self._unit, gemm, slices)), team)
        first = next(stmt.plan for stmt in block if isinstance(stmt, Mma))
        for whole, place in zip(matrices_of(gemm), placements_of(first), strict=True):
            region, shape = whole.region, (whole.rows, whole.columns)
            held = region.buffer.scope == "fragment" and region.is_whole and not region.buffer.base
            if held and isinstance(place, InRegisters) and place.layout.shape != shape:
                counts = [size // n for size, n in zip(shape, place.layout.shape, strict=True)]
                if (layout := place.layout.tile(REG, counts)).shape == shape:
                    self._unit.layouts.setdefault(region.buffer, whole.in_buffer_order(layout))
        return block

    def _explain(
        self,
        gemm: Gemm,
        request: GemmRequest,
        emitter: MmaEmitter,
        plan: MmaPlan,
        declines: dict[str, Declined],
    ) -> None:
        note, names = self._unit.note, list(emitters())
        note("gemm", f"{_shape(request)} by {emitter.name}: {plan.instruction}", gemm.span)
        if plan.slow:
            note(SLOW, f"{emitter.name}: {plan.slow}", gemm.span)
        # The built-in emitters stand in order of speed.
        faster = names[: names.index(emitter.name)] if is_built_in(emitter) else []
        for name, declined in declines.items():
            if name in faster and not declined.absent and not emitter.name.startswith(name):
                note(SLOW, f"{name} declined: {declined.reason}", gemm.span)

    def _request(self, gemm: Gemm, team: Threads) -> GemmRequest:
        a, b, c, *scales = matrices_of(gemm)
        return GemmRequest(
            c.rows,
            c.columns,
            a.columns,
            a.matrix,
            b.matrix,
            c.matrix,
            warps=team.warps,
            first_warp=team.start // WARP_THREADS,
            policy="full_row" if gemm.policy == "square" and self._by_rows else gemm.policy,
            # An explicit MMA names its instruction, which has no other way to multiply float32.
            tf32=self._unit.options.tf32 or gemm.asynchronous,
            scale_a=scales[0].matrix if scales else None,
            scale_b=scales[1].matrix if scales else None,
            scale_blocks=(gemm.scales.block_a, gemm.scales.block_b) if gemm.scales else (0, 0),
            pair=gemm.pair,
            registers=self._launch_registers,
        )

    def _candidates(self, gemm: Gemm) -> list[MmaEmitter]:
        def named(emitter: MmaEmitter, name: str) -> bool:
            return f"{emitter.name}.".startswith(f"{name}.")

        every = emitters().values()
        if gemm.emitter is None:
            off = self._unit.options.disabled_emitters
            return [emitter for emitter in every if not any(named(emitter, name) for name in off)]
        if found := [emitter for emitter in every if named(emitter, gemm.emitter)]:
            return found
        names = ", ".join(emitter.name for emitter in every)
        raise CompileError(f"there is no emitter {gemm.emitter!r}\nUse one of {names}.", gemm.span)

    def _ask(self, emitter: MmaEmitter, request: GemmRequest, gemm: Gemm) -> MmaPlan | Declined:
        with blaming(emitter, "plan", gemm):
            answer = emitter.plan(request, self._unit.target)
            fault = None if isinstance(answer, Declined) else _fault_in(answer, request)
        if fault:
            raise CompileError(
                f"the emitter {emitter.name} returned a bad plan: {fault}\n"
                f"Mend {type(emitter).__module__}.{type(emitter).__qualname__}.plan.",
                gemm.span,
            )
        return answer

    def _no_emitter(
        self, gemm: Gemm, request: GemmRequest, declines: dict[str, Declined]
    ) -> CompileError:
        lines = []
        for name, emitter in emitters().items():
            answer = declines.get(name) or self._ask(emitter, request, gemm)
            unasked = "could run it" if gemm.emitter else "is disabled, and could run it"
            lines.append(f"{name:<11} {answer.reason if isinstance(answer, Declined) else unasked}")
        who = f"the emitter {gemm.emitter} cannot" if gemm.emitter else "no emitter can"
        what = f"{_shape(request)} gemm of {request.a.dtype} on {self._unit.target}"
        return NoEmitterError("\n".join([f"{who} run this {what}", *lines]), gemm.span)


def _shape(request: GemmRequest) -> str:
    return f"{request.m} x {request.n} x {request.k}"


@contextmanager
def blaming(emitter: MmaEmitter, method: str, gemm: Gemm) -> Iterator[None]:
    """A plug-in's crash is an error that names it, and never a reason to try another emitter."""
    try:
        yield
    except Exception as error:
        if is_built_in(emitter):
            raise
        kind = type(emitter)
        reason = error.message if isinstance(error, Error) else repr(error)
        raise CompileError(
            f"the emitter {emitter.name} failed in {method}(): {reason}\n"
            f"Mend {kind.__module__}.{kind.__qualname__}, or name it in the pass config "
            '"tilegen.disabled_emitters".',
            gemm.span,
        ) from error


def _fault_in(plan: object, gemm: GemmRequest) -> str | None:
    if not isinstance(plan, MmaPlan):
        return f"{plan!r} is neither an MmaPlan nor Declined"
    if plan.k < gemm.k or not plan.cost >= 0:
        return f"k = {plan.k} must be at least {gemm.k}, and cost = {plan.cost} at least 0"
    if plan.completion not in ("none", "group", "barrier"):
        return f"completion {plan.completion!r} is not 'none', 'group' or 'barrier'"
    wanted = InTensorMemory if plan.completion == "barrier" else InRegisters
    if not isinstance(plan.c, wanted):
        return f"with completion {plan.completion!r}, c must be {wanted.__name__}"
    if plan.completion == "barrier" and not plan.clears:
        return "an emitter that accumulates in tensor memory must clear it, and say clears=True"
    if {bool(gemm.scale_a), bool(plan.scale_a), bool(plan.scale_b)} == {False, True}:
        return "it must place both scales if the gemm has them, and neither if not"
    b_rows = gemm.n // 2 if gemm.pair else gemm.n
    shapes = {"a": (gemm.m, plan.k), "b": (b_rows, plan.k), "c": (gemm.m, gemm.n)}
    for name, shape in shapes.items():
        if fault := _fault_in_place(getattr(plan, name), shape, gemm.warps):
            return f"{name} {fault}"
    return None


def _fault_in_place(place: object, shape: tuple[int, int], warps: int) -> str | None:
    if not isinstance(place, InShared | InRegisters | InTensorMemory):
        return f"is {place!r}, which is not a placement"
    if place.dtype not in DTYPES:
        return f"has the unknown dtype {place.dtype!r}"
    if isinstance(place, InShared):
        return None
    if place.layout.shape != shape:
        return f"has a layout of the shape {place.layout.shape}, not {shape}"
    if isinstance(place, InRegisters):
        covered = covers_threads(place.layout, warps)
        return None if covered else f"has a layout that does not number {warps} warps' threads"
    axes = {digit.axis for *_, digit in place.layout.digits()}
    return None if axes <= {TMEM_LANE, TMEM_COLUMN} else "has a layout outside tensor memory"
