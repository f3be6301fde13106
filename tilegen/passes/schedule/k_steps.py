"""Double-buffers the register operands of a synchronous MMA, across its loop's back edge too.

The GEMM becomes steps of 32 bytes of K, each loaded while the one before multiplies. The last step
of a trip waits in registers until the next trip has passed its barrier and issued its first loads.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from math import prod

from tilegen.emitters.mma.protocol import InRegisters, InShared, Matrix, MmaPlan, Placement
from tilegen.hardware.atoms import K_BITS
from tilegen.hardware.dtypes import DTYPES, packed_bits
from tilegen.hardware.targets import MAX_THREAD_REGISTERS, REGISTERS_PER_SM, Threads
from tilegen.ir.effects import accesses
from tilegen.ir.expr import const, constant, dtype_of, variable
from tilegen.ir.nodes import Block, Buffer, For, If, Let, Parallel, Stmt, Store
from tilegen.ir.walk import contains, find
from tilegen.layout.core import REG
from tilegen.passes.analysis.occupancy import (
    SPARE_REGISTERS,
    consumer_registers,
    fragment_registers,
)
from tilegen.passes.analysis.sites import rewrite_sites
from tilegen.passes.analysis.statements import FEWEST_TRIPS, jumps_out
from tilegen.passes.mma.matrices import Operand, axes_of, mma_operands, placements_of, with_operands
from tilegen.passes.mma.plans import replanned
from tilegen.passes.nodes import Barrier, Mma, Producer, RingStep, ThreadGroup
from tilegen.passes.options import wanted
from tilegen.passes.program import Draft, TileProgram


def prefetch_operands(program: TileProgram) -> TileProgram:
    """Load each step's operands into registers while the step before multiplies.

    Needs `schedule_loops`, whose schedules say where, and `pipeline_loads`, for the barrier.
    Guarantees the same products in the same order.

                                    step 1 = zeros
        for k < n                   for k < n
          barrier             =>      barrier
          mma c += a @ b              load step 0; mma c += step 1
                                      load step 1; mma c += step 0
                                    mma c += step 1
    """
    draft = Draft.of(program)

    def visit(stmt: Stmt, threads: Threads) -> Iterable[Stmt] | None:
        if isinstance(stmt, Parallel | Producer | ThreadGroup) or not contains([stmt], Mma):
            return [stmt]
        if not isinstance(stmt, For) or why_no_prefetch(draft, stmt):
            return None
        # An inner loop of MMAs is one operation of its outer loop's schedule, and has none.
        pays = prefetch_pays(draft, stmt)
        is_wanted = stmt.schedule.prefetch if stmt.schedule else wanted(draft.options.overlap, pays)
        return _rotated(draft, stmt) if is_wanted else None

    return draft.finish(rewrite_sites(program.body, program.block, visit))


def _places(plan: MmaPlan) -> list[Placement]:
    """Of A, B and the extras."""
    return [place for position, place in enumerate(placements_of(plan)) if position != 2]


def _step_plan(draft: TileProgram, loop: For, mma: Mma) -> MmaPlan | None:
    plan = mma.plan
    alone = sum(access.buffer is mma.c.buffer for access in accesses(loop)) == 1
    shared = all(isinstance(place, InShared) for place in _places(plan))
    if not (alone and shared) or plan.completion != "none" or constant(mma.clear) != 0:
        return None
    step = K_BITS // DTYPES[plan.a.dtype].bits * plan.k // mma_operands(mma)[0].columns
    if plan.k % step or plan.k == step:
        return None
    a, b, *further = (Matrix(place.dtype, "registers") for place in _places(plan))
    extras = dict(zip(sorted(plan.extras), further, strict=True))
    if not (new := replanned(draft, mma, k=step, a=a, b=b, extras=extras)) or new.k != step:
        return None
    if new.blanks.keys() != new.extras.keys():
        return None  # The first trip needs a step that adds nothing.
    fits = (
        isinstance(place, InRegisters)
        and (place.dtype, place.layout.shape) == (part.matrix.dtype, part.matrix.shape)
        for place, part in zip(_places(new), _parts(mma, 0, step), strict=True)
    )
    return new if all(fits) and not mma.negate_a + mma.negate_b else None


def _parts(mma: Mma, k: int, step: int) -> list[Operand]:
    """What one step reads of A, B and the extras."""
    cuts = {"k": (Fraction(k, mma.plan.k), Fraction(step, mma.plan.k))}
    a, b, _, *further = zip(mma_operands(mma), axes_of(mma, mma.by), strict=True)
    return list(filter(None, (whole.part(axes, cuts) for whole, axes in (a, b, *further))))


def why_no_prefetch(program: TileProgram, loop: For) -> str:
    mmas = [stmt for stmt in loop.body if isinstance(stmt, Mma)]
    if len(mmas) != 1 or jumps_out(loop.body):
        return "it has not exactly one MMA that every trip runs"
    if not _step_plan(program, loop, mmas[0]):
        return f"{mmas[0].span} is no long sum by mma.sync, of shared tiles, that nothing else uses"
    return ""


def prefetch_pays(program: TileProgram, loop: For) -> bool:
    """Whether the loop is long, and two steps' operands fit the registers."""
    plan = _step_plan(program, loop, next(stmt for stmt in loop.body if isinstance(stmt, Mma)))
    places = (place for place in _places(plan) if isinstance(place, InRegisters)) if plan else ()
    step = sum(-(-place.layout.extent(REG) * packed_bits(place.dtype) // 32) for place in places)
    most = min(MAX_THREAD_REGISTERS, REGISTERS_PER_SM // program.block.count)
    most = consumer_registers(program) if program.target.has_tma else most
    is_long = program.facts.bounds(loop.extent)[1] >= FEWEST_TRIPS
    return is_long and fragment_registers(program, loop) + 2 * step + SPARE_REGISTERS <= most


def _rotated(draft: Draft, loop: For) -> Block:
    (mma,) = (stmt for stmt in loop.body if isinstance(stmt, Mma))
    plan = _step_plan(draft, loop, mma)
    assert plan
    steps = [_Step(draft, mma, plan, k) for k in range(0, mma.plan.k, plan.k)]
    draft.note(
        "schedule", "the loop is rotated: operands load one step ahead of their MMAs", loop.span
    )
    draft.applied.add("overlap")
    position, last = loop.body.index(mma), steps[-1]
    before, after = loop.body[:position], loop.body[position + 1 :]
    opening = *steps[0].fill(), last.multiply
    rest = [s for now, then in pairwise(steps) for s in (*then.fill(), now.multiply)]
    # The copies of a later trip are issued under MMAs: if they can wait, under the last step's,
    # which have no loads of operands to compete with.
    met = max((n for n, stmt in enumerate(before, 1) if isinstance(stmt, Barrier)), default=0)
    met = met if met and all(_issues_loads(stmt, loop) for stmt in before[met:]) else len(before)
    copies = before[met:]
    middle = (*rest, *copies) if _have_time(draft, copies, mma) else (*copies, *rest)
    loop = replace(loop, body=(*before[:met], *opening, *middle, *after))
    if draft.facts.bounds(loop.extent)[0] > 0:
        return (*last.fill(zeros=True), loop, last.multiply)
    # With no trips, even a product of zeros would change a sum of -0.0.
    trips = Let(variable("trips", dtype_of(loop.extent)), loop.extent, span=loop.span)
    draft.facts.learn_from(trips)
    ending = If(trips.var > 0, (last.multiply,), span=loop.span)
    return (trips, *last.fill(zeros=True), replace(loop, extent=trips.var), ending)


def _have_time(draft: Draft, copies: Block, mma: Mma) -> bool:
    """Whether the copies arrive in time even if they are issued a whole trip later."""
    machine, depths = draft.target.machine, (step.ring.depth for step in find(copies, RingStep))
    depth_bits = mma_operands(mma)[0].columns * DTYPES[mma.plan.a.dtype].bits
    trip = prod(mma.c.extents) * depth_bits / 16 / machine.mma_sync_fmas
    return (min(depths, default=0) - 2) * trip >= 2 * machine.cycles(machine.dram_latency_ns)


def _issues_loads(stmt: Stmt, loop: For) -> bool:
    """Whether it is a statement that `pipeline_loads` added to load a later trip's tiles."""
    if isinstance(stmt, RingStep):
        return stmt.step == "commit"
    first = stmt.then[0] if isinstance(stmt, If) and stmt.then else None
    return isinstance(first, Let) and first.var.same_as(loop.var)


class _Step:
    def __init__(self, draft: Draft, mma: Mma, plan: MmaPlan, k: int) -> None:
        self._sources, self._span = _parts(mma, k, plan.k), mma.span
        self._layouts = [p.layout for p in _places(plan) if isinstance(p, InRegisters)]
        self._parts: list[Buffer] = []
        for source, layout in zip(self._sources, self._layouts, strict=True):
            self._parts.append(
                draft.like(source.region.buffer, shape=layout.shape, scope="fragment")
            )
            draft.layouts[self._parts[-1]] = layout
        a, b, *further = (Operand(part.whole(), (0, 1)) for part in self._parts)
        operands = [a, b, mma_operands(mma)[2], *further]
        self.multiply = replace(Mma(**with_operands(mma, operands)), plan=plan)

    def fill(self, *, zeros: bool = False) -> Iterator[Stmt]:
        blanks = 0, 0, *(self.multiply.plan.blanks[x.name] for x in self.multiply.extras)
        every = zip(self._sources, self._layouts, self._parts, blanks, strict=True)
        for source, layout, part, blank in every:
            i, j = variable("i"), variable("j")
            value = const(blank, part.dtype) if zeros else source.load(i, j)
            store = Store(part, (i, j), value, span=self._span)
            yield Parallel((i, j), layout.shape, (store,), layout, span=self._span)
