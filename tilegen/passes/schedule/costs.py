"""What each operation of a loop takes of a multiprocessor's units, by `hardware.machine`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from math import prod
from typing import NamedTuple

import numpy as np

from tilegen.emitters.thread.two_wide import PackedLoop
from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.machine import SCHEDULERS
from tilegen.hardware.targets import WARP_THREADS, Threads
from tilegen.ir.effects import accesses
from tilegen.ir.expr import constant
from tilegen.ir.nodes import Buffer, Copy, For, If, Let, Parallel, Region, Stmt, Store
from tilegen.ir.walk import blocks, expressions
from tilegen.layout.core import REG
from tilegen.passes.analysis.arithmetic import (
    Context,
    Instructions,
    count_instructions,
    pipe_cycles,
    tensor_cycles,
    tile_cycles,
)
from tilegen.passes.analysis.sampling import DATA, Sample, Sampler
from tilegen.passes.analysis.sites import threads_inside
from tilegen.passes.nodes import Barrier, Fold, Mma, Transfer
from tilegen.passes.program import TileProgram
from tilegen.passes.schedule.masks import only_masks
from tilegen.passes.schedule.operations import Op

#: The elements that usually share one address: 16 bytes of a 16-bit type.
_USUAL_VECTOR = 8
#: Stands in for the trips of an inner loop, where they are not known.
_TYPICAL_TRIPS = 4
#: Most of this many blocks find in L2 what the first has fetched.
_MANY_READERS = 4


class Cost(NamedTuple):
    """In cycles, for the whole tile."""

    #: On the tensor cores, and on the path from L2.
    tensor: float = 0
    port: float = 0
    #: On the other pipes, while its warps do nothing else.
    busy: float = 0
    #: What it then waits for memory. A slice of the tile waits as long.
    latency: float = 0
    #: Of the busy cycles, those in which each scheduler issues an instruction.
    issue: float = 0


def cost_of(op: Op, threads: Threads, program: TileProgram) -> Cost:
    if op.load:
        return _load(op, op.load.tile, program)
    return _total([_cost(stmt, threads, program) for stmt in op.stmts])


def _load(op: Op, tile: Buffer, program: TileProgram) -> Cost:
    """A tile that depends on every block index is no other block's, and so comes from DRAM."""
    machine, kernel = program.target.machine, program.kernel
    counts = (program.facts.bounds(extent)[1] for extent in kernel.grid)
    axes = dict(zip(kernel.blocks, counts, strict=True))
    readers = prod(count for var, count in axes.items() if var not in op.uses)
    blocks = max(min(prod(axes.values()), machine.multiprocessors), 1)
    rates = machine.l2_bytes_per_ns, machine.dram_bytes_per_ns * min(max(readers, 1), blocks)
    size = _bytes(tile.whole())
    cycles = max(size / machine.port_bytes, machine.cycles(size * blocks / min(rates)))
    latency = machine.l2_latency_ns if readers > _MANY_READERS else machine.dram_latency_ns
    return Cost(port=cycles, latency=machine.cycles(latency) + machine.tma_latency)


def _total(costs: list[Cost], times: float = 1) -> Cost:
    return Cost(*(times * sum(column) for column in zip(Cost(), *costs, strict=True)))


def _trips(stmt: Stmt) -> int:
    trips = constant(stmt.extent) if isinstance(stmt, For) else 1
    return _TYPICAL_TRIPS if trips is None else max(trips, 0)


def _bytes(region: Region) -> float:
    return prod(region.extents) * packed_bits(region.buffer.dtype) / 8


def _cost(stmt: Stmt, threads: Threads, program: TileProgram) -> Cost:
    machine = program.target.machine
    if isinstance(stmt, Mma):
        own = tensor_cycles(stmt, machine)
        streamed = sum(_bytes(x) for x in stmt.factors if x.buffer.scope == "shared")
        return Cost(tensor=max(own, streamed / machine.shared_bytes_per_cycle))
    if isinstance(stmt, Parallel):
        return _parallel(stmt, threads, program)
    if isinstance(stmt, Copy):
        is_load = stmt.src.buffer.scope == "global"
        latency = machine.cycles(machine.l2_latency_ns) if is_load else machine.barrier_latency
        return Cost(busy=is_load * _bytes(stmt.src) / machine.port_bytes, latency=latency)
    if isinstance(stmt, Barrier):
        return Cost(latency=machine.barrier_latency)
    if isinstance(stmt, If) and not stmt.otherwise and only_masks(stmt.then):
        return Cost()  # Only the trips at an edge take it.
    if blocks(stmt):
        inner = threads_inside(stmt, threads)
        costs = [_cost(each, inner, program) for block in blocks(stmt) for each in block]
        return _total(costs, _trips(stmt))
    latencies = {Transfer: machine.tmem_latency, Fold: machine.shared_latency}
    folded = program.layouts[stmt.src].extent(REG) if isinstance(stmt, Fold) else 0
    busy, issue = tile_cycles(stmt, threads, program), folded * threads.warps / SCHEDULERS
    return Cost(busy=busy, latency=latencies.get(type(stmt), 0), issue=issue)


def _own_iterations(loop: Parallel) -> dict[object, int]:
    """How many values a thread takes of each of the loop's variables."""
    assert loop.layout
    pairs = zip(loop.vars, loop.layout.dims, strict=True)
    return {var: prod(d.extent for d in digits if d.axis == REG) for var, digits in pairs}


def loop_instructions(
    loop: Parallel, program: TileProgram, sampler: Sampler, packed: PackedLoop | None = None
) -> Instructions:
    """For one iteration. The sampler learns what the loop's names vary with."""
    for var in loop.vars:
        sampler.bind(var, Sample(np.int64(0), frozenset({var})))
    context = Context(_own_iterations(loop), _USUAL_VECTOR, None, packed)
    counts: Counter[str] = Counter()

    def count(block: Iterable[Stmt], times: int) -> None:
        for stmt in block:
            for expr in expressions(stmt):
                own = count_instructions(expr, sampler, context, fast=program.options.fast_math)
                counts.update({pipe: times * number for pipe, number in own.items()})
            # A name varies with the indices that its value does.
            if isinstance(stmt, Let):
                sampler.bind(stmt.var, Sample(np.int64(0), sampler.sources(stmt.value)))
            elif isinstance(stmt, Store) and stmt.buffer.scope == "local":
                sampler.assign(stmt.buffer, Sample(np.int64(0), frozenset({DATA, *loop.vars})))
            for inner in blocks(stmt):
                count(inner, times * _trips(stmt))

    count([packed.store] if packed else loop.body, 1)
    return dict(counts)


def _parallel(loop: Parallel, threads: Threads, program: TileProgram) -> Cost:
    machine, sampler, each = program.target.machine, Sampler(), _own_iterations(loop)
    packed, iterations = PackedLoop.of(loop, threads.warps, program.facts), prod(each.values())
    counts = loop_instructions(loop, program, sampler, packed)
    busy, latency = pipe_cycles(counts, threads.warps, machine) * iterations, 0.0
    for access in (a for a in accesses(loop) if a.buffer.scope in ("shared", "global")):
        used = frozenset().union(*map(sampler.sources, access.region.starts))
        elements = prod(count for var, count in each.items() if var in used)
        size = elements * threads.warps * WARP_THREADS * packed_bits(access.buffer.dtype) / 8
        if access.buffer.scope == "shared":
            busy += min(size, _bytes(access.buffer.whole())) / machine.shared_bytes_per_cycle
            latency = max(
                latency, machine.barrier_latency if access.writes else machine.shared_latency
            )
        else:
            busy += size / machine.port_bytes
            latency = max(latency, machine.cycles(machine.l2_latency_ns) * (not access.writes))
    issue = sum(counts.values()) * iterations * threads.warps / SCHEDULERS
    return Cost(busy=busy, latency=latency, issue=issue)
