"""Cuts the expansion of a quantised operand in two along K, so that half runs under an MMA.

A wgmma owns the registers of its left operand until it has been waited for. With one fragment for a
whole trip, a warpgroup would expand and multiply by turns.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilegen.emitters.mma.protocol import InRegisters
from tilegen.emitters.thread.pairs import HALVES
from tilegen.emitters.thread.two_wide import expands_codes
from tilegen.ir.effects import access_counts, accesses, replaces
from tilegen.ir.expr import FALSE, Expr, substitute, variables_in
from tilegen.ir.nodes import Block, Parallel, Region, Stmt, Store
from tilegen.ir.walk import map_blocks
from tilegen.passes.analysis.statements import is_wgmma
from tilegen.passes.mma.plans import replanned
from tilegen.passes.nodes import Mma, fill
from tilegen.passes.program import Draft, TileProgram

#: With fewer columns an MMA is too short to hide anything, and with less of K a half is.
_FEWEST_COLUMNS, _LEAST_DEPTH = 64, 128


def halve_expansions(program: TileProgram) -> TileProgram:
    """Expand and multiply each half of K by itself, where a wgmma reads what a loop expands.

    Needs `stage_side_loads`, so that the halves share their boxes of codes and of scales.
    Guarantees the same products in the same order.

        w[n, j] = f(codes[n, j // 2])          w_0[n, j] = f(codes[n, j // 2])
        mma c += w @ x                  =>     mma c += w_0 @ x[0 :+ 128, 0 :+ 64]
                                               w_64[n, j] = f(codes[n, (j + 64) // 2])
                                               mma c += w_64 @ x[0 :+ 128, 64 :+ 64]
    """
    if not program.target.has_wgmma or program.options.overlap is False:
        return program
    draft, uses = Draft.of(program), access_counts(*program.body)

    def visit(block: Block) -> Iterator[Stmt]:
        done: list[Stmt] = []
        for stmt in block:
            halves = []
            if done and is_wgmma(stmt) and uses[stmt.a.buffer] == 2:
                halves = list(_halves(draft, done[-1], stmt))
            if halves:
                done[-1:] = halves
            else:
                done.append(stmt if isinstance(stmt, Parallel) else map_blocks(stmt, visit))
        yield from done

    body = tuple(visit(program.body))
    return program if body == program.body else draft.finish(body)


def _halves(draft: Draft, loop: Stmt, mma: Mma) -> Iterator[Stmt]:
    whole, depth = mma.a.buffer, mma.plan.k // 2
    if not isinstance(loop, Parallel) or replaces(loop) != {whole} or len(loop.body) != 1:
        return
    (store,), columns = loop.body, mma.plan.c.layout.shape[1]
    if not isinstance(store, Store) or not expands_codes(store.value) or mma.asynchronous:
        return
    # Each half of B starts at a whole row of the widest swizzle.
    if mma.plan.k % _LEAST_DEPTH or columns < _FEWEST_COLUMNS or mma.dims[0] != (0, 1):
        return
    plan = replanned(draft, mma, k=depth)
    if not plan or not isinstance(plan.a, InRegisters) or plan.a.dtype not in HALVES:
        return
    layout, (row, k), along = plan.a.layout, store.indices, mma.dims[1][1]
    held = (a.region.starts for a in accesses(loop) if a.reads and a.buffer.scope == "fragment")
    if draft.layouts[whole] != loop.layout or any(k in variables_in(i) for at in held for i in at):
        return
    for first in (0, depth):
        # As another value of the same tile, it would wait for the MMA of the first.
        half = draft.like(whole, name=f"{whole.name}_{first}", shape=layout.shape)
        draft.layouts[half] = layout

        def element(i: Expr, j: Expr, first: int = first) -> Expr:
            return substitute(store.value, {row: i, k: j + first})

        draft.facts.learn([filling := fill(half, element, loop.span, layout)])
        starts, extents = list(mma.b.starts), list(mma.b.extents)
        starts[along], extents[along] = starts[along] + first, depth
        b = Region(mma.b.buffer, tuple(starts), tuple(extents))
        clear = FALSE if first else mma.clear
        yield from (filling, replace(mma, a=half.whole(), b=b, plan=plan, clear=clear))
