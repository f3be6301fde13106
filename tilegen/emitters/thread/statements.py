"""Emits the statements that each thread runs by itself."""

from __future__ import annotations

from tvm import tirx

from tilegen.emitters.builder import Builder
from tilegen.emitters.thread.intrinsics import emit_intrinsic
from tilegen.emitters.thread.vectorize import vectorized_loop
from tilegen.ir.effects import touched
from tilegen.ir.expr import constant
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
        if loop.kind == "vectorized" and plain and vectorized_loop(loop, self.out, self.block):
            return
        unroll = None
        if loop.kind != "serial" and constant(loop.extent) is not None:
            unroll = True
        elif contains(loop.body, Gemm) or any(b.scope == "fragment" for b in touched(loop)):
            unroll = False  # Its body is large already.
        with self.out.loop(loop.extent, loop.var, unroll=unroll):
            self.block(loop.body)
