"""`tilegen explain`, `tilegen check` and `tilegen compile`."""

from __future__ import annotations

import argparse
import inspect
import sys
from typing import NamedTuple

from tilegen.cli.inputs import make_inputs, values
from tilegen.compiler import api
from tilegen.compiler.jit import JITFunction
from tilegen.compiler.pipeline import dump_folder
from tilegen.compiler.variants import LaunchCompiler, tir_text
from tilegen.errors import ArgumentError
from tilegen.hardware.targets import Target
from tilegen.ir.nodes import Function
from tilegen.ir.printer import show
from tilegen.passes.options import Options
from tilegen.runtime import Kernel
from tilegen.runtime.profiler import Profiler
from tilegen.toolkit.nvrtc import disassemble
from tilegen.tune.api import TunedFunction
from tilegen.tune.command import load_function

_STAGE_OF_SUFFIX = {".cu": "cuda", ".tgk": "kernel"} | {
    f".{stage}": stage for stage in ("ir", "tir", "ptx", "sass")
}


class _Traced(NamedTuple):
    """The arguments of `api.build`."""

    function: Function
    out_idx: api.OutIdx
    target: Target
    options: Options


def _trace(options: argparse.Namespace) -> _Traced:
    found, arguments = load_function(options.function), values(options.arguments)
    found = found.function if isinstance(found, TunedFunction) else found
    if isinstance(found, JITFunction):
        target = api.resolve_target(options.target or found.target)
        traced = _Traced(found.get_tir(**arguments), found.out_idx, target, found.options)
    else:
        if callable(found) and not isinstance(found, Kernel):
            try:
                inspect.signature(found).bind(**arguments)
            except TypeError as error:
                raise ArgumentError(f"{options.function}: {error}\nWrite NAME=VALUE.") from None
            found = found(**arguments)
        elif arguments:
            raise ArgumentError(f"{options.function} takes no arguments\nLeave them out.")
        traced = _Traced(found, None, api.resolve_target(options.target), Options())
    if not isinstance(traced.function, Function):
        raise ArgumentError(
            f"{options.function} gives a {type(traced.function).__name__}, not a kernel function\n"
            "Name a @tilegen.jit function, a @T.prim_func, or a function that returns one."
        )
    return traced


def _build(traced: _Traced, options: argparse.Namespace) -> Kernel:
    times_to = sys.stderr if options.time_passes else None
    return api.build(*traced, dump_to=options.dump_ir, times_to=times_to)


def build_kernel(options: argparse.Namespace) -> Kernel:
    """Compile the kernel that the command line names."""
    return _build(_trace(options), options)


def run_explain(options: argparse.Namespace) -> None:
    print(build_kernel(options).explain())


def run_check(options: argparse.Namespace) -> int:
    kernel = build_kernel(options)
    inputs = make_inputs(kernel, options, "check", Profiler(kernel).make_inputs).values()
    limit = {"step_limit": options.step_limit} if options.step_limit else {}
    first, *others = (
        kernel.check(*inputs, completion=completion, seed=options.seed, **limit)
        for completion in options.completion
    )
    for report, *again in zip(first, *others, strict=True):
        report.warnings = list(dict.fromkeys(w for r in (report, *again) for w in r.warnings))
        print(report)
    count = sum(len(report.warnings) for report in first)
    print(f"{kernel.program.name} on {kernel.target}: no faults; warnings: {count}")
    return int(options.strict and count > 0)


def _tir(traced: _Traced) -> str:
    compiler = LaunchCompiler(traced.function, traced.target, traced.options)
    return tir_text(each for kernel in traced.function.kernels for each in compiler.compile(kernel))


def run_compile(options: argparse.Namespace) -> None:
    path = options.output
    stage = options.to or _STAGE_OF_SUFFIX.get(path.suffix if path else "", "cuda")
    if stage == "kernel" and path is None:
        raise ArgumentError("a saved kernel needs a file\nAdd -o FILE.tgk.")
    traced = _trace(options)
    if stage == "kernel":
        _build(traced, options).save(path)
        return
    if stage in ("ir", "tir") and (options.dump_ir or options.time_passes or dump_folder()):
        _build(traced, options)
    text = {
        "ir": lambda: show(traced.function, spans=True),
        "tir": lambda: _tir(traced),
        "cuda": lambda: _build(traced, options).get_kernel_source(),
        "ptx": lambda: _build(traced, options).ptx,
        "sass": lambda: disassemble(_build(traced, options).cubin),
    }[stage]()
    if path:
        path.write_text(text + "\n", encoding="utf-8")
    else:
        print(text)
