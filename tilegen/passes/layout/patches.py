"""Finds the patch matrix of a convolution in a load's index arithmetic, so that TMA can do it.

The indices are evaluated for every row and every column, so their spelling does not matter.
"""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

import numpy as np
from tvm import tirx

from tilegen.ir.evaluate import NotStaticError, evaluate
from tilegen.ir.expr import (
    Expr,
    Load,
    Var,
    cast,
    conjuncts,
    const,
    constant,
    divisors_in,
    is_zero,
    separate,
    variables_in,
)
from tilegen.ir.nodes import Buffer, Filter, Region, buffer_of
from tilegen.passes.program import Draft

Table = np.ndarray[Any, Any]
_MOST_POINTS, _LARGEST_FILTER = 2**22, 16


class _Side(NamedTuple):
    """The variables that pick a row, or a column. Each has an axis for its values."""

    values: dict[Var, Table]
    #: What they add to each index of the image.
    indices: list[Table]


def patches_in(draft: Draft, value: Expr, steps: tuple[Var, ...], tile: Buffer) -> Region | None:
    """The box of an NHWC image's patch matrix that has `value` at `steps`, if there is one."""
    is_masked = isinstance(value, tirx.Select) and is_zero(value.false_value)
    load, tests = (value.true_value, conjuncts(value.condition)) if is_masked else (value, [])
    if not isinstance(load, Load) or len(steps) != 2 or divisors_in(value):
        return None
    image = buffer_of(load)
    shape = [constant(size) or 0 for size in image.shape]
    is_plain = image.scope == "global" and image.root.address is None and image.strides is None
    if len(shape) != 4 or not (is_plain and all(shape)) or image.dtype != tile.dtype:
        return None
    across = variables_in(value) & {steps[0], *draft.kernel.blocks}
    parts = [separate(index, across) for index in load.indices]
    if not all(parts) or image.patches or not set(steps) <= variables_in(load):
        return None
    try:
        rows = _side(draft, across, [part[0] for part in parts if part])
        columns = _side(draft, variables_in(value) - across, [part[1] for part in parts if part])
        window = _filter(shape, rows, columns)
        corner = window and _corner(window, shape, rows, columns, steps, list(tests))
    except NotStaticError:
        return None
    if not (window and corner):
        return None
    return Region(draft.keep(window.patches(image)), corner, tile.whole().extents)


def _side(draft: Draft, variables: set[Var], parts: list[Expr]) -> _Side:
    ordered = sorted(variables, key=lambda var: var.name)
    ends = [draft.facts.bounds(var) for var in ordered]
    if any(low for low, _ in ends) or prod(high + 1 for _, high in ends) > _MOST_POINTS:
        raise NotStaticError
    grids = np.indices([high + 1 for _, high in ends])
    values = dict(zip(ordered, grids, strict=True))
    return _Side(values, [evaluate(part, values) + 0 * grids[0] for part in parts])


def _filter(shape: list[int], rows: _Side, columns: _Side) -> Filter | None:
    """The only one that may fit, by the values that the load's x takes."""
    stride, dilation = (
        int(np.gcd.reduce((side.indices[2] - side.indices[2].flat[0]).ravel())) or 1
        for side in (rows, columns)
    )
    pad = -int(rows.indices[2].flat[0] + columns.indices[2].flat[0])
    size = int(np.ptp(columns.indices[2])) // dilation + 1
    window = Filter(size, stride, dilation, pad)
    fits = pad >= 0 and size <= _LARGEST_FILTER and min(map(window.outputs, shape[1:3])) > 0
    return window if fits else None


def _corner(
    window: Filter,
    shape: list[int],
    rows: _Side,
    columns: _Side,
    steps: tuple[Var, ...],
    tests: list[Expr],
) -> tuple[Expr, Expr] | None:
    """The tile's first row and column, if all its elements are those of the patch matrix."""
    origin = [index.flat[0] for index in columns.indices]
    n, y, x, channel = (index + at for index, at in zip(rows.indices, origin, strict=True))
    image, dy, dx, along = (index - at for index, at in zip(columns.indices, origin, strict=True))
    down, across = map(window.outputs, shape[1:3])
    row = (n * down + (y + window.pad) // window.stride) * across + (
        x + window.pad
    ) // window.stride
    column = (dy // window.dilation * window.size + dx // window.dilation) * shape[3] + along
    is_same = np.array_equal(window.corner(shape, row), (n, y, x)) and not channel.any()
    if not is_same or image.any() or not np.array_equal(window.tap(shape, column), (dy, dx, along)):
        return None
    # Rows past the last image are zero anyway. Columns past the last tap must be masked.
    kept = np.ones_like(column, bool)
    for test in tests:
        if variables_in(test) <= columns.values.keys():
            kept &= evaluate(test, columns.values)
        elif not np.all(evaluate(test, rows.values) | (n >= shape[0])):
            return None
    if not np.array_equal(kept, column < window.size**2 * shape[3]):
        return None
    top, left = _linear(row, rows, steps[0]), _linear(column, columns, steps[1])
    return None if top is None or left is None else (top, left)


def _linear(table: Table, side: _Side, step: Var) -> Expr | None:
    """`table - step` as a sum of multiples of the side's other variables, if it is one."""
    rest = table - side.values[step]
    if rest.min() < 0 or table.max() >= 2**31:
        return None
    total = const(int(rest.flat[0]))
    rest = rest - rest.flat[0]
    for axis, (var, values) in enumerate(side.values.items()):
        factor = int(np.take(rest, 1, axis, mode="clip").flat[0])
        if factor and not var.same_as(step):
            total, rest = total + cast(var, "int32") * factor, rest - values * factor
    return None if rest.any() else total
