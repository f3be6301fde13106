"""Persistent blocks for kernels that only stream.

A block that keeps a wide row in registers loads nothing while it reduces that row, and few such
blocks fit a multiprocessor. DRAM stays busy only if the next row is on its way meanwhile.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from math import gcd, prod

from tvm import tirx

from tilegen.emitters.copy.protocol import TmaPlan
from tilegen.emitters.storage import VECTOR_BITS, global_run
from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.machine import LINE_BYTES
from tilegen.hardware.targets import LONGEST_BOX
from tilegen.ir.effects import element, touched, writes
from tilegen.ir.expr import (
    Expr,
    cast,
    const,
    constant,
    dtype_of,
    loads_in,
    variable,
    variables_in,
    widened,
)
from tilegen.ir.nodes import Block, Buffer, Copy, For, Let, Parallel, Region, Stmt, Store, buffer_of
from tilegen.ir.walk import contains, find
from tilegen.layout.core import REG, Layout
from tilegen.passes.analysis.occupancy import blocks_by_registers, shared_share
from tilegen.passes.analysis.statements import is_load
from tilegen.passes.analysis.streaming import most_tiles, only_streams
from tilegen.passes.analysis.tma import tma_plan
from tilegen.passes.analysis.windows import Window, is_same_box, swap_loads, window_of
from tilegen.passes.layout.swizzles import boxed_layout
from tilegen.passes.nodes import Fold, TileLoop
from tilegen.passes.options import wanted
from tilegen.passes.program import Draft, TileProgram

_STAGES = 2
#: With more blocks than this on a multiprocessor, some are always loading.
_FEW_BLOCKS = 5
#: The most boxes that a thread issues beside its other work.
_MOST_BOXES = 4
#: What the barriers and the partial results of reductions may take.
_SMALL_BYTES = 2048


def stream_tiles(program: TileProgram) -> TileProgram:
    """Let each resident block loop over the tiles, and load the next while it works on this one.

    Needs `lay_out_shared`, to know what each block holds in registers and in shared memory.
    Guarantees that only tensors that the kernel never writes are loaded early. The block issues
    the loads itself, since a producer role would take the registers of a resident block.

        kernel grid=(M, 1, 1)                 for wave < this block's tiles stages=2
          parallel j: x[j] = X[bx, j]    =>     let bx = block + wave * workers
          ...                                   copy X[bx, 0 :+ N] -> X_staged
                                                parallel j: x[j] = X_staged[j]
                                                ...
    """
    options = program.options
    if options.persistent is False or not options.extra_tiles or options.most_stages == 1:
        return program
    if program.kernel.panel or options.panel or not only_streams(program):
        return program
    loops = find(program.body, For)
    if any(loop.stages for loop in loops):
        return program
    # ptxas takes about half as many again, for values on their way in and out.
    blocks = blocks_by_registers(program.block.count, _held_registers(program) * 3 // 2 + 16)
    is_even = all(constant(loop.extent) is not None for loop in loops)
    pays = contains(program.body, Fold) and blocks <= _FEW_BLOCKS and is_even
    if not wanted(options.persistent, pays):
        return program
    draft = Draft.of(program)
    body = _through_shared_memory(draft, _inputs(draft))
    once = tuple(stmt for stmt in body if _is_for_all_tiles(draft, stmt))
    loads = [stmt for stmt in body if isinstance(stmt, Copy) and is_load(stmt) and stmt not in once]
    if why := _why_not(draft, body, loads, 1 if options.persistent else -(-blocks // 2)):
        draft = Draft.of(program)
        draft.note("schedule", f"no block loads its next tile early: {why}", draft.kernel.span)
        return draft.finish(program.body)
    each = (_by_few_boxes(draft, s) if s in loads else s for s in body if s not in once)
    return _over_tiles(draft, once, tuple(each))


def _is_for_all_tiles(program: TileProgram, stmt: Stmt) -> bool:
    """Whether it loads a fixed box, such as a norm's weights, into a tile that then stays so."""
    if not (isinstance(stmt, Copy) and is_load(stmt)) or stmt.src.buffer.scope != "global":
        return False
    tensor, starts = stmt.src.buffer.root, (*stmt.src.starts, *stmt.dst.starts)
    is_fixed = tensor.address is None and None not in map(constant, starts)
    others = writes(*(other for other in program.body if other is not stmt))
    return is_fixed and others.isdisjoint({tensor, *writes(stmt)})


def _why_not(program: TileProgram, body: Block, loads: list[Copy], blocks: int) -> str:
    if not loads or not all(_can_load_early(program, load.src) for load in loads):
        return "that takes a box with aligned rows, of a tensor that the kernel does not write"
    tiles = [tile for tile in touched(*body) if tile.scope == "shared"]
    tiles += [load.dst.buffer for load in loads] * (_STAGES - 1)
    size = sum(tile.size * packed_bits(tile.dtype) // 8 for tile in tiles)
    if size + _SMALL_BYTES > shared_share(program, blocks):
        return f"it would need {size} bytes of shared memory"
    return ""


def _held_registers(program: TileProgram) -> int:
    """The most that a thread keeps of its fragments across a reduction."""
    body, most = program.body, 0
    for n in (n for n, stmt in enumerate(body) if contains([stmt], Fold)):
        kept = touched(*body[:n]).keys() & touched(*body[n + 1 :]).keys()
        fragments = (buffer for buffer in kept if buffer.scope == "fragment")
        bits = sum(program.layouts[f].extent(REG) * packed_bits(f.dtype) for f in fragments)
        most = max(most, bits // 32)
    return most


def _per_vector(tensor: Buffer) -> int:
    return VECTOR_BITS // packed_bits(tensor.dtype)


def _can_load_early(program: TileProgram, box: Region) -> bool:
    """Whether the box is constant, moves with the grid, and comes in pieces of 16 bytes."""
    tensor, facts = box.buffer, program.facts
    if tensor.scope != "global" or tensor.root in program.written or tensor.descriptor:
        return False
    width = _per_vector(tensor)
    if packed_bits(tensor.dtype) < 8 or global_run(tensor, facts) != (len(box.extents) - 1, width):
        return False
    used = set().union(*map(variables_in, box.starts))
    moves = not used.isdisjoint(program.kernel.blocks) and program.kernel.thread not in used
    ends = box.starts[-1], box.extents[-1], tensor.shape[-1]
    return moves and all(facts.divides(width, end) for end in ends)


@dataclass(frozen=True)
class _Input:
    """A box of a tensor, and the loads with which loops read all of it."""

    box: Region
    reads: list[tuple[Parallel, Expr, Window]] = field(default_factory=list)


def _inputs(program: TileProgram) -> list[_Input]:
    inputs: list[_Input] = []
    for loop in (stmt for stmt in program.body if isinstance(stmt, Parallel)):
        values = (stmt.value for stmt in loop.body if isinstance(stmt, Let | Store))
        for load in (load for value in values for load in loads_in(value)):
            window = window_of(element(buffer_of(load), load.indices), loop, program.facts)
            is_whole = window and prod(window.box.extents) == prod(loop.extents)
            if window and is_whole and _can_load_early(program, window.box):
                if not (known := [each for each in inputs if is_same_box(each.box, window.box)]):
                    inputs.append(_Input(window.box))
                (known or inputs)[-1].reads.append((loop, load, window))
    return inputs


def _through_shared_memory(draft: Draft, inputs: list[_Input]) -> Block:
    before: dict[Stmt, list[Stmt]] = defaultdict(list)
    swaps: dict[Stmt, list[tuple[Expr, Expr]]] = defaultdict(list)
    for each in inputs:
        first, tensor, box = each.reads[0][0], each.box.buffer, _folded(draft, each.box)
        tile = Buffer(f"{tensor.name}_staged", box.shape, tensor.dtype, "shared", first.span)
        if box is each.box:
            uses = [(element(tile, window.place), loop) for loop, _, window in each.reads]
            view, draft.layouts[draft.keep(tile)] = tile, boxed_layout(draft, tile, uses, tma=False)
        else:
            view = draft.keep(replace(tile, shape=each.box.shape, base=draft.keep(tile)))
            draft.layouts[tile] = Layout.dense(box.shape)
        before[first].append(Copy(box, tile.whole(), span=first.span))
        for loop, load, window in each.reads:
            swaps[loop].append((load, view.load(window.place)))
    changed = ((*before[s], swap_loads(s, swaps[s]) if swaps[s] else s) for s in draft.body)
    return tuple(stmt for group in changed for stmt in group)


def _folded(draft: Draft, box: Region) -> Region:
    """The box, with a long row seen as a matrix, which TMA takes in one instruction."""
    tensor, (*rows, start), (*heights, length) = box.buffer, box.starts, box.extents
    size = constant(tensor.shape[-1]) or 1
    common, step = gcd(size, length, draft.facts.divisor(start)), _per_vector(tensor)
    width = next((n for n in range(LONGEST_BOX, 0, -step) if common % n == 0), 1)
    is_long = length > LONGEST_BOX and width * packed_bits(tensor.dtype) >= 8 * LINE_BYTES
    if not (is_long and draft.target.has_tma and tensor.strides is None):
        return box
    shape = *tensor.shape[:-1], size // width, width
    view = draft.keep(replace(tensor, shape=shape, base=tensor.root))
    return Region(view, (*rows, start // width, const(0)), (*heights, length // width, width))


def _by_few_boxes(draft: Draft, load: Stmt) -> Stmt:
    assert isinstance(load, Copy)
    plan = tma_plan(draft, load.src, load.dst)
    is_few = isinstance(plan, TmaPlan) and len(plan.boxes) <= _MOST_BOXES
    return load if is_few else replace(load, allow_tma=False)


def _over_tiles(draft: Draft, once: Block, body: Block) -> TileProgram:
    kernel, facts, span = draft.kernel, draft.facts, draft.kernel.span
    sizes = [tirx.max(cast(extent, "int32"), 0) for extent in kernel.grid]
    tiles = prod(sizes, start=const(1))
    if most_tiles(draft) >= 2**31:
        why = f"{span} deals out its grid's tiles, of which there must be fewer than 2^31"
        draft.requirements.append((widened(tiles) < 2**31, why))
    block, workers, wave, tile = map(variable, ("block", "workers", "wave", "tile"))
    facts.count(workers, 2**16, 1)
    facts.count(block, 2**16)
    facts.count(tile, 2**31 - 1)
    names, rest = [Let(tile, block + wave * workers, span=span)], tile
    for axis, (var, size) in enumerate(zip(kernel.blocks, sizes, strict=True)):
        is_last = all(facts.value(other) == 1 for other in sizes[axis + 1 :])
        names.append(Let(var, cast(rest if is_last else rest % size, dtype_of(var)), span=span))
        rest = const(0) if is_last else rest // size
    waves = tirx.max(tiles - 1 - block, 0) // workers + 1
    facts.count(wave, waves)
    draft.applied.add("persistent")
    draft.note("schedule", "persistent: each resident block loops over the grid's tiles", span)
    blocks = block, variable("y"), variable("z")
    return draft.finish(
        (*once, TileLoop(wave, waves, (*names, *body), stages=_STAGES, span=span)),
        kernel=replace(kernel, grid=(tiles, const(1), const(1)), blocks=blocks),
        options=replace(draft.options, warp_roles=False, persistent=None),
        workers=workers,
    )
