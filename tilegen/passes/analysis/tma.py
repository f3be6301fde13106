"""Which copy emitter can do a copy in one variant of a kernel."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilegen.emitters.copy.protocol import BulkPlan, Completion, CopyPlan, CopyRequest, TmaPlan
from tilegen.emitters.copy.registry import cheapest
from tilegen.emitters.declined import Declined
from tilegen.emitters.mma.registry import blaming, copy_plug_ins, is_built_in
from tilegen.errors import CompileError
from tilegen.ir.expr import constant
from tilegen.ir.nodes import Buffer, Copy, Region
from tilegen.ir.printer import show
from tilegen.ir.walk import find
from tilegen.layout.core import Layout
from tilegen.passes.nodes import BulkCopy, Mma
from tilegen.passes.program import TileProgram


def copy_plan(
    program: TileProgram,
    tensor: Region,
    tile: Region,
    *ways: Completion,
    is_load: bool = True,
    rows: Region | None = None,
) -> tuple[CopyPlan | None, str]:
    """The cheapest plan that completes in one of these ways, and why others were declined."""
    layout = program.layouts.get(tile.buffer) or Layout.dense(tile.buffer.whole().extents)
    request = CopyRequest(tensor, tile, layout, program.facts, is_load, rows)
    return cheapest(request, program.target, ways)


def tma_plan(program: TileProgram, tensor: Region, tile: Region, **more: Any) -> TmaPlan | str:
    """The plan for a copy, if this variant may rely on its condition; or else why there is none."""
    plan, why = copy_plan(program, tensor, tile, "bulk", **more)
    if not isinstance(plan, TmaPlan):
        return why
    if not _may_rely_on(program, plan):
        return f"this variant cannot rely on {show(plan.condition)}"
    return plan


def barred_from_tma(program: TileProgram) -> set[Buffer]:
    """The tensors that the author copies without TMA. Such a copy may since have become a loop."""
    copies = find(program.source.body, Copy)
    return {copy.src.buffer.root for copy in copies if not copy.allow_tma}


def loading_cycles(program: TileProgram, size_bytes: int) -> float:
    """How long TMA may take over so many bytes, without holding the kernel up.

    Products that are too thin for wgmma or tcgen05, as in decoding, go at the pace of DRAM.
    """
    target, machine, mmas = program.target, program.target.machine, find(program.body, Mma)
    is_thin = mmas and all(mma.plan.completion == "none" for mma in mmas)
    if is_thin and (target.has_wgmma or target.has_tcgen05):
        return machine.cycles(size_bytes * machine.multiprocessors / machine.dram_bytes_per_ns)
    return size_bytes / machine.port_bytes


def _may_rely_on(program: TileProgram, plan: CopyPlan) -> bool:
    return program.speculative or constant(plan.condition) == 1


def plan_of_part(
    program: TileProgram, copy: BulkCopy, tensor: Region, tile: Region
) -> TmaPlan | str:
    """The plan for a part of a copy that has one already. A plug-in keeps its copy whole."""
    if not is_built_in(copy.plan.by):
        return f"{copy.plan.by.name} copies whole tiles"
    return tma_plan(program, tensor, tile)


def with_plug_ins(program: TileProgram, copy: Copy, tma: TmaPlan | str) -> BulkPlan | str:
    """The plan of a plug-in that does the copy at less cost than TMA, or else TMA's answer."""
    is_load = copy.dst.buffer.scope == "shared"
    tensor, tile = (copy.src, copy.dst) if is_load else (copy.dst, copy.src)
    is_odd = any(x.buffer.patches or x.buffer.packed for x in (tensor, tile))
    spans_blocks = copy.multicast is not None or (copy.barrier and copy.barrier.buffer.cluster)
    layout = program.layouts.get(tile.buffer)
    if is_odd or spans_blocks or copy.add or copy.rows or not (layout and tile.is_whole):
        return tma
    request, best = CopyRequest(tensor, tile, layout, program.facts, is_load), list[BulkPlan]()
    for emitter in copy_plug_ins():
        if emitter.name in program.options.disabled_emitters:
            continue
        with blaming(emitter, "plan", copy.span):
            plan = emitter.plan(request, program.target)
            if isinstance(plan, Declined):
                continue
            if not isinstance(plan, BulkPlan) or not plan.cost >= 0:
                raise CompileError(f"{plan!r} is neither Declined nor a BulkPlan with a cost")
        if _may_rely_on(program, plan):
            size_bytes = tile.buffer.size * request.bits // 8
            best.append(replace(plan, by=emitter, size_bytes=size_bytes))
    plans = best if isinstance(tma, str) else [tma, *best]
    return min(plans, key=lambda plan: plan.cost) if plans else tma
