"""Which variables a function's code uses, and which of their attributes.

`config.tile.rows + len(table)` mentions `config` with the path ("tile", "rows"), and `len` and
`table` with the empty path, which stands for the whole object.
"""

from __future__ import annotations

import ast
import contextlib
import dis
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType

from tilegen.language.inspection.source_text import ByCode, definition, nested
from tilegen.language.inspection.syntax import RUNTIME

Path = tuple[str, ...]
Paths = dict[str, set[Path]]
WHOLE: frozenset[Path] = frozenset({()})
#: The path of a variable that is assigned.
ASSIGNED: Path = ("=",)

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CELL_LOADS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")


@dataclass
class Mentions:
    globals: Paths = field(default_factory=dict)
    #: Parameters, the function's own variables, and those of its closure.
    locals: Paths = field(default_factory=dict)
    #: Modules that it imports as it runs. A relative name begins with its dots.
    modules: Paths = field(default_factory=dict)


def _add(paths: Paths, name: str, *more: Path) -> None:
    paths.setdefault(name, set()).update(more)


def _imports(steps: list[dis.Instruction]) -> Iterator[tuple[str, Path, str | None]]:
    """Each imported module, the path to what is taken from it, and the local name for that."""
    for at, step in enumerate(steps):
        if step.opname != "IMPORT_NAME":
            continue
        level, names = steps[at - 2].argval, steps[at - 1].argval
        stores = (s for s in steps[at + 1 :] if s.opname.startswith("STORE_"))
        whole = names or steps[at + 1].opname == "IMPORT_FROM"
        module = "." * level + (step.argval if whole else step.argval.partition(".")[0])
        for name, store in zip(names or [None], stores, strict=False):
            is_local = store.opname in ("STORE_FAST", "STORE_DEREF")
            yield module, (name,) if name else (), store.argval if is_local else None


def _in_code(code: CodeType) -> Mentions:
    found = Mentions()
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            paths = found.globals if step.opname == "STORE_GLOBAL" else found.locals
            _add(paths, step.argval, ASSIGNED)
        elif step.opname in _GLOBAL_LOADS + _CELL_LOADS or "LOAD_FAST" in step.opname:
            end = at + 1
            while steps[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                end += 1
            # Newer Pythons load two variables at once.
            *others, name = step.argval if isinstance(step.argval, tuple) else [step.argval]
            paths = found.globals if step.opname in _GLOBAL_LOADS else found.locals
            _add(paths, name, tuple(later.argval for later in steps[at + 1 : end]))
            for other in others:
                _add(paths, other, ())
    for item in code.co_consts:
        if isinstance(item, CodeType):
            inner = _in_code(item)
            shared = {name: inner.locals.get(name, set()) for name in item.co_freevars}
            _merge(found, Mentions(inner.globals, shared, inner.modules))
    for module, path, name in _imports(steps):
        uses = found.locals.get(name, set()) - {ASSIGNED} if name else WHOLE
        _add(found.modules, module, *(path + use for use in uses))
    if "super" in found.globals and code.co_argcount:
        _add(found.locals, code.co_varnames[0], ())
    return found


def _merge(found: Mentions, more: Mentions) -> None:
    for ours, theirs in zip(vars(found).values(), vars(more).values(), strict=True):
        for name, paths in theirs.items():
            _add(ours, name, *paths)


def _annotations(node: ast.FunctionDef) -> Iterator[ast.expr]:
    """Those that a trace may evaluate: Python compiles none of a variable, nor a postponed one."""
    for child in (child for statement in node.body for child in ast.walk(statement)):
        if isinstance(child, ast.AnnAssign | ast.arg) and (annotation := child.annotation):
            if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
                with contextlib.suppress(SyntaxError, ValueError):
                    annotation = ast.parse(annotation.value.strip(), mode="eval").body
            yield annotation


def _with_annotations(function: FunctionType) -> Mentions | None:
    code = function.__code__
    found, codes = _in_code(code), list(nested(code))
    if RUNTIME in code.co_freevars:
        return found
    if not (node := definition(function)):
        return found if all(item.co_name[0] == "<" for item in codes[1:]) else None
    own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    for annotation in _annotations(node):
        with contextlib.suppress(SyntaxError):
            used = _in_code(compile(ast.Expression(annotation), "", "eval", dont_inherit=True))
            for name, paths in used.globals.items():
                _add(found.locals if name in own else found.globals, name, *paths)
                # A name that the function imports may be used by an annotation alone.
                for module, path, local in _imports(list(dis.get_instructions(code))):
                    _add(found.modules, module, *(path + use for use in paths if local == name))
    return found


_COMPILED: ByCode[Mentions] = ByCode()
_ANNOTATED: ByCode[Mentions] = ByCode()


def mentions(code: CodeType) -> Mentions:
    """What the code uses when Python runs it."""
    return _COMPILED.get(code) or _COMPILED.put(code, _in_code(code))


def traced_mentions(function: FunctionType) -> Mentions | None:
    """`mentions`, with the annotations that tracing evaluates. None if the source is lost."""
    if found := _ANNOTATED.get(function.__code__):
        return found
    found = _with_annotations(function)
    return found and _ANNOTATED.put(function.__code__, found)
