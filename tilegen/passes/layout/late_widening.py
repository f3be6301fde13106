"""Finds a row's extreme while its 16-bit values are still two to a register."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tvm import tirx

from tilegen.emitters.thread.shuffles import compares_pairs
from tilegen.hardware.atoms import F32
from tilegen.ir.effects import replaces, touched
from tilegen.ir.expr import Load, cast, dtype_of
from tilegen.ir.nodes import Block, Parallel, Stmt, Store
from tilegen.ir.walk import contains, map_blocks
from tilegen.passes.analysis.statements import jumps_out
from tilegen.passes.nodes import Fold, Mma, fill
from tilegen.passes.program import Draft, TileProgram


def widen_after_extremes(program: TileProgram) -> TileProgram:
    """Delay the widening of a loaded fragment until after its maximum or minimum is taken.

    Needs `insert_conversions`, so that the load and the reduction have one layout.
    Guarantees the same values. Half as many comparisons then stand between the load and the
    reduction's barrier, and no conversion.

        x[j] = float32(X[j])          x_narrow[j] = X[j]
        fold max x -> m         =>    fold max x_narrow -> m
        x[j] -= m                     x[j] = float32(x_narrow[j]); x[j] -= m
    """
    if contains(program.body, Mma):
        return program  # The scheduler knows such a loop's operations as they were written.
    draft = Draft.of(program)

    def visit(block: Block) -> Iterator[Stmt]:
        rest = list(block)
        while rest:
            stmt = rest.pop(0)
            if type(stmt) is Parallel and (store := _widening(stmt)):
                yield _narrowed(draft, stmt, store, rest)
            else:
                yield stmt if isinstance(stmt, Parallel) else map_blocks(stmt, visit)

    return draft.finish(visit(program.body))


def _widening(loop: Parallel) -> Store | None:
    """The loop's store, if it only fills a float32 fragment with what it loads."""
    if len(loop.body) != 1 or not isinstance(store := loop.body[0], Store):
        return None
    wide, value = store.buffer, store.value
    if (wide.scope, wide.dtype) != ("fragment", F32) or wide not in replaces(loop):
        return None
    return store if isinstance(value, tirx.Cast) and isinstance(value.value, Load) else None


def _narrowed(draft: Draft, loop: Parallel, store: Store, rest: list[Stmt]) -> Parallel:
    """The loop as it now is. `rest` has the statements that follow it, and is changed to suit."""
    wide, load, layout = store.buffer, store.value.value, draft.layouts[store.buffer]
    users = [n for n, stmt in enumerate(rest) if wide in touched(stmt)]
    if len(users) < 2 or not isinstance(fold := rest[users[0]], Fold) or fold.src is not wide:
        return loop
    is_reached = not jumps_out(tuple(rest[: users[1]]))
    if not (is_reached and compares_pairs(fold.kind, dtype_of(load), layout, fold.dim)):
        return loop
    narrow = draft.like(wide, name=f"{wide.name}_narrow", dtype=dtype_of(load))
    draft.layouts[narrow] = layout
    widen = fill(wide, lambda *place: cast(narrow.load(place), F32), loop.span, layout)
    draft.facts.learn_from(widen)
    rest[users[0]] = replace(fold, src=narrow)
    rest.insert(users[1], widen)
    return replace(loop, body=(replace(store, buffer=narrow, value=load),))
