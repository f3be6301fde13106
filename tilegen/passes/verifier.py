"""What holds after each stage, as checks that run after every pass when `TILEGEN_VERIFY_IR=1`.

The tests and the fuzzer set that. Each invariant is a function that yields the statements which
break it. `INVARIANTS` names the pass that first makes it true, and every later pass must keep it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import TypeAlias

from tilegen.emitters.mma.protocol import InRegisters
from tilegen.ir.effects import own_accesses
from tilegen.ir.intrinsics import INTRINSICS
from tilegen.ir.nodes import Buffer, Copy, Gemm, Intrinsic, Parallel, Reduce, Stmt, While
from tilegen.ir.verify import Fault, faults_in
from tilegen.ir.walk import contains, find, walk
from tilegen.passes.analysis.sites import sites
from tilegen.passes.analysis.statements import is_intrinsic, rings_in, split_roles
from tilegen.passes.check.convergence import check_convergence
from tilegen.passes.check.target import check_target
from tilegen.passes.copies.selection import choose_copies
from tilegen.passes.grid.tile_scheduler import schedule_tiles
from tilegen.passes.layout.decomposition import decompose_tile_operations
from tilegen.passes.layout.inference import infer_layouts
from tilegen.passes.layout.placement import place_fragments
from tilegen.passes.layout.swizzles import lay_out_shared
from tilegen.passes.memory.allocation import allocate
from tilegen.passes.memory.barriers import insert_barriers
from tilegen.passes.mma.matrices import mma_operands, placements_of
from tilegen.passes.mma.selection import choose_emitters
from tilegen.passes.nodes import (
    Barrier,
    BulkCopy,
    Concurrent,
    Fold,
    Mma,
    MmaWait,
    Producer,
    Ring,
    RingStep,
    ThreadGroup,
    TileLoop,
)
from tilegen.passes.normalize.predication import predicate_divergent_code
from tilegen.passes.normalize.simplify import simplify
from tilegen.passes.printer import ProgramPrinter
from tilegen.passes.program import Pass, TileProgram, name_of
from tilegen.passes.schedule.mma_waits import place_mma_waits
from tilegen.passes.schedule.scheduling import schedule_loops

Invariant: TypeAlias = Callable[[TileProgram], Iterator[Fault]]


class BrokenInvariant(AssertionError):
    """A pass has a bug."""


def verify(program: TileProgram, done: Sequence[Pass], *, unchanged: bool = False) -> None:
    """Check the program that the passes in `done` have made. The last of them is to blame.

    If that one returned its input `unchanged`, only its own invariants are news.
    """
    for invariant in (
        i for step in done[-1 if unchanged else 0 :] for i in INVARIANTS.get(step, ())
    ):
        for stmt, fault in invariant(program):
            line = ProgramPrinter().first_line(program, stmt)
            raise BrokenInvariant(
                f"{name_of(done[-1])} broke the invariant {invariant.__name__}: {fault}\n"
                f"    {line}\n{invariant.__doc__}"
            )


def _accesses(program: TileProgram) -> Iterator[tuple[Stmt, Buffer]]:
    for stmt in walk(program.body):
        yield from ((stmt, access.region.buffer) for access in own_accesses(stmt))


def well_formed(program: TileProgram) -> Iterator[Fault]:
    """Variables are in scope, ranks and types agree, and a group lies within its threads."""
    planned = [program.grid.rank] if program.grid else []
    workers = [] if program.workers is None else [program.workers]
    if program.shared_sum and (stream := program.shared_sum.stream):
        planned += stream.first, stream.count
    known = *program.symbols, *program.host_values, *planned, *workers
    yield from faults_in(program.kernel, known)
    for stmt, threads, _ in sites(program.body, program.block):
        if isinstance(stmt, ThreadGroup) and not threads.covers(stmt.threads):
            yield stmt, f"it reaches beyond {threads}"


# check


def operations_exist(program: TileProgram) -> Iterator[Fault]:
    """The target has every intrinsic, and TMA if a copy uses it."""
    for stmt in walk(program.body):
        needed = INTRINSICS[stmt.name].capability if isinstance(stmt, Intrinsic) else 0
        if program.target.capability < (90 if isinstance(stmt, BulkCopy) else needed):
            yield stmt, f"{program.target} lacks it"


def collectives_have_warps(program: TileProgram) -> Iterator[Fault]:
    """A single thread runs no barrier, parallel loop or reduction."""
    for stmt, threads, _ in sites(program.body, program.block):
        if threads.count == 1 and isinstance(stmt, Barrier | Parallel | Reduce | Fold):
            yield stmt, "one thread runs it"


# normalize


def conditions_read_nothing(program: TileProgram) -> Iterator[Fault]:
    """No `while` condition reads memory, since no barrier could stand before that read."""
    yield from ((s, "its condition loads") for s in find(program.body, While) if own_accesses(s))


def syncs_are_barriers(program: TileProgram) -> Iterator[Fault]:
    """A sync of all the enclosing threads is a `Barrier`."""
    for stmt in walk(program.body):
        if is_intrinsic(stmt, "sync_threads") and not stmt.args:
            yield stmt, "it is still an intrinsic"


# mma


def gemms_have_plans(program: TileProgram) -> Iterator[Fault]:
    """Every GEMM is an `Mma`, whose A, B and C have the dtypes of its plan."""
    for gemm in find(program.body, Gemm):
        if not isinstance(gemm, Mma):
            yield gemm, "it has no plan"
            continue
        for region, place in zip((gemm.a, gemm.b, gemm.c), placements_of(gemm.plan), strict=False):
            if region.buffer.dtype != place.dtype:
                yield gemm, f"{region.buffer.name} is not {place.dtype}"


# layout


def copies_are_plain(program: TileProgram) -> Iterator[Fault]:
    """A copy is between a tensor and a shared tile, of one dtype."""
    for stmt in find(program.body, Copy):
        src, dst = stmt.src.buffer, stmt.dst.buffer
        if {src.scope, dst.scope} != {"global", "shared"} or src.dtype != dst.dtype:
            yield stmt, f"it is from {src.scope} {src.dtype} to {dst.scope} {dst.dtype}"


def loops_have_layouts(program: TileProgram) -> Iterator[Fault]:
    """Every parallel loop has a layout of its own shape."""
    for loop in find(program.body, Parallel):
        if not loop.layout or loop.layout.shape != loop.extents:
            yield loop, f"its layout is {loop.layout}"


def fragments_are_placed(program: TileProgram) -> Iterator[Fault]:
    """No `Reduce` remains, and each MMA finds its register operands in its plan's layouts."""
    yield from ((stmt, "it has not become a fold") for stmt in find(program.body, Reduce))
    for mma in find(program.body, Mma):
        for operand, place in zip(mma_operands(mma), placements_of(mma.plan), strict=True):
            held = program.layouts.get(operand.region.buffer)
            if isinstance(place, InRegisters) and held != operand.in_buffer_order(place.layout):
                yield mma, f"{operand.region.buffer.name} has the layout {held}"


def tiles_have_layouts(program: TileProgram) -> Iterator[Fault]:
    """Every fragment, and every tile in shared or tensor memory, has a layout."""
    for stmt, buffer in _accesses(program):
        if buffer.scope in ("fragment", "shared", "tmem") and buffer.root not in program.layouts:
            yield stmt, f"{buffer.name} has none"


# schedule


def roles_stand_first(program: TileProgram) -> Iterator[Fault]:
    """The added roles open the body. One that is a single thread has no fragment and no barrier."""
    roles, consumer = split_roles(program.body)
    yield from ((role, "it follows the author's code") for role in find(consumer, Producer))
    for stmt in walk(role for role in roles if not role.threads):
        in_registers = any(access.buffer.scope == "fragment" for access in own_accesses(stmt))
        if in_registers or isinstance(stmt, Barrier | Parallel | ThreadGroup):
            yield stmt, "an added role runs it"


def rings_are_complete(program: TileProgram) -> Iterator[Fault]:
    """Every ring is committed and waited for, and acquired and released if it has `empty`."""
    steps: dict[Ring, dict[str, Stmt]] = defaultdict(dict)
    for stmt in find(program.body, RingStep):
        steps[stmt.ring][stmt.step] = stmt
    for ring, found in steps.items():
        needed = ["commit", "wait", *(["acquire", "release"] if ring.empty else [])]
        some = next(iter(found.values()))
        yield from ((some, f"its ring has no {step}") for step in needed if step not in found)
        if any(
            barrier.size != ring.depth * ring.slices
            for barrier in (ring.full, ring.empty)
            if barrier
        ):
            yield some, "its ring has not one mbarrier for each slot"


# copies


def copies_have_plans(program: TileProgram) -> Iterator[Fault]:
    """Every copy that is not a loop by now is by TMA."""
    yield from ((s, "it has no plan") for s in find(program.body, Copy) if type(s) is Copy)


# grid


def roles_loop_over_tiles(program: TileProgram) -> Iterator[Fault]:
    """In a persistent kernel every added role loops over the tiles, and in any other none does."""
    for role in split_roles(program.body)[0]:
        if contains(role.body, TileLoop) != (program.workers is not None):
            yield role, "it is out of step with the launch"


def mmas_are_waited_for(program: TileProgram) -> Iterator[Fault]:
    """An asynchronous MMA is the author's to wait for, or has a wait, or fills a ring."""
    waited = {mma.c.buffer for wait in find(program.body, MmaWait) for mma in wait.retired}
    waited.update(tile for ring in rings_in(program.body) for tile in ring.tiles)
    for mma in find(program.body, Mma):
        if mma.plan.completion != "none" and not mma.asynchronous and mma.c.buffer not in waited:
            yield mma, "nothing waits for it"


# memory


def tiles_have_addresses(program: TileProgram) -> Iterator[Fault]:
    """Every tile lies within the block's memory, and those of one statement lie apart."""
    arena = program.arena
    assert arena
    limits = {"shared": arena.shared_bytes, "tmem": arena.tmem_columns}
    for stmt in walk(program.body):
        tiles = {access.buffer for access in own_accesses(stmt) if access.buffer.scope in limits}
        for tile in tiles:
            if (
                tile not in arena.sizes
                or arena.starts[tile] + arena.sizes[tile] > limits[tile.scope]
            ):
                yield stmt, f"{tile.name} has no room"
        for a, b in combinations(() if isinstance(stmt, RingStep) else tiles, 2):
            if arena.overlap(a, b):
                yield stmt, f"{a.name} and {b.name} overlap"


def groups_are_ordered(program: TileProgram) -> Iterator[Fault]:
    """No `Concurrent` remains, since code generation knows only plain groups."""
    yield from ((stmt, "it remains") for stmt in find(program.body, Concurrent))


INVARIANTS: dict[Pass, tuple[Invariant, ...]] = {
    simplify: (well_formed, conditions_read_nothing),
    check_target: (operations_exist,),
    check_convergence: (collectives_have_warps,),
    predicate_divergent_code: (syncs_are_barriers,),
    choose_emitters: (gemms_have_plans,),
    decompose_tile_operations: (copies_are_plain,),
    infer_layouts: (loops_have_layouts,),
    place_fragments: (fragments_are_placed,),
    lay_out_shared: (tiles_have_layouts,),
    schedule_loops: (roles_stand_first, rings_are_complete),
    choose_copies: (copies_have_plans,),
    schedule_tiles: (roles_loop_over_tiles,),
    place_mma_waits: (mmas_are_waited_for,),
    allocate: (tiles_have_addresses,),
    insert_barriers: (groups_are_ordered,),
}
