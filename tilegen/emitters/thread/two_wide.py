"""Decides which parts of a loop's value can be computed on pairs of 16-bit floats.

The results must be those of the author's arithmetic, bit for bit. So an operation is done two-wide
only if it rounds to 16 bits anyway, or is exact in them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np
import tvm_ffi
from ml_dtypes import iinfo
from tvm import ir, tirx

from tilegen.emitters.thread.codes import (
    Code,
    children,
    code_of,
    may_hold_codes,
    with_children,
)
from tilegen.emitters.thread.pairs import EXACT_UP_TO, HALVES
from tilegen.hardware.atoms import E4M3, E5M2, F16, F32
from tilegen.hardware.dtypes import DTYPES
from tilegen.hardware.targets import WARP_THREADS
from tilegen.ir.effects import reads
from tilegen.ir.expr import (
    SIGNED,
    Expr,
    Var,
    const,
    constant,
    divisors_in,
    dtype_of,
    loads_in,
    nodes_in,
    same,
    size_of,
    substitute,
    variables_in,
)
from tilegen.ir.facts import Facts
from tilegen.ir.nodes import Block, If, Let, Parallel, Store, buffer_of
from tilegen.layout.core import REG

#: All of a thread's iterations are written out, so there must not be too many.
_MOST_ELEMENTS = 256
#: Spelling names out could grow an expression exponentially.
_MOST_NODES = 512
_LARGEST_TABLE = 256
#: The types of one byte that are made from pairs of float16.
BYTES = ("int8", "uint8", E4M3, E5M2)
TWO_WIDE = {tirx.Add: "add", tirx.Sub: "sub", tirx.Mul: "mul"}


def stores_in(body: Block, names: dict[Var, Expr] | None = None) -> list[Store] | None:
    """A body as stores alone: its names are spelled out, and a branch with a store to one place on
    both sides is a choice between two values. None if it does anything else."""
    found, names = list[Store](), dict(names or {})
    for stmt in body:
        if isinstance(stmt, Let) and size_of(value := substitute(stmt.value, names)) < _MOST_NODES:
            names[stmt.var] = value
        elif isinstance(stmt, Store):
            indices = tuple(substitute(index, names) for index in stmt.indices)
            found.append(replace(stmt, indices=indices, value=substitute(stmt.value, names)))
        elif isinstance(stmt, If):
            sides = [stores_in(block, names) or [] for block in (stmt.then, stmt.otherwise)]
            if [len(side) for side in sides] != [1, 1]:
                return None
            (a,), (b,) = sides
            if a.buffer is not b.buffer or not same(list(a.indices), list(b.indices)):
                return None
            found.append(
                replace(a, value=choice(substitute(stmt.condition, names), a.value, b.value))
            )
        else:
            return None
    # A name's load must not move past a store to what it reads.
    is_safe = len(found) == 1 or reads(*body).isdisjoint(store.buffer.root for store in found)
    return found if is_safe else None


def choice(condition: Expr, a: Expr, b: Expr) -> Expr:
    """`a if condition else b`, with all that the two have in common outside the choice.

    Integers that differ in more than one place are left whole, for `code_of` to see through.
    """
    if same(a, b):
        return a
    if type(a) is type(b) and not isinstance(a, ir.Call | tirx.Select) and (parts := children(a)):
        pairs = list(zip(parts, children(b), strict=True))
        is_alike = all(dtype_of(x) == dtype_of(y) for x, y in pairs)
        if is_alike and ("float" in dtype_of(a) or sum(not same(*pair) for pair in pairs) == 1):
            return with_children(a, [choice(condition, *pair) for pair in pairs])
    return tirx.Select(condition, a, b)


def expands_codes(value: Expr) -> bool:
    """Whether the value makes a float of 16 or 32 bits out of a narrower one, or of an integer,
    that it loads; by a conversion, or by a look in a table. Or a byte out of a part of one."""
    floats = (*HALVES, F32)
    if dtype_of(value) in BYTES and _cuts_words(value):
        return True
    return any(map(is_look_up, loads_in(value))) or any(
        may_hold_codes(dtype_of(load))
        for node in nodes_in(value, (tirx.Cast, ir.Call))
        for source in children(node)[:1]
        if dtype_of(node) in floats and dtype_of(source) not in floats
        for load in loads_in(source)
    )


def _cuts_words(node: Expr) -> bool:
    if isinstance(node, tirx.BitwiseAnd | tirx.RShift | tirx.FloorMod | tirx.FloorDiv):
        return any(may_hold_codes(dtype_of(load)) for load in loads_in(node))
    return any(map(_cuts_words, children(node)))


def is_look_up(load: Expr) -> bool:
    """Whether it reads a small table of floats, at a place that a loaded code gives."""
    table, (index, *others) = buffer_of(load), load.indices
    is_small = not others and 0 < (constant(table.shape[0]) or 0) <= _LARGEST_TABLE
    codes = [dtype_of(inner) for inner in loads_in(index)] if is_small else []
    return table.dtype in (*HALVES, F32) and bool(codes) and all(map(may_hold_codes, codes))


def _without_outer_variables(value: Expr, loop: Parallel, facts: Facts) -> Expr:
    """`(k * 64 + j) % 8` picks the same bits as `j % 8`, whatever `k` is."""

    def remainder(node: Expr) -> Expr:
        outer, size = variables_in(node) - set(loop.vars), constant(node.b)
        if not outer or size is None or loads_in(node) or dtype_of(node) not in SIGNED:
            return node
        if isinstance(node, tirx.BitwiseAnd) and (size < 0 or (size := size + 1) & (size - 1)):
            return node
        whole = tirx.FloorMod(node.a, const(size, dtype_of(node)))
        if size <= 0 or any(dtype_of(var) not in SIGNED for var in outer) or divisors_in(whole):
            return node
        inner = substitute(whole, {var: const(0, dtype_of(var)) for var in outer})
        return inner if facts.value(whole - inner) == 0 else node

    return tvm_ffi.structural_map(value, ((tirx.FloorMod, tirx.BitwiseAnd), remainder))


class PackedLoop:
    """What is known of the values in a loop with one store, before anything is emitted."""

    def __init__(self, loop: Parallel, store: Store, warps: int, facts: Facts) -> None:
        assert loop.layout
        self.store = replace(store, value=_without_outer_variables(store.value, loop, facts))
        self.loop, self.shape = loop, (warps, WARP_THREADS, loop.layout.extent(REG))
        warp, lane, reg = np.indices(self.shape)
        places = (index + 0 * reg for index in loop.layout.element(warp=warp, lane=lane, reg=reg))
        self._values = dict(zip(loop.vars, places, strict=True))
        self._codes: dict[int, tuple[Expr, Code | None]] = {}

    @staticmethod
    def of(loop: Parallel, warps: int, facts: Facts) -> PackedLoop | None:
        """None unless the loop converts codes, or works on a fragment of 16-bit floats."""
        layout = loop.layout
        assert layout
        if layout.extent(REG) % 2 or layout.extent(REG) > _MOST_ELEMENTS:
            return None
        if layout.padded_shape != layout.shape or len(stores := stores_in(loop.body) or []) != 1:
            return None
        value, buffer = stores[0].value, stores[0].buffer
        is_two_wide = type(value) in TWO_WIDE and buffer.dtype in HALVES
        is_two_wide &= buffer.scope == "fragment"
        if buffer.scope == "local" or not (is_two_wide or expands_codes(value)):
            return None
        packed = PackedLoop(loop, stores[0], warps, facts)
        return packed if is_two_wide or packed._has_codes(packed.store.value) else None

    def _has_codes(self, node: Expr) -> bool:
        is_own = self.pair_type(node) is not None or self.narrowed(node) is not None
        return is_own or any(map(self._has_codes, children(node)))

    def code(self, node: Expr) -> Code | None:
        if (address := node.__chandle__()) not in self._codes:
            self._codes[address] = node, code_of(node, self._values)
        return self._codes[address][1]

    def span(self, node: Expr) -> tuple[int, int] | None:
        """The bounds of a sum of integer codes that nothing rounds or wraps."""
        found, kind = None, type(node)
        if kind in (tirx.IntImm, tirx.FloatImm):
            is_whole = node.value % 1 == 0 and (node.value or not np.signbit(node.value))
            found = (int(node.value),) * 2 if is_whole else None
        elif code := self.code(node):
            return None if code.minifloat else (code.offset, code.offset + (1 << code.width) - 1)
        elif kind is tirx.Cast:
            found = self.span(node.value)
        elif kind in (tirx.Add, tirx.Sub) and (a := self.span(node.a)) and (b := self.span(node.b)):
            found = (a[0] + b[0], a[1] + b[1]) if kind is tirx.Add else (a[0] - b[1], a[1] - b[0])
        low, high = _exact_integers(dtype_of(node))
        return found if found and low <= found[0] and found[1] <= high else None

    def fits(self, node: Expr, half: str) -> bool:
        """Whether `half` surely holds the value as it is."""
        if dtype_of(node) == half or ((code := self.code(node)) and code.minifloat):
            return True
        if span := self.span(node):
            is_small = max(-span[0], span[1]) <= EXACT_UP_TO[half]
            return is_small and (bool(code) or all(self.fits(x, half) for x in children(node)))
        if dtype_of(node) == F32 and isinstance(node, tirx.FloatImm):
            with np.errstate(over="ignore"):
                return bool(float(np.array(node.value, DTYPES[half].numpy)) == node.value)
        return dtype_of(node) == F32 and isinstance(node, tirx.Cast) and self.fits(node.value, half)

    def operation(self, node: Expr, half: str) -> Expr | None:
        """The addition, subtraction or product of two `half`s that gives the node's value.

        float32 has more than twice their precision, so a stop there changes no rounding.
        """
        if isinstance(node, tirx.Cast) and (dtype_of(node.value), dtype_of(node)) == (F32, half):
            node = node.value
        elif not self.fits(node, half):
            return None
        is_two_wide = type(node) in TWO_WIDE and self.fits(node.a, half) and self.fits(node.b, half)
        return node if is_two_wide else None

    def pair_type(self, node: Expr) -> str | None:
        """In which 16-bit floats a node is computed two-wide, if it is."""
        dtype = dtype_of(node)
        if dtype not in (*HALVES, F32) or not loads_in(node):
            return None
        for half in (dtype, F16) if dtype in HALVES else (F16,):
            if self.code(node) or self.span(node):
                if self.fits(node, half):
                    return half
            elif half == dtype and self.operation(node, half) is not None:
                return half
        return None

    def narrowed(self, node: Expr) -> Expr | None:
        """If a node of one byte is made from pairs of float16, what those hold."""
        if dtype_of(node) not in BYTES or not loads_in(node):
            return None
        if "int" in dtype_of(node):
            # Only a whole value is worth it, since an operand would have to be cut out again.
            is_cut = node.same_as(self.store.value) and _cuts_words(node)
            return node if is_cut and self.span(node) and self.fits(node, F16) else None
        inner = node.value if isinstance(node, tirx.Cast) else None
        is_exact = inner is not None and self.fits(inner, F16)
        return inner if is_exact and expands_codes(node) else None

    def two_wide_steps(self, node: Expr) -> Iterator[tuple[int, tuple[int, int]]]:
        """For each node that is computed two-wide, by its address: about how many integer and float
        instructions a pair takes. Those within a code take none of their own."""
        code = self.code(node) if self.pair_type(node) or self.span(node) else None
        if code:
            yield from ((inner.__chandle__(), (0, 0)) for inner in nodes_in(node))
            yield node.__chandle__(), (2, 1)
        elif loads_in(node):
            for child in children(node):
                yield from self.two_wide_steps(child)
            if self.pair_type(node):
                yield node.__chandle__(), (0, int(type(node) in TWO_WIDE))

    def converts_singly(self, node: Expr) -> bool:
        """Whether some loaded integer becomes a float by itself, in every iteration."""
        is_sum = self.span(node) and self.pair_type(node)
        if self.code(node) or is_sum or self.narrowed(node) is not None:
            return False
        is_cast = isinstance(node, tirx.Cast) and "float" in dtype_of(node) and loads_in(node)
        if is_cast and "float" not in dtype_of(node.value):
            return variables_in(node) >= set(self.loop.vars)
        return any(map(self.converts_singly, children(node)))


@cache
def _exact_integers(dtype: str) -> tuple[int, int]:
    if DTYPES[dtype].kind in ("int", "uint"):
        return iinfo(dtype).min, iinfo(dtype).max
    most = {**EXACT_UP_TO, F32: 1 << 24}.get(dtype, -1)
    return -most, most
