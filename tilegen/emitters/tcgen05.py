"""GEMM by `tcgen05.mma`: one thread issues, and the accumulator is in tensor memory.

A is read from shared memory (SS) or from tensor memory (TS), as the author holds it; a fragment
goes to tensor memory.
"""

from __future__ import annotations

from tvm import tirx

from tilegen.emitters import (
    Address,
    Builder,
    Declined,
    GemmRequest,
    InShared,
    InTensorMemory,
    MmaPlan,
    Operands,
    SharedOperand,
    round_up,
)
from tilegen.emitters.mma_sync import NEEDS_TF32, as_fp8
from tilegen.emitters.wgmma import described
from tilegen.hardware.atoms import E2M1, E8M0, F32, K_BITS, NoAtom, Scaling, Tcgen05Atom
from tilegen.hardware.atoms import select_tcgen05 as select
from tilegen.hardware.descriptors import SwizzleMode, Tcgen05Descriptor, instruction_descriptor
from tilegen.hardware.dtypes import DTYPES
from tilegen.hardware.targets import Target
from tilegen.ir.expr import Expr, as_expr, cast, const
from tilegen.layout.algebra import side_by_side
from tilegen.layout.tmem import tmem_a, tmem_accumulator, tmem_scales

#: Multiply-adds of 16-bit operands in a cycle of one B200 multiprocessor.
_RATE = 8192
#: Where the scale ids of A and of B lie in the instruction descriptor (PTX ISA 9.7.16.4.2).
_SCALE_ID_BITS = 29, 4


class Tcgen05:
    def __init__(self, *, weight_stationary: bool = False) -> None:
        self.name = "tcgen05.ws" if weight_stationary else "tcgen05"
        self._weight_stationary = weight_stationary

    def plan(self, gemm: GemmRequest, target: Target) -> MmaPlan | Declined:
        if not target.has_tcgen05:
            return Declined("needs sm_100a or sm_103a", absent=True)
        if gemm.c.space != "tensor" and gemm.warps % 4:
            return Declined(
                f"{32 * gemm.warps} threads cannot read all of tensor memory. "
                "Use a multiple of 128 threads."
            )
        if F32 in (gemm.a.dtype, gemm.b.dtype) and not gemm.tf32 and gemm.c.space != "tensor":
            return Declined(NEEDS_TF32)
        atom = self._choose_atom(gemm, target)
        if isinstance(atom, NoAtom):
            return Declined(str(atom), absent=self._weight_stationary or gemm.a.dtype == "float64")
        k, rows, bits = round_up(gemm.k, atom.k), atom.m // atom.cta_group, atom.element_bits
        form = {"cta_group": atom.cta_group, "weight_stationary": atom.weight_stationary}
        a: InShared | InTensorMemory = _in_shared(atom.a, not atom.a_mn_major, rows)
        if gemm.a.space != "shared":
            layout = side_by_side(tmem_a(atom.m, k, bits, **form), (gemm.m // rows, 1), bits)
            a = InTensorMemory(atom.a, layout)
        c_bits = DTYPES[atom.d].bits
        c = tmem_accumulator(atom.m, atom.n, c_bits, **form)
        scales: list[InTensorMemory | None] = [None, None]
        if atom.scaling:
            count, halved = -(-k // atom.scaling.block), gemm.pair and atom.m == 128
            for_a = side_by_side(tmem_scales(rows, count), (gemm.m // rows, 1), 8)
            for_b = side_by_side(
                tmem_scales(atom.n, count, halved=halved), (gemm.n // atom.n, 1), 8
            )
            scales = [InTensorMemory(atom.scaling.dtype, layout) for layout in (for_a, for_b)]
        # An instruction takes as long with fewer than 128 rows to a block.
        work = gemm.m // rows * 128 * gemm.n * (1.01 if self._weight_stationary else 1)
        return MmaPlan(
            f"{atom.ptx} m{atom.m}n{atom.n}k{atom.k} {'SS' if gemm.a.space == 'shared' else 'TS'}",
            a,
            _in_shared(atom.b, not atom.b_mn_major, atom.n // atom.cta_group),
            InTensorMemory(atom.d, side_by_side(c, (gemm.m // rows, gemm.n // atom.n), c_bits)),
            k,
            cost=work * k * bits / 16 / _RATE,
            completion="barrier",
            clears=True,
            negates=atom.kind != "i8",
            scale_a=scales[0],
            scale_b=scales[1],
            detail=(atom, gemm),
        )

    def _choose_atom(self, gemm: GemmRequest, target: Target) -> Tcgen05Atom | NoAtom:
        scaling = None
        if gemm.scale_a and gemm.scale_b:
            scaling = Scaling(gemm.scale_a.dtype, gemm.scale_blocks[0])
            if gemm.scale_a.space == "tensor":
                # The author's words hold four e8m0 bytes, each of which may serve several MMAs.
                coarse = gemm.a.dtype != E2M1 and not any(b % 32 for b in gemm.scale_blocks)
                scaling = Scaling(E8M0, 32 if coarse else scaling.block)
            elif gemm.scale_a.dtype != gemm.scale_b.dtype or len(set(gemm.scale_blocks)) > 1:
                return NoAtom("A and B have different kinds of scales", "Give them the same.")
        a, b = as_fp8(gemm.a.dtype, gemm.b.dtype, packed=scaling is not None)
        bits, blocks = DTYPES[a].bits, 2 if gemm.pair else 1
        atom = select(
            a,
            b,
            gemm.c.dtype,
            (gemm.m * blocks, gemm.n, round_up(gemm.k, K_BITS // bits)),
            target,
            cta_group=blocks,
            weight_stationary=self._weight_stationary,
            a_mn_major=not gemm.a.k_major and gemm.a.space == "shared" and bits >= 8,
            b_mn_major=not gemm.b.k_major
            and bits >= 8
            and gemm.n % ((8 if bits == 16 else 32) * blocks) == 0,
            scaling=scaling,
        )
        if isinstance(atom, Tcgen05Atom) and atom.n != gemm.n:
            if gemm.pair or (scaling and atom.n % 128):
                return NoAtom(f"N = {gemm.n} needs several instructions", "Try N = 256.")
        return atom

    def emit(self, plan: MmaPlan, operands: Operands, out: Builder) -> None:
        atom, gemm = plan.detail
        a, b = operands.a, operands.b
        signs = {"negate_a": operands.negate_a, "negate_b": operands.negate_b}
        shape = const(instruction_descriptor(atom, **signs).encode(), "uint32")
        for k in range(0, plan.k, atom.k):
            for row in range(0, gemm.m, atom.m // atom.cta_group):
                for column in range(0, gemm.n, atom.n):
                    ids, scales = _scales(operands, gemm, row, column, k)
                    out.ptx(
                        atom.ptx,
                        Address(operands.c.address(row, column)),
                        a.descriptor(Tcgen05Descriptor, row, k)
                        if isinstance(a, SharedOperand)
                        else Address(a.address(row, k)),
                        b.descriptor(Tcgen05Descriptor, column, k),
                        shape | ids,
                        *scales,
                        as_expr(True) if k else tirx.Not(operands.clear),
                    )


def _in_shared(dtype: str, k_major: bool, extent: int) -> InShared:
    if dtype == F32 and not k_major:
        return InShared(dtype, k_major, (SwizzleMode.B128_ATOM32,))
    return described(dtype, k_major, extent)


def _scales(
    operands: Operands, gemm: GemmRequest, row: int, column: int, k: int
) -> tuple[Expr, list[Address]]:
    """The scale ids as bits of the instruction descriptor, and the scales' addresses."""
    ids, addresses = const(0, "uint32"), []
    if operands.scale_a is not None:
        sides = (operands.scale_a, operands.scale_b), (row, column)
        for scales, at, block, low in zip(*sides, gemm.scale_blocks, _SCALE_ID_BITS, strict=True):
            scale = as_expr(operands.k_start + k) // block
            ids |= cast(scale % 4, "uint32") << const(low, "uint32")
            addresses.append(Address(scales.address(at, scale // 4 * 4 % scales.columns)))
    return ids, addresses
