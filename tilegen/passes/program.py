"""`TileProgram`, the value that every pass takes and returns, and the `Draft` of the next one.

A pass never changes its argument. One that only rewrites statements returns
`program.with_body(new)`. One that also learns something records that in a draft:

    draft = Draft.of(program)
    tile = draft.like(old, scope="shared")
    draft.note(SLOW, f"{old.name} is kept in shared memory", old.span)
    return draft.finish(new)
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from tilegen.errors import Span
from tilegen.hardware.targets import WARP_THREADS, Target, Threads
from tilegen.ir.effects import writes
from tilegen.ir.expr import Expr, Var
from tilegen.ir.facts import Facts
from tilegen.ir.nodes import Block, Buffer, Kernel, Size, Stmt
from tilegen.layout.core import Layout
from tilegen.passes.options import Options
from tilegen.passes.plans import (
    Arena,
    GridPlan,
    Holdup,
    Home,
    Loader,
    Placed,
    PlannedLoad,
    SharedSum,
)
from tilegen.schedule import Schedule

#: The topic of notes about whatever is slower than the author would expect.
SLOW = "slow path"
#: What a pass may find that it cannot do for a load, a loop or a kernel.
Technique: TypeAlias = Literal[
    "pipelining", "producer", "issuer", "rotation", "cluster", "persistence", "stream-K"
]


class Note(NamedTuple):
    """A decision, for `explain()`."""

    topic: str
    text: str
    span: Span | None


@dataclass(frozen=True, eq=False)
class TileProgram:
    """One launch on its way through the passes, with all that they have learned of it so far."""

    #: The launch as it was traced, and as it stands now.
    source: Kernel
    kernel: Kernel
    target: Target
    options: Options
    #: What is known of the integers: their ranges and divisors.
    facts: Facts
    #: The sizes and scalar parameters, which the host knows.
    symbols: Sequence[Var] = ()
    #: Whether a fast path may add to `conditions`.
    speculative: bool = True
    #: Whether a general variant is compiled anyway, so that one more condition costs nothing.
    has_other_variant: bool = False

    # What a draft can add to

    #: Of shared tiles, of tensor memory, and of each placement of a fragment.
    layouts: Mapping[Buffer, Layout] = field(default_factory=dict)
    #: For each buffer that holds a later value or another placement of a tile, the author's tile.
    origins: Mapping[Buffer, Buffer] = field(default_factory=dict)
    #: For each buffer that is a placement of a fragment, which one it is.
    placements: Mapping[Buffer, Placed] = field(default_factory=dict)
    #: For each tile that a schedule gives one address with others, the first of those.
    aliases: Mapping[Buffer, Buffer] = field(default_factory=dict)
    #: The buffers that the passes added. A load names its buffer, but does not keep it alive.
    buffers: Sequence[Buffer] = field(default_factory=list)
    #: The global ones among them, and whether each starts as zeros.
    workspaces: Sequence[tuple[Buffer, bool]] = field(default_factory=list)
    #: The global buffers that the kernel writes.
    written: Set[Buffer] = field(default_factory=set)
    #: What the code assumes of sizes and strides. If they fail, another variant must run.
    conditions: Sequence[Expr] = field(default_factory=list)
    #: What must hold of them for the launch to run at all, and why.
    requirements: Sequence[tuple[Expr, str]] = field(default_factory=list)
    #: The options that cost registers, and whose rewrites were applied.
    applied: Set[str] = field(default_factory=set)
    #: In order, and each once.
    notes: Mapping[Note, None] = field(default_factory=dict)
    #: Why a technique was not applied at a line; empty if the author ruled it out. The advice
    #: gives this as the cause, where the schedule turns out to lose by it.
    obstacles: Mapping[tuple[Technique, Span | None], str] = field(default_factory=dict)
    #: By the line of each scheduled loop whose MMAs wait for other work.
    holdups: Mapping[Span | None, Holdup] = field(default_factory=dict)

    # What one pass decides

    homes: Mapping[Buffer, Home] = field(default_factory=dict)
    loads: Sequence[PlannedLoad] = ()
    #: None if the load role, should there be one, is a single thread.
    loader: Loader | None = None
    #: One for each pipelined loop, in program order.
    schedules: Sequence[Schedule] = ()
    grid: GridPlan | None = None
    #: If the kernel is persistent, the number of blocks or clusters that were launched.
    workers: Var | None = None
    #: Integers that the host works out for each launch, from the symbols and `MULTIPROCESSORS`.
    #: If `workers` is none of them, there is one for each tile, or as many as are resident.
    host_values: Mapping[Var, Expr] = field(default_factory=dict)
    shared_sum: SharedSum | None = None
    arena: Arena | None = None

    @staticmethod
    def traced(
        kernel: Kernel, target: Target, options: Options, facts: Facts, **variant: Any
    ) -> TileProgram:
        """The input of the first pass. `facts` has what this variant assumes of the symbols."""
        draft = Draft.of(TileProgram(kernel, kernel, target, options, facts, **variant))
        draft.layouts.update(kernel.layouts)
        draft.written.update(buffer for buffer in writes(*kernel.body) if buffer.scope == "global")
        draft.facts.count(kernel.thread, draft.block.count)
        for var, extent in zip(kernel.blocks, kernel.grid, strict=True):
            draft.facts.count(var, extent, strictly=True)
        return draft.finish(kernel.body)

    @property
    def body(self) -> Block:
        return self.kernel.body

    @property
    def block(self) -> Threads:
        """The author's threads, in whole warps."""
        return Threads(0, -(-self.kernel.threads // WARP_THREADS) * WARP_THREADS)

    def origin(self, buffer: Buffer) -> Buffer:
        return self.origins.get(buffer, buffer)

    def with_body(self, body: Iterable[Stmt]) -> TileProgram:
        return replace(self, kernel=replace(self.kernel, body=tuple(body)))


class Draft(TileProgram):
    """A pass's own copy of a program, in which it records what it learns."""

    facts: Facts
    layouts: dict[Buffer, Layout]
    origins: dict[Buffer, Buffer]
    placements: dict[Buffer, Placed]
    aliases: dict[Buffer, Buffer]
    buffers: list[Buffer]
    workspaces: list[tuple[Buffer, bool]]
    written: set[Buffer]
    conditions: list[Expr]
    requirements: list[tuple[Expr, str]]
    applied: set[str]
    notes: dict[Note, None]
    obstacles: dict[tuple[Technique, Span | None], str]
    holdups: dict[Span | None, Holdup]

    @staticmethod
    def of(program: TileProgram) -> Draft:
        own = {name: copy(getattr(program, name)) for name in Draft.__annotations__}
        return Draft(**vars(program) | own)

    def finish(self, body: Iterable[Stmt], **decided: Any) -> TileProgram:
        """The pass's result. `decided` sets further fields, such as a plan or a new `kernel`."""
        return TileProgram(**vars(self) | decided).with_body(body)

    def note(self, topic: str, text: str, span: Span | None) -> None:
        self.notes[Note(topic, text, span)] = None

    def decline(self, technique: Technique, why: str, span: Span | None) -> None:
        self.obstacles.setdefault((technique, span), why)

    def keep(self, buffer: Buffer) -> Buffer:
        self.buffers.append(buffer)
        return buffer

    def like(self, buffer: Buffer, **changes: Any) -> Buffer:
        """A new buffer that differs from an old one in `changes`."""
        plain: dict[str, Any] = {"strides": None, "base": None, "address": None, "arrivals": ()}
        plain |= {"patches": None, "eviction": None, "packed": False}
        new = self.keep(replace(buffer, **plain | changes))
        if new.name == buffer.name:
            self.origins[new] = self.origin(buffer)
        return new

    def workspace(self, name: str, shape: tuple[Size, ...], dtype: str, *, zeroed: bool) -> Buffer:
        """A new tensor, which the runtime allocates for each call."""
        buffer = self.keep(Buffer(name, shape, dtype, "global"))
        self.workspaces.append((buffer, zeroed))
        self.written.add(buffer)
        return buffer


Pass: TypeAlias = Callable[[TileProgram], TileProgram]


def name_of(step: Pass) -> str:
    """Its folder and its function, such as `memory.insert_barriers`."""
    return ".".join([*step.__module__.split(".")[-2:-1], step.__name__])
