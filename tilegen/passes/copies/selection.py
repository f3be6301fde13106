"""Instruction selection for the copies that no ring took."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from tvm import tirx

from tilegen.emitters.copy.protocol import TmaPlan
from tilegen.errors import CompileError
from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.targets import Threads
from tilegen.ir.effects import access_counts, independent, writes
from tilegen.ir.expr import as_expr, conjunction, const, constant, dtype_of
from tilegen.ir.nodes import Block, Buffer, Copy, If, Intrinsic, Parallel, Region, Stmt
from tilegen.ir.printer import show
from tilegen.ir.walk import find, map_blocks, walk
from tilegen.passes.analysis.sites import threads_inside
from tilegen.passes.analysis.statements import is_opaque, orders_memory, rings_in, split_roles
from tilegen.passes.analysis.tma import copy_plan, tma_plan, with_plug_ins
from tilegen.passes.layout.decomposition import copy_loop
from tilegen.passes.nodes import AsyncLoop, BulkCopy, Ring, RingStep, recast
from tilegen.passes.program import Draft, TileProgram

#: Types that a TMA reduction can add (PTX ISA 9.7.9.25.5.3).
_BULK_ADDS = ("float16", "bfloat16", "float32", "int32", "uint32", "uint64")
#: Each load is compared with those that it joins in flight.
_MOST_LOADS = 32


def choose_copies(program: TileProgram) -> TileProgram:
    """Give a store to TMA where that is safe, a load to cp.async, and any other copy to a loop.

    Needs `stage_stores`, and the rings, whose tiles are about to be refilled.
    Guarantees that every copy that remains is a `BulkCopy`.

        copy Q[...] -> q                 async parallel i, j: q[i, j] = Q[...]
        ...                        =>    commit ring(q); wait ring(q)
        copy C_staged -> C[...]          ...
                                         tma C_staged -> C[...]
    """
    draft = Draft.of(program)
    return draft.finish(_Copies(draft, program.body).block(program.body, program.block))


def bulk_add_targets(program: TileProgram, boxes: list[Region]) -> set[Buffer]:
    """The tensors that TMA could add to, if the loops that add to these boxes were copies."""
    body = program.body
    if not (program.target.has_tma and program.options.tma):
        return set()
    if any(map(_may_signal_other_blocks, walk(body))):
        return set()
    adds = [*boxes, *(copy.dst for copy in find(body, Copy) if copy.add)]
    uses, counts = access_counts(*body), Counter(box.buffer for box in adds)
    early = {b.buffer for b in boxes if any(program.facts.bounds(at)[0] < 0 for at in b.starts)}
    alone = {tensor for tensor, count in counts.items() if uses[tensor.root] == count}
    return {tensor for tensor in alone - early if tensor.dtype in _BULK_ADDS}


def _may_signal_other_blocks(stmt: Stmt) -> bool:
    if not isinstance(stmt, Intrinsic):
        return False
    counts = stmt.name == "atomic" and stmt.result is not None
    return (
        counts
        or orders_memory(stmt)
        or is_opaque(stmt)
        or stmt.name in ("sync_grid", "sync_cluster")
    )


def _plain(tensor: Buffer) -> Buffer:
    """The tensor without its cache hint."""
    return tensor if tensor.is_reshaped else tensor.root


def _stores_in(block: Block) -> Counter[tuple[Buffer, bool]]:
    return Counter((_plain(copy.dst.buffer), copy.add) for copy in find(block, Copy))


def _rivals(block: Block, skipped: Block) -> Iterator[tuple[Stmt, Block]]:
    """For each copy, what a block that runs it never runs: the other arms of its branches."""
    for stmt in block:
        if isinstance(stmt, If):
            yield from _rivals(stmt.then, (*skipped, *stmt.otherwise))
            yield from _rivals(stmt.otherwise, (*skipped, *stmt.then))
        elif skipped:
            yield from ((copy, skipped) for copy in find([stmt], Copy))


class _Copies:
    def __init__(self, draft: Draft, body: Block) -> None:
        self._draft, self._uses, self._stores = draft, access_counts(*body), _stores_in(body)
        self._rivals = dict(_rivals(body, ()))
        self._signals = any(map(_may_signal_other_blocks, walk(body)))
        self._teams = {draft.block, *(role.threads for role in split_roles(body)[0])}
        self._in_rings = {tile for ring in rings_in(body) for tile in ring.tiles}

    def block(self, block: Block, threads: Threads) -> Block:
        """Loads in a row are in flight together, through a ring of one slot."""
        result: list[Stmt] = []
        loading: list[Stmt] = []

        def finish_loads() -> Iterator[Stmt]:
            if loading:
                ring = Ring(tuple(dict.fromkeys(tile for s in loading for tile in writes(s))), 1)
                yield RingStep("commit", ring, span=loading[-1].span)
                yield RingStep("wait", ring, span=loading[-1].span)
                loading.clear()

        for stmt in block:
            new = self._statement(stmt, threads)
            is_load = isinstance(new, AsyncLoop) and new is not stmt
            joins = is_load and len(loading) < _MOST_LOADS
            if not joins or not all(independent(earlier, new) for earlier in loading):
                result += finish_loads()
            loading += [new] if is_load else []
            result.append(new)
        return (*result, *finish_loads())

    def _statement(self, stmt: Stmt, threads: Threads) -> Stmt:
        if isinstance(stmt, BulkCopy | Parallel):
            return stmt
        if not isinstance(stmt, Copy):
            inner = threads_inside(stmt, threads)
            return map_blocks(stmt, lambda block: self.block(block, inner))
        if bulk := self._by_tma(stmt, threads):
            return bulk
        loop = copy_loop(self._draft, stmt, threads)
        if stmt.dst.buffer.scope != "shared" or stmt.add:
            return loop
        plan, why = copy_plan(self._draft, stmt.src, stmt.dst, "group", "none")
        if plan and plan.completion == "group":
            return recast(loop, AsyncLoop)
        self._draft.note("schedule", f"{stmt.dst.buffer.name}: {plan}, since {why}", stmt.span)
        return loop

    def _by_tma(self, copy: Copy, threads: Threads) -> BulkCopy | None:
        draft, loading = self._draft, copy.dst.buffer.scope == "shared"
        tensor, tile = (copy.src, copy.dst) if loading else (copy.dst, copy.src)
        allowed = draft.target.has_tma and draft.options.tma and copy.allow_tma
        if not copy.asynchronous and (loading or not allowed):
            return None
        unsafe = "" if copy.asynchronous else self._why_unsafe(copy, threads)
        tensor = self._taken_as_aligned(tensor) if copy.asynchronous else tensor
        tma = unsafe or tma_plan(draft, tensor, tile, is_load=loading, rows=copy.rows)
        if not loading and not isinstance(tma, str):
            tma = self._within_rows(copy, tma)
        plan = unsafe or with_plug_ins(draft, copy, tma)
        if not loading and isinstance(plan, TmaPlan) and plan is not tma:
            plan = self._within_rows(copy, plan)
        if not isinstance(plan, str):
            draft.conditions.append(plan.condition)
            draft.note("schedule", f"{tile.buffer.name}: {plan}", copy.span)
            return recast(copy, BulkCopy, plan=plan)
        if copy.asynchronous:
            raise CompileError(f"TMA cannot do this copy: {plan}\nUse T.copy instead.", copy.span)
        draft.note("schedule", f"{tile.buffer.name}: by plain stores, since {plan}", copy.span)
        return None

    def _taken_as_aligned(self, box: Region) -> Region:
        """The box to plan for, where the author names TMA and so vouches for a run-time column.

        The instruction still gets the real column, and faults unless it is a multiple of 16 bytes.
        """
        *rows, column = box.starts
        grain = 128 // packed_bits(box.buffer.dtype)
        if self._draft.facts.value(column % grain) is not None:
            return box
        return replace(box, starts=(*rows, column * grain))

    def _within_rows(self, store: Copy, plan: TmaPlan) -> TmaPlan | str:
        """A TMA store is clipped in units of 16 bytes, so it overruns any other end of a row."""
        facts, tensor, dim = self._draft.facts, store.dst.buffer, plan.recipe.dims[0]
        length, grain = as_expr(tensor.shape[dim]), 128 // packed_bits(tensor.dtype)
        if facts.divides(grain, length):
            return plan
        # An author who names the instruction may also stop short of the end, or vouch at each call.
        reach = facts.bounds(store.dst.starts[dim])[1] + store.dst.extents[dim]
        if store.asynchronous and reach <= facts.bounds(length)[0]:
            return plan
        if store.asynchronous and self._draft.speculative and constant(length) is None:
            whole = tirx.EQ(length % grain, const(0, dtype_of(length)))
            safe = tirx.Or(whole, length >= reach) if reach < 2**31 else whole
            return replace(plan, condition=conjunction([plan.condition, safe]))
        return (
            f"the rows of {tensor.name} have {show(length)} elements, and a TMA store writes past "
            f"their end unless that is a multiple of {grain} (16 bytes)"
        )

    def _why_unsafe(self, copy: Copy, threads: Threads) -> str:
        """Why a store must not be left to finish in its own time, or nothing."""
        tensor, facts = copy.dst.buffer, self._draft.facts
        if threads not in self._teams:
            return "only some warps run it"
        if copy.src.buffer.root in self._in_rings:
            return "its tile is about to be refilled"
        skipped = self._rivals.get(copy, ())
        uses, stores = self._uses - access_counts(*skipped), self._stores - _stores_in(skipped)
        if uses[tensor.root] != stores[_plain(tensor), copy.add]:
            return f"the kernel has other kinds of access to {tensor.name}"
        if any(facts.bounds(start)[0] < 0 for start in copy.dst.starts):
            return "it may start before the tensor does"
        if self._signals:
            return "other blocks may be told that it is done"
        if copy.add and tensor.dtype not in _BULK_ADDS:
            return f"TMA cannot add {tensor.dtype}"
        if copy.add and copy.rows:
            return "TMA cannot add to rows that an index picks"
        return ""
