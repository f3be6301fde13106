"""A rewrite of `exp` that fast math allows, and that a softmax gains from."""

from __future__ import annotations

import math

import tvm_ffi
from tvm import ir, tirx

from tilegen.ir.effects import writes
from tilegen.ir.expr import (
    Expr,
    Load,
    call,
    called,
    const,
    dtype_of,
    loads_in,
    nodes_in,
    substitute,
    variables_in,
)
from tilegen.ir.nodes import Block, Buffer, Gemm, Let, Stmt, Store, buffer_of
from tilegen.ir.walk import blocks, expressions, find, map_operands, rewrite, walk
from tilegen.passes.program import TileProgram

_FLOAT, _LARGE = "float32", 1e4
_FLOAT_MAX = (2 - 2**-23) * 2**127


def fuse_exponents(program: TileProgram) -> TileProgram:
    """Fold a scale into the subtraction before it: one FFMA for each x, if many x share an m.

    Needs fast math, and does nothing without it.
    Guarantees that x is a product of an MMA, masked with nothing but infinities. Where any other x
    equalled a huge m, the FFMA would leave the rounding error of `m * c`, which is huge too.

        p[i, j] = exp((x[i, j] - m[i]) * 0.5)    =>    p[i, j] = exp2(x[i, j] * c - m[i] * c)
    """
    if not program.options.fast_math:
        return program
    moderate, largest = _products(program.body), _largest_literal(program.body)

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

    return program.with_body(rewrite(program.body, change))


def _products(body: Block) -> set[Buffer]:
    """The fragments that MMAs write, and into which no tensor's value or large constant goes."""
    found = {gemm.c.buffer for gemm in find(body, Gemm)}
    named = {s.var: s.value for s in find(body, Let) if "float" in dtype_of(s.var)}
    for stmt in walk(body):
        if isinstance(stmt, Store):
            value = substitute(stmt.value, named)
            literals = nodes_in(value, tirx.FloatImm)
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
    literals = nodes_in([expr for stmt in walk(body) for expr in expressions(stmt)], tirx.FloatImm)
    return max((abs(n.value) for n in literals if math.isfinite(n.value)), default=0.0)
