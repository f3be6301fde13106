"""Traversing and rewriting statements, generically over their dataclass fields."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar

from tvm import ir

from tilegen.ir.expr import Expr, Var, map_loads, substitute, variables_in
from tilegen.ir.nodes import Block, Buffer, Extra, Region, Scales, Stmt, buffer_of

S = TypeVar("S", bound=Stmt)

_BLOCK_FIELDS = ("body", "then", "otherwise")
_NO_OPERANDS = ("var", "vars", "result", "span", "made_by")
_FIELD_NAMES: dict[type[Stmt], tuple[list[str], list[str]]] = {}


def _field_names(kind: type[Stmt]) -> tuple[list[str], list[str]]:
    """The fields that hold blocks, and those that may hold operands."""
    if kind not in _FIELD_NAMES:
        names = [f.name for f in fields(kind) if f.name not in _NO_OPERANDS]
        _FIELD_NAMES[kind] = (
            [name for name in names if name in _BLOCK_FIELDS],
            [name for name in names if name not in _BLOCK_FIELDS],
        )
    return _FIELD_NAMES[kind]


def blocks(stmt: Stmt) -> list[Block]:
    names = (_FIELD_NAMES.get(type(stmt)) or _field_names(type(stmt)))[0]
    return [getattr(stmt, name) for name in names] if names else []


def map_blocks(stmt: S, change: Callable[[Block], Iterable[Stmt]]) -> S:
    old = {name: getattr(stmt, name) for name in _field_names(type(stmt))[0]}
    new: dict[str, Any] = {name: tuple(change(block)) for name, block in old.items()}
    return stmt if new == old else replace(stmt, **new)


def walk(block: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement in program order, each before those that it holds."""
    stack = list(block)[::-1]
    while stack:
        stmt = stack.pop()
        yield stmt
        for name in (_FIELD_NAMES.get(type(stmt)) or _field_names(type(stmt)))[0][::-1]:
            stack += getattr(stmt, name)[::-1]


def find(block: Iterable[Stmt], kind: type[S]) -> list[S]:
    """The statements of one kind at any depth, in program order."""
    return [stmt for stmt in walk(block) if isinstance(stmt, kind)]


def contains(block: Iterable[Stmt], *kinds: type[Stmt]) -> bool:
    return any(isinstance(stmt, kinds) for stmt in walk(block))


def rewrite(block: Iterable[Stmt], change: Callable[[Stmt], Iterable[Stmt]]) -> Block:
    """Replace each statement by any number of others, innermost first."""
    return tuple(
        new
        for stmt in block
        for new in change(map_blocks(stmt, lambda inner: rewrite(inner, change)))
    )


def bound_by(stmt: Stmt) -> tuple[Var, ...]:
    single = getattr(stmt, "var", getattr(stmt, "result", None))
    return getattr(stmt, "vars", () if single is None else (single,))


def _expressions(value: object) -> Iterator[Expr]:
    if isinstance(value, ir.Expr):
        yield value
    elif isinstance(value, Region):
        yield from value.starts
        yield from _expressions(value.buffer)
    elif isinstance(value, Buffer) and value.address is not None:
        yield value.address
    elif isinstance(value, Scales):
        yield from _expressions((value.a, value.b, value.k_start))
    elif isinstance(value, Extra):
        yield from _expressions(value.region)
    elif isinstance(value, tuple):
        for item in value:
            yield from _expressions(item)


def expressions(stmt: Stmt) -> Iterator[Expr]:
    """The expressions of the statement itself, not of those that it holds."""
    for name in _field_names(type(stmt))[1]:
        yield from _expressions(getattr(stmt, name))


def free_variables(block: Iterable[Stmt]) -> set[Var]:
    used: set[Var] = set()
    bound: set[Var] = set()
    for stmt in walk(block):
        bound.update(bound_by(stmt))
        used.update(*map(variables_in, expressions(stmt)))
    return used - bound


def map_operands(
    stmt: S, change: Callable[[Expr], Expr], buffers: Mapping[Buffer, Buffer] | None = None
) -> S:
    """Rewrite the statement's own expressions, and swap the buffers that it names outside them."""

    def visit(value: Any) -> Any:
        if isinstance(value, ir.Expr):
            return change(value)
        if isinstance(value, Buffer):
            return buffers.get(value, value) if buffers else value
        if isinstance(value, Region):
            return Region(visit(value.buffer), visit(value.starts), value.extents)
        if isinstance(value, Scales):
            return replace(value, a=visit(value.a), b=visit(value.b), k_start=visit(value.k_start))
        if isinstance(value, Extra):
            return replace(value, region=visit(value.region))
        return tuple(map(visit, value)) if type(value) is tuple else value

    names = _field_names(type(stmt))[1]
    return replace(stmt, **{name: visit(getattr(stmt, name)) for name in names})


def swap_buffers(stmt: S, buffers: Mapping[Buffer, Buffer], *, deep: bool = True) -> S:
    def load(node: Expr) -> Expr:
        new = buffers.get(buffer_of(node))
        return node if new is None else new.load(list(node.indices))

    if not buffers:
        return stmt
    if deep:
        stmt = map_blocks(stmt, lambda block: (swap_buffers(s, buffers) for s in block))
    return map_operands(stmt, lambda expr: map_loads(expr, load), buffers)


def substitute_in(block: Iterable[Stmt], values: Mapping[Var, Expr]) -> Block:
    return rewrite(block, lambda stmt: [map_operands(stmt, lambda e: substitute(e, values))])
