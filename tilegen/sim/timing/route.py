"""Finds the way through the SASS that matches a warp's way through the PTX.

ptxas reorders, unrolls and predicates, so single instructions cannot be matched. *Anchors* can: all
events, and one instruction of each basic block that has none. The route is the cheapest path
through the SASS that meets the warp's anchors in order, where each anchor missed costs a penalty.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from tilegen.sim.decode import Instruction
from tilegen.sim.timing.events import Event
from tilegen.sim.timing.flow import Block, Flow
from tilegen.sim.timing.sass import Sass

#: ptxas seldom moves these out of their block, or drops them. The first are the surest.
_SURE = (
    *("WARPGROUP", "STG", "STS", "STTM", "RED", "ATOM", "LDGSTS", "LDTM", "DEPBAR", "HMMA", "IMMA"),
    *("QMMA", "LDSM", "LDS", "SHFL", "LDG", "MUFU"),
)
#: Of a guarded access that ptxas puts behind a branch: its kinds, and the most instructions.
_ACCESSES, _LONGEST_GUARDED = ("RED", "ATOM", "STG", "LDG"), 32
#: These bear the line of some instruction near them.
_ADRIFT = ("BSSY", "BSYNC", "NOP", "WARPSYNC", "EXIT", "YIELD", "ENDCOLLECTIVE")
#: How many anchors the search looks at, and how many of them it then settles.
_AHEAD, _SETTLED = 32, 16
#: A path that is so many anchors behind the furthest is given up.
_BEHIND = 8
#: The kinds of anchor: any instruction, one of `_SURE`, and an event.
_ANY, _SURER, _EVENT = range(3)
#: Penalties for each kind: to pass one that the warp did not run, to miss one that it did, and to
#: reach one by a jump that the SASS lacks, as a diverged warp does.
_PASS, _MISS, _JUMP = (0.3, 1.0, 5.0), (2.0, 2.0, 12.0), (1.4, 1.4, 8.0)
_PER_INSTRUCTION = 1e-4
#: Each anchor met counts in a path's favour, so that the search looks back only a little way.
_PROGRESS = 0.25


class Leg(NamedTuple):
    """The instructions from `start` up to `stop`. If it `meets` an anchor, that is the last one.

    A leg with no instructions meets an anchor that the SASS has no place for.
    """

    start: int
    stop: int
    meets: bool
    jumps: bool = False


class Router:
    def __init__(
        self, flow: Flow, events: Mapping[Instruction, Event], sass: Sass, runs: Mapping[Any, float]
    ) -> None:
        self.sass, code = sass, sass.code
        self.leaders = {0, *(to for n, ways in sass.successors.items() for to in (*ways, n + 1))}
        self._at_line: dict[int, list[int]] = defaultdict(list)
        self._block_start: list[int] = []
        reachable = _reachable(sass)
        for n, instruction in enumerate(code):
            if n in reachable:
                self._at_line[instruction.line].append(n)
            self._block_start.append(n if n in self.leaders else self._block_start[-1])
        self._depth = np.zeros(len(code), int)
        for n, ways in sass.successors.items():
            if code[n].name == "BRA" and len(ways) > 1:
                self._depth[min(ways) : n + 1] += 1
        #: An anchor is a number. These give its instructions, and its kind.
        self._places: list[tuple[int, ...]] = []
        self._kinds: list[int] = []
        self._anchor_at: dict[int, int] = {}
        self.of_event = {site: self._event_anchor(event) for site, event in events.items()}
        # One anchor for each block of the SASS is enough. Of the PTX blocks that ptxas has merged
        # into one, that which runs most often stands for it.
        self._anchored = {
            self._block_start[place]
            for site, anchor in self.of_event.items()
            if site.guard is None
            for place in self._places[anchor]
        }
        self.of_block = {
            block: self._anchors(block)
            for block in sorted(
                flow.blocks, key=lambda block: (-runs.get(block, 0), -len(block.sites))
            )
        }
        self._guarding = self._branches_for_guards(flow)
        self._stop = [len(code)] * (len(code) + 1)
        for n in reversed(range(len(code))):
            ends = n in self._anchor_at or n in sass.successors or n + 1 in self.leaders
            self._stop[n] = n + 1 if ends else self._stop[n + 1]
        #: Where the routes found so far jump back to.
        self.loop_heads: set[int] = set()
        self._found: dict[tuple[int, tuple[int, ...]], tuple[list[Leg], int]] = {}

    def _branches_for_guards(self, flow: Flow) -> set[int]:
        """The branches that ptxas has made of the guards of accesses, as it does for a `red`.

        A guarded access counts as made, so no route takes one of these.
        """
        code, guarded = self.sass.code, {s.line for s in flow.program.code if s.guard is not None}
        found = set()
        for n, ways in self.sass.successors.items():
            skipped = range(n + 1, max(ways)) if len(ways) == 2 and min(ways) > n else ()
            if len(skipped) <= _LONGEST_GUARDED and self.sass.successors.keys().isdisjoint(skipped):
                accesses = [code[at] for at in skipped if code[at].name.startswith(_ACCESSES)]
                if accesses and all(x.line in guarded and not x.predicated for x in accesses):
                    found.add(n)
        return found

    def _add(self, places: Sequence[int], kind: int) -> int:
        if places and places[0] in self._anchor_at:
            return self._anchor_at[places[0]]
        self._places.append(tuple(places))
        self._kinds.append(kind)
        self._anchor_at.update(dict.fromkeys(places, len(self._places) - 1))
        return len(self._places) - 1

    def _event_anchor(self, event: Event) -> int:
        code = self.sass.code
        places = [
            n for n in self._at_line[event.site.line] if code[n].opcode.startswith(event.opcodes)
        ]
        return self._add(places, _EVENT)

    def _anchors(self, block: Block) -> list[int]:
        """One instruction that ptxas has most likely left in the block, if there is any."""
        if any(site in self.of_event and site.guard is None for site in block.sites):
            return []
        code, candidates = self.sass.code, []
        for line in {site.line for site in block.sites}:
            for n in self._at_line[line]:
                name = code[n].name
                only_jumps = name == "BRA" and len(self.sass.successors[n]) == 1
                if name not in _ADRIFT and "GMMA" not in name and not only_jumps:
                    hoisted = max(len(block.loops) - int(self._depth[n]), 0)
                    candidates.append((hoisted, _sureness(name), -n))
        if not candidates:
            return []
        _, sureness, chosen = min(candidates)
        _, opcode, *_, line = code[-chosen][:5]
        same = [n for n in self._at_line[line] if code[n].opcode == opcode]
        if sureness == len(_SURE):  # One line may make several of these.
            same = list({self._block_start[n]: n for n in same}.values())
        blocks = {self._block_start[n] for n in same}
        if blocks <= self._anchored or not self._anchor_at.keys().isdisjoint(same):
            return []
        self._anchored |= blocks
        return [self._add(same, _ANY if sureness == len(_SURE) else _SURER)]

    def first_place(self, anchor: int) -> int:
        return min(self._places[anchor], default=0)

    def route(self, anchors: list[int]) -> Iterator[tuple[list[Leg], int, int]]:
        """The route in parts, each with its range of the anchors. Equal parts are one object."""
        at, done = 0, 0
        while True:
            key = at, tuple(anchors[done : done + _AHEAD])
            if key not in self._found:
                self._found[key] = self._search(*key)
            legs, at = self._found[key]
            if len(key[1]) < _AHEAD:
                yield legs, done, len(anchors)
                return
            yield legs, done, done + _SETTLED
            done += _SETTLED

    def _search(self, start: int, anchors: tuple[int, ...]) -> tuple[list[Leg], int]:
        """Dijkstra's search over (instruction, anchors met). The last part must reach the end."""
        last, end, serial = len(anchors) < _AHEAD, len(self.sass.code), count()
        queue: list[tuple[float, int, int, int, int, tuple]] = [(0.0, 0, 0, start, 0, ())]  # type: ignore[type-arg]
        seen, furthest = set(), 0
        while True:
            cost, _, _, at, met, path = heapq.heappop(queue)
            if (at, met) in seen or met < furthest - _BEHIND:
                continue
            seen.add((at, met))
            furthest = max(furthest, met)
            if met == len(anchors) and (at == end or not last):
                break
            for penalty, leg, to in self._moves(at, anchors[met] if met < len(anchors) else None):
                now = met + leg.meets
                heapq.heappush(
                    queue,
                    (
                        cost + penalty - _PROGRESS * leg.meets,
                        -now,
                        next(serial),
                        to,
                        now,
                        (path, leg, to),
                    ),
                )
        steps = []
        while path:
            path, leg, to = path
            steps.append((leg, to))
        legs, met, at = [], 0, start
        for leg, at in reversed(steps):
            legs.append(leg)
            if at < leg.stop and (leg.jumps or leg.start == leg.stop):
                self.loop_heads.add(at)
            met += leg.meets
            if met == _SETTLED and not last:
                break
        return legs, at

    def _moves(self, at: int, wanted: int | None) -> Iterator[tuple[float, Leg, int]]:
        code, stop = self.sass.code, self._stop[at]
        if wanted is not None:
            yield _MISS[self._kinds[wanted]] * bool(self._places[wanted]), Leg(at, at, True), at
        if at in self.leaders or at == len(code):
            for place in () if wanted is None else self._places[wanted]:
                yield (
                    _JUMP[self._kinds[wanted or 0]],
                    Leg(at, at, False),
                    self._block_start[place],
                )
        if at == len(code):
            return
        if wanted is None:
            yield 1e3, Leg(at, at, False), len(code)
        anchor, cost = self._anchor_at.get(stop - 1), (stop - at) * _PER_INSTRUCTION
        passing = 0.0 if anchor is None else _PASS[self._kinds[anchor]]
        passing *= 0.01 if code[stop - 1].predicated and stop - 1 not in self.sass.successors else 1
        ways = self.sass.successors.get(stop - 1, [stop])
        for to in [stop] if stop - 1 in self._guarding else ways:
            yield cost + passing, Leg(at, stop, False, to != stop), to
            if anchor is not None and anchor == wanted:
                yield cost, Leg(at, stop, True, to != stop), to


def _reachable(sass: Sass) -> set[int]:
    """All but the copies of code that ptxas keeps for diverged warps."""
    found, todo = {len(sass.code)}, [0]
    while todo:
        if (n := todo.pop()) not in found:
            found.add(n)
            todo += sass.successors.get(n, [n + 1])
    return found


def _sureness(name: str) -> int:
    return next((n for n, prefix in enumerate(_SURE) if name.startswith(prefix)), len(_SURE))
