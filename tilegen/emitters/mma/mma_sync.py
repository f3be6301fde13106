"""GEMM by `mma.sync`: each warp multiplies fragments that it holds in registers."""

from __future__ import annotations

from typing import Any

from tilegen.emitters import (
    Builder,
    Declined,
    Expr,
    GemmRequest,
    InOut,
    InRegisters,
    InShared,
    Layout,
    Matrix,
    MmaPlan,
    Operands,
    RegisterOperand,
    SharedOperand,
    Target,
    WarpGrid,
    fragments,
    hardware,
    round_up,
)

_SCALES_PER_WORD = 4


class MmaSync:
    name = "mma.sync"

    def plan(self, gemm: GemmRequest, target: Target) -> MmaPlan | Declined:
        if gemm.c.space == "tensor" or gemm.pair:
            return Declined("its accumulator is in the registers of one block", absent=True)
        atom = _choose_atom(gemm, target)
        if isinstance(atom, hardware.NoAtom):
            return Declined(str(atom))
        if refusal := gemm.refusal_of_tf32():
            return refusal
        grid = WarpGrid.choose(gemm, atom.m, atom.n)
        assert grid
        k, bits = round_up(gemm.k, atom.k), atom.element_bits

        def place(matrix: Matrix, dtype: str, layout: Layout) -> InShared | InRegisters:
            if matrix.space == "registers":
                return InRegisters(dtype, layout)
            # ldmatrix transposes only 16-bit elements, and narrower ones would come byte by byte.
            return InShared(dtype, matrix.k_major or bits < 16)

        scale_a = scale_b = None
        if scaling := atom.scaling:
            count = k // scaling.block
            scale_a = InRegisters(
                scaling.dtype, grid.a(fragments.mma_scale_a(_SCALES_PER_WORD), count)
            )
            scale_b = InRegisters(
                scaling.dtype, grid.b(fragments.mma_scale_b(_SCALES_PER_WORD), count)
            )
        # After Ada, ptxas widens 4-bit integers before each instruction.
        emulated = bits == 4 and not atom.scaling and target.capability >= 90
        widened = f"{target} runs 4-bit integers as 8-bit ones" * emulated
        return MmaPlan(
            atom.ptx,
            place(gemm.a, atom.a, grid.a(fragments.mma_a(atom.m, atom.k, bits), k)),
            place(gemm.b, atom.b, grid.b(fragments.mma_b(atom.k, bits), k)),
            InRegisters(atom.d, grid.c(fragments.mma_c(atom.m))),
            k,
            cost=grid.work * k * (8 if emulated else bits) / 16 / target.machine.mma_sync_fmas,
            scale_a=scale_a,
            scale_b=scale_b,
            slow="; ".join(filter(None, [grid.waste, widened])),
            detail=(atom, grid),
        )

    def emit(self, plan: MmaPlan, operands: Operands, out: Builder) -> None:
        atom, grid = plan.detail
        a_step = grid.a(fragments.mma_a(atom.m, atom.k, atom.element_bits), atom.k)
        b_step = grid.b(fragments.mma_b(atom.k, atom.element_bits), atom.k)
        # C is both the first operand and the fourth.
        code = atom.ptx + " {0}, {1}, {2}, {0}" + ", {3}, {4}, {5}, {6}" * bool(atom.scaling)
        for k in range(0, plan.k, atom.k):
            (a, a_k), (b, b_k) = (
                in_registers(operands.a, a_step, k),
                in_registers(operands.b, b_step, k),
            )
            with (
                out.loop(grid.m // atom.m, unroll=True) as i,
                out.loop(grid.n // atom.n, unroll=True) as j,
            ):
                row, column = i * atom.m, j * atom.n
                out.ptx(
                    code,
                    InOut(operands.c.registers(row, column, atom.m * atom.n // 32)),
                    a.words(row, a_k, atom.m * atom.k // 32),
                    b.words(column, b_k, atom.n * atom.k // 32),
                    *_scales(atom, operands.scale_a, row, k),
                    *_scales(atom, operands.scale_b, column, k),
                )


def in_registers(
    operand: SharedOperand | RegisterOperand, step: Layout, k: int
) -> tuple[RegisterOperand, int]:
    """Registers that hold one step along K, and the column at which it starts in them."""
    return (operand.fetch(step, k), 0) if isinstance(operand, SharedOperand) else (operand, k)


def _scales(atom: hardware.MmaSyncAtom, scales: RegisterOperand, row: Expr, k: int) -> list[Any]:
    """The word with the scales of a step, then `{byte-id, thread-id}` (PTX ISA 9.7.14.3)."""
    if not atom.scaling:
        return []
    word, byte = divmod(k // atom.scaling.block, _SCALES_PER_WORD)
    return [*scales.registers(row, word * _SCALES_PER_WORD, _SCALES_PER_WORD), [byte, 0]]


def _choose_atom(gemm: GemmRequest, target: Target) -> hardware.MmaSyncAtom | hardware.NoAtom:
    def operand_dtype(matrix: Matrix) -> str:
        if target.capability >= 120 and matrix.bits == 6:
            return matrix.dtype
        if gemm.scaling or "int" in matrix.dtype:
            return matrix.dtype if gemm.a.bits == gemm.b.bits == 4 else matrix.byte_dtype
        emulated = "float8" in matrix.byte_dtype and target.capability < 89
        return "float16" if emulated else matrix.byte_dtype

    a, b = operand_dtype(gemm.a), operand_dtype(gemm.b)
    m = 8 if a == "float64" and (target.capability < 90 or gemm.m < 16) else 16
    # The least K spans 16 bytes of a row, but 32 with scales or 6-bit elements, and 4 doubles.
    bits = {Matrix(dtype, "registers").bits for dtype in (a, b)}
    step = max(128 // max(bits), 4)
    if gemm.scaling or 6 in bits:
        step = 64 if bits == {4} else 32
    shape = m, 8, round_up(gemm.k, step)
    return hardware.select_mma_sync(a, b, gemm.c.dtype, shape, target, scaling=gemm.scaling)
