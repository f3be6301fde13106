"""Reads a play's log: the warps' roles, the table by source line, the timeline and the limit."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

import numpy as np

from tilegen.errors import Span
from tilegen.sim.lanes import Array
from tilegen.sim.timing.costs import MUFU, SHARED, TENSOR, TMA, TMEM, Operation, pipe_of
from tilegen.sim.timing.estimate import Interval, Row
from tilegen.sim.timing.player import Play
from tilegen.sim.timing.programs import Pricer, Program
from tilegen.sim.timing.units import TENSOR_CORES

LANES = {
    TENSOR: "tensor cores",
    MUFU: "MUFU",
    SHARED: "shared memory",
    TMEM: "tensor memory",
    TMA: "TMA",
}
_TRIPS_DRAWN = 3
_MOST_BARS, _MOST_LANES = 4000, 4
#: Warps that spend so much of their time on the same instructions have one role.
_SAME_ROLE = 0.6


class Role(NamedTuple):
    name: str
    #: The one that stands for all in the table, by its place in the cluster.
    warp: int
    multiplies: bool
    #: The timeline's lanes, by the warp that stands for each. Warpgroups may take turns.
    lanes: Mapping[int, str]


def find_roles(pricer: Pricer, programs: list[Program]) -> list[Role]:
    """Those of the cluster's first block. The one that matters most comes first."""
    operations, demands = pricer.operations, pricer.demands()
    starts, cycles = np.array([[o.start, o.cycles + 1] for o in operations]).T
    groups: list[tuple[Array, Array, list[int]]] = []
    for warp, program in enumerate(programs[: pricer.tracer.grid.warps_per_block]):
        counts = np.bincount(program.array, minlength=len(operations))
        profile = np.bincount(starts.astype(int), counts * cycles)
        for other, _, warps in groups:
            if np.minimum(profile, other).sum() >= _SAME_ROLE * max(profile.sum(), other.sum()):
                warps.append(warp)
                break
        else:
            groups.append((profile, counts, [warp]))
    groups.sort(key=lambda group: (-(group[1] @ demands[:, TENSOR]), -group[0].sum()))
    roles: list[Role] = []
    for _, counts, warps in groups:
        multiplies = bool(counts @ demands[:, TENSOR])
        actions = {operation.action for operation, n in zip(operations, counts, strict=True) if n}
        task = "multiply" if multiplies else _task(actions)
        if task or not roles:
            warpgroups = [list(group) for _, group in groupby(warps, lambda warp: warp // 4)]
            lanes = {
                group[0]: _name(group, task or "compute") for group in warpgroups[:_MOST_LANES]
            }
            roles.append(Role(_name(warps, task or "compute"), warps[0], multiplies, lanes))
    return roles


def _task(actions: set[str]) -> str:
    """Empty for warps that only wait, as the spare ones of a loading warpgroup do."""
    loads = bool(actions & {"tma load", "copy", "load"})
    stores = bool(actions & {"tma store", "store"})
    if (loads and stores) or "tensor memory" in actions:
        return "compute"
    return "load" if loads else "store" if stores else ""


def _name(warps: list[int], task: str) -> str:
    return f"warp{'s' * (len(warps) > 1)} {_ranges(warps)} ({task})"


def _ranges(numbers: list[int]) -> str:
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)


class Reader:
    def __init__(self, pricer: Pricer, play: Play, roles: list[Role]) -> None:
        self.play, self.roles, self.code = play, roles, pricer.sass.code
        self.weights = np.ones(len(play.log))
        for first, stop, factor in play.repeats:
            self.weights[first:stop] *= factor
        grid = pricer.tracer.grid
        sites = {site.line: site for site in grid.program.code}
        by_position = {site.position: site for site in grid.program.code}
        spans = {position: grid.span(site) for position, site in by_position.items()}
        self.spans: list[Span | None] = []
        fence = None
        for instruction in self.code:
            span = spans[sites[instruction.line].position] if instruction.line in sites else None
            # ptxas gives a wgmma the line of any of its operands, and its fence the right one.
            fence = span if instruction.opcode == "WARPGROUP.ARRIVE" else fence
            self.spans.append(
                fence if instruction.name.endswith("GMMA") else span if span and span.line else None
            )
        self.spans.append(None)

    def _waits_at(self, operation: Operation) -> int:
        """The instruction to blame for an operation's waits."""
        if operation.action:
            return max(operation.stop - 1, operation.start)
        here = range(operation.start, operation.stop)
        return next((n for n in here if self.code[n].waits), operation.start)

    def rows(self) -> Iterator[Row]:
        totals: dict[int, dict[tuple[Operation, str], float]] = defaultdict(
            lambda: defaultdict(float)
        )
        runs: dict[int, dict[Operation, float]] = defaultdict(lambda: defaultdict(float))
        slept = dict(self.play.slept)
        for entry, weight in zip(self.play.log, self.weights.tolist(), strict=True):
            cycles = float(entry.stop - entry.start) * weight
            if entry.waiting and entry.operation.signal:
                cycles += slept.pop((entry.warp, entry.operation.start), 0) * weight
            totals[entry.warp][entry.operation, entry.waiting] += cycles
            runs[entry.warp][entry.operation] += weight * (not entry.waiting)
        for role in sorted(self.roles, key=lambda role: role.warp):
            yield from self._rows_of(role, totals[role.warp], runs[role.warp])

    def _rows_of(
        self,
        role: Role,
        totals: Mapping[tuple[Operation, str], float],
        runs: Mapping[Operation, float],
    ) -> Iterator[Row]:
        whole = sum(totals.values())
        shares: dict[Span | None, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        opcodes: dict[Span | None, Counter[str]] = defaultdict(Counter)
        for (operation, waiting), cycles in totals.items():
            if waiting:
                shares[self.spans[self._waits_at(operation)]][waiting] += cycles / whole
                continue
            stalls = {n: max(self.code[n].stall, 1) for n in range(operation.start, operation.stop)}
            for n, stall in stalls.items():
                share = cycles / whole / sum(stalls.values())
                # The stall after an mma.sync is its time in the tensor core.
                own = 1 if pipe_of(self.code[n]) == TENSOR else stall
                shares[self.spans[n]][""] += share * own
                if stall > own:
                    shares[self.spans[n]][TENSOR_CORES] += share * (stall - own)
                # What a line is for counts for more than the arithmetic of its addresses.
                weight = 100 if n == operation.stop - 1 and operation.action else 1
                opcodes[self.spans[n]][self.code[n].name] += round(runs[operation]) * weight
        for span in sorted(
            shares, key=lambda span: (span is None, str(span and span.file), span and span.line)
        ):
            running = shares[span].pop("", 0.0)
            names = tuple(name for name, _ in opcodes[span].most_common(4))
            waits = dict(sorted(shares[span].items(), key=lambda item: -item[1]))
            yield Row(role.name, span, names, running, waits)

    def _window(self) -> tuple[float, float]:
        """A few steady trips of the main role's loop, or else the first block's whole time."""
        visits: dict[int, list[tuple[float, float]]] = defaultdict(list)
        main = self.roles[0]
        for entry, weight in zip(self.play.log, self.weights.tolist(), strict=True):
            if entry.warp == main.warp and entry.operation.starts_loop and not entry.waiting:
                visits[entry.operation.start].append((entry.start, weight))
        loops = [trips for trips in visits.values() if len(trips) > 1]
        if not loops:
            return 0, self.play.ends[0]

        def covered(trips: list[tuple[float, float]]) -> float:
            """The time in a loop. Gaps between two runs of it do not count."""
            usual = np.median(np.diff([start for start, _ in trips]))
            return float(usual * sum(weight for _, weight in trips))

        # The innermost loop that still has much of the time.
        most = max(map(covered, loops))
        trips = max(
            (t for t in loops if covered(t) >= most / 3), key=lambda t: sum(w for _, w in t)
        )
        count = min(_TRIPS_DRAWN, len(trips) - 1)
        spans = [
            (a[0], b[0], min(w for _, w in trips[n : n + count]))
            for n, (a, b) in enumerate(zip(trips, trips[count:], strict=False))
        ]
        usual = float(np.median([stop - start for start, stop, _ in spans]))
        start, stop, _ = max(spans, key=lambda s: (s[2], -abs(s[1] - s[0] - usual), s[0]))
        return start, stop

    def _uses_at(self, operation: Operation, unit: int) -> int:
        here = range(operation.start, operation.stop)
        return next((n for n in here if pipe_of(self.code[n]) == unit), self._waits_at(operation))

    def timeline(self) -> Iterator[Interval]:
        begin, end = self._window()
        names = dict(sorted(lane for role in self.roles for lane in role.lanes.items()))
        lanes: dict[str, list[Interval]] = {name: [] for name in (*names.values(), *LANES.values())}
        bars = [
            (names[warp], start, stop, self._waits_at(operation), waiting)
            for warp, operation, start, stop, waiting in self.play.log
            if stop > begin and start < end
        ]
        bars += [
            (LANES[unit], start, stop, self._uses_at(operation, unit), "")
            for unit, start, stop, operation in self.play.uses
            if stop > begin and start < end
        ]
        for lane, start, stop, instruction, waiting in sorted(bars, key=lambda bar: bar[1]):
            drawn = lanes[lane]
            start = max(start - begin, drawn[-1].stop if drawn else 0.0)
            bar = Interval(
                lane, float(start), float(min(stop, end) - begin), self.spans[instruction], waiting
            )
            if drawn and drawn[-1].stop == start and drawn[-1][3:] == bar[3:]:
                drawn[-1] = drawn[-1]._replace(stop=max(bar.stop, bar.start))
            elif bar.stop > start and len(drawn) < _MOST_BARS:
                drawn.append(bar)
        for drawn in lanes.values():
            yield from drawn


def largest_loss(rows: tuple[Row, ...], role: Role) -> str:
    """Where a role loses most time: a wait for anything but the tensor cores, or its own work."""
    mine = [row for row in rows if row.role == role.name]
    causes: dict[str, float] = defaultdict(float)
    for row in mine:
        causes[""] += row.running
        for cause, share in row.waiting.items():
            causes[cause] += share
    useful = causes.pop(TENSOR_CORES, 0)
    cause = max(causes, key=causes.__getitem__)
    worst = max(mine, key=lambda row: row.waiting.get(cause, 0) if cause else row.running)
    doing = f"waiting for {cause}" if cause else "issuing instructions"
    place = f", the largest part at {worst.span}" if worst.span else ""
    beside = f", and {useful:.0%} waiting for their own MMAs" if useful > causes[cause] else ""
    verb = "spend" if role.name.startswith("warps") else "spends"
    return f"{role.name} {verb} {causes[cause]:.0%} of the time {doing}{place}{beside}"
