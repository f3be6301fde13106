"""The text that a running function was compiled from, which its file may no longer hold.

A file is read when one of its functions is first decorated, and that text is kept for as long as
the code lives. A text counts only if it compiles to the code that is running.
"""

from __future__ import annotations
import __future__

import ast
import contextlib
import dis
import linecache
import os
import sys
import time
import tokenize
import warnings
import weakref
from collections.abc import Iterator
from functools import cached_property, lru_cache
from types import CodeType, FrameType, FunctionType
from typing import Any, Generic, TypeVar

V = TypeVar("V")
#: About when this process began. A file that is older than that holds what was imported.
_STARTED = time.time() - time.process_time()
_POSTPONED = __future__.annotations.compiler_flag
#: Instructions that come and go, or move, when a statement nearby is instrumented.
_GLUE = ("NOP", "EXTENDED_ARG", "JUMP_", "RETURN_", "RERAISE", "POP_", "COPY", "RESUME")


class ByCode(Generic[V]):
    """A weak cache by a code object's identity. Equal ones may differ in file or annotations."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[object, V]] = {}

    def get(self, code: CodeType) -> V | None:
        entry = self._entries.get(id(code))
        return entry[1] if entry else None

    def put(self, code: CodeType, value: V) -> V:
        entries, key = self._entries, id(code)
        entries[key] = weakref.ref(code, lambda _: entries.pop(key, None)), value
        return value


def nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and all the code that is defined in it."""
    yield code
    for item in code.co_consts:
        if isinstance(item, CodeType):
            yield from nested(item)


class Text:
    """One version of a file or a notebook cell."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._compiled: dict[tuple[int, int], dict[tuple[int, str], list[CodeType]]] = {}

    @cached_property
    def tree(self) -> ast.Module:
        with contextlib.suppress(SyntaxError, ValueError, RecursionError), _quietly():
            return ast.parse(self.source)
        return ast.Module([], [])

    @cached_property
    def definitions(self) -> dict[tuple[int, str], ast.FunctionDef]:
        """Each `def` by its name and its first line, which is that of its first decorator."""
        found = (node for node in ast.walk(self.tree) if isinstance(node, ast.FunctionDef))
        return {
            (node.decorator_list[0].lineno if node.decorator_list else node.lineno, node.name): node
            for node in found
        }

    def _recompiled(self, code: CodeType, statement: int) -> list[CodeType]:
        """The code at `code`'s line when one top-level statement is compiled; -1 compiles all."""
        key = statement, code.co_flags & _POSTPONED
        if key not in self._compiled:
            part = self.source if statement < 0 else ast.Module([self.tree.body[statement]], [])
            flags = key[1] | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            found: dict[tuple[int, str], list[CodeType]] = {}
            with contextlib.suppress(SyntaxError, RecursionError), _quietly():
                for item in nested(compile(part, "", "exec", flags, True)):
                    found.setdefault((item.co_firstlineno, item.co_name), []).append(item)
            self._compiled[key] = found
        return self._compiled[key].get((code.co_firstlineno, code.co_name), [])

    def gives(self, code: CodeType) -> bool:
        """Whether `code` is what this text compiles to."""
        node = self.definitions.get((code.co_firstlineno, code.co_name))
        if node is None:
            return False
        if code in (candidates := self._recompiled(code, -1)):
            return True
        # A notebook compiles each statement apart, and then Python cannot see the imports.
        ends = [statement.end_lineno or 0 for statement in self.tree.body]
        if code in self._recompiled(
            code, next(i for i, end in enumerate(ends) if end >= node.lineno)
        ):
            return True
        # pytest replaces the `assert` statements.
        if not any("@pytest_ar" in item.co_names for item in nested(code)):
            return False
        checks = [child for child in ast.walk(node) if isinstance(child, ast.Assert)]
        lines = {n for check in checks for n in range(check.lineno, (check.end_lineno or 0) + 1)}
        return any(_outside(other, lines) == _outside(code, lines) for other in candidates)


def _quietly() -> Any:
    """Python showed this text's warnings when it was imported, so they are not repeated."""
    return warnings.catch_warnings(action="ignore")


def _outside(code: CodeType, lines: set[int]) -> set[object]:
    """The instructions of all the other lines, with their places."""
    return {
        (step.opname, step.positions, None if step.opcode in dis.hasjrel else repr(step.argval))
        for item in nested(code)
        for step in dis.get_instructions(item)
        if step.positions and step.positions.lineno and step.positions.lineno not in lines
        if not step.opname.startswith(_GLUE)
        if step.opname != "LOAD_CONST" or not isinstance(step.argval, CodeType | None)
    }


_text = lru_cache(maxsize=64)(Text)
#: The text that a code object's file held when it was first asked for, and the confirmed ones.
_PRESUMED: ByCode[Text] = ByCode()
_CONFIRMED: ByCode[Text] = ByCode()


def _versions(code: CodeType, names: dict[str, Any] | None) -> Iterator[Text]:
    if presumed := _PRESUMED.get(code):
        yield presumed
    if os.path.isfile(code.co_filename):
        with contextlib.suppress(OSError, SyntaxError, UnicodeError):
            with tokenize.open(code.co_filename) as file:
                source = file.read()
            yield _text(source)
    yield _text("".join(linecache.getlines(code.co_filename, names)).removeprefix("\ufeff"))


def statement_at(file: str, line: int) -> ast.stmt | None:
    """The innermost statement on a line of a file as it is now."""
    return _statements(_text("".join(linecache.getlines(file)))).get(line)


@lru_cache(maxsize=8)
def _statements(text: Text) -> dict[int, ast.stmt]:
    # The walk is breadth first.
    found = (node for node in ast.walk(text.tree) if isinstance(node, ast.stmt))
    return {n: node for node in found for n in range(node.lineno, (node.end_lineno or 0) + 1)}


def _is_untouched(file: str) -> bool:
    return os.path.isfile(file) and os.stat(file).st_ctime < _STARTED


def _running_module(file: str) -> CodeType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and (frame.f_code.co_name, frame.f_code.co_filename) != ("<module>", file):
        frame = frame.f_back
    return frame.f_code if frame else None


def text_of(code: CodeType, names: dict[str, Any] | None = None) -> Text | None:
    """The text of the file with this `def`. `names` are its globals, which know its loader."""
    if text := _CONFIRMED.get(code):
        return text
    # An import hook may have changed the code of a file that nobody has edited.
    untouched = _is_untouched(code.co_filename)
    for text in _versions(code, names):
        if (code.co_firstlineno, code.co_name) in text.definitions and (
            untouched or text.gives(code)
        ):
            if not _PRESUMED.get(code):
                for item in nested(_running_module(code.co_filename) or code):
                    _PRESUMED.put(item, _PRESUMED.get(item) or text)
            for item in nested(code):
                _CONFIRMED.put(item, text)
            return text
    return None


def definition(function: FunctionType) -> ast.FunctionDef | None:
    """The syntax tree of a `def` as it was imported. It is shared, so it must not be changed."""
    code = function.__code__
    text = text_of(code, function.__globals__)
    return text.definitions.get((code.co_firstlineno, code.co_name)) if text else None
