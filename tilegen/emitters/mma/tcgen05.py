"""GEMM by `tcgen05.mma`: one thread issues, and the accumulator is in tensor memory.

A is read from shared memory (SS) or from tensor memory (TS), as the author holds it; a fragment
goes to tensor memory. Block scales are copied there from shared memory, just before their MMAs.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import product

from tilegen.emitters import (
    Address,
    Builder,
    ChunkOperand,
    Declined,
    Expr,
    GemmRequest,
    InChunks,
    InPaddedShared,
    InShared,
    InTensorMemory,
    Matrix,
    MmaPlan,
    Operands,
    SharedOperand,
    Target,
    as_expr,
    cast,
    const,
    hardware,
    round_up,
    side_by_side,
    tensor_memory,
)

#: Where the scale ids of A and of B lie in the instruction descriptor (PTX ISA 9.7.16.4.2).
_SCALE_ID_BITS = 29, 4
_SCALES_PER_WORD = 4
#: The instructions along K that are unrolled, where there are many.
_STEPS_IN_A_RUN = 8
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
        moved = gemm.c.space != "tensor" or gemm.a.space == "registers"
        if gemm.warps % 4 and moved:
            reason = f"{32 * gemm.warps} threads cannot reach all of tensor memory"
            return Declined(f"{reason}. Use a multiple of 128 threads.", quiet)
        atom = self._choose_atom(gemm, target)
        if isinstance(atom, hardware.NoAtom):
            return Declined(str(atom), quiet)
        if refusal := gemm.refusal_of_tf32():
            return replace(refusal, absent=quiet)
        k, rows, bits = round_up(gemm.k, atom.k), atom.m // atom.cta_group, atom.element_bits
        group, stationary = atom.cta_group, atom.weight_stationary
        a: InShared | InTensorMemory = _described(atom, atom.a, atom.a_mn_major, rows)
        if gemm.a.space != "shared":
            one = tensor_memory.tmem_a(
                atom.m, atom.k, bits, cta_group=group, weight_stationary=stationary
            )
            a = InTensorMemory(atom.a, side_by_side(one, (gemm.m // rows, k // atom.k), bits))
        c = tensor_memory.tmem_accumulator(
            atom.m, atom.n, gemm.c.bits, cta_group=group, weight_stationary=stationary
        )
        counts = gemm.m // rows, gemm.n // atom.n
        c = side_by_side(c, counts, gemm.c.bits)
        if gemm.c.space != "tensor" and tensor_memory.tmem_columns(c, gemm.c.bits) > _COLUMNS:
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
            _described(atom, atom.b, atom.b_mn_major, atom.n // group),
            InTensorMemory(atom.d, c),
            k,
            cost=work * k * bits / 16 / target.machine.tensor_fmas,
            completion="barrier",
            clears=True,
            negates=atom.kind != "i8",
            scale_a=_scale_place(atom, gemm.scale_a, (rows, counts[0]), k, gemm.scale_blocks[0]),
            scale_b=_scale_place(atom, gemm.scale_b, (atom.n, counts[1]), k, gemm.scale_blocks[1]),
            slow=_waste(gemm, atom),
            detail=(atom, gemm),
        )

    def _choose_atom(
        self, gemm: GemmRequest, target: Target
    ) -> hardware.Tcgen05Atom | hardware.NoAtom:
        scaling, blocks = _scaling(gemm), 2 if gemm.pair else 1
        if isinstance(scaling, hardware.NoAtom):
            return scaling
        packed = scaling is not None and _is_packed(gemm)
        a, b = (x.dtype if packed or _is_in_place(x) else x.byte_dtype for x in (gemm.a, gemm.b))
        bits = 4 if packed else max(gemm.a.bits, 8)
        # An MN-major B that is too narrow for its layout is transposed instead.
        b_step = {16: 8, 8: 16, 32: 32}.get(bits, 0) * blocks
        atom = hardware.select_tcgen05(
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
            kind="mxf8f6f4" if scaling and not packed else None,
        )
        if isinstance(atom, hardware.NoAtom):
            return atom
        if atom.n != gemm.n and (gemm.pair or (scaling and atom.n % 128)):
            return hardware.NoAtom(f"N = {gemm.n} needs several instructions", "Try N = 256.")
        if scaling and gemm.pair and atom.m == 128:
            # Each half of B's scales goes in half of the lanes, and `warpx4` copies fill them all.
            return hardware.NoAtom(
                "a pair with block scales needs 128 rows in each block", "Try M = 256."
            )
        return replace(atom, b_mn_major=atom.b_mn_major and atom.n % b_step == 0)

    def emit(self, plan: MmaPlan, operands: Operands, out: Builder) -> None:
        atom, _ = plan.detail
        run = _STEPS_IN_A_RUN * atom.k
        is_plain = isinstance(operands.a, SharedOperand) and operands.scale_a is None
        if not (is_plain and plan.k > 2 * run and plan.k % run == 0):
            self._steps(plan, operands, out, 0, plan.k)
            return
        # Unrolled whole, so many descriptors would be kept from trip to trip, and spill.
        with out.loop(plan.k // run, unroll=False) as count:
            own = replace(operands, clear=operands.clear & (count < 1))
            self._steps(plan, own, out, count * run, run)

    def _steps(
        self, plan: MmaPlan, operands: Operands, out: Builder, first: Expr | int, run: int
    ) -> None:
        atom, gemm = plan.detail
        a, b = operands.a, operands.b
        shape = hardware.instruction_descriptor(
            atom, negate_a=operands.negate_a, negate_b=operands.negate_b
        )
        rows, columns = range(0, gemm.m, atom.m // atom.cta_group), range(0, gemm.n, atom.n)
        for k, row, column in product(range(0, run, atom.k), rows, columns):
            if not (row or column):
                _copy_scales(operands, gemm, k)
            ids, scales = _scales(operands, gemm, row, column, k)
            out.ptx(
                atom.ptx,
                Address(operands.c.address(row, column)),
                a.descriptor(hardware.Tcgen05Descriptor, row, first + k)
                if isinstance(a, SharedOperand)
                else Address(a.address(row, k)),
                b.descriptor(hardware.Tcgen05Descriptor, column, first + k),
                const(shape.encode(), "uint32") | ids,
                *scales,
                as_expr(True) if k else operands.accumulate,
            )


def _is_in_place(operand: Matrix) -> bool:
    """Whether 4- or 6-bit elements can be read where they are. A copy may as well widen them."""
    return operand.space == "shared" and operand.k_major and "float" in operand.dtype


def _described(atom: hardware.Tcgen05Atom, dtype: str, mn_major: bool, rows: int) -> InShared:
    place = InPaddedShared if Matrix(dtype, "shared").bits < atom.element_bits else InShared
    return place.described(dtype, not mn_major, rows)


def _is_packed(gemm: GemmRequest) -> bool:
    """The kinds for two packed fp4 operands read a scale for each 16 or 32 elements, no fewer."""
    return gemm.a.bits == gemm.b.bits == 4 and max(gemm.scale_blocks) <= 32


def _scaling(gemm: GemmRequest) -> hardware.Scaling | hardware.NoAtom | None:
    """An author's scales in tensor memory are untyped bytes, and may each serve several MMAs."""
    if not gemm.scale_a or gemm.scale_a.space != "tensor":
        return gemm.scaling
    blocks, packed = gemm.scale_blocks, _is_packed(gemm)
    if packed and blocks == (16, 16):
        return hardware.Scaling(_E8M0 if gemm.scale_a.dtype == _E8M0 else "float8_e4m3fn", 16)
    if blocks == (32, 32) or not (packed or any(block % 32 for block in blocks)):
        return hardware.Scaling(_E8M0, 32)
    return hardware.NoAtom(
        f"scales cannot cover {blocks[0]} elements of A and {blocks[1]} of B",
        "Use 16 for both, or 32 for both." if packed else "Use multiples of 32.",
    )


def _waste(gemm: GemmRequest, atom: hardware.Tcgen05Atom) -> str:
    """What to tell the author about this being slower than the instruction could be."""
    if atom.m < 128 <= gemm.m or atom.n < min(gemm.n, 128):
        return f"the {gemm.m} x {gemm.n} tile takes instructions of only {atom.m} x {atom.n}"
    return ""


def _scale_place(
    atom: hardware.Tcgen05Atom, scales: Matrix | None, pieces: tuple[int, int], k: int, block: int
) -> InTensorMemory | InChunks | None:
    """Each row's first word, then each one's second. `pieces` are an MMA's rows, and the MMAs."""
    if not (atom.scaling and scales):
        return None
    (rows, count), words = pieces, -(-k // (block * _SCALES_PER_WORD))
    first = side_by_side(tensor_memory.tmem_scales(rows, _SCALES_PER_WORD), (count, 1), 8)
    place = InTensorMemory if scales.space == "tensor" else InChunks
    return place(atom.scaling.dtype, side_by_side(first, (1, words), 8))


def _copy_scales(operands: Operands, gemm: GemmRequest, k: int) -> None:
    """Copy the scales that the MMAs at `k` are the first to read.

    They replace those of an earlier MMA, which may still be running. The manual does not list that
    order among those that it guarantees, but CUTLASS relies on it in every step.
    """
    for scales, block in zip((operands.scale_a, operands.scale_b), gemm.scale_blocks, strict=True):
        if isinstance(scales, ChunkOperand) and k % (block * _SCALES_PER_WORD) == 0:
            scales.copy(k // block)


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
