"""A loop's dependence graph: what each operation must follow, in its own trip or an earlier one."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.targets import Threads
from tilegen.ir.effects import access_counts, own_accesses, reads, replaces, writes
from tilegen.ir.nodes import Block, Buffer, For, If, Parallel, While
from tilegen.ir.walk import blocks
from tilegen.layout.core import OFFSET, REG
from tilegen.layout.tmem import tmem_columns
from tilegen.passes.analysis.occupancy import compute_registers
from tilegen.passes.analysis.statements import jumps_out
from tilegen.passes.analysis.taint import Taint
from tilegen.passes.program import TileProgram
from tilegen.passes.schedule.costs import Cost, cost_of
from tilegen.passes.schedule.operations import Body, Op


class Edge(NamedTuple):
    """`second` must follow `first`: in the same trip, or if the edge is `carried`, in a later one.

    A carried edge reaches as many trips ahead as its buffer has versions.
    """

    first: Op
    second: Op
    #: What both use; None for a named value, or for an operation that nothing may pass.
    buffer: Buffer | None
    carried: bool = False


@dataclass(eq=False)
class Graph:
    program: TileProgram
    loop: For
    body: Body
    #: Who runs the loop, and the statements of its block that follow it.
    threads: Threads
    rest: Block
    #: What no added role can know, and how often the kernel accesses each buffer.
    hidden: Taint
    uses: Mapping[Buffer, int]
    #: The columns of tensor memory that the kernel's other tiles take.
    other_columns: int

    @property
    def ops(self) -> list[Op]:
        return self.body.ops

    @cached_property
    def users(self) -> dict[Buffer, list[Op]]:
        """Of each buffer, in the author's order."""
        found = defaultdict(list)
        for op in self.ops:
            for buffer in op.touched:
                found[buffer].append(op)
        return dict(found)

    @cached_property
    def edges(self) -> list[Edge]:
        return list(self._edges())

    def _edges(self) -> Iterator[Edge]:
        for buffer, users in self.users.items():
            for first, second in combinations(users, 2):
                if buffer in first.writes or buffer in second.writes:
                    yield Edge(first, second, buffer)
                    yield Edge(second, first, buffer, carried=True)
        for first, second in combinations(self.ops, 2):
            # A load that runs ahead has been shown to need no fence; see `loads`.
            is_fenced = (first.is_fence or second.is_fence) and not (first.load or second.load)
            if is_fenced or first.binds & second.uses:
                yield Edge(first, second, None)
                yield Edge(second, first, None, carried=True)

    @cached_property
    def has_scalars(self) -> bool:
        """Whether some operation works out a value that a load may need."""
        return any(op.kind == "scalar" for op in self.ops)

    @cached_property
    def costs(self) -> dict[Op, Cost]:
        return {op: cost_of(op, self.threads, self.program) for op in self.ops}

    @cached_property
    def _inside(self) -> Counter[Buffer]:
        return access_counts(self.loop)

    def is_private(self, buffer: Buffer) -> bool:
        """Whether nothing outside the loop uses it."""
        return self._inside[buffer] == self.uses[buffer]

    @cached_property
    def born_at(self) -> dict[Op, set[Buffer]]:
        """What each operation overwrites, so that no user sees an earlier value."""

        def covers(op: Op, buffer: Buffer) -> bool:
            return all(user.guards[: len(op.guards)] == op.guards for user in self.users[buffer])

        return {op: {buffer for buffer in op.replaces if covers(op, buffer)} for op in self.ops}

    @cached_property
    def trip_tiles(self) -> list[Buffer]:
        """The tiles that each trip writes afresh, and only it reads. They can have versions."""
        return [
            tile
            for tile, (first, *_) in self.users.items()
            if tile.scope in ("shared", "tmem") and tile in self.born_at[first] and not first.load
            if self.is_private(tile)
        ]

    @cached_property
    def names(self) -> dict[Buffer, str]:
        """What a schedule calls each tile."""
        seen: Counter[str] = Counter()
        found = {}
        for tile in (b for b in self.users if b.scope in ("shared", "tmem")):
            seen[tile.name] += 1
            found[tile] = tile.name + f" #{seen[tile.name]}" * (seen[tile.name] > 1)
        return found

    @cached_property
    def registers(self) -> dict[Buffer, int]:
        """What each fragment takes in a thread."""
        return {b: size_of(self.program, b) for b in self.users if b.scope == "fragment"}

    @cached_property
    def fragments(self) -> dict[Op, set[Buffer]]:
        return {op: self.registers.keys() & op.touched for op in self.ops}

    @cached_property
    def register_limits(self) -> dict[tuple[bool, bool], int]:
        """Of the compute role, by whether there is an issuer, and an assist role beside it."""
        return {
            (issuer, assist): compute_registers(self.program, issuer=issuer, assist=assist)
            for issuer, assist in [(False, False), (True, False), (True, True)]
        }


def size_of(program: TileProgram, buffer: Buffer) -> int:
    """In a thread's registers, in bytes of shared memory, or in columns of tensor memory."""
    layout, bits = program.layouts[buffer], packed_bits(buffer.dtype)
    if buffer.scope == "tmem":
        return tmem_columns(layout, bits)
    axis, unit = (REG, 32) if buffer.scope == "fragment" else (OFFSET, 8)
    return -(-layout.extent(axis) * bits // unit)


def outlives(body: Block, loop: For, buffer: Buffer) -> bool:
    """Whether anything outside the loop may read a value that the loop wrote."""
    is_read = False

    def follow(block: Block, holds: bool) -> bool:
        nonlocal is_read
        for stmt in block:
            if stmt is loop:
                holds = True
            elif isinstance(stmt, Parallel) or not blocks(stmt):
                is_read |= holds and buffer in reads(stmt)
                holds &= buffer not in replaces(stmt)
            elif buffer in reads(stmt) | writes(stmt):
                is_read |= holds and any(a.buffer is buffer for a in own_accesses(stmt))
                # After a jump, any statement may have been the last to run.
                ends = [follow(inner, holds) for inner in blocks(stmt)]
                if isinstance(stmt, For | While):
                    again = ends[0] or jumps_out(stmt.body)
                    ends += [holds, again, again and not holds and follow(stmt.body, True)]
                holds = any(ends) or (holds and not isinstance(stmt, If))
        return holds

    follow(body, False)
    return is_read
