"""Warp specialisation: a producer warp issues the TMA loads, and the author's threads consume."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from tilegen.ir.nodes import Block, Stmt
from tilegen.ir.walk import map_blocks
from tilegen.passes.analysis.slicing import slice_for
from tilegen.passes.nodes import Producer, RingStep
from tilegen.passes.program import TileProgram
from tilegen.passes.schedule.rings import into_ring, rings_for


def specialize_warps(program: TileProgram) -> TileProgram:
    """Move the producer's loads to an added warp, which runs the slice of the kernel they need.

    Needs `plan_loads`.
    Guarantees that the `Producer` stands first, and that each of its tiles reaches the consumers
    through a ring of mbarriers. They wait just before a tile's first use, and release it just after
    its last.

                                    producer
                                      for k < 8
                                        acquire ring(a)
        for k < 8 stages=3              tma A[...] -> a
          copy A[...] -> a    =>        commit ring(a)
          mma c += a @ b            for k < 8
                                      wait ring(a)
                                      mma c += a @ b
                                      release ring(a)
    """
    produced: dict[Stmt, Block] = {}
    before: dict[Stmt, list[Stmt]] = defaultdict(list)
    after: dict[Stmt, list[Stmt]] = defaultdict(list)
    for ring, loads in rings_for(program, "producer").items():
        produced |= {load.stmt: (into_ring(program, load, ring),) for load in loads}
        first, last = loads[0].stmt, loads[-1].stmt
        produced[first] = RingStep("acquire", ring, span=first.span), *produced[first]
        produced[last] += (RingStep("commit", ring, span=last.span),)
        first, last = loads[0].first_use, loads[0].last_use
        before[first].append(RingStep("wait", ring, span=first.span))
        after[last].append(RingStep("release", ring, span=last.span))
    if not produced:
        return program

    def consumed(block: Block) -> Iterator[Stmt]:
        for stmt in block:
            yield from before[stmt]
            if stmt not in produced:
                yield map_blocks(stmt, consumed)
            yield from after[stmt]

    producer = Producer(slice_for(program.body, produced, private_arrays=True))
    return program.with_body((producer, *consumed(program.body)))
