"""Rewrites the many kinds of copy and reduction in terms of a few that can be laid out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import gcd, prod

from tvm import tirx

from tilegen.emitters.builder import flat_index
from tilegen.errors import CompileError, Span
from tilegen.hardware.targets import Threads
from tilegen.ir.effects import accesses, element, own_accesses, replaces, writes
from tilegen.ir.expr import (
    Expr,
    Load,
    Var,
    cast,
    conjunction,
    const,
    dtype_of,
    map_loads,
    same,
    variable,
)
from tilegen.ir.nodes import (
    Buffer,
    Copy,
    Intrinsic,
    Let,
    Parallel,
    Reduce,
    Region,
    Stmt,
    Store,
    buffer_of,
)
from tilegen.ir.walk import map_operands, rewrite, swap_buffers
from tilegen.passes.analysis.coalescing import coalesced, in_turns
from tilegen.passes.analysis.statements import is_intrinsic
from tilegen.passes.analysis.windows import window_of
from tilegen.passes.nodes import Transfer
from tilegen.passes.program import Draft, TileProgram


def decompose_tile_operations(program: TileProgram) -> TileProgram:
    """Turn each copy that touches registers, or changes a dtype, into a parallel loop.

    Needs `choose_emitters`, whose staging copies it takes too.
    Guarantees that a `Copy` is between a tensor and a shared tile of one dtype, that a `Reduce` is
    between whole fragments, that tensor memory meets registers only in `Transfer`s, and that no
    fragment is a view.

        copy total -> C[row :+ 64, 0 :+ 64]    =>    parallel i, j < (64, 64)
                                                       C[row + i, j] = cast(total[i, j], float16)
    """
    draft = Draft.of(program)
    body = rewrite(rewrite(program.body, lambda stmt: _expand(draft, stmt)), _through_views)
    draft.facts.learn(body)
    return draft.finish(body)


def _indices(region: Region, steps: Sequence[Var]) -> tuple[Expr, ...]:
    remaining = iter(steps)
    return tuple(
        start if extent == 1 else start + cast(next(remaining), dtype_of(start))
        for start, extent in zip(region.starts, region.extents, strict=True)
    )


def as_loop(
    src: Region, dst: Region, span: Span | None, *, add: bool = False, rows: Region | None = None
) -> Parallel:
    steps = tuple(variable("ijkl"[dim % 4]) for dim in range(len(src.shape)))
    value = cast(src.buffer.load(_indices(src, steps)), dst.buffer.dtype)
    place, names = _indices(dst, steps), []
    if rows:
        row = variable("row", rows.buffer.dtype)
        place, names = (row, *place[1:]), [Let(row, rows.buffer.load(steps[:1]), span=span)]
    move: Stmt = Store(dst.buffer, place, value, span=span)
    if add:
        move = Intrinsic("atomic", ("add", "relaxed", element(dst.buffer, place), value), span=span)
    return Parallel(steps, src.shape, (*names, move), span=span)


def copy_loop(program: TileProgram, copy: Copy, threads: Threads) -> Parallel:
    """A copy as a loop that is already laid out, for the stages after this one."""
    loop = _by_taps(program, copy)
    loop = loop or as_loop(copy.src, copy.dst, copy.span, add=copy.add, rows=copy.rows)
    layout = None if program.options.barriers else in_turns(loop, threads.warps, program.facts)
    return replace(loop, layout=layout or coalesced(loop, threads.warps, program.facts))


def _by_taps(program: TileProgram, copy: Copy) -> Parallel | None:
    """A load of patches whose last variable runs along one tap's channels, so it has vectors."""
    src, dst, facts = copy.src, copy.dst, program.facts
    if not src.buffer.patches or len(src.shape) < 2:
        return None
    (image, window), (height, width) = src.buffer.patches, src.shape
    *sides, channels = image.shape
    run = gcd(facts.divisor(channels), width, facts.divisor(src.starts[1]))
    if run == 1:
        return None
    i, tap, j = variable("i"), variable("tap"), variable("j")
    piece = tap if run < width else const(0)
    row, column = _indices(replace(src, starts=(src.starts[0], src.starts[1] // run)), (i, piece))
    at, exists = window.element((*sides, channels // run), row, column)
    load = image.load([*at[:3], at[3] * run + j])
    value = tirx.Select(conjunction(exists), load, const(0, image.dtype))
    store = Store(dst.buffer, _indices(dst, (i, piece * run + j)), value, span=copy.span)
    steps = {i: height, tap: width // run, j: run} if run < width else {i: height, j: run}
    return Parallel(tuple(steps), tuple(steps.values()), (store,), span=copy.span)


def _expand(draft: Draft, stmt: Stmt) -> Iterator[Stmt]:
    if isinstance(stmt, Copy):
        yield from _copy(draft, stmt)
    elif isinstance(stmt, Reduce):
        yield from _reduce(draft, stmt)
    elif isinstance(stmt, Parallel) and (addition := _as_addition(draft, stmt)):
        yield addition
    elif isinstance(stmt, Parallel):
        tiles = dict.fromkeys(a.region.buffer for a in accesses(stmt) if a.buffer.scope == "tmem")
        held = {tile: draft.like(tile, scope="fragment") for tile in tiles}
        loaded, stored = tiles.keys() - replaces(stmt), writes(stmt)
        yield from (
            Transfer(t.whole(), held[t], True, span=stmt.span) for t in tiles if t in loaded
        )
        yield swap_buffers(stmt, held)
        for tile in tiles:
            if tile.root in stored:
                yield Transfer(tile.whole(), held[tile], False, span=stmt.span)
    else:
        yield stmt


def _as_addition(draft: Draft, loop: Parallel) -> Copy | None:
    """A loop that only adds a whole shared tile to a tensor is a copy, which TMA can do."""
    (add, *others), steps = loop.body or [loop], list(loop.vars)
    if others or loop.layout or not is_intrinsic(add, "atomic") or add.result is not None:
        return None
    operation, order, place, value = add.args
    if (operation, order) != ("add", "relaxed") or not isinstance(value, Load):
        return None
    tile = buffer_of(value)
    if tile.scope != "shared" or tile.shape != loop.extents or not same(list(value.indices), steps):
        return None
    if not isinstance(place, Region) or (place.buffer.scope, place.buffer.dtype) != (
        "global",
        tile.dtype,
    ):
        return None
    window = window_of(place, loop, draft.facts)
    if not window or window.box.shape != tile.shape or not same(list(window.place), steps):
        return None
    return Copy(tile.whole(), window.box, add=True, span=add.span)


def _copy(draft: Draft, copy: Copy) -> Iterator[Stmt]:
    src, dst, span = copy.src, copy.dst, copy.span
    if {src.buffer.scope, dst.buffer.scope} == {"global", "shared"} and (
        src.buffer.dtype == dst.buffer.dtype
    ):
        yield copy
        return
    if copy.asynchronous:
        raise CompileError(
            f"TMA cannot copy {src.buffer.scope} {src.buffer.dtype} to {dst.buffer.scope} "
            f"{dst.buffer.dtype}\n"
            "It moves one dtype between a tensor and a shared tile. Use T.copy.",
            span,
        )

    if _may_overlap(draft, src, dst):
        # All the source is read before any of the destination is written.
        between = draft.like(src.buffer, scope="fragment", shape=src.shape or (1,)).whole()
        yield from _copy(draft, Copy(src, between, span=span))
        yield from _copy(draft, replace(copy, src=between))
        return

    def held(region: Region) -> Region:
        if region.buffer.scope != "tmem":
            return region
        return draft.like(region.buffer, scope="fragment", shape=region.extents).whole()

    source, destination = held(src), held(dst)
    if source is not src:
        yield Transfer(src, source.buffer, True, span=span)
    yield as_loop(source, destination, span, add=copy.add)
    if destination is not dst:
        yield Transfer(dst, destination.buffer, False, span=span)


def _may_overlap(draft: Draft, a: Region, b: Region) -> bool:
    if a.buffer is not b.buffer:
        return a.buffer.root is b.buffer.root
    for first, size, second, other in zip(a.starts, a.extents, b.starts, b.extents, strict=True):
        low, high = draft.facts.bounds(cast(second, "int64") - cast(first, "int64"))
        if low >= size or high <= -other:
            return False
    return True


def _reduce(draft: Draft, stmt: Reduce) -> Iterator[Stmt]:
    def whole(region: Region, shape: tuple[int, ...]) -> Region:
        buffer = region.buffer
        if buffer.scope == "fragment" and not buffer.base and buffer.shape == shape:
            return region
        return draft.like(buffer, scope="fragment", shape=shape).whole()

    extents = stmt.src.extents
    src = whole(stmt.src, extents)
    dst = whole(stmt.dst, (*extents[: stmt.dim], *extents[stmt.dim + 1 :]) or (1,))
    if src is not stmt.src:
        yield from _copy(draft, Copy(stmt.src, src, span=stmt.span))
    if dst is not stmt.dst and not stmt.clear:
        yield from _copy(draft, Copy(stmt.dst, dst, span=stmt.span))
    yield replace(stmt, src=src, dst=dst)
    if dst is not stmt.dst:
        yield from _copy(draft, Copy(dst, stmt.dst, span=stmt.span))


def _is_view(buffer: Buffer) -> bool:
    return buffer.scope == "fragment" and buffer.base is not None


def _in_base(view: Buffer, indices: Sequence[Expr]) -> Region:
    """Dimensions at either end that the view leaves alone keep their plain indices."""
    assert view.base
    old, new = view.base.shape, view.shape
    head = tail = 0
    while head < min(len(old), len(new)) - 1 and old[head] == new[head]:
        head += 1
    while head + tail < min(len(old), len(new)) - 1 and old[-1 - tail] == new[-1 - tail]:
        tail += 1
    middle = slice(head, -tail or None)
    flat = flat_index(replace(view, shape=new[middle]), indices[middle])
    sizes = old[middle]
    split = [flat // prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
    split[1:] = [index % size for index, size in zip(split[1:], sizes[1:], strict=True)]
    return element(view.base, (*indices[:head], *split, *indices[len(indices) - tail :]))


def _through_views(stmt: Stmt) -> list[Stmt]:
    def load(node: Expr) -> Expr:
        if not _is_view(view := buffer_of(node)):
            return node
        place = _in_base(view, list(node.indices))
        return place.buffer.load(place.starts)

    def region(arg: Expr | Region | str) -> Expr | Region | str:
        if isinstance(arg, Region) and _is_view(arg.buffer):
            return _in_base(arg.buffer, arg.starts)
        return arg

    if not any(_is_view(access.region.buffer) for access in own_accesses(stmt)):
        return [stmt]
    stmt = map_operands(stmt, lambda expr: map_loads(expr, load))
    if isinstance(stmt, Store) and _is_view(stmt.buffer):
        place = _in_base(stmt.buffer, stmt.indices)
        return [replace(stmt, buffer=place.buffer, indices=place.starts)]
    if isinstance(stmt, Intrinsic):
        return [replace(stmt, args=tuple(map(region, stmt.args)))]
    return [stmt]
