"""Where a search runs: which GPUs time the candidates, and which processes compile them."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilegen.errors import ArgumentError
from tilegen.hardware.machine import MACHINES, Machine
from tilegen.hardware.targets import Target
from tilegen.runtime.backend import forced_backend, gpu_at, gpu_for, runs, why_no_gpu
from tilegen.runtime.call.arrays import view_of
from tilegen.runtime.cuda.driver import survey
from tilegen.tune.bench import name_of
from tilegen.tune.settings import Settings
from tilegen.tune.workers import Duty, Process, Worker
from tilegen.tune.workload import is_array

#: Each compiling process holds TVM and NVRTC, and takes over a second to start.
MOST_COMPILERS = 32
#: With fewer candidates or cores than this and no GPU, their start costs more than they save.
_WORTH_WORKERS = 4


@dataclass(frozen=True)
class Machines:
    target: Target
    #: The model of the GPUs; None if there is none.
    gpu: str | None
    #: The card that bounds and estimates are for.
    machine: Machine
    #: Each makes workers that have not started yet; the first is told how many jobs to expect.
    compilers: Callable[[int], Sequence[Worker]]
    timers: Callable[[], Sequence[Worker]]


def machine_for(target: Target, name: str | None, sms: int | None = None) -> Machine:
    """The table's column for the GPU with such a name, or else for the target's usual card."""
    cards = (card for card in MACHINES.values() if card.capability == target.capability)
    machine = next((card for card in cards if card.name in (name or "").upper()), target.machine)
    return replace(machine, multiprocessors=sms or machine.multiprocessors)


class _Nobody:
    """A compiler that declines every job, which the tuner's own process then does."""

    def call(self, duty: Duty, job: object, seconds: float) -> None:
        return None

    def close(self) -> None:
        pass


def _processes(count: int) -> Sequence[Worker]:
    return [Process() for _ in range(count)] or [_Nobody()]


def _estimators(settings: Settings, jobs: int) -> Sequence[Worker]:
    if settings.workers is not None:
        return _processes(min(settings.workers, jobs))
    count = min(len(os.sched_getaffinity(0)), jobs, MOST_COMPILERS)
    return _processes(count if count >= _WORTH_WORKERS else 0)


def local(target: Target, settings: Settings, inputs: Sequence[Any]) -> Machines:
    """Every GPU here of the same model as the one that would run the call."""
    gpu = gpu_for(target)
    if gpu is None and forced_backend() == "cuda" and settings.budget:
        raise ArgumentError(
            f"TILEGEN_BACKEND is cuda, but {why_no_gpu(target)}\nUnset it to tune by the model."
        )
    if gpu is None:
        machine = machine_for(target, settings.gpu)
        return Machines(target, None, machine, lambda jobs: _estimators(settings, jobs), list)
    homes = [view_of(value).device for value in inputs if is_array(value)]
    chosen = [gpu_at(device) for device in settings.benchmark_devices or ()]
    gpu = chosen[0] if chosen else gpu if not homes or homes[0] is None else gpu_at(homes[0])
    name = name_of(gpu)
    devices = [other.ordinal for other in chosen or survey().gpus if name_of(other) == name]
    if not runs(target, gpu) or len(devices) < len(chosen):
        raise ArgumentError(
            f"cannot time {target} kernels on {' and '.join(map(str, chosen or [gpu]))}\n"
            "Use GPUs of one model, which runs the target."
        )
    # A timer's process needs a core to itself, or its launches come late.
    cores = len(os.sched_getaffinity(0)) - len(devices)
    count = min(max(cores, 2), MOST_COMPILERS) if settings.workers is None else settings.workers
    return Machines(
        target,
        name,
        machine_for(target, name, gpu.sms),
        lambda jobs: _processes(count if jobs > 1 or settings.budget else 0),
        lambda: list(map(Process, devices)),
    )
