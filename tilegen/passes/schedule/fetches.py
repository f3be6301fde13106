"""The instructions that fetch a ring's tile: TMA for boxes that are large enough, else cp.async.

A loop over elements is taken apart into the boxes that it copies, such as the pages of a cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, takewhile
from math import prod
from typing import NamedTuple

from tvm import tirx

from tilegen.emitters.copy.protocol import BulkPlan, TmaPlan
from tilegen.emitters.storage import VECTOR_BITS, global_run
from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.machine import LINE_BYTES
from tilegen.hardware.targets import CP_ASYNC_BITS, WARP_THREADS, Threads
from tilegen.ir.effects import element, reads
from tilegen.ir.expr import (
    DIVISIONS,
    SIGNED,
    TRUE,
    Expr,
    Load,
    Var,
    conjunction,
    conjuncts,
    const,
    constant,
    dtype_of,
    is_zero,
    loads_in,
    nodes_in,
    separate,
    variable,
    variables_in,
)
from tilegen.ir.nodes import Block, Copy, If, Let, Parallel, Region, Stmt, Store, buffer_of
from tilegen.ir.walk import expressions, find, free_variables, substitute_in, walk
from tilegen.layout.core import REG, Layout
from tilegen.passes.analysis.coalescing import coalesced
from tilegen.passes.analysis.tma import barred_from_tma, loading_cycles, tma_plan, with_plug_ins
from tilegen.passes.analysis.windows import indices_in, load_from, window_of
from tilegen.passes.layout.decomposition import copy_loop
from tilegen.passes.nodes import AsyncLoop, BulkCopy, recast
from tilegen.passes.program import Draft

#: Each part has a register for its place in the table.
_MOST_PARTS = 16
#: So few instructions are worth issuing, however small their boxes.
_FEW_BOXES = 4
_MANY_DIVISIONS = 5


class Fetch(NamedTuple):
    """Names, `BulkCopy`s and `AsyncLoop`s that have no ring yet, and branches between them."""

    steps: Block
    #: Why TMA does not do it all, if it was allowed to.
    obstacle: str = ""


def plan_fetch(draft: Draft, load: Stmt, warps: int, *, tma: bool) -> Fetch:
    """`warps` are those that would run its loops."""
    if isinstance(load, Copy):
        plan: BulkPlan | str = ""
        if tma and load.allow_tma:
            plan = with_plug_ins(draft, load, tma_plan(draft, load.src, load.dst))
        if isinstance(plan, BulkPlan):
            return Fetch((recast(load, BulkCopy, plan=plan),))
        loop = copy_loop(draft, load, Threads(0, warps * WARP_THREADS))
        return Fetch((recast(loop, AsyncLoop),), plan)
    assert isinstance(load, Parallel)
    tma = tma and barred_from_tma(draft).isdisjoint(reads(load))
    fetches = [_of_loop(draft, box, warps, tma) for box in _boxes(draft, load)]
    obstacle = next((each.obstacle for each in fetches if each.obstacle), "")
    return Fetch(tuple(step for each in fetches for step in each.steps), obstacle)


def needs_registers(draft: Draft, steps: Block) -> bool:
    """Whether some values pass through registers, since cp.async cannot move them."""
    for store in (store for loop in find(steps, AsyncLoop) for store in find(loop.body, Store)):
        value, _ = unmasked(store.value)
        if not isinstance(value, Load):
            if loads_in(value):
                return True
        elif global_run(buffer_of(value), draft.facts)[1] * _bits(store) < CP_ASYNC_BITS:
            return True
    return False


def divides_much(steps: Block) -> bool:
    """Whether each row's address takes several divisions, as a pixel's does."""
    inside = (s for loop in find(steps, AsyncLoop) for s in walk(loop.body))
    nodes = nodes_in([e for stmt in inside for e in expressions(stmt)], DIVISIONS)
    sizes = [constant(node.b) for node in nodes if "float" not in dtype_of(node)]
    return sum(size is None or size.bit_count() > 1 for size in sizes) >= _MANY_DIVISIONS


def _bits(store: Store) -> int:
    return packed_bits(store.buffer.dtype)


def unmasked(value: Expr) -> tuple[Expr, Expr]:
    is_masked = isinstance(value, tirx.Select) and is_zero(value.false_value)
    return (value.true_value, value.condition) if is_masked else (value, TRUE)


def _boxes(draft: Draft, loop: Parallel) -> Iterator[Parallel]:
    """A loop that branches on a counter is a loop for each side."""
    branch = loop.body[0]
    is_cut = len(loop.body) == 1 and isinstance(branch, If) and branch.then and branch.otherwise
    test = branch.condition if is_cut and isinstance(branch, If) else None
    dims = {var: dim for dim, var in enumerate(loop.vars)}
    parts = (
        separate(test.a - test.b, dims) if isinstance(test, tirx.LT) and _is_signed(test) else None
    )
    cut = -(constant(parts[1]) or 0) if parts and parts[0] in dims else 0
    if not (parts and isinstance(branch, If) and cut > 0 and cut < loop.extents[dims[parts[0]]]):
        yield loop
        return
    dim = dims[parts[0]]
    for body, start, stop in (branch.then, 0, cut), (branch.otherwise, cut, loop.extents[dim]):
        step = variable(parts[0].name, dtype_of(parts[0]))
        draft.facts.count(step, stop - start)
        steps = *loop.vars[:dim], step, *loop.vars[dim + 1 :]
        extents = *loop.extents[:dim], stop - start, *loop.extents[dim + 1 :]
        body = renamed(substitute_in(body, {parts[0]: step + start}))
        yield from _boxes(draft, replace(loop, vars=steps, extents=extents, body=body))


def _is_signed(test: Expr) -> bool:
    return dtype_of(test.a) in SIGNED


def renamed(block: Block) -> Block:
    """With new variables for its names, of which nothing is known."""
    new = {s.var: variable(s.var.name, dtype_of(s.var)) for s in block if isinstance(s, Let)}
    block = substitute_in(block, new)
    return tuple(replace(s, var=new[s.var]) if isinstance(s, Let) else s for s in block)


def _of_loop(draft: Draft, loop: Parallel, warps: int, tma: bool) -> Fetch:
    parts = next(_ways_to_part(draft, loop), None)
    scattered = "it works out an address or a value for each element"
    bulk = "" if not tma else _in_bulk(draft, parts) if parts else scattered
    if isinstance(bulk, str):
        return Fetch((_by_threads(draft, loop, parts, warps),), bulk)
    names, is_whole, copies = bulk
    if constant(is_whole) == 1:
        return Fetch((*names, *copies))
    edge = _by_threads(draft, loop, parts, warps)
    return Fetch((*names, If(is_whole, copies, (edge,), span=loop.span)))


@dataclass(frozen=True)
class _Parts:
    """A loop as `count` copies of a box. The part's number picks what is read from the tables."""

    loop: Parallel
    number: Var
    count: int
    #: Over a part's elements. Its variable at `dim` counts the rows.
    part: Parallel
    dim: int
    names: tuple[Let, ...]
    src: Region
    dst: Region
    wanted: Expr

    @property
    def rows(self) -> int:
        return self.part.extents[self.dim]


def _ways_to_part(draft: Draft, loop: Parallel) -> Iterator[_Parts]:
    """The largest parts first."""
    *names, store = loop.body
    is_table = (isinstance(name, Let) and isinstance(name.value, Load) for name in names)
    if not (isinstance(store, Store) and all(is_table)):
        return
    if not isinstance(unmasked(store.value)[0], Load):
        return
    long = [dim for dim, extent in enumerate(loop.extents) if extent > 1]
    if not long:
        return
    dim = next((d for d in long if loop.vars[d] in free_variables(names)), long[0])
    for rows in (n for n in range(loop.extents[dim], 1, -1) if loop.extents[dim] % n == 0):
        if parts := _parted(draft, loop, dim, rows):
            yield parts


def _parted(draft: Draft, loop: Parallel, dim: int, rows: int) -> _Parts | None:
    facts, old, total = draft.facts, loop.vars[dim], loop.extents[dim] // rows
    number, row = variable("part", dtype_of(old)), variable(old.name, dtype_of(old))
    facts.count(number, total)
    facts.count(row, rows)
    steps = *loop.vars[:dim], row, *loop.vars[dim + 1 :]
    part = Parallel(steps, (*loop.extents[:dim], rows, *loop.extents[dim + 1 :]), ())
    *names, store = substitute_in(loop.body, {old: number * rows + row if total > 1 else row})
    assert isinstance(store, Store)
    load, wanted = unmasked(store.value)
    moving = [step for step, extent in zip(part.vars, part.extents, strict=True) if extent > 1]

    def box_of(access: Expr, place: list[Var]) -> Region | None:
        window = window_of(element(buffer_of(access), access.indices), part, facts)
        if not window or len(window.place) != len(place):
            return None
        pairs = zip(window.place, place, strict=True)
        is_plain = all(dtype_of(b) == "int32" and facts.value(a - b) == 0 for a, b in pairs)
        return window.box if is_plain else None

    entries = []
    for name in find(names, Let):
        if not (entry := box_of(name.value, [])):
            return None
        entries.append(replace(name, value=entry.buffer.load(entry.starts)))
    src, dst = box_of(load, moving), box_of(store.buffer.load(store.indices), moving)
    if not (src and dst and src.shape == dst.shape == tuple(n for n in part.extents if n > 1)):
        return None
    return _Parts(loop, number, total, part, dim, tuple(entries), src, dst, wanted)


def _in_bulk(draft: Draft, parts: _Parts) -> tuple[Block, Expr, Block] | str:
    """The names, the test that the mask hides nothing, and the copies; or why TMA does not do."""
    machine, span = draft.target.machine, parts.loop.span
    too_small = f"its parts of {parts.rows} rows are too small"
    if parts.count > _MOST_PARTS:
        return too_small
    tests = [_holds_throughout(draft, test, parts.part) for test in conjuncts(parts.wanted)]
    if any(test is None for test in tests):
        return "its mask is no limit on the rows or the columns"
    one = *parts.names, If(conjunction(tests), (Copy(parts.src, parts.dst, span=span),))
    names, wholes, copies = list[Stmt](), list[Expr](), list[BulkCopy]()
    for number in range(parts.count):
        values = {parts.number: const(number, dtype_of(parts.number))}
        *own, branch = renamed(substitute_in(one, values))
        assert isinstance(branch, If)
        (copy,) = find(branch.then, Copy)
        if not isinstance(plan := tma_plan(draft, copy.src, copy.dst), TmaPlan):
            return plan
        names += own
        wholes += conjuncts(branch.condition)
        copies.append(recast(copy, BulkCopy, plan=plan))
    # The port would otherwise wait for TMA to take the next instruction.
    boxes = sum(copy.plan.instructions for copy in copies)
    cycles = loading_cycles(draft, sum(copy.plan.size_bytes for copy in copies))
    if parts.count > 1 and boxes > max(cycles / machine.tma_issue_cycles, _FEW_BOXES):
        return too_small
    wholes = [test for test in wholes if not draft.facts.proves(test)]
    return tuple(names), conjunction(wholes), tuple(copies)


def _holds_throughout(draft: Draft, test: Expr, part: Parallel) -> Expr | None:
    """A test that is true only if this one is true of all the part's elements."""
    if variables_in(test).isdisjoint(part.vars):
        return test
    if not isinstance(test, tirx.LT | tirx.LE | tirx.GT | tirx.GE) or not _is_signed(test):
        return None
    sides = [separate(side, part.vars) for side in (test.a, test.b)]
    worst = []
    for side, is_lesser in zip(sides, (True, False), strict=True):
        if not side:
            return None
        takes_most = is_lesser == isinstance(test, tirx.LT | tirx.LE)
        if abs(bound := draft.facts.bounds(side[0])[takes_most]) >= 2**30:
            return None
        worst.append(side[1] + bound)
    return type(test)(*worst)


def _by_threads(draft: Draft, loop: Parallel, parts: _Parts | None, warps: int) -> AsyncLoop:
    """A thread takes neighbouring rows of one part if it can, and so reads the table once."""
    if parts and parts.names and (parts := _for_one_thread(draft, parts, warps)):
        steps = (step for step, n in zip(parts.part.vars, parts.part.extents, strict=True) if n > 1)
        value = load_from(parts.src, place := list(steps))
        if parts.wanted is not TRUE:
            value = tirx.Select(parts.wanted, value, find(loop.body, Store)[0].value.false_value)
        indices = indices_in(parts.dst, place)
        body = renamed((*parts.names, Store(parts.dst.buffer, indices, value, span=loop.span)))
        counters, (rows, *extents) = (parts.number, *parts.part.vars), parts.part.extents
        loop = replace(loop, vars=counters, extents=(parts.count, 1, *extents), body=body)
        first = coalesced(loop, warps, draft.facts)
        dims = [first.dims[0], [(rows, first.extent(REG), REG)], *first.dims[2:]]
        shape = parts.count, rows, *extents
        layout = Layout(dims, first.replicas, shape=shape)
        return recast(loop, AsyncLoop, extents=shape, layout=layout)
    return recast(loop, AsyncLoop, layout=coalesced(loop, warps, draft.facts))


def _for_one_thread(draft: Draft, parts: _Parts, warps: int) -> _Parts | None:
    """Smaller parts, which leave work for every thread. Short rows would meet in the banks."""
    bits, extents = packed_bits(parts.dst.buffer.dtype), parts.loop.extents
    if parts.dim or extents[-1] * bits % (8 * LINE_BYTES):
        return None
    most = prod(extents) * bits // VECTOR_BITS // (warps * WARP_THREADS)
    powers = takewhile(lambda n: n <= most and parts.rows % n == 0, (2 << n for n in count()))
    rows = max(powers, default=0)
    return _parted(draft, parts.loop, 0, rows) if rows else None
