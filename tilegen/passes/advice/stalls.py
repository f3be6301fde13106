"""Finds what a loop's MMAs wait for, where the textbook loop would hide it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from math import prod

from tilegen.emitters.copy.protocol import TmaPlan
from tilegen.errors import Span
from tilegen.hardware.atoms import K_BITS, MAX_N, WGMMA_M
from tilegen.hardware.machine import SCHEDULERS
from tilegen.hardware.targets import MAX_THREAD_REGISTERS, REGISTERS_PER_SM, WARPGROUP_THREADS
from tilegen.ir.effects import reads, writes
from tilegen.ir.nodes import Buffer, For
from tilegen.layout.core import WARP
from tilegen.passes.advice.profile import NOTICEABLE, Loop, Profile, Work
from tilegen.passes.advice.requests import Request
from tilegen.passes.advice.survey import profile_of
from tilegen.passes.advice.trip import busy_cycles, is_block_barrier, shared_cycles, steady_trip
from tilegen.passes.advice.wording import Finding, counted, lines, listed, rounded, with_findings
from tilegen.passes.analysis.arithmetic import peak_cycles
from tilegen.passes.analysis.occupancy import SPARE_REGISTERS, fragment_registers
from tilegen.passes.analysis.statements import FEWEST_TRIPS, is_step, is_wgmma, ring_loads
from tilegen.passes.nodes import BulkCopy, Mma, MmaWait, Ring, RingStep, TileLoop, Turn
from tilegen.passes.plans import Holdup
from tilegen.passes.program import TileProgram
from tilegen.schedule import ASSIST

#: The share of a trip's MMA time for which the tensor cores may stand idle without a note.
_TOLERATED = 0.15
#: The same for a ring's depth. Its bound leaves out the instructions between the waits.
_SHALLOW = 0.1
#: The same where only the scheduler's bounds show the gap. They let no pipes work side by side.
_ROUGH = 0.4
#: Other warps' MMAs cover this much element-wise work, as they do the promotion of an FP8 sum.
_COVERED = 1 / 3

_THROUGH_REGISTERS = (
    "take it through their registers, since cp.async can only copy 4 aligned bytes or more, "
    "unchanged. Align the rows, and convert only after the copy"
)


def report_stalls(program: TileProgram) -> TileProgram:
    """Note each load, wait and piece of work that leaves a loop's tensor cores idle.

    Needs the final schedule, with its waits and barriers, and earlier passes' `obstacles` and
    `holdups`.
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
    issued = {loop.stmt.span for loop in profile.loops if _is_issuers(loop)}
    if profile.rounds < 2 or not issued:
        return
    held: dict[Ring, float] = {}
    busy = 0.0
    for work in profile.works:
        if work.loop and (work.loop.is_added or work.loop.stmt.span in issued):
            held.clear()  # A tile that is held across the main loop is no epilogue's.
            continue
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


def _is_issuers(loop: Loop) -> bool:
    return loop.is_added and any(isinstance(item.stmt, Mma) for item in loop.body)


def _serving(loop: Loop, holdup: Holdup, profile: Profile) -> Loop | None:
    """The same loop in the role that an issuer waits for; if it is in pieces, the longest."""

    def is_its(other: Loop) -> bool:
        works = (item for item in other.trip if isinstance(item, Work))
        is_loader = other.is_added and bool(ring_loads((other.stmt,)))
        is_role = other.is_added == (holdup.role == ASSIST) and not is_loader
        return is_role and any(work.threads.count > 1 for work in works)

    same = (other for other in profile.loops if other.stmt.span == loop.stmt.span)
    return max(filter(is_its, same), key=lambda other: other.count, default=None)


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
        self._holdup = holdup = program.holdups.get(loop.stmt.span) if self._mmas else None
        serving = _serving(loop, holdup, profile) if holdup and _is_issuers(loop) else None
        #: Of the warps that multiply, or of those that their issuer waits for.
        self._trip = steady_trip(serving or loop, profile)
        #: The loads that fill each ring which a trip waits for.
        self._rings = {
            work.stmt.ring: list(fillers[work.stmt.ring].values())
            for work in self._works
            if is_step(work.stmt, "wait") and work.stmt.ring in fillers and work.loop is loop
        }

    def findings(self) -> Iterator[Finding]:
        if self._profile.rounds * self._loop.count < FEWEST_TRIPS:
            return
        yield from self._small_tile()
        trip, late = self._trip, list(self._late_loads())
        yield from late
        # The barriers and the addresses of a load that is not ahead would go with it.
        rest = sum(trip.exposed.values()) + sum(trip.latencies.values())
        if not late or (sum(trip.tile_loads.values()) < rest and not self._takes_turns):
            yield from self._serial_work()
        yield from self._half_empty()

    @cached_property
    def _held_up(self) -> float:
        """The scheduler's idle cycles, less the work that has gone since, as masks have."""
        if not (holdup := self._holdup):
            return 0
        idle = holdup.idle - max(holdup.busy - self._trip.busy, 0) / holdup.slices
        return max(idle, self._trip.busy - self._mma_cycles, 0)

    def _lost(self, idle: float, *, overlaps: bool = True) -> float:
        """What the launch loses by `idle` cycles in each trip; 0 if that is a trifle.

        It is one where DRAM could not deliver the tiles any faster.
        """
        profile = self._profile
        trips = profile.rounds * self._loop.count
        working = self._mma_cycles + self._exposed
        period = max(working, (self._mma_cycles + idle) / (profile.together if overlaps else 1))
        is_felt = trips * period > (1 + _TOLERATED) * profile.dram_bound * self._share_of_kernel
        is_felt = is_felt and idle >= _TOLERATED * self._mma_cycles
        return trips * idle if is_felt and profile.matters(trips * idle, _TOLERATED / 2) else 0

    @property
    def _exposed(self) -> float:
        """The cycles of a trip's work that no MMA of the same block covers."""
        return self._held_up if self._loop.is_added else sum(self._trip.exposed.values())

    @property
    def _takes_turns(self) -> bool:
        return any(isinstance(work.stmt, Turn) for work in self._works)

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

    def _late_loads(self) -> Iterator[Finding]:
        late = {w: idle for w, idle in self._trip.tile_loads.items() if not self._is_prologue(w)}
        causes = {work: self._why_not_ahead(work) for work in late}
        for ring, loads in self._rings.items():
            if (idle := self._ring_wait(ring, loads)) > 0 and not self._is_prologue(loads[0]):
                late = dict.fromkeys(loads, idle / len(loads)) | late
                causes = dict.fromkeys(loads, self._why_too_shallow(ring)) | causes
            held = [work for work in loads if ring.is_copied and _is_held(work)]
            if held and (idle := self._holding(held) - self._period_when_fed) > 0:
                late |= dict.fromkeys(loads, 0) | dict.fromkeys(held, idle / len(held))
                causes |= dict.fromkeys(held, f"the load role's warps {_THROUGH_REGISTERS}")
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
        """How long a trip waits for a ring's tiles; 0 if a deeper ring would not shorten that.

        A slot is loaded and then read, so `depth` trips take at least as long as those two.
        """
        filling = self._latency(ring, loads) + self._transfer(loads)
        readers = [position for tile in ring.tiles for position in self._readers[tile]]
        held = self._elapsed[-1]
        if ring.empty and readers:
            held = self._elapsed[max(readers) + 1] - self._elapsed[min(readers)]
            if self._takes_turns:  # The first warpgroup starts on it, and the last one ends.
                held += (self._elapsed[-1] - held) * (1 - 1 / self._streams()[0])
        if ring.depth == 1:
            return filling + held - self._elapsed[-1] - self._exposed * self._loop.is_added
        needed = (filling + held) / ring.depth
        waits = [item.stmt.pending for item in self._loop.trip if isinstance(item.stmt, MmaWait)]
        if not ring.empty:
            # A slot is refilled only after the barrier that shows the next one to be full.
            needed = (filling + self._machine.barrier_latency) / (ring.depth - 1)
        elif waits and all(waits):
            # MMAs stay in flight, so a slot is released only once the next one's are issued.
            needed = max(needed, (filling + self._issuing) / (ring.depth - 1))
        every = [work for loads in self._rings.values() for work in loads]
        deepest = max(self._period_when_fed, self._together * self._transfer(every))
        return needed - self._period_when_fed if needed > (1 + _SHALLOW) * deepest else 0

    def _holding(self, loads: list[Work]) -> float:
        """What the load role takes for tiles that it must wait for, one after another."""
        waits = (max(map(self._profile.tile_latency, _waited(work))) for work in loads)
        return sum(waits) + max(self._transfer(loads), *(work.pipe_cycles for work in loads))

    def _latency(self, ring: Ring, loads: list[Work]) -> float:
        """From the end of a slot's last use to its next one, were its bytes to take no time."""
        machine = self._machine
        cycles = max(self._profile.tile_latency(load) for work in loads for load in work.loads)
        if ring.empty:  # Each side must also hear that the other is done.
            cycles += machine.async_mma_latency + 2 * machine.mbarrier_latency
        cycles += sum(boxes for boxes, _ in _tma_boxes(loads)) * machine.tma_issue_cycles
        across = {"block": 0, "multicast": machine.cluster_latency, "pair": machine.pair_latency}
        return cycles + across[ring.scope]

    def _transfer(self, loads: list[Work]) -> float:
        """What these loads take of TMA, of the port, or of a multiprocessor's share of L2."""
        machine = self._machine
        asked = sum(load.useful_bytes * load.count for work in loads for load in work.loads)
        busy = min(self._profile.tiles, machine.multiprocessors)
        of_l2 = machine.cycles(asked * busy / machine.l2_bytes_per_ns)
        of_tma = sum(boxes * rows for boxes, rows in _tma_boxes(loads))
        return max(of_l2, of_tma, _arriving_bytes(loads) / machine.port_bytes)

    @cached_property
    def _period_when_fed(self) -> float:
        """Of a trip, were no tile late. The resident blocks take turns."""
        working = self._trip.busy
        # The warps that multiply pass their own cp.async through the shared memory's port.
        own = [work for ring, loads in self._rings.items() if not ring.full for work in loads]
        copying = _arriving_bytes(own) / self._machine.shared_bytes_per_cycle
        alone = self._elapsed[-1] + sum(self._trip.latencies.values()) + copying
        if self._loop.is_added:
            alone = self._mma_cycles + self._held_up
        return max(alone, self._together * max(self._mma_cycles, working))

    @cached_property
    def _together(self) -> int:
        """The blocks that share a multiprocessor, if all of the loop's fragments take registers."""
        each = fragment_registers(self._program, self._loop.stmt) + SPARE_REGISTERS
        fit = REGISTERS_PER_SM // (min(each, MAX_THREAD_REGISTERS) * self._program.block.count)
        return max(min(self._profile.together, fit), 1)

    @cached_property
    def _issuing(self) -> float:
        """How long a trip's wgmmas hold their warps up, since only so many fit the queue."""
        machine = self._machine
        plans = [work.stmt.plan for work in self._mmas if is_wgmma(work.stmt)]
        widths = (prod(d.extent for d in p.c.layout.dims[1] if d.axis != WARP) for p in plans)
        one = WGMMA_M * min(max(widths, default=MAX_N), MAX_N) * K_BITS / 16 / machine.tensor_fmas
        return max(self._mma_cycles - machine.async_mma_queue * one, 0)

    def _why_too_shallow(self, ring: Ring) -> str:
        why = f"{counted(ring.depth, 'stage')} cannot cover the latency"
        deeper = sum((r.depth + 1) * _arriving_bytes(loads) for r, loads in self._rings.items())
        if deeper > self._program.target.shared_bytes:
            return f"{why}, and no more fit. Take shorter steps, in more stages"
        return f"{why}. Raise num_stages"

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
        # Of warpgroups that take turns, one's MMAs cover most of another's work.
        share = min(self._held_up / max(self._exposed, 1), 1) if self._takes_turns else 1
        for item in self._loop.trip:
            cycles = item.tensor_cycles * item.count / self._loop.count
            if isinstance(item, Work):
                cycles += self._trip.exposed.get(item, 0) * share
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
        return f"the warps that multiply {_THROUGH_REGISTERS}"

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
                    text = f"{mma.plan.c.layout.shape[0]} rows fill only a part of the tensor cores"
                    side = "rows" if mma.dims[2][0] < mma.dims[2][1] else "columns"
                    yield Finding(mma.span, "rows", lost, f"{text}. Use a tile of 128 {side}")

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
        working, waiting = self._uncovered(groups, streams)
        share = _idle_share(sum(waiting.values()) * groups / self._mma_cycles, streams)
        idle = sum(working.values()) + sum(waiting.values())
        lost = self._lost(sum(working.values()) + self._mma_cycles * share / (1 - share))
        # Only the scheduler sees across roles, or that work under one MMA delays the next.
        is_alone = streams == 1 and self._loop.completions != {"none"}
        only_turns_hide = self._takes_turns and not any(trip.hidden.values())
        if self._loop.is_added or ((is_alone or only_turns_hide) and not lost):
            working, waiting, idle = trip.hidden | trip.exposed, trip.latencies, self._held_up
            rough = 2 * _TOLERATED if only_turns_hide else _ROUGH
            least = max((1 + rough) * self._mma_cycles, (1 + NOTICEABLE) * self._shared_cycles)
            lost = self._lost(idle) if self._mma_cycles + idle > least else 0
        if not (lost and (costs := working or waiting)):
            return
        worst = max(costs, key=lambda work: costs[work])
        unless = ", unless other warps' MMAs fill the gap," * (streams > 1)
        who = "the issuer waits for other warps to" if self._loop.is_added else "the same warps"
        text = (
            f"the tensor cores stand idle{unless} for {self._figures(idle)}, while {who} "
            f"{self._doings(working, waiting, worst.stmt.span)}"
        )
        text = ". ".join(filter(None, [text, self._cause()]))
        yield Finding(worst.stmt.span, "serial", lost, text)

    @property
    def _shared_cycles(self) -> float:
        """What a trip of all the roles takes of shared memory's port."""
        machine, span = self._machine, self._loop.stmt.span
        loops = [loop for loop in self._profile.loops if loop.stmt.span == span]
        works = (item for loop in loops for item in loop.trip if isinstance(item, Work))
        trips = sum(loop.count for loop in loops if loop.tensor_cycles)
        return sum(shared_cycles(work, machine) * work.count for work in works) / trips

    def _uncovered(self, groups: int, streams: int) -> tuple[dict[Work, float], dict[Work, float]]:
        """The work and the waits between a trip's MMAs, but for what other warps surely cover."""
        trip = self._trip
        working, waiting = dict(trip.exposed), trip.latencies
        for work, cycles in trip.tile_loads.items():
            if self._is_prologue(work):
                working[work] = working.get(work, 0) + cycles
        total = sum(working.values())
        is_light = total <= _COVERED * self._mma_cycles
        if not self._mmas:
            # Around an inner loop, even the textbook GEMM leaves a short epilogue in the open.
            return {} if is_light or streams > 1 else working, {}
        is_covered = self._takes_turns and total <= (groups - 1) * self._mma_cycles
        if is_covered or total < sum(trip.hidden.values()) or (is_light and streams > 1):
            return {}, waiting
        return working, waiting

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

    def _cause(self) -> str:
        if isinstance(self._loop.stmt, TileLoop):
            remedy = "With a tile for 128 threads, another tile's MMAs would run meanwhile"
            return remedy * ("group" in self._loop.completions)
        if why := self._program.obstacles.get(("rotation", self._loop.stmt.span)):
            return f"The loop stays as it is written, since {why}"
        return self._holdup.cause if self._holdup else ""


def _arriving_bytes(loads: list[Work]) -> float:
    """A block that multicasts half of a tile receives the other half too."""
    return sum(
        load.useful_bytes * load.count * (1 + (getattr(work.stmt, "multicast", None) is not None))
        for work in loads
        for load in work.loads
    )


def _tma_boxes(loads: list[Work]) -> Iterator[tuple[int, int]]:
    """For each copy by TMA, its instructions and the rows of each. TMA moves a row in a cycle."""
    for work in loads:
        if isinstance(work.stmt, BulkCopy) and isinstance(work.stmt.plan, TmaPlan):
            yield len(work.stmt.plan.boxes), prod(work.stmt.plan.recipe.box[1:])


def _waited(work: Work) -> list[Request]:
    return [load for load in work.loads if not load.is_asynchronous]


def _is_held(work: Work) -> bool:
    """Whether it waits for the bulk of what it loads, and not just for a table."""
    return any(load.buffer.name == _tensor(work) for load in _waited(work))


def _tensor(work: Work) -> str:
    """The one that it loads the most of."""
    return max(work.loads, key=lambda load: load.useful_bytes * load.count).buffer.name
