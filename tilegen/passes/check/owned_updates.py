"""Keeps the parallel loops whose iterations meet only within a thread, by layouts that the author
gave or can count on: those of the tensor cores' results."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
import tvm_ffi
from tvm import tirx

from tilegen.hardware.targets import WARP_THREADS
from tilegen.ir.effects import accesses, reads, writes
from tilegen.ir.evaluate import NotStaticError, evaluate
from tilegen.ir.expr import Expr, Var, cast, const, dtype_of, same, separate, variable, variables_in
from tilegen.ir.nodes import Block, Buffer, Copy, For, Gemm, Parallel, Stmt
from tilegen.ir.walk import find, free_variables, map_operands, rewrite, substitute_in
from tilegen.layout.core import LANE, REG, WARP, Layout
from tilegen.passes.check.races import has_race
from tilegen.passes.program import Draft, TileProgram

Table = np.ndarray[Any, Any]
#: Longer loops are not enumerated, and no thread runs more unrolled trips.
_MOST_ITERATIONS, _MOST_UNROLLED = 1 << 18, 256


def serialise_owned_updates(program: TileProgram) -> TileProgram:
    """Run in order the iterations that write one element, if a layout gives them to one thread.

    Needs `simplify`, and must come before `check_races`, which refuses all other such loops.
    Guarantees that the iterations of each loop that it changes write different elements.

        parallel i, j < (8, 128)                 parallel j < 128
          part[j] = part[j] + x[i, j]     =>       for i < 8
                                                     part[j] = part[j] + x[i, j]
    """
    draft, layouts = Draft.of(program), dict(_implied(program.body)) | dict(program.kernel.layouts)

    def change(stmt: Stmt) -> list[Stmt]:
        if not isinstance(stmt, Parallel) or prod(stmt.extents) > _MOST_ITERATIONS:
            return [stmt]
        held = any(a.buffer.scope == "fragment" and a.buffer in layouts for a in accesses(stmt))
        if not (held or stmt.layout) or not has_race(stmt, program.facts):
            return [stmt]
        # The loop's own layout is given up, so nothing may show which thread runs an iteration.
        private = any(buffer.scope == "local" for buffer in reads(stmt) - writes(stmt))
        if private or program.kernel.thread in free_variables([stmt]):
            return [stmt]
        try:
            return [_serialised(stmt, layouts, draft) or stmt]
        except NotStaticError:
            return [stmt]

    return draft.finish(rewrite(program.body, change))


def _implied(body: Block) -> Iterator[tuple[Buffer, Layout]]:
    """The lanes of an accumulator, and of a fragment that meets tensor memory.

    The warps are left out. They decide no result, since the loop is made sequential.
    """
    for gemm in find(body, Gemm):
        if (tile := gemm.c.buffer).scope == "fragment" and len(shape := tile.whole().extents) == 2:
            (down, across), lanes = (-(-size // 8) for size in shape), (4, 1, LANE)
            rows = [(down, 2 * across, REG), (8, 4, LANE)]
            yield tile, Layout([rows, [(across, 2, REG), lanes, (2, 1, REG)]], shape=shape)
    for copy in find(body, Copy):
        tiles = {region.buffer.scope: region.buffer for region in (copy.src, copy.dst)}
        if tiles.keys() == {"fragment", "tmem"} and len(tiles["fragment"].shape) == 2:
            height, width = shape = tiles["fragment"].whole().extents
            rows = [(-(-height // WARP_THREADS), width, REG), (WARP_THREADS, 1, LANE)]
            yield tiles["fragment"], Layout([rows, [(width, 1, REG)]], shape=shape)


def _tables(loop: Parallel, indices: Sequence[Expr]) -> list[Table]:
    """Each index in each iteration, less any part that is the same in all."""
    values = dict(zip(loop.vars, np.indices(loop.extents, sparse=True), strict=True))
    parts = [separate(index, loop.vars) for index in indices]
    if not all(parts):
        raise NotStaticError
    return [np.broadcast_to(evaluate(part[0], values), loop.extents) for part in parts if part]


def _numbered(tables: Sequence[Table]) -> Table:
    """One number for each different combination."""
    columns = np.stack([table.ravel() for table in tables])
    return np.unique(columns, axis=1, return_inverse=True)[1].reshape(tables[0].shape)


def _threads(loop: Parallel, layouts: Mapping[Buffer, Layout]) -> Iterator[Table]:
    """The thread of each iteration: by the loop's layout, or else by each annotated fragment."""
    places = [(loop.layout, list(loop.vars))] if loop.layout else []
    for access in () if loop.layout else accesses(loop):
        if access.buffer.scope == "fragment" and access.region.buffer in layouts:
            places.append((layouts[access.buffer], list(access.region.starts)))
    for layout, indices in places:
        at = layout.locate(*_tables(loop, indices))
        yield np.broadcast_to(at.get(WARP, 0) * WARP_THREADS + at.get(LANE, 0), loop.extents)


def _serialised(loop: Parallel, layouts: Mapping[Buffer, Layout], draft: Draft) -> Stmt | None:
    places = []
    for buffer in (buffer for buffer in writes(loop) if buffer.scope != "local"):
        first, *others = [a.region for a in accesses(loop) if a.buffer is buffer]
        if all(access.atomic for access in accesses(loop) if access.buffer is buffer):
            continue
        if any(r.buffer is not first.buffer or not same(r.starts, first.starts) for r in others):
            return None
        place = _numbered(_tables(loop, first.starts))
        places += [place] if place.max() + 1 < place.size else []

    def owns(thread: Table) -> bool:
        return all(_numbered([place, thread]).max() == place.max() for place in places)

    if not places or not any(map(owns, _threads(loop, layouts))):
        return None
    digits = [list(_digits(places, dim)) for dim in range(len(loop.vars))]
    kept = prod(extent for each in digits for _, extent, repeats in each if not repeats)
    if any(place.max() + 1 != kept for place in places):
        return None
    return _split(loop, digits, draft)


def _digits(places: Sequence[Table], dim: int) -> Iterator[tuple[int, int, bool]]:
    """A variable's digits from the lowest: weight, extent, and whether it never moves a place."""
    size, done = places[0].shape[dim], 1
    index, divisors = np.arange(size), [n for n in range(1, size + 1) if size % n == 0]
    for weight in divisors:
        extents = [n for n in divisors[:0:-1] if weight % done == 0 and size % (weight * n) == 0]
        for extent in extents:
            without = index - index // weight % extent * weight
            if all((place.take(without, dim) == place).all() for place in places):
                yield from [(done, weight // done, False)] * (weight > done)
                yield weight, extent, True
                done = weight * extent
                break
    yield from [(done, size // done, False)] * (size > done)


def _split(loop: Parallel, digits: list[list[tuple[int, int, bool]]], draft: Draft) -> Parallel:
    """The digits that repeat a place become sequential loops, in the iterations' own order."""
    values: dict[Var, Expr] = {}
    counters: dict[bool, dict[Var, int]] = {True: {}, False: {}}
    for var, own in zip(loop.vars, digits, strict=True):
        values[var] = const(0, dtype_of(var))
        for weight, extent, repeats in reversed(own):
            counters[repeats][digit := variable(var.name, dtype_of(var))] = extent
            draft.facts.count(digit, extent)
            values[var] = values[var] + digit * weight
    shared_out, body = counters[False], substitute_in(loop.body, values)
    linear = partial(_linear, extents=shared_out | counters[True])
    body = rewrite(body, lambda stmt: [map_operands(stmt, linear)])
    kind: Any = "unroll" if prod(counters[True].values()) <= _MOST_UNROLLED else "serial"
    for digit, extent in reversed(counters[True].items()):
        body = (For(digit, const(extent, dtype_of(digit)), body, kind, span=loop.span),)
    extents = tuple(shared_out.values())
    return replace(loop, vars=tuple(shared_out), extents=extents, body=body, layout=None)


def _linear(expr: Expr, extents: Mapping[Var, int]) -> Expr:
    """With each division of digits that is a sum of them written as that, which layouts follow."""

    def fit(node: Expr) -> Expr:
        used = [var for var in extents if var in variables_in(node)]
        axes = np.indices([extents[var] for var in used], sparse=True)
        try:
            table = np.asarray(evaluate(node, dict(zip(used, axes, strict=True))))
        except NotStaticError:
            return node
        base = int(table.flat[0])
        steps = [int(table[tuple(unit)]) - base for unit in np.eye(len(used), dtype=int)]
        if (table != base + sum(map(np.multiply, axes, steps))).any():
            return node
        terms = (cast(var, dtype_of(node)) * n for var, n in zip(used, steps, strict=True) if n)
        return sum(terms, const(base, dtype_of(node)))

    return tvm_ffi.structural_map(expr, ((tirx.FloorDiv, tirx.FloorMod), fit))
