"""The arithmetic that says which tile a worker takes in each wave."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from tvm import tirx

from tilegen.ir.expr import Expr, Var, ceildiv, const, constant, variable
from tilegen.passes.plans import GridPlan

WIDEST_PANEL = 256


@dataclass(frozen=True)
class Deal:
    """One worker's share of the tiles."""

    waves: Expr
    #: Steps on the way to `places`, in order. None is negative.
    names: dict[Var, Expr]
    #: Where a wave's tile lies along each axis.
    places: list[Expr]


def deal(plan: GridPlan, extents: list[Expr], worker: Expr, workers: Expr, wave: Expr) -> Deal:
    """`extents` count clusters, and there are no more workers than tiles."""
    if plan.paired:
        return _in_pairs(plan, extents, worker, workers, wave)
    number = variable("tile")
    names = {number: worker + wave * workers}
    return Deal(ceildiv(prod(extents) - worker, workers), names, places_of(plan, number, extents))


def _other_axes(plan: GridPlan) -> tuple[int, int]:
    other = 1 if plan.along == 0 else 0
    return other, 3 - plan.along - other


def _reversed_if_odd(turn: Expr, index: Expr, count: Expr) -> Expr:
    return tirx.Select(tirx.EQ(turn % 2, const(0)), index, count - 1 - index)


def _in_panels(number: Expr, along: Expr, across: Expr, size: int) -> tuple[Expr, Expr, Expr]:
    """The panel, and the places along and across, of a tile. The last panel may be narrower."""
    size = min(size, constant(across) or size, WIDEST_PANEL)
    # No panel is wider than the grid, so that its area fits 32 bits if the grid's does.
    area = along * (size if constant(across) else tirx.Max(tirx.Min(across, const(size)), const(1)))
    panel, within = number // area, number % area
    even = (constant(across) or 1) % size == 0
    width = size if even else tirx.Min(across - panel * size, const(size))
    return panel, within // width, panel * size + within % width


def places_of(plan: GridPlan, number: Expr, extents: list[Expr]) -> list[Expr]:
    """Where the tile of that number lies along each axis."""
    along, (other, last) = plan.along, _other_axes(plan)
    if plan.longest:
        # Counted from the end, so that a narrow panel, with its few short tiles, is not the last.
        across, height = extents[other] * extents[last], extents[along]
        _, step, column = _in_panels(height * across - 1 - number, height, across, plan.panel)
        return _from_longest(plan, height - 1 - step, across - 1 - column, extents)
    if not plan.panel:
        return [number // prod(extents[:axis]) % extents[axis] for axis in range(3)]
    area = extents[along] * extents[other]
    panel, step, rest = _in_panels(number % area, extents[along], extents[other], plan.panel)
    # Every other panel runs backwards, to begin with what the one before left in L2.
    place = {
        along: _reversed_if_odd(panel, step, extents[along]),
        other: rest,
        last: number // area,
    }
    return [place[axis] for axis in range(3)]


def _from_longest(plan: GridPlan, step: Expr, column: Expr, extents: list[Expr]) -> list[Expr]:
    """The tile that is so many steps from its column's longest. Columns span both other axes."""
    other, last = _other_axes(plan)
    place = {
        plan.along: step if plan.longest == "first" else extents[plan.along] - 1 - step,
        other: column % extents[other],
        last: column // extents[other],
    }
    return [place[axis] for axis in range(3)]


def _in_pairs(plan: GridPlan, extents: list[Expr], worker: Expr, workers: Expr, wave: Expr) -> Deal:
    """Every two waves, a worker takes a panel's nth longest tile and then its nth shortest.

    A panel is one column, or two if that makes its tiles an even count, so a wave reads little.
    Pairs are too coarse for the end. The last two to four waves are therefore one panel, whose
    tiles go out singly, the longest first, to the workers in turn and back again.

    The lengths that four workers get of six columns, each with the lengths 1 to 4:

        wave 0   4 3 4 3     pairs
        wave 1   1 2 1 2
        wave 2   4 4 4 4     the last four columns
        wave 3   3 3 3 3
        wave 4   2 2 2 2
        wave 5   1 1 1 1
    """
    names: dict[Var, Expr] = {}

    def name(text: str, value: Expr) -> Var:
        names[var := variable(text)] = value
        return var

    height, size = extents[plan.along], plan.panel
    columns = prod(extents[axis] for axis in _other_axes(plan))
    whole, left = height * columns // workers, height * columns % workers
    waves = whole + tirx.Select(_reversed_if_odd(whole, worker, workers) < left, const(1), const(0))
    rounds = name("rounds", tirx.Max(whole // 2 - 1, const(0)))
    in_pairs = wave < 2 * rounds
    lap = name("lap", tirx.Select(in_pairs, wave // 2, wave - rounds))
    seat = name("seat", _reversed_if_odd(tirx.Select(in_pairs, lap, wave), worker, workers))
    pair = name("pair", lap * workers + seat)
    last = name("last_panel", 2 * rounds * workers // height // size * size)
    first = name("panel", tirx.Min(pair, rounds * workers) * 2 // height // size * size)
    width = name("width", tirx.Select(first < last, const(size), columns - first))
    rank = pair - first * height // 2
    rank = name("nth", tirx.Select(in_pairs, _reversed_if_odd(wave, rank, width * height), rank))
    step = name("step", rank // width)
    column = name("column", first + rank - step * width)
    return Deal(waves, names, _from_longest(plan, step, column, extents))
