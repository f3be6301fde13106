"""The whole card, by formula: what is resident, what blocks ask of memory, and how they queue."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilegen.errors import ArgumentError
from tilegen.hardware.machine import SCHEDULERS, Machine
from tilegen.sim.decode import Instruction
from tilegen.sim.grid import Grid
from tilegen.sim.lanes import Array
from tilegen.sim.memory import SHARED_START
from tilegen.sim.timing.dealing import Ends, replay
from tilegen.sim.timing.flow import Block
from tilegen.sim.timing.programs import Supply
from tilegen.sim.timing.trace import Trace
from tilegen.sim.timing.tracer import Tracer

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

    first_wave: Trace
    #: The clusters that were traced, and for each its issue slots and its time on tensor cores.
    traced: Array
    traced_weights: Array
    #: The same for each of the launch's clusters, or its last `_MOST_QUEUED`.
    weights: Array
    #: The launch's warps that run each block, and its lanes that run each event.
    runs: dict[Block | Instruction, float]
    #: How many clusters start, and are not cancelled.
    clusters: int
    #: If they all start at once and share a queue of work or wait for each other, when they end.
    ends: Ends | None = None

    def find(self, weight: float, tracer: Tracer) -> tuple[Trace, int]:
        """A trace of the cluster that is nearest to a weight, and its place in that trace."""
        index = int(np.abs(self.traced_weights - weight).argmin())
        if index < len(self.first_wave.clusters):
            return self.first_wave, index
        return tracer.trace(self.traced[index : index + 1], measure=False), 0


def _samples(first: int, stop: int, size: int) -> Iterator[Array]:
    """Clusters of a range, so many at a time, in an order of which any start is spread evenly."""
    count = max(stop - first, 0)
    spread = np.arange(min(count, _MOST_TRACED)) * _GOLDEN % 1
    order = (spread * count).astype(np.int64) if count > _MOST_TRACED else np.argsort(spread)
    for at in range(0, len(order), size):
        yield first + np.sort(order[at : at + size])


def take_census(tracer: Tracer, wave: int, machine: Machine) -> Census:
    grid = tracer.grid
    warps, clusters = grid.cluster_size * grid.warps_per_block, grid.cluster_count
    unstarted = iter(range(wave, clusters))
    first = tracer.trace(np.arange(min(wave, clusters)), measure=True, unstarted=unstarted)
    if next(unstarted, None) is None:
        clusters = len(first.clusters)
    elif tracer.cancels:  # They stop asking too soon to be persistent, so no request succeeds.
        first = tracer.trace(first.clusters, measure=False)
    samples, counts = [first.clusters], [first.runs(warps)]
    for sample in _samples(wave, clusters, max(_MOST_LANES // (32 * warps), 1)):
        samples.append(sample)
        counts.append(tracer.trace(sample, measure=False).runs(warps))
        if tracer.work > _MOST_WORK:
            break
    traced = np.concatenate(samples)
    runs: dict[Block | Instruction, float] = defaultdict(float)
    for n, counted in enumerate(counts):
        stands_for = (clusters - wave) / (len(traced) - wave) if n else 1
        for what, each in counted.items():
            runs[what] += float(each.sum()) * stands_for
    costs = {site: _tensor_cycles(tracer, site, machine) for site in tracer.meter.products}
    weights = np.concatenate([_rough_cycles(tracer, counted, costs) for counted in counts])
    order = np.argsort(traced)
    wanted = np.arange(max(clusters - _MOST_QUEUED, 0), clusters)
    nearest = np.rint(np.interp(wanted, traced[order], np.arange(len(order)))).astype(int)
    ends = replay(first, warps, costs) if clusters <= wave else None
    return Census(first, traced, weights, weights[order][nearest], runs, clusters, ends)


def _rough_cycles(
    tracer: Tracer, runs: Mapping[Block | Instruction, Array], mmas: Mapping[Instruction, float]
) -> Array:
    each: dict[Block | Instruction, float] = {
        block: len(block.sites) / SCHEDULERS for block in tracer.flow.blocks
    }
    for site, cycles in mmas.items():
        what = site if site in tracer.events else tracer.flow.block_of[site.index]
        each[what] = each.get(what, 0) + cycles
    return np.asarray(sum(each.get(what, 0) * count for what, count in runs.items()))


def _tensor_cycles(tracer: Tracer, site: Instruction, machine: Machine) -> float:
    """What one run of an MMA takes of a multiprocessor's tensor cores, at their peak."""
    product = tracer.meter.products[site]
    floats = ".s32" not in tracer.flow.opcodes[site.index]
    bits = max(product.bits, machine.narrowest_float_bits if floats else 1)
    rate = machine.tensor_double_fmas if bits == 64 else machine.tensor_fmas * 16 / bits
    return product.rows * product.columns * product.depth / rate


def count_traffic(tracer: Tracer, census: Census, machine: Machine) -> tuple[Totals, Supply]:
    """An array that fits half of L2 crosses to DRAM once. Of others, only a wave's blocks share."""
    flow, meter = tracer.flow, tracer.meter

    def runs(site: Instruction) -> float:
        return census.runs.get(site if site in tracer.events else flow.block_of[site.index], 0)

    flops = tensor_cycles = l2_bytes = 0.0
    for site, product in meter.products.items():
        flops += 2 * runs(site) * product.rows * product.columns * product.depth
        tensor_cycles += runs(site) * _tensor_cycles(tracer, site, machine)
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
    weights, places = census.weights.astype(float), places_for_clusters(grid, machine)
    if census.ends:
        weights = census.ends.together
        whole = weights.max() * -(-census.clusters // places)
    else:
        whole = makespan(weights, weights, census.clusters, places)
    return float(weights.mean() * census.clusters * grid.cluster_size / whole)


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
