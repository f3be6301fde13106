"""Finds a place for the bits of tiles that are viewed in another dtype or shape."""

from __future__ import annotations

from tilegen.ir.effects import accesses
from tilegen.ir.nodes import Buffer
from tilegen.ir.walk import swap_buffers
from tilegen.layout.core import Layout
from tilegen.passes.program import SLOW, Draft, TileProgram


def place_reinterpreted_fragments(program: TileProgram) -> TileProgram:
    """Move each fragment that is also viewed as another dtype to shared memory.

    Needs nothing.
    Guarantees that a view of a fragment has that fragment's dtype, and that whatever is viewed in
    shared memory lies there in row-major order, as its views do.

        fragment x: float32[64]                 =>    shared x: float32[64]
        fragment bits: int32[64] base=x               shared bits: int32[64] base=x
    """
    draft, body = Draft.of(program), program.body
    moved: dict[Buffer, Buffer] = {}
    views = dict.fromkeys(access.region.buffer for access in accesses(*body))
    for view in views:
        if view.scope == "fragment" and view.base and view.dtype != view.base.dtype:
            moved.setdefault(view.base, draft.like(view.base, scope="shared"))
            draft.note(
                SLOW, f"{view.base.name} is in shared memory, to be {view.dtype} too", view.span
            )
    for view in views:
        if view.base in moved:
            moved[view] = draft.like(view, scope="shared", base=moved[view.base])
        if (placed := moved.get(view, view)).scope == "shared" and placed.base:
            draft.layouts[placed.base] = Layout.dense(placed.base.whole().extents)
    return draft.finish(swap_buffers(stmt, moved) for stmt in body)
