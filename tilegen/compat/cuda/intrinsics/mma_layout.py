"""The fragments of mma.sync and the swizzles of shared memory, as functions of indices.

The functions take integers, NumPy arrays or run-time values. TileLang's names give the tile's
shape, and the lanes by the elements that each holds: 16x16 and 32x8 for 16-bit types.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tilegen.language as T
from tilegen.hardware.atoms import K_BITS
from tilegen.hardware.descriptors import SwizzleMode
from tilegen.hardware.dtypes import packed_bits
from tilegen.language.tracing.tracer import refuse
from tilegen.layout.core import LANE, REG, Layout
from tilegen.layout.fragments import ldmatrix, mma_a, mma_b, mma_c
from tilegen.layout.shared import element_swizzle

IndexMap = Callable[[Any, Any], tuple[Any, Any]]


def _a(bits: int) -> Layout:
    return mma_a(16, K_BITS // bits, bits)


def _b(bits: int) -> Layout:
    """Two instructions' worth, as n x k."""
    return mma_b(K_BITS // bits, bits).tile(REG, (2, 1))


def _to_element(layout: Layout) -> IndexMap:
    def index_map(thread_id: Any, local_id: Any) -> tuple[Any, Any]:
        row, column = layout.element(lane=thread_id, reg=local_id)
        return row, column

    return index_map


def _to_lane(layout: Layout) -> IndexMap:
    def index_map(i: Any, j: Any) -> tuple[Any, Any]:
        place = layout.locate(i, j)
        return place[LANE], place[REG]

    return index_map


def _both_ways(layout: Layout) -> tuple[IndexMap, IndexMap]:
    """For a tile that has K last ("sr"), and for one that has it first ("rs")."""
    return _to_lane(layout), _to_lane(layout.select([1, 0]))


mma_store_index_map = _to_element(mma_c().tile(REG, (1, 2)))
mma_store_32x8_to_shared_16x16_layout = mma_32x8_to_shared_16x16_layout = mma_store_index_map
mma_store_index_map_fp64 = mma_store_32x2_to_shared_8x8_layout_fp64 = _to_element(mma_c(8))

mma_load_a_32x4_to_shared_16x8_layout = _to_element(_a(32))
mma_load_b_32x4_to_shared_16x8_layout = _to_element(_b(32))
mma_load_a_32x8_to_shared_16x16_layout = _to_element(_a(16))
mma_load_b_32x8_to_shared_16x16_layout = _to_element(_b(16))
mma_load_a_32x16_to_shared_16x32_layout = _to_element(_a(8))
mma_load_b_32x16_to_shared_16x32_layout = _to_element(_b(8))
mma_load_a_32x32_to_shared_16x64_layout = _to_element(_a(4))

shared_16x8_to_mma_32x4_layout_sr_a, shared_16x8_to_mma_32x4_layout_rs_a = _both_ways(_a(32))
shared_16x8_to_mma_32x4_layout_sr_b, shared_16x8_to_mma_32x4_layout_rs_b = _both_ways(_b(32))
shared_16x16_to_mma_32x8_layout_sr_a, shared_16x16_to_mma_32x8_layout_rs_a = _both_ways(_a(16))
shared_16x16_to_mma_32x8_layout_sr_b, shared_16x16_to_mma_32x8_layout_rs_b = _both_ways(_b(16))
shared_16x32_to_mma_32x16_layout_sr_a, shared_16x32_to_mma_32x16_layout_rs_a = _both_ways(_a(8))
shared_16x32_to_mma_32x16_layout_sr_b, shared_16x32_to_mma_32x16_layout_rs_b = _both_ways(_b(8))
shared_16x16_to_mma_32x8_layout = shared_16x16_to_mma_32x8_layout_sr_a
shared_16x32_to_mma_32x16_layout = shared_16x32_to_mma_32x16_layout_sr_a
shared_32x16_to_mma_32x16_layout = shared_16x32_to_mma_32x16_layout_rs_b


def get_mma_micro_size(dtype: object) -> tuple[int, int, int]:
    """The M, N and K of the piece that one `mma_atom` multiplies."""
    bits = packed_bits(T.dtype(dtype))
    side = 8 if bits == 64 else 16
    return side, side, K_BITS // bits


def get_ldmatrix_offset(
    matrix: str,
    row_idx: Any,
    col_idx: Any,
    stride: Any,
    dtype: object = "float16",
    transposed: bool = False,
) -> tuple[Any, Any]:
    """Where in a piece the row starts that lane `row_idx` gives `ldmatrix.x4`, plus `col_idx`."""
    bits = packed_bits(T.dtype(dtype))
    if matrix not in ("A", "B") or bits > 32 or (bits != 16 and transposed != (matrix == "B")):
        refuse(
            f"ldmatrix cannot load {matrix!r} of {dtype} with transposed={transposed}",
            'Give "A" or "B". Unless it has 16 bits, store it with K as its last dimension.',
        )
    holder = ldmatrix(4).locate(row_idx, 0)
    layout = _b(bits) if transposed else _a(bits)
    row, column = layout.element(lane=holder[LANE], reg=holder[REG] * 16 // bits)
    return row, column + col_idx


def _mode(row_size: int, dtype: object, swizzle_bytes: int | None) -> SwizzleMode:
    row_bytes = int(row_size) * packed_bits(T.dtype(dtype)) // 8
    width = swizzle_bytes or SwizzleMode.widest(row_bytes).width_bytes
    if width not in (32, 64, 128) or row_bytes % width:
        refuse(
            f"rows of {row_bytes} bytes cannot have a swizzle of {swizzle_bytes or 32} bytes",
            "A swizzle is 32, 64 or 128 bytes wide, and divides the row.",
        )
    return SwizzleMode.from_width(width)


def swizzle_width(row_size: int, dtype: object, swizzle_bytes: int | None = None) -> int:
    """The columns in each box of a swizzled tile."""
    return 8 * _mode(row_size, dtype, swizzle_bytes).width_bytes // packed_bits(T.dtype(dtype))


def get_swizzle_layout(
    row_idx: Any, col_idx: Any, row_size: int, dtype: object, swizzle_bytes: int | None = None
) -> tuple[Any, ...]:
    """The box, the row and the column in that box at which a swizzled tile keeps an element."""
    width = swizzle_width(row_size, dtype, swizzle_bytes)
    swizzle = element_swizzle(_mode(row_size, dtype, swizzle_bytes), packed_bits(T.dtype(dtype)))
    assert swizzle
    return col_idx // width, row_idx, swizzle(row_idx * width + col_idx % width) % width


def make_mma_swizzle_layout(shared_buf: Any, is_smooth: bool = False) -> T.Layout:
    """A swizzle if the rows are multiples of 64 bytes. Otherwise, or if `is_smooth`, row-major."""
    shape, dtype = shared_buf.shape, shared_buf.dtype
    if is_smooth or len(shape) < 2 or shape[-1] * packed_bits(dtype) % 512:
        return T.Layout(shape, lambda *indices: indices)
    return T.Layout(shape, lambda *at: [*at[:-2], *get_swizzle_layout(*at[-2:], shape[-1], dtype)])  # type: ignore[call-arg]
