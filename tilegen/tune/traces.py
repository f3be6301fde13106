"""Reads traced tile IR for the rest of the tuner: its tensors, its sizes and its work."""

from __future__ import annotations

import contextlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir as tvm_ir
from tvm import tirx

from tilegen.hardware.dtypes import DTYPES
from tilegen.ir import nodes as ir
from tilegen.ir.effects import accesses, own_accesses, reads, touched, writes
from tilegen.ir.evaluate import NotStaticError, evaluate
from tilegen.ir.expr import Expr, Var, constant, dtype_of, variables_in
from tilegen.ir.printer import show
from tilegen.ir.walk import blocks, expressions, walk
from tilegen.tune.model import Launch, Phase, Product

#: An argument, its axis unless it is a scalar, and the name of the size that it gives.
Axis = tuple[int, int | None, str]
#: Stands for a size that nothing gives, and for a bound that is loaded from memory.
NOMINAL_SIZE = 1024
#: Trip counts may differ between blocks, so they are averaged over these points of the grid.
_SAMPLES = (np.arange(8) + 0.5) / 8
_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Min, tirx.Max, tirx.Select, tirx.Cast)


class Parameters:
    """What a call passes: all the parameters but `outputs`."""

    def __init__(self, function: ir.Function, outputs: Sequence[int]) -> None:
        self._function = function
        self._passed = [p for index, p in enumerate(function.params) if index not in outputs]
        self._tensors = [p for p in self._passed if isinstance(p, ir.Buffer)]
        self.names: list[str] = [parameter.name for parameter in self._passed]

    def describe(self) -> list[str]:
        return [
            f"{p.name}: {p.dtype}[{', '.join(map(show, p.shape))}]"
            if isinstance(p, ir.Buffer)
            else f"{p.name}: {dtype_of(p)}"
            for p in self._function.params
        ]

    def dynamic_axes(self) -> list[Axis]:
        """Where a call gives a run-time size: the argument, its axis if it has one, and a name."""
        found: list[Axis] = []
        for index, parameter in enumerate(self._passed):
            if isinstance(parameter, ir.Buffer):
                sizes = enumerate(parameter.shape)
                found += [(index, axis, show(n)) for axis, n in sizes if constant(n) is None]
            elif "float" not in dtype_of(parameter):
                found.append((index, None, parameter.name))
        return found

    def overwritten(self) -> tuple[int, ...]:
        """The arguments that the kernel writes and never reads."""
        body = [stmt for kernel in self._function.kernels for stmt in kernel.body]
        blind = writes(*body) - reads(*body)
        tensors = ((i, p) for i, p in enumerate(self._passed) if isinstance(p, ir.Buffer))
        return tuple(index for index, tensor in tensors if tensor in blind)

    def cannot_make_up(self, sizes: Mapping[str, float]) -> list[str]:
        """What only a caller knows: sizes, scalars, and tensors that may be lengths or indices."""
        blind = [self._passed[index].name for index in self.overwritten()]
        needed = [p.name for p in self._passed if not isinstance(p, ir.Buffer)]
        for size in (size for tensor in self._tensors for size in tensor.shape):
            needed += [] if isinstance(size, int) else sorted(v.name for v in variables_in(size))
        integers = [t.name for t in self._tensors if t.dtype in ("int32", "int64")]
        missing = [name for name in needed if name not in sizes]
        return list(dict.fromkeys([*missing, *(name for name in integers if name not in blind)]))


class _Values(Mapping[Any, Any]):
    """The values of variables in the sampled blocks. A `Let` is worked out only when needed."""

    def __init__(self, sizes: Mapping[str, float]) -> None:
        self.sizes = sizes
        self.known: dict[Var, Any] = {}
        self.lets: dict[Var, Expr] = {}

    def __getitem__(self, var: Var) -> Any:
        if var in self.known:
            return self.known[var]
        if var in self.lets:
            with contextlib.suppress(NotStaticError):
                return evaluate(self.lets[var], self)
        elif var.name in self.sizes:
            return np.int64(self.sizes[var.name])
        raise KeyError(var)

    def __iter__(self) -> Iterator[Var]:
        return iter(self.known)

    def __len__(self) -> int:
        return len(self.known)

    def guess(self, size: ir.Size) -> Any:
        known = constant(size)
        return self._guess(size) if known is None else known

    def _guess(self, size: Expr) -> Any:
        with contextlib.suppress(NotStaticError):
            return evaluate(size, self)
        for var in variables_in(size):
            if var in self.lets and var not in self:
                self.known[var] = self._guess(self.lets[var])
        return np.maximum(evaluate(size, self, NOMINAL_SIZE), 1)


def _bytes(region: ir.Region) -> float:
    return prod(region.extents) * DTYPES[region.buffer.dtype].bits / 8


def _tile_bytes(tile: ir.Buffer) -> int:
    return tile.size * DTYPES[tile.dtype].bits // 8


@dataclass
class _Counter:
    """Adds up one block's work. `times` is how often the statement at hand runs."""

    values: _Values
    threads: int
    phases: list[Phase] = field(default_factory=list)
    traffic: dict[ir.Buffer, float] = field(default_factory=dict)
    versions: dict[ir.Buffer, int] = field(default_factory=dict)
    #: The first and the last step at which each tile is needed.
    lives: dict[ir.Buffer, list[int]] = field(default_factory=dict)
    clock: int = 0
    #: The steps that need whole fragments at once: products, and the ends of reductions and loops.
    stops: list[float] = field(default_factory=list)

    def block(self, body: ir.Block, phase: Phase, times: float) -> None:
        for stmt in body:
            self.clock += 1
            for tile in touched(stmt) if isinstance(stmt, ir.Parallel) else _own(stmt):
                if tile.scope in ("shared", "fragment"):
                    self.lives.setdefault(tile, [self.clock, 0])[1] = self.clock
            if isinstance(stmt, ir.Gemm | ir.Reduce | ir.For | ir.While):
                self.stops.append(self.clock + (0 if isinstance(stmt, ir.Gemm) else 0.5))
            if isinstance(stmt, ir.For | ir.While):
                self._loop(stmt, phase, times)
            elif isinstance(stmt, ir.If):
                taken = self._share(stmt.condition)
                self.block(stmt.then, phase, times * (1 if taken is None else taken))
                self.block(stmt.otherwise, phase, times * (1 if taken is None else 1 - taken))
            elif isinstance(stmt, ir.Let):
                self.values.lets[stmt.var] = stmt.value
            else:
                self._statement(stmt, phase, times)

    def _share(self, condition: Expr) -> float | None:
        try:
            return float(np.mean(evaluate(condition, self.values)))
        except NotStaticError:
            return None

    def _loop(self, loop: ir.For | ir.While, outer: Phase, times: float) -> None:
        trips, stages, start = 1.0, 0, self.clock
        if isinstance(loop, ir.For):
            extents = np.maximum(self.values.guess(loop.extent), 0)
            self.values.known[loop.var] = extents // 2
            trips, stages = float(np.mean(extents)), max(loop.stage or [loop.stages - 1]) + 1
        phase = Phase(trips=times * trips, stages=max(stages, 1), parent=outer)
        self.phases.append(phase)
        self.block(loop.body, phase, times * trips)
        for life in self.lives.values():
            if life[0] < start < life[1]:
                life[1] = self.clock
        loads = [s for s in loop.body if isinstance(s, ir.Copy) and s.src.buffer.scope == "global"]
        for load in loads if stages > 1 else ():
            if (tile := load.dst.buffer).scope == "shared" and tile in self.lives:
                self.versions[tile] = max(1, min(stages, int(trips)))
                self.lives[tile] = [min(self.lives[tile][0], start), self.clock]

    def _statement(self, stmt: ir.Stmt, phase: Phase, times: float) -> None:
        if isinstance(stmt, ir.Gemm):
            phase.products.append(_product(stmt, times))
        elif isinstance(stmt, ir.Copy):
            for region in (stmt.src, stmt.dst):
                self._move(region, phase, times * (2 if stmt.add else 1))
            if "fragment" in (stmt.src.buffer.scope, stmt.dst.buffer.scope):
                phase.operations += times * prod(stmt.src.extents) / 2
        elif isinstance(stmt, ir.Reduce):
            phase.operations += times * prod(stmt.src.extents)
            phase.exchanges += times
        elif isinstance(stmt, ir.Parallel):
            self._elementwise(stmt.body, phase, times * prod(stmt.extents))
        else:
            self._elementwise((stmt,), phase, times * self.threads)

    def _elementwise(self, body: ir.Block, phase: Phase, times: float) -> None:
        def count(node: Expr) -> None:
            # Index arithmetic is mostly folded or hoisted.
            if "float" in dtype_of(node):
                if isinstance(node, tvm_ir.Call):
                    phase.functions += times
                else:
                    phase.operations += times / 2

        for stmt in body:
            for expr in expressions(stmt):
                tvm_ffi.structural_walk(expr, ((*_ARITHMETIC, tvm_ir.Call), count))
            for access in own_accesses(stmt):
                self._move(access.region, phase, times)
            phase.operations += times / 2 * isinstance(stmt, ir.Store)
            trips = np.mean(self.values.guess(stmt.extent)) if isinstance(stmt, ir.For) else 1
            for inner in blocks(stmt):
                self._elementwise(inner, phase, times * max(float(trips), 0))

    def _move(self, region: ir.Region, phase: Phase, times: float) -> None:
        if (buffer := region.buffer).scope == "global":
            phase.global_bytes += times * _bytes(region)
            self.traffic[buffer] = self.traffic.get(buffer, 0) + times * _bytes(region)
        elif buffer.scope == "shared":
            phase.shared_bytes += times * _bytes(region)

    def _is_held(self, fragment: ir.Buffer) -> bool:
        """A value that only passes between element-wise steps is made and used up bit by bit."""
        first, last = self.lives[fragment]
        return bisect_left(self.stops, first) < bisect_right(self.stops, last)

    def peak_bytes(self, scope: str) -> int:
        sizes = {
            t: _tile_bytes(t) * self.versions.get(t, 1)
            for t in self.lives
            if t.scope == scope and (scope == "shared" or self._is_held(t))
        }
        # A statement's result can take the place of an operand that dies there.
        moments = (self.lives[tile][0] + 0.5 for tile in sizes)
        totals = (
            sum(size for t, size in sizes.items() if self.lives[t][0] < now < self.lives[t][1])
            for now in moments
        )
        return max([0, *totals, *sizes.values()])


def _own(stmt: ir.Stmt) -> list[ir.Buffer]:
    return [access.buffer for access in own_accesses(stmt)]


def _product(gemm: ir.Gemm, times: float) -> Product:
    m, n = (gemm.c.extents[dim] for dim in gemm.dims[2])
    k = gemm.a.extents[gemm.dims[0][0 if gemm.transpose_a else 1]]
    in_registers = gemm.a.buffer.scope == "fragment"
    dtype = gemm.a.buffer.dtype
    return Product(m, n, k, dtype, times, in_registers, gemm.policy, gemm.emitter)


def launches(function: ir.Function, sizes: Mapping[str, float]) -> list[Launch]:
    """The work of each launch, with `sizes` for what is known only at run time."""
    found = []
    for kernel in function.kernels:
        values = _Values(sizes)
        grid = [max(int(values.guess(extent)), 0) for extent in kernel.grid]
        for var, extent in zip(kernel.blocks, grid, strict=True):
            values.known[var] = (_SAMPLES * extent).astype(np.int64)
        counter = _Counter(values, kernel.threads, [Phase(trips=1, stages=1)])
        counter.block(kernel.body, counter.phases[0], 1)
        tensors = [
            (moved, prod(int(values.guess(n)) for n in t.shape) * DTYPES[t.dtype].bits / 8)
            for t, moved in counter.traffic.items()
        ]
        shared, fragments = counter.peak_bytes("shared"), counter.peak_bytes("fragment")
        found.append(Launch(prod(grid), kernel.threads, shared, fragments, counter.phases, tensors))
    return found


def pipelined_products(function: ir.Function) -> int:
    """The most products in any one pipelined loop that loads from global memory."""
    statements = (stmt for kernel in function.kernels for stmt in walk(kernel.body))
    loops = [stmt for stmt in statements if isinstance(stmt, ir.For) and stmt.stages]
    loading = [loop for loop in loops if any(a.buffer.scope == "global" for a in accesses(loop))]
    return max((sum(isinstance(s, ir.Gemm) for s in walk(x.body)) for x in loading), default=0)
