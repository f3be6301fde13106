"""Asks an emitter for a plan, and holds a plug-in to account for its answer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tilegen.emitters.mma.protocol import (
    Declined,
    GemmRequest,
    InRegisters,
    InShared,
    InTensorMemory,
    Matrix,
    MmaEmitter,
    MmaPlan,
)
from tilegen.emitters.mma.registry import is_built_in
from tilegen.errors import CompileError, Error
from tilegen.hardware.dtypes import DTYPES
from tilegen.hardware.targets import Target
from tilegen.ir.nodes import Gemm
from tilegen.layout.algebra import covers_threads
from tilegen.layout.core import TMEM_COLUMN, TMEM_LANE
from tilegen.passes.nodes import Mma
from tilegen.passes.program import TileProgram


def ask(
    emitter: MmaEmitter, request: GemmRequest, target: Target, gemm: Gemm
) -> MmaPlan | Declined:
    with blaming(emitter, "plan", gemm):
        answer = emitter.plan(request, target)
        fault = None if isinstance(answer, Declined) else _fault_in(answer, request)
    if fault:
        raise CompileError(
            f"the emitter {emitter.name} returned a bad plan: {fault}\n"
            f"Mend {type(emitter).__module__}.{type(emitter).__qualname__}.plan.",
            gemm.span,
        )
    return answer


def replanned(program: TileProgram, mma: Mma, **changes: Any) -> MmaPlan | None:
    """The same emitter's plan for a related GEMM on the same accumulator; None if C would move.

    It is for an MMA without scales that the whole block runs.
    """
    plan = mma.plan
    a, b, c = (
        Matrix(place.dtype, "shared", place.k_major)
        if isinstance(place, InShared)
        else Matrix(place.dtype, "registers" if isinstance(place, InRegisters) else "tensor")
        for place in (plan.a, plan.b, plan.c)
    )
    m, n = plan.c.layout.shape
    request = GemmRequest(m, n, plan.k, a, b, c, program.block.warps, tf32=True)
    for policy in () if mma.scales else dict.fromkeys((mma.policy, "full_row")):
        with blaming(mma.by, "plan", mma):
            new = mma.by.plan(replace(request, policy=policy, **changes), program.target)
        if isinstance(new, MmaPlan) and (new.c, new.completion) == (plan.c, plan.completion):
            return new
    return None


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
