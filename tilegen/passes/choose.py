"""Gives each GEMM to the emitter with the cheapest plan, and stages its operands for that plan."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tilegen.emitters.builder import Threads
from tilegen.emitters.protocol import (
    Declined,
    GemmRequest,
    InRegisters,
    InShared,
    InTensorMemory,
    MmaEmitter,
    MmaPlan,
)
from tilegen.emitters.registry import emitters, is_built_in
from tilegen.errors import CompileError, Error
from tilegen.hardware.targets import WARP_THREADS
from tilegen.ir.nodes import Block, Gemm, Reduce, Stmt
from tilegen.ir.walk import map_blocks, walk
from tilegen.layout.algebra import covers_threads
from tilegen.passes.nodes import Team
from tilegen.passes.staging import Stager, matrices_of
from tilegen.passes.unit import SLOW, Unit


def choose_emitters(unit: Unit, body: Block) -> Block:
    return _Chooser(unit, body).block(body, unit.block)


class _Chooser:
    def __init__(self, unit: Unit, body: Block) -> None:
        self._unit, self._stager = unit, Stager(unit)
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
        answers = {e.name: (e, self._ask(e, request, stmt)) for e in self._candidates(stmt)}
        plans = [(e, plan) for e, plan in answers.values() if isinstance(plan, MmaPlan)]
        declines = {name: no for name, (_, no) in answers.items() if isinstance(no, Declined)}
        if not plans and stmt.scales and not stmt.emitter and stmt.c.buffer.scope != "tmem":
            why = "; ".join(
                f"{name}: {no.reason}" for name, no in declines.items() if not no.absent
            )
            self._unit.note(SLOW, f"the operands are dequantised to bfloat16 ({why})", stmt.span)
            yield from self.block(self._stager.dequantized(stmt), team)
            return
        if not plans:
            raise self._no_emitter(stmt, request, declines)
        emitter, plan = min(plans, key=lambda pair: pair[1].cost)
        shape = f"{request.m} x {request.n} x {request.k}"
        self._unit.note("gemm", f"{shape} by {emitter.name}: {plan.instruction}", stmt.span)
        if plan.slow:
            self._unit.note(SLOW, f"{emitter.name}: {plan.slow}", stmt.span)
        for name in list(answers)[: list(answers).index(emitter.name)]:
            if name in declines and not declines[name].absent and is_built_in(emitter):
                self._unit.note(SLOW, f"{name} declined: {declines[name].reason}", stmt.span)
        yield from self._stager.staged(stmt, emitter, plan)

    def _request(self, gemm: Gemm, team: Threads) -> GemmRequest:
        a, b, c, *scales = matrices_of(gemm)
        return GemmRequest(
            c.rows,
            c.columns,
            a.columns,
            a.matrix,
            b.matrix,
            c.matrix,
            team.warps,
            team.start // WARP_THREADS,
            "full_row" if gemm.policy == "square" and self._by_rows else gemm.policy,
            self._unit.options.tf32,
            *(scale.matrix for scale in scales),
            scale_blocks=(gemm.scales.block_a, gemm.scales.block_b) if gemm.scales else (0, 0),
            pair=gemm.pair,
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
        who = f"the emitter {gemm.emitter} cannot" if gemm.emitter else "no emitter can"
        lines = [f"{name:<12}{declined.reason}" for name, declined in declines.items()]
        for emitter in emitters().values() if gemm.emitter else ():
            if emitter.name not in declines:
                answer = self._ask(emitter, request, gemm)
                verdict = answer.reason if isinstance(answer, Declined) else "could run it"
                lines.append(f"{emitter.name:<12}{verdict}")
        shape = f"{request.m} x {request.n} x {request.k}"
        headline = f"{who} run this {shape} gemm of {request.a.dtype} on {self._unit.target}"
        return CompileError("\n".join([headline, *lines]), gemm.span)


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
    if plan.completion not in ("none", "group", "barrier") or isinstance(plan.c, InShared):
        return f"completion {plan.completion!r} is unknown, or C is in shared memory"
    if gemm.scale_a and not (plan.scale_a and plan.scale_b):
        return "it places no scales, though the gemm has them"
    b_rows = gemm.n // 2 if gemm.pair else gemm.n
    shapes = {"a": (gemm.m, plan.k), "b": (b_rows, plan.k), "c": (gemm.m, gemm.n)}
    for name, shape in shapes.items():
        place = getattr(plan, name)
        if not isinstance(place, InShared | InRegisters | InTensorMemory):
            return f"{name} is {place!r}, which is not a placement"
        if not isinstance(place, InShared) and place.layout.shape != shape:
            return f"the layout of {name} has the shape {place.layout.shape}, not {shape}"
        if isinstance(place, InRegisters) and not covers_threads(place.layout, gemm.warps):
            return f"the layout of {name} does not give each of {gemm.warps} warps' threads a part"
    return None
