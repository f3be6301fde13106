"""Asks an MMA's emitter for the plan of a related GEMM on the same accumulator."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilegen.emitters.mma.protocol import GemmRequest, InRegisters, InShared, Matrix, MmaPlan
from tilegen.passes.choose import blaming
from tilegen.passes.nodes import Mma
from tilegen.passes.unit import Unit


def replanned(unit: Unit, mma: Mma, **changes: Any) -> MmaPlan | None:
    """For an MMA without scales that the whole block runs. None if C would have to move."""
    plan = mma.plan
    a, b, c = (
        Matrix(place.dtype, "shared", place.k_major)
        if isinstance(place, InShared)
        else Matrix(place.dtype, "registers" if isinstance(place, InRegisters) else "tensor")
        for place in (plan.a, plan.b, plan.c)
    )
    m, n = plan.c.layout.shape
    request = GemmRequest(m, n, plan.k, a, b, c, unit.block.warps, tf32=True)
    for policy in () if mma.scales else dict.fromkeys((mma.policy, "full_row")):
        with blaming(mma.by, "plan", mma):
            new = mma.by.plan(replace(request, policy=policy, **changes), unit.target)
        if isinstance(new, MmaPlan) and (new.c, new.completion) == (plan.c, plan.completion):
            return new
    return None
