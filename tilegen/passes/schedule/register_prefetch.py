"""Double-buffers the register operands of a synchronous MMA, across its loop's back edge too.

The GEMM becomes steps of 32 bytes of K, each loaded while the one before multiplies. The last step
of a trip waits in registers until the next trip has passed its barrier and issued its first loads.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

from tilegen.emitters.mma.protocol import InRegisters, InShared, Matrix, MmaPlan
from tilegen.hardware.atoms import K_BITS
from tilegen.hardware.dtypes import DTYPES
from tilegen.hardware.targets import MAX_THREAD_REGISTERS, REGISTERS_PER_SM, Threads
from tilegen.ir.effects import accesses
from tilegen.ir.expr import const, constant, dtype_of, variable
from tilegen.ir.nodes import Block, Buffer, For, If, Let, Parallel, Stmt, Store
from tilegen.ir.walk import contains
from tilegen.passes.analysis.occupancy import (
    SPARE_REGISTERS,
    consumer_registers,
    fragment_registers,
)
from tilegen.passes.analysis.sites import rewrite_sites
from tilegen.passes.analysis.statements import jumps_out
from tilegen.passes.mma.matrices import Operand
from tilegen.passes.mma.plans import replanned
from tilegen.passes.nodes import Barrier, Mma, Producer, RingStep, ThreadGroup
from tilegen.passes.options import wanted
from tilegen.passes.program import Draft, TileProgram
from tilegen.passes.schedule.loop_rotation import FEWEST_TRIPS


def prefetch_operands(program: TileProgram) -> TileProgram:
    """Load each step's operands into registers while the step before multiplies.

    Needs `pipeline_loads`, and a loop with one synchronous MMA, such as mma.sync, on shared tiles.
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
        return (_rotated(draft, stmt) or None) if isinstance(stmt, For) else None

    return draft.finish(rewrite_sites(program.body, program.block, visit))


def _step_plan(draft: Draft, loop: For, mma: Mma) -> MmaPlan | None:
    plan = mma.plan
    alone = sum(access.buffer is mma.c.buffer for access in accesses(loop)) == 1
    shared = isinstance(plan.a, InShared) and isinstance(plan.b, InShared)
    if not (alone and shared) or plan.completion != "none" or constant(mma.clear) != 0:
        return None
    step = K_BITS // DTYPES[plan.a.dtype].bits
    a, b = (Matrix(place.dtype, "registers") for place in (plan.a, plan.b))
    new = replanned(draft, mma, k=step, a=a, b=b) if plan.k % step == 0 and plan.k > step else None
    held = new and isinstance(new.a, InRegisters) and isinstance(new.b, InRegisters)
    return new if new and held and new.k == step and not mma.negate_a + mma.negate_b else None


def _rotated(draft: Draft, loop: For) -> Block:
    mmas = [stmt for stmt in loop.body if isinstance(stmt, Mma)]
    long = draft.facts.bounds(loop.extent)[1] >= FEWEST_TRIPS
    if len(mmas) != 1 or jumps_out(loop.body) or not wanted(draft.options.overlap, long):
        return ()
    (mma,) = mmas
    if not (plan := _step_plan(draft, loop, mma)):
        return ()
    sources = [Operand(*pair) for pair in zip((mma.a, mma.b), mma.dims, strict=False)]
    steps = [_Step(draft, mma, plan, sources, k) for k in range(0, mma.plan.k, plan.k)]
    most = min(MAX_THREAD_REGISTERS, REGISTERS_PER_SM // draft.block.count)
    most = consumer_registers(draft) if draft.target.has_tma else most
    needed = fragment_registers(draft, loop, steps[0].multiply, steps[1].multiply) + SPARE_REGISTERS
    if not wanted(draft.options.overlap, needed <= most):
        return ()
    draft.note(
        "schedule", "the loop is rotated: operands load one step ahead of their MMAs", loop.span
    )
    draft.applied.add("overlap")
    position, last = loop.body.index(mma), steps[-1]
    before, after = loop.body[:position], loop.body[position + 1 :]
    opening = *steps[0].fill(), last.multiply
    rest = [s for now, then in pairwise(steps) for s in (*then.fill(), now.multiply)]
    # The copies of a later trip are issued under the first step's MMAs.
    met = max((n for n, stmt in enumerate(before, 1) if isinstance(stmt, Barrier)), default=0)
    issues = met and all(_issues_loads(stmt, loop) for stmt in before[met:])
    head = (*before[:met], *opening, *before[met:]) if issues else (*before, *opening)
    loop = replace(loop, body=(*head, *rest, *after))
    if draft.facts.bounds(loop.extent)[0] > 0:
        return (*last.fill(zeros=True), loop, last.multiply)
    # With no trips, even a product of zeros would change a sum of -0.0.
    trips = Let(variable("trips", dtype_of(loop.extent)), loop.extent, span=loop.span)
    draft.facts.learn_from(trips)
    ending = If(trips.var > 0, (last.multiply,), span=loop.span)
    return (trips, *last.fill(zeros=True), replace(loop, extent=trips.var), ending)


def _issues_loads(stmt: Stmt, loop: For) -> bool:
    """Whether it is a statement that `pipeline_loads` added to load a later trip's tiles."""
    if isinstance(stmt, RingStep):
        return stmt.step == "commit"
    first = stmt.then[0] if isinstance(stmt, If) and stmt.then else None
    return isinstance(first, Let) and first.var.same_as(loop.var)


class _Step:
    def __init__(
        self, draft: Draft, mma: Mma, plan: MmaPlan, sources: list[Operand], k: int
    ) -> None:
        self._sources, self._k, self._span = sources, k, mma.span
        self._layouts = [p.layout for p in (plan.a, plan.b) if isinstance(p, InRegisters)]
        self._parts: list[Buffer] = []
        for source, layout in zip(sources, self._layouts, strict=True):
            self._parts.append(
                draft.like(source.region.buffer, shape=layout.shape, scope="fragment")
            )
            draft.layouts[self._parts[-1]] = layout
        a, b = (part.whole() for part in self._parts)
        self.multiply = replace(mma, a=a, b=b, dims=((0, 1), (0, 1), mma.dims[2]), plan=plan)

    def fill(self, *, zeros: bool = False) -> Iterator[Stmt]:
        for source, layout, part in zip(self._sources, self._layouts, self._parts, strict=True):
            i, j = variable("i"), variable("j")
            value = const(0, part.dtype) if zeros else source.load(i, j + self._k)
            store = Store(part, (i, j), value, span=self._span)
            yield Parallel((i, j), layout.shape, (store,), layout, span=self._span)
