"""The box of indices that an access may reach, to tell two accesses to one buffer apart."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any, TypeAlias

import numpy as np

from tilegen.ir.evaluate import NotStaticError, evaluate
from tilegen.ir.expr import Var, variables_in
from tilegen.ir.facts import Facts
from tilegen.ir.nodes import Region

#: The least and the greatest index in each dimension. It is empty if they are not known.
Box: TypeAlias = tuple[tuple[int, int], ...]


def box_of(region: Region, facts: Facts) -> Box:
    sides = zip(map(facts.bounds, region.starts), region.extents, strict=True)
    return tuple((low, high + extent - 1) for (low, high), extent in sides)


def are_apart(first: Box, second: Box) -> bool:
    return any(a[1] < b[0] or b[1] < a[0] for a, b in zip(first, second, strict=False))


def indices_of(region: Region, ranges: Mapping[Var, range], most: int) -> list[Any] | None:
    """An array for each start of the region, of its values while the variables cover `ranges`.

    None if a start depends on anything else, or if there would be more than `most` points.
    """
    used = list(set().union(*map(variables_in, region.starts)))
    if not all(var in ranges for var in used) or prod(len(ranges[var]) for var in used) > most:
        return None
    values = dict(zip(used, np.meshgrid(*(ranges[var] for var in used), sparse=True), strict=True))
    try:
        return list(np.broadcast_arrays(*(evaluate(start, values) for start in region.starts)))
    except NotStaticError:
        return None
