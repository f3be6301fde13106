"""Short vectors, such as a `float32x4`. They exist only while tracing, as a scalar for each lane.

So every operation on scalars has its meaning on vectors, and the IR has no vector type. The width
of an access comes from the vectorised loop that `constructs.vector_access` traces for it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, ParamSpec

from tilegen.language.tracing.dtypes import TypeName, promote
from tilegen.language.tracing.indices import integer, static
from tilegen.language.tracing.tracer import refuse
from tilegen.language.tracing.values import DType, Value, convert, scalar, type_of

_LANE_COUNTS = (2, 4, 8, 16, 32, 64)
_P = ParamSpec("_P")


def lanewise(function: Callable[_P, Any]) -> Callable[_P, Any]:
    """Let a function of scalars take vectors too. A scalar argument is the same in each lane."""

    @functools.wraps(function)
    def lifted(*arguments: Any, **keywords: Any) -> Any:
        counts = {len(each) for each in arguments if isinstance(each, Vector)}
        if not counts:
            return function(*arguments, **keywords)
        if len(counts) > 1:
            refuse(f"vectors of {sorted(counts)} lanes meet", "Give them all the same number.")
        count = counts.pop()
        columns = [each.lanes if isinstance(each, Vector) else [each] * count for each in arguments]
        return Vector(function(*lane, **keywords) for lane in zip(*columns, strict=True))

    return lifted


def _operators(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return lanewise(function), lanewise(lambda a, b: function(b, a))


class Vector:
    """Run-time scalars of one type, on which operators act lane by lane."""

    __array_ufunc__ = None

    def __init__(self, lanes: Iterable[Any]) -> None:
        values = [scalar(lane) for lane in lanes]
        if len(values) not in _LANE_COUNTS:
            refuse(f"a vector of {len(values)} lanes", f"Use one of {_LANE_COUNTS}.")
        typed = [value for value in values if isinstance(value, Value)] or values
        dtype = functools.reduce(promote, map(type_of, typed))
        self._lanes = tuple(convert(value, dtype) for value in values)

    @property
    def lanes(self) -> tuple[Value, ...]:
        return self._lanes

    @property
    def dtype(self) -> DType:
        return self.lanes[0].dtype.with_lanes(len(self))

    def astype(self, dtype: object) -> Vector:
        element = lane_type(dtype, len(self))
        return Vector(convert(lane, element) for lane in self.lanes)

    def as_scalar(self, *_: object) -> NoReturn:
        refuse(f"one number is needed here, not a {self.dtype}", "Take a lane, as in `v[0]`.")

    __bool__ = as_scalar

    def __len__(self) -> int:
        return len(self._lanes)

    def __iter__(self) -> Iterator[Value]:
        return iter(self.lanes)

    def __getitem__(self, lane: Any) -> Value:
        if (index := static(lane, "a vector's lane", -len(self))) >= len(self):
            refuse(f"a {self.dtype} has no lane {index}", f"Use 0 to {len(self) - 1}.")
        return self.lanes[index]

    def __repr__(self) -> str:
        return f"a {self.dtype}"

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__ = _operators(operator.mod)
    __and__, __rand__ = _operators(operator.and_)
    __or__, __ror__ = _operators(operator.or_)
    __xor__, __rxor__ = _operators(operator.xor)
    __lshift__, __rlshift__ = _operators(operator.lshift)
    __rshift__, __rrshift__ = _operators(operator.rshift)
    __lt__, __gt__ = _operators(operator.lt)
    __le__, __ge__ = _operators(operator.le)
    __eq__, __ne__ = _operators(operator.eq)[0], _operators(operator.ne)[0]
    __neg__, __invert__ = lanewise(operator.neg), lanewise(operator.invert)
    __abs__ = lanewise(operator.abs)
    __hash__ = object.__hash__


class VectorType(DType):
    """A type such as `T.float32x4`. It makes a vector of its lanes, or of one value in all."""

    __slots__ = ()

    def __call__(self, *lanes: Any) -> Vector:
        values = [lane for each in lanes for lane in lanes_of(each)]
        return spread([convert(value, self.element) for value in values], self.lanes)


TypeName.vector_class = VectorType


def lanes_of(value: Any) -> Sequence[Any]:
    """The lanes of a vector, the elements of a slice of one row, or a scalar by itself."""
    if isinstance(value, Vector):
        return value.lanes
    return value.as_vector().lanes if hasattr(value, "as_vector") else [value]


def spread(lanes: Sequence[Any], count: int) -> Vector:
    """A vector of that many lanes, from all of them or from one."""
    if len(lanes) not in (1, count):
        refuse(f"{len(lanes)} values do not make a vector of {count}", f"Give {count}, or one.")
    return Vector(list(lanes) * (count // len(lanes)))


def lane_type(dtype: object, count: int) -> str:
    """The element of a type that is either a scalar one or has that many lanes."""
    name = DType(dtype)
    if name.lanes not in (1, count):
        refuse(
            f"a vector of {count} lanes cannot be converted to {name}",
            f"Use {name.with_lanes(count)}, or T.reinterpret for the same bits.",
        )
    return name.element


class Ramp(Vector):
    """`base`, `base + stride`, and so on. As an index, it loads or stores a vector."""

    def __init__(self, base: Any, stride: Any, lanes: Any) -> None:
        self.base, self.stride = integer(base, "a ramp's base"), integer(stride, "a ramp's stride")
        super().__init__(self.base + self.stride * n for n in range(static(lanes, "`lanes`")))

    def __add__(self, other: Any) -> Any:
        if isinstance(other, int) or (isinstance(other, Value) and "int" in other.type):
            return Ramp(self.base + other, self.stride, len(self))
        return super().__add__(other)

    __radd__ = __add__


def Broadcast(value: Any, lanes: Any) -> Vector:
    """A vector with that value in each lane."""
    return spread([value], static(lanes, "`lanes`", 2))


def Shuffle(vectors: Sequence[Any], indices: Sequence[Any]) -> Any:
    """These lanes of the vectors or scalars laid end to end. One index gives a scalar."""
    joined = [lane for each in vectors for lane in lanes_of(each)]
    chosen = [static(index, "an index of T.Shuffle") for index in indices]
    if not chosen or max(chosen) >= len(joined):
        refuse(f"T.Shuffle picks {chosen} of {len(joined)} lanes", f"Use 0 to {len(joined) - 1}.")
    return Vector(joined[index] for index in chosen) if len(chosen) > 1 else joined[chosen[0]]
