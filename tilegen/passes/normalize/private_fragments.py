"""Finds the fragments that a kernel uses as an array for each thread."""

from __future__ import annotations

from collections.abc import Iterator

from tilegen.ir.effects import accesses, own_accesses, touched
from tilegen.ir.expr import const
from tilegen.ir.nodes import Block, Buffer, For, If, Intrinsic, Let, Parallel, Stmt, Store, While
from tilegen.ir.walk import blocks, rewrite, swap_buffers
from tilegen.passes.analysis.taint import Taint, divergence, diverges
from tilegen.passes.nodes import ThreadGroup
from tilegen.passes.program import Draft, TileProgram


def make_fragments_private(program: TileProgram) -> TileProgram:
    """Give each thread its own copy of a fragment in which threads keep different values.

    TileLang replicates a fragment that is indexed outside parallel loops, so its programs use one
    where `T.alloc_local` is meant. As one tile for the block, it would be a race.

    Needs `form_thread_groups`.
    Guarantees nothing for a fragment that any tile operation but a fill uses.

        fragment sum: float32[2]                 local sum: float32[2]
        parallel i < 2: sum[i] = 0.0       =>    for i < 2: sum[i] = 0.0
        sum[0] = sum[0] + A[thread]              sum[0] = sum[0] + A[thread]
    """
    while candidates := _used_by_threads_alone(program.body) - program.layouts.keys():
        taint = divergence(program, program.body)
        found = dict.fromkeys(_contended(program.body, program.body, candidates, taint, program))
        if not found:
            break
        # What is loaded from these now differs between threads, and may be stored in another.
        program = _made_private(program, list(found))
    return program


def _filled(stmt: Stmt) -> Buffer | None:
    """The fragment that a loop sets, if it does nothing else and reads no tile."""
    if isinstance(stmt, Parallel) and len(stmt.body) == 1 and len(accesses(stmt)) == 1:
        return stmt.body[0].buffer if isinstance(stmt.body[0], Store) else None
    return None


def _used_by_threads_alone(body: Block) -> set[Buffer]:
    stored, excluded = set[Buffer](), set[Buffer]()
    pending = list(body)
    while pending:
        stmt = pending.pop()
        if isinstance(stmt, Store | Let | If | For | While | ThreadGroup):
            pending += [inner for block in blocks(stmt) for inner in block]
            stored.update(a.buffer for a in own_accesses(stmt) if a.writes)
        elif isinstance(stmt, Intrinsic):
            excluded.update(a.buffer for a in own_accesses(stmt) if a.writes)
        elif not _filled(stmt):
            excluded.update(touched(stmt))
    excluded.update(a.buffer for a in accesses(*body) if a.region.buffer.base)
    return {buffer for buffer in stored - excluded if buffer.scope == "fragment"}


def _contended(
    block: Block, branch: Block, candidates: set[Buffer], taint: Taint, program: TileProgram
) -> Iterator[Buffer]:
    """Those in which all threads of a `branch` store their own values at one place.

    Nothing outside the branch may read it, for that could be one thread's news for the others.
    """
    for stmt in block:
        if isinstance(stmt, Store) and stmt.buffer in candidates:
            is_contended = taint.of(stmt.value) and not any(map(taint.of, stmt.indices))
            if is_contended and _loads(stmt.buffer, branch) == _loads(stmt.buffer, program.body):
                yield stmt.buffer
        elif not isinstance(stmt, Parallel):
            is_branch = isinstance(stmt, ThreadGroup) or diverges(stmt, taint)
            for inner in blocks(stmt):
                yield from _contended(
                    inner, inner if is_branch else branch, candidates, taint, program
                )


def _loads(buffer: Buffer, block: Block) -> int:
    return sum(access.reads for access in accesses(*block) if access.buffer is buffer)


def _made_private(program: TileProgram, fragments: list[Buffer]) -> TileProgram:
    draft = Draft.of(program)
    private = {fragment: draft.like(fragment, scope="local") for fragment in fragments}

    def serial(stmt: Stmt) -> Block:
        if not isinstance(stmt, Parallel) or _filled(stmt) not in private:
            return (stmt,)
        body = stmt.body
        for var, extent in reversed(list(zip(stmt.vars, stmt.extents, strict=True))):
            body = (For(var, const(extent), body, "unroll", span=stmt.span),)
        return body

    for fragment in fragments:
        draft.note("layout", f"each thread has its own {fragment.name}", fragment.span)
    return draft.finish(swap_buffers(stmt, private) for stmt in rewrite(program.body, serial))
