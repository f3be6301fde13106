"""The trips of a `range` and the length of a slice, whose ends may lie anywhere in their type.

`stop - start` overflows if one end is a sentinel such as INT_MAX, and so may `trip * step`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilegen.language.tracing.dtypes import integer_range
from tilegen.language.tracing.indices import Index, simplified
from tilegen.language.tracing.scalars import ceildiv, maximum, minimum
from tilegen.language.tracing.tracer import tracing
from tilegen.language.tracing.values import Value, common_type, convert, select, type_of


def saturated(count: Value, dtype: str) -> Value:
    """Convert a count to a narrower or a signed type, clamping it to that type's largest value."""
    return convert(minimum(count, integer_range(dtype)[-1]), dtype)


def trips_of(start: Index, stop: Index, step: Index) -> tuple[Index, Callable[[Value], Value]]:
    """The number of trips, which may be negative, and the index on each of them."""
    start, stop, step = ends = [_signed(each) for each in (start, stop, step)]
    dtype = "int32" if all(type_of(each) == "int32" for each in ends) else "int64"
    by_one = isinstance(step, int) and abs(step) == 1
    if by_one or dtype == "int64" or _cannot_overflow(start, stop, step):
        return _trips(start, stop, step, dtype), lambda trip: start + convert(trip, dtype) * step
    first, last, stride = (n if isinstance(n, int) else convert(n, "int64") for n in ends)
    count = _trips(first, last, stride, "int64")
    return (
        count if isinstance(count, int) else saturated(maximum(count, 0), dtype),
        lambda trip: convert(first + convert(trip, "int64") * stride, dtype),
    )


def length(start: Index, stop: Index) -> Index:
    """The extent of a slice, which is zero or less if it is empty."""
    if isinstance(known := simplified(stop - start), int):
        return known
    start, stop = _signed(start), _signed(stop)
    count: Index = _distance(start, stop, common_type(start, stop))
    return count


def _signed(end: Index) -> Index:
    """A loop whose stop is below its start makes no trips, so their distance needs a sign."""
    if not isinstance(end, Value) or end.type[0] != "u":
        return end
    return saturated(end, "int64") if end.type == "uint64" else convert(end, "int64")


def _bounds(value: Index) -> tuple[int, int]:
    if isinstance(value, int):
        return value, value
    (low, high), held = tracing("a range").facts.bounds(value.use()), integer_range(value.type)
    return max(low, held[0]), min(high, held[-1])


def _cannot_overflow(start: Index, stop: Index, step: Index) -> bool:
    """Whether 32 bits hold the distance that a loop covers."""
    (first, last), (low, high), (backward, forward) = map(_bounds, (start, stop, step))
    reach = max(high - first if forward > 0 else 0, last - low if backward < 0 else 0)
    if isinstance(distance := simplified(stop - start), int):
        reach = abs(distance)
    return reach < 2**31 and backward > -(2**31)


def _trips(start: Index, stop: Index, step: Index, dtype: str) -> Any:
    if isinstance(step, int):
        low, high = (start, stop) if step > 0 else (stop, start)
        return ceildiv(_distance(low, high, dtype), abs(step))
    ahead, back = _distance(start, stop, dtype), _distance(stop, start, dtype)
    distance = select(step > 0, ahead, select(step < 0, back, 0))
    further = (maximum(distance, 1) - 1) // maximum(step, -step, 1)
    return select(distance > 0, further + 1, 0)


def _distance(low: Index, high: Index, dtype: str) -> Any:
    """`high - low` if that is positive, though at most the type's largest; else 0 or less."""
    if isinstance(distance := simplified(high - low), int):
        return distance
    (least, most), (bottom, top), largest = _bounds(low), _bounds(high), integer_range(dtype)[-1]
    if bottom - most < -largest - 1:
        high = maximum(high, low)
    if top - least > largest:
        high = minimum(high, convert(minimum(low, 0), dtype) + largest)
    return high - low
