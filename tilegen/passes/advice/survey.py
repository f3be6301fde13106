"""One walk of the scheduled program, which makes the `Profile` that the advice is drawn from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod
from weakref import WeakKeyDictionary

import numpy as np
from tvm import tirx

from tilegen.emitters.mma.protocol import InRegisters
from tilegen.emitters.mma.registry import is_fma
from tilegen.emitters.storage import VECTOR_BITS, global_run, strides_of
from tilegen.emitters.thread.two_wide import PackedLoop
from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.machine import LINE_BYTES, SECTOR_BYTES
from tilegen.hardware.targets import CP_ASYNC_BITS, WARP_THREADS, Threads
from tilegen.ir.effects import Access, own_accesses, touched, writes
from tilegen.ir.expr import SIGNED, Expr, Load, constant, dtype_of, is_zero, loads_in, variable
from tilegen.ir.nodes import (
    Block,
    Buffer,
    For,
    If,
    Intrinsic,
    Kernel,
    Let,
    Parallel,
    Stmt,
    Store,
    While,
    buffer_of,
)
from tilegen.ir.walk import expressions
from tilegen.layout.core import REG, WARP, Layout
from tilegen.passes.advice.profile import Loop, Profile, Work
from tilegen.passes.advice.requests import (
    Pattern,
    Request,
    box_bytes,
    find_code_pattern,
    find_pattern,
    first_active,
    matrix_pattern,
    shared_offsets,
)
from tilegen.passes.analysis.arithmetic import (
    Context,
    count_instructions,
    pipe_cycles,
    tensor_cycles,
    tile_cycles,
)
from tilegen.passes.analysis.occupancy import likely_residency
from tilegen.passes.analysis.sampling import (
    DATA,
    LANES,
    SIZES,
    TYPICAL_SIZE,
    UNKNOWN,
    VARIABLES,
    Array,
    Sample,
    Sampler,
    typical_sizes,
    varies_by_lane,
    warp_numbers,
)
from tilegen.passes.analysis.statements import is_intrinsic
from tilegen.passes.analysis.windows import is_same_box
from tilegen.passes.nodes import AsyncLoop, BulkCopy, Mma, Producer, RingStep, ThreadGroup, TileLoop
from tilegen.passes.program import TileProgram

#: Stands in for a trip count that comes from data.
_TYPICAL_TRIPS = 256
#: So many of a thread's iterations are sampled, which covers the widest box that is vectorised.
_MOST_ITERATIONS = 64
#: The elements that usually share one address: 16 bytes of a 16-bit type.
_USUAL_VECTOR = 8
#: Counts stop growing here, so that those of deeply nested loops stay finite.
_MOST_RUNS = 1e30

_PROFILES: WeakKeyDictionary[Kernel, Profile] = WeakKeyDictionary()


def profile_of(program: TileProgram) -> Profile:
    """The passes of this stage leave the kernel as it is, and so share one walk."""
    if (found := _PROFILES.get(program.kernel)) is None:
        found = _PROFILES[program.kernel] = _Survey(program).run()
    return found


@dataclass(frozen=True)
class _Place:
    """Who runs a statement, and how often."""

    threads: Threads
    #: By point, lane and iteration.
    active: Array
    count: float = 1
    #: The share of the group's warps that take part.
    share: float = 1
    loop: Loop | None = None
    is_added: bool = False
    #: Whether `count` rests on a guess at the data.
    is_guess: bool = False
    #: The parallel or vectorised loop that the statement is a part of, and how many of a thread's
    #: iterations may make one vector.
    whole: Work | None = None
    vector: int = 1
    #: How many values a thread takes of each variable of that parallel loop.
    iterations: Mapping[object, int] = field(default_factory=dict)
    packed: PackedLoop | None = None


class _Survey:
    def __init__(self, program: TileProgram) -> None:
        self._program, self._machine = program, program.target.machine
        self._sampler = sampler = Sampler()
        kernel, source = program.kernel, program.source
        tensors = [buffer for buffer in touched(*source.body) if buffer.scope == "global"]
        sizes = typical_sizes(tensors)
        for symbol in program.symbols:
            known = program.facts.value(symbol) if dtype_of(symbol) in SIGNED else None
            value = np.int64(known or sizes.get(symbol, TYPICAL_SIZE))
            sampler.bind(symbol, Sample(value, frozenset({SIZES})))
        grid = [sampler.sample(extent) for extent in kernel.grid]
        for var, extent in zip(kernel.blocks, grid, strict=True):
            sampler.count(var, extent.values, var)
        tiles = prod(max(float(extent.values), 1) for extent in grid)
        for var in program.host_values:  # Each tile counts as whole.
            sampler.bind(var, Sample(np.int64(0)))
        if program.workers is not None:
            # With a worker for each tile, a loop over tiles has one trip.
            sampler.bind(
                program.workers, Sample(np.int64(min(tiles / prod(kernel.cluster), 2**31)))
            )
        pairs = zip(source.blocks, source.grid, strict=True)
        self._axes = {var: max(float(sampler.sample(extent).values), 1) for var, extent in pairs}
        self._profile = Profile(self._machine, tiles, not any(extent.sources for extent in grid))
        #: For each tensor: the distinct bytes that are wanted of it, and those of their sectors.
        self._traffic: dict[Buffer, list[float]] = defaultdict(lambda: [0.0, 0.0])
        #: The tensors whose size is no bound on what the walk has counted of them.
        self._guessed: set[Buffer] = set()
        self._largest_tensor = max(map(self._elements, tensors), default=1)
        self._has_fixed_tensors = all(constant(n) is not None for t in tensors for n in t.shape)

    def run(self) -> Profile:
        program, profile = self._program, self._profile
        self._group(program.body, _Place(program.block, np.True_))
        loaded = {load.buffer for work in profile.works for load in work.loads}
        for tensor, (useful, moved) in self._traffic.items():
            size = self._elements(tensor) * packed_bits(tensor.dtype) / 8
            # A tensor that is both read and written crosses twice.
            size *= 2 if tensor in program.written and tensor in loaded else 1
            size = useful if tensor in self._guessed else size
            profile.needed_bytes[tensor] = min(useful, size)
            profile.dram_bytes[tensor] = min(moved, size)
        profile.resident, profile.resident_limit = likely_residency(program)
        return profile

    def _elements(self, tensor: Buffer) -> float:
        sizes = map(self._sampler.sample, tensor.shape)
        return prod(TYPICAL_SIZE if s.sources - {SIZES} else max(float(s.values), 1) for s in sizes)

    def _group(self, body: Block, at: _Place) -> None:
        threads = at.threads.start + warp_numbers(at.threads) * WARP_THREADS + LANES
        with self._sampler.scope():
            self._sampler.bind(self._program.kernel.thread, Sample(threads))
            partial = at.threads.count % WARP_THREADS
            self._block(body, replace(at, active=threads < at.threads.stop) if partial else at)

    def _block(self, body: Block, at: _Place) -> None:
        with self._sampler.scope():
            for stmt in body:
                if isinstance(stmt, Producer):
                    threads = stmt.threads or Threads(0, 1)
                    self._group(stmt.body, replace(at, threads=threads, is_added=True))
                elif isinstance(stmt, ThreadGroup):
                    self._group(stmt.body, replace(at, threads=stmt.threads))
                elif isinstance(stmt, If):
                    self._branch(stmt, at)
                elif isinstance(stmt, For | While):
                    self._loop(stmt, at)
                elif isinstance(stmt, Parallel):
                    self._parallel(stmt, at)
                else:
                    self._simple(stmt, at)

    def _header(self, expr: Expr, stmt: Stmt, at: _Place) -> None:
        if at.whole or loads_in(expr):
            self._cost(_evaluation(expr, stmt), at)

    def _branch(self, stmt: If, at: _Place) -> None:
        """A condition that is not known holds always, or half the time if it has an `else`."""
        self._header(stmt.condition, stmt, at)
        if self._sampler.sources(stmt.condition) & UNKNOWN:
            # A side that only keeps the rings in step is no real `else`.
            only_steps = all(isinstance(inner, RingStep) for inner in stmt.otherwise)
            sides = (stmt.then,) if only_steps else (stmt.then, stmt.otherwise)
            for body in filter(None, sides):
                self._block(body, replace(at, count=at.count / len(sides)))
            return
        taken = np.asarray(self._sampler.sample(stmt.condition).values, bool)
        for body, side in ((stmt.then, taken), (stmt.otherwise, ~taken)):
            if body and (active := at.active & side).any():
                share = _share_of_warps(active) / _share_of_warps(at.active)
                if varies_by_lane(side):
                    self._block(body, replace(at, active=active, share=at.share * share))
                else:
                    self._block(body, replace(at, active=active, count=at.count * share))

    def _trips(self, stmt: For | While, at: _Place) -> tuple[Array, bool]:
        """At each point, and whether that is a guess."""
        if isinstance(stmt, TileLoop):
            return np.int64(1), False
        most = float(_TYPICAL_TRIPS)
        if isinstance(stmt, For):
            trips, sources = self._sampler.sample(stmt.extent)
            follows_tensors = not self._has_fixed_tensors and trips.max() > 0
            if not sources & {VARIABLES, DATA} and (SIZES not in sources or follows_tensors):
                return np.maximum(trips, 0), False
            most = min(most, self._program.facts.bounds(stmt.extent)[1])
        # A loop is unlikely to go on after it has covered the largest tensor.
        step = max((b.size for b in touched(stmt) if b.scope != "global"), default=1)
        if self._profile.has_fixed_grid:
            step = max(step, int(self._profile.tiles) * at.threads.count)
        return np.int64(max(min(most, self._largest_tensor / step), 1)), True

    def _loop(self, stmt: For | While, at: _Place) -> None:
        self._header(stmt.extent if isinstance(stmt, For) else stmt.condition, stmt, at)
        trips, is_guess = self._trips(stmt, at)
        # A warp goes on until its last lane is done.
        longest = trips.max(axis=(1, 2)) if np.ndim(trips) else np.asarray(trips)
        if not (mean := float(longest.mean())):
            return
        inside = replace(
            at, count=min(at.count * mean, _MOST_RUNS), is_guess=at.is_guess or is_guess
        )
        if np.ndim(trips) and (active := at.active & (trips > 0)).any():
            inside = replace(inside, active=active)
        with self._sampler.scope():
            if isinstance(stmt, For) and stmt.kind == "vectorized" and not at.whole:
                steps = np.arange(min(int(longest.max()), _MOST_ITERATIONS))[None, None]
                self._sampler.bind(stmt.var, Sample(steps))
                inside = replace(inside, whole=self._work(stmt, at), vector=steps.size)
            elif isinstance(stmt, For):
                self._sampler.count(stmt.var, trips, stmt.var)
            if not inside.whole:
                is_uneven = bool(is_guess or np.ptp(longest) > max(mean / 2, 1))
                loop = Loop(stmt, inside.count, at.loop, at.is_added, is_uneven)
                self._profile.loops.append(loop)
                (at.loop.body if at.loop else []).append(loop)
                inside = replace(inside, loop=loop)
            self._block(stmt.body, inside)

    def _parallel(self, stmt: Parallel, at: _Place) -> None:
        assert stmt.layout
        iterations, work = stmt.layout.extent(REG), self._work(stmt, at)
        steps = np.arange(min(iterations, _MOST_ITERATIONS))[None, None]
        pairs = zip(stmt.vars, stmt.layout.dims, strict=True)
        each = {var: prod(d.extent for d in digits if d.axis == REG) for var, digits in pairs}
        inside = replace(at, count=at.count * iterations, whole=work, iterations=each)
        with self._sampler.scope():
            if all(buffer.scope == "fragment" for buffer in touched(stmt)):
                indices = [LANES] * len(stmt.vars)  # No address is wanted of these.
            else:
                indices = stmt.layout.element(warp=warp_numbers(at.threads), lane=LANES, reg=steps)
                is_serial = any(buffer.scope == "local" for buffer in writes(stmt))
                inside = replace(inside, vector=1 if is_serial else steps.size)
            for var, index in zip(stmt.vars, indices, strict=True):
                self._sampler.bind(var, Sample(np.asarray(index), frozenset({var})))
            packed = PackedLoop.of(stmt, at.threads.warps, self._program.facts)
            self._block((packed.store,) if packed else stmt.body, replace(inside, packed=packed))

    def _work(self, stmt: Stmt, at: _Place) -> Work:
        work = Work(stmt, at.threads, at.count, at.loop, warps=at.threads.warps * at.share)
        self._profile.works.append(work)
        (at.loop.body if at.loop else []).append(work)
        return work

    def _simple(self, stmt: Stmt, at: _Place) -> None:
        sampler = self._sampler
        if (
            isinstance(stmt, Let)
            and isinstance(value := stmt.value, tirx.Select)
            and not at.whole
            and loads_in(value)
        ):
            # Only the lanes that select a load make it.
            sides = ((_evaluation(side, stmt),) for side in (value.true_value, value.false_value))
            self._branch(If(value.condition, *sides, span=stmt.span), at)
        elif isinstance(stmt, Let | Store | Intrinsic):
            self._cost(stmt, at)
        elif isinstance(stmt, Mma):
            self._mma(stmt, self._work(stmt, at))
        elif isinstance(stmt, BulkCopy):
            self._bulk(stmt, at)
        else:
            self._work(stmt, at).pipe_cycles = tile_cycles(stmt, at.threads, self._program)
        if isinstance(stmt, Let) and _is_float(stmt):
            sampler.bind(stmt.var, Sample(np.int64(1), sampler.sources(stmt.value) | {DATA}))
        elif isinstance(stmt, Let) and self._program.grid and stmt.var is self._program.grid.rank:
            # The first block of a pair issues the MMAs that both multiprocessors run.
            sampler.bind(stmt.var, Sample(np.int64(0), frozenset({stmt.var})))
        elif isinstance(stmt, Let):
            sample = sampler.sample(stmt.value)
            own = frozenset({stmt.var}) if stmt.var in self._axes else sample.sources
            sampler.bind(stmt.var, Sample(sample.values, own))
        elif isinstance(stmt, Store) and _is_integer_variable(stmt.buffer):
            sampler.assign(stmt.buffer, sampler.sample(stmt.value))

    def _cost(self, stmt: Stmt, at: _Place) -> None:
        """Add the arithmetic and the requests of a statement's own expressions."""
        memory = [a for a in own_accesses(stmt) if a.buffer.scope in ("global", "shared")]
        if not (at.whole or memory or isinstance(stmt, Store | Intrinsic) or _is_float(stmt)):
            return
        work, fast = at.whole or self._work(stmt, at), self._program.options.fast_math
        warps = at.threads.warps * at.share * at.count / work.count
        counter = getattr(at.loop.stmt, "var", None) if at.loop and not at.whole else None
        context = Context(at.iterations, min(at.vector, _USUAL_VECTOR), counter, at.packed)
        for expr in expressions(stmt):
            instructions = count_instructions(expr, self._sampler, context, fast=fast)
            work.pipe_cycles += pipe_cycles(instructions, warps, self._machine)
        for number, access in enumerate(memory):
            earlier = (a.region for a in memory[:number] if a.writes == access.writes)
            if not (access.region.shape or any(is_same_box(access.region, x) for x in earlier)):
                self._record(work, self._request(stmt, access, at, warps), at)

    def _request(self, stmt: Stmt, access: Access, at: _Place, warps: float) -> Request:
        buffer, starts = access.region.buffer, access.region.starts
        samples = [self._sampler.sample(index) for index in starts]
        active, *indices = first_active(at.active, [sample.values for sample in samples])
        bits = packed_bits(buffer.dtype)
        widest = VECTOR_BITS // bits
        if buffer.scope == "shared":
            layout = self._program.layouts.get(buffer) or Layout.dense(buffer.whole().extents)
            offsets = shared_offsets(layout, indices)
        else:
            strides = (self._sampler.sample(stride).values for stride in strides_of(buffer))
            with np.errstate(over="ignore"):
                offsets = sum(i * stride for i, stride in zip(indices, strides, strict=True))
            widest = global_run(buffer, self._program.facts)[1]
        if at.vector == 1 or any(map(loads_in, starts)):
            widest = 1
        pattern = find_pattern(offsets, active, bits, widest)
        if at.packed and widest > 1 and buffer.scope == "shared" and not access.writes:
            pattern = find_code_pattern(offsets, bits) or pattern
        if is_intrinsic(stmt, "cp_async"):
            pattern = replace(pattern, width=max(8 * (constant(stmt.args[2]) or 0) // bits, 1))
        request = _request_for(pattern, buffer, stmt, warps * pattern.share, writes=access.writes)
        is_loaded = any(DATA in s.sources and varies_by_lane(s.values) for s in samples)
        return replace(
            request,
            sources=frozenset().union(*(sample.sources for sample in samples)),
            is_gather=is_loaded and pattern.step_bytes is None,
            is_asynchronous=pattern.width * bits >= CP_ASYNC_BITS
            and _is_cp_async(stmt, buffer, at),
        )

    def _record(self, work: Work, request: Request, at: _Place) -> None:
        work.requests.append(request)
        if request.buffer.scope != "global":
            return
        # Blocks that differ only in an index which the address ignores read the same bytes.
        pointer, sources = request.buffer.root.address, request.sources
        sources |= frozenset() if pointer is None else self._sampler.sources(pointer)
        reuse = prod(extent for var, extent in self._axes.items() if var not in sources)
        if self._program.grid and self._program.grid.rank in sources:
            reuse /= prod(self._program.kernel.cluster)  # Each block of a cluster loads a part.
        runs = request.count * work.count * self._profile.tiles / reuse
        self._traffic[request.buffer][0] += runs * request.useful_bytes
        self._traffic[request.buffer][1] += runs * request.moved_bytes
        if at.is_guess or pointer is not None:
            self._guessed.add(request.buffer)

    def _bulk(self, copy: BulkCopy, at: _Place) -> None:
        is_load = copy.dst.buffer.scope == "shared"
        box = copy.src if is_load else copy.dst
        sources = frozenset().union(*map(self._sampler.sources, box.starts))
        count = at.threads.count // copy.leaders if copy.leaders else 1
        request = Request(box.buffer, copy.span, not is_load, count, *box_bytes(box))
        work = self._work(copy, at)
        if box.buffer.scope == "global":
            request = replace(request, sources=sources, is_bulk=True, is_asynchronous=True)
            self._record(work, request, at)

    def _mma(self, mma: Mma, work: Work) -> None:
        plan = mma.plan
        if is_fma(mma.by):
            work.pipe_cycles = prod(mma.c.extents) * plan.k / self._machine.fma_lanes
            return
        work.tensor_cycles = tensor_cycles(mma, self._machine)
        if plan.completion != "none" or not isinstance(plan.c, InRegisters):
            return
        # The warps that lie side by side in C each read the same rows of the other operand.
        for region, dims, across in ((mma.a, mma.dims[0], 1), (mma.b, mma.dims[1], 0)):
            if layout := region.buffer.scope == "shared" and self._program.layouts.get(
                region.buffer
            ):
                pattern = matrix_pattern(region, layout, dims)
                readers = prod(d.extent for d in plan.c.layout.dims[across] if d.axis == WARP)
                count = readers * prod(region.extents) / (pattern.width * WARP_THREADS)
                work.requests.append(_request_for(pattern, region.buffer, mma, count, writes=False))


def _is_cp_async(stmt: Stmt, source: Buffer, at: _Place) -> bool:
    """A loop that may use cp.async does so only for what it copies unchanged."""
    if not (isinstance(stmt, Store) and at.whole and isinstance(at.whole.stmt, AsyncLoop)):
        return is_intrinsic(stmt, "cp_async")
    value = stmt.value
    if isinstance(value, tirx.Select) and is_zero(value.false_value):
        value = value.true_value
    return isinstance(value, Load) and buffer_of(value) is source


def _evaluation(expr: Expr, stmt: Stmt) -> Let:
    """A statement for one expression of `stmt`, with none of its other effects."""
    return Let(variable("value", dtype_of(expr)), expr, span=stmt.span)


def _is_integer_variable(buffer: Buffer) -> bool:
    return buffer.scope == "local" and buffer.dtype in SIGNED and buffer.size == 1


def _is_float(stmt: Stmt) -> bool:
    return isinstance(stmt, Let) and "float" in dtype_of(stmt.var)


def _share_of_warps(active: Array) -> float:
    """Of the sampled instructions, the share in which some lane is active."""
    return float(active.any(axis=1).mean()) if np.ndim(active) else 1.0


def _request_for(
    pattern: Pattern, buffer: Buffer, stmt: Stmt, count: float, *, writes: bool
) -> Request:
    if buffer.scope == "shared":
        moved, lines = pattern.bank_passes() * LINE_BYTES, 0
    else:
        moved, lines = pattern.blocks(SECTOR_BYTES) * SECTOR_BYTES, pattern.blocks(LINE_BYTES)
    useful = pattern.useful_bytes
    return Request(buffer, stmt.span, writes, count, useful, moved, lines, pattern.step_bytes)
