"""The class for mma.sync loops, and its subclasses for operands that the host has packed."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

import tilegen.language as T
from tilegen.compat.cuda.intrinsics.operands import (
    checked,
    in_pairs,
    part,
    private_run,
    spanning,
    warp_copy,
)
from tilegen.compat.cuda.intrinsics.warp_macros import A, B, C, TensorCoreIntrinEmitter, lift
from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.targets import WARP_THREADS
from tilegen.language.tracing.tracer import refuse
from tilegen.layout.algebra import split
from tilegen.layout.core import LANE, REG, Layout

__all__ = [
    "INT4TensorCoreIntrinEmitter",
    "INT4TensorCoreIntrinEmitterWithLadderTransform",
    "TensorCoreIntrinEmitter",
    "TensorCoreIntrinEmitterWithLadderTransform",
    "TransformKind",
    "lift",
]


class TransformKind(IntEnum):
    """How far an operand was rearranged beforehand. All but the first make it a tile of pieces."""

    NonTransform = 0
    #: Each piece is a row-major matrix.
    InterWarpTransform = 1
    #: Each piece has every lane's first word, then every lane's second, and so on.
    IntraWarpTransform = 2
    #: Each piece has all of lane 0's elements, then all of lane 1's, and so on.
    LDMatrixTransform = 3


class TensorCoreIntrinEmitterWithLadderTransform(TensorCoreIntrinEmitter):
    """For operands that were rearranged on the host, as `[row piece, K piece, row, K]`.

    With `LDMatrixTransform`, each element of B's buffers may pack `num_elems_per_byte` weights.
    The kernel then unpacks them between `ldmatrix_b` and `mma`.
    """

    def __init__(
        self,
        a_dtype: Any = T.float16,
        b_dtype: Any = T.float16,
        accum_dtype: Any = T.float16,
        a_transposed: bool = False,
        b_transposed: bool = False,
        block_row_warps: int = 2,
        block_col_warps: int = 2,
        warp_row_tiles: int = 8,
        warp_col_tiles: int = 8,
        chunk: int = 16,
        reduce_k: int = 1,
        num_elems_per_byte: int = 1,
        is_m_first: bool | None = False,
        transform_kind_a: int = 0,
        transform_kind_b: int = 0,
        thread_var: Any = None,
    ) -> None:
        types = a_dtype, b_dtype, accum_dtype, a_transposed, b_transposed
        sizes = block_row_warps, block_col_warps, warp_row_tiles, warp_col_tiles, chunk, reduce_k
        super().__init__(*types, *sizes, num_elems_per_byte, is_m_first, thread_var)
        kinds = transform_kind_a, transform_kind_b
        if any(kind not in list(TransformKind) for kind in kinds):
            refuse(f"the transform kinds are {kinds}", "Each is a TransformKind, from 0 to 3.")
        self.transform_kind_a, self.transform_kind_b = map(TransformKind, kinds)

    def _rearranged(self, side: int, kind: TransformKind, packing: int) -> Layout:
        """One piece as it lies in memory."""
        piece = self._pieces[side]
        if kind is TransformKind.InterWarpTransform:
            if not self._is_k_major(side):
                refuse(f"{kind.name} needs K as the last dimension of {'AB'[side]}")
            return piece
        count, lanes = piece.extent(REG) // packing, (WARP_THREADS, 1, LANE)
        run = count
        if kind is TransformKind.IntraWarpTransform:
            run = max(32 // packed_bits((self.a_dtype, self.b_dtype)[side]), 1)
        (flat,) = Layout([[(count // max(run, 1), run, REG), lanes, (run, 1, REG)]]).dims
        dims = split(flat, piece.shape[1] // packing)
        if dims is None or piece.extent(REG) % packing or piece.replicas:
            refuse(
                f"{kind.name} cannot deal a {piece.shape} piece to lanes, {packing} to an element"
            )
        return Layout(dims)

    def _load(self, side: int, local: Any, shared: Any, ki: Any, rk: Any) -> None:
        kind = (self.transform_kind_a, self.transform_kind_b)[side]
        if kind is TransformKind.NonTransform:
            super()._load(side, local, shared, ki, rk)
            return
        name = f"ldmatrix_{'ab'[side]}"
        source, target = f"the source of {name}", f"the target of {name}"
        packs = side == B and kind is TransformKind.LDMatrixTransform
        packing = self.num_elems_per_byte if packs else 1
        dtype = None if packing > 1 else (self.a_dtype, self.b_dtype)[side]
        piece, count = self._rearranged(side, kind, packing), (self.warp_rows, self.warp_cols)[side]
        layout = Layout([[(count, piece.extent(REG), REG)], [], *piece.dims], piece.replicas)
        steps = self.chunk * self.reduce_k // self.micro_size_k
        tile = checked(shared, source, dtype, "shared", "global")
        tile = spanning(tile, source, (self._shape[side] // piece.shape[0], steps, *piece.shape))
        if tile.extents[-2:] != piece.shape:
            refuse(f"{source} must end in pieces of {piece.shape}, but is {tile}", "Do not pad it.")
        box = part(tile, (self._place()[side] * count, self._step(ki, rk), 0, 0), layout.shape)
        warp_copy(private_run(local, target, tile.dtype, layout.extent(REG)), box, layout, name)


class INT4TensorCoreIntrinEmitter(TensorCoreIntrinEmitter):
    """For int8 or uint8 buffers whose bytes each hold two 4-bit integers. `chunk` counts bytes."""

    @property
    def _dtypes(self) -> tuple[str, str, str]:
        a, b = (dtype.replace("int8", "int4") for dtype in (self.a_dtype, self.b_dtype))
        return a, b, str(self.accum_dtype)

    def _set_sizes(self, layouts: tuple[Layout, ...]) -> None:
        in_bytes = {self.a_dtype, self.b_dtype} <= {"int8", "uint8"}
        if not (in_bytes and self._is_k_major(A) and self._is_k_major(B)):
            refuse(
                "this emitter takes bytes that each hold two neighbours along K",
                "Use int8 or uint8, with a_transposed=False and b_transposed=True.",
            )
        super()._set_sizes((in_pairs(layouts[A]), in_pairs(layouts[B]), layouts[C]))


class INT4TensorCoreIntrinEmitterWithLadderTransform(
    INT4TensorCoreIntrinEmitter, TensorCoreIntrinEmitterWithLadderTransform
):
    """The same, for operands that were rearranged on the host."""
