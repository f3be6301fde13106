"""A tilegen plug-in for `mma.m8n8k4` on float16, which neither tilegen nor its simulator knows.

It is the first tensor-core instruction. A warp is four groups of eight lanes, and each group
multiplies 8 x 4 by 4 x 8 on its own (PTX ISA 9.7.14.5.1). Here they stand two by two.
"""

import numpy as np

from tilegen import sim
from tilegen.emitters import (
    Builder,
    Declined,
    GemmRequest,
    InOut,
    InRegisters,
    InShared,
    Layout,
    MmaPlan,
    Operands,
    Target,
    WarpGrid,
    round_up,
)

OPCODE = "mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32"

# A digit (extent, stride, axis) of an index. Bits 2 and 3 of a lane pick its group.
DOWN, ACROSS, UPPER = (2, 4, "lane"), (2, 8, "lane"), (2, 16, "lane")
A = Layout([[DOWN, UPPER, (4, 1, "lane")], [(4, 1, "reg")]], replicas=[ACROSS])
B = Layout([[ACROSS, UPPER, (4, 1, "lane")], [(4, 1, "reg")]], replicas=[DOWN])
C = Layout(
    [
        [DOWN, UPPER, (2, 2, "reg"), (2, 1, "lane")],
        [ACROSS, (2, 4, "reg"), (2, 2, "lane"), (2, 1, "reg")],
    ]
)


class QuadMma:
    name = "quad"

    def plan(self, gemm: GemmRequest, target: Target) -> MmaPlan | Declined:
        if gemm.dtypes != ("float16", "float16", "float32"):
            return Declined("multiplies only float16, into float32")
        if gemm.c.space != "registers":
            return Declined("accumulates in registers. Use T.alloc_fragment.")
        grid, k = WarpGrid.choose(gemm, 16, 16), round_up(gemm.k, 4)
        return MmaPlan(
            OPCODE,
            a=InShared("float16", gemm.a.k_major),
            b=InShared("float16", gemm.b.k_major),
            c=InRegisters("float32", grid.c(C)),
            k=k,
            # Dearer than mma.sync, so it runs only where an author asks for it by name.
            cost=grid.work * k / 16,
            slow=grid.waste,
            detail=grid,
        )

    def emit(self, plan: MmaPlan, operands: Operands, out: Builder) -> None:
        grid = plan.detail
        with out.loop(plan.k // 4) as step:
            a = operands.a.fetch(grid.a(A, 4), step * 4)
            b = operands.b.fetch(grid.b(B, 4), step * 4)
            for row in range(0, grid.m, 16):
                for column in range(0, grid.n, 16):
                    out.ptx(
                        OPCODE + " {0}, {1}, {2}, {0}",
                        InOut(operands.c.registers(row, column, 8)),
                        a.registers(row, 0, 4),
                        b.registers(column, 0, 4),
                    )


@sim.instruction(OPCODE)
def simulate(warp: sim.Warp) -> None:
    """From the manual's formulas, not from the layouts above, so that each checks the other."""
    a, b = (warp.read(operand, np.float16).astype(np.float32) for operand in (1, 2))
    lane, i = np.arange(32)[:, None], np.arange(8)
    row = (lane & 1) + (i & 2) + 4 * (lane >= 16)
    column = (i & 4) + (lane & 2) + (i & 1)

    def holder(index):
        """The lane of the same group that has this row of A, or this column of B."""
        return (lane & 12) + index % 4 + 16 * (index // 4)

    products = (a[holder(row)] * b[holder(column)]).sum(-1)
    warp.write(0, warp.read(3, np.float32) + products)
    warp.count_flops(2 * 4 * 8 * 8 * 4)
