"""GEMM with a 2:4 sparse A, by `mma.sp`, `wgmma.mma_async.sp`, `tcgen05.mma.sp` or plain FMA.

A sparse instruction is a dense one on the stored half of A, which picks from twice as much of B.
So each emitter here starts from the dense emitter's plan for half of K. The metadata is an extra
operand of 16-bit words, in the format of `tilegen.sparse`.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import product
from types import MappingProxyType

from tilegen.emitters import (
    Address,
    Builder,
    Declined,
    Expr,
    GemmRequest,
    InOut,
    InRegisters,
    InShared,
    InTensorMemory,
    Layout,
    MmaEmitter,
    MmaPlan,
    Operands,
    Out,
    RegisterOperand,
    SharedOperand,
    Target,
    as_expr,
    cast,
    const,
    constant,
    fragments,
    hardware,
    round_up,
    side_by_side,
    tensor_memory,
)
from tilegen.emitters.mma.fma import Fma
from tilegen.emitters.mma.mma_sync import MmaSync, in_registers
from tilegen.emitters.mma.tcgen05 import Tcgen05
from tilegen.emitters.mma.wgmma import Wgmma

_METADATA = MappingProxyType({"metadata": "mk"})
#: A word of metadata that keeps the first half of each group.
_FIRST_TWO = 0x4444
#: What one instruction reads of each row of A, and of B.
_A_BYTES, _B_BYTES = 32, 64


def _per_word(bits: int) -> int:
    """The stored elements of A that a word of metadata places."""
    return 4 if bits == 32 else 8


def _dense_plan(
    dense: MmaEmitter, gemm: GemmRequest, target: Target, step: int = 1
) -> MmaPlan | Declined:
    """The plan for what is stored of A, padded to whole steps."""
    metadata, stored = gemm.extras.get("metadata"), gemm.a.shape[1]
    if metadata is None:
        return Declined("takes a sparse A with its metadata. Use T.gemm_sp.", absent=True)
    if {gemm.a.bits, gemm.b.bits} not in ({8}, {16}, {32}) or metadata.dtype[-5:] != "int16":
        return Declined("takes A and B of 8, 16 or 32 bits, and metadata of int16 or uint16")
    if 2 * stored != gemm.k or metadata.shape != (gemm.m, stored / _per_word(gemm.a.bits)):
        return Declined("takes half of A, and 4 bits of metadata for each group. Use T.gemm_sp.")
    plan = dense.plan(replace(gemm, k=round_up(stored, step), extras={}), target)
    return plan if isinstance(plan, Declined) else replace(plan, blanks={"metadata": _FIRST_TWO})


def _described_b(dense: MmaPlan) -> InShared:
    """What an instruction reads of a row must lie in one row of the swizzle."""
    assert isinstance(dense.b, InShared)
    too_narrow = hardware.SwizzleMode.B32 if dense.b.k_major else None
    swizzles = tuple(mode for mode in dense.b.swizzles if mode is not too_narrow)
    return replace(dense.b, swizzles=swizzles, step_bytes=_B_BYTES)


def _shared_word(bits: int, dim: int, count: int) -> tuple[Layout, int]:
    """One register of metadata, and how many of `count` instructions along `dim` it serves.

    Where one instruction reads only half of the lanes, the other half can serve the next.
    """
    one = fragments.mma_metadata(bits)
    if not one.replicas or count % 2:
        return one, 1
    return Layout([[*one.replicas * (d == dim), *each] for d, each in enumerate(one.dims)]), 2


def _defined_in_padding(metadata: RegisterOperand, row: int, column: int, out: Builder) -> Expr:
    """A register of metadata. Rows past the tile's last hold anything, and get a legal code."""
    layout, halves = metadata.layout, []
    first = layout.locate(row, column).get("reg", 0)
    for register in (first, first + 1):
        own, _ = layout.element(reg=register, lane=out.lane, warp=out.warp)
        word = metadata.get(*layout.element(reg=register))
        halves.append(out.value("selp.b16", "uint16", word, _FIRST_TWO, own < layout.shape[0]))
    return out.let(out.value("mov.b32", "uint32", halves))


class SparseMmaSync:
    name, extras = "mma.sp", _METADATA

    def plan(self, gemm: GemmRequest, target: Target) -> MmaPlan | Declined:
        dense = _dense_plan(MmaSync(), gemm, target, step=8 * _A_BYTES // gemm.a.bits)
        if isinstance(dense, Declined):
            return dense
        atom, grid = dense.detail
        bits, k, metadata = atom.element_bits, 2 * dense.k, gemm.extras["metadata"]
        if "float8" in atom.a and atom.d != "float32":
            return Declined("sums FP8 products only in float32. Make the accumulator float32.")
        b = dense.b
        if isinstance(b, InRegisters):
            b = InRegisters(b.dtype, grid.b(fragments.mma_b(atom.k, bits), k))
        place: InShared | InRegisters = InShared(metadata.dtype, metadata.k_major)
        if metadata.space == "registers" or k != gemm.k:
            word, _ = _shared_word(bits, 0, grid.m // atom.m)
            place = InRegisters(metadata.dtype, grid.a(word, dense.k // _per_word(bits)))
        return replace(dense, instruction=atom.sparse_ptx, b=b, k=k, extras={"metadata": place})

    def emit(self, plan: MmaPlan, operands: Operands, out: Builder) -> None:
        atom, grid = plan.detail
        bits, is_padded = atom.element_bits, grid.rows * grid.m > grid.gemm.m
        word, sharers = _shared_word(bits, 0, grid.m // atom.m)
        a_step = grid.a(fragments.mma_a(atom.m, atom.k, bits), atom.k)
        b_step = grid.b(fragments.mma_b(atom.k, bits), 2 * atom.k)
        e_step = grid.a(word, word.shape[1])
        for k in range(0, plan.k // 2, atom.k):
            a, a_k = in_registers(operands.a, a_step, k)
            b, b_k = in_registers(operands.b, b_step, 2 * k)
            e, e_k = in_registers(operands.extras["metadata"], e_step, k // _per_word(bits))
            words = {
                row: _defined_in_padding(e, row, e_k, out) if is_padded else e.words(row, e_k, 2)[0]
                for row in range(0, grid.m, atom.m)
            }
            # B has the most registers, and in this order they come free one after another.
            with out.loop(grid.n // atom.n, unroll=True) as j:
                for row, own in words.items():
                    out.ptx(
                        atom.sparse_ptx + " {0}, {1}, {2}, {0}, {3}, {4}",
                        InOut(operands.c.registers(row, j * atom.n, 4)),
                        a.words(row, a_k, atom.k // 2),
                        b.words(j * atom.n, b_k, atom.k // 2),
                        own,
                        row // atom.m % sharers,
                    )


class SparseWgmma:
    name, extras = "wgmma.sp", _METADATA

    def plan(self, gemm: GemmRequest, target: Target) -> MmaPlan | Declined:
        # The metadata takes one more register.
        dense = _dense_plan(Wgmma(), replace(gemm, registers=gemm.registers - 1), target)
        if isinstance(dense, Declined):
            return dense
        atom, grid = dense.detail
        word, _ = _shared_word(atom.element_bits, 1, dense.k // atom.k)
        layout = grid.a(word.tile("warp", (4, 1)), dense.k // _per_word(atom.element_bits))
        return replace(
            dense,
            instruction=atom.sparse_ptx,
            b=_described_b(dense),
            k=2 * dense.k,
            extras={"metadata": InRegisters(gemm.extras["metadata"].dtype, layout)},
        )

    def emit(self, plan: MmaPlan, operands: Operands, out: Builder) -> None:
        atom, grid = plan.detail
        a, b, metadata, steps = operands.a, operands.b, operands.extras["metadata"], plan.k // 2
        _, sharers = _shared_word(atom.element_bits, 1, steps // atom.k)
        (first_row, first_column), flags = Wgmma.corner(grid, out), Wgmma.flags(atom, operands)
        rows, columns = range(0, grid.m, atom.m), range(0, grid.n, atom.n)
        for k, row, column in product(range(0, steps, atom.k), rows, columns):
            is_fresh = not k and constant(operands.clear) == 1
            is_known = k or constant(operands.clear) is not None
            out.ptx(
                atom.sparse_ptx,
                (Out if is_fresh else InOut)(operands.c.registers(row, column, atom.n // 2)),
                a.descriptor(hardware.WgmmaDescriptor, first_row + row, k)
                if isinstance(a, SharedOperand)
                else a.words(row, k, atom.k // 2),
                b.descriptor(hardware.WgmmaDescriptor, first_column + column, 2 * k),
                *metadata.words(row, k // _per_word(atom.element_bits), 2),
                k // atom.k % sharers,
                int(not is_fresh) if is_known else operands.accumulate,
                *flags,
            )


class SparseTcgen05:
    name, extras = "tcgen05.sp", _METADATA

    def plan(self, gemm: GemmRequest, target: Target) -> MmaPlan | Declined:
        dense = _dense_plan(Tcgen05(), gemm, target)
        if isinstance(dense, Declined):
            return dense
        atom, _ = dense.detail
        if atom.m != 128 * atom.cta_group or gemm.warps % 4:
            rows = round_up(gemm.m, 128)
            return Declined(f"takes multiples of 128 rows and of 128 threads. Try M = {rows}.")
        pair_of_columns = tensor_memory.tmem_metadata(atom.element_bits)
        words = round_up(dense.k // _per_word(atom.element_bits), 4)
        layout = side_by_side(pair_of_columns, (gemm.m // 128, words // 4), 16)
        return replace(
            dense,
            instruction=f"{atom.sparse_ptx} m{atom.m}n{atom.n}k{2 * atom.k}",
            b=_described_b(dense),
            k=2 * dense.k,
            extras={"metadata": InTensorMemory(gemm.extras["metadata"].dtype, layout)},
        )

    def emit(self, plan: MmaPlan, operands: Operands, out: Builder) -> None:
        atom, gemm = plan.detail
        a, b, metadata = operands.a, operands.b, operands.extras["metadata"]
        signs = {"negate_a": operands.negate_a, "negate_b": operands.negate_b}
        shape = hardware.instruction_descriptor(atom, **signs)
        assert isinstance(shape, hardware.InstructionDescriptor)
        rows, columns = range(0, gemm.m, 128), range(0, gemm.n, atom.n)
        for k, row, column in product(range(0, plan.k // 2, atom.k), rows, columns):
            pair, word = divmod(k // _per_word(atom.element_bits), 4)
            bits = replace(shape, sparse=True, sparsity_selector=word // 2).encode()
            out.ptx(
                atom.sparse_ptx,
                Address(operands.c.address(row, column)),
                a.descriptor(hardware.Tcgen05Descriptor, row, k)
                if isinstance(a, SharedOperand)
                else Address(a.address(row, k)),
                b.descriptor(hardware.Tcgen05Descriptor, column, 2 * k),
                Address(metadata.address(row, 4 * pair)),
                const(bits, "uint32"),
                as_expr(True) if k else operands.accumulate,
            )


class SparseFma:
    name, extras = "fma.sp", _METADATA

    def plan(self, gemm: GemmRequest, target: Target) -> MmaPlan | Declined:
        dense = _dense_plan(Fma(), gemm, target)
        if isinstance(dense, Declined):
            return dense
        metadata = gemm.extras["metadata"]
        place = InShared(metadata.dtype, metadata.k_major)
        return replace(dense, k=gemm.k, extras={"metadata": place}, detail=(dense.detail[0], gemm))

    def emit(self, plan: MmaPlan, operands: Operands, out: Builder) -> None:
        (wide, gemm), layout = plan.detail, plan.c.layout
        rows, per_word = layout.select([0, None]), _per_word(gemm.a.bits)
        # A float32 counts as two halves, each with an index.
        halves = 8 // per_word
        with out.loop(gemm.k // 2, unroll=False) as k:
            a = operands.a.fetch(rows, k)
            words = operands.extras["metadata"].fetch(rows, k // per_word)
            with out.loop(layout.extent("reg"), unroll=True) as register:
                row, column = layout.element(reg=register)
                _, own = layout.element(reg=register, lane=out.lane, warp=out.warp)
                index = cast(words.get(row, 0), "int32") >> k % per_word * 2 * halves & 3
                # A thread that holds padding reads some column that exists.
                b = operands.b.load(own % gemm.n, (k * halves // 2 * 4 + index) // halves)
                term = cast(a.get(row, 0), wide) * cast(b, wide)
                total = cast(operands.c.get(row, column), wide) + term
                operands.c.set(row, column, cast(total, plan.c.dtype))
