"""`tilegen.jit`: compiles on first use, for kernel factories and for eager kernels."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from math import prod
from types import CodeType, FunctionType, MethodType
from typing import Any

from tilegen.compiler import api
from tilegen.compiler.configs import options_from
from tilegen.emitters.registry import plug_in_fingerprint
from tilegen.errors import ArgumentError
from tilegen.hardware.targets import Target
from tilegen.ir import nodes as ir
from tilegen.language import source
from tilegen.language.eager import MISSING, EagerFunction, Observation, Trace, is_tensor, observe
from tilegen.language.values import Value
from tilegen.runtime import Kernel

#: Arrays of up to this many elements are compared by their contents, and others by identity.
_LARGEST_TABLE = 4096


class _Identity:
    """Compares an object by identity, and keeps it alive so that its address is not reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _frozen(value: Any) -> Any:
    """A key that differs whenever tracing could tell two values apart, as with 1 and 1.0."""
    if value is None or type(value) is int or isinstance(value, str):
        return value
    if isinstance(value, tuple | list):
        return type(value), tuple(map(_frozen, value))
    if isinstance(value, dict):
        return dict, tuple((_frozen(key), _frozen(item)) for key, item in value.items())
    if isinstance(value, float):
        return float, value.hex()
    if is_tensor(value) and hasattr(value, "tolist"):
        small = prod(value.shape) <= _LARGEST_TABLE
        return str(value.dtype), _frozen(value.tolist()) if small else _Identity(value)
    if isinstance(value, Value):
        return _Identity(value.expr)
    fields = (
        {} if callable(value) and hasattr(value, "__name__") else getattr(value, "__dict__", {})
    )
    plain = [item for item in fields.items() if isinstance(item[1], int | float | str | tuple)]
    return type(value), value if isinstance(value, Hashable) else _Identity(value), _frozen(plain)


def _snapshot(value: Any) -> Any:
    """What shows whether a global has changed, in place or not."""
    if isinstance(value, dict | list | int | float | str):
        return _frozen(value)
    return _Identity(value)


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for item in code.co_consts:
        if isinstance(item, CodeType):
            yield from _global_names(item)


def _surroundings(function: FunctionType) -> list[tuple[Callable[[], Any], Any]]:
    """The globals and closure cells that a function and its helpers use: readers, and values."""
    found, pending, seen = [], [function], {function}
    while pending:
        current = pending.pop()
        names = current.__globals__.keys() & set(_global_names(current.__code__))
        readers: list[Callable[[], Any]] = [
            functools.partial(current.__globals__.get, name) for name in names
        ]
        readers += [functools.partial(_contents, cell) for cell in current.__closure__ or ()]
        for reader in readers:
            found.append((reader, _snapshot(value := reader())))
            helper = getattr(value, "__wrapped__", value) if callable(value) else None
            if not isinstance(helper, FunctionType) or helper in seen:
                continue
            if helper.__globals__ is function.__globals__:
                seen.add(helper)
                pending.append(helper)
    return found


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


class JITFunction:
    """A factory, whose call gives a kernel; or an eager kernel, whose call runs it."""

    def __init__(
        self,
        function: Callable[..., Any],
        out_idx: api.OutIdx,
        target: object,
        pass_configs: Mapping[Any, Any] | None,
        compile_flags: object,
    ) -> None:
        functools.update_wrapper(self, function)
        self.func, self.out_idx, self.target = function, out_idx, target
        self.options = options_from(pass_configs, compile_flags)
        self.pass_configs, self.compile_flags = dict(pass_configs or {}), compile_flags
        self.signature = inspect.signature(function)
        self._plain = source.check_function(inspect.unwrap(function), "@tilegen.jit")
        eager = EagerFunction(self._plain)
        self._eager = eager if eager.is_eager() else None
        self.is_eager = self._eager is not None
        #: For each set of things that a trace has asked of its arguments: kernels by the answers.
        self._kernels: dict[tuple[Observation, ...], dict[Hashable, tuple[Kernel, Any]]] = {}
        self._surroundings: list[tuple[Callable[[], Any], Any]] = []

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any], partial: bool) -> Any:
        """Every parameter's value, and the constants that are given by name."""
        parameters = self.signature.parameters
        open_ended = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        named = {k: v for k, v in kwargs.items() if k in parameters or open_ended or not partial}
        try:
            bound = (self.signature.bind_partial if partial else self.signature.bind)(
                *args, **named
            )
        except TypeError as error:
            raise ArgumentError(
                f"{self._plain.__name__}: {error}\nIts parameters are {', '.join(parameters)}.",
                source.span_of(self._plain),
            ) from None
        bound.apply_defaults()
        arguments = {name: bound.arguments.get(name, MISSING) for name in parameters}
        return arguments, {key: value for key, value in kwargs.items() if key not in named}

    def _trace(self, arguments: dict[str, Any], sizes: Mapping[str, Any]) -> Trace:
        if self._eager:
            return self._eager.trace(arguments, sizes)
        bound = self.signature.bind_partial()
        bound.arguments.update(arguments)
        observations: list[Observation] = [(name, "value", 0) for name in arguments]
        return Trace(self.func(*bound.args, **bound.kwargs), (), tuple(observations))

    def _kernel(self, arguments: dict[str, Any], sizes: Mapping[str, Any]) -> tuple[Kernel, Any]:
        """The kernel for a call, and the names of the parameters that it takes."""
        if not all(_snapshot(reader()) == seen for reader, seen in self._surroundings):
            self._kernels.clear()
        target: Target = api.resolve_target(self.target, *filter(is_tensor, arguments.values()))

        def key(observations: Sequence[Observation]) -> Hashable:
            answers = [observe(observation, arguments) for observation in observations]
            return target.name, plug_in_fingerprint(), _frozen(answers), _frozen(sizes)

        for observations, kernels in self._kernels.items():
            if found := kernels.get(key(observations)):
                return found
        trace = self._trace(arguments, sizes)
        found = api.build(trace.function, self.out_idx, target, self.options), trace.inputs
        self._kernels.setdefault(trace.observations, {})[key(trace.observations)] = found
        self._surroundings = _surroundings(self._plain)
        return found

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments, _ = self._bind(args, kwargs, partial=False)
        kernel, inputs = self._kernel(arguments, {})
        if self._eager is None:
            return kernel
        return kernel(*(arguments[name] for name in inputs))

    def compile(self, /, *args: Any, **kwargs: Any) -> Kernel:
        """The kernel, without running it. `T.const` sizes may be named in place of tensors."""
        return self._kernel(*self._bind(args, kwargs, partial=bool(self._eager)))[0]

    def get_tir(self, /, *args: Any, **kwargs: Any) -> ir.Function:
        """The traced function, for the same arguments as `compile`."""
        return self._trace(*self._bind(args, kwargs, partial=bool(self._eager))).function

    def get_kernel_source(self, /, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()


class _Method:
    """A `JITFunction` of a class, reached through an instance."""

    def __init__(self, function: JITFunction, instance: object) -> None:
        self._function, self._instance = function, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._instance, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._function, name)
        return functools.partial(value, self._instance) if isinstance(value, MethodType) else value


def jit(
    func: Callable[..., Any] | None = None,
    *,
    out_idx: api.OutIdx = None,
    target: object = None,
    pass_configs: Mapping[Any, Any] | None = None,
    compile_flags: Sequence[str] | str | None = None,
    execution_backend: str | None = None,
    target_host: object = None,
    verbose: bool | None = None,
    debug_root_path: str | None = None,
) -> Any:
    """Decorate a function that returns a `@T.prim_func`, or one that is a kernel itself.

    The options are those of `tilegen.compile`. Kernels are kept by the values of the arguments.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        if isinstance(function, ir.Function):
            options = options_from(pass_configs, compile_flags)
            return api.build(function, out_idx, api.resolve_target(target), options)
        if not callable(function):
            source.check_function(function, "@tilegen.jit")
        return JITFunction(function, out_idx, target, pass_configs, compile_flags)

    return decorate if func is None else decorate(func)
