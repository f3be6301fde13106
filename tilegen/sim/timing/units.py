"""One multiprocessor's units, and what an operation's action does to them.

Each unit serves requests in order, so its state is the time from which it is free. An action
reserves what it needs and works out when its result will be there, and the warp goes on meanwhile.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from tilegen.hardware.machine import SCHEDULERS, Machine
from tilegen.sim.timing import costs
from tilegen.sim.timing.costs import PORT, SHARED, STORES, TENSOR, TMA, TMEM, Operation

#: When something is done, and its name as in "waits for ...".
Done = tuple[float, str]
NEVER_STARTED: Done = (0.0, "")
TENSOR_CORES = costs.UNIT_NAMES[TENSOR]


@dataclass(slots=True, eq=False)
class TensorQueue:
    """The asynchronous MMAs of one tensor core, or with tcgen05, of all four."""

    ends: deque[float] = field(default_factory=lambda: deque([0.0], 64))
    #: The cycles of shared memory that loads and stores have taken, and not yet delayed it by.
    debt: float = 0
    latency: float = 0


@dataclass(slots=True, eq=False)
class Context:
    """What one warp has in flight."""

    scheduler: int
    scoreboards: list[Done] = field(default_factory=lambda: [NEVER_STARTED] * 8)
    groups: list[deque[Done]] = field(default_factory=lambda: [deque(maxlen=64) for _ in range(8)])
    copies: Done = NEVER_STARTED
    stores: Done = NEVER_STARTED

    def hold(self, operation: Operation, read: Done, written: Done) -> None:
        if last := operation.last:
            boards = self.scoreboards
            boards[last.read_scoreboard] = max(boards[last.read_scoreboard], read)
            boards[last.write_scoreboard] = max(boards[last.write_scoreboard], written)


class Multiprocessor:
    """An action takes the time at which it issues, and gives the time at which its warp goes on."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.pipes = [[0.0] * len(costs.UNIT_NAMES) for _ in range(SCHEDULERS)]
        self.free = [0.0] * len(costs.UNIT_NAMES)
        self.queues = [TensorQueue() for _ in range(SCHEDULERS)]
        #: When the stores that warps have issued will have left.
        self.stored = 0.0
        #: If not None, it collects each use of a unit: which, from when, to when, and by what.
        self.uses: list[tuple[int, float, float, Operation]] | None = None

    def _reserve(self, unit: int, now: float, operation: Operation) -> float:
        begins = max(now, self.free[unit])
        self.free[unit] = ends = begins + operation.demand[unit]
        if self.uses is not None:
            self.uses.append((unit, begins, ends, operation))
        return ends

    def _through_port(self, operation: Operation, now: float) -> float:
        if self.machine.async_mma_queue:
            for queue in self.queues:
                queue.debt += operation.demand[SHARED]
        return self._reserve(SHARED, now, operation)

    def transfer(self, operation: Operation, now: float) -> float:
        """When its last byte has moved, but for the latency."""
        free, latest = self.free, now
        for unit, cycles in operation.demand.items():
            if unit >= PORT and cycles:
                free[unit] = max(now, free[unit]) + cycles
                latest = max(latest, free[unit])
        return latest

    def shared(self, warp: Context, operation: Operation, now: float) -> Done:
        served = self._through_port(operation, now)
        warp.hold(
            operation, (served, "shared memory"), (served + operation.latency, "shared memory")
        )
        return served - operation.latency, "shared memory"

    def _global(self, operation: Operation, now: float) -> tuple[float, Done]:
        served = self._through_port(operation, now)
        return served, (self.transfer(operation, served) + operation.latency, "global memory")

    def load(self, warp: Context, operation: Operation, now: float) -> Done:
        served, done = self._global(operation, now)
        warp.hold(operation, (served, "L1"), done)
        return served - self.machine.l1_latency, "L1"

    def copy(self, warp: Context, operation: Operation, now: float) -> Done:
        served, (arrives, _) = self._global(operation, now)
        warp.hold(operation, (served, "L1"), (served, "L1"))
        warp.copies = max(warp.copies, (arrives, "cp.async"))
        return served - self.machine.l1_latency, "L1"

    def store(self, warp: Context, operation: Operation, now: float) -> Done:
        """A store holds its warp up once the warps' queue of them is longer than the latency.

        What TMA has yet to send is not in that queue, since it is still in shared memory.
        """
        served, _ = self._global(operation, now)
        warp.hold(operation, (served, "L1"), (served, "L1"))
        self.stored = max(self.stored, served) + operation.demand.get(STORES, 0)
        room = self.stored - operation.latency, "global stores"
        return max((served - self.machine.l1_latency, "L1"), room)

    def fence(self, warp: Context, operation: Operation, now: float) -> Done:
        return now + operation.latency, "a memory fence"

    def tensor_memory(self, warp: Context, operation: Operation, now: float) -> Done:
        done = self._reserve(TMEM, now, operation) + operation.latency, "tensor memory"
        warp.hold(operation, done, done)
        return NEVER_STARTED

    def _commit(self, warp: Context, operation: Operation, done: Done) -> Done:
        assert operation.last
        warp.hold(operation, done, done)
        warp.groups[min(operation.last.write_scoreboard, operation.last.read_scoreboard)].append(
            done
        )
        return NEVER_STARTED

    def commit_copies(self, warp: Context, operation: Operation, now: float) -> Done:
        return self._commit(warp, operation, warp.copies)

    def commit_stores(self, warp: Context, operation: Operation, now: float) -> Done:
        return self._commit(warp, operation, warp.stores)

    def wait_for_groups(self, warp: Context, operation: Operation, now: float) -> Done:
        assert operation.last
        board, _, rest = operation.last.operands.partition(",")
        groups = warp.groups[costs.WGMMA_GROUPS if "gsb" in board else int(board[-1])]
        keep = int(rest.partition(",")[0], 16)
        return groups[-keep - 1] if keep < len(groups) else NEVER_STARTED

    def _multiply(self, queue: TensorQueue, operation: Operation, now: float, share: int) -> Done:
        """Loads and stores go first at the shared port, and delay an MMA that lacks the slack."""
        ends, depth = queue.ends, self.machine.async_mma_queue
        room = ends[-depth] if len(ends) >= depth else 0
        begins, cycles = max(now, ends[-1]), operation.demand[TENSOR]
        debt = max(0, queue.debt - (begins - ends[-1]))
        paid = min(debt, cycles)
        queue.debt, queue.latency = debt - paid, operation.latency
        ends.append(begins + max(cycles, share * operation.demand[SHARED] + paid))
        if self.uses is not None and queue is self.queues[0]:
            self.uses.append((TENSOR, begins, ends[-1], operation))
        return room, TENSOR_CORES

    def wgmma(self, warp: Context, operation: Operation, now: float) -> Done:
        """Each warp has its scheduler's tensor core, and the four share what they read."""
        queue = self.queues[warp.scheduler]
        room = self._multiply(queue, operation, now, SCHEDULERS)
        assert operation.last
        if "gsb" in operation.last.operands:
            warp.groups[costs.WGMMA_GROUPS].append(self.products_done(queue))
        return room

    def tcgen05(self, warp: Context, operation: Operation, now: float) -> Done:
        return self._multiply(self.queues[0], operation, now, 1)

    @staticmethod
    def products_done(queue: TensorQueue) -> Done:
        return queue.ends[-1] + queue.latency, TENSOR_CORES

    def tma(self, operation: Operation, now: float) -> float:
        """When a copy's last byte has moved, but for the latency."""
        begins = max(now, self.free[TMA])
        return max(self._reserve(TMA, now, operation), self.transfer(operation, begins))
