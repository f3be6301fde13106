"""Emits a loop that expands quantised values, two elements with each instruction.

What cannot be computed two-wide is emitted as in any other loop.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from tvm import ir, tirx

from tilegen.emitters.scalars import reinterpret
from tilegen.emitters.storage import VECTOR_BITS, Memory, Registers, SharedTile, power_dividing
from tilegen.emitters.thread.codes import (
    Code,
    Table,
    children,
    with_children,
)
from tilegen.emitters.thread.pairs import EXACT_UP_TO, Bits, Pairs
from tilegen.emitters.thread.two_wide import TWO_WIDE, PackedLoop
from tilegen.emitters.thread.vectorize import Group
from tilegen.hardware.atoms import F16
from tilegen.hardware.dtypes import packed_bits
from tilegen.ir.expr import (
    TRUE,
    Expr,
    Load,
    Var,
    called,
    cast,
    constant,
    divisors_in,
    dtype_of,
    is_lazy,
    loads_in,
    nodes_in,
    same,
    separate,
    variable,
)
from tilegen.ir.nodes import buffer_of


class PackedCode:
    """Emits a `PackedLoop`. The group has all of a thread's iterations, in order."""

    def __init__(self, loop: PackedLoop, group: Group) -> None:
        self._loop, self._group, self._out = loop, group, group.out
        self._pairs = Pairs(group.out)
        self._loaded: list[tuple[Expr, list[Bits] | None]] = []

    def is_safe(self) -> bool:
        """Whether even those parts of the value may be computed that a condition would skip."""
        value = self._loop.store.value
        for load in (load for load in loads_in(value) if is_lazy(value, load)):
            memory = self._out.storage.get(buffer_of(load))
            if isinstance(memory, Memory) and not self._group.is_harmless(memory, load.indices):
                return False
            if not isinstance(memory, Memory | Registers) or any(map(loads_in, load.indices)):
                return False
        return not (divisors_in(value) and nodes_in(value, (tirx.Select, tirx.And, tirx.Or)))

    def emit(self) -> None:
        store = self._loop.store
        self._out.mark(store.span)
        self._group.block((replace(store, value=self._rewritten(store.value)),))

    def _named(self, values: list[Expr]) -> Var:
        name = variable("element", dtype_of(values[0]))
        for iteration, value in zip(self._group.iterations, values, strict=True):
            iteration.values[name] = value
        return name

    def _rewritten(self, node: Expr, *, is_top: bool = False) -> Expr:
        """With a name for each part that is computed two-wide, or comes from a wide load."""
        if not is_top and (half := self._loop.pair_type(node)):
            halves = [
                x for pair in self._computed(node, half) for x in self._pairs.split(pair, half)
            ]
            return cast(self._named(halves), dtype_of(node))
        if (wide := self._loop.narrowed(node)) is not None:
            return self._named(self._pairs.narrow(self._computed(wide, F16), dtype_of(node)))
        if isinstance(node, Load) and (places := self._from_shared(node)):
            return self._named([self._pairs.element(place, dtype_of(node)) for place in places])
        if not loads_in(node) or isinstance(node, Load):
            return node
        return with_children(node, [self._rewritten(child) for child in children(node)])

    def _computed(self, node: Expr, half: str) -> list[Expr]:
        """The node's value in each two iterations."""
        loop, pairs = self._loop, self._pairs
        if isinstance(node, tirx.IntImm | tirx.FloatImm):
            return [pairs.literal(node.value, node.value, half)] * (loop.shape[2] // 2)
        if code := loop.code(node):
            return [pairs.convert(code, a, b, half) for a, b in self._places(code)]
        if (operation := loop.operation(node, half)) is not None:
            name, right = TWO_WIDE[type(operation)], self._computed(operation.b, half)
            if name == "sub" and (less := self._less(operation, right, half)):
                return less
            left = self._computed(operation.a, half)
            return [pairs.arithmetic(name, half, a, b) for a, b in zip(left, right, strict=True)]
        if isinstance(node, tirx.Cast) and loop.fits(node.value, half):
            return self._computed(node.value, half)
        values = self._group.values(self._rewritten(node, is_top=True))
        return [pairs.join(*values[n : n + 2]) for n in range(0, len(values), 2)]

    def _less(self, difference: Expr, zeros: list[Expr], half: str) -> list[Expr] | None:
        """A code less a whole zero point. That takes the code's bias along, once for many codes."""
        code, span = self._loop.code(difference.a), self._loop.span(difference.b)
        if not code or code.minifloat or not span:
            return None
        # A bias is at most half of what is exact, less the offset.
        if max(-span[0], span[1]) + abs(code.offset) > EXACT_UP_TO[half] // 2:
            return None
        found, pairs = [], self._pairs
        for (a, b), zero in zip(self._places(code), zeros, strict=True):
            biased, (low, high) = pairs.biased(code, a, b, half)
            moved = pairs.arithmetic("add", half, zero, pairs.literal(low, high, half))
            found.append(pairs.arithmetic("sub", half, biased, moved))
        return found

    # Loads

    def _places(self, code: Code) -> list[tuple[Bits, Bits]]:
        loaded = self._from_shared(code.load)
        loaded = loaded or [self._in_word(value) for value in self._group.values(code.load)]
        found = [Bits(word, start + code.starts[..., n]) for n, (word, start) in enumerate(loaded)]
        return list(zip(found[::2], found[1::2], strict=True))

    def _in_word(self, element: Expr) -> Bits:
        """Where an element is. If it has been cut out of a register, that register serves."""
        zeros, bits = np.zeros(self._loop.shape[:2], np.int64), packed_bits(dtype_of(element))
        inner = element
        if isinstance(inner, ir.Call) and called(inner)[0] == "reinterpret":
            (inner,) = children(inner)
        if isinstance(inner, tirx.Cast) and dtype_of(inner.value) == "uint32":
            inner = inner.value
            if bits == 4 and isinstance(inner, tirx.BitwiseAnd) and constant(inner.b) == 15:
                inner = inner.a
            start = self._out.facts.value(inner.b) if isinstance(inner, tirx.RShift) else None
            return Bits(self._pairs.name(inner if start is None else inner.a), zeros + (start or 0))
        return Bits(
            self._pairs.name(cast(reinterpret(element, f"uint{max(bits, 8)}"), "uint32")), zeros
        )

    def _from_shared(self, load: Expr) -> list[Bits] | None:
        if not (known := [places for old, places in self._loaded if same(old, load)]):
            self._loaded.append((load, self._read(load)))
        return known[0] if known else self._loaded[-1][1]

    def _read(self, load: Expr) -> list[Bits] | None:
        """Reads each aligned vector of a shared tile in which the thread needs anything, once.

        A thread may load more than it needs, if that takes fewer instructions: of four lanes that
        share 16 bytes, each keeps one byte of each word.
        """
        out, placement, indices = self._out, self._group.placement, list(load.indices)
        tile = out.storage.get(buffer_of(load))
        if not isinstance(tile, SharedTile) or not placement or tile.bits > 32:
            return None
        if (offsets := placement.offsets(tile, indices)) is None:
            return None
        parts = [separate(index, self._loop.loop.vars) or (index, index) for index in indices]
        dim, widest = tile.run([fixed for _, fixed in parts])
        if not (count := best_vector(offsets, tile.bits, widest)):
            return None
        moving, fixed = parts[dim]
        indices[dim] = moving // count * count + fixed
        vectors: dict[bytes, Registers] = {}
        found = []
        for position, iteration in enumerate(self._group.iterations):
            vector, within = np.divmod(offsets[..., position], count)
            if (key := vector.tobytes()) not in vectors:
                vectors[key] = Registers(out, tile.buffer.name, tile.buffer.dtype, count)
                address = placement.address(tile, indices, position, iteration.values)
                assert address is not None
                tile.load_vector(vectors[key], address, TRUE)
            word = vectors[key].word(int(within.flat[0]))
            found.append(Bits(reinterpret(word, "uint32"), within[0] * tile.bits % 32))
        return found


def best_vector(offsets: Table, bits: int, widest: int) -> int | None:
    """The elements in a vector, for the fewest loads. An element must be in the same one of a
    vector's words in all threads, and at the same place in it wherever the tile is read."""
    loads = {}
    count = power_dividing(VECTOR_BITS // bits, widest)
    while count * bits >= 8:
        vector, within = np.divmod(offsets, count)
        word = within * bits // 32
        if (word == word[:1, :1, :1]).all() and (within == within[:1]).all():
            loads[count] = len({vector[..., n].tobytes() for n in range(offsets.shape[-1])})
        count //= 2
    return min(loads, key=lambda count: (loads[count], count), default=None)
