"""Loads and stores of vectors: `A[i, T.Ramp(j, 1, 4)]`.

A run of a row in memory passes through a private array in a vectorised loop, which becomes wide
accesses where the indices are provably aligned. Any other vector is accessed lane by lane.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tilegen.ir import expr as ex
from tilegen.ir import nodes as ir
from tilegen.ir.facts import Facts
from tilegen.language.tracing.indices import evaluated, integer
from tilegen.language.tracing.tracer import here, on_device, refuse
from tilegen.language.tracing.values import Value, expression
from tilegen.language.tracing.vectors import Ramp, Vector, lanes_of, spread

if TYPE_CHECKING:
    from tilegen.language.constructs.buffers import Buffer


def _places(buffer: Buffer, indices: Sequence[Any]) -> list[list[Any]]:
    """The indices of each lane."""
    if len(indices) != len(buffer.shape):
        refuse(
            f"{buffer} is given {len(indices)} indices", "A vector needs one for each dimension."
        )
    count = max(len(lanes_of(index)) for index in indices)
    columns = [spread(lanes_of(index), count) for index in indices]
    what = f"an index of {buffer.name}"
    return [[integer(index, what) for index in place] for place in zip(*columns, strict=True)]


def _is_run(buffer: Buffer, indices: Sequence[Any]) -> bool:
    *row, last = indices
    is_unit = isinstance(last, Ramp) and isinstance(last.stride, int) and last.stride == 1
    in_memory = buffer.scope() in ("global", "shared")
    return is_unit and in_memory and not any(isinstance(index, Vector) for index in row)


def _private(buffer: Buffer, count: int) -> ir.Buffer:
    node = ir.Buffer("vector", (count,), buffer.node.dtype, "local", here())
    return on_device("a vector").declare(node)


@contextmanager
def _each_lane(count: int) -> Iterator[Value]:
    tracer, var = on_device("a vector"), ex.variable("lane")
    tracer.learn(Facts.count, var, count)
    frame = tracer.open("loop")
    yield Value(var, frame)
    tracer.emit(ir.For(var, ex.const(count), tracer.close(frame), "vectorized"))


def load_vector(buffer: Buffer, indices: Sequence[Any]) -> Vector:
    buffer.check_addressable()
    places = _places(buffer, indices)
    if not _is_run(buffer, indices):
        return Vector(buffer.load(place) for place in places)
    held, (*row, first) = _private(buffer, len(places)), evaluated(places[0])
    with _each_lane(len(places)) as lane:
        value = buffer.load([*row, first + lane])
        on_device("a load").emit(ir.Store(held, (lane.expr,), value.use()))
    return Vector(Value(held.load([lane]), reads=True) for lane in range(len(places)))


def store_vector(buffer: Buffer, indices: Sequence[Any], value: Any) -> None:
    places = _places(buffer, indices)
    lanes = spread(lanes_of(value), len(places))
    if not _is_run(buffer, indices):
        for place, lane in zip(places, lanes, strict=True):
            buffer.store(place, lane)
        return
    held, (*row, first) = _private(buffer, len(places)), evaluated(places[0])
    for number, lane in enumerate(lanes):
        on_device("a store").emit(ir.Store(held, (ex.const(number),), expression(lane, held.dtype)))
    with _each_lane(len(places)) as lane:
        buffer.store([*row, first + lane], Value(held.load([lane.expr]), reads=True))
