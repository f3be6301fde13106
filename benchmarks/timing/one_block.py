"""CUTLASS's GEMM of one tile on a B200 at 1300 MHz, beside our plain GEMM with its tile and depth.

One block walks a K of 131072, so this tests the ring of loads, TMA and the tensor core, and nothing
of waves or epilogues. A third of the rows are held out, by a hash of their configuration: no figure
of the model may be fitted on them, and they run only with `--held-out`.
"""

from __future__ import annotations

import hashlib
import re
import statistics
from collections import defaultdict
from typing import NamedTuple

import tilegen
from benchmarks.timing import programs
from benchmarks.timing.harness import Selection, build, describe_errors, estimate, measured, verdict

CLOCK_MHZ = 1300
TARGET = 0.08
#: The shared memory that we take CUTLASS's automatic depth to fill.
AUTOMATIC_BYTES = 230000
DTYPES = {"BF16": ("bfloat16", 2), "FP8_E4M3": ("float8_e4m3fn", 1)}


class Row(NamedTuple):
    dtype: str
    tile: tuple[int, int, int]
    #: 0 asks for as many as fit.
    asked_stages: int
    K: int
    seconds: float

    def __str__(self) -> str:
        return f"{self.dtype} {'x'.join(map(str, self.tile))} stages={self.asked_stages}"

    @property
    def held_out(self) -> bool:
        return int(hashlib.sha256(str(self).encode()).hexdigest(), 16) % 3 == 0

    @property
    def k_bytes(self) -> int:
        return self.tile[2] * DTYPES[self.dtype][1]

    @property
    def stages(self) -> int:
        return self.asked_stages or AUTOMATIC_BYTES // (sum(self.tile[:2]) * self.k_bytes)

    def cycles_per_step(self, seconds: float) -> float:
        return seconds * CLOCK_MHZ * 1e6 * self.tile[2] / self.K

    def by_formula(self) -> float:
        """Cycles for a step by a formula that was fitted on all the rows, as a baseline."""
        (m, n, _), size = self.tile, self.k_bytes
        mma = size / 32 * max(n / 2, (m + n) / 4)
        load = (m + n) * max(size / 112, -(-size // 128))
        return max(mma, load, 123, (545 + load + mma) / self.stages)

    def kernel(self) -> tilegen.Kernel:
        dtype = DTYPES[self.dtype][0]
        gemm = programs.Gemm((*self.tile[:2], self.K), self.tile, self.stages, 128, dtype)
        # Left alone, the compiler would share K among the idle multiprocessors.
        return build(programs.plain(gemm), "sm_100a", {"tilegen.split_k": 1})

    def difference(self, kernel: tilegen.Kernel) -> str:
        """How our kernel fails to be the measured one; empty if it has its MMA, ring and roles."""
        text, (m, n, _) = kernel.explain(), self.tile
        if not re.search(rf"cta_group::1\S* m{m}n{n}k\d+ SS", text):
            return "it has another MMA"
        depths = [int(depth) for depth in re.findall(r"producer role, (\d+) stages?, by TMA", text)]
        if depths != [self.stages] * 2:
            return f"its rings of TMA loads have the depths {depths}, not {self.stages}"
        return "" if "an issuer role" in text else "it has no issuer role"


def rows() -> list[Row]:
    return [
        Row(
            each["dtype"],
            (int(each["TILE_M"]), int(each["TILE_N"]), int(each["TILE_K"])),
            int(each["STAGES"]),
            int(each["K"]),
            float(each["time_ms"]) / 1000,
        )
        for each in measured("results.csv")
    ]


def _print_groups(errors: dict[Row, float]) -> None:
    """The errors by each property of a row, to show where the model is off."""
    properties = {
        "M": lambda row: row.tile[0],
        "N": lambda row: row.tile[1],
        "bytes of K": lambda row: row.k_bytes,
        "stages": lambda row: row.asked_stages,
        "dtype": lambda row: row.dtype,
    }
    for name, value_of in properties.items():
        groups = defaultdict(list)
        for row, error in errors.items():
            groups[value_of(row)].append(error)
        cells = (f"{value}: {statistics.mean(groups[value]):+.1%}" for value in sorted(groups))
        print(f"  bias by {name:11}" + "  ".join(cells))


def run(selection: Selection) -> bool:
    chosen = selection.of(row for row in rows() if row.held_out == selection.held_out)
    print(f"{'Cycles for a step of K':32}measured estimated   error formula")
    errors, formula_errors = {}, []
    for row in chosen:
        try:
            difference = row.difference(kernel := row.kernel())
        except tilegen.CompileError as error:
            difference = str(error).splitlines()[0]
        if difference:
            print(f"{row!s:32}not reproduced: {difference}")
            continue
        found, real = estimate(kernel, "B200", CLOCK_MHZ), row.cycles_per_step(row.seconds)
        errors[row] = found.seconds / row.seconds - 1
        formula_errors.append(row.by_formula() / real - 1)
        print(
            f"{row!s:32}{real:8.0f}{row.cycles_per_step(found.seconds):10.0f}"
            f"{errors[row]:+8.1%}{formula_errors[-1]:+8.1%}  {found.limit}"
        )
    kind = "held-out" if selection.held_out else "fitting"
    print(f"{len(errors)} of {len(chosen)} {kind} rows are reproduced.")
    if not errors:
        return False
    print(f"The model:   {describe_errors(list(errors.values()))}")
    print(f"The formula: {describe_errors(formula_errors)}")
    _print_groups(errors)
    mean = statistics.mean(map(abs, errors.values()))
    return verdict(mean < TARGET, f"a mean error under {TARGET:.0%} on the {kind} rows")
