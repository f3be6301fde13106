"""Starts a sum of products from zero, and adds the accumulator's first value afterwards.

An asynchronous MMA can discard its accumulator, and then needs nothing of the threads. One that
must add to a first value waits for them to work it out, and on Blackwell to store it in tensor
memory, which ties the MMAs of one tile to the epilogue of the last.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tvm import tirx

from tilegen.hardware.atoms import F32
from tilegen.ir.effects import accesses, own_accesses, reads, replaces, touched, writes
from tilegen.ir.expr import Expr, cast, const, constant, dtype_of, is_zero
from tilegen.ir.nodes import (
    Block,
    Buffer,
    Copy,
    For,
    Gemm,
    If,
    Intrinsic,
    Let,
    Parallel,
    Stmt,
    Store,
    While,
)
from tilegen.ir.walk import blocks, contains, map_blocks, rewrite, walk
from tilegen.passes.analysis.statements import has_signals, jumps_out, zeroed_by
from tilegen.passes.analysis.windows import load_from
from tilegen.passes.nodes import Barrier, ThreadGroup, fill
from tilegen.passes.program import Draft, TileProgram


def defer_initial_values(program: TileProgram) -> TileProgram:
    """Move the fill of an accumulator after the GEMMs that only add to it, as an addition.

    Needs asynchronous MMAs, and fast math unless the sum is of integers. A fill crosses a whole
    loop only for tcgen05, since registers hold a first value at no cost.
    Guarantees that nothing which the fill reads changes on its way, and that a fill with zeros and
    infinities becomes a mask.

        s[i, j] = select(i >= j, 0, -inf)          s[i, j] = 0
        gemm c=s, ...                        =>    gemm c=s, ...
                                                   s[i, j] = select(i >= j, s[i, j], -inf)
    """
    target = program.target
    if not (target.has_wgmma or target.has_tcgen05) or not contains(program.body, Gemm):
        return program
    if has_signals(*program.body):
        return program
    draft = Draft.of(program)
    return draft.finish(_deferred(draft, program.body, in_loop=False))


def _deferred(draft: Draft, block: Block, *, in_loop: bool) -> Block:
    result: list[Stmt] = []
    after: dict[int, list[Stmt]] = defaultdict(list)
    users: dict[Buffer, list[int]] = defaultdict(list)
    for position, stmt in enumerate(block):
        for buffer in touched(stmt):
            users[buffer].append(position)
    for position, stmt in enumerate(block):
        total = _filled_by(draft, stmt)
        later = users[total][users[total].index(position) + 1 :] if total else []
        if total and (last := _end_of_sum(draft, block, position, total, later, in_loop=in_loop)):
            text = f"the sum in {total.name} starts from zero, and its first value is added last"
            draft.note("schedule", text, stmt.span)
            after[last].append(_addition(draft, stmt, total))
            stmt = _clearing(draft, stmt, total)
        elif not isinstance(stmt, Parallel):
            inside = in_loop or isinstance(stmt, For | While)
            stmt = map_blocks(stmt, partial(_deferred, draft, in_loop=inside))
        result += [stmt, *after[position]]
    return tuple(result)


def _filled_by(draft: Draft, stmt: Stmt) -> Buffer | None:
    """The fragment, if all that the statement does is to give it a value that could wait."""
    if not isinstance(stmt, Parallel | Copy) or len(written := writes(stmt)) != 1:
        return None
    (total,) = written
    exact = total.dtype == "int32" or (total.dtype == F32 and draft.options.fast_math)
    if total.scope != "fragment" or not exact or total not in replaces(stmt) or zeroed_by(stmt):
        return None
    if isinstance(stmt, Parallel) and not (
        math.prod(stmt.extents) == total.size and _stores_once(stmt.body)
    ):
        return None
    # Another tile of registers would have to outlive the sum.
    crowded = any(b.scope in ("fragment", "tmem") and b.size >= total.size for b in reads(stmt))
    crowded |= not draft.options.extra_tiles and any(b.scope == "shared" for b in reads(stmt))
    return None if crowded else total


def _stores_once(body: Block) -> bool:
    """Whether every path through the body names some values, and then makes one store."""
    if not body or not all(isinstance(stmt, Let) for stmt in body[:-1]):
        return False
    if isinstance(last := body[-1], If):
        return _stores_once(last.then) and _stores_once(last.otherwise)
    return isinstance(last, Store)


def _end_of_sum(
    draft: Draft, block: Block, start: int, total: Buffer, users: list[int], *, in_loop: bool
) -> int:
    """The position of the last statement that the fill at `start` can and should follow, or 0."""
    last, inputs = start, reads(block[start])
    for position in users:
        passed = block[last + 1 : position + 1]
        if not _only_adds(block[position], total):
            break
        if not _can_pass(draft, passed, inputs):
            return 0
        last = position
    sums = [block[position] for position in users if position <= last]
    pays = draft.target.has_tcgen05 or (in_loop and not contains(sums, For))
    return last if sums and pays else 0


def _only_adds(stmt: Stmt, total: Buffer) -> bool:
    """Whether the statement touches the fragment only as the accumulator of GEMMs."""
    if isinstance(stmt, Gemm):
        uses = [access for access in accesses(stmt) if access.buffer is total]
        return stmt.c.buffer is total and constant(stmt.clear) == 0 and len(uses) == 1
    if not isinstance(stmt, For | If) or any(a.buffer is total for a in own_accesses(stmt)):
        return False
    inside = (inner for body in blocks(stmt) for inner in body)
    return all(_only_adds(inner, total) for inner in inside if total in touched(inner))


def _can_pass(draft: Draft, passed: Block, inputs: set[Buffer]) -> bool:
    """Whether a statement that reads `inputs` always runs after these, and reads the same."""
    if jumps_out(passed) or not inputs.isdisjoint(writes(*passed)):
        return False
    # A sync or an atomic may tell other threads, or blocks, that the inputs are theirs to change.
    changing = any(b.scope == "shared" or b.address is not None for b in inputs)
    changing |= not inputs.isdisjoint(draft.written)
    telling = (s for s in walk(passed) if isinstance(s, Intrinsic | Barrier | ThreadGroup))
    return not (changing and any(telling))


def _clearing(draft: Draft, stmt: Stmt, total: Buffer) -> Parallel:
    loop = fill(total, lambda *_: const(0, total.dtype), stmt.span)
    draft.facts.learn([loop])
    return loop


def _addition(draft: Draft, stmt: Stmt, total: Buffer) -> Parallel:
    if isinstance(stmt, Copy):
        stmt = _as_loop(stmt, total)
        draft.facts.learn([stmt])
    assert isinstance(stmt, Parallel)

    def add(inner: Stmt) -> Iterator[Stmt]:
        if isinstance(inner, Store):
            inner = replace(inner, value=_plus(total.load(inner.indices), inner.value))
        yield inner

    return replace(stmt, body=rewrite(stmt.body, add))


def _as_loop(copy: Copy, total: Buffer) -> Parallel:
    def element(*place: Expr) -> Expr:
        steps = (index for index, size in zip(place, total.shape, strict=True) if size != 1)
        return cast(load_from(copy.src, steps), total.dtype)

    return fill(total, element, copy.span)


def _plus(products: Expr, first: Expr) -> Expr:
    if dtype_of(products) == "int32":
        # The products alone may wrap where the whole sum does not.
        return cast(tirx.Add(cast(products, "uint32"), cast(first, "uint32")), "int32")
    masked = _masked(products, first)
    return tirx.Add(products, _signed_zeros(first)) if masked is None else masked


def _masked(products: Expr, first: Expr) -> Expr | None:
    """The sum with no addition, if the first value only chooses among zeros and infinities."""
    if isinstance(first, tirx.Select):
        sides = [_masked(products, side) for side in (first.true_value, first.false_value)]
        return None if any(side is None for side in sides) else tirx.Select(first.condition, *sides)
    if isinstance(first, tirx.FloatImm) and math.isinf(first.value):
        return first
    return products if is_zero(first) else None


def _signed_zeros(first: Expr) -> Expr:
    """Adding -0 changes nothing, so NVRTC drops it in the trips that a mask leaves alone."""
    if isinstance(first, tirx.Select):
        sides = map(_signed_zeros, (first.true_value, first.false_value))
        return tirx.Select(first.condition, *sides)
    return const(-0.0, F32) if is_zero(first) else first
