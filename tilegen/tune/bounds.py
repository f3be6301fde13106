"""Lower bounds on a kernel's time, from its tile IR and the table of rates: the first cut.

No schedule can finish before its busiest unit does, so the bound is the largest of each unit's work
divided by that unit's rate. It takes about a millisecond, and nothing is compiled. A bound is not a
prediction, since it takes every overlap to be perfect; `kernel.estimate` finds out which are.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from math import ceil, prod
from typing import NamedTuple, TypeVar

from tilegen.emitters.mma.protocol import GemmRequest, InRegisters, MmaPlan, extras_of
from tilegen.emitters.mma.registry import emitters, is_fma
from tilegen.hardware.dtypes import DTYPES
from tilegen.hardware.machine import SCHEDULERS, Machine
from tilegen.hardware.targets import (
    MAX_THREAD_REGISTERS,
    REGISTERS_PER_SM,
    RESERVED_SHARED_BYTES,
    TMEM_COLUMNS,
    WARP_THREADS,
    WARPGROUP_THREADS,
    Target,
)
from tilegen.ir.expr import constant
from tilegen.ir.nodes import Gemm
from tilegen.layout.core import WARP
from tilegen.passes.analysis.occupancy import SPARE_REGISTERS
from tilegen.passes.analysis.waves import default_parts, has_thin_wave
from tilegen.passes.mma.matrices import matrices_of, request_of
from tilegen.passes.options import Options
from tilegen.tune.work import Phase, Work

#: Times that differ by less than this factor are a tie.
TIE = 1.05
_TMEM_BYTES = TMEM_COLUMNS * 128 * 4
_GROUPS = range(WARPGROUP_THREADS, 4 * WARPGROUP_THREADS, WARPGROUP_THREADS)
T = TypeVar("T")


class Bound(NamedTuple):
    ms: float
    #: The unit that sets it, in the longest launch.
    unit: str
    #: The time if no unit's work overlapped another's. Of two candidates with the same bound, the
    #: one with less of this leaves more slack for a schedule that is not perfect.
    serial_ms: float
    #: The share of a thread's registers, or of tensor memory, that its fragments seem to need.
    pressure: float
    #: Whether it counts on split-K or stream-K. Joining the parts is a cost that nothing can hide.
    is_split: bool

    @property
    def is_crowded(self) -> bool:
        return self.pressure > 1


class _Product(NamedTuple):
    """What one GEMM takes of a multiprocessor."""

    unit: str
    cycles: float
    #: Its operands' traffic in shared memory, and how much of that a pair of blocks would save.
    shared_bytes: float
    paired_bytes: float = 0
    #: Of each thread, for one step of the operands.
    registers: float = 0
    #: The mma.sync instructions that each add to the result of the last.
    chain: float = 0
    in_tmem: bool = False


class Bounds:
    """Works out bounds for one card."""

    def __init__(self, target: Target, machine: Machine) -> None:
        self.target, self.machine = target, machine
        self._products: dict[object, _Product] = {}

    def of(self, launches: Sequence[Work], options: Options) -> Bound:
        each = [_Launch(self, work, options).bound() for work in launches if work.blocks]
        return Bound(
            sum(bound.ms for bound in each),
            max(each).unit if each else "",
            sum(bound.serial_ms for bound in each),
            max((bound.pressure for bound in each), default=0),
            any(bound.is_split for bound in each),
        )

    def product(self, gemm: Gemm, work: Work, options: Options) -> _Product:
        by_rows = any(g.a.buffer.scope == "fragment" for p in work.phases for g, _ in p.products)
        request = request_of(
            gemm,
            warps=ceil(work.threads / WARP_THREADS),
            policy="full_row" if by_rows and gemm.policy == "square" else gemm.policy,
            tf32=options.tf32 or gemm.asynchronous,
        )
        key = request, gemm.emitter, options.disabled_emitters
        if key not in self._products:
            self._products[key] = self._cheapest(*key)
        return self._products[key]

    def _cheapest(self, gemm: GemmRequest, forced: str | None, off: tuple[str, ...]) -> _Product:
        plans = []
        for name, emitter in emitters().items():
            named = (f"{name}.".startswith(f"{other}.") for other in ([forced] if forced else off))
            suits = not is_fma(emitter) and extras_of(emitter).keys() == gemm.extras.keys()
            if suits and any(named) == bool(forced):
                try:
                    plans.append(emitter.plan(gemm, self.target))
                except Exception:  # A plug-in's fault is for the compiler to report.
                    continue
        if plans := [plan for plan in plans if isinstance(plan, MmaPlan)]:
            return _on_tensor_cores(gemm, min(plans, key=lambda plan: plan.cost))
        if gemm.scale_a:
            a, b = (replace(matrix, dtype="bfloat16") for matrix in (gemm.a, gemm.b))
            return self._cheapest(replace(gemm, a=a, b=b, scale_a=None, scale_b=None), forced, off)
        lanes = self.machine.double_lanes if gemm.c.bits == 64 else self.machine.fma_lanes
        # At best each warp owns a square of C, and loads its edges.
        edges = 2 * (gemm.m * gemm.n * gemm.warps) ** 0.5 * gemm.k * gemm.a.bits / 8
        return _Product("FMA", gemm.m * gemm.n * gemm.k / lanes, edges)


def _on_tensor_cores(gemm: GemmRequest, plan: MmaPlan) -> _Product:
    row_bytes = plan.k * DTYPES[plan.b.dtype].bits / 8
    # As a share of what is read of a row of B.
    reads_a = (gemm.a.space == "shared") * gemm.a.shape[1] / gemm.k
    if not isinstance(plan.c, InRegisters):
        # Each tcgen05 instruction takes up to 128 rows of A, and reads all of B.
        of_b = ceil(gemm.m / 128) * gemm.n * row_bytes / (2 if gemm.pair else 1)
        size = reads_a * gemm.m * row_bytes + of_b
        return _Product("tensor cores", plan.cost, size, of_b / 2 * (not gemm.pair), in_tmem=True)
    rows, columns = (prod(d.extent for d in dim if d.axis != WARP) for dim in plan.c.layout.dims)
    if plan.completion == "group":
        # Each wgmma takes 16 rows for each of four warps, which share one read of B.
        size = gemm.warps * (reads_a * rows + columns * rows / 64) * row_bytes
        return _Product("tensor cores", plan.cost, size)
    # A step along K is 32 bytes of each row, in the 4-byte registers of 32 threads.
    size = gemm.warps * (reads_a * rows + columns) * row_bytes
    return _Product("tensor cores", plan.cost, size, 0, (rows + columns) / 4, row_bytes // 32)


class _Launch:
    def __init__(self, bounds: Bounds, work: Work, options: Options) -> None:
        self._work, self._options = work, options
        self._target, self._machine = target, machine = bounds.target, bounds.machine
        self._products = {
            gemm: bounds.product(gemm, work, options) for p in work.phases for gemm, _ in p.products
        }
        self._in_tmem = any(product.in_tmem for product in self._products.values())
        self._held_bytes = work.operand_bytes if self._in_tmem else work.fragment_bytes
        self._uses_tma = target.has_tma and options.tma and options.warp_roles
        self._split, self._parts = self._splitting()
        self._blocks = work.blocks * self._parts
        self._may_pair = self._uses_tma and (
            options.cluster == 2 or (not options.cluster and self._blocks > machine.multiprocessors)
        )

    def _splitting(self) -> tuple[Phase | None, int]:
        """The loop that the compiler may share among several blocks (split-K), and how many."""
        work = self._work
        loops = [phase for phase in work.phases if phase.products]
        sums = {gemm.c.buffer for gemm in self._products}
        if len(loops) != 1 or loops[0].parent is not work.phases[0]:
            return None, 1
        if len(sums) > 1 and (
            loops[0].reductions or any(constant(g.clear) for g in self._products)
        ):
            return None, 1
        together = 2 if loops[0].operations and work.threads <= WARPGROUP_THREADS else 1
        default = default_parts(work.blocks, int(loops[0].trips), self._target, together)
        return loops[0], self._options.split_k or (default if work.is_static else 1)

    def bound(self) -> Bound:
        options, whole = self._options, self._bound(streams=False)
        is_thin = has_thin_wave(self._blocks, self._machine.multiprocessors)
        is_open = is_thin and not options.split_k if options.stream_k is None else options.stream_k
        if self._split and self._uses_tma and self._parts == 1 and is_open:
            return min(whole, self._bound(streams=True), key=lambda bound: bound.ms)
        return whole

    def _bound(self, *, streams: bool) -> Bound:
        """With stream-K, the multiprocessors have equal shares of the trips."""
        work, machine = self._work, self._machine
        # The busiest multiprocessor has at least this many blocks, in so many waves.
        blocks = max(self._blocks / machine.multiprocessors, 1)
        waves = max(blocks / self._resident(), 1)
        if streams:
            blocks = self._blocks / machine.multiprocessors
            waves = blocks / self._resident()
        elif work.is_even:
            blocks, waves = ceil(blocks), ceil(ceil(blocks) / self._resident())
        busy, rings = defaultdict[str, float](float), 0.0
        for phase in work.phases:
            share = 1 / self._parts if phase is self._split else 1
            units = self._cycles(phase)
            for unit, value in units.items():
                busy[unit] += blocks * share * value
            alone, ring = self._loop_cycles(phase, units)
            busy["latency"] += waves * share * max(alone, ring)
            rings += waves * share * ring
        # The first load comes before the units' work, and the last stores after it.
        ends = self._end_cycles() + self._joining_cycles(max(self._parts, 1 + streams))
        least = {unit: value + ends * (unit != "stores") for unit, value in busy.items()}
        stored = work.blocks * sum(phase.stored_bytes for phase in work.phases)
        for unit, read, written, rate in (
            ("L2", self._l2_read_bytes(), stored, machine.l2_bytes_per_ns),
            ("DRAM", work.read_bytes, work.written_bytes, machine.dram_bytes_per_ns),
        ):
            busy[unit] = machine.cycles((read + written) / rate)
            least[unit] = max(busy[unit], ends + machine.cycles(read / rate))
        serial = sum(busy.values()) + rings + waves * (ends + self._wait_cycles())
        unit = max(least, key=lambda unit: (least[unit], unit != "latency"))
        ms, serial_ms = self._ms(least[unit]), self._ms(serial)
        return Bound(ms, unit, serial_ms, self._pressure(), self._parts > 1 or streams)

    def _ms(self, cycles: float) -> float:
        return (self._machine.launch_ns + cycles / self._machine.cycles(1)) / 1e6

    def _cycles(self, phase: Phase) -> dict[str, float]:
        """How long one block's phase keeps each unit of its multiprocessor busy."""
        machine, threads = self._machine, self._work.threads
        units = defaultdict[str, float](float)
        # A register that does not fit is stored and loaded on each trip, through the same memory.
        spilled = self._held_bytes - 4 * min(REGISTERS_PER_SM, MAX_THREAD_REGISTERS * threads)
        shared = phase.shared_bytes + 2 * max(spilled, 0) * phase.trips * bool(phase.products)
        # In measured GEMMs, TMA's writes take nothing from the MMAs' reads.
        shared += phase.tile_bytes * (not self._target.has_tma)
        for gemm, times in phase.products:
            product = self._products[gemm]
            units[product.unit] += times * product.cycles
            shared += times * (product.shared_bytes - product.paired_bytes * self._may_pair)
        # Of a pair that shares its tcgen05 MMAs, each block loads only half of one operand.
        spared = self._shared_by_a_pair(phase) * self._in_tmem
        loaded = sum(phase.loads.values())
        units["FMA"] += phase.operations / machine.fma_lanes
        units["MUFU"] = phase.functions / machine.mufu_lanes
        units["shared memory"] = shared / machine.shared_bytes_per_cycle
        units["L2 port"] = (loaded - spared) / machine.port_bytes
        units["stores"] = phase.stored_bytes / machine.port_bytes
        if self._uses_tma and phase.stages > 1 and loaded:
            units["TMA"] = phase.tile_rows * (1 - self._shared_by_a_pair(phase) / loaded)
        return units

    def _shared_by_a_pair(self, phase: Phase) -> float:
        """The most bytes that a block need not fetch if it is one of a pair."""
        return max(phase.loads.values(), default=0) / 2 * (self._may_pair and bool(phase.products))

    def _loop_cycles(self, phase: Phase, units: dict[str, float]) -> tuple[float, float]:
        """The least time of a loop in a block that is alone: for its warps, and for its ring."""
        # Each warp can use only its own scheduler's pipes.
        warps = SCHEDULERS if self._in_tmem else ceil(self._work.threads / WARP_THREADS)
        pipes = max(units[unit] for unit in ("tensor cores", "FMA", "MUFU"))
        compute = pipes * SCHEDULERS / min(warps, SCHEDULERS)
        compute = max(compute, self._chain_cycles(phase))
        if not phase.tile_rows or phase.parent is None:
            return compute * bool(phase.parent), 0
        # A slot is away while its load travels and arrives, and until it has been used.
        away = phase.trips * self._latency() + max(units["L2 port"], units["TMA"])
        return compute, (away + compute / max(len(phase.products), 1)) / phase.stages

    def _chain_cycles(self, phase: Phase) -> float:
        """A warp with a small tile waits for each mma.sync before it can issue the next."""
        machine, longest = self._machine, 0.0
        for gemm, times in phase.products:
            if steps := self._products[gemm].chain:
                # The test of a slot's barrier and the first ldmatrix hide only the last MMA.
                start = (machine.mbarrier_test_latency + machine.shared_latency) * self._uses_tma
                trip = (steps - 1) * machine.mma_sync_latency + max(start, machine.mma_sync_latency)
                longest = max(longest, times * trip)
        return longest

    def _latency(self) -> float:
        machine = self._machine
        missed = min(self._work.read_bytes / max(self._l2_read_bytes(), 1), 1)
        latency = machine.l2_latency_ns + missed * (machine.dram_latency_ns - machine.l2_latency_ns)
        return machine.cycles(latency) + machine.tma_latency * self._uses_tma

    def _end_cycles(self) -> float:
        """What a block cannot hide behind its own loops: its first load, and its last stores."""
        phases, machine = self._work.phases, self._machine
        first = machine.cycles(machine.l2_latency_ns) * any(phase.loads for phase in phases)
        return first + phases[0].stored_bytes / machine.port_bytes * bool(self._products)

    def _joining_cycles(self, parts: int) -> float:
        """After a split sum, each part writes its own and counts itself in. One reads the rest."""
        if parts == 1:
            return 0
        total, machine = next(iter(self._products)).c, self._machine
        moved = parts * prod(total.extents) * DTYPES[total.buffer.dtype].bytes
        return moved / machine.port_bytes + 3 * machine.cycles(machine.l2_latency_ns)

    def _wait_cycles(self) -> float:
        """What one block's waits for tiles, MMAs and shuffles take if none is hidden."""
        machine, total = self._machine, 0.0
        for_tiles = machine.mbarrier_latency if self._uses_tma else machine.barrier_latency
        for_mma = machine.async_mma_latency or machine.mma_sync_latency
        for phase in self._work.phases:
            waits = sum(times for _, times in phase.products) * (for_tiles + for_mma)
            waits += phase.reductions * machine.shared_latency
            total += waits / (self._parts if phase is self._split else 1)
        return total

    def _l2_read_bytes(self) -> float:
        each = (sum(p.loads.values()) - self._shared_by_a_pair(p) for p in self._work.phases)
        return self._work.blocks * sum(each)

    def _resident(self) -> int:
        """The most blocks that could share a multiprocessor."""
        work, machine = self._work, self._machine
        limits = (
            machine.resident_blocks,
            machine.resident_warps // ceil(work.threads / WARP_THREADS),
            machine.shared_bytes // (work.shared_bytes + RESERVED_SHARED_BYTES),
            REGISTERS_PER_SM // (self._held_bytes // 4 + SPARE_REGISTERS * work.threads),
            _TMEM_BYTES // max(work.fragment_bytes - self._held_bytes, 1),
        )
        is_specialised = self._uses_tma and any(p.stages > 1 and p.products for p in work.phases)
        if is_specialised and (self._target.has_wgmma or self._in_tmem) and work.threads in _GROUPS:
            # With setmaxnreg, a block owns all the registers, or half of them for one warpgroup.
            return max(min(*limits, 2 if work.threads == WARPGROUP_THREADS else 1), 1)
        return max(min(limits), 1)

    def _pressure(self) -> float:
        work, threads = self._work, self._work.threads
        operands = max((product.registers for product in self._products.values()), default=0)
        needed = self._held_bytes / 4 / threads + operands
        registers = min(REGISTERS_PER_SM // threads, MAX_THREAD_REGISTERS)
        in_tmem = work.fragment_bytes - self._held_bytes
        return max((needed + SPARE_REGISTERS) / registers, in_tmem / _TMEM_BYTES)


def in_order(items: Iterable[T], bound_of: Callable[[T], Bound]) -> list[T]:
    """The most promising first: by bound, and among bounds that tie by their slack.

    Items that are alike in both keep their order.
    """
    left, ordered = list(items), list[T]()
    while left:
        limit = TIE * min(bound_of(item).ms for item in left)
        tied = [item for item in left if bound_of(item).ms <= limit]
        left = [item for item in left if bound_of(item).ms > limit]
        ordered += sorted(tied, key=lambda item: _tie_break(bound_of(item)))
    return ordered


def _tie_break(bound: Bound) -> tuple[bool, bool, float]:
    return bound.is_crowded, bound.is_split, bound.serial_ms


def is_small(launches: Sequence[Work]) -> bool:
    """Whether the simulator would finish in seconds."""
    steps = 0.0
    for launch in launches:
        for phase in launch.phases:
            shapes = ((matrices_of(gemm), times) for gemm, times in phase.products)
            fmas = sum(c.rows * c.columns * a.columns * n for (a, _, c, *_), n in shapes)
            moved = sum(phase.loads.values()) + phase.stored_bytes
            work = fmas / 64 + moved + phase.operations + phase.functions
            steps += launch.blocks * (work + 4 * launch.threads * phase.trips)
    return steps < 1 << 22
