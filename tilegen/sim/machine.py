"""The state of running clusters, blocks and warps, and what instructions ask of the scheduler."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import numpy.typing as npt

from tilegen.sim.lanes import (
    FULL,
    Array,
    Registers,
    common,
    flags_of,
    mask_of,
    split,
    storage,
)
from tilegen.sim.memory import RANK_SHIFT, FaultError, Region, SharedRegion
from tilegen.sim.special_registers import SPECIAL_REGISTERS

if TYPE_CHECKING:
    from tilegen.sim.check.checker import Checker
    from tilegen.sim.decode import Instruction, Pointer
    from tilegen.sim.grid import Grid

State = TypeVar("State")


class Operation:
    """An issued asynchronous copy or MMA. `action` takes effect after the operations `after`."""

    __slots__ = ("action", "after", "serial", "site", "warp")

    def __init__(
        self,
        warp: Warp,
        site: Instruction,
        action: Callable[[], None],
        after: Sequence[Operation] = (),
    ) -> None:
        self.warp, self.site, self.after = warp, site, after
        self.action: Callable[[], None] | None = action
        self.serial = warp.grid.progress = warp.grid.progress + 1
        warp.cluster.pending[self] = None

    @property
    def done(self) -> bool:
        return self.action is None

    def start(self) -> Operation:
        if self.warp.grid.completion == "eager":
            self.finish()
        return self

    def finish(self) -> None:
        stack = [self]
        while stack:
            operation = stack[-1]
            earlier = [other for other in operation.after if other.action]
            if earlier:
                stack += reversed(earlier)
                continue
            stack.pop()
            action, operation.action, operation.after = operation.action, None, ()
            if action:
                del operation.warp.cluster.pending[operation]
                operation.warp.grid.progress += 1
                try:
                    action()
                except FaultError as fault:
                    if fault.site is None:
                        fault.site, fault.warp = operation.site, operation.warp
                    raise


@dataclass(slots=True)
class Wait:
    """Returned by an instruction to block its lanes until `ready()`; `then` runs as they wake."""

    ready: Callable[[], bool]
    describe: Callable[[], str]
    then: Callable[[], None] | None = None
    needs: Callable[[], Sequence[Operation]] = tuple
    """Operations to finish when every warp is blocked."""
    polls: str = ""
    """If not empty, the wait may also time out; "global" if another cluster could end it."""
    holds_warp: bool = True
    """Whether the warp's other lanes had better stay behind, so as to reconverge."""


def wait_for(operations: Sequence[Operation], then: Callable[[], None]) -> Wait | None:
    """Lets other warps run ahead until some operations have finished."""

    def unfinished() -> list[Operation]:
        return [operation for operation in operations if operation.action]

    if not unfinished():
        then()
        return None
    return Wait(lambda: not unfinished(), lambda: "its asynchronous group", then, unfinished)


@dataclass(slots=True)
class Path:
    """Lanes of one warp that are at the same instruction."""

    pc: int
    mask: int
    wait: Wait | None = None
    active: int = 0
    """The lanes that passed the guard of the instruction that is waiting."""
    parked: bool = False
    """Whether it waits for other lanes to reach its instruction."""


class Groups:
    """The commit groups of one kind of copy. Each lane counts its own, empty ones too."""

    def __init__(self) -> None:
        self.entries: deque[tuple[int, Operation | None, int]] = deque()
        """Lanes, an operation or None for a commit, and the checker's stamp."""

    def commit(self, mask: int) -> None:
        self.entries.append((mask, None, 0))

    def forget_finished(self) -> None:
        """Keeps the queue short for a kernel that hears of its copies through mbarriers only."""
        while len(self.entries) > 64 and (oldest := self.entries[0][1]) and oldest.done:
            self.entries.popleft()

    def retire(self, mask: int, keep: int) -> tuple[list[Operation], int]:
        """Removes all but the lanes' `keep` newest groups: their operations and latest stamp."""
        beyond = [mask] + [0] * (keep + 1)  # beyond[n]: lanes with n commits after this entry
        due, stamp = [], 0
        kept: deque[tuple[int, Operation | None, int]] = deque()
        for lanes, operation, issued in reversed(self.entries):
            if operation is None:
                for n in range(keep, -1, -1):
                    beyond[n + 1] |= beyond[n] & lanes
            elif lanes & beyond[-1]:
                due.append(operation)
                stamp = max(stamp, issued)
            if lanes & ~beyond[-1]:
                kept.appendleft((lanes & ~beyond[-1], operation, issued))
        self.entries = kept
        return due[::-1], stamp


class Stateful:
    """Lets instructions attach state to a warp, block, cluster or grid: one object per class."""

    @cached_property
    def states(self) -> dict[type, Any]:
        return {}

    def state(self, kind: type[State]) -> State:
        found: State | None = self.states.get(kind)
        if found is None:
            found = self.states[kind] = kind()
        return found


class Warp(Stateful):
    """One warp's registers and program counters. It stands for that warp in every batched cluster.

    A value that steers execution, such as a count or a shared address, must be the same in all
    those clusters. Read it through `control`, `value`, `groups` or `uniform`, which split the batch
    where it is not.
    """

    def __init__(self, block: Block, index: int, threads: int) -> None:
        self.block: Block = block
        self.index: int = index
        self.cluster: Cluster = block.cluster
        self.grid: Grid = block.cluster.grid
        self.number = block.rank * self.grid.warps_per_block + index
        """Its index in the cluster."""
        self.batch = self.cluster.batch
        self.check: Checker | None = self.cluster.check
        self.live = self.mask = FULL >> 32 - threads
        self.paths = [Path(0, self.live)]
        self.steps = 0
        self.unsynchronised = False
        """Whether some lanes have done or seen anything since the warp last converged."""
        program = self.grid.program
        self.registers: Registers = self.grid.fresh_registers(self.batch).copy()
        for (name, bits), slot in program.specials.items():
            values = np.empty((self.batch, 32), storage(bits))
            values[...] = np.asarray(SPECIAL_REGISTERS[name](self))
            self.registers[slot] = values.ravel()
        for (address, bits), slot in program.shared_slots.items():
            self.registers[slot] = self.filled(block.rank << RANK_SHIFT | address, storage(bits))

    @cached_property
    def local(self) -> Region:
        size = self.grid.program.local_bytes
        region = Region.blank("local", "local memory", 32 * self.batch * (size + -size % 32), 0xFF)
        region.end = size
        return region

    def filled(self, value: Any, dtype: npt.DTypeLike) -> Array:
        """A register with one value in every lane."""
        return np.full(32 * self.batch, value, dtype)

    def write(self, slot: int, values: Array) -> None:
        """Sets a register in the active lanes only, as an instruction must after waiting."""
        if self.mask != self.live:
            values = np.where(flags_of(self.mask, self.batch), values, self.registers[slot])
        self.registers[slot] = values

    def control(self, values: Array, mask: int | None = None) -> Array:
        """One cluster's 32 lanes of a register. All must agree in the active lanes, or `mask`."""
        if self.batch == 1:
            return values
        mask = mask or self.mask
        if mask != FULL:
            values = values * flags_of(mask, self.batch)
        return common(values, self.batch)

    def true_lanes(self, flags: Array, mask: int | None = None) -> int:
        mask = mask or self.mask
        return mask & mask_of(flags if self.batch == 1 else self.control(flags, mask))

    def value(self, slot: int, lane: int) -> int:
        """One lane's value of a register, on which the whole batch must agree."""
        values = self.registers[slot]
        if self.batch == 1:
            return int(values.item(lane))
        return int(common(values[lane::32], self.batch)[0])

    def groups(self, slot: int, mask: int | None = None) -> list[tuple[int, int]]:
        """Each distinct value of a register among the lanes, with the lanes that hold it."""
        values, mask = self.registers[slot], mask or self.mask
        data = values.tobytes()
        if data == data[: values.itemsize] * (32 * self.batch):
            return [(values.item(0), mask)]
        return split(self.control(values, mask), mask)

    def converge(self, orders_memory: bool = False) -> None:
        """Notes that the active lanes run an instruction together.

        That orders their execution. Only a barrier also lets each see what the others stored.
        """
        if self.check and (self.unsynchronised or orders_memory):
            self.check.converge(self, orders_memory)

    def warn(self, kind: str, site: Instruction, message: str) -> None:
        """Adds a warning to the report of a checked run."""
        if self.grid.record:
            self.grid.record.warn(kind, site, message)

    def require_all_lanes(self, orders: bool = True) -> None:
        if self.mask != FULL:
            raise FaultError(
                f"only {self.mask.bit_count()} lanes run an instruction that needs all 32\n"
                "Move it out of the condition, and launch whole warps."
            )
        if orders:
            self.converge()

    def uniform(self, slot: int, what: str) -> int:
        """The value of a register that must be the same in every active lane."""
        values = self.groups(slot)
        if len(values) > 1:
            raise FaultError(
                f"{what} differs between the lanes of a warp: {values[0][0]:#x}, {values[1][0]:#x}"
            )
        return values[0][0]

    def address(self, pointer: Pointer, lane: int) -> int:
        return (self.value(pointer.slot, lane) + pointer.offset) % (1 << 64)

    def each_lane(self) -> Iterable[int]:
        mask = self.mask
        while mask:
            yield (mask & -mask).bit_length() - 1
            mask &= mask - 1


class Block(Stateful):
    def __init__(self, cluster: Cluster, rank: int) -> None:
        self.cluster, self.rank = cluster, rank
        self.position = cluster.grid.block_position(cluster.index, rank)
        """In the batch's first cluster, which is the one that messages name."""
        self.positions = cluster.grid.block_position(cluster.members[:, None], rank)
        threads = cluster.grid.threads_per_block
        self.warps = [Warp(self, n, min(32, threads - 32 * n)) for n in range(-(-threads // 32))]
        self.running = len(self.warps)
        self.on_lanes_exit: list[Callable[[], None]] = []
        self.on_exit: list[Callable[[], None]] = []


@dataclass(eq=False)
class Cluster(Stateful):
    """A batch of clusters that run in lockstep, often of one. They differ only in their data."""

    grid: Grid
    members: Array
    """The clusters' numbers in the grid."""
    shared: SharedRegion
    check: Checker | None = None
    blocks: list[Block] = field(default_factory=list)
    warps: list[Warp] = field(default_factory=list)
    """Those still running."""
    pending: dict[Operation, None] = field(default_factory=dict)
    """Unfinished operations, oldest first."""

    def __post_init__(self) -> None:
        self.index, self.batch = int(self.members[0]), len(self.members)

    def dissolve(self) -> None:
        """Breaks the reference cycles, so that megabytes do not wait for the garbage collector."""
        for block in self.blocks:
            for part in (*block.warps, block):
                vars(part).clear()
        if self.check:
            self.check.dissolve()
        self.states.clear()
        self.blocks.clear()
