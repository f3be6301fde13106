"""TVM's walks over a function's body, for libraries that leave markers in a kernel and strip them.

A traced kernel is not TVM's IR, so each statement is shown to the caller as a TVM node that stands
for it. The one change that carries over is to replace a call of `T.call_extern` by a constant,
which removes it. Any other is refused, so none is lost.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from tilegen.errors import CompileError
from tilegen.ir import expr as ex
from tilegen.ir import nodes as ir
from tilegen.ir.walk import expressions, map_blocks
from tilegen.language import PrimFunc

REWRITING = "A traced kernel is not TVM's IR, so write the change in the kernel, or in a T.macro."
_KINDS = {"serial": "SERIAL", "unroll": "UNROLLED", "vectorized": "VECTORIZED"}
Visitor = Callable[[Any], Any] | None


@dataclass(frozen=True)
class Body:
    """What `PrimFunc.body` gives."""

    function: PrimFunc


def _is_extern(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Intrinsic) and stmt.name == "extern" and stmt.result is None


def _node(stmt: ir.Stmt) -> Any:
    """Without the statements that it holds, which are visited in their turn."""
    nothing = tirx.Evaluate(ex.const(0))
    if isinstance(stmt, ir.Store):
        return tirx.BufferStore(stmt.buffer.handle, stmt.value, list(stmt.indices))
    if isinstance(stmt, ir.For | ir.Parallel):
        var = stmt.var if isinstance(stmt, ir.For) else stmt.vars[0]
        extent = stmt.extent if isinstance(stmt, ir.For) else ex.const(stmt.extents[0])
        kind = tirx.ForKind[_KINDS[stmt.kind] if isinstance(stmt, ir.For) else "PARALLEL"]
        return tirx.For(var, ex.const(0, ex.dtype_of(var)), extent, kind, nothing)
    if isinstance(stmt, ir.If):
        return tirx.IfThenElse(stmt.condition, nothing, None)
    name = f"tilegen.{getattr(stmt, 'name', type(stmt).__name__.lower())}"
    name = str(stmt.args[0]) if isinstance(stmt, ir.Intrinsic) and _is_extern(stmt) else name
    return tirx.Evaluate(tirx.call_extern("handle", name, *expressions(stmt)))


def _is_kept(visit: Visitor, node: Any, stmt: ir.Stmt) -> bool:
    new = visit(node) if visit else None
    if new is None or new.same_as(node):
        return True
    is_nothing = isinstance(new, tirx.Evaluate) and isinstance(new.value, tirx.IntImm)
    if is_nothing and isinstance(node, tirx.Evaluate) and _is_extern(stmt):
        return False
    raise CompileError(
        f"ir_transform replaces a {type(node).__name__}, but can only remove a call of "
        f"T.call_extern\n{REWRITING}",
        stmt.span,
    )


def ir_transform(
    stmt: Body, preorder: Visitor, postorder: Visitor, only_enable: Sequence[str] | None = None
) -> Body:
    if not isinstance(stmt, Body):
        raise CompileError(f"only a whole function's `body` can be walked\n{REWRITING}")

    def keeps(visit: Visitor, node: Any, owner: ir.Stmt) -> bool:
        names = [name.rpartition(".")[2] for name in only_enable or ()]
        return _is_kept(visit if type(node).__name__ in names or not names else None, node, owner)

    def walked(block: ir.Block) -> Iterator[ir.Stmt]:
        for each in block:
            if keeps(preorder, node := _node(each), each):
                for part in (part for whole in expressions(each) for part in ex.nodes_in(whole)):
                    keeps(preorder, part, each)
                    keeps(postorder, part, each)
                inner = map_blocks(each, walked)
                if keeps(postorder, node, each):
                    yield inner

    kernels = (replace(each, body=tuple(walked(each.body))) for each in stmt.function.kernels)
    return Body(replace(stmt.function, kernels=tuple(kernels)))


def post_order_visit(stmt: Body, fvisit: Callable[[Any], Any]) -> None:
    def look(node: Any) -> None:
        fvisit(node)

    ir_transform(stmt, None, look)


class _EitherFunction(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, PrimFunc | tirx.PrimFunc)

    def __call__(cls, params: Sequence[Any], body: Any, *rest: Any, **keywords: Any) -> Any:
        if not isinstance(body, Body):
            return tirx.PrimFunc(params, body, *rest, **keywords)
        if list(map(id, params)) != list(map(id, body.function.params)):
            raise CompileError(f"a traced function's parameters cannot change\n{REWRITING}")
        return body.function


class EitherFunction(metaclass=_EitherFunction):
    """`tirx.PrimFunc`, which also puts a traced function together again."""
