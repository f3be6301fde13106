"""Kernels as PyTorch operators, which `torch.compile` and `torch.export` can trace."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch

from tilegen.errors import ArgumentError
from tilegen.hardware.dtypes import DTYPES
from tilegen.hardware.targets import find_target
from tilegen.runtime import Kernel, backend
from tilegen.runtime.call.arrays import FLOAT4, PACKED_FLOAT4, torch_dtype
from tilegen.runtime.call.signature import Signature
from tilegen.runtime.formula import SM_COUNT, Formula, compiled, show_all, solve
from tilegen.runtime.program import Program, ScalarParameter, TensorParameter

__all__ = ["custom_op"]

_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_SCALAR_TYPES = {"float": "float", "bool": "bool", "int": "SymInt", "uint": "SymInt"}


def custom_op(name: str, kernel: Kernel) -> Any:
    """Register a kernel as `torch.ops.<namespace>.<name>`, given "namespace::name".

    The operator takes the kernel's arguments, and returns one output, a tuple of them, or None.
    The result is that of `torch.library.custom_op`, whose `register_autograd` gives it a gradient.
    """
    if not isinstance(name, str) or not re.fullmatch(f"{_NAME}::{_NAME}", name):
        raise ArgumentError(f'the operator\'s name is {name!r}\nGive one like "mylib::matmul".')
    if not isinstance(kernel, Kernel):
        raise ArgumentError(
            f"{kernel!r} is not a compiled kernel\n"
            "Pass the result of a kernel factory, of its .compile(...), or of tilegen.load."
        )
    program, signature = kernel.program, Signature(kernel.program)
    if not signature.tensors:
        raise ArgumentError(
            f"{program.name} takes no tensor, so PyTorch cannot tell its device\n"
            "Compile it without out_idx, and pass the output."
        )
    declared, mutated = [], []
    for position, parameter in enumerate(signature.passed):
        label = parameter.name if re.fullmatch(_NAME, parameter.name) else f"_{position}"
        if isinstance(parameter, ScalarParameter):
            declared.append(f"{_SCALAR_TYPES[DTYPES[parameter.dtype].kind]} {label}")
        elif parameter.descriptor:
            text = f"it is a {parameter.descriptor[0]}, and operators take tensors and numbers"
            raise signature.error(parameter, f"{text}\nWrap the call in torch.library.custom_op.")
        elif parameter.written:
            declared.append(f"Tensor(a{position}!) {label}")
            mutated.append(label)
        else:
            declared.append(f"Tensor{'?' * (parameter.name in signature.optional)} {label}")
    returned = ", ".join(["Tensor"] * len(program.outputs))
    schema = f"({', '.join(declared)}) -> {returned if returned == 'Tensor' else f'({returned})'}"

    def run(*args: Any) -> Any:
        result = kernel(*args)
        return tuple(result) if isinstance(result, list) else result

    def trace(*args: Any) -> Any:
        outputs = _outputs(program, signature, args)
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    operator = torch.library.custom_op(name, run, mutates_args=mutated, schema=schema)
    operator.register_fake(trace)
    return operator


def _outputs(program: Program, signature: Signature, args: Sequence[Any]) -> list[Any]:
    """Empty tensors like a call's outputs.

    Sizes are never compared here, since PyTorch would have to specialise on each answer, and cannot
    for sizes that depend on data. The call itself checks them.
    """
    gpu = backend.gpu_for(find_target(program.target))
    values: dict[str, Any] = {SM_COUNT: gpu.sms if gpu else backend.simulated_sms()}
    facts: list[tuple[Formula, Any]] = []
    for parameter, value in zip(signature.passed, args, strict=True):
        if isinstance(parameter, ScalarParameter):
            values[parameter.name] = value
            continue
        if value is None:
            continue
        if value.dim() != len(parameter.shape):
            text = f"it has rank {value.dim()}, but the kernel takes {show_all(parameter.shape)}"
            raise signature.error(parameter, f"{text}\nReshape it.")
        device, shape, strides = value.device, list(value.shape), list(value.stride())
        if parameter.dtype == FLOAT4:
            shape[-1], strides[:-1] = 2 * shape[-1], [2 * stride for stride in strides[:-1]]
        facts += zip(parameter.shape, shape, strict=True)
        facts += zip(parameter.strides or (), strides, strict=False)
    known = -1
    while known < len(values):
        known = len(values)
        for formula, size in sorted(facts, key=lambda fact: isinstance(fact[0], tuple)):
            values |= solve(formula, size, values)
    try:
        return [_empty(parameter, values, device) for parameter in program.output_parameters]
    except KeyError as error:
        raise ArgumentError(f"{program.name}: no argument gives a value to {error}") from None


def _empty(parameter: TensorParameter, values: dict[str, Any], device: Any) -> Any:
    shape = [compiled(formula)(values) for formula in parameter.shape]
    strides = list(torch.empty(shape, device="meta").stride())
    if parameter.strides is not None:
        for formula, dense in zip(parameter.strides, strides, strict=True):
            values |= solve(formula, dense, values)
        strides = [compiled(formula)(values) for formula in parameter.strides]
    dtype = parameter.dtype
    if dtype == FLOAT4:
        dtype = PACKED_FLOAT4
        shape[-1], strides[:-1] = shape[-1] // 2, [stride // 2 for stride in strides[:-1]]
    return torch.empty_strided(shape, strides, dtype=torch_dtype(dtype), device=device)
