"""The macros of a hand-written `mma.sp` loop, whose A is 2:4 sparse."""

from __future__ import annotations

from typing import Any

import tilegen.language as T
from tilegen.compat.cuda.intrinsics.operands import in_pairs
from tilegen.compat.cuda.intrinsics.warp_macros import A, B, C, E, TensorCoreIntrinEmitter
from tilegen.language.constructs.loops import nested
from tilegen.language.tracing.tracer import refuse
from tilegen.layout.core import REG, Layout
from tilegen.layout.fragments import mma_metadata

__all__ = ["SparseTensorCoreIntrinEmitter"]


class SparseTensorCoreIntrinEmitter(TensorCoreIntrinEmitter):
    """A and its metadata E are as `tilegen.sparse.compress` gives them. `warp_k` counts B's K."""

    SPARSE_FACTOR = 2
    emitter = "mma.sp"

    def __init__(
        self,
        a_dtype: Any = T.float16,
        e_dtype: Any = T.uint8,
        b_dtype: Any = T.float16,
        accum_dtype: Any = T.float16,
        a_transposed: bool = False,
        b_transposed: bool = False,
        e_transposed: bool = False,
        block_row_warps: int = 2,
        block_col_warps: int = 2,
        warp_row_tiles: int = 8,
        warp_col_tiles: int = 8,
        warp_k: int = 16,
        reduce_k: int = 1,
        num_elems_per_byte: int = 1,
        is_m_first: bool = False,
        thread_var: Any = None,
    ) -> None:
        self.e_dtype, self.e_transposed, self.warp_k = T.dtype(e_dtype), bool(e_transposed), warp_k
        if T.dtype(a_dtype).bits not in (8, 16, 32):
            refuse(f"a sparse A cannot be {a_dtype}", "Use a type of 8, 16 or 32 bits.")
        types = a_dtype, b_dtype, accum_dtype, a_transposed, b_transposed
        sizes = block_row_warps, block_col_warps, warp_row_tiles, warp_col_tiles, warp_k, reduce_k
        super().__init__(*types, *sizes, num_elems_per_byte, is_m_first, thread_var)

    @property
    def _buffer_dtypes(self) -> tuple[str, ...]:
        return *super()._buffer_dtypes, self.e_dtype

    def _is_k_major(self, side: int) -> bool:
        return not self.e_transposed if side == E else super()._is_k_major(side)

    def _piece_of(self, m: int, n: int) -> list[tuple[str, tuple[int, int]]]:
        a, (b, (_, k)), c = super()._piece_of(m, n)
        words = mma_metadata(self.a_dtype.bits).shape[1]
        return [a, (b, (n, self.SPARSE_FACTOR * k)), c, ("uint16", (m, words))]

    def _set_sizes(self, layouts: tuple[Layout, ...]) -> None:
        """The plan's metadata is in 16-bit words, and the author's may be narrower or wider."""
        words, bits = layouts[E], self.e_dtype.bits
        widths = (8, 16, 32) if words.dims[1][-1].axis == REG else (8, 16)
        if "int" not in self.e_dtype or bits not in widths:
            refuse(
                f"the metadata of {self.a_dtype} cannot be {self.e_dtype}",
                f"Use integers of {' or '.join(map(str, widths))} bits.",
            )
        metadata = {8: _in_halves, 32: in_pairs}[bits](words) if bits != 16 else words
        super()._set_sizes((layouts[A], layouts[B], layouts[C], metadata))
        self.local_size_e = metadata.extent(REG)
        #: The elements along K that one element of the metadata covers.
        self.e_factor = self.micro_size_k // metadata.shape[1]

    def ldmatrix_e(self, E_local_buf: Any, E_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        """Load the metadata of this warp's rows, for step `ki` of chunk `rk`."""
        self._load(E, E_local_buf, E_shared_buf, ki, rk)

    def mma_sp(
        self,
        A_local_buf: Any,
        E_local_buf: Any,
        B_local_buf: Any,
        C_local_buf: Any,
        k_inner: Any = 0,
    ) -> None:
        """`C += A @ B` for one step, where E says which elements A holds."""
        held = self._held([A_local_buf, B_local_buf, C_local_buf, E_local_buf], k_inner)
        with nested((self.warp_rows, self.warp_cols), "ij", kind="unroll") as (i, j):
            self._multiply_piece(held, i, j)
        self._put_back(C_local_buf, held[C])


def _in_halves(layout: Layout) -> Layout:
    """Each element as two neighbours along K."""
    rows, columns = (
        [digit._replace(stride=2 * digit.stride) if digit.axis == REG else digit for digit in dim]
        for dim in layout.dims
    )
    return Layout([rows, [*columns, (2, 1, REG)]], layout.replicas)
