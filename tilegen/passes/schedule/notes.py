"""What `explain()` says of a loop's plan: what it got, and which dependence holds it up.

The advice knows the whole launch, and so decides whether a hold-up is worth a `slow path` line.
"""

from __future__ import annotations

from collections.abc import Iterator

from tilegen.errors import Span
from tilegen.ir.effects import reads, touched
from tilegen.ir.nodes import Buffer
from tilegen.passes.analysis.occupancy import SPARE_REGISTERS
from tilegen.passes.analysis.statements import FEWEST_TRIPS
from tilegen.passes.plans import Holdup
from tilegen.passes.program import Draft
from tilegen.passes.schedule.bounds import Player, Stall, peak_registers
from tilegen.passes.schedule.obstacles import why_no_issuer, why_no_slices
from tilegen.passes.schedule.operations import Op
from tilegen.passes.schedule.plan import Plan
from tilegen.passes.schedule.validator import register_limit
from tilegen.schedule import ASSIST, COMPUTE


def explain_plan(draft: Draft, plan: Plan, others: list[Plan]) -> None:
    """`others` are the plans that the search liked less."""
    graph, span = plan.graph, plan.graph.loop.span
    if len({plan.stages[op] for op in plan.ops if not op.period}) > 1:
        draft.applied.add("overlap")
        late = (op.span for op in plan.ops if plan.stages[op] and not op.load)
        lines = ", ".join(map(str, dict.fromkeys(late)))
        draft.note("schedule", f"the loop is rotated, so that a later trip overlaps {lines}", span)
    if plan.has_issuer:
        draft.note("schedule", "an issuer role runs the MMAs", span)
    elif any(op.mmas for op in plan.ops):
        why = why_no_issuer(graph) or "tensor memory cannot hold its tiles all at once"
        draft.decline("issuer", "" if graph.loop.schedule else why, span)
    for op in plan.of(ASSIST):
        draft.note("schedule", "the assist role, a further warpgroup, runs this", op.span)
    if plan.slices > 1:
        draft.note("schedule", f"{plan.slices} warpgroups ping-pong at the tensor cores", span)
    player = Player(plan)
    if (stall := player.worst_stall()) and not stall.work.load:
        role = plan.roles[stall.work]
        busy = sum(graph.costs[op].busy for op in plan.of(role))
        ties = ", and ".join(_dependences(plan, stall))
        sentences = ties and f"The dependence is that {ties}", _limit(plan, player.period, others)
        slices = plan.slices if role == COMPUTE else 1
        cause = ". ".join(filter(None, sentences))
        draft.holdups[span] = Holdup(stall.cycles, role, busy, slices, cause)


def _dependences(plan: Plan, stall: Stall) -> Iterator[str]:
    """What ties the work in a gap to the MMA before the gap, and to the one after it."""
    source, mma = stall.source, stall.mma
    if source and source.mmas:
        later = {e.second: e.buffer for e in plan.edges if e.first is source and e.buffer}
        if op := next((op for op in reversed(stall.chain) if op in later), None):
            at, name = _line(op, stall.chain[::-1], source), _name(plan, later[op])
            if later[op] in source.writes:
                yield f"{at} needs {name} from the MMA at {source.span}"
            else:
                yield f"{at} overwrites {name}, which {source.span} reads"
    earlier = {e.first: e.buffer for e in plan.edges if e.second is mma and e.buffer}
    # Of an operation's ties, the one by which a value flows says the most.
    needed = reads(*mma.stmts) - mma.replaces
    earlier |= {op: b for op in earlier for b in op.touched if b in op.writes & needed}
    if op := next((op for op in stall.chain if op in earlier), None):
        at, name = _line(op, stall.chain, mma), _name(plan, earlier[op])
        if earlier[op] in op.writes & needed:
            yield f"the MMA at {mma.span} needs {name} from {at}"
        else:
            yield f"the MMA at {mma.span} overwrites {name}, which {at} uses"


def _line(op: Op, chain: list[Op], mma: Op) -> Span | None:
    """A move of an MMA's operand or result has the MMA's line, so the next line is named."""
    spans = (each.span for each in chain[chain.index(op) :])
    return next((span for span in spans if span != mma.span), op.span)


def _name(plan: Plan, buffer: Buffer) -> str:
    program = plan.graph.program
    own = {each.name for each in touched(*program.source.body)}
    return name if (name := program.origin(buffer).name) in own else "a tile"


def _limit(plan: Plan, period: float, others: list[Plan]) -> str:
    """What kept the search from a faster plan, if that is no dependence."""
    graph, options = plan.graph, plan.graph.program.options
    if graph.loop.schedule or graph.loop.order:
        return "The loop was given its order"
    if options.overlap is False:
        return "tilegen.overlap is off"
    if graph.program.facts.bounds(graph.loop.extent)[1] < FEWEST_TRIPS:
        return f"Trips do not overlap in a loop of fewer than {FEWEST_TRIPS}"
    if own := next((op for op in plan.ops if op.load and op.load.role != "producer"), None):
        return f"Trips cannot overlap, since the load at {own.span} takes a block barrier in each"
    for other in (other for other in others if Player(other).period * 1.1 < period):
        needed, most = sum(peak_registers(other).values()) + SPARE_REGISTERS, register_limit(other)
        if needed > most:
            return f"More overlap would take {needed} registers, of {most}. Use a smaller tile"
    if plan.has_issuer and plan.slices == 1 and len({op.span for op in plan.ops if op.mmas}) > 1:
        why = "tilegen.ping_pong is off" if options.ping_pong is False else ""
        why = why or why_no_slices(graph, has_issuer=True)
        return why and f"The tile is not cut in slices that take turns, since {why}"
    return ""
