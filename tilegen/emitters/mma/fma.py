"""GEMM by plain multiply-adds, for any shape and any types."""

from __future__ import annotations

from itertools import product
from math import gcd
from typing import NamedTuple

from tilegen.emitters import (
    Builder,
    Declined,
    GemmRequest,
    InRegisters,
    InShared,
    Layout,
    MmaPlan,
    Operands,
    Target,
    WarpGrid,
    cast,
)

#: Added to the cost, so that any tensor-core plan wins however much it pads.
_LAST_RESORT = 1e6
_VECTOR_BITS = 128
#: The registers of the whole block that may hold operands; and of one thread.
_BLOCK_OPERANDS, _THREAD_OPERANDS = 16384, 64
#: A trip of the loop along K has about this many multiply-adds, beside which its branch is cheap.
_TRIP = 128


class _Detail(NamedTuple):
    #: The type that terms are multiplied and added in.
    dtype: str
    #: A thread's share of each operand, for a few steps of K.
    a: Layout
    b: Layout


class Fma:
    name = "fma"

    def plan(self, gemm: GemmRequest, target: Target) -> MmaPlan | Declined:
        if gemm.c.space == "tensor" or gemm.pair or gemm.scale_a:
            return Declined("has no tensor memory, block pairs or block scales", absent=True)
        # A thread reads vectors: along K if an operand runs that way, else of neighbouring rows.
        runs = [(1,) if side.k_major else (4, 2, 1) for side in (gemm.a, gemm.b)]
        shapes = product((1, 2, 4, 8, 16, 32), *runs)
        grids = ((WarpGrid.choose(gemm, r * m, 32 // r * n), r, m, n) for r, m, n in shapes)
        grid, rows, m_run, n_run = min(
            ((grid, r, m, n) for grid, r, m, n in grids if grid),
            key=lambda found: (found[0].work, _held(found[0], found[1]), -found[2] - found[3]),
        )
        down, across = (rows, 32 // rows, "lane"), (32 // rows, 1, "lane")
        room = min(_BLOCK_OPERANDS // (32 * gemm.warps), _THREAD_OPERANDS) * 32
        bits = max(gemm.a.bits, gemm.b.bits)
        depth = min(gemm.k & -gemm.k, _VECTOR_BITS // bits)
        while depth > 1 and depth * _held(grid, rows) * max(bits, 32) > room:
            depth //= 2
        a, b = (
            Layout([[own, (run, 1, "reg")], [(depth, run, "reg")]], [other])
            for own, other, run in ((down, across, m_run), (across, down, n_run))
        )
        c = Layout([[down, (m_run, n_run, "reg")], [across, (n_run, 1, "reg")]])
        # Narrow floats are multiplied and added in float32, and rounded once for each term.
        wide = "float32" if "float" in gemm.c.dtype and gemm.c.bits < 32 else gemm.c.dtype
        return MmaPlan(
            "fma",
            InShared(gemm.a.dtype, gemm.a.k_major),
            InShared(gemm.b.dtype, gemm.b.k_major),
            InRegisters(gemm.c.dtype, grid.c(c)),
            gemm.k,
            cost=grid.work * gemm.k / target.machine.fma_lanes + _LAST_RESORT,
            slow="plain FMA instructions do the work, not tensor cores",
            detail=_Detail(wide, grid.a(a, depth), grid.b(b, depth)),
        )

    def emit(self, plan: MmaPlan, operands: Operands, out: Builder) -> None:
        layout, dtype, (wide, a_share, b_share) = plan.c.layout, plan.c.dtype, plan.detail
        depth, sums = a_share.shape[1], layout.extent("reg")
        steps = gcd(plan.k // depth, 1 << max(_TRIP // (depth * sums), 1).bit_length() - 1)
        with out.in_batches(plan.k // depth, steps, "int32") as step:
            a, b = operands.a.fetch(a_share, step * depth), operands.b.fetch(b_share, step * depth)
            with out.loop(depth, unroll=True) as k, out.loop(sums, unroll=True) as register:
                row, column = layout.element(reg=register)
                term = cast(a.get(row, k), wide) * cast(b.get(column, k), wide)
                total = cast(operands.c.get(row, column), wide) + term
                operands.c.set(row, column, cast(total, dtype))


def _held(grid: WarpGrid, rows: int) -> int:
    """The elements that a thread reads for each step of K, if a warp has so many rows of lanes."""
    return grid.m // rows + grid.n * rows // 32
