"""Separates the gathering of narrow values, as from an FP8 cache of pages, from their conversion.

TMA and cp.async move only bytes. A load that also converts would pass through a role's registers.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tvm import tirx

from tilegen.emitters.thread.codes import may_hold_codes
from tilegen.emitters.thread.two_wide import BYTES, expands_codes, is_look_up, stores_in
from tilegen.hardware.dtypes import packed_bits
from tilegen.ir.effects import element, own_accesses, reads, touched, writes
from tilegen.ir.expr import (
    SIGNED,
    Expr,
    Load,
    cast,
    const,
    divisors_in,
    dtype_of,
    is_zero,
    loads_in,
    same,
    substitute,
    variable,
    variables_in,
)
from tilegen.ir.nodes import Block, Buffer, Copy, For, Gemm, Let, Parallel, Stmt, Store, buffer_of
from tilegen.ir.walk import bound_by, contains, expressions, find, rewrite, walk
from tilegen.passes.analysis.contents import reads_only_constants
from tilegen.passes.analysis.statements import has_signals, jumps_out, widens
from tilegen.passes.analysis.windows import swap_loads, window_of
from tilegen.passes.mma.formulas import formulas_after
from tilegen.passes.nodes import fill
from tilegen.passes.program import Draft, TileProgram


def separate_gathered_codes(program: TileProgram) -> TileProgram:
    """Gather an operand's bytes into a tile of their own, and convert them from there.

    Needs `form_thread_groups`.
    Guarantees the same operand, in a form that `feed_quantised_operands` can take to registers.

                                                         parallel i, j: codes[i, j] = K[Table[i], j]
        parallel i, j: k[i, j] = f(K[Table[i], j])  =>   parallel i, j: k[i, j] = f(codes[i, j])
    """
    is_narrow = any(may_hold_codes(buffer.dtype) for buffer in reads(*program.body))
    if not is_narrow or not contains(program.body, Gemm) or has_signals(*program.body):
        return program
    draft = Draft.of(program)

    def change(loop: Stmt) -> list[Stmt]:
        if not isinstance(loop, For) or loop.stages < 2 or loop.order:
            return [loop]
        if not any(map(widens, walk(loop.body))):
            return [loop]
        names, body = _with_named_entries(draft, loop)
        for gemm in (stmt for stmt in loop.body if isinstance(stmt, Gemm)):
            for tile in (gemm.a.buffer, gemm.b.buffer):
                body = _separated(draft, body, tile)
        return [*names, loop if body == loop.body else replace(loop, body=body)]

    return draft.finish(rewrite(program.body, change))


def _with_named_entries(draft: Draft, loop: For) -> tuple[Block, Block]:
    """An entry that picks a whole tile's codes, such as an expert's number, makes no gather.

    It is read before the loop, or else before its statement. The results are those two blocks.
    """
    before, body = list[Stmt](), list[Stmt]()
    changing = {var for stmt in walk([loop]) for var in bound_by(stmt)}
    for stmt in loop.body:
        if not (isinstance(stmt, Parallel) and widens(stmt)):
            body.append(stmt)
            continue
        own, swaps = {var for s in walk([stmt]) for var in bound_by(s)}, list[tuple[Expr, Expr]]()
        for load in (x for s in walk(stmt.body) for e in expressions(s) for x in loads_in(e)):
            is_entry = dtype_of(load) in SIGNED and own.isdisjoint(variables_in(load))
            is_known = reads_only_constants(draft, load) and not divisors_in(load)
            if is_entry and is_known and not any(same(load, old) for old, _ in swaps):
                name = Let(variable(buffer_of(load).name, dtype_of(load)), load, span=stmt.span)
                (before if changing.isdisjoint(variables_in(load)) else body).append(name)
                swaps.append((load, name.var))
        body.append(swap_loads(stmt, swaps) if swaps else stmt)
    return tuple(before), tuple(body)


def _separated(draft: Draft, body: Block, tile: Buffer) -> Block:
    writers = [n for n, stmt in enumerate(body) if tile in writes(stmt)]
    if not (writers and draft.options.extra_tiles) or jumps_out(body):
        return body
    end = writers[-1] + 1
    if _is_written_elsewhere(draft, tile, body):
        return body
    if tile in formulas_after(body[:end], draft.facts):
        return body  # Its codes are a box, which `stage_side_loads` takes.
    is_wide = tile.scope == "shared" and packed_bits(tile.dtype) > 8
    if is_wide and (moved := _moved_as_bytes(draft, body[:end], tile)):
        return *moved, *body[end:]
    if len(writers) == 1 and (parts := _gathered_first(draft, body[end - 1])):
        return *body[: end - 1], *parts, *body[end:]
    return body


def _is_written_elsewhere(program: TileProgram, tile: Buffer, body: Block) -> bool:
    def count(block: Block) -> int:
        return sum(a.writes and a.buffer is tile for s in walk(block) for a in own_accesses(s))

    return count(program.body) != count(body)


def _moved_as_bytes(draft: Draft, block: Block, tile: Buffer) -> Block | None:
    """If all that fills the tile is converted bytes or zero, in however many parts."""
    fills = [s for s in walk(block) if any(a.writes and a.buffer is tile for a in own_accesses(s))]
    if not all(isinstance(s, Store | Copy) and not getattr(s, "add", False) for s in fills):
        return None
    values = [s.value for s in find(fills, Store)]
    values += [s.src.buffer.load(s.src.starts) for s in find(fills, Copy)]
    leaves = [leaf for value in values for leaf in _leaves(value) if not is_zero(leaf)]
    leaves = [leaf for leaf in leaves if not (isinstance(leaf, Load) and buffer_of(leaf) is tile)]
    if not all(isinstance(leaf, Load) and _is_of_bytes(draft, leaf) for leaf in leaves):
        return None
    views = {a.region.buffer for s in fills for a in own_accesses(s) if a.buffer is tile}
    if len(dtypes := set(map(dtype_of, leaves))) != 1 or views != {tile}:
        return None
    codes = draft.like(tile, name=f"{tile.name}_codes", dtype=dtypes.pop())

    def narrowed(value: Expr) -> Expr:
        if isinstance(value, tirx.Select):
            return tirx.Select(value.condition, *map(narrowed, _sides(value)))
        if is_zero(value):
            return const(0, codes.dtype)
        if isinstance(value, tirx.Cast):
            return narrowed(value.value)
        return codes.load(value.indices) if buffer_of(value) is tile else value

    def change(stmt: Stmt) -> list[Stmt]:
        if isinstance(stmt, Store) and stmt in fills:
            return [replace(stmt, buffer=codes, value=narrowed(stmt.value))]
        if isinstance(stmt, Copy) and stmt in fills:
            return [replace(stmt, dst=replace(stmt.dst, buffer=codes))]
        return [stmt]

    widen = fill(tile, lambda *place: cast(codes.load(place), tile.dtype), fills[-1].span)
    draft.facts.learn_from(widen)
    return None if tile in touched(*(block := rewrite(block, change))) else (*block, widen)


def _sides(choice: Expr) -> tuple[Expr, Expr]:
    return choice.true_value, choice.false_value


def _leaves(value: Expr) -> Iterator[Expr]:
    """What it chooses from. Every byte converts exactly to a wider float."""
    if isinstance(value, tirx.Select):
        yield from (leaf for side in _sides(value) for leaf in _leaves(side))
    elif isinstance(value, tirx.Cast) and _is_wide_float(dtype_of(value)):
        yield from _leaves(value.value)
    else:
        yield value


def _is_wide_float(dtype: str) -> bool:
    return "float" in dtype and packed_bits(dtype) > 8


def _is_of_bytes(program: TileProgram, load: Expr) -> bool:
    tensor = buffer_of(load)
    is_constant = tensor.scope == "global" and tensor.root not in program.written
    return is_constant and tensor.dtype in BYTES


def _gathered_first(draft: Draft, loop: Stmt) -> Block | None:
    """For a loop that does more with the bytes. Their scales may be gathered too."""
    if type(loop) is not Parallel or loop.layout or len(stores := stores_in(loop.body) or []) != 1:
        return None
    (store,) = stores
    if not (expands_codes(store.value) and reads_only_constants(draft, store.value)):
        return None
    indirect = (x for x in loads_in(store.value) if any(map(loads_in, x.indices)))
    gathers = [x for x in indirect if not is_look_up(x)]
    inner = [y for x in gathers for index in x.indices for y in loads_in(index)]
    loads, swaps = list[Stmt](), list[tuple[Expr, Expr]]()
    for load in (x for x in gathers if not any(same(x, y) for y in inner)):
        if any(same(load, old) for old, _ in swaps) or variables_in(load).isdisjoint(loop.vars):
            continue
        if not (staged := _staged(draft, load, loop)):
            return None
        loads.append(staged[0])
        swaps.append((load, staged[1]))
    draft.facts.learn(loads)
    return (*loads, replace(loop, body=(swap_loads(store, swaps),))) if loads else None


def _staged(draft: Draft, load: Expr, loop: Parallel) -> tuple[Parallel, Expr] | None:
    """A loop that gathers a run of the tensor for each row, and the load of what it leaves."""
    tensor, (*outer, inner), column = buffer_of(load), load.indices, loop.vars[-1]
    if any(draft.facts.bounds(each)[0] <= 0 for each in divisors_in(load)):
        return None
    sides = zip(loop.vars[:-1], loop.extents, strict=False)
    sizes = {var: extent for var, extent in sides if var in variables_in(load)}
    place: list[Expr] = list(sizes)
    if column in variables_in(load):
        row = element(tensor, [*(const(0) for _ in outer), inner])
        window = window_of(row, loop, draft.facts)
        if not window or any(column in variables_in(index) for index in outer):
            return None
        if not variables_in(window.offsets[-1]) <= {column}:
            return None
        sizes[column], place = window.box.extents[-1], [*place, window.offsets[-1]]
        inner = window.box.starts[-1] + cast(column, dtype_of(inner))
    steps = tuple(variable(var.name, dtype_of(var)) for var in sizes)
    shape, name = tuple(sizes.values()), f"{tensor.name}_staged"
    tile = draft.keep(Buffer(name, shape, tensor.dtype, "shared", loop.span))
    value = substitute(tensor.load([*outer, inner]), dict(zip(sizes, steps, strict=True)))
    body = (Store(tile, steps, value, span=loop.span),)
    return Parallel(steps, shape, body, span=loop.span), tile.load(place)
