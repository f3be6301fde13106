"""Quick bounds on a plan: the cycles of a steady trip, what holds it up, and its registers."""

from __future__ import annotations

from collections import defaultdict
from itertools import product
from typing import NamedTuple

from tilegen.hardware.atoms import K_BITS, MAX_N, WGMMA_M
from tilegen.hardware.machine import Machine
from tilegen.ir.nodes import Buffer
from tilegen.passes.schedule.operations import Op
from tilegen.passes.schedule.plan import Plan
from tilegen.passes.schedule.sweeps import sweep_registers
from tilegen.schedule import COMPUTE, LOAD

#: The first trips fill the pipeline, and the rest are averaged.
_FILLING_TRIPS, _STEADY_TRIPS = 3, 4


class Stall(NamedTuple):
    """The tensor cores are idle before `mma`. It waits for `work`, which waits for `source`."""

    cycles: float
    mma: Op
    work: Op
    source: Op | None
    #: All that runs between the two, `work` among it, the latest first.
    chain: list[Op]


class _Run(NamedTuple):
    """One operation on one slice of one trip."""

    op: Op
    end: float
    #: The run that it could not start before.
    cause: _Run | None


class _Step(NamedTuple):
    """What is the same in every run of an operation."""

    #: Who runs it, for each slice.
    streams: list[tuple[str, int]]
    #: What it waits for, of how many trips before, and the cycles until it hears of that.
    awaited: list[tuple[Op, int, float]]
    #: The cycles of taking a turn, and those for which it holds its role.
    delay: float
    busy: float
    #: The MMAs that run on, if its role waits for its own.
    in_flight: tuple[Op, ...] | None
    #: How far a wgmma's issue can be ahead of the tensor cores.
    queued: float | None


class Player:
    """Plays a few trips. Each role runs its operations in order, and so do the tensor cores.

    The compute role's warpgroups go in step, unless the plan has slices. Then an issuer serves them
    round by round, or each takes its turn at every run of wgmmas.
    """

    def __init__(self, plan: Plan, *, has_loads: bool = True, slowdown: float = 1) -> None:
        """`slowdown` stretches all the work that is not the tensor cores'."""
        self._slowdown = slowdown
        self._ops = [op for op in plan.ops if has_loads or not op.load]
        self._plan, self._machine = plan, plan.graph.program.target.machine
        self._slices, self._takes_turns = plan.slices, plan.slices > 1 and not plan.has_issuer
        self._openers = {turn[0] for turn in plan.turns} if self._takes_turns else set()
        #: Every slice runs one of these before any runs the next.
        self._parts: list[list[Op]] = [[]]
        for op in self._ops:
            self._parts += [[]] * (self._takes_turns and op in self._openers | plan.meetings)
            self._parts[-1] = [*self._parts[-1], op]
        self._steps = {op: self._step(op) for op in self._ops}
        self._runs: dict[tuple[Op, int, int], _Run] = {}
        #: When each role is free, and what it has last run; when the tensor cores and L2 are.
        self._free: dict[tuple[str, int], tuple[float, _Run | None]] = defaultdict(
            lambda: (0, None)
        )
        self._tensor = self._port = 0.0
        self._last_mmas: dict[int, _Run] = {}
        #: The compute role releases a slot only when it has waited for the MMAs that read it.
        self._unretired: list[list[tuple[Op, int, int]]] = [[] for _ in range(self._slices)]
        self._released: dict[tuple[Op, int, int], float] = {}
        self._stalls: list[tuple[float, _Run]] = []
        ends = [self._iterate(n) for n in range(_FILLING_TRIPS + _STEADY_TRIPS)]
        #: The cycles of one trip.
        self.period = (ends[-1] - ends[_FILLING_TRIPS - 1]) / _STEADY_TRIPS

    def _step(self, op: Op) -> _Step:
        plan, machine = self._plan, self._machine
        role, cost = plan.roles[op], plan.graph.costs[op]
        # Warpgroups that take turns work beside each other's wgmmas, which hold arithmetic up.
        issuing = cost.issue / (1 - machine.wgmma_register_share) * self._takes_turns
        return _Step(
            [(LOAD if op.load else role, n * (role == COMPUTE)) for n in range(self._slices)],
            [
                (a, n, machine.mbarrier_latency * (plan.roles[a] != role))
                for a, n in plan.awaited[op]
            ],
            machine.barrier_latency * (op in self._openers) * self._slowdown,
            max(cost.busy, issuing) / self._slices * self._slowdown,
            plan.in_flight[op] if role == COMPUTE and plan.drains else None,
            _queued_cycles(op, machine) if op.completion == "group" else None,
        )

    def _iterate(self, iteration: int) -> float:
        plan = self._plan
        self._stalls.clear()
        for ops in self._parts:
            if self._takes_turns and ops and ops[0] in plan.meetings:
                self._meet(ops[0], iteration - plan.stages[ops[0]])
            for part, op in product(range(self._slices), ops):
                if (trip := iteration - plan.stages[op]) >= 0 and not (op.load and part):
                    self._play(op, part, trip)
        for part, last in self._last_mmas.items() if plan.drains else ():
            if last.end > self._free[COMPUTE, part][0]:
                self._free[COMPUTE, part] = last.end, last
            self._retire((), part, self._free[COMPUTE, part][0])
        return max([self._tensor, *(time for time, _ in self._free.values())])

    def _meet(self, op: Op, trip: int) -> None:
        parts = range(self._slices)
        last = max((self._ready(op, part, trip) for part in parts), key=lambda ready: ready[0])
        self._free.update(((COMPUTE, part), last) for part in parts)

    def _ready(self, op: Op, part: int, trip: int) -> tuple[float, _Run | None]:
        """When an operation can start, and the run that it waits for last."""
        step = self._steps[op]
        start, cause = self._free[step.streams[part]]
        for first, distance, latency in step.awaited:
            key = first, 0 if first.load else self._slices - 1 if op.load else part, trip - distance
            if run := self._runs.get(key):
                end = max(run.end, self._released.get(key, 0)) if op.load else run.end
                if end + latency > start:
                    start, cause = end + latency, run
        return start, cause

    def _play(self, op: Op, part: int, trip: int) -> None:
        step, cost = self._steps[op], self._plan.graph.costs[op]
        start, cause = self._ready(op, part, trip)
        start += step.delay
        if step.in_flight is not None:
            self._retire(step.in_flight, part, start)
            if op.completion != "none":
                self._unretired[part].append((op, part, trip))
        free = start + step.busy
        if op.load:
            self._port = max(self._port, start + cost.latency) + cost.port
            run = _Run(op, self._port, cause)
        elif cost.tensor:
            idle = max(free - self._tensor, 0)
            self._tensor += idle + cost.tensor / self._slices
            run = _Run(op, self._tensor + self._machine.async_mma_latency, cause if idle else None)
            self._stalls.append((idle, run))
            self._last_mmas[part] = run
            if step.queued is not None:
                free = max(free, self._tensor - step.queued)
            elif op.completion == "none" and self._plan.roles[op] == COMPUTE:
                free = run.end
        else:
            run = _Run(op, free := free + cost.latency * self._slowdown, cause)
        self._runs[op, part, trip] = run
        # An MMA or a load is only issued, so what held it up holds up the next operation too.
        self._free[step.streams[part]] = free, run if free == run.end else cause

    def _retire(self, running: tuple[Op, ...], part: int, now: float) -> None:
        own = self._unretired[part]
        while own and own[0][0] not in running:  # They end in order.
            self._released[own.pop(0)] = now

    def worst_stall(self) -> Stall | None:
        """The longest pause of the tensor cores in a steady trip, and the most work before it."""
        idle, run = max(self._stalls, key=lambda stall: stall[0], default=(0, None))
        costs, chain = self._plan.graph.costs, list[Op]()
        cause = run.cause if run else None
        while cause and not costs[cause.op].tensor and len(chain) < len(costs):
            chain.append(cause.op)
            cause = cause.cause
        if not (idle and run and chain):
            return None
        work = max(chain, key=lambda op: costs[op].busy + costs[op].port + costs[op].latency)
        cycles = sum(idle for idle, _ in self._stalls)
        return Stall(cycles, run.op, work, cause and cause.op, chain)


def _queued_cycles(op: Op, machine: Machine) -> float:
    """The work of the wgmmas that the tensor cores can queue. A warp is held up by any more."""
    columns = min(op.mmas[0].c.shape[-1], MAX_N)
    return machine.async_mma_queue * WGMMA_M * columns * (K_BITS // 16) / machine.tensor_fmas


def peak_registers(plan: Plan) -> dict[Buffer, int]:
    """The fragments that a thread of the compute role holds when it holds the most."""
    graph, backwards = plan.graph, plan.of(COMPUTE)[::-1]
    sizes, used = graph.registers, graph.fragments
    live: set[Buffer] = set()
    for op in backwards:  # This finds what goes round the loop.
        live = (live | used[op]) - graph.born_at[op]
    peak, most = dict[Buffer, int](), 0
    for op in backwards:
        flying = set[Buffer]().union(*(used[mma] for mma in plan.in_flight[op]))
        after, live = live, (live | used[op]) - graph.born_at[op]
        for held in (after | flying, live | flying):
            now = {buffer: sizes[buffer] for buffer in held}
            if op.kind == "sweep":
                now |= dict.fromkeys(used[op] & op.writes, sweep_registers(graph.program, op))
            if (total := sum(now.values())) > most:
                peak, most = now, total
    return peak
