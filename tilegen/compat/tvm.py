"""What `from tilegen import tvm` gives: TVM, with our own scalars in `tirx` and our test marks.

TileLang's programs also say `from tvm import tirx`. `install` arranges for that to work.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

import tvm

from tilegen import language, testing
from tilegen.compat import language as spellings
from tilegen.compat import statement_walks
from tilegen.compat.refusals import Refused
from tilegen.errors import Error
from tilegen.language.constructs import buffers
from tilegen.language.tracing.tracer import ACTIVE

__all__ = ["testing", "tirx"]

_REAL = tvm.tirx
#: Where `tirx` has another name than the language, or a name that the language lacks.
_RENAMED = {
    "all": language.And,
    "any": language.Or,
    "Buffer": buffers.Buffer,
    "BufferRegion": buffers.Box,
    "Call": tvm.ir.Call,
    "PrimFunc": statement_walks.EitherFunction,
    "StringImm": tvm.ir.StringImm,
    "Var": language.PrimExpr,
    "convert": lambda value: value,
    "indexdiv": language.floordiv,
    "indexmod": language.floormod,
    "power": language.pow,
}


class _Scalars:
    """TVM's functions cannot take a kernel's values, so the language's stand before them."""

    def __getattr__(self, name: str) -> Any:
        if name in _RENAMED:
            return _RENAMED[name]
        is_ours = name in language.__all__ or (name in vars(spellings) and hasattr(_REAL, name))
        return getattr(language if is_ours and not name.endswith("__") else _REAL, name)


class _ScalarsWhileTracing(_Scalars):
    """Other users of TVM in the process, such as an emitter, get TVM's own."""

    def __getattr__(self, name: str) -> Any:
        if ACTIVE.get() is None and hasattr(_REAL, name) and name != "PrimFunc":
            return getattr(_REAL, name)
        return super().__getattr__(name)


tir = tirx = _Scalars()
DataType, TVMError = language.dtype, Error


def __getattr__(name: str) -> Any:
    # With TVM's path, Python would load a second copy of its modules under this one's name.
    if name == "__path__":
        raise AttributeError(name)
    return getattr(tvm, name)


class _Tvm(ModuleType):
    """The class of the package `tvm` once `install` has run."""

    _for_authors = _ScalarsWhileTracing()

    @property
    def tirx(self) -> Any:
        asker = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
        is_internal = asker in ("tilegen", "tvm", "tvm_ffi", "importlib")
        return _REAL if is_internal else self._for_authors

    tir = tirx


def install() -> None:
    """Give the real `tvm` what TileLang's bundled one has. TVM and tilegen see no change."""
    tvm.__class__ = _Tvm
    vars(tvm.ir).setdefault("PrimExpr", language.PrimExpr)
    vars(_REAL).setdefault("PrimExpr", language.PrimExpr)
    walks = ModuleType("tvm.tirx.stmt_functor")
    for name in ("ir_transform", "post_order_visit", "pre_order_visit", "substitute"):
        refusal = Refused.make(f"tvm.tirx.stmt_functor.{name}", statement_walks.REWRITING)
        setattr(walks, name, getattr(statement_walks, name, refusal))
    vars(_REAL).setdefault("stmt_functor", sys.modules.setdefault(walks.__name__, walks))
