"""Questions about Python's syntax trees, and the making of new nodes."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import Any

#: The free variable through which rewritten code reaches the class `Names`, and the prefix of all
#: the variables that the rewrite adds.
RUNTIME = "_tilegen_"
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes under `node`, without the insides of nested scopes."""
    pending = list(ast.iter_child_nodes(node))
    while pending:
        child = pending.pop()
        yield child
        if isinstance(child, _COMPREHENSIONS):
            # `:=` in a comprehension binds a name of the function.
            pending += [n.target for n in ast.walk(child) if isinstance(n, ast.NamedExpr)]
        elif not isinstance(child, _SCOPES):
            pending.extend(ast.iter_child_nodes(child))


def stored(target: ast.AST) -> tuple[str, ...]:
    if isinstance(target, ast.Name):
        return (target.id,)
    if isinstance(target, ast.Starred):
        return stored(target.value)
    parts = target.elts if isinstance(target, ast.Tuple | ast.List) else []
    return tuple(name for part in parts for name in stored(part))


def only_names(target: ast.AST) -> bool:
    return not any(isinstance(node, ast.Attribute | ast.Subscript) for node in ast.walk(target))


def parameters(arguments: ast.arguments) -> list[str]:
    every = [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]
    return [a.arg for a in (*every, arguments.vararg, arguments.kwarg) if a]


def introduced(node: ast.AST) -> str | None:
    """The name that a definition, an import, a handler or a pattern binds."""
    match node:
        case ast.alias():
            return node.asname or node.name.partition(".")[0]
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return node.name
        case ast.ExceptHandler() | ast.MatchAs() | ast.MatchStar():
            return node.name
        case ast.MatchMapping():
            return node.rest
    return None


def bound_names(node: ast.FunctionDef) -> dict[str, bool]:
    """The names that a function binds, and whether each is its own rather than a global."""
    bound = dict.fromkeys(parameters(node.args), True)
    outer: list[str] = []
    for child in own_nodes(node):
        if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            bound.setdefault(child.id, True)
        elif isinstance(child, ast.Nonlocal):
            outer += child.names
        elif isinstance(child, ast.Global):
            bound.update(dict.fromkeys(child.names, False))
        elif name := introduced(child):
            bound.setdefault(name, True)
    return {name: own for name, own in bound.items() if name not in outer}


def root_of(node: ast.expr, *through: type[ast.Attribute | ast.Subscript]) -> ast.Name | None:
    """The `a` of `a.b[c]`, if only these kinds of node lie on the way."""
    while isinstance(node, through):
        node = node.value
    return node if isinstance(node, ast.Name) else None


def position(node: ast.stmt | ast.expr | ast.pattern) -> dict[str, int]:
    line, column = node.lineno, node.col_offset
    return {"lineno": line, "end_lineno": line, "col_offset": column, "end_col_offset": column}


class Transformer(ast.NodeTransformer):
    """Helps to build nodes. Each gets the line of the node being visited, for error messages."""

    def __init__(self) -> None:
        self.count = 0
        self.at: dict[str, int] = {}

    def visit(self, node: Any) -> Any:
        if not hasattr(node, "lineno"):
            return super().visit(node)
        outer, self.at = self.at, position(node)
        result = super().visit(node)
        self.at = outer
        return result

    def temporary(self) -> str:
        self.count += 1
        return f"{RUNTIME}{self.count}"

    def load(self, name: str) -> Any:
        return ast.Name(name, ast.Load(), **self.at)

    def make(self, kind: Any, *fields: Any) -> Any:
        return kind(*fields, **self.at)

    def assign(self, name: str, value: ast.expr) -> Any:
        return self.make(ast.Assign, [self.make(ast.Name, name, ast.Store())], value)

    def method(self, owner: str, name: str, *arguments: Any) -> Any:
        nodes = [a if isinstance(a, ast.AST) else self.make(ast.Constant, a) for a in arguments]
        function = self.make(ast.Attribute, self.load(owner), name, ast.Load())
        return self.make(ast.Call, function, nodes, [])

    def call(self, owner: str, name: str, *arguments: Any) -> Any:
        """`method` as a statement."""
        return self.make(ast.Expr, self.method(owner, name, *arguments))

    def delayed(self, node: ast.expr) -> Any:
        """`lambda: node`, so that the callee decides whether and where it is evaluated."""
        nothing = ast.arguments([], [], None, [], [], None, [])
        return self.make(ast.Lambda, nothing, self.visit(node))

    def block(self, statements: Sequence[ast.stmt]) -> list[Any]:
        results = [self.visit(statement) for statement in statements]
        return [s for result in results for s in (result if isinstance(result, list) else [result])]
