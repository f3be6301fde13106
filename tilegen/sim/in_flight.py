"""Placeholders for registers that an asynchronous MMA has yet to write.

PTX registers are virtual, so compilers copy such a register with `mov` before the wait. A
placeholder can be moved; any other use is a fault until the wait, and gives the value after it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tilegen.sim.decode import Instruction
from tilegen.sim.lanes import Array
from tilegen.sim.memory import FaultError


class Source:
    """The MMA, or the `mov` of its results, whose values a set of placeholders stands for."""

    def __init__(self, site: Instruction, parents: Sequence[Source] = ()) -> None:
        self.site, self.parents = site, parents
        self.unwaited = 0
        self.values: Callable[[], Array] = lambda: np.empty(0)
        """One row for each placeholder."""

    def blocker(self) -> Source | None:
        if self.unwaited:
            return self
        return next(filter(None, (parent.blocker() for parent in self.parents)), None)


class InFlight(NDArrayOperatorsMixin):
    """Stands in a register for one row of a `Source`. Any NumPy use of it asks for `value`."""

    __slots__ = ("row", "source")

    def __init__(self, source: Source, row: int) -> None:
        self.source, self.row = source, row

    @staticmethod
    def derive(values: Sequence[Any], function: Callable[..., Array], rows: int) -> Sequence[Any]:
        """Placeholders for the rows of `function(*values)`, or the rows if they are known."""
        parents = [value.source for value in values if type(value) is InFlight]
        source = Source(parents[0].site, parents)
        source.values = lambda: function(*map(computed, values))
        if source.blocker() is None:
            return list(source.values())
        return [InFlight(source, row) for row in range(rows)]

    def value(self) -> Array:
        if blocker := self.source.blocker():
            raise FaultError(
                "a register is used while an MMA is still writing it\n"
                "Commit it and wait for its group first.",
                other=blocker.site,
            )
        return computed(self)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.array(self.value(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        values = (x.value() if type(x) is InFlight else x for x in inputs)
        return getattr(ufunc, method)(*values, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value(), name)

    def __len__(self) -> int:
        return len(self.value())

    def __getitem__(self, index: Any) -> Any:
        return self.value()[index]


def computed(register: Any) -> Array:
    """A register's value for a later MMA, which the tensor cores run in order."""
    value: Array = register
    if type(register) is InFlight:
        value = register.source.values()[register.row]
    return value
