"""The box of a tensor that an access covers while a parallel loop runs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import gcd, prod
from typing import NamedTuple

from tvm import tirx

from tilegen.emitters.mma.warp_grid import round_up
from tilegen.ir.expr import (
    SIGNED,
    Expr,
    Var,
    cast,
    const,
    constant,
    divisors_in,
    dtype_of,
    loads_in,
    map_loads,
    same,
    separate,
    terms,
    variables_in,
)
from tilegen.ir.facts import Facts
from tilegen.ir.nodes import Parallel, Region
from tilegen.ir.walk import S, bound_by, map_blocks, map_operands, walk


class Window(NamedTuple):
    """`X[row + i, j // 32]` in a loop over 64 x 128 has the box `X[row :+ 64, 0 :+ 4]`."""

    box: Region
    #: The access's place in the box, for each dimension of the tensor: `(i, j // 32)`.
    offsets: tuple[Expr, ...]

    @property
    def place(self) -> tuple[Expr, ...]:
        """Its indices in a tile of the box's `shape`."""
        sides = zip(self.offsets, self.box.extents, strict=True)
        return tuple(offset for offset, extent in sides if extent != 1)

    def aligned(self, dim: int, grain: int, facts: Facts) -> Window:
        """The window with its ends along `dim` moved outwards to multiples of `grain`."""
        starts, extents, offsets = map(list, (self.box.starts, self.box.extents, self.offsets))
        if excess := grain - gcd(facts.divisor(start := starts[dim]), grain):
            starts[dim] = start // grain * grain
            offsets[dim] += cast(start % grain, "int32")
        extents[dim] = round_up(extents[dim] + excess, grain)
        return Window(Region(self.box.buffer, tuple(starts), tuple(extents)), tuple(offsets))


def is_same_box(a: Region, b: Region) -> bool:
    return a.buffer is b.buffer and a.extents == b.extents and same(list(a.starts), list(b.starts))


def window_of(element: Region, loop: Parallel | None, facts: Facts) -> Window | None:
    """None unless the box has no more elements than the loop has iterations, and its corner can
    be worked out before the loop, whatever conditions guard the access."""
    steps = loop.vars if loop else ()
    inner = {var for stmt in walk([loop] if loop else []) for var in bound_by(stmt)}
    starts, extents, offsets = [], [], []
    for index in element.starts:
        may_divide_by_zero = any(facts.bounds(each)[0] <= 0 for each in divisors_in(index))
        if dtype_of(index) not in SIGNED or loads_in(index) or may_divide_by_zero:
            return None
        moving, fixed = _separate(index, steps, facts) or (index, index)
        low, high = facts.bounds(moving)
        if variables_in(fixed) & inner or max(-low, high) >= 2**30:
            return None
        starts.append(fixed + low if low else fixed)
        extents.append(high - low + 1)
        offsets.append(cast(moving - low if low else moving, "int32"))
    if prod(extents) > prod(loop.extents if loop else ()):
        return None
    return Window(Region(element.buffer, tuple(starts), tuple(extents)), tuple(offsets))


def _separate(index: Expr, steps: tuple[Var, ...], facts: Facts) -> tuple[Expr, Expr] | None:
    """Like `separate`, but also through a division that no carry crosses, or a widening."""
    if parts := separate(index, steps):
        return parts
    moving = fixed = const(0, dtype_of(index))
    for factor, term in terms(index):
        if abs(factor) >= 2**15 or not (parts := _separate_term(term, steps, facts)):
            return None
        moving, fixed = moving + parts[0] * factor, fixed + parts[1] * factor
    return moving, fixed


def _separate_term(term: Expr, steps: tuple[Var, ...], facts: Facts) -> tuple[Expr, Expr] | None:
    if parts := separate(term, steps):
        return parts
    if isinstance(term, tirx.Cast) and (dtype_of(term.value), dtype_of(term)) == SIGNED:
        parts = _separate(term.value, steps, facts)
        return parts and (cast(parts[0], "int64"), cast(parts[1], "int64"))
    if not isinstance(term, tirx.FloorDiv | tirx.FloorMod) or not (size := constant(term.b)):
        return None
    if not (parts := _separate(term.a, steps, facts)):
        return None
    moving, fixed = parts
    # A literal that is no multiple of the divisor belongs with the part that moves.
    literal = sum(factor * (constant(each) or 0) for factor, each in terms(fixed)) % size
    if literal and not facts.divides(size, fixed) and facts.divides(size, fixed - literal):
        moving, fixed = moving + literal, fixed - literal
    (low, high), step = facts.bounds(moving), gcd(facts.divisor(fixed), size)
    zero, divides = const(0, dtype_of(term)), isinstance(term, tirx.FloorDiv)
    if step == size:
        return (moving // size, fixed // size) if divides else (moving % size, zero)
    if low >= 0 and high < step:
        return (zero, fixed // size) if divides else (moving, fixed % size)
    return None


def indices_in(box: Region, place: Iterable[Expr]) -> tuple[Expr, ...]:
    """Of an element of a box, from its indices along the extents other than 1."""
    steps, sides = iter(place), zip(box.starts, box.extents, strict=True)
    return tuple(
        at if extent == 1 else at + cast(next(steps), dtype_of(at)) for at, extent in sides
    )


def load_from(box: Region, place: Iterable[Expr]) -> Expr:
    return box.buffer.load(indices_in(box, place))


def swap_loads(stmt: S, swaps: Sequence[tuple[Expr, Expr]]) -> S:
    """Replace the first of each pair by the second, in the statement and all that it holds."""

    def swap(load: Expr) -> Expr:
        return next((new for old, new in swaps if same(old, load)), load)

    inside = map_blocks(stmt, lambda block: (swap_loads(inner, swaps) for inner in block))
    return map_operands(inside, lambda expr: map_loads(expr, swap))
