"""Makes each warp's program for the player: its route through the SASS, as priced operations."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from tilegen.hardware.machine import LINE_BYTES, SCHEDULERS, Machine
from tilegen.sim.decode import Instruction
from tilegen.sim.lanes import Array
from tilegen.sim.plugin import stated_cycles
from tilegen.sim.timing import costs
from tilegen.sim.timing.costs import DRAM, L2, PORT, SHARED, STORES, TENSOR, TMA, TMEM, Operation
from tilegen.sim.timing.events import Signal
from tilegen.sim.timing.route import Leg, Router
from tilegen.sim.timing.spaces import tensor_at
from tilegen.sim.timing.trace import Trace, Visit
from tilegen.sim.timing.tracer import Tracer
from tilegen.sim.timing.traffic import Product, Traffic

#: The bytes of K in one asynchronous MMA.
_DEPTH_BYTES = 32
#: The operands of the loads that never run, which ptxas puts before a cp.async or a fence.
_FILLER = "RZ, [RZ]"


@dataclass(frozen=True)
class Supply:
    """What the rest of the card leaves to one multiprocessor."""

    #: Bytes in a cycle.
    l2_rate: float
    dram_rate: float
    #: For each instruction that reads global memory: the share of its first bytes that miss L2.
    misses: Mapping[Instruction, float]
    #: Whether the arrays are too large to stay in L2 from one launch to the next.
    cold: bool


class Program:
    """One warp's operations, as numbers in `Pricer.operations`: three views of the same bytes."""

    def __init__(self, data: bytes) -> None:
        self.data, self.numbers = data, memoryview(data).cast("i")
        self.array = np.frombuffer(data, np.int32)


class Pricer:
    def __init__(self, tracer: Tracer, router: Router, machine: Machine, supply: Supply) -> None:
        self.tracer, self.sass, self.machine, self.supply = tracer, router.sass, machine, supply
        self.router = router
        self.operations: list[Operation] = []
        self._accesses = {site.line: site for site in tracer.meter.traffic}
        self._legs: dict[tuple[object, ...], list[int]] = {}
        self._runs: dict[tuple[int, int], Operation] = {}
        self._numbers: dict[tuple[object, ...], int] = {}
        self._programs: dict[tuple[object, ...], Program] = {}
        self._signals: dict[Signal | None, int] = {None: 0}

    def programs(self, trace: Trace, cluster: int) -> list[Program]:
        """For each warp of a cluster. Warps that do the same have the same one."""
        grid, programs = self.tracer.grid, []
        for warp in range(grid.cluster_size * grid.warps_per_block):
            visits, order = trace.visits(cluster, warp)
            key = tuple(visits), order.tobytes()
            if key not in self._programs:
                self._programs[key] = self._program(visits, order.tolist())
            programs.append(self._programs[key])
        for operation in self.operations:
            operation.starts_loop = operation.start in self.router.loop_heads and bool(
                operation.last
            )
        return programs

    def _program(self, visits: list[Visit], order: list[int]) -> Program:
        marks = [self._marks(visit) for visit in visits]
        anchors, numbers = (
            list(
                chain.from_iterable(
                    map([[mark[n] for mark in m] for m in marks].__getitem__, order)
                )
            )
            for n in (0, 1)
        )
        signals, blocks = list(self._signals), {visit.block for visit in visits}
        unrun = frozenset(
            line
            for line, site in self._accesses.items()
            if self.tracer.flow.block_of[site.index] not in blocks
        )
        parts: dict[tuple[object, ...], bytes] = {}
        program = []
        for legs, first, stop in self.router.route(anchors):
            key = id(legs), *numbers[first:stop]
            if key not in parts:
                met = iter(numbers[first:stop])
                signalled = ((leg, signals[next(met)] if leg.meets else None) for leg in legs)
                found = [n for leg, signal in signalled for n in self._leg(leg, signal, unrun)]
                parts[key] = np.array(found, np.int32).tobytes()
            program.append(parts[key])
        return Program(b"".join(program))

    def _marks(self, visit: Visit) -> list[tuple[int, int]]:
        """A visit's anchors in order, each with the number of its signal."""
        router = self.router
        marks = [
            (
                router.of_event[signal.event.site],
                self._signals.setdefault(signal, len(self._signals)),
            )
            for signal in visit.signals
        ]
        for anchor in router.of_block[visit.block]:
            later = (
                n
                for n, (other, _) in enumerate(marks)
                if router.first_place(other) > router.first_place(anchor)
            )
            marks.insert(next(later, len(marks)), (anchor, 0))
        return marks

    def _leg(self, leg: Leg, signal: Signal | None, unrun: frozenset[int]) -> list[int]:
        key = leg, signal, unrun
        if key not in self._legs:
            self._legs[key] = list(self._operations(leg, signal, unrun))
        return self._legs[key]

    def _operations(self, leg: Leg, signal: Signal | None, unrun: frozenset[int]) -> Iterator[int]:
        at = leg.start
        while at < leg.stop or (signal and at == leg.start):
            if (at, leg.stop) not in self._runs:
                self._runs[at, leg.stop] = costs.time_run(
                    self.sass.code, at, leg.stop, self.machine
                )
            run = self._runs[at, leg.stop]
            ends, last = run.stop == leg.stop, run.last
            skipped = last is not None and last.predicated and last.line in unrun
            key = at, run.stop, signal if ends else None, ends and leg.jumps, skipped
            if key not in self._numbers:
                self._numbers[key] = len(self.operations)
                operation = replace(run, demand={})
                operation.cycles += self.machine.branch_latency * (ends and leg.jumps)
                if signal and ends:
                    self._price_signal(operation, signal)
                elif not skipped:
                    self._price(operation)
                self.operations.append(operation)
            yield self._numbers[key]
            if ends:
                return
            at = run.stop

    def _price(self, operation: Operation) -> None:
        instruction, machine = operation.last, self.machine
        assert instruction
        action = operation.action = costs.action_of(instruction)
        size = 32 * costs.lane_bytes(instruction)
        if action == "wgmma":
            (columns,) = map(int, re.findall(r"\.64x(\d+)x", instruction.opcode))
            shared_a = instruction.operands.split(",")[1].lstrip().startswith("gdesc")
            # A sparse one has twice the K, and reads all of that of B (PTX ISA 9.7.15.6).
            of_b = columns * (1 + (".SP" in instruction.opcode))
            self._price_mma(operation, 64 * columns, of_b + 64 * shared_a)
            operation.demand[SHARED] /= SCHEDULERS
            operation.latency = machine.async_mma_latency
        elif action == "tensor memory":
            rate = (
                machine.tmem_read_bytes if instruction.name == "LDTM" else machine.tmem_write_bytes
            )
            operation.demand[TMEM], operation.latency = size / rate, machine.tmem_latency
        elif action == "fence":
            operation.latency = (
                machine.shared_latency
                if "CTA" in instruction.opcode
                else machine.cycles(machine.l2_latency_ns)
            )
        elif action in ("shared", "load", "store", "copy"):
            # ptxas adds these by itself, so the access on their line of PTX is another's.
            is_added = instruction.name in ("LDL", "STL", "SHFL") or instruction.operands == _FILLER
            site = None if is_added else self._accesses.get(instruction.line)
            traffic = (
                self.tracer.meter.traffic[site]
                if site
                else Traffic(1, size / LINE_BYTES, size * (action != "shared"))
            )
            # ptxas may join several of the PTX's accesses into a wider one.
            least = size / LINE_BYTES if traffic.wavefronts and size > 32 * traffic.width else 1
            operation.demand[SHARED] = (
                max(traffic.each(traffic.wavefronts), least)
                * LINE_BYTES
                / machine.shared_bytes_per_cycle
            )
            operation.latency = machine.shared_latency if action == "shared" else machine.l1_latency
            if action != "shared" and traffic.l2_bytes:
                self._price_transfer(operation, site, traffic, 1)

    def _price_mma(self, operation: Operation, area: float, operand_rows: float) -> None:
        machine = self.machine
        stated = operation.last and stated_cycles(operation.last.opcode)
        operation.demand[TENSOR] = stated or area * _DEPTH_BYTES / 2 / machine.tensor_fmas
        operation.demand[SHARED] = operand_rows * _DEPTH_BYTES / machine.shared_bytes_per_cycle

    def _price_transfer(
        self, operation: Operation, site: Instruction | None, traffic: Traffic, runs: int
    ) -> None:
        machine, supply, size = self.machine, self.supply, runs * traffic.each(traffic.l2_bytes)
        if traffic.writes:
            operation.demand[STORES] = size / min(machine.port_bytes, supply.l2_rate)
            operation.latency = machine.cycles(machine.l2_latency_ns)
            return
        misses = supply.misses.get(site, 0) if site else 0
        operation.demand[PORT], operation.demand[L2] = (
            size / machine.port_bytes,
            size / supply.l2_rate,
        )
        operation.demand[DRAM] = (
            runs * traffic.each(traffic.first_bytes) * misses / supply.dram_rate
        )
        latency = machine.dram_latency_ns if supply.cold and misses > 0.5 else machine.l2_latency_ns
        missing = traffic.each(traffic.missing_runs) if traffic.region else 1
        operation.latency += missing * (machine.cycles(latency) - operation.latency)

    def _price_signal(self, operation: Operation, signal: Signal) -> None:
        event, machine, meter = signal.event, self.machine, self.tracer.meter
        operation.action, operation.signal = event.kind, signal
        if event.kind == "multiply":
            operation.action = "tcgen05"
            self._price_tcgen05(operation, meter.products.get(event.site))
        elif event.kind in ("load", "store"):
            operation.action, operation.demand[TMA] = f"tma {event.kind}", 0
            values = []
            for (barrier, ranks, size, address), lanes in signal.values:
                opcode = self.tracer.flow.opcodes[event.site.index]
                tensor = tensor_at(self.tracer.grid, address, opcode) if address else None
                size = tensor.box_bytes if tensor else size
                row_bytes = tensor.counts[0] * tensor.element_bytes if tensor else max(size, 1)
                rows = size / row_bytes * -(-row_bytes // machine.tma_row_bytes)
                operation.demand[TMA] += lanes * max(rows, machine.tma_issue_cycles)
                values.append(((barrier, ranks, size), lanes))
            operation.signal = Signal(event, tuple(values))
            copies, total = sum(n for _, n in values), sum(n * size for (*_, size), n in values)
            traffic = meter.traffic.get(event.site) or Traffic(
                copies, l2_bytes=total, writes=event.kind == "store"
            )
            self._price_transfer(operation, event.site, traffic, copies)
            operation.latency += machine.tma_latency

    def _price_tcgen05(self, operation: Operation, product: Product | None) -> None:
        """A tcgen05.cp has no product, and is priced as the smallest one."""
        machine, product = self.machine, product or Product(128, 8, 16, 16)
        rows = product.rows / product.blocks * product.shared_a
        # With 64 rows on each of a pair, the halves of N take the place of the missing rows.
        area = max(product.rows, 128) * product.columns / product.blocks
        of_b = product.columns / product.blocks * (1 + product.sparse)
        self._price_mma(operation, area, rows + of_b)
        operation.latency = machine.async_mma_latency + machine.pair_latency * (product.blocks - 1)
        operation.latency += rows * _DEPTH_BYTES / machine.shared_bytes_per_cycle
        operation.latency -= max(0, operation.demand[SHARED] - operation.demand[TENSOR])

    def demands(self) -> Array:
        """For each operation, the cycles that it takes of each unit of the whole multiprocessor."""
        table = np.zeros((len(self.operations), len(costs.UNIT_NAMES)))
        for row, operation in zip(table, self.operations, strict=True):
            for pipe, cycles in operation.pipes:
                row[pipe] += cycles / SCHEDULERS
            for unit, cycles in operation.demand.items():
                row[unit] += cycles / (
                    SCHEDULERS if (operation.action, unit) == ("wgmma", TENSOR) else 1
                )
        return table
