"""A GEMM's operands as matrices, whichever way round the author stored them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from tilegen.emitters.mma.protocol import Matrix, MmaPlan, Placement
from tilegen.ir.expr import Expr, cast, dtype_of
from tilegen.ir.nodes import Gemm, Region
from tilegen.layout.core import Layout
from tilegen.passes.nodes import Mma, fields_of


@dataclass(frozen=True)
class Operand:
    """A region as a matrix: rows run along M or N, and columns along K, or along N for C."""

    region: Region
    dims: tuple[int, int]

    @property
    def rows(self) -> int:
        return self.region.extents[self.dims[0]]

    @property
    def columns(self) -> int:
        return self.region.extents[self.dims[1]]

    @property
    def matrix(self) -> Matrix:
        buffer, k_major = self.region.buffer, self.dims[1] > self.dims[0]
        if buffer.scope == "fragment":
            return Matrix(buffer.dtype, "registers", k_major)
        return Matrix(buffer.dtype, "tensor" if buffer.scope == "tmem" else "shared", k_major)

    def indices(self, row: Expr, column: Expr) -> tuple[Expr, ...]:
        steps = dict(zip(self.dims, (row, column), strict=True))
        return tuple(
            start + cast(steps[dim], dtype_of(start)) if dim in steps else start
            for dim, start in enumerate(self.region.starts)
        )

    def load(self, row: Expr, column: Expr) -> Expr:
        return self.region.buffer.load(self.indices(row, column))

    def in_buffer_order(self, layout: Layout) -> Layout:
        """A layout over rows and columns, as one over the region's dimensions."""
        rank = len(self.region.extents)
        return layout.select([self.dims.index(d) if d in self.dims else None for d in range(rank)])


def matrices_of(gemm: Gemm) -> list[Operand]:
    """A, B, C and any scales."""
    a, b, c = gemm.dims
    found = [
        Operand(gemm.a, (a[1], a[0]) if gemm.transpose_a else a),
        Operand(gemm.b, b if gemm.transpose_b else (b[1], b[0])),
        Operand(gemm.c, c),
    ]
    for region in (gemm.scales.a, gemm.scales.b) if gemm.scales else ():
        last = len(region.extents) - 1
        rows = next((dim for dim in range(last) if region.extents[dim] > 1), last - 1)
        found.append(Operand(region, (rows, last)))
    return found


def mma_operands(mma: Mma) -> list[Operand]:
    """A, B, C and any scales, in the order of `placements_of`."""
    found = [Operand(*pair) for pair in zip((mma.a, mma.b, mma.c), mma.dims, strict=True)]
    return found + matrices_of(mma)[3:]


def placements_of(plan: MmaPlan) -> list[Placement]:
    """Where the plan wants A, B, C and any scales."""
    scales = [place for place in (plan.scale_a, plan.scale_b) if place]
    return [plan.a, plan.b, plan.c, *scales]


def with_operands(gemm: Gemm, operands: list[Operand]) -> dict[str, Any]:
    """The fields of `gemm` when it has these operands instead."""
    a, b, c, *scales = operands
    found = fields_of(gemm)
    found |= {"a": a.region, "b": b.region, "c": c.region, "dims": (a.dims, b.dims, c.dims)}
    found |= {"transpose_a": False, "transpose_b": True, "scales": None}
    if gemm.scales and scales:
        found["scales"] = replace(gemm.scales, a=scales[0].region, b=scales[1].region)
    return found
