"""How values differ between the iterations that one thread runs side by side."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from math import gcd
from typing import Any

import numpy as np
import tvm_ffi
from tvm import tirx

from tilegen.emitters.builder import Builder
from tilegen.emitters.storage import Fragment
from tilegen.ir.evaluate import NotStaticError, evaluate
from tilegen.ir.expr import (
    SIGNED,
    Expr,
    Var,
    as_expr,
    cast,
    constant,
    divisors_in,
    dtype_of,
    loads_in,
    map_loads,
    same,
    substitute,
    terms,
    variables_in,
)
from tilegen.ir.nodes import (
    Block,
    Size,
    Stmt,
    Store,
    buffer_of,
)
from tilegen.ir.walk import map_operands, rewrite
from tilegen.layout.core import REG

Table = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Iteration:
    values: dict[Var, Expr]
    #: The loop's variables in the first thread. They pick a fragment's register in every thread.
    in_first_thread: dict[Var, Expr]


@dataclass(frozen=True)
class Iterations:
    out: Builder
    iterations: list[Iteration]
    _: KW_ONLY
    #: The variable that counts groups, and its extent.
    counter: tuple[Var, int] | None = None
    #: Look for short formulas for the numbers of registers.
    short_indices: bool = False

    def _varies(self, expr: Expr) -> bool:
        first, *others = self.iterations
        used = variables_in(expr) & first.values.keys()
        return any(not same(first.values[v], other.values[v]) for v in used for other in others)

    def _agree(self, condition: Expr) -> bool:
        """Whether a condition is the same in all iterations, as `j < n` is between multiples."""
        if not self._varies(condition):
            return True
        if isinstance(condition, tirx.And | tirx.Or):
            return self._agree(condition.a) and self._agree(condition.b)
        if not isinstance(condition, tirx.LT | tirx.GE | tirx.LE | tirx.GT):
            return False
        if loads_in(condition) or dtype_of(condition.a) not in SIGNED:
            return False
        difference = condition.a - condition.b - int(isinstance(condition, tirx.LE | tirx.GT))
        steps = self._steps(difference)
        if steps is None or min(steps) < 0:
            return False
        first = substitute(difference, self.iterations[0].values)
        return self.out.facts.divisor(first) > max(steps)

    def _steps(self, index: Expr) -> list[int] | None:
        """How much an integer exceeds its first value in each iteration, if that is constant."""
        if not self._varies(index):
            return [0] * len(self.iterations)
        if loads_in(index) or dtype_of(index) not in SIGNED:
            return None
        values = [substitute(index, iteration.values) for iteration in self.iterations]
        steps = [self.out.facts.value(value - values[0]) for value in values]
        known = [step for step in steps if step is not None and abs(step) < 2**31]
        return known if len(known) == len(steps) else self._steps_by_terms(index)

    def _steps_by_terms(self, index: Expr) -> list[int] | None:
        """The same through divisions that no carry crosses: `(8 * n + v) % 96` grows as `v`."""
        total = np.zeros(len(self.iterations), np.int64)
        for factor, term in terms(index):
            if not self._varies(term):
                continue
            divides = isinstance(term, tirx.FloorDiv | tirx.FloorMod)
            size = (constant(term.b) or 0) if divides else 0
            if size <= 0 and same(term, index):
                return None
            if (steps := self._steps(term.a if size > 0 else term)) is None:
                return None
            if size > 0 and any(steps):
                first = substitute(term.a, self.iterations[0].values)
                if min(steps) < 0 or max(steps) >= gcd(self.out.facts.divisor(first), size):
                    return None
            total += factor * np.array(steps) * (size <= 0 or isinstance(term, tirx.FloorMod))
        return total.tolist() if abs(total).max() < 2**31 else None

    def _with_common_tests(self, expr: Expr) -> Expr:
        """A choice that all the iterations make alike is made by the first, as at a row's end."""

        def choice(node: Expr) -> Expr:
            test = node.condition
            if "float" not in dtype_of(node) or loads_in(test) or not self._agree(test):
                return node
            test = substitute(test, self.iterations[0].values)
            return tirx.Select(test, node.true_value, node.false_value)

        return tvm_ffi.structural_map(expr, (tirx.Select, choice))

    def _register(self, fragment: Fragment, indices: Sequence[Expr], at: Iteration) -> Size:
        """Which register holds an element, as a short formula in the counter if there is one.

        NVRTC copies the formula for every trip before it folds it, which takes long if it is long.
        """
        first = [substitute(index, at.in_first_thread) for index in indices]
        if self.counter and self.short_indices and (table := self._on_each_trip(first)):
            numbers = fragment.layout.locate(*table).get(REG, 0) + 0 * table[0]
            if (formula := _formula(numbers, self.counter[0])) is not None:
                return formula
        return fragment.register(first)

    def _on_each_trip(self, values: Sequence[Size]) -> list[Table] | None:
        """Each value for every value of the counter, if it depends on nothing else."""
        if not self.counter:
            return None
        trips = np.arange(self.counter[1])
        try:
            return [evaluate(as_expr(v), {self.counter[0]: trips}) + 0 * trips for v in values]
        except NotStaticError:
            return None

    def _resolve(self, expr: Expr, at: Iteration, loaded: dict[int, Expr] | None = None) -> Expr:
        """`expr` in one iteration, with fragments' elements as registers."""

        def load(node: Expr) -> Expr:
            storage = self.out.storage.get(buffer_of(node))
            if isinstance(storage, Fragment):
                return storage.get(self._register(storage, list(node.indices), at))
            return loaded.get(node.__chandle__(), node) if loaded else node

        return substitute(map_loads(expr, load), at.values)

    def _alone(self, block: Block, at: Iteration) -> Block:
        """`block` as plain thread-level statements for one iteration."""

        def change(stmt: Stmt) -> list[Stmt]:
            if isinstance(stmt, Store):
                storage = self.out.storage.get(stmt.buffer)
                if isinstance(storage, Fragment):
                    register = self._register(storage, stmt.indices, at)
                    return [storage.setter(register, self._resolve(stmt.value, at))]
            return [map_operands(stmt, lambda expr: self._resolve(expr, at))]

        return rewrite(block, change)

    def _can_compute(self, indices: Sequence[Expr]) -> bool:
        divisors = (divisor for index in indices for divisor in divisors_in(index))
        return all(self.out.facts.bounds(divisor)[0] > 0 for divisor in divisors)


def _formula(numbers: Table, counter: Var) -> Size | None:
    """`numbers[counter]` as a constant plus a multiple of each digit of `counter`, if it is one.

    For [1, 3, 1, 3] that is `1 + counter % 2 * 2`.
    """
    total: Size = int(numbers[0])
    trips, rest, weight = np.arange(len(numbers)), numbers - numbers[0], 1
    while rest.any():
        if weight >= len(numbers):
            return None
        steps = rest[::weight].tolist()
        extent = next((n for n, step in enumerate(steps) if step != n * steps[1]), len(steps))
        digit = cast(counter, "int32") // weight
        total += (digit % extent if extent < len(steps) else digit) * steps[1]
        rest, weight = rest - trips // weight % extent * steps[1], weight * extent
    return total
