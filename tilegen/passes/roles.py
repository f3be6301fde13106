"""How many threads a block has, and how it shares a multiprocessor and its registers."""

from __future__ import annotations

from dataclasses import dataclass

from tilegen.hardware.targets import (
    MAX_THREAD_REGISTERS,
    REGISTERS_PER_SM,
    RESERVED_SHARED_BYTES,
    TMEM_COLUMNS,
    WARP_THREADS,
    WARPGROUP_THREADS,
)
from tilegen.ir.effects import accesses
from tilegen.ir.nodes import Block
from tilegen.passes.allocate import Arena
from tilegen.passes.nodes import split_roles
from tilegen.passes.unit import Unit

#: setmaxnreg counts in steps of 8, from 24 (PTX ISA 9.7.19.5).
_STEP, _FEWEST, _MOST = 8, 24, 240
#: For a role that keeps values loaded from memory, or issues MMAs.
_BUSY_PRODUCER = 40


@dataclass(frozen=True)
class Roles:
    threads: int
    #: The second argument of `__launch_bounds__`, which fixes the registers at entry.
    register_blocks: int = 1
    #: Of each producer thread and each consumer thread, if the kernel moves them.
    registers: tuple[int, int] | None = None

    @property
    def entry_registers(self) -> int:
        share = REGISTERS_PER_SM // (self.threads * self.register_blocks) // _STEP * _STEP
        return min(share, MAX_THREAD_REGISTERS)

    def resident_blocks(self, unit: Unit, arena: Arena) -> int:
        """How many blocks surely fit one multiprocessor."""
        blocks = self.register_blocks
        fits = arena.shared_bytes <= shared_share(unit, blocks)
        return blocks if fits and blocks * arena.tmem_columns <= TMEM_COLUMNS else 1


def shared_share(unit: Unit, blocks: int) -> int:
    """The most shared memory with which that many blocks are resident together."""
    return (unit.target.shared_bytes + RESERVED_SHARED_BYTES) // blocks - RESERVED_SHARED_BYTES


def _with_producer(unit: Unit, producer: int, added_warps: int = 1) -> Roles:
    consumers = unit.block.count
    plain = Roles(consumers + added_warps * WARP_THREADS)
    if consumers % WARPGROUP_THREADS or not unit.kernel.rebalance_registers:
        return plain
    if consumers == WARPGROUP_THREADS and not (unit.target.has_wgmma or unit.target.has_tcgen05):
        return plain  # mma.sync holds its operands too, and wants every register.
    # With one consumer warpgroup, two blocks fit a multiprocessor and hide each other's epilogues.
    roles = Roles(consumers + WARPGROUP_THREADS, 2 if consumers == WARPGROUP_THREADS else 1)
    left = roles.entry_registers * roles.threads - producer * WARPGROUP_THREADS
    consumer = min(left // consumers // _STEP * _STEP, _MOST)
    if consumer <= roles.entry_registers:
        return plain
    return Roles(roles.threads, roles.register_blocks, (producer, consumer))


def consumer_registers(unit: Unit) -> int:
    """What each of the author's threads may use beside a producer role."""
    roles = _with_producer(unit, _FEWEST)
    return roles.registers[1] if roles.registers else roles.entry_registers


def plan_roles(unit: Unit, body: Block) -> Roles:
    added, _ = split_roles(body)
    if not added:
        return Roles(unit.block.count)
    busy = len(added) > 1 or any(access.region.shape == () for access in accesses(*added))
    return _with_producer(unit, _BUSY_PRODUCER if busy else _FEWEST, len(added))
