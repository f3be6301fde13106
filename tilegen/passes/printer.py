"""A `TileProgram` as text, for dumps: its statements, and what the passes have learned.

Each statement's comment has the author's line, and the pass that added it. Each buffer's has its
layout and its address, once it has them.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

from tilegen.emitters.copy.protocol import TmaPlan
from tilegen.ir.expr import Var, constant, dtype_of
from tilegen.ir.inline import InlinePtx
from tilegen.ir.nodes import Buffer, Intrinsic, Stmt
from tilegen.ir.printer import Printer
from tilegen.ir.walk import blocks
from tilegen.layout.core import Layout
from tilegen.passes.analysis.statements import rings_in
from tilegen.passes.nodes import (
    AsyncLoop,
    BulkCopy,
    Concurrent,
    Fold,
    Mma,
    MmaWait,
    Rearrange,
    Ring,
    RingStep,
    ThreadGroup,
    TileLoop,
    Transfer,
    Turn,
)
from tilegen.passes.program import TileProgram

_SCOPES = ("global", "shared", "barrier", "tmem", "fragment", "local")


class ProgramPrinter(Printer):
    """Prints one launch after each pass. A buffer has the same name in all those texts."""

    def __init__(self) -> None:
        super().__init__(spans=True, labels={})
        self._mentioned: dict[Buffer, None] = {}
        #: The variables in scope, in the order in which they came into it, and their names.
        self._variables: dict[Var, str] = {}
        self._taken: set[str] = set()

    def text(self, program: TileProgram) -> str:
        """The buffers and rings, then the statements, then the plans and notes."""
        self._program, self.lines = program, []
        self._mentioned.clear()
        self.statement(replace(program.kernel, layouts=(), prelude=""), 0)
        code, learned, self.lines = self.lines, list(self._learned(program)), []
        rings = [f"{self.value(r)} {self.fields(r, 'tiles')}" for r in rings_in(program.body)]
        self.undeclared = sorted(self._mentioned, key=lambda buffer: _SCOPES.index(buffer.scope))
        super().declare(0)
        self._leave_scope(0)
        declared = [re.sub("^barrier", "mbarrier", line) for line in self.lines]
        sections = filter(None, [[*declared, *rings], code, learned])
        return "\n\n".join("\n".join(lines) for lines in sections) + "\n"

    def first_line(self, program: TileProgram, stmt: Stmt) -> str:
        self._program = program
        return f"{self.head(stmt)[0]}  # {self.comment(stmt)}"

    def _learned(self, program: TileProgram) -> Iterator[str]:
        for fragment, home in program.homes.items() if not program.placements else ():
            yield f"home of {self.name(fragment)}: {self.value(home.layout)} in {home.threads}"
        yield from (f"load {load}" for load in program.loads)
        if program.grid:
            yield f"grid {self.fields(program.grid)}"
        if arena := program.arena:
            yield f"memory shared_bytes={arena.shared_bytes}, tmem_columns={arena.tmem_columns}"
        for buffer, zeroed in program.workspaces:
            yield f"workspace {self.name(buffer)} zeroed={zeroed}"
        yield from (f"assumes {self.expr(c)}" for c in program.conditions if constant(c) != 1)
        yield from (f"requires {self.expr(test)}" for test, _ in program.requirements)
        yield from (f"note on {note.topic}: {note.span}: {note.text}" for note in program.notes)

    # Names

    def name(self, thing: Any) -> str:
        """A variable needs a suffix only while another of its name is in scope."""
        if isinstance(thing, Buffer):
            self._mentioned |= dict.fromkeys([thing.root, thing])
            super().name(thing.root)
            return super().name(thing)
        if thing in self._variables:
            return self._variables[thing]
        spellings = (f"{thing.name}.{n}" if n > 1 else str(thing.name) for n in count(1))
        name = self._variables[thing] = next(s for s in spellings if s not in self._taken)
        self._taken.add(name)
        return name if (dtype := dtype_of(thing)) == "int32" else f"{name}:{dtype}"

    def _leave_scope(self, outer_variables: int) -> None:
        while len(self._variables) > outer_variables:
            self._taken.remove(self._variables.popitem()[1])

    def value(self, value: Any) -> str:
        if isinstance(value, Ring):
            return f"ring({self.listed(value.tiles)})"
        return f"<{value}>" if isinstance(value, Layout) else super().value(value)

    # Lines

    def statement(self, node: Any, depth: int) -> None:
        outer_variables = len(self._variables)
        super().statement(node, depth)
        if isinstance(node, Stmt) and blocks(node):
            self._leave_scope(outer_variables)

    def declare(self, depth: int) -> None:
        """Buffers are declared together, ahead of the kernel."""

    def comment(self, node: Any) -> str:
        parts = [str(node.span)] if node.span else []
        if isinstance(node, Stmt) and node.made_by:
            parts.append(f"added by {node.made_by}")
        if isinstance(node, Buffer):
            layout, arena = self._program.layouts.get(node), self._program.arena
            parts += [f"layout {layout}"] if layout else []
            if arena and node in arena.starts:
                unit = "column" if node.scope == "tmem" else "byte"
                parts.append(f"at {unit} {arena.starts[node]}")
        return ", ".join(parts)

    def head(self, node: Any) -> tuple[str, tuple[str, ...]]:
        name, value = self.name, self.value
        match node:
            case ThreadGroup():
                return "concurrent " * isinstance(node, Concurrent) + str(node.threads), (
                    "threads",
                )
            case RingStep():
                return f"{node.step} {value(node.ring)}", ("step", "ring")
            case Turn():
                return "take turn" if node.takes else "pass turn", ("takes",)
            case Mma():
                text = f"mma {value(node.c)} += {value(node.a)} @ {value(node.b)} by {node.by.name}"
                hidden = "dims", "transpose_a", "transpose_b", "plan", "by", "swizzles"
                return f"{text} ({node.plan.instruction})", ("a", "b", "c", *hidden)
            case MmaWait():
                sums = dict.fromkeys(mma.c.buffer for mma in node.retired)
                return f"mma_wait {self.listed(sums)}", ("retired",)
            case Fold():
                text = f"fold {node.kind} of {name(node.src)} -> {name(node.dst)}"
                return text, ("kind", "src", "dst")
            case Rearrange():
                return f"shuffle {name(node.src)} -> {name(node.dst)}", ("src", "dst")
            case Transfer():
                tile, fragment = value(node.tile), name(node.fragment)
                text = f"load {tile} -> {fragment}" if node.load else f"store {fragment} -> {tile}"
                return text, ("tile", "fragment", "load")
            case BulkCopy():
                plan = node.plan
                how = (
                    f"box={plan.recipe.box}" if isinstance(plan, TmaPlan) else f"by {plan.by.name}"
                )
                text = f"tma {value(node.src)} -> {value(node.dst)} {how}"
                return text, ("src", "dst", "plan")
            case AsyncLoop():
                text = f"async parallel {self.listed(node.vars)} < {node.extents}"
                return text, ("vars", "extents")
            case TileLoop():
                return f"tile_loop {name(node.var)} < {value(node.extent)}", ("var", "extent")
            case InlinePtx():
                text = f"ptx {node.code!r} ({self.listed(node.args)})"
                return text, ("name", "args", "code", "roles", "what", "targets")
            case Intrinsic():
                return f"{node.name}({self.listed(node.args)})", ("name", "args")
        return super().head(node)
