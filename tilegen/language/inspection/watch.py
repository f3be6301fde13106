"""A snapshot of everything that a function could read, which can tell if any of it has changed.

`jit` uses it to decide whether a kernel can be reused without tracing again:

    watch = Watch()
    watch.add(function)
    ...
    reusable = watch.is_complete and watch.holds()

From a function it follows the globals, closure and defaults that the code uses, and from those
their attributes, contents, methods and helpers. It runs none of the author's code. Anything whose
state cannot be seen, such as a file, a clock or an iterator, makes the watch incomplete.
"""

from __future__ import annotations

import importlib.util
import operator
import os
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, cast

from tilegen.language.inspection import objects
from tilegen.language.inspection.name_uses import (
    ASSIGNED,
    WHOLE,
    Mentions,
    Path,
    mentions,
    traced_mentions,
)
from tilegen.language.inspection.objects import ATOMS, is_pure
from tilegen.language.inspection.source_text import nested

#: Where something is kept: the address of an object, and a name in it, or None for all of it.
Place = tuple[int, str | None]
ABSENT: Any = object()
#: Methods that only add to a container, so that their caller learns nothing from it.
_ADDERS: dict[type, tuple[str, ...]] = {list: ("append", "extend"), set: ("add", "update")}
#: What a class keeps for type checkers and for the standard library's own use.
_BOOKKEEPING = frozenset(
    {"__annotations__", "__dataclass_params__", "__orig_bases__", "__parameters__", "_abc_impl"}
    | {"__annotate_func__", "__annotations_cache__", "__dataclass_fields__", "__slotnames__"}
)
#: Our functions that ask about the machine. The answer is asked for again at each check.
_QUESTIONS = (
    "tilegen.compat.carver.arch.driver",
    "tilegen.compat.contrib.nvcc",
    "tilegen.runtime.backend",
)
_ASKED = (
    *("default_target", "get_target_compute_version"),
    *("get_max_dynamic_shared_size_bytes", "get_num_sms"),
)


def contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def _environment() -> object:
    # Going through its public methods would decode every entry.
    return vars(os.environ)["_data"].copy()


def _members(kind: type) -> list[Any]:
    space = vars(kind)
    return [*space, *space.values()]


def _words(code: CodeType) -> list[str]:
    """The names in some code, and the strings that it may give to `getattr`."""
    every = (word for item in nested(code) for word in (*item.co_names, *item.co_consts))
    return [word for word in every if type(word) is str]


def _identical(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


def module_of(function: FunctionType) -> str:
    """Where its code was written; `functools.wraps` changes `__module__`."""
    return str(function.__globals__.get("__name__"))


class Watch:
    most_objects = 20_000

    def __init__(self) -> None:
        #: The first thing that was met and cannot be watched.
        self.unknown: object = ABSENT
        #: Everything that was reached, by address. Holding it keeps the address from being reused.
        self.reached: dict[int, object] = {}
        self.functions: list[FunctionType] = []
        #: Variables and attributes: how to read each, and the object that it held.
        self._readers: list[Callable[[], object]] = []
        self._held: list[object] = []
        self._places: list[Place] = []
        #: Containers and arrays: how to read each, what it gave, and how to compare the two.
        self._snapshots: list[tuple[Place, Callable[[], Any], Any, Callable[[Any, Any], bool]]] = []
        self._seen: set[Hashable] = set()
        self._kept: list[object] = []
        self._pending: list[tuple[Any, Path]] = []

    @property
    def is_complete(self) -> bool:
        return self.unknown is ABSENT

    @property
    def culprit(self) -> str:
        """What cannot be watched, for a message."""
        if isinstance(self.unknown, str):
            return self.unknown
        if isinstance(self.unknown, type | FunctionType | BuiltinFunctionType | ModuleType):
            return f"what `{self.unknown.__name__}` gives"
        return f"an object of type {type(self.unknown).__name__}"

    def holds(self) -> bool:
        """Whether all that is watched is as it was."""
        if not all(map(operator.is_, map(operator.call, self._readers), self._held)):
            return False
        return all([same(read(), before) for _, read, before, same in self._snapshots])  # noqa: C419

    def add(self, value: object, paths: Iterable[Path] = WHOLE) -> None:
        """Watch what these paths of attributes lead to from `value`."""
        read = len(self.functions)
        self._kept.append(value)
        self._push(value, paths)
        self._run()
        # Annotations come last, since finding them parses a file.
        while self.is_complete and read < len(self.functions):
            self._annotations(self.functions[read])
            self._run()
            read += 1

    def _run(self) -> None:
        while self._pending and self._goes_on():
            self._visit(*self._pending.pop())

    def _goes_on(self) -> bool:
        return self.is_complete

    def _push(self, value: object, paths: Iterable[Path] = WHOLE) -> None:
        if type(value) not in ATOMS and value is not ABSENT:
            self._pending += [(value, path) for path in sorted(paths) if path != ASSIGNED]

    def _give_up(self, value: object) -> None:
        if self.is_complete:
            self.unknown = value

    # Reading

    def _read(self, owner: object, name: str | None, reader: Callable[[], Any]) -> Any:
        value = reader()
        if (place := (id(owner), name)) not in self._seen:
            self._seen.add(place)
            self._places.append(place)
            self._readers.append(reader)
            self._held.append(value)
        return value

    def _entry(self, space: Mapping[str, Any], name: str, owner: object = None) -> Any:
        return self._read(space if owner is None else owner, name, partial(space.get, name, ABSENT))

    def _attribute(self, owner: object, name: str) -> Any:
        return self._read(owner, name, partial(getattr, owner, name, ABSENT))

    def _inherited(self, kind: type, name: str) -> Any:
        for base in self._attribute(kind, "__mro__"):
            fixed = objects.native_base(base) is base
            found = vars(base).get(name, ABSENT) if fixed else self._entry(vars(base), name, base)
            if found is not ABSENT:
                return found
        return ABSENT

    def _snapshot(self, owner: object, read: Callable[[], Any], same: Any = operator.eq) -> Any:
        before = read()
        self._snapshots.append(((id(owner), None), read, before, same))
        return before

    def _written(self, owner: object, name: str | None, reader: Callable[[], Any]) -> None:
        """The code changes this and never reads it."""

    # Walking

    def _visit(self, value: Any, path: Path) -> None:
        if (key := (id(value), path)) in self._seen:
            return
        self._seen.add(key)
        self.reached[id(value)] = value
        if len(self.reached) > self.most_objects:
            self._pending.clear()
            self._give_up(f"more than {self.most_objects} objects")
        elif value is os.environ or value is os.getenv:
            self._snapshot(os.environ, _environment)
        elif objects.is_array(value):
            is_about = path and path[0] in objects.METADATA
            read = partial(objects.metadata if is_about else objects.elements, value)
            if self._snapshot(value, read) is None:
                self._give_up(value)
        elif objects.immutable(value) or objects.is_constant(value) or objects.is_traced(value):
            pass
        elif not path:
            self._whole(value)
        elif path[0] in _ADDERS.get(type(value), ()):
            self._written(value, None, partial(len, value))
        elif not self._step(value, path[0], path[1:]):
            self._push(value)

    def _step(self, value: Any, name: str, rest: Path) -> bool:
        """Follow one attribute as Python would. False if only the whole object can tell."""
        kind: Any = type(value)
        if kind is ModuleType:
            if value.__name__.partition(".")[0] == "tilegen" or is_pure(value.__name__):
                # They load their members on first use.
                hasattr(value, name)
            self._push(found := self._entry(vars(value), name), [rest])
            return found is not ABSENT
        self._read(value, "__class__", partial(type, value))
        if not isinstance(self._inherited(kind, "__getattribute__"), WrapperDescriptorType):
            return False
        found = self._inherited(kind, name)
        if issubclass(kind, type):
            return found is ABSENT and self._bound(self._inherited(value, name), None, value, rest)
        if objects.native_base(kind).__name__ not in ("object", "SimpleNamespace"):
            return False
        if type(found) is property and type(found.fget) is FunctionType:
            self._method(found.fget, value)
            return True
        if type(found) is MemberDescriptorType:
            self._push(held := self._read(value, name, partial(objects.slot, found, value)), [rest])
            return held is not found
        if hasattr(type(found), "__set__") or hasattr(type(found), "__delete__"):
            return False
        own = self._read(value, "__dict__", partial(objects.attributes, value))
        if own is not None and (held := self._entry(own, name)) is not ABSENT:
            self._push(held, [rest])
            return True
        return self._bound(found, value, kind, rest)

    def _bound(self, found: Any, instance: object, kind: type, rest: Path) -> bool:
        """Follow an attribute that was found in a class."""
        if type(found) is staticmethod:
            self._push(found.__func__, [rest])
        elif type(found) is classmethod and not rest:
            self._method(found.__func__, kind)
        elif type(found) is FunctionType and instance is not None and not rest:
            self._method(found, instance)
        elif type(found) is FunctionType and instance is None:
            self._push(found)
        elif found is ABSENT or hasattr(type(found), "__get__"):
            return False
        else:
            self._push(found, [rest])
        return True

    def _method(self, function: Any, receiver: object) -> None:
        self._push(function)
        if type(function) is FunctionType and module_of(function) == "tilegen.language.functions":
            function = getattr(function, "__wrapped__", function)
        if type(function) is not FunctionType or not function.__code__.co_argcount:
            self._push(receiver)
        elif not is_pure(module_of(function), function.__qualname__):
            self._push(receiver, self._uses(function, function.__code__.co_varnames[0]))
        elif module_of(function) != "logging":
            self._push(receiver)

    def _uses(self, function: FunctionType, name: str) -> Iterable[Path]:
        is_library = module_of(function).partition(".")[0] in sys.stdlib_module_names
        found = None if is_library else traced_mentions(function)
        return found.locals.get(name, ()) if found else WHOLE

    def _whole(self, value: Any) -> None:
        kind: Any = type(value)
        if kind is FunctionType:
            self._function(value)
        elif kind is MethodType:
            self._method(value.__func__, value.__self__)
        elif kind is ModuleType:
            self._module(value)
        elif kind is BuiltinFunctionType and not isinstance(value.__self__, ModuleType | None):
            self._push(value.__self__, [(value.__name__,)])
        elif kind.__module__ == "tilegen.compiler.jit" and hasattr(value, "func"):
            self._push(value.func)
        elif issubclass(kind, type):
            self._class(value)
        else:
            self._instance(value)

    def _instance(self, value: Any) -> None:
        kind: Any = type(value)
        held = objects.parts(value)
        if held is None:
            self._give_up(value)
            return
        if kind in (list, dict, set) and not held:
            # Most are empty, as the attributes of a function, and this is quicker to check.
            self._read(value, None, partial(bool, value))
        elif kind not in (tuple, frozenset):
            self._snapshot(value, partial(objects.parts, value), _identical)
        if objects.native_base(kind) is not kind:
            self._push(self._read(value, "__class__", partial(type, value)))
        self._pending += [(part, ()) for part in held if type(part) not in ATOMS]

    def _class(self, kind: type) -> None:
        if objects.native_base(kind) is kind or self._is_standard(kind.__module__, kind):
            self._give_up(kind)
            return
        self._snapshot(kind, partial(_members, kind), _identical)
        members = [item for name, item in vars(kind).items() if name not in _BOOKKEEPING]
        for part in (*members, *self._attribute(kind, "__bases__"), type(kind)):
            self._push(part)

    def _module(self, module: ModuleType) -> None:
        if module.__name__.startswith("numpy") or self._is_standard(module.__name__, module):
            self._give_up(module)
        elif not is_pure(module.__name__):
            self._snapshot(vars(module), partial(objects.parts, vars(module)), _identical)
            for name, member in list(vars(module).items()):
                if not name.startswith("__") or name == "__getattr__":
                    self._push(member)

    @staticmethod
    def _is_standard(module: str, value: object) -> bool:
        """Whether it is a part of Python's library that may reach outside the process."""
        if module == "builtins":
            return isinstance(value, ModuleType)
        return module.partition(".")[0] in sys.stdlib_module_names and not is_pure(module)

    def _function(self, function: FunctionType) -> None:
        module = module_of(function)
        if module in _QUESTIONS and function.__name__ in _ASKED:
            self._snapshot(function, function)
        elif is_pure(module, function.__qualname__):
            # A wrapper, such as a macro, holds the author's function.
            for cell in function.__closure__ or ():
                self._push(contents(cell))
        elif is_pure(module) or self._is_standard(module, function):
            self._give_up(function)
        else:
            self.functions.append(function)
            code = self._attribute(function, "__code__")
            self._push(self._attribute(function, "__defaults__"))
            self._push(self._attribute(function, "__kwdefaults__"))
            self._push(self._attribute(function, "__dict__"))
            self._attribute(function, "__name__")
            self._mentioned(function, mentions(code))
            if not objects.ESCAPES.isdisjoint(_words(code)):
                self._give_up(function)

    def _annotations(self, function: FunctionType) -> None:
        if found := traced_mentions(function):
            self._mentioned(function, found)
        else:
            self._give_up(function)

    def _mentioned(self, function: FunctionType, found: Mentions) -> None:
        space, builtins = function.__globals__, cast(Any, function).__builtins__
        for name, paths in found.globals.items():
            if paths == {ASSIGNED}:
                self._written(space, name, partial(space.get, name, ABSENT))
            elif (value := self._entry(space, name)) is not ABSENT:
                self._push(value, paths)
            else:
                self._push(self._entry(builtins, name), paths)
        for name, cell in closure(function):
            if (uses := found.locals.get(name, WHOLE)) == {ASSIGNED}:
                self._written(cell, name, partial(contents, cell))
            else:
                self._push(self._read(cell, name, partial(contents, cell)), uses)
        for name, paths in found.modules.items():
            if name.startswith(".") and space.get("__package__"):
                name = importlib.util.resolve_name(name, space["__package__"])
            if (module := self._entry(sys.modules, name)) is ABSENT:
                self._give_up(f"an import of {name}")
            self._push(module, paths)


def closure(function: FunctionType) -> Iterable[tuple[str, CellType]]:
    return zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
