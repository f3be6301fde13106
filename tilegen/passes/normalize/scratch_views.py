"""Separates the views of a shared tile that only borrow its memory."""

from __future__ import annotations

from collections import defaultdict

from tilegen.ir.effects import accesses, own_accesses, replaces
from tilegen.ir.nodes import Block, Buffer, Copy, For, Gemm, If, Intrinsic, Stmt, While
from tilegen.ir.walk import blocks, swap_buffers, walk
from tilegen.passes.analysis.statements import is_opaque, jumps_out
from tilegen.passes.nodes import ThreadGroup
from tilegen.passes.program import Draft, TileProgram


def separate_scratch_views(program: TileProgram) -> TileProgram:
    """Make a tile of each view of shared memory, if no name reads what another has written.

    Authors view a dead tile as scratch to save memory, which `allocate` does anyway. But a tile
    that is viewed must lie in row-major order, so tensor cores would need a second copy of it.

    Needs nothing.
    Guarantees nothing for a tile that explicit asynchrony or a group of warps uses.

        shared keys: float16[32, 64]                   shared keys: float16[32, 64]
        shared sums: float32[16, 64] base=keys    =>   shared sums: float32[16, 64]
    """
    body, views = program.body, defaultdict[Buffer, dict[Buffer, None]](dict)
    for view in (access.region.buffer for access in accesses(*body)):
        if view.scope == "shared" and view.base and view.base not in program.layouts:
            views[view.base][view] = None
    if not views or any(map(is_opaque, walk(body))):
        return program
    draft = Draft.of(program)
    for base, borrowers in views.items():
        own = {view: draft.like(view) for view in borrowers}
        separate = tuple(swap_buffers(stmt, own) for stmt in body)
        sharing = _Sharing({base, *own.values()})
        sharing.after(separate, set())
        body = body if sharing.is_needed else separate
    return draft.finish(body)


class _Sharing:
    """Follows tiles that are one piece of memory, to find whether data passes between them."""

    def __init__(self, tiles: set[Buffer]) -> None:
        self._tiles, self.is_needed = tiles, False

    def after(self, block: Block, spoilt: set[Buffer]) -> set[Buffer]:
        """`spoilt` has the tiles in which another's data may lie."""
        for stmt in block:
            if any(access.buffer in self._tiles for access in accesses(stmt)):
                spoilt = self._statement(stmt, spoilt)
        return spoilt

    def _statement(self, stmt: Stmt, spoilt: set[Buffer]) -> set[Buffer]:
        is_loop = isinstance(stmt, For | While)
        used = own_accesses(stmt) if is_loop or isinstance(stmt, If) else accesses(stmt)
        written = {a.buffer for a in used if a.writes} & self._tiles
        spoilt = spoilt.union(*(self._tiles - {tile} for tile in written))
        self.is_needed |= any(a.reads and a.buffer in spoilt for a in used) or _is_unordered(stmt)
        if isinstance(stmt, If):
            return set().union(*(self.after(block, spoilt) for block in blocks(stmt)))
        if is_loop:
            (body,) = blocks(stmt)
            self.is_needed |= jumps_out(body)
            return spoilt | self.after(body, spoilt | self.after(body, spoilt))
        return spoilt - replaces(stmt) if len(written) == 1 else spoilt


def _is_unordered(stmt: Stmt) -> bool:
    """Whether its accesses may happen at other times than the text says."""
    is_asynchronous = isinstance(stmt, Copy | Gemm) and stmt.asynchronous
    is_addressed = isinstance(stmt, Intrinsic) and stmt.name != "atomic"
    return is_asynchronous or is_addressed or isinstance(stmt, ThreadGroup)
