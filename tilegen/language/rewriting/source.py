"""From a Python function to the rewritten function that is traced, and to its annotations."""

from __future__ import annotations

import ast
import builtins
import os
import sys
from collections import ChainMap
from itertools import pairwise
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from tilegen.errors import Span
from tilegen.language.inspection.source_text import ByCode, definition
from tilegen.language.inspection.syntax import RUNTIME
from tilegen.language.inspection.watch import closure
from tilegen.language.rewriting.names import Names
from tilegen.language.rewriting.transformer import rewrite
from tilegen.language.tracing.tracer import refuse

_REWRITTEN: ByCode[CodeType] = ByCode()


def span_of(function: FunctionType) -> Span:
    return Span(function.__code__.co_filename, function.__code__.co_firstlineno)


def required_definition(function: FunctionType) -> ast.FunctionDef:
    code = function.__code__
    if node := definition(function):
        return node
    if code.co_name != "<lambda>" and os.path.isfile(code.co_filename):
        refuse(
            f"the file of {code.co_name} has changed since it was imported",
            "tilegen rewrites a kernel's text, and this is no longer the text of the running code.",
            "Import the file again, as with importlib.reload, or restart Python.",
            span=span_of(function),
        )
    refuse(
        f"the source of {code.co_name} cannot be read",
        "tilegen rewrites a kernel's text, so it must be a `def` in a file or a notebook cell,",
        "not a lambda or code from exec(), `python -c` or standard input.",
        "If its file or cell has changed since it was run, run it again.",
        span=span_of(function),
    )


def _copy(tree: Any) -> Any:
    """Like `copy.deepcopy`, which would run out of stack on a long chain of `elif`."""
    pending: list[ast.AST] = []

    def copied(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(copied, value))
        if isinstance(value, ast.AST):
            pending.append(node := type(value).__new__(type(value)))
            vars(node).update(vars(value))
            return node
        return value

    root = copied(tree)
    while pending:
        fields = vars(pending.pop())
        fields.update({name: copied(value) for name, value in fields.items()})
    return root


def _rewritten_code(function: FunctionType) -> CodeType:
    code, file = function.__code__, function.__code__.co_filename
    node = _copy(required_definition(function))
    inner: ast.stmt = rewrite(node, file)
    # Private names are mangled by the nearest enclosing class.
    path = code.co_qualname.split(".")
    classes = [a for a, b in pairwise(path) if "<locals>" not in (a, b)]
    module = ast.parse(f"def outer({', '.join([RUNTIME, *code.co_freevars])}): pass")
    holder: Any = module.body[0]
    if classes:
        holder.body = ast.parse(f"global {classes[-1]}\nclass {classes[-1]}: pass").body
        holder.body = holder.body[classes[-1] in code.co_freevars :]
        holder = holder.body[-1]
    holder.body = [inner]
    result = compile(module, file, "exec", dont_inherit=True)
    for _ in range(2 + bool(classes)):
        result = next(item for item in result.co_consts if isinstance(item, CodeType))
    return result.replace(co_name=code.co_name, co_qualname=code.co_qualname)


def check_function(function: object, decorator: str) -> FunctionType:
    if not isinstance(function, FunctionType):
        refuse(f"{decorator} takes a function, not {function!r}", "Put it directly above a `def`.")
    return function


def rewritten(function: FunctionType) -> FunctionType:
    """The function, with its control flow and assignments turned into calls of `Names`."""
    original = function.__code__
    if RUNTIME in original.co_freevars:
        return function
    try:
        code = _REWRITTEN.get(original) or _REWRITTEN.put(original, _rewritten_code(function))
    except RecursionError:
        refuse(
            f"{original.co_name} has an expression or a macro call that is nested too deeply",
            "Split a long expression into several statements, or use a loop.",
            span=span_of(function),
        )
    cells = dict(closure(function))
    cells[RUNTIME] = CellType(Names)
    captured = tuple(cells.get(name, CellType()) for name in code.co_freevars)
    result = FunctionType(code, function.__globals__, None, function.__defaults__, captured)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def enclosing_names(function: FunctionType) -> dict[str, Any]:
    """The variables of the running functions that `function` is nested in.

    Annotations that were left as strings need them: a closure holds only what the body uses.
    """
    scopes: list[dict[str, Any]] = []
    code = function.__code__
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if (
            any(item is code for item in frame.f_code.co_consts)
            and frame.f_code.co_name != "<module>"
        ):
            scopes.append(dict(frame.f_locals))
            code = frame.f_code
        frame = frame.f_back
    return dict(ChainMap(*scopes))


def annotation(function: FunctionType, name: str, scope: dict[str, Any]) -> Any:
    """A parameter's annotation, evaluated if it is a string. Raises what evaluating raises."""
    value = function.__annotations__.get(name)
    # The annotation "int32" under `from __future__ import annotations` is quoted twice.
    if type(value) is str and not _is_type_name(value, scope, function):
        value = eval(value, {**function.__globals__, **scope})
    return value


def _is_type_name(text: str, scope: dict[str, Any], function: FunctionType) -> bool:
    known = text in scope or text in function.__globals__ or hasattr(builtins, text)
    return text.isidentifier() and not known
