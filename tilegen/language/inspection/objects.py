"""Classifies Python objects for `Watch`: immutable, made of parts that can be read, or opaque.

Anything unrecognised is opaque, which makes `jit` trace again. So a gap here costs time, and never
gives a stale kernel.
"""

from __future__ import annotations

import functools
import gc
import operator
import re
import struct
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable
from itertools import chain
from math import prod
from typing import Any

import numpy as np

ATOMS = frozenset({int, float, bool, str, bytes, type(None), complex, range, type(...)})
_CONTAINERS = frozenset({tuple, list, dict})
#: Modules whose functions depend on their arguments alone, or only write to the terminal.
_PURE = re.compile(
    r"(_?(abc|bisect|collections|functools|heapq|json|operator|struct|warnings)|builtins|c?math"
    r"|contextlib|copy|dataclasses|enum|fractions|itertools|numbers|re|reprlib|string|textwrap"
    r"|types|typing|ml_dtypes|tvm|tvm_ffi|numpy(?!\.(random|ctypeslib|lib\._?(npyio|format|data)))"
    r"|tilegen\.(compat\.(math|language|refusals|tvm)"
    r"|compiler\.configs|emitters|errors|hardware|integers|ir|language"
    r"|layout|mx|schedule))(\..*)?"
)
#: Their members that read files, addresses, the clock or other people's variables.
_IMPURE = {
    "builtins": {
        *("__import__", "breakpoint", "compile", "dir", "eval", "exec", "globals", "id", "input"),
        *("locals", "vars"),
    },
    "numpy": {
        *("datetime64", "fromfile", "fromregex", "genfromtxt", "get_printoptions", "getbufsize"),
        *("geterr", "load", "loadtxt", "memmap"),
    },
}
_ALSO_PURE = {
    "argparse": {"Namespace", "_AttributeHolder"},
    "logging": {f"Logger.{level}" for level in ("debug", "info", "warning", "error")},
    "torch": {"Size", "Tensor", "device", "dtype", "finfo", "iinfo"},
}
#: Types written in C whose whole state is the objects that they refer to.
_TRANSPARENT = (
    *(classmethod, property, slice, staticmethod, functools.partial),
    *(operator.attrgetter, operator.itemgetter),
    *(types.GenericAlias, types.MappingProxyType, types.MethodType, types.UnionType),
)
_DESCRIPTORS = (
    *(types.ClassMethodDescriptorType, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType),
)
#: Attributes of an array that say nothing of its elements.
METADATA = frozenset(
    {"device", "dim", "dtype", "element_size", "is_contiguous", "itemsize", "ndim", "numel"}
    | {"shape", "size", "stride", "strides"}
)
#: Attributes that lead to an address, or to any object at all.
ESCAPES = frozenset(
    {"__array_interface__", "__cuda_array_interface__", "__globals__", "__subclasses__"}
    | {"ctypes", "data_ptr"}
)
#: The modules whose objects are parts of a trace, or finished ones.
_TRACED = frozenset(
    f"tilegen.language.{name}"
    for name in (
        *("constructs.buffers", "functions", "tiles.reducers", "tracing.tracer"),
        *("rewriting.control_flow", "rewriting.mutation", "rewriting.names"),
    )
)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
#: Comparing more than this would take longer than tracing again.
_MOST_ARRAY_BYTES, _MOST_TENSOR_ELEMENTS = 1 << 20, 4096


def is_pure(module: object, name: str = "") -> bool:
    """Whether a library's member is taken on trust, without a look at its code."""
    if not isinstance(module, str):
        return False
    if name in _ALSO_PURE.get(module, ()):
        return True
    return bool(_PURE.fullmatch(module)) and name not in _IMPURE.get(module.partition(".")[0], ())


@functools.lru_cache(maxsize=1024)
def native_base(kind: type) -> type:
    """The class written in C that `kind` derives from, which may be `object`."""
    return next(
        base
        for base in kind.__mro__
        if base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE
        or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> tuple[Any, ...]:
    spaces = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    members = chain.from_iterable(space.values() for space in spaces)
    return tuple(item for item in members if isinstance(item, types.MemberDescriptorType))


def slot(descriptor: Any, value: object) -> object:
    """What a slot holds, or its descriptor if it is empty."""
    try:
        return descriptor.__get__(value)
    except AttributeError:
        return descriptor


def attributes(value: object) -> dict[str, Any] | None:
    """An instance's `__dict__`, without running any code of its class."""
    has_them = type(value).__dictoffset__
    return object.__getattribute__(value, "__dict__") if has_them else None


def immutable(value: Any) -> Hashable | None:
    """A key for a number, a dtype or the like, which tells even 0.0 from -0.0; else None."""
    kind: Any = type(value)
    if kind is float:
        return float, struct.pack("d", value)
    if kind in _CONTAINERS:
        return None
    if kind in (complex, range):
        return kind, repr(value)
    if kind in ATOMS or kind is re.Pattern:
        return kind, value
    if issubclass(kind, np.generic) and not issubclass(kind, np.void):
        return kind, value.dtype, value.tobytes()
    is_torch = kind.__module__ == "torch" and kind.__name__ in ("device", "dtype", "finfo", "iinfo")
    return (kind, repr(value)) if is_torch or issubclass(kind, np.dtype) else None


def is_constant(value: Any) -> bool:
    """Whether it is a library's object that always behaves the same and holds no user state."""
    kind: Any = type(value)
    if issubclass(kind, type):
        # A class that a library makes for an author, such as a named tuple, is not in its module.
        return is_pure(value.__module__, value.__name__) and (
            native_base(value) is value or _is_member(value, value.__module__)
        )
    if kind in _DESCRIPTORS:
        return native_base(value.__objclass__) is not value.__objclass__ or is_constant(
            value.__objclass__
        )
    if kind.__module__.startswith(("tvm.", "tvm_ffi.", "tilegen.ir.")) or value is NotImplemented:
        return True
    if kind is types.BuiltinFunctionType or kind.__module__.startswith("numpy"):
        module = "numpy" if kind is np.ufunc else getattr(value, "__module__", None)
        return is_pure(module, getattr(value, "__name__", "")) and _is_member(value, module)
    return type(value).__name__ == "_tuplegetter"


def is_traced(value: object) -> bool:
    """Whether it is a tile or the like, which the language looks after."""
    return type(value).__module__ in _TRACED


def _is_member(value: Any, module: Any) -> bool:
    return getattr(sys.modules.get(module), getattr(value, "__name__", ""), None) is value


def parts(value: Any) -> list[Any] | None:
    """Every object that an instance holds, in order. None if it has state that cannot be seen."""
    kind: Any = type(value)
    if kind is list:
        return value.copy()  # type: ignore[no-any-return]
    if kind is dict:
        return [*value, *value.values()]
    if kind.__module__ == "tilegen.language.tracing.values" and kind.__name__ == "Value":
        return [value.expr]
    base: Any = native_base(kind)
    if base in (list, tuple, set, frozenset, deque):
        held = list(base.__iter__(value))
    elif base in (dict, OrderedDict, defaultdict):
        held = list(chain.from_iterable(base.items(value)))
        held += [value.default_factory] if base is defaultdict else []
    elif base in _TRANSPARENT:
        # One that can have attributes makes its dict when first asked, and then refers to that too.
        attributes(value)
        return gc.get_referents(value)
    elif base in (object, types.SimpleNamespace, int, float, str, bytes):
        held = []
    else:
        return None
    if (own := attributes(value)) is not None:
        held.append(own)
    return held + [slot(descriptor, value) for descriptor in _slots(kind)]


def is_array(value: object) -> bool:
    kind: Any = type(value)
    return kind is np.ndarray or (kind.__module__, kind.__name__) in (
        ("torch", "Tensor"),
        ("torch.nn.parameter", "Parameter"),
    )


def metadata(array: Any) -> Hashable:
    strides = array.strides if type(array) is np.ndarray else array.stride()
    kind: Any = type(array)
    return kind, array.shape, array.dtype, strides, array.device


def elements(array: Any) -> Hashable | None:
    """All that an array holds, unless it is too large to compare at each call."""
    if type(array) is np.ndarray:
        fits = array.nbytes <= _MOST_ARRAY_BYTES and not array.dtype.hasobject
        return (metadata(array), array.tobytes()) if fits else None
    fits = prod(array.shape) <= _MOST_TENSOR_ELEMENTS and not array.is_meta
    return (metadata(array), repr(array.tolist())) if fits else None
