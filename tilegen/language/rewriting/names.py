"""The calls that rewritten code makes. Each running call of a rewritten function has a `Names`.

A run-time branch or loop is traced once, whatever the device will do. So a name assigned inside one
has no single value afterwards, nor on the loop's next trip:

    x = 0
    if A[i] > 0:
        x = 1
    B[i] = x    # Refused: tracing would store 1 in every thread.

`Names` remembers in which block each name was bound, and refuses exactly such reads.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np

from tilegen.errors import Span
from tilegen.language.constructs.buffers import Buffer, Variable, VectorVariable
from tilegen.language.constructs.loops import serial
from tilegen.language.inspection.name_uses import Path
from tilegen.language.rewriting import builtin_calls, control_flow
from tilegen.language.rewriting.control_flow import Branch, Loop, WhileLoop, is_runtime
from tilegen.language.rewriting.exceptions import Exit, Managed
from tilegen.language.rewriting.mutation import GIVEN, Mutations, is_inert
from tilegen.language.tiles.debugging import device_assert
from tilegen.language.tracing import scalars
from tilegen.language.tracing.habits import is_excused
from tilegen.language.tracing.tracer import ACTIVE, Frame, forbid, here, may_raise
from tilegen.language.tracing.values import DType, Value, is_scalar, named, number
from tilegen.language.tracing.vectors import Ramp, Vector

_CONTAINERS = (list, dict, set, np.ndarray)
_REMEDY = "Make it a variable first, `{0} = T.alloc_var(dtype, init=...)`, or use a new name."


@dataclass(eq=False)
class _Binding:
    value: Any
    #: The innermost run-time block when the name was bound.
    frame: Frame | None
    span: Span | None
    #: The binding that stands if that block is not run.
    previous: _Binding | None
    #: The loops that were open at the latest read.
    read_in: tuple[Frame, ...] = ()


@dataclass(frozen=True)
class Reference:
    """An argument that a macro takes by reference."""

    variable: Variable


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Value) and isinstance(b, Value):
        return a.type == b.type and number(a) is not None and repr(a) == repr(b)
    if isinstance(a, tuple | list) and type(a) is type(b):
        return len(a) == len(b) and all(map(_same, a, b))
    return a is b or (
        isinstance(a, int | float | str) and type(a) is type(b) and repr(a) == repr(b)
    )


def _is_within(frame: Frame, outer: Frame | None) -> bool:
    """Whether `frame` is a run-time branch or loop that began after the open block `outer`."""
    return frame.kind != "kernel" and (outer is None or frame.depth > outer.depth)


def _has_ended(binding: _Binding | None) -> TypeGuard[_Binding]:
    return bool(binding and binding.frame and not binding.frame.is_open)


def _condense(latest: _Binding | None) -> None:
    """Shorten a name's history, since it may be bound in thousands of blocks that have ended.

    A later read asks only whether those bindings agree, so two that differ are enough to keep.
    """
    if not _has_ended(latest) or latest.frame is None or latest.frame.is_other_side():
        return
    home = latest.frame.innermost_open()

    def is_peer(other: _Binding | None) -> TypeGuard[_Binding]:
        frame = other.frame if _has_ended(other) else None
        return bool(frame and frame.innermost_open() is home and not frame.is_other_side())

    while is_peer(latest.previous) and _same(latest.previous.value, latest.value):
        latest.previous = latest.previous.previous
    if is_peer(other := latest.previous):
        while is_peer(other.previous):
            other.previous = other.previous.previous


class Names:
    def __init__(self) -> None:
        self.tracer = ACTIVE.get()
        self.frames: list[Frame] = self.tracer.frames if self.tracer else []
        self.entered = self.frames[-1] if self.frames else None
        self.bindings: dict[str, _Binding] = {}

    def _visible(self, name: str) -> _Binding | None:
        """The binding of `name`, but for those in the other side of a branch that is open."""
        binding = self.bindings.get(name)
        while binding and binding.frame and binding.frame.is_other_side():
            binding = binding.previous
        return binding

    def read(self, name: str, path: Path = ()) -> Any:
        """The value of `name`, of which the code goes on to use these attributes."""
        binding = self._visible(name)
        if binding is None:
            if name in self.bindings:
                forbid(f"`{name}` is assigned only in the other side of this run-time branch")
            raise NameError(f"`{name}` is read before it is assigned")
        if binding.frame and not binding.frame.is_open:
            self._check_ended(name, binding)
        # If its block does not run, the read is of the bindings before it.
        read: _Binding | None = binding
        while read:
            read.read_in = tuple(self.frames)
            read = read.previous if _has_ended(read) else None
        if path != GIVEN:
            call = self.tracer and self.tracer.call
            if call and name not in call.declared:
                call.used.add(name)
            self._mention(name, binding.value, path, binding.frame)
        return self.current(binding.value)

    @staticmethod
    def current(value: Any) -> Any:
        return value.current() if isinstance(value, Variable) else value

    def check_name(self, name: str) -> None:
        if name in self.bindings:
            self.read(name)

    def outer(self, name: str, value: Any, path: Path) -> Any:
        """A read of a global, or of a variable of an enclosing function that is not rewritten."""
        if path != GIVEN:
            self._mention(name, value, path, None)
        return value

    def item(self, name: str, value: Any) -> Any:
        """A read of `name[...]`. The item counts as being as old as its container."""
        if not is_inert(value) and (binding := self._visible(name)):
            self._mention(name, value, (), binding.frame)
        return value

    def _mention(self, name: str, value: Any, path: Path, born: Frame | None) -> None:
        if not is_inert(value) and (tracer := ACTIVE.get()):
            tracer.objects = tracer.objects or Mutations(tracer)
            own = born.innermost_open() if born and tracer is self.tracer else None
            tracer.objects.mention(name, value, path, own)

    def _check_ended(self, name: str, binding: _Binding) -> None:
        """A name outlives its block if it holds the same thing whether or not the block ran."""
        assert binding.frame is not None
        value, other = binding.value, binding.previous
        while other and _same(other.value, value) and other.frame and not other.frame.is_open:
            other = other.previous
        agreed = other is None or _same(other.value, value) or binding.frame.kind == "kernel"
        expired = is_runtime(value) and value.frame and not value.frame.is_open
        if not agreed or (expired and not isinstance(value, Variable)):
            forbid(
                f"`{name}` is assigned in a run-time block, and read after it at {here()}",
                f"The block of {binding.frame.span} is traced once, but the device decides "
                "whether and how often it runs.",
                _REMEDY.format(name),
                span=binding.span,
            )

    def evaluate(self, name: str, value: Any) -> Any:
        if isinstance(value, Reference):
            return value.variable
        if isinstance(value, Variable | VectorVariable) and name in value.unclaimed:
            value.unclaimed = ()
            return value
        if isinstance(value, Vector) and not isinstance(value, Ramp):
            return Vector(named(name, lane) for lane in value)
        return named(name, value) if isinstance(value, Value) else value

    def bind_outer(self, name: str, value: Any) -> Any:
        if self.frames and self.frames[-1].kind != "kernel":
            forbid(
                f"`{name}` is not the kernel's own, and is assigned in the run-time block of "
                f"{self.frames[-1].span}",
                "It would change once, while tracing, whatever the device does.",
                _REMEDY.format(name),
            )
        return self.evaluate(name, value)

    def bind(self, name: str, value: Any) -> Any:
        old = self._visible(name)
        is_number = is_scalar(value) or isinstance(value, Vector)
        if old and isinstance(old.value, Variable | VectorVariable) and is_number:
            is_new = isinstance(value, Variable | VectorVariable) and name in value.unclaimed
            if not is_new and (old.frame is None or old.frame.is_open):
                old.value.assign(value)
                return old.value
        return self.rebind(name, value)

    def rebind(self, name: str, value: Any) -> Any:
        """Bind afresh, even if the name held a variable."""
        value = self.evaluate(name, value)
        frame, old = self.frames[-1] if self.frames else None, self.bindings.get(name)
        _condense(old)
        earlier = old
        while earlier:
            self._check_carried(name, earlier, value)
            earlier = earlier.previous
        # What was bound in this block, or in blocks inside it, is replaced on every path.
        while old and (frame is None or (old.frame and old.frame.is_inside(frame))):
            old = old.previous
        if frame and frame.kind == "kernel":
            old = None
        self.bindings[name] = _Binding(value, frame, here(), old)
        return value

    def _check_carried(self, name: str, old: _Binding, value: Any) -> None:
        for frame in old.read_in:
            repeats = frame.is_open and frame.kind in ("loop", "parallel")
            if repeats and not (old.frame and old.frame.is_inside(frame)):
                # A scalar in a buffer's place can only be meant as another variable of that name.
                if _same(old.value, value) or (isinstance(old.value, Buffer) and is_scalar(value)):
                    return
                if is_runtime(old.value) and is_excused(
                    here(),
                    f"this makes a new `{name}`, which the next trip of the loop of {frame.span} "
                    "does not see. To carry a value, use T.alloc_var.",
                ):
                    return
                forbid(
                    f"`{name}` is read and then assigned in the run-time loop of {frame.span}",
                    "The loop is traced once, so its next trip would not see the new value.",
                    _REMEDY.format(name),
                )

    def changing(self, name: str, value: Any, attribute: bool) -> Any:
        """Refuse to change, under run-time control, a Python object that was there before."""
        binding = self._visible(name)
        if binding and self.frames and (attribute or isinstance(value, _CONTAINERS)):
            frame = self.frames[-1]
            if frame.kind != "kernel" and not (binding.frame and binding.frame.is_inside(frame)):
                forbid(
                    f"the Python object `{name}` is changed in the run-time block of {frame.span}",
                    "It would change once, while tracing, whatever the device does.",
                    "Keep the values in a T.alloc_local, or loop over a list, which unrolls.",
                )
        return value

    def naming(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """Tell the tracer the assignment's targets, so `a = T.alloc_shared(...)` is called a."""
        if self.tracer is None:
            return ()
        outer, self.tracer.targets = self.tracer.targets, names
        return outer

    def named(self, outer: tuple[str, ...], value: Any) -> Any:
        self.naming(outer)
        return value

    def declare(self, name: str, annotation: Any) -> Any:
        """`name: annotation`, which in an eager function declares a parameter."""
        binding = self._visible(name)
        value = binding and binding.value
        if binding and self.tracer and self.tracer.call:
            binding.value = self.tracer.call.declare(name, annotation, value)
            return binding.value
        return value

    @staticmethod
    def typed(annotation: Callable[[], Any], value: Any) -> Any:
        """`name: annotation = value`, which converts if the annotation is a dtype."""
        if not is_scalar(value) or isinstance(value, Variable):
            return value
        try:
            dtype = annotation()
        except NameError:
            # Python would not have evaluated it.
            return value
        return dtype(value) if isinstance(dtype, DType) else value

    def _controlling(self) -> Frame | None:
        return next((frame for frame in self.frames if _is_within(frame, self.entered)), None)

    def returning(self, value: Any) -> Any:
        if frame := self._controlling():
            forbid(
                f"`return` is inside the run-time block of {frame.span}",
                "Put the rest of the function under `else`, or keep the result in a T.alloc_var.",
            )
        return value

    def yielding(self, value: Any) -> Any:
        """Under run-time control, only a generator run by `for` or `with` may yield."""
        if self.tracer and (frame := self._controlling()):
            generator = sys._getframe(1)
            caller = generator.f_back
            is_managed = caller and caller.f_globals.get("__name__") == "contextlib"
            if generator not in self.tracer.looped and not is_managed:
                forbid(
                    f"`yield` is inside the run-time block of {frame.span}",
                    "It would yield once, while tracing. Take the values in a `for` statement.",
                )
        return value

    def raising(self) -> None:
        """Refuse `raise` in a run-time branch: both sides are traced, so it would always fire."""
        if self.frames and self.frames[-1].kind == "branch" and self._controlling():
            forbid("`raise` is reached while tracing a run-time branch", "Use T.device_assert.")

    def check(self, condition: Any, message: str) -> Any:
        if not is_runtime(condition):
            return condition
        device_assert(condition, message)
        may_raise(AssertionError)
        return True

    @staticmethod
    def counter(function: Any) -> Any:
        """What a `for` calls in place of `range`."""
        return serial if function is range else function

    callee = staticmethod(builtin_calls.callee)

    @staticmethod
    def if_then_else(function: Any, test: Any, a: Callable[[], Any], b: Callable[[], Any]) -> Any:
        if function is scalars.if_then_else and is_runtime(test):
            return control_flow.choose(test, a, b)
        return function(test, a(), b())

    branch, loop, repeat = Branch, Loop, WhileLoop
    both, either = staticmethod(control_flow.both), staticmethod(control_flow.either)
    negate, choose = staticmethod(control_flow.negate), staticmethod(control_flow.choose)
    compare, matched = staticmethod(builtin_calls.compare), staticmethod(builtin_calls.matched)
    trying, managed = Exit, Managed
