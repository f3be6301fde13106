"""Checks for arguments that must be integers, or known at compile time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from tilegen.hardware.dtypes import DTYPES
from tilegen.ir.expr import variables_in
from tilegen.language.tracing.dtypes import is_float
from tilegen.language.tracing.tracer import ACTIVE, on_device, refuse
from tilegen.language.tracing.values import (
    _MOST_NODES,
    Value,
    convert,
    is_scalar,
    named,
    number,
    scalar,
    type_of,
)

#: An index, an extent or a count.
Index = Value | int


def integer(value: Any, what: str) -> Index:
    """An index, extent or count: a Python int if it is constant, else at least 32 bits wide."""
    if not (is_scalar(value) or hasattr(value, "as_scalar")) or is_float(type_of(scalar(value))):
        refuse(f"{what} must be an integer, not {value!r}", "Use // to divide, or T.cast.")
    value = scalar(value)
    if (known := number(value)) is not None:
        return int(known)
    assert isinstance(value, Value)
    return value if DTYPES[value.type].bits >= 32 else convert(value, "int32")


def unrolled(index: Any, what: str) -> Index:
    """An index that picks registers, which makes the loops that count it unroll."""
    result = integer(index, what)
    if isinstance(result, Value):
        on_device(what).register_indices |= variables_in(result.use())
    return result


def shortened(index: Index) -> Index:
    """Bind a long index to a variable, so that a chain such as `A[B[C[i]]]` stays small."""
    if isinstance(index, Value) and index.frame and index.nodes >= _MOST_NODES:
        return named("index", index)
    return index


def simplified(value: Index) -> Index:
    """An integer as a Python int, if it can be proved constant."""
    tracer = ACTIVE.get()
    if isinstance(value, Value) and tracer:
        known = tracer.facts.value(value.use())
        return value if known is None else known
    return value


def static(value: Any, what: str, least: int = 0) -> int:
    """An integer argument that must be known at compile time, and be at least `least`."""
    known = simplified(integer(value, what))
    if isinstance(known, Value):
        refuse(
            f"{what} must be known at compile time, but is {known}",
            "Use a Python integer or a T.const.",
        )
    if known < least:
        refuse(f"{what} must be at least {least}, but is {known}")
    return known


def evaluated(indices: Iterable[Index]) -> list[Index]:
    """The indices as they are now, whatever later happens to the memory that they read."""
    return [named("index", i) if isinstance(i, Value) else i for i in indices]


def as_list(given: Any) -> list[Any]:
    """An argument that may be one item, or a list or tuple of them."""
    return list(given) if isinstance(given, tuple | list) else [given]


def one_or_tuple(items: Sequence[Any]) -> Any:
    """What `i = ...` or `i, j = ...` expects to be given."""
    return items[0] if len(items) == 1 else tuple(items)
