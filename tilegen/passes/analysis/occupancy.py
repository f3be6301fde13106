"""How many threads and registers a block's roles have, and how many blocks fit a multiprocessor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from tilegen.emitters.mma.protocol import InRegisters
from tilegen.emitters.mma.warp_grid import round_up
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
from tilegen.ir.macros import WarpMma
from tilegen.ir.nodes import Block, For, Gemm, Intrinsic, Stmt
from tilegen.ir.walk import contains, find, walk
from tilegen.layout.core import REG
from tilegen.passes.analysis.packing import OutOfSharedMemory, pack_tiles
from tilegen.passes.analysis.statements import is_intrinsic, is_wgmma, signals, split_roles
from tilegen.passes.nodes import TILE_OPERATIONS, Mma, Producer, TileLoop
from tilegen.passes.plans import Arena, Loader
from tilegen.passes.program import TileProgram
from tilegen.schedule import ASSIST, COMPUTE, LOAD, MMA, STORE

#: setmaxnreg counts in steps of 8, from 24 (PTX ISA 9.7.19.5).
_STEP, _FEWEST, _MOST = 8, 24, 240
#: For a role that keeps values loaded from memory, or issues MMAs.
_BUSY_PRODUCER = 40
#: Those of a 128 x 256 x 256 tile of NVFP4, which still leave an issuer with so few registers.
_FEW_SCALES = 6144
#: For the rows' addresses of a role that issues cp.async, and for values that it loads itself.
_NARROW_LOADER, _LOADER, _HOLDING_LOADER = 64, 80, 104
#: What a consumer needs beside the fragments of its MMAs, if it reduces rows and walks tiles too.
_BUSY_CONSUMER = 40
#: For a strip of a tile, and what is added to it or multiplies it.
_ASSIST = 80
#: Accumulators in a thread that leave room for three blocks or more.
_FEW_SUMS = 32
#: With no more registers than this in its fragments, a thread leaves room for a second block.
_FEW_HELD = 64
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
    #: Of each thread of the assist role, if there is one.
    assist_registers: int = 0

    @property
    def entry_registers(self) -> int:
        """Each quarter of a multiprocessor has its own registers, so warps count in fours."""
        groups = -(-self.threads * self.register_blocks // WARPGROUP_THREADS)
        share = REGISTERS_PER_SM // (groups * WARPGROUP_THREADS) // _STEP * _STEP
        return min(share, MAX_THREAD_REGISTERS)

    def resident_blocks(self, program: TileProgram, arena: Arena) -> int:
        """How many blocks surely fit one multiprocessor."""
        for blocks in range(self.register_blocks, 1, -1):
            fits = arena.shared_bytes <= shared_share(program, blocks)
            if fits and blocks * arena.tmem_columns <= TMEM_COLUMNS:
                return blocks
        return 1


def is_warpgroups(threads: Threads) -> bool:
    return threads.start % WARPGROUP_THREADS == threads.count % WARPGROUP_THREADS == 0


def warpgroups(threads: Threads) -> list[Threads]:
    starts = range(threads.start, threads.stop, WARPGROUP_THREADS)
    return [Threads(start, WARPGROUP_THREADS) for start in starts]


def shared_share(program: TileProgram, blocks: int) -> int:
    """The most shared memory with which that many blocks are resident together."""
    return (program.target.shared_bytes + RESERVED_SHARED_BYTES) // blocks - RESERVED_SHARED_BYTES


def _with_producer(program: TileProgram, producer: int, *, issuer: bool = False) -> Roles:
    consumers, loader = program.block.count, program.loader or Loader(1, producer)
    producer = max(producer, _issuer_registers(program) * issuer)
    producer, added = max(producer, loader.registers), (loader.warps + issuer) * WARP_THREADS
    producer += _extra_registers(program)
    plain = Roles(consumers + added)
    if consumers % WARPGROUP_THREADS or not program.kernel.rebalance_registers:
        return plain
    if consumers == WARPGROUP_THREADS and not (
        program.target.has_wgmma or program.target.has_tcgen05
    ):
        return plain  # mma.sync holds its operands too, and wants every register.
    if multiplies_nothing(program):
        return replace(plain, register_blocks=2) if consumers <= 2 * WARPGROUP_THREADS else plain
    if consumers == WARPGROUP_THREADS and _multiplies_little(program):
        return replace(plain, register_blocks=2)  # With no registers to move, more blocks fit.
    if (blocks := _expanding_blocks(program, plain)) * consumers > 2 * WARPGROUP_THREADS:
        return replace(plain, register_blocks=blocks)
    added = round_up(added, WARPGROUP_THREADS)
    # With one consumer warpgroup, two blocks fit a multiprocessor and hide each other's epilogues.
    roles = Roles(consumers + added, 2 if consumers == added == WARPGROUP_THREADS else 1)
    left = roles.entry_registers * roles.threads - producer * added
    consumer = min(left // consumers // _STEP * _STEP, _MOST)
    if consumer <= roles.entry_registers:
        return plain
    return Roles(roles.threads, roles.register_blocks, (producer, consumer))


def _extra_registers(program: TileProgram) -> int:
    """What costs each of two consumer warpgroups one step."""
    return 2 * _STEP * (program.options.lean_producer is False)


def multiplies_nothing(program: TileProgram) -> bool:
    """Whether it has no product, and so little in its fragments that two blocks fit."""
    body = program.source.body
    if contains(body, Gemm, WarpMma, Intrinsic) or program.options.two_blocks is False:
        return False
    sharers = {"fragment": program.block.count, "local": 1}
    held = (b for b in touched(*body) if b.scope in sharers)
    return sum(b.size * packed_bits(b.dtype) / sharers[b.scope] for b in held) <= 32 * _FEW_HELD


def _multiplies_little(program: TileProgram) -> bool:
    """Whether the kernel has only small products by mma.sync, as decoding does."""
    mmas = find(program.body, Mma)
    sums = {mma.c.buffer: prod(mma.c.extents) for mma in mmas}
    is_small = sum(sums.values()) <= _FEW_SUMS * program.block.count
    return bool(mmas) and is_small and all(mma.plan.completion == "none" for mma in mmas)


def _expanding_blocks(program: TileProgram, roles: Roles) -> int:
    """How many blocks the registers allow, up to four warpgroups, if each product is a small one
    whose left operand the threads make. One then works under the MMAs of another."""
    plans = [mma.plan for mma in find(program.body, Mma)]
    places = [place for plan in plans for place in (plan.a, plan.c)]
    words = [
        place.layout.extent(REG) * packed_bits(place.dtype) // 32
        for place in places
        if isinstance(place, InRegisters)
    ]
    is_small = len(words) == len(places) and 0 < sum(words[1::2]) <= _FEW_SUMS
    if not is_small or program.options.overlap is False:
        return 0
    counts = range(4 * WARPGROUP_THREADS // program.block.count, 0, -1)
    needed = sum(words) + _BUSY_CONSUMER
    return next((n for n in counts if needed <= Roles(roles.threads, n).entry_registers), 0)


def _with_assist(program: TileProgram) -> Roles | None:
    """The assist role takes what the consumers leave."""
    consumers = program.block.count
    roles = Roles(consumers + 2 * WARPGROUP_THREADS)
    loader = program.loader or Loader(1, _BUSY_PRODUCER)
    if loader.warps * WARP_THREADS == WARPGROUP_THREADS:
        return None  # The issuer already has a warpgroup to itself.
    producer = max(loader.registers, _issuer_registers(program)) + _extra_registers(program)
    pool = roles.entry_registers * roles.threads - producer * WARPGROUP_THREADS
    consumer = min((pool - _ASSIST * WARPGROUP_THREADS) // consumers // _STEP * _STEP, _MOST)
    if consumer <= roles.entry_registers or not program.kernel.rebalance_registers:
        return None
    assist = (pool - consumer * consumers) // WARPGROUP_THREADS // _STEP * _STEP
    if program.loader:  # A load role of whole warps has more use for what is left over.
        spare = max(min(assist - _ASSIST, _HOLDING_LOADER - producer), 0)
        producer, assist = producer + spare, assist - spare
    assist = min(assist, roles.entry_registers)
    return replace(roles, registers=(producer, consumer), assist_registers=assist)


def _issuer_registers(program: TileProgram) -> int:
    """ptxas works out the addresses of all of a trip's scales at once, and keeps them."""
    copies = {copy.buffer for mma in find(program.body, Mma) for copy in mma.scale_copies}
    return _BUSY_PRODUCER if sum(tile.size for tile in copies) <= _FEW_SCALES else _LOADER


def loader_for(program: TileProgram, *, is_busy: bool) -> Loader:
    """A load role for cp.async; or a busy one, which holds values or works hard for addresses.

    An issuer shares the first kind's warpgroup, which leaves room for an assist role.
    """
    has_room = program.block.count + 2 * WARPGROUP_THREADS <= MAX_BLOCK_THREADS
    warps = 2 if program.target.has_tcgen05 and not (is_busy and has_room) else 4
    needed = _product_registers(program, program.body) + _BUSY_CONSUMER + SPARE_REGISTERS
    most = _HOLDING_LOADER if is_busy else _NARROW_LOADER if warps == 2 else _LOADER
    usual = replace(program.options, lean_producer=None)
    for registers in range(most, _BUSY_PRODUCER, -_STEP):
        trial = replace(program, loader=Loader(warps, registers), options=usual)
        shares = _with_producer(trial, registers, issuer=program.target.has_tcgen05).registers
        if shares and needed <= shares[1]:
            return Loader(warps, registers)
    return Loader(warps, _BUSY_PRODUCER)


def compute_registers(program: TileProgram, *, issuer: bool = False, assist: bool = False) -> int:
    """What each of the author's threads may use beside these roles; 0 if they cannot be had."""
    roles: Roles | None = Roles(program.block.count)
    if assist:
        roles = _with_assist(program)
    elif any(load.role == "producer" for load in program.loads):
        roles = _with_producer(program, _BUSY_PRODUCER if issuer else _FEWEST, issuer=issuer)
    return 0 if not roles else roles.registers[1] if roles.registers else roles.entry_registers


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
    held = 0 if program.target.has_tcgen05 else bits // 32 // program.block.count
    held = max(held, _macro_registers(program.source.body))
    alone = Roles(program.block.count).entry_registers
    return held > 0 and consumer_registers(program) < held + BESIDE_A_WGMMA <= alone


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
    added = [role for role in split_roles(body)[0] if role.name != STORE]
    if not added:
        return Roles(program.block.count)
    roles, stores = _plan_roles(program, body, added), len(split_roles(body)[0]) - len(added)
    # Where registers are moved, the producer's warpgroup has a warp to spare.
    return replace(roles, threads=roles.threads + stores * WARP_THREADS * (not roles.registers))


def in_two_blocks(program: TileProgram, roles: Roles, arena: Arena) -> Roles:
    """Told nothing, ptxas may take a few registers more than a second block leaves.

    One block's `mma.sync` then has nothing to run under its barriers and its element-wise work,
    and a streaming block nothing under its reductions.
    """
    two, mmas = replace(roles, register_blocks=2), find(program.body, Mma)
    is_plain = roles == Roles(program.block.count) and program.workers is None
    is_plain = is_plain and bool(mmas) and all(mma.plan.completion == "none" for mma in mmas)
    has_room = arena.shared_bytes <= shared_share(program, 2)
    tiles = prod(program.facts.bounds(extent)[1] for extent in program.kernel.grid)
    needed = _product_registers(program, program.body) + _BUSY_CONSUMER
    if is_streamed(program) and roles == Roles(program.block.count):
        held = (b for b in touched(*program.body) if b.scope == "fragment")
        bits = max((program.layouts[b].extent(REG) * packed_bits(b.dtype) for b in held), default=0)
        is_plain, needed = bits > 32 * two.entry_registers // 4, bits // 32 + _BUSY_CONSUMER
    fits = needed <= two.entry_registers < roles.entry_registers
    pays = is_plain and has_room and fits and tiles > program.target.multiprocessors
    return two if pays and program.options.two_blocks is not False else roles


def resident_blocks(program: TileProgram) -> int:
    """How many blocks surely fit one multiprocessor; 0 if the tiles of one do not."""
    try:
        return plan_roles(program, program.body).resident_blocks(program, pack_tiles(program))
    except OutOfSharedMemory:
        return 0


def _plan_roles(program: TileProgram, body: Block, added: Sequence[Producer]) -> Roles:
    if any(role.name == ASSIST for role in added) and (roles := _with_assist(program)):
        return _as_wished(program, roles)
    busy = len(added) > 1 or any(access.region.shape == () for access in accesses(*added))
    busy = busy or (_keeps_more(program, added) and _can_spare_registers(program, body))
    busy = busy and program.options.roomy_producer is not False
    roles = _with_producer(program, _BUSY_PRODUCER if busy else _FEWEST, issuer=len(added) > 1)
    if roles.register_blocks > 1 and _widest_instruction(body) > roles.entry_registers:
        warps = sum(role.threads.warps if role.threads else 1 for role in added)
        return Roles(program.block.count + warps * WARP_THREADS)
    return _as_wished(program, roles)


def _keeps_more(program: TileProgram, added: Sequence[Producer]) -> bool:
    """A persistent producer keeps a reciprocal for each run-time extent, and each cache policy."""
    is_persistent = program.grid is not None and program.grid.persistent
    divides = any(constant(extent) is None for extent in program.kernel.grid)
    is_hinted = any(access.region.buffer.eviction for access in accesses(*added))
    return is_persistent and (divides or is_hinted)


def _can_spare_registers(program: TileProgram, body: Block) -> bool:
    """Whether the MMAs' fragments leave enough room even beside a busy producer."""
    needed = _product_registers(program, body) + _BUSY_CONSUMER
    shares = _with_producer(program, _BUSY_PRODUCER).registers
    return shares is not None and needed <= shares[1]


def _as_wished(program: TileProgram, roles: Roles) -> Roles:
    """With the registers of the author's schedule, which `share_registers` validates."""
    wished = {role.name: role.registers for each in program.schedules for role in each.roles}
    if not roles.registers:
        return roles
    producer = max(wished.get(LOAD, 0), wished.get(MMA, 0)) or roles.registers[0]
    assist = roles.assist_registers and wished.get(ASSIST, roles.assist_registers)
    registers = producer, wished.get(COMPUTE, roles.registers[1])
    return replace(roles, registers=registers, assist_registers=assist)


def fragment_registers(program: TileProgram, *stmts: Stmt) -> int:
    fragments = (buffer for buffer in touched(*stmts) if buffer.scope == "fragment")
    return sum(-(-program.layouts[f].extent(REG) * packed_bits(f.dtype) // 32) for f in fragments)


def _macro_registers(body: Block) -> int:
    """Of the private arrays that macros multiply."""
    arrays = touched(*find(body, WarpMma))
    return sum(array.size * packed_bits(array.dtype) for array in arrays) // 32


def _product_registers(program: TileProgram, body: Block) -> int:
    return fragment_registers(program, *find(body, Gemm)) + _macro_registers(body)


def is_streamed(program: TileProgram) -> bool:
    """Whether `stream_tiles` made it persistent. As many blocks are then launched as fit."""
    return any(loop.stages for loop in find(program.body, TileLoop))


def residency_limits(program: TileProgram, registers: int) -> dict[str, int]:
    """How many blocks of a finished program each resource of a multiprocessor has room for."""
    machine, arena, roles = program.target.machine, program.arena, plan_roles(program, program.body)
    assert arena
    return {
        "warps": machine.resident_warps * WARP_THREADS // roles.threads,
        "blocks": machine.resident_blocks,
        "registers": blocks_by_registers(roles.threads, registers),
        "shared memory": machine.shared_bytes // (arena.shared_bytes + RESERVED_SHARED_BYTES),
        "tensor memory": TMEM_COLUMNS // arena.tmem_columns if arena.tmem_columns else 2**16,
    }


def blocks_by_registers(threads: int, registers: int) -> int:
    """Each quarter of a multiprocessor has its own registers, which it gives out in eights."""
    fours = REGISTERS_PER_SM // (WARPGROUP_THREADS * -(-registers // _STEP) * _STEP)
    return max(fours * WARPGROUP_THREADS // threads, 1)


def likely_residency(program: TileProgram) -> tuple[int, str]:
    """How many blocks of a finished program may share a multiprocessor, and what limits that.

    ptxas has yet to choose the registers, so this errs on the side of more blocks.
    """
    arena, roles = program.arena, plan_roles(program, program.body)
    assert arena
    operations = (stmt for stmt in walk(program.body) if isinstance(stmt, TILE_OPERATIONS))
    held = max((fragment_registers(program, stmt) for stmt in operations), default=0)
    registers = roles.entry_registers if roles.registers else held + SPARE_REGISTERS
    limits = residency_limits(program, registers)
    if program.workers is not None and not is_streamed(program):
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
