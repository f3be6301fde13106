"""The short formulas that name a fragment's registers in an unrolled loop."""

import itertools

import numpy as np
import pytest

from tilegen.emitters.thread.iterations import _formula
from tilegen.ir.evaluate import evaluate
from tilegen.ir.expr import as_expr, variable


def values_of(numbers):
    """What the formula for `numbers` gives on each trip, or None if there is no formula."""
    counter, trips = variable("i"), np.arange(len(numbers))
    formula = _formula(np.array(numbers), counter)
    if formula is None:
        return None
    return (evaluate(as_expr(formula), {counter: trips}) + 0 * trips).tolist()


@pytest.mark.parametrize(
    "numbers",
    [
        [5],
        [2, 2, 2],
        [1, 3, 5, 7],
        [1, 3, 1, 3],
        [6, 4, 2, 0],
        [0, 0, 0, 1, 1, 1],
        [0, 4, 8, 1, 5, 9, 12, 16, 20, 13, 17, 21],
    ],
)
def test_a_sum_of_digits_has_a_formula(numbers):
    assert values_of(numbers) == numbers


def test_no_formula_is_wrong():
    for length in range(1, 6):
        for numbers in itertools.product(range(4), repeat=length):
            assert values_of(numbers) in (None, list(numbers))
    assert values_of([0, 1, 3, 2]) is None
