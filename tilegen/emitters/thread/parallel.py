"""Emits a `Parallel` loop: each thread runs the iterations that the loop's layout gives it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial, reduce
from itertools import product
from math import gcd, prod
from operator import add, sub, xor
from typing import Any

import numpy as np
from tvm import ir, tirx

from tilegen.emitters.asm import Address, Out
from tilegen.emitters.builder import Builder
from tilegen.emitters.storage import (
    VECTOR_BITS,
    Fragment,
    GlobalTensor,
    Memory,
    Registers,
    SharedTile,
    global_run,
    power_dividing,
    strides_of,
)
from tilegen.emitters.thread.bank_swaps import Swap, find_swap
from tilegen.emitters.thread.comparisons import Comparisons
from tilegen.emitters.thread.float_pairs import POLYNOMIAL_PERIOD, is_shared_exp2
from tilegen.emitters.thread.iterations import Iteration, Table
from tilegen.emitters.thread.packed import PackedCode
from tilegen.emitters.thread.two_wide import PackedLoop
from tilegen.emitters.thread.vectorize import Group
from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.targets import CP_ASYNC_BITS, WARP_THREADS
from tilegen.ir.effects import Access, accesses, own_accesses, writes
from tilegen.ir.evaluate import NotStaticError, evaluate
from tilegen.ir.expr import (
    TRUE,
    Expr,
    Var,
    as_expr,
    cast,
    conjunction,
    const,
    constant,
    divisors_in,
    dtype_of,
    equal,
    loads_in,
    nodes_in,
    same,
    separate,
    substitute,
    terms,
    variable,
    variables_in,
)
from tilegen.ir.nodes import (
    Block,
    Continue,
    For,
    If,
    Intrinsic,
    Let,
    Parallel,
    Stmt,
    Store,
    buffer_of,
)
from tilegen.ir.walk import bound_by, contains, find, rewrite, walk
from tilegen.layout.core import LANE, OFFSET, REG, WARP, Layout

#: Addresses are compared for at most this many corners of a region, and iterations of a thread.
_MOST_CORNERS, _MOST_REGISTERS = 64, 1024
#: The most iterations that are emitted side by side.
_LARGEST_GROUP = 64
#: With fewer elements in a thread, a bound for a mask costs as much as it saves.
_FEWEST_MASKED = 16
#: The unrolled accesses of a long copy: by cp.async, waited for together, or after a spill.
_ISSUED, _AWAITED, _ROLLED = 4, 16, 2
_MOST_NARROW = 2**31 - 1
#: A loop with no more padding than this runs on that too, if no harm comes of it.
_MOST_PADDING = 9 / 8


def emit_parallel(
    loop: Parallel,
    out: Builder,
    emit: Callable[[Block], None],
    *,
    asynchronous: bool = False,
    frugal: bool = False,
    rolled: bool = False,
) -> None:
    """Emit a loop over this thread's iterations, a vector's worth (a `Group`) on each trip.

    The layouts must already agree: each fragment element that an iteration uses is in the registers
    of the thread that runs it. `asynchronous` allows cp.async. `frugal` is for a role that has
    few registers, and `rolled` for one that has run out of them.
    """
    version = partial(_emit_version, loop, out, emit, asynchronous, frugal, rolled)
    if not (tensors := _at_computed_addresses(loop, out)):
        version()
        return
    with out.when(conjunction(equal(each.base % (VECTOR_BITS // 8), 0) for each in tensors)):
        for tensor in tensors:
            tensor.is_trusted = True
        version()
        for tensor in tensors:
            tensor.is_trusted = False
    with out.otherwise():
        version()


def _at_computed_addresses(loop: Parallel, out: Builder) -> list[GlobalTensor]:
    """The loop's tensors that would move in vectors, if their addresses proved to be aligned."""
    inner = {var for stmt in walk([loop]) for var in bound_by(stmt)}
    buffers = dict.fromkeys(a.region.buffer for a in accesses(loop) if a.buffer.address is not None)
    tensors = (out.storage[b] for b in buffers if global_run(b, out.facts, trusted=True)[1] > 1)
    return [t for t in tensors if not (variables_in(t.base) & inner or loads_in(t.base))]


def _emit_version(
    loop: Parallel,
    out: Builder,
    emit: Callable[[Block], None],
    asynchronous: bool,
    frugal: bool,
    rolled: bool,
) -> None:
    packed = PackedLoop.of(loop, out.team.warps, out.facts)
    if packed and _emit_packed(packed, out, emit):
        return
    placement = _Placement(loop, out)
    layout, size = placement.layout, placement.group_size
    body = _once(loop.body, _is_first_replica(layout, out))
    if contains(body, Continue):
        body = (For(tirx.Var("once", "int32"), const(1), body),)
    # The iterations, with their padding, may be more than 32 bits can count.
    dtype = "int64" if max([layout.extent(REG), *layout.padded_shape]) > _MOST_NARROW else "int32"
    thread = {LANE: cast(out.lane, dtype), WARP: cast(out.warp, dtype)}
    own = [out.let(index, "own") for index in layout.element(**thread)]
    groups = layout.extent(REG) // size
    scopes = {access.buffer.scope for access in accesses(loop)}
    # Beside accesses to memory, short indices would change the order of NVRTC's instructions.
    short = scopes == {"fragment"} and groups <= _MOST_REGISTERS
    unroll = True if "fragment" in scopes or groups <= 32 else None
    comparisons = Comparisons(loop, own, out)
    is_sweep = "fragment" in scopes and dtype == "int32" and layout.extent(REG) >= _FEWEST_MASKED
    body = comparisons.with_bounds(body) if is_sweep else body
    # A fragment of one register, such as a thread's entry of a page table, needs no unrolling.
    held = (out.storage[a.buffer].count for a in accesses(loop) if a.buffer.scope == "fragment")
    batch = _batch(loop, groups, size, out) if frugal and max(held, default=1) == 1 else groups
    batch = gcd(batch, _ROLLED) if rolled and "fragment" not in scopes else batch
    # Unrolled whole, a long copy would keep the address of each row for the next tile.
    trips = out.in_batches(groups, batch, dtype) if batch < groups else None
    with trips or out.loop(groups, variable("i", dtype), unroll=unroll) as counter:
        placement.counter = counter
        shared = [as_expr(index) for index in layout.element(reg=counter * size)]
        first = [out.let(a + b, v.name) for a, b, v in zip(own, shared, loop.vars, strict=True)]
        iterations = []
        for position in range(size):
            steps = layout.element(reg=position)
            mine, zeroth = (
                {
                    var: cast(index, dtype_of(var)) + step
                    for var, index, step in zip(loop.vars, indices, steps, strict=True)
                }
                for indices in (first, shared)
            )
            if is_sweep:
                mine |= zip(comparisons.steps, map(add, shared, steps), strict=True)
            iterations.append(Iteration(mine, zeroth))
        padded = zip(first, loop.extents, layout.padded_shape, strict=True)
        exists = conjunction(index < extent for index, extent, span in padded if span > extent)
        group = Group(out, iterations, emit=emit, counter=(counter, groups), placement=placement)
        group = replace(group, asynchronous=asynchronous, short_indices=short)
        if constant(exists) == 1 or _may_run_on_padding(loop, out):
            group.block(body)
        else:
            group.block_where(exists, body)


def _may_run_on_padding(loop: Parallel, out: Builder) -> bool:
    """Whether a loop only does arithmetic in its own registers, of which few are padding.

    With no branch around it, ptxas can interleave it with the loops before and after.
    """
    assert loop.layout
    if prod(loop.layout.padded_shape) > _MOST_PADDING * prod(loop.extents):
        return False
    values = [stmt.value for stmt in loop.body if isinstance(stmt, Let | Store)]
    if len(values) < len(loop.body) or divisors_in(values):
        return False

    def is_own(access: Access) -> bool:
        held = out.storage.get(access.region.buffer)
        if not isinstance(held, Fragment) or not set(access.region.starts) <= set(loop.vars):
            return False
        is_whole = same(list(access.region.starts), list(loop.vars)) and held.layout == loop.layout
        return is_whole or not (access.writes or set(access.region.starts) & padded)

    sizes = zip(loop.vars, loop.extents, loop.layout.padded_shape, strict=True)
    padded = {var for var, extent, span in sizes if span > extent}
    return all(map(is_own, accesses(loop)))


def _batch(loop: Parallel, groups: int, size: int, out: Builder) -> int:
    """How many groups of that size to unroll, in a copy from rows of a run-time length."""
    tensors = (a.region.buffer for a in accesses(loop) if a.buffer.scope == "global")
    ragged = (t for t in tensors if any(constant(stride) is None for stride in strides_of(t)))
    widths = [(min(global_run(t, out.facts)[1], size), packed_bits(t.dtype)) for t in ragged]
    issued = _AWAITED if _looks_up_rows(loop) else _ISSUED
    counts = (n * (issued if n * bits >= CP_ASYNC_BITS else _AWAITED) for n, bits in widths)
    batch = max(min(counts, default=_MOST_NARROW) // size, 1)
    # A copy through registers has none to spare for a second batch's addresses.
    is_held = any(n * bits < CP_ASYNC_BITS for n, bits in widths)
    return gcd(groups, batch) if groups > (1 if is_held else 2) * batch else groups


def _looks_up_rows(loop: Parallel) -> bool:
    """Whether a thread waits for several entries of a table, even if not for the rows they name."""
    assert loop.layout
    dims = zip(loop.vars, loop.layout.dims, strict=True)
    walked = {var for var, digits in dims if any(digit.axis == REG for digit in digits)}
    loads = (load for let in find(loop.body, Let) for load in loads_in(let.value))
    return any(buffer_of(x).scope == "global" and walked & variables_in(x) for x in loads)


def _emit_packed(packed: PackedLoop, out: Builder, emit: Callable[[Block], None]) -> bool:
    """Emit all of a thread's iterations as one group, and say whether that was possible."""
    loop, count = packed.loop, packed.shape[-1]
    placement = _Placement(loop, out, count)
    layout, placement.counter = placement.layout, const(0)
    own = [out.let(index, "own") for index in layout.element(lane=out.lane, warp=out.warp)]
    iterations = []
    for position in range(count):
        places = list(zip(loop.vars, own, layout.element(reg=position), strict=True))
        mine = {var: cast(index, dtype_of(var)) + step for var, index, step in places}
        iterations.append(Iteration(mine, {v: const(step, dtype_of(v)) for v, _, step in places}))
    is_private = packed.store.buffer.scope == "fragment"
    first = TRUE if is_private else _is_first_replica(layout, out)
    group = Group(out, iterations, emit=emit, counter=(variable("i"), 1), placement=placement)
    group = replace(group, converged=first is TRUE)
    if not (code := PackedCode(packed, group)).is_safe():
        return False
    with nullcontext() if first is TRUE else out.when(first):
        code.emit()
    return True


def _is_first_replica(layout: Layout, out: Builder) -> Expr:
    position = {LANE: out.lane, WARP: out.warp}
    return conjunction(
        tirx.EQ(position[axis] // stride % extent, const(0))
        for extent, stride, axis in layout.replicas
    )


def _once(body: Block, first: Expr) -> Block:
    """Guard the stores to memory, so that only the `first` replica of an iteration makes them.

    Every replica still fills its own registers.
    """
    if constant(first) == 1:
        return body
    if not any(buffer.scope == "fragment" for buffer in writes(*body)):
        return (If(first, body),)

    def guard(stmt: Stmt) -> list[Stmt]:
        shared = any(
            a.writes and a.buffer.scope in ("shared", "global") for a in own_accesses(stmt)
        )
        acts = isinstance(stmt, Intrinsic) and stmt.result is None
        return [If(first, (stmt,), span=stmt.span) if shared or acts else stmt]

    return rewrite(body, guard)


class _Placement:
    """Chooses the vector width, ldmatrix and stmatrix, and cheap addresses for one loop.

    It computes with NumPy the shared offset of every warp, lane and register, and looks for the
    patterns that each needs.
    """

    counter: Expr

    def __init__(self, loop: Parallel, out: Builder, group_size: int = 0) -> None:
        assert loop.layout is not None
        self._loop, self._out, self.layout = loop, out, loop.layout
        # A macro's loop is for one warp, and each of the team's has a corner of its own.
        warps = min(out.team.warps, self.layout.extent(WARP))
        self._warps = np.arange(warps)[:, None, None]
        self._most_corners = _MOST_CORNERS * out.team.warps // warps
        self._lanes = np.arange(WARP_THREADS)[:, None]
        self._enumerable = self.layout.extent(REG) <= _MOST_REGISTERS
        self._registers = np.arange(self.layout.extent(REG) if self._enumerable else 0)
        self._tables: dict[tuple[int, ...], tuple[Sequence[Expr], Table | None]] = {}
        self._swaps: dict[int, Swap | None] = {}
        self._separated: dict[int, tuple[Expr, tuple[Expr, Expr] | None]] = {}
        self._inner = {var for stmt in walk(loop.body) for var in bound_by(stmt)}
        self.group_size = group_size or self._choose_group()

    def _choose_group(self) -> int:
        loop, layout = self._loop, self.layout
        every = accesses(loop)
        if contains(loop.body, Continue) or any(b.scope == "local" for b in writes(loop)):
            return 1
        lowest = [(dim, d) for dim, _, d in layout.digits() if d.axis == REG and d.stride == 1]
        if not lowest or not every:
            return 1
        dim, digit = lowest[0]
        limit = VECTOR_BITS // min(packed_bits(access.region.buffer.dtype) for access in every)
        values = [stmt.value for stmt in loop.body if isinstance(stmt, Let | Store)]
        if self._out.pair_type and any(map(is_shared_exp2, nodes_in(values, ir.Call))):
            limit = max(limit, POLYNOMIAL_PERIOD)
        size = power_dividing(limit, digit.extent)
        if layout.padded_shape != layout.shape:
            whole = layout.dims[dim][-1] == digit or layout.padded_shape[dim] == layout.shape[dim]
            return power_dividing(size, loop.extents[dim]) if whole else 1
        for *_, above, last in (digits for digits in layout.dims if len(digits) > 1):
            # A box of elements may be vectors along either of its sides.
            if last.axis == REG and last.stride == size == digit.extent and above.axis == LANE:
                size *= power_dividing(max(_LARGEST_GROUP // size, 1), last.extent)
        for access in (a for stmt in loop.body for a in own_accesses(stmt)):
            tile = self._out.storage.get(access.region.buffer)
            if isinstance(tile, SharedTile) and self._matrix_form(tile, access.region.starts):
                wanted = power_dividing(VECTOR_BITS // tile.bits, len(self._registers))
                while not self._is_additive(wanted):
                    wanted //= 2
                size = max(size, wanted)
            elif isinstance(tile, SharedTile) and (swap := self.swap(tile, access.region.starts)):
                size = max(size, swap.span)
        return size

    def swap(self, tile: SharedTile, indices: Sequence[Expr]) -> Swap | None:
        if tile.bits < 8 or (table := self.offsets(tile, indices)) is None:
            return None
        if id(table) not in self._swaps:
            swap = find_swap(table, tile.bits)
            self._swaps[id(table)] = swap if swap and self._is_additive(swap.span) else None
        return self._swaps[id(table)]

    def _is_additive(self, size: int) -> bool:
        """Whether every group of `size` registers has the same shape in the tile."""
        every, element = self._registers, self.layout.element
        parts = element(reg=every), element(reg=every // size * size), element(reg=every % size)
        return all(np.all(whole == a + b) for whole, a, b in zip(*parts, strict=True))

    def _parts(self, indices: Sequence[Expr], side: int) -> list[Expr]:
        """Of each index, the part that moves with the loop (side 0), or the rest (side 1)."""
        return [pair[side] for pair in map(self._separate, indices) if pair]

    def _separate(self, index: Expr) -> tuple[Expr, Expr] | None:
        if (address := index.__chandle__()) not in self._separated:
            self._separated[address] = index, separate(index, self._loop.vars)
        return self._separated[address][1]

    def _moving(self, indices: Sequence[Expr], **position: Any) -> list[Any]:
        values = dict(zip(self._loop.vars, self.layout.element(**position), strict=True))
        parts = self._parts(indices, 0)
        if any(isinstance(where, np.ndarray) for where in position.values()):
            return [evaluate(part, values) for part in parts]
        return [
            substitute(part, {v: cast(as_expr(i), dtype_of(v)) for v, i in values.items()})
            for part in parts
        ]

    def offsets(self, tile: SharedTile, indices: Sequence[Expr]) -> Table | None:
        """The offset accessed, by corner of the region, warp, lane and register."""
        key = (id(tile), *(index.__chandle__() for index in indices))
        if key not in self._tables:
            self._tables[key] = indices, self._enumerate(tile, indices)
        return self._tables[key][1]

    def _enumerate(self, tile: SharedTile, indices: Sequence[Expr]) -> Table | None:
        facts, corners = self._out.facts, []
        for index, size in zip(indices, tile.buffer.shape, strict=True):
            if not (parts := self._separate(index)):
                return None
            (low, high), step = facts.bounds(parts[1]), facts.divisor(parts[1]) or 1
            low = low if low == high else -(-max(low, -size) // step) * step
            corners.append(range(low, min(high, size - 1) + 1, step))
        if not 0 < prod(map(len, corners)) <= self._most_corners or not self._enumerable:
            return None
        try:
            moving = self._moving(indices, warp=self._warps, lane=self._lanes, reg=self._registers)
        except NotStaticError:
            return None
        starts = np.array(list(product(*corners))).T[:, :, None, None, None]
        offsets = tile.layout.locate(*map(np.add, starts, moving)).get(OFFSET, 0)
        shape = starts.shape[1], len(self._warps), WARP_THREADS, len(self._registers)
        return np.broadcast_to(offsets, shape)

    def _matrix_form(self, tile: SharedTile, indices: Sequence[Expr]) -> str | None:
        """ldmatrix's shape, if each word of a warp is an 8 x 16 byte matrix (PTX ISA 9.7.14.5)."""
        packed = 32 // tile.bits
        if not packed or len(self._registers) % packed:
            return None
        # Lanes give each other's addresses, so the corner must be the same in all of them.
        if any(variables_in(index) & self._inner for index in indices):
            return None
        if (table := self.offsets(tile, indices)) is None:
            return None
        by_row = table.reshape(*table.shape[:2], 8, 4, -1, packed)
        steps = np.arange(4)[:, None, None] * packed + np.arange(packed)
        if (by_row == by_row[:, :, :, :1, :, :1] // (4 * packed) * (4 * packed) + steps).all():
            return ".m8n8"
        steps = np.arange(8)[:, None, None, None]
        if packed == 2 and (by_row == by_row[:, :, :1] // 8 * 8 + steps).all():
            return ".m8n8.trans"
        return None

    def move_matrices(
        self, tile: SharedTile, indices: Sequence[Expr], registers: Registers, *, load: bool
    ) -> bool:
        form, words = self._matrix_form(tile, indices), registers.words()
        if not form or len(words) > 4 or not (load or self._out.target.has_tma):
            return False

        def row(lane: Any) -> dict[str, Any]:
            """The lane and register that hold the start of the row whose address `lane` gives."""
            word = lane // 8 % len(words) * registers.per_word
            if form == ".m8n8":
                return {"lane": lane % 8 * 4, "reg": word}
            return {"lane": lane % 8 // 2, "reg": word + lane % 2}

        address = Address(self._address(tile, indices, row, 0, {}))
        opcode = f"matrix.sync.aligned.x{len(words)}{form}.shared.b16"
        if load:
            self._out.ptx(f"ld{opcode}", Out(words), address)
        else:
            self._out.ptx(f"st{opcode}", address, words)
        return True

    def address(
        self,
        tile: Memory,
        indices: Sequence[Expr],
        position: int,
        values: Mapping[Var, Expr],
        swap: Swap | None = None,
    ) -> Expr | None:
        if isinstance(tile, GlobalTensor):
            return self._global_address(tile, indices, position, values)
        if not isinstance(tile, SharedTile) or self.offsets(tile, indices) is None:
            return None
        return self._address(
            tile, indices, lambda lane: {"lane": lane, "reg": 0}, position, values, swap
        )

    def _global_address(
        self,
        tensor: GlobalTensor,
        indices: Sequence[Expr],
        position: int,
        values: Mapping[Var, Expr],
    ) -> Expr | None:
        """One 64-bit address for the thread, and an immediate for each of its accesses."""
        out, strides = self._out, strides_of(tensor.buffer)
        plain = set(self._loop.vars)
        parts = [self._separate(index) for index in indices]
        linear = all(
            part and all(term in plain or constant(term) == 0 for _, term in terms(part[0]))
            for part in parts
        )
        if not linear or tensor.bits < 8 or not all(isinstance(s, int) for s in strides):
            return None
        # The two parts may cancel, so each must be exact by itself.
        span = dict(zip(self._loop.vars, self.layout.padded_shape, strict=True))
        reach = sum(
            abs(factor * stride) * span.get(term, 0)
            for part, stride in zip(self._parts(indices, 0), strides, strict=True)
            for factor, term in terms(part)
        )
        if reach >= 2**31 or (tensor.is_narrow and reach + tensor.reach >= 2**31):
            return None
        own = self._moving(indices, warp=out.warp, lane=out.lane)
        fixed = [substitute(part, values) for part in self._parts(indices, 1)]
        first = out.opaque(tensor.address([a + b for a, b in zip(own, fixed, strict=True)]))
        step = tensor.offset(self._moving(indices, reg=self.counter * self.group_size + position))
        return first + cast(step, "int64") * (tensor.bits // 8)

    def _address(
        self,
        tile: SharedTile,
        indices: Sequence[Expr],
        source: Callable[[Any], dict[str, Any]],
        position: int,
        values: Mapping[Var, Expr],
        swap: Swap | None = None,
    ) -> Expr:
        """The address of a thread's own part plus a part that is the same in all threads.

        Where no carry passes between the two, the swizzle XORs a few bits of the second into the
        first and the rest is an immediate, so a loop needs few address registers. A corner that is
        known only at run time is a third such part, which is worked out once.
        """
        out, table = self._out, self.offsets(tile, indices)
        assert table is not None
        own = self._moving(indices, warp=out.warp, **source(out.lane))
        common = self._moving(indices, reg=self.counter * self.group_size + position)
        origin = self._moving(indices)
        fixed = [substitute(part, values) for part in self._parts(indices, 1)]
        own, step = (list(map(sub, each, origin)) for each in (own, common))

        swizzle, sources = tile.layout.swizzle, source(self._lanes)
        mask = ((1 << swizzle.bits) - 1) << swizzle.base if swizzle else 0
        for exchange in swap.exchanges if swap else ():
            mask |= exchange.flip

        def flipped(offset: Any, lane: Any = out.lane) -> Any:
            return swap.flipped(offset, lane) if swap else offset

        groups = self._registers[position :: self.group_size]
        wanted = table[:, self._warps, sources["lane"], sources["reg"] + groups]
        moved = self._moving(indices, warp=self._warps, **sources)
        at_origin = self._moving(indices, reg=np.array(0))
        first = tile.layout.locate(*map(np.subtract, moved, at_origin)).get(OFFSET, 0)
        second = table[:, :1, :1, groups]
        wanted, first = flipped(wanted, self._lanes), flipped(first, self._lanes)
        if tile.bits >= 8 and (wanted == (first ^ (second & mask)) + (second & ~mask)).all():
            size, parts = tile.bits // 8, [list(map(add, common, fixed))]
            if mask and any(map(variables_in, fixed)):
                corners, at = table[:, :1, :1, :1], self._moving(indices, reg=groups)
                steps = tile.layout.locate(*map(np.subtract, at, at_origin)).get(OFFSET, 0)
                if (
                    second == ((corners ^ steps) & mask) + (corners & ~mask) + (steps & ~mask)
                ).all():
                    parts = [list(map(add, origin, fixed)), step]
            mine = out.invariant(flipped(tile.offset(own)) * size)
            offsets = [out.let(tile.offset(part) * size, "offset") for part in parts]
            mine = reduce(xor, (each & mask * size for each in offsets), mine)
            return reduce(add, (each & ~(mask * size) for each in offsets), tile.base + mine)
        where = source(out.lane)
        where["reg"] = where["reg"] + self.counter * self.group_size + position
        moving = self._moving(indices, warp=out.warp, **where)
        place = [a + b for a, b in zip(moving, fixed, strict=True)]
        if swap:
            return tile.base + flipped(tile.offset(place)) * (tile.bits // 8)
        return tile.address(place)
