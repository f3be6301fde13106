"""What the passes share while they compile one launch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tilegen.errors import Span
from tilegen.hardware.targets import WARP_THREADS, Target, Threads
from tilegen.ir.expr import Expr, Var
from tilegen.ir.facts import Facts
from tilegen.ir.nodes import Block, Buffer, For, Kernel, Stmt, While
from tilegen.ir.walk import blocks
from tilegen.layout.core import Layout
from tilegen.passes.nodes import Team
from tilegen.passes.options import Options

#: The topic of notes about whatever is slower than the author would expect.
SLOW = "slow path"


class Note(NamedTuple):
    """A decision, for `explain()`."""

    topic: str
    text: str
    span: Span | None


@dataclass
class Unit:
    kernel: Kernel
    target: Target
    options: Options
    facts: Facts
    #: Of shared tiles, of tensor memory, and of each form of a fragment.
    layouts: dict[Buffer, Layout] = field(default_factory=dict)
    #: The global buffers that the kernel writes.
    written: set[Buffer] = field(default_factory=set)
    #: What the code assumes of sizes and strides. If they fail, another variant must run.
    conditions: list[Expr] = field(default_factory=list)
    #: What must hold of them for the launch to run at all, and why.
    requirements: list[tuple[Expr, str]] = field(default_factory=list)
    #: Whether a fast path may add to `conditions`.
    speculative: bool = True
    #: Whether a general variant is compiled anyway, so that one more condition costs nothing.
    has_other_variant: bool = False
    #: The sizes and scalar parameters, which the host knows.
    symbols: list[Var] = field(default_factory=list)
    #: Global buffers that the passes added, and whether each starts as zeros.
    workspaces: list[tuple[Buffer, bool]] = field(default_factory=list)
    #: If the kernel is persistent, the number of blocks or clusters that were launched.
    workers: Var | None = None
    #: The options that cost registers, and whose rewrites were applied.
    applied: set[str] = field(default_factory=set)
    #: For each buffer that holds a later value or another form of a tile, the author's tile.
    origins: dict[Buffer, Buffer] = field(default_factory=dict)
    #: In order, and each once.
    notes: dict[Note, None] = field(default_factory=dict)
    _buffers: list[Buffer] = field(default_factory=list)

    @property
    def block(self) -> Threads:
        """The author's threads, in whole warps."""
        return Threads(0, -(-self.kernel.threads // WARP_THREADS) * WARP_THREADS)

    def note(self, topic: str, text: str, span: Span | None) -> None:
        self.notes[Note(topic, text, span)] = None

    def like(self, buffer: Buffer, **changes: object) -> Buffer:
        """A new buffer that differs from an old one in `changes`."""
        plain = {"strides": None, "base": None, "address": None, "arrivals": ()}
        new = self.keep(replace(buffer, **plain | changes))  # type: ignore[arg-type]
        if new.name == buffer.name:
            self.origins[new] = self.origin(buffer)
        return new

    def origin(self, buffer: Buffer) -> Buffer:
        return self.origins.get(buffer, buffer)

    def keep(self, buffer: Buffer) -> Buffer:
        self._buffers.append(buffer)
        return buffer


class Site(NamedTuple):
    """A statement, the threads that run it, and the number of loops around it."""

    stmt: Stmt
    team: Threads
    depth: int


def sites(block: Block, team: Threads) -> Iterator[Site]:
    """In program order, each before those that it holds."""
    stack = [Site(stmt, team, 0) for stmt in reversed(block)]
    while stack:
        yield (site := stack.pop())
        stmt = site.stmt
        inner = stmt.threads if isinstance(stmt, Team) else site.team
        for body in reversed(blocks(stmt)):
            depth = site.depth + isinstance(stmt, For | While)
            stack += (Site(child, inner, depth) for child in reversed(body))
