"""When a result that Python code made earlier may be used again: only if nothing has changed.

Arguments that Python compares by value, such as numbers, lists and dataclasses, are spelt out in a
`Key`. All that stands in a key by its identity, and all that the code could read besides, is under
a `Watch`. If any of it cannot be watched, nothing is kept.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterable
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Generic, NamedTuple, TypeVar

from tilegen.language.inspection import objects
from tilegen.language.inspection.name_uses import ASSIGNED, WHOLE, Path, mentions, traced_mentions
from tilegen.language.inspection.source_text import nested
from tilegen.language.inspection.watch import Watch, closure, contents, module_of

V = TypeVar("V")
_MOST_ENTRIES = 4096
#: A larger or deeper argument is known by its identity.
_MOST_CONTAINERS, _MOST_LEVELS = 1000, 32


class Key:
    """Spells out values, so that two spellings are equal only if no code could tell them apart."""

    def __init__(self) -> None:
        #: What the spellings name by address, with the attributes of it that are used.
        self._named: list[tuple[object, Iterable[Path]]] = []
        self._functions: list[FunctionType] = []
        #: The objects that were spelt out, by address, with the order in which they were met.
        self._spelt: dict[int, tuple[int, object]] = {}
        self._level = 0

    def spell(self, value: Any, paths: Iterable[Path] = WHOLE) -> Hashable:
        kind = type(value)
        if kind is int or kind is str or value is None:
            return value  # type: ignore[no-any-return]
        if found := objects.immutable(value):
            return found
        if id(value) in self._spelt:
            return "again", self._spelt[id(value)][0]
        if self._level < _MOST_LEVELS and len(self._spelt) < _MOST_CONTAINERS:
            self._level += 1
            found = self._inside(value, paths)
            self._level -= 1
        return found or self._name(value, paths)

    def _name(self, value: object, paths: Iterable[Path] = WHOLE) -> Hashable:
        self._named.append((value, paths))
        return "at", id(value)

    def _meet(self, value: object) -> None:
        self._spelt[id(value)] = len(self._spelt), value

    def _inside(self, value: Any, paths: Iterable[Path]) -> Hashable | None:
        kind: Any = type(value)
        if kind is tuple:
            return kind, *map(self.spell, value)
        if kind is dict or kind is list:
            self._meet(value)
            return kind, *map(self.spell, objects.parts(value) or ())
        if kind is FunctionType:
            return self._function(value)
        if kind is MethodType:
            self._name(value)
            return kind, id(value.__func__), id(value.__self__)
        if objects.is_array(value):
            self._meet(value)
            is_about = all(path and path[0] in objects.METADATA for path in paths)
            return objects.metadata(value) if is_about else objects.elements(value)
        base: Any = objects.native_base(kind)
        by_identity = base is object and kind.__eq__ is object.__eq__
        if by_identity and not objects.is_pure(kind.__module__, kind.__name__):
            return None
        is_fixed = base is object and (objects.is_traced(value) or objects.is_constant(value))
        if is_fixed or (held := objects.parts(value)) is None:
            return None
        self._meet(value)
        own = objects.immutable(base.__getnewargs__(value)[0]) if base in objects.ATOMS else None
        return kind if kind is base else self._name(kind), own, *map(self.spell, held)

    def _function(self, function: FunctionType) -> Hashable | None:
        """A lambda or a nested function, which is made anew each time that its line runs."""
        code = function.__code__
        if "<" not in code.co_qualname:
            return None
        uses = None if objects.is_pure(module_of(function)) else traced_mentions(function)
        self._meet(function)
        self._functions.append(function)
        cells = [
            self.spell(contents(cell), uses.locals.get(name, WHOLE) if uses else WHOLE)
            for name, cell in closure(function)
        ]
        fields = function.__defaults__, function.__kwdefaults__, vars(function), function.__name__
        return FunctionType, id(code), id(function.__globals__), *map(self.spell, fields), *cells

    def watch(self, *others: object) -> Watch:
        """A watch on `others`, and on what the spellings leave out."""
        watch = Watch()
        for value, paths in (*((other, WHOLE) for other in others), *self._named):
            watch.add(value, paths)
        for function in self._functions:
            empty = tuple(CellType() for _ in function.__closure__ or ())
            watch.add(FunctionType(function.__code__, function.__globals__, closure=empty))
        return watch

    def shared_with(self, watch: Watch) -> list[tuple[int, int]]:
        """The objects that are both spelt out and watched: `argument is DEFAULT` tells those."""
        return [(order, at) for at, (order, _) in self._spelt.items() if at in watch.reached]


class _Entry(NamedTuple):
    result: Any
    watch: Watch
    shared: list[tuple[int, int]]


class Memo(Generic[V]):
    """Results by the spelling of their arguments."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}

    def find(self, key: Key, spelling: Hashable) -> V | None:
        entry = self._entries.get(spelling)
        if entry and entry.watch.holds() and key.shared_with(entry.watch) == entry.shared:
            return entry.result  # type: ignore[no-any-return]
        return None

    def keep(self, key: Key, spelling: Hashable, watch: Watch, result: V) -> None:
        """`key` and `watch` were made before the code ran, since it may change what it reads."""
        if watch.is_complete:
            if len(self._entries) >= _MOST_ENTRIES:
                self._entries = dict(list(self._entries.items())[_MOST_ENTRIES // 4 :])
            self._entries[spelling] = _Entry(result, watch, key.shared_with(watch))


class _Code(Watch):
    """Goes past what it cannot watch, and stays out of PyTorch."""

    most_objects = 2000

    def __init__(self) -> None:
        super().__init__()
        self.settings: list[tuple[str, object]] = []

    def _goes_on(self) -> bool:
        return True

    def _read(self, owner: object, name: str | None, reader: Callable[[], Any]) -> Any:
        value = super()._read(owner, name, reader)
        if name is not None:
            self.settings.append((name, value))
        return value

    def _visit(self, value: Any, path: Path) -> None:
        home = value.__name__ if isinstance(value, ModuleType) else type(value).__module__
        if home.partition(".")[0] != "torch" and not objects.is_array(value):
            super()._visit(value, path)

    def _class(self, kind: type) -> None:
        if not kind.__module__.startswith("torch"):
            self.settings += vars(kind).items()
            super()._class(kind)


def _portable(value: object) -> object:
    if type(value) is tuple:
        return tuple(map(_portable, value))
    if type(value) is frozenset:
        return sorted(map(repr, map(_portable, value)))
    return objects.immutable(value)


def _compiled(code: CodeType) -> object:
    return [(item.co_code, item.co_names, _portable(item.co_consts)) for item in nested(code)]


def code_digest(value: object) -> str:
    """For keys on disk: follows the code that `value` could run, and the constants that it names.

    Containers and arrays are left out, since they hold data that differs in each process.
    """
    (found := _Code()).add(value)
    parts = {repr(_compiled(function.__code__)) for function in found.functions}
    counters = set()
    for function in found.functions:
        used = mentions(function.__code__)
        counters |= {name for name, paths in used.globals.items() if ASSIGNED in paths}
        counters |= {n for n in function.__code__.co_freevars if ASSIGNED in used.locals.get(n, ())}
    parts |= {
        repr((name, _portable(item)))
        for name, item in found.settings
        if name not in counters and name not in ("__module__", "__firstlineno__")
        if item is not None and _portable(item)
    }
    return hashlib.sha256(ascii(sorted(parts)).encode()).hexdigest()
