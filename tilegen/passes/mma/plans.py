"""Asks an emitter for a plan, and holds a plug-in to account for its answer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

from tilegen.emitters.mma.protocol import (
    Declined,
    GemmRequest,
    Groups,
    InRegisters,
    InShared,
    InTensorMemory,
    Matrix,
    MmaEmitter,
    MmaPlan,
    Placement,
    extras_of,
)
from tilegen.emitters.mma.registry import blaming
from tilegen.errors import CompileError
from tilegen.hardware.dtypes import DTYPES
from tilegen.hardware.targets import Target
from tilegen.ir.nodes import Gemm
from tilegen.layout.algebra import corner, covers_threads
from tilegen.layout.core import TMEM_COLUMN, TMEM_LANE
from tilegen.passes.mma.matrices import axes_of, mma_operands, placements_of
from tilegen.passes.nodes import Mma
from tilegen.passes.program import TileProgram


def ask(
    emitter: MmaEmitter, request: GemmRequest, target: Target, gemm: Gemm
) -> MmaPlan | Declined:
    if (names := extras_of(emitter)).keys() != request.extras.keys():
        return Declined(f"takes the extras: {', '.join(names) or 'none'}", absent=True)
    with blaming(emitter, "plan", gemm.span):
        answer = emitter.plan(request, target)
        fault = None if isinstance(answer, Declined) else _fault_in(answer, request, names)
    if fault:
        raise CompileError(
            f"the emitter {emitter.name} returned a bad plan: {fault}\n"
            f"Mend {type(emitter).__module__}.{type(emitter).__qualname__}.plan.",
            gemm.span,
        )
    return answer


def replanned(program: TileProgram, mma: Mma, **changes: Any) -> MmaPlan | None:
    """The same emitter's plan for a related GEMM on the same accumulator; None if C would move.

    It is for an MMA that the whole block runs. One with scales can only be given to a pair. So can
    one with extras, unless the caller will move those too, and says where to in `extras`.
    """
    plan = mma.plan
    a, b, c, *further = map(_held, placements_of(plan))
    m, n = plan.c.layout.shape
    extras = dict(zip(sorted(plan.extras), further, strict=False))
    request = GemmRequest(m, n, plan.k, a, b, c, program.block.warps, tf32=True, extras=extras)
    if extras and "extras" not in changes and changes.keys() != {"pair"}:
        return None
    if mma.scales:
        if changes.keys() != {"pair"} or not mma.scale_copies:
            return None
        scales, blocks = Matrix(mma.scales.a.buffer.dtype, "shared"), (mma.scales.block_a,) * 2
        request = replace(request, scale_a=scales, scale_b=scales, scale_blocks=blocks)
    if not (changed := _with_shapes(replace(request, **changes), mma)):
        return None
    for policy in dict.fromkeys((mma.policy, "full_row")):
        with blaming(mma.by, "plan", mma.span):
            new = mma.by.plan(replace(changed, policy=policy), program.target)
        if isinstance(new, MmaPlan) and new.completion == plan.completion:
            rows = corner(plan.c.layout, new.c.layout.shape)
            stay = "extras" in changes or new.extras == plan.extras
            if stay and new.c == (replace(plan.c, layout=rows) if "m" in changes else plan.c):
                return new
    return None


def _held(place: Placement) -> Matrix:
    if isinstance(place, InShared):
        return Matrix(place.dtype, "shared", place.k_major)
    return Matrix(place.dtype, "registers" if isinstance(place, InRegisters) else "tensor")


def _with_shapes(request: GemmRequest, mma: Mma) -> GemmRequest | None:
    """Each operand shrinks with its axes; None if that would cut through an element."""
    start, rows = Fraction(0), mma.plan.c.layout.shape[0]
    cuts = {"m": (start, Fraction(request.m, rows)), "k": (start, Fraction(request.k, mma.plan.k))}
    matrices, shaped = (request.a, request.b, request.c, *request.extras.values()), []
    for matrix, operand, axes in zip(
        matrices, mma_operands(mma), axes_of(mma, mma.by), strict=False
    ):
        if not (part := operand.part(axes, cuts)):
            return None
        halves = 2 if request.pair and not mma.pair and matrix is request.b else 1
        shaped.append(replace(matrix, shape=(part.rows // halves, part.columns)))
    a, b, c, *further = shaped
    return replace(request, a=a, b=b, c=c, extras=dict(zip(request.extras, further, strict=True)))


def _fault_in(plan: object, gemm: GemmRequest, axes: Mapping[str, str]) -> str | None:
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
    if plan.extras.keys() != gemm.extras.keys():
        return f"it places the extras {list(plan.extras)}, and the gemm has {list(gemm.extras)}"
    if plan.groups and not (isinstance(plan.groups, Groups) and plan.completion == "group"):
        return "groups must be a Groups, and goes only with completion 'group'"
    if plan.cycles is not None and not plan.cycles > 0:
        return f"cycles = {plan.cycles} must be more than 0"

    def padded(matrix: Matrix) -> int:
        return -(-(matrix.shape[1] or gemm.k) * plan.k // gemm.k)

    b_rows = gemm.n // 2 if gemm.pair else gemm.n
    shapes = {"a": (gemm.m, padded(gemm.a)), "b": (b_rows, padded(gemm.b)), "c": (gemm.m, gemm.n)}
    places = [(name, getattr(plan, name), shape) for name, shape in shapes.items()]
    for name, matrix in gemm.extras.items():
        place, least = plan.extras[name], padded(matrix) if "k" in axes[name] else matrix.shape[1]
        own = place.layout.shape[-1] if isinstance(place, InRegisters | InTensorMemory) else 0
        places.append((name, place, (matrix.shape[0], max(least, own))))
    for name, place, shape in places:
        if fault := _fault_in_place(place, shape, gemm.warps):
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
