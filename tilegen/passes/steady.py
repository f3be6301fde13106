"""Reshapes the loops that feed tensor cores, so that their steady trips do less and wait less.

Splitting gives the trips that no mask touches a loop of their own. Rotating delays a loop's last
MMA by one trip, to just after the next trip's first, so that the work between them runs under it:

    QK(0) softmax(0)   | QK(1) PV(0) softmax(1) | QK(2) PV(1) softmax(2) | ... PV(n - 1)

Neither changes any arithmetic. Rings keep their own places, so producers need not know.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, reduce

from tvm import tirx

from tilegen.hardware.dtypes import packed_bits
from tilegen.ir.effects import independent, touched
from tilegen.ir.expr import Expr, cast, const, dtype_of, variable
from tilegen.ir.nodes import Block, For, If, Let, Parallel, Stmt
from tilegen.ir.walk import bound_by, contains, free_variables, map_blocks, substitute_in, walk
from tilegen.layout.core import REG
from tilegen.passes.masks import unmasked
from tilegen.passes.nodes import Barrier, Mma, Producer, RingStep, Team, jumps_out, signals
from tilegen.passes.roles import consumer_registers
from tilegen.passes.taint import divergence
from tilegen.passes.unit import Unit

#: A shorter loop has no steady trips to speak of, and is left alone unless the author asks.
FEWEST_TRIPS = 4
#: Registers that a thread needs beside its fragments.
SPARE_REGISTERS = 24


def wanted(choice: bool | None, pays: bool) -> bool:
    return pays if choice is None else choice


def fragment_registers(unit: Unit, *stmts: Stmt) -> int:
    fragments = (buffer for buffer in touched(*stmts) if buffer.scope == "fragment")
    return sum(-(-unit.layouts[f].extent(REG) * packed_bits(f.dtype) // 32) for f in fragments)


def reshape_loops(unit: Unit, body: Block) -> Block:
    taint = cache(lambda: divergence(unit, body))

    def visit(block: Block) -> Iterator[Stmt]:
        for stmt in block:
            if isinstance(stmt, Producer | Parallel) or not contains([stmt], Mma):
                yield stmt
            elif isinstance(stmt, For) and any(isinstance(inner, Mma) for inner in stmt.body):
                yield from _reshape(unit, stmt, lambda expr: taint().of(expr))
            else:
                yield map_blocks(stmt, visit)

    return tuple(visit(body))


@dataclass(frozen=True)
class _Rotation:
    """Positions in the body: the end of its first MMA's part, and the start of its last's."""

    first: int
    last: int

    def steady(self, body: Block, previous: Block) -> Block:
        """What needs the delayed MMA, or needs something that does, goes last."""
        early: list[Stmt] = []
        late: list[Stmt] = []
        for stmt in body[self.first : self.last]:
            waits = not all(independent(stmt, other) for other in (*previous, *late))
            waits |= any(set(bound_by(other)) & free_variables([stmt]) for other in late)
            (late if waits or (late and contains([stmt], RingStep)) else early).append(stmt)
        return (*body[: self.first], *previous, *early, *late)


def _rotation(loop: For) -> _Rotation | None:
    body = loop.body
    mmas = [n for n, s in enumerate(body) if isinstance(s, Mma) and s.plan.completion == "group"]
    if len(mmas) < 2 or contains(body, Barrier, Team) or any(map(signals, walk(body))):
        return None

    def skip(position: int, step: str, direction: int) -> int:
        while 0 <= position < len(body) and getattr(body[position], "step", None) == step:
            position += direction
        return position

    first, last = skip(mmas[0] + 1, "release", 1), skip(mmas[-1] - 1, "wait", -1) + 1
    tail = body[last:]
    rings = [
        [s.ring for s in tail if isinstance(s, RingStep) and s.step == step]
        for step in ("wait", "release")
    ]
    inner = {
        var for stmt in body[:last] if not isinstance(stmt, Parallel) for var in bound_by(stmt)
    }
    legal = (
        skip(mmas[-1] + 1, "release", 1) == len(body)
        and set(rings[0]) == set(rings[1])
        # With one slot, the producer could be stuck behind the delayed release.
        and all(ring.depth > 1 for ring in rings[0])
        and all(independent(a, b) for a in body[:first] for b in tail)
        and inner.isdisjoint(free_variables(tail))
    )
    return _Rotation(first, last) if legal and first < last else None


def _reshape(unit: Unit, loop: For, diverges: Callable[[Expr], bool]) -> Iterator[Stmt]:
    options, facts, span = unit.options, unit.facts, loop.span
    long = facts.bounds(loop.extent)[1] >= FEWEST_TRIPS
    if jumps_out(loop.body) or loop.kind != "serial":
        yield loop
        return
    fits = fragment_registers(unit, loop) + SPARE_REGISTERS <= consumer_registers(unit)
    rotation = _rotation(loop) if wanted(options.overlap, long and fits) else None
    if rotation:
        first = next(stmt for stmt in loop.body if isinstance(stmt, Mma))
        body = (replace(first, in_place=True) if stmt is first else stmt for stmt in loop.body)
        loop = replace(loop, body=tuple(body))
    steady = unmasked(loop, facts, diverges) if wanted(options.split_masks, long) else None
    if not rotation and not (steady and steady.starts + steady.stops):
        yield loop
        return
    dtype, lets = dtype_of(loop.var), []

    def name(value: Expr, text: str) -> Expr:
        if (known := facts.value(value)) is not None:
            return const(known, dtype)
        lets.append(Let(variable(text, dtype), value, span=span))
        facts.learn_from(lets[-1])
        return lets[-1].var

    trips, begin = name(cast(loop.extent, dtype), "trips"), const(1 if rotation else 0, dtype)
    pieces = [(begin, trips, loop.body)]
    if steady and steady.starts + steady.stops:
        start = name(
            tirx.Max(tirx.Min(reduce(tirx.Max, [*steady.starts, begin]), trips), begin), "steady"
        )
        stop = name(tirx.Max(reduce(tirx.Min, [*steady.stops, trips]), start), "edge")
        pieces = [(begin, start, loop.body), (start, stop, steady.body), (stop, trips, loop.body)]
        pieces = pieces[0 if steady.starts else 1 : 3 if steady.stops else 2]
        unit.applied.add("split_masks")
        unit.note("schedule", "the trips that no mask touches have a loop of their own", span)

    def piece(start: Expr, stop: Expr, body: Block) -> Iterator[Stmt]:
        if rotation:
            body = rotation.steady(
                body, substitute_in(body[rotation.last :], {loop.var: loop.var - 1})
            )
        if facts.bounds(stop - start)[1] > 0:
            trip = variable(loop.var.name, dtype)
            work = tuple(stmt for stmt in body if not isinstance(stmt, Parallel) or stmt.body)
            yield replace(
                loop, var=trip, extent=stop - start, body=(Let(loop.var, trip + start), *work)
            )

    loops = tuple(stmt for bounds in pieces for stmt in piece(*bounds))
    yield from lets
    if not rotation:
        yield from loops
        return
    unit.applied.add("overlap")
    unit.note("schedule", "the loop is rotated: its last MMA runs under the next trip", span)
    before = Let(loop.var, const(0, dtype)), *loop.body[: rotation.last]
    after = Let(loop.var, trips - 1), *loop.body[rotation.last :]
    whole = *before, *loops, *after
    yield from whole if facts.bounds(trips)[0] > 0 else [If(trips > 0, whole, span=span)]
