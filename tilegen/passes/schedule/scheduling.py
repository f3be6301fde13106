"""The pass that gives each loop a plan, from the search or the author, and carries it out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

from tilegen.errors import CompileError
from tilegen.hardware.targets import Threads
from tilegen.ir.effects import access_counts
from tilegen.ir.nodes import Block, Buffer, For, Parallel, Stmt, While
from tilegen.ir.walk import blocks, contains, walk
from tilegen.passes.analysis.sites import threads_inside
from tilegen.passes.analysis.statements import has_signals, jumps_out
from tilegen.passes.analysis.taint import Taint, hidden_from_producers
from tilegen.passes.nodes import Mma, TileLoop
from tilegen.passes.program import Draft, TileProgram
from tilegen.passes.schedule.expander import expand
from tilegen.passes.schedule.graph import Graph, outlives, size_of
from tilegen.passes.schedule.notes import explain_plan
from tilegen.passes.schedule.operations import cut_body, name_operations
from tilegen.passes.schedule.plan import Plan, as_written
from tilegen.passes.schedule.search import runner_up, search
from tilegen.passes.schedule.sweeps import fuse_sweeps
from tilegen.passes.schedule.translation import order_from_hints, plan_of, schedule_of
from tilegen.passes.schedule.validator import fault_in
from tilegen.schedule import Schedule

#: Dependences are found pair by pair, so a longer body is left as it is.
_MOST_STATEMENTS = 256


def schedule_loops(program: TileProgram) -> TileProgram:
    """Give each operation of a loop a role, a stage and an order, and write each role's code.

    Needs `plan_loads`, and `fold_clears`, which shows the sums that start afresh.
    Guarantees that the added roles stand first, that every tile which passes between roles goes
    through a ring, and that the arithmetic is the same and in the same order. `schedules` has the
    choice for each pipelined loop, and `loads` only those that the compute role runs itself.

        for k < n stages=2          load role:     for k < n: K(k) -> k; V(k - 1) -> v
          copy K(k) -> k            compute role:  s = q @ k(0); softmax
          mma s = q @ k       =>                   for k < n - 1
          softmax                                    s = q @ k(k + 1); o += p @ v(k); softmax
          copy V(k) -> v                           o += p @ v(n - 1)
          mma o += p @ v
    """
    scheduler = _Scheduler(draft := Draft.of(program))
    scheduler.visit(program.body, program.block)
    loads = [
        replace(load, depth=scheduler.depths.get(load.tile, load.depth)) for load in draft.loads
    ]
    body = expand(draft, scheduler.plans, loads)
    own = [load for load in loads if load.role != "producer"]
    return draft.finish(body, loads=own, schedules=scheduler.schedules)


class _Scheduler:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._loads = draft, {load.stmt: load for load in draft.loads}
        #: For the loops that do not stay as they are.
        self.plans: dict[Stmt, Plan] = {}
        self.schedules: list[Schedule] = []
        self.depths: dict[Buffer, int] = {}

    @cached_property
    def _hidden(self) -> Taint:
        return hidden_from_producers(self._draft, self._draft.body)

    @cached_property
    def _uses(self) -> dict[Buffer, int]:
        return access_counts(*self._draft.body)

    def visit(self, block: Block, threads: Threads) -> None:
        for position, stmt in enumerate(block):
            is_authors = isinstance(stmt, For) and not isinstance(stmt, TileLoop)
            if isinstance(stmt, For) and is_authors and (stmt.stages or contains(stmt.body, Mma)):
                self._schedule(stmt, threads, block[position + 1 :])
            if stmt not in self.plans and not isinstance(stmt, Parallel):
                for inner in blocks(stmt):
                    self.visit(inner, threads_inside(stmt, threads))

    def _graph(self, loop: For, threads: Threads, rest: Block) -> Graph:
        draft = self._draft
        body = cut_body(loop, self._loads, draft, self._hidden)
        if len(body.ops) <= _MOST_STATEMENTS:
            body.ops = fuse_sweeps(body.ops, partial(outlives, draft.body, loop))
        name_operations(body.ops)
        inside = access_counts(loop)
        others = (tile for tile in self._uses if tile.scope == "tmem" and tile not in inside)
        columns = sum(-(-size_of(draft, t) // 4) * 4 * self.depths.get(t, 1) for t in others)
        return Graph(draft, loop, body, threads, rest, self._hidden, self._uses, columns)

    def _why_fixed(self, graph: Graph) -> str:
        """Why the loop's statements must stay as the author wrote them, or nothing."""
        loop = graph.loop
        if loop.kind != "serial" or jumps_out(loop.body):
            return "it is unrolled, or has a break or a continue"
        if has_signals(*loop.body):
            return "it is scheduled by hand"
        if len(graph.ops) > _MOST_STATEMENTS:
            return f"it has more than {_MOST_STATEMENTS} statements"
        for op in (op for op in graph.ops if not op.load):
            if inner := next(self._scheduled_inside(op.stmts, op.kind == "mma"), None):
                return f"{inner.span} is a loop or a load that is scheduled by itself"
        return ""

    def _scheduled_inside(self, block: Block, only_multiplies: bool) -> Iterator[Stmt]:
        for stmt in walk(block):
            is_loop = (
                isinstance(stmt, For | While) and not only_multiplies and contains([stmt], Mma)
            )
            if is_loop or stmt in self._loads or (isinstance(stmt, For) and stmt.stages):
                yield stmt

    def _schedule(self, loop: For, threads: Threads, rest: Block) -> None:
        draft, graph = self._draft, self._graph(loop, threads, rest)
        fixed, others = self._why_fixed(graph), []
        if loop.schedule:
            plan = _authors(graph, loop.schedule, fixed)
        elif fixed or not contains(loop.body, Mma):
            plan, fixed = as_written(graph), fixed or "it has no MMAs"
        else:
            given = order_from_hints(graph) if loop.order else None
            ranked = search(graph, given) if given else []
            if loop.order and not ranked:
                text = "`order` and `stage` break a dependence on this card, so only set the depth"
                draft.note("schedule", text, loop.span)
            ranked = ranked or search(graph)
            best, *behind = ranked[min(draft.options.schedule_rank or 0, len(ranked) - 1) :]
            # Should ptxas run out of registers, the runner-up and the author's order are tried too.
            if (second := runner_up(best, behind)) and draft.options.schedule_rank is None:
                draft.applied.add("best_schedule")
                best = second if draft.options.best_schedule is False else best
            plan, others = best.plan, [each.plan for each in behind if each is not best]
            is_moved = [op for op in plan.ops if not op.load] != [
                op for op in graph.ops if not op.load
            ]
            draft.applied.update(["overlap"] * is_moved)
        if fixed:
            draft.decline("rotation", fixed, loop.span)
            draft.decline("issuer", fixed, loop.span)
        else:
            self.plans[loop] = plan
            explain_plan(draft, plan, others)
        self.depths |= plan.depths
        if loop.stages:
            wished = loop.schedule.roles if loop.schedule else ()
            self.schedules.append(replace(schedule_of(plan), roles=wished))


def _authors(graph: Graph, schedule: Schedule, fixed: str) -> Plan:
    plan, plain = plan_of(graph, schedule), as_written(graph)
    same = schedule_of(replace(plain, depths=plan.depths)) == schedule_of(plan)
    if fixed and not same:
        fault = (
            f"the loop must stay as it is written: {fixed}\nChange only the depths of its rings."
        )
    elif fixed and len(graph.ops) > _MOST_STATEMENTS:
        fault = "" if plan.depths == plain.depths else f"{fixed}\nUse `num_stages`."
    else:
        fault = fault_in(plan)
    if fault:
        raise CompileError(f"this schedule cannot run: {fault}", graph.loop.span)
    return plan
