"""Separates the gathering of narrow values, as from an FP8 cache of pages, from their conversion.

TMA and cp.async move only bytes. A load that also converts would pass through a role's registers.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tvm import tirx

from tilegen.emitters.thread.two_wide import BYTES, expands_codes, is_look_up, stores_in
from tilegen.hardware.dtypes import packed_bits
from tilegen.ir.effects import own_accesses, reads, touched, writes
from tilegen.ir.expr import (
    Expr,
    Load,
    cast,
    const,
    divisors_in,
    dtype_of,
    is_zero,
    loads_in,
    same,
    separate,
    substitute,
    variable,
    variables_in,
)
from tilegen.ir.nodes import Block, Buffer, Copy, For, Gemm, Parallel, Stmt, Store, buffer_of
from tilegen.ir.walk import contains, find, rewrite, walk
from tilegen.passes.analysis.contents import reads_only_constants
from tilegen.passes.analysis.statements import has_signals, jumps_out
from tilegen.passes.analysis.windows import swap_loads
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
    has_bytes = any(packed_bits(b.dtype) == 8 and b.scope == "global" for b in reads(*program.body))
    if not has_bytes or not contains(program.body, Gemm) or has_signals(*program.body):
        return program
    draft = Draft.of(program)

    def change(loop: Stmt) -> list[Stmt]:
        if not isinstance(loop, For) or loop.stages < 2 or loop.schedule or loop.order:
            return [loop]
        body = loop.body
        for gemm in (stmt for stmt in loop.body if isinstance(stmt, Gemm)):
            for tile in (gemm.a.buffer, gemm.b.buffer):
                body = _separated(draft, body, tile)
        return [loop if body is loop.body else replace(loop, body=body)]

    return draft.finish(rewrite(program.body, change))


def _separated(draft: Draft, body: Block, tile: Buffer) -> Block:
    writers = [n for n, stmt in enumerate(body) if tile in writes(stmt)]
    if tile.scope != "shared" or packed_bits(tile.dtype) <= 8 or not writers or jumps_out(body):
        return body
    end = writers[-1] + 1
    if _is_written_elsewhere(draft, tile, body):
        return body
    if tile in formulas_after(body[:end], draft.facts):
        return body  # Its codes are a box, which `stage_side_loads` takes.
    if moved := _moved_as_bytes(draft, body[:end], tile):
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
        used = {
            v: n for v, n in zip(loop.vars, loop.extents, strict=True) if v in variables_in(load)
        }
        if not used or any(same(load, old) for old, _ in swaps):
            continue
        along = separate(load.indices[-1], loop.vars[-1:])
        if loop.vars[-1] in used and not (along and same(along[0], loop.vars[-1])):
            return None
        if any(draft.facts.bounds(each)[0] <= 0 for each in divisors_in(load)):
            return None
        tensor, steps = buffer_of(load), tuple(variable(v.name, dtype_of(v)) for v in used)
        tile = Buffer(
            f"{tensor.name}_staged", tuple(used.values()), tensor.dtype, "shared", loop.span
        )
        value = substitute(load, dict(zip(used, steps, strict=True)))
        body = (Store(draft.keep(tile), steps, value, span=store.span),)
        loads.append(Parallel(steps, tuple(used.values()), body, span=loop.span))
        swaps.append((load, tile.load(list(used))))
    draft.facts.learn(loads)
    return (*loads, replace(loop, body=(swap_loads(store, swaps),))) if loads else None
