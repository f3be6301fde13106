"""Loop splitting and rotation, so that the steady trips of a loop of MMAs do less and wait less.

Rotation is FlashAttention-3's overlap within one warpgroup:

    QK(0) softmax(0)   | QK(1) PV(0) softmax(1) | QK(2) PV(1) softmax(2) | ... PV(n - 1)
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, reduce

from tvm import tirx

from tilegen.hardware.targets import Threads
from tilegen.ir.effects import independent
from tilegen.ir.expr import Expr, cast, const, dtype_of, variable
from tilegen.ir.nodes import Block, For, If, Let, Parallel, Stmt
from tilegen.ir.walk import bound_by, contains, free_variables, substitute_in, walk
from tilegen.passes.analysis.occupancy import (
    SPARE_REGISTERS,
    consumer_registers,
    fragment_registers,
)
from tilegen.passes.analysis.sites import rewrite_sites
from tilegen.passes.analysis.statements import is_step, is_wgmma, jumps_out, signals
from tilegen.passes.analysis.taint import divergence
from tilegen.passes.nodes import Barrier, Mma, Producer, RingStep, ThreadGroup
from tilegen.passes.options import wanted
from tilegen.passes.program import Draft, TileProgram
from tilegen.passes.schedule.masks import unmasked

#: A shorter loop has no steady trips to speak of, and is left alone unless the author asks.
FEWEST_TRIPS = 4


def split_and_rotate_loops(program: TileProgram) -> TileProgram:
    """Give the trips that no mask touches a loop of their own, and delay a loop's last wgmma.

    That MMA moves to just after the next trip's first, so that the work between runs under it.

    Needs the rings of `specialize_warps` and `pipeline_loads`. They keep their own places, so a
    producer need not know that its consumers' loop has changed.
    Guarantees the same arithmetic in the same order.

        for k < n                 mma s = q @ k(0); softmax
          mma s = q @ k     =>    for k < n - 1
          softmax                   mma s = q @ k(k + 1); mma o += p @ v(k); softmax
          mma o += p @ v          mma o += p @ v(n - 1)
    """
    draft, taint = Draft.of(program), cache(lambda: divergence(program, program.body))

    def visit(stmt: Stmt, threads: Threads) -> Iterable[Stmt] | None:
        if isinstance(stmt, Producer | Parallel) or not contains([stmt], Mma):
            return [stmt]
        if isinstance(stmt, For) and any(isinstance(inner, Mma) for inner in stmt.body):
            return _reshape(draft, stmt, lambda expr: taint().of(expr))
        return None

    return draft.finish(rewrite_sites(program.body, program.block, visit))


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


def _rotation(loop: For) -> _Rotation | str:
    """Where to cut a loop of two wgmmas or more, or else why it cannot be rotated."""
    body = loop.body
    mmas = [n for n, s in enumerate(body) if is_wgmma(s)]
    if contains(body, Barrier) and any(is_step(s, "wait") and not s.ring.empty for s in body):
        return "its own warps load tiles, which takes a block barrier in each trip"
    if stop := next((s for s in walk(body) if _meets_others(s)), None):
        return f"its warps meet or part at {stop.span}"

    def skip(position: int, step: str, direction: int) -> int:
        while 0 <= position < len(body) and getattr(body[position], "step", None) == step:
            position += direction
        return position

    first, last = skip(mmas[0] + 1, "release", 1), skip(mmas[-1] - 1, "wait", -1) + 1
    tail, delayed = body[last:], f"its last MMA ({body[mmas[-1]].span})"
    if (end := skip(mmas[-1] + 1, "release", 1)) < len(body):
        after = [stmt for stmt in body[end:] if not isinstance(stmt, RingStep)] or [body[end]]
        if user := next((s for s in after if not independent(s, body[mmas[-1]])), None):
            return f"{user.span} must wait for {delayed} in the same trip"
        return f"{after[0].span} comes after {delayed}, which it does not need. Put it before"
    waited, released = ({s.ring for s in tail if is_step(s, step)} for step in ("wait", "release"))
    if waited != released:
        tiles = sorted(tile.name for ring in waited ^ released for tile in ring.tiles)
        return f"{delayed} reads {tiles[0]}, which an earlier statement of the trip reads too"
    # With one slot, the producer could be stuck behind the delayed release.
    if any(ring.depth == 1 for ring in waited):
        return f"what {delayed} reads has one stage. Give the loop two"
    if early := next((a for a in body[:first] if not all(independent(a, b) for b in tail)), None):
        return f"{early.span} must wait for {delayed} of the trip before"
    used = free_variables(tail)
    for stmt in body[:last]:
        if not isinstance(stmt, Parallel) and not used.isdisjoint(bound_by(stmt)):
            return f"{delayed} uses the value of {stmt.span}"
    return _Rotation(first, last) if first < last else "no work stands between its MMAs"


def _meets_others(stmt: Stmt) -> bool:
    return isinstance(stmt, Barrier | ThreadGroup) or signals(stmt)


def _chosen_rotation(draft: Draft, loop: For, *, long: bool) -> _Rotation | None:
    if sum(map(is_wgmma, loop.body)) < 2:
        return None
    needed, most = fragment_registers(draft, loop) + SPARE_REGISTERS, consumer_registers(draft)
    if wanted(draft.options.overlap, long and needed <= most):
        found = _rotation(loop)
    elif draft.options.overlap is False:
        found = "tilegen.overlap is off"
    elif long:
        found = f"that would take {needed} registers, of {most}. Use a smaller tile"
    else:
        found = f"it has fewer than {FEWEST_TRIPS} trips"
    if isinstance(found, _Rotation):
        return found
    draft.decline("rotation", found, loop.span)
    return None


def _reshape(draft: Draft, loop: For, diverges: Callable[[Expr], bool]) -> Iterator[Stmt]:
    options, facts, span = draft.options, draft.facts, loop.span
    long = facts.bounds(loop.extent)[1] >= FEWEST_TRIPS
    if jumps_out(loop.body) or loop.kind != "serial":
        draft.decline("rotation", "it is unrolled, or has a break or a continue", span)
        yield loop
        return
    rotation = _chosen_rotation(draft, loop, long=long)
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
        draft.applied.add("split_masks")
        draft.note("schedule", "the trips that no mask touches have a loop of their own", span)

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
    draft.applied.add("overlap")
    draft.note("schedule", "the loop is rotated: its last MMA runs under the next trip", span)
    before = Let(loop.var, const(0, dtype)), *loop.body[: rotation.last]
    after = Let(loop.var, trips - 1), *loop.body[rotation.last :]
    whole = *before, *loops, *after
    yield from whole if facts.bounds(trips)[0] > 0 else [If(trips > 0, whole, span=span)]
