"""Vectorises a loop: runs a few independent iterations side by side.

Each statement is emitted for all the iterations before the next, so that their accesses to adjacent
elements become one vector load or store, cp.async or ldmatrix. Where that cannot be done, as under
a condition that differs between them, they run one after another.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from tvm import tirx

from tilegen.emitters.storage import Fragment, GlobalTensor, Memory, SharedTile
from tilegen.emitters.thread.atomics import Atomic, add_vector, widest_add
from tilegen.emitters.thread.float_pairs import in_pairs
from tilegen.emitters.thread.interleaving import Interleaver, Neighbours
from tilegen.emitters.thread.iterations import Iteration
from tilegen.emitters.thread.vectors import Vectors
from tilegen.ir.effects import element, touched, writes
from tilegen.ir.expr import (
    SIGNED,
    Expr,
    Var,
    cast,
    conjuncts,
    const,
    dtype_of,
    is_lazy,
    loads_in,
    map_loads,
    same,
    variable,
    variables_in,
)
from tilegen.ir.nodes import (
    Block,
    Break,
    Buffer,
    Continue,
    For,
    If,
    Intrinsic,
    Let,
    Size,
    Stmt,
    Store,
    buffer_of,
)
from tilegen.ir.walk import contains, walk

#: A shorter vector is not worth a second version of its statements.
_SHORTEST_VECTOR = 4


@dataclass(frozen=True, kw_only=True)
class Group(Vectors):
    """The iterations that one thread runs side by side. `block` emits a loop body for them."""

    #: Emits statements that touch no fragment.
    emit: Callable[[Block], None]
    #: Copy from global to shared memory by cp.async where that is possible.
    asynchronous: bool = False

    def block(self, block: Block) -> None:
        steps = self.iterations[0].in_first_thread.keys()
        for stmt in Interleaver(steps, self.out.facts, self._is_constant).join(block):
            self.out.mark(stmt.span)
            if isinstance(stmt, Neighbours):
                self._neighbours(stmt)
            elif isinstance(stmt, Let):
                self._let(stmt)
            elif isinstance(stmt, Store):
                self._store(stmt)
            elif isinstance(stmt, Intrinsic) and stmt.result is not None:
                self._intrinsic(stmt, stmt.result)
            elif not self._together(stmt):
                for iteration in self.iterations:
                    self.emit(self._alone((stmt,), iteration))

    def block_where(self, exists: Expr, block: Block) -> None:
        """Emit a block for iterations that may be padding. Its vector loads come before the
        branch, so that they are in flight together with those of the other groups."""
        guarded, written = replace(self, guard=exists, converged=False), writes(*block)

        def ahead(load: Expr, whole: Expr) -> Expr:
            tensor, indices = self.out.storage.get(buffer_of(load)), list(load.indices)
            if not isinstance(tensor, GlobalTensor | SharedTile) or tensor.buffer.root in written:
                return load
            if is_lazy(whole, load) or variables_in(load) & inner or not self._can_compute(indices):
                return load
            runs = self._runs(tensor, indices)
            if not runs or any(len(r.members) == 1 or self._straddles(tensor, r) for r in runs):
                return load
            guarded._let(Let(name := variable(tensor.buffer.name, tensor.buffer.dtype), load))
            return name

        plain = [stmt for stmt in block if isinstance(stmt, Let | Store)]
        if len(plain) == len(block) and not self.asynchronous:
            inner = {stmt.var for stmt in plain if isinstance(stmt, Let)}
            for n, stmt in enumerate(plain):
                self.out.mark(stmt.span)
                value = map_loads(stmt.value, partial(ahead, whole=stmt.value))
                plain[n] = replace(stmt, value=value)
            block = tuple(plain)
        self.block((If(exists, block),))

    def _is_constant(self, buffer: Buffer) -> bool:
        memory = self.out.storage.get(buffer)
        return isinstance(memory, GlobalTensor) and memory.constant and buffer.root.address is None

    def _neighbours(self, stmt: Neighbours) -> None:
        """Emit them as one access of a larger group, with an iteration for each element."""
        buffer, (*outer, index) = stmt.first.buffer, stmt.first.starts
        step, value = variable("step", dtype_of(index)), variable(buffer.name, buffer.dtype)
        indices, members = (*outer, index + step), []
        for at, (n, name) in product(self.iterations, enumerate(stmt.names)):
            own = {step: const(n, dtype_of(step))} | ({} if stmt.load else {value: at.values[name]})
            members.append((at, name, Iteration(at.values | own, at.in_first_thread)))
        wide = replace(self, iterations=[each for *_, each in members], placement=None)
        if stmt.load:
            wide._let(Let(value, buffer.load(indices)))
            for at, name, each in members:
                at.values[name] = each.values[value]
        else:
            wide._store(Store(buffer, indices, value))

    def _together(self, stmt: Stmt) -> bool:
        """Emit a statement once for all the iterations, and say whether that was possible."""
        first, inner = self.iterations[0], replace(self, converged=False)
        if isinstance(stmt, Intrinsic) and stmt.name == "atomic":
            return self._add(*stmt.args)
        if isinstance(stmt, If) and self._agree(stmt.condition):
            with self.out.when(self._resolve(stmt.condition, first)):
                inner.block(stmt.then)
            if stmt.otherwise:
                with self.out.otherwise():
                    inner.block(stmt.otherwise)
            return True
        if isinstance(stmt, If) and self._is_an_edge(stmt):
            with self.out.when(self._resolve(stmt.condition, self.iterations[-1])):
                # What this arm names must not outlive it.
                own = [replace(at, values=dict(at.values)) for at in self.iterations]
                replace(inner, iterations=own).block(stmt.then)
            with self.out.otherwise():
                for iteration in self.iterations:
                    self.emit(self._alone((stmt,), iteration))
            return True
        if isinstance(stmt, For) and not self._varies(stmt.extent):
            if stmt.kind == "vectorized" or contains(stmt.body, Break, Continue):
                return False
            unroll = None if stmt.kind == "serial" else True
            with self.out.loop(self._resolve(stmt.extent, first), stmt.var, unroll=unroll):
                inner.block(stmt.body)
            return True
        return False

    def _is_an_edge(self, branch: If) -> bool:
        """Whether it keeps accesses to a tensor before an end that may lie within a vector.

        The condition then holds for all the iterations if it does for the last.
        """
        plain = all(isinstance(stmt, Let | Store | If) for stmt in walk(branch.then))
        if not plain or all(buffer.scope != "global" for buffer in touched(*branch.then)):
            return False
        for test in (each for each in conjuncts(branch.condition) if not self._agree(each)):
            is_less = isinstance(test, tirx.LT) and dtype_of(test.a) in SIGNED
            steps = self._steps(test.a - test.b) if is_less and not loads_in(test) else None
            if not steps or max(steps) != steps[-1]:
                return False
        return len(self.iterations) >= _SHORTEST_VECTOR

    def _let(self, stmt: Let) -> None:
        if self._varies(stmt.value):
            values = [self.out.let(value, stmt.var.name) for value in self.values(stmt.value)]
        else:
            value = self.out.let(self._resolve(stmt.value, self.iterations[0]), stmt.var.name)
            values = [value] * len(self.iterations)
        for iteration, value in zip(self.iterations, values, strict=True):
            iteration.values[stmt.var] = value

    def _intrinsic(self, stmt: Intrinsic, result: Var) -> None:
        for iteration in self.iterations:
            own = tirx.Var(result.name, result.ty)
            self.emit(self._alone((replace(stmt, result=own),), iteration))
            iteration.values[result] = own

    def values(self, expr: Expr) -> list[Expr]:
        """`expr` in each iteration, after loading what it reads from memory."""
        expr = self._with_common_tests(expr)
        loaded: list[dict[int, Expr]] = [{} for _ in self.iterations]
        done: list[tuple[Expr, list[Expr] | None]] = []
        for load in loads_in(expr):
            earlier = next((pair for pair in done if same(pair[0], load)), None)
            done.append(earlier or (load, self._load(load, expr)))
            for table, value in zip(loaded, done[-1][1] or (), strict=False):
                table[load.__chandle__()] = value
        each = zip(self.iterations, loaded, strict=True)
        return in_pairs(self.out, [self._resolve(expr, *pair) for pair in each])

    def _store(self, stmt: Store) -> None:
        storage = self.out.storage.get(stmt.buffer)
        if self.asynchronous and isinstance(storage, SharedTile) and self._copy(storage, stmt):
            return
        values = self.values(stmt.value)
        if isinstance(storage, Fragment):
            self._store_registers(storage, stmt, values)
            return
        if isinstance(storage, SharedTile) and self._matrices(storage, stmt.indices, values):
            return
        if isinstance(storage, Memory) and (runs := self._runs(storage, stmt.indices)):
            group = self._swapping(storage, stmt.indices, runs)
            values = group._swapped(values)
            for run in runs:
                group._store_run(storage, stmt, run, [values[users[-1]] for users in run.members])
            return
        for iteration, value in zip(self.iterations, values, strict=True):
            self.out.store(stmt.buffer, [self._resolve(i, iteration) for i in stmt.indices], value)

    def _add(self, operation: Any, order: Any, place: Any, value: Any) -> bool:
        """Emit atomic additions as vectors, if each iteration has an element of its own."""
        out, memory = self.out, self.out.storage.get(place.buffer)
        if (operation, order) != ("add", "relaxed") or not isinstance(memory, Memory):
            return False
        runs = self._runs(memory, place.starts, widest_add(memory, out.target.capability))
        width = len(runs[0].members) if runs else 1
        # Even single floats gain by the loop's cheap addresses: ptxas branches around a dear one.
        is_single = width == 1 and (memory.space, place.buffer.dtype) != ("global", "float32")
        if not runs or is_single or len(runs) * width != len(self.iterations):
            return False
        memory.rely_on_alignment(width * memory.bits // 8)
        values = self.values(cast(value, place.buffer.dtype))
        for run in runs:
            registers = self._packed(memory, [values[users[0]] for users in run.members])
            whole = memory.guard(run.at(width - 1))
            add_vector(out, registers, self._address(memory, place.starts, run), whole)
            if self._straddles(memory, run):
                with out.when(tirx.Not(whole)):
                    for step in range(width - 1):
                        one = Atomic(out, element(place.buffer, run.at(step)), order)
                        one.update(operation, registers.get(step), returns=False)
        return True

    def _store_registers(self, fragment: Fragment, stmt: Store, values: list[Expr]) -> None:
        registers = [self._register(fragment, stmt.indices, at) for at in self.iterations]
        size = fragment.per_word
        if size > 1 and self._fills_words(registers, size):
            for first in range(0, len(values), size):
                fragment.set_words(registers[first], values[first : first + size])
        else:
            for register, value in zip(registers, values, strict=True):
                fragment.set(register, value)

    def _fills_words(self, registers: list[Size], size: int) -> bool:
        if len(registers) % size or (rows := self._on_each_trip(registers)) is None:
            return False
        words = np.stack(rows, -1).reshape(-1, size)
        return bool((words == words[:, :1] // size * size + np.arange(size)).all())
