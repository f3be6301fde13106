"""The values of a kernel's integers at a few points of its launch.

A point is one warp of one block, in one trip of each enclosing loop. Values are arrays with three
axes: the point, the lane, and the iteration that a thread runs of a parallel loop. They show how
often a branch is taken, how many trips a loop has on average, and where a warp's lanes point.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import log2, prod
from random import Random
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilegen.hardware.targets import WARP_THREADS, Threads
from tilegen.ir.evaluate import evaluate
from tilegen.ir.expr import (
    Expr,
    Var,
    as_expr,
    constant,
    loads_in,
    map_loads,
    variable,
    variables_in,
)
from tilegen.ir.nodes import Buffer, Size, buffer_of

Array: TypeAlias = Any

#: Stands in for sizes that are not known, where only a guess is needed.
TYPICAL_SIZE = 8192
POINTS = 16
LANES = np.arange(WARP_THREADS)[None, :, None]
#: What a value may depend on that is not known while compiling: run-time sizes and scalar
#: parameters, a thread's mutable variables, and the contents of memory.
SIZES, VARIABLES, DATA = "sizes", "variables", "data"
UNKNOWN = frozenset({SIZES, VARIABLES, DATA})

#: Each row shuffles the points anew, so that two counters do not rise in step.
_DRAW = Random(0).random
_KEYS, _OFFSETS = np.reshape([_DRAW() for _ in range(64 * POINTS)], (2, -1, POINTS, 1, 1))
_SHUFFLES = _KEYS.argsort(axis=1)


class Sample(NamedTuple):
    values: Array
    #: Some of `UNKNOWN`, the author's block indices, and the variables of loops.
    sources: frozenset[object] = frozenset()


_ANYTHING = Sample(np.int64(1), frozenset({DATA}))


def typical_sizes(tensors: Iterable[Buffer]) -> dict[Var, int]:
    """For each run-time size, a value at which its largest tensor is about a square matrix's size.

    That is `TYPICAL_SIZE` for a side of a matrix, and its square for the length of a vector.
    """
    found: dict[Var, int] = {}
    for tensor in tensors:
        fixed = prod(max(constant(size) or 1, 1) for size in tensor.shape)
        symbols = [var for size in tensor.shape for var in variables_in(as_expr(size))]
        for var in symbols:
            size = 2 ** int(log2(max(TYPICAL_SIZE**2 / fixed, 1)) / len(symbols))
            found[var] = max(min(found.get(var, size), size), TYPICAL_SIZE)
    return found


def warp_numbers(threads: Threads) -> Array:
    """Which of a group's warps each point is."""
    return (np.arange(POINTS) * threads.warps // POINTS)[:, None, None]


def varies_by_lane(values: Array) -> bool:
    return np.ndim(values) == 3 and values.shape[1:] != (1, 1)


class Sampler:
    """The variables that are in scope during a walk of the program."""

    def __init__(self) -> None:
        self._known: dict[Var | Buffer, Sample] = {}
        self._hidden: list[tuple[Var, Sample]] = []
        self._counters = 0

    def bind(self, var: Var, sample: Sample) -> None:
        """Until the end of the current `scope`."""
        self._hidden.append((var, self._known.get(var, _ANYTHING)))
        self._known[var] = sample

    def assign(self, scalar: Buffer, sample: Sample) -> None:
        """A mutable variable keeps the last value that the walk has seen."""
        values = sample.values[..., :1] if np.ndim(sample.values) else sample.values
        self._known[scalar] = Sample(values, sample.sources | {VARIABLES})

    def count(self, var: Var, stop: Array, *sources: object) -> None:
        """Spread the points evenly over a counter's range."""
        row, self._counters = self._counters % len(_SHUFFLES), self._counters + 1
        share = (_SHUFFLES[row] + _OFFSETS[row]) / POINTS
        values = (share * np.clip(stop, 0, 2**31)).astype(np.int64)
        self.bind(var, Sample(values, frozenset(sources)))

    @contextmanager
    def scope(self) -> Iterator[None]:
        depth = len(self._hidden)
        yield
        while len(self._hidden) > depth:
            var, sample = self._hidden.pop()
            self._known[var] = sample

    def sources(self, expr: Expr) -> frozenset[object]:
        names = [*variables_in(expr), *map(buffer_of, loads_in(expr))]
        return frozenset().union(*(self._known.get(name, _ANYTHING).sources for name in names))

    def sample(self, expr: Size) -> Sample:
        if (known := constant(expr)) is not None:
            return Sample(np.int64(known % 2**63 if known > 0 else known))
        values = {var: self._known.get(var, _ANYTHING).values for var in variables_in(expr)}

        def loaded(load: Expr) -> Expr:
            """Memory holds scattered numbers, of which equal places give the same."""
            name, number = variable("loaded", buffer_of(load).dtype), np.int64(1)
            for index in load.indices:
                number = (number * 40503 + evaluate(index, values, 1) % 65521) ** 2 % 65521
            values[name] = self._known.get(buffer_of(load), Sample(number)).values
            return name

        return Sample(evaluate(map_loads(expr, loaded), values, 1), self.sources(expr))
