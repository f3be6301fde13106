"""Finds each warp's way through the PTX, for many clusters at once.

Only the instructions that branches and events depend on are run, so nothing is multiplied and no
array is written. All lanes that are at one basic block run it together, whatever their cluster.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np

from tilegen.errors import KernelError
from tilegen.sim.decode import Instruction
from tilegen.sim.grid import Grid
from tilegen.sim.lanes import FULL, Array, lanes_of, storage
from tilegen.sim.memory import RANK_SHIFT, Region
from tilegen.sim.special_registers import SPECIAL_REGISTERS
from tilegen.sim.timing import spaces
from tilegen.sim.timing.events import Event, Signal, find_events
from tilegen.sim.timing.flow import Block, Flow, inputs
from tilegen.sim.timing.traffic import Meter
from tilegen.sim.timing.turns import WAITS, Turns
from tilegen.sim.timing.values import (
    Compute,
    Values,
    arithmetic,
    pack,
    selector,
    squeeze,
    unpack,
    zero,
)

#: A warp that runs more basic blocks than this is taken as endless.
MOST_STEPS = 1_000_000
#: How many of a block's runs have their addresses worked out.
_MEASURED_RUNS = 16


class Step(NamedTuple):
    """A basic block, the lanes that run it, and its events with their lanes and operands."""

    block: Block
    mask: Array
    events: list[tuple[Event, Array, list[Array]]]


class Visit(NamedTuple):
    """One warp's part in a step."""

    block: Block
    signals: tuple[Signal, ...]


class Mark(NamedTuple):
    """A cluster asks for more work, spins on a flag or sets one, at a place in the steps' order."""

    kind: Literal["draw", "poll", "signal"]
    position: int
    cluster: int
    #: Of the counter or the flag; 0 for cluster launch control.
    address: int


@dataclass
class Trace:
    #: The clusters' numbers in the grid.
    clusters: Array
    #: The distinct steps, and the order in which they are taken.
    steps: list[Step] = field(default_factory=list)
    order: list[int] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)

    def runs(self, warps: int) -> dict[Block | Instruction, Array]:
        """For each cluster: the warps that run each block, and the lanes that run each event."""
        counted: Counter[tuple[Block | Instruction, int]] = Counter()
        masks = {}
        for step, times in zip(self.steps, np.bincount(self.order).tolist(), strict=True):
            parts: list[Any] = [(step.block, step.mask), *((e.site, m) for e, m, _ in step.events)]
            for what, mask in parts:
                counted[what, id(mask)] += times
                masks[id(mask)] = mask
        totals: dict[Block | Instruction, Array] = {}
        for (what, key), times in counted.items():
            each = masks[key] != 0 if isinstance(what, Block) else np.bitwise_count(masks[key])
            total = totals.setdefault(what, np.zeros(len(self.clusters), np.int64))
            total += times * (warps // each.shape[1]) * each.sum(1, np.int64)
        return totals

    def visits(self, cluster: int, warp: int) -> tuple[list[Visit], Array]:
        """One warp's distinct visits, and the order in which it makes them."""

        def mine(value: Array) -> Any:
            return value[cluster % len(value), warp % value.shape[1]]

        def signals(step: Step) -> Iterator[Signal]:
            for event, mask, operands in step.events:
                if lanes := int(mine(mask)):
                    columns = [mine(value).tolist() for value in operands]
                    if all(len(column) == 1 for column in columns):
                        found = {tuple(column[0] for column in columns): lanes.bit_count()}
                    else:
                        rows = lanes_of(lanes).tolist()
                        found = Counter(tuple(c[lane % len(c)] for c in columns) for lane in rows)
                    yield Signal(event, tuple(found.items()))

        known: dict[Visit, int] = {}
        numbers = [
            known.setdefault(Visit(step.block, tuple(signals(step))), len(known))
            if mine(step.mask)
            else -1
            for step in self.steps
        ]
        order = np.take(numbers, self.order)
        return list(known), order[order >= 0]


class Tracer:
    """What a launch's traces have in common."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.flow = flow = Flow(grid.program)
        self.events = find_events(flow)
        last = [block.sites[-1] for block in flow.blocks if len(block.successors) > 1]
        last = [site for site in last if site not in flow.unknown]
        slots = [slot for site in last for slot in self._reads(site)]
        slots += [slot for site in self.events for slot in self._reads(site)]
        flags = _flags(flow)
        slots += [slot for site in flags for slot in inputs(site)]
        #: What branches and events need, and what addresses need beyond that.
        self.steering, written = self._needed(slots)
        #: Whether warps steer each other, and so must wait their turns.
        votes = (s for s in self.steering if s in self.events and self.events[s].kind == "sync")
        self.takes_turns = "shared" in written or any(votes) or bool(flags)
        if self.takes_turns:
            waits = [site for site, event in self.events.items() if event.kind in WAITS]
            self.flow = flow = Flow(grid.program, waits)
        #: The instructions that leave a `Mark`, and its kind.
        self.marked = flags | dict.fromkeys(filter(self._draws, self.steering), "draw")
        self.cancels = any(flow.opcodes[s.index].startswith(spaces.CANCEL) for s in self.marked)
        self.meter = Meter(flow, grid)
        for site, (reads, _) in self.meter.probes.items():
            slots += reads + [site.guard] * (site.guard is not None)  # type: ignore[list-item]
        self.addressing = self._needed(slots)[0] - self.steering
        self.live = flow.live_slots(self.steering | self.addressing, self._outputs(last))
        self.copies: dict[int, Region] = {}
        #: The windows of memory that the steering instructions have read.
        self.steered_by: set[int] = set()
        #: The elements that have been computed, with a charge for each NumPy call.
        self.work = 0

    def _draws(self, site: Instruction) -> bool:
        """An atomic counter deals out work if its value ends the loop that reads it."""
        flow, opcode = self.flow, self.flow.opcodes[site.index]
        counts = opcode.startswith("atom.") and (".add" in opcode or ".inc" in opcode)
        if not counts or ".shared" in opcode:
            return opcode.startswith(spaces.CANCEL)
        tested = [slot for branch in flow.exits_around(site) for slot in inputs(branch)]
        return site in self._needed(tested)[0]

    def _reads(self, site: Instruction) -> list[int]:
        event = self.events.get(site)
        if event is None:
            return inputs(site)
        slots = [site.guard, *(slot for slot, _ in event.operands)]
        return [slot for slot in slots if slot is not None]

    def _outputs(self, branches: list[Instruction]) -> dict[Instruction, list[int]]:
        reads = {site: self._reads(site) for site in (*branches, *self.events)}
        for site, (slots, _) in self.meter.probes.items():
            reads[site] = [*reads.get(site, ()), *slots, *inputs(site)[len(site.reads) :]]
        return reads

    def _needed(self, slots: list[int]) -> tuple[set[Instruction], set[str]]:
        """The sites that these registers depend on, also through the memories that come second."""
        flow, written = self.flow, set[str]()
        stores: list[Instruction] = []
        while True:
            sites = flow.slice([*slots, *(slot for site in stores for slot in inputs(site))])
            read = {spaces.space_of(flow, site) for site in sites} - {""} - written
            if not read:
                return sites | set(stores), written
            written |= read
            stores += [site for space in read for site in spaces.stores(flow, space)]

    def trace(self, clusters: Array, measure: bool, unstarted: Iterable[int] = ()) -> Trace:
        """With `measure`, it also fills in `meter`. The clusters may cancel those `unstarted`."""
        run = _Run(self, clusters, measure)
        run.memory.unstarted = iter(unstarted)
        return run.run()


def _flags(flow: Flow) -> dict[Instruction, str]:
    """If the kernel spins on global memory: the accesses that do so, and those that may end it."""
    found = {}
    for site, opcode in zip(flow.program.code, flow.opcodes, strict=True):
        is_strong = opcode.startswith(("ld.", "st.", "atom.", "red.")) and site.semantics.strong
        if is_strong and ".shared" not in opcode and site not in flow.unknown:
            if any(head.leads_to for head in flow.block_of[site.index].loops):
                found[site] = "poll"
            elif not opcode.startswith("ld."):
                found[site] = "signal"
    return found if "poll" in found.values() else {}


@dataclass
class _Lanes:
    """Lanes that are about to run one block, with their registers."""

    block: Block
    mask: Array
    values: Values


_Action = Callable[[Values, Array, list[Any]], None]


class _Run:
    def __init__(self, tracer: Tracer, clusters: Array, measure: bool) -> None:
        self.tracer, self.flow, self.grid = tracer, tracer.flow, tracer.grid
        self.trace = Trace(clusters)
        self.memory = spaces.Spaces(self.flow, self.grid, len(clusters), tracer.copies)
        self.turns = Turns(self.memory, tracer.cancels) if tracer.takes_turns else None
        self.to_measure = [_MEASURED_RUNS * measure] * len(self.flow.blocks)
        self.waiting: dict[tuple[float, ...], _Lanes] = {}
        self._actions: dict[tuple[Block, bool], list[_Action]] = {}
        self._guesses: dict[Block, Block | None] = {}
        self._last_guarded: dict[Instruction, tuple[Array, Array, Array | None]] = {}
        self._steps: dict[tuple[object, ...], int] = {}
        self._arrays: dict[tuple[object, ...], Array] = {}

    def run(self) -> Trace:
        grid, first = self.grid, self.flow.blocks[0]
        threads = grid.threads_per_block - 32 * np.arange(grid.warps_per_block)
        mask = np.tile(FULL >> 32 - np.minimum(threads, 32), grid.cluster_size).astype(np.uint32)
        self.waiting[first.order] = _Lanes(
            first, self._kept(squeeze(mask[None])), self._initial_values()
        )
        while self.waiting:
            lanes = self._next()
            self._run_block(lanes)
            if len(self.trace.order) > MOST_STEPS:
                raise KernelError(
                    f"a warp runs over {MOST_STEPS:,} basic blocks, so it is taken as endless\n"
                    "Estimate a smaller problem, or check the loop's bounds.",
                    grid.span(lanes.block.sites[-1]),
                )
        return self.trace

    def _initial_values(self) -> Values:
        grid, program, rank = self.grid, self.flow.program, self.memory.rank
        rank = rank if grid.cluster_size > 1 else zero(64).view(np.int64)
        members = self.trace.clusters.reshape(-1, 1)
        block = SimpleNamespace(
            rank=rank, positions=grid.block_position(members[..., None].copy(), rank)
        )
        index = np.arange(self.memory.shape[1]).reshape(1, -1, 1) % grid.warps_per_block
        warp = SimpleNamespace(
            grid=grid, index=index, block=block, cluster=SimpleNamespace(members=members)
        )
        zeros = {bits: zero(bits) for bits in set(program.bits)}
        values = {slot: zeros[bits] for slot, bits in enumerate(program.bits)}
        for (value, bits), slot in program.constants.items():
            data = value.to_bytes(max(bits // 8, 1), "little")
            values[slot] = np.frombuffer(data, storage(bits)).reshape(1, 1, 1)
        for (name, bits), slot in program.specials.items():
            special = np.array(SPECIAL_REGISTERS[name](warp), ndmin=3)
            values[slot] = squeeze(special.astype(storage(bits)))
        for (address, bits), slot in program.shared_slots.items():
            values[slot] = (rank << RANK_SHIFT | address).astype(storage(bits))
        return values

    def _kept(self, array: Array) -> Array:
        """One object for all equal arrays, so that a step is known by its arrays' identities."""
        return self._arrays.setdefault((array.shape, array.itemsize, hash(array.tobytes())), array)

    def _next(self) -> _Lanes:
        """The first lanes that need not wait. They are parted from others only if they must be.

        A warp's lanes come together again after a branch, so those that wait hold the rest back.
        """
        if self.turns is None:
            return self.waiting.pop(min(self.waiting))
        held: Any = np.zeros((1, 1), bool)
        partly, ahead, at_barrier = None, None, None
        for place, lanes in sorted(self.waiting.items()):
            behind = held & (lanes.mask != 0)
            is_held = behind.any()
            mask = lanes.mask * ~behind if is_held else lanes.mask
            stopped = behind | self._blocked(lanes, mask)
            if not stopped.any():
                return self.waiting.pop(place)
            if partly is None and (lanes.mask * ~stopped).any():
                partly = lanes, ~stopped
            event = self.tracer.events.get(lanes.block.sites[0])
            at_barrier = at_barrier or (place if event and event.kind in WAITS[1:] else None)
            ahead, held = ahead or (place if is_held else None), held | stopped
        if partly is None:
            return self.waiting.pop(ahead or at_barrier or min(self.waiting))
        lanes, free = partly
        going = _Lanes(lanes.block, self._kept(squeeze(lanes.mask * free)), lanes.values.copy())
        lanes.mask = self._kept(squeeze(lanes.mask * ~free))
        return going

    def _blocked(self, lanes: _Lanes, mask: Array) -> Any:
        """For each warp, whether some of its lanes in the mask must wait before their block."""
        event = self.tracer.events.get(lanes.block.sites[0])
        if self.turns is None or event is None or event.kind not in WAITS:
            return False
        waits = self._guarded(event.site, mask, lanes.values)
        if waits is None:
            return False
        return waits & ~self.turns.passing(event.kind, _operands(event, lanes.values), waits) != 0

    def _run_block(self, lanes: _Lanes) -> None:
        block, mask, values = lanes.block, lanes.mask, lanes.values
        if measure := self.to_measure[block.number] > 0:
            self.to_measure[block.number] -= 1
            self.tracer.meter.running = np.broadcast_to(mask, self.memory.shape[:2])
        actions = self._actions.get((block, measure))
        if actions is None:
            actions = self._actions[block, measure] = list(self._compile(block, measure))
        events: list[Any] = []
        for action in actions:
            action(values, mask, events)
        self.tracer.work += (len(actions) + 4) * (1000 + len(self.trace.clusters)) + 10 * mask.size
        key = (
            block,
            id(mask),
            *[id(a) for _, active, operands in events for a in (active, *operands)],
        )
        number = self._steps.setdefault(key, len(self._steps))
        if number == len(self.trace.steps):
            self.trace.steps.append(Step(block, mask, events))
        self.trace.order.append(number)
        ways = self._branch(block, mask, values)
        for n, (successor, part) in enumerate(ways):
            if successor and successor.leads_to and successor in block.loops:
                successor = successor.leads_to
            if successor:
                own = values if n == len(ways) - 1 else values.copy()
                self._join(successor.entered_from(block), _Lanes(successor, part, own))

    def _branch(
        self, block: Block, mask: Array, values: Values
    ) -> list[tuple[Block | None, Array]]:
        successors, site = block.successors, block.sites[-1]
        if len(successors) == 1:
            return [(successors[0], mask)]
        if site in self.flow.unknown:
            if block not in self._guesses:
                self._guesses[block] = self.flow.likelier(block)
            return [(self._guesses[block], mask)]
        taken = self._guarded(site, mask, values)
        if taken is mask and not site.reads:
            return [(successors[0], mask)]
        if taken is None:
            return [(successors[-1], mask)]
        if not site.reads:
            return [
                (successors[0], taken),
                (successors[1], self._combined(np.bitwise_xor, mask, taken)),
            ]
        targets = len(successors) - (site.guard is not None)
        index = np.minimum(values[site.reads[0]], targets - 1)
        parts = [taken & pack(index == n) for n in range(targets)]
        ways = zip(successors, [*parts, mask & ~taken], strict=False)
        return [(successor, self._kept(part)) for successor, part in ways if part.any()]

    def _combined(self, how: np.ufunc, a: Array, b: Array) -> Array:
        """Of two masks that have been `_kept`."""
        key = how, id(a), id(b)
        if key not in self._arrays:
            self._arrays[key] = self._kept(squeeze(how(a, b)))
        return self._arrays[key]

    def _guarded(self, site: Instruction, mask: Array, values: Values) -> Array | None:
        """The lanes of a mask that pass an instruction's guard, or None."""
        if site.guard is None or site in self.flow.unknown_guards:
            return mask
        flags = values[site.guard]
        if flags.size == 1:
            return mask if flags.item() != bool(site.flip) else None
        last = self._last_guarded.get(site)
        if last is None or last[0] is not mask or last[1] is not flags:
            passing = mask & pack(~flags if site.flip else flags)
            found = (
                mask if (passing == mask).all() else self._kept(passing) if passing.any() else None
            )
            last = self._last_guarded[site] = mask, flags, found
        return last[2]

    def _join(self, place: tuple[float, ...], lanes: _Lanes) -> None:
        other = self.waiting.setdefault(place, lanes)
        if other is lanes:
            return
        live, mine, theirs = self.tracer.live[lanes.block.number], lanes.values, other.values
        if differing := [slot for slot in live if mine[slot] is not theirs[slot]]:
            chosen = selector(lanes.mask, other.mask)
            for slot in differing:
                theirs[slot] = squeeze(np.where(chosen, mine[slot], theirs[slot]))
        other.mask = self._combined(np.bitwise_or, lanes.mask, other.mask)

    def _compile(self, block: Block, measure: bool) -> Iterator[_Action]:
        tracer = self.tracer
        for site in block.sites:
            if site in tracer.events:
                yield self._recorder(tracer.events[site])
            if self.turns and site in tracer.events and tracer.events[site].kind == "sync":
                continue  # A vote's result comes with the event.
            if measure and site in tracer.meter.probes:
                yield self._prober(site)
            if site in tracer.marked:
                yield self._marker(site, tracer.marked[site])
            if site in tracer.steering or (measure and site in tracer.addressing):
                windows = tracer.steered_by if site in tracer.steering else set()
                yield self._guard(
                    site, self.memory.access(site, windows) or arithmetic(self.flow, site)
                )

    def _recorder(self, event: Event) -> _Action:
        def record(values: Values, mask: Array, events: list[Any]) -> None:
            active = self._guarded(event.site, mask, values)
            if active is not None:
                operands = _operands(event, values)
                events.append((event, active, [self._kept(value) for value in operands]))
                if self.turns:
                    self.turns.note(event.kind, operands, active)
                if self.turns and event.kind == "sync":
                    opcode = self.flow.opcodes[event.site.index]
                    values.update(
                        (s, self.turns.tally(opcode, operands)) for s in event.site.writes
                    )
            else:
                events.append((event, self._kept(np.zeros((1, 1), np.uint32)), []))

        return record

    def _marker(self, site: Instruction, kind: Any) -> _Action:
        d, shape = self.flow.decoder(site), self.memory.shape
        is_request = d.opcode.startswith(spaces.CANCEL)
        where = None if is_request else d.pointer(int(d.name in ("ld", "atom")), d.space())

        def run(values: Values, mask: Array, events: list[Any]) -> None:
            if (active := self._guarded(site, mask, values)) is not None:
                places = np.broadcast_to(spaces.generic(values, where) if where else 0, shape)
                lanes = np.broadcast_to(unpack(active), shape)
                for cluster in np.flatnonzero(lanes.any((1, 2))).tolist():
                    address = int(places[cluster][lanes[cluster]][0])
                    self.trace.marks.append(Mark(kind, len(self.trace.order), cluster, address))

        return run

    def _prober(self, site: Instruction) -> _Action:
        probe = self.tracer.meter.probes[site][1]

        def run(values: Values, mask: Array, events: list[Any]) -> None:
            active = self._guarded(site, mask, values)
            probe(
                values,
                np.broadcast_to(np.uint32(0) if active is None else active, self.memory.shape[:2]),
            )

        return run

    def _guard(self, site: Instruction, compute: Compute) -> _Action:
        if site.guard is None:
            return lambda values, mask, events: compute(values, mask)

        def run(values: Values, mask: Array, events: list[Any]) -> None:
            active = self._guarded(site, mask, values)
            if active is None:
                return
            old = [values[slot] for slot in site.writes]
            compute(values, active)
            if active is not mask and old:
                chosen = selector(active, mask & ~active)
                for slot, value in zip(site.writes, old, strict=True):
                    values[slot] = np.where(chosen, values[slot], value)

        return run


def _operands(event: Event, values: Values) -> list[Array]:
    return [
        np.full((1, 1, 1), number) if slot is None else values[slot].astype(np.int64) + number
        for slot, number in event.operands
    ]
