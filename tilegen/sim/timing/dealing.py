"""What clusters do to each other's time: they take work from one queue, and wait for flags.

The tracer has no clock. It hands work out in an order of its own, and ends each spin at once. It
only marks where those things happen. Here each cluster gets a rough clock, by which the marks are
gone through again in order of time.
"""

from __future__ import annotations

import heapq
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tilegen.hardware.machine import SCHEDULERS
from tilegen.sim.decode import Instruction
from tilegen.sim.lanes import Array
from tilegen.sim.timing.trace import Mark, Step, Trace


class Ends(NamedTuple):
    """When each cluster ends by its rough clock: as it was traced, and as it would on a card."""

    traced: Array
    together: Array
    #: Whether they take tiles from a queue, and so do one kind of thing over and over.
    is_dealt: bool


def replay(trace: Trace, warps: int, tensor_cycles: Mapping[Instruction, float]) -> Ends | None:
    """None if the clusters have no bearing on each other. `tensor_cycles` are for one MMA."""
    count = len(trace.clusters)
    draws = [mark for mark in trace.marks if mark.kind == "draw"]
    draws = [mark for mark in draws if mark.address == draws[0].address]
    is_dealt = len({mark.cluster for mark in draws}) == count
    if count < 2 or not (is_dealt or any(mark.kind == "poll" for mark in trace.marks)):
        return None
    masks = {id(m): m for s in trace.steps for m in (s.mask, *(m for _, m, _ in s.events))}
    active = {key: np.broadcast_to(m != 0, (count, warps)).sum(1) for key, m in masks.items()}
    mmas = {
        block: {site: tensor_cycles[site] for site in block.sites if site in tensor_cycles}
        for block in {step.block for step in trace.steps}
    }
    each = np.array([_cost(step, active, mmas[step.block]) for step in trace.steps])
    costs = each[trace.order]
    for start, stop, times in trace.repeats:
        costs[start:stop] *= times
    clocks = np.cumsum(costs, axis=0, out=costs).T
    ends = _redealt(draws, clocks) if is_dealt else _after_spins(trace.marks, clocks)
    return Ends(clocks[:, -1].copy(), ends, is_dealt)


def _cost(step: Step, active: Mapping[int, Array], mmas: Mapping[Instruction, float]) -> Array:
    """For each cluster, issue slots and time on the tensor cores. `active` counts masks' warps."""
    masks = {event.site: mask for event, mask, _ in step.events}
    parts = [(len(step.block.sites) / SCHEDULERS, step.mask)]
    parts += [(cycles, masks.get(site, step.mask)) for site, cycles in mmas.items()]
    return np.asarray(sum(cycles * active[id(mask)] for cycles, mask in parts))


def _redealt(draws: list[Mark], clocks: Array) -> Array:
    """Each ticket goes to the cluster that asks first, and costs all up to that one's next draw."""
    until, is_last, tickets = clocks[:, -1].copy(), np.ones(len(clocks), bool), []
    for _, position, cluster, _ in reversed(draws):
        now = clocks[cluster, position]
        tickets.append((until[cluster] - now, is_last[cluster]))
        until[cluster], is_last[cluster] = now, False
    free, ends = sorted(until.tolist()), []
    tickets.reverse()
    # A ticket that sends its cluster home is drawn only when there is no other.
    for cost, leaves in sorted(tickets, key=lambda ticket: ticket[1]):
        if leaves:
            ends.append(heapq.heappop(free) + cost)
        else:
            heapq.heapreplace(free, free[0] + cost)
    return np.array(ends)


def _after_spins(marks: list[Mark], clocks: Array) -> Array:
    """A spin lasts until the signals that it awaits. Spins that await each other end at once."""
    awaited, queues = _awaited(marks), defaultdict[int, deque[Mark]](deque)
    for mark in marks:
        queues[mark.cluster].append(mark)
    delays, times, moved = np.zeros(len(clocks)), dict[Mark, float](), True
    while waiting := [queue for queue in queues.values() if queue]:
        forced, moved = None if moved else waiting[0][0], False
        for queue in waiting:
            while queue and (queue[0] is forced or times.keys() >= awaited[queue[0]]):
                mark, moved = queue.popleft(), True
                own = clocks[mark.cluster, mark.position]
                sent = (times.get(signal, 0) for signal in awaited[mark])
                times[mark] = max([own + delays[mark.cluster], *sent])
                delays[mark.cluster] = times[mark] - own
    return clocks[:, -1] + delays


def _awaited(marks: list[Mark]) -> dict[Mark, set[Mark]]:
    """A cluster's nth spin on an address awaits the others' nth signals there.

    Where those spin before they signal, as on a lock, clusters take their turns by number.
    """
    seen: dict[tuple[int, str], dict[int, list[Mark]]] = defaultdict(lambda: defaultdict(list))
    for mark in marks:
        seen[mark.address, mark.kind][mark.cluster].append(mark)
    awaited: dict[Mark, set[Mark]] = defaultdict(set)
    for address in {mark.address for mark in marks if mark.kind == "poll"}:
        polls, signals = seen[address, "poll"], seen[address, "signal"]
        for cluster, own in list(polls.items()):
            for other, sent in signals.items():
                for n, (poll, signal) in enumerate(zip(own, sent, strict=False)):
                    is_turn = any(p.position < signal.position for p in polls[other][n : n + 1])
                    if other < cluster or (other > cluster and not is_turn):
                        awaited[poll].add(signal)
    return awaited
