"""Blackwell's MMA warp: a role that does nothing but issue a loop's tcgen05 MMAs."""

from __future__ import annotations

from collections.abc import Iterator

from tvm import tirx

from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.targets import TMEM_COLUMNS, WARPGROUP_THREADS
from tilegen.ir.effects import access_counts, accesses, own_accesses, touched, writes
from tilegen.ir.expr import const, dtype_of, same
from tilegen.ir.nodes import Block, Buffer, For, Let, Parallel, Stmt
from tilegen.ir.walk import blocks, find, map_blocks, walk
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
    roles, consumer = split_roles(program.body)
    if not roles or not program.target.has_tcgen05:
        return program
    draft = Draft.of(program)
    issuer = _Issuer(draft, consumer)
    rest = tuple(issuer.without_its_loops(consumer))
    if not issuer.moved:
        return draft.finish(program.body)
    role = Producer(slice_for(consumer, issuer.moved, private_arrays=True))
    return draft.finish((*roles, role, *rest))


class _Issuer:
    def __init__(self, draft: Draft, consumer: Block) -> None:
        self._draft = draft
        self._uses, self._hidden = access_counts(*consumer), hidden_from_producers(draft, consumer)
        tiles = [buffer for buffer in self._uses if buffer.scope == "tmem"]
        self._columns = sum(tmem_columns(draft.layouts[t], packed_bits(t.dtype)) for t in tiles)
        #: Each loop that it takes, with the steps of the accumulator's ring around it.
        self.moved: dict[Stmt, Block] = {}

    def without_its_loops(self, block: Block) -> Iterator[Stmt]:
        before: dict[Stmt, Stmt] = {}
        after: dict[Stmt, Stmt] = {}
        for position, stmt in enumerate(block):
            if isinstance(stmt, For) and any(isinstance(inner, Mma) for inner in stmt.body):
                tile, rest = find(stmt.body, Mma)[0].c.buffer, block[position + 1 :]
                why = _why_not_only_mmas(stmt) or self._why_not_handed_over(stmt, tile, rest)
                if not why:
                    ring, readers = self._take(stmt, tile), [s for s in rest if tile in touched(s)]
                    before[readers[0]] = RingStep("wait", ring, span=readers[0].span)
                    after[readers[-1]] = RingStep("release", ring, span=readers[-1].span)
                    continue
                self._draft.decline("issuer", why, stmt.span)
            yield from [before[stmt]] if stmt in before else []
            yield (
                map_blocks(stmt, self.without_its_loops)
                if blocks(stmt) and not isinstance(stmt, Parallel | ThreadGroup)
                else stmt
            )
            yield from [after[stmt]] if stmt in after else []

    def _why_not_handed_over(self, loop: For, tile: Buffer, rest: Block) -> str:
        """Why another role cannot run the loop, and pass its sum to the `rest` of the block."""
        readers = [later for later in rest if tile in touched(later)]
        if (
            not readers
            or not all(isinstance(reader, Transfer) and reader.load for reader in readers)
            or sum(a.buffer is tile for a in accesses(loop, *readers)) != self._uses[tile]
        ):
            return f"{tile.name} is used by more than this loop and the reads that follow it"
        if any(map(self._hidden.reaches, walk([loop]))) or jumps_out(rest):
            return "only the block's own threads can tell whether it runs, and for how long"
        if self._draft.block.count % WARPGROUP_THREADS:
            return f"the block's threads are no multiple of {WARPGROUP_THREADS}"
        return ""

    def _take(self, loop: For, tile: Buffer) -> Ring:
        depth = 2 if 2 * self._columns <= TMEM_COLUMNS else 1
        full = mbarriers(tile, "full", depth, 1)
        empty = mbarriers(tile, "empty", depth, self._draft.block.warps)
        ring = Ring((tile,), depth, full, empty, generic=False)
        self.moved[loop] = (
            RingStep("acquire", ring, span=loop.span),
            loop,
            RingStep("commit", ring, span=loop.span),
        )
        text = f"{tile.name}: an issuer role, {depth} versions in tensor memory"
        self._draft.note("schedule", text, loop.span)
        return ring


def _why_not_only_mmas(loop: For) -> str:
    """Nothing, if the loop just computes one accumulator afresh from tiles of its own rings."""
    first, *others = mmas = find(loop.body, Mma)
    if work := [stmt for stmt in loop.body if not isinstance(stmt, Mma | RingStep | Let)]:
        operands = touched(*mmas).keys()
        for stmt in (stmt for stmt in walk(work) if not isinstance(stmt, RingStep)):
            for access in (a for a in own_accesses(stmt) if a.buffer in operands):
                what = f"{'writes' if access.writes else 'reads'} {access.buffer.name}"
                return f"an issuer can only multiply, and {stmt.span} {what}"
        return f"an issuer can only multiply, and {work[0].span} is other work"
    total = first.c.buffer
    if second := next((mma for mma in others if mma.c.buffer is not total), None):
        return (
            f"an issuer fills one accumulator, and {second.span} adds to {second.c.buffer.name} "
            f"beside {total.name}. One product with the operands side by side would have one"
        )
    if total.scope != "tmem" or writes(*mmas) != {total}:
        return f"{total.name} is no whole tile of tensor memory"
    if not same(first.clear, tirx.EQ(loop.var, const(0, dtype_of(loop.var)))):
        return (
            f"the sum in {total.name} ({first.span}) does not start from zero just before the "
            "loop. Clear it there, and add its first value afterwards"
        )
    rings = [step.ring for step in find(loop.body, RingStep) if step.ring.released_by_commit]
    strays = touched(loop).keys() ^ {total, *(tile for ring in rings for tile in ring.tiles)}
    if strays:
        return f"{min(tile.name for tile in strays)} is not loaded by the producer in each trip"
    if len({mma.plan.instruction for mma in mmas}) > 1:
        return "its MMAs are different instructions"
    return ""
