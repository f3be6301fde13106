"""Search spaces: lists of configurations, or ranges with constraints."""

from __future__ import annotations

import difflib
import inspect
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeAlias

from tilegen.errors import ArgumentError

Config: TypeAlias = dict[str, Any]
PASS_CONFIGS = "pass_configs"


class Space:
    """Every combination of the axes' values that meets the constraints.

    An axis is a parameter of the kernel, or a `pass_configs` key such as "tilegen.cluster".

    >>> space = Space(block=[64, 128], stages=range(2, 5))
    >>> space.where(lambda block, stages: block * stages <= 192).expand()
    [{'block': 64, 'stages': 2}, {'block': 64, 'stages': 3}]
    """

    def __init__(self, axes: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        self.axes = {str(name): _values(given) for name, given in {**(axes or {}), **named}.items()}
        self.constraints: tuple[Callable[..., object], ...] = ()

    def where(self, constraint: Callable[..., object]) -> Space:
        """A narrower space. The constraint's parameters name axes, or arguments of the call."""
        if not callable(constraint):
            raise ArgumentError(
                f"the constraint {constraint!r} is not a function\n"
                "Pass one such as `lambda block_M, block_N: block_M >= block_N`."
            )
        narrower = Space(self.axes)
        narrower.constraints = (*self.constraints, constraint)
        return narrower

    def expand(self, arguments: Mapping[str, Any] | None = None) -> list[Config]:
        if empty := [name for name, values in self.axes.items() if not values]:
            raise ArgumentError(
                f"the search space is empty: {empty[0]} has no values\nGive it one."
            )
        known = dict(arguments or {})
        products = itertools.product(*self.axes.values())
        configs = [dict(zip(self.axes, values, strict=True)) for values in products]
        for number, constraint in enumerate(self.constraints, 1):
            names = list(inspect.signature(constraint).parameters)
            check_names(names, [*self.axes, *known], f"constraint {number}")
            kept = [c for c in configs if constraint(**{n: c.get(n, known.get(n)) for n in names})]
            if not kept:
                raise ArgumentError(
                    f"the search space is empty: constraint {number} rejects all of the "
                    f"{len(configs)} configurations that reach it\nLoosen it, or widen the axes."
                )
            configs = kept
        return configs


def _values(given: Any) -> tuple[Any, ...]:
    if isinstance(given, set | frozenset):
        # A set's order differs between processes, and the order is part of a search's identity.
        return tuple(sorted(given, key=repr))
    single = isinstance(given, str | Mapping) or not isinstance(given, Iterable)
    return (given,) if single else tuple(given)


def check_names(names: Iterable[object], known: Collection[str], user: str) -> None:
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(str(name), known, 1)
            raise ArgumentError(
                f"{user} names the unknown parameter {name!r}\n"
                + (f"Did you mean {near[0]!r}? " if near else "")
                + f"The parameters are {', '.join(known)}."
            )


def expand(configs: Any, arguments: Mapping[str, Any]) -> list[Config]:
    """The configurations of a list, a `Space` or a dict of axes, with options in `pass_configs`."""
    if isinstance(configs, Mapping):
        configs = Space(configs)
    if isinstance(configs, Space):
        configs = configs.expand(arguments)
    listed = list(configs) if isinstance(configs, Iterable) else [configs]
    if not listed:
        raise ArgumentError("the search space is empty\nPass at least one configuration.")
    for config in listed:
        if not isinstance(config, Mapping):
            raise ArgumentError(
                f"the configuration {config!r} is not a dict\n"
                "Pass a list of dicts of keyword arguments, a dict of ranges, or a Space."
            )
    return list(map(_gather_options, listed))


def _gather_options(config: Mapping[Any, Any]) -> Config:
    """A name with a dot cannot be a parameter's, so it is a key of `pass_configs`."""
    plain = {name: value for name, value in config.items() if "." not in str(name)}
    options = plain.pop(PASS_CONFIGS, None) or {}
    if not isinstance(options, Mapping):
        raise ArgumentError(f"a configuration's pass_configs is {options!r}\nPass a dict.")
    dotted = {name: value for name, value in config.items() if "." in str(name)}
    return with_options(plain, {**options, **dotted})


def with_options(config: Config, options: Mapping[Any, Any]) -> Config:
    merged = {**config.get(PASS_CONFIGS, {}), **{str(k): v for k, v in options.items()}}
    return {**config, PASS_CONFIGS: merged} if merged else config


def parameters_of(config: Config) -> Config:
    return {name: value for name, value in config.items() if name != PASS_CONFIGS}
