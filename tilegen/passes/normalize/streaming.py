"""Brings the many spellings of a kernel that only streams to one: straight code on fragments."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilegen.hardware.dtypes import packed_bits
from tilegen.ir.effects import Access, accesses, own_accesses, touched
from tilegen.ir.expr import SIGNED, Expr, const, constant, dtype_of, map_loads, same
from tilegen.ir.nodes import (
    Block,
    Buffer,
    Copy,
    For,
    If,
    Let,
    Parallel,
    Reduce,
    Region,
    Stmt,
    Store,
    buffer_of,
)
from tilegen.ir.walk import (
    blocks,
    contains,
    find,
    map_operands,
    rewrite,
    substitute_in,
    swap_buffers,
    walk,
)
from tilegen.passes.analysis.lifetimes import lifetimes
from tilegen.passes.analysis.occupancy import Roles
from tilegen.passes.analysis.statements import jumps_out
from tilegen.passes.analysis.streaming import only_streams
from tilegen.passes.program import Draft, TileProgram

#: What such tiles may take of a thread's registers at once: so many, or this share if nothing
#: spills. ptxas often keeps 16-bit values widened, which doubles that.
_FEW_REGISTERS, _REGISTER_SHARE = 32, 0.38
#: The barriers of a ring cost more than a trip does, if that loads no more than this for a thread.
_SMALL_TRIP_BITS = 256


def inline_single_trips(program: TileProgram) -> TileProgram:
    """Replace a loop of one trip by its body, if it is around another or the kernel only streams.

    Needs `predicate_divergent_code`.
    Guarantees that such a kernel gets no ring and no role for loads that cannot run ahead, and that
    a pipelined loop is not taken for one that is entered again.

        for k < 1 stages=2                =>    copy X[0 * 512 :+ 512] -> x
          copy X[k * 512 :+ 512] -> x
    """

    def inline(stmt: Stmt) -> Block:
        if not isinstance(stmt, For) or constant(stmt.extent) != 1 or jumps_out(stmt.body):
            return (stmt,)
        is_outer = not stmt.stages and any(loop.stages for loop in find(stmt.body, For))
        if stmt.schedule or stmt.order or not (streams or is_outer):
            return (stmt,)
        return substitute_in(stmt.body, {stmt.var: const(0, dtype_of(stmt.var))})

    streams = only_streams(program)
    return program.with_body(rewrite(program.body, inline))


def join_short_rows(program: TileProgram) -> TileProgram:
    """See a last dimension of a few elements, each of which is named, as part of the one before.

    Needs `simplify`.
    Guarantees that the pairs of a kernel that only streams can be moved in vectors.

        Y[j, 0] = X[j, 1]    =>    Y[j * 2] = X[j * 2 + 1]      (views of the same tensors)
    """
    if not only_streams(program):
        return program
    draft, views = Draft.of(program), dict[Buffer, Buffer]()
    uses = [(stmt, access.region) for stmt in walk(draft.body) for access in own_accesses(stmt)]
    others = {place.buffer for stmt, place in uses if not _is_of_a_short_row(draft, stmt, place)}
    for tensor in dict.fromkeys(place.buffer for _, place in uses):
        if tensor not in others:
            *outer, rows, length = tensor.shape
            views[tensor] = draft.keep(
                replace(tensor, shape=(*outer, rows * length), base=tensor.root)
            )

    def joined(tensor: Buffer, indices: Sequence[Expr]) -> tuple[Expr, ...]:
        *outer, row, column = indices
        return (*outer, row * tensor.shape[-1] + constant(column))

    def load(node: Expr) -> Expr:
        view = views.get(tensor := buffer_of(node))
        return view.load(joined(tensor, list(node.indices))) if view else node

    def change(stmt: Stmt) -> list[Stmt]:
        stmt = map_operands(stmt, lambda expr: map_loads(expr, load))
        if isinstance(stmt, Store) and stmt.buffer in views:
            stmt = replace(
                stmt, buffer=views[stmt.buffer], indices=joined(stmt.buffer, stmt.indices)
            )
        return [stmt]

    return draft.finish(rewrite(draft.body, change)) if views else program


def _is_of_a_short_row(program: TileProgram, stmt: Stmt, place: Region) -> bool:
    tensor = place.buffer
    if tensor.scope != "global" or tensor.strides or tensor.descriptor or len(tensor.shape) < 2:
        return False
    *_, rows, length = (size if isinstance(size, int) else 0 for size in tensor.shape)
    *_, row, column = place.starts
    is_named = isinstance(stmt, Let | Store) and constant(column) in range(length)
    is_inside = dtype_of(row) in SIGNED and all(program.facts.within(row, min(rows, 2**28)))
    return length in (2, 4) and is_named and is_inside


def keep_tiles_in_registers(program: TileProgram) -> TileProgram:
    """Turn a shared tile into a fragment, if the kernel only streams, reduces rows, and uses the
    tile only element for element. That saves its passes through shared memory, and its barriers.

    Needs `predicate_divergent_code`.
    Guarantees that a tile stays shared if it has the author's layout, or is worth its ring.

        copy X[row, 0 :+ 512] -> x           (x is shared)
        parallel j: s[j] += x[j]       =>    the same, and x is a fragment
    """
    if not contains(program.body, Reduce) or not only_streams(program):
        return program
    draft, threads = Draft.of(program), program.block.count
    share = _REGISTER_SHARE * (program.options.held_tiles is not False)
    room = max(_FEW_REGISTERS, share * Roles(threads).entry_registers)
    staying = {*_shared_for_a_reason(program.body), *program.layouts}
    for loop in (loop for loop in find(program.body, For) if loop.stages > 1):
        tiles = [tile for tile in touched(loop) if tile.scope == "shared"]
        bits = sum(tile.size * packed_bits(tile.dtype) for tile in tiles)
        if loop.schedule or loop.order or bits > _SMALL_TRIP_BITS * threads:
            staying.update(tiles)
    fragments: dict[Buffer, Buffer] = {}
    #: The registers that they take, at each statement.
    taken = Counter[int]()
    for tile, life in lifetimes(program.body).items():
        if tile.scope != "shared" or tile in staying or packed_bits(tile.dtype) < 8:
            continue
        registers = -(-tile.size * packed_bits(tile.dtype) // (32 * threads))
        more = taken + Counter(dict.fromkeys(range(life.first, life.last + 1), registers))
        if max(more.values()) <= room:
            taken = more
            fragments[tile] = draft.like(tile, scope="fragment")
            why = "since it is only used element for element"
            draft.note("layout", f"{tile.name} is kept in registers, {why}", tile.span)
    if max(taken.values(), default=0) > _FEW_REGISTERS:
        draft.applied.add("held_tiles")
    return draft.finish(swap_buffers(stmt, fragments) for stmt in program.body)


def _shared_for_a_reason(block: Block) -> Iterator[Buffer]:
    for stmt in block:
        if isinstance(stmt, Parallel):
            yield from (a.buffer for a in accesses(stmt) if not _is_own_element(a, stmt))
        elif isinstance(stmt, Copy | Reduce):
            yield from (a.buffer for a in accesses(stmt) if not _is_whole(a))
        elif isinstance(stmt, If | For):
            yield from (access.buffer for access in own_accesses(stmt))
            for inner in blocks(stmt):
                yield from _shared_for_a_reason(inner)
        else:
            yield from touched(stmt)


def _is_whole(access: Access) -> bool:
    return access.region.is_whole and not access.region.buffer.base and not access.atomic


def _is_own_element(access: Access, loop: Parallel) -> bool:
    """Whether iteration (i, j) uses element [i, j]; or only reads element [i], or [j]."""
    tile, unused = access.region.buffer, dict(zip(loop.vars, loop.extents, strict=True))
    order = [index for index in access.region.starts if constant(index) != 0]
    sizes = [1 if constant(index) == 0 else unused.pop(index, 0) for index in access.region.starts]
    if tile.base or access.atomic or sizes != list(map(constant, tile.shape)):
        return False
    in_order = same(order, [var for var in loop.vars if var not in unused])
    return in_order and not (access.writes and max(unused.values(), default=1) > 1)
