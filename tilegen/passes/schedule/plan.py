"""`Plan`: a schedule laid over a loop's graph, with what follows from the two.

The schedule's order and stages say how one thread could run all the operations. Each role runs its
share of that sequence, and tiles pass between roles in that sequence too, so that no role ever
waits for something that comes later.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, pairwise, product

from tilegen.ir.nodes import Buffer
from tilegen.passes.nodes import Mma
from tilegen.passes.schedule.graph import Edge, Graph
from tilegen.passes.schedule.mma_waits import follows
from tilegen.passes.schedule.operations import Op
from tilegen.schedule import COMPUTE, LOAD, MMA


@dataclass(frozen=True)
class Handover:
    """Tiles with one address that several roles use in each trip, one role after another."""

    tiles: tuple[Buffer, ...]
    depth: int
    #: Each is the operations that one role runs while it has the tiles.
    sections: tuple[tuple[Op, ...], ...]


@dataclass(eq=False)
class Plan:
    graph: Graph
    #: In the schedule's order.
    ops: list[Op]
    roles: dict[Op, str]
    stages: dict[Op, int]
    #: Of each loaded tile, and of any other that has more than one version.
    depths: dict[Buffer, int]
    aliases: list[tuple[Buffer, ...]] = field(default_factory=list)
    slices: int = 1
    prefetch: bool = False

    @cached_property
    def times(self) -> dict[Op, tuple[int, int]]:
        """Sorted by this, operations are in the order in which they work on any one trip."""
        return {op: (self.stages[op], position) for position, op in enumerate(self.ops)}

    def of(self, role: str) -> list[Op]:
        return [op for op in self.ops if self.roles[op] == role]

    @cached_property
    def has_issuer(self) -> bool:
        return MMA in self.roles.values()

    def users(self, *tiles: Buffer) -> list[Op]:
        """In the order in which they work on a trip."""
        found = {op: None for tile in tiles for op in self.graph.users[tile]}
        return sorted(found, key=self.times.__getitem__)

    @cached_property
    def edges(self) -> list[Edge]:
        return [*self.graph.edges, *alias_edges(self.graph, self.aliases)]

    def distance(self, edge: Edge) -> int:
        """In trips."""
        return edge.carried * (self.depths.get(edge.buffer, 1) if edge.buffer else 1)

    @cached_property
    def handovers(self) -> list[Handover]:
        graph, aliased = self.graph, {tile for group in self.aliases for tile in group}
        loaded = {op.load.tile for op in self.ops if op.load}
        alone = [(tile,) for tile in graph.names if tile not in aliased and tile not in loaded]
        found = []
        for tiles in (*self.aliases, *alone):
            users = self.users(*tiles)
            sections = tuple(tuple(run) for _, run in groupby(users, self.roles.__getitem__))
            if len(sections) > 1 and any(not op.writes.isdisjoint(tiles) for op in users):
                found.append(Handover(tiles, self.depths.get(tiles[0], 1), sections))
        return found

    @cached_property
    def awaited(self) -> dict[Op, list[tuple[Op, int]]]:
        """For each operation, those whose end it waits for, and how many trips earlier they are."""
        found: dict[Op, list[tuple[Op, int]]] = {op: [] for op in self.ops}
        for handover in self.handovers:
            sections = handover.sections
            for earlier, later in pairwise(sections):
                found[later[0]].append((earlier[-1], 0))
            if self.roles[sections[-1][-1]] != self.roles[sections[0][0]]:
                found[sections[0][0]].append((sections[-1][-1], handover.depth))
        for edge in self.edges:
            first, second = edge.first, edge.second
            is_own = self.roles[first] == self.roles[second] == COMPUTE
            if first.load or second.load or (is_own and _is_waited_for(first, second, edge.buffer)):
                found[second].append((first, self.distance(edge)))
        return found

    @cached_property
    def in_flight(self) -> dict[Op, tuple[Op, ...]]:
        """The compute role's own MMAs that are still running during each of its operations.

        All have been waited for at the end of a steady trip, unless none ever is before.
        """
        found: dict[Op, tuple[Op, ...]] = {}
        running: list[Op] = []
        for op in self.of(COMPUTE):
            awaited = {first for first, _ in self.awaited[op]}
            count = max((n for n, mma in enumerate(running, 1) if mma in awaited), default=0)
            # A commit cannot tell its MMAs apart.
            running = [] if count and running[0].completion == "barrier" else running[count:]
            running += [op] * (op.completion != "none")
            found[op] = tuple(running)
        return found

    @cached_property
    def meetings(self) -> set[Op]:
        """The compute role's operations that will have a barrier of all its warps before them."""
        own = [op for op in self.of(COMPUTE) if not op.load]
        tiles = {tile for op in own for tile in op.writes if tile.scope == "shared"}
        found, used, written = set[Op](), set[Buffer](), set[Buffer]()
        for op in 2 * own:  # The second pass sees what goes round the loop.
            if op.is_fence or written & op.touched.keys() or used & op.writes:
                found.add(op)
                used = {tile for mma in self.in_flight[op] for tile in tiles & mma.touched.keys()}
                written = set()
            used, written = used | tiles.intersection(op.touched), written | tiles & op.writes
        return found

    @cached_property
    def turns(self) -> list[list[Op]]:
        """The runs of wgmmas for which a warpgroup keeps the tensor cores to itself.

        A run goes on past private work that its MMAs cover. The others wait meanwhile, and so
        could reach no barrier.
        """
        found: list[list[Op]] = []
        covered = 0.0
        for op in self.of(COMPUTE):
            cost, scopes = self.graph.costs[op], {buffer.scope for buffer in op.writes}
            is_private = op not in self.meetings and scopes.isdisjoint(("shared", "global"))
            goes_on = found and found[-1][0] in self.in_flight[op] and is_private
            covered = max(covered - cost.busy, 0) if goes_on else 0
            if op.completion == "group":
                found += [] if covered else [[]]
                found[-1].append(op)
                covered += cost.tensor
        return found

    @cached_property
    def drains(self) -> bool:
        """Whether the compute role waits for MMAs of its own in each trip."""
        own = self.of(COMPUTE)
        return any(a in own and a.completion != "none" for b in own for a, _ in self.awaited[b])


def _is_waited_for(first: Op, second: Op, buffer: Buffer | None) -> bool:
    mma = first.stmts[0]
    if not isinstance(mma, Mma) or first.completion == "none":
        return False
    return not (buffer is mma.c.buffer and follows(mma, second.stmts[0]))


def alias_edges(graph: Graph, aliases: list[tuple[Buffer, ...]]) -> Iterator[Edge]:
    """A tile can be written when the one before it at the same address is no longer needed."""
    for group in aliases:
        for old, new in pairwise((*group, group[0])):
            for first, second in product(graph.users[old], graph.users[new][:1]):
                yield Edge(first, second, new, carried=new is group[0])


def as_written(graph: Graph) -> Plan:
    """The author's order, in one stage, with no role but the producer."""
    roles = {op: LOAD if op.load and op.load.role == "producer" else COMPUTE for op in graph.ops}
    depths = {op.load.tile: op.load.depth for op in graph.ops if op.load}
    return Plan(graph, list(graph.ops), roles, dict.fromkeys(graph.ops, 0), depths)
