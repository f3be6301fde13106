"""Evaluates a kernel's trip counts and conditions at a fixed sample of its blocks and trips.

Each block index and loop variable gets an array of values that are spread evenly over its range.
An expression then evaluates to an array too, whose mean is its mean over the launch. So a causal
mask's loop counts half of the keys, with no algebra.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tilegen.ir.evaluate import NotStaticError, evaluate
from tilegen.ir.expr import (
    Expr,
    Var,
    constant,
    dtype_of,
    loads_in,
    map_loads,
    variable,
    variables_in,
)
from tilegen.ir.nodes import Size, buffer_of

#: Stands for a size that nothing gives, and for a length that is loaded from unknown data.
NOMINAL_SIZE = 1024
#: Points of the unit cube. Multiples of these roots fall evenly, and apart from each other's.
_POINTS = np.outer(np.sqrt([2, 3, 5, 7, 11, 13, 17, 19, 23, 29]), np.arange(512) + 0.5) % 1

#: Gives the integers in the argument with a name, or None if they are not known.
Data = Callable[[str], np.ndarray | None]


class Samples(Mapping[Any, Any]):
    """The value of each variable at every sample. It is worked out only when it is needed."""

    def __init__(self, sizes: Mapping[str, float], data: Data) -> None:
        self._sizes, self._data = sizes, data
        self._known: dict[Var, Any] = {}
        self._ranges: dict[Var, tuple[int, Any]] = {}
        self._lets: dict[Var, Expr] = {}
        #: Whether a vital value was unknown, and whether that was for want of an argument's data.
        self.guessed = self.lacks_data = False
        #: The variables that have no value for that reason.
        self._unloaded: set[Var] = set()

    def count(self, var: Var, extent: Any) -> None:
        self._ranges[var] = len(self._ranges) % len(_POINTS), extent

    def define(self, var: Var, value: Expr) -> None:
        self._lets[var] = value
        if self._needs_data(value):
            self._unloaded.add(var)

    def __getitem__(self, var: Var) -> Any:
        if var not in self._known:
            if var in self._ranges:
                axis, extent = self._ranges[var]
                self._known[var] = (_POINTS[axis] * extent).astype(np.int64)
            elif var in self._lets:
                self._known[var] = self.value(self._lets[var])
            elif var.name in self._sizes:
                self._known[var] = np.int64(self._sizes[var.name])
        if self._known.get(var) is None:
            raise KeyError(var)
        return self._known[var]

    def __iter__(self) -> Iterator[Var]:
        return iter(self._known)

    def __len__(self) -> int:
        return len(self._known)

    def value(self, expr: Size, *, is_vital: bool = False) -> Any:
        """A number, or an array with one for each sample; None if it cannot be known."""
        if (known := constant(expr)) is not None:
            return known
        with contextlib.suppress(NotStaticError):
            return evaluate(map_loads(expr, self._loaded), self)
        if is_vital and self._needs_data(expr):
            self.guessed = self.lacks_data = True
        return None

    def guess(self, size: Size) -> Any:
        """`value`, with `NOMINAL_SIZE` for whatever is unknown."""
        if (known := self.value(size, is_vital=True)) is not None:
            return known
        self.guessed = True
        for var in variables_in(size):
            if var in self._lets and var not in self:
                self._known[var] = self.guess(self._lets[var])
        return np.maximum(evaluate(size, self, NOMINAL_SIZE), 1)

    def _needs_data(self, expr: Expr) -> bool:
        tensors = (t for t in map(buffer_of, loads_in(expr)) if t.scope == "global")
        unknown = any("float" not in t.dtype and self._data(t.name) is None for t in tensors)
        return unknown or not self._unloaded.isdisjoint(variables_in(expr))

    def _loaded(self, load: Expr) -> Expr:
        """A variable that holds what a load reads from an argument, if that is known."""
        buffer = buffer_of(load)
        if buffer.scope != "global" or (array := self._data(buffer.name)) is None:
            return load
        indices = [self.value(index) for index in load.indices]
        usable = array.size and array.ndim == len(indices)
        if not usable or any(index is None for index in indices):
            return load
        inside = (np.clip(index, 0, n - 1) for index, n in zip(indices, array.shape, strict=True))
        self._known[var := variable("loaded", dtype_of(load))] = np.int64(array[tuple(inside)])
        return var
