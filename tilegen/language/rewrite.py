"""Rewrites a function so that its control flow and its names go through `Names`.

    x = e                 x = names.bind("x", e)
    x                     names.read("x")
    if c: A               branch = names.branch()
    elif d: B             if branch.case(lambda: c): A
    else: C               if branch.case(lambda: d): B
                          if branch.otherwise(): C
                          branch.end()
    for i in it: A        loop = names.loop(it, ("i",))
                          for i in loop: names.bind("i", i); A
                          loop.end()

Nothing becomes a `with` or a `try`, of which Python nests only twenty.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilegen.errors import Span
from tilegen.language.tracer import refuse

#: The free variable through which rewritten code reaches the class `Names`.
RUNTIME = "_tilegen_"
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_BUILTINS = frozenset({"min", "max", "int", "float", "bool", "all", "any"})
_MUTATORS = frozenset({"append", "extend", "insert", "pop", "update", "add", "clear", "remove"})
_OPERATORS = {
    ast.Add: "iadd",
    ast.Sub: "isub",
    ast.Mult: "imul",
    ast.Div: "itruediv",
    ast.FloorDiv: "ifloordiv",
    ast.Mod: "imod",
    ast.Pow: "ipow",
    ast.MatMult: "imatmul",
    ast.LShift: "ilshift",
    ast.RShift: "irshift",
    ast.BitAnd: "iand",
    ast.BitOr: "ior",
    ast.BitXor: "ixor",
}


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes under `node`, without the insides of nested scopes."""
    pending = list(ast.iter_child_nodes(node))
    while pending:
        child = pending.pop()
        yield child
        if not isinstance(child, _SCOPES + _COMPREHENSIONS):
            pending.extend(ast.iter_child_nodes(child))


def _stored(target: ast.AST) -> tuple[str, ...]:
    if isinstance(target, ast.Name):
        return (target.id,)
    if isinstance(target, ast.Starred):
        return _stored(target.value)
    parts = target.elts if isinstance(target, ast.Tuple | ast.List) else []
    return tuple(name for part in parts for name in _stored(part))


def _parameters(arguments: ast.arguments) -> list[str]:
    every = [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]
    return [a.arg for a in (*every, arguments.vararg, arguments.kwarg) if a]


@dataclass
class _Scope:
    #: The variable that holds this function's `Names`; None in lambdas and comprehensions.
    names: str | None
    #: The names that it binds, and whether `Names` sees every binding of each.
    bound: dict[str, bool]
    loops: list[str] = field(default_factory=list)


def _bound_names(node: ast.FunctionDef) -> dict[str, bool]:
    bound = dict.fromkeys(_parameters(node.args), True)
    outer: list[str] = []
    for child in own_nodes(node):
        if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            bound.setdefault(child.id, True)
        elif isinstance(child, ast.Nonlocal):
            outer += child.names
        elif isinstance(child, ast.Global):
            bound.update(dict.fromkeys(child.names, False))
        elif isinstance(child, ast.alias):
            bound[child.asname or child.name.partition(".")[0]] = False
        elif isinstance(name := getattr(child, "name", None), str):
            bound[name] = False
    return {name: seen for name, seen in bound.items() if name not in outer}


def _position(node: ast.stmt | ast.expr) -> dict[str, int]:
    line, column = node.lineno, node.col_offset
    return {"lineno": line, "end_lineno": line, "col_offset": column, "end_col_offset": column}


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self.scopes: list[_Scope] = []
        self.count = 0
        self.at: dict[str, int] = {}

    def visit(self, node: Any) -> Any:
        if not hasattr(node, "lineno"):
            return super().visit(node)
        outer, self.at = self.at, _position(node)
        result = super().visit(node)
        self.at = outer
        return result

    # Builders. What they make lies on the line of the node being visited.

    def temporary(self) -> str:
        self.count += 1
        return f"_tilegen_{self.count}"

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

    def runtime(self, name: str, *arguments: Any) -> Any:
        owner = next(scope.names for scope in reversed(self.scopes) if scope.names)
        return self.method(owner, name, *arguments)

    def delayed(self, node: ast.expr) -> Any:
        nothing = ast.arguments([], [], None, [], [], None, [])
        return self.make(ast.Lambda, nothing, self.visit(node))

    def block(self, statements: Sequence[ast.stmt]) -> list[Any]:
        results = [self.visit(statement) for statement in statements]
        return [s for result in results for s in (result if isinstance(result, list) else [result])]

    def owner(self, name: str) -> str | None:
        """The variable with the `Names` that follows `name`."""
        for scope in reversed(self.scopes):
            if name in scope.bound:
                return scope.names if scope.bound[name] else None
        return None

    def bind(self, name: str, value: ast.expr, fresh: bool = False) -> Any:
        if owner := self.owner(name):
            return self.method(owner, "rebind" if fresh else "bind", name, value)
        return self.runtime("evaluate", name, value)

    def bind_all(self, target: ast.AST, fresh: bool = False) -> list[Any]:
        """Statements that follow Python's own unpacking into `target`."""
        return [self.assign(n, self.bind(n, self.load(n), fresh)) for n in _stored(target)]

    def named(self, names: tuple[str, ...], value: ast.expr) -> Any:
        """`value`, with the buffers and indices that it makes called `names`."""
        if isinstance(value, ast.Tuple) and len(value.elts) == len(names):
            if not any(isinstance(part, ast.Starred) for part in value.elts):
                value.elts = [self.named((n,), e) for n, e in zip(names, value.elts, strict=True)]
                return value
        elif isinstance(value, ast.BinOp | ast.Constant | ast.Name | ast.Subscript):
            return self.visit(value)
        return self.runtime("named", self.runtime("naming", names), self.visit(value))

    # Scopes

    def function(self, node: ast.FunctionDef) -> ast.FunctionDef:
        names = self.temporary()
        self.scopes.append(_Scope(names, _bound_names(node)))
        start = [self.assign(names, self.make(ast.Call, self.load(RUNTIME), [], []))]
        for name in _parameters(node.args):
            start.append(self.assign(name, self.bind(name, self.load(name), fresh=True)))
        node.body = [*start, *self.block(node.body)]
        self.scopes.pop()
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list = [self.visit(decorator) for decorator in node.decorator_list]
        node.args = self.visit(node.args)
        return self.function(node)

    def visit_ClassDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        node.args = self.visit(node.args)
        self.scopes.append(_Scope(None, dict.fromkeys(_parameters(node.args), False)))
        node.body = self.visit(node.body)
        self.scopes.pop()
        return node

    def visit_ListComp(self, node: Any) -> Any:
        first = node.generators[0]
        outermost, first.iter = self.visit(first.iter), self.make(ast.Constant, None)
        targets = [name for generator in node.generators for name in _stored(generator.target)]
        self.scopes.append(_Scope(None, dict.fromkeys(targets, False)))
        self.generic_visit(node)
        self.scopes.pop()
        first.iter = outermost
        return node

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_match_case(self, node: ast.match_case) -> ast.AST:
        node.guard, node.body = node.guard and self.visit(node.guard), self.block(node.body)
        return node

    # Names

    def visit_Name(self, node: ast.Name) -> Any:
        owner = self.owner(node.id) if isinstance(node.ctx, ast.Load) else None
        return self.method(owner, "read", node.id) if owner else node

    def changed(self, node: ast.expr, attribute: bool = False) -> Any:
        """`node`, which is about to be changed in place."""
        root = node
        while isinstance(root, ast.Attribute | ast.Subscript):
            root = root.value
        name = root.id if isinstance(root, ast.Name) else None
        owner = self.owner(name) if name else None
        if owner:
            return self.method(owner, "changing", name, self.visit(node), attribute)
        return self.visit(node)

    def visit_Subscript(self, node: ast.Subscript | ast.Attribute) -> Any:
        if not isinstance(node.ctx, ast.Store):
            return self.generic_visit(node)
        node.value = self.changed(node.value, isinstance(node, ast.Attribute))
        if isinstance(node, ast.Subscript):
            node.slice = self.visit(node.slice)
        return node

    visit_Attribute = visit_Subscript

    def visit_Assign(self, node: ast.Assign) -> Any:
        first = node.targets[0]
        value = self.named(_stored(first), node.value)
        if len(node.targets) == 1 and isinstance(first, ast.Name):
            return self.assign(first.id, self.bind(first.id, value))
        bindings = [statement for target in node.targets for statement in self.bind_all(target)]
        node.targets, node.value = [self.visit(target) for target in node.targets], value
        return [node, *bindings]

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        if not isinstance(node.target, ast.Name):
            return self.generic_visit(node)
        name = node.target.id
        old, operator = self.changed(self.load(name)), _OPERATORS[type(node.op)]
        value = self.runtime("update", operator, old, self.visit(node.value))
        return self.assign(name, self.bind(name, value))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if not isinstance(node.target, ast.Name):
            plain = self.make(ast.Assign, [node.target], node.value)
            return self.visit(plain) if node.value else self.make(ast.Pass)
        name = node.target.id
        if node.value:
            value = self.named((name,), node.value)
            typed = self.runtime("typed", self.delayed(node.annotation), value)
            return self.assign(name, self.bind(name, typed))
        if not self.owner(name):
            return self.make(ast.Pass)
        declared = self.runtime("declare", name, self.visit(node.annotation))
        return self.assign(name, declared)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        node.value = self.bind(node.target.id, self.visit(node.value))
        return node

    def visit_With(self, node: ast.With) -> Any:
        body = self.block(node.body)
        for item in reversed(node.items):
            target = item.optional_vars
            item.context_expr = self.named(_stored(target) if target else (), item.context_expr)
            bindings = self.bind_all(target, fresh=True) if target else []
            body = [self.make(ast.With, [item], [*bindings, *body])]
        return body

    # Control flow

    def visit_If(self, node: ast.If) -> Any:
        branch, rest = self.temporary(), [node]
        result = [self.assign(branch, self.runtime("branch"))]
        while len(rest) == 1 and isinstance(rest[0], ast.If):
            self.at = _position(rest[0])
            test = self.method(branch, "case", self.delayed(rest[0].test))
            result.append(self.make(ast.If, test, self.block(rest[0].body), []))
            rest = list[Any](rest[0].orelse)
        if rest:
            result.append(self.make(ast.If, self.method(branch, "otherwise"), self.block(rest), []))
        return [*result, self.make(ast.Expr, self.method(branch, "end"))]

    def loop(self, node: ast.For | ast.While, start: ast.expr, target: ast.expr) -> Any:
        loop, loops = self.temporary(), self.scopes[-1].loops
        loops.append(loop)
        bindings = self.bind_all(target, fresh=True) if isinstance(node, ast.For) else []
        body = [*bindings, *self.block(node.body)]
        loops.pop()
        orelse = self.block(node.orelse)
        if orelse:
            orelse.insert(0, self.make(ast.Expr, self.method(loop, "otherwise")))
        repeat = self.make(ast.For, target, self.load(loop), body, orelse)
        return [self.assign(loop, start), repeat, self.make(ast.Expr, self.method(loop, "end"))]

    def visit_For(self, node: ast.For) -> Any:
        iterable = self.visit(node.iter)
        if isinstance(iterable, ast.Call) and getattr(iterable.func, "id", "") == "range":
            iterable.func = self.runtime("builtin", iterable.func)
        return self.loop(node, self.runtime("loop", iterable, _stored(node.target)), node.target)

    def visit_While(self, node: ast.While) -> Any:
        endless = isinstance(node.test, ast.Constant) and bool(node.test.value)
        start = self.runtime("repeat", self.delayed(node.test), endless)
        return self.loop(node, start, self.make(ast.Name, self.temporary(), ast.Store()))

    def visit_Break(self, node: ast.Break | ast.Continue) -> Any:
        jump = self.method(self.scopes[-1].loops[-1], "jump", isinstance(node, ast.Break))
        return self.make(ast.If, jump, [node], [])

    visit_Continue = visit_Break

    def visit_Return(self, node: ast.Return) -> Any:
        node.value = self.runtime("returning", node.value and self.visit(node.value))
        return node

    def visit_Raise(self, node: ast.Raise) -> Any:
        return [self.make(ast.Expr, self.runtime("raising")), self.generic_visit(node)]

    def visit_Assert(self, node: ast.Assert) -> Any:
        text = ast.unparse(node.test)
        message = node.msg.value if isinstance(node.msg, ast.Constant) else text
        node.test = self.runtime("check", self.visit(node.test), str(message))
        node.msg = self.visit(node.msg) if node.msg else self.make(ast.Constant, text)
        return node

    # Expressions

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        result = self.visit(node.values[0])
        for operand in node.values[1:]:
            name = "both" if isinstance(node.op, ast.And) else "either"
            result = self.runtime(name, result, self.delayed(operand))
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return self.runtime("negate", self.visit(node.operand))
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        test = self.visit(node.test)
        return self.runtime("choose", test, self.delayed(node.body), self.delayed(node.orelse))

    def visit_Compare(self, node: ast.Compare) -> Any:
        if len(node.ops) == 1 and not isinstance(node.ops[0], ast.In | ast.NotIn):
            return self.generic_visit(node)
        operators = tuple(type(operator).__name__ for operator in node.ops)
        first = self.visit(node.left)
        return self.runtime("compare", operators, first, *map(self.delayed, node.comparators))

    def visit_Call(self, node: ast.Call) -> Any:
        function = node.func
        name = getattr(function, "attr", None) or getattr(function, "id", None)
        plain = not node.keywords and not any(isinstance(a, ast.Starred) for a in node.args)
        if name == "if_then_else" and plain and len(node.args) == 3:
            test, *sides = node.args
            arguments = self.visit(function), self.visit(test), *map(self.delayed, sides)
            return self.runtime("if_then_else", *arguments)
        if isinstance(function, ast.Attribute) and name in _MUTATORS:
            function.value = self.changed(function.value)
        elif isinstance(function, ast.Name) and name in _BUILTINS:
            node.func = self.runtime("builtin", self.visit(function))
        else:
            node.func = self.visit(function)
        node.args = [self.visit(argument) for argument in node.args]
        node.keywords = [self.visit(keyword) for keyword in node.keywords]
        return node


def rewrite(node: ast.FunctionDef, file: str) -> ast.FunctionDef:
    """The body rewritten, under a bare signature: the original has evaluated the rest."""
    if any(isinstance(child, ast.Yield | ast.YieldFrom) for child in own_nodes(node)):
        refuse("a kernel or macro cannot yield", span=Span(file, node.lineno))
    node.name, node.decorator_list, node.returns = "_tilegen_function", [], None
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    result: ast.FunctionDef = _Rewriter().visit(node)
    return result
