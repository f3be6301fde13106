"""Gives each problem its kernel: by the tuner's bounds, or with `tune` by a whole search.

A plain first call compiles one kernel. To have the timing model compare even two would take another
compilation and two estimates, which is more than a caller should wait. It does use the winner of an
earlier search, if the records have one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from tilegen.compiler.jit import JITFunction, jit
from tilegen.hardware.targets import Target
from tilegen.runtime import Kernel, default_target
from tilegen.tune.api import autotune, set_autotune_inputs

_KERNELS: dict[Hashable, Kernel] = {}


def kernel(
    function: JITFunction,
    problem: Hashable,
    space: Callable[[Any, Target], Any],
    inputs: Sequence[Any],
    *,
    tune: bool,
    sizes: Mapping[str, int] | None = None,
) -> Kernel:
    """`function`, an eager kernel, with the best configuration in `space(problem, target)`.

    `sizes` are typical values of its dynamic sizes. Calls that agree in them share one choice.
    """
    target = default_target(*(value for value in inputs if hasattr(value, "__dlpack__")))
    key = function, problem, target.name, tune, tuple((sizes or {}).values())
    if key not in _KERNELS:
        fresh = jit(function.func, target=target, pass_configs=function.pass_configs)
        options = {} if tune else {"budget": 0, "estimate": False}
        tuned = autotune(fresh, configs=space(problem, target), sizes=sizes or {}, **options)
        with set_autotune_inputs(list(inputs)) if tune else contextlib.nullcontext():
            _KERNELS[key] = tuned.compile(problem=problem)
    return _KERNELS[key]


def run(
    function: JITFunction, problem: Hashable, space: Any, inputs: Sequence[Any], **options: Any
) -> Any:
    """Call that kernel on the inputs."""
    return kernel(function, problem, space, inputs, **options)(*inputs)
