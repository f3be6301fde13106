"""Boxes that a loop reads for several trips in a row, as `X[0 :+ 64, k // 4 * 16 :+ 16]` is."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import numpy as np
from tvm import tirx

from tilegen.ir.evaluate import evaluate
from tilegen.ir.expr import (
    DIVISIONS,
    Expr,
    cast,
    const,
    divisors_in,
    dtype_of,
    loads_in,
    nodes_in,
    substitute,
    variable,
    variables_in,
)
from tilegen.ir.facts import Facts
from tilegen.ir.nodes import For, Let, Region
from tilegen.ir.walk import bound_by, walk

#: The trips that are tried to find how often a box moves.
_SAMPLE = 96


class Period(NamedTuple):
    #: How long the box usually stays. Only speed depends on this.
    trips: int
    #: Whether a trip is the first to read its box, and whether it is the last.
    begins: Expr
    ends: Expr


def period_of(box: Region, loop: For, facts: Facts) -> Period | None:
    """None if the box moves in most trips or never, or if no trip can tell where the next's is."""
    inside, starts = list(walk(loop.body)), list(box.starts)
    for let in (stmt for stmt in reversed(inside) if type(stmt) is Let):
        starts = [substitute(start, {let.var: let.value}) for start in starts]
    unknown = {var for stmt in inside for var in bound_by(stmt)}
    if loads_in(loop.extent) or any(loads_in(s) or variables_in(s) & unknown for s in starts):
        return None
    moving = [start for start in starts if loop.var in variables_in(start)]
    if not moving or any(divisors_in(s) or not nodes_in(s, DIVISIONS) for s in moving):
        return None
    places = np.array([evaluate(s, {loop.var: np.arange(_SAMPLE + 1)}, 0) for s in moving])
    moves = int(np.diff(places).any(0).sum())
    if not moves or (trips := _SAMPLE // moves) < 2:
        return None
    trip, dtype = loop.var, dtype_of(loop.var)
    zero, is_last = const(0, dtype), tirx.EQ(trip + 1, cast(loop.extent, dtype))

    def at(when: Expr) -> list[Expr]:
        return [substitute(start, {trip: when}) for start in moving]

    first = variable("run", dtype) * trips
    steps = (a - b for n in range(1, trips) for a, b in zip(at(first + n), at(first), strict=True))
    if all(facts.value(step) == 0 for step in steps):
        ends = tirx.EQ((trip + 1) % trips, zero)
        ends = ends if facts.divides(trips, loop.extent) else tirx.Or(ends, is_last)
        return Period(trips, tirx.EQ(trip % trips, zero), ends)
    # The loop may start in the middle of a run, as one that has a share of K does.
    return Period(
        trips,
        reduce(tirx.Or, map(tirx.NE, moving, at(trip - 1)), tirx.EQ(trip, zero)),
        reduce(tirx.Or, map(tirx.NE, moving, at(trip + 1)), is_last),
    )
