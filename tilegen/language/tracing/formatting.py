"""What a run-time value becomes in `str(x)` or an f-string.

While tracing it has only a name, and no number. That will do for a log or an error message, and
`T.print(f"{x}")` prints the number on the device. Any other use of the text is refused.
"""

from __future__ import annotations

import ast
import re
from types import FrameType
from typing import Any

from tilegen.language.inspection.source_text import statement_at
from tilegen.language.tracing.tracer import ACTIVE, forbid, is_authors

#: Functions whose text is for people, to whom a value's name will do.
_DISPLAYS = frozenset(
    {"critical", "debug", "device_assert", "error", "exception", "info", "log", "pprint", "print"}
    | {"warn", "warning", "write"}
)
#: Stands for a value in a string on its way to `T.print`. Both are private-use characters.
_MARK = re.compile("\uf8f0(\\d+)\uf8f1")


def text_for(value: Any, name: str, caller: FrameType, conversion: str = "") -> str:
    """What the code of `caller` gets for `format(value, conversion)`."""
    tracer, file = ACTIVE.get(), caller.f_code.co_filename
    if not tracer or not tracer.frames or not is_authors(file) or _is_test_runner(caller):
        return name
    match statement_at(file, caller.f_lineno):
        case None | ast.Raise() | ast.Assert():
            return name
        case ast.Expr(ast.Call(ast.Attribute(attr="print"))):
            if not conversion:
                tracer.quoted.append(value)
                return f"\uf8f0{len(tracer.quoted) - 1}\uf8f1"
        case ast.Expr(ast.Call(ast.Name(called) | ast.Attribute(attr=called))):
            if called in _DISPLAYS:
                return name
    forbid(
        f"Python needs the text of a number here, but {name} is known only at run time",
        'Inside the call itself, T.print(f"{x}") prints it, with no format.',
    )


def _is_test_runner(caller: FrameType) -> bool:
    return str(caller.f_globals.get("__name__")).startswith("_pytest.")


def unquoted(text: str) -> list[Any]:
    """Split a string for `T.print` into its text and the values that were formatted into it."""
    tracer, pieces = ACTIVE.get(), _MARK.split(text)
    quoted = tracer.quoted if tracer else []
    if any(int(number) >= len(quoted) for number in pieces[1::2]):
        return [text]
    return [quoted[int(piece)] if at % 2 else piece for at, piece in enumerate(pieces)]
