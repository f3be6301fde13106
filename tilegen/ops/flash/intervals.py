"""What a `mask_mod` can give over a whole tile, by interval arithmetic in the kernel.

`document[query] == document[key]` is false throughout a tile if the least and the greatest of its
queries' documents lie to one side of those of its keys. The answer errs only towards "it depends".
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple, no_type_check

import tilegen.language as T
from tilegen.language.tracing.dtypes import integer_range
from tilegen.ops.flash.formula import Formula, Step

#: One thread reads at most this many elements of an array to find their range.
_MOST_READS = 1024
#: Sums and products of numbers within this stay within 64 bits.
_SAFE = 2**31


class Interval(NamedTuple):
    """Integers and truth values are held as int64, and a float's interval is a single value."""

    low: Any
    high: Any
    #: Whether the two say anything.
    holds: Any


def are_tight(formula: Formula) -> bool:
    """Whether intervals miss few tiles of this mask, which is so if it is piecewise linear."""
    steps = formula.steps
    return all(
        step.op != "mod" and _rule_for(step, [steps[number].dtype for number in step.operands])
        for step in (steps[number] for number in formula.depending_on("query", "key"))
        if step.operands
    )


def mask_bounds(formula: Formula, t: Any, batch: Any, *ranges: tuple[Any, Any]) -> tuple[Any, Any]:
    """Whether the mask must hold, and whether it may, over these heads, queries and keys."""
    given = dict(zip(("batch", "head", "query", "key"), ((batch, batch), *ranges), strict=True))
    found: list[Interval] = []
    for step in formula.steps:
        operands = [found[number] for number in step.operands]
        dtypes = [formula.steps[number].dtype for number in step.operands]
        if step.op in given:
            low, high = given[step.op]
            result = Interval(T.int64(low), T.int64(high), T.cast(True, "bool"))
        elif step.op == "read" and step.operands and _is_ranged(step.dtype):
            result = _read(formula, t, step, operands)
        elif (rule := _rule_for(step, dtypes)) is not None:
            result = rule(*operands)
        else:
            result = _at_a_point(formula, t, step, operands, dtypes)
        found.append(_named(*_within(result, step.dtype)))
    return found[-1].low != 0, found[-1].high != 0


@T.macro
@no_type_check
def _named(low, high, holds):
    """A macro's arguments are evaluated once."""
    return Interval(low, high, holds)


def _is_ranged(dtype: str) -> bool:
    return "float" not in dtype and dtype != "uint64"


def _within(x: Interval, dtype: str) -> Interval:
    """An integer that has left its type has wrapped, and a truth value is always 0 or 1."""
    if dtype == "bool":
        low, high = T.if_then_else(x.holds, x.low, 0), T.if_then_else(x.holds, x.high, 1)
        return Interval(T.int64(low), T.int64(high), T.cast(True, "bool"))
    if not _is_ranged(dtype) or dtype == "int64":
        return x
    values = integer_range(dtype)
    return x._replace(holds=x.holds & (x.low >= values[0]) & (x.high <= values[-1]))


def _all(*conditions: Any) -> Any:
    return reduce(operator.and_, conditions, T.cast(True, "bool"))


def _at_a_point(
    formula: Formula, t: Any, step: Step, operands: Sequence[Interval], dtypes: Sequence[str]
) -> Interval:
    """Any step has one value if each of its operands has."""
    holds = _all(*(x.holds & (x.low == x.high) for x in operands))
    values = [T.cast(x.low, dtype) for x, dtype in zip(operands, dtypes, strict=True)]
    if step.op.endswith(("div", "mod")) and "float" not in step.dtype:
        values[1] = T.if_then_else(values[1] == 0, 1, values[1])
    value = formula.compute(step, values, t)
    value = T.int64(value) if _is_ranged(step.dtype) else value
    return Interval(value, value, holds)


@T.macro
@no_type_check
def _read(formula, t, step, indices):
    """The least and the greatest element in the box of the indices, unless that is large."""
    size = T.alloc_var("int32", init=1)
    for index in indices:
        size *= T.int32(index.high - index.low + 1) if _is_short(index) else _MOST_READS + 1
        size = T.min(size, _MOST_READS + 1)
    dtype = "int64" if step.dtype in ("int64", "uint32") else "int32"
    least = T.alloc_var(dtype, init=T.max_value(dtype))
    most = T.alloc_var(dtype, init=T.min_value(dtype))
    if size <= _MOST_READS:
        _scan(formula, t, step, indices, (), least, most)
    return Interval(T.int64(least), T.int64(most), size <= _MOST_READS)


def _is_short(index: Interval) -> Any:
    inside = (index.low > -_SAFE) & (index.high < _SAFE - 1)
    return index.holds & inside & (index.high - index.low < _MOST_READS)


@T.macro
@no_type_check
def _scan(formula, t, step, indices, place, least: T.Ref, most: T.Ref):
    if indices:
        for index in T.serial(T.int32(indices[0].low), T.int32(indices[0].high) + 1):
            _scan(formula, t, step, indices[1:], (*place, index), least, most)
    else:
        value = T.cast(formula.compute(step, place, t), least.dtype)
        least, most = T.min(least, value), T.max(most, value)


def _safe(x: Interval) -> Interval:
    """Clamped, so that arithmetic on an interval that does not hold cannot overflow."""
    low, high = T.clamp(x.low, -_SAFE, _SAFE), T.clamp(x.high, -_SAFE, _SAFE)
    return Interval(low, high, x.holds & (low == x.low) & (high == x.high))


def _at_corners(function: Callable[[Any, Any], Any]) -> Callable[[Interval, Interval], Interval]:
    """For a function that is monotonic in each operand while the other stands still."""

    def rule(a: Interval, b: Interval) -> Interval:
        a, b = _named(*_safe(a)), _named(*_safe(b))
        corners = [function(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
        return Interval(T.min(*corners), T.max(*corners), a.holds & b.holds)

    return rule


def _positive(x: Interval) -> Interval:
    return Interval(T.max(x.low, 1), T.max(x.high, 1), x.holds & (x.low > 0))


def _quotient(a: Interval, b: Interval) -> Interval:
    return _at_corners(operator.floordiv)(a, _positive(b))


def _remainder(a: Interval, b: Interval) -> Interval:
    a, b = _named(*_safe(a)), _named(*_positive(_safe(b)))
    is_one_run = a.holds & (b.low == b.high) & (a.low // b.low == a.high // b.low)
    low = T.if_then_else(is_one_run, a.low % b.low, 0)
    return Interval(low, T.if_then_else(is_one_run, a.high % b.low, b.high - 1), b.holds)


def _shifted(a: Interval, b: Interval) -> Interval:
    count = Interval(T.clamp(b.low, 0, 63), T.clamp(b.high, 0, 63), b.holds & (b.low >= 0))
    return _at_corners(operator.rshift)(a, count)


def _magnitude(x: Interval) -> Interval:
    x = _safe(x)
    return Interval(T.max(x.low, -x.high, 0), T.max(-x.low, x.high), x.holds)


def _rising(function: Callable[[Any, Any], Any]) -> Callable[[Interval, Interval], Interval]:
    return lambda a, b: Interval(
        function(a.low, b.low), function(a.high, b.high), a.holds & b.holds
    )


def _less(function: Callable[[Any, Any], Any]) -> Callable[[Interval, Interval], Interval]:
    def rule(a: Interval, b: Interval) -> Interval:
        always, ever = function(a.high, b.low), function(a.low, b.high)
        return Interval(T.int64(always), T.int64(ever), a.holds & b.holds)

    return rule


def _negated(x: Interval) -> Interval:
    return Interval(1 - x.high, 1 - x.low, x.holds)


def _equal(a: Interval, b: Interval) -> Interval:
    return _rising(T.min)(_RULES["le"](a, b), _RULES["le"](b, a))


def _chosen(test: Interval, a: Interval, b: Interval) -> Interval:
    def either(known: Callable[[Interval], Any], both: Callable[[Any, Any], Any]) -> Any:
        otherwise = T.if_then_else(test.high == 0, known(b), both(known(a), known(b)))
        return T.if_then_else(test.low != 0, known(a), otherwise)

    low, high = either(lambda x: x.low, T.min), either(lambda x: x.high, T.max)
    return Interval(low, high, either(lambda x: x.holds, operator.and_))


_RULES: dict[str, Callable[..., Interval]] = {
    "add": _at_corners(operator.add),
    "sub": _at_corners(operator.sub),
    "mul": _at_corners(operator.mul),
    "floordiv": _quotient,
    "mod": _remainder,
    "rshift": _shifted,
    "abs": _magnitude,
    "min": _rising(T.min),
    "max": _rising(T.max),
    "lt": _less(operator.lt),
    "le": _less(operator.le),
    "gt": lambda a, b: _less(operator.lt)(b, a),
    "ge": lambda a, b: _less(operator.le)(b, a),
    "eq": _equal,
    "ne": lambda a, b: _negated(_equal(a, b)),
    "select": _chosen,
    "cast": lambda x: x,
}
_TRUTH_RULES: dict[str, Callable[..., Interval]] = {
    "and_": _rising(T.min),
    "or_": _rising(T.max),
    "invert": _negated,
}


def _rule_for(step: Step, dtypes: Sequence[str]) -> Callable[..., Interval] | None:
    if not all(map(_is_ranged, (step.dtype, *dtypes))):
        return None
    return (_RULES | _TRUTH_RULES if step.dtype == "bool" else _RULES).get(step.op)
