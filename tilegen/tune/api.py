"""`autotune`, `AutoTuner` and `set_autotune_inputs`."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tilegen._moved import tilelang_members
from tilegen.compiler.api import OutIdx, resolve_target
from tilegen.compiler.jit import JITFunction
from tilegen.errors import ArgumentError
from tilegen.hardware.targets import Target
from tilegen.language.eager import is_tensor
from tilegen.language.inspection.watch import Watch
from tilegen.runtime import Kernel
from tilegen.runtime.backend import gpu_for
from tilegen.runtime.call.arrays import view_of
from tilegen.tune import machines, space
from tilegen.tune.problem import Problem, bucket, call_with, read_sizes, summary
from tilegen.tune.report import Tuning
from tilegen.tune.settings import Settings
from tilegen.tune.solving import solve
from tilegen.tune.traces import Axis
from tilegen.tune.workload import is_array

_INPUTS: ContextVar[list[Any] | None] = ContextVar("autotune_inputs", default=None)
#: Two searches at once would disturb each other's times.
_SEARCHING = threading.RLock()


@contextlib.contextmanager
def set_autotune_inputs(*args: Any) -> Iterator[None]:
    """Within the block, searches run on copies of these arguments, or of one list of them."""
    one_list = len(args) == 1 and isinstance(args[0], list | tuple)
    token = _INPUTS.set(list(args[0] if one_list else args))
    try:
        yield
    finally:
        _INPUTS.reset(token)


def get_autotune_inputs() -> list[Any] | None:
    return _INPUTS.get()


class TunedKernel(Kernel):
    """A kernel that knows how it was chosen. `tuning` is None if the caller chose."""

    config: dict[str, Any]
    latency: float | None = None
    ref_latency: float | None = None
    tuning: Tuning | None = None
    #: What the search needs, and will take from the first call.
    awaits: Sequence[str] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self.program, self.sources)


class _Deferred(TunedKernel):
    """The model's choice. Its first call gives real arguments, and starts the search on them."""

    choose: Callable[[Sequence[Any]], TunedKernel]

    def __call__(self, *args: Any) -> Any:
        chosen = self.choose(args)
        # From now on it is that kernel in all but its calls, so that `save` keeps the winner.
        vars(self).update(vars(chosen), awaits=())
        return chosen(*args)


class _Choice(NamedTuple):
    kernel: TunedKernel
    #: The jit function with the winner's options, and what it gave.
    function: JITFunction
    compiled: Kernel
    #: The parameters that the kernel takes, and those of their axes that are dynamic.
    names: Sequence[str]
    axes: Sequence[Axis]
    #: Notices if the search space is changed afterwards.
    space: Watch


@dataclass(frozen=True)
class _Call:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    #: What the caller gave, by name.
    arguments: dict[str, Any]
    inputs: Sequence[Any] | None


class TunedFunction:
    """A jit function whose tuned parameters are filled in by a search."""

    def __init__(self, function: JITFunction, configs: Any, settings: Settings) -> None:
        functools.update_wrapper(self, function.func)
        self.function, self.settings = function, settings
        self.configs = list(configs) if isinstance(configs, Iterator) else configs
        self._parameters = parameters = function.signature.parameters
        self._defaults = {n: p.default for n, p in parameters.items() if p.default is not p.empty}
        space.check_names(settings.do_not_specialize or (), self._parameters, "do_not_specialize")
        self._variants: dict[str, JITFunction] = {}
        #: The latest choice for calls with the same arguments, whatever their tensors' sizes.
        self._latest: dict[str, _Choice] = {}
        self._choices: dict[str, _Choice] = {}

    __getattr__ = tilelang_members("TunedFunction")

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._bind(args, kwargs)
        choice = self._choose(call)
        if not self.function.is_eager:
            return choice.kernel
        values = self._defaults | choice.kernel.config | call.arguments
        if missing := [name for name in choice.names if name not in values]:
            raise ArgumentError(f"{self.function.func.__name__} needs `{missing[0]}`\nPass it.")
        return Kernel.__call__(choice.kernel, *(values[name] for name in choice.names))

    def compile(self, /, *args: Any, **kwargs: Any) -> TunedKernel:
        """The best kernel, without running it on the caller's tensors."""
        return self._choose(self._bind(args, kwargs)).kernel

    def get_tir(self, /, *args: Any, **kwargs: Any) -> Any:
        config = space.parameters_of(self.compile(*args, **kwargs).config)
        return call_with(self.function, "get_tir", self._bind(args, kwargs).arguments | config)

    def get_kernel_source(self, /, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    def _bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> _Call:
        # Other keywords are sizes of an eager kernel, or go to **kwargs, or are refused by jit.
        named = {name: value for name, value in kwargs.items() if name in self._parameters}
        try:
            bound = self.function.signature.bind_partial(*args, **named)
        except TypeError as error:
            raise ArgumentError(
                f"{self.function.func.__name__}: {error}\n"
                f"Its parameters are {', '.join(self._parameters)}."
            ) from None
        return _Call(args, kwargs, {**bound.arguments, **kwargs}, _INPUTS.get())

    def _choose(self, call: _Call) -> _Choice:
        """The choice that this process has made for such a call, or else a new one."""
        tensors = list(filter(is_array, [*call.arguments.values(), *(call.inputs or ())]))
        target = resolve_target(self.function.target, *tensors)
        loose = self.settings.do_not_specialize or ()
        fixed = {name: value for name, value in call.arguments.items() if name not in loose}
        kinds = {k: v.dtype if is_tensor(v) else type(v).__name__ for k, v in fixed.items()}
        gpu = gpu_for(target)
        family = repr((kinds, call.inputs is None, target.name, gpu and gpu.ordinal))
        latest = self._latest.get(family)
        choice = latest and self._choices.get(family + self._particulars(call, fixed, latest))
        if choice and choice.space.holds():
            # The jit function knows when a global or an argument calls for another kernel.
            config, tuning = choice.kernel.config, choice.kernel.tuning
            compiled = _compile(choice.function, call, config if tuning else {})
            if compiled is choice.compiled:
                return choice
            if tuning and len(fixed) < len(call.arguments):
                kernel = _annotated(TunedKernel, compiled, config, tuning)
                return choice._replace(kernel=kernel, compiled=compiled)
        with _SEARCHING:
            choice = self._latest[family] = self._decide(call, target)
        self._choices[family + self._particulars(call, fixed, choice)] = choice
        return choice

    def _particulars(self, call: _Call, fixed: dict[str, Any], like: _Choice) -> str:
        """The call's values and shapes, with those that are dynamic in their buckets."""
        launched = like.names if self.function.is_eager else ()
        values = {k: summary(v) for k, v in fixed.items() if k not in launched}
        inputs = call.inputs or [fixed.get(name) for name in launched]
        shapes = [list(getattr(value, "shape", ())) for value in inputs]
        for index, axis, _ in like.axes:
            with contextlib.suppress(ArgumentError):
                size = bucket(read_sizes([(index, axis, "")], inputs)[""])
                shapes[index][axis or 0 : (axis or 0) + 1] = [size]
        return repr((values, shapes))

    def _variant(self, config: space.Config, target: object) -> JITFunction:
        base, options = self.function, config.get(space.PASS_CONFIGS, {})
        if (key := repr((options, target))) not in self._variants:
            merged = {str(name): value for name, value in base.pass_configs.items()} | options
            self._variants[key] = retargeted(base, target=target, pass_configs=merged)
        return self._variants[key]

    def _space(self, call: _Call) -> list[space.Config]:
        listed = self.configs(*call.args, **call.kwargs) if callable(self.configs) else self.configs
        configs = space.expand(listed, self._defaults | call.arguments)
        if not any(p.kind is p.VAR_KEYWORD for p in self._parameters.values()):
            names = (name for config in configs for name in space.parameters_of(config))
            space.check_names(names, self._parameters, "a configuration")
        return configs

    def _decide(self, call: _Call, target: Target) -> _Choice:
        configs, settings = self._space(call), self.settings
        (watch := Watch()).add(self.configs)
        tuned = {name for config in configs for name in config}
        if given := {name: value for name, value in call.arguments.items() if name in tuned}:
            compiled = _compile(self.function, call, {})
            names = [parameter.name for parameter in compiled.program.passed_parameters]
            kernel = _annotated(TunedKernel, compiled, given, None)
            return _Choice(kernel, self.function, compiled, names, (), watch)
        if settings.cluster and settings.budget:
            from tilegen.tune import ray_cluster  # Ray is optional.

            where = ray_cluster.machines(self.function.target, settings)
        else:
            inputs = call.inputs or list(call.arguments.values())
            where = machines.local(target, _on_one_gpu(settings, target, inputs), inputs)
        problem = Problem(self.function, call.arguments, configs, call.inputs, settings, where)
        defers = bool(problem.lacks and settings.budget)
        best, trials, gpu, reference_ms = solve(problem, run=bool(settings.budget) and not defers)
        config = space.with_options(best.config, best.schedule)
        function = self._variant(config, where.target)
        compiled = _compile(function, call, config)
        tuning = Tuning(problem.name, compiled, config, trials, gpu, reference_ms)
        kernel = _annotated(_Deferred if defers else TunedKernel, compiled, config, tuning)
        if isinstance(kernel, _Deferred):
            kernel.awaits = problem.lacks
            kernel.choose = lambda inputs: self._choose(replace(call, inputs=inputs)).kernel
        return _Choice(kernel, function, compiled, best.parameters.names, problem.axes, watch)


def _compile(function: JITFunction, call: _Call, config: space.Config) -> Any:
    return call_with(function, "compile", call.arguments | space.parameters_of(config))


def _on_one_gpu(settings: Settings, target: Target, inputs: Sequence[Any]) -> Settings:
    """Carries out `benchmark_multi_gpu=False`."""
    gpu = gpu_for(target)
    if gpu is None or settings.benchmark_devices or settings.benchmark_multi_gpu is not False:
        return settings
    home = next((view_of(value).device for value in inputs if is_array(value)), None)
    return replace(settings, benchmark_devices=[gpu.ordinal if home is None else home])


def _annotated(
    kind: type[TunedKernel], compiled: Kernel, config: space.Config, tuning: Tuning | None
) -> TunedKernel:
    kernel = object.__new__(kind)
    vars(kernel).update(vars(compiled))
    kernel.config, kernel.tuning = config, tuning
    if tuning:
        kernel.latency, kernel.ref_latency = tuning.latency, tuning.ref_latency
    return kernel


def retargeted(function: JITFunction, **changes: Any) -> JITFunction:
    """The same function with another `out_idx`, `target` or `pass_configs`, unless that is None."""
    names = "out_idx", "target", "pass_configs", "compile_flags"
    values = (getattr(function, n) if changes.get(n) is None else changes[n] for n in names)
    return JITFunction(function.func, *values)


def autotune(func: Any = None, *, configs: Any, **options: Any) -> Any:
    """Decorate a `@tilegen.jit` function, so that a search fills in the parameters of `configs`.

    `configs` is a list of dicts, a dict of ranges, a `Space`, or a function of the call's
    arguments that returns one of those. The options are the fields of `tune.settings.Settings`.
    """
    settings = Settings().updated(options)

    def decorate(function: Any) -> TunedFunction:
        if not isinstance(function, JITFunction):
            raise ArgumentError(
                f"@tilegen.autotune was given {getattr(function, '__name__', function)!r}, which "
                "is not a jit function\nPut it above @tilegen.jit."
            )
        return TunedFunction(function, configs, settings)

    return decorate if func is None else decorate(func)


class AutoTuner:
    """The same search as a chain of calls, for a function that returns a `@T.prim_func`."""

    def __init__(self, fn: Callable[..., Any], configs: Any) -> None:
        self.configs, self.settings = configs, Settings()
        self.function = (
            fn if isinstance(fn, JITFunction) else JITFunction(fn, None, None, None, None)
        )

    __getattr__ = tilelang_members("AutoTuner")

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Any) -> AutoTuner:
        return cls(kernel, configs)

    def set_compile_args(
        self,
        out_idx: OutIdx = None,
        target: object = None,
        execution_backend: str | None = None,
        target_host: object = None,
        verbose: bool | None = None,
        pass_configs: Mapping[Any, Any] | None = None,
        compile_flags: Sequence[str] | str | None = None,
    ) -> AutoTuner:
        changes = {"out_idx": out_idx, "target": target, "pass_configs": pass_configs}
        self.function = retargeted(self.function, **changes, compile_flags=compile_flags)
        return self

    def set_profile_args(self, *limits: float, **options: Any) -> AutoTuner:
        """Takes `autotune`'s options; `warmup`, `rep` and `timeout` also by position."""
        if len(limits) > 3:
            raise ArgumentError(
                f"the tuner is given {len(limits)} options by position\n"
                "Only warmup, rep and timeout go by position. Name the others."
            )
        named = dict(zip(("warmup", "rep", "timeout"), limits, strict=False))
        self.settings = self.settings.updated(named | options)
        return self

    def run(self, *limits: float, **options: Any) -> Tuning:
        """Search, with any further options of `set_profile_args`."""
        settings = self.set_profile_args(*limits, **options).settings
        kernel = TunedFunction(self.function, self.configs, settings).compile()
        assert kernel.tuning is not None
        return replace(kernel.tuning, kernel=kernel)

    __call__ = run
