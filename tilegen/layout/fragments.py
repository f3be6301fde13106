"""Where the operands of mma.sync, ldmatrix, stmatrix and wgmma lie in registers.

Registers are counted in elements: with p elements to a 32-bit register, element `reg` is slot
`reg % p`, from the low bits, of register `reg // p`. `bits` is the room that an element takes,
which is 8 for the 6- and 4-bit types of the f8f6f4 kinds.
"""

from __future__ import annotations

from tilegen.hardware.atoms import MAX_N
from tilegen.hardware.descriptors import require_choice
from tilegen.layout.core import LANE, REG, WARP, Layout

__all__ = [
    "ldmatrix",
    "mma_a",
    "mma_b",
    "mma_c",
    "mma_metadata",
    "mma_scale_a",
    "mma_scale_b",
    "stmatrix",
    "wgmma_a",
    "wgmma_accumulator",
]

#: Every fragment gives each of eight rows to four neighbouring lanes.
_GROUP, _QUAD = (8, 4, LANE), (4, 1, LANE)
#: The K of mma.sync for each element width (PTX ISA 9.7.14.1).
MMA_DEPTHS = {4: (32, 64), 8: (16, 32), 16: (8, 16), 32: (4, 8), 64: (4, 8, 16)}


def _operand(rows: int, k: int, bits: int) -> Layout:
    require_choice("bits", bits, MMA_DEPTHS)
    require_choice(f"for {bits}-bit elements, k", k, MMA_DEPTHS[bits])
    packed, halves = max(32 // bits, 1), rows // 8
    depth = [(k // (4 * packed), halves * packed, REG), _QUAD, (packed, 1, REG)]
    return Layout([[(halves, packed, REG), _GROUP], depth])


def _accumulator(rows: int, n: int) -> Layout:
    halves = rows // 8
    return Layout([[(halves, 2, REG), _GROUP], [(n // 8, 2 * halves, REG), _QUAD, (2, 1, REG)]])


def mma_a(m: int, k: int, bits: int) -> Layout:
    """The m x k operand A of mma.sync (PTX ISA 9.7.14.5)."""
    require_choice(
        f"for k = {k} and {bits}-bit elements, m",
        m,
        (8, 16) if (k, bits) in ((32, 4), (16, 8), (4, 64)) else (16,),
    )
    return _operand(m, k, bits)


def mma_b(k: int, bits: int) -> Layout:
    """The operand B of mma.sync as n x k, where n is always 8."""
    return _operand(8, k, bits)


def mma_c(m: int = 16) -> Layout:
    """The m x 8 accumulator of mma.sync, of any type."""
    require_choice("m", m, (8, 16))
    return _accumulator(m, 8)


def mma_scale_a(count: int) -> Layout:
    """The 16 x `count` scales of a block-scaled mma.sync's A, in bytes (PTX ISA 9.7.14.3).

    `thread-id-a` picks the replica that is read. With a count of 4, the fragment serves several
    instructions that read fewer, and `byte-id-a` picks the first column of each.
    """
    require_choice("count", count, (1, 2, 4))
    return Layout([[(2, 1, LANE), _GROUP], [(count, 1, REG)]], replicas=[(2, 2, LANE)])


def mma_scale_b(count: int) -> Layout:
    """The 8 x `count` scales of B; `thread-id-b` and `byte-id-b` pick as they do for A."""
    require_choice("count", count, (1, 2, 4))
    return Layout([[_GROUP], [(count, 1, REG)]], replicas=[_QUAD])


def mma_metadata(bits: int) -> Layout:
    """The metadata of a sparse A for one warp, in 16-bit words (PTX ISA 9.7.14.6.2).

    It covers 16 rows, and 32 stored bytes of each. `bits` is the width of A's elements. From 16
    bits on, that takes half of the lanes, and the sparsity selector picks the replica that is read.
    """
    require_choice("bits", bits, (8, 16, 32))
    if bits == 8:
        return Layout([[(2, 1, LANE), _GROUP], [(2, 2, LANE), (2, 1, REG)]])
    return Layout([[(2, 1, REG), _GROUP], [(2, 1, LANE)]], replicas=[(2, 2, LANE)])


def ldmatrix(count: int, transposed: bool = False) -> Layout:
    """The 16-bit elements that `ldmatrix.m8n8.x<count>` loads (PTX ISA 9.7.14.5.15).

    Row r of this (8 * count) x 8 tile is the 16 bytes whose address lane r gives.
    """
    require_choice("count", count, (1, 2, 4))
    pairs = [_QUAD, (2, 1, REG)]
    rows, columns = (pairs, [_GROUP]) if transposed else ([_GROUP], pairs)
    return Layout([[(count, 2, REG), *rows], columns])


def stmatrix(count: int, transposed: bool = False) -> Layout:
    """The elements that `stmatrix.m8n8.x<count>` stores: those that `ldmatrix` would load."""
    return ldmatrix(count, transposed)


def wgmma_accumulator(n: int) -> Layout:
    """The 64 x n accumulator of one warpgroup (PTX ISA 9.7.15.5.1.1).

    >>> print(wgmma_accumulator(176))
    [4:1@warp 2:2@reg 8:4@lane, 22:4@reg 4:1@lane 2:1@reg]
    """
    require_choice("n", n, range(8, MAX_N + 1, 8))
    return _accumulator(16, n).tile(WARP, (4, 1))


def wgmma_a(k: int, bits: int) -> Layout:
    """A 64 x k operand A in registers. Each instruction reads the next 32 bytes of every row."""
    require_choice("bits", bits, (8, 16, 32))
    step = 256 // bits
    require_choice(f"for {bits}-bit elements, k", k, range(step, 64 * step + 1, step))
    return mma_a(16, step, bits).tile(REG, (1, k // step)).tile(WARP, (4, 1))
