"""Reductions written as `r[i] += x` in a parallel loop, and TVM's reduction across threads.

Each iteration updates its own element of a fragment of partial results, so threads never conflict,
and `T.finalize_reducer` reduces that fragment. This needs the index to be made of the loop's own
variables, after any counters of serial loops around it. Any other index updates a shared array with
atomics instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from math import prod
from typing import Any

from tvm import tirx

from tilegen.ir import expr as ex
from tilegen.ir import nodes as ir
from tilegen.language.constructs.allocation import allocate
from tilegen.language.constructs.buffers import Buffer, Element, as_box
from tilegen.language.constructs.kernel import get_thread_binding
from tilegen.language.constructs.loops import MOST_UNROLLED, parallel
from tilegen.language.tiles import atomics
from tilegen.language.tiles.copies import copy, fill
from tilegen.language.tiles.reductions import COMBINERS, reduce, reduce_kind
from tilegen.language.tracing.dtypes import is_float
from tilegen.language.tracing.indices import Index, as_list, static
from tilegen.language.tracing.scalars import infinity, max_value, min_value
from tilegen.language.tracing.tracer import (
    Frame,
    cooperative,
    current_kernel,
    here,
    on_device,
    refuse,
)
from tilegen.language.tracing.values import Value, derived, expression, select

#: A thread keeps at most this many partial results for the steps of serial loops.
_MOST_PARTIALS = 64
_NODES: dict[Any, ir.ReduceKind] = {
    tirx.Add: "sum",
    tirx.Max: "max",
    tirx.Min: "min",
    tirx.BitwiseAnd: "and",
    tirx.BitwiseOr: "or",
    tirx.BitwiseXor: "xor",
}


def _identity(kind: ir.ReduceKind, dtype: str) -> Any:
    if kind == "min":
        return infinity(dtype) if is_float(dtype) else max_value(dtype)
    if kind == "max":
        return -infinity(dtype) if is_float(dtype) else min_value(dtype)
    return -1 if kind == "and" else 0


def _as_extreme(expr: ex.Expr) -> ex.Expr:
    """Python's `max` or `min` of floats, which is a choice, as `T.max` or `T.min`."""
    if isinstance(expr, tirx.Select) and isinstance(test := expr.condition, tirx.GT | tirx.LT):
        chooses = ex.same(test.a, expr.true_value) and ex.same(test.b, expr.false_value)
        kind = tirx.Max if isinstance(test, tirx.GT) else tirx.Min
        return kind(test.a, test.b) if chooses else expr
    return expr


def _axis_of(index: Index, size: Index, axes: Sequence[tuple[Value, int]]) -> int:
    """Which axis of the parallel loops `index` is, if that covers `size` exactly; else -1."""
    found = (ex.same(var.expr, expression(index)) and extent == size for var, extent in axes)
    return next((axis for axis, matches in enumerate(found) if matches), -1)


def _is_a_step(index: Index) -> bool:
    """Whether it is a constant, or the counter of a short loop outside the parallel ones."""
    outer = takewhile(lambda frame: not frame.axes, on_device("a reducer").frames)
    short = (frame.counter for frame in outer if frame.counter and not frame.is_pipelined)
    counters = [var for var, trips in short if trips <= MOST_UNROLLED]
    return isinstance(index, int) or any(ex.same(expression(index), var) for var in counters)


class Reducer(Buffer):
    """A fragment that many iterations may update, between its initialisation and finalisation."""

    def __init__(self, node: ir.Buffer, kind: ir.ReduceKind) -> None:
        super().__init__(node)
        self.kind = kind
        #: Where it was last set, which is where partial results must be cleared.
        self.start: tuple[Frame, int] | None = None
        #: Each array of partial results, with the dimensions of it that are to be reduced.
        self.partials: list[tuple[Buffer, list[int]]] = []

    def store(self, indices: Sequence[Index], value: Any) -> None:
        """`r[i] = r[i] + x` and its like are updates; any other store sets the reducer."""
        expr = expression(value)
        if not any(ir.buffer_of(load) is self.node for load in ex.loads_in(expr)):
            loops = on_device("a reducer").parallel_frames()
            home = loops[0].parent if loops else on_device("a reducer").frames[-1]
            assert home is not None
            if self.partials:
                refuse(f"{self.name} is set between its updates", "Call T.finalize_reducer first.")
            self.start = (home, len(home.body))
            super().store(indices, value)
        elif self.start is None:
            super().store(indices, value)
        else:
            self.update(indices, derived(self._operand(indices, expr), value))

    def _operand(self, indices: Sequence[Index], expr: ex.Expr) -> ex.Expr:
        own = self.load(indices).use()
        expr = _as_extreme(expr)
        if _NODES.get(type(expr)) == self.kind:
            for old, operand in ((expr.a, expr.b), (expr.b, expr.a)):
                if ex.same(old.value if isinstance(old, tirx.Cast) else old, own):
                    return operand
        refuse(
            f"{self.name} is a reducer of kind {self.kind!r}, and this is not such an update",
            "Write T.reducer_update(element, value), and read it after T.finalize_reducer.",
        )

    def _partial(self, shape: Sequence[int], scope: str, reduced: list[int]) -> Buffer:
        assert self.start is not None
        partial = allocate(shape, self.dtype, scope, f"{self.name}_partial")
        variables = tuple(ex.variable(f"i{dim}") for dim in range(len(shape)))
        # Only a negative zero leaves every float sum as it is.
        neutral = -0.0 if self.kind == "sum" else _identity(self.kind, self.dtype)
        identity = expression(neutral, str(self.dtype))
        body = (ir.Store(partial.node, variables, identity, span=here()),)
        self.start[0].insert(self.start[1], ir.Parallel(variables, tuple(shape), body, span=here()))
        current_kernel("a reducer").unfinished[self] = here()
        self.partials.append((partial, reduced))
        return partial

    def update(self, indices: Sequence[Index], value: Any) -> None:
        if self.start is None or not self.start[0].is_open:
            refuse(f"{self.name} is updated before it is initialised", "Call T.reducer_init first.")
        combine, loops = COMBINERS[self.kind], on_device("a reducer").parallel_frames()
        if not loops:
            super().store(indices, combine(self.load(indices), value))
            return
        axes = [(Value(var, frame), extent) for frame in loops for var, extent in frame.axes]
        sides = [(i, n) for i, n in zip(indices, self.shape, strict=True) if n != 1]
        steps = list(takewhile(lambda side: _is_a_step(side[0]), sides))
        kept = [_axis_of(i, n, axes) for i, n in sides[len(steps) :]]
        shape = [int(size) for _, size in (*steps, *axes)]
        room = _MOST_PARTIALS * prod(current_kernel("a reducer").threads)
        if -1 in kept or kept != sorted(set(kept)) or (steps and prod(shape) > room):
            shared = self._partial(list(map(int, self.shape)), "shared", [])
            operation = "add" if self.kind == "sum" else self.kind
            atomics.update(operation, Element(shared, indices), value)
            return
        reduced = [len(steps) + dim for dim in range(len(axes)) if dim not in kept]
        partial = self._partial(shape, "local.fragment", reduced)
        place = [index for index, _ in (*steps, *axes)]
        partial.store(place, combine(partial.load(place), value))

    def finalize(self) -> None:
        whole, combine = as_box(self, self.name), COMBINERS[self.kind]
        for partial, reduced in self.partials:
            total = as_box(_reduced(partial, reduced, self.kind), self.name)
            with parallel(whole.sizes or [1]) as offsets:
                place, part = (box.indices(offsets[: len(whole.dims)]) for box in (whole, total))
                super().store(place, combine(self.load(place), total.buffer.load(part)))
            # Its clearing stands outside the loop or branch that this may be repeated by.
            if self.start and self.start[0] is not on_device("a reducer").frames[-1]:
                fill(partial, _identity(self.kind, self.dtype))
        current_kernel("a reducer").unfinished.pop(self, None)
        self.partials = []


def _reduced(source: Buffer, dims: Sequence[int], kind: ir.ReduceKind) -> Buffer:
    """`source` with the extents of `dims` brought to 1."""
    for dim in dims:
        if source.shape[dim] != 1:
            shape = [1 if d == dim else size for d, size in enumerate(source.shape)]
            result = allocate(shape, source.dtype, "local.fragment", source.name)
            reduce(source, result, kind, dim, clear=True)
            source = result
    return source


def alloc_reducer(shape: Any, dtype: object, op: str = "sum", replication: Any = None) -> Reducer:
    """A fragment that the iterations of parallel loops may update together."""
    fragment = allocate(shape, dtype, "local.fragment")
    cooperative("T.alloc_reducer").buffers.remove(fragment.node)
    return Reducer(fragment.node, reduce_kind(op, fragment.dtype))


def _reducer(value: Any, what: str) -> Reducer:
    if not isinstance(value, Reducer):
        refuse(f"{what} needs a reducer, not {value!r}", "Make one with T.alloc_reducer.")
    return value


def reducer_init(reducer: Any, init: Any = None) -> None:
    """Start from `init`, or from the reduction's identity."""
    target = _reducer(reducer, "T.reducer_init")
    fill(target, _identity(target.kind, target.dtype) if init is None else init)


def reducer_update(target: Any, value: Any) -> None:
    _reducer(getattr(target, "buffer", target), "T.reducer_update").update(target.indices, value)


def finalize_reducer(
    reducer: Any, dst: Any = None, batch: int = 1, annotations: Any = None
) -> None:
    """Combine the partial results, in the reducer itself and in `dst` if that is given."""
    cooperative("T.finalize_reducer")
    _reducer(reducer, "T.finalize_reducer").finalize()
    if dst is not None:
        copy(reducer, dst)


@dataclass(frozen=True)
class _Combiner:
    kind: ir.ReduceKind
    #: What a thread contributes if its condition is false.
    identity: Any


def comm_reducer(combiner: Callable[[Any, Any], Any], identity: Any) -> _Combiner:
    """The operation of a `T.tvm_thread_allreduce`."""
    a, b = (Value(ex.variable(name), current_kernel("T.comm_reducer").frame) for name in "ab")
    expr = expression(combiner(a, b))
    if type(expr) not in _NODES or {expr.a, expr.b} != {a.expr, b.expr}:
        refuse(f"threads cannot be reduced by {expr}", "Use +, T.max, T.min, &, | or ^.")
    return _Combiner(_NODES[type(expr)], as_list(identity)[0])


@contextmanager
def reducing_by(combiner: Any) -> Iterator[None]:
    """Within it, `T.tvm_thread_allreduce` uses this `T.comm_reducer`."""
    if not isinstance(combiner, _Combiner):
        refuse(f'"reduce_scope" is given {combiner!r}', "Pass a T.comm_reducer.")
    combiners = on_device("T.attr").combiners
    combiners.append(combiner)
    yield
    combiners.pop()


def tvm_thread_allreduce(
    count: Any, value: Any, condition: Any, result: Any, *over: Any, dtype: object = None
) -> None:
    """Give `result` the reduction of `value` over the threads that differ only in `over`."""
    tracer = cooperative("T.tvm_thread_allreduce")
    if not tracer.combiners or static(count, "the count") != 1 or not isinstance(result, Element):
        refuse(
            "T.tvm_thread_allreduce reduces one value into one element",
            'Use it inside `with T.attr(T.comm_reducer(...), "reduce_scope", ...)`.',
        )
    kind, shape = tracer.combiners[-1].kind, current_kernel("a reduction").threads[::-1]
    place = [get_thread_binding(dim) if shape[2 - dim] > 1 else 0 for dim in (2, 1, 0)]
    dims = []
    for index in over:
        tests = (expression(index == get_thread_binding(2 - dim)) for dim in range(3))
        same = [dim for dim, test in enumerate(tests) if tracer.facts.proves(test)]
        dims += same or refuse(f"{index} is not a thread index", "Pass a T.get_thread_binding.")
    partial = allocate(shape, result.dtype, "local.fragment", "partial")
    partial.store(place, select(condition, value, result.dtype(tracer.combiners[-1].identity)))
    total = _reduced(partial, dims, kind)
    result.buffer.store(
        result.indices, total.load([0 if d in dims else place[d] for d in range(3)])
    )
