"""The whole card, by formula: what is resident, what blocks ask of memory, and how they queue."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilegen.errors import ArgumentError
from tilegen.hardware.machine import SCHEDULERS, Machine
from tilegen.sim.decode import Instruction
from tilegen.sim.grid import Grid
from tilegen.sim.lanes import Array
from tilegen.sim.memory import SHARED_START
from tilegen.sim.timing.flow import Block
from tilegen.sim.timing.programs import Supply
from tilegen.sim.timing.tracer import Trace, Tracer

#: Of one scheduler. A warp's are allocated in units of 256.
_REGISTERS = 16384
#: The lanes that are traced together, and the tracer's work after which the rest are not traced.
_MOST_LANES, _MOST_WORK = 1 << 18, 200_000_000
_MOST_TRACED = 1 << 15
#: Past so many clusters, the last ones' order alone is taken to matter.
_MOST_QUEUED = 1 << 15
_GOLDEN = (math.sqrt(5) - 1) / 2


def resident_blocks(grid: Grid, registers: int, machine: Machine) -> int:
    """How many blocks fit a multiprocessor, as CUDA's occupancy calculator has it."""
    warps = SCHEDULERS * (_REGISTERS // (-(-max(registers, 1) // 8) * 256))
    shared = -(-(grid.shared_bytes + SHARED_START) // 128) * 128
    fit = min(
        min(warps, machine.resident_warps) // grid.warps_per_block, machine.shared_bytes // shared
    )
    if not fit:
        raise ArgumentError(
            f"a block of {grid.launch.entry} does not fit the {machine.name}: it has "
            f"{grid.threads_per_block} threads of {registers} registers, "
            f"and {grid.shared_bytes} shared bytes"
        )
    return min(fit, machine.resident_blocks)


class Totals(NamedTuple):
    """Of the whole launch."""

    flops: float
    #: What one multiprocessor's tensor cores would take at their peak.
    tensor_cycles: float
    l2_bytes: float
    dram_bytes: float


@dataclass
class Census:
    """What the launch's clusters do. A large launch is sampled."""

    traces: list[Trace]
    #: The PTX instructions that each traced cluster runs, and that each of the launch's does.
    traced_weights: Array
    weights: Array
    #: The launch's warps that run each block, and its lanes that run each event.
    runs: dict[Block | Instruction, float]

    def find(self, weight: float) -> tuple[Trace, int]:
        """The traced cluster that is nearest to a weight."""
        index = int(np.abs(self.traced_weights - weight).argmin())
        for trace in self.traces:
            if index < len(trace.clusters):
                break
            index -= len(trace.clusters)
        return trace, index


def _samples(clusters: int, wave: int, size: int) -> Iterator[Array]:
    """The first wave, then the others, in an order of which any start is spread evenly."""
    yield np.arange(min(wave, clusters))
    rest = clusters - wave
    if rest > _MOST_TRACED:
        spread = np.arange(_MOST_TRACED) * _GOLDEN % 1 * rest
        others = spread.astype(np.int64)
    else:
        others = np.argsort(np.arange(max(rest, 0)) * _GOLDEN % 1)
    for first in range(0, len(others), size):
        yield wave + np.sort(others[first : first + size])


def take_census(tracer: Tracer, wave: int) -> Census:
    grid, traces, weights, counts = tracer.grid, list[Trace](), [], []
    warps = grid.cluster_size * grid.warps_per_block
    for clusters in _samples(grid.cluster_count, wave, max(_MOST_LANES // (32 * warps), 1)):
        traces.append(tracer.trace(clusters, measure=not traces))
        counts.append(traces[-1].runs(warps))
        weights.append(sum(len(b.sites) * n for b, n in counts[-1].items() if isinstance(b, Block)))
        if len(traces) > 1 and tracer.work > _MOST_WORK:
            break
    first, later = len(traces[0].clusters), sum(len(trace.clusters) for trace in traces[1:])
    runs: dict[Block | Instruction, float] = defaultdict(float)
    for n, counted in enumerate(counts):
        for what, each in counted.items():
            runs[what] += float(each.sum()) * ((grid.cluster_count - first) / later if n else 1)
    traced, places = np.concatenate(weights), np.concatenate([trace.clusters for trace in traces])
    order = np.argsort(places)
    wanted = np.arange(max(grid.cluster_count - _MOST_QUEUED, 0), grid.cluster_count)
    nearest = np.rint(np.interp(wanted, places[order], np.arange(len(order)))).astype(int)
    return Census(traces, traced, traced[order][nearest], runs)


def count_traffic(tracer: Tracer, census: Census, machine: Machine) -> tuple[Totals, Supply]:
    """An array that fits half of L2 crosses to DRAM once. Of others, only a wave's blocks share."""
    flow, meter = tracer.flow, tracer.meter

    def runs(site: Instruction) -> float:
        return census.runs.get(site if site in tracer.events else flow.block_of[site.index], 0)

    flops = tensor_cycles = l2_bytes = 0.0
    for site, product in meter.products.items():
        fmas = runs(site) * product.rows * product.columns * product.depth
        floats = ".s32" not in flow.opcodes[site.index]
        bits = max(product.bits, machine.narrowest_float_bits if floats else 1)
        flops += 2 * fmas
        tensor_cycles += fmas / (
            machine.tensor_double_fmas if bits == 64 else machine.tensor_fmas * 16 / bits
        )
    asked: dict[tuple[int, int, bool], float] = defaultdict(float)
    arrays = {}
    for site, traffic in meter.traffic.items():
        if region := traffic.region:
            arrays[site] = region.data.ctypes.data, region.end - region.start, traffic.writes
            l2_bytes += runs(site) * traffic.each(traffic.l2_bytes)
            asked[arrays[site]] += runs(site) * traffic.each(traffic.first_bytes)
    footprint = sum(min(total, size) for (_, size, _), total in asked.items())
    moved = {
        (at, size, writes): min(total, size)
        if writes or min(size, footprint / 2) <= machine.l2_bytes / 2
        else total
        for (at, size, writes), total in asked.items()
    }
    misses = {
        site: moved[key] / asked[key] for site, key in arrays.items() if asked[key] and not key[2]
    }
    busy = busy_multiprocessors(tracer.grid, census, machine) * machine.cycles(1)
    supply = Supply(
        machine.l2_bytes_per_ns / busy,
        machine.dram_bytes_per_ns / busy,
        misses,
        footprint > machine.l2_bytes / 2,
    )
    return Totals(flops, tensor_cycles, l2_bytes, sum(moved.values())), supply


def places_for_clusters(grid: Grid, machine: Machine) -> int:
    return machine.multiprocessors // grid.cluster_size


def busy_multiprocessors(grid: Grid, census: Census, machine: Machine) -> float:
    """How many have a block, on average over the launch."""
    weights = census.weights.astype(float)
    whole = makespan(weights, weights, grid.cluster_count, places_for_clusters(grid, machine))
    return float(weights.mean() * grid.cluster_count * grid.cluster_size / whole)


def makespan(costs: Array, alone: Array, clusters: int, places: int) -> float:
    """When the last cluster ends, if each goes in its turn to the place that is free first.

    A cluster takes `costs` of its place's time, and never less than `alone` itself. The two
    arrays are those of the launch's last clusters, and earlier ones count as their mean.
    """
    if costs.min() == costs.max():
        return float(max(-(-clusters // places) * costs[0], alone[0]))
    free, end = [(clusters - len(costs)) * float(costs.mean()) / places] * places, 0.0
    for cost, least in zip(costs.tolist(), alone.tolist(), strict=True):
        end = max(end, free[0] + cost, least)
        heapq.heapreplace(free, free[0] + cost)
    return end
