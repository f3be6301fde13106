"""Vectorises a loop: runs a few independent iterations side by side.

Each statement is emitted for all the iterations before the next, so that their accesses to adjacent
elements become one vector load or store, cp.async or ldmatrix. Where that cannot be done, as under
a condition that differs between them, they run one after another.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import gcd
from typing import Any, Protocol

import numpy as np
import tvm_ffi
from tvm import tirx

from tilegen.emitters.builder import Builder
from tilegen.emitters.copy.cp_async import copy_async
from tilegen.emitters.storage import Fragment, GlobalTensor, Memory, Registers, SharedTile
from tilegen.emitters.thread.atomics import Atomic, add_vector, widest_add
from tilegen.emitters.thread.bank_swaps import Swap
from tilegen.emitters.thread.float_pairs import in_pairs
from tilegen.emitters.thread.interleaving import Interleaver, Neighbours
from tilegen.hardware.targets import CP_ASYNC_BITS
from tilegen.ir.effects import element, touched, writes
from tilegen.ir.evaluate import NotStaticError, evaluate
from tilegen.ir.expr import (
    SIGNED,
    TRUE,
    Expr,
    Load,
    Var,
    as_expr,
    cast,
    conjunction,
    conjuncts,
    const,
    constant,
    divisors_in,
    dtype_of,
    is_lazy,
    loads_in,
    map_loads,
    same,
    substitute,
    terms,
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
from tilegen.ir.walk import contains, map_operands, rewrite, walk
from tilegen.layout.core import REG

Table = np.ndarray[Any, Any]
#: A shorter vector is not worth a second version of its statements.
_SHORTEST_VECTOR = 4


@dataclass(frozen=True)
class Iteration:
    values: dict[Var, Expr]
    #: The loop's variables in the first thread. They pick a fragment's register in every thread.
    in_first_thread: dict[Var, Expr]


class Placement(Protocol):
    """What a loop's layout knows about its accesses to shared memory."""

    def offsets(self, tile: SharedTile, indices: Sequence[Expr]) -> Table | None:
        """The offset accessed, by corner of the region, warp, lane and register."""

    def address(
        self,
        tile: Memory,
        indices: Sequence[Expr],
        position: int,
        values: Mapping[Var, Expr],
        swap: Swap | None = None,
    ) -> Expr | None:
        """A cheaper form of the address in the iteration at `position`, which has `values`."""

    def swap(self, tile: SharedTile, indices: Sequence[Expr]) -> Swap | None:
        """How some lanes should reorder their accesses, to avoid bank conflicts."""

    def move_matrices(
        self, tile: SharedTile, indices: Sequence[Expr], registers: Registers, *, load: bool
    ) -> bool:
        """Move the whole group with ldmatrix or stmatrix, if they can."""


@dataclass(frozen=True)
class _Run:
    """Adjacent elements. `members` has, for each, the iterations that access it."""

    indices: list[Expr]
    dim: int
    members: list[list[int]]

    def at(self, step: int) -> list[Expr]:
        return [index + step if d == self.dim else index for d, index in enumerate(self.indices)]


@dataclass(frozen=True)
class Group:
    """The iterations that one thread runs side by side. `block` emits a loop body for them."""

    out: Builder
    iterations: list[Iteration]
    #: Emits statements that touch no fragment.
    emit: Callable[[Block], None]
    #: The variable that counts groups, and its extent.
    counter: tuple[Var, int] | None = None
    placement: Placement | None = None
    #: Copy from global to shared memory by cp.async where that is possible.
    asynchronous: bool = False
    #: Look for short formulas for the numbers of registers.
    short_indices: bool = False
    #: Every lane of the warp is here.
    converged: bool = True
    #: For the one access that is being emitted: a further condition, and the order of its vectors.
    guard: Expr = TRUE
    swap: Swap | None = None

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

    def _swapping(self, memory: Memory, indices: Sequence[Expr], runs: list[_Run]) -> Group:
        """This group, with the order in which it should move these runs."""
        if self.placement and isinstance(memory, SharedTile):
            swap, count = self.placement.swap(memory, indices), len(self.iterations)
            if swap and count % swap.span == 0:
                in_order = [
                    [[n + i] for i in range(swap.width)] for n in range(0, count, swap.width)
                ]
                if [run.members for run in runs] == in_order:
                    return replace(self, swap=swap)
        return self

    def _swapped(self, values: list[Expr]) -> list[Expr]:
        if not (swap := self.swap):
            return values
        held = Registers(self.out, "swapped", dtype_of(values[0]), len(values))
        held.set_words(0, values)
        for lane_bit, distance, _ in swap.exchanges:
            words = [self.out.let(word) for word in held.words()]
            swaps, apart = tirx.NE(self.out.lane & lane_bit, const(0)), distance // held.per_word
            for n, place in enumerate(held.words()):
                self.out.assign(place, tirx.Select(swaps, words[n ^ apart], words[n]))
        return [held.get(n) for n in range(held.count)]

    def _varies(self, expr: Expr) -> bool:
        first, *others = self.iterations
        used = variables_in(expr) & first.values.keys()
        return any(not same(first.values[v], other.values[v]) for v in used for other in others)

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

    def _agree(self, condition: Expr) -> bool:
        """Whether a condition is the same in all iterations, as `j < n` is between multiples."""
        if not self._varies(condition):
            return True
        if isinstance(condition, tirx.And | tirx.Or):
            return self._agree(condition.a) and self._agree(condition.b)
        if not isinstance(condition, tirx.LT | tirx.GE | tirx.LE | tirx.GT):
            return False
        if loads_in(condition) or dtype_of(condition.a) not in SIGNED:
            return False
        difference = condition.a - condition.b - int(isinstance(condition, tirx.LE | tirx.GT))
        steps = self._steps(difference)
        if steps is None or min(steps) < 0:
            return False
        first = substitute(difference, self.iterations[0].values)
        return self.out.facts.divisor(first) > max(steps)

    def _steps(self, index: Expr) -> list[int] | None:
        """How much an integer exceeds its first value in each iteration, if that is constant."""
        if not self._varies(index):
            return [0] * len(self.iterations)
        if loads_in(index) or dtype_of(index) not in SIGNED:
            return None
        values = [substitute(index, iteration.values) for iteration in self.iterations]
        steps = [self.out.facts.value(value - values[0]) for value in values]
        known = [step for step in steps if step is not None and abs(step) < 2**31]
        return known if len(known) == len(steps) else self._steps_by_terms(index)

    def _steps_by_terms(self, index: Expr) -> list[int] | None:
        """The same through divisions that no carry crosses: `(8 * n + v) % 96` grows as `v`."""
        total = np.zeros(len(self.iterations), np.int64)
        for factor, term in terms(index):
            if not self._varies(term):
                continue
            divides = isinstance(term, tirx.FloorDiv | tirx.FloorMod)
            size = (constant(term.b) or 0) if divides else 0
            if size <= 0 and same(term, index):
                return None
            if (steps := self._steps(term.a if size > 0 else term)) is None:
                return None
            if size > 0 and any(steps):
                first = substitute(term.a, self.iterations[0].values)
                if min(steps) < 0 or max(steps) >= gcd(self.out.facts.divisor(first), size):
                    return None
            total += factor * np.array(steps) * (size <= 0 or isinstance(term, tirx.FloorMod))
        return total.tolist() if abs(total).max() < 2**31 else None

    def _register(self, fragment: Fragment, indices: Sequence[Expr], at: Iteration) -> Size:
        """Which register holds an element, as a short formula in the counter if there is one.

        NVRTC copies the formula for every trip before it folds it, which takes long if it is long.
        """
        first = [substitute(index, at.in_first_thread) for index in indices]
        if self.counter and self.short_indices and (table := self._on_each_trip(first)):
            numbers = fragment.layout.locate(*table).get(REG, 0) + 0 * table[0]
            if (formula := _formula(numbers, self.counter[0])) is not None:
                return formula
        return fragment.register(first)

    def _on_each_trip(self, values: Sequence[Size]) -> list[Table] | None:
        """Each value for every value of the counter, if it depends on nothing else."""
        if not self.counter:
            return None
        trips = np.arange(self.counter[1])
        try:
            return [evaluate(as_expr(v), {self.counter[0]: trips}) + 0 * trips for v in values]
        except NotStaticError:
            return None

    def _resolve(self, expr: Expr, at: Iteration, loaded: dict[int, Expr] | None = None) -> Expr:
        """`expr` in one iteration, with fragments' elements as registers."""

        def load(node: Expr) -> Expr:
            storage = self.out.storage.get(buffer_of(node))
            if isinstance(storage, Fragment):
                return storage.get(self._register(storage, list(node.indices), at))
            return loaded.get(node.__chandle__(), node) if loaded else node

        return substitute(map_loads(expr, load), at.values)

    def _alone(self, block: Block, at: Iteration) -> Block:
        """`block` as plain thread-level statements for one iteration."""

        def change(stmt: Stmt) -> list[Stmt]:
            if isinstance(stmt, Store):
                storage = self.out.storage.get(stmt.buffer)
                if isinstance(storage, Fragment):
                    register = self._register(storage, stmt.indices, at)
                    return [storage.setter(register, self._resolve(stmt.value, at))]
            return [map_operands(stmt, lambda expr: self._resolve(expr, at))]

        return rewrite(block, change)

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

    def _with_common_tests(self, expr: Expr) -> Expr:
        """A choice that all the iterations make alike is made by the first, as at a row's end."""

        def choice(node: Expr) -> Expr:
            test = node.condition
            if "float" not in dtype_of(node) or loads_in(test) or not self._agree(test):
                return node
            test = substitute(test, self.iterations[0].values)
            return tirx.Select(test, node.true_value, node.false_value)

        return tvm_ffi.structural_map(expr, (tirx.Select, choice))

    def _load(self, load: Expr, whole: Expr) -> list[Expr] | None:
        memory, indices = self.out.storage.get(buffer_of(load)), list(load.indices)
        if not isinstance(memory, Memory) or any(map(loads_in, indices)):
            return None
        if is_lazy(whole, load) and not self.is_harmless(memory, indices):
            return None
        if isinstance(memory, SharedTile) and (registers := self._matrices(memory, indices, None)):
            return [registers.get(position) for position in range(registers.count)]
        runs = self._runs(memory, indices)
        if runs is None:
            return None
        elements: dict[int, Expr] = {}
        group = self._swapping(memory, indices, runs)
        for run in runs:
            values = group._load_run(memory, indices, run)
            elements |= {i: v for v, users in zip(values, run.members, strict=True) for i in users}
        return group._swapped([elements[position] for position in range(len(self.iterations))])

    def is_harmless(self, memory: Memory, indices: Sequence[Expr]) -> bool:
        """Whether a load may run even where the author's condition would skip it."""
        buffer = memory.buffer
        if isinstance(memory, SharedTile):
            pairs = zip(indices, buffer.shape, strict=True)
            exists = all(all(self.out.facts.within(index, size)) for index, size in pairs)
        else:  # An address that the kernel computes may be null.
            exists = (buffer.base or buffer).address is None
        return exists and self._can_compute(indices)

    def _can_compute(self, indices: Sequence[Expr]) -> bool:
        divisors = (divisor for index in indices for divisor in divisors_in(index))
        return all(self.out.facts.bounds(divisor)[0] > 0 for divisor in divisors)

    def _matrices(
        self, tile: SharedTile, indices: Sequence[Expr], values: list[Expr] | None
    ) -> Registers | None:
        if not (self.placement and self.converged and len(self.iterations) * tile.bits >= 32):
            return None
        registers = Registers(self.out, "matrices", tile.buffer.dtype, len(self.iterations))
        if values:
            registers.set_words(0, values)
        moved = self.placement.move_matrices(tile, indices, registers, load=values is None)
        return registers if moved else None

    def _runs(self, memory: Memory, indices: Sequence[Expr], most: int = 32) -> list[_Run] | None:
        """The group's elements as aligned vectors, all of the greatest width possible."""
        columns = [self._steps(index) for index in indices]
        if None in columns or any(map(loads_in, indices)):
            return None
        users: dict[tuple[int, ...], list[int]] = {}
        for position, steps in enumerate(zip(*filter(None, columns), strict=True)):
            users.setdefault(steps, []).append(position)
        first = [substitute(index, self.iterations[0].values) for index in indices]
        dim, width = memory.run(first)
        width = min(width, most)

        def along(steps: tuple[int, ...], position: int) -> tuple[int, ...]:
            return (*steps[:dim], steps[dim] // width * width + position, *steps[dim + 1 :])

        while any(along(steps, i) not in users for steps in users for i in range(width)):
            width //= 2
        return [
            _Run(
                [index + step for index, step in zip(first, start, strict=True)],
                dim,
                [users[along(start, i)] for i in range(width)],
            )
            for start in users
            if start[dim] % width == 0
        ]

    def _address(self, memory: Memory, indices: Sequence[Expr], run: _Run) -> Expr:
        if self.placement:
            first = run.members[0][0]
            values = self.iterations[first].values
            address = self.placement.address(memory, indices, first, values, self.swap)
            if address is not None:
                return address
        return memory.address(run.indices)

    def _straddles(self, memory: Memory, run: _Run) -> bool:
        """Whether the tensor's edge may cut through the run."""
        size, width, facts = memory.buffer.shape[run.dim], len(run.members), self.out.facts
        if isinstance(memory, SharedTile) or facts.divides(width, size):
            return False
        return not facts.within(run.indices[run.dim] + (width - 1), size)[1]

    def _move_run(
        self,
        memory: Memory,
        indices: Sequence[Expr],
        run: _Run,
        registers: Registers,
        *,
        load: bool,
    ) -> None:
        """One vector access; or, where the tensor's edge cuts the run, one for each element."""
        move = memory.load_vector if load else memory.store_vector
        if not self._straddles(memory, run):
            guard = conjunction([memory.guard(run.indices), self.guard])
            move(registers, self._address(memory, indices, run), guard)
            return
        elements = [run.at(step) for step in range(registers.count)]
        with self.out.when(memory.guard(elements[-1])):
            move(registers, memory.address(run.indices), TRUE)
        with self.out.otherwise():
            if load:
                registers.set_words(0, [memory.load(at) for at in elements])
            else:
                for step, at in enumerate(elements):
                    memory.store(at, registers.get(step))

    def _load_run(self, memory: Memory, indices: Sequence[Expr], run: _Run) -> list[Expr]:
        width = len(run.members)
        if width * memory.bits < 8:
            return [self.out.let(memory.load(run.indices))]
        registers = Registers(self.out, memory.buffer.name, memory.buffer.dtype, width)
        self._move_run(memory, indices, run, registers, load=True)
        return [registers.get(step) for step in range(width)]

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

    def _packed(self, memory: Memory, values: list[Expr]) -> Registers:
        registers = Registers(self.out, memory.buffer.name, memory.buffer.dtype, len(values))
        registers.set_words(0, values)
        return registers

    def _store_run(self, memory: Memory, stmt: Store, run: _Run, values: list[Expr]) -> None:
        if len(values) * memory.bits < 8:
            memory.store(run.indices, values[0])
        else:
            self._move_run(memory, stmt.indices, run, self._packed(memory, values), load=False)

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

    def _copy(self, tile: SharedTile, stmt: Store) -> bool:
        """Emit `tile[...] = tensor[...]`, perhaps `if condition else 0`, as cp.async."""
        load, wanted = stmt.value, TRUE
        if isinstance(load, tirx.Select) and is_zero(load.false_value):
            load, wanted = load.true_value, load.condition
        source = self.out.storage.get(buffer_of(load)) if isinstance(load, Load) else None
        if not isinstance(source, GlobalTensor) or not self._agree(wanted):
            return False
        if wanted is not TRUE and not self._can_compute(list(load.indices)):
            return False
        for width in (32, 16, 8, 4, 2, 1):
            if not CP_ASYNC_BITS <= width * tile.bits <= 4 * CP_ASYNC_BITS:
                continue
            reads = self._runs(source, list(load.indices), width)
            stores = self._runs(tile, stmt.indices, width)
            if not reads or not stores or len(reads[0].members) != width:
                continue
            if [run.members for run in reads] != [run.members for run in stores]:
                continue
            if not any(self._straddles(source, run) for run in reads):
                wanted = self._resolve(wanted, self.iterations[0])
                for read, store in zip(reads, stores, strict=True):
                    address = self._address(tile, stmt.indices, store)
                    origin = self._address(source, list(load.indices), read)
                    copy_async(self.out, address, source, read.indices, width, wanted, origin)
                return True
        return False


def _formula(numbers: Table, counter: Var) -> Size | None:
    """`numbers[counter]` as a constant plus a multiple of each digit of `counter`, if it is one.

    For [1, 3, 1, 3] that is `1 + counter % 2 * 2`.
    """
    total: Size = int(numbers[0])
    trips, rest, weight = np.arange(len(numbers)), numbers - numbers[0], 1
    while rest.any():
        if weight >= len(numbers):
            return None
        steps = rest[::weight].tolist()
        extent = next((n for n, step in enumerate(steps) if step != n * steps[1]), len(steps))
        digit = cast(counter, "int32") // weight
        total += (digit % extent if extent < len(steps) else digit) * steps[1]
        rest, weight = rest - trips // weight % extent * steps[1], weight * extent
    return total


def is_zero(expr: Expr) -> bool:
    """Whether `expr` is a literal whose bits are all zero."""
    while isinstance(expr, tirx.Cast):
        expr = expr.value
    literal = isinstance(expr, tirx.IntImm | tirx.FloatImm)
    return literal and expr.value == 0 and not np.signbit(expr.value)
