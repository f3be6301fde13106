"""Gives each problem its kernel: the model's choice, or with `tune` the fastest one measured."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from tilegen.compiler.jit import JITFunction, jit
from tilegen.hardware.targets import Target
from tilegen.runtime import Kernel, default_target
from tilegen.tune.api import autotune, set_autotune_inputs

_KERNELS: dict[Hashable, Kernel] = {}


def run(
    function: JITFunction,
    problem: Hashable,
    space: Callable[[Any, Target], Any],
    inputs: Sequence[Any],
    *,
    tune: bool,
    sizes: Mapping[str, int] | None = None,
) -> Any:
    """Run `function`, an eager kernel, with the best configuration in `space(problem, target)`.

    `sizes` are typical values of its dynamic sizes. Calls that agree in them share one choice.
    """
    target = default_target(*(value for value in inputs if hasattr(value, "__dlpack__")))
    key = function, problem, target.name, tune, tuple((sizes or {}).values())
    if key not in _KERNELS:
        fresh = jit(function.func, target=target, pass_configs=function.pass_configs)
        options = {} if tune else {"budget": 0}
        tuned = autotune(fresh, configs=space(problem, target), sizes=sizes or {}, **options)
        with set_autotune_inputs(list(inputs)) if tune else contextlib.nullcontext():
            _KERNELS[key] = tuned.compile(problem=problem)
    return _KERNELS[key](*inputs)
