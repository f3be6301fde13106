"""What one block does for one tile of the grid: each statement, how often, and at what cost.

The figures are rough estimates in cycles of one multiprocessor, good for telling a trifle from a
real loss. Run-time sizes are taken to be large.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from math import ceil, sqrt

from tilegen.hardware.machine import Machine
from tilegen.hardware.targets import Threads
from tilegen.ir.nodes import Buffer, For, Stmt, While
from tilegen.passes.advice.requests import Request
from tilegen.passes.analysis.statements import is_thread_level
from tilegen.passes.nodes import Mma

#: A loss is worth a line if it adds this share to the time that the kernel needs anyway.
NOTICEABLE = 0.25
#: NVRTC unrolls a plain `for` loop about this far, and ptxas issues those trips' loads together.
_UNROLLED_TRIPS = 4


@dataclass(eq=False)
class Work:
    """A statement with no others in it, or a whole parallel loop."""

    stmt: Stmt
    threads: Threads
    #: How often the block runs it.
    count: float
    loop: Loop | None
    #: The cycles of one run on the tensor cores, and on the other pipes.
    tensor_cycles: float = 0
    pipe_cycles: float = 0
    requests: list[Request] = field(default_factory=list)
    #: How many warps run it, on average.
    warps: float = 0

    @property
    def loads(self) -> list[Request]:
        """Its reads of global memory."""
        return [r for r in self.requests if r.buffer.scope == "global" and not r.writes]

    def round_trips(self, outer: Loop | None) -> float:
        """How often its loads are waited for in one trip of a loop around it, or in the block."""
        batch, loop = 1.0, self.loop
        while loop and loop is not outer and loop.is_unrolled:
            batch, loop = batch * loop.trips, loop.parent
        if loop and loop is not outer and isinstance(loop.stmt, For) and loop.is_thread_level:
            batch *= min(loop.trips, _UNROLLED_TRIPS)
        return self.count / (outer.count if outer else 1) / max(batch, 1)


@dataclass(eq=False)
class Loop:
    stmt: For | While
    #: All its trips in one block, however often the loop is entered.
    count: float
    parent: Loop | None
    #: Whether a role that the compiler added runs it.
    is_added: bool
    #: Whether it may take many more trips in some blocks than in others.
    is_uneven: bool
    #: In program order, with the branches laid end to end.
    body: list[Work | Loop] = field(default_factory=list)

    @property
    def trips(self) -> float:
        return self.count / (self.parent.count if self.parent else 1)

    @cached_property
    def is_thread_level(self) -> bool:
        return is_thread_level(self.stmt)

    @property
    def is_unrolled(self) -> bool:
        return isinstance(self.stmt, For) and self.stmt.kind != "serial" and self.is_thread_level

    @cached_property
    def completions(self) -> set[str]:
        """How its MMAs complete; see `MmaPlan`."""
        found: set[str] = set()
        for item in (item for item in self.body if item.tensor_cycles):
            if isinstance(item, Loop):
                found |= item.completions
            elif isinstance(item.stmt, Mma):
                found.add(item.stmt.plan.completion)
        return found

    @cached_property
    def tensor_cycles(self) -> float:
        """Of one trip."""
        return sum(item.tensor_cycles * item.count for item in self.body) / self.count

    @cached_property
    def trip(self) -> list[Work | Loop]:
        """The body, with each loop that has no MMAs replaced by what it holds."""
        return [
            inner
            for item in self.body
            for inner in (
                item.trip if isinstance(item, Loop) and not item.tensor_cycles else [item]
            )
        ]


@dataclass(eq=False)
class Profile:
    machine: Machine
    #: The grid's blocks, or its tiles if the kernel is persistent; and whether that is certain.
    tiles: float
    has_fixed_grid: bool
    works: list[Work] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    #: How many blocks fit a multiprocessor, and what decides that.
    resident: int = 1
    resident_limit: str = ""
    #: The bytes that the launch needs of each tensor, and those that DRAM moves for them.
    needed_bytes: dict[Buffer, float] = field(default_factory=dict)
    dram_bytes: dict[Buffer, float] = field(default_factory=dict)

    @property
    def rounds(self) -> int:
        """The tiles of the busiest multiprocessor."""
        return ceil(self.tiles / self.machine.multiprocessors)

    @property
    def together(self) -> int:
        """The blocks that really share a multiprocessor."""
        return min(self.resident, self.rounds)

    @cached_property
    def tensor_cycles(self) -> float:
        return sum(work.tensor_cycles * work.count for work in self.works)

    @cached_property
    def is_uneven(self) -> bool:
        """Whether some tiles may take much longer than others."""
        main = (loop for loop in self.loops if loop.tensor_cycles or not self.tensor_cycles)
        return any(loop.is_uneven for loop in main)

    @cached_property
    def teams(self) -> int:
        """How many groups of a block's threads issue MMAs of their own."""
        return len({work.threads for work in self.works if work.tensor_cycles})

    def units(self, *, ideal: bool) -> dict[str, float]:
        """What a block takes of each unit; if `ideal`, with no sector or bank wasted."""
        units: dict[str, float] = defaultdict(float, tensor=self.tensor_cycles)
        for work in self.works:
            units["pipes"] += work.pipe_cycles * work.count
            for request in work.requests:
                cycles = request.cycles(self.machine, ideal=ideal)
                units[request.buffer.scope] += cycles * work.count
        return units

    def unit_cycles(self, *, ideal: bool) -> float:
        """Of the busiest unit."""
        return max(self.units(ideal=ideal).values())

    def dram_cycles(self, size_bytes: float) -> float:
        return self.machine.cycles(size_bytes / self.machine.dram_bytes_per_ns)

    @cached_property
    def dram_bound(self) -> float:
        """The cycles in which DRAM could move what the launch needs."""
        return self.dram_cycles(sum(self.needed_bytes.values()))

    @cached_property
    def bound(self) -> float:
        """The cycles of the launch if only its busiest unit, or DRAM, held it up."""
        return max(self.rounds * self.unit_cycles(ideal=True), self.dram_bound)

    @cached_property
    def _requested_bytes(self) -> dict[Buffer, float]:
        found: dict[Buffer, float] = defaultdict(float)
        for work in self.works:
            for request in work.requests:
                found[request.buffer] += request.useful_bytes * request.count * work.count
        return found

    def _unread_share(self, tensor: Buffer) -> float:
        """Of the bytes that blocks ask of it, those that nobody has read before."""
        return self.needed_bytes[tensor] / max(self._requested_bytes[tensor] * self.tiles, 1)

    def _mean_latency(self, load: Request, misses: float) -> float:
        machine = self.machine
        nanoseconds = misses * machine.dram_latency_ns + (1 - misses) * machine.l2_latency_ns
        return machine.cycles(nanoseconds) + load.is_bulk * machine.tma_latency

    def latency(self, load: Request) -> float:
        """Of a global load: DRAM's for the share of the bytes that nobody has read before."""
        return self._mean_latency(load, self._unread_share(load.buffer))

    def tile_latency(self, load: Request) -> float:
        """Of a tile that the blocks of a wave ask for at once: if one misses L2, they all wait.

        A wave is about a square of the grid, and one side of it shares a tile. What fits half of
        L2 stays there, from one wave to the next or from an earlier launch.
        """
        kept = self.machine.l2_bytes / 2
        if sum(self.needed_bytes.values()) <= kept:
            return self._mean_latency(load, 0)
        sharers = sqrt(min(self.tiles, self.together * self.machine.multiprocessors))
        misses = min(self._unread_share(load.buffer) * sharers, 1)
        return self._mean_latency(load, misses if self.needed_bytes[load.buffer] <= kept else 1)

    def matters(self, lost_cycles: float, share: float = NOTICEABLE) -> bool:
        """Whether the launch would notice this loss. One that is shorter than a launch it won't."""
        return lost_cycles >= max(share * self.bound, self.machine.cycles(self.machine.launch_ns))
