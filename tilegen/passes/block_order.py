"""The order in which the grid's blocks are visited."""

from __future__ import annotations

from dataclasses import replace

from tvm import tirx

from tilegen.ir.expr import Expr, cast, dtype_of, variable
from tilegen.ir.nodes import Block, Let
from tilegen.passes.unit import Unit


def in_panels(number: Expr, along: Expr, across: Expr, size: int) -> tuple[Expr, Expr]:
    """The `number`th point of a grid that is visited in panels `size` points across.

    The last panel may be narrower. Every other panel is walked backwards, so that it begins with
    what the one before left in L2.
    """
    panel, within = number // (along * size), number % (along * size)
    width = tirx.Min(across - panel * size, cast(tirx.const(size, "int32"), dtype_of(number)))
    step = within // width
    return tirx.Select(
        tirx.EQ(panel % 2, panel * 0), step, along - 1 - step
    ), panel * size + within % width


def order_blocks(unit: Unit, body: Block) -> Block:
    """Apply `T.use_swizzle`. Clusters stay together."""
    kernel = unit.kernel
    if kernel.panel is None:
        return body
    size, direction = kernel.panel
    launched = variable("block_x"), variable("block_y")
    width, height = (
        cast(extent, "int32") // n
        for extent, n in zip(kernel.grid, kernel.cluster[:2], strict=False)
    )
    for var, extent in zip(launched, kernel.grid, strict=False):
        unit.facts.count(var, extent)
    number = launched[0] // kernel.cluster[0] + launched[1] // kernel.cluster[1] * width
    if direction == "row":
        x, y = in_panels(number, width, height, size)
    else:
        y, x = in_panels(number, height, width, size)
    names = [
        Let(var, cast(index * n + own % n, dtype_of(var)), span=kernel.span)
        for var, index, own, n in zip(kernel.blocks, (x, y), launched, kernel.cluster, strict=False)
    ]
    unit.kernel = replace(kernel, blocks=(*launched, kernel.blocks[2]))
    return (*names, *body)
