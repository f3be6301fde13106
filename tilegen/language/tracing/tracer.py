"""The state of one trace: the open blocks of statements, and the kernel that they belong to."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from types import FrameType
from typing import Any, Literal, NoReturn

import numpy as np

import tilegen
from tilegen.errors import CompileError, Span
from tilegen.ir import nodes as ir
from tilegen.ir.expr import Expr, Var
from tilegen.ir.facts import Facts
from tilegen.ir.limits import check_trace
from tilegen.layout import Layout

_PACKAGE = os.path.dirname(tilegen.__file__)
_PARTS = ("language", "compiler", "layout", "compat")
_OURS = tuple(os.path.join(_PACKAGE, part, "") for part in _PARTS)
_OURS += tuple(os.path.join(_PACKAGE, file) for file in ("__init__.py", "_moved.py", "integers.py"))
_OURS += (os.path.join(np.__path__[0], ""),)
_STANDARD = os.path.join(os.path.dirname(os.__file__), "")
_WITHOUT_EFFECT = (ir.Let, ir.If, ir.For, ir.While, ir.Parallel)


@cache
def is_authors(file: str) -> bool:
    """Whether a file is the kernel author's, rather than ours, NumPy's or Python's own."""
    if file.startswith(_STANDARD):
        return "-packages" in file and not file.startswith(_OURS)
    return not file.startswith((*_OURS, "<frozen ", "<string>"))


_span = lru_cache(maxsize=4096)(Span)


def here() -> Span | None:
    """The author's line that is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_authors(frame.f_code.co_filename):
        frame = frame.f_back
    return _span(frame.f_code.co_filename, frame.f_lineno) if frame else None


def refuse(*lines: str, span: Span | None = None) -> NoReturn:
    """Raise a `CompileError` at the author's line: first what is wrong, then a remedy."""
    raise CompileError("\n".join(lines), span or here())


def forbid(*lines: str, span: Span | None = None) -> NoReturn:
    """`refuse`, for code that is valid Python but would mean something else on the device.

    The error is remembered, so the trace fails even if the author's `except` swallows it.
    """
    error = CompileError("\n".join(lines), span or here())
    if tracer := ACTIVE.get():
        tracer.forbidden = tracer.forbidden or error
    raise error


class FloatDivisionError(ZeroDivisionError):
    """What Python's floats raise, and NumPy's do not."""


def may_raise(kind: type[Exception]) -> None:
    """Note that Python could raise this here, so that a `try` that relies on it is refused."""
    if tracer := ACTIVE.get():
        tracer.risks[kind] = tracer.risks.get(kind, 0) + 1


FrameKind = Literal["kernel", "branch", "loop", "parallel"]


@dataclass(eq=False)
class Frame:
    """A block of statements being traced: a kernel's body, a loop's, or one side of a branch."""

    kind: FrameKind
    parent: Frame | None
    depth: int
    span: Span | None
    #: For the first side of a branch: its `else`, once that has begun.
    otherwise: Frame | None = None
    is_open: bool = True
    body: list[ir.Stmt] = field(default_factory=list)
    #: Statements found to be needed later, by the position in `body` that they go before.
    inserted: dict[int, list[ir.Stmt]] = field(default_factory=dict)
    #: The variables and extents of a parallel loop.
    axes: list[tuple[Var, int]] = field(default_factory=list)
    #: For a sequential loop of a constant length: its variable and that length.
    counter: tuple[Var, int] | None = None
    #: For a parallel loop: what to trace once it has been emitted.
    afterwards: list[Callable[[], None]] = field(default_factory=list)
    #: For a loop: how many `break` and `continue` it has so far, and the line of the latest.
    jump: tuple[int, Span | None] = (0, None)
    #: For a loop: `T.loop_break` leaves it.
    is_left: bool = False
    #: It is the body of a `T.Pipelined`.
    is_pipelined: bool = False
    on_close: Callable[[Frame], None] | None = None

    def is_inside(self, other: Frame) -> bool:
        frame = self
        while frame.depth > other.depth and frame.parent:
            frame = frame.parent
        return frame is other

    def innermost_open(self) -> Frame | None:
        frame: Frame | None = self
        while frame and not frame.is_open:
            frame = frame.parent
        return frame

    def is_other_side(self) -> bool:
        """Whether this block is in the first side of a branch whose `else` is being traced."""
        frame = self
        while frame.parent and not frame.parent.is_open:
            frame = frame.parent
        return bool(frame.otherwise and frame.otherwise.is_open)

    def insert(self, position: int, *statements: ir.Stmt) -> None:
        self.inserted.setdefault(position, []).extend(statements)

    def block(self) -> ir.Block:
        result: list[ir.Stmt] = []
        for position, statement in enumerate(self.body):
            result += [*self.inserted.get(position, ()), statement]
            if isinstance(statement, ir.Break | ir.Continue):
                return tuple(result)
        return (*result, *self.inserted.get(len(self.body), ()))


@dataclass(eq=False)
class KernelState:
    """What the statements of a `T.Kernel` block can ask about it or add to it."""

    frame: Frame
    blocks: tuple[Var, Var, Var]
    grid: tuple[Any, ...]
    thread: Var
    threads: tuple[int, int, int]
    cluster: tuple[int, int, int]
    prelude: list[str]
    #: How many extents the author gave the grid.
    rank: int = 3
    layouts: dict[ir.Buffer, Layout] = field(default_factory=dict)
    #: Global tensors that this kernel stores in an order of the author's, and those it has used.
    reordered: dict[ir.Buffer, Any] = field(default_factory=dict)
    accessed: set[ir.Buffer] = field(default_factory=set)
    #: What loads outside these global tensors give, in place of zero.
    safe_values: dict[ir.Buffer, Any] = field(default_factory=dict)
    #: The stream of the latest `T.rng_init`.
    random: Any = None
    #: Reducers that have partial results, with the line of an update.
    unfinished: dict[Any, Span | None] = field(default_factory=dict)
    #: The hardware's barrier for each number that the author has named one by.
    barriers: dict[int, int] = field(default_factory=dict)
    panel: tuple[int, Literal["row", "column"]] | None = None
    rebalance_registers: bool = True


class Tracer:
    """Collects the statements of one function while it runs. `ACTIVE` holds the current one."""

    def __init__(self, name: str, assign_slice: Callable[[Any, Any], None]) -> None:
        self.name = name
        #: Traces `A[a:b] = x`. It is passed in because copies are built on buffers.
        self.assign_slice = assign_slice
        self.frames: list[Frame] = []
        #: Advances whenever memory may have changed: at each effect, and at the head of a loop.
        self.clock = 0
        self._statements = 0
        self.kernel: KernelState | None = None
        self.kernels: list[ir.Kernel] = []
        self.buffers: list[ir.Buffer] = []
        self.outputs: list[ir.Buffer] = []
        self.workspaces: list[ir.Buffer] = []
        #: Sizes and scalar parameters in use, with the first line that needs each.
        self.sizes: dict[Var, Span | None] = {}
        #: Assertions and assumptions made outside a kernel, which the next one starts with.
        self.pending: list[ir.Stmt] = []
        self.sources: list[str] = []
        #: The `pass_configs` and `compile_flags` that the function gives itself.
        self.options: dict[str, Any] = {}
        self._facts = Facts()
        self._unlearnt: list[Callable[[], None]] = []
        #: The names that the running statement assigns to.
        self.targets: tuple[str, ...] = ()
        #: The arguments of an eager function; see `tilegen.language.eager`.
        self.call: Any = None
        #: Answers `bool()` of a run-time value, for a caller that traces each answer in turn.
        self.decide: Callable[[Any], bool] | None = None
        #: The combiners of the enclosing `T.attr` blocks.
        self.combiners: list[Any] = []
        #: The first refusal by `forbid`.
        self.forbidden: CompileError | None = None
        #: How many statements do something themselves, and how many could raise each exception.
        self.effects = 0
        self.risks: dict[type[Exception], int] = {}
        #: Finds changes to Python objects; see `rewriting.mutation`.
        self.objects: Any = None
        #: The generators that a `for` statement runs.
        self.looped: set[FrameType | None] = set()
        #: Run-time values that were formatted into strings; see `formatting`.
        self.quoted: list[Any] = []
        #: The variables for long host expressions that `pending` defines; see `host_sizes`.
        self.abbreviations: set[Var] = set()
        #: The variables by which macros pick registers. Short loops that count them are unrolled.
        self.register_indices: set[Var] = set()
        self._pending_at_launch = 0

    def learn(self, method: Callable[..., None], *arguments: Any) -> None:
        """Queue a call such as `Facts.define`. It is slow, and many traces never ask anything."""
        self._unlearnt.append(partial(method, self._facts, *arguments))

    @property
    def facts(self) -> Facts:
        """Answers questions about integers, from the `Let`s and the loops traced so far."""
        queued, self._unlearnt = self._unlearnt, []
        for call in queued:
            call()
        return self._facts

    def begin_with(self, statement: ir.Stmt) -> None:
        """Put a statement before those of the running launch and of all later ones."""
        self._statements += 1
        check_trace(self._statements, 0, statement.span)
        self.pending.append(statement)
        if self.frames:
            self.frames[0].insert(self._pending_at_launch, statement)

    def target_name(self, default: str, position: int = 0) -> str:
        return self.targets[position] if position < len(self.targets) else default

    def open(self, kind: FrameKind) -> Frame:
        self.clock += kind != "branch"
        parent = self.frames[-1] if self.frames else None
        if parent is None:
            self._pending_at_launch = len(self.pending)
        self.frames.append(Frame(kind, parent, len(self.frames), here()))
        check_trace(self._statements, len(self.frames), self.frames[-1].span)
        return self.frames[-1]

    def close(self, frame: Frame) -> ir.Block:
        if self.frames.pop() is not frame:
            forbid(
                f"the block of {frame.span} ends before a run-time block inside it has",
                "Catch exceptions inside such a block, and run a generator to its end.",
            )
        frame.is_open = False
        if frame.on_close:
            frame.on_close(frame)
        return frame.block()

    def emit(self, statement: ir.Stmt) -> None:
        if statement.span is None:
            statement = replace(statement, span=here())
        self._statements += 1
        check_trace(self._statements, len(self.frames), statement.span)
        self.frames[-1].body.append(statement)
        self.clock += not isinstance(statement, ir.Let)
        self.effects += not isinstance(statement, _WITHOUT_EFFECT)

    def parallel_frames(self) -> list[Frame]:
        return [frame for frame in self.frames if frame.kind == "parallel"]

    def declare(self, buffer: ir.Buffer) -> ir.Buffer:
        self.buffers.append(buffer)
        return buffer


ACTIVE: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


def tracing(what: str) -> Tracer:
    """The active tracer. `what` names the caller for the error if there is none, as "T.copy"."""
    return ACTIVE.get() or refuse(
        f"{what} is used outside a kernel function",
        "Use it in a function decorated with @T.prim_func or @tilegen.jit.",
    )


def on_device(what: str) -> Tracer:
    """The tracer, for an operation that must be inside `T.Kernel`."""
    tracer = tracing(what)
    if not tracer.frames:
        refuse(f"{what} is used outside a launch", "Move it into a `with T.Kernel(...)` block.")
    return tracer


def current_kernel(what: str) -> KernelState:
    kernel = on_device(what).kernel
    assert kernel is not None
    return kernel


def cooperative(what: str) -> Tracer:
    """The tracer, for an operation that the threads of a block carry out together."""
    tracer = on_device(what)
    if loops := tracer.parallel_frames():
        refuse(
            f"{what} is inside the T.Parallel loop of {loops[0].span}",
            "All threads take part in it, but each iteration of that loop belongs to one thread.",
            "Move it out of the loop, or make the loop T.serial.",
        )
    return tracer


@contextmanager
def guarded(condition: Expr) -> Iterator[None]:
    """Statements traced inside run only if `condition` holds."""
    tracer = on_device("a run-time condition")
    frame = tracer.open("branch")
    yield
    tracer.emit(ir.If(condition, tracer.close(frame), span=frame.span))
