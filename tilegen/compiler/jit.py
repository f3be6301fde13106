"""`tilegen.jit`: compiles on first use, for kernel factories and for eager kernels."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import MethodType
from typing import Any, NamedTuple

from tilegen._moved import tilelang_members
from tilegen.codegen.headers import Headers
from tilegen.compiler import api, pipeline
from tilegen.compiler.configs import options_from
from tilegen.compiler.pipeline import dump_folder
from tilegen.compiler.reuse import Key, Memo
from tilegen.emitters.mma.registry import plug_in_fingerprint, plug_ins
from tilegen.errors import ArgumentError
from tilegen.hardware.targets import Target
from tilegen.ir import nodes as ir
from tilegen.language.eager import MISSING, EagerFunction, Observation, Trace, is_tensor, observe
from tilegen.language.inspection.name_uses import WHOLE, Path, traced_mentions
from tilegen.language.inspection.watch import Watch
from tilegen.language.rewriting import source
from tilegen.runtime import Kernel

#: After this many traces that only led to a kernel which it had, a function says why.
_MANY_IDLE_TRACES = 100


class _Found(NamedTuple):
    kernel: Kernel
    #: The names of the parameters that the kernel takes.
    inputs: tuple[str, ...]
    headers: Headers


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
        self._plain = source.check_function(inspect.unwrap(function), "@tilegen.jit")
        self._read_definition()
        #: Every kernel so far, by its traced program.
        self._kernels: dict[str, Kernel] = {}
        self._idle_traces = 0

    def _read_definition(self) -> None:
        plain = self._plain
        self._definition = plain.__code__, plain.__defaults__, dict(plain.__kwdefaults__ or {})
        self.signature = inspect.signature(self.func)
        parameters = self.signature.parameters.values()
        self._defaults = {
            p.name: MISSING if p.default is p.empty else p.default for p in parameters
        }
        self._required = {p.name for p in parameters if p.default is p.empty}
        self._positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self._is_simple = all(
            p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters
        )
        eager = EagerFunction(plain)
        self._eager = eager if eager.is_eager() else None
        self.is_eager = self._eager is not None
        #: The attributes that are used of each argument. A decorator may use any.
        self._uses: Mapping[str, Iterable[Path]] = {}
        if plain is self.func and (found := traced_mentions(plain)):
            self._uses = {name: found.locals.get(name, ()) for name in self.signature.parameters}
        #: For each set of things that a trace has asked of its arguments: kernels by the answers.
        self._memos: dict[tuple[Observation, ...], Memo[_Found]] = {}

    def _is_redefined(self) -> bool:
        """A notebook's `%autoreload` changes functions in place."""
        (code, defaults, keywords), plain = self._definition, self._plain
        if code is not plain.__code__ or defaults is not plain.__defaults__:
            return True
        now = plain.__kwdefaults__
        return bool(now and any(now[name] is not keywords.get(name, MISSING) for name in now))

    __getattr__ = tilelang_members("JITFunction")

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any], partial: bool) -> Any:
        """Every parameter's value, and the constants that are given by name."""
        if self._is_redefined():
            self._read_definition()
        if self._is_simple:
            # `Signature.bind` would take half of a warm call's time.
            given = dict(zip(self._positional, args, strict=False), **kwargs)
            arguments = self._defaults | given
            fits = len(given) == len(args) + len(kwargs) and len(arguments) == len(self._defaults)
            if fits and given.keys() >= self._required:
                return arguments, {}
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

    def _spell(
        self, observations: Iterable[Observation], arguments: dict[str, Any]
    ) -> tuple[Key, Hashable]:
        key = Key()
        spelling = [
            key.spell(arguments[asked[0]], self._uses.get(asked[0], WHOLE))
            if asked[1] == "value"
            else observe(asked, arguments)
            for asked in observations
        ]
        return key, tuple(spelling)

    def _kernel(self, arguments: dict[str, Any], sizes: Mapping[str, Any]) -> _Found:
        target: Target = api.resolve_target(self.target, *filter(is_tensor, arguments.values()))
        setting = target.name, plug_in_fingerprint(), repr(self.out_idx), repr(sizes), dump_folder()
        for observations, memo in tuple(self._memos.items()):
            key, spelling = self._spell(observations, arguments)
            found = memo.find(key, (setting, spelling))
            if found and found.headers.are_current():
                return found
        # Which arguments the trace looks at is not known yet, and it may change them.
        every: list[Observation] = [
            (name, "value", 0)
            for name, value in arguments.items()
            if not (self._eager and is_tensor(value))
        ]
        key, before = self._spell(every, arguments)
        watch = key.watch(self._plain if self._eager else self.func, *plug_ins())
        trace = self._trace(arguments, sizes)
        found = self._build(trace, target, watch)
        if self._spell(every, arguments)[1] == before:
            key, spelling = self._spell(trace.observations, arguments)
            memo = self._memos.setdefault(trace.observations, Memo())
            memo.keep(key, (setting, spelling), watch, found)
        return found

    def _build(self, trace: Trace, target: Target, watch: Watch) -> _Found:
        function = api.checked(trace.function)
        request = function, target, self.options, api.resolve_outputs(function, self.out_idx)
        text, headers = pipeline.identify(*request)
        kernel = self._kernels.get(text) if headers.are_known and not dump_folder() else None
        if kernel is None:
            kernel = pipeline.build(*request)
            if headers.are_current():
                kernel = self._kernels.setdefault(text, kernel)
        else:
            self._idle_traces += 1
            if self._idle_traces == _MANY_IDLE_TRACES:
                self._explain_tracing(watch)
        return _Found(kernel, trace.inputs, headers)

    def _explain_tracing(self, watch: Watch) -> None:
        cause = "something that it reads keeps changing"
        if not watch.is_complete:
            cause = f"it cannot tell whether {watch.culprit} has changed"
        logging.getLogger("tilegen").warning(
            "tilegen: %s: %s has been traced %d times to find a kernel that it had, since %s. "
            "Pass what it needs as numbers or strings, or keep the kernel from .compile().",
            source.span_of(self._plain),
            self._plain.__name__,
            _MANY_IDLE_TRACES,
            cause,
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments, _ = self._bind(args, kwargs, partial=False)
        kernel, inputs, _ = self._kernel(arguments, {})
        if self._eager is None:
            return kernel
        return kernel(*(arguments[name] for name in inputs))

    def compile(self, /, *args: Any, **kwargs: Any) -> Kernel:
        """The kernel, without running it. `T.const` sizes may be named in place of tensors."""
        return self._kernel(*self._bind(args, kwargs, partial=bool(self._eager))).kernel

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

    The options are those of `tilegen.compile`. A call is traced again unless its arguments, and all
    that the function could read, are known to be as they were.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        if isinstance(function, ir.Function):
            options = options_from(pass_configs, compile_flags)
            return api.build(function, out_idx, api.resolve_target(target), options)
        if not callable(function):
            source.check_function(function, "@tilegen.jit")
        return JITFunction(function, out_idx, target, pass_configs, compile_flags)

    return decorate if func is None else decorate(func)
