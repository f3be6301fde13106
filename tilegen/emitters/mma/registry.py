"""Which MMA emitters exist: the built-in ones, decorated ones, and installed entry points."""

from __future__ import annotations

import hashlib
import inspect
import uuid
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from tilegen.emitters.mma.fma import Fma
from tilegen.emitters.mma.mma_sync import MmaSync
from tilegen.emitters.mma.protocol import MmaEmitter
from tilegen.emitters.mma.tcgen05 import Tcgen05
from tilegen.emitters.mma.wgmma import Wgmma
from tilegen.errors import CompileError

ENTRY_POINT_GROUP = "tilegen.emitters"
E = TypeVar("E")

_BUILT_IN: dict[str, Any] = {
    emitter.name: emitter
    for emitter in (Tcgen05(), Tcgen05(weight_stationary=True), Wgmma(), MmaSync(), Fma())
}
#: Each plug-in, with a digest of its code as it was when it registered.
_PLUG_INS: dict[str, tuple[MmaEmitter, str]] = {}


def register(emitter: E) -> E:
    """Add an emitter, given as a class or an instance; it replaces a plug-in of the same name."""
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


def emitters() -> dict[str, MmaEmitter]:
    """Every emitter by name: the built-in ones, fastest first, and then the plug-ins."""
    _load_entry_points()
    return _BUILT_IN | {name: _PLUG_INS[name][0] for name in sorted(_PLUG_INS)}


def plug_ins() -> list[MmaEmitter]:
    _load_entry_points()
    return [_PLUG_INS[name][0] for name in sorted(_PLUG_INS)]


def is_built_in(emitter: MmaEmitter) -> bool:
    return emitter.name in _BUILT_IN


def plug_in_fingerprint() -> str:
    """Changes with the set of plug-ins, their attributes, and the modules that define them."""
    _load_entry_points()
    parts = [
        (name, type(emitter).__qualname__, getattr(emitter, "__dict__", None), code)
        for name, (emitter, code) in sorted(_PLUG_INS.items())
    ]
    return repr(parts)
