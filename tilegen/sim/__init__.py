"""Runs a launch's PTX on the CPU with NumPy, and checks it. docs/simulator.md is the manual.

`parser` and `linker` turn the PTX into a list of instructions, each decoded into a closure by its
function in `isa`. `grid` binds the arguments, `scheduler` runs the warps of `machine` against
`memory`, and `check` hears of every access. `lockstep` and `straight_line` exist only for speed.

Three words recur. A *site* is one instruction of the program. A *slot* is the index of a register,
or of a literal, in a warp's list of registers. A *batch* is a set of clusters that run as one.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from tilegen.errors import ArgumentError, KernelError
from tilegen.sim import isa, uninitialised  # noqa: F401  (importing isa registers the instructions)
from tilegen.sim.check.record import Record
from tilegen.sim.grid import Grid, Options
from tilegen.sim.linker import link
from tilegen.sim.memory import undo
from tilegen.sim.parser import parse
from tilegen.sim.plugin import Warp, instruction, rate
from tilegen.sim.report import Counts, Finding, Report
from tilegen.sim.scheduler import Scheduler
from tilegen.sim.structs import Struct
from tilegen.sim.timing.estimate import Estimate

if TYPE_CHECKING:
    from tilegen.launch import Launch

__all__ = [
    "Counts",
    "Estimate",
    "Finding",
    "Report",
    "Struct",
    "Warp",
    "estimate",
    "instruction",
    "rate",
    "run",
]


def run(
    launch: Launch,
    check: bool = True,
    *,
    completion: Literal["late", "eager", "shuffled"] = "late",
    seed: int = 0,
    step_limit: int = 10_000_000,
    argument_names: Sequence[str] = (),
    shared_buffers: Mapping[str, range] | None = None,
) -> Report:
    """Executes `launch`, changing its arrays in place. A fault raises `tilegen.KernelError`.

    Without `check`, only stray accesses, broken hardware rules and deadlocks are found.
    `completion` says when asynchronous operations finish: as late as they may, at once, or at
    random from `seed`. A warp that runs more than `step_limit` instructions is taken as endless.
    Messages use `argument_names`, and `shared_buffers`, which gives the bytes of each named buffer
    within dynamic shared memory.
    """
    if completion not in ("late", "eager", "shuffled"):
        raise ArgumentError(f"completion is {completion!r}; it may be late, eager or shuffled")
    started = time.perf_counter()
    with np.errstate(all="ignore"):
        program = link(launch.ptx, launch.entry, tuple(launch.sources.items()))
        options = Options(completion, seed, step_limit, argument_names, shared_buffers or {})
        grid = Grid(launch, program, options)
        try:
            report = _execute(grid, check)
        except KernelError:
            if not (grid.batched and grid.record and grid.record.doubtful):
                raise
            report = None
        if report is None:  # Clusters that run one at a time have the last word.
            undo(grid.journal)
            report = _execute(Grid(launch, program, replace(options, lockstep=False)), check)
    report.seconds = time.perf_counter() - started
    return report


def estimate(
    launch: Launch,
    gpu: str | None = None,
    clock_mhz: float | None = None,
    *,
    cubin: bytes | None = None,
) -> Estimate:
    """Estimates the time of any compiler's launch, and what limits it. It changes no array.

    `gpu` is "A100", "H100", "H200" or "B200"; left out, it is the usual card of the PTX's target.
    `clock_mhz` defaults to that card's clock under load. `cubin` is what the other compiler's own
    ptxas made of this PTX with `-lineinfo`; without it, NVRTC assembles the PTX.
    """
    from tilegen.sim.timing import model

    target = parse(launch.ptx).target
    return model.estimate_launch(launch, model.choose_machine(target, gpu, clock_mhz), cubin)[0]


def _execute(grid: Grid, check: bool) -> Report:
    grid.record = record = Record(grid) if check else None
    grid.keep_journal(check)
    report = Report(Scheduler(grid).run())
    if record:
        uninitialised.judge(record)
        report.warnings, report.lines = list(record.warnings.values()), record.lines()
    return report
