"""Enumerates the orders and stages that a loop's dependences allow.

The MMAs get every order, and each the stage 0 or 1. The other operations then fall into the gaps
between them. Nothing here looks at the order in which the author wrote independent statements.

Time is counted in places. With m MMAs a round of the loop has 2m + 1: the MMAs have the odd ones.
"""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterator
from itertools import islice

from tilegen.passes.schedule.operations import Op
from tilegen.passes.schedule.plan import Plan

#: How many further MMAs are issued before a result is used. None: as many as can be.
PATIENCE = (0, 1, None)
_MOST_ORDERS = 2000
_FAR = 1 << 20
_FEW_REGISTERS = 8

#: The operations in order, and the stage of each.
Order = tuple[list[Op], dict[Op, int]]


class Orders:
    """For one choice of depths and aliases, which `plan` has."""

    def __init__(self, plan: Plan) -> None:
        self._costs, ops = plan.graph.costs, sorted(plan.graph.ops, key=lambda op: op.name)
        self._after: dict[Op, dict[Op, int]] = {op: {} for op in ops}
        self._before: dict[Op, dict[Op, int]] = {op: {} for op in ops}
        for edge in plan.edges:
            first, second = edge.first, edge.second
            distance = min(plan.distance(edge), self._after[first].get(second, _FAR))
            self._after[first][second] = self._before[second][first] = distance
        sizes = plan.graph.registers
        #: Those that start a value of many registers.
        self._hungry = {
            op for op in ops if sum(sizes.get(b, 0) for b in op.replaces) > _FEW_REGISTERS
        }
        self._ops = self._sorted(dict.fromkeys(ops, 0), 1, {})
        #: Whether one trip can run at all. Aliases may have made a cycle.
        self.is_acyclic = len(self._ops) == len(ops)
        self.mmas = [op for op in self._ops if op.mmas]
        self._round = 2 * len(self.mmas) + 1
        self._distances = {mma: self._distances_from(mma) for mma in self.mmas}

    def _distances_from(self, start: Op) -> dict[Op, int]:
        """The fewest trips along any path."""
        found, news = {start: 0}, [start]
        while news:
            op = news.pop()
            for later, distance in self._after[op].items():
                if found[op] + distance < found.get(later, _FAR):
                    found[later] = found[op] + distance
                    news.append(later)
        return found

    def placings(self, last_stage: int) -> list[dict[Op, int]]:
        """The places of the MMAs, those with the fewest in a later stage first."""
        every = (p for p in self._extended({}, last_stage) if min(p.values()) < self._round)
        return sorted(
            islice(every, _MOST_ORDERS), key=lambda p: sum(n // self._round for n in p.values())
        )

    def _extended(self, places: dict[Op, int], last_stage: int) -> Iterator[dict[Op, int]]:
        if len(places) == len(self.mmas):
            yield places
            return
        for mma in (mma for mma in self.mmas if mma not in places):
            for stage in range(last_stage + 1):
                new = places | {mma: stage * self._round + 2 * len(places) + 1}
                if self._can_follow(new, mma, last_stage):
                    yield from self._extended(new, last_stage)

    def _can_follow(self, places: dict[Op, int], mma: Op, last_stage: int) -> bool:
        """Each other MMA has, or can still get, a place that suits this one's."""
        place, size = places[mma], self._round
        for other in (other for other in self.mmas if other is not mma):
            low = place - self._distances[mma].get(other, _FAR) * size
            high = place + self._distances[other].get(mma, _FAR) * size
            open_places = (s * size + 2 * len(places) + 1 for s in range(last_stage + 1))
            if not any(
                low < n < high for n in ([places[other]] if other in places else open_places)
            ):
                return False
        return True

    def around(self, mmas: dict[Op, int], patience: int | None, urgent: Container[Op]) -> Order:
        """The `urgent` operations have no patience."""
        size, others = self._round, [op for op in self._ops if op not in mmas]
        end = (max(mmas.values()) // size + 1) * size - 1
        latest = self._latest(mmas | dict.fromkeys(others, end), others, mmas)
        places = mmas | dict.fromkeys(others, 0)

        def earliest(first: Op, op: Op) -> int:
            place = places[first] - self._before[op][first] * size
            if first not in mmas:
                return place
            round_end = (place // size + 1) * size - 1
            wait = 0 if op in urgent else patience
            wished = latest[op] if wait is None else min(place + 1 + 2 * wait, round_end)
            return min(wished, latest[op])

        changed = True
        while changed:
            changed = False
            for op in others:
                place = max((earliest(first, op) for first in self._before[op]), default=0)
                if place > places[op]:
                    places[op], changed = place, True
        # What needs no result of its own trip has no reason to hold registers or a slot early.
        free = [op for op in others if all(self._distances[m].get(op) != 0 for m in mmas)]
        needed = [op for op in free if 0 in self._after[op].values()]
        places = self._latest(places | {op: latest[op] for op in needed}, needed, mmas)
        return self._sorted(places, size, mmas), {op: place // size for op, place in places.items()}

    def _latest(
        self, places: dict[Op, int], movable: list[Op], mmas: dict[Op, int]
    ) -> dict[Op, int]:
        """Move operations back until each precedes all that need it."""
        changed = True
        while changed:
            changed = False
            for op in reversed(movable):
                for later, distance in self._after[op].items():
                    place = places[later] - (later in mmas) + distance * self._round
                    if place < places[op]:
                        places[op], changed = place, True
        return places

    def _sorted(self, places: dict[Op, int], size: int, mmas: dict[Op, int]) -> list[Op]:
        """One round. A gap starts with what waits for the earliest MMA, is small, or is quick."""
        stages = {op: place // size for op, place in places.items()}
        earlier = {
            op: [first for first, n in self._before[op].items() if stages[first] - n == stages[op]]
            for op in places
        }
        waiting, by_name = {op: len(earlier[op]) for op in places}, {op.name: op for op in places}

        def priority(op: Op) -> tuple[int, int, bool, float, str]:
            awaited = max((mmas[first] % size for first in earlier[op] if first in mmas), default=0)
            return places[op] % size, awaited, op in self._hungry, self._costs[op].busy, op.name

        ready, result = sorted(priority(op) for op in places if not waiting[op]), []
        while ready:
            result.append(op := by_name[heapq.heappop(ready)[-1]])
            for later, distance in self._after[op].items():
                if stages[op] - distance == stages[later]:
                    waiting[later] -= 1
                    if not waiting[later]:
                        heapq.heappush(ready, priority(later))
        return result
