"""How many threads a block has, and how it shares a multiprocessor and its registers."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from tilegen.emitters.mma.protocol import InRegisters
from tilegen.hardware.atoms import BESIDE_A_WGMMA, MAX_N, wgmma_registers
from tilegen.hardware.dtypes import DTYPES
from tilegen.hardware.targets import (
    MAX_BLOCK_THREADS,
    MAX_THREAD_REGISTERS,
    REGISTERS_PER_SM,
    RESERVED_SHARED_BYTES,
    TMEM_COLUMNS,
    WARP_THREADS,
    WARPGROUP_THREADS,
    Threads,
)
from tilegen.ir.effects import accesses
from tilegen.ir.expr import constant
from tilegen.ir.nodes import Block, For, Gemm, Intrinsic
from tilegen.ir.walk import walk
from tilegen.passes.allocate import Arena
from tilegen.passes.nodes import Mma, signals, split_roles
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
        """Each quarter of a multiprocessor has its own registers, so warps count in fours."""
        groups = -(-self.threads * self.register_blocks // WARPGROUP_THREADS)
        share = REGISTERS_PER_SM // (groups * WARPGROUP_THREADS) // _STEP * _STEP
        return min(share, MAX_THREAD_REGISTERS)

    def resident_blocks(self, unit: Unit, arena: Arena) -> int:
        """How many blocks surely fit one multiprocessor."""
        blocks = self.register_blocks
        fits = arena.shared_bytes <= shared_share(unit, blocks)
        return blocks if fits and blocks * arena.tmem_columns <= TMEM_COLUMNS else 1


def is_warpgroups(team: Threads) -> bool:
    return team.start % WARPGROUP_THREADS == team.count % WARPGROUP_THREADS == 0


def warpgroups(team: Threads) -> list[Threads]:
    starts = range(team.start, team.stop, WARPGROUP_THREADS)
    return [Threads(start, WARPGROUP_THREADS) for start in starts]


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


def may_add_role(unit: Unit, body: Block) -> bool:
    """Whether the kernel has a pipelined loop, room for a producer, and no schedule of its own."""
    every = list(walk(body))
    by_hand = any(
        signals(s) or (isinstance(s, Intrinsic) and s.name in ("set_max_nreg", "sync_cluster"))
        for s in every
    )
    allowed = unit.target.has_tma and unit.options.tma and unit.options.warp_roles
    fits = unit.block.count + WARPGROUP_THREADS <= MAX_BLOCK_THREADS
    fits = fits and not _crowds_out_a_sum(unit)
    return allowed and fits and not by_hand and any(isinstance(s, For) and s.stages for s in every)


def _crowds_out_a_sum(unit: Unit) -> bool:
    """Whether an accumulator fits the registers, but would not beside a producer."""
    sums = (s.c for s in walk(unit.kernel.body) if isinstance(s, Gemm))
    bits = max((prod(c.extents) * DTYPES[c.buffer.dtype].bits for c in sums), default=0)
    needed = bits // 32 // unit.block.count + BESIDE_A_WGMMA
    alone = Roles(unit.block.count).entry_registers
    return not unit.target.has_tcgen05 and consumer_registers(unit) < needed <= alone


def budgets(body: Block, *, more: bool) -> list[int]:
    """The counts that the author's setmaxnreg raise registers to, or lower them to."""
    every = (s.args for s in walk(body) if isinstance(s, Intrinsic) and s.name == "set_max_nreg")
    return [constant(count) or 0 for count, raises in every if constant(raises) == more]


def expected_registers(unit: Unit, body: Block) -> tuple[int, int]:
    """Before there is a schedule: what a thread can count on at launch, and while it multiplies."""
    if may_add_role(unit, body):
        return Roles(unit.block.count + WARP_THREADS).entry_registers, consumer_registers(unit)
    most = Roles(unit.block.count).entry_registers
    working = max(budgets(body, more=True), default=most)
    return min(most, working), working


def plan_roles(unit: Unit, body: Block) -> Roles:
    added, _ = split_roles(body)
    if not added:
        return Roles(unit.block.count)
    busy = len(added) > 1 or any(access.region.shape == () for access in accesses(*added))
    roles = _with_producer(unit, _BUSY_PRODUCER if busy else _FEWEST, len(added))
    if roles.register_blocks > 1 and _widest_instruction(body) > roles.entry_registers:
        return Roles(unit.block.count + len(added) * WARP_THREADS)
    return roles


def _widest_instruction(body: Block) -> int:
    """The registers at launch that any wgmma of a single warpgroup may need."""
    plans = (s.plan for s in walk(body) if isinstance(s, Mma) and s.plan.completion == "group")
    needs = (
        wgmma_registers(min(plan.c.layout.shape[1], MAX_N), plan.c.dtype)
        + 4 * isinstance(plan.a, InRegisters)
        for plan in plans
    )
    return max(needs, default=0)
