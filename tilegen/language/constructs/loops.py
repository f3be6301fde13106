"""The loops that a `for` statement can run over on the device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

from tilegen.ir import expr as ex
from tilegen.ir import nodes as ir
from tilegen.ir.facts import Facts
from tilegen.ir.walk import rewrite
from tilegen.language.constructs.annotations import annotated
from tilegen.language.constructs.layouts import thread_layout
from tilegen.language.constructs.pipelining import Finish, pipelining
from tilegen.language.tracing.habits import is_excused
from tilegen.language.tracing.indices import Index, integer, simplified, static
from tilegen.language.tracing.ranges import saturated, trips_of
from tilegen.language.tracing.scalars import ceildiv, index_to_coordinates, maximum, minimum
from tilegen.language.tracing.tracer import Tracer, current_kernel, guarded, on_device, refuse
from tilegen.language.tracing.values import Value, convert, expression, named, type_of
from tilegen.layout import Layout
from tilegen.schedule import Schedule

#: A parallel loop whose run-time extent cannot exceed this is one masked pass.
_LARGEST_MASKED_EXTENT = 4096
#: The longest serial loop that is unrolled because its index picks registers.
MOST_UNROLLED = 16


@dataclass(frozen=True)
class DeviceLoop:
    """What `T.serial` and the like return. The rewritten `for` statement traces its body once."""

    #: Given the names of the indices, opens the loop and yields their values.
    trace: Callable[[Sequence[str]], AbstractContextManager[list[Value]]]
    #: Start, stop and step, if the loop is that simple.
    bounds: tuple[Index, Index, Index] | None = None
    can_break: bool = True

    def unrolled(self) -> Iterator[int]:
        """Outside a kernel there is only Python, which can repeat a launch."""
        if self.bounds is None:
            on_device("this loop")
        what = "the bound of a loop outside T.Kernel"
        return iter(range(*(static(bound, what, -(2**63)) for bound in self.bounds or ())))

    def __iter__(self) -> Iterator[Any]:
        refuse(
            "a device loop is used outside a kernel's or a macro's own `for` statement",
            "Decorate this function with @T.macro. In a comprehension, use range().",
        )


def _names(names: Sequence[str], count: int) -> Sequence[str]:
    if count > 1 and len(names) == 1:
        return [f"{names[0]}{dim}" for dim in range(count)]
    if names and len(names) != count:
        refuse(f"the loop has {count} extents, but {len(names)} indices: {', '.join(names)}")
    return names or [f"i{dim}" for dim in range(count)]


def _index(tracer: Tracer, name: str, extent: Index) -> ex.Var:
    var = ex.variable(name, type_of(extent))
    if isinstance(extent, int) and extent > 1:
        tracer.learn(Facts.count, var, extent)
    return var


@contextmanager
def counted(
    name: str, extent: Index, finish: Finish | None = None, **fields: Any
) -> Iterator[Value]:
    """A loop from 0 to `extent`, with these fields of `ir.For` and those that `finish` sets."""
    tracer = on_device("a loop")
    if isinstance(extent, Value) and extent.type[0] == "u":
        extent = saturated(extent, extent.type[1:])
    count, var = expression(extent), _index(tracer, name, extent)
    frame = tracer.open("loop")
    frame.is_pipelined = finish is not None
    frame.counter = (var, extent) if isinstance(extent, int) else None
    yield Value(var, frame)
    loop = ir.For(var, count, tracer.close(frame), span=frame.span, **fields)
    is_short = isinstance(extent, int) and extent <= MOST_UNROLLED
    if is_short and var in tracer.register_indices and not (finish or fields):
        loop = replace(loop, kind="unroll")
    tracer.emit(finish(loop) if finish else loop)


@contextmanager
def nested(extents: Sequence[Index], names: Sequence[str], **fields: Any) -> Iterator[list[Value]]:
    """A `counted` loop for each extent, the first outermost."""
    with ExitStack() as stack:
        pairs = zip(_names(names, len(extents)), extents, strict=True)
        yield [stack.enter_context(counted(name, extent, **fields)) for name, extent in pairs]


def _ranged(start: Any, stop: Any, step: Any, **fields: Any) -> DeviceLoop:
    start, stop = (0, start) if stop is None else (start, stop)
    first, last = integer(start, "a loop's start"), integer(stop, "a loop's stop")
    stride = 1 if step is None else integer(step, "a loop's step")
    if isinstance(stride, int) and stride == 0:
        refuse("a loop's step is zero")

    @contextmanager
    def trace(names: Sequence[str]) -> Iterator[list[Value]]:
        (name,) = _names(names, 1)
        extent, index_at = trips_of(first, last, stride)
        plain = isinstance(first, int) and isinstance(stride, int) and (first, stride) == (0, 1)
        with counted(name if plain else f"{name}_trip", extent, **fields) as trip:
            yield [named(name, index_at(trip))]

    return DeviceLoop(trace, (first, last, stride))


def serial(
    start: Any, stop: Any = None, step: Any = None, *, annotations: Any = None
) -> DeviceLoop:
    """A sequential loop, run by every thread."""
    return _ranged(start, stop, step)


def unroll(
    start: Any,
    stop: Any = None,
    step: Any = None,
    *,
    explicit: bool = False,
    unroll_factor: int | None = None,
    annotations: Any = None,
) -> DeviceLoop:
    """A sequential loop to be unrolled. Its index is still a run-time value."""
    return _ranged(start, stop, step, kind="unroll")


def vectorized(start: Any, stop: Any = None, *, annotations: Any = None) -> DeviceLoop:
    """A sequential loop whose accesses may become vector accesses."""
    return _ranged(start, stop, None, kind="vectorized")


def Pipelined(
    start: Any,
    stop: Any = None,
    num_stages: int = 0,
    order: Sequence[int] | None = None,
    stage: Sequence[int] | None = None,
    sync: Any = None,
    group: Any = None,
    *,
    annotations: Any = None,
    schedule: Schedule | None = None,
) -> DeviceLoop:
    """A sequential loop whose loads may run ahead, through `num_stages` versions of each tile.

    The compiler chooses who runs each operation and when, unless it is given a `schedule`, such as
    an edited one of `kernel.schedules`. TileLang gives one by `order`, `stage` and `group`.
    """
    stages = static(num_stages, "num_stages")
    return _ranged(start, stop, None, finish=pipelining(stages, schedule, order, stage, group))


def grid(*extents: Any) -> DeviceLoop:
    """Nested sequential loops."""
    sizes = [integer(extent, "a loop's extent") for extent in extents]
    return DeviceLoop(partial(nested, sizes), can_break=len(sizes) == 1)


def _continues(block: ir.Block) -> bool:
    return any(
        isinstance(s, ir.Continue) or (isinstance(s, ir.If) and _continues(s.then + s.otherwise))
        for s in block
    )


def _serialized(statement: ir.Stmt) -> ir.Block:
    """A parallel loop inside another one is run by the one thread that reaches it."""
    if not isinstance(statement, ir.Parallel):
        return (statement,)
    body = statement.body
    for var, extent in zip(statement.vars[::-1], statement.extents[::-1], strict=True):
        body = (ir.For(var, ex.as_expr(extent), body, span=statement.span),)
    return body


def _ended_with_its_fragments(loop: ir.Parallel) -> ir.Parallel:
    """TileLang deals out the elements of the fragments that a loop fills, so it skips the rest."""
    if loop.layout or not all(isinstance(stmt, ir.Store | ir.Let) for stmt in loop.body):
        return loop
    stores = [stmt for stmt in loop.body if isinstance(stmt, ir.Store)]
    if not stores or any(stmt.buffer.scope != "fragment" for stmt in stores):
        return loop

    def reach(stmt: ir.Store, var: ex.Var, extent: int) -> int:
        sizes = zip(stmt.indices, stmt.buffer.shape, strict=True)
        return min([extent, *(int(size) for index, size in sizes if ex.same(index, var))])

    axes = zip(loop.vars, loop.extents, strict=True)
    extents = tuple(max(reach(stmt, *axis) for stmt in stores) for axis in axes)
    if extents != loop.extents and is_excused(
        loop.span, f"this loop over {loop.extents} ends with its fragments, at {extents}."
    ):
        return replace(loop, extents=extents)
    return loop


@contextmanager
def _fixed_parallel(
    names: Sequence[str], extents: Sequence[int], layout: Layout | None
) -> Iterator[list[Value]]:
    tracer = on_device("T.Parallel")
    variables = [_index(tracer, name, extent) for name, extent in zip(names, extents, strict=True)]
    frame = tracer.open("parallel")
    frame.axes = list(zip(variables, extents, strict=True))
    yield [Value(var, frame) for var in variables]
    body = tracer.close(frame)
    if _continues(body):
        body = (ir.For(ex.variable("once"), ex.const(1), body, "unroll", span=frame.span),)
    loop = ir.Parallel(tuple(variables), tuple(extents), body, layout, span=frame.span)
    *before, inner = body or (None,)
    if isinstance(inner, ir.Parallel) and not layout and all(isinstance(s, ir.Let) for s in before):
        loop = replace(loop, vars=loop.vars + inner.vars, extents=loop.extents + inner.extents)
        body = (*body[:-1], *inner.body)
    if min(extents) > 0:
        tracer.emit(_ended_with_its_fragments(replace(loop, body=rewrite(body, _serialized))))
    for step in frame.afterwards:
        step()


@contextmanager
def parallel(
    extents: Sequence[Index],
    names: Sequence[str] = (),
    layout: Layout | None = None,
    likely: Mapping[int, int] | None = None,
) -> Iterator[list[Value]]:
    """Independent iterations. Run-time extents are covered in masked passes of a fixed size.

    `likely` has, for some dimensions, a size that makes one pass enough.
    """
    tracer, names = on_device("T.Parallel"), _names(names, len(extents))
    extents = [simplified(extent) for extent in extents]
    with ExitStack() as stack:
        sizes: list[int] = []
        bases: list[Index] = []
        for dim, (name, extent) in enumerate(zip(names, extents, strict=True)):
            base: Index = 0
            if isinstance(extent, Value):
                size = tracer.facts.bounds(extent.use())[1]
                if size > _LARGEST_MASKED_EXTENT:
                    inner = prod(e if isinstance(e, int) else 1 << 30 for e in extents[dim + 1 :])
                    size = ceildiv(prod(current_kernel("T.Parallel").threads), max(inner, 1))
                    size = (likely or {}).get(dim, size)
                    passes = counted(f"{name}_pass", ceildiv(extent, size))
                    base = stack.enter_context(passes) * size
                extent = size
            sizes.append(extent)
            bases.append(base)
        offsets = stack.enter_context(_fixed_parallel(names, sizes or [1], layout))
        indices = [base + offset for base, offset in zip(bases, offsets, strict=True)]
        for base, offset, extent in zip(bases, offsets, extents, strict=True):
            if isinstance(extent, Value):  # In the last pass, the index itself may overflow.
                stack.enter_context(guarded((offset < extent - base).use()))
        yield indices


@contextmanager
def laid_out(
    extents: Sequence[Index],
    names: Sequence[str],
    given: Any,
    likely: Mapping[int, int] | None = None,
) -> Iterator[list[Value]]:
    """A parallel loop with the author's layout, which may have more dimensions of extent 1."""
    sizes = getattr(given, "shape", ())
    kept = [dim for dim, size in enumerate(sizes) if not isinstance(size, int) or size != 1]
    padded = len(kept) == len(extents) < len(sizes)
    shape = [extents[kept.index(d)] if d in kept else 1 for d in range(len(sizes))] * padded
    layout = None if given is None else thread_layout(given, shape or extents, "the loop")
    fitted = layout.select(kept) if layout and padded else layout
    with parallel(extents, names, fitted, likely) as indices:
        yield indices
    body = on_device("a loop").frames[-1].body
    if given is not None and layout is None and isinstance(body[-1], ir.Parallel):
        body[-1] = replace(body[-1], unfitted=True)


def Parallel(
    *extents: Any,
    coalesced_width: int | None = None,
    loop_layout: Any = None,
    prefer_async: bool | None = None,
    annotations: Any = None,
) -> DeviceLoop:
    """Independent iterations, spread over the block's threads."""
    sizes = [integer(extent, "an extent of T.Parallel") for extent in extents]
    if not sizes:
        refuse("T.Parallel needs at least one extent")
    (loop_layout,) = annotated(annotations, "T.Parallel", parallel_loop_layout=loop_layout)
    return DeviceLoop(partial(laid_out, sizes, given=loop_layout), can_break=False)


def parallel_range(
    *extents: Any,
    coalesced_width: int | None = None,
    loop_layout: Any = None,
    prefer_async: bool | None = None,
    annotations: Any = None,
    stop: Any = None,
) -> DeviceLoop:
    """`T.Parallel`. As in TVM, two bounds for one index are its start and its stop."""
    bounds = extents if stop is None else (*extents, stop)
    options = {"loop_layout": loop_layout, "annotations": annotations}

    @contextmanager
    def trace(names: Sequence[str]) -> Iterator[list[Value]]:
        is_range = len(bounds) == 2 and len(names) == 1
        sizes = [bounds[1] - bounds[0]] if is_range else bounds
        with Parallel(*sizes, **options).trace(names) as indices:
            yield [indices[0] + bounds[0]] if is_range else indices

    return DeviceLoop(trace, can_break=False)


def Persistent(
    domain: Sequence[Any],
    wave_size: Any,
    index: Any,
    group_size: Any = 8,
    num_stages: int = 0,
    annotations: Any = None,
) -> DeviceLoop:
    """A persistent loop: the tiles of `domain` that worker `index` of `wave_size` workers gets.

    Tiles are visited in panels of `group_size` along the last dimension, for reuse in L2.
    """
    if not domain:
        refuse("T.Persistent needs at least one extent")
    *leading, last = [integer(size, "an extent of T.Persistent") for size in domain]
    workers, worker = integer(wave_size, "wave_size"), integer(index, "the worker's index")
    width, rows = maximum(1, integer(group_size, "group_size")), prod(leading)

    @contextmanager
    def trace(names: Sequence[str]) -> Iterator[list[Value]]:
        names = _names(names, len(domain))
        waves = ceildiv(rows * last - worker, workers)
        with counted("wave", waves, stages=static(num_stages, "num_stages")) as wave:
            row, column = panel_order(named("tile", wave * workers + worker), rows, last, width)
            place = [*(index_to_coordinates(row, leading) if leading else ()), column]
            yield [named(n, convert(i, wave.type)) for n, i in zip(names, place, strict=True)]

    return DeviceLoop(trace)


def panel_order(tile: Any, rows: Any, columns: Any, width: Any) -> tuple[Any, Any]:
    """The row and column of a tile, when panels of `width` columns are walked row by row."""
    first, within = tile // (rows * width) * width, tile % (rows * width)
    if not (isinstance(columns, int) and isinstance(width, int) and columns % width == 0):
        width = maximum(minimum(columns - first, width), 1)
    return within // width, first + within % width
