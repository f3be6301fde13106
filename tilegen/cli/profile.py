"""`tilegen profile`: a kernel's estimated time and what limits it, and on a GPU its real time."""

from __future__ import annotations

import argparse
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from tilegen.cli.cards import machine_of
from tilegen.cli.inputs import make_inputs, zero_inputs
from tilegen.cli.kernels import build_kernel
from tilegen.errors import ArgumentError
from tilegen.hardware.dtypes import DTYPES
from tilegen.hardware.machine import Machine, find_machine
from tilegen.hardware.targets import find_target
from tilegen.passes.program import SLOW
from tilegen.runtime import Kernel
from tilegen.runtime.backend import gpu_for, on_host, why_no_gpu
from tilegen.runtime.call.arrays import view_of
from tilegen.runtime.cuda.driver import Gpu, survey
from tilegen.runtime.profiler import Profiler, TensorSupplyType
from tilegen.runtime.program import TensorParameter
from tilegen.sim.timing.estimate import Estimate, timeline_suffix, write_timeline
from tilegen.sim.timing.table import duration, labelled
from tilegen.tune.command import pairs


def run_profile(options: argparse.Namespace) -> None:
    files = [(file, timeline_suffix(file)) for file in options.output]
    files += [(file, ".svg") for file in options.svg] + [(file, ".json") for file in options.trace]
    if options.clock_mhz is not None and not 0 < options.clock_mhz < math.inf:
        raise ArgumentError(f"--clock-mhz is {options.clock_mhz:g}\nGive a positive number.")
    asked = None if options.gpu is None else find_machine(options.gpu)
    if asked and not options.target:
        options.target = f"sm_{asked.capability}"
    kernel = build_kernel(options)
    gpu, why_not = _gpu_to_time(kernel, asked)
    make_up = partial(random_inputs if gpu else zero_inputs, kernel)
    inputs = make_inputs(kernel, options, "estimate", make_up)
    machine = machine_of(gpu) if gpu else asked
    estimate = kernel.estimate(*inputs.values(), gpu=machine, clock_mhz=options.clock_mhz)
    show(kernel, estimate)
    if zeroed := [name for name in _steering(kernel) if name not in pairs(options.input)]:
        say(
            "note",
            f"These integer inputs were left as zeros: {', '.join(zeroed)}. If they hold lengths, "
            "offsets or masks, that is not the work of a real call. "
            f"Give real values, as in --input {zeroed[0]}=FILE.npy.",
        )
    for file, suffix in files:
        write_timeline(estimate, file, suffix)
        say("wrote", str(file))
    if gpu is None:
        say("measured", f"nothing, because {why_not}")
        return
    arguments = list(inputs.values())
    seconds = Profiler(kernel).do_bench(input_tensors=arguments, return_mode="median") / 1e3
    say(
        "measured",
        f"{duration(seconds)} on {gpu}, the median with L2 flushed. The estimate is "
        f"{duration(estimate.seconds)}, an error of {estimate.seconds / seconds - 1:+.1%}.",
    )


def show(kernel: Kernel, estimate: Estimate) -> None:
    """Print the estimate, and the slow paths, which say what to change."""
    print(estimate, end="\n\n")
    for kind, _, text in (line.partition(": ") for line in kernel.explain().splitlines()):
        if kind == SLOW:
            say("slow", text)


def say(label: str, text: str) -> None:
    print(*labelled(label, text), sep="\n", flush=True)


def _gpu_to_time(kernel: Kernel, asked: Machine | None) -> tuple[Gpu | None, str]:
    """The GPU here whose time the estimate can be compared with, or else why there is none."""
    target = find_target(kernel.target)
    if (gpu := gpu_for(target)) is None:
        return None, why_no_gpu(target) if survey().gpus else "there is no GPU here"
    if not target.runs_on(gpu.capability):
        return None, f"{gpu} would not run the SASS of {target}, but assemble its own"
    if asked and asked.name != machine_of(gpu).name:
        return None, f"{gpu} is no {asked.name}"
    return gpu, ""


def _steering(kernel: Kernel) -> list[str]:
    """The inputs whose values may decide what the kernel does, and which are not made random.

    Random offsets would send it astray. Integers of 8 bits are most often operands of a product.
    """
    return [
        parameter.name
        for parameter in kernel.program.passed_parameters
        if isinstance(parameter, TensorParameter)
        and not parameter.written
        and DTYPES[parameter.dtype].kind != "float"
        and parameter.dtype not in ("int8", "uint8")
    ]


def random_inputs(kernel: Kernel, sizes: Mapping[str, Any]) -> list[Any]:
    """Host arrays to measure on. On zeros a card would draw less power, and so run faster."""
    made = Profiler(kernel, TensorSupplyType.Normal).make_inputs(sizes)
    inputs = []
    for parameter, value in zip(kernel.program.passed_parameters, made, strict=True):
        if isinstance(parameter, TensorParameter):
            value = on_host(view_of(value)).numpy()
            if parameter.name in _steering(kernel):
                value.fill(0)
        inputs.append(value)
    return inputs
