"""GEMM by `wgmma`: each warpgroup multiplies shared tiles, or registers by a shared tile."""

from __future__ import annotations

from dataclasses import replace

from tvm import tirx

from tilegen.emitters import (
    Builder,
    Declined,
    GemmRequest,
    InOut,
    InRegisters,
    InShared,
    MmaPlan,
    Operands,
    Out,
    SharedOperand,
    WarpGrid,
    round_up,
)
from tilegen.emitters.mma_sync import NEEDS_TF32, as_fp8
from tilegen.hardware.atoms import F32, K_BITS, WGMMA_M, NoAtom, select_wgmma
from tilegen.hardware.descriptors import SwizzleMode, WgmmaDescriptor
from tilegen.hardware.dtypes import DTYPES
from tilegen.hardware.targets import Target
from tilegen.ir.expr import constant
from tilegen.layout.fragments import wgmma_a, wgmma_accumulator

#: Multiply-adds of 16-bit operands in a cycle of one H100 multiprocessor.
_RATE = 4096


def described(dtype: str, k_major: bool, extent: int) -> InShared:
    """An operand read by descriptors. Along M or N, each instruction takes whole swizzle rows."""
    modes = SwizzleMode.B128, SwizzleMode.B64, SwizzleMode.B32, SwizzleMode.NONE
    size_bytes = extent * DTYPES[dtype].bits // 8
    return InShared(
        dtype, k_major, tuple(m for m in modes if k_major or size_bytes % m.width_bytes == 0)
    )


class Wgmma:
    name = "wgmma"

    def plan(self, gemm: GemmRequest, target: Target) -> MmaPlan | Declined:
        if not target.has_wgmma:
            return Declined("needs sm_90a", absent=True)
        if gemm.c.space == "tensor" or gemm.pair or gemm.scale_a:
            return Declined("has no tensor memory, block pairs or block scales", absent=True)
        if gemm.warps % 4 or gemm.first_warp % 4:
            return Declined(
                f"needs whole warpgroups, not {32 * gemm.warps} threads from {32 * gemm.first_warp} "
                "on. Use a multiple of 128 threads."
            )
        if F32 in (gemm.a.dtype, gemm.b.dtype) and not gemm.tf32:
            return Declined(NEEDS_TF32)
        a, b = as_fp8(gemm.a.dtype, gemm.b.dtype, packed=False)
        bits = DTYPES[a].bits
        k = round_up(gemm.k, K_BITS // bits)
        # Warpgroups that are stacked along M each read A once, and share every read of B.
        request = replace(gemm, policy="full_row") if gemm.policy == "square" else gemm
        grid = WarpGrid.choose(request, WGMMA_M, 8, unit=4, pad=False)
        shape = (grid.m, grid.n, k) if grid else (gemm.m, gemm.n, k)
        atom = select_wgmma(a, b, gemm.c.dtype, shape, target)
        if isinstance(atom, NoAtom):
            return Declined(str(atom), absent=bits == 64)
        assert grid
        a_place: InShared | InRegisters = InRegisters(a, grid.a(wgmma_a(atom.k, bits), k))
        if gemm.a.space != "registers":
            a_place = described(a, gemm.a.k_major or not atom.has_transposes, atom.m)
        return MmaPlan(
            atom.ptx,
            a_place,
            described(b, gemm.b.k_major or not atom.has_transposes, atom.n),
            InRegisters(atom.d, grid.c(wgmma_accumulator(atom.n))),
            k,
            cost=grid.work * k * bits / 16 / _RATE,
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

        def issue(k: object, keep: object) -> None:
            for row in range(0, grid.m, atom.m):
                for column in range(0, grid.n, atom.n):
                    c = operands.c.registers(row, column, atom.n // 2)
                    out.ptx(
                        atom.ptx,
                        # An accumulator that is discarded need not stay alive until here.
                        Out(c) if keep == 0 and isinstance(keep, int) else InOut(c),
                        a.descriptor(WgmmaDescriptor, first_row + row, k)
                        if isinstance(a, SharedOperand)
                        else a.registers(row, k, atom.k // 2),
                        b.descriptor(WgmmaDescriptor, first_column + column, k),
                        keep,
                        *flags,
                    )

        known = constant(operands.clear)
        if known != 0:
            issue(0, 0 if known else tirx.Not(operands.clear))
        with out.loop(plan.k // atom.k - (known != 0), unroll=True) as step:
            issue((step + int(known != 0)) * atom.k, 1)
