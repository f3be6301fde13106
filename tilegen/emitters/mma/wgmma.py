"""GEMM by `wgmma`: each warpgroup multiplies shared tiles, or registers by a shared tile."""

from __future__ import annotations

from dataclasses import replace

from tvm import tirx

from tilegen.emitters.asm import InOut, Out
from tilegen.emitters.builder import Builder
from tilegen.emitters.mma.operands import Operands, SharedOperand
from tilegen.emitters.mma.protocol import Declined, GemmRequest, InRegisters, InShared, MmaPlan
from tilegen.emitters.mma.warp_grid import WarpGrid, round_up
from tilegen.hardware import NoAtom, WgmmaDescriptor, select_wgmma
from tilegen.hardware.targets import Target
from tilegen.ir.expr import Expr, constant
from tilegen.layout.fragments import wgmma_a, wgmma_accumulator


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
        least = select_wgmma(a, b, d, (64, 16, 32), target)
        if isinstance(least, NoAtom):
            return Declined(str(least), absent=gemm.a.bits == 64)
        if refusal := gemm.refusal_of_tf32():
            return refusal
        k, bits = round_up(gemm.k, least.k), least.element_bits
        # Warpgroups that are stacked along M each read A once, and share every read of B.
        request = replace(gemm, policy="full_row") if gemm.policy == "square" else gemm
        grid = WarpGrid.choose(request, least.m, 8, unit=4, pad=False)
        shape = (grid.m, grid.n, k) if grid else (gemm.m, gemm.n, k)
        registers = gemm.registers - 4 * (gemm.a.space == "registers")
        atom = select_wgmma(a, b, d, shape, target, registers=registers)
        if isinstance(atom, NoAtom):
            return Declined(str(atom))
        assert grid
        a_place: InShared | InRegisters = InRegisters(a, grid.a(wgmma_a(atom.k, bits), k))
        if gemm.a.space != "registers":
            a_place = InShared.described(a, gemm.a.k_major or not atom.has_transposes, atom.m)
        return MmaPlan(
            atom.ptx,
            a_place,
            InShared.described(b, gemm.b.k_major or not atom.has_transposes, atom.n),
            InRegisters(atom.d, grid.c(wgmma_accumulator(atom.n))),
            k,
            cost=grid.work * k * bits / 16 / target.machine.tensor_fmas,
            completion="group",
            clears=True,
            negates=atom.has_signs,
            slow=grid.waste,
            detail=(atom, grid),
        )

    def emit(self, plan: MmaPlan, operands: Operands, out: Builder) -> None:
        atom, grid = plan.detail
        a, b, group = operands.a, operands.b, out.warp // 4
        first_row = out.let(group % grid.rows * grid.m, "row")
        first_column = out.let(group // grid.rows % grid.columns * grid.n, "column")
        flags = []
        if atom.has_signs:
            flags += [-1 if operands.negate_a else 1, -1 if operands.negate_b else 1]
        if atom.has_transposes:
            flags += [int(not x.k_major) for x in (a, b) if isinstance(x, SharedOperand)]

        def issue(k: Expr, keep: Expr) -> None:
            # An accumulator that is discarded need not stay alive until here.
            role = Out if constant(keep) == 0 else InOut
            for row in range(0, grid.m, atom.m):
                for column in range(0, grid.n, atom.n):
                    out.ptx(
                        atom.ptx,
                        role(operands.c.registers(row, column, atom.n // 2)),
                        a.descriptor(WgmmaDescriptor, first_row + row, k)
                        if isinstance(a, SharedOperand)
                        else a.words(row, k, atom.k // 2),
                        b.descriptor(WgmmaDescriptor, first_column + column, k),
                        keep,
                        *flags,
                    )

        known = constant(operands.clear)
        peeled = int(known != 0)
        if peeled:
            issue(0, 0 if known else tirx.Not(operands.clear))
        with out.loop(plan.k // atom.k - peeled, unroll=True) as step:
            issue((step + peeled) * atom.k, 1)
