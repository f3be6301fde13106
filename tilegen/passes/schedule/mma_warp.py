"""Blackwell's MMA warp: a role that does nothing but issue a loop's tcgen05 MMAs."""

from __future__ import annotations

from collections.abc import Iterator

from tvm import tirx

from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.targets import TMEM_COLUMNS, WARPGROUP_THREADS
from tilegen.ir.effects import access_counts, accesses, touched, writes
from tilegen.ir.expr import const, dtype_of, same
from tilegen.ir.nodes import Block, Buffer, For, Let, Parallel, Stmt
from tilegen.ir.walk import blocks, map_blocks, walk
from tilegen.layout.tmem import tmem_columns
from tilegen.passes.analysis.slicing import slice_for
from tilegen.passes.analysis.statements import jumps_out, split_roles
from tilegen.passes.analysis.taint import hidden_from_producers
from tilegen.passes.nodes import Mma, Producer, Ring, RingStep, ThreadGroup, Transfer, mbarriers
from tilegen.passes.program import Draft, TileProgram


def add_mma_warp(program: TileProgram) -> TileProgram:
    """Move each loop that only issues tcgen05 MMAs to a second added role, the issuer.

    The accumulator becomes one more ring: the issuer fills a version in tensor memory while the
    author's threads, which are now the epilogue's role, read out the one before.

    Needs `specialize_warps`, and `fold_clears`, so that the loop starts its sum afresh.
    Guarantees that the issuer is the second `Producer`.

                                          producer
        for k < 8                           acquire ring(c)
          mma c += a @ b clear=...    =>    for k < 8: mma c += a @ b clear=...
        load c -> registers                 commit ring(c)
                                          wait ring(c); load c -> registers; release ring(c)
    """
    draft, body = Draft.of(program), program.body
    roles, consumer = split_roles(body)
    if not roles or not draft.target.has_tcgen05 or draft.block.count % WARPGROUP_THREADS:
        return program
    uses, hidden = access_counts(*consumer), hidden_from_producers(draft, consumer)
    tiles = [buffer for buffer in uses if buffer.scope == "tmem"]
    columns = sum(tmem_columns(draft.layouts[t], packed_bits(t.dtype)) for t in tiles)
    moved: dict[Stmt, Block] = {}

    def visit(block: Block) -> Iterator[Stmt]:
        before: dict[Stmt, Stmt] = {}
        after: dict[Stmt, Stmt] = {}
        for position, stmt in enumerate(block):
            tile = _filled_by(stmt)
            rest = block[position + 1 :] if tile else ()
            readers = [later for later in rest if tile in touched(later)]
            if (
                tile
                and readers
                and all(isinstance(reader, Transfer) and reader.load for reader in readers)
                and sum(a.buffer is tile for a in accesses(stmt, *readers)) == uses[tile]
                and not any(map(hidden.reaches, walk([stmt])))
                and not jumps_out(rest)
            ):
                depth = 2 if 2 * columns <= TMEM_COLUMNS else 1
                full, empty = (
                    mbarriers(tile, "full", depth, 1),
                    mbarriers(tile, "empty", depth, draft.block.warps),
                )
                ring = Ring((tile,), depth, full, empty, generic=False)
                moved[stmt] = (
                    RingStep("acquire", ring, span=stmt.span),
                    stmt,
                    RingStep("commit", ring, span=stmt.span),
                )
                before[readers[0]] = RingStep("wait", ring, span=readers[0].span)
                after[readers[-1]] = RingStep("release", ring, span=readers[-1].span)
                draft.note(
                    "schedule",
                    f"{tile.name}: an issuer role, {depth} versions in tensor memory",
                    stmt.span,
                )
                continue
            yield from [before[stmt]] if stmt in before else []
            yield (
                map_blocks(stmt, visit)
                if blocks(stmt) and not isinstance(stmt, Parallel | ThreadGroup)
                else stmt
            )
            yield from [after[stmt]] if stmt in after else []

    rest = tuple(visit(consumer))
    if not moved:
        return program
    return draft.finish((*roles, Producer(slice_for(consumer, moved, private_arrays=True)), *rest))


def _filled_by(stmt: Stmt) -> Buffer | None:
    """The accumulator, if `stmt` is a loop that computes it afresh from tiles of its own rings."""
    if not isinstance(stmt, For):
        return None
    mmas = [inner for inner in stmt.body if isinstance(inner, Mma)]
    steps = [inner for inner in stmt.body if isinstance(inner, RingStep)]
    if not mmas or any(s not in (*mmas, *steps) and not isinstance(s, Let) for s in stmt.body):
        return None
    accumulator = mmas[0].c.buffer
    sources = {tile for step in steps if step.ring.released_by_commit for tile in step.ring.tiles}
    fresh = same(mmas[0].clear, tirx.EQ(stmt.var, const(0, dtype_of(stmt.var))))
    alone = touched(stmt).keys() == {accumulator, *sources} and writes(*mmas) == {accumulator}
    alike = len({mma.plan.instruction for mma in mmas}) == 1
    return accumulator if accumulator.scope == "tmem" and fresh and alone and alike else None
