"""`tilegen.compile`: settles the target, the options and the outputs, and runs the compiler."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import tvm

from tilegen.compiler import pipeline
from tilegen.compiler.configs import options_from
from tilegen.errors import CompileError
from tilegen.hardware.targets import Target, find_target
from tilegen.ir import nodes as ir
from tilegen.passes.options import Options
from tilegen.runtime import Kernel, default_target

OutIdx = int | Sequence[int] | None


def resolve_target(spelling: object, *arguments: Any) -> Target:
    """The target that is spelt out, or else the one that suits the machine and `arguments`."""
    if isinstance(spelling, tvm.target.Target):
        # Without a GPU, TVM makes up this architecture for a target that names none.
        arch = {"arch": spelling.attrs.get("arch", "sm_50")}
        spelling = {"kind": spelling.kind.name} | ({} if arch["arch"] == "sm_50" else arch)
    if spelling in (None, "auto", "cuda", {"kind": "cuda"}):
        return default_target(*arguments)
    return find_target(spelling)


def resolve_outputs(function: ir.Function, out_idx: OutIdx) -> tuple[int, ...]:
    returned: tuple[int, ...] = getattr(function, "outputs", ())
    if out_idx is None:
        return returned
    count, outputs = len(function.params), []
    for item in out_idx if isinstance(out_idx, Sequence) else [out_idx]:
        index = operator.index(item) if hasattr(item, "__index__") else None
        if index is None or not -count <= index < count:
            fault = f"{function.name} has {count} parameters"
        elif not isinstance(function.params[index], ir.Buffer):
            fault = f"`{function.params[index].name}` is a scalar"
        elif index % count in outputs:
            fault = "it names that parameter twice"
        else:
            outputs.append(index % count)
            continue
        raise CompileError(
            f"out_idx has {item!r}, but {fault}\n"
            "List the positions of the tensors to allocate and return; -1 is the last parameter.",
            function.span,
        )
    if returned and outputs and tuple(outputs) != returned:
        raise CompileError(
            f"out_idx is {out_idx}, but {function.name} returns tensors of T.empty\n"
            "Leave out_idx out.",
            function.span,
        )
    return returned or tuple(outputs)


def checked(function: object) -> ir.Function:
    if not isinstance(function, ir.Function):
        raise CompileError(
            f"{function!r} is not a kernel function\n"
            "Pass, or return from the @tilegen.jit function, one decorated with @T.prim_func."
        )
    return function


def build(
    function: object, out_idx: OutIdx, target: Target, options: Options, **reports: Any
) -> Kernel:
    """`reports` are the `dump_to` and `times_to` of `pipeline.build`."""
    function = checked(function)
    return pipeline.build(function, target, options, resolve_outputs(function, out_idx), **reports)


def compile(
    func: ir.Function,
    out_idx: OutIdx = None,
    target: object = None,
    pass_configs: Mapping[Any, Any] | None = None,
    *,
    compile_flags: Sequence[str] | str | None = None,
    execution_backend: str | None = None,
    target_host: object = None,
    verbose: bool | None = None,
) -> Kernel:
    """Compile a `@T.prim_func`. The parameters in `out_idx` are allocated and returned by a call.

    `execution_backend`, `target_host` and `verbose` are TileLang's, and do nothing here.
    """
    return build(func, out_idx, resolve_target(target), options_from(pass_configs, compile_flags))
