"""Which serial loops are unrolled a few times, where NVRTC would not see the gain."""

from __future__ import annotations

from tvm import tirx

from tilegen.ir.effects import reads, touched
from tilegen.ir.expr import constant, nodes_in
from tilegen.ir.nodes import Break, For, If, Let, Parallel, Stmt, Store
from tilegen.ir.walk import contains, walk
from tilegen.passes.analysis.statements import is_intrinsic
from tilegen.passes.nodes import BulkCopy, Fold, Mma, RingStep
from tilegen.passes.program import Draft, TileProgram
from tilegen.passes.schedule.graph import size_of

#: With more registers than this in its fragments, an unrolled loop would spill.
_LONGEST_RUN, _LIGHT_REGISTERS = 4, 160
#: A thread whose fragments are this small loads 16 bytes or fewer of each tensor in a trip.
_FEW_REGISTERS = 12
#: A short loop of thread-level code has so many statements, and inner loops of so many trips.
_SHORT_BODY, _SHORT_LOOP, _MOST_IN_FLIGHT = 24, 32, 8


def unrolling(loop: For, draft: Draft) -> int:
    """How many trips to emit side by side. That number divides the loop's extent."""
    trips = 1 if draft.options.unrolled_loads is False else _own_loads_in_flight(loop, draft)
    if trips > 1:
        draft.applied.add("unrolled_loads")
        return trips
    return max(_run_of(loop, draft), _trips_in_flight(loop, draft))


def _run_of(loop: For, program: TileProgram) -> int:
    """How often to unroll a light loop, so that it need not test which trips take a new slot."""
    branches = (s for s in loop.body if isinstance(s, If) and contains(s.then, RingStep))
    tests = (node for each in branches for node in nodes_in(each.condition, tirx.FloorMod))
    trips = max((constant(test.b) or 1 for test in tests), default=1)
    if not 1 < trips <= _LONGEST_RUN or contains(loop.body, Mma, Fold, BulkCopy, Break, For):
        return 1
    held = sum(size_of(program, each) for each in touched(loop) if each.scope == "fragment")
    return trips if held <= _LIGHT_REGISTERS and program.facts.divides(trips, loop.extent) else 1


def _trips_in_flight(loop: For, program: TileProgram) -> int:
    """How often to unroll a loop whose trips each load too little to hide the latency."""
    if not all(type(stmt) in (Parallel, Let) for stmt in loop.body):
        return 1
    held = sum(size_of(program, each) for each in touched(loop) if each.scope == "fragment")
    if not 0 < held <= _FEW_REGISTERS or all(each.scope == "fragment" for each in reads(loop)):
        return 1
    return max(n for n in range(1, _LONGEST_RUN + 1) if program.facts.divides(n, loop.extent))


def _own_loads_in_flight(loop: For, program: TileProgram) -> int:
    """The same for thread-level code, whose inline PTX looks longer to NVRTC than it is."""
    inside, trips = list(walk(loop.body)), constant(loop.extent)
    if not trips or len(inside) > _SHORT_BODY or not all(map(_is_light, inside)):
        return 1
    loads = [each for each in reads(loop) if each.scope == "global"]
    if not loads or not program.written.isdisjoint(loads):
        return 1
    # In smaller batches, it would stay a loop that NVRTC might have unrolled whole.
    batches = range(min(_MOST_IN_FLIGHT // 2, trips), _MOST_IN_FLIGHT + 1)
    return max((n for n in batches if trips % n == 0), default=1)


def _is_light(stmt: Stmt) -> bool:
    if isinstance(stmt, For):
        return stmt.kind != "serial" and 0 < (constant(stmt.extent) or 0) <= _SHORT_LOOP
    return isinstance(stmt, If | Let | Store) or is_intrinsic(stmt, "extern")
