"""Deletes each barrier, wait, arrival, commit and fence in turn from the PTX of the example GEMM
and attention, and lists the deletions that the simulator does not report.

    python -m benchmarks.mutants [--targets sm_80 sm_90a sm_100a] [--kernels gemm attention]

A deleted wait passes at once. A mutant counts as reported if the late or the eager schedule gives
a fault or a warning. Results are not looked at: an author has no reference to compare with.
"""

from __future__ import annotations

import argparse
import dataclasses
import os
import re
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import tilegen
from tilegen import sim

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
SYNCHRONISATION = re.compile(
    r"(?:@!?%?\w+\s+)?(?<![.\w])(?P<opcode>"
    r"(?:bar|barrier|fence|mbarrier\.arrive|mbarrier\.try_wait"
    r"|(?:cp\.async|cp\.async\.bulk|wgmma|tcgen05)\.(?:wait|commit|fence))[.\w:]*)"
    r"\s*(?P<first>[%\w]*)[^;]*;"
)
#: The example's function, its sizes and its inputs' shapes. One persistent block works on three
#: tiles, so that every ring wraps around, those of accumulators and of queries too.
KERNELS = {
    "gemm": ("matmul", (384, 128, 448), [(384, 448), (448, 128)]),
    "attention": (
        "attention",
        (1, 1, 1, 384, 448, 64),
        [(1, 384, 1, 64), (1, 448, 1, 64), (1, 448, 1, 64)],
    ),
}


class Mutant(NamedTuple):
    launch: tilegen.Launch
    line: int
    opcode: str


def launch_of(name: str, target: str) -> tilegen.Launch:
    function, sizes, shapes = KERNELS[name]
    example = runpy.run_path(str(EXAMPLES / f"{name}.py"))[function]
    configs = example.pass_configs | {"tilegen.persistent": True}
    kernel = tilegen.compile(example.get_tir(*sizes), example.out_idx, target, configs)
    random = np.random.default_rng(0)
    with mock.patch.dict(os.environ, TILEGEN_BACKEND="sim", TILEGEN_SIM_SMS="1"):
        (launch,) = kernel.bind(*(random.standard_normal(s).astype(np.float16) for s in shapes))
    # Several blocks may fit one multiprocessor. A kernel that is not persistent does one tile.
    return dataclasses.replace(launch, grid=launch.cluster)


def mutants_of(launch: tilegen.Launch) -> Iterator[Mutant]:
    ptx = launch.ptx
    for match in SYNCHRONISATION.finditer(ptx):
        passed = f"mov.pred {match['first']}, 1;" if "try_wait" in match["opcode"] else ""
        changed = dataclasses.replace(
            launch, ptx=ptx[: match.start()] + passed + ptx[match.end() :]
        )
        yield Mutant(changed, ptx.count("\n", 0, match.start("opcode")) + 1, match["opcode"])


def is_reported(launch: tilegen.Launch) -> bool:
    try:
        return any(sim.run(launch, completion=when).warnings for when in ("late", "eager"))
    except tilegen.KernelError:
        return True


def main() -> None:
    parser = argparse.ArgumentParser(description="Delete each synchronising instruction in turn.")
    parser.add_argument("--targets", nargs="+", default=["sm_80", "sm_90a", "sm_100a"])
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=list(KERNELS))
    options, made, missed = parser.parse_args(), 0, 0
    for target in options.targets:
        for name in options.kernels:
            launch = launch_of(name, target)
            assert not is_reported(launch), f"{name} is reported before any mutation"
            mutants = list(mutants_of(launch))
            survivors = [mutant for mutant in mutants if not is_reported(mutant.launch)]
            print(f"{target} {name}: {len(mutants) - len(survivors)} of {len(mutants)} reported")
            for mutant in survivors:
                print(f"  PTX line {mutant.line}: {mutant.opcode}", flush=True)
            made, missed = made + len(mutants), missed + len(survivors)
    print(f"In all, {made - missed} of {made}: {1 - missed / made:.1%}")


if __name__ == "__main__":
    main()
