"""FlashAttention-3 on an H100 at 1500 MHz, beside our plain attention with its tiles and schedule.

FA3 has a producer and a warpgroup for each 64 queries, which play ping-pong; it runs the softmax
under the second product; and its blocks are persistent. The measured build has no clusters. Ours is
asked for the same. It is still other code, so a row that is off says what our kernel lacks.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import tilegen
from benchmarks.timing.harness import Selection, build, describe_errors, estimate, measured, verdict
from examples.attention import attention

CLOCK_MHZ = 1500
TARGET = 0.15
#: FA3's techniques: our option for each, and what `explain()` says if it was applied.
TECHNIQUES = {"ping_pong": "ping-pong", "overlap": "is rotated", "persistent": "persistent"}


class Row(NamedTuple):
    batch: int
    heads: int
    tokens: int
    dim: int
    causal: bool
    tile: tuple[int, int]
    stages: int
    seconds: float

    def __str__(self) -> str:
        kind = "causal" if self.causal else "full"
        return f"{self.batch}x{self.heads}x{self.tokens} dim={self.dim} {kind}"

    def kernel(self, **changes: Any) -> tilegen.Kernel:
        sizes = self.batch, self.heads, self.heads, self.tokens, self.tokens, self.dim
        threads = 128 * self.tile[0] // 64
        function = attention.func(*sizes, self.causal, *self.tile, self.stages, threads)
        choices = dict.fromkeys(TECHNIQUES, True) | {"cluster": 1} | changes
        options = {f"tilegen.{name}": value for name, value in choices.items()}
        return build(function, "sm_90a", {"tl.enable_fast_math": True, **options})


def rows() -> list[Row]:
    found = []
    for row in measured("ladders.csv"):
        if "FA3" in row["kernel"]:
            *sizes, causal = map(int, re.findall(r"\d+", row["shape"]))
            tile = tuple(map(int, row["tile"].split("x")))
            seconds = float(re.findall(r"measured ([\d.]+) us", row["techniques"])[0]) / 1e6
            found.append(Row(*sizes, bool(causal), tile, int(row["stages"]), seconds))
    return found


def differences(kernel: tilegen.Kernel) -> list[str]:
    """What FA3 has and our kernel lacks, though it was asked for."""
    lines = kernel.explain().splitlines()
    schedule = "\n".join(line for line in lines if line.startswith("schedule:"))
    found = [f"no {name}" for name, sign in TECHNIQUES.items() if not re.search(sign, schedule)]
    return found + [line for line in lines if line.startswith("slow path:")]


def run(selection: Selection) -> bool:
    print(f"{'Microseconds':38}     FA3 estimated   error")
    errors = []
    for row in selection.of(rows()):
        found = estimate(kernel := row.kernel(), "H100", CLOCK_MHZ)
        errors.append(found.seconds / row.seconds - 1)
        print(
            f"{row!s:28}{'{}x{}'.format(*row.tile):10}{row.seconds * 1e6:8.1f}"
            f"{found.seconds * 1e6:10.1f}{errors[-1]:+8.1%}  {found.limit}"
        )
        if abs(errors[-1]) > TARGET:
            for difference in differences(kernel):
                print(f"    {difference}")
    if not errors:
        print("No row was chosen.")
        return False
    close = sum(abs(error) <= TARGET for error in errors)
    print(f"{close} of {len(errors)} rows are within {TARGET:.0%}: {describe_errors(errors)}")
    return verdict(close == len(errors), f"each row within {TARGET:.0%}")
