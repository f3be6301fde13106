"""A GEMM's operands as matrices, whichever way round the author stored them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal

from tilegen.emitters.mma.protocol import (
    GemmRequest,
    Matrix,
    MmaEmitter,
    MmaPlan,
    Placement,
    extras_of,
)
from tilegen.ir.expr import Expr, cast, const, dtype_of
from tilegen.ir.nodes import Gemm, Region
from tilegen.layout.core import Layout
from tilegen.passes.nodes import Mma, fields_of

_SPACES: dict[str, Literal["shared", "registers", "tensor"]] = {
    "fragment": "registers",
    "tmem": "tensor",
}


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
        space = _SPACES.get(buffer.scope, "shared")
        return Matrix(buffer.dtype, space, k_major, (self.rows, self.columns))

    def indices(self, row: Expr, column: Expr) -> tuple[Expr, ...]:
        steps = dict(zip(self.dims, (row, column), strict=True))
        return tuple(
            start + cast(steps[dim], dtype_of(start)) if dim in steps else start
            for dim, start in enumerate(self.region.starts)
        )

    def load(self, row: Expr, column: Expr) -> Expr:
        return self.region.buffer.load(self.indices(row, column))

    def part(self, axes: str, cuts: Mapping[str, tuple[Fraction, Fraction]]) -> Operand | None:
        """What goes with a part of the product; None if that would cut through an element.

        `cuts` has the part's start and extent along some axes, as fractions of the whole.
        """
        corner, extents = [], list(self.region.extents)
        for axis, dim in zip(axes, self.dims, strict=True):
            start, extent = (share * extents[dim] for share in cuts.get(axis, (0, 1)))
            if start % 1 or extent % 1:
                return None
            corner.append(const(int(start)))
            extents[dim] = int(extent)
        region = replace(self.region, starts=self.indices(*corner), extents=tuple(extents))
        return replace(self, region=region)

    def in_buffer_order(self, layout: Layout) -> Layout:
        """A layout over rows and columns, as one over the region's dimensions."""
        rank = len(self.region.extents)
        return layout.select([self.dims.index(d) if d in self.dims else None for d in range(rank)])


def matrices_of(gemm: Gemm) -> list[Operand]:
    """A, B, C, and any scales or extras."""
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
    return found + [Operand(extra.region, extra.dims) for extra in gemm.extras]


def axes_of(gemm: Gemm, emitter: MmaEmitter) -> list[str]:
    """The axes that the rows and columns of each operand follow."""
    further = ["mk", "nk"] if gemm.scales else [extras_of(emitter)[x.name] for x in gemm.extras]
    return ["mk", "nk", "mn", *further]


def request_of(gemm: Gemm, **fields: Any) -> GemmRequest:
    """What emitters are told of a GEMM. `fields` say how it is run."""
    a, b, c, *further = (operand.matrix for operand in matrices_of(gemm))
    if gemm.scales:
        fields |= {"scale_a": further[0], "scale_b": further[1]}
        fields["scale_blocks"] = gemm.scales.block_a, gemm.scales.block_b
    extras = {extra.name: matrix for extra, matrix in zip(gemm.extras, further, strict=False)}
    k = max(a.shape[1], b.shape[1])
    return GemmRequest(*c.shape, k, a, b, c, pair=gemm.pair, extras=extras, **fields)


def mma_operands(mma: Mma) -> list[Operand]:
    """A, B, C, and any scales or extras, in the order of `placements_of`."""
    found = [Operand(*pair) for pair in zip((mma.a, mma.b, mma.c), mma.dims, strict=True)]
    return found + matrices_of(mma)[3:]


def placements_of(plan: MmaPlan) -> list[Placement]:
    """Where the plan wants A, B, C, and any scales or extras."""
    scales = [place for place in (plan.scale_a, plan.scale_b) if place]
    return [plan.a, plan.b, plan.c, *scales, *(plan.extras[x] for x in sorted(plan.extras))]


def with_operands(gemm: Gemm, operands: list[Operand]) -> dict[str, Any]:
    """The fields of `gemm` when it has these operands instead."""
    a, b, c, *further = operands
    found = fields_of(gemm)
    found |= {"a": a.region, "b": b.region, "c": c.region, "dims": (a.dims, b.dims, c.dims)}
    found |= {"transpose_a": False, "transpose_b": True, "scales": None}
    if gemm.scales and further:
        found["scales"] = replace(gemm.scales, a=further[0].region, b=further[1].region)
    if gemm.extras:
        pairs = zip(gemm.extras, further, strict=True)
        found["extras"] = tuple(replace(old, region=x.region, dims=x.dims) for old, x in pairs)
    return found
