"""Decides whether a plan can run. The search's plans and the author's pass the same tests."""

from __future__ import annotations

from collections.abc import Iterator

from tilegen.hardware.targets import TMEM_COLUMNS, WARPGROUP_THREADS
from tilegen.ir.nodes import Buffer
from tilegen.passes.schedule.bounds import peak_registers
from tilegen.passes.schedule.graph import Edge, size_of
from tilegen.passes.schedule.k_steps import why_no_prefetch
from tilegen.passes.schedule.obstacles import (
    fresh_sums,
    why_no_assist,
    why_no_issuer,
    why_no_slices,
)
from tilegen.passes.schedule.operations import Op
from tilegen.passes.schedule.plan import Plan, as_written
from tilegen.schedule import ASSIST, COMPUTE, LOAD, MMA

#: Each further stage is another copy of the body before the loop, and one after it.
LAST_STAGE = 3
DEEPEST_RING = 64


def fault_in(plan: Plan) -> str:
    """The first thing that is wrong with a plan, and a remedy on a second line; or nothing."""
    checks = role_faults, order_faults, memory_faults, _register_faults
    return next((fault for check in checks for fault in check(plan)), "")


def _named(op: Op) -> str:
    return f"{op.name!r} ({op.span})"


def role_faults(plan: Plan) -> Iterator[str]:
    """Those that do not depend on the order."""
    graph = plan.graph
    for op, role in plan.roles.items():
        fitting = [COMPUTE, *[MMA] * bool(op.mmas), *[ASSIST] * (op.kind in ("sweep", "work"))]
        fitting = [LOAD] if op.load and op.load.role == "producer" else fitting
        if role not in fitting:
            yield f"the {role} role cannot run {_named(op)}\nGive it to {' or '.join(fitting)}."
        if op.mmas and plan.has_issuer and role != MMA:
            yield f"{_named(op)} is not issued with the others\nGive all MMAs one role."
        if role == ASSIST:
            why = why_no_assist(graph, op) if plan.has_issuer else "the loop has no mma role"
            yield from [f"the assist role cannot run {_named(op)}: {why}\n{_BACK}"] * bool(why)
    if plan.has_issuer and (why := why_no_issuer(graph)):
        yield f"the loop cannot have an mma role: {why}\n{_BACK}"
    if plan.slices > 1:
        count = graph.threads.count // WARPGROUP_THREADS
        why = why_no_slices(graph, has_issuer=plan.has_issuer)
        if why or plan.slices != count:
            why = why or f"the compute role has {count} warpgroups"
            yield f"the tile cannot have {plan.slices} slices: {why}\nUse slices=1."
    if plan.prefetch and (why := why_no_prefetch(graph.program, graph.loop)):
        yield f"the loop cannot prefetch: {why}\nUse prefetch=False."


_BACK = "Give that work to the compute role."


def order_faults(plan: Plan) -> Iterator[str]:
    times, stages = plan.times, plan.stages
    span = max(stages.values(), default=0) - min(stages.values(), default=0)
    if span > LAST_STAGE:
        yield f"it has {span + 1} stages\nUse at most {LAST_STAGE + 1}."
    for edge in plan.edges:
        stage, position = times[edge.first]
        if (stage - plan.distance(edge), position) >= times[edge.second]:
            yield _broken(plan, edge)
        elif edge.first.binds & edge.second.uses and (stage != stages[edge.second] or span > 1):
            yield (
                f"{_named(edge.second)} uses a value that {_named(edge.first)} names\n"
                "Give the two one stage, and the loop at most two."
            )
    for handover in plan.handovers:
        first, last = handover.sections[0][0], handover.sections[-1][-1]
        if (stages[last] - handover.depth, times[last][1]) >= times[first]:
            yield _broken(plan, Edge(last, first, handover.tiles[0], carried=True))
    yield from _load_faults(plan)
    if plan.prefetch and span:
        yield "a loop that prefetches has one stage\nUse prefetch=False."


def _broken(plan: Plan, edge: Edge) -> str:
    first, second, distance = _named(edge.first), _named(edge.second), plan.distance(edge)
    what = f"both use {edge.buffer.name}" if edge.buffer else "they must keep their order"
    if not distance:
        return (
            f"{second} runs before {first}, which it must follow in each trip, since {what}\n"
            "List it later, or give it a later stage."
        )
    trips = "the trip before" if distance == 1 else f"{distance} trips before"
    if plan.roles[edge.first] == plan.roles[edge.second]:
        return (
            f"{second} runs before {first} of {trips}, which it must follow, since {what}\n"
            "List it later, or bring their stages closer."
        )
    return (
        f"a deadlock: {second} waits for {first} of {trips}, since {what}, but that comes later\n"
        "Make the tile's ring deeper, or bring their stages closer."
    )


def _load_faults(plan: Plan) -> Iterator[str]:
    loads = [(op, op.load) for op in plan.ops if op.load]
    own = [(op, load) for op, load in loads if load.role != "producer"]
    if own and len(set(plan.stages.values())) > 1:
        yield (
            f"the compute role runs {_named(own[0][0])} ahead itself, with a block barrier in "
            "each trip\nGive all operations one stage."
        )
    if len(depths := {plan.depths[load.tile] for _, load in own}) > 1 or 1 in depths:
        yield "the compute role's own loads share one ring\nGive them one depth, of 2 or more."
    for op, load in loads:
        last, depth = plan.users(load.tile)[-1], plan.depths[load.tile]
        # A slot is then free only when a whole round of the operations is over.
        is_held = plan.slices > 1 or not plan.has_issuer
        if is_held and plan.stages[last] - plan.stages[op] >= depth:
            yield (
                f"a deadlock: {_named(op)} waits for a slot of {load.tile.name}, which "
                f"{_named(last)} still holds\nMake the tile's ring deeper than {depth}."
            )


def memory_faults(plan: Plan) -> Iterator[str]:
    graph, names = plan.graph, plan.graph.names
    passed = {tile for handover in plan.handovers for tile in handover.tiles}
    versioned = {op.load.tile for op in plan.ops if op.load} | passed.intersection(graph.trip_tiles)
    versioned.update(fresh_sums(graph) if plan.has_issuer else ())
    for tile, depth in plan.depths.items():
        if depth > 1 and tile not in versioned:
            yield (
                f"{names[tile]} cannot have {depth} versions: it is not written afresh by one "
                "role for another\nLeave it out of `depths`."
            )
        if depth > DEEPEST_RING:
            yield f"the ring of {names[tile]} is {depth} deep\nUse at most {DEEPEST_RING}."
    aliased = [tile for group in plan.aliases for tile in group]
    for group in plan.aliases:
        kinds = {(tile.scope, plan.depths.get(tile, 1)) for tile in group}
        is_once = len(group) > 1 and all(aliased.count(tile) == 1 for tile in group)
        if not (is_once and len(kinds) == 1 and passed.intersection(graph.trip_tiles) >= {*group}):
            yield (
                f"{', '.join(names[tile] for tile in group)} cannot have one address\n"
                "Alias tiles of one memory and one depth, which each trip writes afresh and passes "
                "between roles, and name each once."
            )
    limits = {"tmem": (TMEM_COLUMNS, "columns of tensor")} if plan.has_issuer else {}
    if any(plan.depths[op.load.tile] > op.load.depth for op in plan.ops if op.load):
        limits["shared"] = graph.program.target.shared_bytes, "bytes of shared"
    for scope, (most, units) in limits.items():
        if sum((sizes := footprint(plan, scope)).values()) > most:
            yield (
                f"it needs {_sum(sizes)} {units} memory, and there are {most}\n"
                "Use shallower rings, aliases or smaller tiles."
            )


def footprint(plan: Plan, scope: str) -> dict[str, int]:
    """What the loop's tiles take of one memory, with the room that the rest of the kernel keeps."""
    graph = plan.graph
    groups: dict[Buffer, tuple[Buffer, ...]] = {t: g for g in plan.aliases for t in g}
    found = {}
    for tile in (tile for tile in graph.names if tile.scope == scope):
        group = groups.get(tile, (tile,))
        size = max(size_of(graph.program, each) for each in group) * plan.depths.get(tile, 1)
        found["/".join(graph.names[each] for each in group)] = size
    if scope == "tmem":
        found = {name: -(-size // 4) * 4 for name, size in found.items()}
        found |= {"the other loops' tiles": graph.other_columns} if graph.other_columns else {}
    return found


def _sum(sizes: dict[str, int]) -> str:
    terms = " + ".join(f"{size} for {name}" for name, size in sorted(sizes.items()))
    return f"{terms} = {sum(sizes.values())}"


def register_limit(plan: Plan) -> int:
    return plan.graph.register_limits[plan.has_issuer, ASSIST in plan.roles.values()]


def _register_faults(plan: Plan) -> Iterator[str]:
    """A tile that is too large in the author's order too is no fault of the schedule."""
    peak, most = peak_registers(plan), register_limit(plan)
    if sum(peak.values()) > max(most, sum(peak_registers(as_written(plan.graph)).values())):
        sizes: dict[str, int] = {}
        for fragment, size in peak.items():
            sizes[fragment.name] = sizes.get(fragment.name, 0) + size
        yield (
            f"a thread of the compute role holds {_sum(sizes)} registers at once, and has {most}\n"
            "Use fewer stages, use results sooner, or use smaller tiles."
        )
