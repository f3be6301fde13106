"""The arguments with which a command calls a kernel: from `--size`, from `--input`, or made up."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilegen.errors import ArgumentError
from tilegen.runtime import Kernel
from tilegen.runtime.backend import simulated_sms
from tilegen.runtime.call.arrays import host_empty
from tilegen.runtime.call.signature import Signature, Sizes
from tilegen.runtime.program import Program, ScalarParameter
from tilegen.tune.command import pairs, value_of


def values(texts: list[str] | None) -> dict[str, Any]:
    """The values of some words of the form NAME=VALUE."""
    return {name: value_of(text) for name, text in pairs(texts).items()}


def make_inputs(
    kernel: Kernel,
    options: argparse.Namespace,
    method: str,
    make_up: Callable[[Mapping[str, Any]], list[Any]],
) -> dict[str, Any]:
    """Each argument by its name. `make_up` gives them all for the sizes, and files replace some.

    `method` is the kernel's method that does the command's work, for the error to point to.
    """
    signature = Signature(kernel.program)
    if described := [p.name for p in signature.tensors if p.descriptor]:
        raise ArgumentError(
            f"only a program can make {', '.join(described)}\nCall kernel.{method}(...) from one."
        )
    names, sizes = [parameter.name for parameter in signature.passed], values(options.size)
    for name, size in sizes.items():
        if not isinstance(size, int | float):
            raise ArgumentError(f"--size {name} is {size!r}\nGive a number.")
    try:
        inputs = dict(zip(names, make_up(sizes), strict=True))
    except ArgumentError as error:
        if not error.message.startswith("cannot make up"):
            raise
        headline = error.message.partition("\n")[0]
        raise ArgumentError(
            f"{headline}\nGive each size and scalar as --size NAME=VALUE."
        ) from None
    for name, path in pairs(options.input).items():
        if name not in inputs:
            raise ArgumentError(f"the kernel has no input {name}\nIt has {', '.join(names)}.")
        try:
            inputs[name] = np.load(path)
        except (ValueError, EOFError) as error:
            raise ArgumentError(f"{path} holds no array\nWrite it with numpy.save.") from error
    return inputs


def zero_inputs(kernel: Kernel, sizes: Mapping[str, Any]) -> list[Any]:
    """Arguments whose arrays are zero, and take no memory until something writes to them."""
    evaluator = Sizes(Signature(Program(kernel.program.name, "")), (), (), simulated_sms())
    evaluator.values.update({name: size for name, size in sizes.items() if isinstance(size, int)})
    inputs = []
    for parameter in kernel.program.passed_parameters:
        try:
            if isinstance(parameter, ScalarParameter):
                inputs.append(sizes[parameter.name])
            else:
                inputs.append(host_empty(evaluator.format_of(parameter), zeroed=True).numpy())
        except (KeyError, ArgumentError) as error:
            raise ArgumentError(f"cannot make up argument {parameter.name}") from error
        except (MemoryError, ValueError) as error:
            raise ArgumentError(f"{parameter.name} is too large for this host\n{error}") from None
    return inputs
