"""How many threads a block has, and how its registers are shared between its roles."""

from __future__ import annotations

from dataclasses import dataclass

from tilegen.hardware.targets import REGISTERS_PER_SM, WARP_THREADS, WARPGROUP_THREADS
from tilegen.ir.effects import accesses
from tilegen.ir.nodes import Block
from tilegen.passes.allocate import Arena
from tilegen.passes.nodes import Producer
from tilegen.passes.unit import Unit

#: setmaxnreg counts in steps of 8, from 24 (PTX ISA 9.7.19.5).
_STEP, _FEWEST, _MOST = 8, 24, 240
#: For a producer that keeps values loaded from memory.
_PRODUCER_WITH_LOADS = 40


@dataclass(frozen=True)
class Roles:
    threads: int
    #: The second argument of `__launch_bounds__`, which fixes the registers at entry.
    resident_blocks: int = 1
    #: Of each producer thread and each consumer thread, if the kernel moves them.
    registers: tuple[int, int] | None = None

    @property
    def entry_registers(self) -> int:
        return REGISTERS_PER_SM // (self.threads * self.resident_blocks) // _STEP * _STEP


def plan_roles(unit: Unit, body: Block, arena: Arena) -> Roles:
    consumers = unit.block.count
    if not body or not isinstance(body[0], Producer):
        return Roles(consumers)
    if consumers % WARPGROUP_THREADS or not unit.kernel.rebalance_registers:
        return Roles(consumers + WARP_THREADS)
    # With one consumer warpgroup, two blocks fit a multiprocessor and hide each other's epilogues.
    roles = Roles(consumers + WARPGROUP_THREADS, 2 if consumers == WARPGROUP_THREADS else 1)
    loads = any(access.region.shape == () for access in accesses(body[0]))
    producer = _PRODUCER_WITH_LOADS if loads else _FEWEST
    left = roles.entry_registers * roles.threads - producer * WARPGROUP_THREADS
    consumer = min(left // consumers // _STEP * _STEP, _MOST)
    if consumer <= roles.entry_registers:
        return Roles(consumers + WARP_THREADS)
    unit.note(
        "roles",
        f"a producer warpgroup with {producer} registers; consumers have {consumer}",
        unit.kernel.span,
    )
    return Roles(roles.threads, roles.resident_blocks, (producer, consumer))
