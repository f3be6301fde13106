"""GEMM by plain multiply-adds, for any shape and any types."""

from __future__ import annotations

from itertools import product

from tilegen.emitters import (
    Builder,
    Declined,
    GemmRequest,
    InRegisters,
    InShared,
    Layout,
    MmaPlan,
    Operands,
    Target,
    WarpGrid,
    cast,
)

#: Added to the cost, so that any tensor-core plan wins however much it pads.
_LAST_RESORT = 1e6


class Fma:
    name = "fma"

    def plan(self, gemm: GemmRequest, target: Target) -> MmaPlan | Declined:
        if gemm.c.space == "tensor" or gemm.pair or gemm.scale_a:
            return Declined("has no tensor memory, block pairs or block scales", absent=True)
        # A thread's neighbouring columns let it read B and write C in vectors.
        shapes = product((1, 2, 4, 8, 16, 32), (4, 2, 1))
        grids = [(WarpGrid.choose(gemm, rows, 32 // rows * run), rows, run) for rows, run in shapes]
        grid, rows, run = min(
            ((grid, rows, run) for grid, rows, run in grids if grid),
            key=lambda found: (found[0].work, found[0].m // found[1] + found[0].n * found[1] // 32),
        )
        across = 32 // rows
        atom = Layout([[(rows, across, "lane")], [(across, 1, "lane"), (run, 1, "reg")]])
        narrow = "float" in gemm.c.dtype and gemm.c.bits < 32
        return MmaPlan(
            "fma",
            InShared(gemm.a.dtype, gemm.a.k_major),
            InShared(gemm.b.dtype, gemm.b.k_major),
            InRegisters(gemm.c.dtype, grid.c(atom)),
            gemm.k,
            cost=grid.work * gemm.k / target.machine.fma_lanes + _LAST_RESORT,
            slow="plain FMA instructions do the work, not tensor cores",
            # Narrow floats are multiplied and added in float32, and rounded once for each term.
            detail="float32" if narrow else gemm.c.dtype,
        )

    def emit(self, plan: MmaPlan, operands: Operands, out: Builder) -> None:
        layout, dtype, wide = plan.c.layout, plan.c.dtype, plan.detail
        with out.loop(plan.k, unroll=False) as k:
            a = operands.a.fetch(layout.select([0, None]), k)
            b = operands.b.fetch(layout.select([1, None]), k)
            with out.loop(layout.extent("reg"), unroll=True) as register:
                row, column = layout.element(reg=register)
                term = cast(a.get(row, 0), wide) * cast(b.get(column, 0), wide)
                total = cast(operands.c.get(row, column), wide) + term
                operands.c.set(row, column, cast(total, dtype))
