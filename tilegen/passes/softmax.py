"""Two rewrites of floating-point work that fast math allows, and that a softmax gains from."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import tvm_ffi
from tvm import ir, tirx

from tilegen.ir.effects import accesses, reads, touched, writes
from tilegen.ir.expr import (
    Expr,
    Load,
    call,
    called,
    conjunction,
    const,
    dtype_of,
    loads_in,
    substitute,
    variable,
    variables_in,
)
from tilegen.ir.nodes import (
    Block,
    Buffer,
    For,
    Gemm,
    Intrinsic,
    Let,
    Parallel,
    Stmt,
    Store,
    buffer_of,
)
from tilegen.ir.walk import blocks, contains, expressions, map_blocks, map_operands, rewrite, walk
from tilegen.layout.core import LANE, Digit
from tilegen.passes.nodes import Fold, Team, jumps_out
from tilegen.passes.unit import Unit

_FLOAT, _LARGE = "float32", 1e4
_FLOAT_MAX = (2 - 2**-23) * 2**127


def _products(body: Block) -> set[Buffer]:
    """The fragments that MMAs write, and into which no tensor's value or large constant goes."""
    found = {stmt.c.buffer for stmt in walk(body) if isinstance(stmt, Gemm)}
    named = {
        s.var: s.value for s in walk(body) if isinstance(s, Let) and "float" in dtype_of(s.var)
    }
    for stmt in walk(body):
        if isinstance(stmt, Store):
            literals: list[Expr] = []
            value = substitute(stmt.value, named)
            tvm_ffi.structural_walk(value, (tirx.FloatImm, literals.append))
            large = any(_LARGE <= abs(literal.value) < math.inf for literal in literals)
            foreign = any(
                b.shape == stmt.buffer.shape or b.scope != "fragment"
                for b in {*map(buffer_of, loads_in(value))} - {stmt.buffer}
            )
            hidden = not named.keys().isdisjoint(variables_in(value))
            found -= {stmt.buffer} if large or foreign or hidden else set()
        elif not isinstance(stmt, Gemm) and not blocks(stmt):
            found -= writes(stmt)
    return found


def _largest_literal(body: Block) -> float:
    literals: list[Expr] = []
    every = [expr for stmt in walk(body) for expr in expressions(stmt)]
    tvm_ffi.structural_walk(every, (tirx.FloatImm, literals.append))
    return max((abs(n.value) for n in literals if math.isfinite(n.value)), default=0.0)


def fuse_exponents(body: Block) -> Block:
    """`exp((x - m) * c)` becomes `exp2(x * c' - m * c')`: one FFMA, if many x share an m.

    Where x equals a huge m, the FFMA leaves the rounding error of `m * c'`, which is huge too. So x
    must be a product of an MMA, masked with nothing but infinities.
    """
    moderate, largest = _products(body), _largest_literal(body)

    def scaled(expr: Expr, factor: float) -> Expr:
        if isinstance(expr, tirx.Mul):
            for a, b in ((expr.a, expr.b), (expr.b, expr.a)):
                if isinstance(b, tirx.FloatImm) and abs(factor * b.value) <= _FLOAT_MAX:
                    return scaled(a, factor * b.value)
        shifted = isinstance(expr, tirx.Sub) and variables_in(expr.b) < variables_in(expr.a)
        # An m that starts as the least float32 must not become infinite.
        shifted = shifted and largest * abs(factor) <= _FLOAT_MAX
        if shifted and isinstance(expr.a, Load) and buffer_of(expr.a) in moderate:
            return tirx.Sub(scaled(expr.a, factor), scaled(expr.b, factor))
        return expr if factor == 1 else tirx.Mul(expr, const(factor, _FLOAT))

    def fuse(node: Expr) -> Expr:
        name, args = called(node) if dtype_of(node) == _FLOAT else ("", [])
        if name not in ("exp", "exp2"):
            return node
        return call("exp2", _FLOAT, scaled(args[0], math.log2(math.e) if name == "exp" else 1))

    def change(stmt: Stmt) -> list[Stmt]:
        if not isinstance(stmt, Store | Let):
            return [stmt]
        return [map_operands(stmt, lambda expr: tvm_ffi.structural_map(expr, (ir.Call, fuse)))]

    return rewrite(body, change)


def defer_row_sums(unit: Unit, body: Block, block: Block | None = None) -> Iterator[Stmt]:
    """Keep each lane's share of a sum apart while a loop only scales and adds it.

    The shuffles that join the shares then run once, after the loop.
    """
    for stmt in body if block is None else block:
        if isinstance(stmt, Parallel | Team) or not contains([stmt], Fold):
            yield stmt
        elif isinstance(stmt, For) and not jumps_out(stmt.body):
            yield from _deferred(unit, stmt, body)
        else:
            yield map_blocks(stmt, lambda inner: defer_row_sums(unit, body, inner))


def _is_linear(expr: Expr, shares: set[Buffer]) -> bool:
    def plain(part: Expr) -> bool:
        return shares.isdisjoint(map(buffer_of, loads_in(part)))

    if isinstance(expr, tirx.Add | tirx.Sub):
        return _is_linear(expr.a, shares) and _is_linear(expr.b, shares)
    if isinstance(expr, tirx.Mul):
        return any(
            plain(a) and _is_linear(b, shares) for a, b in ((expr.a, expr.b), (expr.b, expr.a))
        )
    return isinstance(expr, Load) and buffer_of(expr) in shares


def _shares(loop: For, fold: Fold) -> set[Buffer] | None:
    """The fragments that would hold lanes' shares, if the loop treats them all linearly."""
    shares, size = {fold.dst}, 0
    loops = [stmt for stmt in loop.body if isinstance(stmt, Parallel)]
    stores = [inner for stmt in loops for inner in stmt.body if isinstance(inner, Store)]
    while size != (size := len(shares)):
        shares.update(store.buffer for store in stores if reads(store) & shares)
    others = [s for s in loop.body if s is not fold and s not in loops]
    others += [inner for stmt in loops for inner in stmt.body if inner not in stores]
    if not shares.isdisjoint(touched(*others)) or fold.src in shares:
        return None
    linear = all(_is_linear(store.value, shares) for store in stores if store.buffer in shares)
    return (
        shares
        if linear and all(b.scope == "fragment" and b.dtype == _FLOAT for b in shares)
        else None
    )


def _deferred(unit: Unit, loop: For, body: Block) -> Iterator[Stmt]:
    before: list[Stmt] = []
    after: list[Stmt] = []
    for fold in [s for s in loop.body if isinstance(s, Fold) and s.kind == "sum"]:
        lanes = [digit for digit in unit.layouts[fold.src].dims[fold.dim] if digit.axis == LANE]
        shares = _shares(loop, fold)
        if not lanes or not shares or not all(_repeats_over(unit, b, lanes) for b in shares):
            continue
        inside, everywhere = ([a.buffer for a in accesses(*part)] for part in ([loop], body))
        for buffer in (buffer for buffer in touched(loop) if buffer in shares):
            if everywhere.count(buffer) > inside.count(buffer):
                before.append(_in_first_lane(unit, buffer, lanes, fold))
                after.append(_summed(unit, buffer, lanes, fold))
        local = replace(fold, across_lanes=False)
        loop = replace(loop, body=tuple(local if stmt is fold else stmt for stmt in loop.body))
        unit.note("schedule", "the row sum crosses lanes once, after the loop", fold.span)
    yield from (*before, loop, *after)


def _repeats_over(unit: Unit, buffer: Buffer, lanes: list[Digit]) -> bool:
    """Whether exactly these lanes hold copies of each element, none of which is padding."""
    layout = unit.layouts[buffer]
    masks = [
        sum((d.extent - 1) * d.stride for d in ds if d.axis == LANE)
        for ds in (layout.replicas, lanes)
    ]
    return masks[0] == masks[1] and layout.padded_shape == layout.shape


def _over(unit: Unit, buffer: Buffer) -> tuple[Parallel, Expr]:
    steps, layout = tuple(variable("i") for _ in buffer.shape), unit.layouts[buffer]
    return Parallel(steps, layout.shape, (), layout), buffer.load(steps)


def _in_first_lane(unit: Unit, buffer: Buffer, lanes: list[Digit], fold: Fold) -> Stmt:
    loop, value = _over(unit, buffer)
    first = conjunction(tirx.EQ(unit.kernel.thread // d.stride % d.extent, const(0)) for d in lanes)
    store = Store(buffer, loop.vars, tirx.Select(first, value, const(-0.0, _FLOAT)))
    return replace(loop, body=(store,), span=fold.span)


def _summed(unit: Unit, buffer: Buffer, lanes: list[Digit], fold: Fold) -> Stmt:
    loop, value = _over(unit, buffer)
    steps: list[Stmt] = []
    for extent, stride, _ in lanes:
        for bit in range(extent.bit_length() - 1):
            other = variable("other", _FLOAT)
            steps.append(
                Intrinsic("shuffle", ("bfly", value, const(stride << bit), const(32)), other)
            )
            steps.append(Store(buffer, loop.vars, tirx.Add(value, other)))
    return replace(loop, body=tuple(steps), span=fold.span)
