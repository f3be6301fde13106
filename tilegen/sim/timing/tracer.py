"""Finds each warp's way through the PTX, for many clusters at once.

Only the instructions that branches and events depend on are run, so nothing is multiplied and no
array is written. All lanes that are at one basic block run it together, whatever their cluster.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilegen.errors import KernelError
from tilegen.sim.decode import Instruction
from tilegen.sim.grid import Grid
from tilegen.sim.lanes import FULL, Array, storage
from tilegen.sim.memory import RANK_SHIFT, Region
from tilegen.sim.special_registers import SPECIAL_REGISTERS
from tilegen.sim.timing import spaces
from tilegen.sim.timing.events import Event
from tilegen.sim.timing.flow import Block
from tilegen.sim.timing.lookahead import Loop, Window
from tilegen.sim.timing.shortcuts import ShortcutError, Shortcuts
from tilegen.sim.timing.steering import Steering
from tilegen.sim.timing.trace import Mark, Step, Trace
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


class Tracer(Steering):
    """What a launch's traces have in common."""

    def __init__(self, grid: Grid, shortcuts: bool = True) -> None:
        super().__init__(grid, shortcuts)
        self.copies: dict[int, Region] = {}
        #: The windows of memory that the steering instructions have read.
        self.steered_by: set[int] = set()
        #: The elements that have been computed, with a charge for each NumPy call.
        self.work = 0

    def trace(self, clusters: Array, measure: bool, unstarted: Iterable[int] = ()) -> Trace:
        """With `measure`, it also fills in `meter`. The clusters may cancel those `unstarted`."""
        run = _Run(self, clusters, measure)
        run.memory.unstarted = iter(unstarted)
        return run.run()


@dataclass
class _Lanes:
    """Lanes that are about to run one block, with their registers."""

    block: Block
    mask: Array
    values: Values
    #: The warps that must wait, or None if none must, and whether any others are left.
    stopped: Array | None = None
    may_part: bool = False
    #: The mask's identity and `Turns.changes`, for as long as those two hold.
    as_of: tuple[int, int] | None = None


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
        self._sharing: dict[tuple[int, int], bool] = {}
        self._loops = {
            head: Loop(head, tracer.live[head.number], tracer.written_in(head))
            for head in tracer.free_loops
        }
        self._window: Window | None = None
        self._skipped = 0
        self.shortcuts = Shortcuts(self.memory)

    def run(self) -> Trace:
        grid, first = self.grid, self.flow.blocks[0]
        threads = grid.threads_per_block - 32 * np.arange(grid.warps_per_block)
        mask = np.tile(FULL >> 32 - np.minimum(threads, 32), grid.cluster_size).astype(np.uint32)
        self.waiting[first.order] = _Lanes(
            first, self._kept(squeeze(mask[None])), self._initial_values()
        )
        while self.waiting:
            self._advance(self._next())
        self.shortcuts.check()
        return self.trace

    def _advance(self, lanes: _Lanes) -> None:
        (self._run_loop if lanes.block in self._loops else self._run_block)(lanes)

    def _run_loop(self, lanes: _Lanes) -> None:
        """Runs one of the free loops to its end, and skips the trips that repeat."""
        head, outside, trace = lanes.block, self.waiting, self.trace
        loop, again, self.waiting = self._loops[head], head.entered_from(head), {}
        loop.enter()
        while True:
            if self._window and self._window.loop is loop and self._window.ends_now():
                self._skipped += self._window.close(trace, lanes.mask, lanes.values)
                self._window = None
            if not self._window and not self.to_measure[head.number]:
                self._window = loop.look_ahead(trace, lanes.mask, lanes.values)
            self._run_block(lanes)
            while (place := min(self.waiting, default=again)) < again:
                self._advance(self.waiting.pop(place))
            if again not in self.waiting:
                break
            lanes = self.waiting.pop(again)
        if self._window and self._window.loop is loop:
            self._window = None
            loop.give_up()
        left, self.waiting = self.waiting, outside
        for place, lanes in left.items():
            self._join(place, lanes)

    def _present(self, value: Array, mask: Array) -> Array:
        """A value that decides what the lanes of a mask do."""
        return self._window.present(value, mask) if self._window else value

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
        Once barriers are dropped, a loader could get tiles ahead, so it tells of the next one last.
        """
        if self.turns is None:
            return self.waiting.pop(min(self.waiting))
        held: list[_Lanes] = []
        partly = ahead = at_barrier = telling = None
        for place, lanes in sorted(self.waiting.items()):
            is_held = self._stop(lanes, held)
            held.append(lanes)
            if lanes.stopped is None:
                if not (self.turns.has_dropped and lanes.block in self.tracer.telling):
                    return self.waiting.pop(place)
                telling = telling or place
                continue
            if partly is None and lanes.may_part:
                partly = lanes, ~lanes.stopped
            event = self.tracer.events.get(lanes.block.sites[0])
            at_barrier = at_barrier or (place if event and event.kind in WAITS[1:] else None)
            ahead = ahead or (place if is_held else None)
        if partly is None:
            if self.turns.has_dropped and not telling:
                raise ShortcutError
            return self.waiting.pop(telling or ahead or at_barrier or min(self.waiting))
        lanes, free = partly
        going = _Lanes(lanes.block, self._kept(squeeze(lanes.mask * free)), lanes.values.copy())
        lanes.mask = self._kept(squeeze(lanes.mask * ~free))
        return going

    def _stop(self, lanes: _Lanes, before: list[_Lanes]) -> bool:
        """Brings `stopped` up to date. Returns whether lanes of the same warps hold some back."""
        assert self.turns
        behind: Any = False
        for other in before:
            if self._share_warps(lanes.mask, other.mask):
                behind = behind | (other.mask != 0 if other.stopped is None else other.stopped)
        behind = behind is not False and behind & (lanes.mask != 0)
        is_held = behind is not False and bool(behind.any())
        if is_held or lanes.as_of != (id(lanes.mask), self.turns.changes):
            stopped = behind | self._blocked(lanes, lanes.mask * ~behind if is_held else lanes.mask)
            lanes.stopped = stopped if stopped is not False and stopped.any() else None
            lanes.may_part = lanes.stopped is not None and bool((lanes.mask * ~stopped).any())
            lanes.as_of = None if is_held else (id(lanes.mask), self.turns.changes)
        return is_held

    def _share_warps(self, a: Array, b: Array) -> bool:
        """Of two masks that have been `_kept`."""
        if (key := (id(a), id(b))) not in self._sharing:
            self._sharing[key] = bool(np.logical_and(a, b).any())
        return self._sharing[key]

    def _blocked(self, lanes: _Lanes, mask: Array) -> Any:
        """For each warp, whether some of its lanes in the mask must wait before their block."""
        event = self.tracer.events.get(lanes.block.sites[0])
        if self.turns is None or event is None or event.kind not in WAITS:
            return False
        waits = self._guarded(event.site, mask, lanes.values)
        if waits is None or self.tracer.is_free(event.site):
            return False
        operands = _operands(event, lanes.values)
        counted = waits & ~self.turns.dropped(event.kind, operands)
        if (counted != waits).any():
            if event.site in self.tracer.steering and event.kind == "sync":
                raise ShortcutError  # It has a vote.
            self.shortcuts.passed.add(event.site)
        if not counted.any():
            return False
        return counted & ~self.turns.passing(event.kind, operands, counted) != 0

    def _run_block(self, lanes: _Lanes) -> None:
        block, mask, values = lanes.block, lanes.mask, lanes.values
        if len(self.trace.order) + self._skipped >= MOST_STEPS:
            raise KernelError(
                f"a warp runs over {MOST_STEPS:,} basic blocks, so it is taken as endless\n"
                "Estimate a smaller problem, or check the loop's bounds.",
                self.grid.span(block.sites[-1]),
            )
        if measure := self.to_measure[block.number] > 0:
            if self._window:  # Addresses are worked out for the present alone.
                self._window.call_off(values)
            self.to_measure[block.number] -= 1
            self.tracer.meter.running = np.broadcast_to(mask, self.memory.shape[:2])
        if block in self.tracer.telling:
            self.shortcuts.early_reads.clear()
        actions = self._actions.get((block, measure))
        if actions is None:
            actions = self._actions[block, measure] = list(self._compile(block, measure))
        events: list[Any] = []
        for action in actions:
            action(values, mask, events)
        width = len(self.trace.clusters) * (self._window.count if self._window else 1)
        self.tracer.work += (len(actions) + 4) * (1000 + width) + 10 * mask.size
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
                if self._window and self._window.loop.head not in successor.loops:
                    self._window.leave(own)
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
        index = np.minimum(self._present(values[site.reads[0]], taken), targets - 1)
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
        flags = self._present(values[site.guard], mask)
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
            if measure and site in tracer.ignored:
                yield self._check(site, self.shortcuts.ignore(site))
            if site in tracer.learning:
                yield self._check(site, self.shortcuts.watch(site, tracer.learning[site]))
            if site in tracer.marked:
                yield self._marker(site, tracer.marked[site])
            if site in tracer.steering or (measure and site in tracer.addressing):
                windows = tracer.steered_by if site in tracer.steering else set()
                yield self._guard(
                    site, self.memory.access(site, windows) or arithmetic(self.flow, site)
                )

    def _recorder(self, event: Event) -> _Action:
        is_free = self.tracer.is_free(event.site)

        def record(values: Values, mask: Array, events: list[Any]) -> None:
            active = self._guarded(event.site, mask, values)
            if active is not None:
                operands = [self._present(value, active) for value in _operands(event, values)]
                events.append((event, active, [self._kept(value) for value in operands]))
                if self.turns and is_free:
                    self.turns.drop(event.kind, operands)
                elif self.turns:
                    self.turns.note(event.kind, operands, active)
                if self.turns and event.kind == "sync" and event.site.writes:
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

    def _check(self, site: Instruction, check: Compute) -> _Action:
        def run(values: Values, mask: Array, events: list[Any]) -> None:
            if (active := self._guarded(site, mask, values)) is not None:
                check(values, active)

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
