"""What the parts share: the measured rows, the choice of a subset, and the summary of errors."""

from __future__ import annotations

import csv
import re
import statistics
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import ml_dtypes  # noqa: F401 (it teaches NumPy the names of bfloat16 and the FP8 types)
import numpy as np

import tilegen

SHARED = Path(__file__).resolve().parents[2].parent / "shared"
_Item = TypeVar("_Item")


class AbsentError(Exception):
    """Something that a part needs is not on this machine."""


@dataclass(frozen=True)
class Selection:
    """Which rows of a part to run."""

    every: int = 1
    #: A regular expression that a row's printed name must hold.
    only: str = ""
    #: Run the rows that no constant may be fitted on, instead of the others.
    held_out: bool = False
    #: An interpreter that has TileLang and Triton, to compile their kernels anew.
    peers_python: str | None = None
    #: For the ladders, whose clocks are not known. None is each card's own in the table.
    clock_mhz: float | None = None

    def of(self, items: Iterable[_Item]) -> list[_Item]:
        return [item for item in items if re.search(self.only, str(item))][:: self.every]


def shared_path(*names: str) -> Path:
    if not (path := SHARED.joinpath(*names)).exists():
        raise AbsentError(f"{path} is absent")
    return path


def measured(name: str) -> list[dict[str, str]]:
    with shared_path("measured", name).open(newline="") as file:
        return list(csv.DictReader(file))


def build(function: Any, target: str, options: dict[str, Any] | None = None) -> tilegen.Kernel:
    """A kernel that takes its outputs as arguments. Spills are reported with the rows."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tilegen.PerformanceWarning)
        return tilegen.compile(function, None, target, options)


def zeros_for(kernel: tilegen.Kernel, given: Mapping[str, Any] | None = None) -> list[Any]:
    """A kernel's arguments: those that are `given`, and otherwise zeros, which take no memory.

    `given` also has the sizes that the kernel learns at run time, by their names.
    """
    given, arguments = given or {}, []
    for each in kernel.program.parameters:
        if each.name in given:
            arguments.append(given[each.name])
            continue
        shape = [size if isinstance(size, int) else given[size] for size in each.shape]
        packed = each.dtype == "float4_e2m1fn"
        shape[-1] //= 1 + packed
        arguments.append(np.zeros(shape, "uint8" if packed else each.dtype))
    return arguments


def estimate(kernel: tilegen.Kernel, gpu: str | None = None, clock_mhz: float | None = None):
    return kernel.estimate(*zeros_for(kernel), gpu=gpu, clock_mhz=clock_mhz)


def describe_errors(errors: Sequence[float]) -> str:
    """Errors are estimated time / measured time - 1, so a negative bias is an optimistic model."""
    sizes = [abs(error) for error in errors]
    return (
        f"mean error {statistics.mean(sizes):.1%}, median {statistics.median(sizes):.1%}, "
        f"worst {max(sizes):.1%}, bias {statistics.mean(errors):+.1%}"
    )


def verdict(met: bool, target: str) -> bool:
    print(f"Target: {target}. {'Met' if met else 'MISSED'}.")
    return met
