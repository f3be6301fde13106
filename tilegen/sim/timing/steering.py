"""Works out from the PTX alone what the tracer must run, and where its warps must take turns."""

from __future__ import annotations

import re
from collections.abc import Container

from tilegen.sim.decode import Instruction
from tilegen.sim.grid import Grid
from tilegen.sim.timing import spaces
from tilegen.sim.timing.events import find_events
from tilegen.sim.timing.flow import Block, Flow, inputs
from tilegen.sim.timing.traffic import Meter
from tilegen.sim.timing.turns import UNCOUNTED, WAITS

_FLOAT = re.compile(r"\.b?f(16|32|64)")
_WRITES_MEMORY = ("st.", "atom.", "red.", "cp.", spaces.CANCEL)


class Steering:
    """With `shortcuts`, it counts on those that the module of that name checks."""

    def __init__(self, grid: Grid, shortcuts: bool) -> None:
        self.grid = grid
        self.flow = flow = Flow(grid.program)
        self.events = find_events(flow)
        last = [block.sites[-1] for block in flow.blocks if len(block.successors) > 1]
        last = [site for site in last if site not in flow.unknown]
        slots = [slot for site in last for slot in self._reads(site)]
        slots += [slot for site in self.events for slot in self._reads(site)]
        flags = _flags(flow)
        slots += [slot for site in flags for slot in inputs(site)]
        reads_shared = any(spaces.space_of(flow, site) == "shared" for site in flow.slice(slots))
        #: The stores to shared memory that are taken to steer nothing.
        self.ignored = self._stores_of_floats() if shortcuts and reads_shared else set()
        #: What branches and events need.
        self.steering, written = self._needed(slots, self.ignored)
        waits = {site for site, event in self.events.items() if event.kind in WAITS}
        votes = {site for site in waits & self.steering if self.events[site].kind == "sync"}
        #: Whether warps steer each other, and so must wait their turns.
        self.takes_turns = "shared" in written or bool(votes or flags)
        if self.takes_turns:
            self.flow = flow = Flow(grid.program, waits)
        #: The instructions that leave a `Mark`, and its kind.
        self.marked = flags | dict.fromkeys(filter(self._draws, self.steering), "draw")
        self.cancels = any(flow.opcodes[s.index].startswith(spaces.CANCEL) for s in self.marked)
        shared = {site for site in self.steering if spaces.space_of(flow, site) == "shared"}
        #: The loads by which a warp may learn something from others, with the waits before each.
        self.learning = {site: flow.last_before(site, waits) for site in shared if site.writes}
        effects = {s for s in self.steering if flow.opcodes[s.index].startswith(_WRITES_MEMORY)}
        #: The blocks that tell other warps something, or draw work.
        self.telling = {flow.block_of[s.index] for s in effects if s in shared or s in self.marked}
        bound = {*shared, *effects, *self.marked, *votes}.union(*self.learning.values())
        if self.takes_turns and (flags or not shortcuts):
            bound.update(s for s, event in self.events.items() if event.kind not in UNCOUNTED)
        #: The heads of the loops that a warp can run with no regard to other warps.
        self.free_loops = {
            head for block in flow.blocks for head in block.loops if not head.leads_to
        } - {head for site in bound for head in flow.block_of[site.index].loops}
        self.meter = Meter(flow, grid)
        for site, (reads, _) in self.meter.probes.items():
            slots += reads + [site.guard] * (site.guard is not None)  # type: ignore[list-item]
        #: What addresses need beyond `steering`.
        self.addressing = self._needed(slots, self.ignored)[0] - self.steering
        self.live = flow.live_slots(self.steering | self.addressing, self._outputs(last))

    def is_free(self, site: Instruction) -> bool:
        return not self.free_loops.isdisjoint(self.flow.block_of[site.index].loops)

    def written_in(self, head: Block) -> set[int]:
        """The registers that the steering instructions of a loop write."""
        sites = (site for site in self.steering if head in self.flow.block_of[site.index].loops)
        return {slot for site in sites for slot in site.writes}

    def _stores_of_floats(self) -> set[Instruction]:
        flow = self.flow
        return {
            store
            for store in spaces.stores(flow, self.grid, "shared")
            if flow.opcodes[store.index].startswith("st.shared")
            if any(_FLOAT.search(flow.opcodes[site.index]) for site in flow.slice(store.reads))
        }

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

    def _needed(
        self, slots: list[int], ignored: Container[Instruction] = ()
    ) -> tuple[set[Instruction], set[str]]:
        """The sites that these registers depend on, also through the memories that come second."""
        flow, written = self.flow, set[str]()
        stores: list[Instruction] = []
        while True:
            sites = flow.slice([*slots, *(slot for site in stores for slot in inputs(site))])
            read = {spaces.space_of(flow, site) for site in sites} - {""} - written
            if not read:
                return sites | set(stores), written
            written |= read
            found = (site for space in read for site in spaces.stores(flow, self.grid, space))
            stores += [site for site in found if site not in ignored]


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
