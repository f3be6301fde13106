"""Takes expanded weights straight to the tensor cores, with no stop in shared memory.

wgmma reads only its left operand from registers, and tcgen05 only that one from tensor memory. So
a product whose right operand is the quantised one is transposed: C^T = B^T A^T. The weights then
run along M, and the activations along N, which may be as short as 8.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tilegen.emitters.mma.protocol import InShared, MmaPlan
from tilegen.emitters.thread.codes import may_hold_codes
from tilegen.emitters.thread.two_wide import PackedLoop, expands_codes
from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.targets import Threads
from tilegen.ir.effects import accesses, reads, writes
from tilegen.ir.nodes import Block, Buffer, Gemm, Parallel, Reduce, Stmt, Store
from tilegen.ir.walk import contains, find, map_blocks, rewrite
from tilegen.layout.algebra import replica_count
from tilegen.passes.analysis.coalescing import spread
from tilegen.passes.analysis.sites import threads_inside
from tilegen.passes.analysis.statements import has_signals
from tilegen.passes.mma.formulas import Formula, formulas_after
from tilegen.passes.mma.matrices import Operand, matrices_of, with_operands
from tilegen.passes.mma.selection import Chooser
from tilegen.passes.nodes import fill
from tilegen.passes.program import SLOW, Draft, TileProgram

#: Warps that hold the same elements each expand them. Beyond this many, shared memory is cheaper.
_MOST_REPLICAS = 2
_A, _B = 0, 1


def feed_quantised_operands(program: TileProgram) -> TileProgram:
    """Expand each quantised operand with one loop, into a fragment if an MMA can read it there.

    Needs `form_thread_groups`, since a plan is for a number of warps.
    Guarantees the same products in the same order. The accumulator keeps its shape and its indices:
    where the product is transposed, only its layout will be.

        shared w: float16[128, 64]                    fragment w.2: float16[128, 64]
        parallel n, j < (128, 32)                     parallel n, j < (128, 64)
          w[n, 2 * j] = f(codes[n, j] & 15)     =>      w.2[n, j] = f(codes[n, j // 2] ...)
          w[n, 2 * j + 1] = f(codes[n, j] >> 4)       gemm a=w.2, b=x, c=total (transposed)
        gemm a=x, b=w, c=total
    """
    is_narrow = any(may_hold_codes(buffer.dtype) for buffer in reads(*program.body))
    if not is_narrow or not contains(program.body, Gemm) or has_signals(*program.body):
        return program
    feeder = _Feeder(draft := Draft.of(program))
    body = tuple(feeder.block(program.body, program.block))
    return draft.finish(_without_unused(body, feeder.replaced)) if feeder.replaced else program


class _Feeder:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._reads = draft, _read_counts(draft.body)
        self._chooser = Chooser(draft, draft.body)
        #: The statements whose work a new loop repeats.
        self.replaced: list[Stmt] = []

    def block(self, block: Block, threads: Threads) -> Iterator[Stmt]:
        gemms = ((n, stmt) for n, stmt in enumerate(block) if isinstance(stmt, Gemm))
        expanded = {gemm: self._expanded(gemm, block[:n]) for n, gemm in gemms}
        for stmt in block:
            if isinstance(stmt, Gemm):
                for side, formula in expanded[stmt].items():
                    obstacle = _why_not_transposed(block, expanded) if side == _B else ""
                    loop, stmt = self._fed(stmt, side, formula, threads, obstacle)
                    self.replaced += formula.stmts
                    self._report_single_conversions(loop, threads)
                    yield loop
            elif contains([stmt], Gemm):
                stmt = map_blocks(stmt, partial(self.block, threads=threads_inside(stmt, threads)))
            yield stmt

    def _expanded(self, gemm: Gemm, before: Block) -> dict[int, Formula]:
        """The operands that the statements before the GEMM expand for it alone."""
        if (
            gemm.scales
            or gemm.extras
            or gemm.pair
            or gemm.emitter
            or gemm.c.buffer.scope != "fragment"
        ):
            return {}
        if not any(may_hold_codes(buffer.dtype) for buffer in reads(*before)):
            return {}
        found, known = {}, formulas_after(before, self._draft.facts)
        for side, region in enumerate((gemm.a, gemm.b)):
            tile, formula = region.buffer, known.get(region.buffer)
            if not (formula and region.is_whole and len(tile.shape) == 2):
                continue
            is_private = _read_counts(formula.stmts)[tile] + 1 == self._reads[tile]
            if is_private and expands_codes(formula.value):
                found[side] = formula
        return found

    def _fed(
        self, gemm: Gemm, side: int, formula: Formula, threads: Threads, obstacle: str
    ) -> tuple[Parallel, Gemm]:
        """The loop that expands one operand, and the GEMM that reads it."""
        draft, old = self._draft, matrices_of(gemm)[side]
        tile, span = old.region.buffer, (find(formula.stmts, Parallel) or formula.stmts)[-1].span
        held = draft.like(tile, shape=(old.rows, old.columns), scope="fragment")
        direct = _with_operand(gemm, side, Operand(held.whole(), (0, 1)))
        options = {direct: side}
        if side == _B and not obstacle and gemm.c.buffer not in draft.layouts:
            options[_transposed(direct)] = _A
        authors = self._chooser.best_plan(gemm, threads)
        is_shared = authors and isinstance((authors.a, authors.b)[side], InShared)
        # Through shared memory, each element is written once and read once.
        size = 2 * tile.size * packed_bits(tile.dtype) / 8 if is_shared else 0
        most = authors.cost + size / draft.target.machine.shared_bytes_per_cycle if authors else -1
        if best := self._cheapest(options, threads, most):
            how = ", as the left operand of the transposed product" * (options[best] != side)
            draft.note("gemm", f"{tile.name} is expanded in registers{how}", gemm.span)
            # Should registers run out, the kernel is compiled with fewer blocks and no halves.
            draft.applied.update(["overlap"] * draft.target.has_wgmma)
            step = 1 if old.dims == (0, 1) else -1
            return fill(held, lambda *place: formula.at(*place[::step]), span), best
        if is_shared and authors and authors.completion != "none":
            rows = 64 if draft.target.has_wgmma else 128
            why = obstacle or f"as the left operand, it would need a multiple of {rows} rows"
            draft.note(SLOW, f"{tile.name} is expanded in shared memory: {why}", gemm.span)
        new = draft.like(tile, scope="shared" if is_shared else tile.scope)
        if tile in draft.layouts and new.scope == tile.scope:
            draft.layouts[new] = draft.layouts[tile]
        operand = Operand(new.whole(), old.dims)
        return fill(new, formula.at, span), _with_operand(gemm, side, operand)

    def _report_single_conversions(self, loop: Parallel, threads: Threads) -> None:
        (store,), draft = find(loop.body, Store), self._draft
        anyhow = replace(loop, layout=spread(loop.extents, threads.warps, 1, 8, 16))
        packed = PackedLoop(anyhow, store, threads.warps, draft.facts)
        if packed.converts_singly(packed.store.value):
            why = "its integers are no fields of up to 8 bits at known places, nor sums of such"
            text = f"{store.buffer.name} is converted one element at a time: {why}"
            draft.note(SLOW, text, loop.span)

    def _cheapest(self, options: dict[Gemm, int], threads: Threads, most: float) -> Gemm | None:
        """The best of the options that hold their given side, and cost at most so many cycles."""
        costs = {}
        for is_transposed, (option, side) in enumerate(options.items()):
            plan = self._chooser.best_plan(option, threads)
            if plan and is_transposed and plan.completion == "none":
                continue  # mma.sync reads either operand from registers.
            if plan and plan.cost <= most and _holds(plan, side):
                costs[option] = plan.cost
        return min(costs, key=costs.__getitem__, default=None)


def _read_counts(block: Block) -> Counter[Buffer]:
    return Counter(access.buffer for access in accesses(*block) if access.reads)


def _holds(plan: MmaPlan, side: int) -> bool:
    place = (plan.a, plan.b)[side]
    return not isinstance(place, InShared) and replica_count(place.layout) <= _MOST_REPLICAS


def _why_not_transposed(block: Block, expanded: dict[Gemm, dict[int, Formula]]) -> str:
    """What would lose by it, if the block's accumulators had their rows spread over the warps."""
    if reductions := find(block, Reduce):
        return f"{reductions[0].span} reduces beside the product"
    for gemm in find(block, Gemm):
        if list(expanded.get(gemm, ())) != [_B] or gemm.a.buffer.scope != "shared":
            return f"{gemm.span} does not multiply a shared tile by a quantised one"
    return ""


def _with_operand(gemm: Gemm, side: int, operand: Operand) -> Gemm:
    operands = matrices_of(gemm)
    operands[side] = operand
    return Gemm(**with_operands(gemm, operands))


def _transposed(gemm: Gemm) -> Gemm:
    """Each warp takes rows of its own, since warps that shared a row would each expand it."""
    a, b, c = matrices_of(gemm)
    new = Gemm(**with_operands(gemm, [b, a, replace(c, dims=(c.dims[1], c.dims[0]))]))
    return replace(new, negate_a=gemm.negate_b, negate_b=gemm.negate_a, policy="full_row")


def _without_unused(body: Block, stmts: list[Stmt]) -> Block:
    """Without those of the statements whose tiles nothing else reads."""
    rest = rewrite(body, lambda stmt: [stmt] * (stmt not in stmts))
    needed = reads(*rest)
    unused = [stmt for stmt in stmts if writes(stmt).isdisjoint(needed)]
    return rest if unused == stmts else _without_unused(body, unused)
