"""Python's built-in functions, `in` and `is`, for run-time values."""

from __future__ import annotations

import builtins
import operator
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MappingView, Set
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from tilegen.language.rewriting.control_flow import both, either, is_runtime, negate
from tilegen.language.tracing import scalars
from tilegen.language.tracing.dtypes import is_float, is_integer
from tilegen.language.tracing.tracer import forbid
from tilegen.language.tracing.values import (
    Value,
    binary,
    common_type,
    convert,
    is_scalar,
    scalar,
    select,
)


def _extreme(name: str, *values: Any) -> Any:
    """Unlike `T.min` and `T.max`, Python keeps the first of two floats unless the second wins."""

    def better(a: Any, b: Any) -> Any:
        if not isinstance(a, Value) and not isinstance(b, Value):
            return min(a, b) if name == "min" else max(a, b)
        dtype = common_type(scalar(a), scalar(b), adapt=True)
        if not is_float(dtype):
            return binary(name, a, b)
        a, b = convert(a, dtype), convert(b, dtype)
        return select(b < a if name == "min" else b > a, b, a)

    return reduce(better, values)


def _as_int(x: Value) -> Value:
    return x if is_integer(x.type) and x.dtype.bits >= 32 else convert(x, "int32")


def _as_float(x: Value) -> Value:
    return convert(x, "float64" if x.type == "float64" else "float32")


def _truth(value: Any) -> Any:
    return convert(value, "bool") if is_runtime(value) else bool(value)


def _search(items: Iterator[Any], wanted: bool) -> Any:
    """`any` or `all` of an iterator, with Python's short circuit."""
    found: Any = not wanted
    ended = False

    def step() -> Any:
        nonlocal ended
        for item in items:
            if is_runtime(truth := _truth(item)) or truth == wanted:
                ended = truth is wanted
                return truth
        ended = True
        return not wanted

    while not ended:
        found = (either if wanted else both)(found, step)
    return found


_BUILTINS: dict[str, Callable[..., Any]] = {
    "min": partial(_extreme, "min"),
    "max": partial(_extreme, "max"),
    "all": lambda *items: scalars.And(*map(_truth, items)),
    "any": lambda *items: scalars.Or(*map(_truth, items)),
    "int": _as_int,
    "float": _as_float,
    "bool": _truth,
}


_NAMES = {id(getattr(builtins, name)): name for name in _BUILTINS}
_Cached = type(cache(len))


def _past_cache(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """A run-time value cannot be a cache's key, so the function runs each time."""
    cached = not any(map(is_runtime, (*arguments, *keywords.values())))
    return (function if cached else function.__wrapped__)(*arguments, **keywords)


def callee(function: Any) -> Any:
    """`function`, made to take run-time values too if it is Python's own or has a cache."""
    if type(function) is _Cached:
        return partial(_past_cache, function)
    if (name := _NAMES.get(id(function))) is None:
        return function

    def dispatch(*arguments: Any, **keywords: Any) -> Any:
        operands, ignored = arguments, set()
        if len(arguments) == 1 and name in ("all", "any") and isinstance(arguments[0], Iterator):
            return _search(arguments[0], name == "any")
        if len(arguments) == 1 and name in ("min", "max", "all", "any"):
            operands, ignored = tuple(arguments[0]), {"default"}
            arguments = (operands,)
        if any(map(is_runtime, operands)) and keywords.keys() <= ignored:
            return _BUILTINS[name](*operands)
        return function(*arguments, **keywords)

    return dispatch


def _in_range(item: Value, numbers: range) -> Any:
    if not numbers:
        return False
    low, high = sorted((numbers[0], numbers[-1]))
    inside, step = (item >= low) & (item <= high), abs(numbers.step)
    return inside if step == 1 and not is_float(item.type) else inside & (item % step == low % step)


def _contains(item: Any, container: Any) -> Any:
    if is_runtime(item):
        if isinstance(container, range):
            return _in_range(item, container)
        if isinstance(container, np.ndarray):
            container = container.ravel().tolist()
        if not isinstance(container, tuple | list | deque | Set | Mapping | MappingView | Iterator):
            return item in container
    elif not isinstance(container, tuple | list) or not any(map(is_runtime, container)):
        return item in container
    found: Any = False
    for member in container:
        found = either(found, partial(operator.eq, item, member))
    return found


def _is(a: Any, b: Any) -> Any:
    if a is b or not (is_runtime(a) or is_runtime(b)) or not (is_scalar(a) and is_scalar(b)):
        return a is b
    value, other = (a, b) if is_runtime(a) else (b, a)
    if isinstance(other, bool):
        return value.type == "bool" and (value if other else ~value)
    forbid(f"`is` compares {a} and {b}, which are numbers", "Use == or !=.")


def matched(subject: Any) -> Any:
    """The subject of a `match` that has the pattern True or False, which compare with `is`."""
    if is_runtime(subject) and subject.type == "bool":
        forbid(f"`match` is given {subject}, which is known only at run time", "Use `if`.")
    if isinstance(subject, tuple | list | dict):
        for item in subject.values() if isinstance(subject, dict) else subject:
            matched(item)
    return subject


_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "Is": _is,
    "IsNot": lambda a, b: negate(_is(a, b)),
    "In": _contains,
    "NotIn": lambda item, container: negate(_contains(item, container)),
}


def compare(operators: tuple[str, ...], left: Any, *rest: Callable[[], Any]) -> Any:
    """A chain of comparisons."""
    right = rest[0]()
    result = _COMPARISONS[operators[0]](left, right)
    if len(rest) == 1:
        return result
    return both(result, lambda: compare(operators[1:], right, *rest[1:]))
