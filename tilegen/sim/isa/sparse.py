"""The metadata of a sparse A, and the product that it selects (PTX ISA 9.7.14.6 and 9.7.16.10.8).

Half of each group of a row is stored. The group's *code* of 4 bits has two indices, low bits first,
which say where in the group each stored half belongs.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilegen.sim.lanes import Array
from tilegen.sim.memory import FaultError

#: The codes that mean something: for tf32, for `sp::ordered_metadata`, for tcgen05, and elsewhere.
TF32_CODES = (0b0100, 0b1110)
ORDERED_CODES = (0b0100, 0b1000, 0b1001, 0b1100, 0b1101, 0b1110)
TCGEN05_CODES = (*ORDERED_CODES, 0b0110)
DISTINCT_CODES = tuple(code for code in range(16) if code % 5)


def group_size(bits: int) -> int:
    """The elements of a group, half of which are stored."""
    return {32: 2, 4: 8}.get(bits, 4)


def codes_in_registers(words: Array, k: int, bits: int, selector: int) -> Array:
    """[..., row, group] for a warp's 16 rows, from one word of each of its lanes."""
    groups = k // group_size(bits)
    row, group = np.indices((16, groups))
    if bits >= 16:
        thread, nibble = group // 4, group % 4 + 4 * (row // 8)
    else:
        thread, nibble = row // 8 + 2 * (group // 8), group % 8
    lane = 4 * (row % 8) + selector * (groups // 4) + thread
    return np.asarray(words.take(lane, -1) >> (4 * nibble).astype(np.uint32) & 15)


def selectors(k: int, bits: int) -> range:
    """Each picks those of a quad's four lanes that hold the metadata."""
    return range(16 * group_size(bits) // k)


def codes_in_tensor_memory(words: Array, bits: int) -> Array:
    """[..., row, group] for a quarter's 32 rows, from its [..., lane, column] of metadata.

    The manual has this only as pictures. The formulas are those of CuTe's `tmem_e_frg`.
    """
    row, group = np.indices((32, 8 * words.shape[-1]))
    lane, column, nibble = row, group // 8, group % 8
    if bits >= 16:
        lane, nibble = row & ~8 | group // 4 * 8, group % 4 + 4 * (row // 8 % 2)
    return np.asarray(words[..., lane, column] >> (4 * nibble).astype(np.uint32) & 15)


def multiply(
    stored: Array,
    codes: Array,
    right: Array,
    legal: tuple[int, ...],
    dense_product: Callable[[Array, Array], Array] = np.matmul,
) -> Array:
    """The product of a sparse [..., row, K / 2] and [..., K, column], as `dense_product` adds.

    A group of zeros may have the code 0, which is what a load past a tensor's edge gives. The
    manual leaves that undefined, but CUTLASS's sparse kernels fill their ragged edges so.
    """
    halves = stored.reshape(*codes.shape, -1)
    size, is_padding = 2 * halves.shape[-1], (codes == 0) & ~halves.any(-1)
    legal = TF32_CODES if size == 2 else legal
    if (wrong := ~np.isin(codes, legal) & ~is_padding).any():
        raise FaultError(
            f"the sparsity metadata has the code {int(codes[wrong][0]):#06b}, which is undefined\n"
            f"Use {', '.join(f'{code:#06b}' for code in sorted(legal))}, "
            "as tilegen.sparse.compress does."
        )
    indices = np.stack([codes & 3, codes >> 2], -1).astype(np.intp)
    if size == 2:
        places = indices[..., :1] // 2
    else:
        places = (indices[..., None] * (size // 4) + np.arange(size // 4)).reshape(halves.shape)
    places = (places + size * np.arange(codes.shape[-1])[:, None]).reshape(stored.shape)
    left = np.zeros((*stored.shape[:-1], 2 * stored.shape[-1]), stored.dtype)
    np.put_along_axis(left, places, stored, -1)
    if np.isfinite(right).all() and np.isfinite(stored).all():
        return dense_product(left, right)
    # An element of B that no code selects is not read, and so makes no NaN of the sum.
    chosen = np.take_along_axis(right[..., None, :, :], places[..., None], -2)
    terms = stored[..., None] * chosen
    finite = (np.where(np.isfinite(x), x, 0) for x in (left, right))
    return np.asarray(dense_product(*finite) + np.where(np.isfinite(terms), 0, terms).sum(-2))
