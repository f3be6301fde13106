"""What the wgmma and tcgen05 classes share: their macros are products of whole tiles.

Each traces the statement of `T.gemm`, so the compiler lays out the tiles, builds the descriptors,
and adds the fences.
"""

from __future__ import annotations

from typing import Any, Self

import tilegen.language as T
from tilegen.compat.cuda.intrinsics.operands import checked, part, spanning
from tilegen.compat.cuda.intrinsics.warp_macros import TensorCoreIntrinEmitter
from tilegen.emitters import GemmRequest, Matrix, MmaPlan
from tilegen.language.constructs.buffers import Box
from tilegen.language.threads.tensor_cores import MatrixDescriptor
from tilegen.language.tracing.indices import integer
from tilegen.language.tracing.tracer import refuse
from tilegen.language.tracing.values import convert


class TileMacros(TensorCoreIntrinEmitter):
    #: What the author says the tiles' layouts are. Descriptors follow the layouts that they have.
    a_shared_layout: Any = None
    b_shared_layout: Any = None

    def _assign_a_shared_layout(self, layout: Any) -> Self:
        self.a_shared_layout = layout
        return self

    def _assign_b_shared_layout(self, layout: Any) -> Self:
        self.b_shared_layout = layout
        return self

    def _plan(self, name: str, a_space: Any, c_space: Any, **fields: Any) -> MmaPlan:
        a = Matrix(self._dtypes[0], a_space, not self.a_transposed)
        b = Matrix(self._dtypes[1], "shared", self.b_transposed)
        c = Matrix(self._dtypes[2], c_space)
        request = GemmRequest(*self._shape, self.chunk, a, b, c, tf32=True, **fields)
        return self._planned(lambda emitter, target: emitter.plan(request, target), name)

    def _operand(self, side: int, operand: Any, what: str, *scopes: str, pair: bool = False) -> Box:
        """A, B or C, as a box of the shape that this emitter multiplies."""
        (m, n), what = self._shape, f"{'ABC'[side]} of {what}"
        box = checked(operand, what, self._dtypes[side], *scopes)
        if self.reduce_k > 1:
            refuse(f"{what} cannot be shared with reduce_k={self.reduce_k}", "Use reduce_k=1.")
        rows = (m, n // 2 if pair else n)
        shape = (m, n) if side == 2 else self._stored(side, rows[side], self.chunk)
        return spanning(box, what, shape, exactly=True)

    def _atom_of(self, side: int, box: Box, index: Any, rows: int, ki: Any) -> Box:
        """The part of A or B that one instruction reads."""
        first, k = integer(index, "an atom's index") * rows, integer(ki, "ki") * self.micro_size_k
        return part(box, self._stored(side, first, k), self._stored(side, rows, self.micro_size_k))

    @staticmethod
    def _clears_atom(clear_accum: Any, ki: Any) -> Any:
        return T.And(convert(clear_accum, "bool"), ki == 0)

    @staticmethod
    def _descriptor(descriptor: Any) -> MatrixDescriptor:
        if not isinstance(descriptor, MatrixDescriptor):
            refuse(
                f"a matrix descriptor is needed here, not {descriptor!r}",
                "Make one with T.alloc_wgmma_desc or T.alloc_tcgen05_smem_desc.",
            )
        return descriptor
