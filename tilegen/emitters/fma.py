"""GEMM by plain multiply-adds, for any shape and any types."""

from __future__ import annotations

from itertools import product

from tvm import tirx

from tilegen.emitters import (
    Builder,
    Declined,
    GemmRequest,
    InRegisters,
    InShared,
    MmaPlan,
    Operands,
    WarpGrid,
)
from tilegen.hardware.dtypes import DTYPES
from tilegen.hardware.targets import Target
from tilegen.ir.expr import cast
from tilegen.layout.core import LANE, REG, Layout

#: Multiply-adds in a cycle of one multiprocessor, allowing for the loads that feed them.
_RATE = 32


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
        atom = Layout([[(rows, 32 // rows, LANE)], [(32 // rows, 1, LANE), (run, 1, REG)]])
        return MmaPlan(
            "fma",
            InShared(gemm.a.dtype, gemm.a.k_major),
            InShared(gemm.b.dtype, gemm.b.k_major),
            InRegisters(gemm.c.dtype, grid.c(atom)),
            gemm.k,
            cost=grid.work * gemm.k / _RATE + 1e6,
            slow="plain FMA instructions do the work, not tensor cores",
        )

    def emit(self, plan: MmaPlan, operands: Operands, out: Builder) -> None:
        layout, dtype = plan.c.layout, plan.c.dtype
        # Narrow floats are multiplied and added in float32, and rounded once for each term.
        narrow = DTYPES[dtype].kind == "float" and DTYPES[dtype].bits < 32
        wide = "float32" if narrow else dtype
        with out.loop(plan.k, unroll=False) as k:
            a = operands.a.fetch(layout.select([0, None]), k)
            b = operands.b.fetch(layout.select([1, None]), k)
            with out.loop(layout.extent(REG), unroll=True) as register:
                row, column = layout.element(reg=register)
                term = tirx.Mul(cast(a.get(row, 0), wide), cast(b.get(column, 0), wide))
                total = tirx.Add(cast(operands.c.get(row, column), wide), term)
                operands.c.set(row, column, cast(total, dtype))
