"""Counts what one block of a traced launch must do, and the memory that it must hold.

The counts are for `bounds`, so they err on the low side: an expression is counted once for each
distinct value that it takes, as if the compiler hoisted all that it could.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil, prod
from typing import Any

import numpy as np
from tvm import ir as tvm_ir
from tvm import tirx

from tilegen.hardware.dtypes import DTYPES
from tilegen.hardware.machine import LINE_BYTES
from tilegen.ir import nodes as ir
from tilegen.ir.effects import operands, own_accesses, touched
from tilegen.ir.expr import Expr, Var, called, constant, dtype_of, loads_in, nodes_in, variables_in
from tilegen.ir.walk import contains, expressions
from tilegen.tune.samples import Data, Samples

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Min, tirx.Max, tvm_ir.Call)
#: The functions that take a MUFU instruction, with fast math or without.
_MUFU = frozenset({"exp", "exp2", "exp10", "sqrt", "rsqrt", "tanh", "sinh", "cosh"})


@dataclass(eq=False)
class Phase:
    """One block's work in all the trips of one loop, without its inner loops; or outside any."""

    trips: float
    stages: int
    parent: Phase | None = None
    #: Each GEMM, and how often it runs.
    products: list[tuple[ir.Gemm, float]] = field(default_factory=list)
    #: The bytes of each global tensor that are read, and the bytes that are written to any.
    loads: dict[ir.Buffer, float] = field(default_factory=dict)
    stored_bytes: float = 0
    #: What is copied from global memory to shared tiles, and in how many rows of up to 128 bytes.
    tile_bytes: float = 0
    tile_rows: float = 0
    #: Without those copies, and without the operands of GEMMs.
    shared_bytes: float = 0
    #: In lanes of the FMA pipe, and of MUFU.
    operations: float = 0
    functions: float = 0
    reductions: float = 0


@dataclass(frozen=True)
class Work:
    """One launch. Where blocks differ, the counts are their mean."""

    blocks: int
    threads: int
    #: The first is the work outside every loop.
    phases: list[Phase]
    #: The distinct bytes of global memory that the whole launch reads, and that it writes.
    read_bytes: float
    written_bytes: float
    #: The most that is alive at one moment: of shared tiles in all their stages, of fragments, and
    #: of the fragments that are not accumulators.
    shared_bytes: int
    fragment_bytes: int
    operand_bytes: int
    #: Whether the grid is known while compiling, and whether all its blocks take the same steps.
    is_static: bool
    is_even: bool
    #: Whether a size, a trip count or a branch around tile operations had to be guessed.
    is_guess: bool
    #: Whether it is for want of an argument's contents.
    lacks_data: bool


def count_work(function: ir.Function, sizes: Mapping[str, float], data: Data) -> list[Work]:
    """The work of each launch. `sizes` and `data` give what is known only at run time."""
    return [_Counter(kernel, Samples(sizes, data)).work() for kernel in function.kernels]


def _mean(times: Any) -> float:
    return float(times.mean() if isinstance(times, np.ndarray) else times)


def _bytes(buffer: ir.Buffer, elements: Any) -> float:
    return _mean(elements) * DTYPES[buffer.dtype].bits / 8


class _Lifetimes:
    """When each tile is needed, by a clock that counts statements."""

    def __init__(self) -> None:
        self.clock = 0
        self._lives: dict[ir.Buffer, list[int]] = {}
        self._stages: dict[ir.Buffer, int] = {}
        #: A fragment that only passes between element-wise steps is made and used up bit by bit.
        #: It is held whole across a GEMM or a loop, and across a reduction of itself.
        self._stops: list[tuple[int, ir.Stmt]] = []

    def step(self, stmt: ir.Stmt) -> None:
        self.clock += 1
        whole = isinstance(stmt, ir.Parallel)
        for tile in touched(stmt) if whole else (access.buffer for access in own_accesses(stmt)):
            if tile.scope in ("shared", "fragment"):
                self._lives.setdefault(tile.root, [self.clock, 0])[1] = self.clock
        if isinstance(stmt, ir.Gemm | ir.Reduce | ir.For | ir.While):
            self._stops.append((self.clock, stmt))

    def end_loop(self, body: ir.Block, start: int, stages: int) -> None:
        for life in self._lives.values():
            if life[0] < start < life[1]:
                life[1] = self.clock + 1
        for load in (s for s in body if isinstance(s, ir.Copy) and s.src.buffer.scope == "global"):
            if stages > 1 and (tile := load.dst.buffer.root).scope == "shared":
                self._stages[tile] = stages if load.dst.is_whole else 1
                self._lives[tile] = [min(self._lives[tile][0], start), self.clock]

    def shared_bytes(self) -> int:
        tiles = {t: life for t, life in self._lives.items() if t.scope == "shared"}
        sizes = [(_bytes(t, t.size) * self._stages.get(t, 1), a, b) for t, (a, b) in tiles.items()]
        totals = (sum(size for size, a, b in sizes if a <= now <= b) for _, now, _ in sizes)
        return int(max(totals, default=0))

    def fragment_bytes(self, *, accumulators: bool) -> int:
        sums = {stmt.c.buffer.root for _, stmt in self._stops if isinstance(stmt, ir.Gemm)}
        tiles = {t: life for t, life in self._lives.items() if t.scope == "fragment"}
        most = 0.0
        for now, stmt in self._stops:
            held = {tile for tile, (first, last) in tiles.items() if first < now < last}
            if isinstance(stmt, ir.Reduce):
                held &= {stmt.src.buffer.root}
            elif isinstance(stmt, ir.Gemm):
                held |= {stmt.c.buffer.root} & tiles.keys()
            most = max(most, sum(_bytes(t, t.size) for t in held if accumulators or t not in sums))
        return int(most)


class _Counter:
    """In each method, `times` is how often the statement runs: a number, or one for each sample."""

    def __init__(self, kernel: ir.Kernel, samples: Samples) -> None:
        self._kernel, self._samples, self._lifetimes = kernel, samples, _Lifetimes()
        self._phases = [Phase(trips=1, stages=1)]
        #: The most distinct bytes that one statement reads (False) or writes (True) of a tensor.
        self._footprints: dict[tuple[ir.Buffer, bool], float] = {}
        self._grid: dict[Var, int] = {}
        self._is_even = True
        #: The trips of the enclosing loops over tiles, and of those over elements or threads.
        self._outer: dict[Var, Any] = {}
        self._inner: dict[Var, Any] = {}
        #: The loops with which the variable of each `Let` changes.
        self._changes: dict[Var, set[Var]] = {}

    def work(self) -> Work:
        kernel, samples, lifetimes = self._kernel, self._samples, self._lifetimes
        grid = [max(int(samples.guess(extent)), 0) for extent in kernel.grid]
        self._grid = dict(zip(kernel.blocks, grid, strict=True))
        for var, extent in self._grid.items():
            samples.count(var, extent)
        self._block(kernel.body, self._phases[0], 1.0)
        distinct = [0.0, 0.0]
        for (tensor, stores), size in self._footprints.items():
            whole = _bytes(tensor, prod(_mean(samples.guess(n)) for n in tensor.shape))
            distinct[stores] += min(size, whole)
        return Work(
            prod(grid),
            kernel.threads,
            self._phases,
            distinct[False],
            distinct[True],
            lifetimes.shared_bytes(),
            lifetimes.fragment_bytes(accumulators=True),
            lifetimes.fragment_bytes(accumulators=False),
            is_static=all(constant(extent) is not None for extent in kernel.grid),
            is_even=self._is_even,
            is_guess=samples.guessed,
            lacks_data=samples.lacks_data,
        )

    def _block(self, body: ir.Block, phase: Phase, times: Any) -> None:
        self._is_even &= not isinstance(times, np.ndarray) or not np.ptp(times)
        for stmt in body:
            self._lifetimes.step(stmt)
            if isinstance(stmt, ir.For | ir.While):
                self._loop(stmt, phase, times)
            elif isinstance(stmt, ir.If):
                # Both sides of an unknown branch count, since they may be two roles of the block.
                has_tiles = contains([stmt], ir.Gemm, ir.Copy, ir.For)
                taken = self._samples.value(stmt.condition, is_vital=has_tiles)
                self._block(stmt.then, phase, times if taken is None else times * taken)
                self._block(stmt.otherwise, phase, times if taken is None else times * (1 - taken))
            elif isinstance(stmt, ir.Gemm):
                phase.products.append((stmt, _mean(times)))
            elif isinstance(stmt, ir.Copy):
                self._copy(stmt, phase, times)
            elif isinstance(stmt, ir.Reduce):
                phase.operations += _mean(times) * prod(stmt.src.extents) / 2
                phase.reductions += _mean(times)
            elif isinstance(stmt, ir.Parallel):
                self._elements((stmt,), phase, times)
            else:
                self._inner = {self._kernel.thread: self._kernel.threads}
                self._elements((stmt,), phase, times * self._kernel.threads)
                self._inner = {}

    def _loop(self, loop: ir.For | ir.While, parent: Phase, times: Any) -> None:
        trips, stages, start, outer = 1, 1, self._lifetimes.clock, self._outer
        if isinstance(loop, ir.For):
            trips, stages = self._trips(loop), max(loop.stages, 1)
            self._outer = {**outer, loop.var: trips}
        self._phases.append(phase := Phase(_mean(times * trips), stages, parent))
        self._block(loop.body, phase, times * trips)
        self._outer = outer
        self._lifetimes.end_loop(loop.body, start, min(stages, int(np.max(trips))))

    def _trips(self, loop: ir.For) -> Any:
        trips = np.maximum(self._samples.guess(loop.extent), 0)
        self._samples.count(loop.var, trips)
        return trips

    def _copy(self, copy: ir.Copy, phase: Phase, times: Any) -> None:
        source, target = copy.src.buffer, copy.dst.buffer
        self._move(source, copy.src.starts, phase, times * self._inside(copy.src), stores=False)
        if (source.scope, target.scope) != ("global", "shared"):
            self._move(target, copy.dst.starts, phase, times * self._inside(copy.dst), stores=True)
        else:
            phase.tile_bytes += _bytes(target, times * prod(copy.dst.extents))
            *rows, width = copy.dst.shape or (1,)
            phase.tile_rows += _mean(times) * prod(rows) * ceil(_bytes(source, width) / LINE_BYTES)

    def _inside(self, region: ir.Region) -> float:
        """The elements of a region, without those beyond a global tensor's edge."""
        elements = float(prod(region.extents))
        shape = region.buffer.shape if region.buffer.scope == "global" else ()
        for size, extent in zip(shape, region.extents, strict=False):
            if extent > 1 and (known := _mean(self._samples.guess(size))) % extent:
                elements *= known / (ceil(known / extent) * extent)
        return elements

    def _move(
        self, buffer: ir.Buffer, at: Sequence[Expr], phase: Phase, elements: Any, *, stores: bool
    ) -> None:
        size = _bytes(buffer, elements)
        if buffer.scope == "shared":
            phase.shared_bytes += size
        elif buffer.scope == "global":
            if stores:
                phase.stored_bytes += size
            else:
                phase.loads[buffer] = phase.loads.get(buffer, 0) + size
            changing = self._changes_with(*at)
            blocks = prod(extent for var, extent in self._grid.items() if var in changing)
            # The loads of single elements have had their repeats taken out already.
            once = _bytes(buffer, self._distinct(changing, elements)) if not self._inner else size
            # The patches of a convolution, and a view with a cache hint, are no new bytes.
            key = buffer.root if buffer.patches or not buffer.is_reshaped else buffer, stores
            self._footprints[key] = max(self._footprints.get(key, 0), once * blocks)

    def _elements(self, body: ir.Block, phase: Phase, times: Any) -> None:
        """Statements that work on single elements."""
        for stmt in body:
            for expr in expressions(stmt):
                self._expression(expr, phase, times)
            inner = self._inner
            if isinstance(stmt, ir.Let):
                self._samples.define(stmt.var, stmt.value)
                self._changes[stmt.var] = self._changes_with(stmt.value)
            elif isinstance(stmt, ir.Parallel):
                self._inner = inner | dict(zip(stmt.vars, stmt.extents, strict=True))
                for var, extent in zip(stmt.vars, stmt.extents, strict=True):
                    self._samples.count(var, extent)
                self._elements(stmt.body, phase, times * prod(stmt.extents))
            elif isinstance(stmt, ir.For):
                self._inner = inner | {stmt.var: (trips := self._trips(stmt))}
                self._elements(stmt.body, phase, times * trips)
            elif isinstance(stmt, ir.If):
                if (taken := self._samples.value(stmt.condition)) is not None:
                    self._elements(stmt.then, phase, times * taken)
                    self._elements(stmt.otherwise, phase, times * (1 - taken))
            elif isinstance(stmt, ir.Store):
                self._move(stmt.buffer, stmt.indices, phase, times, stores=True)
            elif isinstance(stmt, ir.Intrinsic) and stmt.name == "atomic":
                for access in operands(stmt):
                    self._move(access.buffer, access.region.starts, phase, times, stores=True)
            self._inner = inner

    def _expression(self, expr: Expr, phase: Phase, times: Any) -> None:
        for load in loads_in(expr):
            if (buffer := ir.buffer_of(load)).scope in ("global", "shared"):
                count = self._distinct(self._changes_with(load), times)
                self._move(buffer, list(load.indices), phase, count, stores=False)
        # Integer arithmetic is mostly on indices, and is folded away.
        for node in nodes_in(expr, _ARITHMETIC) if "float" in dtype_of(expr) else ():
            if (dtype := DTYPES.get(dtype_of(node))) and dtype.kind == "float":
                # One instruction works on two 16-bit floats, and an FMA does two operations.
                lanes = self._distinct(self._changes_with(node), times) * min(dtype.bits / 32, 1)
                if not isinstance(node, tvm_ir.Call):
                    phase.operations += lanes / 2
                elif called(node)[0] in _MUFU:
                    phase.functions += lanes

    def _changes_with(self, *exprs: Expr) -> set[Var]:
        """The enclosing loops and the block indices with which the values may change."""
        scopes = {ir.buffer_of(load).scope for expr in exprs for load in loads_in(expr)}
        variables = (var for expr in exprs for var in variables_in(expr))
        found = {loop for var in variables for loop in self._changes.get(var, (var,))}
        found.update([*self._outer, *self._grid] if scopes - {"global"} else ())
        found.update(self._inner if "local" in scopes else ())
        return found

    def _distinct(self, changing: set[Var], times: Any) -> float:
        loops = self._outer | self._inner
        return _mean(times / prod(np.maximum(n, 1) for v, n in loops.items() if v not in changing))
