"""Joins the accesses of a thread's iterations into vectors, cp.async and ldmatrix."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

from tvm import tirx

from tilegen.emitters.copy.cp_async import copy_async
from tilegen.emitters.storage import GlobalTensor, Memory, Registers, SharedTile
from tilegen.emitters.thread.bank_swaps import Swap
from tilegen.emitters.thread.iterations import Iterations, Table
from tilegen.hardware.targets import CP_ASYNC_BITS
from tilegen.ir.expr import (
    TRUE,
    Expr,
    Load,
    Var,
    conjunction,
    const,
    dtype_of,
    is_lazy,
    is_zero,
    loads_in,
    substitute,
)
from tilegen.ir.nodes import (
    Store,
    buffer_of,
)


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


@dataclass(frozen=True, kw_only=True)
class Vectors(Iterations):
    placement: Placement | None = None
    #: Every lane of the warp is here.
    converged: bool = True
    #: For the one access that is being emitted: a further condition, and the order of its vectors.
    guard: Expr = TRUE
    swap: Swap | None = None

    def is_harmless(self, memory: Memory, indices: Sequence[Expr]) -> bool:
        """Whether a load may run even where the author's condition would skip it."""
        buffer = memory.buffer
        if isinstance(memory, SharedTile):
            pairs = zip(indices, buffer.shape, strict=True)
            exists = all(all(self.out.facts.within(index, size)) for index, size in pairs)
        else:  # An address that the kernel computes may be null.
            exists = (buffer.base or buffer).address is None
        return exists and self._can_compute(indices)

    def _swapping(self, memory: Memory, indices: Sequence[Expr], runs: list[_Run]) -> Self:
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

    def _load_run(self, memory: Memory, indices: Sequence[Expr], run: _Run) -> list[Expr]:
        width = len(run.members)
        if width * memory.bits < 8:
            return [self.out.let(memory.load(run.indices))]
        registers = Registers(self.out, memory.buffer.name, memory.buffer.dtype, width)
        self._move_run(memory, indices, run, registers, load=True)
        return [registers.get(step) for step in range(width)]

    def _packed(self, memory: Memory, values: list[Expr]) -> Registers:
        registers = Registers(self.out, memory.buffer.name, memory.buffer.dtype, len(values))
        registers.set_words(0, values)
        return registers

    def _store_run(self, memory: Memory, stmt: Store, run: _Run, values: list[Expr]) -> None:
        if len(values) * memory.bits < 8:
            memory.store(run.indices, values[0])
        else:
            self._move_run(memory, stmt.indices, run, self._packed(memory, values), load=False)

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
