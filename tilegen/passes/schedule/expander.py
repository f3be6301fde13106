"""Carries out the plans of a kernel's loops: one program becomes one for each role.

Each role runs a copy of the author's control flow, cut down to what its own statements need. In a
planned loop those are its operations, in their stages. Around it, tiles that outlast the loop pass
between the compute role and the others.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tilegen.hardware.targets import WARP_THREADS, WARPGROUP_THREADS, Threads
from tilegen.ir.effects import access_counts, accesses, touched
from tilegen.ir.expr import Expr, cast, const, dtype_of
from tilegen.ir.nodes import Block, Buffer, Parallel, Region, Stmt, Store
from tilegen.ir.walk import map_blocks
from tilegen.layout.algebra import everywhere
from tilegen.passes.analysis.slicing import slice_for
from tilegen.passes.mma.plans import replanned
from tilegen.passes.nodes import Barrier, Mma, Producer, Ring, RingStep, Step, Turn, fill
from tilegen.passes.plans import PlannedLoad
from tilegen.passes.program import Draft
from tilegen.passes.schedule.handovers import LoopRings, Move, alias_in_memory
from tilegen.passes.schedule.obstacles import fresh_sums
from tilegen.passes.schedule.operations import Op
from tilegen.passes.schedule.plan import Plan
from tilegen.passes.schedule.rings import Rings, into_ring
from tilegen.passes.schedule.stages import Item, StagedLoop
from tilegen.passes.schedule.sweeps import for_one_warpgroup, in_strips
from tilegen.passes.schedule.translation import schedule_of
from tilegen.schedule import ASSIST, COMPUTE, LOAD, MMA


def expand(draft: Draft, plans: Mapping[Stmt, Plan], loads: Sequence[PlannedLoad]) -> Block:
    """The added roles, and then what the author's threads run."""
    if not plans and not any(load.role == "producer" for load in loads):
        return draft.body
    expander = _Expander(draft, plans, loads)
    return *(role for name in (LOAD, MMA, ASSIST) for role in expander.added(name)), *expander.code(
        COMPUTE
    )


class _Expander:
    def __init__(
        self, draft: Draft, plans: Mapping[Stmt, Plan], loads: Sequence[PlannedLoad]
    ) -> None:
        self._draft, self._plans, self._rings = draft, plans, Rings(draft, loads)
        #: What a role runs before a statement, in its place, and after it.
        self._before: dict[tuple[str, Stmt], list[Stmt]] = defaultdict(list)
        self._instead: dict[Stmt, Block] = {}
        self._after: dict[tuple[str, Stmt], list[Stmt]] = defaultdict(list)
        self._own: list[Stmt] = []
        #: The statements after which the compute role always learns that the issuer is done.
        self._heard: set[Stmt] = set()
        self._loaded = {load.tile: load for load in loads if load.role == "producer"}
        self._loops = {loop: LoopRings(draft, plan, self._rings) for loop, plan in plans.items()}
        for plan in plans.values():
            alias_in_memory(draft, plan)
            if plan.has_issuer:
                self._share_tiles(plan)
        planned = {op.load.stmt for plan in plans.values() for op in plan.ops if op.load}
        self._load([load for load in self._loaded.values() if load.stmt not in planned])

    def added(self, name: str) -> Iterator[Producer]:
        self._own = []
        body = self.code(name)
        if self._own:
            wanted: dict[Stmt, Block] = {stmt: (stmt,) for stmt in self._own}
            yield Producer(slice_for(body, wanted, private_arrays=True), name, self._threads(name))

    def _threads(self, role: str) -> Threads | None:
        """The assist role follows the author's threads, and then comes a loader of whole warps."""
        start, loader = self._draft.block.count, self._draft.loader
        if role == ASSIST:
            return Threads(start, WARPGROUP_THREADS)
        start += WARPGROUP_THREADS * any(plan.of(ASSIST) for plan in self._plans.values())
        return Threads(start, loader.warps * WARP_THREADS) if role == LOAD and loader else None

    def code(self, role: str, block: Block | None = None) -> Block:
        """With the role's own statements in place, and all others still there."""
        result: list[Stmt] = []
        for stmt in self._draft.body if block is None else block:
            before, after = self._before[role, stmt], self._after[role, stmt]
            if stmt in self._plans:
                middle = self._loop(self._plans[stmt], role)
            elif stmt in self._instead:
                middle = self._instead[stmt] if role == LOAD else ()
                self._own += middle
            elif isinstance(stmt, Parallel):
                middle = (stmt,)
            else:
                middle = (map_blocks(stmt, lambda inner: self.code(role, inner)),)
            self._own += *before, *after
            result += *before, *middle, *after
        return tuple(result)

    # Around the loops

    def _load(self, loads: list[PlannedLoad]) -> None:
        """Each reader waits just before a tile's first use, and releases it just after its last."""
        groups = defaultdict(list)
        for load in loads:
            groups[load.first_use, load.last_use, load.depth, self._readers(load)].append(load)
        for (first, last, _, readers), group in groups.items():
            ring = self._rings.for_loads(group, readers, 0)
            self._instead |= {each.stmt: into_ring(each, ring) for each in group}
            self._before[LOAD, group[0].stmt].append(_step("acquire", ring, group[0].stmt))
            self._after[LOAD, group[-1].stmt].append(_step("commit", ring, group[-1].stmt))
            for role in readers:
                self._before[role, first].append(_step("wait", ring, first))
                # Before any wait for other roles, which the next load need not follow.
                self._after[role, last].insert(0, _step("release", ring, last))
            if MMA in readers and COMPUTE not in readers and last not in self._heard:
                self._report_end(last)

    def _report_end(self, stmt: Stmt) -> None:
        """The issuer tells the compute role that it is past a statement, even one with no trips.

        Until then a tile that only the issuer waits for may be arriving, where the epilogue's go.
        """
        token = self._draft.keep(Buffer("issued", (1,), "int32", "local"))
        ring = self._rings.between((token,), 1, MMA, COMPUTE, COMPUTE)
        self._after[MMA, stmt] += _step("acquire", ring, stmt), _step("commit", ring, stmt)
        self._after[COMPUTE, stmt] += _step("wait", ring, stmt), _step("release", ring, stmt)
        self._heard.add(stmt)

    def _readers(self, load: PlannedLoad) -> tuple[str, ...]:
        counts: dict[str, int] = defaultdict(int)
        for plan in self._plans.values():
            for op in plan.graph.users.get(load.tile, ()):
                if plan.roles[op] != COMPUTE:
                    counts[plan.roles[op]] += access_counts(*op.stmts)[load.tile]
        is_computed = self._rings.uses[load.tile] > _stores(load) + sum(counts.values())
        return *[COMPUTE] * is_computed, *counts

    def _share_tiles(self, plan: Plan) -> None:
        """Between runs of the loop, the compute role has every tile that outlasts a trip."""
        graph, loop, rings = plan.graph, plan.graph.loop, self._loops[plan.graph.loop]
        sums, lent = fresh_sums(graph), defaultdict(list)
        passed = {tile: handover for handover in plan.handovers for tile in handover.tiles}
        for tile in (tile for tile in graph.names if tile not in sums):
            users = plan.users(tile)
            if tile in passed and tile not in graph.trip_tiles:
                home, ring = plan.roles[users[0]], rings.first_rings[passed[tile]]
                parts = self._parts(plan, home) if ring.empty else []
                self._after[home, loop] += (_step("acquire", ring, loop, part) for part in parts)
                lent[home].append(tile)
            elif tile not in graph.trip_tiles and not self._is_only_loaded(tile):
                for role in dict.fromkeys(plan.roles[op] for op in users):
                    lent[role].append(tile)
        if not sums and not lent[MMA] and not _is_heard_to_end(plan):
            lent[MMA] += (tile for tile in plan.of(MMA)[0].touched if tile.scope == "shared")
        if sums or lent[MMA] or self._draft.facts.bounds(loop.extent)[0] > 0:
            self._heard.add(loop)
        # A slice's barriers speak for one warpgroup only.
        meeting = [Barrier(span=loop.span)] * (plan.slices > 1)
        self._before[COMPUTE, loop] += meeting
        for role, tiles in (
            (role, tiles) for role, tiles in lent.items() if role != COMPUTE and tiles
        ):
            ring = self._rings.between(tuple(tiles), 1, COMPUTE, role, role)
            ring = replace(ring, is_exclusive=False)
            self._before[COMPUTE, loop].append(_step("commit", ring, loop))
            self._before[role, loop].append(_step("wait", ring, loop))
            self._after[role, loop].append(_step("release", ring, loop))
            self._after[COMPUTE, loop].append(_step("acquire", ring, loop))
        self._after[COMPUTE, loop] += meeting if lent[COMPUTE] else []
        for depth in dict.fromkeys(plan.depths.get(tile, 1) for tile in sums):
            self._pass_sums(plan, tuple(t for t in sums if plan.depths.get(t, 1) == depth), depth)

    def _is_only_loaded(self, tile: Buffer) -> bool:
        writers = sum(a.writes and a.buffer is tile for a in accesses(*self._draft.body))
        return tile in self._loaded and writers == _stores(self._loaded[tile])

    def _pass_sums(self, plan: Plan, tiles: tuple[Buffer, ...], depth: int) -> None:
        loop, ring = plan.graph.loop, self._rings.between(tiles, depth, MMA, COMPUTE, COMPUTE)
        readers = [stmt for stmt in plan.graph.rest if not touched(stmt).keys().isdisjoint(tiles)]
        self._before[MMA, loop].append(_step("acquire", ring, loop))
        self._after[MMA, loop].append(_step("commit", ring, loop))
        self._before[COMPUTE, readers[0]].append(_step("wait", ring, readers[0]))
        self._after[COMPUTE, readers[-1]].append(_step("release", ring, readers[-1]))

    # In a loop

    def _parts(self, plan: Plan, role: str) -> list[Expr | None]:
        """The slices that a role's threads serve, one after another."""
        if plan.slices == 1 or not plan.has_issuer or role == LOAD:
            return [None]
        if role == COMPUTE:
            return [self._draft.kernel.thread // WARPGROUP_THREADS]
        return [const(part) for part in range(plan.slices)]

    def _loop(self, plan: Plan, role: str) -> Block:
        rings, parts = self._loops[plan.graph.loop], self._parts(plan, role)
        items: list[Item] = []
        for number, part in enumerate(parts):
            moves = (move for move in rings.opening[role] if move.ring.slices > 1 or not number)
            items += (Item((_moved(move, None, part),), None) for move in moves)
        for number, part in enumerate(parts):
            for op in plan.ops:
                items += self._items(plan, op, role, part, (number, len(parts)))
        staged = StagedLoop(self._draft, plan.graph, items)
        schedule = schedule_of(plan) if role == COMPUTE else None
        block = staged.statements(schedule)
        self._own += staged.own
        return block

    def _items(
        self, plan: Plan, op: Op, role: str, part: Expr | None, place: tuple[int, int]
    ) -> Iterator[Item]:
        """What a role does at an operation, for the slice at one `place` of so many."""
        rings, stage, (number, count) = self._loops[plan.graph.loop], plan.stages[op], place

        def steps(moves: list[Move]) -> Iterator[Item]:
            for move in moves:
                # All the slices read one slot of a loaded tile.
                once = {"wait": 0, "release": count - 1} if move.ring.slices == 1 else {}
                if once.get(move.step, number) == number:
                    yield Item((_moved(move, op, part),), stage, move.guards)
                elif move.step == "wait" and move.note:
                    yield Item(
                        (_moved(replace(move, step="select"), op, part),), stage, move.guards
                    )

        if op.kind == "scalar" and role != COMPUTE and not number:
            yield Item(op.stmts, stage, op.guards, is_own=False)
        if plan.roles[op] == role:
            turns = plan.turns if plan.slices > 1 and not plan.has_issuer else []
            yield from steps(rings.before[op])
            for flag in op.flags if role == ASSIST else ():
                sent = rings.mailboxes[op][flag].load([0])
                yield Item((Store(flag, (const(0),), sent, span=op.span),), stage)
            # In every round, so that the warpgroups are out of step from the first.
            yield from (Item((Turn(True, span=op.span),), None) for t in turns if t[0] is op)
            yield Item(self._statements(plan, op, place), stage, op.guards)
            if any(turn[-1] is op for turn in turns):
                yield Item((Turn(False, _is_before_work(plan, op), span=op.span),), None)
            yield from steps(rings.after[op])
        for ring, fragment in rings.posts[op] if role == COMPUTE else ():
            layout = self._draft.layouts.get(fragment) or everywhere((1,), plan.graph.threads.warps)
            post = fill(ring.tiles[0], lambda i, f=fragment: f.load([i]), op.span, layout)
            self._draft.facts.learn_from(post)
            taking, giving = (_moved(Move(step, ring), op, part) for step in ("acquire", "commit"))
            yield Item((*[taking] * (ring not in rings.acquired), post, giving), stage)

    def _statements(self, plan: Plan, op: Op, place: tuple[int, int]) -> Block:
        draft, rings, role = self._draft, self._loops[plan.graph.loop], plan.roles[op]
        first = op.stmts[0]
        if op.load and role == LOAD:
            return tuple(s for load, ring in rings.loads[op] for s in into_ring(load, ring))
        if role == ASSIST:
            return for_one_warpgroup(draft, op, rings.mailboxes[op], *place)
        if op.kind == "sweep":
            return in_strips(draft, op)
        if isinstance(first, Mma) and place[1] > 1:
            return (_slice_of(draft, first, place[0]),)
        if isinstance(first, Mma) and op.completion == "group" and any(plan.stages.values()):
            return (replace(first, in_place=True),)
        return op.stmts


def _is_before_work(plan: Plan, mma: Op) -> bool:
    own = plan.of(COMPUTE)
    after = own[own.index(mma) + 1] if mma is not own[-1] else None
    if not after or after in plan.meetings or not plan.graph.costs[after].issue:
        return False
    return plan.in_flight[after] == plan.in_flight[mma]


def _stores(load: PlannedLoad) -> int:
    return access_counts(load.stmt)[load.tile]


def _is_heard_to_end(plan: Plan) -> bool:
    """Whether the compute role, once it has left the loop, knows that the last MMA is over."""
    last = max(plan.of(MMA), key=plan.times.__getitem__)
    if last.guards or (plan.slices > 1 and last.mmas[0].c.buffer.root in plan.graph.trip_tiles):
        return False
    is_read = any((last, 0) in plan.awaited[op] and not op.guards for op in plan.of(COMPUTE))
    return is_read or last.mmas[0].c.buffer.root not in plan.graph.trip_tiles


def _step(step: Step, ring: Ring, beside: Stmt, part: Expr | None = None) -> RingStep:
    return RingStep(step, ring, part, span=beside.span)


def _moved(move: Move, op: Op | None, part: Expr | None) -> RingStep:
    part = part if move.ring.slices > 1 else None
    return RingStep(move.step, move.ring, part, move.note, span=op.span if op else None)


def _slice_of(draft: Draft, mma: Mma, part: int) -> Mma:
    def rows(region: Region, dim: int) -> Region:
        starts, extents = list(region.starts), list(region.extents)
        starts[dim] += cast(const(part * WARPGROUP_THREADS), dtype_of(starts[dim]))
        extents[dim] = WARPGROUP_THREADS
        return Region(region.buffer, tuple(starts), tuple(extents))

    plan = replanned(draft, mma, m=WARPGROUP_THREADS)
    assert plan
    return replace(mma, a=rows(mma.a, mma.dims[0][0]), c=rows(mma.c, mma.dims[2][0]), plan=plan)
