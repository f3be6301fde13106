"""The epilogue's staging: a fragment goes to global memory through a shared tile.

An MMA leaves each thread a few bytes of each of many rows. Through shared memory they go out by
stmatrix and TMA, or in coalesced 16-byte pieces. TMA can also add them to what is there.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from math import gcd, prod

from tilegen.emitters.mma.warp_grid import round_up
from tilegen.emitters.storage import VECTOR_BITS, global_run
from tilegen.hardware.descriptors import SwizzleMode
from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.targets import WARP_THREADS, Threads
from tilegen.ir.effects import accesses
from tilegen.ir.nodes import Block, Buffer, Copy, For, Parallel, Region, Stmt, While
from tilegen.ir.walk import S, find, map_blocks
from tilegen.layout.core import LANE, REG, WARP
from tilegen.layout.shared import swizzled_tile
from tilegen.passes.analysis.occupancy import plan_roles, shared_share
from tilegen.passes.analysis.packing import pack_tiles
from tilegen.passes.analysis.sites import threads_inside
from tilegen.passes.analysis.statements import is_innermost
from tilegen.passes.analysis.windows import is_same_box, swap_loads
from tilegen.passes.copies.boxes import Outlet, columns_of, outlet_of, tiles_read_by
from tilegen.passes.copies.drains import holds_up_next_tile
from tilegen.passes.copies.scatter import Scatter, scatter_of
from tilegen.passes.copies.selection import bulk_add_targets
from tilegen.passes.copies.slices import Chain, leading_up_to, uses_of_values
from tilegen.passes.nodes import Producer, ThreadGroup, Transfer
from tilegen.passes.program import Draft, TileProgram

#: Slices are whole rows of the widest swizzle.
_SLICE_BITS = 1024
#: An MMA's accumulator has at most so many along a row.
_FEW_LANES = 4
#: Out of tensor memory, narrow slices keep the registers few and the stores flowing. The bytes
#: are for each warpgroup.
_MOST_TRANSFER_BYTES, _MOST_REGISTERS = 32 << 10, 64


def stage_stores(program: TileProgram) -> TileProgram:
    """Stage each store or atomic addition that would be narrow or strided, in slices of columns if
    room is short.

    A slice takes along its load from tensor memory, and the element-wise work that leads up to it.
    A tile of a tensor that this work reads comes in through shared memory too.

    Needs `plan_residency`, for the shared memory that is to spare.
    Guarantees that staging costs no resident block.

        parallel i, j < (128, 128)          parallel i, j < (128, 128)
          C[row + i, j] = c[i, j]     =>      C_staged[i, j] = c[i, j]
                                            copy C_staged -> C[row :+ 128, 0 :+ 128]
    """
    if program.options.staged_stores is False:
        return program
    draft = Draft.of(program)
    return draft.finish(_Stager(draft).block(program.body, program.block, ()))


def _tile_bytes(box: Region, width: int) -> int:
    return round_up(box.shape[0], 8) * width * packed_bits(box.buffer.dtype) // 8


class _Stager:
    def __init__(self, draft: Draft) -> None:
        assert draft.grid
        self._draft, self._grid, body = draft, draft.grid, draft.body
        self._reads = Counter(a.buffer for a in accesses(*body) if a.reads and not a.atomic)
        #: The bytes of the tiles so far that are in use throughout this loop, or by another role.
        self._held = 0
        #: The tiles that a loop's writes to one tensor go through in turn.
        self._turns: dict[object, deque[Buffer]] = {}

    @cached_property
    def _added_to(self) -> set[Buffer]:
        """The tensors that TMA may add to, if every loop that adds to them is staged."""
        loops = find(self._draft.body, Parallel)
        adds = ((loop, o) for loop in loops if (o := outlet_of(loop, self._draft)) and o.adds)
        boxes = [o.box for loop, o in adds if self._is_scattered(loop, o.box, o.dim)]
        return bulk_add_targets(self._draft, list(filter(self._is_aligned, boxes)))

    @cached_property
    def _room_in_loops(self) -> int:
        """While a loop runs, its rings are not free."""
        arena, roles = pack_tiles(self._draft), plan_roles(self._draft, self._draft.body)
        share = shared_share(self._draft, roles.resident_blocks(self._draft, arena))
        return min(self._grid.spare_bytes, share - arena.shared_bytes)

    def block(self, block: Block, threads: Threads, loops: Block) -> Block:
        """`loops` are those around the block."""
        result: list[Stmt] = []
        for stmt in block:
            if isinstance(stmt, Parallel):
                self._stage(result, stmt, threads, block, loops)
            elif isinstance(stmt, ThreadGroup) or (isinstance(stmt, Producer) and not stmt.threads):
                result.append(stmt)
            else:
                held, inner = self._held, threads_inside(stmt, threads)
                around = (*loops, stmt) if isinstance(stmt, For | While) else loops
                result.append(map_blocks(stmt, partial(self.block, threads=inner, loops=around)))
                if isinstance(stmt, For | While) and inner == self._draft.block:
                    self._held = held
        return tuple(result)

    def _is_aligned(self, box: Region) -> bool:
        facts, width = self._draft.facts, VECTOR_BITS // packed_bits(box.buffer.dtype)
        return global_run(box.buffer, facts)[1] == width and facts.divides(width, box.starts[-1])

    def _is_scattered(self, loop: Parallel, box: Region, dim: int) -> bool:
        """Whether staging would turn narrow or strided accesses into wide and coalesced ones."""
        assert loop.layout
        digits, width = loop.layout.dims[dim], VECTOR_BITS // packed_bits(box.buffer.dtype)
        inner, _ = global_run(box.buffer, self._draft.facts)
        run = digits[-1].extent if digits[-1].axis == REG else 1
        lanes = prod(digit.extent for digit in digits if digit.axis == LANE)
        coalesced = (run == width and lanes > 1) or (run > width and lanes > 2)
        if not self._is_aligned(box):  # Accesses stay narrow, and can only gain lanes along a row.
            coalesced = lanes > _FEW_LANES
        threads = loop.layout.extent(WARP) * WARP_THREADS
        large = prod(loop.extents) >= 2 * width * threads and min(loop.extents) >= 8
        is_by_rows = inner == len(box.extents) - 1 and box.extents[-1] % width == 0
        return is_by_rows and large and not coalesced

    def _stage(
        self, result: list[Stmt], loop: Parallel, threads: Threads, block: Block, loops: Block
    ) -> None:
        """Append `loop` to `result`, from whose end it may take statements to slice."""
        outlet = outlet_of(loop, self._draft) or self._scatter(loop, threads)
        leading: Block = ()
        if outlet and any(isinstance(stmt, Transfer) for stmt in result):
            uses = uses_of_values(self._draft.body, block)
            leading = leading_up_to(self._draft, result, loop, uses)
        if not outlet or not self._reads_only_its_own(leading, loop, outlet.box):
            result.append(loop)
            return
        leading = leading if outlet.dim else ()
        chain, new = Chain(self._draft, threads, leading, loop, outlet.dim), list[Stmt]()
        scatter = outlet if isinstance(outlet, Scatter) else None
        possible = scatter or not outlet.adds or outlet.box.buffer in self._added_to
        table_bytes = scatter.rows.size * packed_bits(scatter.rows.dtype) // 8 if scatter else 0
        self._held += table_bytes
        if possible and self._is_scattered(loop, outlet.box, outlet.dim):
            in_role = threads != self._draft.block
            if in_role or (loops and is_innermost(loops[-1])):
                new += self._in_turns(chain, outlet, block)
            if not new and not in_role:
                room = self._room_in_loops if loops and outlet.adds else self._grid.spare_bytes
                new += self._through_one_tile(chain, outlet, room - self._held)
        self._held -= 0 if new else table_bytes
        new = [scatter.find_rows, *new] if new and scatter else new
        result[len(result) - len(leading) :] = new or _unstaged(chain)

    def _scatter(self, loop: Parallel, threads: Threads) -> Scatter | None:
        found = scatter_of(loop, self._draft, threads)
        return found if found and not self._reads[found.box.buffer.root] else None

    def _reads_only_its_own(self, leading: Block, loop: Parallel, box: Region) -> bool:
        """Whether the kernel reads the tensor only to work out the elements that replace those."""
        inputs = tiles_read_by((*leading, loop) if leading else ())
        return self._reads[box.buffer.root] == sum(is_same_box(box, each) for *_, each in inputs)

    def _tile(self, chain: Chain, box: Region, width: int) -> Buffer:
        shape = box.shape[0], width
        draft, tensor, span = self._draft, box.buffer, chain.loop.span
        tile = draft.keep(Buffer(f"{tensor.name}_staged", shape, tensor.dtype, "shared", span))
        bits = packed_bits(tensor.dtype)
        mode = SwizzleMode.widest(shape[-1] * bits // 8)
        assert chain.loop.layout
        # The accumulator of a transposed product has its lanes along the tensor's rows instead.
        is_paired = bits == 32 and chain.dim and chain.loop.layout.dims[1][-1].axis == REG
        # Four lanes write 32 bytes of a row of 4-byte values, which only 32-byte atoms spread over
        # all the banks. TMA stores keep the 16-byte atoms that Hopper can read.
        if mode is SwizzleMode.B128 and is_paired and not draft.target.has_tma:
            mode = SwizzleMode.B128_ATOM32
        elif is_paired and (span_bytes := 4 * _columns_of_a_warp(chain.loop)) > 16:
            # A thread avoids conflicts by reordering its stores within a row of the swizzle.
            mode = SwizzleMode.widest(gcd(span_bytes, 4 * width))
        draft.layouts[tile] = swizzled_tile(shape, bits, mode)
        return tile

    def _report(self, what: str, chain: Chain, width: int) -> None:
        slices = f", in {chain.columns // width} slices" if width < chain.columns else ""
        self._draft.note("schedule", f"{what} is staged{slices}", chain.loop.span)

    def _scattered_inputs(self, chain: Chain) -> list[Region]:
        """Out of tensor memory each thread has a row of its own, so its loads are strided too."""
        boxes: list[Region] = []
        for loop, _, box in tiles_read_by((*chain.leading, chain.loop) if chain.leading else ()):
            if self._is_scattered(loop, box, 1) and not any(is_same_box(box, b) for b in boxes):
                boxes.append(box)
        return boxes

    def _through_one_tile(self, chain: Chain, outlet: Outlet, room: int) -> Iterator[Stmt]:
        """The tile may share memory with any that is not in use meanwhile."""
        box, inputs, span = outlet.box, self._scattered_inputs(chain), chain.loop.span
        if not (width := _width(chain, [box, *inputs], room)):
            inputs, width = [], _width(chain, [box], room)
        if not width:
            return
        if isinstance(outlet, Scatter) and chain.leading:
            # A whole tile's rows at once would keep TMA from the next tile's operands.
            width = _width(chain, [box], _tile_bytes(box, chain.columns) // 4) or width
        self._report(str(outlet), chain, width)
        tile = self._tile(chain, box, width)
        tiles = {each: self._tile(chain, each, width) for each in inputs}
        for each in inputs:
            self._report(f"the load of {each.buffer.name}", chain, width)
        for first, leading, loop in _reading(chain, tiles).slices(width, *tiles.values()):
            for each, held in tiles.items():
                yield Copy(columns_of(each, first, width), held.whole(), span=span)
            yield from (*leading, *outlet.through(tile, loop, first))

    def _in_turns(self, chain: Chain, outlet: Outlet, trip: Block) -> Iterator[Stmt]:
        """A trip's slices take turns in as many tiles as fit, so that TMA reads one while the
        threads fill the next."""
        box, draft = outlet.box, self._draft
        if not (draft.target.has_tma and draft.options.tma) or self._reads[box.buffer.root]:
            return
        if (key := (trip, box.buffer, box.extents, chain.loop.layout)) not in self._turns:
            outlets = (outlet_of(stmt, draft) for stmt in trip if isinstance(stmt, Parallel))
            alike = sum(each.box.buffer is box.buffer for each in outlets if each)
            room = self._room_in_loops - self._held
            halve = alike * _tile_bytes(box, chain.columns) > room
            width = _width(chain, [box], room // (1 + halve)) or _width(chain, [box], room)
            if not width:
                return
            size, count = _tile_bytes(box, width), alike * chain.columns // width
            slots = max(n for n in range(1, room // size + 1) if count % n == 0)
            self._held += slots * size
            self._turns[key] = deque(self._tile(chain, box, width) for _ in range(slots))
        tiles = self._turns[key]
        if (width := int(tiles[0].shape[1])) in chain.widths(width):
            self._report(str(outlet), chain, width)
            for first, leading, loop in chain.slices(width):
                yield from (*leading, *outlet.through(tiles[0], loop, first))
                tiles.rotate(-1)


def _columns_of_a_warp(loop: Parallel) -> int:
    """How many neighbouring columns one warp has."""
    assert loop.layout
    own = takewhile(lambda digit: digit.axis != WARP, reversed(loop.layout.dims[1]))
    return prod(digit.extent for digit in own)


def _width(chain: Chain, boxes: list[Region], room: int) -> int:
    """The most columns with which a slice of each of the boxes fits; 0 if there are none."""
    widths = chain.widths(_SLICE_BITS // packed_bits(boxes[0].buffer.dtype))
    fitting = [n for n in widths if sum(_tile_bytes(box, n) for box in boxes) <= room]
    narrow = (n for n in fitting if chain.leading and _is_narrow(chain, boxes[0], n))
    return next(narrow, fitting[0] if fitting else 0)


def _is_narrow(chain: Chain, box: Region, width: int) -> bool:
    """The next tile's MMAs may have to wait for the first slice and the last; see `drains`."""
    is_urgent = any(holds_up_next_tile(chain.draft, stmt) for stmt in chain.leading)
    is_quick = not is_urgent or 4 * width <= chain.columns
    return is_quick and _tile_bytes(box, width) <= _MOST_TRANSFER_BYTES * chain.threads.warps // 4


def _unstaged(chain: Chain) -> list[Stmt]:
    """Even so, a wide tile leaves tensor memory a slice at a time."""
    widths = chain.widths(_SLICE_BITS // 32) if chain.leading else ()
    few = (width for width in widths if chain.registers(width) <= _MOST_REGISTERS)
    parts = chain.slices(next(few, chain.columns))
    return [stmt for _, leading, loop in parts for stmt in (*leading, loop)]


def _reading(chain: Chain, tiles: dict[Region, Buffer]) -> Chain:
    """The chain with each of these boxes read from its tile."""

    def swapped(loop: S) -> S:
        swaps = [
            (load, tile.load(host.vars))
            for host, load, box in tiles_read_by((loop,))
            for staged, tile in tiles.items()
            if is_same_box(box, staged)
        ]
        return swap_loads(loop, swaps) if swaps else loop

    return replace(chain, leading=tuple(map(swapped, chain.leading)), loop=swapped(chain.loop))
