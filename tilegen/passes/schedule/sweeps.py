"""Sweeps: element-wise passes over a tile of tensor memory that leave nothing in registers.

Rescaling an accumulator is one, and so is adding a product into global memory. A sweep can go strip
by strip, in few registers, and any warpgroup can run it if it is sent the rows' factors.

Any warpgroup can also run a relay, which makes one shared tile out of another.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from math import prod

from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.targets import WARP_THREADS, WARPGROUP_THREADS, Threads
from tilegen.ir.effects import accesses, writes
from tilegen.ir.expr import Expr, const, dtype_of, map_loads, same, substitute, variable
from tilegen.ir.nodes import Block, Buffer, Intrinsic, Parallel, Region, Stmt, Store, buffer_of
from tilegen.ir.walk import contains, map_operands, rewrite, walk
from tilegen.layout.algebra import corner, for_fewer_warps
from tilegen.layout.core import REG, TMEM_COLUMN, TMEM_LANE, Layout
from tilegen.passes.analysis.statements import is_intrinsic
from tilegen.passes.layout.tensor_memory import transfer_layout
from tilegen.passes.nodes import Transfer, fill
from tilegen.passes.program import Draft, TileProgram
from tilegen.passes.schedule.operations import Op

#: The columns of a strip, which one `tcgen05.ld` moves.
STRIP = 32
#: Up to this many registers, a tile is swept whole.
_FEW_REGISTERS = 64
_LANES = WARPGROUP_THREADS


def fuse_sweeps(ops: list[Op], outlives: Callable[[Buffer], bool]) -> list[Op]:
    """Make one operation of each sweep. `outlives` says what is read after the loop."""
    for first in [op for op in ops if _loads_a_tile(op.stmts[0])]:
        members = _members(ops, first)
        held = {b for op in members for b in op.writes if b.scope == "fragment"}
        if members and not any(map(outlives, held)):
            ops = _joined(ops, members)
    return ops


def _loads_a_tile(stmt: Stmt) -> bool:
    if not isinstance(stmt, Transfer) or not stmt.load:
        return False
    return stmt.tile.is_whole and len(stmt.tile.extents) == 2 and not stmt.tile.buffer.base


def _members(ops: list[Op], first: Op) -> list[Op]:
    """The operations that use what `first` loads, if they make a sweep."""
    (load,) = first.stmts
    assert isinstance(load, Transfer)
    members, held = [first], {load.fragment}
    for op in ops[ops.index(first) + 1 :]:
        if held.isdisjoint(op.touched):
            continue
        stmt, new = op.stmts[0], {b for b in op.writes if b.scope == "fragment"} - held
        held |= new
        puts_back = isinstance(stmt, Transfer) and not stmt.load and stmt.tile.is_whole
        if isinstance(stmt, Transfer):
            fits = puts_back and stmt.tile.buffer is load.tile.buffer
        else:
            fits = new <= op.replaces and _is_element_wise(stmt, load.tile.extents, held)
        if not fits or op.guards != first.guards or len(op.stmts) > 1:
            return []
        members.append(op)
    is_private = all(op in members or held.isdisjoint(op.touched) for op in ops)
    results = {b for op in members for b in op.writes if b.scope != "fragment"}
    # One strip's stores would otherwise meet the next one's accesses.
    stores = [a for op in members for a in accesses(*op.stmts) if a.buffer.scope == "global"]
    is_once = all(sum(a.buffer is result for a in stores) <= 1 for result in results)
    return members if is_private and is_once and results else []


def _is_element_wise(stmt: Stmt, extents: tuple[int, ...], held: set[Buffer]) -> bool:
    if not isinstance(stmt, Parallel) or stmt.extents != extents:
        return False
    calls = (each for each in walk(stmt.body) if isinstance(each, Intrinsic))
    if not all(is_intrinsic(call, "atomic") and call.result is None for call in calls):
        return False
    own = (access.region for access in accesses(stmt) if access.buffer in held)
    in_place = all(r.buffer.shape == extents and same(list(r.starts), list(stmt.vars)) for r in own)
    return in_place and all(buffer in held or buffer.scope == "global" for buffer in writes(stmt))


def _joined(ops: list[Op], members: list[Op]) -> list[Op]:
    """What stands between the members goes before them, or after them if it needs one."""
    start, stop = ops.index(members[0]), ops.index(members[-1]) + 1
    before: list[Op] = []
    after: list[Op] = []
    for position, op in enumerate(ops[start:stop], start):
        if op in members:
            if any(_conflict(other, op) for other in after):
                return ops
        else:
            earlier = [*after, *(each for each in ops[start:position] if each in members)]
            (after if any(_conflict(other, op) for other in earlier) else before).append(op)
    sweep = Op(tuple(stmt for op in members for stmt in op.stmts), "sweep", members[0].guards)
    return [*ops[:start], *before, sweep, *after, *ops[stop:]]


def _conflict(first: Op, second: Op) -> bool:
    meet = first.writes & second.touched.keys() or second.writes & first.touched.keys()
    return bool(meet or first.binds & second.uses) or first.is_fence or second.is_fence


def swept(sweep: Op) -> Transfer:
    load = sweep.stmts[0]
    assert isinstance(load, Transfer)
    return load


def inputs_of(sweep: Op) -> list[Buffer]:
    """The fragments that it reads and other operations write."""
    return [b for b in sweep.touched if b.scope == "fragment" and b not in sweep.writes]


def why_not_for_others(program: TileProgram, sweep: Op) -> str:
    """What keeps another warpgroup from running a sweep, or nothing."""
    rows, columns = swept(sweep).tile.extents
    along, across = program.layouts[swept(sweep).tile.buffer].dims
    lanes = prod(digit.extent for digit in along if digit.axis == TMEM_LANE)
    is_plain = lanes == min(rows, _LANES) and [digit.axis for digit in across] == [TMEM_COLUMN]
    if not is_plain or rows % lanes or columns % STRIP:
        return f"its tile is not whole strips of {_LANES} x {STRIP}"
    inputs = inputs_of(sweep)
    for loop in (stmt for stmt in sweep.stmts if isinstance(stmt, Parallel)):
        for region in (a.region for a in accesses(loop) if a.buffer in inputs):
            if region.buffer.shape != (rows,) or not same(region.starts[0], loop.vars[0]):
                return f"it needs {region.buffer.name}, which is not one value for each row"
    if private := [
        buffer for buffer in sweep.touched if buffer.scope == "local" and buffer not in sweep.flags
    ]:
        return f"it needs the variable {private[0].name}"
    return ""


def as_relay(op: Op) -> Parallel | None:
    """A loop that only makes shared tiles out of others, laid out for one warpgroup."""
    loop, *others = op.stmts
    if op.kind != "work" or others or not isinstance(loop, Parallel) or not loop.layout:
        return None
    if any(buffer.scope != "shared" for buffer in op.touched) or contains(loop.body, Intrinsic):
        return None
    layout = for_fewer_warps(loop.layout, WARPGROUP_THREADS // WARP_THREADS)
    return replace(loop, layout=layout) if layout else None


def _has_strips(program: TileProgram, sweep: Op) -> bool:
    layout = program.layouts[(load := swept(sweep)).fragment]
    (*_, last), columns = layout.dims[1], load.tile.extents[1]
    loops = (stmt for stmt in sweep.stmts if isinstance(stmt, Parallel))
    is_plain = last.axis == REG and last.extent == columns and columns % STRIP == 0
    is_plain = is_plain and all(loop.layout == layout for loop in loops)
    held = (b for b in sweep.writes if b.scope == "fragment")
    is_plain = is_plain and all(program.layouts[buffer] == layout for buffer in held)
    return is_plain and layout.extent(REG) > _FEW_REGISTERS


def sweep_registers(program: TileProgram, sweep: Op) -> int:
    fragment = swept(sweep).fragment
    whole = program.layouts[fragment].extent(REG) * packed_bits(fragment.dtype) // 32
    return STRIP if _has_strips(program, sweep) else whole


def in_strips(draft: Draft, sweep: Op) -> Block:
    """The sweep for the threads that it was laid out for."""
    if not _has_strips(draft, sweep):
        return sweep.stmts
    load = swept(sweep)
    rows, columns = load.tile.extents
    layout = corner(draft.layouts[load.fragment], (rows, STRIP))
    strips = (_strip(draft, sweep, (0, at), layout, {}) for at in range(0, columns, STRIP))
    return tuple(stmt for strip in strips for stmt in strip)


def for_one_warpgroup(
    draft: Draft, sweep: Op, mailboxes: Mapping[Buffer, Buffer], part: int, parts: int
) -> Block:
    """One of `parts` slices of the sweep's rows. `mailboxes` has each input in shared memory."""
    if relay := as_relay(sweep):
        return (relay,)
    load = swept(sweep)
    rows, columns = load.tile.extents
    height, width = min(rows, _LANES), STRIP
    region = replace(load.tile, extents=(height, width))
    layout = transfer_layout(draft, replace(load, tile=region), Threads(0, WARPGROUP_THREADS))
    steps: list[Stmt] = []
    for row in range(rows // parts * part, rows // parts * (part + 1), height):
        vectors = {}
        for fragment, mailbox in ((f, mailboxes[f]) for f in inputs_of(sweep)):
            own = vectors[fragment] = draft.like(fragment, shape=(height,))
            draft.layouts[own] = layout.select([0])
            steps.append(_fetch(own, mailbox, row, draft.layouts[own], load))
        for column in range(0, columns, width):
            steps += _strip(draft, sweep, (row, column), layout, vectors)
    draft.facts.learn(steps)
    return tuple(steps)


def _fetch(own: Buffer, mailbox: Buffer, row: int, layout: Layout, load: Transfer) -> Stmt:
    return fill(own, lambda i: mailbox.load([i + row]), load.span, layout)


def _strip(
    draft: Draft, sweep: Op, at: tuple[int, int], layout: Layout, vectors: Mapping[Buffer, Buffer]
) -> Iterator[Stmt]:
    """The sweep over a box of the layout's shape. `vectors` hold only that box's rows."""
    parts = {
        buffer: draft.like(buffer, shape=layout.shape)
        for buffer in sweep.touched
        if buffer.scope == "fragment" and buffer in sweep.writes
    }
    draft.layouts.update(dict.fromkeys(parts.values(), layout))
    for stmt in sweep.stmts:
        if isinstance(stmt, Transfer):
            box = Region(stmt.tile.buffer, tuple(map(const, at)), layout.shape)
            yield replace(stmt, tile=box, fragment=parts[stmt.fragment])
        else:
            assert isinstance(stmt, Parallel)
            yield _over_box(draft, stmt, at, layout, {**parts, **vectors})


def _over_box(
    draft: Draft,
    loop: Parallel,
    at: tuple[int, int],
    layout: Layout,
    parts: Mapping[Buffer, Buffer],
) -> Parallel:
    steps = tuple(variable(var.name, dtype_of(var)) for var in loop.vars)
    moved = {old: new + start for old, new, start in zip(loop.vars, steps, at, strict=True)}

    def narrow(load: Expr) -> Expr:
        part = parts.get(buffer_of(load))
        return load if part is None else part.load(steps[: len(part.shape)])

    def change(stmt: Stmt) -> list[Stmt]:
        stmt = map_operands(stmt, lambda expr: substitute(map_loads(expr, narrow), moved))
        if isinstance(stmt, Store) and stmt.buffer in parts:
            stmt = replace(stmt, buffer=parts[stmt.buffer], indices=steps)
        return [stmt]

    body = rewrite(loop.body, change)
    result = replace(loop, vars=steps, extents=layout.shape, body=body, layout=layout)
    draft.facts.learn_from(result)
    return result
