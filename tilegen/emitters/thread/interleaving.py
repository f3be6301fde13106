"""Joins the accesses with which one iteration covers neighbouring elements, such as `X[2 * j]` and
`X[2 * j + 1]`. Each alone is strided, and so would move one element at a time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilegen.hardware.dtypes import packed_bits
from tilegen.ir.effects import element, touched, writes
from tilegen.ir.expr import (
    Expr,
    Var,
    constant,
    is_lazy,
    loads_in,
    map_loads,
    same,
    signed_terms,
    variable,
    widened,
)
from tilegen.ir.facts import Facts
from tilegen.ir.nodes import Block, Buffer, Let, Region, Stmt, Store, buffer_of
from tilegen.ir.walk import map_operands

_STRIDES = 2, 4, 8


@dataclass(frozen=True, eq=False)
class Neighbours(Stmt):
    """Loads `names`, or stores them, at consecutive elements along the last dimension."""

    first: Region
    names: tuple[Var, ...]
    load: bool


def stride_of(place: Region, steps: Collection[Var]) -> int:
    """How many elements each iteration owns along the last dimension, if the index shows that."""
    if place.buffer.scope not in ("global", "shared") or packed_bits(place.buffer.dtype) < 8:
        return 1
    factors = [factor for factor, term in signed_terms(place.starts[-1], 1) if term in steps]
    return min(factors) if factors and min(factors) in _STRIDES else 1


class _Member(NamedTuple):
    """An access to one of `stride` neighbours, of which `first` is the first."""

    first: Region
    stride: int
    position: int


class Interleaver:
    def __init__(
        self, steps: Collection[Var], facts: Facts, is_constant: Callable[[Buffer], bool]
    ) -> None:
        """`steps` are the loop's variables. Of a constant tensor, more may be read than is used."""
        self._steps, self._facts, self._is_constant = steps, facts, is_constant

    def join(self, block: Block) -> Block:
        """The block, with each full set of neighbours as one `Neighbours`."""
        return tuple(self._join_stores(list(self._join_loads(list(block)))))

    def _member(self, place: Region) -> _Member | None:
        if (count := stride_of(place, self._steps)) == 1 or any(map(loads_in, place.starts)):
            return None
        *outer, index = place.starts
        parts = signed_terms(index, 1)
        position = sum(factor * (constant(term) or 0) for factor, term in parts) % count
        if not self._facts.divides(count, index - position):
            return None
        return _Member(element(place.buffer, (*outer, index - position)), count, position)

    def _is_beside(self, one: _Member, other: _Member) -> bool:
        (*rows, a), (*other_rows, b) = one.first.starts, other.first.starts
        alike = one.first.buffer is other.first.buffer and one.stride == other.stride
        return alike and same(rows, other_rows) and self._facts.value(widened(a) - widened(b)) == 0

    def _loads(self, stmt: Stmt) -> Iterator[tuple[Expr, _Member]]:
        """Those that every iteration makes."""
        if isinstance(stmt, Let | Store):
            for load in loads_in(stmt.value):
                member = self._member(element(buffer_of(load), load.indices))
                if member and not is_lazy(stmt.value, load):
                    yield load, member

    def _join_loads(self, block: list[Stmt]) -> Iterator[Stmt]:
        """Neighbours are loaded where the first of them is needed."""
        for start in range(len(block)):
            for _, member in list(self._loads(block[start])):
                buffer = member.first.buffer
                stop = _end_of_reads(block, start, buffer.root)
                found = [
                    (load, other.position)
                    for stmt in block[start:stop]
                    for load, other in self._loads(stmt)
                    if self._is_beside(other, member)
                ]
                is_full = len({position for _, position in found}) == member.stride
                if is_full or (found and self._is_constant(buffer)):
                    names = _names(member)
                    yield Neighbours(member.first, names, True, span=block[start].span)
                    swaps = [(load, names[position]) for load, position in found]
                    block[start:stop] = [_swapped(stmt, swaps) for stmt in block[start:stop]]
            yield block[start]

    def _stored(self, stmt: Stmt) -> _Member | None:
        return self._member(element(stmt.buffer, stmt.indices)) if isinstance(stmt, Store) else None

    def _join_stores(self, block: list[Stmt]) -> Iterator[Stmt]:
        """Neighbours are stored where the last of them would be."""
        start = 0
        while start < len(block):
            member = self._stored(block[start])
            if member and len(stores := self._stores_from(block, start, member)) == member.stride:
                names = _names(member)
                for position, (at, store) in stores.items():
                    block[at] = Let(names[position], store.value, span=store.span)
                block.insert(at + 1, Neighbours(member.first, names, False, span=store.span))
            yield block[start]
            start += 1

    def _stores_from(
        self, block: list[Stmt], start: int, member: _Member
    ) -> dict[int, tuple[int, Store]]:
        """By position, the stores beside `member` that come before any other use of the buffer."""
        stores: dict[int, tuple[int, Store]] = {}
        root = member.first.buffer.root
        for at, stmt in enumerate(block[start:], start):
            if isinstance(stmt, Neighbours) and stmt.first.buffer.root is not root:
                continue
            if not isinstance(stmt, Let | Store):
                break
            if root in touched(stmt):
                other, loads = self._stored(stmt), map(buffer_of, loads_in(stmt.value))
                rereads = stores and any(buffer.root is root for buffer in loads)
                is_new = other and self._is_beside(other, member) and other.position not in stores
                if rereads or not other or not is_new:
                    break
                assert isinstance(stmt, Store)
                stores[other.position] = at, stmt
        return stores


def _end_of_reads(block: list[Stmt], start: int, root: Buffer) -> int:
    """Where the plain statements end that see the buffer as the one at `start` does."""
    for at, stmt in enumerate(block[start:], start):
        if not isinstance(stmt, Let | Store):
            return at
        if root in writes(stmt):
            return at + 1
    return len(block)


def _names(member: _Member) -> tuple[Var, ...]:
    buffer = member.first.buffer
    return tuple(variable(buffer.name, buffer.dtype) for _ in range(member.stride))


def _swapped(stmt: Stmt, swaps: list[tuple[Expr, Var]]) -> Stmt:
    def swap(load: Expr) -> Expr:
        return next((name for old, name in swaps if same(old, load)), load)

    return map_operands(stmt, lambda expr: map_loads(expr, swap))
