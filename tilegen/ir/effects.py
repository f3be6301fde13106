"""What each statement reads and writes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import singledispatch
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tilegen.ir.expr import Expr, constant, loads_in
from tilegen.ir.intrinsics import INTRINSICS
from tilegen.ir.nodes import (
    Block,
    Buffer,
    Continue,
    Copy,
    Gemm,
    If,
    Intrinsic,
    Parallel,
    Reduce,
    Region,
    Stmt,
    Store,
    buffer_of,
)
from tilegen.ir.walk import blocks, contains, expressions

#: Stands for the extent of a dimension in which an index may point anywhere.
_ALL_ROWS = 2**62


class Access(NamedTuple):
    region: Region
    reads: bool
    writes: bool
    atomic: bool = False

    @property
    def buffer(self) -> Buffer:
        """The storage that is touched: the base, for a view."""
        return self.region.buffer.root


def element(buffer: Buffer, indices: Iterable[Expr]) -> Region:
    return Region(buffer, tuple(indices), (1,) * len(buffer.shape))


def read(region: Region) -> Access:
    return Access(region, reads=True, writes=False)


def write(region: Region, *, reads: bool = False, atomic: bool = False) -> Access:
    return Access(region, reads, writes=True, atomic=atomic)


@singledispatch
def operands(stmt: Stmt) -> Iterator[Access]:
    """The accesses that a kind of statement makes apart from the loads in its expressions."""
    yield from ()


@operands.register
def _(stmt: Store) -> Iterator[Access]:
    yield write(element(stmt.buffer, stmt.indices))


@operands.register
def _(stmt: Copy) -> Iterator[Access]:
    src, dst = (_any_rows(side) if stmt.rows else side for side in (stmt.src, stmt.dst))
    yield read(src)
    yield write(dst, reads=stmt.add, atomic=stmt.add)
    if stmt.rows:
        yield read(stmt.rows)


def _any_rows(side: Region) -> Region:
    if side.buffer.scope != "global":
        return side
    return Region(side.buffer, side.starts, (_ALL_ROWS, *side.extents[1:]))


@operands.register
def _(stmt: Gemm) -> Iterator[Access]:
    yield from map(read, stmt.factors)
    if stmt.scales:
        yield from map(read, (stmt.scales.a, stmt.scales.b))
    yield write(stmt.c, reads=constant(stmt.clear) != 1)


@operands.register
def _(stmt: Reduce) -> Iterator[Access]:
    yield read(stmt.src)
    yield write(stmt.dst, reads=not stmt.clear)


@operands.register
def _(stmt: Intrinsic) -> Iterator[Access]:
    for position, arg in enumerate(stmt.args):
        role = INTRINSICS[stmt.name].role(position)
        if isinstance(arg, Region) and role != "b":
            writes = role != "r" and stmt.name != "atomic_load"
            yield Access(arg, role != "w", writes, atomic=role == "a")


_OWN: WeakKeyDictionary[Stmt, list[Access]] = WeakKeyDictionary()
_ALL: WeakKeyDictionary[Stmt, list[Access]] = WeakKeyDictionary()


def own_accesses(stmt: Stmt) -> list[Access]:
    """The accesses of the statement itself, not of those that it holds."""
    if (found := _OWN.get(stmt)) is None:
        loads = [load for expr in expressions(stmt) for load in loads_in(expr)]
        found = [read(element(buffer_of(load), load.indices)) for load in loads]
        _OWN[stmt] = found = [*found, *operands(stmt)]
    return found


def accesses(*stmts: Stmt) -> list[Access]:
    """All accesses, in program order."""
    result: list[Access] = []
    for stmt in stmts:
        if (found := _ALL.get(stmt)) is None:
            inner = [access for block in blocks(stmt) for access in accesses(*block)]
            _ALL[stmt] = found = [*own_accesses(stmt), *inner]
        result += found
    return result


def access_counts(*stmts: Stmt) -> Counter[Buffer]:
    return Counter(access.buffer for access in accesses(*stmts))


def touched(*stmts: Stmt) -> dict[Buffer, None]:
    """The buffers accessed, as a set that keeps program order."""
    return {access.buffer: None for access in accesses(*stmts)}


def reads(*stmts: Stmt) -> set[Buffer]:
    return {access.buffer for access in accesses(*stmts) if access.reads}


def writes(*stmts: Stmt) -> set[Buffer]:
    return {access.buffer for access in accesses(*stmts) if access.writes}


def independent(first: Stmt, second: Stmt) -> bool:
    """Whether neither writes a buffer that the other touches."""
    return writes(first).isdisjoint(touched(second)) and writes(second).isdisjoint(touched(first))


def replaces(stmt: Stmt) -> set[Buffer]:
    """The buffers that a tile operation or a store wholly overwrites without reading."""
    if isinstance(stmt, Parallel):
        return _covered(stmt.body, stmt) - reads(stmt)
    if isinstance(stmt, Intrinsic):
        return set()
    whole = {a.region.buffer for a in own_accesses(stmt) if a.writes and a.region.is_whole}
    return {buffer for buffer in whole if buffer.base is None} - reads(stmt)


def _covered(block: Block, loop: Parallel) -> set[Buffer]:
    extents = dict(zip(loop.vars, loop.extents, strict=True))
    covered: set[Buffer] = set()
    for stmt in block:
        if contains([stmt], Continue):
            break
        if isinstance(stmt, If):
            covered |= _covered(stmt.then, loop) & _covered(stmt.otherwise, loop)
        elif isinstance(stmt, Store) and stmt.buffer.base is None:
            unused = dict(extents)
            sizes = [1 if constant(i) == 0 else unused.pop(i, 0) for i in stmt.indices]
            if sizes == list(map(constant, stmt.buffer.shape)):
                covered.add(stmt.buffer)
    return covered
