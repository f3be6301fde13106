"""Gives zeros to registers that a kernel reads before it sets them.

A sum that its author forgot to clear is undefined in CUDA, yet often comes out right under other
compilers, so such kernels are in use. Here they are right by rule.
"""

from __future__ import annotations

from collections.abc import Iterator

from tilegen.ir.effects import accesses, own_accesses
from tilegen.ir.expr import const, is_lazy, loads_in
from tilegen.ir.nodes import (
    Block,
    Buffer,
    For,
    Gemm,
    If,
    Intrinsic,
    Stmt,
    buffer_of,
)
from tilegen.ir.walk import blocks, expressions, map_blocks
from tilegen.passes.nodes import ThreadGroup, fill
from tilegen.passes.program import Draft, TileProgram


def clear_unset_tiles(program: TileProgram) -> TileProgram:
    """Clear each fragment or private array whose first use surely reads it.

    Needs `form_thread_groups`, so that a role clears its own tiles.
    Guarantees nothing for a tile whose first use is under a branch in a loop, since an earlier trip
    may have set it.

        for k < 8                      parallel i: total[i] = 0
          parallel i:            =>    for k < 8
            total[i] += X[k, i]          parallel i: total[i] += X[k, i]
    """
    draft, seen = Draft.of(program), set[Buffer]()

    def cleared(block: Block) -> Iterator[Stmt]:
        for stmt in block:
            if isinstance(stmt, If | ThreadGroup):
                seen.update(access.buffer for access in own_accesses(stmt))
                yield map_blocks(stmt, cleared)
                continue
            for tile, span in [(tile, s.span) for tile, s in _read_unset(stmt, seen)]:
                draft.note("layout", f"{tile.name} is cleared, since it is read unset", span)
                draft.facts.learn([clearing := _clearing(tile, stmt)])
                yield clearing
            yield stmt

    body = tuple(cleared(program.body))
    return program if body == program.body else draft.finish(body)


def _read_unset(stmt: Stmt, seen: set[Buffer]) -> Iterator[tuple[Buffer, Stmt]]:
    # `check_accumulators` refuses a GEMM that adds to nothing.
    if isinstance(stmt, If | ThreadGroup | Intrinsic | Gemm):
        seen.update(access.buffer for access in accesses(stmt))
        return
    loads = ((whole, load) for whole in expressions(stmt) for load in loads_in(whole))
    for access in own_accesses(stmt):
        tile = access.buffer
        if tile not in seen and access.reads and tile.scope in ("fragment", "local"):
            seen.update(buffer_of(load).root for whole, load in loads if is_lazy(whole, load))
            if tile not in seen:
                yield tile, stmt
        seen.add(tile)
    for inner in (inner for block in blocks(stmt) for inner in block):
        yield from _read_unset(inner, seen)


def _clearing(tile: Buffer, before: Stmt) -> Stmt:
    loop = fill(tile, lambda *_: const(0, tile.dtype), before.span)
    if tile.scope == "fragment":
        return loop
    (stmt,) = loop.body
    for var, extent in zip(loop.vars[::-1], loop.extents[::-1], strict=True):
        stmt = For(var, const(extent), (stmt,), "unroll", span=before.span)
    return stmt
