"""Takes a function apart into the arrays that it captures and a description of all the rest.

Each call of attention does so anew, which is why no captured number is ever stale. The description
is made of tuples, and two that are equal trace alike. `rebuild` makes a function of it again, with
stand-ins for the arrays.

`torch.compile` traces `Reader`, and so guards on just what it reads.
"""

from __future__ import annotations

import builtins
import enum
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilegen.language.tracing.values import Value, convert
from tilegen.ops.arrays import Tensor

Description: TypeAlias = tuple[Any, ...]

#: What these packages hold is taken not to change, and to capture no array.
_LIBRARIES = (
    *("tilegen", "numpy", "ml_dtypes", "torch"),
    *("builtins", "collections", "functools", "itertools", "math", "operator", "typing"),
)
_CONSTANTS = str, bytes, range, frozenset, enum.Enum, enum.EnumType, np.dtype, np.ufunc


class Inside(NamedTuple):
    """What a function is made of, and of its globals those that its code names."""

    code: types.CodeType
    globals: dict[str, Any]
    closure: dict[str, Any]
    defaults: tuple[Any, ...] | None
    keyword_defaults: dict[str, Any] | None


def names_in(code: types.CodeType) -> tuple[str, ...]:
    """The globals that code may use, also in its inner functions."""
    names = [*code.co_names]
    for item in code.co_consts:
        if isinstance(item, types.CodeType):
            names += names_in(item)
    return tuple(dict.fromkeys(names))


def inside(function: Any) -> Inside:
    code, closure = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():
            closure[name] = cell.cell_contents
    used = {
        name: function.__globals__[name] for name in names_in(code) if name in function.__globals__
    }
    return Inside(code, used, closure, function.__defaults__, function.__kwdefaults__)


def _is_library(module: str | None) -> bool:
    return (module or "").split(".")[0] in _LIBRARIES


class Wanted(BaseException):
    """A rebuilt function uses an attribute of this name, which the description left out."""


class Reader:
    """Of an object or a module, it follows only the attributes that have these names."""

    def __init__(self, attributes: tuple[str, ...]) -> None:
        self.arrays: list[Any] = []
        self._attributes = attributes
        #: What is being described, for the functions and objects that refer to themselves.
        self._open: list[Any] = []

    def inside(self, function: Any) -> Inside:
        return inside(function)

    def number(self, value: Any) -> Any:
        return value

    def array(self, value: Any) -> tuple[Any, str, int]:
        """What to pass to the kernel, its dtype and its rank."""
        tensor = Tensor.of("a captured array", value)
        return value, tensor.dtype, len(tensor.shape)

    def describe(self, value: Any) -> Description:
        if isinstance(value, (bool, int, float)) and not isinstance(value, enum.Enum):
            # As text, since Python takes 1 for 1.0, and 0.0 for -0.0.
            kind = bool if isinstance(value, bool) else int if isinstance(value, int) else float
            return "number", kind.__name__, repr(kind(self.number(value)))
        if value is None or isinstance(value, _CONSTANTS):
            return "constant", value
        if isinstance(value, (types.ModuleType, type, types.BuiltinFunctionType)):
            is_module = isinstance(value, types.ModuleType)
            if _is_library(value.__name__ if is_module else value.__module__):
                return "constant", value
        elif isinstance(value, Value):
            return "typed", str(value.dtype), self.describe(value.value)
        elif isinstance(value, np.generic):
            return self.describe(value.item())
        elif isinstance(value, np.ndarray) or hasattr(value, "__dlpack__"):
            passed, dtype, rank = self.array(value)
            self.arrays.append(passed)
            return "array", len(self.arrays) - 1, dtype, rank
        for depth, other in enumerate(self._open):
            if value is other and not isinstance(value, types.MethodType):
                return "again", depth
        # To Dynamo, a method `is` its function.
        self._open.append(None if isinstance(value, types.MethodType) else value)
        description = self._describe_compound(value)
        self._open.pop()
        return description

    def _describe_compound(self, value: Any) -> Description:
        if isinstance(value, types.FunctionType):
            return self._describe_function(value)
        if isinstance(value, types.MethodType):
            return "partial", self._each([value.__func__, value.__self__]), ()
        if isinstance(value, functools.partial):
            return "partial", self._each([value.func, *value.args]), self._items(value.keywords)
        if isinstance(value, Mapping):
            return "dict", self._each(list(value.keys())), self._each(list(value.values()))
        if isinstance(value, (tuple, list, set)):
            kind = tuple if isinstance(value, tuple) else list if isinstance(value, list) else set
            return "items", getattr(type(value), "_make", kind), self._each(list(value))
        found = {name: getattr(value, name) for name in self._attributes if hasattr(value, name)}
        if "__call__" in found and hasattr(value, "state_dict"):
            found["__call__"] = value.forward  # Without a PyTorch module's hooks.
        return "object", self._items(found), self._attributes

    def _describe_function(self, function: Any) -> Description:
        if _is_library(function.__module__):
            return "constant", function
        parts = self.inside(function)
        if parts.code.co_qualname == "macro.<locals>.inlined":
            return self.describe(function.__wrapped__)
        scopes = parts.globals, parts.closure, parts.keyword_defaults or {}
        return "function", parts.code, self._each(parts.defaults or ()), *map(self._items, scopes)

    def _each(self, values: Any) -> tuple[Description, ...]:
        return tuple([self.describe(value) for value in values])

    def _items(self, values: Mapping[str, Any]) -> tuple[tuple[str, Description], ...]:
        return tuple([(name, self.describe(value)) for name, value in values.items()])


class _Object:
    """Stands for an object, a class or a module."""

    def __init__(self, asked: tuple[str, ...]) -> None:
        self.__asked = asked

    def __getattr__(self, name: str) -> Any:
        if name in vars(self):
            return vars(self)[name]
        if name not in self.__asked:
            raise Wanted(name)
        raise AttributeError(f"a captured object has no attribute {name!r}")

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self.__getattr__("__call__")(*arguments, **keywords)

    def __getitem__(self, key: Any) -> Any:
        return self.__getattr__("__getitem__")(key)


def rebuild(
    description: Description, stand_in: Callable[..., Any], shadowed: Mapping[str, Any]
) -> Any:
    """`stand_in(number, dtype, rank)` takes an array's place, and `shadowed` that of builtins."""
    scope = {"__builtins__": vars(builtins) | dict(shadowed)}

    def build(description: Any, outer: tuple[Any, ...]) -> Any:
        kind, *fields = description
        if kind == "constant":
            return fields[0]
        if kind == "number":
            return (
                fields[1] == "True" if fields[0] == "bool" else vars(builtins)[fields[0]](fields[1])
            )
        if kind == "typed":
            return convert(build(fields[1], outer), fields[0])
        if kind == "array":
            return stand_in(*fields)
        if kind == "again":
            return outer[fields[0]]
        if kind == "function":
            return function(outer, *fields)
        if kind == "object":
            made = _Object(fields[1])
            vars(made).update(named(fields[0], (*outer, made)))
            return made
        inner = (*outer, None)
        if kind == "partial":
            called, *bound = each(fields[0], inner)
            return functools.partial(called, *bound, **named(fields[1], inner))
        if kind == "dict":
            return dict(zip(each(fields[0], inner), each(fields[1], inner), strict=True))
        return fields[0](each(fields[1], inner))

    def each(items: Any, outer: tuple[Any, ...]) -> list[Any]:
        return [build(item, outer) for item in items]

    def named(items: Any, outer: tuple[Any, ...]) -> dict[str, Any]:
        return {name: build(item, outer) for name, item in items}

    def function(outer: tuple[Any, ...], code: Any, defaults: Any, *scopes: Any) -> Any:
        cells = {name: types.CellType() for name in code.co_freevars}
        made = types.FunctionType(code, dict(scope), closure=tuple(cells.values()))
        used, closure, made.__kwdefaults__ = (named(items, (*outer, made)) for items in scopes)
        made.__defaults__ = tuple(each(defaults, (*outer, made)))
        made.__globals__.update(used)
        for name, value in closure.items():
            cells[name].cell_contents = value
        return made

    return build(description, ())
