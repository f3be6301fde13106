"""One call of a tuned function: its candidates, their ranking, and the key of its records."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from tilegen.codegen.headers import headers_of
from tilegen.compiler.api import resolve_outputs
from tilegen.compiler.configs import options_from
from tilegen.compiler.jit import JITFunction
from tilegen.compiler.reuse import Key
from tilegen.errors import ArgumentError, CompileError
from tilegen.ir.nodes import Function
from tilegen.ir.printer import show
from tilegen.language.eager import is_tensor
from tilegen.passes.options import Options
from tilegen.runtime import Kernel
from tilegen.tune import traces
from tilegen.tune.bench import Tensor
from tilegen.tune.bounds import Bound, Bounds, in_order
from tilegen.tune.compiling import Build, compiler_digest
from tilegen.tune.estimating import Question, portable
from tilegen.tune.machines import Machines
from tilegen.tune.settings import Settings, source_of
from tilegen.tune.space import PASS_CONFIGS, Config, parameters_of, with_options
from tilegen.tune.traces import Axis
from tilegen.tune.trials import NOT_COMPILED, Trial, all_failed, describe, digest
from tilegen.tune.work import Work, count_work
from tilegen.tune.workers import reason_of

#: On a GPU the first cut keeps a fifth of the space, but at least this many.
_FEWEST_TRIALS = 24
#: How many of the scheduler's best schedules are tried for a tile.
_SCHEDULES = 3


def bucket(size: int) -> int:
    """The next power of two. Dynamic sizes in one bucket share a search."""
    return 1 << (size - 1).bit_length() if size > 0 else size


def read_sizes(axes: Iterable[Axis], inputs: Sequence[Any]) -> dict[str, int]:
    try:
        return {
            name: operator.index(inputs[index] if axis is None else inputs[index].shape[axis])
            for index, axis, name in axes
        }
    except (AttributeError, IndexError, TypeError):
        shapes = ", ".join(str(getattr(value, "shape", value)) for value in inputs)
        raise ArgumentError(
            f"the arguments ({shapes}) do not give the sizes {', '.join(a[2] for a in axes)}\n"
            "Pass the tensors and scalars that the kernel takes, in its order."
        ) from None


def summary(value: Any) -> Any:
    return f"{value.dtype}{list(value.shape)}" if is_tensor(value) else describe(value)


@dataclass(frozen=True, eq=False)
class Candidate:
    config: Config
    build: Build
    launches: list[Work]
    bound: Bound
    schedule: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def name(self) -> str:
        """A digest of the traced program and its options, which identifies it in the records."""
        preludes = [kernel.prelude for kernel in self.build.function.kernels]
        headers = headers_of(preludes, self.build.options.nvrtc_flags)
        rest = (*self.build[1:], *([headers.digest()] if headers.files else []))
        return digest([show(self.build.function), repr(rest)])

    @cached_property
    def parameters(self) -> traces.Parameters:
        return traces.Parameters(self.build.function, self.build.outputs)

    @cached_property
    def signature(self) -> str:
        return digest(self.parameters.describe())

    @property
    def shared_bytes(self) -> int:
        """What its tiles seem to need. Only the compiler knows."""
        return max((launch.shared_bytes for launch in self.launches), default=0)

    def trial(self, status: str, reason: str = "") -> Trial:
        ms = float(f"{self.bound.ms:.4g}")
        return Trial(describe(self.config), status, self.schedule, reason, ms, bound_ms=ms)


class Problem:
    def __init__(
        self,
        function: JITFunction,
        arguments: Mapping[str, Any],
        configs: list[Config],
        inputs: Sequence[Any] | None,
        settings: Settings,
        machines: Machines,
    ) -> None:
        """`arguments` are the call's, by name. `inputs` are the kernel's, if anyone gave them."""
        self.function, self.arguments, self.configs = function, arguments, configs
        self.settings, self.machines, self.name = settings, machines, function.func.__name__
        self._bounds = Bounds(machines.target, machines.machine)
        self._arrays: dict[str, np.ndarray | None] = {}
        self._supplied: dict[str, list[Any] | None] = {}
        self._traces: dict[Hashable, Function | Exception] = {}
        self._options: dict[str, Options] = {}
        for config in configs:
            self.options(config)
        probe = self._first_trace()
        self.parameters = traces.Parameters(probe, resolve_outputs(probe, function.out_idx))
        if inputs is None and function.is_eager:
            given = [arguments[name] for name in self.parameters.names if name in arguments]
            inputs = given if len(given) == len(self.parameters.names) else None
        self.inputs = inputs
        self.axes = self.parameters.dynamic_axes()
        self.sizes: dict[str, float] = {**settings.sizes}
        if inputs is not None:
            self.sizes |= read_sizes(self.axes, inputs)

    @property
    def lacks(self) -> list[str]:
        """The sizes, scalars and index tensors that only a caller can give, if none has yet."""
        given = self.inputs is not None or self.settings.supply_prog
        return [] if given else self.parameters.cannot_make_up(self.sizes)

    @property
    def is_guess(self) -> bool:
        """Whether the kernel's work depends on sizes or data that nobody has given."""
        launches = count_work(self._first_trace(), self.sizes, self._data)
        return any(work.is_guess for work in launches)

    @property
    def trials(self) -> int:
        return self.settings.trials or max(_FEWEST_TRIALS, len(self.configs) // 5)

    @cached_property
    def key(self) -> dict[str, Any]:
        loose = self.settings.do_not_specialize or ()
        launched = self.parameters.names if self.function.is_eager else ()
        fixed = {k: v for k, v in self.arguments.items() if k not in (*loose, *launched)}
        sizes = {
            name: bucket(int(self.sizes[name])) for *_, name in self.axes if name in self.sizes
        }
        return {
            "kernel": self.function.func.__qualname__,
            "arguments": {name: summary(value) for name, value in fixed.items()},
            "parameters": self.parameters.describe(),
            "sizes": {name: size for name, size in sizes.items() if name not in loose},
            "outputs": describe(self.function.out_idx),
            "target": self.machines.target.name,
            "compiler": compiler_digest(),
            "tolerances": [self.settings.rtol, self.settings.atol],
            "checks": self.settings.judging(),
        }

    @cached_property
    def search(self) -> str:
        """Searches with the same key and the same value of this would do the same work."""
        s = self.settings
        limits = self.trials, s.budget, s.schedule, s.rep, s.timeout, s.estimate, s.trials
        return digest(describe([source_of(self.function.func), self.configs, *limits]))

    def options(self, config: Config) -> Options:
        own = config.get(PASS_CONFIGS, {})
        if (key := repr(own)) not in self._options:
            base = {str(name): value for name, value in self.function.pass_configs.items()}
            self._options[key] = options_from(base | own, self.function.compile_flags)
        return self._options[key]

    def _trace(self, config: Config) -> Function | Exception:
        parameters = parameters_of(config)
        # `configs` keeps alive whatever this names by its address.
        key = Key().spell(parameters)
        if key not in self._traces:
            try:
                traced = call_with(self.function, "get_tir", {**self.arguments, **parameters})
                if not isinstance(traced, Function):
                    raise CompileError(f"{self.name} returned {traced!r}, not a @T.prim_func")
                self._traces[key] = traced
            except Exception as error:
                self._traces[key] = error
        return self._traces[key]

    def _first_trace(self) -> Function:
        for config in self.configs:
            if not isinstance(traced := self._trace(config), Exception):
                return traced
        errors = list(self._traces.values())
        if all(isinstance(e, ArgumentError) and str(e) == str(errors[0]) for e in errors):
            # The call is at fault, and no candidate.
            raise errors[0]  # type: ignore[misc]
        raise all_failed(self.name, [t for t in map(self.assess, self.configs) if type(t) is Trial])

    @cached_property
    def _portable(self) -> list[Any] | None:
        return None if self.inputs is None else list(map(portable, self.inputs))

    def _data(self, name: str) -> np.ndarray | None:
        """The integers in an argument, for the trip counts that are loaded from it."""
        if name not in self._arrays:
            given = dict(zip(self.parameters.names, self.inputs or (), strict=False)).get(name)
            copy = portable(given) if "float" not in str(getattr(given, "dtype", "float")) else None
            self._arrays[name] = copy.restore().numpy() if isinstance(copy, Tensor) else None
        return self._arrays[name]

    def question(self, candidate: Candidate) -> Question | None:
        """What to ask the timing model, unless zeros for lengths would make its answer idle."""
        if not self.settings.estimate:
            return None
        arguments = self._portable or self._supply(candidate)
        if arguments is None and any(work.lacks_data for work in candidate.launches):
            return None
        return Question(self.machines.machine, arguments, self.sizes)

    def _supply(self, candidate: Candidate) -> list[Any] | None:
        """The arguments from `supply_prog`, if zeros may not do."""
        supply, signature = self.settings.supply_prog, candidate.signature
        if signature in self._supplied or not candidate.parameters.cannot_make_up(self.sizes):
            return self._supplied.get(signature)
        if supply and isinstance(kernel := candidate.build.run(), Kernel):
            self._supplied[signature] = None
            # It may need a GPU that is not there. Any other fault shows when a candidate is run.
            with contextlib.suppress(Exception):
                given = supply(list(kernel.program.passed_parameters))
                self._supplied[signature] = list(map(portable, given))
        return self._supplied.get(signature)

    def assess(self, config: Config) -> Candidate | Trial:
        """A candidate with its bound, or the reason why it cannot be traced."""
        traced, target = self._trace(config), self.machines.target
        if isinstance(traced, Exception):
            return Trial(describe(config), NOT_COMPILED, reason=reason_of(traced))
        launches, options = count_work(traced, self.sizes, self._data), self.options(config)
        build = Build(traced, resolve_outputs(traced, self.function.out_idx), target, options)
        return Candidate(config, build, launches, self._bounds.of(launches, options))

    def rank(self) -> tuple[list[Candidate], list[Trial]]:
        """The candidates in the first cut's order, and the configurations that cannot be traced."""
        found = list(map(self.assess, self.configs))
        candidates = [item for item in found if isinstance(item, Candidate)]
        untraced = [item for item in found if isinstance(item, Trial)]
        return in_order(candidates, lambda candidate: candidate.bound), untraced

    def rescheduled(self, candidate: Candidate, schedule: Mapping[str, Any]) -> Candidate:
        options = self.options(with_options(candidate.config, schedule))
        build = candidate.build._replace(options=options)
        bound = self._bounds.of(candidate.launches, options)
        return replace(candidate, build=build, bound=bound, schedule=dict(schedule))

    def variations(self, candidate: Candidate) -> list[dict[str, Any]]:
        """Single changes to the schedule, among the options that the author leaves open."""
        products, target = traces.pipelined_products(candidate.build.function), self.machines.target
        values: dict[str, tuple[Any, ...]] = {"panel": (0, 4, 8, 16)}
        if target.has_tma:
            values |= {"persistent": (False, True), "cluster": (1, 2)}
        if target.has_wgmma:
            values |= {"ping_pong": (False, True)}
        if target.has_tma and products > 1:
            values |= {"overlap": (False, True)}
        half_of_the_card = self.machines.machine.multiprocessors // 2
        if products == 1 and candidate.launches[0].blocks <= half_of_the_card:
            values |= {"split_k": (1, 2, 4, 8)}
        elif products == 1 and target.has_tma and candidate.bound.is_split:
            values |= {"stream_k": (False, True)}
        return [
            {f"tilegen.{name}": value}
            for name, choices in values.items()
            if products and getattr(candidate.build.options, name) is None
            for value in choices
        ] + self.runners_up(candidate)

    def runners_up(self, candidate: Candidate) -> list[dict[str, Any]]:
        """The changes that take the next best schedules, which quick bounds may have misjudged."""
        is_open = candidate.build.options.schedule_rank is None
        if not (is_open and traces.has_several_orders(candidate.build.function)):
            return []
        return [{"tilegen.schedule_rank": rank} for rank in range(1, _SCHEDULES)]

    def recall(self, name: str, trial: Trial) -> Candidate | None:
        """The candidate of a recorded trial, if it is in the space and still the same program."""
        # Two configurations may be described alike, as two lambdas are.
        for config in (c for c in self.configs if describe(c) == trial.config):
            if isinstance(found := self.assess(config), Candidate):
                found = self.rescheduled(found, trial.schedule)
                if found.name == name:
                    return found
        return None


def call_with(function: JITFunction, method: str, arguments: Mapping[str, Any]) -> Any:
    """Call a method of a jit function with arguments that are all given by name."""
    parameters = function.signature.parameters
    bound = function.signature.bind_partial()
    bound.arguments.update((name, arguments[name]) for name in parameters if name in arguments)
    others = {name: value for name, value in arguments.items() if name not in parameters}
    return getattr(function, method)(*bound.args, **bound.kwargs, **others)
