"""Emits the statements that each thread runs by itself."""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx

from tilegen.emitters.builder import Builder
from tilegen.emitters.thread.intrinsics import emit_intrinsic
from tilegen.emitters.thread.iterations import Iteration
from tilegen.emitters.thread.vectorize import Group
from tilegen.ir.effects import accesses, touched
from tilegen.ir.expr import Expr, Var, cast, constant, dtype_of, same, terms, variables_in
from tilegen.ir.nodes import (
    Block,
    Break,
    Continue,
    For,
    Gemm,
    If,
    Intrinsic,
    Let,
    Stmt,
    Store,
    While,
)
from tilegen.ir.walk import blocks, contains, walk

_THREAD_LEVEL = (Let, Store, Intrinsic, If, For, While, Break, Continue)


class ThreadCode:
    def __init__(self, out: Builder) -> None:
        self.out = out

    def block(self, block: Block) -> None:
        for stmt in block:
            self.out.mark(stmt.span)
            self.statement(stmt)

    def statement(self, stmt: Stmt) -> None:
        out = self.out
        match stmt:
            case Let():
                out.bind(stmt.var, stmt.value)
            case Store():
                out.store(stmt.buffer, stmt.indices, stmt.value)
            case Intrinsic():
                emit_intrinsic(out, stmt)
            case If() if any(blocks(stmt)):
                with out.when(stmt.condition):
                    self.block(stmt.then)
                if stmt.otherwise:
                    with out.otherwise():
                        self.block(stmt.otherwise)
            case For():
                self._loop(stmt)
            case While():
                with out.repeat(stmt.condition):
                    self.block(stmt.body)
            case Break() | Continue():
                out.emit(tirx.Break() if isinstance(stmt, Break) else tirx.Continue())
            case _:
                assert isinstance(stmt, If), f"{type(stmt).__name__} was not lowered"

    def _loop(self, loop: For) -> None:
        plain = all(isinstance(stmt, _THREAD_LEVEL) for stmt in walk(loop.body))
        if loop.kind == "vectorized" and plain and _vectorized_loop(loop, self.out, self.block):
            return
        unroll = None
        if loop.kind != "serial" and self.out.is_folded(loop.extent):
            unroll = True
        elif contains(loop.body, Gemm) or any(b.scope == "fragment" for b in touched(loop)):
            unroll = False  # Its body is large already.
        with self.out.loop(loop.extent, loop.var, unroll=unroll):
            self.block(loop.body)


def _steps_with(index: Expr, var: Var) -> bool:
    """Whether `index` is a multiple of `var` plus something free of it."""
    moving = [(factor, term) for factor, term in terms(index) if var in variables_in(term)]
    return all(term.same_as(var) for _, term in moving) and sum(f for f, _ in moving) != 0


def _vectorized_loop(loop: For, out: Builder, emit: Callable[[Block], None]) -> bool:
    """Emit a `T.vectorized` loop, unless its iterations turn out to depend on one another."""
    extent = constant(loop.extent)
    if extent is None or contains(loop.body, Break, Continue):
        return False
    every = accesses(*loop.body)
    for store in (access for access in every if access.writes):
        others = [access.region for access in every if access.buffer is store.buffer]
        if not any(_steps_with(index, loop.var) for index in store.region.starts):
            return False
        if not all(same(list(region.starts), list(store.region.starts)) for region in others):
            return False
    width = min(extent & -extent, 16)
    with out.loop(extent // width, unroll=True) as counter:
        first = cast(counter * width, dtype_of(loop.var))
        values = [{loop.var: first + step} for step in range(width)]
        Group(out, [Iteration(dict(v), v) for v in values], emit=emit).block(loop.body)
    return True
