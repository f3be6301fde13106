"""Side loads: what a loop of MMAs reads from tensors besides its operands.

A bias, a row of scales or of document numbers is read just where it is needed, so the warps that
multiply wait for L2 in every trip. As a shared tile it can come through the producer's ring.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

from tilegen.emitters.copy.protocol import TmaPlan
from tilegen.emitters.storage import VECTOR_BITS, global_run
from tilegen.emitters.thread.two_wide import expands_codes
from tilegen.hardware.dtypes import packed_bits
from tilegen.ir.effects import element, read, reads
from tilegen.ir.expr import Expr, constant, dtype_of, loads_in, variable, variables_in
from tilegen.ir.nodes import (
    Block,
    Buffer,
    Copy,
    For,
    If,
    Let,
    Parallel,
    Region,
    Stmt,
    Store,
    While,
    buffer_of,
)
from tilegen.ir.walk import (
    blocks,
    bound_by,
    contains,
    expressions,
    find,
    map_blocks,
    walk,
)
from tilegen.layout.core import REG, Layout
from tilegen.passes.analysis.occupancy import may_add_role
from tilegen.passes.analysis.statements import is_load, is_opaque, jumps_out, orders_memory
from tilegen.passes.analysis.taint import Taint, hidden_from_producers
from tilegen.passes.analysis.tma import tma_plan
from tilegen.passes.analysis.windows import Window, is_same_box, load_from, swap_loads, window_of
from tilegen.passes.layout.propagation import is_local, push
from tilegen.passes.layout.room import ring_bytes, spare_shared_bytes, stages_of
from tilegen.passes.layout.swizzles import boxed_layout
from tilegen.passes.nodes import Mma, fill
from tilegen.passes.program import Draft, TileProgram

#: What a thread may hold throughout one loop, of values that no trip changes.
_MOST_HOISTED_REGISTERS = 6


def stage_side_loads(program: TileProgram) -> TileProgram:
    """Copy each box of a tensor that a loop of MMAs reads into a shared tile, and read it there.

    A box that is the same in every trip is read before the loop, into registers if it takes few.
    One that does not start or end at a multiple of 16 bytes, such as a column, is widened.
    The codes and scales of a quantised operand are staged even if TMA cannot address their rows.

    Needs `lay_out_shared`, to know which loads TMA can do and how much memory is taken.
    Guarantees that the producer can load each new tile, and that the tiles in all their stages cost
    no resident block.

        for k < 8 stages=2                   for k < 8 stages=2
          s[i, j] += X[k * 64 + j]     =>      copy X[k * 64 :+ 64] -> X_staged
                                               s[i, j] += X_staged[j]
    """
    if not program.options.extra_tiles or not may_add_role(program, program.body):
        return program
    draft = Draft.of(program)
    stager = _Stager(draft)
    sides = [side for loop in find(program.body, For) for side in stager.sides_of(loop)]
    if not sides:
        return program
    for side in sorted(sides, key=lambda side: side.size):
        stager.take(side)
    return draft.finish(stager.block(program.body))


@dataclass(frozen=True, eq=False)
class _Read:
    #: A parallel loop, or the name of a scalar.
    host: Parallel | Let
    load: Expr
    window: Window


@dataclass(frozen=True, eq=False)
class _Side:
    """The reads of one box by the statements of one block."""

    loop: For
    box: Region
    reads: list[_Read] = field(default_factory=list)

    @property
    def size(self) -> int:
        return prod(self.box.extents) * packed_bits(self.box.buffer.dtype)

    @cached_property
    def is_invariant(self) -> bool:
        changing = {var for stmt in walk([self.loop]) for var in bound_by(stmt)}
        return all(changing.isdisjoint(variables_in(start)) for start in self.box.starts)


class _Stager:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._room = draft, spare_shared_bytes(draft)
        self._hoisted: dict[For, int] = defaultdict(int)
        self._before: dict[Stmt, list[Stmt]] = defaultdict(list)
        #: For each statement, its loads and what stands for them.
        self._swaps: dict[Stmt, list[tuple[Expr, Expr]]] = defaultdict(list)

    @cached_property
    def _hidden(self) -> Taint:
        return hidden_from_producers(self._draft, self._draft.body)

    def sides_of(self, loop: For) -> list[_Side]:
        if not stages_of(self._draft, loop) or not contains(loop.body, Mma) or jumps_out(loop.body):
            return []
        if any(is_opaque(stmt) or orders_memory(stmt) for stmt in walk(loop.body)):
            return []
        sides = list(self._sides_in(loop, loop.body))
        return sides if sides and any(map(self._is_produced, walk(loop.body))) else []

    def _is_produced(self, stmt: Stmt) -> bool:
        if not is_load(stmt) or reads(stmt) & self._draft.written:
            return False
        target, is_copy = self._draft.target, isinstance(stmt, Copy) and stmt.allow_tma
        plan = tma_plan(self._draft, stmt.src, stmt.dst) if isinstance(stmt, Copy) else None
        has_way = target.has_wgmma or target.has_tcgen05 or (is_copy and isinstance(plan, TmaPlan))
        return has_way and not any(map(self._hidden.reaches, walk([stmt])))

    def _sides_in(self, loop: For, block: Block) -> Iterator[_Side]:
        sides: list[_Side] = []
        for stmt in block:
            if isinstance(stmt, If):
                yield from (side for inner in blocks(stmt) for side in self._sides_in(loop, inner))
            for found in self._reads(stmt) if isinstance(stmt, Parallel | Let) else ():
                box = found.window.box
                if not (known := [side for side in sides if is_same_box(side.box, box)]):
                    sides.append(_Side(loop, box))
                (known or sides)[-1].reads.append(found)
        yield from sides

    def _reads(self, host: Parallel | Let) -> Iterator[_Read]:
        draft, loop = self._draft, host if isinstance(host, Parallel) else None
        loads = [x for stmt in walk([host]) for e in expressions(stmt) for x in loads_in(e)]
        loads = [load for load in loads if self._is_constant(buffer_of(load))]
        # A loop that only fills a tile from tensors runs ahead by itself.
        alone = is_load(host) and all(buffer.scope == "global" for buffer in reads(host))
        if not loads or alone or (isinstance(host, Let) and self._steers(host)):
            return
        draft.facts.learn([host])
        for load in loads:
            if window := window_of(element(buffer_of(load), load.indices), loop, draft.facts):
                yield _Read(host, load, window)

    def _is_constant(self, tensor: Buffer) -> bool:
        plain = tensor.scope == "global" and tensor.root.address is None and not tensor.descriptor
        return plain and tensor.root not in self._draft.written and packed_bits(tensor.dtype) >= 4

    def _steers(self, name: Let) -> bool:
        """Whether an added role may need the scalar, which it could not read from a tile."""
        if "float" not in dtype_of(name.var):
            return True
        taint = Taint(self._draft.body, [name.var], [], lambda stmt: False)
        roles = (s for s in walk(self._draft.body) if isinstance(s, Copy | Mma | For | While))
        return any(map(taint.reaches, roles))

    def take(self, side: _Side) -> None:
        if not (side.is_invariant and self._hoist(side)):
            self._stage(side)

    def _hoist(self, side: _Side) -> bool:
        """Read the box into registers before the loop, if it takes only a few."""
        box, span = side.box, side.reads[0].host.span
        layout = self._layout_in_registers(side) if box.shape else Layout([[]])
        if not layout:
            return False
        registers = -(-layout.extent(REG) * packed_bits(box.buffer.dtype) // 32)
        if self._hoisted[side.loop] + registers > _MOST_HOISTED_REGISTERS:
            return False
        self._hoisted[side.loop] += registers
        self._draft.note("schedule", f"{box.buffer.name} is read before the loop", span)
        if not box.shape:
            name = variable(box.buffer.name, box.buffer.dtype)
            self._before[side.loop].append(Let(name, box.buffer.load(box.starts), span=span))
            for each in side.reads:
                self._swaps[each.host].append((each.load, name))
            return True
        held = Buffer(f"{box.buffer.name}_held", box.shape, box.buffer.dtype, "fragment", span)
        self._draft.layouts[self._draft.keep(held)] = layout
        loading = fill(held, lambda *place: load_from(box, place), span, layout)
        self._draft.facts.learn([loading])
        self._before[side.loop].append(loading)
        for each in side.reads:
            self._swaps[each.host].append((each.load, held.load(each.window.place)))
        return True

    def _layout_in_registers(self, side: _Side) -> Layout | None:
        """One in which every read finds its element in its own thread."""
        layout = None
        for each in side.reads:
            loop, place = each.host, each.window.place
            assert isinstance(loop, Parallel) and loop.layout
            layout = layout or push(loop, loop.layout, place, side.box.shape, gaps=False)
            access = read(element(side.box.buffer, place))
            if not layout or not is_local(loop, loop.layout, access, layout, {}):
                return None
        return layout

    def _stage(self, side: _Side) -> None:
        draft, tensor, first = self._draft, side.box.buffer, side.reads[0].host
        anchor = side.loop if side.is_invariant else first
        if anchor in self._hidden.controlled or any(map(self._hidden.of, side.box.starts)):
            return
        dim, run = global_run(tensor, draft.facts)
        # An MMA waits for the codes and scales of its operand, so they are worth a role's warps.
        is_operand = draft.target.has_wgmma or draft.target.has_tcgen05
        is_operand &= any(expands_codes(store.value) for store in find([first], Store))
        grain = run if is_operand else VECTOR_BITS // packed_bits(tensor.dtype)
        windows = [each.window.aligned(dim, grain, draft.facts) for each in side.reads]
        box = windows[0].box
        tile = Buffer(f"{tensor.name}_staged", box.shape, tensor.dtype, "shared", first.span)
        uses = [
            (element(tile, window.place), each.host if isinstance(each.host, Parallel) else None)
            for each, window in zip(side.reads, windows, strict=True)
        ]
        layout = draft.layouts[tile] = boxed_layout(draft, tile, uses)
        size = ring_bytes(tile, layout, 1 if side.is_invariant else stages_of(draft, side.loop))
        has_way = is_operand or self._is_free(tma_plan(draft, box, tile.whole()))
        if size > self._room or not has_way:
            del draft.layouts[tile]
            return
        self._room -= size
        draft.keep(tile)
        draft.note("schedule", f"{tensor.name} is read through shared memory", first.span)
        draft.note("layout", f"{tile.name} {layout}", first.span)
        self._before[anchor].append(Copy(box, tile.whole(), span=first.span))
        for each, window in zip(side.reads, windows, strict=True):
            self._swaps[each.host].append((each.load, tile.load(window.place)))

    def _is_free(self, plan: TmaPlan | str) -> bool:
        """Whether there is a plan, and it calls for no further variant of the kernel."""
        if isinstance(plan, str):
            return False
        return constant(plan.condition) == 1 or self._draft.has_other_variant

    def block(self, block: Block) -> Iterator[Stmt]:
        for stmt in block:
            yield from self._before.get(stmt, ())
            if swaps := self._swaps.get(stmt):
                yield swap_loads(stmt, swaps)
            else:
                yield map_blocks(stmt, self.block)
