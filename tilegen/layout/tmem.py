"""Where tcgen05's operands lie in tensor memory, and what its loads put in registers.

`tmem_column` is counted in elements of the tile's type: an element is in the hardware's 32-bit
column `tmem_column * bits // 32`. `m` is the instruction's M, and a layout is one block's share,
so in a pair it has m / 2 rows.
"""

from __future__ import annotations

from tilegen.errors import ArgumentError
from tilegen.hardware.atoms import KINDS
from tilegen.hardware.descriptors import require_choice
from tilegen.layout.core import LANE, REG, TMEM_COLUMN, TMEM_LANE, Layout

__all__ = [
    "tmem_a",
    "tmem_accumulator",
    "tmem_columns",
    "tmem_metadata",
    "tmem_registers",
    "tmem_scales",
]

_Digits = list[tuple[int, int, str]]
#: The shapes of tcgen05.ld and tcgen05.st, each with its largest `.x` count (PTX ISA 9.7.16.8.3).
TRANSFER_SHAPES = {"32x32b": 128, "16x64b": 128, "16x128b": 64, "16x256b": 32, "16x32bx2": 128}


def _rows(m: int, cta_group: int, weight_stationary: bool) -> tuple[_Digits, tuple[int, int, str]]:
    """The digits of a row, and the digit over the lanes that share it (PTX ISA 9.7.16.10.5)."""
    require_choice("cta_group", cta_group, (1,) if weight_stationary else (1, 2))
    require_choice("m", m, KINDS["f16"].legal_m(cta_group, weight_stationary))
    rows = m // cta_group
    if m == 64 and not weight_stationary:
        return [(4, 32, TMEM_LANE), (16, 1, TMEM_LANE)], (1, 0, TMEM_LANE)
    return [(rows, 1, TMEM_LANE)], (128 // rows, rows, TMEM_LANE)


def tmem_accumulator(
    m: int, n: int, bits: int = 32, *, cta_group: int = 1, weight_stationary: bool = False
) -> Layout:
    """The accumulator of one instruction. A 16-bit element takes the low half of a column.

    The plain form with m = 64 fills half of the lanes; another may start at lane 16.
    """
    row, spread = _rows(m, cta_group, weight_stationary)
    require_choice("n", n, KINDS["f16"].legal_n(cta_group, weight_stationary))
    require_choice("bits", bits, (16, 32))
    return Layout([row, [spread, (n // spread[0], 32 // bits, TMEM_COLUMN)]])


def tmem_a(
    m: int, k: int, bits: int, *, cta_group: int = 1, weight_stationary: bool = False
) -> Layout:
    """A packed, K-major operand A. Each lane that holds part of a row of D has a copy of A's row.

    `bits` is the atom's `element_bits`, and each instruction reads the next 8 columns.
    """
    row, spread = _rows(m, cta_group, weight_stationary)
    require_choice("bits", bits, (4, 8, 16, 32))
    step = 256 // bits
    require_choice(f"for {bits}-bit elements, k", k, range(step, 64 * step + 1, step))
    return Layout([row, [(k, 1, TMEM_COLUMN)]], replicas=[spread])


def tmem_scales(rows: int, scales: int, *, halved: bool = False) -> Layout:
    """One-byte scales, `scales` for each row of A or of B (PTX ISA 9.7.16.10.7).

    Each chunk of 128 rows by 4 scales takes 4 columns, and all the rows' first four scales come
    first. `halved` is for B in a pair with M = 128, where the upper half of N is in lanes 64-127.
    """
    if not 0 < rows <= 256 or scales < 1 or (halved and rows % 64):
        raise ArgumentError(
            f"tensor memory cannot hold {rows} x {scales} scales for one instruction\n"
            f"Give up to 256 rows{' in multiples of 64' if halved else ''}, and at least one scale."
        )
    if halved:
        row = [(2, 64, TMEM_LANE), (rows // 64, 4, TMEM_COLUMN), (32, 1, TMEM_LANE)]
        columns, copies = 4, 2
    else:
        columns, copies = -(-rows // 128) * 4, 4
        row = [(columns, 4, TMEM_COLUMN), (32, 1, TMEM_LANE)]
    scale = [(-(-scales // 4), 4 * columns, TMEM_COLUMN), (4, 1, TMEM_COLUMN)]
    return Layout([row, scale], [(copies, 32, TMEM_LANE)], shape=(rows, scales))


def tmem_metadata(bits: int) -> Layout:
    """Two columns of the metadata of 128 rows of a sparse A, in 16-bit words (PTX ISA 9.7.16.10.8).

    `bits` is the width of A's elements. With 8, one instruction reads both columns. With more, the
    sparsity selector picks one.
    """
    require_choice("bits", bits, (8, 16, 32))
    if bits == 8:
        return Layout([[(128, 1, TMEM_LANE)], [(4, 1, TMEM_COLUMN)]])
    row = [(8, 16, TMEM_LANE), (2, 1, TMEM_COLUMN), (8, 1, TMEM_LANE)]
    return Layout([row, [(2, 2, TMEM_COLUMN), (2, 8, TMEM_LANE)]])


def tmem_columns(layout: Layout, bits: int) -> int:
    """How many 32-bit columns a layout of `bits`-bit elements spans."""
    return -(-layout.extent(TMEM_COLUMN) * bits // 32)


def tmem_registers(shape: str, count: int, bits: int = 32) -> Layout:
    """What one warp's `tcgen05.ld` or `tcgen05.st` of `.<shape>.x<count>` holds in registers.

    The tile is the lanes by the columns from the instruction's address (PTX ISA 9.7.16.2.3), with
    32 / `bits` elements to each column and register. In "16x32bx2" the second half of the columns
    starts at the instruction's split operand.
    """
    require_choice("shape", shape, TRANSFER_SHAPES)
    counts = [1 << power for power in range(TRANSFER_SHAPES[shape].bit_length())]
    require_choice(f"for {shape}, count", count, counts)
    require_choice("bits", bits, (4, 8, 16, 32))
    p = 32 // bits
    group, quad = (8, 4, LANE), (4, 1, LANE)
    lanes, columns = {
        "32x32b": ([(32, 1, LANE)], [(count, p, REG)]),
        "16x64b": ([(2, 1, LANE), group], [(count, p, REG), (2, 2, LANE)]),
        "16x128b": ([(2, p, REG), group], [(count, 2 * p, REG), quad]),
        "16x256b": ([(2, 2 * p, REG), group], [(count, 4 * p, REG), quad, (2, p, REG)]),
        "16x32bx2": ([(16, 1, LANE)], [(2, 16, LANE), (count, p, REG)]),
    }[shape]
    return Layout([lanes, [*columns, (p, 1, REG)]])
