"""Finds what a loop's MMAs wait for, where the textbook loop would hide it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from tilegen.errors import Span
from tilegen.hardware.machine import SCHEDULERS
from tilegen.hardware.targets import WARPGROUP_THREADS
from tilegen.ir.effects import reads, touched, writes
from tilegen.ir.nodes import Buffer, For
from tilegen.passes.advice.arithmetic import peak_cycles
from tilegen.passes.advice.profile import NOTICEABLE, Loop, Profile, Work
from tilegen.passes.advice.requests import Request
from tilegen.passes.advice.survey import profile_of
from tilegen.passes.advice.trip import busy_cycles, is_block_barrier, steady_trip
from tilegen.passes.advice.wording import Finding, counted, lines, listed, rounded, with_findings
from tilegen.passes.analysis.statements import is_step
from tilegen.passes.nodes import Mma, MmaWait, Ring, RingStep, TileLoop, Transfer
from tilegen.passes.program import TileProgram
from tilegen.passes.schedule.loop_rotation import FEWEST_TRIPS

#: The share of a trip's MMA time for which the tensor cores may stand idle without a note.
_TOLERATED = 0.15
#: Other warps' MMAs cover this much element-wise work, as they do the promotion of an FP8 sum.
_COVERED = 1 / 3


def report_stalls(program: TileProgram) -> TileProgram:
    """Note each load, wait and piece of work that leaves a loop's tensor cores idle.

    Needs the final schedule, with its waits and barriers, and the earlier passes' `obstacles`.
    Guarantees that no statement changes, and that each note names the line at fault and the cause.

        for k < n
          mma s = q @ k; mma_wait s    =>    slow path: the tensor cores stand idle while the same
          p[i, j] = exp2(s[i, j])            warps work on p ...
          mma o += p @ v; mma_wait o
    """
    profile = profile_of(program)
    fillers: dict[Ring, dict[object, Work]] = defaultdict(dict)
    for work in profile.works:
        if work.loads and (ring := getattr(work.stmt, "ring", None)):
            fillers[ring][work.stmt.span, *writes(work.stmt)] = work
    loops = (
        _Stalls(program, profile, loop, fillers) for loop in profile.loops if loop.tensor_cycles
    )
    findings = [finding for loop in loops for finding in loop.findings()]
    return with_findings(program, [*findings, *_single_accumulators(profile)])


def _single_accumulators(profile: Profile) -> Iterator[Finding]:
    """An issuer whose accumulator has one version waits until the epilogue has read it out."""
    if profile.rounds < 2 or not any(
        loop.is_added and loop.tensor_cycles for loop in profile.loops
    ):
        return
    held: dict[Ring, float] = {}
    busy = 0.0
    for work in profile.works:
        busy += busy_cycles(work, profile) * work.count
        step = work.stmt
        if not isinstance(step, RingStep) or step.ring.depth > 1:
            continue
        tile = step.ring.tiles[0]
        if step.step == "wait" and tile.scope == "tmem":
            held[step.ring] = busy
        elif step.step == "release" and step.ring in held:
            idle = busy - held.pop(step.ring)
            lost = idle * (profile.rounds - 1)
            if profile.together == 1 and profile.matters(lost, _TOLERATED):
                text = (
                    f"the MMAs wait for the epilogue to read {tile.name}, an estimated "
                    f"{rounded(idle)} cycles a tile, beside {rounded(profile.tensor_cycles)} of "
                    "MMAs: tensor memory holds only one version of it. Use a smaller tile"
                )
                yield Finding(step.span, "accumulator", lost, text)


def _idle_share(away: float, streams: int) -> float:
    """How often all of some independent streams of MMAs pause at once, by Erlang's loss formula.

    Each pauses `away` times as long as it multiplies.
    """
    share = 1.0
    for count in range(1, streams + 1):
        share = away * share / (count + away * share)
    return min(share, 1 - 1e-9)


class _Stalls:
    def __init__(
        self,
        program: TileProgram,
        profile: Profile,
        loop: Loop,
        fillers: dict[Ring, dict[object, Work]],
    ) -> None:
        self._program, self._profile, self._loop = program, profile, loop
        self._machine, self._mma_cycles = profile.machine, loop.tensor_cycles
        self._works = [item for item in loop.trip if isinstance(item, Work)]
        self._mmas = [work for work in self._works if work.tensor_cycles]
        self._trip = steady_trip(loop, profile)
        #: The loads that fill each ring which a trip waits for.
        self._rings = {
            work.stmt.ring: list(fillers[work.stmt.ring].values())
            for work in self._works
            if is_step(work.stmt, "wait") and work.stmt.ring in fillers and work.loop is loop
        }

    def findings(self) -> Iterator[Finding]:
        if self._profile.rounds * self._loop.count < FEWEST_TRIPS:
            return
        yield from (small := list(self._small_tile()))
        # More stages would not help a tile that is too small.
        yield from self._late_loads({} if small else self._rings)
        yield from self._serial_work()
        yield from self._half_empty()

    def _lost(self, idle: float, *, overlaps: bool = True) -> float:
        """What the launch loses by `idle` cycles in each trip; 0 if that is a trifle.

        It is one where DRAM could not deliver the tiles any faster.
        """
        profile = self._profile
        trips = profile.rounds * self._loop.count
        working = self._mma_cycles + sum(self._trip.exposed.values())
        period = max(working, (self._mma_cycles + idle) / (profile.together if overlaps else 1))
        is_felt = trips * period > (1 + _TOLERATED) * profile.dram_bound * self._share_of_kernel
        is_felt = is_felt and idle >= _TOLERATED * self._mma_cycles
        return trips * idle if is_felt and profile.matters(trips * idle, _TOLERATED / 2) else 0

    @property
    def _share_of_kernel(self) -> float:
        return self._loop.count * self._mma_cycles / self._profile.tensor_cycles

    def _figures(self, idle: float) -> str:
        unit = "tile" if isinstance(self._loop.stmt, TileLoop) else "trip"
        beside = f"beside {rounded(self._mma_cycles)} of MMAs"
        return f"an estimated {rounded(idle)} cycles a {unit}, {beside}"

    # Loads

    def _is_prologue(self, load: Work) -> bool:
        """Whether it belongs to the work around an inner loop, which no ring could run ahead."""
        to_registers = all(tile.scope != "shared" for tile in writes(load.stmt))
        return isinstance(self._loop.stmt, TileLoop) or (to_registers and not self._mmas)

    def _late_loads(self, rings: dict[Ring, list[Work]]) -> Iterator[Finding]:
        late = {w: idle for w, idle in self._trip.tile_loads.items() if not self._is_prologue(w)}
        causes = {work: self._why_not_ahead(work) for work in late}
        for ring, loads in rings.items():
            if (idle := self._ring_wait(ring, loads)) > 0 and not self._is_prologue(loads[0]):
                why = f"{counted(ring.depth, 'stage')} cannot cover the latency. Raise num_stages"
                late = dict.fromkeys(loads, idle / len(loads)) | late
                causes = dict.fromkeys(loads, why) | causes
        if not (lost := self._lost(total := sum(late.values()))):
            return
        by_cause: dict[str, list[Work]] = defaultdict(list)
        for work, why in causes.items():
            by_cause[why].append(work)
        for why, (first, *others) in by_cause.items():
            if (idle := sum(late[work] for work in (first, *others))) >= _TOLERATED * total:
                what = listed([_tensor(first), *(f"{_tensor(w)} ({w.stmt.span})" for w in others)])
                text = f"the MMAs wait for the load from {what}, {self._figures(idle)}: {why}"
                yield Finding(first.stmt.span, why, lost, text)

    def _ring_wait(self, ring: Ring, loads: list[Work]) -> float:
        """A slot is loaded and then read, so `depth` trips take at least as long as those two."""
        machine = self._machine
        filling = max(self._profile.latency(load) for work in loads for load in work.loads)
        filling += _arriving_bytes(loads) / machine.port_bytes
        if ring.empty:  # Each side must also hear that the other is done.
            filling += machine.async_mma_latency + 2 * machine.mbarrier_latency
        readers = [position for tile in ring.tiles for position in self._readers[tile]]
        period = held = self._elapsed[-1]
        if ring.empty and readers:
            held = self._elapsed[max(readers) + 1] - self._elapsed[min(readers)]
        if ring.depth > 1:
            busiest = max(self._mma_cycles, self._trip.hidden + sum(self._trip.exposed.values()))
            period = max(period, self._profile.together * busiest)
        needed = (filling + held) / ring.depth
        waits = [item.stmt.pending for item in self._loop.trip if isinstance(item.stmt, MmaWait)]
        if ring.empty and ring.depth > 1 and waits and min(waits):
            # MMAs stay in flight, so a slot is released only once the next one is full.
            needed = max(needed, filling / (ring.depth - 1))
        return needed - period

    @cached_property
    def _readers(self) -> dict[Buffer, list[int]]:
        """The positions in the trip at which each buffer is read."""
        found = defaultdict(list)
        for position, item in enumerate(self._loop.trip):
            for buffer in () if isinstance(item.stmt, RingStep | MmaWait) else reads(item.stmt):
                found[buffer].append(position)
        return found

    @cached_property
    def _elapsed(self) -> list[float]:
        """The cycles of a trip before each of its statements, were no tile late."""
        elapsed = [0.0]
        for item in self._loop.trip:
            cycles = item.tensor_cycles * item.count / self._loop.count
            if isinstance(item, Work):
                cycles += self._trip.exposed.get(item, 0)
            elapsed.append(elapsed[-1] + cycles)
        return elapsed

    def _why_not_ahead(self, work: Work) -> str:
        if why := self._program.obstacles.get(("pipelining", work.stmt.span)):
            return why
        if not any(tile.scope == "shared" for tile in writes(work.stmt)):
            return "it goes straight to registers. Copy it to a shared tile in a T.Pipelined loop"
        loop: Loop | None = self._loop
        while loop and not (isinstance(loop.stmt, For) and loop.stmt.stages > 1):
            loop = loop.parent
        if not loop or self._program.options.most_stages == 1:
            return "each trip loads its own tiles. Use T.Pipelined with two stages or more"
        return (
            "the warps that multiply take it through their registers, since cp.async can only copy "
            "4 aligned bytes or more, unchanged. Align the rows, and convert only after the copy"
        )

    def _small_tile(self) -> Iterator[Finding]:
        """However early they start, a trip's tiles may take longer to arrive than to multiply."""
        loads = [work for loads in self._rings.values() for work in loads]
        size = _arriving_bytes(loads)
        idle = size / self._machine.port_bytes - self._elapsed[-1]
        if not self._mmas or idle < 2 * NOTICEABLE * self._mma_cycles or self._profile.rounds < 2:
            return
        if lost := self._lost(idle, overlaps=False):
            yield Finding(
                self._mmas[0].stmt.span,
                "tile",
                lost,
                f"the MMAs wait for L2, {self._figures(idle)}: the tile is too small to pay for "
                f"the {size:,.0f} bytes that each trip loads. Use a larger tile",
            )

    def _half_empty(self) -> Iterator[Finding]:
        """A tcgen05 instruction takes as long for 64 rows as for 128."""
        for work in self._mmas:
            mma = work.stmt
            if isinstance(mma, Mma) and mma.plan.completion == "barrier" and not mma.plan.slow:
                idle = work.tensor_cycles - peak_cycles(mma, self._machine)
                if idle > work.tensor_cycles / 3 and (lost := self._lost(idle, overlaps=False)):
                    text = f"{mma.c.shape[0]} rows fill only a part of the tensor cores"
                    yield Finding(mma.span, "rows", lost, f"{text}. Use a tile of 128 rows")

    # Work and waits between the MMAs

    def _streams(self) -> tuple[int, int]:
        """Into how many parts a block's warps can drift, and how many share the tensor cores."""
        grid, completions = self._program.grid, self._loop.completions
        groups = 1
        if self._mmas and not any(is_block_barrier(work.stmt) for work in self._works):
            threads = self._mmas[0].threads
            if completions == {"group"}:
                groups = threads.count // WARPGROUP_THREADS
            elif completions == {"none"}:
                groups = threads.warps // SCHEDULERS
        takes_turns = bool(grid and grid.tile_ping_pong and isinstance(self._loop.stmt, TileLoop))
        groups = max(groups, 1)
        return groups, groups * self._profile.together * self._profile.teams * (1 + takes_turns)

    def _serial_work(self) -> Iterator[Finding]:
        trip, (groups, streams) = self._trip, self._streams()
        working, waiting = dict(trip.exposed), trip.latencies
        for work, cycles in trip.tile_loads.items():
            if self._is_prologue(work):
                working[work] = working.get(work, 0) + cycles
        is_light = sum(working.values()) <= _COVERED * self._mma_cycles
        if not self._mmas:
            # Around an inner loop, even the textbook GEMM leaves a short epilogue in the open.
            working, waiting = {} if is_light or streams > 1 else working, {}
        elif sum(working.values()) < trip.hidden or (is_light and streams > 1):
            working = {}
        share = _idle_share(sum(waiting.values()) * groups / self._mma_cycles, streams)
        if not (lost := self._lost(sum(working.values()) + self._mma_cycles * share / (1 - share))):
            return
        costs = working or waiting
        worst = max(costs, key=lambda work: costs[work])
        doings = self._doings(working, waiting, worst.stmt.span)
        idle = self._figures(sum(working.values()) + sum(waiting.values()))
        unless = ", unless other warps' MMAs fill the gap," * (streams > 1)
        text = f"the tensor cores stand idle{unless} for {idle}, while the warps that multiply"
        text = f"{text} {doings}"
        text = ". ".join(filter(None, [text, self._dependences(worst), self._obstacle()]))
        yield Finding(worst.stmt.span, "serial", lost, text)

    def _doings(
        self, working: dict[Work, float], waiting: dict[Work, float], here: Span | None
    ) -> str:
        most = max([*working.values(), *waiting.values()])
        heavy = sorted((w for w in working if working[w] >= most / 8), key=lambda w: -working[w])
        loads = [r.buffer.name for w in waiting if waiting[w] >= most / 8 for r in _waited(w)]
        barriers = [work.stmt.span for work in waiting if is_block_barrier(work.stmt)]
        drained = [mma.span for wait, mma in self._trip.drained.items() if wait in waiting]
        doings = []
        if heavy:
            doings.append(f"do the work of {lines((work.stmt.span for work in heavy), here)}")
        if drained:
            doings.append(
                f"wait in full for {counted(len(drained), 'MMA')} ({lines(drained, here)})"
            )
        if barriers:
            doings.append(f"meet at {counted(len(barriers), 'barrier')} ({lines(barriers, here)})")
        if loads:
            doings.append(f"wait for loads from {listed(loads)}")
        return "; ".join(doings)

    def _dependences(self, worst: Work) -> str:
        """What ties the work in a gap to the MMA before the gap, and to the one after it."""
        at, origin = self._works.index(worst), self._program.origin
        around = [*self._works[at + 1 :], *self._works[: at + 1]]
        places = [n for n, work in enumerate(around) if isinstance(work.stmt, Mma)]
        if not places:
            return ""
        before, after = around[places[-1]].stmt, around[places[0]].stmt
        assert isinstance(before, Mma)
        gap = [work.stmt for work in (*around[places[-1] + 1 :], *around[: places[0]])]
        gap = [s for s in gap if not isinstance(s, RingStep | MmaWait | Transfer)]

        def common(some: Iterable[Buffer], others: Iterable[Buffer]) -> str:
            return min((b.name for b in {*map(origin, some)} & {*map(origin, others)}), default="")

        ties = []
        for stmt in gap:
            overwritten = before.plan.completion != "none" and common(reads(before), writes(stmt))
            if name := common(writes(before), touched(stmt)):
                ties.append(f"{stmt.span} needs {name} from the MMA at {before.span}")
            elif overwritten:
                ties.append(f"{stmt.span} overwrites {overwritten}, which {before.span} reads")
            if ties:
                break
        for stmt in reversed(gap):
            # A ring is filled for a later trip, and an MMA's own staging is no news to its author.
            is_news = not getattr(stmt, "ring", None) and stmt.span != after.span
            if is_news and (name := common(writes(stmt), touched(after))):
                ties.append(f"the MMA at {after.span} needs {name} from {stmt.span}")
                break
        return f"The dependence is that {', and '.join(ties)}" if ties else ""

    def _obstacle(self) -> str:
        if "group" not in self._loop.completions:
            return ""
        if why := self._program.obstacles.get(("rotation", self._loop.stmt.span)):
            return f"The loop is not rotated, since {why}"
        if isinstance(self._loop.stmt, TileLoop):
            return "With a tile for 128 threads, another tile's MMAs would run meanwhile"
        return ""


def _arriving_bytes(loads: list[Work]) -> float:
    """A block that multicasts half of a tile receives the other half too."""
    return sum(
        load.useful_bytes * load.count * (1 + (getattr(work.stmt, "multicast", None) is not None))
        for work in loads
        for load in work.loads
    )


def _waited(work: Work) -> list[Request]:
    return [load for load in work.loads if not load.is_asynchronous]


def _tensor(work: Work) -> str:
    """The one that it loads the most of."""
    return max(work.loads, key=lambda load: load.useful_bytes * load.count).buffer.name
