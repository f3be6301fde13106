"""How many threads and registers a block's roles have, and how many blocks fit a multiprocessor."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from tilegen.emitters.mma.protocol import InRegisters
from tilegen.hardware.atoms import BESIDE_A_WGMMA, MAX_N, wgmma_registers
from tilegen.hardware.dtypes import DTYPES, packed_bits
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
from tilegen.ir.effects import accesses, touched
from tilegen.ir.expr import constant
from tilegen.ir.nodes import Block, For, Gemm, Stmt
from tilegen.ir.walk import find, walk
from tilegen.layout.core import REG
from tilegen.passes.analysis.statements import is_intrinsic, is_wgmma, signals, split_roles
from tilegen.passes.nodes import TILE_OPERATIONS
from tilegen.passes.plans import Arena
from tilegen.passes.program import TileProgram

#: setmaxnreg counts in steps of 8, from 24 (PTX ISA 9.7.19.5).
_STEP, _FEWEST, _MOST = 8, 24, 240
#: For a role that keeps values loaded from memory, or issues MMAs.
_BUSY_PRODUCER = 40
#: Registers that a thread needs beside its fragments.
SPARE_REGISTERS = 24


@dataclass(frozen=True)
class Roles:
    """A block's threads, those of the added roles included, and their registers."""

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

    def resident_blocks(self, program: TileProgram, arena: Arena) -> int:
        """How many blocks surely fit one multiprocessor."""
        blocks = self.register_blocks
        fits = arena.shared_bytes <= shared_share(program, blocks)
        return blocks if fits and blocks * arena.tmem_columns <= TMEM_COLUMNS else 1


def is_warpgroups(threads: Threads) -> bool:
    return threads.start % WARPGROUP_THREADS == threads.count % WARPGROUP_THREADS == 0


def warpgroups(threads: Threads) -> list[Threads]:
    starts = range(threads.start, threads.stop, WARPGROUP_THREADS)
    return [Threads(start, WARPGROUP_THREADS) for start in starts]


def shared_share(program: TileProgram, blocks: int) -> int:
    """The most shared memory with which that many blocks are resident together."""
    return (program.target.shared_bytes + RESERVED_SHARED_BYTES) // blocks - RESERVED_SHARED_BYTES


def _with_producer(program: TileProgram, producer: int, added_warps: int = 1) -> Roles:
    consumers = program.block.count
    plain = Roles(consumers + added_warps * WARP_THREADS)
    if consumers % WARPGROUP_THREADS or not program.kernel.rebalance_registers:
        return plain
    if consumers == WARPGROUP_THREADS and not (
        program.target.has_wgmma or program.target.has_tcgen05
    ):
        return plain  # mma.sync holds its operands too, and wants every register.
    # With one consumer warpgroup, two blocks fit a multiprocessor and hide each other's epilogues.
    roles = Roles(consumers + WARPGROUP_THREADS, 2 if consumers == WARPGROUP_THREADS else 1)
    left = roles.entry_registers * roles.threads - producer * WARPGROUP_THREADS
    consumer = min(left // consumers // _STEP * _STEP, _MOST)
    if consumer <= roles.entry_registers:
        return plain
    return Roles(roles.threads, roles.register_blocks, (producer, consumer))


def consumer_registers(program: TileProgram) -> int:
    """What each of the author's threads may use beside a producer role."""
    roles = _with_producer(program, _FEWEST)
    return roles.registers[1] if roles.registers else roles.entry_registers


def is_scheduled_by_hand(body: Block) -> bool:
    return any(signals(s) or is_intrinsic(s, "set_max_nreg", "sync_cluster") for s in walk(body))


def may_add_role(program: TileProgram, body: Block) -> bool:
    """Whether the kernel has a pipelined loop, room for a producer, and no schedule of its own."""
    allowed = program.target.has_tma and program.options.tma and program.options.warp_roles
    return allowed and not is_scheduled_by_hand(body) and not why_no_role(program, body)


def why_no_role(program: TileProgram, body: Block) -> str:
    """What keeps a producer out of a kernel whose author has not ruled one out, or nothing."""
    if not any(loop.stages for loop in find(body, For)):
        return "no loop is T.Pipelined"
    if program.block.count + WARPGROUP_THREADS > MAX_BLOCK_THREADS:
        return f"{program.block.count} threads leave no room for one more warpgroup"
    if _crowds_out_a_sum(program):
        return "the accumulator would not fit the registers beside one. Use a smaller tile"
    return ""


def _crowds_out_a_sum(program: TileProgram) -> bool:
    """Whether an accumulator fits the registers, but would not beside a producer."""
    sums = (gemm.c for gemm in find(program.source.body, Gemm))
    bits = max((prod(c.extents) * DTYPES[c.buffer.dtype].bits for c in sums), default=0)
    needed = bits // 32 // program.block.count + BESIDE_A_WGMMA
    alone = Roles(program.block.count).entry_registers
    return not program.target.has_tcgen05 and consumer_registers(program) < needed <= alone


def budgets(body: Block, *, more: bool) -> list[int]:
    """The counts that the author's setmaxnreg raise registers to, or lower them to."""
    every = (s.args for s in walk(body) if is_intrinsic(s, "set_max_nreg"))
    return [constant(count) or 0 for count, raises in every if constant(raises) == more]


def expected_registers(program: TileProgram, body: Block) -> tuple[int, int]:
    """Before there is a schedule: what a thread can count on at launch, and while it multiplies."""
    if may_add_role(program, body):
        return Roles(program.block.count + WARP_THREADS).entry_registers, consumer_registers(
            program
        )
    most = Roles(program.block.count).entry_registers
    working = max(budgets(body, more=True), default=most)
    return min(most, working), working


def plan_roles(program: TileProgram, body: Block) -> Roles:
    added, _ = split_roles(body)
    if not added:
        return Roles(program.block.count)
    busy = len(added) > 1 or any(access.region.shape == () for access in accesses(*added))
    roles = _with_producer(program, _BUSY_PRODUCER if busy else _FEWEST, len(added))
    if roles.register_blocks > 1 and _widest_instruction(body) > roles.entry_registers:
        return Roles(program.block.count + len(added) * WARP_THREADS)
    return roles


def fragment_registers(program: TileProgram, *stmts: Stmt) -> int:
    fragments = (buffer for buffer in touched(*stmts) if buffer.scope == "fragment")
    return sum(-(-program.layouts[f].extent(REG) * packed_bits(f.dtype) // 32) for f in fragments)


def likely_residency(program: TileProgram) -> tuple[int, str]:
    """How many blocks of a finished program may share a multiprocessor, and what limits that.

    ptxas has yet to choose the registers, so this errs on the side of more blocks.
    """
    machine, arena, roles = program.target.machine, program.arena, plan_roles(program, program.body)
    assert arena
    operations = (stmt for stmt in walk(program.body) if isinstance(stmt, TILE_OPERATIONS))
    held = max((fragment_registers(program, stmt) for stmt in operations), default=0)
    registers = roles.entry_registers if roles.registers else held + SPARE_REGISTERS
    limits = {
        "warps": machine.resident_warps * WARP_THREADS // roles.threads,
        "blocks": machine.resident_blocks,
        "registers": REGISTERS_PER_SM // (registers * roles.threads),
        "shared memory": machine.shared_bytes // (arena.shared_bytes + RESERVED_SHARED_BYTES),
        "tensor memory": TMEM_COLUMNS // max(arena.tmem_columns, 1),
    }
    if program.workers is not None:
        limits["persistent blocks"] = roles.resident_blocks(program, arena)
    limit = min(limits, key=lambda name: limits[name])
    return max(limits[limit], 1), limit


def _widest_instruction(body: Block) -> int:
    """The registers at launch that any wgmma of a single warpgroup may need."""
    plans = (s.plan for s in walk(body) if is_wgmma(s))
    needs = (
        wgmma_registers(min(plan.c.layout.shape[1], MAX_N), plan.c.dtype)
        + 4 * isinstance(plan.a, InRegisters)
        for plan in plans
    )
    return max(needs, default=0)
