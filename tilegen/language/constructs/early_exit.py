"""Leaving early: `T.thread_return` from the kernel, and `T.loop_break` from a loop.

The IR has no return. When its kernel ends, what follows a return is put under a condition:

    if tx >= n                 if tx < n
      return           =>        Y[tx] = 1
    Y[tx] = 1

A return that is nested deeper sets a private flag, and breaks out of each loop around it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tvm import tirx

from tilegen.ir import expr as ex
from tilegen.ir import nodes as ir
from tilegen.ir.walk import contains, map_blocks
from tilegen.language.tracing.tracer import Tracer, cooperative, here, on_device, refuse

_FIRST = (ex.const(0),)
_OPPOSITES = {tirx.LT: tirx.GE, tirx.GE: tirx.LT, tirx.GT: tirx.LE, tirx.LE: tirx.GT}


@dataclass(frozen=True, eq=False)
class Return(ir.Stmt):
    """It stands in a trace only until `without_returns`."""


def thread_return() -> None:
    """The threads that reach this run nothing more of the kernel."""
    cooperative("T.thread_return").emit(Return())


def jump(is_break: bool) -> None:
    """`break` or `continue` of the innermost run-time loop, from a macro or a helper."""
    tracer = on_device("a jump")
    loop = next((f for f in reversed(tracer.frames) if f.kind in ("loop", "parallel")), None)
    if loop is None or (is_break and loop.kind == "parallel"):
        refuse("there is no sequential loop to leave here", "Put the rest of the body under `if`.")
    tracer.emit(ir.Break() if is_break else ir.Continue())
    loop.jump, loop.is_left = (loop.jump[0] + 1, here()), loop.is_left or is_break


def without_returns(tracer: Tracer, body: ir.Block) -> ir.Block:
    if not contains(body, Return):
        return body
    rewriter = _Rewriter(tracer.declare(ir.Buffer("running", (1,), "bool", "local", here())))
    body = rewriter.block(body, is_last=True, in_loop=False)
    return (ir.Store(rewriter.flag, _FIRST, ex.TRUE), *body) if rewriter.is_flagged else body


def _negated(condition: ex.Expr) -> ex.Expr:
    """As a comparison where that is exact, since analyses understand those best."""
    if type(condition) in _OPPOSITES and "float" not in ex.dtype_of(condition.a):
        return _OPPOSITES[type(condition)](condition.a, condition.b)
    return condition.a if isinstance(condition, tirx.Not) else tirx.Not(condition)


def _always_returns(block: ir.Block) -> bool:
    return any(isinstance(stmt, Return) for stmt in block)


class _Rewriter:
    def __init__(self, flag: ir.Buffer) -> None:
        self.flag, self.is_flagged = flag, False

    def block(self, block: ir.Block, is_last: bool, in_loop: bool) -> ir.Block:
        """`is_last` says that nothing runs after the block, so that to end it is to return."""
        position = next((n for n, stmt in enumerate(block) if contains([stmt], Return)), None)
        if position is None:
            return block
        before, stmt, rest = block[:position], block[position], block[position + 1 :]
        span = stmt.span
        if isinstance(stmt, Return):
            self.is_flagged |= not is_last
            stop = () if is_last else (ir.Store(self.flag, _FIRST, ex.FALSE, span=span),)
            return *before, *stop, *((ir.Break(span=span),) if in_loop else ())
        if isinstance(stmt, ir.If):
            if not in_loop and _always_returns(stmt.then):
                test, going_on = _negated(stmt.condition), stmt.otherwise + rest
                stmt, rest = ir.If(test, going_on, stmt.then, span=span, after_return=True), ()
            elif not in_loop and _always_returns(stmt.otherwise):
                stmt, rest = replace(stmt, then=stmt.then + rest, after_return=True), ()
            stmt = map_blocks(stmt, lambda side: self.block(side, is_last and not rest, in_loop))
        else:
            stmt = map_blocks(stmt, lambda body: self.block(body, is_last=False, in_loop=True))
        running, rest = self.flag.load(_FIRST), self.block(rest, is_last, in_loop)
        if not in_loop:
            guard = ir.If(running, rest, span=span, after_return=True)
            return *before, stmt, *((guard,) if rest else ())
        leave = ir.If(tirx.Not(running), (ir.Break(span=span),), span=span)
        return *before, stmt, *(() if isinstance(stmt, ir.If) else (leave,)), *rest
