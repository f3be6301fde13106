"""Puts the block scales of an MMA in the order in which `tcgen05.cp` copies them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import gcd

from tvm import tirx

from tilegen.emitters.mma.protocol import InChunks
from tilegen.hardware.targets import Threads
from tilegen.ir.effects import access_counts, accesses, own_accesses, reads, replaces
from tilegen.ir.expr import (
    Expr,
    Var,
    cast,
    constant,
    dtype_of,
    loads_in,
    substitute,
    variable,
    variables_in,
)
from tilegen.ir.facts import Facts
from tilegen.ir.nodes import Block, Buffer, Copy, For, Let, Parallel, Region, Stmt, Store
from tilegen.ir.walk import find, map_blocks, substitute_in, walk
from tilegen.layout.core import LANE, REG, WARP, Digit, Layout
from tilegen.layout.shared import CHUNK_ROWS, CHUNK_SCALES, scale_chunks
from tilegen.passes.analysis.sites import threads_inside
from tilegen.passes.analysis.windows import load_from
from tilegen.passes.mma.matrices import Operand, mma_operands
from tilegen.passes.mma.scale_loads import Fill, ScaleLoads
from tilegen.passes.nodes import Mma
from tilegen.passes.program import Draft, TileProgram


def stage_scales(program: TileProgram) -> TileProgram:
    """Give each MMA that copies its own scales a tile of chunks to copy, and tensor memory for it.

    If only such MMAs read the author's tile, whatever fills it fills the chunks instead. What that
    reads from a tensor comes by TMA; see `scale_loads`.

    Needs `split_live_ranges`, so that a tile which is filled twice is two tiles.
    Guarantees that scales which a plan wants `InChunks` are whole tiles of whole chunks.

        copy S[row :+ 128, k * 4 :+ 4] -> s          copy S[row :+ 128, k // 8 * 32 :+ 32] -> box
        mma c += a @ b scales=(s, ...)         =>    s_chunks[i, j] = box[i, k * 4 % 32 + j]
                                                     mma c += a @ b scales=(s_chunks, ...)
    """
    if not any(map(_chunked, find(program.body, Mma))):
        return program
    draft = Draft.of(program)
    body = _Stager(draft).block(program.body, program.block, None)
    return draft.finish(body)


def _chunked(mma: Mma) -> list[tuple[Operand, InChunks]]:
    pairs = zip(mma_operands(mma)[3:], (mma.plan.scale_a, mma.plan.scale_b), strict=False)
    return [(scales, place) for scales, place in pairs if isinstance(place, InChunks)]


class _Stager:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._loads = draft, ScaleLoads(draft)
        self._fills = dict(_forwarded_fills(draft.body))
        #: What takes the place of each tile that such a statement filled.
        self._chunks: dict[Buffer, Region] = {}
        #: The MMAs of one line, when it is unrolled, take turns in one tile of tensor memory.
        self._copies: dict[object, Region] = {}

    def block(self, block: Block, threads: Threads, loop: For | None) -> Block:
        """`loop` is the innermost pipelined one around the block."""
        result: list[Stmt] = []
        for stmt in block:
            if stmt in self._fills:
                tile, fill = self._fills[stmt]
                self._chunks[tile] = self._stage(fill, threads, loop, result)
            elif isinstance(stmt, Mma) and _chunked(stmt):
                result.append(self._mma(stmt, threads, result))
            else:
                inner = threads_inside(stmt, threads)
                around = stmt if isinstance(stmt, For) and stmt.stages else loop
                result.append(map_blocks(stmt, partial(self.block, threads=inner, loop=around)))
        return tuple(result)

    def _mma(self, mma: Mma, threads: Threads, before: list[Stmt]) -> Mma:
        assert mma.scales
        regions, copies = [], []
        for side, (scales, place) in enumerate(_chunked(mma)):
            tile, steps = scales.region.buffer, (variable("i"), variable("j"))
            fill = _fill(scales, place, steps, scales.load(*steps), mma)
            regions.append(self._chunks.get(tile) or self._stage(fill, threads, None, before))
            if (key := (mma.span, threads, side, place)) not in self._copies:
                copy = Buffer(f"{tile.name}_copy", place.layout.shape, tile.dtype, "tmem", mma.span)
                self._draft.layouts[self._draft.keep(copy)] = place.layout
                self._copies[key] = copy.whole()
            copies.append(self._copies[key])
        chunks = replace(mma.scales, a=regions[0], b=regions[1])
        return replace(mma, scales=chunks, scale_copies=tuple(copies))

    def _stage(self, fill: Fill, threads: Threads, loop: For | None, result: list[Stmt]) -> Region:
        draft = self._draft
        for var, extent in zip(fill.steps, fill.shape, strict=True):
            draft.facts.count(var, extent)
        if loop and (direct := self._loads.in_chunks(fill)):
            result.append(direct[0])
            return direct[1]
        copies, value = self._loads.through_boxes(fill, loop) if loop else ((), fill.value)
        tile = draft.keep(
            Buffer(fill.name, fill.padded_shape, dtype_of(value), "shared", fill.span)
        )
        draft.layouts[tile] = scale_chunks(*fill.padded_shape)
        # The padding multiplies zeros, or nothing. It must only be no NaN that the row lacks.
        steps = variable("i"), variable("j")
        nearest = {
            old: tirx.Min(new, extent - 1) if extent < padded else new
            for old, new, extent, padded in zip(
                fill.steps, steps, fill.shape, fill.padded_shape, strict=True
            )
        }
        body = substitute_in((*fill.lets, Store(tile, steps, value, span=fill.span)), nearest)
        in_registers = any(buffer.scope == "fragment" for buffer in reads(*body))
        lay_out = _in_boxes if _reads_down_columns(value, fill, draft.facts) else _by_rows
        layout = None if in_registers else lay_out(fill.padded_shape, threads.warps)
        result += *copies, Parallel(steps, fill.padded_shape, body, layout, span=fill.span)
        draft.facts.learn_from(result[-1])
        return tile.whole()


def _fill(scales: Operand, place: InChunks, steps: tuple[Var, Var], value: Expr, by: Stmt) -> Fill:
    rows, count = place.layout.shape
    padded = -(-rows // CHUNK_ROWS) * CHUNK_ROWS, count
    name, shape = f"{scales.region.buffer.name}_chunks", (scales.rows, scales.columns)
    return Fill(name, steps, shape, padded, value, by.span)


def _forwarded_fills(body: Block) -> Iterator[tuple[Stmt, tuple[Buffer, Fill]]]:
    """The statements that fill a tile which only serves as scales, and is written nowhere else."""
    wanted = [pair for mma in find(body, Mma) for pair in _chunked(mma) if pair[0].region.is_whole]
    uses, as_scales = access_counts(*body), Counter(scales.region.buffer for scales, _ in wanted)
    seen: set[Buffer] = set()
    for stmt in walk(body):
        for tile in replaces(stmt) if isinstance(stmt, Copy | Parallel) else ():
            own = [pair for pair in wanted if pair[0].region.buffer is tile]
            is_alone = uses[tile] == as_scales[tile] + 1 and tile not in seen
            if is_alone and len({place.layout.shape for _, place in own}) == 1:
                (scales, place), steps = own[0], (variable("i"), variable("j"))
                if found := _stored(stmt, scales, steps):
                    fill = _fill(scales, place, steps, found[1], stmt)
                    yield stmt, (tile, fill._replace(lets=found[0]))
        seen.update(access.buffer for access in own_accesses(stmt))


def _stored(
    stmt: Stmt, scales: Operand, steps: tuple[Var, Var]
) -> tuple[tuple[Let, ...], Expr] | None:
    """What the statement looks up and stores for a row and a column, if it does nothing else."""
    if isinstance(stmt, Copy):
        moving = zip(steps, (scales.rows, scales.columns), strict=True)
        place = [step for step, extent in moving if extent > 1]
        return None if stmt.asynchronous else ((), load_from(stmt.src, place))
    assert isinstance(stmt, Parallel)
    *lets, store = stmt.body
    if stmt.layout or not isinstance(store, Store) or not all(type(s) is Let for s in lets):
        return None
    indices = (store.indices[dim] for dim in scales.dims)
    values = {
        index: cast(step, dtype_of(index))
        for index, step in zip(indices, steps, strict=True)
        if constant(index) is None
    }
    if values.keys() != set(stmt.vars):
        return None
    kept = []
    for let in find(lets, Let):
        value = substitute(let.value, values)
        if loads_in(value) and _is_index(let.var, stmt):
            kept.append(replace(let, value=value))
        else:
            values[let.var] = value
    return tuple(kept), substitute(store.value, values)


def _is_index(var: Var, loop: Parallel) -> bool:
    return any(var in variables_in(at) for each in accesses(loop) for at in each.region.starts)


def _reads_down_columns(value: Expr, fill: Fill, facts: Facts) -> bool:
    """Whether the scales are made from bytes that lie side by side for neighbouring rows."""
    row = fill.steps[0]
    ends = (load.indices[-1] for load in loads_in(value) if row in variables_in(load))
    steps = {facts.value(substitute(end, {row: row + 1}) - end) for end in ends}
    return steps == {1} and fill.shape == fill.padded_shape and fill.shape[1] % CHUNK_SCALES == 0


def _by_rows(shape: tuple[int, int], warps: int) -> Layout:
    """A warp takes 8 rows in each quarter of a chunk, whose words fill one line of banks."""
    rows, count = shape
    width = gcd(count, 4 * CHUNK_SCALES)
    (eights, chunks, vectors), idle = _dealt((4, rows // CHUNK_ROWS, count // width), warps, width)
    row = [*chunks, Digit(4, 8, LANE), *eights, Digit(8, 1, LANE)]
    return Layout([row, [*vectors, Digit(width, 1, REG)]], [idle])


def _in_boxes(shape: tuple[int, int], warps: int) -> Layout:
    """A warp takes a chunk, and each lane turns 4 x 4 bytes of it, so both sides move words."""
    rows, count = shape
    side = CHUNK_SCALES
    (across, down), idle = _dealt((count // side, rows // CHUNK_ROWS), warps, side * side)
    row = [*down, Digit(CHUNK_ROWS // side, 1, LANE), Digit(side, side, REG)]
    return Layout([row, [*across, Digit(side, 1, REG)]], [idle])


def _dealt(extents: Sequence[int], warps: int, held: int) -> tuple[list[list[Digit]], Digit]:
    """The digits that share out each extent among the warps, and that of the warps left over.

    What the warps cannot take goes to the registers that follow the first `held`.
    """
    dealt, busy = [], 1
    for extent in extents:
        across = gcd(extent, warps // busy)
        dealt.append([Digit(extent // across, held, REG), Digit(across, busy, WARP)])
        held, busy = held * extent // across, busy * across
    return dealt, Digit(warps // busy, busy, WARP)
