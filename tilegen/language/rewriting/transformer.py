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
import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from tilegen.errors import Span
from tilegen.language.inspection import syntax
from tilegen.language.inspection.syntax import (
    RUNTIME,
    own_nodes,
    parameters,
    position,
    root_of,
    stored,
)
from tilegen.language.rewriting.mutation import GIVEN, INDEXED
from tilegen.language.tracing.tracer import refuse

_MUTATORS = frozenset(
    {"add", "append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort", "update"}
)


@dataclass
class _Scope:
    #: The variable that holds this function's `Names`; None in lambdas and comprehensions.
    names: str | None
    #: The names that it binds, and whether `Names` follows each.
    bound: dict[str, bool]
    loops: list[str] = field(default_factory=list)


class _Rewriter(syntax.Transformer):
    def __init__(self) -> None:
        super().__init__()
        self.scopes: list[_Scope] = []

    def runtime(self, name: str, *arguments: Any) -> Any:
        owner = next(scope.names for scope in reversed(self.scopes) if scope.names)
        return self.method(owner, name, *arguments)

    def scope(self, name: str) -> _Scope | None:
        return next((scope for scope in reversed(self.scopes) if name in scope.bound), None)

    def owner(self, name: str) -> str | None:
        """The variable with the `Names` that follows `name`."""
        scope = self.scope(name)
        return scope.names if scope and scope.bound[name] else None

    def is_outer(self, name: str) -> bool:
        """Whether it is a global, or a variable of an enclosing function that is not rewritten."""
        scope = self.scope(name)
        return scope is None or (scope.names is not None and not scope.bound[name])

    def bind(self, name: str, value: ast.expr, fresh: bool = False) -> Any:
        if owner := self.owner(name):
            return self.method(owner, "rebind" if fresh else "bind", name, value)
        return self.runtime("bind_outer" if self.is_outer(name) else "evaluate", name, value)

    def set(self, name: str, value: ast.expr) -> Any:
        return self.assign(name, self.bind(name, value))

    def report(self, names: Iterable[str], fresh: bool = True) -> list[Any]:
        """Statements that tell `Names` of bindings which Python has just made by itself."""
        return [self.assign(name, self.bind(name, self.load(name), fresh)) for name in names]

    def introduce(self, *nodes: ast.AST) -> list[Any]:
        return self.report(filter(None, map(syntax.introduced, nodes)))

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
        self.scopes.append(_Scope(names, syntax.bound_names(node)))
        start = self.assign(names, self.make(ast.Call, self.load(RUNTIME), [], []))
        node.body = [start, *self.report(parameters(node.args)), *self.block(node.body)]
        self.scopes.pop()
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        node.decorator_list = [self.visit(decorator) for decorator in node.decorator_list]
        node.args = self.visit(node.args)
        return [self.function(node), *self.introduce(node)] if self.scopes else self.function(node)

    def visit_ClassDef(self, node: ast.AST) -> Any:
        """It is not rewritten, so it reads Python's own copies of the function's variables."""
        used = {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}
        checks = [
            self.call(owner, "check_name", n) for n in sorted(used) if (owner := self.owner(n))
        ]
        return [*checks, node, *self.introduce(node)]

    visit_AsyncFunctionDef = visit_ClassDef

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> Any:
        return [node, *self.introduce(*node.names)]

    visit_ImportFrom = visit_Import

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        node.args = self.visit(node.args)
        self.scopes.append(_Scope(None, dict.fromkeys(parameters(node.args), False)))
        node.body = self.visit(node.body)
        self.scopes.pop()
        return node

    def visit_ListComp(self, node: Any) -> Any:
        first = node.generators[0]
        outermost, first.iter = self.visit(first.iter), self.make(ast.Constant, None)
        targets = [name for generator in node.generators for name in stored(generator.target)]
        self.scopes.append(_Scope(None, dict.fromkeys(targets, False)))
        self.generic_visit(node)
        self.scopes.pop()
        first.iter = outermost
        return node

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_Match(self, node: ast.Match) -> ast.AST:
        node.subject = self.visit(node.subject)
        patterns = [part for case in node.cases for part in ast.walk(case.pattern)]
        if any(isinstance(p, ast.MatchSingleton) and p.value is not None for p in patterns):
            node.subject = self.runtime("matched", node.subject)
        for case in node.cases:
            self.at = position(case.pattern)
            captures = [statement.value for statement in self.introduce(*ast.walk(case.pattern))]
            if case.guard:
                steps = self.make(ast.Tuple, [*captures, self.visit(case.guard)], ast.Load())
                case.guard = self.make(
                    ast.Subscript, steps, self.make(ast.Constant, -1), ast.Load()
                )
            first = [] if case.guard else [self.make(ast.Expr, step) for step in captures]
            case.body = [*first, *self.block(case.body)]
        return node

    # Names

    def mention(self, node: ast.Name, path: tuple[str, ...]) -> Any:
        """A read of a name, of which only these attributes are used."""
        if owner := self.owner(node.id):
            return self.method(owner, "read", node.id, path)
        return self.runtime("outer", node.id, node, path) if self.is_outer(node.id) else node

    def visit_Name(self, node: ast.Name) -> Any:
        return self.mention(node, ()) if isinstance(node.ctx, ast.Load) else node

    def changed(self, node: ast.expr, attribute: bool = False) -> Any:
        """`node`, which is about to be changed in place."""
        root = root_of(node, ast.Attribute, ast.Subscript)
        if root and (owner := self.owner(root.id)):
            return self.method(owner, "changing", root.id, self.visit(node), attribute)
        return self.visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if not isinstance(node.ctx, ast.Load):
            node.value = self.changed(node.value, attribute=True)
            return node
        if (root := root_of(node, ast.Attribute)) is None:
            return self.generic_visit(node)
        path, first = [node.attr], node
        while isinstance(first.value, ast.Attribute):
            path.insert(0, (first := first.value).attr)
        first.value = self.mention(root, tuple(path))
        return node

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        node.slice, whole = self.visit(node.slice), node.value
        if not isinstance(node.ctx, ast.Load):
            node.value = self.changed(whole)
        elif isinstance(whole, ast.Name) and (self.owner(whole.id) or self.is_outer(whole.id)):
            # A large table is not watched for the sake of one item.
            node.value = self.mention(whole, INDEXED)
            if owner := self.owner(whole.id):
                return self.method(owner, "item", whole.id, node)
            return self.runtime("outer", whole.id, node, ())
        else:
            node.value = self.visit(whole)
        return node

    def visit_Assign(self, node: ast.Assign) -> Any:
        first = node.targets[0]
        value = self.named(stored(first), node.value)
        if len(node.targets) == 1 and isinstance(first, ast.Name):
            return self.set(first.id, value)
        if not all(map(syntax.only_names, node.targets)) and any(map(stored, node.targets)):
            # In `i, A[i] = ...` the second target sees the first.
            whole = self.temporary()
            steps = [step for target in node.targets for step in self.store(target, whole)]
            return [self.assign(whole, value), *steps]
        bindings = self.report(chain(*map(stored, node.targets)), fresh=False)
        node.targets, node.value = [self.visit(target) for target in node.targets], value
        return [node, *bindings]

    def store(self, target: ast.expr, source: str) -> list[Any]:
        """Statements that assign the variable `source` to `target`, one part after another."""
        if isinstance(target, ast.Name):
            return [self.set(target.id, self.load(source))]
        if not isinstance(target, ast.Tuple | ast.List):
            return [self.make(ast.Assign, [self.visit(target)], self.load(source))]
        places, steps = [], []
        for part in target.elts:
            place = self.make(ast.Name, self.temporary(), ast.Store())
            steps += self.store(part.value if isinstance(part, ast.Starred) else part, place.id)
            is_rest = isinstance(part, ast.Starred)
            places.append(self.make(ast.Starred, place, ast.Store()) if is_rest else place)
        parts = self.make(ast.Tuple, places, ast.Store())
        return [self.make(ast.Assign, [parts], self.load(source)), *steps]

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        if not isinstance(node.target, ast.Name):
            return self.generic_visit(node)
        # `x += e` becomes `t = x; t += e; x = t`.
        name, result = node.target.id, self.temporary()
        start = self.assign(result, self.changed(self.load(name)))
        node.target, node.value = self.make(ast.Name, result, ast.Store()), self.visit(node.value)
        return [start, node, self.set(name, self.load(result))]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if not isinstance(node.target, ast.Name):
            plain = self.make(ast.Assign, [node.target], node.value)
            return self.visit(plain) if node.value else self.make(ast.Pass)
        name = node.target.id
        if node.value:
            value = self.named((name,), node.value)
            typed = self.runtime("typed", self.delayed(node.annotation), value)
            return self.set(name, typed)
        if not self.owner(name):
            return self.make(ast.Pass)
        declared = self.runtime("declare", name, self.visit(node.annotation))
        return self.assign(name, declared)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        node.value = self.bind(node.target.id, self.visit(node.value))
        return self.runtime("current", node)

    def visit_With(self, node: ast.With) -> Any:
        body = self.block(node.body)
        for item in reversed(node.items):
            target = item.optional_vars
            manager = self.named(stored(target) if target else (), item.context_expr)
            item.context_expr = self.runtime("managed", manager)
            bindings = self.report(stored(target)) if target else []
            body = [self.make(ast.With, [item], [*bindings, *body])]
        return body

    def visit_Try(self, node: ast.Try | ast.TryStar) -> Any:
        name = self.temporary()
        start, node.body = self.assign(name, self.runtime("trying")), self.block(node.body)
        kinds = [copy.deepcopy(h.type) or self.load("BaseException") for h in node.handlers]
        if kinds:
            tried = self.call(name, "tried", *map(self.delayed, kinds))
            node.body = [self.make(ast.Try, node.body, [], [], [tried])]
        for handler in node.handlers:
            handler.type = handler.type and self.visit(handler.type)
            first = [self.call(name, "caught"), *self.introduce(handler)]
            handler.body = [*first, *self.block(handler.body)]
        node.orelse = self.block(node.orelse)
        if final := node.finalbody:
            jumps = any(isinstance(s, ast.Break | ast.Continue) for s in final)
            check = self.call(name, "cleaned", jumps)
            body = [check, *self.block(final)] if jumps else [*self.block(final), check]
            node.finalbody = [self.call(name, "cleaning"), *body]
        return [start, node]

    visit_TryStar = visit_Try

    def visit_Yield(self, node: ast.Yield | ast.YieldFrom) -> Any:
        node.value = self.runtime("yielding", node.value and self.visit(node.value))
        return node

    visit_YieldFrom = visit_Yield

    # Control flow

    def visit_If(self, node: ast.If) -> Any:
        branch, rest = self.temporary(), [node]
        result = [self.assign(branch, self.runtime("branch"))]
        while len(rest) == 1 and isinstance(rest[0], ast.If):
            self.at = position(rest[0])
            test = self.method(branch, "case", self.delayed(rest[0].test))
            result.append(self.make(ast.If, test, self.block(rest[0].body), []))
            rest = list[Any](rest[0].orelse)
        if rest:
            result.append(self.make(ast.If, self.method(branch, "otherwise"), self.block(rest), []))
        return [*result, self.call(branch, "end")]

    def loop(self, node: ast.For | ast.While, start: ast.expr, target: ast.expr) -> Any:
        loop, loops = self.temporary(), self.scopes[-1].loops
        loops.append(loop)
        bindings = self.report(stored(target)) if isinstance(node, ast.For) else []
        body = [*bindings, *self.block(node.body)]
        loops.pop()
        orelse = self.block(node.orelse)
        if orelse:
            orelse.insert(0, self.call(loop, "otherwise"))
        repeat = self.make(ast.For, target, self.load(loop), body, orelse)
        return [self.assign(loop, start), repeat, self.call(loop, "end")]

    def visit_For(self, node: ast.For) -> Any:
        counts = isinstance(node.iter, ast.Call) and getattr(node.iter.func, "id", "") == "range"
        iterable = self.visit(node.iter)
        if counts:
            iterable.func = self.runtime("counter", iterable.func)
        return self.loop(node, self.runtime("loop", iterable, stored(node.target)), node.target)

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

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        """A sum of many terms leans to the left, deeper than the stack would take."""
        inner = node
        while isinstance(inner.left, ast.BinOp):
            inner.right, inner = self.visit(inner.right), inner.left
        inner.left, inner.right = self.visit(inner.left), self.visit(inner.right)
        return node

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
        test, other = node.ops[0], node.comparators[0]
        if len(node.ops) == 1 and isinstance(test, ast.Is | ast.IsNot):
            if isinstance(other, ast.Constant) and other.value is None:
                is_name = isinstance(node.left, ast.Name)
                node.left = self.mention(node.left, GIVEN) if is_name else self.visit(node.left)  # type: ignore[arg-type]
                return node
        elif len(node.ops) == 1 and not isinstance(test, ast.In | ast.NotIn):
            return self.generic_visit(node)
        last = node.comparators[-1]
        if isinstance(node.ops[-1], ast.In | ast.NotIn) and isinstance(last, ast.Set):
            # A run-time value cannot be hashed.
            node.comparators[-1] = self.make(ast.Tuple, last.elts, ast.Load())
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
        root = root_of(function, ast.Attribute, ast.Subscript)
        is_local = root and self.owner(root.id)
        if is_local and isinstance(function, ast.Attribute) and name in _MUTATORS:
            function.value = self.changed(function.value)
        elif isinstance(function, ast.Name) and name != "super":
            node.func = self.runtime("callee", self.visit(function))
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
