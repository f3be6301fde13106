"""A kernel's PTX as a graph of basic blocks: its loops, and which instructions a value needs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

from tilegen.sim.decode import Decoder, Instruction
from tilegen.sim.linker import Program
from tilegen.sim.special_registers import CLOCKS

#: The tracer multiplies no matrices, so it does not know these results, nor what follows from them.
_UNKNOWN = ("mma", "wgmma", "wmma", "tcgen05.ld", "ldmatrix", "movmatrix", "tex", "tld4", "suld")
_ENDS = ("exit", "ret", "trap", "brkpt")
_WORK = (*_UNKNOWN, "tcgen05", "st.", "red.", "cp.", "bar", "mbarrier.arrive")


@dataclass(eq=False)
class Block:
    """A basic block."""

    number: int
    sites: list[Instruction]
    #: A branch's targets first, then the next block. None is the kernel's end.
    successors: list[Block | None] = field(default_factory=list)
    #: The heads of the loops around it, outermost first.
    loops: list[Block] = field(default_factory=list)
    #: Blocks that run in this order bring lanes together again as early as they can be.
    order: tuple[float, ...] = ()
    #: For the head of a loop that only waits for something: where the loop leads.
    leads_to: Block | None = None

    def entered_from(self, source: Block) -> tuple[float, ...]:
        """Its place in the order. A loop's next trip waits for all of this trip's blocks."""
        return (*self.order[:-1], math.inf) if self in source.loops else self.order


class Flow:
    """The blocks of a program. One also starts at each site of `breaks`."""

    def __init__(self, program: Program, breaks: Iterable[Instruction] = ()) -> None:
        self.program = program
        self.opcodes = [statement.opcode for statement, _ in program.statements]
        self.blocks = self._split({site.index for site in breaks})
        self.block_of = [block for block in self.blocks for _ in block.sites]
        self._before: dict[Block | None, list[Block]] = defaultdict(list)
        self._find_loops()
        self.writers: dict[int, list[Instruction]] = defaultdict(list)
        for site in program.code:
            for slot in site.writes:
                self.writers[slot].append(site)
        #: The sites that read or make an unknown value, and those of them whose guard is one.
        self.unknown: set[Instruction] = set()
        self.unknown_guards: set[Instruction] = set()
        self._follow_unknowns()

    def decoder(self, site: Instruction) -> Decoder:
        """Reads a site's operands again, and leaves the site alone."""
        statement, names = self.program.statements[site.index]
        return Decoder(statement, Instruction(site.index, site.text, site.line, None), names)

    def _targets(self, site: Instruction) -> list[int | None]:
        if site.target is not None:
            return [site.target]
        if self.opcodes[site.index].startswith("brx"):
            d = self.decoder(site)
            return [d.names.label(name).index for name in d.names.branch_targets[d.scalar(1)]]
        return [None] if self.opcodes[site.index].partition(".")[0] in _ENDS else []

    def _split(self, breaks: set[int]) -> list[Block]:
        code = self.program.code
        jumps = {site.index: targets for site in code if (targets := self._targets(site))}
        reached = {target for found in jumps.values() for target in found if target is not None}
        starts = sorted({0, *breaks, *reached, *(index + 1 for index in jumps)} - {len(code)})
        spans = zip(starts, [*starts[1:], len(code)], strict=True)
        at: dict[int | None, Block] = {a: Block(n, code[a:b]) for n, (a, b) in enumerate(spans)}
        for block in at.values():
            last = block.sites[-1]
            block.successors = [at.get(target) for target in jumps.get(last.index, [])]
            if last.guard is not None or not block.successors:
                block.successors.append(at.get(last.index + 1))
        return list(at.values())

    def _reverse_postorder(self) -> list[Block]:
        first = self.blocks[0]
        finished, seen, stack = [], {first}, [(first, iter(first.successors))]
        while stack:
            unseen = next((b for b in stack[-1][1] if b is not None and b not in seen), None)
            if unseen is None:
                finished.append(stack.pop()[0])
            else:
                seen.add(unseen)
                stack.append((unseen, iter(unseen.successors)))
        return finished[::-1]

    def _find_loops(self) -> None:
        rank = {block: n for n, block in enumerate(self._reverse_postorder())}
        before = self._before
        for block in rank:
            for successor in block.successors:
                before[successor].append(block)
        for head in rank:
            todo = [block for block in before[head] if rank[block] >= rank[head]]
            body = {head} if todo else set()
            while todo:
                if (block := todo.pop()) not in body and rank[block] > rank[head]:
                    body.add(block)
                    todo += before[block]
            for block in body:
                block.loops.append(head)
            if body and self._only_waits(body):
                exits = [b for block in body for b in block.successors if b and b not in body]
                onward = [block for block in exits if any(block.successors)] or exits
                head.leads_to = max(onward, key=rank.__getitem__, default=None)
        for block, n in rank.items():
            block.order = (*(rank[head] for head in block.loops), n)

    def _only_waits(self, body: set[Block]) -> bool:
        """Whether a loop spins until a flag, a lock or the clock changes. It is run once."""
        sites = [site for block in body for site in block.sites]
        if any(self.opcodes[site.index].startswith(_WORK) for site in sites):
            return False
        needed = {block.sites[-1].guard for block in body if not body.issuperset(block.successors)}
        size = 0
        while size != (size := len(needed)):
            needed.update(
                s for site in sites if needed.intersection(site.writes) for s in inputs(site)
            )
        return any(self._polls(site) for site in sites if needed.intersection(site.writes))

    def _polls(self, site: Instruction) -> bool:
        opcode = self.opcodes[site.index]
        return (site.semantics.strong and ".add" not in opcode) or any(
            map(site.text.__contains__, CLOCKS)
        )

    def _follow_unknowns(self) -> None:
        """A register may be known in one place and not in another, as a sum that starts at 0 is."""
        at_start: dict[Block, set[int]] = defaultdict(set)
        todo = set(self.blocks)
        while todo:
            todo.remove(block := min(todo, key=lambda block: block.order))
            unknown = at_start[block].copy()
            for site in block.sites:
                opcode = self.opcodes[site.index]
                if site.guard in unknown:
                    self.unknown_guards.add(site)
                if opcode.startswith(_UNKNOWN) or not unknown.isdisjoint(inputs(site)):
                    self.unknown.add(site)
                    in_flight = opcode.startswith("wgmma.mma_async")
                    unknown.update(self._accumulator(site) if in_flight else site.writes)
                elif site.guard is None:
                    unknown.difference_update(site.writes)
            for successor in filter(None, block.successors):
                if not unknown <= at_start[successor]:
                    at_start[successor] |= unknown
                    todo.add(successor)

    def _accumulator(self, site: Instruction) -> list[int]:
        d = self.decoder(site)
        return [d.names.result(name, "b32", True) for name in d.vector(0)]

    def likelier(self, block: Block) -> Block | None:
        """Where a branch on an unknown value goes: to the work, but out of a loop that needs it."""
        ways = sorted(filter(None, block.successors), key=lambda way: way.entered_from(block))
        if block.loops:
            head = block.loops[-1]
            body = [other for other in self.blocks if head in other.loops]
            leaving = [b for b in body if any(not (s and head in s.loops) for s in b.successors)]
            if block in leaving and all(b.sites[-1] in self.unknown for b in leaving):
                return next(way for way in block.successors if not (way and head in way.loops))
        return ways[0] if ways else None

    def slice(self, slots: Iterable[int]) -> set[Instruction]:
        """The instructions that the known ones among these registers are computed by."""
        found: set[Instruction] = set()
        todo, seen = list(slots), set()
        while todo:
            if (slot := todo.pop()) not in seen:
                seen.add(slot)
                known = [site for site in self.writers[slot] if site not in self.unknown]
                found.update(known)
                todo += [read for site in known for read in inputs(site)]
        return found

    def exits_around(self, site: Instruction) -> list[Instruction]:
        """The branches that leave the loops around a site, other than loops that only wait."""
        heads = [head for head in self.block_of[site.index].loops if not head.leads_to]
        return [
            block.sites[-1]
            for block in self.blocks
            for head in heads
            if head in block.loops and not block.loops[-1].leads_to
            if any(not (way and head in way.loops) for way in block.successors)
        ]

    def last_before(self, site: Instruction, starts: Container[Instruction]) -> set[Instruction]:
        """Of sites that each start a block, those that can be the last to run up to a site."""
        found, seen, todo = set(), set(), [self.block_of[site.index]]
        while todo:
            if (block := todo.pop()) not in seen:
                seen.add(block)
                if block.sites[0] in starts:
                    found.add(block.sites[0])
                else:
                    todo += self._before[block]
        return found

    def live_slots(
        self, run: set[Instruction], reads: Mapping[Instruction, list[int]]
    ) -> list[set[int]]:
        """The registers that matter at each block's start, to the sites of `run` and `reads`."""
        live: list[set[int]] = [set() for _ in self.blocks]
        written: list[set[int]] = [set() for _ in self.blocks]
        for block in self.blocks:
            for site in block.sites:
                slots = inputs(site) if site in run else reads.get(site, ())
                live[block.number] |= set(filter(self.writers.get, slots)) - written[block.number]
                if site in run and site.guard is None:
                    written[block.number].update(site.writes)
        backwards, size = sorted(self.blocks, key=lambda block: block.order, reverse=True), -1
        while size != (size := sum(map(len, live))):
            for block in backwards:
                for successor in filter(None, block.successors):
                    live[block.number] |= live[successor.number] - written[block.number]
        return live


def inputs(site: Instruction) -> list[int]:
    return site.reads if site.guard is None else [*site.reads, site.guard]
