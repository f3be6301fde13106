"""Keeps the sums of FP8 products in float32, on tensor cores whose running sum is shorter.

Ada and Hopper align the terms of an FP8 MMA to the largest, and keep about 14 bits. A long sum then
drops its small terms. So the tensor core only ever sums a short run from zero, and ordinary
additions promote that to the author's accumulator.
"""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from math import inf, prod

from tvm import tirx

from tilegen.emitters.mma.protocol import InRegisters, MmaPlan
from tilegen.errors import CompileError
from tilegen.hardware.atoms import F32, FP8
from tilegen.ir.effects import writes
from tilegen.ir.expr import TRUE, const, constant, variable
from tilegen.ir.nodes import Block, Buffer, For, Gemm, Intrinsic, Parallel, Stmt, Store, While
from tilegen.ir.walk import blocks
from tilegen.layout.core import REG, WARP
from tilegen.passes.analysis.occupancy import SPARE_REGISTERS
from tilegen.passes.analysis.statements import zeroed_by
from tilegen.passes.mma.matrices import Operand, matrices_of, with_operands
from tilegen.passes.program import SLOW, Draft

#: The longest run of K that is summed inside the tensor core.
RUN_K = 128
#: A slice of the result is a whole number of instructions, whose N is a multiple of this.
_COLUMN_STEP = 8
#: Narrower instructions than this leave the tensor core waiting for its A operand.
_FEWEST_COLUMNS = 16
#: What an emitter that loads its operands itself holds of them at a time.
_OPERAND_REGISTERS = 48
#: A clear that does not look constant keeps a run in the registers of the one before. ptxas would
#: otherwise start it in new ones, ahead of the additions, and spill.
_REUSE = tirx.EQ(const(0), const(0))


def long_sums(body: Block) -> set[Gemm]:
    """The GEMMs after which the accumulator may hold more than one run, summed from zero."""
    found: set[Gemm] = set()

    def visit(block: Block, depths: dict[Buffer, float]) -> None:
        for stmt in block:
            if isinstance(stmt, Gemm):
                total = stmt.c.buffer
                before = 0 if constant(stmt.clear) == 1 else depths.get(total, inf)
                depth = before + matrices_of(stmt)[0].columns
                found.update([stmt] if depth > RUN_K else [])
                depths.pop(total.root, None)
                depths.update({total: depth} if stmt.c.is_whole and not total.base else {})
                continue
            changed = {buffer: depths.pop(buffer) for buffer in writes(stmt) & depths.keys()}
            if zeroed := zeroed_by(stmt):
                depths[zeroed] = 0
            for inner in () if isinstance(stmt, Parallel) else blocks(stmt):
                visit(inner, {} if isinstance(stmt, For | While) else dict(changed))

    visit(body, {})
    return found


def needs_promotion(draft: Draft, gemm: Gemm, plan: MmaPlan) -> bool:
    """Whether to promote a long sum. An explicit MMA is left as written, unless the author asks."""
    asked = draft.options.promote
    if asked is False or not draft.target.has_short_fp8_sums or plan.a.dtype not in FP8:
        return False
    total = gemm.c.buffer
    if total.dtype != F32 and asked:
        raise CompileError(
            f"tilegen.promote asks for float32 sums, but {total.name} is {total.dtype}\n"
            "Make the accumulator float32, or leave the key out.",
            gemm.span,
        )
    if gemm.asynchronous and not asked:
        text = "this explicit MMA keeps its FP8 sum in about 14 bits; tilegen.promote changes that"
        draft.note("gemm", text, gemm.span)
    return total.dtype == F32 and bool(asked or not gemm.asynchronous)


def slice_count(plan: MmaPlan, registers: int) -> int:
    """The fewest slices of columns with which a run's sum fits beside the whole accumulator."""
    assert isinstance(plan.c, InRegisters)
    held, (_, columns) = plan.c.layout.extent(REG), plan.c.layout.shape
    registers -= SPARE_REGISTERS + _OPERAND_REGISTERS * (plan.completion == "none")
    across = prod(digit.extent for digit in plan.c.layout.dims[1] if digit.axis == WARP)
    counts = [
        count
        for count in range(1, max(columns // across // _FEWEST_COLUMNS, 1) + 1)
        if count == 1 or columns % (count * across * _COLUMN_STEP) == 0
    ]
    fitting = (n for n in counts if held + held // n <= registers)
    return next(fitting, counts[-1])


def promoted(draft: Draft, gemm: Gemm, axes: list[str], slices: int) -> Iterator[Stmt]:
    """The GEMM as short ones into a fresh fragment, each followed by its addition."""
    a, _, c, *_ = wholes = matrices_of(gemm)
    total, width, span = c.region.buffer, c.columns // slices, gemm.span
    text = f"FP8 sums are promoted every {min(a.columns, RUN_K)} of K"
    draft.note("schedule", text + f", in {slices} slices of {width} columns" * (slices > 1), span)
    if slices > 2 and draft.target.has_wgmma:
        remedy = "Use a smaller tile, or set tilegen.promote to False and lose precision"
        draft.note(SLOW, f"few registers are left to promote FP8 sums in. {remedy}", span)
    run = draft.like(total, name=f"{total.name}_run", shape=(c.rows, width), scope="fragment")
    for k in range(0, a.columns, RUN_K):
        depth = min(a.columns - k, RUN_K)
        for first in range(0, c.columns, width):
            cuts = {
                "k": (Fraction(k, a.columns), Fraction(depth, a.columns)),
                "n": (Fraction(first, c.columns), Fraction(width, c.columns)),
            }
            parts = (whole.part(own, cuts) for whole, own in zip(wholes, axes, strict=True))
            if len(operands := list(filter(None, parts))) < len(wholes):
                raise CompileError(
                    f"the extras of this FP8 gemm cannot be cut into runs of {depth} by {width}\n"
                    "Use a tile of one run, or set tilegen.promote to False and lose precision.",
                    span,
                )
            operands[2] = Operand(run.whole(), (0, 1))
            yield Gemm(**with_operands(gemm, operands) | {"clear": _REUSE if k or first else TRUE})
            if gemm.asynchronous:
                yield Intrinsic("wgmma_wait", (const(0),), span=span)
            i, j = variable("i"), variable("j")
            value = tirx.Add(c.load(i, j + first), run.load([i, j]))
            if k == 0 and constant(gemm.clear) != 0:
                fresh = run.load([i, j])
                value = fresh if constant(gemm.clear) else tirx.Select(gemm.clear, fresh, value)
            store = Store(total, c.indices(i, j + first), value, span=span)
            yield Parallel((i, j), (c.rows, width), (store,), span=span)
