"""Says which element went where, by running the faulty kernel on further inputs.

First the failing probe is split into its terms along K, to find one that is wrong by itself. Then
each operand in turn is given labels, a few small numbers that spell an element's position, while
the others pick that term. The results then spell the element that the emitter really used.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from tilegen.emitters import MmaEmitter
from tilegen.emitters.mma.protocol import extras_of
from tilegen.testing.emitters.kernels import Harness
from tilegen.testing.emitters.pictures import COLUMNS, Home, Index, homes_of, window
from tilegen.testing.emitters.probes import Probes, dtypes_of, shapes_of
from tilegen.testing.emitters.values import Array, Values

#: Every type of element, and of scale, holds these.
_DIGITS, _SCALE_DIGITS = np.array([1.0, 2, 3, 4]), np.array([1.0, 2, 4, 8])
#: Random digits beyond those that number the elements, so that a sum of labels is no label.
_SPARE_DIGITS = 3
_MOST_LINES = 4


@dataclass(frozen=True)
class _Stray:
    """What an emitter used where an element belongs: another element, or a multiple of this one."""

    source: Index | None
    times: float | None = None

    @property
    def mark(self) -> str:
        return f" <-{self.source[0]},{self.source[1]}" if self.source else " *"


def diagnose(harness: Harness, emitter: MmaEmitter, probes: Probes, results: Array) -> str:
    wrong, homes = probes.wrong(results), homes_of(harness, emitter)
    probe, row, column = map(int, np.argwhere(wrong)[0])
    at, wrong = (row, column), wrong[probe]
    twice = ", run twice" * (probes.trips == 2)
    lines = [
        f"Mismatched results: {wrong.sum()} of {wrong.size}, in the probe of "
        f"{probes.purposes[probe]}{twice}.",
        f"{_named('C', at, homes)} is {results[probe][at]:.17g}, and should be "
        f"{probes.expected[probe][at]:.17g}.",
    ]
    if probes.case.describer:
        causes = list(_influences(harness, probes, probe, at, homes))
    else:
        hint = "the clear, or an operand that the first product changes" if twice else "their sum"
        causes = list(_causes(harness, _terms(probes, probe), at, homes))
        causes = causes or [f"Each term is right by itself. Look at {hint}."]
    if "metadata" in homes and not probes.case.describer:
        causes.append(f"The row's metadata begins with {_named('metadata', (row, 0), homes)}.")
        shape = probes.case.operands["metadata"].shape
        causes += homes["metadata"].picture("metadata", shape, (row, 0), {})
    if not any(line.startswith("The layout") for line in causes):
        marks = {(int(i), int(j)): " *" for i, j in np.argwhere(wrong)}
        causes += [*homes["C"].picture("C", wrong.shape, at, marks), "* marks a wrong result."]
    return "\n".join(lines + causes)


def _named(name: str, index: Index, homes: dict[str, Home]) -> str:
    where = homes[name].where(index) if name in homes else ""
    return f"{name}[{index[0]}, {index[1]}]" + f" ({where})" * bool(where)


def _terms(probes: Probes, probe: int) -> Probes:
    """One probe as many: its old sum alone, and then each step of K alone."""
    given = {name: values[probe : probe + 1] for name, values in probes.operands.items()}
    k = probes.case.shape[2]
    alone = np.eye(k + 1, k, -1, bool)[:, None]
    given |= {name: np.where(alone, given[name], 0) for name in "AB"}
    given["C"] = np.where(np.arange(k + 1)[:, None, None] == 0, given["C"], 0)
    return Probes.of(probes.case, "", **given)


def _causes(harness: Harness, terms: Probes, at: Index, homes: dict[str, Home]) -> Iterator[str]:
    results = harness.run(terms)
    faulty = np.flatnonzero(terms.wrong(results)[:, at[0], at[1]])
    if not len(faulty):
        return
    term, k = int(faulty[0]), int(faulty[0]) - 1
    shapes = shapes_of(terms.case)
    names = [name for name in shapes if (name == "C") == (k < 0)]
    places = {name: _place(name, shapes, at, k) for name in names}
    if k >= 0:
        yield f"Its terms are wrong at k = {_ranges(faulty[faulty > 0] - 1)}."
    strays = {name: _trace(harness, name, at, k) for name in names}
    found = {name: each[places[name]] for name, each in strays.items() if places[name] in each}
    if not found:
        yield from _wrong_value(terms, term, places, results[term][at], homes)
        return
    # An element that is lost from one operand is missed in all. One that moved says more.
    moved = [name for name, stray in found.items() if stray.source]
    moved = moved or [min(found, key=lambda name: found[name].times is not None)]
    for name in moved:
        first = [places[name], *(index for index in strays[name] if index != places[name])]
        for index in first[: _MOST_LINES // len(moved) or 1]:
            yield _sentence(name, index, strays[name][index], homes)
    source = found[moved[0]].source
    is_across = moved in (["A"], ["B"]) and source and source[1] == k
    if {"A", "B"} <= set(moved):
        yield "So A and B disagree on the order of K, and either may be at fault."
    elif is_across:
        yield f"So {moved[0]} and C disagree on the order of {moved[0]}'s rows."
    for name in (name for name in moved if name in homes):
        marks = {index: stray.mark for index, stray in strays[name].items()}
        yield from homes[name].picture(name, shapes[name], places[name], marks)
    yield from homes["C"].picture("C", shapes["C"], at, {}) if is_across else ()
    yield "<- names the element that is used instead, and * marks any other fault."


def _place(name: str, shapes: dict[str, Index], at: Index, k: int) -> Index:
    """The element of an operand that belongs in the term `k` of a result."""
    if name == "C":
        return at
    return at[name.endswith("B")], k * shapes[name][1] // shapes["A"][1]


def _sentence(name: str, index: Index, stray: _Stray, homes: dict[str, Home]) -> str:
    element = _named(name, index, homes)
    if stray.source:
        return f"{_named(name, stray.source, homes)} is used where {element} belongs."
    if stray.times is None:
        return f"Where {element} belongs, no single element of {name} is used."
    fate = {0.0: "is left out", -1.0: "has the wrong sign"}.get(stray.times)
    return f"{element} {fate or f'counts {stray.times:g} times'}."


def _labels(name: str, shape: Index) -> Array:
    """[digit, row, column]: the digits of each element's number, and some random ones."""
    count = (prod(shape).bit_length() + 1) // 2
    digits = np.arange(prod(shape)).reshape(shape) >> 2 * np.arange(count)[:, None, None] & 3
    spare = np.random.default_rng(0).integers(0, 4, (_SPARE_DIGITS, *shape))
    return (_SCALE_DIGITS if "scale" in name else _DIGITS).take(np.concatenate([digits, spare]))


def _trace(harness: Harness, name: str, at: Index, k: int) -> dict[Index, _Stray]:
    """The faults in an operand, as the results in the row or the column of `at` show them."""
    case, shapes = harness.case, shapes_of(harness.case)
    labels, strays = _labels(name, shapes[name]), {}
    owners = {tuple(labels[:, i, j]): (i, j) for i, j in np.ndindex(shapes[name])}
    depth = shapes["A"][1]
    steps = [k] if name not in ("A", "B") else list(window(k, depth, COLUMNS))
    parts = []
    for step in steps:
        picks = {x: 1.0 * (np.arange(depth) == step)[None, None] for x in "AB"}
        given = picks | {name: labels}
        if case.is_sparse:
            given["A"] = given["A"] * (np.arange(depth) % 2 == step % 2)
        parts.append(Probes.of(case, "", **given))
    probes = Probes.joined(parts)
    results = harness.run(probes).reshape(len(steps), len(labels), *shapes["C"])
    expected = probes.expected.reshape(results.shape)
    sign = 1 if name == "C" else (-1) ** len(case.negate)
    for turn, i, j in np.argwhere((results != expected).any(1)):
        if name == "C" or (i == at[0] if name.endswith("B") else j == at[1]):
            index = _place(name, shapes, (int(i), int(j)), steps[turn])
            got = results[turn, :, i, j] * sign
            ratios = np.unique(got / labels[:, index[0], index[1]])
            times = float(ratios[0]) if len(ratios) == 1 else None
            strays[index] = _Stray(None if times is not None else owners.get(tuple(got)), times)
    return strays


def _wrong_value(
    terms: Probes, term: int, places: dict[str, Index], result: float, homes: dict[str, Home]
) -> Iterator[str]:
    """Small numbers come through, so it is these values that do not."""
    factors = {name: float(terms.operands[name][term][index]) for name, index in places.items()}
    types = {name: Values(dtype) for name, dtype in dtypes_of(terms.case).items()}
    yield f"Small numbers come out right there, but this term gives {result:.17g}:"
    for name, value in factors.items():
        line = f"  {_named(name, places[name], homes)} = {value:.17g}"
        others = prod(each for other, each in factors.items() if other != name)
        sign = 1 if name == "C" else (-1) ** len(terms.case.negate)
        seen = np.asarray(np.float64(result) / (sign * others))
        if types[name].holds(seen):
            own, other = (
                f"{types[name].encode(x):0{types[name].bits}b}" for x in (value, float(seen))
            )
            line += f", with the bits {own}; {other} would give that"
        yield line


def _influences(
    harness: Harness, probes: Probes, probe: int, at: Index, homes: dict[str, Home]
) -> Iterator[str]:
    """Labels do not survive an emitter's own arithmetic. So this changes each row of an operand,
    and then each column, and sees which of them a result depends on."""
    given = {name: values[probe : probe + 1] for name, values in probes.operands.items()}
    shapes, axes = shapes_of(probes.case), extras_of(probes.case.describer)
    # What a result reads of a table follows from the other operands, so tables come last.
    for name in sorted([*axes, "A", "B"], key=lambda name: axes.get(name) == "__"):
        rows, columns = shapes[name]
        turn, row, column = np.ogrid[-1 : rows + columns, :rows, :columns]
        chosen = (turn == row) | (turn == rows + column)
        changed = np.where(chosen, np.where(given[name] == 1, 2.0, 1.0), given[name])
        varied = type(probes).of(probes.case, "", **given | {name: changed})
        seen, wanted = (
            np.flatnonzero(abs(x[1:, at[0], at[1]] - x[0][at]) > 1e-3 * abs(x[0][at]))
            for x in (harness.run(varied), varied.expected)
        )
        # A column of A or B counts only where the other is not zero, which a fault may change.
        judged = rows + columns * (name in axes)
        if len(seen) and len(wanted) and set(seen[seen < judged]) != set(wanted[wanted < judged]):
            spans = [
                f"the rows {_ranges(x[x < rows])} and the columns {_ranges(x[x >= rows] - rows)}"
                for x in (seen, wanted)
            ]
            yield f"It depends on {spans[0]} of {name}, and should on {spans[1]}."
            near = int(wanted[0]) % rows, max(int(wanted[-1]) - rows, 0)
            yield from homes[name].picture(name, (rows, columns), near, {})
            return


def _ranges(numbers: Array) -> str:
    """As in "0-7, 16, 24-31"."""
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs if len(run)]
    return ", ".join(texts[:8]) + ", ..." * (len(texts) > 8) or "(none)"
