"""The rings of one planned loop, and the steps of them that stand around each operation."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile

from tilegen.hardware.dtypes import packed_bits
from tilegen.ir.nodes import Buffer, If
from tilegen.layout.core import Layout
from tilegen.passes.nodes import Ring, Step
from tilegen.passes.plans import PlannedLoad
from tilegen.passes.program import Draft
from tilegen.passes.schedule.graph import size_of
from tilegen.passes.schedule.operations import Guard, Op
from tilegen.passes.schedule.plan import Handover, Plan
from tilegen.passes.schedule.rings import Rings
from tilegen.passes.schedule.sweeps import inputs_of
from tilegen.schedule import ASSIST, COMPUTE, LOAD, MMA

SMALL_BYTES = 4096


@dataclass(frozen=True)
class Move:
    """A step of a ring, which the role of the operation beside it takes."""

    step: Step
    ring: Ring
    guards: tuple[Guard, ...] = ()
    #: Which of the role's notes of a slot it writes or reads; see `RingStep`.
    note: int = 0


class LoopRings:
    def __init__(self, draft: Draft, plan: Plan, rings: Rings) -> None:
        self._draft, self._plan, self._rings = draft, plan, rings
        self.before: dict[Op, list[Move]] = defaultdict(list)
        self.after: dict[Op, list[Move]] = defaultdict(list)
        #: By role: the steps that open each round.
        self.opening: dict[str, list[Move]] = defaultdict(list)
        #: What the producer issues at each of its operations, and each handover's first ring.
        self.loads: dict[Op, list[tuple[PlannedLoad, Ring]]] = defaultdict(list)
        self.first_rings: dict[Handover, Ring] = {}
        #: For a sweep of the assist role, where each of its inputs is in shared memory. The compute
        #: role sends those after the operations in `posts`.
        self.mailboxes: dict[Op, dict[Buffer, Buffer]] = defaultdict(dict)
        self.posts: dict[Op, list[tuple[Ring, Buffer]]] = defaultdict(list)
        #: The rings of those that have been acquired by then.
        self.acquired: set[Ring] = set()
        self._notes = 0
        for loads in self._loads_by_ring():
            self._load(loads)
        for handover in self._handovers_by_ring():
            self._hand_over(handover)
        for sweep in plan.of(ASSIST):
            for fragment in (*sweep.flags, *inputs_of(sweep)):
                self._send(sweep, fragment)

    def _loads_by_ring(self) -> Iterator[list[Op]]:
        """Loads share a ring if their tiles are needed together, and come free together."""
        plan, groups, keys = self._plan, defaultdict(list), {}
        # Warps that copy have no time for several rings, and a run of MMAs gains little by them.
        is_copied = any(op.load and not op.load.is_bulk for op in plan.of(LOAD))
        is_hurried = is_copied and all(op.load or op.kind == "mma" for op in plan.ops)
        for op in plan.of(LOAD):
            assert op.load
            users = self._by_role([self._fed_by(each) for each in plan.users(op.load.tile)[1:]])
            ends = frozenset((role, ops[0], ops[-1]) for role, ops in users.items())
            depth = plan.depths[op.load.tile]
            stages = {plan.stages[each] for ops in users.values() for each in ops}
            trips = op.period.trips if op.period else 1
            # A ring costs its readers more than a row of scales is worth.
            is_small = size_of(self._draft, op.load.tile) <= SMALL_BYTES * trips
            may_join = (is_small or is_hurried) and depth > 1 and not plan.graph.has_scalars
            may_join &= stages == {plan.stages[op]} or trips > 1
            alike = plan.stages[op], op.guards, depth
            keys[op] = (ends, *alike), (frozenset(users), *alike) if may_join else None
        large = {exact for exact, loose in keys.values() if not loose}
        for op, (exact, loose) in keys.items():
            groups[exact if exact in large else loose].append(op)
        yield from groups.values()

    def _fed_by(self, op: Op) -> Op:
        """The wgmma whose register operand an operation makes just before it; else the operation.

        The tiles that it reads are as good as operands of the wgmma, and need no ring of their own.
        """
        plan, own = self._plan, self._plan.of(COMPUTE)
        after = own[own.index(op) + 1] if op in own[:-1] and not op.mmas else op
        if after.completion != "group":
            return op
        held = [{x.buffer} for x in after.mmas[0].factors if x.buffer.scope == "fragment"]
        is_beside = (plan.stages[op], op.guards) == (plan.stages[after], after.guards)
        return after if is_beside and op.writes in held else op

    def _handovers_by_ring(self) -> Iterator[Handover]:
        """Tiles that one role writes afresh for the same operations of another share a ring."""
        plan = self._plan
        groups: dict[object, list[Handover]] = defaultdict(list)
        for handover in plan.handovers:
            (writer, *more), *later = handover.sections
            is_simple = len(later) == 1 and not (more or writer.guards or writer.mmas)
            is_simple &= len(handover.tiles) == 1 and handover.tiles[0] in plan.graph.trip_tiles
            key = plan.roles[writer], plan.stages[writer], handover.depth, later[0]
            groups[key if is_simple else handover].append(handover)
        for group in groups.values():
            writers = sorted((op for each in group for op in each.sections[0]), key=plan.ops.index)
            tiles = tuple(tile for each in group for tile in each.tiles)
            sections = tuple(dict.fromkeys(writers)), *group[0].sections[1:]
            yield Handover(tiles, group[0].depth, sections) if group[1:] else group[0]

    def _by_role(self, ops: list[Op]) -> dict[str, list[Op]]:
        found = defaultdict(list)
        for op in ops:
            found[self._plan.roles[op]].append(op)
        return found

    def _load(self, ops: list[Op]) -> None:
        plan, guards = self._plan, ops[0].guards
        loads: list[PlannedLoad] = [
            replace(op.load, depth=plan.depths[op.load.tile]) for op in ops if op.load
        ]
        users = [op for op in plan.users(*(load.tile for load in loads)) if not op.load]
        readers = self._by_role(users)
        lag = plan.stages[users[-1]] - plan.stages[ops[0]] - self._lead
        ring = self._rings.for_loads(loads, tuple(readers), lag)
        # The first reader waits for them all, so they are issued together if they can be.
        last = ops[-1] if plan.graph.has_scalars else ops[0]
        for op, load in zip(ops, loads, strict=True):
            self.loads[op if plan.graph.has_scalars else last].append((load, ring))
        self.before[ops[0]].append(Move("acquire", ring, guards))
        self.after[last].append(Move("commit", ring, guards))
        period = ops[0].period
        done = ((If(period.ends, (), span=ops[0].span), True),) if period else guards
        for own in readers.values():
            self._hold("wait", ring, own, guards, is_alone=True)
            self.after[own[-1]].append(Move("release", ring, done))

    @property
    def _lead(self) -> int:
        """The stages by which all the loads are listed early, which makes no difference to them."""
        plan = self._plan
        loads = ((op, op.load.tile) for op in plan.of(LOAD) if op.load)
        return min(plan.stages[plan.users(tile)[1]] - plan.stages[op] for op, tile in loads)

    def _hold(
        self, step: Step, ring: Ring, ops: list[Op], guards: tuple[Guard, ...], *, is_alone: bool
    ) -> None:
        """Take a slot before the first of a role's operations, and point each of them at it.

        `is_alone` says that the role takes no other slot of these tiles in the same round.
        """
        plan = self._plan
        lags = [plan.stages[op] - plan.stages[ops[0]] for op in ops]
        if ring.depth == 1 or (is_alone and not lags[-1]):
            is_early = not guards and self._has_long_passed(step, ring, ops[0])
            self.before[self._last_wait(ops[0]) if is_early else ops[0]].append(
                Move(step, ring, guards)
            )
            return
        first, self._notes = self._notes + 1, self._notes + 1 + lags[-1]
        self.before[ops[0]].append(Move(step, ring, guards, first))
        for op, lag in zip(ops[1:], lags[1:], strict=True):
            self.before[op].append(Move("select", ring, op.guards, first + lag))
        aging = (Move("age", ring, note=first + lag) for lag in range(lags[-1], 0, -1))
        self.opening[plan.roles[ops[0]]] += aging

    def _has_long_passed(self, step: Step, ring: Ring, op: Op) -> bool:
        """Whether a step before `op` needs nothing of its own round, and so can be taken sooner."""
        plan = self._plan
        if step == "acquire":
            return max(ring.lag, 1) < ring.depth
        if ring.filler != LOAD or not plan.has_issuer or plan.graph.has_scalars:
            return False
        # The loads that the producer may still have to issue, up to this ring's.
        between = plan.ops[plan.ops.index(self._last_wait(op)) : plan.ops.index(op)]
        loads = ((each, each.load.tile) for each in between if each.load)
        return all(
            plan.stages[plan.users(tile)[-1]] - plan.stages[load] < plan.depths[tile]
            for load, tile in loads
        )

    def _last_wait(self, op: Op) -> Op:
        """Where the compute role last stopped for another before this operation, in its stage.

        A wait ends a basic block, and ptxas overlaps the pipes only within one. So a slot that has
        long been free is acquired there.
        """
        plan = self._plan
        if plan.roles[op] != COMPUTE:
            return op
        own = [each for each in plan.of(COMPUTE) if plan.stages[each] == plan.stages[op]]
        sources = (
            (each, first) for each in own[: own.index(op)] for first, _ in plan.awaited[each]
        )
        waiting = [each for each, first in sources if not first.load]
        return waiting[-1] if waiting else op

    def _is_known_free(self, last: Op, depth: int, first: Op) -> bool:
        """Whether the compute role knows, at `first`, that `last` of `depth` trips back is over.

        It does if it has waited for an MMA that was issued later. MMAs end in order.
        """
        plan = self._plan

        def awaits(op: Op, other: Op) -> bool:
            return (other, 0) in plan.awaited[op] and not (op.guards or other.guards)

        issued = plan.of(MMA)
        earlier = [op for op in issued if op is last or awaits(op, last)]
        own = [op for op in plan.of(COMPUTE) if plan.times[op] <= plan.times[first]]
        seen = [mma for mma in issued if any(awaits(op, mma) for op in own)]
        return plan.roles[first] == COMPUTE and any(
            (plan.stages[a] - depth, plan.times[a][1]) < plan.times[b]
            for a in earlier
            for b in seen
        )

    def _hand_over(self, handover: Handover) -> None:
        """A ring leads from each section to the next. The first also takes the tiles back."""
        plan, sections = self._plan, handover.sections
        roles = [plan.roles[section[0]] for section in sections]
        levels = zip(*(op.guards for section in sections for op in section), strict=False)
        common = takewhile(lambda level: len(set(level)) == 1, levels)
        # Only the compute role can test a flag.
        is_flagged = any(op.flags for section in sections for op in section)
        guards = () if is_flagged else tuple(level[0] for level in common)
        is_returned = roles[-1] != roles[0] and not (
            handover.tiles[0] in plan.graph.trip_tiles
            and self._is_known_free(sections[-1][-1], handover.depth, sections[0][0])
        )
        chain = [
            self._rings.between(
                handover.tiles,
                handover.depth,
                *pair,
                returned_by=roles[-1] if number == 0 and is_returned else None,
                slices=plan.slices,
            )
            for number, pair in enumerate(pairwise(roles))
        ]
        chain[0] = replace(
            chain[0], lag=plan.stages[sections[-1][-1]] - plan.stages[sections[0][0]]
        )
        self.first_rings[handover] = chain[0]
        entries = zip(["acquire", *["wait"] * len(chain)], [chain[0], *chain], strict=True)
        for (step, ring), section, role in zip(entries, sections, roles, strict=True):
            is_alone = roles.count(role) == 1
            self._hold(
                "wait" if step == "wait" else "acquire",
                ring,
                list(section),
                guards,
                is_alone=is_alone,
            )
        for ring, section in zip(chain, sections, strict=False):
            self.after[section[-1]].append(Move("commit", ring, guards))
        if chain[0].empty:
            self.after[sections[-1][-1]].append(Move("release", chain[0], guards))

    def _send(self, sweep: Op, fragment: Buffer) -> None:
        """The compute role sends a fragment as soon as it has the value that the sweep needs."""
        plan, draft = self._plan, self._draft
        mailbox = self.mailboxes[sweep][fragment] = draft.like(fragment, scope="shared")
        draft.layouts[mailbox] = Layout.dense(fragment.whole().extents)
        users = plan.users(fragment)
        writers = [op for op in users[: users.index(sweep)] if fragment in op.writes]
        is_free = writers and self._is_known_free(sweep, 2, writers[-1])
        returned_by = None if is_free else ASSIST
        ring = self._rings.between((mailbox,), 2, COMPUTE, ASSIST, returned_by, plan.slices)
        self.posts[writers[-1] if writers else sweep].append((ring, fragment))
        if writers and plan.stages[sweep] - plan.stages[writers[-1]] < ring.depth:
            self.before[self._last_wait(writers[-1])].append(Move("acquire", ring))
            self.acquired.add(ring)
        self.before[sweep].insert(0, Move("wait", ring))
        self.after[sweep] += [Move("release", ring)] * bool(ring.empty)


def alias_in_memory(draft: Draft, plan: Plan) -> None:
    """Record the aliases. A slice of each tile must lie over the same slice of the others."""
    for group in plan.aliases:
        draft.aliases.update(dict.fromkeys(group, group[0]))
        if plan.slices > 1:
            tops: Mapping[Buffer, int] = {t: draft.layouts[t].dims[0][0].stride for t in group}
            step_bits = max(stride * packed_bits(tile.dtype) for tile, stride in tops.items())
            for tile in group:
                old = draft.layouts[tile]
                (top, *rows), *columns = old.dims
                top = top._replace(stride=step_bits // packed_bits(tile.dtype))
                draft.layouts[tile] = Layout(
                    [[top, *rows], *columns], old.replicas, shape=old.shape
                )
