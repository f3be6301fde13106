"""Eager kernels: `@tilegen.jit` functions that declare their tensors in their own body.

In `n = T.const("n"); A: T.Tensor((n,), "float32")`, `n` is used before `A` gives its value. So a
trace starts with `n` as a symbol, and starts again when a declaration reveals its value.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import FunctionType
from typing import Any, Literal, NoReturn

import numpy as np

from tilegen._moved import tilelang_names
from tilegen.errors import ArgumentError
from tilegen.ir import expr as ex
from tilegen.language.constructs.allocation import Tensor, TensorType, split_names
from tilegen.language.constructs.buffers import Buffer, dense_strides
from tilegen.language.functions import PrimFunc, finish, parameter, traced
from tilegen.language.inspection.source_text import definition
from tilegen.language.inspection.syntax import own_nodes
from tilegen.language.rewriting import source
from tilegen.language.tracing.dtypes import name_of
from tilegen.language.tracing.indices import one_or_tuple, static
from tilegen.language.tracing.tracer import here, refuse, tracing
from tilegen.language.tracing.values import DType, Value, convert, scalar, type_of

#: Something that a trace learnt from an argument: its name, the property, and a dimension.
Observation = tuple[str, Literal["value", "dtype", "shape", "size", "stride", "given"], int]
#: Stands for a parameter that `compile` was not given.
MISSING: Any = object()


def is_tensor(value: object) -> bool:
    return bool(getattr(value, "shape", None) is not None and hasattr(value, "dtype")) and (
        not hasattr(value, "item") or hasattr(value, "__dlpack__")
    )


#: NumPy takes microseconds to spell a dtype.
_numpy_name = lru_cache(maxsize=256)(str)


def _spelling(dtype: object) -> str:
    return _numpy_name(dtype) if isinstance(dtype, np.dtype) else str(dtype)


def strides_of(tensor: Any) -> tuple[int, ...]:
    """In elements."""
    if callable(getattr(tensor, "stride", None)):
        return tuple(tensor.stride())
    if getattr(tensor, "strides", None) is not None and hasattr(tensor, "itemsize"):
        return tuple(stride // tensor.itemsize for stride in tensor.strides)
    return dense_strides(tuple(tensor.shape))


def shape_of(tensor: Any) -> tuple[Any, ...]:
    """In elements, of which PyTorch counts a packed pair as one."""
    shape = tuple(tensor.shape)
    return (*shape[:-1], shape[-1] * 2) if _spelling(tensor.dtype).endswith("_x2") else shape


def observe(observation: Observation, arguments: Mapping[str, Any]) -> Any:
    name, kind, dim = observation
    value = arguments.get(name, MISSING)
    if kind == "value":
        return value
    if kind == "given" or not is_tensor(value):
        return value is None, value is MISSING, is_tensor(value)
    if kind == "dtype":
        return _spelling(value.dtype)
    sizes = strides_of(value) if kind == "stride" else shape_of(value)
    return sizes if kind == "shape" else sizes[dim] if dim < len(sizes) else None


class _Learnt(BaseException):
    """Abandons a trace that now knows more constants than it began with."""


class Argument:
    """A tensor that has not been declared yet. What the function asks of it is recorded."""

    def __init__(self, call: Call, name: str) -> None:
        self._call, self._name = call, name

    def _observe(self, kind: Literal["dtype", "shape"]) -> Any:
        if self._call.arguments[self._name] is MISSING:
            raise ArgumentError(f"the {kind} of `{self._name}` is needed\nPass a tensor.", here())
        return self._call.observe((self._name, kind, 0))

    @property
    def shape(self) -> Any:
        return self._observe("shape")

    @property
    def dtype(self) -> DType:
        return DType(self._observe("dtype"))

    def as_scalar(self, *_: object) -> NoReturn:
        name = self._name
        refuse(f"`{name}` is not declared", f"Write `{name}: T.Tensor(shape, dtype)` before this.")

    __getitem__ = __setitem__ = as_scalar

    def __repr__(self) -> str:
        return f"`{self._name}`, which no `{self._name}: T.Tensor(shape, dtype)` has declared"


class Call:
    """The arguments of one call, and what tracing has found out about them."""

    def __init__(self, arguments: Mapping[str, Any], sizes: Mapping[str, Any]) -> None:
        self.arguments = arguments
        self.constants = {name: static(size, f"`{name}`") for name, size in sizes.items()}
        self.observations: dict[Observation, None] = {}
        self.begin()

    def begin(self) -> None:
        self.symbols: dict[ex.Var, str] = {}
        self.declared: dict[str, Buffer | Value] = {}
        self.named: set[str] = set()
        #: The names that were read while they were not declared, and so held the call's values.
        self.used: set[str] = set()

    def observe(self, observation: Observation) -> Any:
        self.observations[observation] = None
        return observe(observation, self.arguments)

    def constant(self, name: str, dtype: str) -> Value | int:
        self.named.add(name)
        if name in self.constants:
            return self.constants[name]
        var = ex.variable(name, dtype)
        self.symbols[var] = name
        return Value(var)

    def check_constants(self) -> None:
        if self.symbols:
            names = ", ".join(self.symbols.values())
            raise ArgumentError(
                f"no value is known for the T.const {names}\n"
                "Each must stand alone as a dimension or stride of a tensor that is passed, "
                "or be given to compile() by name.",
                here(),
            )

    def declare(self, name: str, annotation: Any, value: Any) -> Any:
        """The parameter that `name: annotation` makes of `value`."""
        if name not in self.arguments or value is None or isinstance(value, Buffer):
            return value
        given = self.arguments[name]
        if annotation is Tensor:
            annotation = Tensor(Argument(self, name).shape, Argument(self, name).dtype)
        if isinstance(annotation, TensorType):
            if given is not MISSING:
                self._learn(name, annotation, given)
        elif not isinstance(annotation, DType):
            return value
        self.declared[name] = parameter(name, annotation, here())
        return self.declared[name]

    def _learn(self, name: str, declared: TensorType, given: Any) -> None:
        if not is_tensor(given) or len(given.shape) != len(declared.shape):
            found = f"has shape {tuple(given.shape)}" if is_tensor(given) else f"is {given!r}"
            raise ArgumentError(f"`{name}` {found}\nPass a tensor that is {declared}.", here())
        learnt = False
        for kind, sizes in (("size", declared.shape), ("stride", declared.strides or ())):
            for dim, size in enumerate(sizes):
                symbol = self.symbols.get(size.expr) if isinstance(size, Value) else None
                if symbol and symbol not in self.constants:
                    found = self.observe((name, "size" if kind == "size" else "stride", dim))
                    self.constants[symbol], learnt = found, True
        if learnt:
            raise _Learnt


def const(name: str | float, dtype: object = None) -> Any:
    """Sizes that are read from the call's tensors and compiled in. New values recompile.

    Given a number instead of names, that number with a dtype.
    """
    if not isinstance(name, str):
        return convert(name, dtype or type_of(scalar(name)))
    dtype = dtype or "int32"
    call = tracing("T.const").call
    if call is None:
        refuse("T.const is for functions decorated with @tilegen.jit", "Here, use T.dynamic.")
    sizes = [call.constant(part, name_of(dtype)) for part in split_names(name, "T.const")]
    return one_or_tuple(sizes)


@dataclass(frozen=True)
class Trace:
    function: PrimFunc
    #: The author's parameters that the kernel takes, in its order.
    inputs: tuple[str, ...]
    #: Calls that agree in these give the same function.
    observations: tuple[Observation, ...]


class EagerFunction:
    def __init__(self, function: FunctionType) -> None:
        self.function, self.signature = function, inspect.signature(function)
        self.scope = source.enclosing_names(function)
        self.annotations = {}
        for name in self.signature.parameters:
            try:
                value = source.annotation(function, name, self.scope)
            except NameError:
                # Only a name imported for type checkers can be missing.
                continue
            if value is Tensor or isinstance(value, TensorType | DType):
                self.annotations[name] = value
        #: The parameters that the body annotates, and whether it has a launch of its own.
        self.declared: set[str] = set()
        self.launches = False
        node = definition(function)
        for child in own_nodes(node) if node else ():
            match child:
                case ast.AnnAssign(ast.Name(name), value=None) if name in self.signature.parameters:
                    self.declared.add(name)
                case ast.withitem(ast.Call(called)) if ast.unparse(called).endswith("Kernel"):
                    self.launches = True

    def is_eager(self) -> bool:
        """Whether the function is itself a kernel, rather than one that returns a prim_func."""
        tensors = [value for value in self.annotations.values() if not isinstance(value, str)]
        return bool(tensors or self.declared or self.launches)

    def trace(self, arguments: Mapping[str, Any], sizes: Mapping[str, Any]) -> Trace:
        """`arguments` has every parameter; `sizes` gives constants in place of missing tensors."""
        for name, value in arguments.items():
            if value is MISSING and name not in self.declared | self.annotations.keys():
                raise ArgumentError(
                    f"{self.function.__name__} needs a value for `{name}`\n"
                    "Only the tensors and scalars that a launch takes may be left out.",
                    source.span_of(self.function),
                )
        call = Call(arguments, sizes)
        while True:
            try:
                return self._attempt(call, sizes)
            except _Learnt:
                call.begin()

    def _attempt(self, call: Call, sizes: Mapping[str, Any]) -> Trace:
        name, span = self.function.__name__, source.span_of(self.function)
        with traced(name) as tracer:
            tracer.call = call
            bound = self.signature.bind_partial()
            for key, value in call.arguments.items():
                value = Argument(call, key) if value is MISSING or is_tensor(value) else value
                bound.arguments[key] = call.declare(key, self.annotations.get(key), value)
            result = source.rewritten(self.function)(*bound.args, **bound.kwargs)
            if unknown := sorted(sizes.keys() - call.named):
                raise ArgumentError(f"{name} has no parameter or T.const called {unknown[0]}", span)
            inputs = tuple(key for key in call.arguments if key in call.declared)
            function = finish(tracer, [call.declared[key] for key in inputs], result, span)
        for key, value in call.arguments.items():
            varies = is_tensor(value) or (key in call.declared and key not in call.used)
            call.observe((key, "given" if varies else "value", 0))
        return Trace(function, inputs, tuple(call.observations))


__getattr__ = tilelang_names("language.eager", __name__)
