"""Proposes plans for a loop, and ranks them by quick bounds.

Every expert's schedule that we know of gives each operation a role, a place in an order and the
stage 0 or 1. So the search crosses a few sets of roles, a few uses of tensor memory and the orders
of the MMAs, and plays each plan for a few trips.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice, product
from math import ceil, prod
from typing import NamedTuple

from tilegen.hardware.targets import TMEM_COLUMNS, WARPGROUP_THREADS
from tilegen.ir.nodes import Buffer
from tilegen.passes.analysis.occupancy import SPARE_REGISTERS, shared_share
from tilegen.passes.analysis.statements import FEWEST_TRIPS
from tilegen.passes.options import wanted
from tilegen.passes.schedule.bounds import Player, peak_registers
from tilegen.passes.schedule.graph import Graph, size_of
from tilegen.passes.schedule.handovers import SMALL_BYTES
from tilegen.passes.schedule.k_steps import prefetch_pays, why_no_prefetch
from tilegen.passes.schedule.obstacles import (
    fresh_sums,
    why_no_assist,
    why_no_issuer,
    why_no_slices,
)
from tilegen.passes.schedule.operations import Op
from tilegen.passes.schedule.orders import PATIENCE, Order, Orders
from tilegen.passes.schedule.plan import Plan, as_written
from tilegen.passes.schedule.sweeps import as_relay
from tilegen.passes.schedule.validator import (
    footprint,
    memory_faults,
    order_faults,
    register_limit,
)
from tilegen.schedule import ASSIST, COMPUTE, LOAD, MMA

#: A longer body keeps the author's order.
_MOST_OPERATIONS, _MOST_MMAS = 64, 8
#: At most this many operations are placed, over all the plans of one loop.
_BUDGET = 12_000
#: The bounds cannot tell periods apart that are this close, so the simpler plan wins.
_NOISE = 1.02
_STRESS, _CRAMPED = 2, 1.05
#: A period so much longer is still better than a spill, or than the author's order.
_NEARLY = 1.2
#: The best few are worth a try by the tuner.
_MOST_KEPT = 16


class Ranked(NamedTuple):
    plan: Plan
    period: float
    #: What the compute role's fragments take, and how many registers it would then be short of.
    registers: int
    overflow: int


def search(graph: Graph, given: Order | None = None) -> list[Ranked]:
    """Valid plans, the best first. There are none if the `given` order is not valid."""
    is_authors = given is not None
    if given is None and not _is_searchable(graph):
        given = as_written(graph).ops, as_written(graph).stages
    setups = list(_with_issuer(graph)) if not why_no_issuer(graph) else []
    plans = _plans(setups, given)
    # An order that was written for another card is not worth the loss of an issuer.
    if not plans and not (setups and is_authors):
        plans = _plans([as_written(graph)], given)
    if graph.program.options.overlap:
        plans = list(filter(_is_staged, plans)) or plans
    # Where the loads set the pace, a plan should still do the rest as quickly as it can.
    best = (
        each
        for rated in _by_risk(plans)
        for tied in _ties(rated, lambda each: each.period)
        for still in _ties(tied, _period_without_loads)
        for safest in _ties(still, _period_under_stress)
        for each in sorted(safest, key=_simplicity)
    )
    return [each._replace(plan=_finished(each.plan)) for each in islice(best, _MOST_KEPT)]


def runner_up(best: Ranked, others: list[Ranked]) -> Ranked | None:
    """Of the plans that are nearly as quick, the one with the most registers to spare."""
    near = (each for each in others if each.period <= _NEARLY * best.period)
    return max(near, key=lambda each: register_limit(each.plan) - each.registers, default=None)


def _by_risk(plans: list[Plan]) -> Iterator[list[Ranked]]:
    """Plans that ptxas can keep in registers come first. The others are played only if needed."""
    groups: dict[tuple[int, bool], list[tuple[Plan, int]]] = {}
    for plan in plans:
        registers = sum(peak_registers(plan).values())
        overflow = max(registers + SPARE_REGISTERS - register_limit(plan), 0)
        groups.setdefault((overflow, _may_serialise(plan)), []).append((plan, registers))
    for risk in sorted(groups):
        sliced = ((each, held) for plan, held in groups[risk] for each in _with_turns(plan))
        yield [Ranked(plan, _period(plan), held, risk[0]) for plan, held in sliced]


def _ties(plans: list[Ranked], period: Callable[[Ranked], float]) -> Iterator[list[Ranked]]:
    """From the quickest group to the slowest."""
    rated = sorted(((period(each) * _cramp(each), each) for each in plans), key=lambda row: row[0])
    while rated:
        tied = [each for time, each in rated if time <= _NOISE * rated[0][0]]
        yield tied
        rated = rated[len(tied) :]


def _cramp(each: Ranked) -> float:
    """With few registers to spare, ptxas works addresses out again and starts loads late."""
    is_cramped = register_limit(each.plan) - each.registers < 2 * SPARE_REGISTERS
    return _CRAMPED if is_cramped else 1


def _period_without_loads(each: Ranked) -> float:
    is_paced = _NOISE * _port_cycles(each.plan) >= each.period
    return Player(each.plan, has_loads=False).period if is_paced else each.period


def _period_under_stress(each: Ranked) -> float:
    """The bounds leave out many small waits, which a plan with more slack absorbs."""
    plan = each.plan
    is_exposed = plan.turns and plan.drains
    return Player(plan, has_loads=False, slowdown=_STRESS).period if is_exposed else 0


def _may_serialise(plan: Plan) -> bool:
    """Whether an accumulator is used under other wgmmas, before its own of the same round.

    ptxas then often adds a full wait (its note C7517).
    """
    waiting = {op.mmas[0].c.buffer for op in plan.of(COMPUTE) if op.completion == "group"}
    for op in plan.of(COMPUTE) if waiting else ():
        if op.completion == "group":
            waiting.discard(op.mmas[0].c.buffer)
        elif plan.in_flight[op] and not waiting.isdisjoint(op.touched):
            return True
    return False


def _is_searchable(graph: Graph) -> bool:
    mmas = sum(bool(op.mmas) for op in graph.ops)
    if graph.program.options.overlap is False:
        return False
    return 0 < mmas <= _MOST_MMAS and len(graph.ops) <= _MOST_OPERATIONS


def _is_staged(plan: Plan) -> bool:
    return any(plan.stages.values())


def _is_long(graph: Graph) -> bool:
    return graph.program.facts.bounds(graph.loop.extent)[1] >= FEWEST_TRIPS


def _has_waves(graph: Graph) -> bool:
    program = graph.program
    tiles = prod(program.facts.bounds(extent)[1] for extent in program.kernel.grid)
    return wanted(program.options.persistent, tiles > program.target.multiprocessors)


def _period(plan: Plan) -> float:
    """A few trips can seem to beat the port, by draining what the first ones loaded ahead."""
    return max(Player(plan).period, _port_cycles(plan))


def _port_cycles(plan: Plan) -> float:
    return sum(cost.port for cost in plan.graph.costs.values())


def _simplicity(each: Ranked) -> tuple[bool, bool, bool, int, int, float]:
    """An assist role is worth having for its own sake only if it frees the compute role."""
    is_freed = any(map(as_relay, each.plan.of(ASSIST)))
    return (
        not is_freed,
        bool(each.plan.of(ASSIST)),
        _is_staged(each.plan),
        each.registers,
        each.plan.slices,
        each.period,
    )


def _plans(setups: list[Plan], given: Order | None) -> list[Plan]:
    """Each setup, which has all but an order and stages, with the orders that suit it."""
    found = []
    for setup in setups:
        share = max(_BUDGET // (len(setups) * len(setup.ops) or 1), 1)
        orders = [given] if given else _orders(setup, share)
        plans = (replace(setup, ops=ops, stages=stages) for ops, stages in orders)
        found += [plan for plan in plans if not any(order_faults(plan))]
    if not found and not given and setups and not setups[0].has_issuer:
        return setups
    return found


def _orders(setup: Plan, most: int) -> Iterator[Order]:
    graph, orders = setup.graph, Orders(setup)
    # Only an issuer or counted groups let one MMA be waited for while a later one runs.
    can_lag = setup.has_issuer or any(op.completion == "group" for op in orders.mmas)
    can_lag &= not any(op.load and op.load.role != "producer" for op in graph.ops)
    placings = orders.placings(
        int(can_lag and wanted(graph.program.options.overlap, _is_long(graph)))
    )
    # Another role's work starts when it can, wherever it is listed.
    is_patient = not setup.has_issuer and any(op.completion != "none" for op in orders.mmas)
    waits = [(patience, set[Op]()) for patience in (PATIENCE if is_patient else PATIENCE[:1])]
    # If the warpgroups exchange a result, the next MMA can part the work before that from the rest.
    if exchanges := list(filter(_only_reads_shared, setup.meetings)):
        earlier = _ancestors(graph)
        waits += [(1, {each for op in exchanges for each in (op, *earlier[op])})] * is_patient
    choices = list(product(placings, waits))
    if len(choices) > most:
        half = most // 2
        choices = [*choices[:half], *choices[half :: -(-(len(choices) - half) // max(half, 1))]]
    seen = set()
    for placing, wait in choices:
        ops, stages = orders.around(placing, *wait)
        if (
            len(ops) == len(graph.ops)
            and (key := tuple((op, stages[op]) for op in ops)) not in seen
        ):
            seen.add(key)
            yield ops, stages


def _only_reads_shared(op: Op) -> bool:
    return op.kind == "work" and all(buffer.scope != "shared" for buffer in op.writes)


def _with_issuer(graph: Graph) -> Iterator[Plan]:
    plain = as_written(graph)
    roles = plain.roles | {op: MMA for op in graph.ops if op.mmas}
    sweeps = {op: ASSIST for op in graph.ops if op.kind == "sweep" and not why_no_assist(graph, op)}
    has_work = any(op.kind in ("work", "sweep") for op in graph.ops)
    slices = _slices(graph, has_issuer=True, pays=has_work)
    choices = [roles, *[roles | sweeps] * bool(sweeps and _is_long(graph))]
    # If it has no part in the loop, the compute role can store one tile during the next one's.
    relays = {op: ASSIST for op in plain.of(COMPUTE) if not op.mmas}
    alone = sum(graph.costs[op].busy for op in relays) * graph.threads.count / WARPGROUP_THREADS
    keeps_up = alone <= sum(cost.tensor for cost in graph.costs.values())
    if relays and keeps_up and _has_waves(graph) and all(map(as_relay, relays)):
        choices += [roles | relays] * (not any(why_no_assist(graph, op) for op in relays))
    for each in choices:
        setups = _in_tensor_memory(_fed_ahead(replace(plain, roles=each, slices=slices)))
        yield from (setup for setup in setups if not any(memory_faults(setup)))


def _fed_ahead(plan: Plan) -> Plan:
    """Give versions to the shared tiles that threads make for the issuer out of no MMA's result."""
    graph, earlier = plan.graph, _ancestors(plan.graph)
    tiles = [
        tile
        for tile in (handover.tiles[0] for handover in plan.handovers)
        if tile.scope == "shared" and tile in graph.trip_tiles
        if plan.roles[graph.users[tile][-1]] == MMA
        if not any(op.mmas for op in (graph.users[tile][0], *earlier[graph.users[tile][0]]))
    ]
    if not tiles or not graph.program.options.extra_tiles:
        return plan
    # A pair of blocks may yet halve the loads' rings, which small tiles can count on.
    is_small = all(size_of(graph.program, tile) <= SMALL_BYTES for tile in tiles)
    # Large ones may take the room of their sources, whose slots then come free that much sooner.
    sources = (b for t in tiles for b in graph.users[t][0].touched if plan.depths.get(b, 0) > 2)
    shallow = {tile: 2 for tile in sources if len(graph.users[tile]) == 2}
    for cut, depth in product(({}, shallow), range(_versions_to_feed(graph, tiles), 1, -1)):
        deeper = replace(plan, depths=plan.depths | cut | dict.fromkeys(tiles, depth))
        spare = graph.program.target.shared_bytes - sum(footprint(deeper, "shared").values())
        if is_small or spare > SMALL_BYTES:
            return deeper
    return plan


def _versions_to_feed(graph: Graph, tiles: list[Buffer]) -> int:
    """Enough for the MMAs to go on while a slot goes to its writers, in a pair, and comes back."""
    machine, costs = graph.program.target.machine, graph.costs
    away = machine.async_mma_latency + 2 * (machine.mbarrier_latency + machine.cluster_latency)
    writers = {graph.users[tile][0] for tile in tiles}
    away += sum(costs[op].busy + costs[op].latency for op in writers)
    return min(
        1 + ceil(away / max(sum(cost.tensor for cost in costs.values()), 1)), graph.loop.stages
    )


def _slices(graph: Graph, *, has_issuer: bool, pays: bool) -> int:
    is_wanted = wanted(graph.program.options.ping_pong, pays)
    is_sliced = is_wanted and not why_no_slices(graph, has_issuer=has_issuer)
    return graph.threads.count // WARPGROUP_THREADS if is_sliced else 1


def _with_turns(plan: Plan) -> list[Plan]:
    """Warpgroups that wait for their wgmmas in each trip may go in step, or take turns."""
    if plan.has_issuer:
        return [plan]
    # With one product, they fall out of step by themselves.
    choices = (False, sum(map(len, plan.turns)) > 1) if plan.drains else ()
    counts = {_slices(plan.graph, has_issuer=False, pays=pays) for pays in choices}
    return [plan if n == 1 else replace(plan, slices=n) for n in sorted(counts or [1])]


def _finished(plan: Plan) -> Plan:
    """With the choices that the bounds do not see: spare slots, and operands for mma.sync."""
    graph, options = plan.graph, plan.graph.program.options
    if plan.has_issuer:
        return _with_head_start(_with_longer_side_rings(plan))
    prefetch = options.overlap is not False and not _is_staged(plan)
    prefetch = prefetch and graph.threads == graph.program.block
    prefetch = prefetch and not why_no_prefetch(graph.program, graph.loop)
    prefetch = prefetch and wanted(options.overlap, prefetch_pays(graph.program, graph.loop))
    return replace(plan, prefetch=prefetch)


def _with_longer_side_rings(plan: Plan) -> Plan:
    """Deepen the rings of small tiles that only the readers of the MMAs' results use.

    Those readers may be as many trips behind the issuer as a result has versions. The producer
    loads in order, so a wait for their slot would hold up the MMAs' own operands.
    """
    graph, depths = plan.graph, dict(plan.depths)
    results = [each for each in plan.handovers if each.sections[0][0].mmas]
    readers = {plan.roles[each.sections[1][0]]: each.depth for each in results if each.depth > 1}
    feeders = {op for mma in plan.of(MMA) for op in _ancestors(graph)[mma]}
    for op, tile in ((op, op.load.tile) for op in plan.of(LOAD) if op.load):
        last, trips = graph.users[tile][-1], op.period.trips if op.period else 1
        is_small = size_of(graph.program, tile) <= SMALL_BYTES * trips
        if is_small and plan.roles[last] in readers and last not in feeders:
            depths[tile] += ceil((readers[plan.roles[last]] + trips - 1) / trips)
    deeper = replace(plan, depths=depths)
    spare = graph.program.target.shared_bytes - sum(footprint(deeper, "shared").values())
    return deeper if spare > SMALL_BYTES and graph.program.options.extra_tiles else plan


def _with_head_start(plan: Plan) -> Plan:
    """Load a trip early what lasts for several, and threads must work on before the MMAs can."""
    users = plan.graph.users
    early = [op for op in plan.ops if op.load and op.period and not users[op.load.tile][-1].mmas]
    stages = {op: stage + (op not in early) for op, stage in plan.stages.items()}
    ahead = replace(plan, stages=stages)
    is_wanted = early and not _is_staged(plan) and plan.graph.program.options.overlap is not False
    return ahead if is_wanted and not any(order_faults(ahead)) else plan


# Tensor memory


def _fits(plan: Plan, columns: int = TMEM_COLUMNS) -> bool:
    return sum(footprint(plan, "tmem").values()) <= columns


def _columns_of_a_block(plan: Plan) -> int:
    """Half of them, if a second block of one warpgroup can then work during the first's waits."""
    program, half = plan.graph.program, TMEM_COLUMNS // 2
    is_light = sum(footprint(plan, "shared").values()) <= shared_share(program, 2)
    is_one_group = program.block.count == WARPGROUP_THREADS
    return half if is_one_group and is_light and _fits(plan, half) else TMEM_COLUMNS


def _in_tensor_memory(plan: Plan) -> Iterator[Plan]:
    """With no aliases, with those that cost nothing, and if neither fits with one that does."""
    successors = _successors_in_place(plan)
    setups = [plan, successors] if successors.aliases else [plan]
    if not any(map(_fits, setups)):
        setups = list(_with_one_more_alias(successors))
    for setup in filter(_fits, setups):
        groups = _groups(setup)
        results = [group for group in groups if setup.graph.users[group[0]][0].mmas]
        deeper = _deepened(setup, [*results, *(g for g in groups if g not in results)])
        sums = [tuple(fresh_sums(plan.graph))]
        if len(deeper.handovers) == 1:
            # Nothing comes back but empty slots, so more of them let the filler run further ahead.
            yield _deepened(deeper, sums + groups * 2, _columns_of_a_block(deeper))
        else:
            yield _deepened(deeper, sums)


def _groups(plan: Plan) -> list[tuple[Buffer, ...]]:
    """The tiles of a trip that are in tensor memory, by their addresses."""
    aliased = {tile for group in plan.aliases for tile in group}
    tiles = (t for t in plan.graph.trip_tiles if t.scope == "tmem" and t not in aliased)
    passed = {tile for handover in plan.handovers for tile in handover.tiles}
    groups = [*plan.aliases, *((tile,) for tile in tiles if tile in passed)]
    return sorted(groups, key=lambda group: plan.graph.names[group[0]])


def _deepened(
    plan: Plan, groups: Iterable[tuple[Buffer, ...]], columns: int = TMEM_COLUMNS
) -> Plan:
    """Give one more version to each group in turn, while there is room."""
    for group in groups:
        deeper = replace(plan, depths=plan.depths | {t: plan.depths.get(t, 1) + 1 for t in group})
        plan = deeper if _fits(deeper, columns) else plan
    return plan


def _joined(plan: Plan, first: tuple[Buffer, ...], second: tuple[Buffer, ...]) -> Plan:
    others = (group for group in plan.aliases if group not in (first, second))
    return replace(plan, aliases=[*others, (*first, *second)])


def _successors_in_place(plan: Plan) -> Plan:
    """Put each tile that the block writes over the last result that was used up to make it."""
    graph, earlier = plan.graph, _ancestors(plan.graph)

    def depth(group: tuple[Buffer, ...]) -> int:
        return len(earlier[graph.users[group[-1]][0]])

    for (tile,) in sorted((g for g in _groups(plan) if not graph.users[g[0]][0].mmas), key=depth):
        spent = [
            group
            for group in _groups(plan)
            if size_of(graph.program, group[0]) >= size_of(graph.program, tile)
            and earlier[graph.users[tile][0]].issuperset(graph.users[group[-1]])
        ]
        plan = _joined(plan, max(spent, key=depth), (tile,)) if spent else plan
    return plan


def _ancestors(graph: Graph) -> dict[Op, set[Op]]:
    """What each operation must follow in its own trip."""
    earlier: dict[Op, set[Op]] = {op: set() for op in graph.ops}
    position = {op: n for n, op in enumerate(graph.ops)}
    for edge in sorted((e for e in graph.edges if not e.carried), key=lambda e: position[e.second]):
        earlier[edge.second] |= {edge.first, *earlier[edge.first]}
    return earlier


def _with_one_more_alias(plan: Plan) -> Iterator[Plan]:
    groups = _groups(plan)
    for first, second in product(groups, groups):
        if first != second and _fits(joined := _joined(plan, first, second)):
            yield from [joined] * Orders(joined).is_acyclic
