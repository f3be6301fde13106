"""Between a `Plan` and what authors read and write: a `Schedule`, or TileLang's order and stage."""

from __future__ import annotations

from collections import Counter

from tilegen.errors import CompileError
from tilegen.ir.nodes import Buffer, For, Let
from tilegen.ir.walk import find, walk
from tilegen.passes.schedule.graph import Graph
from tilegen.passes.schedule.operations import Op
from tilegen.passes.schedule.orders import Order
from tilegen.passes.schedule.plan import Plan, as_written
from tilegen.schedule import Operation, Schedule


def schedule_of(plan: Plan) -> Schedule:
    """Its roles are left empty, since the registers are shared out for the whole kernel."""
    names, loaded = plan.graph.names, {op.load.tile for op in plan.ops if op.load}
    return Schedule(
        tuple(Operation(op.name, plan.roles[op], plan.stages[op]) for op in plan.ops),
        depths=tuple((names[t], n) for t, n in plan.depths.items() if n > 1 or t in loaded),
        aliases=tuple(sorted(tuple(names[tile] for tile in group) for group in plan.aliases)),
        slices=plan.slices,
        prefetch=plan.prefetch,
        lines=tuple(str(at or "") for at in (plan.graph.loop.span, *(op.span for op in plan.ops))),
    )


def plan_of(graph: Graph, schedule: Schedule) -> Plan:
    ops, tiles = {op.name: op for op in graph.ops}, {n: tile for tile, n in graph.names.items()}
    listed = Counter(operation.name for operation in schedule.operations)
    faults = [f"the loop has no operation {name!r}" for name in listed if name not in ops]
    faults += [f"{name!r} is listed {count} times" for name, count in listed.items() if count > 1]
    faults += [f"{name!r} ({op.span}) is missing" for name, op in ops.items() if name not in listed]
    if faults:
        remedy = f"On {graph.program.target}, list each of these once: {', '.join(map(repr, ops))}."
        raise CompileError(
            f"this schedule is not the loop's: {faults[0]}\n{remedy}", graph.loop.span
        )

    def tile(name: str) -> Buffer:
        if name not in tiles:
            headline = f"this schedule is not the loop's: it has no tile {name!r}"
            raise CompileError(f"{headline}\nUse one of {', '.join(tiles)}.", graph.loop.span)
        return tiles[name]

    depths = as_written(graph).depths | {tile(name): depth for name, depth in schedule.depths}
    most = graph.program.options.most_stages
    first = min((each.stage for each in schedule.operations), default=0)
    return Plan(
        graph,
        [ops[each.name] for each in schedule.operations],
        {ops[each.name]: each.role for each in schedule.operations},
        {ops[each.name]: each.stage - first for each in schedule.operations},
        {t: min(n, most) if most and t.scope == "shared" else n for t, n in depths.items()},
        [tuple(map(tile, group)) for group in schedule.aliases],
        schedule.slices,
        schedule.prefetch,
    )


def order_from_hints(graph: Graph) -> Order | None:
    """Each operation gets the place and the stage of the author's statement that it comes from.

    A load's lead is its ring's depth, so it is listed just before its first user.
    """
    loops = find(graph.program.source.body, For)
    source = next((loop for loop in loops if loop.var.same_as(graph.loop.var)), None)
    if not (source and source.order and source.stage):
        return None
    statements = (stmt for stmt in source.body if not isinstance(stmt, Let))
    hinted = zip(statements, source.order, source.stage, strict=False)
    hints = {
        s.span: (place, stage) for top, place, stage in hinted if stage >= 0 for s in walk([top])
    }
    found: dict[Op, tuple[int, int]] = {}
    hint = min(hints.values(), default=(0, 0))
    for op in (op for op in graph.ops if not op.load):
        found[op] = hint = hints.get(op.span, hint)
    first = min((stage for _, stage in found.values()), default=0)
    ops = sorted(found, key=lambda op: found[op][0])
    stages = {op: stage - first for op, (_, stage) in found.items()}
    for op in graph.ops:
        if op.load:
            user = min(graph.users[op.load.tile][1:], key=lambda u: (stages[u], ops.index(u)))
            ops.insert(ops.index(user), op)
            stages[op] = stages[user]
    return ops, stages
