"""Reads the tables that a loop's loads go through before the trip that needs them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import gcd
from typing import NamedTuple

from tilegen.hardware.dtypes import packed_bits
from tilegen.ir.effects import touched
from tilegen.ir.expr import (
    Expr,
    Var,
    const,
    divisors_in,
    dtype_of,
    loads_in,
    same,
    substitute,
    variables_in,
)
from tilegen.ir.nodes import Block, Buffer, For, If, Let, Parallel, Stmt, Store
from tilegen.ir.walk import bound_by, free_variables, map_blocks, swap_buffers, walk
from tilegen.layout.core import LANE, REG, Digit, Layout
from tilegen.passes.analysis.contents import reads_only_constants
from tilegen.passes.analysis.occupancy import plan_roles
from tilegen.passes.analysis.statements import is_step, jumps_out
from tilegen.passes.nodes import AsyncLoop, BulkCopy, Producer, Rearrange, TileLoop, fill
from tilegen.passes.program import Draft, TileProgram
from tilegen.schedule import LOAD

#: What a thread may hold of one load's tables, in the load role and in warps that multiply too.
_MOST_REGISTERS = {True: 16, False: 8}
#: Entries that take no more than this in all can be held for two trips at once.
_TWICE_HELD = {True: 10, False: 2}
#: More than this of one table are not worth reading in every lane.
_FEW_REGISTERS = 2


def read_tables_ahead(program: TileProgram) -> TileProgram:
    """Read what no trip changes before the loop, and anything else a trip early.

    The lanes that copy a row each read the entry of another, and pass them round by shuffles. A
    division by a run-time size, to find a row's page, is shared out in the same way.

    Needs every ring's loads in place, and `plan_grid`, which follows block indices into them.
    Guarantees the same addresses. A read past the table's end gives zero, and is not used.

        for k < n                          page[0] = Table[0]
          acquire ring(a)                  for k < n
          let page = Table[k]       =>       now[0] = page[0]; page[0] = Table[k + 1]
          tma X[page] -> a                   acquire ring(a)
                                             tma X[now[0]] -> a
    """
    draft = Draft.of(program)
    return draft.finish(_visit(draft, False, program.body))


def _visit(draft: Draft, is_loader: bool, block: Block) -> Iterator[Stmt]:
    for stmt in block:
        inside = stmt.name == LOAD if isinstance(stmt, Producer) else is_loader
        new = map_blocks(stmt, partial(_visit, draft, inside))
        is_plain = isinstance(new, For) and not isinstance(new, TileLoop) and new.kind == "serial"
        if is_plain and isinstance(new, For) and new.stages and not jumps_out(new.body):
            yield from _Loop(draft, new, is_loader).statements()
        else:
            yield new


class _Entry(NamedTuple):
    """What is read from a table, and where it is kept."""

    name: Let
    home: Buffer
    #: In the loop's counter, and in `steps`, which index the home.
    value: Expr
    steps: tuple[Var, ...]


class _Loop:
    def __init__(self, draft: Draft, loop: For, is_loader: bool) -> None:
        self._draft, self._loop, self._is_loader = draft, loop, is_loader
        self._inner = {var for stmt in walk(loop.body) for var in bound_by(stmt)} - {loop.var}
        self._entries: list[_Entry] = []
        #: Whether it is a load role that gives no registers away.
        self._has_full_share = is_loader and not plan_roles(draft, draft.body).registers

    def statements(self) -> Block:
        loop, body = self._loop, list(self._block(self._loop.body, {}))
        if not self._entries:
            return (loop,)
        self._draft.applied.update(["overlap"] * (not self._is_loader))
        entries = {entry.home: entry for entry in self._entries}.values()
        changing = [entry for entry in entries if loop.var in variables_in(entry.value)]
        held = sum(_words(self._layout(each.home), each.home.dtype) for each in changing)
        if held <= _TWICE_HELD[self._is_loader]:
            body = self._read_first(body, changing)
        else:
            self._read_after_use(body, changing)
        first = (self._read(entry, const(0, dtype_of(loop.var))) for entry in entries)
        return *first, replace(loop, body=tuple(body))

    def _read_first(self, body: list[Stmt], entries: list[_Entry]) -> list[Stmt]:
        """The next entries then do not queue behind this trip's tiles."""
        now = {each.home: self._home(each.name, self._layout(each.home)) for each in entries}
        copies = (self._set(now[e.home], e, e.home.load(e.steps or [0])) for e in entries)
        reads = (self._read(entry, self._loop.var + 1) for entry in entries)
        return [*copies, *reads, *(swap_buffers(stmt, now) for stmt in body)]

    def _read_after_use(self, body: list[Stmt], entries: list[_Entry]) -> None:
        for entry in entries:
            names = {each.name.var for each in self._entries if each.home is entry.home}
            end = max(
                position
                for position, stmt in enumerate(body, 1)
                if entry.home in touched(stmt) or names & free_variables([stmt])
            )
            # A read between two boxes would make a thread be elected for each of them.
            while end < len(body) and (type(body[end]) is BulkCopy or is_step(body[end], "commit")):
                end += 1
            body.insert(end, self._read(entry, self._loop.var + 1))

    def _read(self, entry: _Entry, trip: Expr) -> Stmt:
        return self._set(entry.home, entry, substitute(entry.value, {self._loop.var: trip}))

    def _set(self, home: Buffer, entry: _Entry, value: Expr) -> Stmt:
        def at(*steps: Var) -> Expr:
            return substitute(value, dict(zip(entry.steps, steps, strict=True)))

        if not entry.steps:
            return Store(home, (const(0),), value, span=entry.name.span)
        loop = fill(home, at, entry.name.span, self._layout(home))
        self._draft.facts.learn_from(loop)
        return loop

    def _block(self, block: Block, names: dict[Var, Expr]) -> Iterator[Stmt]:
        """`names` spells out those that the trip has defined so far."""
        names = dict(names)
        for stmt in block:
            if isinstance(stmt, Let):
                value = names[stmt.var] = substitute(stmt.value, names)
                if self._is_loader and loads_in(stmt.value) and self._is_known(value, ()):
                    stmt = replace(stmt, value=self._keep(stmt, value, (), None).load([0]))
            elif isinstance(stmt, If):
                stmt = map_blocks(stmt, partial(self._block, names=names))
            elif isinstance(stmt, Parallel) and (self._is_loader or _fills_a_ring(stmt)):
                yield from self._load(stmt, dict(names))
                continue
            yield stmt

    def _load(self, load: Parallel, names: dict[Var, Expr]) -> Iterator[Stmt]:
        """The loop, after the shuffles that it needs."""
        body, room = list(load.body), _MOST_REGISTERS[self._is_loader]
        dear: list[Stmt] = []
        for name in (stmt for stmt in body if isinstance(stmt, Let)):
            value = names[name.var] = substitute(name.value, names)
            is_dear = loads_in(name.value) or divisors_in(name.value)
            dear += [name] if is_dear and self._is_known(value, load.vars) else []
        # An entry that only leads to another, as in `Rows[Ids[i]]`, is not held itself.
        wanted = free_variables([stmt for stmt in body if stmt not in dear])
        for position, name in ((n, s) for n, s in enumerate(body) if isinstance(s, Let)):
            value = names[name.var]
            dims = [dim for dim, var in enumerate(load.vars) if var in variables_in(value)]
            steps = tuple(load.vars[dim] for dim in dims)
            if not (load.layout and name in dear and name.var in wanted):
                continue
            layout = load.layout.select(dims) if dims else None
            count = _words(layout, dtype_of(value))
            is_shared = count > _FEW_REGISTERS and self._loop.var in variables_in(value)
            kept = _over_lanes(layout) if layout and is_shared else layout
            if kept != layout and self._has_full_share:
                count = -(-count // 2)  # What a shuffle brings is used at once.
            if count > room:
                continue
            room -= count
            home = self._keep(name, value, steps, kept)
            if kept != layout:
                yield (passed := Rearrange(home, self._home(name, layout), span=name.span))
                home = passed.dst
            body[position] = replace(name, value=home.load(steps or [0]))
        yield replace(load, body=tuple(body))

    def _keep(self, name: Let, value: Expr, steps: tuple[Var, ...], at: Layout | None) -> Buffer:
        """The home of an entry, which two loads may share."""

        def is_same(other: _Entry) -> bool:
            renamed = dict(zip(other.steps, steps, strict=False))
            return self._layout(other.home) == at and same(substitute(other.value, renamed), value)

        known = next(filter(is_same, self._entries), None)
        home = known.home if known else self._home(name, at)
        self._entries.append(_Entry(name, home, value, steps))
        return home

    def _home(self, name: Let, layout: Layout | None) -> Buffer:
        home = Buffer(name.var.name, (1,), dtype_of(name.var), "local", name.span)
        if layout:
            home = replace(home, shape=layout.shape, scope="fragment")
            self._draft.layouts[home] = layout
        return self._draft.keep(home)

    def _layout(self, home: Buffer) -> Layout | None:
        return self._draft.layouts.get(home)

    def _is_known(self, value: Expr, steps: tuple[Var, ...]) -> bool:
        """Whether it can be worked out at any time, and for a trip that does not run."""
        is_free = self._inner.isdisjoint(variables_in(value) - {*steps})
        divides = all(self._draft.facts.bounds(each)[0] > 0 for each in divisors_in(value))
        is_plain = all(dtype_of(step) == "int32" for step in steps)
        return is_free and divides and is_plain and reads_only_constants(self._draft, value)


def _fills_a_ring(loop: Parallel) -> bool:
    return isinstance(loop, AsyncLoop) and loop.ring is not None


def _words(layout: Layout | None, dtype: str) -> int:
    return -(-(layout.extent(REG) if layout else 1) * packed_bits(dtype) // 32)


def _over_lanes(layout: Layout) -> Layout:
    """With the lanes that held the same elements holding different ones, as far as they go."""
    spare = next((digit for digit in layout.replicas if digit.axis == LANE), None)
    if not spare or layout.padded_shape != layout.shape:
        return layout
    (lanes, stride, _), dims = spare, [list[Digit]() for _ in layout.dims]
    for new, old in zip(dims, layout.dims, strict=True):
        for digit in reversed(old):
            count = gcd(digit.extent, lanes) if digit.axis == REG else 1
            new[:0] = digit._replace(extent=digit.extent // count), Digit(count, stride, LANE)
            lanes, stride = lanes // count, stride * count
    replicas = [*(digit for digit in layout.replicas if digit != spare), (lanes, stride, LANE)]
    return Layout(dims, replicas).compact()
