"""Finds the loops of thread-level code in which threads never meet, and so need no barrier."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from math import prod

import numpy as np

from tilegen.ir.effects import Access, own_accesses, reads, writes
from tilegen.ir.evaluate import NotStaticError, evaluate
from tilegen.ir.expr import Expr, Var, constant, loads_in, separate, substitute, variables_in
from tilegen.ir.facts import Facts
from tilegen.ir.nodes import Block, Buffer, For, If, Intrinsic, Let, Store
from tilegen.ir.walk import blocks, bound_by, walk
from tilegen.passes.analysis.statements import is_intrinsic
from tilegen.passes.program import TileProgram

#: No more accesses than this are enumerated for one buffer.
_MOST_POINTS = 1 << 17
#: An access with its indices spelled out, and the extent of each counter around it.
_Site = tuple[Access, list[Expr], dict[Var, int]]


def needs_no_barrier(loop: For, program: TileProgram) -> bool:
    """Whether each element that the loop writes belongs to one thread, or to one vector of trips.

    for i < 8
      for v < 4: s[(i * 512 + tx * 4 + v) // 64, (tx * 4 + v) % 64] = own[v]
    """
    if loop.kind == "vectorized" and _stores_a_vector(loop, program.facts):
        return True
    inside = list(walk([loop]))
    if not all(map(_is_plain, inside)):
        return False
    sites: dict[Buffer, list[_Site]] = defaultdict(list)
    written = {buffer for buffer in writes(loop) if buffer.scope != "local"}
    everyone = {program.kernel.thread: program.block.count}
    for site in _sites((loop,), {}, everyone, program.facts):
        sites[site[0].buffer] += [site]
    changing = {var for stmt in inside for var in bound_by(stmt)}
    try:
        return all(_is_divided(sites[buffer], changing, program) for buffer in written)
    except NotStaticError:
        return False


def _is_plain(stmt: object) -> bool:
    """A call that is given only private arrays is no access to any other."""
    if isinstance(stmt, Intrinsic) and is_intrinsic(stmt, "extern", "assume"):
        return all(access.buffer.scope == "local" for access in own_accesses(stmt))
    return isinstance(stmt, For | If | Let | Store)


def _sites(
    block: Block, names: dict[Var, Expr], counters: dict[Var, int], facts: Facts
) -> Iterator[_Site]:
    for stmt in block:
        for access in (each for each in own_accesses(stmt) if each.buffer.scope != "local"):
            yield access, [substitute(index, names) for index in access.region.starts], counters
        if isinstance(stmt, Let) and not loads_in(stmt.value):
            names = names | {stmt.var: substitute(stmt.value, names)}
        own = {stmt.var: facts.bounds(stmt.extent)[1]} if isinstance(stmt, For) else {}
        for inner in blocks(stmt):
            yield from _sites(inner, names, counters | own, facts)


def _is_divided(sites: list[_Site], changing: set[Var], program: TileProgram) -> bool:
    """Whether no two threads access one element. Conditions are taken to hold."""
    sizes = [prod(max(extent, 0) for extent in counters.values()) for *_, counters in sites]
    views = {access.region.buffer for access, *_ in sites}
    if sum(sizes) > _MOST_POINTS or len(views) > 1 or 0 in sizes:
        return False
    corner: dict[int, Expr] = {}
    points = []
    for _, indices, counters in sites:
        grid = np.indices(tuple(counters.values())).reshape(len(counters), -1)
        values = dict(zip(counters, grid, strict=True))
        rows = [threads := values[program.kernel.thread]]
        for dim, index in enumerate(indices):
            parts = separate(index, counters)
            if not parts or loads_in(parts[1]) or variables_in(parts[1]) & changing:
                return False
            if (shift := program.facts.value(parts[1] - corner.setdefault(dim, parts[1]))) is None:
                return False
            rows.append(evaluate(parts[0], values) + shift + 0 * threads)
        points.append(np.stack(rows))
    every = np.hstack(points)
    every = every[:, np.lexsort(every)]
    differs = every[:, 1:] != every[:, :-1]
    return not (differs[0] & ~differs[1:].any(axis=0)).any()


def _stores_a_vector(loop: For, facts: Facts) -> bool:
    """Whether no two trips can meet: trip v stores at v past a multiple of the extent."""
    inside, count = list(walk(loop.body)), constant(loop.extent)
    stores = [s for s in inside if isinstance(s, Store) and s.buffer.scope != "local"]
    written = {store.buffer.root for store in stores}
    is_plain = all(isinstance(s, Let | Store | If) or is_intrinsic(s, "assume") for s in inside)
    if not count or not is_plain:
        return False

    def is_aligned(store: Store) -> bool:
        parts = separate(store.indices[-1], [loop.var]) if store.indices else None
        return bool(parts and parts[0].same_as(loop.var) and facts.divides(count, parts[1]))

    is_apart = len(written) == len(stores) and written.isdisjoint(reads(loop))
    return is_apart and all(map(is_aligned, stores))
