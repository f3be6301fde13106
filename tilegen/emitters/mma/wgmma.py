"""GEMM by `wgmma`: each warpgroup multiplies shared tiles, or registers by a shared tile."""

from __future__ import annotations

from dataclasses import replace

from tilegen.emitters import (
    Builder,
    Declined,
    Expr,
    GemmRequest,
    InOut,
    InRegisters,
    InShared,
    MmaPlan,
    Operands,
    Out,
    SharedOperand,
    Target,
    WarpGrid,
    constant,
    fragments,
    hardware,
    round_up,
)


class Wgmma:
    name = "wgmma"

    def plan(self, gemm: GemmRequest, target: Target) -> MmaPlan | Declined:
        if not target.has_wgmma:
            return Declined("needs sm_90a", absent=True)
        if gemm.c.space == "tensor" or gemm.pair or gemm.scaling:
            return Declined("has no tensor memory, block pairs or block scales", absent=True)
        if gemm.warps % 4 or gemm.first_warp % 4:
            threads = f"{32 * gemm.warps} threads from {32 * gemm.first_warp} on"
            return Declined(f"needs whole warpgroups, not {threads}. Use a multiple of 128.")
        a, b, d = gemm.a.byte_dtype, gemm.b.byte_dtype, gemm.c.dtype
        least = hardware.select_wgmma(a, b, d, (64, 16, 32), target)
        if isinstance(least, hardware.NoAtom):
            return Declined(str(least), absent=gemm.a.bits == 64)
        if refusal := gemm.refusal_of_tf32():
            return refusal
        k, bits = round_up(gemm.k, least.k), least.element_bits
        # Warpgroups that are stacked along M each read A once, and share every read of B.
        request = replace(gemm, policy="full_row") if gemm.policy == "square" else gemm
        grid = WarpGrid.choose(request, least.m, 8, unit=4, pad=False)
        shape = (grid.m, grid.n, k) if grid else (gemm.m, gemm.n, k)
        registers = gemm.registers - 4 * (gemm.a.space == "registers")
        atom = hardware.select_wgmma(a, b, d, shape, target, registers=registers)
        if isinstance(atom, hardware.NoAtom):
            return Declined(str(atom))
        assert grid
        a_place: InShared | InRegisters = InRegisters(a, grid.a(fragments.wgmma_a(atom.k, bits), k))
        if gemm.a.space != "registers":
            a_place = InShared.described(a, gemm.a.k_major or not atom.has_transposes, atom.m)
        return MmaPlan(
            atom.ptx,
            a_place,
            InShared.described(b, gemm.b.k_major or not atom.has_transposes, atom.n),
            InRegisters(atom.d, grid.c(fragments.wgmma_accumulator(atom.n))),
            k,
            cost=grid.work * k * bits / 16 / target.machine.tensor_fmas,
            completion="group",
            clears=True,
            negates=atom.has_signs,
            slow=grid.waste,
            detail=(atom, grid),
        )

    @staticmethod
    def corner(grid: WarpGrid, out: Builder) -> tuple[Expr, Expr]:
        """The first row and column of this warpgroup's piece of C."""
        group = out.warp // 4
        row = out.let(group % grid.rows * grid.m, "row")
        return row, out.let(group // grid.rows % grid.columns * grid.n, "column")

    @staticmethod
    def flags(atom: hardware.WgmmaAtom, operands: Operands) -> list[int]:
        """The instruction's last operands, which negate and transpose."""
        flags = []
        if atom.has_signs:
            flags += [-1 if operands.negate_a else 1, -1 if operands.negate_b else 1]
        if atom.has_transposes:
            shared = (x for x in (operands.a, operands.b) if isinstance(x, SharedOperand))
            flags += [int(not x.k_major) for x in shared]
        return flags

    def emit(self, plan: MmaPlan, operands: Operands, out: Builder) -> None:
        atom, grid = plan.detail
        a, b = operands.a, operands.b
        (first_row, first_column), flags = self.corner(grid, out), self.flags(atom, operands)

        def issue(k: Expr, keep: Expr) -> None:
            # An accumulator that is discarded need not stay alive until here.
            role = Out if constant(keep) == 0 else InOut
            for row in range(0, grid.m, atom.m):
                for column in range(0, grid.n, atom.n):
                    out.ptx(
                        atom.ptx,
                        role(operands.c.registers(row, column, atom.n // 2)),
                        a.descriptor(hardware.WgmmaDescriptor, first_row + row, k)
                        if isinstance(a, SharedOperand)
                        else a.words(row, k, atom.k // 2),
                        b.descriptor(hardware.WgmmaDescriptor, first_column + column, k),
                        keep,
                        *flags,
                    )

        known = constant(operands.clear)
        peeled = int(known != 0)
        if peeled:
            issue(0, 0 if known else operands.accumulate)
        with out.loop(plan.k // atom.k - peeled, unroll=True) as step:
            issue((step + peeled) * atom.k, 1)
