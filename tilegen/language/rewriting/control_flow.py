"""Python's control flow: done while tracing on Python values, and emitted for run-time ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import starmap
from types import GeneratorType
from typing import Any, TypeGuard

from tvm import tirx

from tilegen.ir import expr as ex
from tilegen.ir import nodes as ir
from tilegen.ir.walk import contains
from tilegen.language.constructs.early_exit import Return
from tilegen.language.constructs.loops import DeviceLoop
from tilegen.language.tracing.indices import one_or_tuple
from tilegen.language.tracing.tracer import ACTIVE, Frame, Tracer, forbid, here, refuse
from tilegen.language.tracing.values import (
    Value,
    common_type,
    convert,
    expression,
    is_scalar,
    number,
    scalar,
    select,
    type_of,
)
from tilegen.language.tracing.vectors import Vector, lanes_of, spread

#: A `while` loop on Python values that runs longer than this is taken to be endless.
_MOST_UNROLLED_TRIPS = 100_000


def is_runtime(value: object) -> TypeGuard[Value]:
    return isinstance(value, Value) and number(value) is None


def _device_for(condition: Value) -> Tracer:
    tracer = ACTIVE.get()
    if tracer is None or not tracer.frames:
        refuse(
            f"the condition {condition} is tested outside T.Kernel, but is not known yet",
            "Test it inside the kernel. A T.const is known once a tensor of that size is declared.",
        )
    return tracer


class Branch:
    """An `if` statement with all its `elif`s."""

    def __init__(self) -> None:
        #: Python has chosen a case, so the later ones are skipped.
        self.settled = False
        #: The run-time cases so far, each within the `else` of the one before.
        self.cases: list[tuple[ex.Expr, Frame]] = []

    def case(self, test: Callable[[], Any]) -> bool:
        if not self.otherwise():
            return False
        condition = test()
        if not is_runtime(condition):
            self.settled = bool(condition)
            return self.settled
        self.tracer = _device_for(condition)
        self.cases.append((expression(condition, "bool"), self.tracer.open("branch")))
        return True

    def otherwise(self) -> bool:
        if self.cases and (frame := self.cases[-1][1]).is_open:
            self.tracer.close(frame)
            frame.otherwise = self.tracer.open("branch")
        return not self.settled

    def end(self) -> None:
        self.otherwise()
        for condition, frame in reversed(self.cases):
            assert frame.otherwise is not None
            otherwise = self.tracer.close(frame.otherwise)
            self.tracer.emit(ir.If(condition, frame.block(), otherwise, span=frame.span))


class Loop:
    """A `for` statement. A run-time loop makes one trip while tracing."""

    def __init__(self, iterable: Any, names: tuple[str, ...] = ()) -> None:
        self.iterable, self.names = iterable, names
        self.tracer = ACTIVE.get()
        self.frames = self.tracer.frames if self.tracer else []
        #: How many blocks are open in the loop's body.
        self.depth = len(self.frames)
        self.is_runtime = False
        self.stack = ExitStack()

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self.iterable, DeviceLoop):
            items: Iterator[Any] = iter(self.iterable)
            if self.tracer and isinstance(items, GeneratorType):
                self.tracer.looped.add(items.gi_frame)
            return items
        if not self.frames:
            return self.iterable.unrolled()
        indices = self.stack.enter_context(self.iterable.trace(self.names))
        self.is_runtime, self.depth = True, len(self.frames)
        return iter([one_or_tuple(indices)])

    def jump(self, is_break: bool) -> bool:
        """Trace `break` or `continue`, and say whether Python should carry it out too."""
        unconditional = len(self.frames) == self.depth
        if self.is_runtime and self.tracer:
            if is_break and not getattr(self.iterable, "can_break", True):
                refuse(
                    "`break` cannot leave T.Parallel, or a T.grid of several extents",
                    "Put the rest of the body under `if`, or nest T.serial loops.",
                )
            self.tracer.emit(ir.Break() if is_break else ir.Continue())
            body = self.frames[self.depth - 1]
            body.jump = body.jump[0] + 1, here()
        elif not unconditional:
            forbid(
                "a loop that is unrolled while tracing is left under a run-time condition",
                "Loop over range(...), or put the rest of the body under `else`.",
            )
        return unconditional

    def otherwise(self) -> None:
        if self.is_runtime:
            forbid("a run-time loop cannot have `else`", "Keep a flag in a T.alloc_var.")

    def end(self) -> None:
        self.stack.close()


class WhileLoop(Loop):
    """A `while` statement, which is unrolled for as long as its condition is a Python value."""

    def __init__(self, test: Callable[[], Any], endless: bool) -> None:
        super().__init__(None)
        self.test, self.endless, self.breaks = test, endless, False

    def __iter__(self) -> Iterator[None]:
        for _ in range(_MOST_UNROLLED_TRIPS):
            frame = self.tracer.open("loop") if self.tracer and self.frames else None
            condition = self.test()
            if is_runtime(condition) or (frame and self.endless):
                tracer = _device_for(condition)
                assert frame is not None
                self._begin(tracer, frame, condition)
                yield None
                return
            if self.tracer and frame:
                # It was no run-time loop after all.
                frame.on_close = None
                for statement in self.tracer.close(frame):
                    self.tracer.emit(statement)
            if not condition:
                return
            yield None
        refuse("this loop's condition stays true while tracing", "Test a T.alloc_var instead.")

    def _begin(self, tracer: Tracer, frame: Frame, condition: Any) -> None:
        test = expression(condition, "bool")
        if frame.block():
            tracer.emit(ir.If(expression(negate(condition)), (ir.Break(span=frame.span),)))
            test = ex.TRUE
        self.is_runtime, self.depth = True, len(self.frames)

        def finish() -> None:
            body = tracer.close(frame)
            if self.endless and not (self.breaks or frame.is_left or contains(body, Return)):
                refuse("this loop never ends", "Give it a condition or a `break`.")
            tracer.emit(ir.While(test, body, span=frame.span))

        self.stack.callback(finish)

    def jump(self, is_break: bool) -> bool:
        self.breaks |= is_break
        return super().jump(is_break)


def choose(condition: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    """`first() if condition else second()`."""
    if not is_runtime(condition):
        return first() if condition else second()
    tracer = ACTIVE.get()
    if tracer is None or not tracer.frames:
        return select(condition, first(), second())
    test = expression(condition, "bool")
    sides = [_operand(tracer, first), _operand(tracer, second)]
    count = max(len(lanes) for lanes, _ in sides)
    a, b = (spread(lanes, count).lanes if count > 1 else lanes for lanes, _ in sides)
    if not any(block for _, block in sides):
        chosen = [select(condition, x, y) for x, y in zip(a, b, strict=True)]
        return Vector(chosen) if count > 1 else chosen[0]
    # A side has statements of its own, so the choice becomes a branch that sets a variable.
    dtype = common_type(a[0], b[0], adapt=True)
    for value in (*a, *b):
        if isinstance(value, Value):
            # Its loads stay in its own side, where nothing has happened since they were written.
            value.made = None
    result = tracer.declare(ir.Buffer("chosen", (count,), dtype, "local", here()))

    def store(lane: int, value: Any) -> ir.Stmt:
        return ir.Store(result, (ex.const(lane),), expression(value, dtype), span=here())

    pairs = zip((a, b), sides, strict=True)
    blocks = [(*block, *starmap(store, enumerate(lanes))) for lanes, (_, block) in pairs]
    tracer.emit(ir.If(test, *blocks))
    chosen = [Value(result.load([lane]), reads=True) for lane in range(count)]
    return Vector(chosen) if count > 1 else chosen[0]


def _operand(tracer: Tracer, side: Callable[[], Any]) -> tuple[list[Any], ir.Block]:
    """The lanes of a value that only one side of a choice computes, and the statements for it."""
    frame = tracer.open("branch")
    value = side()
    if not (is_scalar(value) or isinstance(value, Vector)):
        refuse(
            f"a run-time condition chooses {value!r}, which is not a number",
            "Use an `if` statement, with the work that needs it inside.",
        )
    lanes = [scalar(lane) for lane in lanes_of(value)]
    exprs = [lane.use() if isinstance(lane, Value) else None for lane in lanes]
    block = tracer.close(frame)

    def outside(lane: Any, expr: ex.Expr) -> Any:
        if not isinstance(lane, Value) or lane.frame is None:
            return lane
        if block:
            return lane.standing_as(expr, tracer.frames[-1])
        return lane.standing_as(expr, lane.frame, reads=lane.made is not None)

    return list(map(outside, lanes, exprs)), block


def both(left: Any, right: Callable[[], Any]) -> Any:
    if not is_runtime(left):
        return left and right()
    return _logical(choose(left, right, lambda: False if left.type == "bool" else left))


def either(left: Any, right: Callable[[], Any]) -> Any:
    if not is_runtime(left):
        return left or right()
    return _logical(choose(left, lambda: True if left.type == "bool" else left, right))


def _logical(value: Value) -> Value:
    """A choice between truth values as `And` or `Or`, which analyses understand."""
    choice = value.expr
    if type_of(value) == "bool" and isinstance(choice, tirx.Select):
        if ex.constant(choice.false_value) == 0:
            value.expr = ex.conjunction([choice.condition, choice.true_value])
        elif ex.constant(choice.true_value) == 1:
            value.expr = tirx.Or(choice.condition, choice.false_value)
    return value


def negate(value: Any) -> Any:
    return ~convert(value, "bool") if is_runtime(value) else not value
