"""FlashAttention-3 on an H100 at 1500 MHz, beside our plain attention with its tiles and schedule.

FA3 has a producer and a warpgroup for each 64 queries, which play ping-pong; it runs the softmax
under the second product; and its blocks are persistent. The measured build has no clusters. Ours is
asked for the same. It is still other code, so a row that is off is estimated again without each
difference that our kernel shows.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import tilegen
from benchmarks.timing.harness import Selection, describe_errors, estimate, measured, verdict
from examples.attention import attention
from tilegen.compiler.api import build, resolve_target
from tilegen.compiler.configs import options_from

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

    @property
    def padded_keys(self) -> int:
        return tilegen.cdiv(self.tokens, self.tile[1]) * self.tile[1]

    def kernel(self, extra_tiles: bool = True, **changes: Any) -> tilegen.Kernel:
        sizes = self.batch, self.heads, self.heads, self.tokens, self.tokens, self.dim
        threads = 128 * self.tile[0] // 64
        function = attention.func(*sizes, self.causal, *self.tile, self.stages, threads)
        choices = dict.fromkeys(TECHNIQUES, True) | {"cluster": 1} | changes
        configs = {f"tilegen.{name}": value for name, value in choices.items()}
        options = options_from({"tl.enable_fast_math": True, **configs}, None)
        with warnings.catch_warnings(action="ignore", category=tilegen.PerformanceWarning):
            target = resolve_target("sm_90a")
            return build(function, None, target, replace(options, extra_tiles=extra_tiles))


def rows() -> list[Row]:
    found = []
    for row in measured("ladders.csv"):
        if "FA3" in row["kernel"]:
            *sizes, causal = map(int, re.findall(r"\d+", row["shape"]))
            tile = tuple(map(int, row["tile"].split("x")))
            seconds = float(re.findall(r"measured ([\d.]+) us", row["techniques"])[0]) / 1e6
            found.append(Row(*sizes, bool(causal), tile, int(row["stages"]), seconds))
    return found


def differences(row: Row, kernel: tilegen.Kernel, found: Any) -> Iterator[tuple[str, float]]:
    """What our kernel has that FA3 has not, each with the estimated seconds once that is gone."""
    text = kernel.explain()
    if _is_short_of_registers(kernel):
        # FA3 makes room at this tile by passing its weights through shared memory.
        narrower = (row._replace(tile=(row.tile[0], n)) for n in range(row.tile[1] - 32, 0, -32))
        other = next(each for each in narrower if not _is_short_of_registers(each.kernel()))
        cause = f"it is short of registers; with {other.tile[1]} keys a tile, padded alike"
        scale = row.padded_keys / other.padded_keys
        yield cause, _estimate(other.kernel()).seconds * scale
        cause = "the same with one slot for Q, as FA3 has"
        yield cause, _estimate(other.kernel(extra_tiles=False)).seconds * scale
    elif "q has a second slot" in text:
        cause = "it loads the next tile's Q ahead; with one slot for Q, as FA3 has"
        yield cause, _estimate(row.kernel(extra_tiles=False)).seconds
    if "split_masks is off" in text:
        cause = "it masks on every trip; with tilegen.split_masks"
        yield cause, _estimate(row.kernel(split_masks=True)).seconds
    if row.causal:
        # FA3's blocks take their causal tiles from a shared counter, and so end together.
        cause = f"its blocks have fixed tiles; less the {1 - found.filled:.0%} for which they idle"
        yield cause, found.seconds * found.filled
    if re.search(r"is staged, in \d+ slices", text):
        # FA3 stages the whole result in V's memory.
        waits = (each.waiting for each in found.rows if "multiply" in each.role)
        share = sum(waiting.get("a TMA store", 0) for waiting in waits)
        cause = f"its result leaves in slices; less the {share:.0%} that waits for their stores"
        yield cause, found.seconds * (1 - share)


def _is_short_of_registers(kernel: tilegen.Kernel) -> bool:
    """ptxas then spills, or waits for each wgmma before the next (its warning C7511)."""
    return bool(kernel.resources.spill_bytes) or "C7511" in kernel.explain()


def _estimate(kernel: tilegen.Kernel) -> Any:
    return estimate(kernel, "H100", CLOCK_MHZ)


def run(selection: Selection) -> bool:
    print(f"{'Microseconds':38}     FA3 estimated   error")
    errors, explained = [], 0
    for row in selection.of(rows()):
        found = _estimate(kernel := row.kernel())
        errors.append(found.seconds / row.seconds - 1)
        print(
            f"{row!s:28}{'{}x{}'.format(*row.tile):10}{row.seconds * 1e6:8.1f}"
            f"{found.seconds * 1e6:10.1f}{errors[-1]:+8.1%}  {found.limit}"
        )
        for name, sign in TECHNIQUES.items():
            if not re.search(f"schedule: .*{sign}", kernel.explain()):
                print(f"    tilegen.{name} was asked for, and not applied")
        if abs(errors[-1]) > TARGET:
            rest = {
                cause: time / row.seconds - 1 for cause, time in differences(row, kernel, found)
            }
            explained += any(abs(error) <= TARGET for error in rest.values())
            for cause, error in rest.items():
                print(f"    {cause}: {error:+.1%}")
    if not errors:
        print("No row was chosen.")
        return False
    close = sum(abs(error) <= TARGET for error in errors)
    print(f"{close} of {len(errors)} rows are within {TARGET:.0%}: {describe_errors(errors)}")
    print(f"{explained} more are within it once the differences named are gone.")
    return verdict(close + explained == len(errors), f"each row within {TARGET:.0%}, or explained")
