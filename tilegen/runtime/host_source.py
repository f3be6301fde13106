"""Prints a program's host side: what the runtime checks, allocates and launches."""

from __future__ import annotations

from collections.abc import Sequence

from tilegen.launch import DataType, Swizzle
from tilegen.runtime.formula import Formula, show, show_all
from tilegen.runtime.program import (
    Argument,
    Im2colMapArgument,
    PointerArgument,
    Program,
    ScalarArgument,
    ScalarParameter,
    Step,
    TensorParameter,
)


def host_source(program: Program) -> str:
    """Pseudocode in Python's syntax, only to be read: the runtime interprets `program` itself."""
    body = [f"require({show(formula)}, {message!r})" for formula, message in program.requirements]
    for tensor in (*program.output_parameters, *program.workspaces):
        body.append(f"{tensor.name} = {'zeros' if tensor.zeroed else 'empty'}({_type(tensor)})")
    for step in program.steps:
        lines = _launch(step)
        body += lines if step.condition == 1 else [f"if {show(step.condition)}:", *_indent(lines)]
    body.append(f"return {', '.join(p.name for p in program.output_parameters)}".rstrip())
    parameters = [
        f"{parameter.name}: {_type(parameter)}," for parameter in program.passed_parameters
    ]
    return "\n".join([f"def {program.name}(", *_indent(parameters), "):", *_indent(body), ""])


def _indent(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _type(parameter: TensorParameter | ScalarParameter) -> str:
    if isinstance(parameter, ScalarParameter):
        return parameter.dtype
    strides = "" if parameter.strides is None else f", strides={show_all(parameter.strides)}"
    return f"Tensor({show_all(parameter.shape)}, {parameter.dtype}{strides})"


def _launch(step: Step) -> list[str]:
    sizes: dict[str, Sequence[Formula]] = {"grid": step.grid, "block": step.block}
    if step.cluster != (1, 1, 1):
        sizes["cluster"] = step.cluster
    settings = [f"{name}={show_all(value)}" for name, value in sizes.items()]
    settings += [f"shared_bytes={step.shared_bytes}", *["cooperative=True"] * step.cooperative]
    settings += ["programmatic=True"] * step.programmatic
    lines = [f"{text}," for text in (step.entry, *map(_argument, step.arguments), *settings)]
    return ["launch(", *_indent(lines), ")"]


def _argument(argument: Argument) -> str:
    if isinstance(argument, PointerArgument):
        return argument.tensor
    if isinstance(argument, ScalarArgument):
        return f"{argument.dtype}({show(argument.value)})"
    kind, more = "TensorMap", ""
    if isinstance(argument, Im2colMapArgument):
        corners = argument.lower_corner, argument.upper_corner
        kind, more = "TensorMap.im2col", f", corners={corners}, steps={argument.element_strides}"
    return (
        f"{kind}({argument.tensor}, {DataType(argument.data_type).name}, "
        f"{show_all(argument.dims)}, {show_all(argument.strides_bytes)}, "
        f"box={show_all(argument.box)}, swizzle={Swizzle(argument.swizzle).name}{more})"
    )
