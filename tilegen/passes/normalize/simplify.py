"""Puts a kernel's scalar code into the shape that the other passes read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import tvm_ffi
from tvm import tirx

from tilegen.ir.effects import accesses, own_accesses
from tilegen.ir.expr import (
    DIVISIONS,
    SIGNED,
    TRUE,
    Expr,
    Var,
    cast,
    const,
    constant,
    dtype_of,
    is_ceildiv,
    is_lazy,
    loads_in,
    map_loads,
    nodes_in,
    same,
    separate,
    size_of,
    substitute,
    terms,
    variable,
    variables_in,
    widened,
)
from tilegen.ir.facts import Facts
from tilegen.ir.nodes import Block, Break, Copy, For, If, Let, Parallel, Stmt, While, buffer_of
from tilegen.ir.walk import expressions, map_blocks, map_operands, rewrite
from tilegen.passes.program import Draft, TileProgram

#: Inlining larger definitions could grow a chain of them exponentially.
_MOST_INLINED_NODES = 64
#: Loops up to these lengths are unrolled if that keeps a private array or a fragment in registers.
_MOST_UNROLLED = {"local": 256, "fragment": 16}


def simplify(program: TileProgram) -> TileProgram:
    """Inline index arithmetic, name loaded indices, and remove dead branches and loops.

    Needs nothing.
    Guarantees that indices are written in loop variables rather than names for them, that a value
    loaded for use as an index has a name, that no branch has a known condition, and that no
    `while` condition reads memory. `facts` knows the range of every variable.

        let row = bx * 64                   let Table = Table[bx]
        if row >= 0                   =>    Out[bx * 64] = X[Table]
          Out[row] = X[Table[bx]]
    """
    draft = Draft.of(program)
    x, y, z = (_exact_extent(draft.facts, extent) for extent in program.kernel.grid)
    body = _Simplifier(draft.facts).block(program.body)
    return draft.finish(body, kernel=replace(program.kernel, grid=(x, y, z)))


def _exact_extent(facts: Facts, extent: Expr) -> Expr:
    """The host finds `ceildiv(m * n, 128)` exactly, and code that deals out tiles must agree."""
    dividends = (node.a.a if is_ceildiv(node) else node.a for node in nodes_in(extent, DIVISIONS))
    if dtype_of(extent) != "int32" or all(facts.fits(each, "int32") for each in dividends):
        return extent
    return cast(widened(extent), "int32")


class _Simplifier:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._inlined: dict[Var, Expr] = {}

    def block(self, block: Block) -> Block:
        return tuple(new for stmt in block for new in self._statement(stmt))

    def _statement(self, stmt: Stmt) -> Iterator[Stmt]:
        stmt = map_operands(stmt, lambda expr: substitute(expr, self._inlined))
        if isinstance(stmt, Let) and self._may_overflow(stmt.value):
            # If it turns out to be an offset, it is widened where it is used.
            names, stmt = _name_loads(stmt, [stmt.value])
            self._facts.learn_from(*names)
            yield from names
        if isinstance(stmt, Let) and _is_index_arithmetic(stmt.value):
            self._inlined[stmt.var] = stmt.value
            return
        if isinstance(stmt, Copy):
            stmt = _with_signed_corners(stmt)
        if isinstance(stmt, While) and loads_in(stmt.condition):
            leave = If(tirx.Not(stmt.condition), (Break(span=stmt.span),), span=stmt.span)
            stmt = replace(stmt, condition=TRUE, body=(leave, *stmt.body))
        # An index is used several times, by bounds tests and swizzles, but must be loaded once.
        names, stmt = _name_loads(stmt, [i for a in own_accesses(stmt) for i in a.region.starts])
        self._facts.learn_from(*names, stmt)
        yield from names
        if isinstance(stmt, If) and (known := self._facts.value(stmt.condition)) is not None:
            yield from self.block(stmt.then if known else stmt.otherwise)
        elif not isinstance(stmt, For) or self._facts.bounds(stmt.extent)[1] > 0:
            yield self._along_rows(_shorten(_unroll_if_needed(map_blocks(stmt, self.block))))

    def _along_rows(self, loop: Stmt) -> Stmt:
        """A vector stays in one row of a flat index: `(4 * n + v) % 64` is `4 * n % 64 + v`."""
        if not isinstance(loop, For) or loop.kind != "vectorized":
            return loop
        var, width = loop.var, constant(loop.extent)

        def split(node: Expr) -> Expr:
            parts = separate(node.a, [var]) if dtype_of(node) in SIGNED else None
            if not (width and parts and (constant(node.b) or 0) > 0):
                return node
            is_step = same(parts[0], cast(var, dtype_of(node)))
            if not (is_step and all(self._facts.divides(width, x) for x in (parts[1], node.b))):
                return node
            whole = type(node)(parts[1], node.b)
            return whole + parts[0] if isinstance(node, tirx.FloorMod) else whole

        def change(expr: Expr) -> Expr:
            return tvm_ffi.structural_map(expr, ((tirx.FloorDiv, tirx.FloorMod), split))

        return replace(loop, body=rewrite(loop.body, lambda stmt: [map_operands(stmt, change)]))

    def _may_overflow(self, value: Expr) -> bool:
        """Whether a 32-bit value scales something loaded far beyond its range."""
        if dtype_of(value) != "int32" or not loads_in(value):
            return False
        shifts = any(isinstance(term, tirx.LShift) for _, term in terms(value))
        return shifts or self._facts.bounds(value)[1] >= 2**33


def _is_index_arithmetic(value: Expr) -> bool:
    plain = dtype_of(value) in (*SIGNED, "bool") and not loads_in(value)
    return plain and size_of(value) <= _MOST_INLINED_NODES


def _with_signed_corners(copy: Copy) -> Copy:
    """The elements of a region follow its corner, even where the corner's type would wrap."""

    def signed(start: Expr) -> Expr:
        if dtype_of(start) == "uint64":
            start = tirx.Min(start, const(2**62, "uint64"))
        return start if dtype_of(start) in SIGNED else cast(start, "int64")

    src, dst = (replace(r, starts=tuple(map(signed, r.starts))) for r in (copy.src, copy.dst))
    return replace(copy, src=src, dst=dst)


def _name_loads(stmt: Stmt, parts: list[Expr]) -> tuple[list[Let], Stmt]:
    """Move the loads within some parts of a statement, unless it may skip them, ahead of it."""
    inner = {load.__chandle__() for part in parts for load in loads_in(part)}
    if not inner:
        return [], stmt
    wholes = list(expressions(stmt))
    names: list[Let] = []

    def name(load: Expr) -> Expr:
        if load.__chandle__() not in inner or any(is_lazy(whole, load) for whole in wholes):
            return load
        if not (earlier := [let for let in names if same(let.value, load)]):
            names.append(Let(variable(buffer_of(load).name, dtype_of(load)), load, span=stmt.span))
        return (earlier or names)[-1].var

    return names, map_operands(stmt, lambda expr: map_loads(expr, name))


def _shorten(stmt: Stmt) -> Stmt:
    """A parallel loop that is all under `if i < n` is a shorter one, which more layouts fit."""
    if not isinstance(stmt, Parallel) or stmt.layout or len(stmt.body) != 1:
        return stmt
    (branch,) = stmt.body
    if not isinstance(branch, If) or branch.otherwise or not isinstance(branch.condition, tirx.LT):
        return stmt
    limits = {branch.condition.a: constant(branch.condition.b) or 0}
    extents = tuple(limits.get(var, n) for var, n in zip(stmt.vars, stmt.extents, strict=True))
    shorter = 0 < prod(extents) < prod(stmt.extents)
    return _shorten(replace(stmt, extents=extents, body=branch.then)) if shorter else stmt


def _unroll_if_needed(stmt: Stmt) -> Stmt:
    if not isinstance(stmt, For) or stmt.kind != "serial" or stmt.stages:
        return stmt
    trips = constant(stmt.extent) or 2**31
    for access in accesses(stmt):
        if trips <= _MOST_UNROLLED.get(access.buffer.scope, 0) and any(
            stmt.var in variables_in(index) for index in access.region.starts
        ):
            return replace(stmt, kind="unroll")
    return stmt
