"""A tilegen plug-in for `mma.m8n8k16` on 8-bit integers, which CONTRIBUTING.md walks through.

The built-in emitter pads a tile to 16 rows. This instruction has 8, so it halves the tensor cores'
work where a GEMM has few rows, as in decoding.
"""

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

TYPES = {"int8": "s8", "uint8": "u8"}

# PTX ISA 9.7.14.5.3. Each index is a list of digits (extent, stride, axis), the highest first.
GROUP, IN_GROUP = (8, 4, "lane"), (4, 1, "lane")
A = Layout([[GROUP], [IN_GROUP, (4, 1, "reg")]])
B = Layout([[GROUP], [IN_GROUP, (4, 1, "reg")]])
C = Layout([[GROUP], [IN_GROUP, (2, 1, "reg")]])


class ShortMma:
    name = "short"

    def plan(self, gemm: GemmRequest, target: Target) -> MmaPlan | Declined:
        a, b, c = gemm.dtypes
        if a not in TYPES or b not in TYPES or c != "int32":
            return Declined("multiplies only 8-bit integers, into int32")
        if gemm.c.space != "registers":
            return Declined("accumulates in registers. Use T.alloc_fragment.")
        grid, k = WarpGrid.choose(gemm, 8, 8), round_up(gemm.k, 16)
        return MmaPlan(
            f"mma.sync.aligned.m8n8k16.row.col.s32.{TYPES[a]}.{TYPES[b]}.s32",
            a=InShared(a, k_major=True),
            b=InShared(b, k_major=True),
            c=InRegisters(c, grid.c(C)),
            k=k,
            # The machine's rate is for 16-bit elements, and 8-bit ones go twice as fast.
            cost=grid.work * k / (2 * target.machine.mma_sync_fmas),
            slow=grid.waste,
            detail=grid,
        )

    def emit(self, plan: MmaPlan, operands: Operands, out: Builder) -> None:
        grid = plan.detail
        for k in range(0, plan.k, 16):
            a = operands.a.fetch(grid.a(A, 16), k)
            b = operands.b.fetch(grid.b(B, 16), k)
            for row in range(0, grid.m, 8):
                for column in range(0, grid.n, 8):
                    out.ptx(
                        plan.instruction + " {0}, {1}, {2}, {0}",
                        InOut(operands.c.registers(row, column, 2)),
                        a.registers(row, 0, 4),
                        b.registers(column, 0, 4),
                    )
