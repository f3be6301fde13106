"""Tells L2 which loads will not be read again, so that it keeps those that will."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod

import numpy as np

from tilegen.hardware.dtypes import packed_bits
from tilegen.ir.effects import access_counts
from tilegen.ir.evaluate import evaluate
from tilegen.ir.expr import Var, variables_in
from tilegen.ir.nodes import Block, For, Region, Stmt, While
from tilegen.ir.walk import blocks, rewrite
from tilegen.passes.analysis.sampling import TYPICAL_SIZE
from tilegen.passes.nodes import BulkCopy
from tilegen.passes.program import Draft, TileProgram

#: How many values of one index are tried, and of all together.
_MOST_VALUES, _MOST_POINTS = 16, 4096


def hint_streamed_loads(program: TileProgram) -> TileProgram:
    """Give `evict_first` to a large tensor that is loaded once, beside one that is loaded again.

    The weights of a GEMM with one row of tiles are such a tensor. Nothing gets `evict_last`, whose
    lines would outlast the kernel and crowd the next one.

    Needs `schedule_loops`, for the rings' loads, and the block indices that the author wrote.
    Guarantees that an author's own policy stays.

        tma A[0 :+ 16, k] -> a                =>    tma A[0 :+ 16, k] -> a
        tma B[k, bx * 128 :+ 128] -> b              tma B[k, bx * 128 :+ 128] -> b, evict_first
    """
    draft, kernel = Draft.of(program), program.kernel
    axes = zip(kernel.blocks, kernel.grid, strict=True)
    loads = dict(_loads(draft, program.body, {v: draft.facts.bounds(n)[1] for v, n in axes}))
    if not any(_is_shared(copy.src, counts) for copy, counts in loads.items()):
        return program
    uses, hinted = access_counts(*program.body), dict[Stmt, Stmt]()
    for copy, counts in loads.items():
        tensor = copy.src.buffer
        size = prod(draft.facts.bounds(n)[1] for n in tensor.shape) * packed_bits(tensor.dtype) // 8
        if tensor.eviction or tensor.patches or uses[tensor.root] > 1 or not counts:
            continue
        if 2 * size > draft.target.machine.l2_bytes and _is_read_once(draft, copy.src, counts):
            view = draft.keep(replace(tensor, base=tensor.root, eviction="evict_first"))
            hinted[copy] = replace(copy, src=replace(copy.src, buffer=view))
            draft.note("schedule", f"{tensor.name}: evict_first, since it is read once", copy.span)
    return draft.finish(rewrite(program.body, lambda stmt: [hinted.get(stmt, stmt)]))


def _loads(
    draft: Draft, block: Block, counts: Mapping[Var, int]
) -> Iterator[tuple[BulkCopy, Mapping[Var, int]]]:
    """Each load into a ring, with the most values of each index that counts its runs."""
    for stmt in block:
        if isinstance(stmt, BulkCopy) and stmt.ring:
            yield stmt, {var: count for var, count in counts.items() if count > 1}
        elif not isinstance(stmt, While):
            own = {stmt.var: draft.facts.bounds(stmt.extent)[1]} if isinstance(stmt, For) else {}
            for body in blocks(stmt):
                yield from _loads(draft, body, {**counts, **own})


def _is_shared(box: Region, counts: Mapping[Var, int]) -> bool:
    """Whether it surely is the same box for all values of some index."""
    used = set().union(*map(variables_in, box.starts))
    return not counts.keys() <= used


def _is_read_once(program: TileProgram, box: Region, counts: Mapping[Var, int]) -> bool:
    """Whether the boxes are apart in the first few values of every index. Data counts as fixed."""
    sizes = dict.fromkeys(program.symbols, np.int64(TYPICAL_SIZE))
    most = min(_MOST_VALUES, int(_MOST_POINTS ** (1 / max(len(counts), 1))))
    points = np.indices([min(count, most) for count in counts.values()]).reshape(len(counts), -1)
    values = sizes | dict(zip(counts, points, strict=True))
    sides = zip(box.starts, box.extents, strict=True)
    places = [evaluate(start, values, 0) // extent + 0 * points[0] for start, extent in sides]
    return bool(np.unique(places, axis=1).shape[1] == points.shape[1])
