"""GEMM by `tcgen05.mma`: one thread issues, and the accumulator is in tensor memory.

A is read from shared memory (SS) or from tensor memory (TS), as the author holds it; a fragment
goes to tensor memory.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import product

from tvm import tirx

from tilegen.emitters.asm import Address
from tilegen.emitters.builder import Builder
from tilegen.emitters.mma.operands import Operands, SharedOperand
from tilegen.emitters.mma.protocol import Declined, GemmRequest, InShared, InTensorMemory, MmaPlan
from tilegen.emitters.mma.warp_grid import round_up
from tilegen.hardware import (
    NoAtom,
    Scaling,
    Tcgen05Atom,
    Tcgen05Descriptor,
    instruction_descriptor,
    select_tcgen05,
)
from tilegen.hardware.targets import Target
from tilegen.ir.expr import Expr, as_expr, cast, const
from tilegen.layout.algebra import side_by_side
from tilegen.layout.tmem import tmem_a, tmem_accumulator, tmem_columns, tmem_scales

#: Where the scale ids of A and of B lie in the instruction descriptor (PTX ISA 9.7.16.4.2).
_SCALE_ID_BITS = 29, 4
_SCALES_PER_WORD = 4
#: The columns of tensor memory (PTX ISA 9.7.16.1).
_COLUMNS = 512
_E8M0 = "float8_e8m0fnu"


class Tcgen05:
    def __init__(self, *, weight_stationary: bool = False) -> None:
        self.name = "tcgen05.ws" if weight_stationary else "tcgen05"
        self._weight_stationary = weight_stationary

    def plan(self, gemm: GemmRequest, target: Target) -> MmaPlan | Declined:
        if not target.has_tcgen05:
            return Declined("needs sm_100a or sm_103a", absent=True)
        # The weight-stationary form is for short tiles; that it declines others is no news.
        quiet = self._weight_stationary or gemm.a.bits == 64
        moved = (gemm.scale_a or gemm.c).space != "tensor" or gemm.a.space == "registers"
        if gemm.warps % 4 and moved:
            reason = f"{32 * gemm.warps} threads cannot reach all of tensor memory"
            return Declined(f"{reason}. Use a multiple of 128 threads.", quiet)
        atom = self._choose_atom(gemm, target)
        if isinstance(atom, NoAtom):
            return Declined(str(atom), quiet)
        if refusal := gemm.refusal_of_tf32():
            return replace(refusal, absent=quiet)
        k, rows, bits = round_up(gemm.k, atom.k), atom.m // atom.cta_group, atom.element_bits
        group, stationary = atom.cta_group, atom.weight_stationary
        a: InShared | InTensorMemory = InShared.described(atom.a, not atom.a_mn_major, rows)
        if gemm.a.space != "shared":
            one = tmem_a(atom.m, atom.k, bits, cta_group=group, weight_stationary=stationary)
            a = InTensorMemory(atom.a, side_by_side(one, (gemm.m // rows, k // atom.k), bits))
        c = tmem_accumulator(
            atom.m, atom.n, gemm.c.bits, cta_group=group, weight_stationary=stationary
        )
        counts = gemm.m // rows, gemm.n // atom.n
        c = side_by_side(c, counts, gemm.c.bits)
        if gemm.c.space != "tensor" and tmem_columns(c, gemm.c.bits) > _COLUMNS:
            if rows < 128:
                reason = f"M = {gemm.m} fills only part of tensor memory's lanes, and overflows it"
                return Declined(f"{reason}. Try M = {round_up(gemm.m, 128)}.", quiet)
            if gemm.c.bits < 32:
                reason = "a 16-bit sum takes 32 bits of tensor memory, and this tile overflows it"
                return Declined(f"{reason}. Try a smaller tile.", quiet)
        # An instruction takes as long with fewer than 128 rows to a block.
        work = counts[0] * 128 * gemm.n
        return MmaPlan(
            f"{atom.ptx} m{atom.m}n{atom.n}k{atom.k} {'SS' if gemm.a.space == 'shared' else 'TS'}",
            a,
            InShared.described(atom.b, not atom.b_mn_major, atom.n // group),
            InTensorMemory(atom.d, c),
            k,
            cost=work * k * bits / 16 / target.machine.tensor_fmas,
            completion="barrier",
            clears=True,
            negates=atom.kind != "i8",
            scale_a=_scale_place(atom, rows, counts[0], k, gemm.scale_blocks[0]),
            scale_b=_scale_place(atom, atom.n, counts[1], k, gemm.scale_blocks[1]),
            slow=_waste(gemm, atom),
            detail=(atom, gemm),
        )

    def _choose_atom(self, gemm: GemmRequest, target: Target) -> Tcgen05Atom | NoAtom:
        scaling, blocks = _scaling(gemm), 2 if gemm.pair else 1
        if isinstance(scaling, NoAtom):
            return scaling
        packed = scaling is not None and gemm.a.bits == gemm.b.bits == 4
        a, b = (gemm.a.dtype, gemm.b.dtype) if packed else (gemm.a.byte_dtype, gemm.b.byte_dtype)
        bits = 4 if packed else max(gemm.a.bits, 8)
        # An MN-major B that is too narrow for its layout is transposed instead.
        b_step = {16: 8, 8: 16, 32: 32}.get(bits, 0) * blocks
        atom = select_tcgen05(
            a,
            b,
            gemm.c.dtype,
            (gemm.m * blocks, gemm.n, round_up(gemm.k, 256 // bits)),
            target,
            cta_group=blocks,
            weight_stationary=self._weight_stationary,
            a_mn_major=not gemm.a.k_major and gemm.a.space == "shared" and not packed,
            b_mn_major=not gemm.b.k_major and b_step > 0 and gemm.n % b_step == 0,
            scaling=scaling,
        )
        if isinstance(atom, NoAtom):
            return atom
        if atom.n != gemm.n and (gemm.pair or (scaling and atom.n % 128)):
            return NoAtom(f"N = {gemm.n} needs several instructions", "Try N = 256.")
        if scaling and gemm.pair and atom.m == 128:
            # Each half of B's scales goes in half of the lanes, and `warpx4` copies fill them all.
            return NoAtom("a pair with block scales needs 128 rows in each block", "Try M = 256.")
        return replace(atom, b_mn_major=atom.b_mn_major and atom.n % b_step == 0)

    def emit(self, plan: MmaPlan, operands: Operands, out: Builder) -> None:
        atom, gemm = plan.detail
        a, b = operands.a, operands.b
        shape = instruction_descriptor(atom, negate_a=operands.negate_a, negate_b=operands.negate_b)
        rows, columns = range(0, gemm.m, atom.m // atom.cta_group), range(0, gemm.n, atom.n)
        for k, row, column in product(range(0, plan.k, atom.k), rows, columns):
            ids, scales = _scales(operands, gemm, row, column, k)
            out.ptx(
                atom.ptx,
                Address(operands.c.address(row, column)),
                a.descriptor(Tcgen05Descriptor, row, k)
                if isinstance(a, SharedOperand)
                else Address(a.address(row, k)),
                b.descriptor(Tcgen05Descriptor, column, k),
                const(shape.encode(), "uint32") | ids,
                *scales,
                as_expr(True) if k else tirx.Not(operands.clear),
            )


def _scaling(gemm: GemmRequest) -> Scaling | NoAtom | None:
    """An author's scales in tensor memory are untyped bytes, and may each serve several MMAs."""
    if not gemm.scale_a or gemm.scale_a.space != "tensor":
        return gemm.scaling
    blocks, packed = gemm.scale_blocks, gemm.a.bits == gemm.b.bits == 4
    if packed and blocks == (16, 16):
        return Scaling(_E8M0 if gemm.scale_a.dtype == _E8M0 else "float8_e4m3fn", 16)
    if blocks == (32, 32) or not (packed or any(block % 32 for block in blocks)):
        return Scaling(_E8M0, 32)
    return NoAtom(
        f"scales cannot cover {blocks[0]} elements of A and {blocks[1]} of B",
        "Use 16 for both, or 32 for both." if packed else "Use multiples of 32.",
    )


def _waste(gemm: GemmRequest, atom: Tcgen05Atom) -> str:
    """What to tell the author about this being slower than the instruction could be."""
    if atom.m < 128 <= gemm.m or atom.n < min(gemm.n, 128):
        return f"the {gemm.m} x {gemm.n} tile takes instructions of only {atom.m} x {atom.n}"
    if gemm.scale_a and gemm.scale_a.space != "tensor":
        return "the scales pass through registers, so each step waits for the MMA before it"
    return ""


def _scale_place(
    atom: Tcgen05Atom, rows: int, count: int, k: int, block: int
) -> InTensorMemory | None:
    """The scales of `count` instructions' rows: each row's first word, then each one's second."""
    if not atom.scaling:
        return None
    words = -(-k // (block * _SCALES_PER_WORD))
    first = side_by_side(tmem_scales(rows, _SCALES_PER_WORD), (count, 1), 8)
    return InTensorMemory(atom.scaling.dtype, side_by_side(first, (1, words), 8))


def _scales(
    operands: Operands, gemm: GemmRequest, row: int, column: int, k: int
) -> tuple[Expr, list[Address]]:
    """The scale ids as bits of the instruction descriptor, and the scales' addresses."""
    ids, addresses = const(0, "uint32"), []
    if operands.scale_a is not None:
        sides = (operands.scale_a, operands.scale_b), (row, column)
        for scales, at, block, low in zip(*sides, gemm.scale_blocks, _SCALE_ID_BITS, strict=True):
            scale = as_expr(operands.k_start + k) // block
            ids |= cast(scale % _SCALES_PER_WORD, "uint32") << const(low, "uint32")
            first = scale // _SCALES_PER_WORD * _SCALES_PER_WORD
            addresses.append(Address(scales.address(at, first % scales.columns)))
    return ids, addresses
