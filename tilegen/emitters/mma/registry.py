"""Which MMA emitters and plug-ins exist: built-in ones, decorated ones, and entry points."""

from __future__ import annotations

import hashlib
import inspect
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, TypeVar

from tilegen.emitters.copy.protocol import BulkEmitter
from tilegen.emitters.copy.registry import copy_emitters
from tilegen.emitters.mma.protocol import MmaEmitter, extras_of
from tilegen.errors import CompileError, Error, Span

ENTRY_POINT_GROUP = "tilegen.emitters"
E = TypeVar("E")

#: Fastest first, each with its module, its class and its arguments. They import `tilegen.emitters`
#: as any plug-in does, so they load when they are first needed.
_BUILT_IN: dict[str, tuple[str, str, dict[str, Any]]] = {
    "tcgen05": ("tcgen05", "Tcgen05", {}),
    "tcgen05.ws": ("tcgen05", "Tcgen05", {"weight_stationary": True}),
    "wgmma": ("wgmma", "Wgmma", {}),
    "mma.sync": ("mma_sync", "MmaSync", {}),
    "fma": ("fma", "Fma", {}),
    "tcgen05.sp": ("sparse", "SparseTcgen05", {}),
    "wgmma.sp": ("sparse", "SparseWgmma", {}),
    "mma.sp": ("sparse", "SparseMmaSync", {}),
    "fma.sp": ("sparse", "SparseFma", {}),
}
#: Each plug-in, with a digest of its code as it was when it registered.
_PLUG_INS: dict[str, tuple[Any, str]] = {}


def register(emitter: E) -> E:
    """Add an emitter, given as a class or an instance; it replaces a plug-in of the same name.

    One whose `completion` is "bulk" is for copies, and any other for GEMMs.
    """
    instance: Any = emitter() if isinstance(emitter, type) else emitter
    name = getattr(instance, "name", None)
    if not isinstance(name, str) or not all(hasattr(instance, m) for m in ("plan", "emit")):
        raise CompileError(
            f"{emitter!r} is not an MMA emitter\nGive it a string `name`, `plan` and `emit`."
        )
    if name in _BUILT_IN:
        raise CompileError(
            f"the emitter name {name!r} is taken by a built-in one\n"
            "Choose another name. The plan with the lowest cost wins, whoever makes it."
        )
    for extra, axes in extras_of(instance).items():
        if not isinstance(axes, str) or not re.fullmatch("[mn_][nk_]", axes):
            raise CompileError(
                f"the emitter {name} gives its operand {extra!r} the axes {axes!r}\n"
                "Give m, n or _ for its rows, and then n, k or _ for its columns."
            )
    _PLUG_INS[name] = instance, _code_digest(type(instance))
    return emitter


def _code_digest(kind: type) -> str:
    """Covers the modules of a class and of its bases, and in a package the modules beside them."""
    files: set[Path] = set()
    for base in kind.__mro__[:-1]:
        module = inspect.getmodule(base)
        file = Path(getattr(module, "__file__", None) or "")
        if "<locals>" in base.__qualname__ or not file.is_file():
            # A closure or a notebook cell has no source that tells two versions apart.
            return uuid.uuid4().hex
        files.update([file], file.parent.glob("*.py") if module and module.__package__ else ())
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


def unregister(name: str) -> None:
    _PLUG_INS.pop(name, None)


@cache
def _load_entry_points() -> None:
    for entry in metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            register(entry.load())
        except Exception as error:
            raise CompileError(
                f"the emitter plug-in {entry.name} ({entry.value}) failed to load: {error!r}\n"
                "Repair or uninstall its package."
            ) from error


@cache
def _built_in() -> dict[str, MmaEmitter]:
    return {
        name: getattr(import_module(f"{__package__}.{module}"), kind)(**options)
        for name, (module, kind, options) in _BUILT_IN.items()
    }


def emitters() -> dict[str, MmaEmitter]:
    """Every MMA emitter by name: the built-in ones, fastest first, and then the plug-ins."""
    return _built_in() | {each.name: each for each in plug_ins() if not _copies(each)}


def copy_plug_ins() -> list[BulkEmitter]:
    return list(filter(_copies, plug_ins()))


def _copies(emitter: object) -> bool:
    return getattr(emitter, "completion", None) == "bulk"


def plug_ins() -> list[Any]:
    _load_entry_points()
    return [_PLUG_INS[name][0] for name in sorted(_PLUG_INS)]


def is_built_in(emitter: MmaEmitter | BulkEmitter) -> bool:
    return emitter.name in _BUILT_IN or any(emitter is each for each in copy_emitters())


def is_fma(emitter: MmaEmitter) -> bool:
    """Whether it is one of the last resorts, which use no tensor core."""
    return is_built_in(emitter) and emitter.name.startswith("fma")


@contextmanager
def blaming(emitter: Any, method: str, span: Span | None) -> Iterator[None]:
    """A plug-in's crash is an error that names it, and never a reason to try another emitter."""
    try:
        yield
    except Exception as error:
        if is_built_in(emitter):
            raise
        kind = type(emitter)
        reason = error.message if isinstance(error, Error) else repr(error)
        raise CompileError(
            f"the emitter {emitter.name} failed in {method}(): {reason}\n"
            f"Mend {kind.__module__}.{kind.__qualname__}, or name it in the pass config "
            '"tilegen.disabled_emitters".',
            span,
        ) from error


def plug_in_fingerprint() -> str:
    """Changes with the set of plug-ins, their attributes, and the modules that define them."""
    _load_entry_points()
    parts = [
        (name, type(emitter).__qualname__, getattr(emitter, "__dict__", None), code)
        for name, (emitter, code) in sorted(_PLUG_INS.items())
    ]
    return repr(parts)
