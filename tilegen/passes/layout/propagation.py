"""Layout propagation between a loop's iterations and the fragments that it indexes.

An access is *local* if every thread finds the elements of its iterations in its own registers.
`push` guesses a fragment's layout from the loop's, and `pull` the loop's from a fragment's, by
following digits through the indices. `is_local` decides, by enumeration, whether a guess is right.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import prod

import numpy as np

from tilegen.hardware.targets import WARP_THREADS
from tilegen.ir.effects import Access
from tilegen.ir.evaluate import NotStaticError, evaluate
from tilegen.ir.expr import Expr, Var, constant, separate, terms, variables_in
from tilegen.ir.nodes import Parallel
from tilegen.layout.algebra import lowest, replica_count, split
from tilegen.layout.core import REG, WARP, Digit, Layout

_MOST_POINTS = 1 << 21
#: A fragment of which a loop sees only a part gets more registers than the loop: this many times
#: as many, or else this many in all.
_MOST_GROWTH, _FEW_REGISTERS = 8, 32


def _plain(
    loop: Parallel, indices: Sequence[Expr], shape: Sequence[int]
) -> list[int | None] | None:
    """The loop dimension behind each index, if each spans its dimension with its own variable."""
    unused = {var: dim for dim, var in enumerate(loop.vars)}
    dims: list[int | None] = []
    for index, size in zip(indices, shape, strict=True):
        dim = unused.pop(index, None)
        if (size != 1 or constant(index) != 0) and (dim is None or loop.extents[dim] != size):
            return None
        dims.append(dim)
    return dims


def _prime_digits(layout: Layout) -> Iterator[tuple[int, int, Digit]]:
    for dim, weight, (extent, stride, axis) in layout.digits():
        while extent > 1:
            factor = next(n for n in range(2, extent + 1) if extent % n == 0)
            yield dim, weight, Digit(factor, stride, axis)
            extent, stride, weight = extent // factor, stride * factor, weight * factor


def push(
    loop: Parallel, layout: Layout, indices: Sequence[Expr], shape: Sequence[int], *, gaps: bool
) -> Layout | None:
    """A fragment layout for which the access may be local. With `gaps`, it may miss elements."""
    if (dims := _plain(loop, indices, shape)) is not None:
        return layout.select(dims)
    origin = dict.fromkeys(loop.vars, np.int64(0))
    start = [int(evaluate(index, origin, 0)) for index in indices]
    found: list[list[tuple[int, Digit]]] = [[] for _ in indices]
    replicas = list(layout.replicas)
    for dim, weight, digit in _prime_digits(layout):
        there = origin | {loop.vars[dim]: np.int64(weight)}
        steps = [int(evaluate(i, there, 0)) - s for i, s in zip(indices, start, strict=True)]
        moved = [(at, step) for at, step in enumerate(steps) if step]
        if len(moved) > 1 or min(steps) < 0:
            return None
        if moved:
            found[moved[0][0]].append((moved[0][1], digit))
        elif digit.axis != REG:
            replicas.append(digit)
    # Registers for the gaps go below all others if they hold neighbours, else above.
    spare, growth, result = layout.extent(REG) * _FEW_REGISTERS, 1, []
    for digits, size in zip(found, shape, strict=True):
        reached, built = 1, []
        for weight, digit in [*sorted(digits), (0, Digit(1, 0, REG))]:
            if weight % reached or 0 < weight < reached:
                return None
            gap = weight // reached if weight else -(-size // reached)
            stride = 1 if reached == 1 and weight and growth == 1 else (spare := spare * 2)
            scale = _FEW_REGISTERS if digit.axis == REG else 1
            built += [Digit(gap, stride, REG), digit._replace(stride=digit.stride * scale)]
            reached, growth = reached * gap * digit.extent, growth * gap
        result.append(built[::-1])
    guess = Layout(result, replicas, shape=shape).compact()
    affordable = growth <= _MOST_GROWTH or guess.extent(REG) <= _FEW_REGISTERS
    return guess if growth == 1 or (gaps and affordable) else None


def pull(loop: Parallel, indices: Sequence[Expr], layout: Layout) -> Layout | None:
    """A loop layout for which the access may be local, if the access uses every loop variable."""
    dims: dict[Var, list[Digit]] = {}
    extents = dict(zip(loop.vars, loop.extents, strict=True))
    idle = list(layout.replicas)
    for index, digits in zip(indices, layout.dims, strict=True):
        parts = separate(index, loop.vars)
        if parts is None:
            return None
        rest, reached = list(digits), 1
        for factor, var in sorted(terms(parts[0]), key=lambda term: term[0]):
            if constant(var) is not None or extents.get(var) == 1:
                continue
            halves = (
                split(rest, factor // reached) if factor > 0 and factor % reached == 0 else None
            )
            if var not in extents or var in dims or halves is None:
                return None
            rest, dims[var] = lowest(halves[0], extents[var])
            reached = factor * prod(digit.extent for digit in dims[var])
            idle += [digit for digit in halves[1] if digit.axis != REG]
        idle += [digit for digit in rest if digit.axis != REG]
    ordered = [dims.get(var, []) for var in loop.vars]
    guess = Layout(ordered, idle, shape=loop.extents).compact()
    spans = zip(guess.padded_shape, loop.extents, strict=True)
    return guess if all(span >= extent for span, extent in spans) else None


def is_local(
    loop: Parallel, layout: Layout, access: Access, fragment: Layout, unrolled: Mapping[Var, int]
) -> bool:
    """Whether each thread finds each element in a register of its own, the same one in all threads.

    A write must also reach every replica of its element, and no element twice. `unrolled` has the
    extents of the other variables whose values will be known when the registers are named.
    """
    indices, writes = access.region.starts, access.writes
    dims = _plain(loop, indices, fragment.shape)
    if dims is not None and layout.select(dims) == fragment:
        return not writes or prod(fragment.shape) == prod(loop.extents)
    others = list(set().union(*map(variables_in, indices)) - set(loop.vars))
    if not all(var in unrolled for var in others):
        return False
    sizes = (
        *(unrolled[var] for var in others),
        layout.extent(WARP),
        WARP_THREADS,
        layout.extent(REG),
    )
    if prod(sizes) > _MOST_POINTS:
        return False
    *outer, warp, lane, register = np.indices(sizes, sparse=True)
    position = layout.element(warp=warp, lane=lane, reg=register)
    values = dict(zip([*loop.vars, *others], [*position, *outer], strict=True))
    exists = np.ones(sizes, bool)
    for index, extent in zip(position, loop.extents, strict=True):
        exists &= index < extent
    try:
        wanted = [evaluate(index, values) for index in indices]
    except NotStaticError:
        return False
    first = [np.broadcast_to(index, sizes)[..., :1, :1, :] for index in wanted]
    registers = np.asarray(fragment.locate(*first).get(REG, 0))
    held = fragment.element(warp=warp, lane=lane, reg=registers)
    for a, b, size in zip(held, wanted, fragment.shape, strict=True):
        if (exists & ((a != b) | (b >= size))).any():
            return False
    if not writes:
        return True
    if replica_count(layout) != replica_count(fragment):
        return False
    corner = [np.broadcast_to(index, sizes)[(0,) * len(others)] for index in wanted]
    places = np.ravel_multi_index(
        [index[exists[(0,) * len(others)]] for index in corner], fragment.shape
    )
    return len(np.unique(places)) == prod(loop.extents)
