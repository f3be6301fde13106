"""GEMM by `mma.sync`: each warp multiplies fragments that it holds in registers."""

from __future__ import annotations

from tilegen.emitters import (
    Builder,
    Declined,
    GemmRequest,
    InOut,
    InRegisters,
    InShared,
    Matrix,
    MmaPlan,
    Operands,
    SharedOperand,
    WarpGrid,
    round_up,
)
from tilegen.hardware.atoms import (
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    F16,
    F32,
    F64,
    FP8,
    MmaSyncAtom,
    NoAtom,
    Scaling,
    select_mma_sync,
)
from tilegen.hardware.dtypes import DTYPES
from tilegen.hardware.targets import Target
from tilegen.layout.core import Layout
from tilegen.layout.fragments import mma_a, mma_b, mma_c, mma_scale_a, mma_scale_b

#: Multiply-adds of 16-bit operands in a cycle of one A100 multiprocessor.
_RATE = 1024


class MmaSync:
    name = "mma.sync"

    def plan(self, gemm: GemmRequest, target: Target) -> MmaPlan | Declined:
        if gemm.c.space == "tensor" or gemm.pair:
            return Declined("its accumulator is in the registers of one block", absent=True)
        if F32 in (gemm.a.dtype, gemm.b.dtype) and not gemm.tf32:
            return Declined(NEEDS_TF32)
        atom = _choose_atom(gemm, target)
        if isinstance(atom, NoAtom):
            return Declined(str(atom))
        grid = WarpGrid.choose(gemm, atom.m, atom.n)
        assert grid
        k, bits = round_up(gemm.k, atom.k), atom.element_bits

        def place(matrix: Matrix, dtype: str, layout: Layout) -> InShared | InRegisters:
            if matrix.space == "registers":
                return InRegisters(dtype, layout)
            # ldmatrix transposes only 16-bit elements, and narrower ones would come byte by byte.
            return InShared(dtype, matrix.k_major or bits < 16)

        scales = [None, None]
        if atom.scaling and gemm.scale_a and gemm.scale_b:
            count, dtype = k // atom.scaling.block, atom.scaling.dtype
            layouts = grid.a(mma_scale_a(4), count), grid.b(mma_scale_b(4), count)
            scales = [InRegisters(dtype, layout) for layout in layouts]
        return MmaPlan(
            atom.ptx,
            place(gemm.a, atom.a, grid.a(mma_a(atom.m, atom.k, bits), k)),
            place(gemm.b, atom.b, grid.b(mma_b(atom.k, bits), k)),
            InRegisters(atom.d, grid.c(mma_c(atom.m))),
            k,
            cost=grid.work * k * bits / 16 / _RATE,
            scale_a=scales[0],
            scale_b=scales[1],
            slow=grid.waste,
            detail=(atom, grid),
        )

    def emit(self, plan: MmaPlan, operands: Operands, out: Builder) -> None:
        atom, grid = plan.detail
        a_atom, b_atom = mma_a(atom.m, atom.k, atom.element_bits), mma_b(atom.k, atom.element_bits)
        for k in range(0, plan.k, atom.k):
            (a, a_k), (b, b_k) = (
                (operand.fetch(layout, k), 0)
                if isinstance(operand, SharedOperand)
                else (operand, k)
                for operand, layout in (
                    (operands.a, grid.a(a_atom, atom.k)),
                    (operands.b, grid.b(b_atom, atom.k)),
                )
            )
            with (
                out.loop(grid.m // atom.m, unroll=True) as i,
                out.loop(grid.n // atom.n, unroll=True) as j,
            ):
                row, column = i * atom.m, j * atom.n
                c = operands.c.registers(row, column, atom.m * atom.n // 32)
                scales = []
                if atom.scaling:
                    scale = k // atom.scaling.block
                    for operand, at in ((operands.scale_a, row), (operands.scale_b, column)):
                        scales += [*operand.registers(at, scale // 4 * 4, 4), [scale % 4, 0]]
                out.ptx(
                    _template(atom, len(scales)),
                    InOut(c),
                    a.registers(row, a_k, atom.m * atom.k // 32),
                    b.registers(column, b_k, atom.n * atom.k // 32),
                    *scales,
                )


NEEDS_TF32 = (
    'float32 would be rounded to tf32. To allow that, pass {"tilegen.enable_tf32": True} '
    "in pass_configs."
)


def _template(atom: MmaSyncAtom, scale_operands: int) -> str:
    """C is both the first operand and the fourth."""
    positions = [0, 1, 2, 0, *range(3, 3 + scale_operands)]
    return f"{atom.ptx} {', '.join(f'{{{position}}}' for position in positions)}"


def as_fp8(a: str, b: str, *, packed: bool) -> tuple[str, str]:
    """e4m3 holds every 6- and 4-bit float, and multiplies as fast as they do unless `packed`."""
    if packed and a == b == E2M1:
        return a, b
    narrow = (E2M3, E3M2, E2M1)
    return E4M3 if a in narrow else a, E4M3 if b in narrow else b


def _choose_atom(gemm: GemmRequest, target: Target) -> MmaSyncAtom | NoAtom:
    scaling = None
    if gemm.scale_a and gemm.scale_b:
        if gemm.scale_a.dtype != gemm.scale_b.dtype or len(set(gemm.scale_blocks)) > 1:
            return NoAtom("A and B have different kinds of scales", "Give them the same.")
        scaling = Scaling(gemm.scale_a.dtype, gemm.scale_blocks[0])
    a, b = as_fp8(gemm.a.dtype, gemm.b.dtype, packed=scaling is not None)
    if a in FP8 and b in FP8 and target.capability < 89 and not scaling:
        a = b = F16
    m = 8 if a == F64 and (target.capability < 90 or gemm.m < 16) else 16
    step = max(128 // DTYPES[a].bits, 4) * (2 if scaling else 1)
    return select_mma_sync(
        a, b, gemm.c.dtype, (m, 8, round_up(gemm.k, step)), target, scaling=scaling
    )
