"""A serial loop that reads tensors straight into registers loads them some trips early.

Otherwise a warp has one trip's loads in flight, and none while it works. Registers suit this better
than a ring in shared memory, whose barriers cost more than such a trip's arithmetic.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import NamedTuple

from tvm import tirx

from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.targets import WARP_THREADS
from tilegen.ir.effects import element, read, touched, writes
from tilegen.ir.expr import (
    SIGNED,
    TRUE,
    Expr,
    Var,
    cast,
    const,
    constant,
    divisors_in,
    dtype_of,
    loads_in,
    same,
    substitute,
    variable,
    variables_in,
)
from tilegen.ir.macros import WarpMma
from tilegen.ir.nodes import Block, Buffer, For, If, Let, Parallel, Stmt, Store, While, buffer_of
from tilegen.ir.walk import bound_by, contains, find, map_blocks, substitute_in, swap_buffers, walk
from tilegen.layout.core import REG, Layout
from tilegen.passes.analysis.occupancy import (
    SPARE_REGISTERS,
    Roles,
    blocks_by_registers,
    fragment_registers,
)
from tilegen.passes.analysis.slicing import slice_for
from tilegen.passes.analysis.statements import is_opaque, jumps_out, orders_memory, signals
from tilegen.passes.analysis.streaming import most_tiles
from tilegen.passes.analysis.taint import Taint, has_own_result
from tilegen.passes.analysis.windows import load_from, swap_loads, window_of
from tilegen.passes.layout.propagation import is_local, push
from tilegen.passes.nodes import Fold, Mma, RingStep, ThreadGroup, fill
from tilegen.passes.program import Draft, TileProgram

#: What a thread spends on early loads: usually, and at most.
_USUAL_REGISTERS, _MOST_REGISTERS = 16, 32
#: Each trip that is loaded early is a copy of the loop's body.
_MOST_TRIPS = 8
_FEWEST_TRIPS = 4
#: Loads queue on a busy card, and a thread has none in flight while it uses the last. A loop that
#: reduces is short of issue slots before it is short of loads.
_MARGIN, _BESIDE_BARRIERS = 2.9, 1.5


def prefetch_trips(program: TileProgram) -> TileProgram:
    """Keep the loads of a loop's next trips in flight, each trip's in registers of its own.

    Needs `insert_barriers`, whose proofs are about the loop as it was written.
    Guarantees that only tensors that the kernel never writes are read early, and only for trips
    that will run.

        for k < n                            x0[j] = X[0, j]; x1[j] = X[1, j]
          parallel j: s[j] += X[k, j]   =>   for round < n / 2
                                               s[j] += x0[j]; x0[j] = X[round * 2 + 2, j]
                                               s[j] += x1[j]; x1[j] = X[round * 2 + 3, j]
    """
    if program.options.unrolled_loads is False or contains(program.body, Mma, WarpMma):
        return program
    draft = Draft.of(program)

    def visit(block: Block) -> Iterator[Stmt]:
        for stmt in block:
            if type(stmt) is For and _can_run_ahead(stmt):
                yield from _Loop(draft, stmt).statements()
            else:
                yield stmt if isinstance(stmt, Parallel) else map_blocks(stmt, visit)

    return draft.finish(visit(program.body))


def _can_run_ahead(loop: For) -> bool:
    trips = constant(loop.extent)
    if loop.kind != "serial" or dtype_of(loop.var) not in SIGNED or jumps_out(loop.body):
        return False
    if not contains(loop.body, Parallel) or contains(loop.body, For, While, RingStep, ThreadGroup):
        return False
    if trips is not None and all(type(stmt) in (Parallel, Let, Store) for stmt in walk(loop.body)):
        return False  # Once that is unrolled, ptxas moves its loads up.
    return not any(signals(s) or orders_memory(s) or is_opaque(s) for s in walk(loop.body))


class _Split(NamedTuple):
    """Some statements, as what can run early and what is left."""

    early: Block
    late: Block


class _Loop:
    def __init__(self, draft: Draft, loop: For) -> None:
        self._draft, self._loop = draft, loop
        shared = {tile.root for tile in touched(loop) if tile.scope == "shared"}
        self._changing = Taint(loop.body, [], writes(loop) | draft.written | shared, has_own_result)
        self._moving = Taint(loop.body, [loop.var], [], lambda stmt: False)
        #: Where one trip's early loads are kept, and the statements that fill those.
        self._slots: dict[Buffer, Layout | None] = {}
        self._fetches: set[Stmt] = set()

    def statements(self) -> Block:
        draft, loop, span = self._draft, self._loop, self._loop.span
        parts = [self._split((stmt,)) for stmt in loop.body]
        if not (depth := self._depth()):
            return (loop,)
        draft.applied.add("unrolled_loads")
        draft.note("schedule", f"the loop loads {depth} of its trips at once, and early", span)
        dtype = dtype_of(loop.var)
        turn, rest = variable("round", dtype), variable("rest", dtype)
        names, trips = list[Stmt](), tirx.max(cast(loop.extent, dtype), const(0, dtype))
        if constant(trips) is None:
            names.append(Let(variable("trips", dtype), trips, span=span))
            draft.facts.learn(names)
            (trips,) = bound_by(names[0])
        rounds, early = trips // depth, tuple(stmt for part in parts for stmt in part.early)
        slots = [{slot: self._copy_of(slot) for slot in self._slots} for _ in range(depth)]

        def in_trip(turn: Expr, step: int, block: Block) -> Block:
            block = substitute_in(block, {loop.var: turn * depth + step})
            return tuple(swap_buffers(stmt, slots[step]) for stmt in block)

        def fetch(turn: Expr, part: Block) -> Block:
            wanted = {stmt: (stmt,) for stmt in walk(part) if stmt in self._fetches}
            block = slice_for(early, wanted, private_arrays=False)
            each = tuple(If(TRUE, in_trip(turn, n, block), span=span) for n in range(depth))
            return (If(turn < rounds, each, span=span),) if wanted else ()

        bodies = [list[Stmt]() for _ in range(depth)]
        for part in parts:
            for step, body in enumerate(bodies):
                body += in_trip(turn, step, part.late)
            bodies[-1] += fetch(turn + 1, part.early)
        loops = [For(turn, rounds, tuple(If(TRUE, tuple(b), span=span) for b in bodies), span=span)]
        if not draft.facts.divides(depth, trips):
            others = substitute_in(loop.body, {loop.var: rounds * depth + rest})
            loops.append(For(rest, trips % depth, others, span=span))
        draft.facts.learn_from(*loops)
        return *names, *fetch(const(0, dtype), early), *loops

    def _depth(self) -> int:
        """How many trips to load at once; 0 to leave the loop as it is."""
        draft, loop, machine = self._draft, self._loop, self._draft.target.machine
        tiles = {slot: layout for slot, layout in self._slots.items() if layout}
        each = sum(-(-at.extent(REG) * packed_bits(slot.dtype) // 32) for slot, at in tiles.items())
        threads, held = draft.block.count, fragment_registers(draft, loop) + SPARE_REGISTERS
        room = min(Roles(threads).entry_registers - SPARE_REGISTERS, _MOST_REGISTERS)
        if not 0 < each <= room or draft.facts.bounds(loop.extent)[1] < _FEWEST_TRIPS:
            return 0
        blocks = min(blocks_by_registers(threads, held), machine.resident_blocks)
        threads = min(blocks * machine.multiprocessors, most_tiles(draft)) * threads
        # By Little's law, so many trips of every thread keep an idle DRAM busy.
        trips = machine.dram_bytes_per_ns * machine.dram_latency_ns / max(threads * each * 4, 1)
        is_full = 2 * threads >= machine.multiprocessors * machine.resident_warps * WARP_THREADS
        reduces = contains(loop.body, Fold)
        if is_full and trips * (_BESIDE_BARRIERS if reduces else _MARGIN) <= 1:
            return 0
        most = min(room // each, _MOST_TRIPS, draft.facts.bounds(loop.extent)[1])
        most = min(max(round(trips * _MARGIN), 1 if reduces else _USUAL_REGISTERS // each, 1), most)
        even = (n for n in range(most, most // 2, -1) if draft.facts.divides(n, loop.extent))
        return next(even, most)

    def _split(self, block: Block) -> _Split:
        early, late = list[Stmt](), list[Stmt]()
        for stmt in block:
            if isinstance(stmt, If) and not self._changing.reaches(stmt):
                then, otherwise = self._split(stmt.then), self._split(stmt.otherwise)
                early.append(replace(stmt, then=then.early, otherwise=otherwise.early))
                late.append(replace(stmt, then=then.late, otherwise=otherwise.late))
            elif type(stmt) is Parallel:
                found = self._split_parallel(stmt)
                early += found.early
                late += found.late
            elif isinstance(stmt, Let):
                # An integer may steer the other loads, which then read it themselves.
                loads = [x for x in self._loads(stmt) if "float" in dtype_of(x)]
                swaps = [(load, self._scalar(load, stmt, early)) for load in loads]
                early.append(stmt)
                late.append(swap_loads(stmt, swaps))
            else:
                late.append(stmt)
        return _Split(tuple(early), tuple(late))

    def _split_parallel(self, loop: Parallel) -> _Split:
        """A load that every iteration makes of another element keeps the loop's conditions."""
        before = list[Stmt]()
        steps = {var for var, extent in zip(loop.vars, loop.extents, strict=True) if extent > 1}

        def visit(block: Block, names: dict[Var, Expr], swaps: list[tuple[Expr, Expr]]) -> _Split:
            early, late, names, swaps = list[Stmt](), list[Stmt](), dict(names), list(swaps)
            for stmt in block:
                if isinstance(stmt, If) and not self._changing.reaches(stmt):
                    then, otherwise = (visit(b, names, swaps) for b in (stmt.then, stmt.otherwise))
                    early.append(replace(stmt, then=then.early, otherwise=otherwise.early))
                    late.append(replace(stmt, then=then.late, otherwise=otherwise.late))
                    continue
                if not isinstance(stmt, Let | Store):
                    late.append(stmt)
                    continue
                for load in self._loads(stmt):
                    spelled = substitute(load, names)
                    if any(same(load, old) for old, _ in swaps):
                        continue
                    if (held := self._shared_by_iterations(spelled, loop, before)) is not None:
                        swaps.append((load, held))
                    elif steps <= variables_in(spelled):
                        slot = self._slot(load, loop, loop.layout)
                        early.append(Store(slot, loop.vars, load, span=stmt.span))
                        swaps.append((load, slot.load(loop.vars)))
                if isinstance(stmt, Let):
                    names[stmt.var] = substitute(stmt.value, names)
                    early.append(stmt)
                late.append(swap_loads(stmt, swaps))
            return _Split(tuple(early), tuple(late))

        found = visit(loop.body, {}, [])
        stores: dict[Stmt, Block] = {stmt: (stmt,) for stmt in find(found.early, Store)}
        if stores:
            body = slice_for(found.early, stores, private_arrays=False)
            before.append(self._fetch(replace(loop, body=body)))
        return _Split(tuple(before), (replace(loop, body=found.late),))

    def _shared_by_iterations(self, load: Expr, loop: Parallel, early: list[Stmt]) -> Expr | None:
        """Fetch a box that is smaller than the loop, such as the scales of its rows."""
        window = window_of(element(buffer_of(load), load.indices), loop, self._draft.facts)
        if not (window and loop.layout) or prod(window.box.extents) == prod(loop.extents):
            return None
        box, place = window.box, window.place
        if not box.shape:
            return self._scalar(load_from(box, ()), loop, early)
        layout = push(loop, loop.layout, place, box.shape, gaps=False)
        access = read(element(box.buffer, place))
        if not layout or not is_local(loop, loop.layout, access, layout, {}):
            return None
        slot = self._slot(load, loop, layout)
        early.append(self._fetch(fill(slot, lambda *at: load_from(box, at), loop.span, layout)))
        self._draft.facts.learn(early[-1:])
        return slot.load(place)

    def _scalar(self, load: Expr, host: Stmt, early: list[Stmt]) -> Expr:
        slot = self._slot(load, host, None)
        early.append(self._fetch(Store(slot, (const(0),), load, span=host.span)))
        return slot.load([0])

    def _loads(self, stmt: Let | Store) -> list[Expr]:
        """Those of its value that differ from trip to trip, and may be made early."""
        every = loads_in(stmt.value)
        inner = [x for load in every for index in load.indices for x in loads_in(index)]
        return [x for x in every if not any(same(x, y) for y in inner) and self._is_early(x)]

    def _is_early(self, load: Expr) -> bool:
        for tensor in map(buffer_of, loads_in(load)):
            if tensor.root.address is not None or tensor.descriptor or tensor.patches:
                return False
        if any(self._draft.facts.bounds(each)[0] <= 0 for each in divisors_in(load)):
            return False
        is_global = buffer_of(load).scope == "global"
        return is_global and self._moving.of(load) and not self._changing.of(load)

    def _fetch(self, stmt: Stmt) -> Stmt:
        self._fetches.add(stmt)
        return stmt

    def _slot(self, load: Expr, host: Stmt, layout: Layout | None) -> Buffer:
        tensor = buffer_of(load)
        slot = Buffer(f"{tensor.name}_ahead", (1,), tensor.dtype, "local", host.span)
        slot = replace(slot, shape=layout.shape, scope="fragment") if layout else slot
        self._slots[slot] = layout
        return slot

    def _copy_of(self, slot: Buffer) -> Buffer:
        copy = self._draft.like(slot)
        if layout := self._slots[slot]:
            self._draft.layouts[copy] = layout
        return copy
