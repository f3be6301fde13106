"""The shared-memory layouts that TMA writes and that wgmma and tcgen05 read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilegen.errors import ArgumentError
from tilegen.hardware.descriptors import SwizzleMode, require_choice
from tilegen.layout.core import OFFSET, Digit, Layout, Swizzle

__all__ = ["MatrixView", "matrix_view", "scale_chunks", "swizzled_tile"]

_ELEMENT_BITS = (4, 8, 16, 32, 64, 128)
#: What one `tcgen05.cp.32x128b.warpx4` copies of one-byte scales (PTX ISA 9.7.16.10.7).
CHUNK_ROWS, CHUNK_SCALES = 128, 4
#: The elements of a `padded_tile` that lie together, and the bytes that they take.
PADDED_RUN = 16


def element_swizzle(mode: SwizzleMode, element_bits: int) -> Swizzle | None:
    """The XOR of `mode` on offsets in elements (PTX ISA 5.5.7).

    In bytes, the number of each 128-byte line is XORed into the number of the atom within it.
    """
    bits = _log2(mode.width_bytes // mode.atom_bytes)
    base = _log2(8 * mode.atom_bytes // element_bits)
    return Swizzle(bits, base, _log2(128 // mode.atom_bytes)) if bits else None


def swizzle_mode(layout: Layout, element_bits: int) -> SwizzleMode | None:
    """The hardware's mode that has the layout's swizzle, if there is one."""
    modes = (mode for mode in SwizzleMode if element_swizzle(mode, element_bits) == layout.swizzle)
    return next(modes, None)


def swizzled_tile(shape: Sequence[int], element_bits: int, mode: SwizzleMode) -> Layout:
    """A tile of TMA boxes, each `mode.width_bytes` wide and as tall as the last dimension but one.

    Boxes follow one another along the last dimension, and leading dimensions are outermost. Rows
    are padded to a multiple of 8, so that each box starts the pattern, and columns to whole boxes.

    >>> print(swizzled_tile((32, 128), 16, SwizzleMode.B128))
    [32:64@offset, 2:2048@offset 64:1@offset] swizzle(3, 3, 3)
    """
    require_choice("element_bits", element_bits, _ELEMENT_BITS)
    require_choice("mode", mode, list(SwizzleMode))
    if len(shape) < 2 or min(shape) < 1:
        raise ArgumentError(
            f"a swizzled tile cannot have the shape {tuple(shape)}\n"
            "Give it two or more dimensions, each of at least 1."
        )
    *leading, rows, columns = shape
    width = 8 * mode.width_bytes // element_bits
    boxes = Layout.dense([*leading, -(-columns // width), -(-rows // 8) * 8, width])
    *outer, box, row, column = boxes.dims
    swizzle = element_swizzle(mode, element_bits)
    return Layout([*outer, row, box + column], swizzle=swizzle, shape=shape)


def padded_tile(shape: Sequence[int], element_bits: int, mode: SwizzleMode) -> Layout:
    """A `swizzled_tile` of 4- or 6-bit elements, as the kinds that mix types read it.

    Each 16 elements start 16 bytes (PTX ISA 9.7.16.10.4.4). Offsets count nibbles for 4-bit
    elements. For 6-bit ones they count bytes, as if each had one.

    >>> print(padded_tile((8, 128), 4, SwizzleMode.B128))
    [8:256@offset, 8:32@offset 16:1@offset] swizzle(3, 5, 3)
    """
    tile = swizzled_tile(shape, 8, mode)
    if element_bits != 4:
        return tile
    *outer, (*boxes, last) = ([d._replace(stride=2 * d.stride) for d in dim] for dim in tile.dims)
    columns = [*boxes, (last.extent // PADDED_RUN, 2 * PADDED_RUN, OFFSET), (PADDED_RUN, 1, OFFSET)]
    return Layout([*outer, columns], swizzle=element_swizzle(mode, 4), shape=shape)


def in_bytes(padded: Layout, element_bits: int) -> Layout:
    """The `swizzled_tile` of bytes that takes the same room as a `padded_tile`."""
    mode = swizzle_mode(padded, 4 if element_bits == 4 else 8)
    assert mode is not None
    return swizzled_tile(padded.shape, 8, mode)


def scale_chunks(rows: int, scales: int) -> Layout:
    """One-byte scales in the 512-byte chunks that `tcgen05.cp.32x128b.warpx4` copies.

    A chunk holds 128 rows of 4 scales. Chunks follow one another along the scales, as in CUTLASS.
    """
    if rows < 1 or scales < 1:
        raise ArgumentError(f"cannot lay out {rows} x {scales} scales\nGive at least 1 x 1.")
    across = -(-scales // 4)
    row = [(-(-rows // 128), 512 * across, OFFSET), (4, 4, OFFSET), (32, 16, OFFSET)]
    return Layout([row, [(across, 512, OFFSET), (4, 1, OFFSET)]], shape=(rows, scales))


@dataclass(frozen=True)
class MatrixView:
    """Two dimensions of a shared tile as a descriptor sees them. Columns are contiguous.

    A step is 0 if the tile is too small to take it.
    """

    mode: SwizzleMode
    element_bits: int
    #: The step between groups of `mode.group_rows` rows: 8, or 4 with 32-byte atoms.
    group_bytes: int
    #: The step between boxes, the pieces of a row that are `mode.width_bytes` wide.
    box_bytes: int

    def byte_offsets(self, mn_major: bool) -> tuple[int, int]:
        """LBO and SBO (PTX ISA 9.7.15.5.1.2.1). Columns run along M or N if `mn_major`, else K."""
        if self.mode is SwizzleMode.NONE:
            steps = self.box_bytes, self.group_bytes
            return steps[::-1] if mn_major else steps
        if mn_major:
            return self.box_bytes, self.group_bytes
        if self.mode is SwizzleMode.B128_ATOM32:
            raise ArgumentError(
                "a K-major operand cannot have the swizzle with 32-byte atoms\n"
                "Use SwizzleMode.B128."
            )
        # One instruction stays inside one box, so LBO is unused; its field holds 1 by convention.
        return 16, self.group_bytes

    def start_bytes(self, row: Any, column: Any) -> Any:
        """What to add to the tile's address for a descriptor that starts at this element.

        `row` starts a group and `column` a piece of 16 bytes. Both may be expressions.
        """
        piece = 128 // self.element_bits
        width = self.mode.width_bytes // 16 * piece
        inside = column // width * self.box_bytes + column % width // piece * 16
        return row // self.mode.group_rows * self.group_bytes + inside


def matrix_view(
    layout: Layout, element_bits: int, row_dim: int = -2, column_dim: int = -1
) -> MatrixView | None:
    """How descriptors can address two dimensions of `layout`, or None if they cannot.

    This holds at every index of the other dimensions, for a tile at `mode.alignment_bytes`.
    """
    if element_bits not in _ELEMENT_BITS or layout.replicas or len(layout.dims) < 2:
        return None
    mode = swizzle_mode(layout, element_bits)
    if mode is None or any(digit.axis != OFFSET for *_, digit in layout.digits()):
        return None
    width = 8 * mode.width_bytes // element_bits
    group = _outer_stride(layout.dims[row_dim], mode.group_rows, width)
    box = _outer_stride(layout.dims[column_dim], min(width, layout.padded_shape[column_dim]), 1)
    if group is None or box is None:
        return None
    matrix = row_dim % len(layout.dims), column_dim % len(layout.dims)
    others = [digit.stride for dim, _, digit in layout.digits() if dim not in matrix]
    period = width if mode is SwizzleMode.NONE else width * mode.group_rows
    if any(stride % period for stride in (group, box, *others)):
        return None
    return MatrixView(mode, element_bits, group * element_bits // 8, box * element_bits // 8)


def _outer_stride(digits: Sequence[Digit], extent: int, stride: int) -> int | None:
    """The stride of the one digit that is left when `extent:stride` is split off the low end."""
    if extent > 1:
        if not digits or digits[-1].stride != stride or digits[-1].extent % extent:
            return None
        rest = Digit(digits[-1].extent // extent, stride * extent, OFFSET)
        digits = [*digits[:-1], rest] if rest.extent > 1 else digits[:-1]
    if len(digits) > 1:
        return None
    return digits[0].stride if digits else 0


def _log2(power: int) -> int:
    return power.bit_length() - 1
