"""Finds TileLang's modules, names and members that tilegen's own modules do not have."""

from __future__ import annotations

import importlib
import operator
import re
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import tilegen
from tilegen._moved import MOVED, MovedModules, tilelang_names
from tilegen.compat import refusals

_LANGUAGE = ("language", "compat.language", "compat.cuda.language")
_HOST = ("compat.host",)
#: For each of TileLang's packages: its modules, and those of ours that have their names.
_PACKAGES: dict[str, tuple[str, tuple[str, ...]]] = {
    "": ("dtypes env jit", _HOST),
    "autotuner": ("capture param tuner", ("compat.autotuner", *_HOST)),
    "backend": ("target", _HOST),
    "cache": ("", _HOST),
    "contrib": ("", _HOST),
    "cuda": ("target", _HOST),
    "cuda.intrinsics": ("", ()),
    "cuda.language": ("cluster math pdl prefetch random warpgroup", _LANGUAGE),
    "dtypes": ("", _LANGUAGE),
    "engine": ("callback param", _HOST),
    "jit": ("kernel", _HOST),
    "language": (
        "allocate annotations atomic builtin common copy_op customize experimental fill_op gemm_op "
        "logical loop math_intrinsics meta proxy reduce_op scan_op symbolics tile_schedule utils "
        "warp_specialize warpgroup eager.builder experimental.gemm_sp_op",
        _LANGUAGE,
    ),
    "layout": ("fragment layout swizzle", ("layout", "compat.language", *_HOST)),
    "profiler": ("bench", ("compat.profiler", *_HOST)),
    "testing": ("", _HOST),
    "tileop": ("base", _HOST),
    "transform": ("pass_config simplify", ("compat.transform", *_HOST)),
    "utils": ("device target tensor", ("compat.utils", *_HOST)),
}
_MODULES = {
    f"{package}.{module}".strip(".")
    for package, (modules, _) in _PACKAGES.items()
    for module in ("", *modules.split())
} - {""}
#: TileLang's modules that are one of this package's as a whole.
_WHOLE = {"env": "env", "tools.cuda.iket": "iket"}
#: Modules that TileLang has under a second name.
_ALIASES = {"jit.tvm": "tvm", "profiler.tirx": "tvm.tirx", "testing.nvcc": "contrib.nvcc"}


class _Jit(ModuleType):
    """Importing `tilegen.jit` puts the module in the function's place, so it must be callable."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return importlib.import_module("tilegen.compiler.jit").jit(*arguments, **keywords)


class _Loader:
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return (_Jit if spec.name == "tilegen.jit" else ModuleType)(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = tilelang_names(module.__name__.removeprefix("tilegen."))


def spec_of(path: str) -> ModuleSpec | None:
    """An empty module that looks its names up here, if TileLang has one at that path."""
    if path in _WHOLE:
        home = f"tilegen.compat.{_WHOLE[path]}"
        return ModuleSpec(f"tilegen.{path}", MovedModules(), loader_state=home)  # type: ignore[arg-type]
    if path in _MODULES or refusals.of_module(path):
        return ModuleSpec(f"tilegen.{path}", _Loader(), is_package=True)  # type: ignore[arg-type]
    return None


def _own(module: str, name: str) -> Any:
    """What a module holds under a name, but for what it has imported for its own use."""
    space = vars(importlib.import_module(f"tilegen.{module}"))
    found = space.get(name)
    is_foreign = not str(getattr(found, "__module__", None)).startswith("tilegen.compat")
    is_imported = is_foreign and getattr(found, "__name__", None) == name
    is_internal = isinstance(found, ModuleType) or name in ("annotations", "DTYPES")
    is_exported = name in space.get("__all__", space.get("PASSED_ON", ()))
    return found if is_exported or not (is_imported or is_internal) else None


def _working(path: str, name: str, homes: tuple[str, ...]) -> Any:
    """What makes a name work, or None."""
    for home in homes:
        if (found := _own(home, name)) is not None:
            return found
    if homes == _LANGUAGE:
        return importlib.import_module("tilegen.compat.language").vector(name)
    if path and _HOST[0] in homes and name in tilegen.__all__:
        return getattr(tilegen, name)
    alias = _ALIASES.get(f"{path}.{name}")
    return alias and operator.attrgetter(alias)(tilegen)


def name_in(path: str, name: str, module: str) -> Any:
    """What TileLang's module at `path` has under that name. `module` is our name for it."""
    below = f"{path}.{name}".strip(".")
    package = max((p for p in _PACKAGES if f"{path}.".startswith(f"{p}.") or not p), key=len)
    homes = _PACKAGES[package][1] if package or not path else ()
    if not re.match(r"_[^_]", name) and (found := _working(path, name, homes)) is not None:
        return found
    is_module = any(below in paths for paths in (_MODULES, _WHOLE, MOVED))
    is_module = is_module or bool(not path and refusals.of_module(below))
    if is_module and below != "language.allocate":  # That is also a function's name.
        return importlib.import_module(f"tilegen.{below}")
    if advice := refusals.of_name(path, name, homes == _LANGUAGE):
        return refusals.Refused.make(f"T.{name}" if homes == _LANGUAGE else below, advice)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def members_of(kind: str) -> Mapping[str, Any]:
    """The further members of one of our classes."""
    extension: type = getattr(importlib.import_module("tilegen.compat.members"), kind)
    return vars(extension)
