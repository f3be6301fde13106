"""Passes one product's result to the next without the author's detour through shared memory."""

from __future__ import annotations

from collections.abc import Iterator

from tilegen.emitters.mma.protocol import InRegisters, InTensorMemory, MmaPlan, Placement
from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.targets import TMEM_COLUMNS
from tilegen.ir.effects import access_counts, accesses, reads, replaces
from tilegen.ir.expr import same
from tilegen.ir.nodes import Block, Buffer, Copy, For, Gemm, Parallel, Stmt
from tilegen.ir.walk import contains, find, swap_buffers
from tilegen.layout.core import REG, WARP
from tilegen.layout.tmem import tmem_columns
from tilegen.passes.analysis.occupancy import SPARE_REGISTERS, expected_registers
from tilegen.passes.analysis.statements import has_signals
from tilegen.passes.mma.selection import Chooser
from tilegen.passes.nodes import ThreadGroup
from tilegen.passes.program import Draft, TileProgram


def forward_operands(program: TileProgram) -> TileProgram:
    """Make a fragment of a shared tile that only carries a product's result to the left operand of
    another, if each warp then keeps its own rows and there is room.

    The tile would cost two barriers in each trip, which keep the warpgroups from taking turns.

    Needs `form_thread_groups`.
    Guarantees that a tile stays shared if it has the author's layout, or any third use.

        gemm a=q, b=k, c=s
        copy s -> p               (p is shared)
        gemm a=p, b=v, c=o    =>    the same, and p is a fragment
    """
    body = program.body
    if program.options.overlap is False or has_signals(*body) or contains(body, ThreadGroup):
        return program
    draft, uses = Draft.of(program), access_counts(*body)
    for loop in find(body, For):
        for tile in (tile for tile in _carriers(loop.body) if uses[tile] == 2):
            fragment = draft.like(tile, scope="fragment")
            trial = tuple(swap_buffers(stmt, {tile: fragment}) for stmt in body)
            if tile not in draft.layouts and _pays(draft, body, trial, fragment):
                body = trial
                draft.applied.add("overlap")
                draft.note("layout", f"{tile.name} need not pass through shared memory", tile.span)
    return program if body is program.body else draft.finish(body)


def _carriers(trip: Block) -> Iterator[Buffer]:
    """The 16-bit shared tiles that are made of one product's result, and multiplied by another."""
    results: set[Buffer] = set()
    made: set[Buffer] = set()
    for stmt in trip:
        if isinstance(stmt, Gemm):
            tile, is_plain = stmt.a.buffer, stmt.a.is_whole and not stmt.transpose_a
            if tile in made and is_plain and packed_bits(tile.dtype) == 16 and not stmt.emitter:
                yield tile
            results.add(stmt.c.buffer)
        elif not results.isdisjoint(reads(stmt)):
            for tile in (tile for tile in replaces(stmt) if _is_filled_in_place(tile, stmt)):
                (made if tile.scope == "shared" else results).add(tile)


def _is_filled_in_place(tile: Buffer, stmt: Stmt) -> bool:
    """Whether each element comes from the same place in every tile of its shape."""
    alike = [a.region for a in accesses(stmt) if a.buffer.scope != "global"]
    alike = [region for region in alike if len(region.extents) > 1]
    if any(region.buffer.base or region.buffer.shape != tile.shape for region in alike):
        return False
    if isinstance(stmt, Parallel):
        return all(same(list(region.starts), list(stmt.vars)) for region in alike)
    return isinstance(stmt, Copy) and all(region.is_whole for region in alike)


def _plans(draft: Draft, body: Block) -> dict[Gemm, MmaPlan | None]:
    chooser = Chooser(draft, body)
    return {gemm: chooser.best_plan(gemm, draft.block) for gemm in find(body, Gemm)}


def _pays(draft: Draft, before: Block, after: Block, fragment: Buffer) -> bool:
    old, new = _plans(draft, before), _plans(draft, after)
    held: dict[Buffer, Placement] = {}
    for was, (gemm, plan) in zip(old.values(), new.items(), strict=True):
        if not was or not plan or plan.cost > was.cost:
            return False
        held[gemm.c.buffer] = plan.c
        held |= {gemm.a.buffer: plan.a} if gemm.a.buffer.scope == "fragment" else {}
    alike = [place for tile, place in held.items() if tile.shape == fragment.shape]
    registers = columns = 0
    for place in held.values():
        if isinstance(place, InRegisters):
            registers += place.layout.extent(REG) * packed_bits(place.dtype) // 32
        elif isinstance(place, InTensorMemory):
            columns += tmem_columns(place.layout, packed_bits(place.dtype))
    room = expected_registers(draft, after)[1] - SPARE_REGISTERS
    return all(map(_has_whole_rows, alike)) and registers <= room and columns <= TMEM_COLUMNS


def _has_whole_rows(place: Placement) -> bool:
    if isinstance(place, InRegisters):
        return all(digit.axis != WARP for digit in (*place.layout.dims[1], *place.layout.replicas))
    return isinstance(place, InTensorMemory)
